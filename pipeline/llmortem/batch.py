"""One batch's hold on a lake: the writer's lock, the executor and the validator, with each stage as a method."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

import polars as pl

from llmortem.align.stage import align, alignment_key
from llmortem.correlate.stage import correlate, correlate_key
from llmortem.detect.stage import diagnose, rules_key
from llmortem.incidents.stage import resolve
from llmortem.ingest.discover import STANDARD_INPUT
from llmortem.ingest.stage import Ingested, changed_files, find_inputs, ingest
from llmortem.lake.catalog import export_catalog
from llmortem.lake.manifest import Entry
from llmortem.lake.staged import PLACEMENTS
from llmortem.lake.store import Lake
from llmortem.lake.tables import CHECKS, REQUESTS, SOURCES
from llmortem.quality.stage import run_checks
from llmortem.quality.validator import Validator
from llmortem.settings import Settings
from llmortem.text.words import count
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
    return is_current and manifest.aligned == alignment_key(manifest, settings)


@dataclass
class Batch:
    lake: Lake
    settings: Settings
    paths: list[str]
    """What to read. Empty means the configured sources."""
    executor: Executor
    validator: Validator = field(default_factory=Validator)
    progress: Callable[[str], None] = lambda _: None
    ingested: Ingested = field(default_factory=Ingested)
    checked: pl.DataFrame = field(default_factory=CHECKS.frame)
    report_path: Path | None = None
    changed_bytes: int = 0
    has_published: bool = False
    since: datetime | None = None
    """The start of the period to fetch and to tell of, where the user gave one."""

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
        """Let the validator load while the batch works. A large batch needs its memory more than those seconds."""
        if self.changed_bytes < _LARGE_BYTES:
            self.validator.start()

    def ingest(self) -> Ingested:
        self.ingested = ingest(self.lake, self.settings, self.paths, self.executor, self.progress, since=self.since)
        return self.ingested

    def align(self) -> dict[str, int]:
        self.progress("Placing sources on one clock")
        rows = align(self.lake, self.settings)
        manifest = self.lake.manifest()
        if manifest.correlated != correlate_key():
            if days := self.lake.days(REQUESTS):
                self.progress("This release reads metrics differently, so every day will be correlated again")
            manifest.change_correlation(correlate_key(), days)
            self.lake.commit(manifest)
        if manifest.rules not in (None, rules_key(self.settings)):
            self.progress("Thresholds or signatures changed, so every day will be diagnosed again")
            manifest.change_rules(rules_key(self.settings), self.lake.days(REQUESTS))
            self.lake.commit(manifest)
        return rows

    def correlate(self, days: list[str]) -> dict[str, int]:
        """Days that have no data, and never had, are passed over."""
        manifest = self.lake.manifest()
        known = {*self.lake.days(REQUESTS), *manifest.marked}
        days = [day for day in days if day in known]
        if unmarked := set(days) - set(manifest.days_at("correlate")):
            # A backfill replaces days that were up to date. If it dies midway, the next run must know of them.
            manifest.mark(unmarked)
            self.lake.commit(manifest)
        if days:
            self.progress(f"Correlating {count(len(days), 'day')}")
        return correlate(self.lake, days, self.executor)

    def diagnose(self, days: list[str]) -> int:
        if days:
            self.progress("Diagnosing")
        return diagnose(self.lake, self.settings, days, self.executor)

    def catch_up(self) -> list[str]:
        """Finish the days that are still marked, such as those that a killed run left. Returns them."""
        self.correlate(self.lake.manifest().days_at("correlate"))
        days = self.lake.manifest().days_at("diagnose")
        self.diagnose(days)
        return days

    def resolve(self) -> dict[str, int]:
        self.progress("Grouping findings into incidents")
        rows = resolve(self.lake, self.settings, self.executor)
        self.has_published |= bool(rows)
        return rows

    def find_incidents(self) -> None:
        """Every stage from the staged rows to the published incidents."""
        self.align()
        self.catch_up()
        self.resolve()

    def check(self) -> pl.DataFrame:
        """The results of the checks that this batch has run."""
        unchecked = self.lake.manifest().unchecked
        if unchecked or self.has_published:
            # No verdict needs this file, so it waits until now.
            export_catalog(self.lake)
        if unchecked:
            self.progress("Checking quality")
            if self.ingested.new_segments:
                from llmortem.present.render.vega import warm_up

                # After a small batch the validator is still loading, and the report can use that time.
                warm_up()
            self.checked = pl.concat([self.checked, run_checks(self.lake, self.validator)])
        return self.checked

    def entries(self) -> list[Entry]:
        """What became of each file and archive member that this batch looked at."""
        files = self.lake.manifest().files
        return [entry for path in self.ingested.paths if path in files for entry in files[path].entries]

    def sources(self) -> pl.DataFrame:
        """Their rows of `sources`."""
        known = self.lake.manifest().sources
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
        self.check()
        if span := self.new_span():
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
    with lake.writing(wait_s), open_executor(scheduler, lake.root, may_spawn=may_spawn) as executor:
        finish_pruning(lake)
        batch = Batch(lake, settings, paths, executor)
        try:
            yield batch
        finally:
            batch.validator.close()
