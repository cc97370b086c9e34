"""Any busy service has short surges and queues. They are mere bursts once a deployment has served for a while."""

from typing import NamedTuple

import polars as pl

BURST_S = 300
"""What stands for this long is no burst."""
FIRST_HOURS_S = 6 * 3600
"""Until a deployment has served for this long, on any pods, its usual traffic is unknown, and a burst is news."""
SHORT_QUEUE = '{"is_burst": true}'
"""The parameters of a finding that may be a burst."""
# Prompts crowd the steps far more often than a limit is reached.
_FOR_PREFILLS_US, _FOR_LIMITS_US = 3600 * 10**6, FIRST_HOURS_S * 10**6
_START = pl.col("start")


class FirstHours(NamedTuple):
    """Of a deployment. Times are in microseconds, and an end is None until it is reached."""

    deployment: str
    start: int
    prefills_end: int | None
    limits_end: int | None


def first_hours(runs: pl.DataFrame) -> list[FirstHours]:
    """Only the time in which some replica was up counts. `runs` have `start` and `last_seen` in microseconds."""
    end = pl.col("last_seen").cum_max()
    added = (end - pl.max_horizontal(_START, end.shift())).clip(0)

    def reached(length_us: int) -> pl.Expr:
        return (end - (added.cum_sum() - length_us)).filter(added.cum_sum() >= length_us).first()

    served = runs.drop_nulls(["deployment", "ready_at"]).sort("start", "server").group_by("deployment")
    rows = served.agg(_START.first(), prefills_end=reached(_FOR_PREFILLS_US), limits_end=reached(_FOR_LIMITS_US))
    return [*map(FirstHours._make, rows.rows())]


def bursts_among_findings(runs: pl.DataFrame) -> pl.Expr:
    """The test, for findings with their `start` in microseconds."""
    hours = first_hours(runs)

    def end(name: str) -> pl.Expr:
        ends = {first.deployment: getattr(first, name) for first in hours}
        return pl.col("deployment").replace_strict(ends, default=None, return_dtype=pl.Int64)

    since = pl.when(pl.col("cause").str.starts_with("prefill")).then(end("prefills_end")).otherwise(end("limits_end"))
    return ((pl.col("parameters") == SHORT_QUEUE) & (since <= _START)).fill_null(False)
