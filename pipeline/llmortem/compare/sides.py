"""One side of a comparison: some servers over some time, and their rows without warm-up."""

from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any, NamedTuple

import polars as pl

from llmortem.compare.rollouts import best_known
from llmortem.detect.lost_targets import MAY_BE_STOPPED
from llmortem.lake.days import MARGIN, days_between
from llmortem.lake.schema import Table
from llmortem.lake.serving import ServingRun, as_runs, has_failed
from llmortem.lake.store import Lake
from llmortem.lake.tables import HISTOGRAMS, INCIDENTS, OUTCOMES, REQUESTS, SIGNALS
from llmortem.measures.definitions import STEP_S

# After a start the prefix cache is empty and kernels are still being compiled. A short run gives up only a share.
WARM_UP, WARM_UP_SHARE = timedelta(minutes=5), 0.15
IS_BUSY = (pl.col("output_tokens") > 0) | (pl.col("requests") > 0)
_IS_ANSWERED = (pl.col("http_status").fill_null(200) < 400) & pl.col("symptom").ne_missing("connection_refused")
IS_TIMED = (pl.col("latency_s") > 0) & (_IS_ANSWERED | pl.col("symptom").eq_missing("timeout"))
"""A quick refusal would flatter the server. A timeout stays in, at the time that it took to give up."""
_STEP = timedelta(seconds=STEP_S)
_AT = pl.col("started_at")


class Extent(NamedTuple):
    """The data that a side's figures come from."""

    servers: list[str]
    requests: int
    period: tuple[datetime, datetime] | None = None
    lacks_warm_up: bool = False
    is_at_its_limit: bool = False
    """Whether it had more work than it could do, so that its throughput is its capacity."""


@dataclass(frozen=True)
class Side:
    lake: Lake
    runs: pl.DataFrame = field(repr=False)
    """The lake's `serving_runs`."""
    deployment: str
    since: datetime
    until: datetime
    name: str = ""
    """What the user called it, where its times do not say."""
    servers: tuple[str, ...] | None = None
    """None is the whole deployment."""
    starts_cold: bool = False
    """Whether its first traffic is warm-up even where no start is seen, as a benchmark's is."""
    own_runs: tuple[ServingRun, ...] | None = None
    """The runs that it stands for, where its times do not say: a rollout's new replicas may fail before they serve."""

    def rows(self, table: Table, at: pl.Expr = _AT) -> pl.LazyFrame:
        rows = self.lake.scan(table, days_between(self.since - MARGIN, self.until), published=True)
        if self.servers is not None:
            is_member = pl.col("server").is_in(self.servers)
        elif "deployment" in table.names:
            is_member = pl.col("deployment") == self.deployment
        else:
            is_member = pl.col("server").is_in(self.runs.filter(deployment=self.deployment)["server"].to_list())
        return rows.filter(is_member, at.is_between(self.since, self.until, closed="left"))

    @cached_property
    def served_by(self) -> list[ServingRun]:
        if self.own_runs is not None:
            return list(self.own_runs)
        runs = self.runs.filter(self.until > _AT, pl.col("down_at") >= self.since, deployment=self.deployment)
        return [run for run in as_runs(runs) if self.servers is None or run["server"] in self.servers]

    @property
    def run(self) -> ServingRun | None:
        return best_known(self.served_by) if self.served_by else None

    @cached_property
    def crashes(self) -> int:
        """Failed starts included, and outages that left no error."""
        outages = self.rows(OUTCOMES, pl.col("first_at")).filter(kind="outage", outcome="unexplained")
        outages = outages.filter(~pl.col("message").fill_null("").str.ends_with(MAY_BE_STOPPED))
        return int(outages.select(pl.col("records").sum()).collect().item()) + sum(
            has_failed(run) and (self.own_runs is not None or run["down_at"] <= self.until) for run in self.served_by
        )

    @property
    def is_never_ready(self) -> bool:
        """Whether servers were started, and none of them came up."""
        starts = self.served_by
        return bool(starts) and all(run["up_at"] is None for run in starts) and self.steps.is_empty()

    @cached_property
    def unfinished_starts(self) -> list[timedelta]:
        """For each server whose last start neither got ready nor failed, how long it is known to have had."""
        runs = self.runs.filter(deployment=self.deployment)
        last_starts = dict(runs.group_by("server").agg(_AT.max()).iter_rows())
        heard_until = runs.select(pl.max("down_at")).item()
        return [
            (run["down_at"] if run["end_reason"] else heard_until) - run["started_at"]
            for run in self.served_by
            if run["up_at"] is None and not has_failed(run) and run["started_at"] == last_starts[run["server"]]
        ]

    @cached_property
    def incidents(self) -> list[dict[str, Any]]:
        is_member = pl.col("server").is_in(self.servers) if self.servers else pl.col("deployment") == self.deployment
        rows = self.lake.scan(INCIDENTS, published=True)
        return (
            rows.filter(is_member, "is_dated", self.until > _AT, pl.col("ended_at") >= self.since).collect().to_dicts()
        )

    @cached_property
    def steps(self) -> pl.DataFrame:
        """Its rows of `signals` from the first traffic to the last, with `is_warm`."""
        steps = self.rows(SIGNALS).filter(self.until >= _AT + _STEP).collect()
        first, last = _AT.filter(IS_BUSY).min(), _AT.filter(IS_BUSY).max()
        steps = steps.filter(_AT.is_between(first, last)).sort("started_at")
        # Traffic ended somewhere within the last step, unless the side did.
        steps = steps.filter((_AT.max() > _AT) | (_AT.min() == _AT) | (self.until < _AT + 2 * _STEP))
        return self.with_warmth(steps, IS_BUSY)

    def with_warmth(self, rows: pl.DataFrame, is_busy: pl.Expr) -> pl.DataFrame:
        """Warm-up runs from a run's first traffic. `rows` are in the order of `started_at`."""
        starts = self.runs.filter(pl.col("up_at") > self.since - WARM_UP, deployment=self.deployment)
        starts = starts.select("server", "up_at", run_at="started_at").sort("run_at")
        if starts["server"].n_unique() == 1 and self.runs.filter(deployment=self.deployment)["server"].n_unique() == 1:
            rows = rows.with_columns(pl.col("server").fill_null(starts["server"][0]))
        rows = rows.join_asof(starts, left_on="started_at", right_on="run_at", by="server", check_sortedness=False)
        run, up_at = ("server", "run_at"), pl.col("up_at")
        first = _AT.filter(is_busy).min().over(run)
        began = pl.when(up_at < self.since).then(up_at).when(up_at.is_not_null() | self.starts_cold).then(first)
        warm_up = pl.min_horizontal((_AT.max().over(run) - began) * WARM_UP_SHARE, WARM_UP)
        return rows.with_columns(is_warm=(began + warm_up <= _AT).fill_null(True)).drop("run_at", "up_at")

    @cached_property
    def requests(self) -> pl.DataFrame:
        """The traced requests that ended in it, with `is_warm`. `started_at` is replaced by their end."""
        ended = pl.coalesce("ended_at", "started_at")
        rows = (
            self.rows(REQUESTS, ended)
            .filter("is_dated", self.since <= _AT, pl.col("has_client_record") | pl.col("has_span"))
            .filter(pl.col("is_served").ne_missing(False))
            .select(
                "server", "cause", "is_callers_fault", "symptom", "has_client_record",
                "http_status", "latency_s", "ttft_s",
                "prompt_tokens", "completion_tokens", started_at=ended,
            )
            .sort("started_at")
            .collect()
        )  # fmt: skip
        return self.with_warmth(rows, _AT.is_not_null())

    @property
    def has_client_records(self) -> bool:
        return bool(self.requests["has_client_record"].any())

    @property
    def timed_requests(self) -> pl.DataFrame:
        return self.requests.filter("is_warm", IS_TIMED)

    @property
    def traced_per_s(self) -> float | None:
        """The rate of its traced requests, failed ones included."""
        span = self.requests.select(_AT.max() - _AT.min()).item()
        return (self.requests.height - 1) / span.total_seconds() if span else None

    @cached_property
    def histograms(self) -> pl.DataFrame:
        """The engine's own, in its warm steps."""
        warm = self.steps.lazy().filter("is_warm").select("server", "started_at")
        return self.rows(HISTOGRAMS).filter(source="metrics").join(warm, ["server", "started_at"], how="semi").collect()
