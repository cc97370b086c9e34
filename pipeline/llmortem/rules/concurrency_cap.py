"""How concurrency_cap shows in gauges."""

import polars as pl

from llmortem.rules.readings import IS_FLOWING, IS_QUEUED, NEAR_CAP, RUNNING, is_cache_tight, stretches
from llmortem.rules.terms import percent, say, whole
from llmortem.settings import Thresholds

_PLATEAU_READINGS = 3
_FLAT = 0.99


def window_rule(readings: pl.DataFrame, t: Thresholds) -> pl.DataFrame:
    has_room = ~is_cache_tight(t) & (pl.col("preemptions").fill_null(0) == 0)
    found = stretches(
        readings,
        IS_QUEUED & IS_FLOWING & has_room & (RUNNING > 0),
        cap=pl.col("cap").first(),
        at_cap=(pl.col("cap") * NEAR_CAP <= RUNNING).sum(),
        flat=(RUNNING.max() * _FLAT <= RUNNING).sum(),
    )
    cap, is_known = pl.col("cap"), pl.col("cap").is_not_null()
    is_plateau = (
        (pl.col("flat") >= _PLATEAU_READINGS)
        & (pl.col("flat") * 2 >= pl.col("readings"))
        & pl.col("peak_kv").is_not_null()
    )
    is_capped = pl.when(is_known).then(pl.col("at_cap") >= 2).otherwise(is_plateau)
    return found.filter(is_capped & (pl.col("seconds") >= t.queue_min_s)).with_columns(
        symptom=pl.lit("at_cap"),
        confidence=pl.when(is_known).then(pl.lit("confirmed")).otherwise(pl.lit("likely")),
        statement=say(
            "For about {} s the running count stayed at {}, with up to {} waiting and the KV cache at no more than "
            "{}%.",
            whole("seconds"),
            pl.when(is_known).then(say("the cap of {}", cap)).otherwise(say("{}", "peak_running")),
            "peak_waiting",
            percent("peak_kv"),
        ),
    )
