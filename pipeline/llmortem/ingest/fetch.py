"""Stages what is new on each Prometheus and Loki server, and remembers which periods the lake has of it.

A server's `Source.state` holds `periods` (what is final, for each selector) and `unsettled` (what was staged
provisionally, and is asked for again).
"""

import time
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from datetime import datetime
from itertools import chain
from time import monotonic

import polars as pl

from llmortem.errors import LlmortemError
from llmortem.ingest.fetched import Fetched
from llmortem.ingest.segments import Stager
from llmortem.ingest.task import Outcome, TaskResult
from llmortem.lake.manifest import Entry, Manifest, Source
from llmortem.lake.staged import SAMPLES, SEGMENTS
from llmortem.lake.store import Lake
from llmortem.settings import Loki, Prometheus, Settings
from llmortem.times.periods import merged, missing

Server = Prometheus | Loki
_MOST_NOTES = 10
# A fetch that is killed loses this much work. Recording it takes a small part of that time.
RECORD_EVERY_S = 5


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

    The caller commits each result before it asks for the next. A result replaces its source's provisional rows.
    """
    for name, servers in _by_source(settings).items():
        progress(f"Fetching from {name}")
        reader, format_ = (
            ("prometheus", "prometheus server") if isinstance(servers[0], Prometheus) else ("log", "loki server")
        )
        known = manifest.sources.get(name) or Source(name, name, name, name, reader, format_, time.time())
        fetch = _SourceFetch(lake, settings, manifest, known, _final_periods(manifest, known, servers))
        for server in servers:
            try:
                yield from fetch.run(server, since)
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

    def __init__(
        self, lake: Lake, settings: Settings, manifest: Manifest, known: Source, periods: dict[str, list[list[int]]]
    ) -> None:
        self._lake, self._settings, self._manifest = lake, settings, manifest
        self._stager, self._now, self._recorded_at = Stager(lake), int(time.time()), monotonic()
        self._earlier_unsettled = known.state.get("unsettled", [])
        self._state = deepcopy(known.state)
        self._state.update(periods=periods, unsettled=[], fetched_at=self._now)
        self._state["windows"] = {key: rows for key, rows in self._state.get("windows", {}).items() if key in periods}
        self._source = replace(known, notes=[], provisional_records=0, provisional_rejected=0, state=self._state)
        self._deployments: dict[str, str] = {}
        self.has_answers = False

    def run(self, server: Server, since: datetime | None) -> Iterator[TaskResult]:
        """Gives what has arrived every few seconds. The rest is left for `result`."""
        # They import `requests`, which most commands can do without.
        from llmortem.ingest.loki import LokiFetcher
        from llmortem.ingest.prometheus import PrometheusFetcher
        from llmortem.ingest.query_api import QueryApi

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
        lacking = missing([(start, fetcher.until), *self._earlier_unsettled], periods[selector])
        with api.session:
            for fetched in chain(fetcher.fetch_late(), *(fetcher.fetch(*period) for period in lacking)):
                self._stage(fetched, selector)
                # A commit would retire the provisional rows of the one before.
                if monotonic() - self._recorded_at >= RECORD_EVERY_S and not self._state["unsettled"]:
                    yield self.result(unsettled=self._earlier_unsettled)
                    self._recorded_at = monotonic()

    def _drop_known_samples(self, fetched: Fetched) -> None:
        lake, frames = self._lake, fetched.parsed.frames
        if not frames.get("samples"):
            return
        samples = pl.concat(frames["samples"], how="diagonal_relaxed")
        first, last = samples["written_at"].min(), samples["written_at"].max()
        segments = lake.read_staged(SEGMENTS, self._manifest.segments).filter(
            pl.col("first_at") <= last, pl.col("last_at") >= first, ~pl.col("is_provisional"),
            source=self._source.id, kind=SAMPLES.name,
        )  # fmt: skip
        known = SAMPLES.scan([lake.staged(name) for name in segments["file"].drop_nulls().unique()]).filter(
            pl.col("segment").is_in(segments["segment"].implode()),
            pl.col("series_id").is_in(samples["series_id"].unique().implode()),
        )
        keys = ["series_id", "written_at"]
        new = samples.join(known.select(keys).collect(engine="streaming"), on=keys, how="anti", maintain_order="left")
        facts = [rows.join(new, on=keys, how="semi") for rows in frames.pop("lifecycle", [])]
        frames["samples"] = []
        for table, rows in (("samples", new), *(("lifecycle", rows) for rows in facts)):
            fetched.parsed.add(table, rows)

    def _stage(self, fetched: Fetched, selector: str) -> None:
        source, state, period = self._source, self._state, [fetched.start, fetched.end]
        if fetched.is_repeat:
            self._drop_known_samples(fetched)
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

    def result(self, unsettled: Sequence[list[int]] = ()) -> TaskResult:
        """What was staged since the last result."""
        stager, self._stager = self._stager, Stager(self._lake)
        source, segments = deepcopy(self._source), stager.close()
        source.state["unsettled"] = merged([*source.state["unsettled"], *unsettled])
        deployments = pl.Series([self._deployments.get(origin) for origin in segments["origin"]], dtype=pl.String)
        segments = segments.with_columns(deployment_label=deployments)
        return TaskResult({source.id: [Outcome(Entry(source.id, "read", 0), source)]}, stager.files, segments)
