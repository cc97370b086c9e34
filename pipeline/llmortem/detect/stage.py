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
from llmortem.detect.request_findings import request_findings, request_traffic
from llmortem.detect.start_signs import start_signs
from llmortem.detect.unreported import unreported_failures
from llmortem.detect.window_findings import prepare_readings, window_findings
from llmortem.lake.days import MARGIN, day_bounds, days_between
from llmortem.lake.manifest import Manifest
from llmortem.lake.parts import Bounds, periods_of
from llmortem.lake.staged import FINDINGS
from llmortem.lake.store import Lake
from llmortem.lake.tables import ENGINE_STATS, LOG_EVENTS, METRIC_SAMPLES, REQUESTS, SERVER_RUNS, SIGNALS
from llmortem.settings import Settings


@dataclass(frozen=True)
class Diagnose:
    lake: Lake
    bounds: Bounds
    """A day, or some hours of a busy one."""
    settings: Settings

    def __call__(self) -> Path:
        # The task may run in another process.
        CAUSES.use_folders(self.settings.cause_folders)
        lake, thresholds = self.lake, self.settings.thresholds
        start, end = self.bounds
        around = days_between(start - MARGIN, end + MARGIN)
        runs = lake.read(SERVER_RUNS)
        day = [f"{start:%F}"]
        is_inside = pl.col("started_at").is_between(start, end, closed="left")
        requests = lake.scan(REQUESTS, day).filter(is_inside)
        events = lake.scan(LOG_EVENTS, day).filter(pl.col("logged_at").is_between(start, end, closed="left"))
        stats = lake.scan(ENGINE_STATS, around).filter(pl.col("sampled_at").is_between(start - MARGIN, end + MARGIN))
        nearby = lake.scan(LOG_EVENTS, around).filter(pl.col("logged_at").is_between(start - MARGIN, end + MARGIN))
        beside = lake.scan(REQUESTS, around).filter(
            pl.col("started_at").is_between(start - MARGIN, end + MARGIN), ~is_inside
        )
        samples = lake.scan(METRIC_SAMPLES, around).filter(
            pl.col("sampled_at").is_between(start - MARGIN, end + MARGIN)
        )
        signals = lake.scan(SIGNALS, days_between(start - USUAL_SPAN, end + MARGIN))
        reported = pl.concat([events, exporter_records(samples, runs, start, end).lazy()])
        parts = (
            with_mass_aborts(request_findings(requests, beside, runs, thresholds), requests, signals),
            counted_failures(signals, requests, nearby, samples, self.bounds, thresholds),
            request_traffic(requests, runs),
            window_findings(prepare_readings(stats, nearby, runs), start, end, thresholds),
            event_findings(reported, requests, runs, self.settings),
            start_signs(reported, runs),
            unreported_failures(stats, nearby, samples, runs, self.bounds, thresholds),
        )
        found = pl.concat(FINDINGS.conform(part) for part in parts)
        return lake.write(FINDINGS, FINDINGS.conform(with_descriptions(lake, events, found)))


def diagnose(lake: Lake, settings: Settings, days: list[str], executor: Executor) -> None:
    manifest = lake.manifest()
    periods = {day: periods_of(day, lake.files(REQUESTS, [day])) for day in days}
    for day in days:
        if day in manifest.parts and not lake.findings(day).exists():
            manifest.note_change(day, day_bounds(day)[0])
    since = {day: diagnosed_from(lake, manifest, day) for day in days}
    futures = {
        day: [executor.submit(Diagnose(lake, bounds, settings)) for bounds in periods[day] if bounds[0] >= since[day]]
        for day in days
    }
    for day, paths in {day: [future.result() for future in tasks] for day, tasks in futures.items()}.items():
        if day in manifest.parts:
            is_kept = since[day] > day_bounds(day)[0]
            found = (
                FINDINGS.scan([lake.findings(day)] if is_kept else [])
                .filter(pl.col("started_at") < since[day])
                .collect()
            )
            for path in paths:
                found = pl.concat([found, _counted_on_from(found, FINDINGS.scan([path]).collect())])
            paths = [lake.write(FINDINGS, found)]
        lake.install(paths[0], lake.findings(day))
    manifest.finish_diagnose(days, rules_key(settings))
    lake.commit(manifest)


def diagnosed_from(lake: Lake, manifest: Manifest, day: str) -> datetime:
    """From when a marked day's findings are new. The rules look ahead, so they also run on the hour before a change."""
    reached = manifest.changed_from(day) - MARGIN
    periods = periods_of(day, lake.files(REQUESTS, [day]))
    return next((start for start, end in periods if end > reached), day_bounds(day)[0])


def _counted_on_from(earlier: pl.DataFrame, found: pl.DataFrame) -> pl.DataFrame:
    """A `position` counts from the start of the day, and a task counts from the start of its hours."""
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
