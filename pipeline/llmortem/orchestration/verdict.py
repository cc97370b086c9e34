"""What a Dagster run shows of the incidents: a verdict on the `incidents` asset, and a log line for each new one."""

from datetime import timedelta

import polars as pl

from llmortem.batch import Batch
from llmortem.lake.tables import INCIDENTS, SOURCES
from llmortem.notes import load_notes
from llmortem.render.markdown import as_markdown
from llmortem.text import one_line
from llmortem.views.verdict import covered_incidents, verdict

_SHOWN_PERIOD = timedelta(hours=24)


def latest_verdict(batch: Batch) -> str:
    """As Markdown, on the last 24 hours that the lake has data for. Under the sensor, another run has read them."""
    lake, start = batch.lake, pl.col("last_at").max() - _SHOWN_PERIOD
    covered = lake.read(SOURCES).filter(pl.col("last_at") >= start).with_columns(pl.col("first_at").clip(start))
    if covered.is_empty():
        return "Nothing has been read yet."
    incidents = covered_incidents(lake, covered)
    paths, zone = [entry.path for entry in batch.entries()], batch.settings.report_timezone
    return as_markdown(verdict(lake, incidents, covered, load_notes(lake), zone, paths=paths))


def new_incident_lines(batch: Batch, known_ids: set[str]) -> list[str]:
    new = batch.lake.read(INCIDENTS).filter(~pl.col("incident_id").is_in(known_ids)).sort("started_at")
    line = "New incident {incident_id} on {server}: {cause} ({confidence}). {summary}"
    return [one_line(line.format_map(row)) for row in new.iter_rows(named=True)]
