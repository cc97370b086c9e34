"""Answers that a server wrote to its own log (`--enable-log-outputs`, or SGLang's `--log-requests`)."""

import ast
import warnings

import polars as pl

from llmortem.readers.base import PYTHON_STRING, valid_text
from llmortem.readers.logs.fields import MESSAGE
from llmortem.readers.traces.features import add_features
from llmortem.settings import Settings


def _unquote(literal: str) -> str | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return valid_text(str(ast.literal_eval(literal)))
    except (ValueError, SyntaxError):
        return None


def logged_answers(responses: pl.DataFrame, settings: Settings) -> pl.DataFrame:
    """Staged request records for the lines that hold a whole answer. Single deltas would only repeat it."""
    quoted = MESSAGE.str.extract(
        r"(?:^Generated response \S+(?: \(streaming complete\))?: output: "
        rf"""|, out=\{{'text': |, "out": \{{"text": )({PYTHON_STRING})"""
    )
    answers = responses.filter(~MESSAGE.str.contains(r"^Generated response \S+ \(streaming delta\)"))
    answers = answers.with_columns(quoted=quoted).drop_nulls(["quoted", "request_id"])
    escaped = answers["quoted"].str.contains("\\", literal=True).arg_true()
    text = answers["quoted"].str.slice(1).str.head(-1)
    if not escaped.is_empty():
        text = text.scatter(escaped, pl.Series(map(_unquote, answers["quoted"].gather(escaped)), dtype=pl.String))
    output = pl.col("output")
    # vLLM logs stand-ins where the answer is not plain content.
    answers = answers.with_columns(output=text).filter(~output.str.contains(r"^<streaming_complete: \d+ tokens>$"))
    is_call = output.str.contains(r"^\[tool_calls: ")
    answers = answers.select(
        "line", "written_at", "clock", "fold", "origin", "request_id", "finish_reason",
        is_from_log=True,
        has_answer=True,
        is_stream=MESSAGE.str.contains(r"^Generated response \S+ \(streaming"),
        # Only vLLM's line for a whole chat response is written after the parsers ran.
        is_raw_text=~MESSAGE.str.contains(r"^Generated response (?:chatcmpl-|resp_)\S*: "),
        tool_calls=is_call.cast(pl.Int64),
        content=pl.when(~is_call).then(output.str.replace(r"(?s)^\[reasoning: .*\]\s*", "")),
        reasoning=output.str.extract(r"(?s)^\[reasoning: (.*)\]"),
        arguments=pl.lit(None, pl.String),
        expects_json=pl.lit(None, pl.Boolean),
    )  # fmt: skip
    return add_features(answers, settings)
