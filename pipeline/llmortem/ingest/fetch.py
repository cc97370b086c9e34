"""Stages what is new on each Prometheus and Loki server, and remembers which periods the lake has of it.

A server's `Source.state` holds `periods` (what is final, for each selector) and `unsettled` (what was staged
provisionally, and is asked for again).
"""

import time
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from datetime import datetime

import polars as pl

from llmortem.errors import LlmortemError
from llmortem.ingest.loki import LokiFetcher
from llmortem.ingest.periods import Fetched, merged, missing
from llmortem.ingest.prometheus import PrometheusFetcher
from llmortem.ingest.query_api import QueryApi
from llmortem.ingest.segments import Stager
from llmortem.ingest.task import Outcome, TaskResult
from llmortem.lake.manifest import Entry, Manifest, Source
from llmortem.lake.store import Lake
from llmortem.settings import Loki, Prometheus, Settings

Server = Prometheus | Loki
_MOST_NOTES = 10


def is_fetch_due(settings: Settings, manifest: Manifest) -> bool:
    """Whether a server has not been asked for a whole window."""
    for server in settings.queried_servers:
        source = manifest.sources.get(server.source_name)
        if source is None or time.time() - source.state.get("fetched_at", 0) >= server.window_minutes * 60:
            return True
    return False


def server_warnings(manifest: Manifest, settings: Settings) -> list[str]:
    """What the servers said about their answers during the last fetch."""
    sources = (manifest.sources.get(name) for name in _by_source(settings))
    return [f"{source.path}: {note}" for source in sources if source for note in source.notes]


def _by_source(settings: Settings) -> dict[str, list[Server]]:
    """Entries that differ only in their selectors are one source."""
    grouped: dict[str, list[Server]] = {}
    for server in dict.fromkeys(settings.queried_servers):
        grouped.setdefault(server.source_name, []).append(server)
    return grouped


def fetch_all(
    lake: Lake,
    settings: Settings,
    manifest: Manifest,
    problems: list[str],
    progress: Callable[[str], None],
    since: datetime | None = None,
) -> Iterator[TaskResult]:
    """Fetch what the lake lacks from `since` on, or else from the first fetch on.

    What arrived before a failure is kept. A result replaces its source's provisional rows.
    """
    for name, servers in _by_source(settings).items():
        progress(f"Fetching from {name}")
        kind = PrometheusFetcher if isinstance(servers[0], Prometheus) else LokiFetcher
        known = manifest.sources.get(name) or Source(name, name, name, name, kind.reader, kind.format, time.time())
        fetch = _SourceFetch(lake, settings, known, _final_periods(manifest, known, servers))
        for server in servers:
            try:
                fetch.run(server, since)
            except LlmortemError as error:
                fetch.keep_unsettled()
                problems.append(f"{name}: {error} The next run resumes where this one stopped.")
        if fetch.has_answers or name not in manifest.sources:
            yield fetch.result()


def _final_periods(manifest: Manifest, source: Source, servers: Sequence[Server]) -> dict[str, list[list[int]]]:
    """By selector. An edited selector takes over the periods of the old one, or its history would be there twice."""
    prefix = f"{source.id} "
    # Format 1 kept only how far each selector had been fetched.
    cursors = {
        key.removeprefix(prefix): [[0, int(at)]] for key, at in manifest.cursors.items() if key.startswith(prefix)
    }
    known = source.state.get("periods", cursors)
    selectors = [server.selector or "" for server in servers]
    dropped = merged(period for selector in known if selector not in selectors for period in known[selector])
    return {selector: known.get(selector, dropped) for selector in selectors}


class _SourceFetch:
    """One batch's fetch from one source."""

    def __init__(self, lake: Lake, settings: Settings, known: Source, periods: dict[str, list[list[int]]]) -> None:
        self._settings, self._stager, self._now = settings, Stager(lake), int(time.time())
        self._earlier_unsettled = known.state.get("unsettled", [])
        self._state = deepcopy(known.state)
        self._state.update(periods=periods, unsettled=[], fetched_at=self._now)
        self._source = replace(known, notes=[], provisional_records=0, provisional_rejected=0, state=self._state)
        self._deployments: dict[str, str] = {}
        self.has_answers = False

    def run(self, server: Server, since: datetime | None) -> None:
        api, selector, periods = QueryApi(server), server.selector or "", self._state["periods"]
        fetcher = (
            PrometheusFetcher(server, api, self._source, self._now)
            if isinstance(server, Prometheus)
            else LokiFetcher(server, api, self._source, self._now, self._settings)
        )
        if since:
            start = int(since.timestamp())
        elif periods[selector]:
            start = periods[selector][0][0]
        else:
            start = max(int(fetcher.until - server.backfill_hours * 3600), 0)
        with api.session:
            for period in missing([(start, fetcher.until), *self._earlier_unsettled], periods[selector]):
                for fetched in fetcher.fetch(*period):
                    self._stage(fetched, selector)

    def _stage(self, fetched: Fetched, selector: str) -> None:
        source, state, period = self._source, self._state, [fetched.start, fetched.end]
        records, rejected = self._stager.add(fetched.parsed, source.id, is_provisional=not fetched.is_final)
        if fetched.is_final:
            source.records, source.rejected = source.records + records, source.rejected + rejected
            state["periods"][selector] = merged([*state["periods"][selector], period])
        else:
            source.provisional_records += records
            source.provisional_rejected += rejected
            state["unsettled"] = merged([*state["unsettled"], period])
        source.notes = list(dict.fromkeys([*source.notes, *fetched.parsed.notes]))[:_MOST_NOTES]
        self._deployments |= fetched.deployments
        self.has_answers = True

    def keep_unsettled(self) -> None:
        self._state["unsettled"] = merged([*self._state["unsettled"], *self._earlier_unsettled])

    def result(self) -> TaskResult:
        name = self._source.id
        segments = self._stager.close()
        deployments = pl.Series([self._deployments.get(pod) for pod in segments["origin"]], dtype=pl.String)
        segments = segments.with_columns(deployment_label=deployments)
        return TaskResult({name: [Outcome(Entry(name, "read", 0), self._source)]}, self._stager.files, segments)
