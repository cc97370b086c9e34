"""A rule on requests, and the terms that several causes' rules share."""

from collections.abc import Mapping
from typing import NamedTuple

import polars as pl

from llmortem.catalog.model import Confidence


class RequestRule(NamedTuple):
    """A test on a row of `requests`. Of the rules that hold, the one with the earliest symptom wins."""

    symptom: str
    when: pl.Expr
    confidence: Confidence
    statement: pl.Expr
    """What was seen, worded to follow "The request". `{token}` stands for the parameter `token_id`, with its text."""
    needs_support: bool = False
    """Whether a healthy server could show it too, so that it counts only beside firmer signs."""
    id: str | None = None
    """The name by which advice refers to it, if not its symptom's."""
    parameters: Mapping[str, pl.Expr] | None = None
    """Values for the advice's placeholders."""


FINISH = pl.col("finish_reason")
ERROR = pl.col("error")
STATUS = pl.col("http_status")
IS_LIMITED = FINISH == "length"
HAS_STOPPED = FINISH == "stop"
IS_UNFINISHED = FINISH.ne_missing("stop") & FINISH.ne_missing("tool_calls")
HAS_FAILED = (ERROR.is_not_null() | (STATUS >= 400) | (FINISH == "error")).fill_null(False)
OVERLOAD_STATUSES = (408, 429, 499)
"""These say that the server was too slow or too busy. Every other 4xx is the request's own fault."""
HAS_CLIENT_LEFT = pl.col("has_client_left").fill_null(False)
IS_CLIENT_ERROR = (STATUS.is_between(400, 499) & ~STATUS.is_in(OVERLOAD_STATUSES)).fill_null(False)
HAS_NO_ANSWER = (pl.col("content_chars") == 0) & (pl.col("tool_calls").fill_null(0) == 0)
HAS_NO_TEXT = HAS_NO_ANSWER & (pl.col("reasoning_chars") == 0)
# A benchmark's random prompts get gibberish from a healthy server, and are run past their end on purpose.
IS_REAL_PROMPT = ~pl.col("ignores_eos").fill_null(False)
IS_SERVED = pl.any_horizontal(
    pl.col("http_status", "finish_reason", "latency_s", "completion_tokens", "error", "recorded_by").is_not_null(),
    pl.col("request_id").str.contains("^(?:chatcmpl|cmpl|resp|msg)[-_]"),
    pl.col("chunks") > 0,
    "has_log_lines",
    "has_span",
).fill_null(False)
"""Whether anything shows that a server answered it. A data set's answers are text, at most with an id and a date."""
STOPS_AT_ONCE = HAS_NO_TEXT & HAS_STOPPED & pl.col("stop_string").is_null() & IS_REAL_PROMPT
TOKENS = pl.coalesce("completion_tokens", "chunks")
HIDES_REASONING = (pl.col("reasoning_tokens") > 0).fill_null(False) | pl.col("run_reasoning_parser").is_not_null()
IS_PARSED = pl.col("api").ne_missing("completions") & ~pl.col("is_raw_text").fill_null(False)
"""Whether the reasoning and tool parsers had their turn. Raw text is meant to hold their markers."""
# Quoting a foreign word changes script between words. A salad changes it inside them, again and again.
IS_SCRIPT_SALAD = (
    (pl.col("script_switches") >= 4)
    & (pl.col("script_switches") * 200 >= pl.col("content_chars") + pl.col("reasoning_chars"))
    & IS_REAL_PROMPT
)
# Prose repeats its small words, and ends a clause every ten words or so. A list has a mark after each item.
IS_WORD_SALAD = (pl.col("distinct_word_ratio") >= 0.95) & (pl.col("clause_end_ratio") <= 0.06) & IS_REAL_PROMPT
IS_NEARLY_GREEDY = (
    (pl.col("temperature") <= 0.3).fill_null(False)
    & (pl.col("repetition_penalty").fill_null(1) <= 1.05)
    & (pl.col("frequency_penalty").fill_null(0) + pl.col("presence_penalty").fill_null(0) <= 0.1)
)


def say(template: str, *values: pl.Expr | str) -> pl.Expr:
    """A statement with columns filled in. An unknown value shows as `?`."""
    columns = (pl.col(value) if isinstance(value, str) else value for value in values)
    return pl.format(template, *(column.cast(pl.String).fill_null("?") for column in columns))


def percent(ratio: str) -> pl.Expr:
    return (pl.col(ratio) * 100).round(1)


def whole(name: str) -> pl.Expr:
    return pl.col(name).round().cast(pl.Int64, strict=False)


# Benchmarks record a whole traceback, whose last line is the error.
_ERROR_LINE = (
    pl.when(ERROR.str.starts_with("Traceback"))
    .then(ERROR.str.strip_chars().str.extract(r"[^\n]*$", 0))
    .otherwise(ERROR)
)
_STATUS_WORDS = (
    pl.when(STATUS >= 400).then(say("HTTP {}", STATUS)).when(STATUS.is_not_null()).then(say("under HTTP {}", STATUS))
)
HOW_IT_FAILED = pl.coalesce(
    pl.format("{} ({})", _ERROR_LINE.str.head(240), _STATUS_WORDS),
    _ERROR_LINE.str.head(240),
    _STATUS_WORDS,
    pl.lit("finish_reason=error"),
)


def as_parameters(values: Mapping[str, pl.Expr] | None) -> pl.Expr:
    """A finding's `parameters` column."""
    return (
        pl.struct(value.alias(name) for name, value in values.items()).struct.json_encode()
        if values
        else pl.lit(None, pl.String)
    )
