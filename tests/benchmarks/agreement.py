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


def require_same_rows(lake_folder: Path, table: str, baseline_file: Path) -> None:
    lake = Lake(lake_folder)
    ours = pl.read_parquet([lake.staged(name) for name, kind in lake.manifest().staged.items() if kind == table])
    theirs = pl.read_parquet(baseline_file)
    if table == "samples" and ours["series_id"].n_unique() != theirs["series_id"].n_unique():
        raise BenchmarkError("The baseline and llmortem find different numbers of series.")
    names = [name for name in ours.columns if name not in NOT_COMPARED[table]]
    ours, theirs = (rows.select(names).sort(ORDER[table]) for rows in (ours, theirs))
    try:
        assert_frame_equal(ours.drop("written_at"), theirs.drop("written_at"))
        # Nanoseconds may be rounded or cut off.
        times = (rows["written_at"].cast(pl.Float64) for rows in (ours, theirs))
        assert_series_equal(*times, rel_tol=0, abs_tol=1)
    except AssertionError as error:
        raise BenchmarkError(f"llmortem (left) and its baseline (right) give different {table}: {error}") from None


def misdiagnoses(truths: list[Truth], found: list[dict[str, Any]]) -> list[str]:
    """What is wrong with `found`: rows of `server`, `cause`, and `start_s` and `end_s` since the epoch."""
    problems, unexplained = [], list(found)
    for truth in truths:
        for planted in truth.incidents:
            matches = [row for row in unexplained if row["server"] == truth.server and _is_match(planted, row)]
            if matches:
                unexplained.remove(matches[0])
            else:
                problems.append(f"missed {planted.cause} on {truth.server}, {_span(planted.start, planted.end)}")
    return problems + [f"extra {row['cause']} on {row['server']}, {_span(*_times(row))}" for row in unexplained]


def _is_match(planted: Incident, row: dict[str, Any]) -> bool:
    start, end = _times(row)
    overlap = min(end, planted.end) - max(start, planted.start)
    is_covered = planted.cause == "gpu_oom" or overlap >= COVERAGE * planted.duration
    return row["cause"] == planted.cause and is_covered and planted.start - SLACK <= start <= end <= planted.end + SLACK


def _times(row: dict[str, Any]) -> tuple[datetime, datetime]:
    return datetime.fromtimestamp(row["start_s"], UTC), datetime.fromtimestamp(row["end_s"], UTC)


def _span(start: datetime, end: datetime) -> str:
    return f"{start:%m-%d %H:%M:%S} to {end:%m-%d %H:%M:%S}"
