"""How kv_cache_exhaustion shows in gauges."""

import polars as pl

from llmortem.detect.rules.readings import IS_AT_CAP, IS_FLOWING, IS_QUEUED, KV, is_cache_tight, stretches
from llmortem.detect.rules.terms import percent, say, whole
from llmortem.settings import Thresholds

# As large requests finish, usage dips well below full while the same queue waits.
_STILL_BUSY_RATIO = 0.5


def window_rule(readings: pl.DataFrame, t: Thresholds) -> pl.DataFrame:
    preemptions = pl.col("preemptions").fill_null(0)
    is_short = (is_cache_tight(t) & IS_QUEUED & IS_FLOWING) | (preemptions > 0)
    is_draining = IS_QUEUED & IS_FLOWING & (KV >= _STILL_BUSY_RATIO) & ~IS_AT_CAP
    found = stretches(readings, is_short | is_draining, short=is_short.sum(), preempted=preemptions.sum())
    was_preempted = pl.col("preempted") > 0
    # Beside a large batch, one or two waiting requests are only between steps.
    is_backlog = (pl.col("peak_waiting") > 2) | (pl.col("peak_waiting") * 10 >= pl.col("peak_running"))
    is_lasting = (pl.col("short") >= 2) & (((pl.col("seconds") >= t.queue_min_s) & is_backlog) | was_preempted)
    return found.filter(pl.col("short") > 0).with_columns(
        symptom=pl.lit("full_cache"),
        needs_support=~is_lasting,
        confidence=pl.when(was_preempted).then(pl.lit("confirmed")).otherwise(pl.lit("likely")),
        statement=say(
            "For about {} s the KV cache peaked at {}%, with up to {} running and {} waiting{}.",
            whole("seconds"),
            percent("peak_kv"),
            "peak_running",
            "peak_waiting",
            pl.when(was_preempted).then(say(", and {} preemptions", "preempted")).otherwise(pl.lit("")),
        ),
    )
