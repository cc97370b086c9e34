"""The `server_runs` table. Months of records are first cut down to the few that mark a run's edges."""

import numpy as np
import polars as pl

from llmortem.align.curves import HOUR_US, MINUTE_US, slices
from llmortem.align.runs import LifecycleRecord, Seen, build_runs
from llmortem.lake.tables import SERVER_RUNS
from llmortem.text.origins import SHARED

_RUN_TIMES = ["started_at", "ready_at", "ended_at", "last_seen_at"]
_COLUMNS = (
    "stream", "server", "deployment", "server_role", "role", "kind", "is_engine", "clock", "path", "hour", "first_at",
    "last_at", "shift_us", "active_minutes",
)  # fmt: skip
_EDGE_US = 2 * HOUR_US


def server_runs(placed: pl.DataFrame, records: pl.DataFrame) -> pl.DataFrame:
    """`records` are the lifecycle records, each with its `server`, its `stream` and its time on UTC as `at`."""
    is_engine, is_launch = pl.col("is_engine").any().over("stream").fill_null(False), pl.col("kind") == "launch"
    # Where a command or a pod's description is all that shows an engine, the text beside it is that engine's log.
    is_launched = pl.col("server").is_in(records.filter(is_launch)["server"].implode())
    has_log = (pl.col("is_engine") & (pl.col("role") == "log")).fill_null(False).any().over("server")
    placed = (
        placed.select(_COLUMNS)
        .filter(~pl.col("server").str.contains(SHARED, literal=True))
        .with_columns(is_engine=is_engine)
        .filter(
            pl.col("server").is_not_null(), pl.col("is_engine") | (is_launched & ~has_log & (pl.col("role") == "log"))
        )
    )
    records = records.filter(pl.col("stream").is_in(placed["stream"].implode()) | is_launch)
    # The same record in two overlapping exports is one record.
    same = [pl.col("server"), pl.col("at") // 1_000_000, pl.col("kind"), pl.col("message")]
    records = records.sort("at", "path", "line").with_columns(nth=pl.int_range(pl.len()).over("source", *same))
    records = records.filter(pl.int_range(pl.len()).over("nth", *same) == 0)
    # Each scrape says these again, and only the first and the last time matter.
    message = pl.col("message")
    is_repeat = (message.eq_missing(message.shift(1)) & message.eq_missing(message.shift(-1))).over("server", "kind")
    records = records.filter(~(pl.col("kind").is_in(["process_start", "cache_config"]) & is_repeat))
    records = _without_middles(records)
    records_of = records.select("server", *LifecycleRecord._fields).rows_by_key("server")
    # A paste without times is placed at its file's date, which says nothing of how long a run lasted.
    is_dated = pl.col("clock") != "undated"
    seen = placed.filter(pl.col("kind").is_in(["logs", "samples"]), is_dated | ~is_dated.any().over("server", "kind"))
    times = pl.col("hour", "first_at", "last_at") + pl.col("shift_us")
    seen = _near_records(seen.select("server", "kind", "path", "active_minutes", times), records)
    is_log = pl.col("kind") == "logs"
    seen_of = seen.select("server", "first_at", "last_at", "path", is_log).rows_by_key("server")
    logs = seen.filter(is_log, pl.col("active_minutes") > 0).sort("server")
    hours, bits = (logs["hour"] // MINUTE_US).to_numpy(), logs["active_minutes"].to_numpy()
    logs_of = {server: slice(at, at + length) for server, at, length in slices(logs, "server").iter_rows()}
    rows = []
    for server, deployment, role in placed.select("server", "deployment", "server_role").unique().iter_rows():
        own = logs_of.get(server, slice(0))
        active = np.unique((hours[own, None] + np.arange(60))[(bits[own, None] >> np.arange(60)) & 1 > 0])
        found = build_runs(
            [*map(LifecycleRecord._make, records_of[server])], [*map(Seen._make, seen_of[server])], active
        )
        rows += [{"server": server, "deployment": deployment, "role": role, **row} for row in found]
    schema = pl.Schema({**SERVER_RUNS.dtypes, **dict.fromkeys(_RUN_TIMES, pl.Int64())})
    return SERVER_RUNS.conform(pl.DataFrame(rows, schema=schema)).sort("server", "started_at", maintain_order=True)


def _without_middles(records: pl.DataFrame) -> pl.DataFrame:
    """Between two steps of a server's life, only the first and the last of each kind of error matter."""
    is_error = pl.col("kind").is_in(["error", "context", "feature"])
    is_step = ~is_error & ~pl.col("kind").is_in(["process_start", "cache_config"])
    alike = pl.struct("server", "kind", "message", is_step.cum_sum().over("server").alias("step"))
    return records.filter(~is_error | alike.is_first_distinct() | alike.is_last_distinct())


def _near_records(segments: pl.DataFrame, records: pl.DataFrame) -> pl.DataFrame:
    """The segments next to a record, or to either end of their server's data. No run begins or ends in the others."""
    first = pl.col("first_at")
    ordered = segments.sort("first_at", "path").join_asof(
        records.select("server", "at"), left_on="first_at", right_on="at", by="server", check_sortedness=False
    )
    is_edge = (first - first.min() <= _EDGE_US) | (first.max() - first <= _EDGE_US)
    return ordered.filter(is_edge.over("server", "kind", "at", pl.col("active_minutes") > 0))
