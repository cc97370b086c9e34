"""The caller behind a rise in work."""

from datetime import UTC, datetime

import polars as pl

from llmortem.detect.slowdowns.found import Caller, Change
from llmortem.lake.days import days_between
from llmortem.lake.store import Lake
from llmortem.lake.tables import REQUESTS

_LEAST_SHARE_OF_RISE, _LEAST_GAIN_IN_SHARE = 0.5, 0.1


def top_caller(lake: Lake, deployment: str, servers: list[str], *periods: tuple[int, int]) -> Caller | None:
    """The caller that accounts for most of the rise in tokens or requests from one period to the next, if one does."""
    before, during = ([datetime.fromtimestamp(at, UTC) for at in period] for period in periods)
    started = pl.col("started_at")
    requests = (
        lake.scan(REQUESTS, days_between(before[0], during[1]))
        .filter(pl.col("deployment") == deployment, pl.col("server").is_in(servers).fill_null(True))
        .filter(started.is_between(before[0], before[1]) | started.is_between(during[0], during[1]))
        .group_by("caller", is_slow=started >= during[0])
        .agg(
            requests=pl.len(),
            **{
                f"{kind} tokens": pl.col(name).sum()
                for kind, name in (("prompt", "prompt_tokens"), ("output", "completion_tokens"))
            },
        )
        .unpivot(index=["caller", "is_slow"], variable_name="unit")
    )
    old, new = (pl.col("value").filter(is_slow=is_slow).sum() for is_slow in (False, True))
    growth = (during[1] - during[0]) / (before[1] - before[0])
    callers = (
        requests.group_by("caller", "unit")
        .agg(old=old * growth, new=new.cast(pl.Float64))
        .with_columns(
            old_share=(pl.col("old") / pl.col("old").sum().over("unit")).fill_nan(0),
            new_share=pl.col("new") / pl.col("new").sum().over("unit"),
            total_rise=(pl.col("new") - pl.col("old")).sum().over("unit"),
        )
        .with_columns(gain=pl.col("new_share") - pl.col("old_share"))
        .filter(
            pl.col("caller").is_not_null(),
            pl.col("new") - pl.col("old") >= _LEAST_SHARE_OF_RISE * pl.col("total_rise").clip(1),
            pl.col("gain").is_between(_LEAST_GAIN_IN_SHARE, 1),
        )
        .sort("gain", "caller", "unit", descending=True)
        .collect()
    )
    if callers.is_empty():
        return None
    top = callers.row(0, named=True)
    return Caller(top["caller"], top["unit"], Change(top["old_share"], top["new_share"]))
