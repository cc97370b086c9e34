"""The batch's own health and the incident counts, as a file for node_exporter's textfile collector."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path

import polars as pl
from prometheus_client import CollectorRegistry, Gauge, write_to_textfile
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from llmortem.errors import LlmortemError
from llmortem.lake.store import Lake
from llmortem.lake.tables import CHECKS, FILES, INCIDENTS
from llmortem.notify.situation import BatchEnd
from llmortem.quality.freshness import quiet_by_source
from llmortem.settings import Settings

_COUNTED_PERIOD = timedelta(hours=24)
_INCIDENT_LABELS = ["deployment", "cause", "confidence"]


def write_textfile(path: Path, lake: Lake, settings: Settings, batch: BatchEnd, now: datetime) -> None:
    """Replaces the file in one step. After a failure it may hold only the batches' own gauges."""
    registry = CollectorRegistry()
    _add_batch_gauges(registry, path, batch, now)
    # A batch may have failed because the lake is damaged, or before there was one.
    with suppress(LlmortemError):
        _add_lake_gauges(registry, lake, settings, now)
    write_to_textfile(str(path), registry)


def _add_batch_gauges(registry: CollectorRegistry, path: Path, batch: BatchEnd, now: datetime) -> None:
    gauges = {
        name: Gauge(name, description, ["batch"], registry=registry)
        for name, description in (
            ("llmortem_batch_success", "Whether the last batch ran to its end and reached all its sources."),
            ("llmortem_batch_last_run_timestamp_seconds", "When the last batch ended."),
            ("llmortem_batch_last_success_timestamp_seconds", "When the last good batch ended."),
        )
    }
    # The last success, and the figures of Dagster's other jobs, are known only from the file itself.
    for sample in _earlier_samples(path):
        if sample.name in gauges and set(sample.labels) == {"batch"}:
            gauges[sample.name].labels(**sample.labels).set(sample.value)
    success, last_run, last_success = (gauge.labels(batch.job) for gauge in gauges.values())
    success.set(not batch.failure)
    last_run.set(now.timestamp())
    if not batch.failure:
        last_success.set(now.timestamp())


def _earlier_samples(path: Path) -> Iterator[Sample]:
    with suppress(FileNotFoundError, ValueError):
        for family in text_string_to_metric_families(path.read_text(encoding="utf-8")):
            yield from family.samples


def _add_lake_gauges(registry: CollectorRegistry, lake: Lake, settings: Settings, now: datetime) -> None:
    def gauge(name: str, description: str, *labels: str) -> Gauge:
        return Gauge(f"llmortem_{name}", description, labels, registry=registry)

    quiet = quiet_by_source(lake, settings, now)
    is_quiet = gauge("source_quiet", "Whether a source's newest record is older than its quiet_after_hours.", "source")
    for source, sentence in quiet.items():
        is_quiet.labels(source).set(bool(sentence))

    files = lake.read(FILES, columns=["status", "rejected"])
    gauge("refused_files", "Files in the lake that were refused.").set(files.filter(status="refused").height)
    gauge("rejected_records", "Records in the lake's files that could not be read.").set(int(files["rejected"].sum()))
    gauge("failed_checks", "Failed rows of the lake's checks table.").set(lake.read(CHECKS).filter(passed=False).height)

    recent = lake.read(INCIDENTS).filter(pl.col("ended_at") >= now - _COUNTED_PERIOD)
    incidents = gauge(
        "incidents", "Incidents of the last 24 hours. One on several replicas counts once.", *_INCIDENT_LABELS
    )
    failed = gauge("incident_failed_requests", "Requests that failed in those incidents.", *_INCIDENT_LABELS)
    groups = recent.group_by(pl.coalesce("group_id", "incident_id")).agg(
        pl.col("deployment", "cause").first().fill_null(""),
        # `confirmed`, `likely` and `suspected` sort from the surest.
        pl.col("confidence").min(),
        pl.col("affected_requests").sum(),
    )
    for *labels, requests in groups.select(*_INCIDENT_LABELS, "affected_requests").iter_rows():
        incidents.labels(*labels).inc()
        failed.labels(*labels).inc(requests)
