"""How numerical_corruption shows in requests and gauges."""

from collections.abc import Iterator

import polars as pl

from llmortem.detect.rules.readings import stretches
from llmortem.detect.rules.terms import (
    HAS_NO_TEXT,
    HIDES_REASONING,
    IS_NEARLY_GREEDY,
    IS_REAL_PROMPT,
    IS_SCRIPT_SALAD,
    IS_UNFINISHED,
    IS_WORD_SALAD,
    TOKENS,
    RequestRule,
    say,
)
from llmortem.settings import Thresholds

# Wider than any banner or rule that fits a terminal.
_BEYOND_A_BANNER = 200
_ZERO_IDS = 8


def request_rules(t: Thresholds) -> Iterator[RequestRule]:
    run, bangs = pl.col("run_chars"), pl.col("bang_run_chars")
    is_all_of_it = run >= pl.col("content_chars") + pl.col("reasoning_chars")
    closes = (pl.col("run_char") == "!") & (run >= pl.when(is_all_of_it).then(4).otherwise(t.run_min_chars))
    yield RequestRule(
        "character_run",
        closes & (IS_UNFINISHED | is_all_of_it),
        "likely",
        say("ends in {} `!` in a row, which is token 0 in most byte-level vocabularies", run),
    )
    yield RequestRule("character_run", bangs >= _BEYOND_A_BANNER, "likely", say("holds {} `!` in a row", bangs))
    yield RequestRule(
        "character_run",
        pl.col("logged_bang_deltas") >= t.run_min_chars,
        "likely",
        say("streamed {} deltas of nothing but `!`", "logged_bang_deltas"),
    )
    yield RequestRule(
        "token_zero", pl.col("has_nan_logprobs"), "confirmed", say("came back with NaN log-probabilities")
    )
    yield RequestRule(
        "token_zero",
        pl.col("fsm_token_id") == 0,
        "likely",
        say("sampled token 0, which its grammar had masked ({} log lines)", "fsm_failures"),
    )
    yield RequestRule(
        "token_zero",
        pl.col("zero_tail_tokens") >= _ZERO_IDS,
        "likely",
        pl.lit("ends in {token}, ") + say("{} times over", "zero_tail_tokens"),
        parameters={"token_id": pl.lit(0)},
    )
    yield RequestRule(
        "token_zero",
        pl.col("has_token_zero_loop") & IS_UNFINISHED,
        "likely",
        say("ends in a run of the vocabulary's padding or unknown token"),
    )
    yield RequestRule(
        "token_zero",
        pl.col("stop_string") == "NaN happened",
        "confirmed",
        say("was stopped by the engine with `NaN happened`"),
    )
    in_string = say("is JSON with a string of {} `!`, where the grammar allows any character", bangs)
    yield RequestRule("character_run", pl.col("has_bang_string") & (bangs >= t.run_min_chars), "suspected", in_string)
    yield RequestRule("character_run", pl.col("has_bang_string"), "suspected", in_string, needs_support=True)
    has_begun = (pl.col("run_char") == "!") & (run >= 4) & IS_UNFINISHED
    yield RequestRule("character_run", has_begun, "suspected", say("ends in {} `!` in a row", run), needs_support=True)
    visible = pl.sum_horizontal("content_chars", "reasoning_chars", "whitespace_tail_chars")
    is_mostly_unseen = (pl.col("empty_tail_chunks") >= 4) | (
        (pl.col("content_chars") >= 0) & (pl.col("completion_tokens") > 2 * visible)
    )
    yield RequestRule(
        "empty_output",
        is_mostly_unseen & IS_UNFINISHED & ~HIDES_REASONING,
        "suspected",
        say("generated {} tokens for {} visible characters", TOKENS, visible),
        needs_support=True,
    )
    switches = pl.col("script_switches")
    yield RequestRule(
        "script_salad",
        IS_SCRIPT_SALAD,
        "suspected",
        say("changes writing system inside words {} times", switches),
    )
    yield RequestRule(
        "script_salad",
        ((switches > 0) | (switches.is_not_null() & IS_UNFINISHED)) & IS_REAL_PROMPT,
        "suspected",
        say("mixes four or more writing systems"),
        needs_support=True,
    )
    yield RequestRule(
        "word_salad",
        IS_WORD_SALAD & IS_NEARLY_GREEDY,
        "suspected",
        say("ends in unrelated words, although it was sampled at temperature {}", "temperature"),
    )
    is_visibly_empty = ~HIDES_REASONING | (pl.col("empty_tail_chunks") >= t.empty_min_tokens)
    yield RequestRule(
        "empty_output",
        HAS_NO_TEXT & IS_UNFINISHED & (t.empty_min_tokens <= TOKENS) & is_visibly_empty & IS_REAL_PROMPT,
        "suspected",
        say("generated {} tokens and no text, as when token 0 is a hidden special token", TOKENS),
    )


def window_rule(readings: pl.DataFrame, _: Thresholds) -> pl.DataFrame:
    count = pl.col("corrupted_requests")
    return stretches(readings, count > 0, count=count.sum()).with_columns(
        symptom=pl.lit("nan_count"),
        confidence=pl.lit("confirmed"),
        statement=say("vLLM counted {} requests with NaN in their logits.", "count"),
    )
