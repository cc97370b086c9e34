"""The task that works out one part of a day."""

import hashlib
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path

import polars as pl

from llmortem.correlate.parts import Part
from llmortem.correlate.requests import join_requests
from llmortem.correlate.signals import SIGNAL_TABLES, engine_signals, log_versions, write_signals
from llmortem.lake.days import MARGIN, ROW_GROUP_ROWS, DayDatabase, day_bounds, open_day
from llmortem.lake.parts import Bounds, day_of
from llmortem.lake.schema import INSTANT, Table
from llmortem.lake.staged import LOGS, RECORDS, REQUEST_BODIES, SAMPLES, SPANS
from llmortem.lake.store import Lake
from llmortem.lake.tables import ENGINE_STATS, LOG_EVENTS, METRIC_SAMPLES, REQUESTS

_ROW_TABLES = (LOG_EVENTS, METRIC_SAMPLES, ENGINE_STATS)
WRITTEN = (*_ROW_TABLES, *SIGNAL_TABLES, REQUESTS)
_FIRST, _LAST, _KIND = pl.col("first_at"), pl.col("last_at"), pl.col("kind")
# Several scrapes and stats lines, and more than clocks differ by once they are aligned.
_LEAST_REACH = timedelta(minutes=5)


@dataclass(frozen=True)
class CorrelatePart:
    lake: Lake
    part: Part
    series: pl.DataFrame
    runs: pl.DataFrame
    body_files: pl.DataFrame
    """The segments of request bodies, which belong to no day."""
    tasks: int = 1

    def key(self) -> str:
        """A digest of all that the part's rows and findings depend on. A staged segment never changes."""
        start, end = self.part.bounds
        placed = self.part.placed.drop("file").with_columns(pl.col("version").rank("dense")).sort("segment")
        # Rules read a run's settings all through it, and its end only where it ends.
        runs = self.runs.filter(pl.col("started_at") < end + MARGIN, pl.col("last_seen_at") >= start - MARGIN)
        runs = runs.with_columns(pl.when(pl.col("ended_at") < end + MARGIN).then(pl.col("^end.*$")).name.keep())
        frames = (placed, runs.drop("last_seen_at"), self.body_files.select("segment").sort("segment"))
        text = "".join([str(end), *(frame.write_csv() for frame in frames)])
        return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()

    def __call__(self) -> dict[str, Path]:
        """A scratch file for each table in `WRITTEN`, by its name."""
        lake, (start, end) = self.lake, self.part.bounds
        midnight, day_end = day_bounds(day_of(self.part.name))
        is_whole_day = (start, end) == (midnight, day_end)
        reach = MARGIN if is_whole_day else self._reach()
        with open_day(lake, (start, end), self.tasks) as database:
            self._attach(database, (start - reach, end + reach))
            database.run("placed", "logs", "samples", "measures", "readings")
            written = {table.name: database.write(table)[0] for table in _ROW_TABLES}
            engines = engine_signals(database, log_versions(self.runs))
            # A request counts in `signals` until it ends, so those that began shortly before are joined too.
            database.set_bounds((max(start - reach, midnight), end))
            requests, _ = join_requests(database)
        signals = write_signals(lake, (start, day_end), engines, self.part.placed, requests, self.tasks)
        for table in (*SIGNAL_TABLES, REQUESTS):
            path = requests if table is REQUESTS else signals[table.name][0]
            written[table.name] = path if is_whole_day else self._own_rows(table, path)
        return written

    def _reach(self) -> timedelta:
        """How far the part must look past its bounds: over its longest request, and over a gap in a server's data."""
        placed = self.part.placed
        needed = [timedelta()]
        for edge in self.part.bounds:
            sides = placed.group_by("server", "kind").agg(
                before=edge - _LAST.filter(edge > _FIRST).max(), after=_FIRST.filter(edge <= _LAST).min() - edge
            )
            gaps = sides.filter(_KIND.is_in([LOGS.name, SAMPLES.name])).drop_nulls(["before", "after"])
            needed += [*gaps["before"], *gaps["after"]]
        latency = pl.col("latency_s").filter(pl.col("latency_s").is_finite()).max()
        latencies = [self._scan(table).select(latency).collect().item() for table in (RECORDS, SPANS)]
        if any(latencies):
            needed.append(timedelta(seconds=min(max(filter(None, latencies)), MARGIN.total_seconds())))
        elif self._scan(LOGS).select(pl.col("request_id").count()).collect().item():
            # Only the log names requests, and nothing says how long they take.
            return MARGIN
        return min(max(needed) + _LEAST_REACH, MARGIN)

    def _scan(self, table: Table) -> pl.LazyFrame:
        placed = self.part.placed.filter(table.name == _KIND)
        rows = self.lake.scan_staged(table, *placed["file"].unique())
        if placed.is_empty():
            return rows
        start, end = self.part.bounds
        is_near = pl.col("written_at").is_between(*_as_written(placed, (start - MARGIN, end + MARGIN)))
        return rows.filter(is_near, pl.col("segment").is_in(placed["segment"].implode()))

    def _attach(self, database: DayDatabase, window: Bounds) -> None:
        ports = self.runs.select("server", "deployment", port=pl.col("args").str.json_path_match("$.port"))
        frames = {
            "placements": self.part.placed,
            "ports": ports.drop_nulls().unique(),
            "listed_series": self.series,
            "body_files": self.body_files,
        }
        for name, frame in frames.items():
            database.connection.from_arrow(frame.to_arrow()).create(name)
        for table in (LOGS, SAMPLES, RECORDS, SPANS):
            placed = self.part.placed.filter(table.name == _KIND, window[1] > _FIRST, window[0] <= _LAST)
            files = [self.lake.staged(name) for name in placed["file"].unique(maintain_order=True)]
            # A line may hold several requests, so a staged row is known by its place in its file.
            numbered = "*, hash(segment, file_row_number) as file_row, file_row_number as row_in_file"
            where = "written_at between '{}' and '{}'".format(*_as_written(placed, window)) if files else "true"
            database.attach(f"staged_{table.name}", table, files, numbered if table is RECORDS else "*", where)
        bodies = [self.lake.staged(name) for name in self.body_files["file"].unique()]
        database.attach("staged_request_bodies", REQUEST_BODIES, bodies)

    def _own_rows(self, table: Table, path: Path) -> Path:
        at, own = next(name for name, type_, _ in table.columns if type_ == INSTANT), self.lake.scratch()
        rows = table.scan([path]).filter(pl.col(at).is_between(*self.part.bounds, closed="left"))
        rows.collect().write_parquet(own, compression_level=1, row_group_size=ROW_GROUP_ROWS)
        path.unlink()
        return own


def _as_written(placed: pl.DataFrame, window: Bounds) -> tuple[datetime, datetime]:
    """Times on the segments' own clocks that take in the window. A filter on those skips most of a staged file."""
    least, most = placed.select(least=pl.col("shift_us").min(), most=pl.col("shift_us").max()).row(0)
    since, until = (edge.replace(tzinfo=None) for edge in window)
    return since - timedelta(microseconds=most), until - timedelta(microseconds=least)
