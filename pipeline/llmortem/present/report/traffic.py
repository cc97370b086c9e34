"""Success rates, objectives and the error budget."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Literal

from llmortem.present.report.latency import Latency
from llmortem.present.report.model import Objective, Reliability, Step, Traffic
from llmortem.present.report.scope import Row, Scope

_KEYS = {"step", "server", "deployment"}


class Tally:
    """Request counts for each server and step. Step -1 is the previous period."""

    def __init__(self, scope: Scope, latency: Latency) -> None:
        self._scope, self._latency = scope, latency
        rows = scope.rows("traffic")
        self.current = [row for row in rows if row["step"] >= 0]
        self.previous = [row for row in rows if row["step"] < 0]
        periods = {True: scope.period.span, False: scope.period.previous}
        self._budgets = {now: scope.rows("budget", is_current=now, **span._asdict()) for now, span in periods.items()}

    def steps(self) -> list[Step]:
        by_step = defaultdict(list)
        for row in self.current:
            by_step[row["step"]].append(row)
        totals = {step: traffic_of(rows) for step, rows in sorted(by_step.items())}
        return [
            Step(self._scope.start_of(step), total.requests, total.success_rate, total.http_success_rate)
            for step, total in totals.items()
        ]

    def deployments(self, *, is_current: bool) -> set[str]:
        return {row["deployment"] for row in self._budgets[is_current]}

    def reliability(self, deployment: str | None = None, *, is_current: bool = True) -> Reliability:
        """Of one deployment, or of all together."""
        rows, budgets = (
            [row for row in all_rows if deployment in (None, row["deployment"])]
            for all_rows in (self.current if is_current else self.previous, self._budgets[is_current])
        )
        traffic, wanted = traffic_of(rows), self._scope.settings.objectives.of(deployment)
        spending, counted, missed = (
            sum(row[f"{name}_requests"] for row in budgets) for name in ("spending", "counted", "missed")
        )
        spent, is_judged = _spent(spending, counted, wanted.success_rate), traffic.success_rate is not None
        objectives = [Objective("success_rate", wanted.success_rate, None, traffic.success_rate, spent, not is_judged)]
        for name in ("ttft_s", "latency_s"):
            if limit_s := getattr(wanted, name):
                buckets = self._latency.over_limit(name.removesuffix("_s"), deployment, is_current=is_current)
                traced = _sum(
                    row
                    for row in rows
                    if not self._latency.uses_histograms(
                        name.removesuffix("_s"), row["deployment"], is_current=is_current
                    )
                )
                objectives.append(_time_objective(name, wanted.latency_share, limit_s, traced, buckets))
        means = self._latency.means(deployment, is_current=is_current)
        return Reliability(
            traffic=traffic,
            outage_s=sum(row["outage_s"] for row in budgets),
            missed_requests=missed,
            objectives=objectives,
            ttft=self._latency.percentiles("ttft", deployment, is_current=is_current),
            latency=self._latency.percentiles("latency", deployment, is_current=is_current),
            mean_latency_s=means.get("latency_s"),
            time_per_token_s=means.get("token_s"),
        )


def _time_objective(
    name: Literal["ttft_s", "latency_s"], target: float, limit_s: float, traced: Counter[str], buckets: Row | None
) -> Objective:
    slow, timed = traced[f"over_{name}"], traced[f"with_{name}"]
    if not buckets:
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
