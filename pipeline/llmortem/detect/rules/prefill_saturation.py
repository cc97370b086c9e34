"""How prefill_saturation shows in gauges."""

import polars as pl

from llmortem.detect.rules.readings import (
    GENERATION_RATE,
    IS_AT_CAP,
    IS_QUEUED,
    PROMPT_RATE,
    WAITING,
    is_cache_tight,
    stretches,
)
from llmortem.detect.rules.terms import percent, say, whole
from llmortem.settings import Thresholds

# A few long prompts in the queue are prefill_interference.
_MANY_WAITING = 16
# Prefill computes at least this many tokens in the time that decoding takes for one, so fewer cannot fill the steps.
_PROMPT_TOKENS_PER_OUTPUT = 8
# A prompt's tokens are booked at once, so single readings scatter around the plateau.
_PLATEAU_SHARE = 0.6


def window_rule(readings: pl.DataFrame, t: Thresholds) -> pl.DataFrame:
    has_room = ~is_cache_tight(t) & pl.col("kv_usage_ratio").is_not_null() & (pl.col("preemptions").fill_null(0) == 0)
    found = stretches(
        readings.with_columns(best_rate=PROMPT_RATE.rolling_mean(3, min_samples=1).quantile(0.95).over("lane")),
        IS_QUEUED & has_room & ~IS_AT_CAP,
        prompt_rate=PROMPT_RATE.mean(),
        best_rate=pl.col("best_rate").first(),
        generation_rate=GENERATION_RATE.mean().fill_null(0),
        usual_waiting=WAITING.median(),
        usual_running=pl.col("running").median(),
    )
    rate = pl.col("prompt_rate")
    is_plateau = (rate >= _PLATEAU_SHARE * pl.col("best_rate")) & (
        rate > _PROMPT_TOKENS_PER_OUTPUT * pl.col("generation_rate")
    )
    is_backlog = (pl.col("peak_waiting") >= _MANY_WAITING) & (pl.col("usual_waiting") * 4 >= pl.col("usual_running"))
    is_lasting = (pl.col("seconds") >= t.queue_min_s) & (pl.col("readings") >= 2)
    return found.filter(is_plateau & is_backlog & is_lasting).with_columns(
        symptom=pl.lit("prefill_plateau"),
        confidence=pl.lit("likely"),
        statement=say(
            "For about {} s prompt throughput stayed near {} tokens/s while up to {} requests waited, with at most {} "
            "running and the KV cache at no more than {}%.",
            whole("seconds"),
            whole("prompt_rate"),
            "peak_waiting",
            "peak_running",
            percent("peak_kv"),
        ),
    )
