"""The two questions put to Prometheus: which engines reported in a period, and what a selector's samples are."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from llmortem.catalog.metrics import METRICS, OTHER_PREFIXES, RUNNING, VLLM_PREFIXES
from llmortem.errors import LlmortemError
from llmortem.ingest.query_api import NotAcceptedError, QueryApi, raise_if_too_large
from llmortem.ingest.selectors import Selector, quoted, sorts_before
from llmortem.readers.metrics.answers import AnswerSeries

GAUGE_BY_PREFIX = {
    prefix: prefix + ("num_running_reqs" if prefix.startswith("sglang") else RUNNING)
    for prefix in (*VLLM_PREFIXES, *OTHER_PREFIXES)
}
"""Every engine exports this gauge at every scrape, so its samples stand for all of the engine's."""
# Behind a collector or Ray's agent, `instance` is the same for many engines.
_TARGET_LABELS = ("instance", "pod", "exported_instance", "exported_pod", "ReplicaId")
# An engine has some 400 series, so one answer holds about half a million samples.
SCRAPES_PER_QUERY = 1200
# The labels of a series weigh as much as this many of its samples.
_LEAST_SCRAPES = 60
# The server should give up before the client does, and not go on with a query that nobody waits for.
_QUERY_TIMEOUT = "100s"


class _Data(msgspec.Struct):
    result: list[AnswerSeries] | None = None


class _Answer(msgspec.Struct, rename="camel"):
    data: _Data
    warnings: list[str] | None = None
    is_partial: bool = False


class Census(NamedTuple):
    scrapes: int
    prefixes: set[str]
    groups: list[tuple[str, ...]]
    """Matchers that cut the fleet into groups of a size that one answer can hold. Every series is in exactly one."""


class PrometheusQueries:
    def __init__(self, api: QueryApi) -> None:
        self._api, self._takes_name_patterns = api, True
        self.warnings: list[str] = []
        """A query for raw samples draws a warning only when a store behind the server failed."""

    def census(self, selector: Selector, start: int, end: int) -> Census:
        # Prometheus 2 includes a range's start, which belongs to the period before.
        counts = [
            f"label_replace(sum by ({','.join(_TARGET_LABELS)}) "
            f'(count_over_time({selector.exactly(gauge)}[{(end - start) * 1000 - 1}ms])), "prefix", "{prefix}", "", "")'
            for prefix, gauge in GAUGE_BY_PREFIX.items()
            if selector.takes(gauge)
        ]
        if not counts:
            return Census(0, set(GAUGE_BY_PREFIX), [()])
        try:
            targets = [
                (series.metric, round(float(msgspec.json.decode(series.value)[1])))
                for series in self._ask(" or ".join(counts), end)
            ]
        except (ValueError, IndexError, TypeError):
            raise LlmortemError("it answered a count with something else. Is `url` its base address?") from None
        prefixes = {labels.get("prefix") for labels, _ in targets} & set(GAUGE_BY_PREFIX)
        return Census(sum(scrapes for _, scrapes in targets), set(map(str, prefixes)), _groups(targets))

    def samples(self, selector: Selector, names: Iterable[str], start: int, end: int) -> list[AnswerSeries]:
        """A range selector gives the samples as they were scraped, where query_range would resample them.

        Google's and Azure's managed Prometheus refuse a pattern for the name. They are asked for each of `names`.
        """
        if self._takes_name_patterns:
            try:
                return self._ask(selector.narrowed('__name__!~".*_created"').text() + f"[{end - start}s]", end)
            except NotAcceptedError:
                self._takes_name_patterns = False
        queries = (f"{selector.exactly(name)}[{end - start}s]" for name in dict.fromkeys(names) if selector.takes(name))
        return [series for query in queries for series in self._ask(query, end)]

    def _ask(self, query: str, at: int) -> list[AnswerSeries]:
        answer = self._api.get("/api/v1/query", _Answer, query=query, time=at, timeout=_QUERY_TIMEOUT)
        for warning in answer.warnings or []:
            # Thanos reports a store's limit as a warning, beside what the other stores gave.
            if "limit" in warning:
                raise_if_too_large(warning)
            self.warnings.append(warning)
        if answer.is_partial:
            self.warnings.append("the answer is partial; samples are missing.")
        return answer.data.result or []


def engine_names(prefixes: Iterable[str]) -> list[str]:
    return [name for prefix in sorted(prefixes) for name in METRICS.engine_names(prefix)]


def _groups(targets: list[tuple[dict[str, str], int]]) -> list[tuple[str, ...]]:
    """Ranges of the label that tells most engines apart. Unlike lists, they also hold series that were not counted."""
    label = max(_TARGET_LABELS, key=lambda name: len({labels.get(name) for labels, _ in targets}))
    sizes: Counter[str] = Counter()
    for labels, scrapes in targets:
        sizes[labels.get(label, "")] += max(scrapes, _LEAST_SCRAPES)
    bounds, filled = [], 0
    for value, size in sorted(sizes.items()):
        if filled and filled + size > SCRAPES_PER_QUERY:
            bounds.append(quoted(sorts_before(value)))
            filled = 0
        filled += size
    from_bounds = [(), *((f"{label}!~{bound}",) for bound in bounds)]
    to_bounds = [*((f"{label}=~{bound}",) for bound in bounds), ()]
    return [first + last for first, last in zip(from_bounds, to_bounds, strict=True)]
