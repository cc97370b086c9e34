"""Writes readers' rows to staged files, and describes each segment of them for alignment."""

import re
import secrets
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from llmortem.lake.schema import TEXT, Table
from llmortem.lake.staged import SEGMENTS, STAGED
from llmortem.lake.store import Lake
from llmortem.readers.base import WALL_TIME, Parsed
from llmortem.text.redact import without_secrets

_KEYS = ("origin", "clock", "fold", "hour")
_ALIKE = (*_KEYS, "source", "is_provisional", "file", "is_engine", "model", "address")
_AT = pl.col("written_at")
_HOUR = _AT.dt.truncate("1h")
_SAMPLE_IDS = 8
# A day's work reads whole files, so none should reach far beyond a day of a busy server.
_FILE_ROWS = 4_000_000
# Waiting rows hold on to the whole chunks that they were cut from.
_GROUP_ROWS, _GROUP_BYTES = 40_000, 24 << 20
_FEWEST_GROUP_ROWS = 4_096
_BATCH_ROWS = 16_384
_SELDOM_REPEATED = (
    "request_id",
    "message",
    "excerpt",
    "value",
    "latency_s",
    "ttft_s",
    "queue_s",
    "prefill_s",
    "decode_s",
)
_ENGINE_KINDS = ["stats", "start", "args", "config", "ready", "engine_death", "request_received", "fsm_failure"]


class _File:
    """One staged file, written a row group at a time."""

    def __init__(self, lake: Lake, table: Table) -> None:
        self.table, self.path = table, lake.scratch()
        self.name = f"{table.name}-{self.path.name}"
        self.rows = 0
        # Texts are written from where polars holds them. Parquet has one type for both of Arrow's.
        self._schema = pa.schema(f.with_type(pa.string_view()) if f.type == TEXT else f for f in table.schema)
        self._waiting: list[pl.DataFrame] = []
        self._waiting_rows, self._waiting_bytes = 0, 0.0
        self._writer: pq.ParquetWriter | None = None

    def add(self, frame: pl.DataFrame) -> None:
        """The rows take the table's shape when they are written, once for many small files."""
        present = set(frame.columns)
        frame = frame[[name for name in self.table.names if name in present]]
        self._waiting.append(frame)
        self.rows += frame.height
        self._waiting_rows += frame.height
        self._waiting_bytes += frame.estimated_size()
        if self._waiting_rows >= _GROUP_ROWS or self._waiting_bytes >= _GROUP_BYTES:
            self._flush()

    def _flush(self) -> None:
        if self._writer is None:
            deltas = dict.fromkeys({"line", "written_at"} & set(self.table.names), "DELTA_BINARY_PACKED")
            self._writer = pq.ParquetWriter(
                self.path, self._schema, compression="zstd", compression_level=1, column_encoding=deltas,
                use_dictionary=[name for name in self.table.names if name not in (*deltas, *_SELDOM_REPEATED)],
                write_statistics=[name for name in ("segment", "written_at") if name in self.table.names],
                write_batch_size=_BATCH_ROWS, store_schema=False,
            )  # fmt: skip
        if self._waiting:
            rows = self.table.conform(pl.concat(self._waiting, how="diagonal_relaxed"))
            rows = rows.unique("series_id", keep="first", maintain_order=True) if self.table.name == "series" else rows
            table = rows.to_arrow(compat_level=pl.CompatLevel.newest()).cast(self._schema)
            for start, end in pairwise([0, *_new_hours(rows), rows.height]):
                self._writer.write_table(table[start:end])
        self._waiting, self._waiting_rows, self._waiting_bytes = [], 0, 0.0

    def close(self, lake: Lake) -> None:
        self._flush()
        assert self._writer is not None
        self._writer.close()
        lake.install(self.path, lake.staged(self.name))


def _new_hours(rows: pl.DataFrame) -> Iterator[int]:
    """Where a row group should end, so that work on one hour of a busy server does not decode its other hours."""
    if "written_at" not in rows.columns or rows.height < 2 * _FEWEST_GROUP_ROWS:
        return
    starts = rows.select((_HOUR.shift() != _HOUR).arg_true()).to_series().to_numpy()
    starts, last = starts[starts <= rows.height - _FEWEST_GROUP_ROWS], 0
    while (place := starts.searchsorted(last + _FEWEST_GROUP_ROWS)) < len(starts):
        yield (last := int(starts[place]))


class Stager:
    """Collects the rows of one task, over all the files that it reads."""

    def __init__(self, lake: Lake) -> None:
        self._lake = lake
        self._open: dict[str, _File] = {}
        self._segments: list[dict[str, Any]] = []
        self._extendable: dict[tuple[Any, ...], dict[str, Any]] = {}
        self._series: set[int] = set()
        self.files: dict[str, str] = {}
        self.last_reject: str | None = None

    def add(self, parsed: Parsed, source: str, *, is_provisional: bool) -> tuple[int, int]:
        """Stage what a reader parsed, and return the number of records and of rejects."""
        frames = {name: pl.concat(parts, how="diagonal_relaxed") for name, parts in parsed.frames.items() if parts}
        if parsed.rejects:
            self.last_reject = parsed.rejects[-1][1]
            rejects = pl.DataFrame(parsed.rejects, schema={"line": pl.Int64, "reason": pl.String}, orient="row")
            frames["rejects"] = rejects.with_columns(
                without_secrets(rejects["reason"]), written_at=pl.lit(0).cast(WALL_TIME), clock=pl.lit("undated")
            )
        series = frames.pop("series", None)
        if series is not None and not self._series.issuperset(series["series_id"].to_list()):
            self._file("series").add(series)
            self._series.update(series["series_id"])
        for name, frame in frames.items():
            file = self._file(name)
            frame, segments = _segmented(name, frame, series)
            shared = {"source": source, "is_provisional": is_provisional, "kind": name, "file": file.name}
            ids = np.array([self._index(segment | shared) for segment in segments], np.int64)
            file.add(frame.with_columns(segment=pl.Series(ids.repeat([segment["rows"] for segment in segments]))))
        counted = ("logs",) if "logs" in frames else ("samples", "requests", "spans")
        return sum(frames[name].height for name in counted if name in frames), len(parsed.rejects)

    def _index(self, segment: dict[str, Any]) -> int:
        """Add a segment and return its id. Samples without load extend a like one, which keeps the index short."""
        segment["segment"] = secrets.randbits(63)
        known = segment
        if segment["kind"] == "samples" and "load" not in segment:
            known = self._extendable.setdefault(tuple(segment.get(key) for key in _ALIKE), segment)
        if known is segment:
            self._segments.append(segment)
        else:
            known["rows"] += segment["rows"]
            known["first_at"] = min(known["first_at"], segment["first_at"])
            known["last_at"] = max(known["last_at"], segment["last_at"])
        return int(known["segment"])

    def _file(self, name: str) -> _File:
        if name in self._open and self._open[name].rows >= _FILE_ROWS // (1 if name == "samples" else 8):
            self._open.pop(name).close(self._lake)
        if name not in self._open:
            self._open[name] = _File(self._lake, STAGED[name])
            self.files[self._open[name].name] = name
        return self._open[name]

    def close(self) -> pl.DataFrame:
        for file in self._open.values():
            file.close(self._lake)
        return SEGMENTS.frame(self._segments)


def _segmented(
    name: str, frame: pl.DataFrame, series: pl.DataFrame | None
) -> tuple[pl.DataFrame, list[dict[str, Any]]]:
    """The frame with the rows of each segment together, and a description of each segment, in that order."""
    frame = frame.with_columns(
        *(
            pl.lit(value, dtype).alias(key)
            for key, value, dtype in (("origin", None, pl.String), ("fold", 0, pl.Int64))
            if key not in frame.columns
        ),
        hour=_HOUR,
    )
    # Counting distinct values is the quicker test on a few rows, and comparing with the first on many.
    is_small = frame.height < 2000
    varying = [
        key for key in _KEYS if (frame[key].n_unique() > 1 if is_small else frame[key].ne_missing(frame[key][0]).any())
    ]
    summary = [pl.col(_KEYS).first(), pl.len().alias("rows"), _AT.min().alias("first_at"), _AT.max().alias("last_at")]
    summary += [pl.col("is_engine", "is_load").any()] if name == "samples" else []
    if varying:
        by = (pl.col(key).alias(f"by {key}") for key in varying)
        numbered = frame.with_columns(row=pl.int_range(pl.len(), dtype=pl.UInt32))
        groups = numbered.group_by(*by, maintain_order=True).agg(*summary, "row")
        rows = groups["row"].explode()
        frame, groups = frame if rows.is_sorted() else frame[rows], groups.drop("^by .*$", "row")
    else:
        groups = frame.select(summary)
    segments, start = groups.to_dicts(), 0
    names = {} if series is None or name != "samples" else _names_by_origin(series)
    for segment in segments:
        # Most samples need no look at their rows, and a query's answer has a segment for each hour of each series.
        if name != "samples" or segment.pop("is_load"):
            segment |= _hints(name, frame.slice(start, segment["rows"]))
        segment |= names.get(segment["origin"], {})
        start += segment["rows"]
    return frame, segments


def _names_by_origin(series: pl.DataFrame) -> dict[str | None, dict[str, Any]]:
    names = series.group_by("origin").agg(pl.col("model", "address").drop_nulls().first())
    return {row["origin"]: row for row in names.to_dicts()}


def _per_minute(times: pl.Series, weights: pl.Series | None = None) -> np.ndarray[Any, Any]:
    values = None if weights is None else np.nan_to_num(weights.to_numpy().astype(float), posinf=0, neginf=0)
    return np.bincount(times.to_numpy().view(np.int64) // 60_000_000 % 60, weights=values, minlength=60)


def _mean_load(times: pl.Series, load: pl.Series) -> list[float] | None:
    """Mean running plus waiting requests in each minute; NaN for a minute without readings."""
    if times.is_empty():
        return None
    readings = _per_minute(times.unique())
    return list(np.where(readings > 0, _per_minute(times, load) / np.maximum(readings, 1), np.nan))


def _log_hints(part: pl.DataFrame) -> dict[str, Any]:
    kinds, times = part["kind"], part["written_at"]
    is_engine = kinds.is_in(_ENGINE_KINDS).any() or part["logger"].str.contains(r"\.py$|^TRT-LLM$|^vllm\.").any()
    process = part["process"].filter((kinds == "stats") | (kinds == "start")).first()
    pid = re.search(r"pid=([0-9]{1,9})", str(process))
    hints: dict[str, Any] = {"is_engine": is_engine, "pid": pid and int(pid[1])}
    if "running" in part.columns:
        has_load = part["running"].is_not_null()
        load = part["running"].filter(has_load) + part["waiting"].filter(has_load).fill_null(0)
        hints["load"] = _mean_load(times.filter(has_load), load)
    if "is_inference" in part.columns:
        hints["traffic"] = list(_per_minute(times.filter(part["is_inference"])).astype(float))
    if "request_id" in part.columns:
        named = np.flatnonzero(part["request_id"].is_not_null().to_numpy())
        rows = named[:: max(len(named) // _SAMPLE_IDS, 1)][:_SAMPLE_IDS].tolist()
        hints["sample_ids"] = [{"request_id": part["request_id"][row], "written_at": times[row]} for row in rows]
    return hints


def _hints(name: str, part: pl.DataFrame) -> dict[str, Any]:
    hints: dict[str, Any] = {}
    if name == "samples":
        hints["load"] = _mean_load(*(part[key].filter(part["is_load"]) for key in ("written_at", "value")))
    elif name == "logs":
        hints = _log_hints(part)
    elif name == "lifecycle":
        hints["is_engine"] = (part["kind"] == "context").any()
    elif name in ("requests", "spans"):
        hints |= {"is_engine": True, "traffic": list(_per_minute(part["written_at"]).astype(float))}
        for key in {"model", "pid"} & set(part.columns):
            values = part[key].drop_nulls().unique()
            hints[key] = values[0] if values.len() == 1 else None
    return hints
