"""Works out the marked days, one task each, and publishes their tables."""

from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from llmortem.catalog.metrics import METRICS
from llmortem.correlate.parts import Part, cut
from llmortem.correlate.requests import join_requests
from llmortem.correlate.series import described_series
from llmortem.correlate.signals import SIGNAL_TABLES, engine_signals, log_versions, write_signals
from llmortem.lake.days import MARGIN, ROW_GROUP_ROWS, DayDatabase, day_bounds, open_day
from llmortem.lake.staged import LOGS, PLACEMENTS, RECORDS, REQUEST_BODIES, SAMPLES, SEGMENTS, SERIES, SPANS
from llmortem.lake.store import Lake
from llmortem.lake.tables import ENGINE_STATS, LOG_EVENTS, METRIC_SAMPLES, REQUESTS, SERVER_RUNS

_FIRST, _LAST = pl.col("first_at"), pl.col("last_at")
# Raise this when a change to sql/models must reach the days of existing lakes.
_MODELS_VERSION = 3


def correlate_key() -> str:
    """Changes when days that an earlier release correlated would now come out differently."""
    return f"{_MODELS_VERSION}/{METRICS.digest}"


@dataclass(frozen=True)
class CorrelateDay:
    lake: Lake
    day: str
    placed: pl.DataFrame
    """The placements within the margin of the day, with their `file` and `is_overlapped`."""
    series: pl.DataFrame
    ports: pl.DataFrame
    versions: pl.DataFrame
    body_files: pl.DataFrame
    """The segments of request bodies, which belong to no day."""
    tasks: int

    def __call__(self) -> dict[str, tuple[Path, int]]:
        whole = Part(self.placed, day_bounds(self.day))
        parts = cut(whole)
        with self._opened(whole) as database:
            written = {table.name: database.write(table) for table in (LOG_EVENTS, METRIC_SAMPLES, ENGINE_STATS)}
            engines = engine_signals(database, self.versions)
            requests = join_requests(database) if len(parts) == 1 else None
        requests = requests or self._join_in_parts(parts)
        signals = write_signals(self.lake, whole.bounds, engines, self.placed, requests[0], self.tasks)
        return written | signals | {REQUESTS.name: requests}

    def _join_in_parts(self, parts: list[Part]) -> tuple[Path, int]:
        drafts = []
        for part in parts:
            with self._opened(part) as database:
                drafts.append(join_requests(database))
        path = self.lake.scratch()
        rows = pl.scan_parquet([draft for draft, _ in drafts], glob=False)
        rows.sink_parquet(path, compression="lz4", row_group_size=ROW_GROUP_ROWS)
        for draft, _ in drafts:
            draft.unlink()
        return path, sum(count for _, count in drafts)

    @contextmanager
    def _opened(self, part: Part) -> Iterator[DayDatabase]:
        with open_day(self.lake, part.bounds, self.tasks) as database:
            for name, frame in (("placements", part.placed), ("ports", self.ports), ("listed_series", self.series)):
                database.connection.from_arrow(frame.to_arrow()).create(name)
            for table in (LOGS, SAMPLES, RECORDS, SPANS):
                files = part.placed.filter(pl.col("kind") == table.name)["file"].unique(maintain_order=True)
                # A line may hold several requests, so a staged row is known by its place in its file.
                columns = (
                    "*, hash(segment, file_row_number) as file_row, file_row_number as row_in_file"
                    if table is RECORDS
                    else "*"
                )
                database.attach(f"staged_{table.name}", table, [self.lake.staged(name) for name in files], columns)
            database.connection.from_arrow(self.body_files.to_arrow()).create("body_files")
            bodies = [self.lake.staged(name) for name in self.body_files["file"].unique()]
            database.attach("staged_request_bodies", REQUEST_BODIES, bodies)
            database.run("placed", "logs", "samples", "measures", "readings")
            yield database


def correlate(lake: Lake, days: list[str], executor: Executor) -> dict[str, int]:
    """Work out these days, and return the rows of each table. Requests stay pending until they have their causes."""
    manifest = lake.manifest()
    days = [day for day in days if not manifest.is_pruned(day)]
    if not days:
        return {}
    segments = lake.read_staged(SEGMENTS, manifest.segments).drop_nulls("file")
    # Of two sources with one path, the one with the higher version was saved later.
    sources = sorted(manifest.sources.values(), key=lambda source: source.file_date)
    segments = segments.join(
        pl.DataFrame(
            [(source.id, source.path, version) for version, source in enumerate(sources)],
            schema={"source": pl.String, "path": pl.String, "version": pl.Int64},
            orient="row",
        ),
        on="source",
    )
    body_files = segments.filter(pl.col("kind") == REQUEST_BODIES.name).select("segment", "source", "path", "file")
    files = segments.select("segment", "file", "rows", "address", "version")
    placements = lake.read_staged(PLACEMENTS, manifest.placements).join(files, on="segment").sort("first_at", "path")
    series = described_series(lake, [name for name, kind in manifest.staged.items() if kind == SERIES.name])
    runs = lake.read_staged(SERVER_RUNS, manifest.runs)
    ports = runs.select("server", "deployment", port=pl.col("args").str.json_path_match("$.port")).drop_nulls().unique()
    versions = log_versions(runs)
    tasks = [
        CorrelateDay(lake, day, _around(placements, day), series, ports, versions, body_files, len(days))
        for day in days
    ]
    results = dict(zip(days, [future.result() for future in [executor.submit(task) for task in tasks]], strict=True))
    for table in (LOG_EVENTS, METRIC_SAMPLES, ENGINE_STATS, *SIGNAL_TABLES):
        lake.publish(table, {day: written[table.name][0] for day, written in results.items()})
    rows: Counter[str] = Counter()
    for day, written in results.items():
        lake.install(written[REQUESTS.name][0], lake.pending(REQUESTS, day))
        rows.update({name: count for name, (_, count) in written.items()})
    manifest.finish_correlate(days)
    lake.commit(manifest)
    return dict(rows)


def _around(placements: pl.DataFrame, day: str) -> pl.DataFrame:
    """The day's segments. Only those that overlap another source of their kind are searched for copies."""
    start, end = day_bounds(day)
    placed = placements.filter(end + MARGIN > _FIRST, start - MARGIN <= _LAST, pl.col("kind") != "lifecycle")
    # One request may be in files that were placed on different servers, or at times a moment apart.
    is_request = pl.col("kind") == "requests"
    slack = pl.when(is_request).then(pl.duration(minutes=1)).otherwise(pl.duration(minutes=0))
    sources = (
        placed.group_by("kind", "server", "source")
        .agg(first_at=_FIRST.min(), last_at=_LAST.max(), is_dated=pl.col("is_dated").all())
        .with_columns(lane=pl.when(~is_request).then("server"), first_at=_FIRST - slack)
        .sort("first_at", "last_at")
    )
    # A rotated log shares its last second with the next one, which is no overlap. A scrape is one instant.
    shared = pl.when(pl.col("kind") == "logs").then(pl.duration(seconds=1)).otherwise(pl.duration(seconds=0))
    lane = ("kind", "lane")
    meets_earlier = _LAST.cum_max().shift().over(lane) - _FIRST >= shared
    meets_later = _LAST - _FIRST.shift(-1).over(lane) >= shared
    has_undated = is_request & (~pl.col("is_dated")).any().over(lane) & (pl.len().over(lane) > 1)
    sources = sources.select(
        "kind", "server", "source", is_overlapped=(meets_earlier | meets_later | has_undated).fill_null(False)
    )
    columns = (
        "segment",
        "source",
        "kind",
        "path",
        "server",
        "deployment",
        "shift_us",
        "is_dated",
        "first_at",
        "last_at",
        "file",
        "rows",
        "address",
        "version",
    )
    return placed.select(columns).join(
        sources, on=["kind", "server", "source"], nulls_equal=True, maintain_order="left"
    )
