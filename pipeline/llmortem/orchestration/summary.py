"""What a Dagster run shows of the incidents: a summary on the `incidents` asset, and a log line for each new one."""

from collections.abc import Callable
from datetime import timedelta

import polars as pl

from llmortem.batch import Batch
from llmortem.lake.announcements import Ledger
from llmortem.lake.tables import SOURCES
from llmortem.present.render.markdown import as_markdown
from llmortem.present.views.summary import covered_incidents, summary_of
from llmortem.text.escaping import one_line

_SHOWN_PERIOD = timedelta(hours=24)
_NEW_INCIDENT = "New incident {incident_id} on {server}: {cause} ({confidence}). {summary}"


def latest_summary(batch: Batch) -> str:
    """As Markdown, on the last 24 hours that the lake has data for. Under the sensor, another run has read them."""
    lake, start = batch.lake, pl.col("last_at").max() - _SHOWN_PERIOD
    covered = lake.read(SOURCES).filter(pl.col("last_at") >= start).with_columns(pl.col("first_at").clip(start))
    if covered.is_empty():
        return "Nothing has been read yet."
    incidents = covered_incidents(lake, covered)
    paths = [entry.path for entry in batch.entries()]
    return as_markdown(summary_of(lake, incidents, covered, batch.settings, paths=paths))


def log_new_incidents(batch: Batch, log: Callable[[str], None]) -> None:
    """Each incident is named once, also if a killed run or one from cron found it."""
    ledger = Ledger(batch.lake, "dagster")
    due = ledger.due()
    for standing in due:
        if standing.said is None:
            log(one_line(_NEW_INCIDENT.format_map(standing.incident)))
    if due:
        ledger.record(due)
