"""How grammar_whitespace_runaway shows in requests."""

from collections.abc import Iterator

import polars as pl

from llmortem.detect.rules.terms import IS_REAL_PROMPT, IS_UNFINISHED, RequestRule, say
from llmortem.settings import Thresholds


def request_rules(t: Thresholds) -> Iterator[RequestRule]:
    tail = pl.col("whitespace_tail_chars")
    # Indentation alone can reach `run_min_chars`.
    runs_away = IS_UNFINISHED & IS_REAL_PROMPT & (tail >= 2 * t.run_min_chars)
    statement = say("wrote {} characters of JSON, then {} of whitespace", "content_chars", tail)
    yield RequestRule("whitespace_runaway", runs_away & pl.col("is_structured"), "likely", statement)
    may_be_structured = pl.col("is_structured").is_null() & pl.col("starts_as_json")
    in_arguments = pl.col("tail_field") == "tool_arguments"
    yield RequestRule("whitespace_runaway", runs_away & (may_be_structured | in_arguments), "suspected", statement)
    has_begun = IS_UNFINISHED & pl.col("starts_as_json") & (tail >= t.run_min_chars // 2)
    yield RequestRule("whitespace_runaway", has_begun, "suspected", statement, needs_support=True)
