"""Names the limit that a queue stood at: the KV cache, the concurrency cap, or the compute for prompts.

Each queue is found once, and its readings decide between the limits. A dip of a full cache is therefore no cap.
"""

import polars as pl

from llmortem.detect.rules.readings import (
    GENERATION_RATE,
    IS_AT_CAP,
    IS_FLOWING,
    IS_QUEUED,
    KV,
    PROMPT_RATE,
    RUNNING,
    WAITING,
    WAITS_FOR_ADAPTER,
    is_cache_tight,
    stretches,
)
from llmortem.detect.rules.terms import percent, say, whole
from llmortem.settings import Thresholds

# A limit that this share of a queue's readings stood at is a reason for it.
_AT_LIMIT_SHARE = 0.25
# As large requests finish, usage dips well below full while the same queue waits.
_NEARLY_FULL_RATIO = 0.8
# This many preemptions are no accident, even between two scrapes that show nothing else.
_MANY_PREEMPTIONS = 10
# Where no cap is logged, the running count must sit this close to the most that the run ever had.
_PLATEAU_RATIO, _PLATEAU_READINGS = 0.99, 3
# A few long prompts in the queue are prefill_interference.
_MANY_WAITING = 16
# Prefill computes at least this many tokens in the time that decoding takes for one, so fewer cannot fill the steps.
_PROMPT_TOKENS_PER_OUTPUT = 8
# A prompt's tokens are booked at once, so single readings scatter around the plateau.
_PLATEAU_SHARE = 0.6

_READINGS, _PREEMPTED, _CAP = pl.col("readings"), pl.col("preempted"), pl.col("cap")


def queue_windows(readings: pl.DataFrame, t: Thresholds) -> pl.DataFrame:
    preemptions = pl.col("preemptions").fill_null(0)
    readings = readings.with_columns(
        best_rate=PROMPT_RATE.rolling_mean(3, min_samples=1).quantile(0.95).over("lane"),
        is_at_most=(RUNNING.max().over("lane") * _PLATEAU_RATIO <= RUNNING) & (RUNNING > 0),
    )
    # Bursts may each be over by the next reading. Where as many wait as may run, time and again, the cap is still felt.
    is_deep = IS_AT_CAP & (pl.max_horizontal(_CAP, _MANY_WAITING) <= WAITING)
    readings = readings.with_columns(is_deep_again=is_deep & (is_deep.sum().over("lane") >= 2))
    is_full = (is_cache_tight(t) & ~IS_AT_CAP & IS_FLOWING) | (preemptions > 0)
    queues = stretches(
        readings,
        (IS_QUEUED & (IS_FLOWING | (PROMPT_RATE > 0))) | (preemptions > 0),
        cap=_CAP.first(),
        full=is_full.sum(),
        preempted=preemptions.sum(),
        at_cap=(IS_AT_CAP & ~is_full & IS_FLOWING).sum(),
        is_deep_again=(pl.col("is_deep_again") & ~is_full & IS_FLOWING).any(),
        flat=(pl.col("is_at_most") & ~is_full & IS_FLOWING & ~WAITS_FOR_ADAPTER).sum(),
        # While SGLang only prefills, no request ends, so its running count is flat at any level.
        only_prefills=(GENERATION_RATE.count() == 0) & (PROMPT_RATE.count() > 0) & (pl.col("source").first() == "log"),
        prompt_rate=PROMPT_RATE.mean(),
        best_rate=pl.col("best_rate").first(),
        generation_rate=GENERATION_RATE.mean().fill_null(0),
        usual_kv=KV.median(),
        usual_waiting=WAITING.median(),
        usual_running=RUNNING.median(),
    ).with_columns(is_lasting=(pl.col("seconds") >= t.queue_min_s) & (_READINGS >= 2))
    is_plateau = (pl.col("flat") >= pl.max_horizontal(_PLATEAU_READINGS, _READINGS / 2)) & ~pl.col("only_prefills")
    is_capped = (
        pl.when(_CAP.is_null())
        .then(is_plateau & (pl.col("usual_kv") < _NEARLY_FULL_RATIO))
        .otherwise(pl.col("at_cap") >= pl.max_horizontal(2, _AT_LIMIT_SHARE * _READINGS))
        .fill_null(False)
    )
    is_out_of_cache = (
        (pl.col("full") >= _AT_LIMIT_SHARE * _READINGS)
        | (_PREEMPTED > 0)
        | (~is_capped & (pl.col("full") > 0) & (pl.col("usual_kv") >= _NEARLY_FULL_RATIO))
        | (~is_capped & (pl.col("full") * pl.col("seconds") >= t.queue_min_s * _READINGS) & (pl.col("full") >= 2))
    ).fill_null(False)
    found = (
        _full_cache(queues.filter(is_out_of_cache)),
        _cap(queues.filter((is_capped & pl.col("is_lasting")) | (pl.col("is_deep_again") & ~is_out_of_cache))),
        _prefill(queues.filter(~is_capped, ~is_out_of_cache, "is_lasting")),
    )
    return pl.concat(found, how="diagonal_relaxed")


def _full_cache(queues: pl.DataFrame) -> pl.DataFrame:
    # Beside a large batch, one or two waiting requests are only between steps.
    is_backlog = (pl.col("peak_waiting") > 2) | (pl.col("peak_waiting") * 10 >= pl.col("peak_running"))
    is_firm = (pl.col("full") >= 2) & ((pl.col("is_lasting") & is_backlog) | (_PREEMPTED > 0))
    gauges = say(
        "For about {} s the KV cache peaked at {}%, with up to {} running and {} waiting{}.",
        whole("seconds"),
        percent("peak_kv"),
        "peak_running",
        "peak_waiting",
        pl.when(_PREEMPTED > 0).then(say(", and {} preemptions", "preempted")).otherwise(pl.lit("")),
    )
    counter = say("The engine counted {} preemptions, which it makes only when its KV cache is full.", "preempted")
    return queues.with_columns(
        cause=pl.lit("kv_cache_exhaustion"),
        symptom=pl.lit("full_cache"),
        needs_support=~is_firm.fill_null(False) & (_PREEMPTED < _MANY_PREEMPTIONS),
        confidence=pl.when(_PREEMPTED > 0).then(pl.lit("confirmed")).otherwise(pl.lit("likely")),
        statement=pl.when(pl.col("peak_waiting") > 0).then(gauges).otherwise(counter),
    )


def _cap(queues: pl.DataFrame) -> pl.DataFrame:
    return queues.with_columns(
        cause=pl.lit("concurrency_cap"),
        symptom=pl.lit("at_cap"),
        confidence=pl.when(_CAP.is_null()).then(pl.lit("likely")).otherwise(pl.lit("confirmed")),
        statement=say(
            "For about {} s the running count stayed at {}, with up to {} waiting and the KV cache at no more than "
            "{}%.",
            whole("seconds"),
            pl.when(_CAP.is_null()).then(say("{}", "peak_running")).otherwise(say("the cap of {}", _CAP)),
            "peak_waiting",
            percent("peak_kv"),
        ),
    )


def _prefill(queues: pl.DataFrame) -> pl.DataFrame:
    rate = pl.col("prompt_rate")
    return queues.filter(
        pl.col("peak_kv").is_not_null(),
        rate >= _PLATEAU_SHARE * pl.col("best_rate"),
        rate > _PROMPT_TOKENS_PER_OUTPUT * pl.col("generation_rate"),
        pl.col("peak_waiting") >= _MANY_WAITING,
        pl.col("usual_waiting") * 4 >= pl.col("usual_running"),
    ).with_columns(
        cause=pl.lit("prefill_saturation"),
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
