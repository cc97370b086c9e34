"""Publishes `requests` with their symptoms, causes and incidents, and the `timeline` that counts them."""

import hashlib
import os
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from llmortem.catalog.symptoms import DEGENERATE
from llmortem.lake.days import ROW_GROUP_ROWS, day_bounds, open_day
from llmortem.lake.manifest import Manifest
from llmortem.lake.store import Lake
from llmortem.lake.tables import ENGINE_STATS, LOG_EVENTS, REQUESTS, TIMELINE

_VERDICT = ("symptom", "cause", "incident_id")


@dataclass(frozen=True)
class PublishDay:
    lake: Lake
    day: str
    verdicts: pl.DataFrame
    tasks: int

    def __call__(self) -> tuple[Path, Path]:
        lake, requests = self.lake, self.lake.scratch()
        is_recorded = pl.col("recorded_server").is_not_null()
        is_inferred = pl.col("inferred_server").is_not_null()
        lake.scan(REQUESTS, [self.day]).drop(_VERDICT).join(
            self.verdicts.lazy(), on="request_key", how="left", maintain_order="left"
        ).with_columns(
            server=pl.coalesce("recorded_server", "inferred_server"),
            server_basis=pl.when(is_inferred).then(pl.lit("incident")).when(is_recorded).then("server_basis"),
        ).select(REQUESTS.names).sink_parquet(
            requests, compression="zstd", compression_level=1, row_group_size=ROW_GROUP_ROWS
        )
        with open_day(lake, day_bounds(self.day), self.tasks) as database:
            database.attach(REQUESTS.name, REQUESTS, [requests])
            for table in (ENGINE_STATS, LOG_EVENTS):
                database.attach(table.name, table, [lake.published(table, self.day)])
            database.connection.execute("set variable degenerate = ?", [sorted(DEGENERATE)])
            return requests, database.write(TIMELINE)[0]


def publish_verdicts(lake: Lake, manifest: Manifest, verdicts: pl.DataFrame, executor: Executor) -> list[str]:
    """Publish the days that are pending or whose verdicts changed, and return them. `verdicts` has a `date`."""
    by_day = {
        str(key[0]): rows
        for key, rows in verdicts.sort("request_key").partition_by("date", as_dict=True, include_key=False).items()
    }
    changed = {}
    for day in lake.days(REQUESTS):
        rows = by_day.get(day, verdicts.drop("date").clear())
        digest = hashlib.blake2b(rows.write_csv().encode(), digest_size=8).hexdigest()
        if manifest.needs_publishing(day, digest):
            changed[day] = rows
            manifest.record_verdicts(day, digest)
            # Publishing blanks a file before it replaces it, so its rows must be safe elsewhere until the commit.
            if not lake.pending(REQUESTS, day).exists():
                os.link(lake.published(REQUESTS, day), lake.pending(REQUESTS, day))
    futures = {day: executor.submit(PublishDay(lake, day, rows, len(changed))) for day, rows in changed.items()}
    written = {day: future.result() for day, future in futures.items()}
    for n, table in enumerate((REQUESTS, TIMELINE)):
        lake.publish(table, {day: paths[n] for day, paths in written.items()})
    return list(changed)
