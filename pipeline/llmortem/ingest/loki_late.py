"""Finds the lines that reached Loki after their time had been fetched for good, as after a collector's outage.

A collector sends each pod's lines in order. So it is enough to ask for what follows the last line of a pod that fell
silent, and for pods that were never heard. Those answers are nearly always empty.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from llmortem.ingest.loki_pages import NS, LogEntry, Pager
from llmortem.ingest.query_api import NotAcceptedError
from llmortem.ingest.selectors import any_of

LATEST_S = 6 * 3600
_WRITER_LABELS = ("pod", "k8s_pod_name", "host", "instance", "container", "unit", "service_name", "app", "job")
# A pod with a line after the watched time has had all of its earlier ones sent. Of the others, those that fell silent
# within the same five minutes share a query.
_SAME_QUERY_NS = 300 * NS
_NAMES_PER_QUERY, _MOST_EXCLUDED = 50, 150


class LateLines:
    """`state` has the unbroken time that was watched, its selectors, and each pod's last line in it."""

    def __init__(self, state: dict[str, Any]) -> None:
        self._state = state
        self._heard: dict[str, int] = state.setdefault("heard", {})
        self.refusal: str | None = None

    def note(self, entries: Iterable[LogEntry]) -> None:
        """These lines are in the lake for good."""
        for labels, ns in {entry.labels: entry.ns for entry in entries}.items():
            self._heard[_writer(labels)] = max(ns, self._heard.get(_writer(labels), 0))

    def note_ahead(self, entries: Iterable[LogEntry]) -> None:
        """These lines follow the watched time, and came with the same fetch."""
        self._state["ahead"] = sorted(
            {*self._state.get("ahead", ()), *map(_writer, {entry.labels for entry in entries})}
        )

    def watch(self, selectors: list[str], start: int, end: int) -> None:
        since, until = self._state.get("span", (start, start))
        if end > until:
            since = max(since if start <= until else start, end - LATEST_S)
            self._state.update(span=[since, end], selectors=selectors, ahead=[])
            for writer in [writer for writer, ns in self._heard.items() if ns < since * NS]:
                del self._heard[writer]

    def find(self, pager: Pager) -> list[LogEntry]:
        if "span" not in self._state:
            return []
        since, until = (edge * NS for edge in self._state["span"])
        late = [
            entry
            for matchers, start, writers in self._queries(since, until)
            for selector in self._state["selectors"]
            for page in self._pages(pager, selector.replace("{", "{" + matchers, 1), start, until)
            for entry in page
            if (writer := _writer(entry.labels)) in writers or not (writers or writer in self._heard)
            if entry.ns > self._heard.get(writer, 0)
        ]
        return sorted(late, key=lambda entry: entry.ns)

    def _pages(self, pager: Pager, query: str, start: int, until: int) -> Iterator[list[LogEntry]]:
        """Many names may be too long for a proxy. Each batch would ask the same, and never get to the new lines."""
        try:
            yield from pager.pages(query, start, until)
        except NotAcceptedError as error:
            self.refusal = str(error)

    def _queries(self, since: int, until: int) -> Iterator[tuple[str, int, set[str]]]:
        """More matchers, the time to ask from, and whose lines are wanted. With no names, those of anyone new."""
        names, silent = defaultdict(list), defaultdict(list)
        for writer, ns in sorted(self._heard.items()):
            label, _, name = writer.partition("=")
            names[label].append(name)
            if writer not in self._state.get("ahead", ()):
                silent[label, (until - ns) // _SAME_QUERY_NS].append(name)
        for (label, _), all_names in silent.items():
            for first in range(0, len(all_names), _NAMES_PER_QUERY):
                some = all_names[first : first + _NAMES_PER_QUERY]
                writers = {f"{label}={name}" for name in some}
                matcher = f"{label}=~{any_of(some)}," if label else ""
                yield matcher, max(since, min(self._heard[writer] for writer in writers) + 1), writers
        if len(self._heard) <= _MOST_EXCLUDED and "" not in names:
            yield "".join(f"{label}!~{any_of(known)}," for label, known in names.items()), since, set()


def _writer(labels: frozenset[tuple[str, str]]) -> str:
    by_name = dict(labels)
    return next((f"{label}={by_name[label]}" for label in _WRITER_LABELS if label in by_name), "=")
