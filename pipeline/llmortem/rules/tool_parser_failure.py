"""How tool_parser_failure shows in requests."""

from collections.abc import Iterator

import polars as pl

from llmortem.rules.terms import FINISH, IS_UNFINISHED, RequestRule, say
from llmortem.settings import Thresholds


def request_rules(_: Thresholds) -> Iterator[RequestRule]:
    is_text = pl.col("has_tool_markup") & (pl.col("tool_calls").fill_null(0) == 0) & ~IS_UNFINISHED
    statement = say("has tool-call markup in its content, and no `tool_calls`")
    yield RequestRule("tool_call_as_text", is_text & pl.col("has_tools"), "likely", statement)
    # A raw completion is meant to return the markup.
    may_have_tools = pl.col("has_tools").is_null() & pl.col("api").ne_missing("completions")
    yield RequestRule("tool_call_as_text", is_text & may_have_tools, "suspected", statement)
    has_no_call = (FINISH == "tool_calls") & (pl.col("tool_calls") == 0) & pl.col("features_version").is_not_null()
    yield RequestRule("broken_tool_call", has_no_call, "likely", say("ended with finish_reason=tool_calls and no call"))
    has_room = (pl.col("completion_tokens") < pl.col("max_tokens")).fill_null(True)
    yield RequestRule(
        "broken_tool_call",
        pl.col("are_tool_arguments_broken") & ~IS_UNFINISHED & has_room,
        "likely",
        say("finished a tool call whose arguments are not JSON"),
    )
