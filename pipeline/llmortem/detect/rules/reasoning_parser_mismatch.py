"""How reasoning_parser_mismatch shows in requests."""

from collections.abc import Iterator

import polars as pl

from llmortem.detect.rules.terms import HAS_NO_ANSWER, HAS_STOPPED, IS_PARSED, STOPS_AT_ONCE, TOKENS, RequestRule, say
from llmortem.settings import Thresholds


def request_rules(t: Thresholds) -> Iterator[RequestRule]:
    is_misfiled = (
        HAS_NO_ANSWER & HAS_STOPPED & (pl.col("reasoning_chars") > 0) & pl.col("stop_string").is_null() & IS_PARSED
    )
    statement = say("stopped by itself with {} characters of reasoning and no content", "reasoning_chars")
    yield RequestRule("answer_in_reasoning", is_misfiled & pl.col("ends_sentence"), "likely", statement)
    yield RequestRule("answer_in_reasoning", is_misfiled, "suspected", statement)
    yield RequestRule(
        "reasoning_in_answer",
        pl.col("has_stray_think_end") & IS_PARSED,
        "likely",
        say("has thinking in its content, with the marker that ends it"),
    )
    # Without a parser the block belongs in the content, and one of MiniMax's parsers puts it there on purpose.
    parser = pl.col("run_reasoning_parser")
    yield RequestRule(
        "reasoning_in_answer",
        pl.col("has_think_block") & ~parser.str.contains("append") & IS_PARSED,
        "likely",
        say("has its whole thinking in its content, although the {} parser should have moved it", parser),
    )
    yield RequestRule(
        "hidden_answer",
        STOPS_AT_ONCE & (t.empty_min_tokens <= TOKENS),
        "suspected",
        say("stopped by itself after {} tokens, none of which reached the client", TOKENS),
    )
