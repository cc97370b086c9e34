"""How tool_parser_failure shows in requests."""

from collections.abc import Iterator

import polars as pl

from llmortem.detect.rules.terms import FINISH, HAS_FAILED, IS_PARSED, IS_UNFINISHED, RequestRule, say
from llmortem.settings import Thresholds


def request_rules(_: Thresholds) -> Iterator[RequestRule]:
    is_text = pl.col("has_tool_markup") & (pl.col("tool_calls").fill_null(0) == 0) & (FINISH.is_null() | ~IS_UNFINISHED)
    is_text &= ~HAS_FAILED & (FINISH.is_not_null() | pl.col("chunks").is_null())
    statement = say("has tool-call markup in its content, and no `tool_calls`")
    style = {"style": pl.col("tool_markup_style")}
    has_tools = pl.col("has_tools") & IS_PARSED
    yield RequestRule("tool_call_as_text", is_text & has_tools, "likely", statement, parameters=style)
    may_have_tools = pl.col("has_tools").is_null() & IS_PARSED
    yield RequestRule("tool_call_as_text", is_text & may_have_tools, "suspected", statement, parameters=style)
    has_no_call = (FINISH == "tool_calls") & (pl.col("tool_calls") == 0) & pl.col("features_version").is_not_null()
    yield RequestRule("broken_tool_call", has_no_call, "likely", say("ended with finish_reason=tool_calls and no call"))
    has_room = (pl.col("completion_tokens") < pl.col("max_tokens")).fill_null(True)
    yield RequestRule(
        "broken_tool_call",
        pl.col("are_tool_arguments_broken") & ~IS_UNFINISHED & has_room,
        "likely",
        say("finished a tool call whose arguments are not JSON"),
    )
