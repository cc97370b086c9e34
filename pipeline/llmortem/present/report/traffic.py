"""Success rates, objectives and the error budget."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Literal

from llmortem.present.report.latency import Latency
from llmortem.present.report.model import Objective, Reliability, Step, Traffic
from llmortem.present.report.period import Span
from llmortem.present.report.scope import Row, Scope

_KEYS = {"step", "server", "deployment"}


class Tally:
    """Request counts for each server and step. Step -1 is the previous period."""

    def __init__(self, scope: Scope, latency: Latency) -> None:
        self._scope, self._latency = scope, latency
        rows = scope.rows("traffic")
        self.current = [row for row in rows if row["step"] >= 0]
        self.previous = [row for row in rows if row["step"] < 0]

    def steps(self) -> list[Step]:
        by_step = defaultdict(list)
        for row in self.current:
            by_step[row["step"]].append(row)
        totals = {step: traffic_of(rows) for step, rows in sorted(by_step.items())}
        return [
            Step(self._scope.start_of(step), total.requests, total.success_rate, total.http_success_rate)
            for step, total in totals.items()
        ]

    def reliability(self, span: Span, outages: dict[str, list[Span]]) -> Reliability:
        is_current = span == self._scope.period.span
        rows = self.current if is_current else self.previous
        traffic, wanted = traffic_of(rows), self._scope.settings.objectives
        is_judged = traffic.success_rate is not None
        missed = sum(
            self._missed(span, name, spans, _outcomes([row for row in rows if row["deployment"] == name], is_judged)[1])
            for name, spans in outages.items()
        )
        failed, counted = _outcomes(rows, is_judged)
        spent = _spent(failed + missed, counted + missed, wanted.success_rate)
        objectives = [Objective("success_rate", wanted.success_rate, None, traffic.success_rate, spent, not is_judged)]
        for name in ("ttft_s", "latency_s"):
            if limit_s := getattr(wanted, name):
                objectives.append(self._time_objective(name, limit_s, rows, is_current=is_current))
        means = self._latency.means(is_current=is_current)
        return Reliability(
            traffic=traffic,
            outage_s=sum(piece.seconds for spans in outages.values() for piece in spans),
            missed_requests=missed,
            objectives=objectives,
            ttft=self._latency.percentiles("ttft", is_current=is_current),
            latency=self._latency.percentiles("latency", is_current=is_current),
            mean_latency_s=means.get("latency_s"),
            time_per_token_s=means.get("token_s"),
        )

    def _time_objective(
        self, name: Literal["ttft_s", "latency_s"], limit_s: float, rows: list[Row], *, is_current: bool
    ) -> Objective:
        measure, target = name.removesuffix("_s"), self._scope.settings.objectives.latency_share
        traced = _sum(
            row for row in rows if not self._latency.uses_histograms(measure, row["deployment"], is_current=is_current)
        )
        slow, timed = traced[f"over_{name}"], traced[f"with_{name}"]
        if not (buckets := self._latency.over_limit(measure, is_current=is_current)):
            return Objective(name, target, limit_s, _rate(slow, timed), _spent(slow, timed, target))
        timed += buckets["timed"]
        fewest, estimate, most = (slow + buckets[key] for key in ("fewest", "estimate", "most"))
        return Objective(
            name=name,
            target=target,
            limit_s=limit_s,
            achieved=_rate(estimate, timed),
            budget_spent=_spent(fewest, timed, target),
            is_lower_bound=fewest < most,
            achieved_low=_rate(most, timed),
            achieved_high=_rate(fewest, timed),
        )

    def _missed(self, span: Span, deployment: str, outages: list[Span], requests: int) -> int:
        """The requests that would have come at the usual rate, in outages for which the traces do not speak."""
        if not outages or not requests:
            return 0
        rows = self._scope.rows(
            "outages",
            deployment=deployment,
            since=span.since,
            until=span.until,
            starts=[outage.since for outage in outages],
            ends=[outage.until for outage in outages],
        )
        serving_s = (rows[0]["data_s"] or 0) - sum(row["outage_s"] for row in rows)
        if serving_s <= 0:
            return 0
        per_s = max(0, requests - sum(row["recorded"] for row in rows)) / serving_s
        expected = ((per_s * row["outage_s"], row["recorded"]) for row in rows)
        return round(float(sum(usual - recorded for usual, recorded in expected if recorded < usual / 2)))


def traffic_of(rows: Iterable[Row]) -> Traffic:
    totals = _sum(rows)
    return Traffic(
        requests=totals["requests"],
        client_errors=totals["client_errors"],
        judged_requests=totals["judged"],
        failed_requests=totals["failed"],
        hidden_failures=totals["hidden_failures"],
        success_rate=_rate(totals["failed"], totals["judged"]),
        http_requests=totals["http_requests"],
        http_failures=totals["http_failures"],
        http_success_rate=_rate(totals["http_failures"], totals["http_requests"]),
    )


def _outcomes(rows: list[Row], is_judged: bool) -> tuple[int, int]:
    """The failed and the total requests that the budget rests on. Without answers, the failed are a lower bound."""
    totals = _sum(rows)
    if is_judged:
        return totals["failed"], totals["judged"]
    failed = max(totals["http_failures"], totals["known_failures"])
    return failed, max(failed, totals["requests"] - totals["client_errors"])


def _sum(rows: Iterable[Row]) -> Counter[str]:
    totals: Counter[str] = Counter()
    for row in rows:
        totals.update({name: count for name, count in row.items() if name not in _KEYS})
    return totals


def _rate(bad: float, total: float) -> float | None:
    return (total - bad) / total if total else None


def _spent(bad: float, total: float, target: float) -> float | None:
    # Rounded, so that exactly meeting an objective is not a miss by a binary fraction.
    return round(bad / total / (1 - target), 9) if total else None
