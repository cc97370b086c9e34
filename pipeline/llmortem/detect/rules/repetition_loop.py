"""How repetition_loop shows in requests."""

from collections.abc import Iterator

import polars as pl

from llmortem.detect.rules.terms import FINISH, HAS_FAILED, IS_REAL_PROMPT, IS_UNFINISHED, RequestRule, say
from llmortem.settings import Thresholds

# A long unit that comes round again is no refrain, so fewer repeats settle it.
_PARAGRAPH_CHARS, _PARAGRAPH_REPEATS = 150, 3
_LONG_LOOP_FACTOR = 8


def request_rules(t: Thresholds) -> Iterator[RequestRule]:
    covered, period = pl.col("loop_chars"), pl.col("loop_period_chars")
    repeats = covered / period
    is_unfinished = IS_UNFINISHED & IS_REAL_PROMPT
    # A request that was cut off by a timeout might have found its way out, unless it had looped for long.
    is_open = is_unfinished & (~HAS_FAILED | (covered >= _LONG_LOOP_FACTOR * t.loop_min_chars))
    # The records of a JSON array are alike by design, so only exact repeats count there.
    # Where no finish reason was recorded, an answer that ends its sentence most likely ended by itself.
    is_known_cut = FINISH.is_not_null() | HAS_FAILED | (pl.col("completion_tokens") >= pl.col("max_tokens"))
    is_known_cut = (is_known_cut | (pl.col("chunks") > 0)).fill_null(False)
    is_prose = ~pl.col("starts_as_json") & (is_known_cut | ~pl.col("ends_sentence"))
    needed = (
        pl.when(period >= _PARAGRAPH_CHARS)
        .then(min(_PARAGRAPH_REPEATS, t.loop_min_repeats))
        .otherwise(t.loop_min_repeats)
    )
    # Under a small limit, a loop has no room to get long.
    is_long = (covered >= t.loop_min_chars) | (
        (repeats >= 3 * t.loop_min_repeats)
        & (covered * 2 >= pl.col("content_chars"))
        & (covered >= 2 * t.run_min_chars)
    )
    yield RequestRule(
        "loop",
        FINISH == "repetition",
        "confirmed",
        say("was ended by vLLM's repetition detection"),
        id="ended_by_engine",
    )
    yield RequestRule(
        "loop",
        is_open & is_prose & pl.col("is_counting_loop") & is_long,
        "suspected",
        say("ends in {} repeats of one pattern around a rising number", covered // period),
    )
    yield RequestRule(
        "loop",
        is_open & is_long & (repeats >= needed) & ~pl.col("is_counting_loop"),
        "likely",
        say("ends in {} repeats of the same {} characters, in its {}", covered // period, period, "tail_field"),
    )
    yield RequestRule(
        "loop",
        is_open & is_prose & (pl.col("compression_ratio") < t.loop_compression_ratio),
        "suspected",
        say("repeats itself with small changes: it compresses to {} of its size", pl.col("compression_ratio").round(2)),
    )
    is_repetitive = ((repeats >= 2) & (covered >= 2 * t.run_min_chars)) | (
        pl.col("compression_ratio") < 2 * t.loop_compression_ratio
    )
    yield RequestRule(
        "loop",
        is_unfinished & is_known_cut & is_repetitive,
        "suspected",
        say("was repeating itself when it was cut"),
        needs_support=True,
    )
