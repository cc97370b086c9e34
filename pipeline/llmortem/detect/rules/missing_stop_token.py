"""How missing_stop_token shows in requests."""

from collections.abc import Iterator

import polars as pl

from llmortem.detect.rules.terms import (
    HAS_NO_TEXT,
    HIDES_REASONING,
    IS_LIMITED,
    IS_REAL_PROMPT,
    IS_UNFINISHED,
    RequestRule,
    say,
)
from llmortem.settings import Thresholds

# Even a script that falls back to single bytes gets a character from every four tokens.
_TOKENS_PER_CHARACTER = 4


def request_rules(t: Thresholds) -> Iterator[RequestRule]:
    marker, empty = pl.col("turn_marker"), pl.col("empty_tail_chunks")
    is_open = IS_UNFINISHED & IS_REAL_PROMPT & ~HAS_NO_TEXT
    went_on = say("went on writing after `{}`", marker)
    yield RequestRule("ran_past_turn", is_open & marker.str.starts_with("<"), "likely", went_on)
    yield RequestRule("ran_past_turn", is_open & marker.is_not_null(), "suspected", went_on)
    yield RequestRule(
        "empty_tail",
        is_open & (empty >= t.empty_min_tokens),
        "suspected",
        say("gave {} characters of answer, then {} empty deltas", "content_chars", empty),
    )
    visible = pl.sum_horizontal("content_chars", "reasoning_chars", "whitespace_tail_chars")
    unseen = pl.col("completion_tokens") - visible * _TOKENS_PER_CHARACTER
    yield RequestRule(
        "empty_tail",
        is_open
        & IS_LIMITED
        & (unseen >= t.empty_min_tokens)
        & ~HIDES_REASONING
        & (pl.col("tool_calls").fill_null(0) == 0),
        "suspected",
        say("used {} tokens for {} visible characters", "completion_tokens", visible),
    )
