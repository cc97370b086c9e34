"""How lora_slot_limit shows in gauges."""

import polars as pl

from llmortem.detect.rules.readings import (
    DEFERRED,
    IS_AT_CAP,
    IS_FLOWING,
    WAITING,
    WAITS_FOR_ADAPTER,
    is_cache_tight,
    stretches,
)
from llmortem.detect.rules.terms import percent, say, whole
from llmortem.settings import Thresholds

_FEWEST_READINGS = 3


def window_rule(readings: pl.DataFrame, t: Thresholds) -> pl.DataFrame:
    found = stretches(
        readings,
        WAITS_FOR_ADAPTER & IS_FLOWING & ~is_cache_tight(t) & ~IS_AT_CAP,
        deferred=DEFERRED.max(),
        adapters=pl.col("adapters").max(),
        slots=pl.col("adapter_slots").max(),
        waiting_share=WAITING.sum() / pl.col("running").sum(),
    )
    has_too_many = (pl.col("adapters") > pl.col("slots")).fill_null(False)
    # Beside a large batch, a request or two that wait for the next free slot do no harm.
    is_lasting = (pl.col("seconds") >= t.queue_min_s) & (pl.col("readings") >= _FEWEST_READINGS)
    return found.filter(is_lasting & (pl.col("waiting_share") >= 0.25)).with_columns(
        symptom=pl.lit("adapter_queue"),
        confidence=pl.when(has_too_many & (pl.col("deferred") > 0))
        .then(pl.lit("confirmed"))
        .otherwise(pl.lit("likely")),
        statement=say(
            "For about {} s up to {} requests waited, with the KV cache at no more than {}%. {}.",
            whole("seconds"),
            "peak_waiting",
            percent("peak_kv"),
            pl.when(has_too_many)
            .then(say("Requests wanted up to {} adapters, and a batch holds {}", "adapters", "slots"))
            .otherwise(say("Up to {} of them were deferred, on a server with LoRA adapters", "deferred")),
        ),
    )
