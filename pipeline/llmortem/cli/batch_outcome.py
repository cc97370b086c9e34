"""What one batch found, for `run` and `triage`."""

from datetime import datetime

import polars as pl

from llmortem.batch import Batch
from llmortem.catalog import CAUSES
from llmortem.cli.alerts import Alerts, conditions_met
from llmortem.errors import LlmortemError
from llmortem.lake.notes import is_dismissed, load_notes
from llmortem.lake.tables import CHECKS, FILES, INCIDENTS, SOURCES
from llmortem.present.views.coverage import blind_spots, file_outcomes, harmless_errors, too_late
from llmortem.present.views.document import Block, cited
from llmortem.present.views.standing import outcomes_in
from llmortem.present.views.summary import covered_incidents, summary_of
from llmortem.present.views.worth_changing import worth_changing


class BatchOutcome:
    def __init__(self, batch: Batch, alerts: Alerts | None = None, *, is_kept: bool = True) -> None:
        """A scheduled batch has `alerts`. `is_kept` tells whether the lake stays for `explain` and `sql`."""
        entries = batch.entries()
        if batch.paths and not any(entry.status == "read" for entry in entries):
            more = f" ({len(entries) - 1} more{' in the `files` table' * is_kept})" if len(entries) > 1 else ""
            reason, _, settings = (entries[0].reason or "").partition("\n")
            error = LlmortemError(f"Nothing could be read. {cited(vars(entries[0]))}: {reason}{more}")
            if settings:
                error.add_note(settings)
            raise error
        self.alerts = alerts
        self._batch, self._is_kept, self._sources = batch, is_kept, batch.sources()
        self._paths = [entry.path for entry in entries]
        if batch.since:
            self._sources = _fetched_since(batch, self._sources, batch.since)
        self._covered = self._sources.clear()
        if alerts:
            self._incidents = batch.lake.read(INCIDENTS).filter(pl.col("incident_id").is_in(alerts.incident_ids))
            self.summary = self._news()
        else:
            self._incidents = covered_incidents(batch.lake, self._sources, None if batch.since else self._paths)
            self.summary = self._summary_on(self._sources)

    def coverage(self) -> list[Block]:
        lake = self._batch.lake
        if not (self.summary or self._batch.ingested.changed):
            return []
        blocks = [] if self.alerts else worth_changing(lake, self._covered, names_tables=self._is_kept)
        blocks += harmless_errors(lake, self._covered, names_tables=self._is_kept)
        blocks += file_outcomes(lake, self._paths, self._sources, names_tables=self._is_kept)
        # Someone who asks why a server died has no use for advice on tracing its answers.
        causes = self._incidents["cause"].unique()
        has_only_crashes = len(causes) > 0 and all(CAUSES[cause].takes_server_down for cause in causes)
        return blocks if has_only_crashes else blocks + blind_spots(lake, self._sources)

    def conditions(self) -> set[str]:
        """The conditions of --fail-on that hold, apart from `quiet`."""
        lake, is_of_batch = self._batch.lake, pl.col("path").is_in(self._paths)
        is_unread = (pl.col("status") == "refused") | (pl.col("rejected") > 0)
        holds = {
            "unread": lake.read(FILES).filter(is_of_batch, is_unread).height > 0 or bool(too_late(lake, self._paths)),
            "unexplained": (outcomes_in(lake, self._covered)["outcome"] == "unexplained").any(),
            "check": lake.read(CHECKS).filter(is_of_batch, ~pl.col("passed")).height > 0,
        }
        met = {name for name, is_so in holds.items() if is_so}
        if self.alerts:
            return met | self.alerts.conditions
        noted = map(load_notes(lake).applied_to, self._incidents.iter_rows(named=True))
        return met.union(*(conditions_met(incident) for incident in noted if not is_dismissed(incident)))

    def _summary_on(self, covered: pl.DataFrame) -> list[Block]:
        self._covered = covered
        lake, settings = self._batch.lake, self._batch.settings
        return summary_of(lake, self._incidents, covered, settings, paths=self._paths, in_full=not self._is_kept)

    def _news(self) -> list[Block]:
        """A scheduled batch tells of the time that it added, and of all incidents that are due, whoever found them."""
        lake, due = self._batch.lake, self._incidents
        edges = [*(self._batch.new_span() or ()), *due["started_at"], *due["ended_at"]]
        if not edges:
            return []
        sources = lake.read(SOURCES) if due.height else self._sources
        covered = sources.filter(pl.col("last_at") >= min(edges), pl.col("first_at") <= max(edges))
        covered = covered.with_columns(pl.col("first_at", "last_at").clip(min(edges), max(edges)))
        if due.is_empty() and covered_incidents(lake, covered).height:
            return [Block("No incident is new, or has grown. `llmortem incidents` lists the earlier ones.")]
        return self._summary_on(covered)


def _fetched_since(batch: Batch, sources: pl.DataFrame, since: datetime) -> pl.DataFrame:
    """The lake may hold earlier periods of the same sources. Only files that the command names are judged whole."""
    names = [server.source_name for server in batch.settings.queried_servers]
    is_fetched = pl.col("path").is_in(names) if batch.paths else pl.lit(True)
    recent = sources.filter(~is_fetched | (pl.col("last_at") >= since))
    if recent.is_empty():
        nothing = f"{' and '.join(names)} gave nothing since {since:%F %T} UTC. Check the selector, or widen --since."
        raise LlmortemError(" ".join(batch.ingested.problems) or nothing)
    return recent.with_columns(pl.when(is_fetched).then(pl.col("first_at").clip(since)).otherwise("first_at"))
