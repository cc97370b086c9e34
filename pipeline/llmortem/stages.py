"""The pipeline, declared once: each stage, the tables that it writes, and what each of those is made from.

`llmortem run` runs these stages in order, and Dagster's asset graph is built from them. A new table needs a line here.
"""

from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from datetime import datetime

import polars as pl

from llmortem.align.stage import align
from llmortem.correlate.signals import SIGNAL_TABLES
from llmortem.correlate.stage import correlate, correlate_key
from llmortem.detect.keys import rules_key, wording_key
from llmortem.detect.review.stage import review_settings
from llmortem.detect.stage import diagnose
from llmortem.incidents.stage import resolve
from llmortem.incidents.states import follow_incidents
from llmortem.ingest.stage import Ingested, ingest
from llmortem.lake import tables as t
from llmortem.lake.catalog import export_catalog
from llmortem.lake.follow_up_tables import FIXES, INCIDENT_STATES
from llmortem.lake.manifest import DayStage
from llmortem.lake.review_tables import WORTH_CHANGING
from llmortem.lake.schema import Table
from llmortem.lake.staged import FINDINGS, PLACEMENTS, SEGMENTS
from llmortem.lake.store import Lake
from llmortem.quality.stage import run_checks
from llmortem.quality.suites import SUITES
from llmortem.quality.validator import Validator
from llmortem.settings import Settings
from llmortem.text.words import count

STAGED_RECORDS = Table("staged_records", "The new bytes of each source, redacted, with times as written.", ())
JOINED_REQUESTS = replace(
    t.REQUESTS, name="joined_requests", description="Requests joined across sources, before their causes are known."
)


@dataclass
class Work:
    """What the stages work with. The lake's writer's lock is held."""

    lake: Lake
    settings: Settings
    paths: list[str]
    """What to read. Empty means the configured sources."""
    executor: Executor
    validator: Validator = field(default_factory=Validator)
    progress: Callable[[str], None] = lambda _: None
    since: datetime | None = None
    """The start of the period to fetch and to tell of, where the user gave one."""
    ingested: Ingested = field(default_factory=Ingested)
    checked: pl.DataFrame = field(default_factory=t.CHECKS.frame)
    """The results of the checks that have run."""


@dataclass(frozen=True, eq=False)
class Stage:
    name: str
    description: str
    work: Callable[[Work, list[str]], None]
    writes: Mapping[Table, tuple[Table, ...]]
    """Each table, with those that it is made from."""
    by_day: DayStage | None = None
    """For a stage that works a day at a time: the mark of the days that wait for it."""

    def run(self, work: Work, days: list[str] | None = None) -> None:
        """Do what the lake's manifest says is due, and for a stage by day only within `days`."""
        due = work.lake.manifest().days_at(self.by_day) if self.by_day else []
        due = [day for day in due if days is None or day in days]
        if due or not self.by_day:
            self.work(work, due)


def _ingest(work: Work, _: list[str]) -> None:
    work.ingested = ingest(work.lake, work.settings, work.paths, work.executor, work.progress, since=work.since)


def _align(work: Work, _: list[str]) -> None:
    lake = work.lake
    work.progress("Placing sources on one clock")
    align(lake, work.settings)
    manifest = lake.manifest()
    if manifest.correlated != correlate_key():
        if days := lake.days(t.REQUESTS):
            work.progress("This release reads metrics differently, so every day will be correlated again")
        manifest.change_correlation(correlate_key(), days)
        lake.commit(manifest)
    if manifest.rules not in (None, rules_key(work.settings)):
        work.progress("Rules, thresholds or signatures changed, so every day will be diagnosed again")
        manifest.change_rules(rules_key(work.settings), lake.days(t.REQUESTS))
        lake.commit(manifest)


def _correlate(work: Work, days: list[str]) -> None:
    work.progress(f"Correlating {count(len(days), 'day')}")
    correlate(work.lake, days, work.executor)


def _diagnose(work: Work, days: list[str]) -> None:
    work.progress("Diagnosing")
    diagnose(work.lake, work.settings, days, work.executor)


def _resolve(work: Work, _: list[str]) -> None:
    work.progress("Grouping findings into incidents")
    manifest = work.lake.manifest()
    changed_days = manifest.days_at("publish")
    if not manifest.is_resolved or manifest.worded not in (None, wording_key(work.settings)):
        review_settings(work.lake, {day: manifest.changed_from(day) for day in changed_days})
    resolve(work.lake, work.settings, work.executor)
    follow_incidents(work.lake, work.settings.thresholds, changed_days)
    work.lake.clear_pending(work.lake.manifest())


def _check(work: Work, _: list[str]) -> None:
    if work.lake.manifest().unchecked:
        # The summary does not need the catalog file, so it waits until now.
        export_catalog(work.lake)
        work.progress("Checking quality")
        work.checked = pl.concat([work.checked, run_checks(work.lake, work.validator, work.executor)])


_PLACED = (STAGED_RECORDS, PLACEMENTS)
_AROUND_INCIDENTS = (t.INCIDENTS, t.REQUESTS, t.TIMELINE, t.SIGNALS, t.SERVER_RUNS)

INGEST = Stage("ingest", "Reads the new bytes of each source.", _ingest, {STAGED_RECORDS: ()})
ALIGN = Stage("align", "Gives records their server and their time in UTC, and marks the days that changed.", _align, {
    PLACEMENTS: (STAGED_RECORDS,),
    t.FILES: (STAGED_RECORDS,),
    t.REJECTS: (STAGED_RECORDS,),
    t.SOURCES: (PLACEMENTS,),
    t.SERVER_RUNS: _PLACED,
    t.MODEL_TOKENS: _PLACED,
    t.ROLLOUT_RUNS: (t.SERVER_RUNS, t.SOURCES),
})  # fmt: skip
CORRELATE = Stage("correlate", "Joins a day's logs, metrics and traces.", _correlate, by_day="correlate", writes={
    t.LOG_EVENTS: _PLACED,
    t.METRIC_SAMPLES: _PLACED,
    t.ENGINE_STATS: (t.LOG_EVENTS, t.METRIC_SAMPLES),
    JOINED_REQUESTS: (*_PLACED, t.LOG_EVENTS, t.ENGINE_STATS, t.SERVER_RUNS),
    **dict.fromkeys(SIGNAL_TABLES, (t.METRIC_SAMPLES, JOINED_REQUESTS)),
    t.SIGNALS: (t.LOG_EVENTS, t.METRIC_SAMPLES, t.ENGINE_STATS, JOINED_REQUESTS, t.SERVER_RUNS),
})  # fmt: skip
DIAGNOSE = Stage("diagnose", "Applies the rules to a day.", _diagnose, by_day="diagnose", writes={
    FINDINGS: (t.LOG_EVENTS, t.METRIC_SAMPLES, t.ENGINE_STATS, t.SIGNALS, JOINED_REQUESTS, t.SERVER_RUNS),
})  # fmt: skip
RESOLVE = Stage("resolve", "Searches for slowdowns, groups findings into incidents, and explains them.", _resolve, {
    t.INCIDENTS: (FINDINGS, t.SIGNALS, t.HISTOGRAMS, t.SERVER_RUNS, t.SOURCES),
    t.EVIDENCE: (t.INCIDENTS, FINDINGS, t.MODEL_TOKENS, t.LOG_EVENTS),
    t.REPLACED_INCIDENTS: (t.INCIDENTS,),
    t.HARMLESS_ERRORS: (FINDINGS,),
    t.OUTCOMES: (FINDINGS, t.INCIDENTS),
    t.REQUESTS: (JOINED_REQUESTS, FINDINGS, t.INCIDENTS),
    t.TIMELINE: (t.REQUESTS, t.ENGINE_STATS, t.LOG_EVENTS),
    t.LOAD_EFFECTS: (t.INCIDENTS, t.REQUESTS, t.TIMELINE),
    t.FAILURE_FACTORS: (t.INCIDENTS, t.REQUESTS),
    t.RUN_CHANGES: (t.INCIDENTS, t.SERVER_RUNS),
    t.CAPACITY_LIMITS: _AROUND_INCIDENTS,
    t.REMEDIES: _AROUND_INCIDENTS,
    INCIDENT_STATES: (t.INCIDENTS, t.TIMELINE, t.ROLLOUTS),
    FIXES: (INCIDENT_STATES, t.ROLLOUTS, t.SIGNALS),
    t.ROLLOUTS: (t.ROLLOUT_RUNS, t.INCIDENTS, t.REQUESTS, t.SIGNALS, t.SOURCES),
    WORTH_CHANGING: (t.SERVER_RUNS, t.SOURCES, t.LOG_EVENTS, t.SIGNALS),
})  # fmt: skip
CHECK = Stage("check", "Has Great Expectations test the days that changed.", _check, {
    t.CHECKS: tuple(suite.table for suite in SUITES.values()),
})  # fmt: skip

STAGES = (INGEST, ALIGN, CORRELATE, DIAGNOSE, RESOLVE, CHECK)


def stages_for(table: Table) -> list[Stage]:
    """The stages that a table depends on, its own included, in the order in which they run."""
    needed = {table.name}
    stages: list[Stage] = []
    for stage in reversed(STAGES):
        if needed & {written.name for written in stage.writes}:
            stages.insert(0, stage)
            needed |= {read.name for reads in stage.writes.values() for read in reads}
    return stages


def row_count(lake: Lake, table: Table, day: str | None = None) -> int:
    """Of any table that a stage writes: all its rows, or a day's."""
    manifest = lake.manifest()
    if table is STAGED_RECORDS:
        return int(lake.read_staged(SEGMENTS, manifest.segments).drop_nulls("file")["rows"].sum())
    if table is PLACEMENTS:
        rows = lake.scan_staged(PLACEMENTS, manifest.placements)
    elif table is FINDINGS:
        rows = FINDINGS.scan(sorted((lake.root / "findings").glob(f"{day or '*'}.parquet")))
    else:
        rows = lake.scan(t.REQUESTS if table is JOINED_REQUESTS else table, [day] if day else None)
    return int(rows.select(pl.len()).collect().item())
