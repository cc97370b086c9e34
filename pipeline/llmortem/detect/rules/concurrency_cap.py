"""How concurrency_cap shows in gauges."""

import polars as pl

from llmortem.detect.rules.readings import (
    GENERATION_RATE,
    IS_AT_CAP,
    IS_FLOWING,
    IS_QUEUED,
    NEAR_CAP,
    PROMPT_RATE,
    RUNNING,
    WAITS_FOR_ADAPTER,
    is_cache_tight,
    stretches,
)
from llmortem.detect.rules.terms import percent, say, whole
from llmortem.settings import Thresholds

_PLATEAU_READINGS = 3
_FLAT = 0.99


def window_rule(readings: pl.DataFrame, t: Thresholds) -> pl.DataFrame:
    has_room = ~is_cache_tight(t) & (pl.col("preemptions").fill_null(0) == 0)
    found = stretches(
        readings,
        IS_QUEUED & IS_FLOWING & has_room & (RUNNING > 0) & (IS_AT_CAP | ~WAITS_FOR_ADAPTER),
        cap=pl.col("cap").first(),
        at_cap=(pl.col("cap") * NEAR_CAP <= RUNNING).sum(),
        flat=(RUNNING.max() * _FLAT <= RUNNING).sum(),
        # While SGLang only prefills, no request ends, so its running count is flat at any level.
        only_prefills=(GENERATION_RATE.count() == 0) & (PROMPT_RATE.count() > 0) & (pl.col("source").first() == "log"),
    )
    cap, is_known = pl.col("cap"), pl.col("cap").is_not_null()
    is_plateau = (
        (pl.col("flat") >= _PLATEAU_READINGS)
        & (pl.col("flat") * 2 >= pl.col("readings"))
        & pl.col("peak_kv").is_not_null()
        & ~pl.col("only_prefills")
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
