"""Fetches servers' log lines from Loki, with the Kubernetes events about their pods."""

import heapq
import re
from bisect import bisect_left
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import lru_cache
from itertools import chain, pairwise

import polars as pl

from llmortem.errors import LlmortemError
from llmortem.ingest.fetched import Fetched
from llmortem.ingest.loki_late import LATEST_S, LateLines
from llmortem.ingest.loki_pages import NS, LogEntry, Pager
from llmortem.ingest.loki_streams import find_streams
from llmortem.ingest.query_api import QueryApi
from llmortem.lake.manifest import Source
from llmortem.readers.base import WALL_TIME, Chunk, Parsed, valid_text
from llmortem.readers.logs.reader import read_lines
from llmortem.readers.logs.stored_events import pod_event
from llmortem.readers.logs.wrappers import COLOUR
from llmortem.settings import Loki, Settings
from llmortem.text.origins import Origin, first_label, log_origin, read_origin

CHUNK_ENTRIES = 100_000
# Progress is recorded between chunks.
_LONGEST_CHUNK_S = 2 * 3600
# A traceback may lie across the edge of a chunk, so this much is read on either side. It counts where it begins.
_CONTEXT_S = 5
# A pod that is killed or cannot start logs nothing, and its events matter most then.
_POD_MEMORY_S = 3600
_DEPLOYMENT_LABELS = ("deployment", "k8s_deployment_name", "k8s_statefulset_name")
_EVENT_NAMESPACE = re.compile(r'"namespace": ?"([^"]+)"')

Line = tuple[int, str | None, str]
"""A Unix time in nanoseconds, an origin and a text."""


class LokiFetcher:
    """Keeps in the source's state the log reader's own state, the origins seen lately, and the pods that it found."""

    def __init__(self, server: Loki, api: QueryApi, source: Source, now: int, settings: Settings) -> None:
        self._server, self._source, self._settings = server, source, settings
        self._pager = Pager(api, server.window_minutes)
        self._settled_until = now - int(server.lag_minutes * 60)
        self._lines_before, self._reader_state = source.line, source.state.get("reader", {})
        self._keys: list[str] = []
        self._pods: dict[str, int] = source.state.setdefault("pods", {})
        self._late_pager = Pager(api, LATEST_S / 60)
        self._late = LateLines(source.state.setdefault("late", {}).setdefault(server.selector or "", {}))
        self.until = now + 1

    def fetch_late(self) -> Iterator[Fetched]:
        """Lines older than the last minutes, which are staged as provisional and so are fetched again anyway."""
        entries = self._late.find(self._late_pager)
        if self._late.refusal:
            self._source.notes.append(f"Lines that reached Loki late may be missing: {self._late.refusal}")
        if entries:
            yield self._read(entries, entries[0].ns // NS, entries[-1].ns // NS + 1, [])

    def fetch(self, start: int, until: int) -> Iterator[Fetched]:
        selectors = [self._server.selector] if self._server.selector else self._find_selectors(start, until)
        for first, last in pairwise(sorted({start, min(max(self._settled_until, start), until), until})):
            span = (first - _CONTEXT_S) * NS, (last + _CONTEXT_S) * NS
            streams = [chain.from_iterable(self._pager.pages(selector, *span)) for selector in selectors]
            entries: list[LogEntry] = []
            for entry in heapq.merge(*streams, key=lambda entry: entry.ns):
                entries.append(entry)
                is_full = len(entries) >= CHUNK_ENTRIES or entry.ns // NS - first > _LONGEST_CHUNK_S
                if is_full and first + _CONTEXT_S < (cut := entry.ns // NS - _CONTEXT_S) < last:
                    yield self._read(entries, first, cut, selectors)
                    first, entries = cut, [kept for kept in entries if kept.ns >= (cut - _CONTEXT_S) * NS]
            yield self._read(entries, first, last, selectors)

    def _read(self, entries: list[LogEntry], start: int, end: int, selectors: list[str]) -> Fetched:
        """The records that begin from `start` to just before `end`. Late lines have no `selectors`, and no events."""
        described = {labels: _describe(labels, self._server.deployment_label) for labels in {e.labels for e in entries}}
        lines: list[Line] = [(entry.ns, described[entry.labels][0], entry.text) for entry in entries]
        self._pods |= {pod: max(end, self._pods.get(pod, 0)) for pod, _ in described.values() if pod}
        for pod in [pod for pod, seen_at in self._pods.items() if seen_at < start - _POD_MEMORY_S]:
            del self._pods[pod]
        lines = sorted([*lines, *(self._events(start, end) if selectors else ())], key=lambda line: line[0])
        first, last = (bisect_left(lines, edge * NS, key=lambda line: line[0]) for edge in (start, end))
        parsed = self._parse(lines, first, last) if first < last else Parsed()
        for instant in self._pager.crowded_instants:
            if start * NS <= instant < end * NS:
                when = f"{datetime.fromtimestamp(instant // NS, UTC):%F %T} UTC"
                reason = f"lines of {when} may be missing: more like lines share one timestamp than Loki returns"
                parsed.rejects.append((self._lines_before, reason))
        self._pager.crowded_instants = [instant for instant in self._pager.crowded_instants if instant >= end * NS]
        own = [entry for entry in entries if start * NS <= entry.ns < end * NS]
        is_final = end <= self._settled_until or not selectors
        if not is_final:
            self._late.note_ahead(own)
        else:
            self._late.note(own)
            self._late.watch(selectors, start, end)
            self._source.line, self._source.state["reader"] = self._lines_before, self._reader_state
        return Fetched(start, end, parsed, is_final, {pod: name for pod, name in described.values() if pod and name})

    def _events(self, start: int, end: int) -> Iterator[Line]:
        """A cluster's events are mostly about other programs, so only those about pods that logged are kept."""
        if not (self._pods and self._server.events_selector):
            return
        seen = {(origin.name, origin.namespace) for origin in map(read_origin, self._pods)}
        names = {name for name, _ in seen}
        for page in self._pager.pages(self._server.events_selector, start * NS, end * NS):
            for entry in page:
                labels = dict(entry.labels)
                if (event := pod_event(entry.text, labels)) and event[0] in names:
                    # An exporter's own namespace may label the stream, so only the event's text can tell another.
                    named = _EVENT_NAMESPACE.search(entry.text)
                    namespace = named[1] if named else labels.get("namespace", "")
                    if (event[0], namespace) in seen:
                        yield entry.ns, Origin(event[0], namespace).text(), event[1]
                    elif not named or (event[0], "") in seen:
                        yield entry.ns, event[0], event[1]

    def _parse(self, lines: list[Line], first: int, last: int) -> Parsed:
        """Read all lines, and keep the records of `lines[first:last]`. Lines are numbered on through all fetches."""
        frame = pl.DataFrame(
            [(ns // 1000, pod, valid_text(text)) for ns, pod, text in lines],
            schema={"stamp": pl.Int64, "origin": pl.String, "text": pl.String},
            orient="row",
        ).with_columns(
            pl.col("stamp").cast(WALL_TIME),
            pl.col("text").str.strip_chars_end("\r\n").str.replace_all(COLOUR + r"|\x00+", ""),
            line=pl.int_range(1, pl.len() + 1),
            stamp_clock=pl.lit("utc"),
        )
        parsed = read_lines(
            frame, Chunk(b"", 0, True, self._reader_state, self._source.path, self._settings, self._keys)
        )
        shift, is_kept = self._lines_before - first, pl.col("line").is_between(first + 1, last)
        kept = Parsed(notes=parsed.notes)
        kept.rejects = [(line + shift, reason) for line, reason in parsed.rejects if first < line <= last]
        for table, frames in parsed.frames.items():
            for rows in frames:
                kept.add(table, rows.filter(is_kept).with_columns(pl.col("line") + shift))
        # Loki gives every line its time, so the reader's clocks, one for each pod ever seen, need not be kept.
        self._reader_state = {key: value for key, value in parsed.state.items() if key != "clocks"}
        self._lines_before += last - first
        return kept

    def _find_selectors(self, start: int, until: int) -> list[str]:
        selectors = find_streams(self._pager, self._source.state.setdefault("found_pods", {}), start, until)
        pages = (page for selector in selectors for page in self._pager.pages(selector, start * NS, until * NS))
        if not (self._pods or self._source.records or any(pages)):
            raise LlmortemError(
                "no stream is named after vLLM, SGLang or TensorRT-LLM, and no pod has logged like them lately. "
                "Set `selector`, or pass --loki-selector."
            )
        return selectors


@lru_cache(maxsize=4096)
def _describe(labels: frozenset[tuple[str, str]], deployment_label: str | None) -> tuple[str | None, str | None]:
    """The origin and the deployment."""
    by_name = {name: valid_text(value) for name, value in labels}
    deployment = first_label(by_name, (deployment_label,) if deployment_label else _DEPLOYMENT_LABELS)
    return log_origin(by_name).text(), deployment or None
