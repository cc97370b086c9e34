"""Fetches raw samples from Prometheus, Mimir, Thanos or VictoriaMetrics, a window at a time."""

from collections.abc import Iterator
from typing import Any

from llmortem.errors import LlmortemError
from llmortem.ingest.periods import Fetched
from llmortem.ingest.query_api import QueryApi, TooLargeError, TooSlowError, any_of, raise_if_too_large
from llmortem.lake.manifest import Source
from llmortem.readers.metrics.api import read_query_result
from llmortem.settings import Prometheus

# A sample is stamped when its scrape begins, and stored when it ends.
SETTLE_S = 60
# The server should give up before the client does, and not go on with a query that nobody waits for.
_QUERY_TIMEOUT = "100s"
# Each timeout costs minutes. A server that cannot answer for this much time is unwell, not overasked.
_SHORTEST_SLOW_WINDOW_S = 120
# A store that stays down for longer may never come back, and its windows cannot all be fetched for ever.
REFETCH_S = 6 * 3600
_NAMES_PER_QUERY = 50
_GPU_SERIES = (
    "DCGM_FI_DEV_(SM_CLOCK|MEM_CLOCK|GPU_TEMP|GPU_UTIL|POWER_USAGE|XID_ERRORS|CLOCKS_EVENT_REASONS"
    "|CLOCK_THROTTLE_REASONS|POWER_VIOLATION|THERMAL_VIOLATION)"
    "|DCGM_EXP_(XID_ERRORS|CLOCK_EVENTS)_COUNT|DCGM_FI_PROF_(PIPE_TENSOR|DRAM)_ACTIVE"
)
_CONTAINER_SERIES = (
    "container_cpu_cfs_(periods|throttled_periods|throttled_seconds)_total|kube_pod_(info|status_ready)"
    "|kube_pod_container_status_(restarts_total|waiting_reason|last_terminated_(reason|exitcode|timestamp))"
)


class PrometheusFetcher:
    reader, format = "prometheus", "prometheus server"

    def __init__(self, server: Prometheus, api: QueryApi, source: Source, now: int) -> None:
        self._server, self._api, self._source, self._now = server, api, source, now
        self._width_s = max(int(server.window_minutes * 60), 1)
        self._partial_since: int = source.state.pop("partial_since", now)
        self.until = now - SETTLE_S

    def fetch(self, start: int, until: int) -> Iterator[Fetched]:
        while start < until:
            end = min(start + self._width_s, until)
            try:
                answer = self._window(start, end)
            except TooLargeError as error:
                if end - start <= (_SHORTEST_SLOW_WINDOW_S if isinstance(error, TooSlowError) else 1):
                    raise LlmortemError(
                        f"even a query for {end - start} s failed: {error}. Narrow `selector`."
                    ) from None
                self._width_s = (end - start) // 2
                continue
            # A query for raw samples draws a warning only when a store behind the server failed.
            if answer["warnings"]:
                self._source.state["partial_since"] = self._partial_since
            is_final = not answer["warnings"] or self._now - self._partial_since > REFETCH_S
            yield Fetched(start, end, read_query_result(answer, 1, self._source.path), is_final)
            start = end

    def _window(self, start: int, end: int) -> dict[str, Any]:
        """One answer, with the series of `selector` and those related to them."""
        found: dict[object, dict[str, Any]] = {}
        warnings: list[str] = []

        def ask(selector: str) -> None:
            # A range selector gives the samples as they were scraped, where query_range would resample them.
            query = f"{selector}[{end - start}s]"
            answer = self._api.get("/api/v1/query", query=query, time=end, timeout=_QUERY_TIMEOUT)
            for warning in map(str, answer.get("warnings") or []):
                # Thanos reports a store's limit as a warning, beside what the other stores gave.
                if "limit" in warning:
                    raise_if_too_large(warning)
                warnings.append(warning)
            if answer.get("isPartial"):
                warnings.append("the answer is partial; samples are missing.")
            for series in answer["data"]["result"]:
                # Prometheus 2 includes the window's start, which the window before already gave.
                series["values"] = [point for point in series.get("values", []) if point[0] > start]
                found[frozenset(series["metric"].items())] = series

        ask(self._server.selector)
        if self._server.related_series:
            for selector in _related_selectors([series["metric"] for series in found.values()]):
                ask(selector)
        return {"data": {"resultType": "matrix", "result": list(found.values())}, "warnings": warnings}


def _related_selectors(engine_series: list[dict[str, str]]) -> Iterator[str]:
    """Start times, GPU and container series of these servers alone. A whole cluster's would be mostly of others."""
    # Where a collector or Ray's agent passes the series on, `instance` is that process and not the engine.
    direct = [s for s in engine_series if "exported_instance" not in s and not s.get("__name__", "").startswith("ray_")]
    instances = {labels.get("instance") for labels in direct}
    pods = {
        labels.get("exported_pod") or labels.get("pod") or labels.get("kubernetes_pod_name") for labels in engine_series
    }
    hosts = {labels.get("instance", "").rpartition(":")[0] for labels in engine_series if "pod" not in labels}
    for names, label, values, suffix in (
        ("process_start_time_seconds", "instance", instances, ""),
        (f"{_GPU_SERIES}|{_CONTAINER_SERIES}", "pod", pods, ""),
        (f"{_GPU_SERIES}|{_CONTAINER_SERIES}", "exported_pod", pods, ""),
        (_GPU_SERIES, "instance", hosts, ":[0-9]+"),
    ):
        listed = sorted(filter(None, values))
        for first in range(0, len(listed), _NAMES_PER_QUERY):
            yield f'{{__name__=~"{names}",{label}=~{any_of(listed[first : first + _NAMES_PER_QUERY], suffix)}}}'
