"""Capacity: each deployment's busiest hour, against what it has been seen to sustain, and from week to week."""

from datetime import timedelta
from itertools import groupby

from llmortem.catalog import CAUSES
from llmortem.present.report.model import Load, WeeklyPeak
from llmortem.present.report.period import week_of
from llmortem.present.report.scope import Row, Scope

_HISTORY = timedelta(weeks=8)


def deployment_loads(scope: Scope) -> list[Load]:
    span, zone = scope.period.span, scope.period.zone
    since = min(span.since, span.until - _HISTORY)
    rows = scope.rows("hourly_load", since=since, slow_causes=CAUSES.having("slows_requests"))
    loads = []
    for deployment, grouped in groupby(rows, lambda row: row["deployment"]):
        hours = list(grouped)
        if not (in_period := [hour for hour in hours if hour["hour_at"] + timedelta(minutes=10) >= span.since]):
            continue
        busiest = max(in_period, key=_tokens_per_s)
        calm = [rate for hour in hours if (rate := hour["calm_tokens_per_replica_s"])]
        slow_rate = max(hour["slow_tokens_per_replica_s"] or 0 for hour in hours)
        weeks = groupby(hours, lambda hour: week_of(hour["hour_at"], zone))
        loads.append(
            Load(
                deployment=deployment,
                busiest_at=busiest["hour_at"],
                replicas=busiest["replicas"],
                requests_per_s=busiest["requests_per_s"],
                tokens_per_s=busiest["tokens_per_s"],
                sustained_tokens_per_s=max(calm) * busiest["replicas"] if calm else None,
                is_limit_seen=slow_rate > max(calm, default=0) or any(hour["has_queue"] for hour in hours),
                weeks=[WeeklyPeak(week, max(map(_tokens_per_s, of_week))) for week, of_week in weeks],
            )
        )
    return loads


def _tokens_per_s(hour: Row) -> float:
    return float(hour["tokens_per_s"])
