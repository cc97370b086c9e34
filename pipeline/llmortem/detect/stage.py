"""Runs all rules on each marked day, and stores what they found."""

import hashlib
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from llmortem.catalog import CAUSES
from llmortem.detect.event_findings import event_findings
from llmortem.detect.request_findings import request_findings, request_traffic
from llmortem.detect.start_signs import start_signs
from llmortem.detect.window_findings import prepare_readings, window_findings
from llmortem.lake.days import MARGIN, day_bounds, days_between
from llmortem.lake.staged import FINDINGS
from llmortem.lake.store import Lake
from llmortem.lake.tables import ENGINE_STATS, LOG_EVENTS, REQUESTS, SERVER_RUNS
from llmortem.settings import Settings


def rules_key(settings: Settings) -> str:
    """Changes with the catalogue too, so that a new release diagnoses old days again."""
    CAUSES.use_folders(settings.cause_folders)
    text = settings.model_dump_json(include={"thresholds", "signatures"}) + CAUSES.digest
    return hashlib.blake2b(text.encode(), digest_size=6).hexdigest()


@dataclass(frozen=True)
class DiagnoseDay:
    lake: Lake
    day: str
    settings: Settings

    def __call__(self) -> tuple[Path, int]:
        # The task may run in another process.
        CAUSES.use_folders(self.settings.cause_folders)
        lake, thresholds = self.lake, self.settings.thresholds
        start, end = day_bounds(self.day)
        around = days_between(start - MARGIN, end + MARGIN)
        runs = lake.read(SERVER_RUNS)
        requests, events = lake.scan(REQUESTS, [self.day]), lake.scan(LOG_EVENTS, [self.day])
        stats = lake.scan(ENGINE_STATS, around).filter(pl.col("sampled_at").is_between(start - MARGIN, end + MARGIN))
        nearby = lake.scan(LOG_EVENTS, around).filter(pl.col("logged_at").is_between(start - MARGIN, end + MARGIN))
        across_midnight = lake.scan(REQUESTS, [day for day in around if day != self.day]).filter(
            pl.col("started_at").is_between(start - MARGIN, end + MARGIN)
        )
        parts = (
            request_findings(requests, across_midnight, runs, thresholds),
            request_traffic(requests, runs),
            window_findings(prepare_readings(stats, nearby, runs), start, end, thresholds),
            event_findings(events, requests, runs, self.settings),
            start_signs(events, runs),
        )
        found = pl.concat(FINDINGS.conform(part) for part in parts)
        return lake.write(FINDINGS, found), found.filter(~pl.col("scope").is_in(["traffic", "sign"])).height


def diagnose(lake: Lake, settings: Settings, days: list[str], executor: Executor) -> int:
    """Returns the number of findings. A day that has yet to be correlated is left for a later run."""
    manifest = lake.manifest()
    days = [day for day in days if manifest.marked.get(day) != "correlate" and lake.newest(REQUESTS, day)]
    if not days:
        return 0
    results = [future.result() for future in [executor.submit(DiagnoseDay(lake, day, settings)) for day in days]]
    for day, (path, _) in zip(days, results, strict=True):
        lake.install(path, lake.findings(day))
    manifest.finish_diagnose(days, rules_key(settings))
    lake.commit(manifest)
    return sum(count for _, count in results)
