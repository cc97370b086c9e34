"""Logs that come inside one JSON document: Loki's API, OTLP, arrays of log entries, and Kubernetes objects."""

import json
import re
from dataclasses import replace
from datetime import datetime
from typing import Any

import polars as pl

from llmortem.readers.base import WALL_TIME, Chunk, Parsed, valid_text
from llmortem.readers.logs.commands import launch_rows
from llmortem.readers.logs.kubernetes import Cluster
from llmortem.readers.logs.reader import read_lines
from llmortem.readers.logs.wrappers import COLOUR, TEXT_KEYS, TIME_KEYS
from llmortem.readers.times import epoch_instant
from llmortem.readers.traces.otlp import attributes
from llmortem.text.origins import LOG_LABELS, log_origin

Entry = tuple[int, str | None, str]
"""A Unix time in nanoseconds, an origin and a line."""
_NOT_LOG_KEYS = {
    "choices", "response", "request", "chunks", "error", "object", "finish_reason", "usage", "type", "involvedObject",
}  # fmt: skip


def is_log_entry(value: Any) -> bool:
    """Whether a JSON value is one line of a log, as a runtime, a shipper or a JSON formatter writes it."""
    if not isinstance(value, dict):
        return False
    is_sglang_event = "rid" in value and str(value.get("event")).startswith("request.")
    # A HAR file has an object under `log`, and a response's choice has one under `message`.
    has_text = any(key in value and not isinstance(value[key], dict) for key in TEXT_KEYS)
    return is_sglang_event or (has_text and _NOT_LOG_KEYS.isdisjoint(value))


def read_log_entries(entries: list[Any], line: int, chunk: Chunk) -> Parsed:
    first, last = (str(next((e[key] for key in TIME_KEYS if key in e), "")) for e in (entries[0], entries[-1]))
    texts = [valid_text(json.dumps(entry, ensure_ascii=False)) for entry in entries[:: -1 if first > last else 1]]
    return _read_document(pl.DataFrame({"line": range(1, len(texts) + 1), "text": texts}), line, chunk, "log")


def origins_in(rows: pl.DataFrame) -> pl.Series:
    """The origin of each row of a log viewer's table, whose other columns are the line's labels."""
    titles = {title: re.sub(r"\W", "_", title.lower().strip(" @")) for title in rows.columns}
    labels = rows.select(pl.col(title).alias(name) for title, name in titles.items() if name in LOG_LABELS)
    if not labels.width:
        return pl.Series(dtype=pl.String).clear(rows.height)
    distinct = labels.unique()
    origins = pl.Series("origin", [log_origin(row).text() for row in distinct.iter_rows(named=True)], dtype=pl.String)
    return labels.join(distinct.hstack([origins]), labels.columns, nulls_equal=True, maintain_order="left")["origin"]


def read_log_table(rows: pl.DataFrame, chunk: Chunk) -> Parsed:
    """A log viewer's CSV, given as `line`, `text`, `stamp`, `stamp_clock` and `origin`, in either order of time."""
    stamps = rows["stamp"].drop_nulls()
    rows = rows.reverse() if stamps.len() and stamps[0] > stamps[-1] else rows
    ordered = rows.with_columns(pl.col("text").str.replace_all(COLOUR, ""), line=pl.int_range(1, pl.len() + 1))
    parsed = read_lines(ordered, chunk)
    for frames in parsed.frames.values():
        frames[:] = [frame.with_columns(line=rows["line"].gather(frame["line"] - 1)) for frame in frames]
    return parsed


def read_loki(data: dict[str, Any], line: int, chunk: Chunk) -> Parsed:
    entries: list[Entry] = []
    for stream in data["result"]:
        values = stream["values"]
        # Loki answers newest first by default. Turning the list round keeps lines of one instant in their order.
        is_backward = len(values) > 1 and int(values[0][0]) > int(values[-1][0])
        origin = log_origin(stream["stream"]).text()
        entries += [(int(v[0]), origin, v[1]) for v in (reversed(values) if is_backward else values)]
    return _read_entries(entries, line, chunk, "loki")


def read_otlp_logs(export: dict[str, Any], line: int, chunk: Chunk) -> Parsed:
    entries: list[Entry] = [
        (
            int(record.get("timeUnixNano") or record["observedTimeUnixNano"]),
            log_origin(attributes(resource.get("resource") or {})).text(),
            record.get("body", {}).get("stringValue", ""),
        )
        for resource in export["resourceLogs"]
        for scope in resource.get("scopeLogs", [])
        for record in scope.get("logRecords", [])
    ]
    return _read_entries(entries, line, chunk, "otlp logs")


def read_pod_objects(document: dict[str, Any], line: int, chunk: Chunk) -> Parsed:
    """`kubectl get -o json` of pods, events or workloads."""
    cluster = Cluster()
    cluster.add(document, line)
    parsed = Parsed(format="kubernetes objects")
    if rows := sorted(cluster.about_servers(), key=lambda row: row.at or datetime.max):
        lines = pl.DataFrame(
            [(row.pod and valid_text(row.pod), valid_text(row.text), row.at, row.at and "utc") for row in rows],
            schema={"origin": pl.String, "text": pl.String, "stamp": WALL_TIME, "stamp_clock": pl.String},
            orient="row",
        )
        parsed = _read_document(
            lines.with_columns(line=pl.int_range(1, pl.len() + 1)), line, chunk, "kubernetes objects"
        )
    if cluster.launches:
        records = parsed.frames.get("logs")
        parsed.add("lifecycle", launch_rows(cluster.launches, records[0] if records else None))
    return parsed


def _read_entries(entries: list[Entry], line: int, chunk: Chunk, format_: str) -> Parsed:
    if not entries:
        return Parsed(format=format_)
    rows = [
        (float(at), origin and valid_text(str(origin)), valid_text(str(text)))
        for at, origin, text in sorted(entries, key=lambda e: e[0])
    ]
    lines = pl.DataFrame(rows, schema={"ns": pl.Float64, "origin": pl.String, "text": pl.String}, orient="row").select(
        pl.int_range(1, pl.len() + 1).alias("line"),
        "origin",
        pl.col("text").str.strip_chars_end("\r\n").str.replace_all(COLOUR, ""),
        stamp=epoch_instant(pl.col("ns")),
        stamp_clock=pl.lit("utc"),
    )
    return _read_document(lines, line, chunk, format_)


def _read_document(lines: pl.DataFrame, line: int, chunk: Chunk, format_: str) -> Parsed:
    parsed = read_lines(lines, replace(chunk, is_last=True, state={}))
    # Every record stands on the document's line.
    for frames in parsed.frames.values():
        frames[:] = [frame.with_columns(line=pl.lit(line, pl.Int64)) for frame in frames]
    parsed.format = format_
    return parsed
