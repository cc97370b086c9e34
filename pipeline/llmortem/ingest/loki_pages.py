"""Pages through Loki's `query_range`, which has no page token and does not say when it cut an answer short."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from llmortem.errors import LlmortemError
from llmortem.ingest.query_api import QueryApi, TooLargeError, TooSlowError
from llmortem.ingest.selectors import quoted, sorts_before

NS = 1_000_000_000
# Loki's default limit. Asking for more than a server allows is an error, and the size is then halved.
PAGE_ENTRIES = 5_000
_SMALLEST_PAGE = 10
# Each timeout costs minutes, while a limit is reported at once.
_SHORTEST_SLOW_WINDOW_NS, _SHORTEST_WINDOW_NS = 120 * NS, 2 * NS
# A longer pattern would not fit in a query.
_LONGEST_BOUND_CHARS = 150


class LogEntry(NamedTuple):
    ns: int
    labels: frozenset[tuple[str, str]]
    """The stream's labels, and the entry's structured metadata."""
    text: str


class _Data(msgspec.Struct, rename="camel"):
    result_type: str
    result: list[dict[str, Any]] | None = None


class _Answer(msgspec.Struct):
    data: _Data


class Pager:
    def __init__(self, api: QueryApi, window_minutes: float) -> None:
        self._api, self._size, self._width_ns = api, PAGE_ENTRIES, max(int(window_minutes * 60), 1) * NS
        self.crowded_instants: list[int] = []
        """Timestamps shared by more like entries than can be asked for. Some of those are missing."""
        # Without this, entries of one pod that differ in their metadata come as separate streams, and lose their order.
        api.session.headers["X-Loki-Response-Encoding-Flags"] = "categorize-labels"

    def pages(self, query: str, start_ns: int, end_ns: int) -> Iterator[list[LogEntry]]:
        """Each entry from `start_ns` to just before `end_ns`, once, in order of time."""
        # The entries at `start_ns` that were already given.
        seen: Counter[LogEntry] = Counter()
        while start_ns < end_ns:
            window_end = min(start_ns + self._width_ns, end_ns)
            try:
                page = self._query(query, start_ns, window_end)
                is_full = len(page) >= self._size
                if is_one_instant := is_full and page[-1].ns == start_ns:
                    page += self._rest_of_instant(query, page)
            except TooLargeError as error:
                self._shrink(error, window_end - start_ns)
                continue
            yield _without(page, seen)
            if is_one_instant:
                start_ns, seen = start_ns + 1, Counter()
            elif is_full:
                # More entries may share the last timestamp, so the next page starts at it and not after it.
                start_ns = page[-1].ns
                seen = Counter(entry for entry in page if entry.ns == start_ns)
            else:
                start_ns, seen = window_end, Counter()

    def _query(self, query: str, start_ns: int, end_ns: int, direction: str = "forward") -> list[LogEntry]:
        answer = self._api.get(
            "/loki/api/v1/query_range", _Answer, query=query, start=start_ns, end=end_ns, direction=direction,
            limit=self._size,
        )  # fmt: skip
        if answer.data.result_type != "streams":
            raise LlmortemError('`selector` must select log lines, as {container="vllm"} does, and not count them.')
        entries = []
        for stream in answer.data.result or []:
            stream_labels = frozenset(stream["stream"].items())
            for ns, text, *more in stream["values"][:: 1 if direction == "forward" else -1]:
                metadata = more[0].get("structuredMetadata") if more else None
                entries.append(
                    LogEntry(int(ns), stream_labels.union(metadata.items()) if metadata else stream_labels, text)
                )
        return sorted(entries, key=lambda entry: entry.ns)

    def _rest_of_instant(self, query: str, page: list[LogEntry]) -> list[LogEntry]:
        """One timestamp fills a whole page, so the next is asked for from the far end."""
        rest, is_whole = self._from_far_end(query, page)
        return rest if is_whole else _without(self._by_text(query, page + rest), Counter(page + rest)) + rest

    def _from_far_end(self, query: str, page: list[LogEntry]) -> tuple[list[LogEntry], bool]:
        """The last page's other entries, and whether the two pages meet. Equal lines cannot show that."""
        last_page = self._query(query, page[0].ns, page[0].ns + 1, "backward")
        first, last = Counter(page), Counter(last_page)
        return _without(last_page, first), any(first[entry] == count == 1 for entry, count in last.items())

    def _by_text(self, query: str, known: list[LogEntry], lower: str = "", upper: str = "") -> list[LogEntry]:
        """All entries of a crowded instant between two texts, asked for in halves. Their order is lost."""
        instant, texts = known[0].ns, sorted({entry.text[:_LONGEST_BOUND_CHARS] for entry in known})
        if len(texts) < 2:
            self.crowded_instants.append(instant)
            return known
        before, after = texts[len(texts) // 2 - 1 :][:2]
        middle = next(after[:length] for length in range(1, len(after) + 1) if after[:length] > before)
        entries = []
        for low, high in ((lower, middle), (middle, upper)):
            filters = (
                f" {operator} {quoted(f'(?s)^{sorts_before(bound)}$')}"
                for operator, bound in (("!~", low), ("|~", high))
                if bound
            )
            half = query + "".join(filters)
            page = self._query(half, instant, instant + 1)
            if len(page) >= self._size:
                rest, is_whole = self._from_far_end(half, page)
                page = page + rest if is_whole else self._by_text(query, page + rest, low, high)
            entries += page
        return entries

    def _shrink(self, error: TooLargeError, asked_ns: int) -> None:
        is_about_size = "entries limit" in str(error) or "larger than max" in str(error)
        is_slow = isinstance(error, TooSlowError)
        if is_about_size and not is_slow and self._size > _SMALLEST_PAGE:
            self._size //= 2
        elif not is_about_size and asked_ns > (_SHORTEST_SLOW_WINDOW_NS if is_slow else _SHORTEST_WINDOW_NS):
            self._width_ns = asked_ns // 2
        else:
            raise LlmortemError(f"even a small query failed: {error}. Narrow `selector`.")


def _without(entries: list[LogEntry], seen: Counter[LogEntry]) -> list[LogEntry]:
    """Equal entries are counted, since a line can repeat within one timestamp."""
    left, new = seen.copy(), []
    for entry in entries:
        if left and left[entry] > 0:
            left[entry] -= 1
        else:
            new.append(entry)
    return new
