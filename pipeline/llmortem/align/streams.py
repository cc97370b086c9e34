"""A *stream* is the segments that surely share a server and a clock: one kind of data, from one origin, in one file
or its rotated siblings."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from llmortem.align.names import home_of, stem_of
from llmortem.lake.manifest import Manifest
from llmortem.lake.staged import PROOF_BYTES

MINUTE_US = 60_000_000
HOUR_US = 60 * MINUTE_US
DAY_US = 24 * HOUR_US
DATA_KINDS = ["logs", "samples", "requests", "spans"]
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
        is_early_copy = source.length < longest.get(source.head_hash, 0)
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
        dated = segments.filter(pl.col(name).is_not_null() & (pl.col("clock") != "undated"))
        if dated.is_empty():
            return cls(np.empty(0, np.int64), np.empty(0))
        start, value = pl.col("hour") + pl.col(shift), pl.col("value")
        first, last = ((pl.col(edge) + pl.col(shift)) // MINUTE_US for edge in ("first_at", "last_at"))
        points = (
            dated.select(
                "first_at",
                "last_at",
                shift,
                minute=pl.int_ranges(start // MINUTE_US, start // MINUTE_US + 60),
                value=name,
            )
            .explode("minute", "value")
            .filter(
                value.is_not_nan(),
                pl.col("minute").is_between(first, last),
            )
            .group_by("minute")
            .agg(value.mean() if name == "load" else value.sum())
            .sort("minute")
        )
        return cls(points["minute"].to_numpy(), points["value"].to_numpy())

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
    segments: pl.DataFrame
    """With `year_shift`, so that times are as written, in their real year."""
    launch: Launch
    is_scraped: bool
    """Whether it is Prometheus text, as opposed to an export."""

    def __post_init__(self) -> None:
        first = self.segments.row(0, named=True)
        self.id: int = first["stream"]
        self.role: str = first["role"]
        self.home: str = first["home"]
        self.root: str = first["root"]
        self.stem: str = first["stem"]
        self.origin: str | None = first["origin"]
        self.path: str = first["path"]

    def _values(self, name: str) -> set[Any]:
        return set(self.segments[name].drop_nulls())

    @cached_property
    def is_engine(self) -> bool:
        return True in self._values("is_engine")

    @cached_property
    def sources(self) -> list[str]:
        return self.segments["source"].unique(maintain_order=True).to_list()

    @cached_property
    def pids(self) -> set[int]:
        return self._values("pid")

    @cached_property
    def models(self) -> list[str]:
        """The models that it names, the most used first."""
        counted = self.segments.drop_nulls("model").group_by("model").agg(pl.col("rows").sum())
        return [*self.launch.models, *counted.sort("rows", "model", descending=[True, False])["model"]]

    @cached_property
    def deployment(self) -> str | None:
        """As its labels give it."""
        return min(self._values("deployment_label"), default=None)

    @cached_property
    def address(self) -> str | None:
        return min(self._values("address"), default=None)

    @cached_property
    def span(self) -> tuple[int, int] | None:
        """Its first and last time as written; None if it has no times."""
        dated, shift = self.segments.filter(pl.col("clock") != "undated"), pl.col("year_shift")
        edges = dated.select((pl.col("first_at") + shift).min(), (pl.col("last_at") + shift).max()).row(0)
        return None if edges[0] is None else edges

    @cached_property
    def load(self) -> Curve:
        return Curve.of(self.segments, "load", "year_shift")

    @cached_property
    def traffic(self) -> Curve:
        return Curve.of(self.segments, "traffic", "year_shift")

    def overlaps(self, other: "Stream", by_us: int = MINUTE_US // 2) -> bool:
        """Whether the two ran at the same time. A rotated or restarted log may share a few seconds with the next."""
        if self.span is None or other.span is None:
            return False
        shared = min(self.span[1], other.span[1]) - max(self.span[0], other.span[0])
        return shared >= min(by_us, max(min(self.span[1] - self.span[0], other.span[1] - other.span[0]), 1))
