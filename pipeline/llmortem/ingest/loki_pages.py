"""Pages through Loki's `query_range`, which has no page token and does not say when it cut an answer short."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from llmortem.errors import LlmortemError
from llmortem.ingest.query_api import QueryApi, TooLargeError, TooSlowError

NS = 1_000_000_000
# Loki's default limit. Asking for more than a server allows is an error, and the size is then halved.
PAGE_ENTRIES = 5_000
_SMALLEST_PAGE = 10
_SHORTEST_WINDOW_NS = 120 * NS


class LogEntry(NamedTuple):
    ns: int
    labels: frozenset[tuple[str, str]]
    """The stream's labels, and the entry's structured metadata."""
    text: str


class Pager:
    def __init__(self, api: QueryApi, window_minutes: float) -> None:
        self._api, self._size, self._width_ns = api, PAGE_ENTRIES, max(int(window_minutes * 60), 1) * NS
        self.crowded_instants: list[int] = []
        """Timestamps shared by more entries than can be asked for. Some of those are missing."""
        # Without this, entries of one pod that differ in their metadata come as separate streams, and lose their order.
        api.session.headers["X-Loki-Response-Encoding-Flags"] = "categorize-labels"

    def pages(self, query: str, start_ns: int, end_ns: int) -> Iterator[list[LogEntry]]:
        """Each entry from `start_ns` to just before `end_ns`, once, in order of time."""
        # The entries at `start_ns` that were already given.
        seen: Counter[LogEntry] = Counter()
        while start_ns < end_ns:
            window_end = min(start_ns + self._width_ns, end_ns)
            try:
                page = self.query(query, start_ns, window_end)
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

    def query(
        self, query: str, start_ns: int, end_ns: int, *, direction: str = "forward", limit: int | None = None
    ) -> list[LogEntry]:
        answer = self._api.get(
            "/loki/api/v1/query_range", query=query, start=start_ns, end=end_ns, direction=direction,
            limit=limit or self._size,
        )  # fmt: skip
        if answer["data"]["resultType"] != "streams":
            raise LlmortemError('`selector` must select log lines, as {container="vllm"} does, and not count them.')
        entries = []
        for stream in answer["data"]["result"]:
            stream_labels = frozenset(stream["stream"].items())
            for ns, text, *more in stream["values"][:: 1 if direction == "forward" else -1]:
                metadata = more[0].get("structuredMetadata") if more else None
                entries.append(
                    LogEntry(int(ns), stream_labels.union(metadata.items()) if metadata else stream_labels, text)
                )
        return sorted(entries, key=lambda entry: entry.ns)

    def _rest_of_instant(self, query: str, page: list[LogEntry]) -> list[LogEntry]:
        """One timestamp fills a whole page, so its other entries can only be reached from the far end."""
        instant = page[0].ns
        last_page = self.query(query, instant, instant + 1, direction="backward")
        rest = _without(last_page, Counter(page))
        if len(rest) == len(last_page):
            self.crowded_instants.append(instant)
        return rest

    def _shrink(self, error: TooLargeError, asked_ns: int) -> None:
        is_about_size = "entries limit" in str(error) or "larger than max" in str(error)
        if is_about_size and not isinstance(error, TooSlowError) and self._size > _SMALLEST_PAGE:
            self._size //= 2
        elif not is_about_size and asked_ns > _SHORTEST_WINDOW_NS:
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
