"""Reading a few rows of the published tables, quickly enough for an interactive command."""

from datetime import datetime, timedelta
from typing import Any

import polars as pl

from llmortem.lake.days import MARGIN, days_between
from llmortem.lake.noted_views import OVERRULED
from llmortem.lake.schema import Table
from llmortem.lake.store import Lake
from llmortem.lake.tables import EVIDENCE, SERVER_RUNS

Row = dict[str, Any]
SLACK = timedelta(minutes=1)
"""How far an incident may lie outside the times of the source that shows it."""


def rows_of(
    lake: Lake, table: Table, *conditions: pl.Expr, during: tuple[datetime, datetime] | None = None
) -> pl.LazyFrame:
    days = days_between(during[0] - MARGIN, during[1] + MARGIN) if during else None
    return lake.scan(table, days, published=True).filter(*conditions)


def evidence_of(lake: Lake, incident: Row) -> pl.DataFrame:
    """`incident` has its note applied. As in SQL, no fact about a corrected cause counts for the new one."""
    facts = rows_of(lake, EVIDENCE, pl.col("incident_id") == incident["incident_id"]).collect()
    if incident["cause"] == incident["diagnosed_cause"]:
        return facts
    role = pl.col("role")
    return facts.filter(role.is_in(["for", "consequence"])).with_columns(role.replace("for", OVERRULED))


def run_at(lake: Lake, server: str | None, moment: datetime) -> Row:
    """The server's run at that time, else its first; empty if it has none."""
    runs = (
        rows_of(lake, SERVER_RUNS, pl.col("server") == pl.lit(server, pl.String))
        .sort("started_at")
        .collect()
        .to_dicts()
    )
    return next((run for run in reversed(runs) if run["started_at"] <= moment), runs[0] if runs else {})


def span_of(sources: pl.DataFrame) -> tuple[datetime, datetime]:
    first, last = sources.select(pl.col("first_at").min(), pl.col("last_at").max()).row(0)
    return first, last
