"""Fetches raw samples from Prometheus, Mimir, Thanos or VictoriaMetrics, a window and a few engines at a time.

Samples may reach the server late, as after an outage of remote write. So the source's state keeps `windows`, the
periods that may yet fill, and each fetch begins by asking for those that did.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass
from typing import TypeVar

import polars as pl

from llmortem.catalog.metrics import METRICS, POD_SUFFIX
from llmortem.errors import LlmortemError
from llmortem.ingest.fetched import Fetched
from llmortem.ingest.prometheus_queries import GAUGE_BY_PREFIX, Census, PrometheusQueries, engine_names
from llmortem.ingest.query_api import QueryApi, TooLargeError, TooSlowError
from llmortem.ingest.selectors import Selector, any_of
from llmortem.lake.manifest import Source
from llmortem.readers.base import Parsed
from llmortem.readers.metrics.answers import AnswerSeries, add_results, add_warnings
from llmortem.settings import Prometheus
from llmortem.text.origins import POD_LABELS, first_label

# A sample is stamped when its scrape begins, and stored when it ends.
SETTLE_S = 60
# Prometheus and Alloy hold unsent samples for 2 to 8 hours.
LATEST_S = 24 * 3600
# A window that came with a warning is asked for again until the server's own retention has surely passed.
_LATEST_WARNED_S = 30 * 86400
# Each timeout costs minutes. A server that cannot answer for this much time is unwell, not overasked.
_SHORTEST_SLOW_WINDOW_S = 120
# An engine that is killed or cannot start exports nothing, and `up` and its container's series matter most then.
_MEMORY_S = 3600
_NAMES_PER_QUERY = 50
_GPU_SERIES = (
    "DCGM_FI_DEV_(SM_CLOCK|MEM_CLOCK|GPU_TEMP|GPU_UTIL|POWER_USAGE|XID_ERRORS|CLOCKS_EVENT_REASONS"
    "|CLOCK_THROTTLE_REASONS|POWER_VIOLATION|THERMAL_VIOLATION)"
    "|DCGM_EXP_(XID_ERRORS_(COUNT|TOTAL)|CLOCK_EVENTS_COUNT)|DCGM_FI_PROF_(PIPE_TENSOR|DRAM)_ACTIVE"
)
_CONTAINER_SERIES = (
    "container_cpu_cfs_(periods|throttled_periods|throttled_seconds)_total|container_oom_events_total"
    "|kube_pod_(info|deletion_timestamp|status_(ready|reason|unschedulable))"
    "|kube_pod_container_status_(restarts_total|(waiting|terminated)_reason|last_terminated_(reason|exitcode|timestamp))"
)
_PROCESS_SERIES = "up|process_start_time_seconds|http_requests_total"
_RELATED_NAMES = ["up", "process_start_time_seconds", *(name for m in METRICS.entries for name in m.exporters)]
_AT = pl.col("written_at")
T = TypeVar("T")


@dataclass
class _Window:
    start: int
    end: int
    scrapes: int = 0
    """The samples of the engines' gauge that the lake has. The server is asked whether it has more."""
    samples: int = 0
    is_open: bool = True
    """Whether to fetch it again anyway: it was not finished, came with a warning, or was still filling."""


class _Targets:
    """The labels by which other exporters' series belong to these engines."""

    def __init__(self) -> None:
        self.instances: set[str] = set()
        self.hosts: set[str] = set()
        self.pods: set[str] = set()
        """Without their suffixes, so that a replica that never comes up is among them."""
        self.jobs: set[str] = set()
        """Of engines that are no pods."""

    def add(self, labels: dict[str, str]) -> None:
        instance = labels.get("instance", "")
        # Where a collector or Ray's agent passes the series on, `instance` is that process and not the engine.
        if "exported_instance" not in labels and not labels.get("__name__", "").startswith("ray_"):
            self.instances.add(instance)
        self.pods.add(_replicas_name(labels))
        if "pod" not in labels:
            self.hosts.add(instance.rpartition(":")[0])
        if not first_label(labels, POD_LABELS):
            self.jobs.add(labels.get("job", ""))

    def selectors(self) -> Iterator[Selector]:
        """Start times, GPU and container series of these servers alone. A cluster's would be mostly of others."""
        of_pods = f"{_GPU_SERIES}|{_CONTAINER_SERIES}"
        for names, label, values, suffix in (
            (_PROCESS_SERIES, "instance", self.instances, ""),
            ("up", "job", self.jobs, ""),
            (f"up|{of_pods}", "pod", self.pods, f"(?:{POD_SUFFIX})?"),
            (of_pods, "exported_pod", self.pods, f"(?:{POD_SUFFIX})?"),
            (_GPU_SERIES, "instance", self.hosts, ":[0-9]+"),
        ):
            listed = sorted(filter(None, values))
            for first in range(0, len(listed), _NAMES_PER_QUERY):
                yield Selector(names, (f"{label}=~{any_of(listed[first : first + _NAMES_PER_QUERY], suffix)}",))


def _replicas_name(labels: dict[str, str]) -> str:
    return re.sub(f"{POD_SUFFIX}$", "", first_label(labels, POD_LABELS))


def _remembered(memory: dict[str, int], names: set[str], window: _Window) -> set[str]:
    memory |= {name: max(window.end, memory.get(name, 0)) for name in names if name}
    for name in [name for name, seen_at in memory.items() if seen_at < window.start - _MEMORY_S]:
        del memory[name]
    return set(memory)


class PrometheusFetcher:
    def __init__(self, server: Prometheus, api: QueryApi, source: Source, now: int) -> None:
        self._server, self._source, self._now = server, source, now
        self._queries, self._selector = PrometheusQueries(api), Selector.parse(server.selector)
        self._full_width_s = self._width_s = max(int(server.window_minutes * 60), 1)
        self._pods: dict[str, int] = source.state.setdefault("pods", {})
        self._instances: dict[str, int] = source.state.setdefault("instances", {})
        self._windows = [_Window(*row) for row in source.state.setdefault("windows", {}).get(server.selector, [])]
        self.until = now - SETTLE_S

    def fetch_late(self) -> Iterator[Fetched]:
        """The earlier windows that may have more samples by now."""
        self._forget_and_merge()
        has_warned = False
        for window in list(self._windows):
            # While a store is down every window is open, and one is enough to try. It then goes to the back.
            if window.is_open and has_warned:
                continue
            if window.is_open or self._has_more(window):
                yield from self._fetch_window(window, is_repeat=True)
                if self._queries.warnings:
                    has_warned = True
                    self._windows.sort(key=lambda other: other is window)
        self._save()

    def fetch(self, start: int, until: int) -> Iterator[Fetched]:
        while start < until:
            window = _Window(start, min(start + self._full_width_s, until))
            yield from self._fetch_window(window, is_repeat=False)
            start = window.end

    def _has_more(self, window: _Window) -> bool:
        return sum(census.scrapes for *_, census in self._census(window)) > window.scrapes

    def _census(self, window: _Window) -> Iterator[tuple[int, int, Census]]:
        return self._in_pieces(window.start, window.end, lambda *span: self._queries.census(self._selector, *span))

    def _in_pieces(self, start: int, until: int, ask: Callable[[int, int], T]) -> Iterator[tuple[int, int, T]]:
        """Answers for spans as long as the server allows."""
        while start < until:
            end = min(start + self._width_s, until)
            try:
                answer = ask(start, end)
            except TooLargeError as error:
                if end - start <= (_SHORTEST_SLOW_WINDOW_S if isinstance(error, TooSlowError) else 1):
                    message = f"even a query for {end - start} s failed: {error}. Narrow `selector`."
                    raise LlmortemError(message) from None
                self._width_s = (end - start) // 2
                continue
            yield start, end, answer
            start = end

    def _fetch_window(self, window: _Window, *, is_repeat: bool) -> Iterator[Fetched]:
        """The window is kept as open from its first part on, so a fetch that stops within it loses nothing."""
        self._queries.warnings = []
        censuses = list(self._census(window))
        parts = self._parts(window, censuses)
        scrapes, samples, is_ragged, waiting = 0, 0, False, Parsed()
        for part, is_group in parts:
            if is_group and waiting.frames:
                yield self._fetched(window, waiting, is_repeat, is_open=True)
                waiting = Parsed()
            waiting.absorb(part)
            for rows in part.frames.get("samples", []):
                gauges = pl.concat(part.frames["series"]).filter(pl.col("name").is_in(list(GAUGE_BY_PREFIX.values())))
                scrapes += int(rows["series_id"].is_in(gauges["series_id"].implode()).sum())
                samples += rows.height
                is_ragged |= is_group and window.end >= self.until and _ends_early(rows, window.end)
        # A server may count its samples otherwise than it returns them, which must not repeat the fetch for ever.
        counted = sum(census.scrapes for *_, census in censuses)
        is_filling = samples > window.samples if is_repeat else is_ragged
        window.scrapes, window.samples = max(scrapes, counted) if is_repeat else scrapes, samples
        add_warnings(waiting, list(dict.fromkeys(self._queries.warnings)))
        is_filling &= window.end > self._now - LATEST_S
        yield self._fetched(window, waiting, is_repeat, is_open=bool(self._queries.warnings) or is_filling)

    def _fetched(self, window: _Window, parsed: Parsed, is_repeat: bool, *, is_open: bool) -> Fetched:
        window.is_open = is_open
        if not any(other is window for other in self._windows):
            self._windows.append(window)
        self._save()
        return Fetched(window.start, window.end, parsed, is_repeat=is_repeat)

    def _parts(self, window: _Window, censuses: list[tuple[int, int, Census]]) -> Iterator[tuple[Parsed, bool]]:
        """The window's samples, and for each part whether it is a group of engines or their related series."""
        targets, others = _Targets(), set[frozenset[tuple[str, str]]]()
        for start, end, census in censuses:
            for group in census.groups:
                selector, parsed = self._selector.narrowed(*group), Parsed()
                for first, results in self._samples(selector, engine_names(census.prefixes), start, end):
                    for result in results:
                        targets.add(result.metric)
                        if not str(result.metric.get("__name__")).startswith(tuple(GAUGE_BY_PREFIX)):
                            others.add(frozenset(result.metric.items()))
                    parsed.absorb(self._parsed(results, first))
                yield parsed, True
        if self._server.related_series:
            yield from self._related(window, targets, others)

    def _related(
        self, window: _Window, targets: _Targets, fetched: set[frozenset[tuple[str, str]]]
    ) -> Iterator[tuple[Parsed, bool]]:
        targets.pods = _remembered(self._pods, targets.pods, window)
        targets.instances = _remembered(self._instances, targets.instances, window)
        for selector in targets.selectors():
            earlier = set(fetched)
            for first, results in self._samples(selector, _RELATED_NAMES, window.start, window.end):
                new = [result for result in results if frozenset(result.metric.items()) not in earlier]
                fetched.update(frozenset(result.metric.items()) for result in new)
                # A pod in a crash loop is remembered for as long as Kubernetes reports it.
                for pod in {_replicas_name(result.metric) for result in new} & self._pods.keys():
                    self._pods[pod] = max(window.end, self._pods[pod])
                yield self._parsed(new, first), False

    def _samples(
        self, selector: Selector, names: list[str], start: int, end: int
    ) -> Iterator[tuple[int, list[AnswerSeries]]]:
        pieces = self._in_pieces(start, end, lambda *span: self._queries.samples(selector, names, *span))
        return ((first, results) for first, _, results in pieces)

    def _parsed(self, results: list[AnswerSeries], start: int) -> Parsed:
        whole, parsed = Parsed(), Parsed()
        add_results(whole, results, [1] * len(results), self._source.path)
        parsed.notes, parsed.rejects = whole.notes, whole.rejects
        for table, frames in whole.frames.items():
            for rows in frames:
                # Prometheus 2 includes the range's start, which the span before already gave.
                parsed.add(table, rows if table == "series" else rows.filter(_AT.dt.epoch("ms") > start * 1000))
        return parsed

    def _forget_and_merge(self) -> None:
        """Neighbours are joined up to a window's width, so that frequent batches do not multiply the queries."""
        kept: list[_Window] = []
        for window in self._windows:
            if window.end <= self._now - (_LATEST_WARNED_S if window.is_open else LATEST_S):
                continue
            last = kept[-1] if kept else None
            is_next = last and (last.end, last.is_open) == (window.start, window.is_open)
            if last and is_next and window.end - last.start <= self._full_width_s:
                last.end, last.scrapes, last.samples = (
                    window.end, last.scrapes + window.scrapes, last.samples + window.samples,
                )  # fmt: skip
            else:
                kept.append(window)
        self._windows = kept

    def _save(self) -> None:
        self._source.state["windows"][self._server.selector] = [list(astuple(window)) for window in self._windows]


def _ends_early(samples: pl.DataFrame, end: int) -> bool:
    """Whether a series lacks its last scrapes. Remote write sends series in shards, of which one may lag."""
    seconds = _AT.dt.epoch("s")
    interval_s = (seconds.max() - seconds.min()) / (pl.len() - 1)
    ends = samples.group_by("series_id").agg(is_early=end - seconds.max() > 2 * interval_s)
    return bool(ends["is_early"].any())
