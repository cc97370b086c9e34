"""Checks that the figures mean something: baselines give the product's rows, and the product finds the truth."""

from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import polars as pl
from polars.testing import assert_frame_equal, assert_series_equal

from llmortem.lake.store import Lake
from tests.benchmarks.measure import BenchmarkError
from tests.synthetic.scenario import Incident, Truth

# The baselines leave these out, or number things in their own way. Every other staged column must be equal.
NOT_COMPARED = {
    "logs": ["segment"],
    "samples": ["segment", "line", "series_id"],
    "requests": ["segment", "tool_calls", "has_nan_logprobs", "distinct_word_ratio", "clause_end_ratio"],
    "spans": ["segment"],
}
ORDER = {"logs": ["line"], "samples": ["written_at", "value"], "requests": ["line"], "spans": ["line", "request_id"]}
# Requests that are caught by an incident begin up to a timeout before it, and its queue takes as long to drain.
SLACK = timedelta(seconds=90)
COVERAGE = 0.4
# The generator fills the cache with a burst of long work, so that is a right name for it too.
UPSTREAM = {"kv_cache_exhaustion": "longer_answers"}


def require_same_rows(lake_folder: Path, table: str, baseline_file: Path) -> None:
    lake = Lake(lake_folder)
    ours = pl.read_parquet([lake.staged(name) for name, kind in lake.manifest().staged.items() if kind == table])
    theirs = pl.read_parquet(baseline_file)
    if table == "samples" and ours["series_id"].n_unique() != theirs["series_id"].n_unique():
        raise BenchmarkError("The baseline and llmortem find different numbers of series.")
    names = [name for name in ours.columns if name not in NOT_COMPARED[table]]
    ours, theirs = (rows.select(names).sort(ORDER[table]) for rows in (ours, theirs))
    if "error" in names:
        # The baselines do not mask what an error quotes.
        ours, theirs = (rows.with_columns(pl.col("error").str.extract("^[^']*", 0)) for rows in (ours, theirs))
    try:
        assert_frame_equal(ours.drop("written_at"), theirs.drop("written_at"))
        # Nanoseconds may be rounded or cut off.
        times = (rows["written_at"].cast(pl.Float64) for rows in (ours, theirs))
        assert_series_equal(*times, rel_tol=0, abs_tol=1)
    except AssertionError as error:
        raise BenchmarkError(f"llmortem (left) and its baseline (right) give different {table}: {error}") from None


def misdiagnoses(truths: list[Truth], found: list[dict[str, Any]]) -> list[str]:
    """What is wrong with `found`: rows of `server`, `cause`, and `start_s` and `end_s` since the epoch."""
    planted = [(truth.server, incident) for truth in truths for incident in truth.incidents]
    problems, unexplained = [], dict(enumerate(planted))
    for row in found:
        covered = {
            n: each for n, (server, each) in unexplained.items() if server == row["server"] and _covers(row, each)
        }
        if _spans_exactly(row, list(covered.values())):
            unexplained = {n: each for n, each in unexplained.items() if n not in covered}
        else:
            problems.append(f"extra {row['cause']} on {row['server']}, {_span(*_times(row))}")
    return [f"missed {p.cause} on {server}, {_span(p.start, p.end)}" for server, p in unexplained.values()] + problems


def _covers(row: dict[str, Any], planted: Incident) -> bool:
    start, end = _times(row)
    overlap = min(end, planted.end) - max(start, planted.start)
    is_named = row["cause"] in (planted.cause, UPSTREAM.get(planted.cause))
    return is_named and overlap >= (-SLACK if planted.cause == "gpu_oom" else COVERAGE * planted.duration)


def _spans_exactly(row: dict[str, Any], planted: list[Incident]) -> bool:
    """On shortened days a fault comes back within hours, and its episodes are then one incident."""
    start, end = _times(row)
    return (
        bool(planted) and min(p.start for p in planted) - SLACK <= start <= end <= max(p.end for p in planted) + SLACK
    )


def _times(row: dict[str, Any]) -> tuple[datetime, datetime]:
    return datetime.fromtimestamp(row["start_s"], UTC), datetime.fromtimestamp(row["end_s"], UTC)


def _span(start: datetime, end: datetime) -> str:
    return f"{start:%m-%d %H:%M:%S} to {end:%m-%d %H:%M:%S}"
