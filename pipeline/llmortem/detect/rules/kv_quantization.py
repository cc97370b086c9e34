"""How kv_quantization shows in requests."""

from collections.abc import Iterator

import polars as pl

from llmortem.catalog.run import QUANTIZED_CACHE
from llmortem.detect.rules.terms import STOPS_AT_ONCE, TOKENS, RequestRule, say
from llmortem.settings import Thresholds

_IS_QUANTIZED = pl.col("run_kv_cache_dtype").str.contains(QUANTIZED_CACHE)
_LONG_PROMPT_TOKENS, _SHARE_OF_LONG, _SHARE_OF_ALL, _FEWEST = 2048, 0.3, 0.8, 3


def request_rules(t: Thresholds) -> Iterator[RequestRule]:
    stop = pl.col("stop_token_id")
    yield RequestRule(
        "early_stop",
        STOPS_AT_ONCE & (TOKENS.fill_null(0) < t.empty_min_tokens) & _IS_QUANTIZED,
        "suspected",
        say("answered a prompt of {} tokens with no text (completion_tokens={})", "prompt_tokens", TOKENS)
        + pl.when(stop.is_not_null())
        .then(pl.lit("; its stop_reason is {token}, not an error code"))
        .otherwise(pl.lit("")),
        parameters={"token_id": stop},
    )


def points_to_the_cache(is_garbage: pl.Expr) -> pl.Expr:
    """Garbage on a quantized cache, from long prompts only or from nearly all of them."""
    length, group = pl.col("prompt_tokens"), ("server", "run_kv_cache_dtype")
    shortest = length.filter(is_garbage).min()
    answered = pl.col("features_version").is_not_null()
    failures, longer, shorter = (
        is_garbage.sum(),
        (answered & (length >= shortest)).sum(),
        (answered & (length < shortest)).sum(),
    )
    holds = (
        (shortest >= _LONG_PROMPT_TOKENS)
        & (failures >= 2)
        & (failures >= _SHARE_OF_LONG * longer)
        & (shorter >= _FEWEST)
    )
    is_general = (failures >= _SHARE_OF_ALL * answered.sum()).over(group)
    is_general &= (failures >= _FEWEST).over(group) | pl.col("run_has_frozen_scales").fill_null(False)
    return is_garbage & _IS_QUANTIZED & (holds.over(group).fill_null(False) | is_general)
