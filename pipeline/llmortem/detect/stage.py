"""Runs all rules on the changed hours of each marked day, and stores what they found."""

from concurrent.futures import Executor
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import polars as pl

from llmortem.catalog import CAUSES
from llmortem.detect.counted_failures import USUAL_SPAN, counted_failures
from llmortem.detect.described import with_descriptions
from llmortem.detect.event_findings import event_findings
from llmortem.detect.exporter_records import exporter_records
from llmortem.detect.keys import rules_key
from llmortem.detect.mass_aborts import with_mass_aborts
from llmortem.detect.request_findings import IS_ABORTED, request_findings, request_traffic
from llmortem.detect.start_signs import start_signs
from llmortem.detect.unreported import unreported_failures
from llmortem.detect.window_findings import prepare_readings, window_findings
from llmortem.lake.days import MARGIN, day_bounds, scan_between
from llmortem.lake.manifest import Manifest
from llmortem.lake.parts import Bounds, periods_of
from llmortem.lake.staged import FINDINGS
from llmortem.lake.store import Lake
from llmortem.lake.tables import ENGINE_STATS, LOG_EVENTS, METRIC_SAMPLES, REQUESTS, SERVER_RUNS, SIGNALS
from llmortem.settings import Settings

_MADE_FROM = pl.col("made_from")
_Part = tuple[str | None, pl.DataFrame]
"""Findings, and what they are `made_from`, where that is their own time's requests or log alone."""


@dataclass(frozen=True)
class _Period:
    """A day, or some hours of a busy one. Its two tasks may run in other processes."""

    lake: Lake
    bounds: Bounds
    settings: Settings
    still_good: frozenset[str]
    """What the stored findings of this time were `made_from`, if its own rows have not changed since."""

    def judge_requests(self) -> Path:
        CAUSES.use_folders(self.settings.cause_folders)
        requests, runs = scan_between(self.lake, REQUESTS, "started_at", self.bounds), self.lake.read(SERVER_RUNS)
        found = request_findings(requests, runs, self.settings.thresholds), request_traffic(requests, runs)
        return self._write([("requests", rows) for rows in found])

    def judge_servers(self) -> tuple[Path, frozenset[str]]:
        """The new findings, and those of `still_good` that they do not replace."""
        CAUSES.use_folders(self.settings.cause_folders)
        lake, thresholds = self.lake, self.settings.thresholds
        start, end = self.bounds
        around, runs = (start - MARGIN, end + MARGIN), lake.read(SERVER_RUNS)
        requests = scan_between(lake, REQUESTS, "started_at", self.bounds)
        events = scan_between(lake, LOG_EVENTS, "logged_at", self.bounds)
        stats = scan_between(lake, ENGINE_STATS, "sampled_at", around)
        nearby = scan_between(lake, LOG_EVENTS, "logged_at", around)
        samples = scan_between(lake, METRIC_SAMPLES, "sampled_at", around)
        signals = scan_between(lake, SIGNALS, "started_at", (start - USUAL_SPAN, end + MARGIN))
        beside = scan_between(lake, REQUESTS, "started_at", around).filter(
            IS_ABORTED, ~pl.col("started_at").is_between(start, end, closed="left")
        )
        exported = exporter_records(samples, runs, start, end)
        reported, kept = pl.concat([events, exported.lazy()]), self.still_good - ({"log"} if exported.height else set())
        parts: list[_Part] = []
        if "log" not in kept:
            made_from = None if exported.height else "log"
            parts += [(made_from, event_findings(reported, requests, runs, self.settings))]
            parts += [(made_from, start_signs(reported, runs))]
        looking_ahead = (
            with_mass_aborts(request_findings(requests, runs, thresholds, aborts_beside=beside), requests, signals),
            counted_failures(signals, requests, nearby, samples, self.bounds, thresholds),
            window_findings(prepare_readings(stats, nearby, runs), start, end, thresholds),
            unreported_failures(stats, nearby, samples, runs, self.bounds, thresholds),
        )
        return self._write([*parts, *((None, part) for part in looking_ahead)]), kept

    def _write(self, parts: list[_Part]) -> Path:
        found = pl.concat(FINDINGS.conform(rows).with_columns(made_from=pl.lit(of, pl.String)) for of, rows in parts)
        return self.lake.write(FINDINGS, found)


def diagnose(lake: Lake, settings: Settings, days: list[str], executor: Executor) -> None:
    manifest = lake.manifest()
    for day in days:
        if day in manifest.parts and not lake.findings(day).exists():
            manifest.note_change(day, day_bounds(day)[0])
    stored = {day: _unchanged_findings(lake, manifest, day) for day in days}
    periods = {day: _reached_periods(lake, manifest, day) for day in days}
    of_requests, of_servers = {}, {}
    for day in days:
        for bounds in periods[day]:
            period = _Period(lake, bounds, settings, frozenset(_within(stored[day], bounds)["made_from"].drop_nulls()))
            of_requests[bounds] = [] if "requests" in period.still_good else [executor.submit(period.judge_requests)]
            of_servers[bounds] = executor.submit(period.judge_servers)
    written = {
        bounds: ([task.result() for task in tasks], *of_servers[bounds].result())
        for bounds, tasks in of_requests.items()
    }
    for day in days:
        found = stored[day].filter(pl.col("started_at") < min(periods[day], default=day_bounds(day))[0])
        for bounds in periods[day]:
            first, second, kept = written[bounds]
            events = scan_between(lake, LOG_EVENTS, "logged_at", bounds)
            new = FINDINGS.conform(with_descriptions(lake, events, FINDINGS.scan([*first, second]).collect()))
            old = _within(stored[day], bounds).filter(_MADE_FROM.is_in(list(kept)))
            rows = pl.concat([old, _counted_on_from(found, new)])
            found = pl.concat([found, rows.sort(_MADE_FROM, descending=True, nulls_last=True, maintain_order=True)])
        lake.install(lake.write(FINDINGS, found), lake.findings(day))
    manifest.finish_diagnose(days, rules_key(settings))
    lake.commit(manifest)


def diagnosed_from(lake: Lake, manifest: Manifest, day: str) -> datetime:
    """From when a marked day's findings are new."""
    return min(_reached_periods(lake, manifest, day), default=day_bounds(day))[0]


def _reached_periods(lake: Lake, manifest: Manifest, day: str) -> list[Bounds]:
    """Some rules look ahead, so a change also reaches the hour before it."""
    reached = manifest.changed_from(day) - MARGIN
    return [bounds for bounds in periods_of(day, lake.files(REQUESTS, [day])) if bounds[1] > reached]


def _unchanged_findings(lake: Lake, manifest: Manifest, day: str) -> pl.DataFrame:
    until = manifest.changed_from(day)
    files = [lake.findings(day)] if day in manifest.parts and until > day_bounds(day)[0] else []
    return FINDINGS.scan(files).filter(pl.col("started_at") < until).collect()


def _within(found: pl.DataFrame, bounds: Bounds) -> pl.DataFrame:
    return found.filter(pl.col("started_at").is_between(*bounds, closed="left"))


def _counted_on_from(earlier: pl.DataFrame, found: pl.DataFrame) -> pl.DataFrame:
    """A `position` counts from the start of the day, and a task counts from the start of its hours."""
    if earlier.is_empty():
        return found
    place = pl.coalesce("server", "deployment")
    traffic = earlier.filter(pl.col("scope") == "traffic").group_by("is_served", place=place, counts="symptom")
    counts = pl.when(pl.col("scope") == "request").then(pl.lit("requests")).otherwise(pl.lit("access"))
    return (
        found.with_columns(place=place, counts=counts)
        .join(
            traffic.agg(before=pl.col("weight").sum()),
            on=["is_served", "place", "counts"],
            how="left",
            nulls_equal=True,
            maintain_order="left",
        )
        .with_columns(pl.col("position") + pl.col("before").fill_null(0).cast(pl.Int64))
        .select(FINDINGS.names)
    )
