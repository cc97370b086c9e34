"""Fetches servers' log lines from Loki, with the Kubernetes events about their pods."""

from bisect import bisect_left
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import lru_cache
from itertools import pairwise

import polars as pl

from llmortem.errors import LlmortemError
from llmortem.ingest.loki_pages import NS, LogEntry, Pager
from llmortem.ingest.periods import Fetched
from llmortem.ingest.query_api import QueryApi, any_of
from llmortem.lake.manifest import Source
from llmortem.readers.base import WALL_TIME, Chunk, Parsed, valid_text
from llmortem.readers.logs.reader import read_lines
from llmortem.readers.logs.stored_events import pod_event
from llmortem.readers.logs.wrappers import COLOUR
from llmortem.settings import Loki, Settings

CHUNK_ENTRIES = 100_000
# A traceback may lie across the edge of a chunk, so this much is read on either side. It counts where it begins.
_CONTEXT_S = 5
# A pod that is killed or cannot start logs nothing, and its events matter most then.
_POD_MEMORY_S = 3600
_POD_LABELS = ("pod", "k8s_pod_name", "kubernetes_pod_name", "pod_name")
_SERVER_LABELS = (*_POD_LABELS, "container_name", "instance", "container", "host", "host_name")
_DEPLOYMENT_LABELS = ("deployment", "k8s_deployment_name", "k8s_statefulset_name")
_NAME_LABELS = ("container", "k8s_container_name", "app", "service_name", "pod", "job", "unit")
_ENGINE_NAME = "(?i).*(vllm|sglang|trt-?llm).*"
_ENGINE_LINE = "Avg generation throughput|vLLM API server|#running-req"
_NAME_SEARCH_S, _LINE_SEARCH_S = 24 * 3600, 1800

Line = tuple[int, str | None, str]
"""A Unix time in nanoseconds, a pod and a text."""


class LokiFetcher:
    """Keeps in the source's state the log reader's own state, the pods seen lately, and a selector that it found."""

    reader, format = "log", "loki server"

    def __init__(self, server: Loki, api: QueryApi, source: Source, now: int, settings: Settings) -> None:
        self._server, self._source, self._settings = server, source, settings
        self._pager = Pager(api, server.window_minutes)
        self._settled_until = now - int(server.lag_minutes * 60)
        self._lines_before, self._reader_state = source.line, source.state.get("reader", {})
        self._pods: dict[str, int] = source.state.setdefault("pods", {})
        self._selector = server.selector or source.state.get("found_selector")
        self.until = now + 1

    def fetch(self, start: int, until: int) -> Iterator[Fetched]:
        self._selector = self._selector or self._find_selector(start)
        for first, last in pairwise(sorted({start, min(max(self._settled_until, start), until), until})):
            entries: list[LogEntry] = []
            for page in self._pager.pages(self._selector, (first - _CONTEXT_S) * NS, (last + _CONTEXT_S) * NS):
                entries += page
                if len(entries) >= CHUNK_ENTRIES and first < (cut := entries[-1].ns // NS - _CONTEXT_S) < last:
                    yield self._read(entries, first, cut)
                    first, entries = cut, [entry for entry in entries if entry.ns >= (cut - _CONTEXT_S) * NS]
            yield self._read(entries, first, last)

    def _read(self, entries: list[LogEntry], start: int, end: int) -> Fetched:
        """The records that begin from `start` to just before `end`."""
        described = {labels: _describe(labels, self._server.deployment_label) for labels in {e.labels for e in entries}}
        lines: list[Line] = [(entry.ns, described[entry.labels][0], entry.text) for entry in entries]
        self._pods |= {pod: max(end, self._pods.get(pod, 0)) for pod, _ in described.values() if pod}
        for pod in [pod for pod, seen_at in self._pods.items() if seen_at < start - _POD_MEMORY_S]:
            del self._pods[pod]
        lines = sorted([*lines, *self._events(start, end)], key=lambda line: line[0])
        first, last = (bisect_left(lines, edge * NS, key=lambda line: line[0]) for edge in (start, end))
        parsed = self._parse(lines, first, last) if first < last else Parsed()
        for instant in self._pager.crowded_instants:
            if start * NS <= instant < end * NS:
                when = f"{datetime.fromtimestamp(instant // NS, UTC):%F %T} UTC"
                reason = f"lines of {when} may be missing: more share one timestamp than Loki returns in two pages"
                parsed.rejects.append((self._lines_before, reason))
        self._pager.crowded_instants = [instant for instant in self._pager.crowded_instants if instant >= end * NS]
        if is_final := end <= self._settled_until:
            self._source.line, self._source.state["reader"] = self._lines_before, self._reader_state
        return Fetched(start, end, parsed, is_final, {pod: name for pod, name in described.values() if pod and name})

    def _events(self, start: int, end: int) -> Iterator[Line]:
        """A cluster's events are mostly about other programs, so only those about pods that logged are kept."""
        if self._pods and self._server.events_selector:
            for page in self._pager.pages(self._server.events_selector, start * NS, end * NS):
                events = ((entry.ns, pod_event(entry.text, dict(entry.labels))) for entry in page)
                yield from ((ns, *event) for ns, event in events if event and event[0] in self._pods)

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
        parsed = read_lines(frame, Chunk(b"", 0, True, self._reader_state, self._source.path, self._settings))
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

    def _find_selector(self, start: int) -> str:
        """By a label that names an engine, or else by the lines that only an engine writes."""
        end_ns = self.until * NS
        for label in _NAME_LABELS:
            selector = f'{{{label}=~"{_ENGINE_NAME}"}}'
            if self._pager.query(selector, max(start * NS, end_ns - _NAME_SEARCH_S * NS), end_ns, limit=1):
                self._source.state["found_selector"] = selector
                return selector
        for label in _POD_LABELS:
            search = f'{{{label}=~".+"}} |~ "{_ENGINE_LINE}"'
            pages = self._pager.pages(search, max(start * NS, end_ns - _LINE_SEARCH_S * NS), end_ns)
            # Pods come and go, so this selector is not kept for the next batch.
            if pods := {dict(entry.labels)[label] for page in pages for entry in page}:
                return f"{{{label}=~{any_of(sorted(pods))}}}"
        raise LlmortemError(
            "no stream is named after vLLM, SGLang or TensorRT-LLM, and no pod has logged like them lately. "
            "Set `selector`, or pass --loki-selector."
        )


@lru_cache(maxsize=4096)
def _describe(labels: frozenset[tuple[str, str]], deployment_label: str | None) -> tuple[str | None, str | None]:
    """The pod and the deployment."""
    by_name = dict(labels)
    pod, deployment = (
        next((valid_text(by_name[name]) for name in names if by_name.get(name)), None)
        for names in (_SERVER_LABELS, [deployment_label] if deployment_label else _DEPLOYMENT_LABELS)
    )
    return pod, deployment
