"""What every section of a report works from: the lake's views, the period, and the operator's notes applied."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any

import duckdb

from llmortem.detect.slowdowns.found import Slowdown
from llmortem.lake.engine import sql_text
from llmortem.lake.notes import Notes
from llmortem.present.report.period import Period, Span
from llmortem.settings import Settings

Row = dict[str, Any]
_FEWEST_STEPS, _MOST_STEPS = 24, 120


def fetch(connection: duckdb.DuckDBPyConnection, name: str, **parameters: Any) -> list[Row]:
    """The rows of a file in sql/report."""
    result = connection.execute(sql_text(f"report/{name}"), parameters or None)
    names = [column[0] for column in result.description or []]
    return [dict(zip(names, row, strict=True)) for row in result.fetchall()]


@dataclass
class Scope:
    connection: duckdb.DuckDBPyConnection
    period: Period
    settings: Settings
    notes: Notes
    slowdowns: list[Slowdown]

    def __post_init__(self) -> None:
        variables: dict[str, Any] = {
            "since": self.period.span.since,
            "until": self.period.span.until,
            "previous_since": self.period.previous.since,
            "step_us": self.step_s * 1_000_000,
        }
        objectives = self.settings.objectives
        for measure in ("ttft", "latency"):
            own = {name: getattr(objectives.of(name), f"{measure}_s") for name in objectives.by_deployment}
            variables |= {f"{measure}_limit_s": getattr(objectives, f"{measure}_s"), f"{measure}_limits_s": own or None}
        for name, value in variables.items():
            is_map = isinstance(value, dict)
            term, values = ("map($1, $2)", [list(value), list(value.values())]) if is_map else ("$1", [value])
            self.connection.execute(f"set variable {name} = {term}", values).fetchall()
        self.rows("counts")

    def start_of(self, step: int) -> datetime:
        return self.period.span.since + timedelta(seconds=step * self.step_s)

    @cached_property
    def step_s(self) -> int:
        """Fits the part of the period that has data. It is rarely under a minute: a rate over few requests is noise."""
        (extent,) = self.rows("extent", **self.period.span._asdict())
        span = Span(**extent).within(self.period.span) if extent["since"] else self.period.span
        return max(span.step_s(_MOST_STEPS), min(60, span.step_s(_FEWEST_STEPS)))

    def rows(self, name: str, **parameters: Any) -> list[Row]:
        return fetch(self.connection, name, **parameters)

    @cached_property
    def incidents(self) -> list[Row]:
        """The incidents of both periods, with their notes applied."""
        rows = self.rows("incidents", since=self.period.previous.since, until=self.period.span.until)
        return [self.notes.applied_to(row) for row in rows]

    def excluded_spans(self, server: str, deployment: str) -> list[tuple[Span, str]]:
        """When everything on a server is left out, and why."""
        return [
            (Span(*rule.span(self.period.zone)), rule.reason)
            for rule in self.notes.exclude
            if rule.caller is None and rule.server in (None, server) and rule.deployment in (None, deployment)
        ]
