"""When each run of a server was up, as the stage that finds rollouts and those that judge them both need it."""

from typing import Any

import polars as pl

from llmortem.lake.engine import macros_for, open_database
from llmortem.lake.tables import SERVER_RUNS, SOURCES

Row = dict[str, Any]


def serving_runs(runs: pl.DataFrame, sources: pl.DataFrame) -> pl.DataFrame:
    """Every run, with `up_at` and `down_at`. A server that is known only from its metrics counts as one run."""
    with open_database() as connection:
        for table, rows in ((SERVER_RUNS, runs), (SOURCES, sources)):
            connection.from_arrow(table.conform(rows).to_arrow()).create(table.name)
        connection.execute(macros_for("_serving_runs"))
        found: pl.DataFrame = connection.sql(
            "from _serving_runs() where server is not null order by started_at, server"
        ).pl()
    return found.with_columns(pl.col(pl.Datetime).dt.convert_time_zone("UTC"))


def has_failed(run: Row) -> bool:
    return run["end_reason"] in ("crash", "startup_failure")
