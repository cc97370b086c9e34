"""What the lake holds about one deployment in a period."""

import math
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import cached_property
from typing import Self

import duckdb
import polars as pl

from llmortem.catalog import Run
from llmortem.lake.notes import Exclusion
from llmortem.measures.definitions import STEP_S
from llmortem.model.work import BLOCK_S, blocks_of, computed_tokens
from llmortem.plan.selection import Selection, rows
from llmortem.times.typed import Span

SIZES_PER_HOUR = 512
# While one of these lasts, the engine's speed says nothing about its capacity.
_ENGINE_FAULTS = ["engine_slowdown", "engine_stall", "gpu_throttling"]
# Runs that differ in one of these are different deployments, as far as speed and the queue go.
_SHAPING_SETTINGS = (
    "model", "version", "quantization", "kv_cache_dtype", "speculative_config",
    "tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size",
    "max_num_seqs", "max_num_batched_tokens", "enable_prefix_caching", "gpu_memory_utilization",
)  # fmt: skip
_SHORTEST_SINCE_CHANGE = timedelta(minutes=10)
# About 5,000 blocks. More would cost time, and make the fit no better.
_MOST_FITTED_ROWS = 30_000
_SHORT_BLOCK_S, _SHORT_PERIOD_S = 20, 1200
# Recorded requests stand for the traffic if they are at least this share of it.
_RECORDED_SHARE = 0.8


@dataclass(frozen=True)
class History:
    deployment: str
    since: datetime
    until: datetime
    steps: pl.DataFrame
    """sql/plan/steps.sql, with `arrivals`, and the requests `counted` with its prompt tokens. Both may be null."""
    blocks: pl.DataFrame
    """A fair sample."""
    busiest_blocks: pl.DataFrame
    selection: Selection
    """Requests and histograms are many, so only those of the hours in question are read from it."""
    is_recorded: bool
    """Whether the recorded requests stand for the traffic."""
    run: Run
    """The newest."""
    changed_at: datetime | None
    """When the last server with other settings stopped. There are blocks only from then on."""
    remarks: tuple[str, ...]

    @cached_property
    def has_requests(self) -> bool:
        return bool(self.steps["arrivals"].sum() > 0)

    @cached_property
    def since_change(self) -> Self:
        return self.between(self.changed_at, self.until) if self.changed_at and self.changed_at > self.since else self

    def between(self, since: datetime, until: datetime) -> Self:
        is_in = pl.col("started_at").is_between(since, until, "left")
        return replace(
            self,
            since=since,
            until=until,
            steps=self.steps.filter(is_in),
            blocks=self.blocks.filter(is_in),
            busiest_blocks=self.busiest_blocks.filter(is_in),
        )

    def recorded(self, hours: list[int]) -> pl.DataFrame:
        """Some requests' sizes in each of these hours, which count from the epoch."""
        return self.selection.rows("recorded", hours=hours, most=SIZES_PER_HOUR)

    def histograms(self, *measures: str, hours: list[int] | None = None) -> pl.DataFrame:
        """By the hour. Without `hours`, of all that it reaches into."""
        hours = hours or list(range(int(self.since.timestamp() // 3600), math.ceil(self.until.timestamp() / 3600)))
        return self.selection.rows("histograms", measures=list(measures), hours=hours)


def read_history(
    connection: duckdb.DuckDBPyConnection, deployment: str, span: Span, excluded: list[tuple[Exclusion, Span]]
) -> History:
    """Without the engine's faults or what the notes exclude."""
    since, until = span
    runs = rows(connection, "runs", deployment=deployment, since=since, until=until)
    run, remarks = Run(runs.row(-1, named=True)) if runs.height else Run(), []
    changed_at = _last_change(runs, run, since)
    if changed_at and until - changed_at < _SHORTEST_SINCE_CHANGE:
        changed_at = None
        remarks.append("Its servers ran with different settings. The plan takes the newest server's for all.")
    elif changed_at:
        remarks.append("Speed is fitted since the last change of model, version or settings.")
    faults = rows(connection, "faults", deployment=deployment, causes=_ENGINE_FAULTS, since=since, until=until).rows()
    if faults:
        remarks.append("Times at which an engine was slow or stalled are left out.")
    notes = [(rule.server, times) for rule, times in excluded if rule.deployment in (None, deployment)]
    selection = Selection(connection, deployment, span, [(None, fault) for fault in faults], notes)

    steps = selection.rows("steps").with_columns(
        computed_tokens=computed_tokens(), counted=pl.coalesce("ttft_count", "requests")
    )
    is_recorded = steps.select(pl.sum("recorded") >= _RECORDED_SHARE * pl.sum("requests").clip(1)).item()
    fitted_since = changed_at or since
    every = math.ceil(max(steps.filter(pl.col("started_at") >= fitted_since)["replicas"].sum(), 1) / _MOST_FITTED_ROWS)
    block_s = (
        BLOCK_S
        if min(steps.height * STEP_S, (until - fitted_since).total_seconds()) > _SHORT_PERIOD_S
        else _SHORT_BLOCK_S
    )
    return History(
        deployment=deployment,
        since=since,
        until=until,
        steps=steps.with_columns(arrivals=pl.col("recorded").cast(pl.Float64) if is_recorded else _arrivals()),
        blocks=blocks_of(selection.rows("fitted", since=fitted_since, every=every), runs, block_s),
        busiest_blocks=blocks_of(selection.rows("busiest", since=fitted_since), runs, block_s),
        selection=selection,
        is_recorded=is_recorded,
        run=run,
        changed_at=changed_at,
        remarks=tuple(remarks),
    )


def _last_change(runs: pl.DataFrame, newest: Run, since: datetime) -> datetime | None:
    """When the last run with other settings than the newest was last seen. A log without a launch shows none."""
    ends = [
        row["last_at"]
        for row in runs.iter_rows(named=True)
        if row["is_launch_logged"] and newest.get("is_launch_logged") and row["last_at"] > since
        if any(Run(row).value(name) != newest.value(name) for name in _SHAPING_SETTINGS)
    ]
    return max(ends, default=None)


def _arrivals() -> pl.Expr:
    """Requests are counted when they leave the queue, or later. Those that joined it in the step are added back."""
    counted = pl.col("counted")
    arrived = counted.fill_null(0).cum_sum() + pl.col("waiting").fill_null(0)
    return pl.when(counted.is_not_null()).then(arrived.cum_max().diff().fill_null(arrived))
