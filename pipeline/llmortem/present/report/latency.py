"""How long requests took: from traces, else from the servers' histograms, else as a mean from their gauges."""

from collections import defaultdict
from datetime import timedelta
from statistics import fmean, median

from llmortem.catalog import CAUSES
from llmortem.present.report.model import ChartSeries, FleetOverview, LatencyStep, Percentiles, Point
from llmortem.present.report.scope import Row, Scope

# A mean over fewer requests says more about those requests than about the replica.
_FEWEST_PER_CELL = 5


class Latency:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        estimated = scope.rows("histogram_timings") if scope.rows("traced_timings") else []
        self._from_histograms = {(row["measure"], row["deployment"], row["is_current"]) for row in estimated}
        self._percentiles = {
            (row["measure"], row["is_current"], row["deployment"], row["server"], row["step"]): row
            for row in scope.rows("percentiles")
        }
        self._over_limit = scope.rows("over_limit")
        self._means = scope.rows("means")

    def percentiles(
        self,
        measure: str,
        deployment: str | None = None,
        server: str | None = None,
        step: int | None = None,
        *,
        is_current: bool = True,
    ) -> Percentiles | None:
        """`measure` is `ttft` or `latency`."""
        row = self._percentiles.get((measure, is_current, deployment, server, step))
        return Percentiles(row["p50_s"], row["p95_s"], row["p99_s"], row["source"]) if row else None

    def uses_histograms(self, measure: str, deployment: str, *, is_current: bool) -> bool:
        return (measure, deployment, is_current) in self._from_histograms

    def over_limit(self, measure: str, deployment: str | None, *, is_current: bool) -> Row | None:
        """What the histograms say of the objective: `timed`, and of those the `fewest`, `most` and `estimate` over."""
        rows = [row for row in self._over_limit if (row["measure"], row["is_current"]) == (measure, is_current)]
        rows = [row for row in rows if deployment in (None, row["deployment"])]
        return {key: sum(row[key] for row in rows) for key in ("timed", "fewest", "most", "estimate")} if rows else None

    def means(self, deployment: str | None, *, is_current: bool) -> Row:
        totals = (row for row in self._means if row["step"] is None and row["is_current"] == is_current)
        return next((row for row in totals if row["deployment"] == deployment), {})

    def steps(self) -> list[LatencyStep]:
        means = {row["step"]: row for row in self._means if row["deployment"] is None}
        timed = {key[-1]: row["requests"] for key, row in self._percentiles.items() if key[0] == "latency"}
        steps = sorted(step for step in means.keys() | timed.keys() if step is not None and step >= 0)
        return [
            LatencyStep(
                started_at=self._scope.start_of(step),
                requests=round(timed.get(step) or means.get(step, {}).get("requests") or 0),
                ttft=self.percentiles("ttft", step=step),
                latency=self.percentiles("latency", step=step),
                mean_latency_s=means.get(step, {}).get("latency_s"),
            )
            for step in steps
        ]

    def fleets(self) -> list[FleetOverview]:
        """The deployments that had several replicas."""
        points: dict[str, dict[str, list[Point]]] = defaultdict(lambda: defaultdict(list))
        for row in self._means:
            if row["is_current"] and row["server"] and row["latency_s"] and (row["requests"] or 0) >= _FEWEST_PER_CELL:
                point = Point(self._scope.start_of(row["step"]), row["latency_s"])
                points[row["deployment"]][row["server"]].append(point)
        return [
            FleetOverview(
                deployment,
                self._usual_s(deployment, [point for cells in replicas.values() for point in cells]),
                [ChartSeries(server, cells) for server, cells in replicas.items()],
            )
            for deployment, replicas in sorted(points.items())
            if len(replicas) > 1
        ]

    def _usual_s(self, deployment: str, points: list[Point]) -> float:
        """A slowdown that fills most of the period must not pass for usual."""
        step = timedelta(seconds=self._scope.step_s)
        slow = [
            (row["started_at"] - step, row["ended_at"])
            for row in self._scope.incidents
            if row["deployment"] == deployment and CAUSES[row["cause"]].slows_requests
        ]
        starts = {point.started_at for point in points}
        calm = {at for at in starts if not any(since < at <= until for since, until in slow)} or starts
        usual_s = median(point.value for point in points if point.started_at in calm)
        earlier = [
            (row["latency_s"], row["requests"])
            for row in self._means
            if row["step"] == -1 and row["deployment"] == deployment and row["latency_s"] and row["requests"]
        ]
        return min(usual_s, fmean(*zip(*earlier, strict=True))) if earlier else usual_s
