"""How reasoning_budget_exhausted shows in requests."""

from collections.abc import Iterator

import polars as pl

from llmortem.detect.rules.terms import (
    HAS_NO_ANSWER,
    HIDES_REASONING,
    IS_LIMITED,
    IS_REAL_PROMPT,
    TOKENS,
    RequestRule,
    say,
)
from llmortem.settings import Thresholds


def request_rules(t: Thresholds) -> Iterator[RequestRule]:
    is_spent = HAS_NO_ANSWER & IS_LIMITED & IS_REAL_PROMPT & (t.deliberate_max_tokens < TOKENS).fill_null(True)
    was_reasoning = (pl.col("reasoning_chars") > 0) | (pl.col("reasoning_tokens") > 0)
    yield RequestRule(
        "reasoning_cut_off",
        is_spent & was_reasoning,
        "confirmed",
        say("spent all {} tokens on reasoning, and ended with finish_reason=length and no content", TOKENS),
    )
    yield RequestRule(
        "reasoning_cut_off",
        is_spent & HIDES_REASONING,
        "suspected",
        say("reached its limit of {} tokens with no text, on a server that separates reasoning", TOKENS),
    )
