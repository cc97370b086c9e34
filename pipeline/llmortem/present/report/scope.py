"""What every section of a report works from: the lake's views, the period, and the operator's notes applied."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any

import duckdb

from llmortem.detect.rules.terms import OVERLOAD_STATUSES
from llmortem.lake.engine import literal, sql_text
from llmortem.lake.notes import Exclusion, Notes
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

    def __post_init__(self) -> None:
        variables = {
            "since": self.period.span.since,
            "until": self.period.span.until,
            "previous_since": self.period.previous.since,
            "step_us": self.step_s * 1_000_000,
            "ttft_limit_s": self.settings.objectives.ttft_s or float("inf"),
            "latency_limit_s": self.settings.objectives.latency_s or float("inf"),
            "overload_statuses": list(OVERLOAD_STATUSES),
        }
        for name, value in variables.items():
            self.connection.execute(f"set variable {name} = $value", {"value": value}).fetchall()
        # A macro rather than a join: without notes it folds to a constant, and `caller` is never read.
        self.connection.execute(
            "create temp macro exclusion(_at, _server, _deployment, _caller, _incident) as "
            + _case(self._exclusion_tests(), "null::varchar")
        ).fetchall()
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
        """The incidents of both periods, each with its `note`."""
        rows = self.rows("incidents", since=self.period.previous.since, until=self.period.span.until)
        return [row | {"note": self.notes.for_incident(row["incident_id"], row["group_id"])} for row in rows]

    def excluded_spans(self, server: str, deployment: str) -> list[tuple[Span, str]]:
        """When everything on a server is left out, and why."""
        return [
            (Span(*rule.span(self.period.zone)), rule.reason)
            for rule in self.notes.exclude
            if rule.caller is None and rule.server in (None, server) and rule.deployment in (None, deployment)
        ]

    def _exclusion_tests(self) -> list[str]:
        tests = [f"when {self._matches(rule)} then {literal(rule.reason)}" for rule in self.notes.exclude]
        for row in self.incidents:
            if reason := noted_exclusion(row):
                tests.append(f"when _incident = {literal(row['incident_id'])} then {literal(reason)}")
        return tests

    def _matches(self, rule: Exclusion) -> str:
        since, until = (f"timestamptz {literal(edge.isoformat())}" for edge in rule.span(self.period.zone))
        names = {"_server": rule.server, "_deployment": rule.deployment, "_caller": rule.caller}
        equal = (f"{column} = {literal(name)}" for column, name in names.items() if name is not None)
        return " and ".join([f"_at >= {since}", f"_at < {until}", *equal])


def noted_exclusion(incident: Row) -> str | None:
    note = incident["note"]
    return (note.note or f"Incident {note.id}") if note and note.exclude else None


def _case(tests: list[str], otherwise: str) -> str:
    return f"case {' '.join(tests)} else {otherwise} end" if tests else otherwise
