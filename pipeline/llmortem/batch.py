"""One batch's hold on a lake: it takes the writer's lock, runs stages, and knows what they read."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import polars as pl

from llmortem.align.stage import alignment_key
from llmortem.correlate.stage import correlate_key
from llmortem.detect.keys import rules_key, wording_key
from llmortem.ingest.discover import STANDARD_INPUT
from llmortem.ingest.stage import Ingested, changed_files, find_inputs
from llmortem.lake.manifest import Entry
from llmortem.lake.opening import open_for_writing
from llmortem.lake.staged import PLACEMENTS
from llmortem.lake.store import Lake
from llmortem.lake.tables import INCIDENTS, REQUESTS, SOURCES
from llmortem.settings import Settings
from llmortem.stages import CHECK, INGEST, RESOLVE, Stage, Work, stages_for
from llmortem.upkeep.prune import finish_pruning
from llmortem.workers.executors import open_executor

_LARGE_BYTES = 2 << 30


def is_pipe(path: str) -> bool:
    return path == STANDARD_INPUT or Path(path).is_fifo() or Path(path).is_char_device()


def require_inputs(lake: Lake, paths: list[str]) -> None:
    """Refuse a missing path or an empty folder before a lake is made for it."""
    find_inputs(lake, Settings(), [path for path in paths if not is_pipe(path)], [])


def is_aligned(lake: Lake, settings: Settings) -> bool:
    """Whether the lake is placed and marked as its staged data and these settings require."""
    manifest = lake.manifest()
    is_current = manifest.correlated == correlate_key() and manifest.rules in (None, rules_key(settings))
    is_current &= manifest.worded in (None, wording_key(settings))
    return is_current and manifest.aligned == alignment_key(manifest, settings)


@dataclass
class Batch(Work):
    report_path: Path | None = None
    changed_bytes: int = 0
    _will_check: bool = False

    def has_work(self) -> bool:
        """Looks at files' sizes and dates only. It also notes which files there are, for the summary."""
        if any(map(is_pipe, self.paths)) or ((self.since or not self.paths) and self.settings.queried_servers):
            return True
        manifest = self.lake.manifest()
        found = find_inputs(self.lake, self.settings, self.paths, self.ingested.problems)
        self.ingested.paths = [file.path for file in found]
        is_behind = manifest.has_unfinished_work() or not is_aligned(self.lake, self.settings)
        changed = changed_files(manifest, found, self.settings)
        self.changed_bytes = sum(file.size for file in changed)
        return bool(is_behind or changed)

    def prepare_checks(self) -> None:
        """Let the validator load while the batch works. A large batch needs the memory until it comes to resolve."""
        self._will_check = True
        if self.changed_bytes < _LARGE_BYTES:
            self.validator.start()

    def run(self, *stages: Stage) -> None:
        for stage in stages:
            if stage is RESOLVE and self._will_check:
                self.validator.start()
            stage.run(self)

    def redo(self, days: list[str], stage: Stage) -> None:
        """Mark days for a stage that they have been through. If the work then dies, the next run knows of them."""
        manifest = self.lake.manifest()
        if stage.by_day and (known := set(days) & set(self.lake.days(REQUESTS))):
            manifest.redo(known, stage.by_day)
            self.lake.commit(manifest)

    def ingest(self) -> Ingested:
        self.run(INGEST)
        return self.ingested

    def find_incidents(self) -> None:
        """Every stage from the staged rows to the published incidents."""
        self.run(*(stage for stage in stages_for(INCIDENTS) if stage is not INGEST))

    def check(self) -> None:
        self.run(CHECK)

    def entries(self) -> list[Entry]:
        """What became of each file and archive member that this batch looked at."""
        files = self.lake.manifest().listed.files
        return [entry for path in self.ingested.paths if path in files for entry in files[path].entries]

    def sources(self) -> pl.DataFrame:
        """Their rows of `sources`."""
        known = self.lake.manifest().listed.sources
        paths = [known[entry.source].path for entry in self.entries() if entry.source in known]
        return self.lake.read(SOURCES).filter(pl.col("path").is_in(paths))

    def new_span(self) -> tuple[datetime, datetime] | None:
        """The time that the records read by this batch cover, or the period that the user asked about."""
        if self.since:
            last_at = self.sources().select(pl.col("last_at").max()).item()
            return (self.since, last_at) if last_at and last_at >= self.since else None
        placed = self.lake.read_staged(PLACEMENTS, self.lake.manifest().placements)
        new = placed.filter(pl.col("segment").is_in(self.ingested.new_segments), pl.col("kind") != "lifecycle")
        # An undated scrape or host log beside dated data would stretch the period to the day it was copied.
        new = new.filter(pl.col("is_dated") | (pl.col("kind") == "requests") | ~pl.col("is_dated").any())
        return None if new.is_empty() else new.select(pl.col("first_at").min(), pl.col("last_at").max()).row(0)

    def report(self) -> Path | None:
        """The report on what this batch read. It lists failed checks, so those come first."""
        if span := self.new_span():
            from llmortem.present.render.vega import warm_up

            # After a small batch the validator is still loading, and the report can use that time.
            warm_up()
        self.check()
        if span:
            from llmortem.present.render.report_files import write_run_report

            self.progress("Writing the report")
            self.report_path = write_run_report(self.lake, self.settings, *span)
        return self.report_path


@contextmanager
def open_batch(
    lake: Lake,
    settings: Settings,
    paths: list[str],
    *,
    wait_s: float = 0,
    scheduler: str | None = None,
    may_spawn: bool = False,
) -> Iterator[Batch]:
    os.environ["DAGSTER_DISABLE_TELEMETRY"] = "1"
    scheduler = scheduler or settings.scheduler
    with open_for_writing(lake, wait_s), open_executor(scheduler, lake.root, may_spawn=may_spawn) as executor:
        finish_pruning(lake)
        batch = Batch(lake, settings, paths, executor)
        try:
            yield batch
        finally:
            batch.validator.close()
