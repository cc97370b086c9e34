"""How max_tokens_truncation shows in requests."""

from collections.abc import Iterator

import polars as pl

from llmortem.detect.rules.terms import FINISH, HAS_FAILED, IS_LIMITED, IS_REAL_PROMPT, RequestRule, say
from llmortem.settings import Thresholds

_COMPLETIONS_DEFAULT = 16
_BENCHMARK_REQUESTS, _BENCHMARK_SHARE = 10, 0.9


def request_rules(t: Thresholds) -> Iterator[RequestRule]:
    used, limit = pl.col("completion_tokens"), pl.col("max_tokens")
    matters = IS_REAL_PROMPT & (pl.coalesce(limit, used) > t.deliberate_max_tokens).fill_null(True)
    is_default = (pl.col("api") == "completions") & limit.is_null() & (used == _COMPLETIONS_DEFAULT)
    yield RequestRule(
        "cut_off",
        IS_LIMITED & matters & is_default,
        "confirmed",
        say("ended at {} tokens, the default of /v1/completions when a request sets no limit", used),
    )
    yield RequestRule(
        "cut_off",
        IS_LIMITED & matters & (used < limit),
        "confirmed",
        say("ended after {} of its {} tokens, at the end of the context window", used, limit),
    )
    yield RequestRule(
        "cut_off",
        IS_LIMITED & matters,
        "confirmed",
        pl.coalesce(
            pl.format("ended with finish_reason=length after {} tokens", pl.coalesce(used, limit)),
            pl.lit("ended with finish_reason=length"),
        ),
    )
    yield RequestRule(
        "cut_off",
        (FINISH == "tool_calls") & pl.col("are_tool_arguments_broken") & (used >= limit),
        "likely",
        say("ended inside a tool call's arguments, at its limit of {} tokens", limit),
    )
    # Tracing tools often keep the token counts and drop the finish reason.
    is_traced = FINISH.is_null() & pl.col("recorded_by").is_not_null() & ~HAS_FAILED
    yield RequestRule(
        "cut_off",
        is_traced & (used >= limit) & ~pl.col("ends_sentence") & matters,
        "likely",
        say("used all of its {} tokens, and ends in mid-sentence", limit),
    )
    # A span does not show `ignore_eos`. A benchmark shows in its ids, or in that nearly all of its requests end so.
    is_span_only = FINISH.is_null() & pl.col("has_span") & ~HAS_FAILED
    is_full = (used >= limit).filter(is_span_only)
    is_benchmark = pl.col("request_id").str.contains(r"-bench(?:mark)?-").fill_null(False) | (
        (is_full.sum() >= _BENCHMARK_REQUESTS) & (is_full.mean() >= _BENCHMARK_SHARE)
    ).over("server").fill_null(False)
    yield RequestRule(
        "reached_limit",
        is_span_only & (used >= limit) & matters & ~is_benchmark,
        "suspected",
        say("generated all of its {} tokens; no source shows the text", limit),
    )
