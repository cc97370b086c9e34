"""Builds a day of `signals` and `histograms`: from the engines' metrics and logs, then with the joined requests."""

from datetime import datetime
from pathlib import Path

import polars as pl
import pyarrow as pa

from llmortem.lake.days import DayDatabase, open_day
from llmortem.lake.store import Lake
from llmortem.lake.tables import HISTOGRAMS, REQUESTS, SIGNALS

SIGNAL_TABLES = (SIGNALS, HISTOGRAMS)
_FROM_ENGINES = ("engine_signals", "engine_histograms")
_FIRST_TO_LOG_COMPUTED_TOKENS = 16


def log_versions(runs: pl.DataFrame) -> pl.DataFrame:
    """For each run, whether its log's prompt throughput leaves out cached tokens. Null if the version is unknown."""
    minor = pl.col("version").str.extract(r"^0\.(\d{1,4})\.").cast(pl.Int64)
    # A build without its tags calls itself 0.1.
    is_known = (pl.col("engine") == "vllm") & (minor > 1)
    return runs.select(
        "server", "started_at", logs_computed_tokens=pl.when(is_known).then(minor >= _FIRST_TO_LOG_COMPUTED_TOKENS)
    )


def engine_signals(database: DayDatabase, versions: pl.DataFrame) -> dict[str, pa.Table]:
    """What the engines say of themselves, by the name under which `write_signals` gives it to the models."""
    database.connection.from_arrow(versions.to_arrow()).create("versions")
    database.run("engine_histograms", "engine_signals")
    return {name: database.connection.table(name).to_arrow_table() for name in _FROM_ENGINES}


def write_signals(
    lake: Lake,
    bounds: tuple[datetime, datetime],
    engines: dict[str, pa.Table],
    placed: pl.DataFrame,
    requests: Path,
    tasks: int,
) -> dict[str, tuple[Path, int]]:
    """The file and the number of rows of each of `SIGNAL_TABLES`."""
    deployments = placed.drop_nulls("server").group_by("server").agg(pl.col("deployment").min())
    with open_day(lake, bounds, tasks) as database:
        for name, rows in (engines | {"deployments": deployments.to_arrow()}).items():
            database.connection.from_arrow(rows).create(name)
        database.attach(REQUESTS.name, REQUESTS, [requests])
        database.run("timed_requests")
        return {table.name: database.write(table) for table in SIGNAL_TABLES}
