"""Each deployment's own period: its objectives, what spent its budget, and whether it fell silent."""

from datetime import timedelta

from llmortem.present.report.causes import Failures
from llmortem.present.report.model import DeploymentPeriod
from llmortem.present.report.scope import Row, Scope
from llmortem.present.report.traffic import Tally

_SILENT_AFTER = timedelta(hours=3)
# Sources count a few requests differently at their edges. One that counts this many times more has seen others.
_COUNTS_MORE = 1.1


def deployment_periods(
    scope: Scope, tally: Tally, failures: Failures, extents: list[Row], logged: int
) -> list[DeploymentPeriod]:
    """The worst first. `extents` are the rows of deployments.sql, and `logged` counts all access lines."""
    served = {row["deployment"]: row for row in extents if row["is_current"]}
    last = {row["deployment"]: row for row in scope.rows("last_records")}
    data_end = min(
        max((row["last_at"] for row in last.values()), default=scope.period.span.since), scope.period.span.until
    )
    silent = {
        name: row["last_at"]
        for name, row in last.items()
        if not row["is_stopped"] and data_end - row["last_at"] > _SILENT_AFTER and data_end > scope.period.span.since
    }
    names = {*tally.deployments(is_current=True), *served, *silent, *(one.deployment for one in failures.episodes)}
    periods = []
    for name in sorted(names):
        current, own = tally.reliability(name), served.get(name, {})
        counted, has_past = current.traffic.requests, name in tally.deployments(is_current=False)
        seen = max(own.get("requests", 0), logged if len(names) == 1 else 0)
        periods.append(
            DeploymentPeriod(
                deployment=name,
                requests=seen if seen > _COUNTS_MORE * counted else counted,
                replicas=own.get("replicas") or None,
                current=current,
                previous=tally.reliability(name, is_current=False) if has_past else None,
                spent_by=failures.spending(name),
                silent_since=silent.get(name),
            )
        )
    return sorted(periods, key=lambda period: -max(one.budget_spent or 0 for one in period.current.objectives))
