"""How max_tokens_truncation shows in requests."""

from collections.abc import Iterator

import polars as pl

from llmortem.rules.terms import FINISH, HAS_FAILED, IS_LIMITED, IS_REAL_PROMPT, RequestRule, say
from llmortem.settings import Thresholds

_COMPLETIONS_DEFAULT = 16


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
    yield RequestRule(
        "reached_limit",
        FINISH.is_null() & pl.col("has_span") & ~HAS_FAILED & (used >= limit) & matters,
        "suspected",
        say("generated all of its {} tokens; no source shows the text", limit),
    )
