"""A *stream* is the segments that surely share a server and a clock: one kind of data, from one origin, in one file
or its rotated siblings."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl

from llmortem.align.answer_folders import gather_answers
from llmortem.align.names import home_of, stem_of
from llmortem.lake.manifest import Manifest
from llmortem.lake.staged import PROOF_BYTES

MINUTE_US = 60_000_000
HOUR_US = 60 * MINUTE_US
DAY_US = 24 * HOUR_US
DATA_KINDS = ["logs", "samples", "requests", "spans"]
_LONGEST_END_RECORDS = 70
_ROLES = {"log": "log", "exposition": "metrics", "prometheus": "metrics"}


def describe_segments(segments: pl.DataFrame, manifest: Manifest) -> pl.DataFrame:
    """Add each segment's `path`, `root`, `file_date_us`, `home`, `stem`, `role` and `stream`. Times become integers."""
    longest: dict[str, int] = {}
    for source in manifest.sources.values():
        if source.can_move and source.head_bytes >= PROOF_BYTES and source.reader != "exposition":
            longest[source.head_hash] = max(longest.get(source.head_hash, 0), source.length)
    rows = []
    for source in manifest.sources.values():
        folder, _, name = source.path.rpartition("/")
        # An earlier copy of a file that went on growing may end in half a record.
        # A small log may be provisional from its start, and may share only a long preamble with the other file.
        is_early_copy = source.length < longest.get(source.head_hash, 0) and bool(
            source.offset or source.provisional_records < _LONGEST_END_RECORDS
        )
        rows.append(
            (
                source.id,
                source.path,
                source.root,
                int(source.file_date * 1e6),
                home_of(folder),
                stem_of(name),
                _ROLES.get(source.reader),
                is_early_copy,
            )
        )
    schema = {
        "source": pl.String, "path": pl.String, "root": pl.String, "file_date_us": pl.Int64, "home": pl.String,
        "stem": pl.String, "role": pl.String, "is_early_copy": pl.Boolean,
    }  # fmt: skip
    kind = pl.col("kind")
    role = pl.coalesce(
        pl.when((kind == "logs").any().over("source")).then(pl.lit("log")),
        "role",
        pl.when((kind == "samples").any().over("source")).then(pl.lit("metrics")),
        pl.when(kind.is_in(["requests", "spans"])).then(kind),
        pl.lit("other"),
    )
    return (
        segments.join(pl.DataFrame(rows, schema=pl.Schema(schema), orient="row"), on="source")
        .filter(~(pl.col("is_early_copy") & pl.col("is_provisional")) & ~kind.is_in(["rejects", "request_bodies"]))
        .with_columns(pl.col("hour", "first_at", "last_at").cast(pl.Int64), role=role)
        .pipe(gather_answers)
        .sort("home", "role", "stem", "origin", "hour", "path", "first_at")
        .with_columns(stream=pl.struct("home", "role", "stem", "origin").rle_id())
    )


@dataclass(frozen=True)
class Curve:
    """One value for each minute that has data."""

    minutes: np.ndarray[Any, Any]
    values: np.ndarray[Any, Any]

    @classmethod
    def of(cls, segments: pl.DataFrame, name: str, shift: str) -> "Curve":
        """`load` is averaged where segments share a minute, and `traffic` is added up."""
        return cls.by(segments.with_columns(key=0), "key", name, shift).get(0, NO_CURVE)

    @classmethod
    def by(cls, segments: pl.DataFrame, key: str, name: str, shift: str) -> dict[Any, "Curve"]:
        """The curve of each value of `key` that has one. One query for all costs little more than one for each."""
        dated = segments.filter(pl.col(name).is_not_null() & (pl.col("clock") != "undated"))
        if dated.is_empty():
            return {}
        start, value = (pl.col("hour") + pl.col(shift)) // MINUTE_US, pl.col("value")
        first, last = ((pl.col(edge) + pl.col(shift)) // MINUTE_US for edge in ("first_at", "last_at"))
        points = (
            dated.select(key, first=first, last=last, minute=pl.int_ranges(start, start + 60), value=name)
            .explode("minute", "value")
            .filter(value.is_not_nan(), pl.col("minute").is_between("first", "last"))
            .group_by(key, "minute")
            .agg(value.mean() if name == "load" else value.sum())
            .sort(key, "minute")
        )
        minutes, values = points["minute"].to_numpy(), points["value"].to_numpy()
        return {
            group: cls(minutes[at : at + length], values[at : at + length])
            for group, at, length in _slices(points, key).iter_rows()
        }

    def shared_values(self, other: "Curve", lag_minutes: int = 0) -> tuple[np.ndarray[Any, Any], np.ndarray[Any, Any]]:
        """Both curves' values in the minutes that they share, once this one is moved back by the lag."""
        if not len(other.minutes):
            return other.values, other.values
        wanted = self.minutes - lag_minutes
        at = np.minimum(np.searchsorted(other.minutes, wanted), len(other.minutes) - 1)
        shared = other.minutes[at] == wanted
        return self.values[shared], other.values[at[shared]]

    def correlation(self, other: "Curve", lag_minutes: int = 0) -> float:
        """The correlation of the two; 0 where they share too little, or either is flat."""
        values, others = self.shared_values(other, lag_minutes)
        if (
            len(values) < max(4, min(len(self.minutes), len(other.minutes), 240) / 2)
            or not values.std()
            or not others.std()
        ):
            return 0.0
        return float(np.corrcoef(values, others)[0, 1])


NO_CURVE = Curve(np.empty(0, np.int64), np.empty(0))


def _slices(rows: pl.DataFrame, key: str) -> pl.DataFrame:
    """Where each value of a sorted column starts, and its number of rows."""
    return rows.with_row_index().group_by(key).agg(pl.col("index").min(), pl.len())


@dataclass(frozen=True)
class Launch:
    """What a stream's start-up records say."""

    starts: list[int] = field(default_factory=list)
    """When it logged a start, as written."""
    process_starts: list[int] = field(default_factory=list)
    """Its values of `process_start_time_seconds`, in microseconds."""
    models: list[str] = field(default_factory=list)
    port: str | None = None
    has_adapters: bool = False


@dataclass(eq=False)
class Stream:
    id: int
    role: str
    home: str
    root: str
    stem: str
    origin: str | None
    path: str
    sources: list[str]
    is_engine: bool
    is_scraped: bool
    """Whether it is Prometheus text, as opposed to an export."""
    clocks: set[str]
    needs_matching: bool
    """Whether its own data may say something about its zone: a request found elsewhere, or a change of the clocks."""
    pids: set[int]
    models: list[str]
    """The models that it names, the most used first."""
    deployment: str | None
    """As its labels give it."""
    address: str | None
    span: tuple[int, int] | None
    """Its first and last time as written; None if it has no times."""
    load: Curve
    traffic: Curve
    launch: Launch
    rows: slice
    all_segments: pl.DataFrame

    @property
    def segments(self) -> pl.DataFrame:
        """With `year_shift`, so that times are as written, in their real year."""
        return self.all_segments[self.rows]

    def overlaps(self, other: "Stream", by_us: int = MINUTE_US // 2) -> bool:
        """Whether the two ran at the same time. A rotated or restarted log may share a few seconds with the next."""
        if self.span is None or other.span is None:
            return False
        shared = min(self.span[1], other.span[1]) - max(self.span[0], other.span[0])
        return shared >= min(by_us, max(min(self.span[1] - self.span[0], other.span[1] - other.span[0]), 1))


def build_streams(segments: pl.DataFrame, launches: dict[int, Launch], manifest: Manifest) -> list[Stream]:
    """`segments` are in the order of their streams. A fleet has thousands, so no query here is about only one."""
    gauged = segments.filter(pl.col("role").is_in(["log", "metrics"]))
    loads, traffics = (Curve.by(gauged, "stream", name, "year_shift") for name in ("load", "traffic"))
    used = segments.drop_nulls("model").group_by("stream", "model").agg(pl.col("rows").sum())
    models = dict(used.sort("rows", "model", descending=[True, False]).group_by("stream").agg("model").iter_rows())
    first, last = (
        (pl.col(edge) + pl.col("year_shift")).filter(pl.col("clock") != "undated") for edge in ("first_at", "last_at")
    )
    described = segments.group_by("stream", maintain_order=True).agg(
        pl.col("role", "home", "root", "stem", "origin", "path").first(),
        pl.col("address").min(),
        pl.col("is_engine").any(),
        pl.col("source", "clock", "pid").drop_nulls().unique(maintain_order=True),
        deployment=pl.col("deployment_label").min(),
        needs_matching=(pl.col("match_segment").is_not_null() | (pl.col("fold") > 0)).any(),
        first_at=first.min(),
        last_at=last.max(),
    )
    streams = []
    for row in described.join(_slices(segments, "stream"), on="stream", maintain_order="left").iter_rows(named=True):
        id_, launch = row["stream"], launches.get(row["stream"], Launch())
        as_is = (
            "role",
            "home",
            "root",
            "stem",
            "origin",
            "path",
            "is_engine",
            "needs_matching",
            "deployment",
            "address",
        )
        streams.append(
            Stream(
                id=id_,
                **{name: row[name] for name in as_is},
                sources=row["source"],
                is_scraped=manifest.sources[row["source"][0]].reader == "exposition",
                clocks=set(row["clock"]),
                pids=set(row["pid"]),
                models=[*launch.models, *models.get(id_, [])],
                span=None if row["first_at"] is None else (row["first_at"], row["last_at"]),
                load=loads.get(id_, NO_CURVE),
                traffic=traffics.get(id_, NO_CURVE),
                launch=launch,
                rows=slice(row["index"], row["index"] + row["len"]),
                all_segments=segments,
            )
        )
    return streams
