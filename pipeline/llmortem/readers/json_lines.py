"""JSON Lines. Trace records and span exports are read in bulk; any other line is looked at on its own."""

import json
import re

import polars as pl

from llmortem.readers.base import Chunk, Parsed
from llmortem.readers.documents import Collector, too_deep
from llmortem.readers.traces.exchanges import flatten, flatten_exchanges, stage_rows
from llmortem.readers.traces.otlp import SpanRow, span_rows, stage_spans

_SPANS = re.compile(rb'\{\s*"resourceSpans"')
_CLIENT_SPANS = r'gen_ai\.(?:operation|request\.model|system)|openinference|langfuse\.|"instrumentationLib'
_WHOLE_RESPONSE = re.compile(rb'\{"id": ?"[^"]*", ?"object": ?"chat\.completion",')
_NEEDS_NO_BODY = pl.col("error").is_not_null() | pl.col("has_client_left") | (pl.col("recorded_by") == "recorder")
# The lines that the bulk decoder reads completely: the documented trace record, and a bare chat response.
_IS_READ_IN_BULK = (
    (pl.col("is_bare") | (pl.col("written_at").is_not_null() & pl.col("latency_s").is_not_null()))
    & (pl.col("has_answer") | pl.col("has_error_body") | (~pl.col("has_body") & _NEEDS_NO_BODY))
    & ~pl.col("has_several_choices")
    & ~pl.col("has_extra_body")
    & ~(pl.col("has_error_body") & pl.col("http_status").is_null())
)


def read_json_lines(chunk: Chunk) -> Parsed:
    parsed, collector = Parsed(state=chunk.state), Collector(chunk)
    texts = chunk.byte_lines()
    end_line = chunk.lines_before + len(texts) + 1
    spans: list[SpanRow] | None = None
    lines: dict[int, bytes] = {}
    engine_exports = _engine_exports(texts, chunk)
    for line, text in enumerate(texts, chunk.lines_before + 1):
        if line in engine_exports and (rows := span_rows(text, line)) is not None:
            spans = spans or []
            spans += rows
        elif not text.isspace():
            lines[line] = text
    parts = []
    if lines and not collector.mapping:
        parts.append(_bulk_rows(lines, chunk))
        for line in parts[0]["line"].to_list():
            del lines[line]
    for line, text in lines.items():
        _collect(collector, text.decode().rstrip("\r\n"), line)
    exchanges = collector.finish(parsed, end_line)
    cut = parsed.unread_from or end_line
    if spans is not None:
        parsed.absorb(stage_spans([row for row in spans if row.line < cut]))
    parts = [part.filter(pl.col("line") < cut) for part in parts]
    stage_rows(parsed, parts + ([flatten_exchanges(exchanges, chunk)] if exchanges else []), chunk)
    if parsed.frames.get("requests") and parsed.format in (None, "request body"):
        parsed.format = "request trace"
    return parsed


def _engine_exports(texts: list[bytes], chunk: Chunk) -> set[int]:
    """The lines that export spans, none of which is a client's."""
    exports = {line for line, text in enumerate(texts, chunk.lines_before + 1) if _SPANS.match(text)}
    if not exports:
        return exports
    return exports - set(chunk.lines().filter(pl.col("text").str.contains(_CLIENT_SPANS))["line"])


def _bulk_rows(lines: dict[int, bytes], chunk: Chunk) -> pl.DataFrame:
    is_bare = pl.Series([_WHOLE_RESPONSE.match(text) is not None for text in lines.values()])
    texts = [b'{"response":%b}' % text if bare else text for text, bare in zip(lines.values(), is_bare, strict=True)]
    rows = flatten(texts, chunk).with_columns(line=pl.Series(list(lines)), is_bare=is_bare)
    is_read = rows.select(_IS_READ_IN_BULK).to_series()
    # A bare response may answer a request body on the line before.
    return rows.filter(is_read & (~is_bare | is_read.shift(1).fill_null(True)))


def _collect(collector: Collector, text: str, line: int) -> None:
    try:
        collector.take(json.loads(text.strip("\0 \t").removesuffix(","), strict=False), line)
    except RecursionError:
        collector.reject(line, too_deep(collector.chunk.settings.limits.json_depth))
    except ValueError as error:
        if not text.startswith(("#", "//", "```")):
            problem = getattr(error, "msg", "a number is too long")
            collector.reject(line, f"not valid JSON ({problem}); is the line cut short?")
