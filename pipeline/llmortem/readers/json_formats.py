"""The JSON formats that are recognised by their keys. The first entry that matches an object reads it."""

import json
from collections.abc import Callable
from importlib import import_module
from typing import NamedTuple

import polars as pl

from llmortem.readers.base import WALL_TIME, Chunk, Parsed
from llmortem.readers.benchmark_reports import SUMMARY_ONLY, is_report
from llmortem.readers.logs.exports import read_loki, read_otlp_logs, read_pod_objects
from llmortem.readers.metrics.answers import read_query_result
from llmortem.readers.metrics.otlp import read_otlp_metrics
from llmortem.readers.traces import genai
from llmortem.readers.traces.apis import Json
from llmortem.readers.traces.exchanges import Exchange
from llmortem.readers.traces.records import is_request_body
from llmortem.readers.traces.span_shapes import take_log_events
from llmortem.text.words import count

_MODEL_FILE_KEYS = ("added_tokens_decoder", "eos_token", "eos_token_id", "chat_template")
Contents = tuple[Parsed, list[Exchange]]
"""What one JSON object holds: its requests, and all its other rows, notes and rejects."""


class JsonFormat(NamedTuple):
    matches: Callable[[Json], bool]
    read: Callable[[Json, int, Chunk], Contents]
    is_trace: bool = False
    """Whether it holds requests, so that a user's mapping for the file takes its place."""


def _trace(module_name: str) -> JsonFormat:
    """The format in readers/traces/<module_name>.py, which defines `NAME`, `matches` and `read`."""
    module = import_module(f"llmortem.readers.traces.{module_name}")

    def read(value: Json, line: int, _: Chunk) -> Contents:
        parsed = Parsed(format=module.NAME)
        return parsed, module.read(value, line, parsed)

    return JsonFormat(module.matches, read, is_trace=True)


def _rows(matches: Callable[[Json], bool], read: Callable[[Json, int, Chunk], Parsed]) -> JsonFormat:
    """A format that holds log records, samples or engine spans."""
    return JsonFormat(matches, lambda value, line, chunk: (read(value, line, chunk), []))


def _query_data(value: Json) -> Json:
    """Prometheus and Loki wrap a query's result in `data`, and users save it with or without that."""
    data = value.get("data")
    return data if isinstance(data, dict) else value


def _read_otlp_logs(value: Json, line: int, chunk: Chunk) -> Contents:
    parsed = Parsed()
    exchanges = genai.read(take_log_events(value), line, parsed)
    parsed.absorb(read_otlp_logs(value, line, chunk))
    return parsed, exchanges


def _is_model_file(value: Json) -> bool:
    return any(key in value for key in _MODEL_FILE_KEYS) and not is_request_body(value)


def _read_model_file(value: Json, line: int, _: Chunk) -> Parsed:
    parsed = Parsed(format="model configuration")
    kept = {key: value[key] for key in (*_MODEL_FILE_KEYS, "architectures") if key in value}
    row = {"line": [line], "kind": ["model_file"], "message": [json.dumps(kept)], "clock": ["undated"]}
    parsed.add("lifecycle", pl.DataFrame(row).with_columns(written_at=pl.lit(0).cast(WALL_TIME)))
    return parsed


def _read_dropped_count(value: Json, line: int, _: Chunk) -> Parsed:
    """`llmortem record` writes this line once it can write again."""
    dropped = count(int(value["dropped_records"]), "request")
    reason = f"the recorder dropped {dropped} before this line ({str(value['reason'])[:100]}), so counts are too low"
    return Parsed(rejects=[(line, reason)])


JSON_FORMATS = (
    _rows(lambda value: value.keys() == {"dropped_records", "before", "reason"}, _read_dropped_count),
    _rows(
        lambda value: _query_data(value).get("resultType") == "streams",
        lambda value, line, chunk: read_loki(_query_data(value), line, chunk),
    ),
    _rows(
        lambda value: "resultType" in _query_data(value) or "errorType" in value,
        lambda value, line, chunk: read_query_result(value, line, chunk.path),
    ),
    _trace("langfuse"),
    _trace("genai"),
    _rows(lambda value: "resourceMetrics" in value, lambda value, line, _: read_otlp_metrics(value, line)),
    JsonFormat(lambda value: "resourceLogs" in value, _read_otlp_logs),
    _rows(lambda value: "apiVersion" in value and "kind" in value, read_pod_objects),
    _trace("bench_serve"),
    _trace("guidellm"),
    _trace("aiperf"),
    _trace("inference_perf"),
    _rows(is_report, lambda *_: Parsed(format="benchmark summary", notes=[SUMMARY_ONLY])),
    _trace("litellm"),
    _trace("har"),
    _rows(_is_model_file, _read_model_file),
    _trace("evaluations"),
)


def format_of(value: Json, *, is_mapped: bool) -> JsonFormat | None:
    formats = (format_ for format_ in JSON_FORMATS if not (is_mapped and format_.is_trace))
    return next((format_ for format_ in formats if format_.matches(value)), None)
