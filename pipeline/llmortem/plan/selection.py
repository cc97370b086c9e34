"""The lake's rows that a plan rests on: one deployment's in a period, less its faults and what the notes exclude."""

from dataclasses import dataclass, field
from datetime import UTC
from typing import Any

import duckdb
import polars as pl

from llmortem.lake.engine import literal, sql_text
from llmortem.times.instants import micros
from llmortem.times.periods import merged
from llmortem.times.typed import Span

Stretches = list[tuple[str | None, Span]]
"""Each is one server's, or with None that of all."""


def rows(connection: duckdb.DuckDBPyConnection, name: str, **parameters: Any) -> pl.DataFrame:
    return pl.DataFrame(connection.sql(sql_text(f"plan/{name}"), params=parameters or None).to_arrow_table())


@dataclass(frozen=True)
class Selection:
    connection: duckdb.DuckDBPyConnection
    deployment: str
    span: Span
    faults: Stretches
    excluded: Stretches
    _read: dict[str, pl.DataFrame] = field(default_factory=dict)

    def rows(self, name: str, **parameters: Any) -> pl.DataFrame:
        """Of a query that calls the macros of sql/plan/kept.sql."""
        if (key := repr((name, parameters))) not in self._read:
            self._define_macros()
            self._read[key] = rows(self.connection, name, **parameters)
        return self._read[key]

    def _define_macros(self) -> None:
        for variable, value in zip(("deployment", "since", "until"), (self.deployment, *self.span), strict=True):
            self.connection.execute(f"set variable plan_{variable} = $value", {"value": value})
        for macro, stretches in (("is_faulty", self.faults), ("is_excluded", self.excluded)):
            self.connection.execute(f"create or replace temp macro {macro}(_at, _server) as {_is_within(stretches)}")
        self.connection.execute(sql_text("plan/kept"))


def _is_within(stretches: Stretches) -> str:
    tests = []
    for server in dict.fromkeys(server for server, _ in stretches):
        spans = [[micros(edge.astimezone(UTC)) for edge in span] for own, span in stretches if own == server]
        is_own = f"_server is not distinct from {literal(server)} and " if server else ""
        tests.append(is_own + _is_inside([edge for span in merged(spans) for edge in span]))
    return f"({' or '.join(tests) or 'false'})"


def _is_inside(edges: list[int], passed: int = 0) -> str:
    """SQL that halves the edges at each step, so that a row is compared with a few of them and not with all."""
    if not edges:
        return str(passed % 2 == 1)
    middle = len(edges) // 2
    earlier, later = _is_inside(edges[:middle], passed), _is_inside(edges[middle + 1 :], passed + middle + 1)
    return f"case when _at < make_timestamptz({edges[middle]}) then {earlier} else {later} end"
