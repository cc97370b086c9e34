"""A *stream* is the segments that surely share a server and a clock: one kind of data, from one origin, in one file
or its rotated siblings."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import polars as pl

from llmortem.align.answer_folders import gather_answers
from llmortem.align.curves import MINUTE_US, NO_CURVE, Curve, slices
from llmortem.align.names import home_of, stem_of
from llmortem.align.settled import SegmentIndex
from llmortem.lake.manifest import Manifest
from llmortem.text.origins import PREFIX, Origin, origin_in_path, read_origin

DATA_KINDS = ["logs", "samples", "requests", "spans"]
CURVES = ("load", "traffic")
_ROLES = {"log": "log", "exposition": "metrics", "prometheus": "metrics"}


def describe_segments(segments: pl.DataFrame, manifest: Manifest) -> pl.DataFrame:
    """Add each segment's `path`, `root`, `file_date_us`, `home`, `stem`, `role` and `stream`. Times become integers."""
    rows = []
    for source in manifest.listed.sources.values():
        folder, _, name = source.path.rpartition("/")
        place = (source.path, source.root, home_of(folder), stem_of(name))
        rows.append((source.id, *place, _ROLES.get(source.reader), int(source.file_date * 1e6)))
    texts = dict.fromkeys(("source", "path", "root", "home", "stem", "role"), pl.String())
    sources = pl.DataFrame(rows, schema=pl.Schema({**texts, "file_date_us": pl.Int64()}), orient="row")
    kind = pl.col("kind")
    role = pl.coalesce(
        pl.when((kind == "logs").any().over("source")).then(pl.lit("log")),
        "role",
        pl.when((kind == "samples").any().over("source")).then(pl.lit("metrics")),
        pl.when(kind.is_in(["requests", "spans"])).then(kind),
        pl.lit("other"),
    )
    return (
        segments.join(sources, on="source")
        .filter(~kind.is_in(["rejects", "request_bodies"]))
        .with_columns(pl.col("hour", "first_at", "last_at").cast(pl.Int64), role=role)
        .pipe(gather_answers)
        .sort("home", "role", "stem", "origin", "hour", "path", "first_at")
        .with_columns(stream=pl.struct("home", "role", "stem", "origin").rle_id())
    )


@dataclass(frozen=True)
class Launch:
    """What a stream's records of starts and failures say. Times are as written."""

    starts: list[int] = field(default_factory=list)
    second_pass_starts: frozenset[int] = frozenset()
    """Those of `starts` that were written after the clocks had gone back, in the same night."""
    process_starts: list[int] = field(default_factory=list)
    """Its values of `process_start_time_seconds`, in microseconds."""
    deaths: list[int] = field(default_factory=list)
    """When it logged the death of the engine, and not only of a worker."""
    dead_engines: frozenset[str] = frozenset()
    """The engine processes that logged their own death, each with its pid."""
    has_failed: bool = False
    """Whether the API server or the engine itself failed in it."""
    models: list[str] = field(default_factory=list)
    port: str | None = None
    has_adapters: bool = False
    role: str | None = None
    """Its disaggregation mode, or else its `kv_role`."""


@dataclass(eq=False)
class Stream:
    id: int
    role: str
    home: str
    root: str
    stem: str
    path: str
    who: Origin
    """From its records, else from its path."""
    is_named_inside: bool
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
    has_load: bool
    is_active: bool
    """Whether it shows gauges or requests."""
    launch: Launch
    is_settled: bool
    was_server: str | None
    was_deployment: str | None
    rows: slice
    all_segments: pl.DataFrame
    index: SegmentIndex
    curves: list[Curve] | None
    """Its load and traffic. Those of a settled stream are read when they are first needed."""

    @property
    def segments(self) -> pl.DataFrame:
        """With `year_shift`, so that times are as written, in their real year."""
        return self.all_segments[self.rows]

    @cached_property
    def detailed_segments(self) -> pl.DataFrame:
        """The same, each with its curves."""
        return self.index.with_details(self.segments, *CURVES) if self.is_settled else self.segments

    @property
    def load(self) -> Curve:
        return self._curves()[0]

    @property
    def traffic(self) -> Curve:
        return self._curves()[1]

    def _curves(self) -> list[Curve]:
        self.curves = self.curves or [Curve.of(self.detailed_segments, name, "year_shift") for name in CURVES]
        return self.curves

    @property
    def is_server_log(self) -> bool:
        """Whether it is the log of a server, as opposed to a worker's, a sidecar's or a host's."""
        is_sidecar = not self.is_engine and "container" in dict(self.who.marks)
        return self.role == "log" and not is_sidecar and (not self.is_fragment or self.launch.has_failed)

    @property
    def is_fragment(self) -> bool:
        """Whether it shows neither a start nor any serving, like the tail of a crash."""
        return not (self.launch.starts or self.is_active)

    def latest(self) -> "Stream":
        """A settled stream's new hours, and a few before them."""
        return replace(self, all_segments=self.segments.filter("has_curves"), rows=slice(None), is_settled=False)

    def renamed(self, name: str) -> "Stream":
        return replace(self, who=self.who._replace(name=name))

    def shares_log_with(self, other: "Stream") -> bool:
        """Whether both are parts of one log, and only a prefix tells them apart."""
        mine, theirs = ((s.home, s.role, s.stem, s.who[:4]) for s in (self, other))
        return mine == theirs and dict(self.who.marks).get(PREFIX) != dict(other.who.marks).get(PREFIX)

    def overlaps(self, other: "Stream", by_us: int = MINUTE_US // 2) -> bool:
        """Whether the two ran at the same time. A rotated or restarted log may share a few seconds with the next."""
        if self.span is None or other.span is None:
            return False
        shared = min(self.span[1], other.span[1]) - max(self.span[0], other.span[0])
        return shared >= min(by_us, max(min(self.span[1] - self.span[0], other.span[1] - other.span[0]), 1))


_AS_IS = (
    "role", "home", "root", "stem", "path", "is_engine", "needs_matching", "deployment", "address", "has_load",
    "is_active", "is_settled", "was_server", "was_deployment",
)  # fmt: skip


def build_streams(
    segments: pl.DataFrame, launches: dict[int, Launch], manifest: Manifest, index: SegmentIndex
) -> list[Stream]:
    """`segments` are in the order of their streams. A fleet has thousands, so no query here is about only one."""
    gauged = segments.filter(pl.col("role").is_in(["log", "metrics"]), ~pl.col("is_settled"))
    curves = [Curve.by(gauged, "stream", name, "year_shift") for name in CURVES]
    used = segments.drop_nulls("model").group_by("stream", "model").agg(pl.col("rows").sum())
    models = dict(used.sort("rows", "model", descending=[True, False]).group_by("stream").agg("model").iter_rows())
    first, last = (
        (pl.col(edge) + pl.col("year_shift")).filter(pl.col("clock") != "undated") for edge in ("first_at", "last_at")
    )
    described = segments.group_by("stream", maintain_order=True).agg(
        pl.col("role", "home", "root", "stem", "origin", "path", "is_settled").first(),
        pl.col("address", "was_server", "was_deployment").min(),
        pl.col("is_engine", "has_load").any(),
        pl.col("source", "clock", "pid").drop_nulls().unique(maintain_order=True),
        is_active=(pl.col("active_minutes") > 0).any(),
        deployment=pl.col("deployment_label").min(),
        needs_matching=(pl.col("match_segment").is_not_null() | (pl.col("fold") > 0) | pl.col("is_second_pass")).any(),
        first_at=first.min(),
        last_at=last.max(),
    )
    streams, no_launch = [], Launch()
    for row in described.join(slices(segments, "stream"), on="stream", maintain_order="left").iter_rows(named=True):
        id_, launch, who = row["stream"], launches.get(row["stream"], no_launch), read_origin(row["origin"])
        streams.append(
            Stream(
                id=id_,
                **{name: row[name] for name in _AS_IS},
                who=with_path(who, row["path"]),
                is_named_inside=bool(who.name),
                sources=row["source"],
                is_scraped=manifest.listed.sources[row["source"][0]].reader == "exposition",
                clocks=set(row["clock"]),
                pids=set(row["pid"]),
                models=[*launch.models, *models.get(id_, [])],
                span=None if row["first_at"] is None else (row["first_at"], row["last_at"]),
                launch=launch,
                rows=slice(row["index"], row["index"] + row["len"]),
                all_segments=segments,
                index=index,
                curves=None if row["is_settled"] else [by_stream.get(id_, NO_CURVE) for by_stream in curves],
            )
        )
    return streams


def with_path(who: Origin, path: str) -> Origin:
    """What the records say of their origin, completed by their file's path."""
    filed = origin_in_path(path)
    if not filed.name or who.name not in ("", filed.name):
        return who
    marks = tuple(sorted((dict(filed.marks) | dict(who.marks)).items()))
    return who._replace(name=filed.name, namespace=who.namespace or filed.namespace, marks=marks)
