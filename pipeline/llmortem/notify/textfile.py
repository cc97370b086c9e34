"""The batch's own health and the incident counts, as a file for node_exporter's textfile collector."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path

from prometheus_client import CollectorRegistry, Gauge, write_to_textfile
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from llmortem.errors import LlmortemError
from llmortem.lake.notes import load_notes
from llmortem.lake.store import Lake
from llmortem.lake.tables import CHECKS, FILES, INCIDENTS
from llmortem.notify.situation import BatchEnd
from llmortem.present.views.groups import merge_replicas
from llmortem.present.views.life import Lives
from llmortem.quality.freshness import quiet_by_source
from llmortem.settings import Settings

_COUNTED_PERIOD = timedelta(hours=24)
_INCIDENT_LABELS = ["deployment", "cause", "confidence"]


def write_textfile(
    path: Path, lake: Lake, settings: Settings, batch: BatchEnd, now: datetime, undelivered: int = 0
) -> None:
    """Replaces the file in one step. After a failure it may hold only the batches' own gauges."""
    registry = CollectorRegistry()
    _add_batch_gauges(registry, path, batch.job, now, is_good=not batch.failure and not undelivered)
    about = "Entries of [[notify]] that the last batch could not deliver to."
    Gauge("llmortem_undelivered_listeners", about, registry=registry).set(undelivered)
    # A batch may have failed because the lake is damaged, or before there was one.
    with suppress(LlmortemError):
        _add_lake_gauges(registry, lake, settings, now)
    write_to_textfile(str(path), registry)


def _add_batch_gauges(
    registry: CollectorRegistry, path: Path, job: str | None, now: datetime, *, is_good: bool
) -> None:
    gauges = {
        name: Gauge(name, description, ["batch"], registry=registry)
        for name, description in (
            (
                "llmortem_batch_success",
                "Whether the last batch ran to its end, reached its sources and sent its alerts.",
            ),
            ("llmortem_batch_last_run_timestamp_seconds", "When the last batch ended."),
            ("llmortem_batch_last_success_timestamp_seconds", "When the last good batch ended."),
        )
    }
    # The last success, and the figures of Dagster's other jobs, are known only from the file itself.
    for sample in _earlier_samples(path):
        if sample.name in gauges and set(sample.labels) == {"batch"}:
            gauges[sample.name].labels(**sample.labels).set(sample.value)
    success, last_run, last_success = (gauge.labels(job) for gauge in gauges.values())
    success.set(is_good)
    last_run.set(now.timestamp())
    if is_good:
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

    incidents = gauge(
        "incidents", "Incidents of the last 24 hours. One on several replicas counts once.", *_INCIDENT_LABELS
    )
    failed = gauge("incident_failed_requests", "Requests that failed in those incidents.", *_INCIDENT_LABELS)
    still_open = gauge("open_incidents", "Incidents that have not ended.", *_INCIDENT_LABELS, "status")
    lives = Lives(lake, settings)
    for group in merge_replicas(lake.read(INCIDENTS).to_dicts(), load_notes(lake)):
        if all(member["is_excluded"] for member in group.members):
            continue
        # `confirmed`, `likely` and `suspected` sort from the surest.
        labels = group.lead["deployment"] or "", group.cause, min(member["confidence"] for member in group.members)
        if lives.is_open(group):
            still_open.labels(*labels, group.status or "new").inc()
        if group.ended_at >= now - _COUNTED_PERIOD and group.status != "expected":
            incidents.labels(*labels).inc()
            failed.labels(*labels).inc(group.failed_requests or 0)
