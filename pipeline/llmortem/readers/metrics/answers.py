"""Answers of Prometheus's `query` and `query_range` endpoints. A large one is read a few series at a time."""

import json
import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import PurePosixPath
from typing import Any

import msgspec
import polars as pl

from llmortem.readers.base import Chunk, Parsed, valid_text
from llmortem.readers.metrics.series import MetricSeries, add_samples, make_series
from llmortem.readers.times import epoch_instant
from llmortem.text.redact import without_secrets

# Within a JSON string these quotes would be escaped, so this is always the start of a series.
_SERIES_START = re.compile(rb'\{\s*"metric"\s*:')
_MATRIX_START = re.compile(rb'\s*\{[^\[]{0,300}"resultType"\s*:\s*"matrix"\s*,\s*"result"\s*:\s*\[\s*\{\s*"metric"')
_SAID_BETWEEN = re.compile(r'"(warnings|error)"\s*:\s*')
_OTHER_DOCUMENT = re.compile(r'(?m)^\{(?!\s*"(?:status|data|resultType)")')
_PUNCTUATION = b'[]" \t\r\n'
_NO_POINTS = msgspec.Raw(b"[]")


class AnswerSeries(msgspec.Struct):
    """Its points stay text until polars parses them. As Python objects they would take ten times the memory."""

    metric: dict[str, Any]
    values: msgspec.Raw = _NO_POINTS
    value: msgspec.Raw = _NO_POINTS
    histograms: msgspec.Raw = _NO_POINTS
    histogram: msgspec.Raw = _NO_POINTS


def is_long_answer(head: bytes) -> bool:
    """Whether these bytes open an answer with ranges of samples, and no other."""
    return _MATRIX_START.match(head) is not None and head.count(b'"resultType"') == 1


def last_series_start(data: bytes) -> int:
    at = data.rfind(b'"metric"')
    start = data.rfind(b"{", 0, max(at, 0))
    return start if start > 0 and _SERIES_START.match(data, start) else 0


def read_long_answer(chunk: Chunk) -> Parsed:
    """The chunk holds whole series, with whatever comes before, between and after them."""
    parsed, data = Parsed(format="prometheus query"), chunk.data
    edges = [0, *(found.start() for found in _SERIES_START.finditer(data)), len(data)]
    results, lines, line = [], [], chunk.lines_before + 1
    for number, (start, end) in enumerate(pairwise(edges)):
        piece = data[start:end]
        result, rest = _decode_series(piece) if number else (None, piece.decode())
        if result:
            results.append(result)
            lines.append(line)
        elif number:
            parsed.rejects.append((line, "a series that is cut short or is not valid JSON; export it again"))
        _read_between(rest, line, parsed)
        line += piece.count(b"\n")
    add_results(parsed, results, lines, chunk.path)
    return parsed


def _decode_series(piece: bytes) -> tuple[AnswerSeries | None, str]:
    """The series that opens the piece, and the text after it."""
    try:
        return msgspec.json.decode(piece.rstrip(b", \t\r\n"), type=AnswerSeries), ""
    except (msgspec.DecodeError, RecursionError):
        text = piece.decode()
    try:
        value, end = json.JSONDecoder().raw_decode(text)
        return _as_series(value), text[end:]
    except (ValueError, msgspec.DecodeError, RecursionError):
        return None, ""


def _as_series(value: Any) -> AnswerSeries:
    return msgspec.json.decode(valid_text(json.dumps(value, ensure_ascii=False)), type=AnswerSeries)


def _read_between(text: str, line: int, parsed: Parsed) -> None:
    for found in _SAID_BETWEEN.finditer(text):
        try:
            _note_trouble({found[1]: json.JSONDecoder().raw_decode(text, found.end())[0]}, line, parsed)
        except (ValueError, TypeError, RecursionError):
            parsed.rejects.append((line, "not valid JSON"))
    if _OTHER_DOCUMENT.search(text, 1):
        parsed.rejects.append((line, "other JSON after a Prometheus answer; put it in a file of its own"))


def _note_trouble(answer: dict[str, Any], line: int, parsed: Parsed) -> None:
    add_warnings(parsed, answer.get("warnings") or [])
    if answer.get("error") or answer.get("status") == "error":
        reason = f"Prometheus answered with an error: {str(answer.get('error'))[:200]}"
        parsed.rejects.append((line, valid_text(reason)))


def add_warnings(parsed: Parsed, warnings: Sequence[str]) -> None:
    if warnings:
        notes = pl.Series([valid_text(f"Prometheus warned: {text}") for text in warnings])
        parsed.notes += without_secrets(notes).to_list()


def read_query_result(answer: dict[str, Any], line: int, path: str) -> Parsed:
    parsed = Parsed(format="prometheus query")
    _note_trouble(answer, line, parsed)
    data = answer.get("data", answer)
    if answer.get("status") != "error" and data["resultType"] in ("matrix", "vector"):
        results = list(map(_as_series, data["result"]))
        add_results(parsed, results, [line] * len(results), path)
    return parsed


def add_results(parsed: Parsed, results: list[AnswerSeries], lines: list[int], path: str) -> None:
    series = []
    for result in results:
        labels = {key: str(value) for key, value in result.metric.items()}
        if is_nameless := "__name__" not in labels:
            parsed.notes.append("A query dropped the metric's name, so its series are named after the file.")
        if result.histograms != _NO_POINTS or result.histogram != _NO_POINTS:
            parsed.notes.append("Native histograms are not read. Export the classic `_bucket` series.")
        name = labels.pop("__name__") if not is_nameless else PurePosixPath(path).name.split(".")[0]
        series.append(make_series(name, labels, is_title=is_nameless))
    points = [bytes(result.value if result.value != _NO_POINTS else result.values) for result in results]
    add_points(parsed, series, points, lines)


def add_points(parsed: Parsed, series: list[MetricSeries], points: list[bytes], lines: list[int]) -> None:
    """Each series' points are JSON: pairs of a Unix time and a value."""
    texts = pl.Series([text.translate(None, _PUNCTUATION) for text in points], dtype=pl.Binary).cast(pl.String)
    rows = pl.DataFrame({"text": texts, "line": pl.Series(lines, dtype=pl.Int64)}).with_row_index("series")
    rows = rows.filter(~pl.col("text").is_in(["", "null"])).with_columns(pl.col("text").str.split(","))
    is_paired = pl.col("text").list.len() % 2 == 0
    parsed.reject_all(rows.filter(~is_paired)["line"], "a series whose points are not pairs of a time and a value")
    numbers = rows.filter(is_paired).explode("text").with_columns(pl.col("text").cast(pl.Float64, strict=False))
    samples = numbers.gather_every(2).select(
        "series", "line", written_at=epoch_instant(pl.col("text")), clock=pl.lit("utc"),
        value=numbers["text"].gather_every(2, offset=1),
    )  # fmt: skip
    for column, lack in (("written_at", "have no plausible Unix time"), ("value", "have no number for a value")):
        for line, count in samples.filter(pl.col(column).is_null()).group_by("line").len().sort("line").iter_rows():
            parsed.rejects.append((line, f"{count} samples {lack}"))
        samples = samples.drop_nulls(column)
    add_samples(parsed, samples, series)
