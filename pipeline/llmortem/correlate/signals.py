"""Builds a day of `signals`: first from the engines' metrics and logs, then with the day's joined requests."""

from datetime import datetime
from pathlib import Path

import polars as pl
import pyarrow as pa

from llmortem.lake.days import DayDatabase, open_day
from llmortem.lake.store import Lake
from llmortem.lake.tables import REQUESTS, SIGNALS

_FIRST_TO_LOG_COMPUTED_TOKENS = 16


def log_versions(runs: pl.DataFrame) -> pl.DataFrame:
    """For each run, whether its log's prompt throughput leaves out cached tokens. Null if the version is unknown."""
    minor = pl.col("version").str.extract(r"^0\.(\d{1,4})\.").cast(pl.Int64)
    # A build without its tags calls itself 0.1.
    is_known = (pl.col("engine") == "vllm") & (minor > 1)
    return runs.select(
        "server", "started_at", logs_computed_tokens=pl.when(is_known).then(minor >= _FIRST_TO_LOG_COMPUTED_TOKENS)
    )


def engine_signals(database: DayDatabase, versions: pl.DataFrame) -> pa.Table:
    database.connection.from_arrow(versions.to_arrow()).create("versions")
    database.run("engine_signals")
    return database.connection.table("engine_signals").to_arrow_table()


def write_signals(
    lake: Lake, bounds: tuple[datetime, datetime], engines: pa.Table, placed: pl.DataFrame, requests: Path, tasks: int
) -> tuple[Path, int]:
    deployments = placed.drop_nulls("server").group_by("server").agg(pl.col("deployment").min())
    with open_day(lake, bounds, tasks) as database:
        database.connection.from_arrow(engines).create("engine_signals")
        database.connection.from_arrow(deployments.to_arrow()).create("deployments")
        database.attach(REQUESTS.name, REQUESTS, [requests])
        return database.write(SIGNALS)
