"""Capacity: each deployment's busiest hour, how much more it could take, and when its growth would use that up."""

from datetime import datetime, timedelta
from itertools import groupby
from statistics import correlation, linear_regression

from llmortem.plan.outlook import outlook_of
from llmortem.plan.planner import Planner
from llmortem.present.report.model import Load, WeeklyPeak
from llmortem.present.report.period import week_of
from llmortem.present.report.scope import Row, Scope

_WEEK = timedelta(weeks=1)
_HISTORY, _FORESEEN = 8 * _WEEK, 52 * _WEEK
# A trend takes this many weekly peaks, which must rise this steadily.
_FEWEST_WEEKS, _STEADY = 3, 0.7


def deployment_loads(scope: Scope) -> list[Load]:
    span, zone = scope.period.span, scope.period.zone
    rows = scope.rows("hourly_load", since=min(span.since, span.until - _HISTORY))
    planner = Planner(scope.connection, scope.settings, scope.notes, zone)
    planned = planner.deployments(span) if rows else {}
    loads = []
    for deployment, grouped in groupby(rows, lambda row: row["deployment"]):
        hours = list(grouped)
        in_period = [hour for hour in hours if hour["hour_at"] + timedelta(minutes=10) >= span.since]
        if not in_period or deployment not in planned:
            continue
        served, is_split = planned[deployment]
        outlook = (
            None
            if is_split
            else outlook_of(planner.history(deployment, served), scope.settings.objectives.of(deployment))
        )
        peak_hour_at = outlook and outlook.headroom.peak_at.replace(minute=0)
        busiest = max(in_period, key=lambda hour: (hour["hour_at"] == peak_hour_at, _tokens_per_s(hour)))
        by_week = groupby(hours, lambda hour: week_of(hour["hour_at"], zone))
        peaks = {week: max(of_week, key=_tokens_per_s) for week, of_week in by_week}
        used_up_at = _used_up_at(list(peaks.values()), outlook.headroom.traffic.value or 0) if outlook else None
        loads.append(
            Load(
                deployment=deployment,
                busiest_at=busiest["hour_at"],
                replicas=busiest["replicas"],
                requests_per_s=busiest["requests_per_s"],
                tokens_per_s=busiest["tokens_per_s"],
                weeks=[WeeklyPeak(week, _tokens_per_s(hour)) for week, hour in peaks.items()],
                outlook=outlook,
                used_up_in=week_of(used_up_at, zone) if used_up_at else None,
            )
        )
    return loads


def _used_up_at(peaks: list[Row], most_traffic: float) -> datetime | None:
    """When a straight line through the weekly peaks reaches that multiple of the last. None if not within a year."""
    last_at: datetime = peaks[-1]["hour_at"]
    if most_traffic <= 1:
        return last_at
    weeks, rates = [(peak["hour_at"] - last_at) / _WEEK for peak in peaks], list(map(_tokens_per_s, peaks))
    if len(peaks) < _FEWEST_WEEKS or len(set(rates)) == 1 or correlation(weeks, rates) < _STEADY:
        return None
    slope, now = linear_regression(weeks, rates)
    weeks_left = max(most_traffic * rates[-1] - now, 0) / slope
    return last_at + weeks_left * _WEEK if weeks_left <= _FORESEEN / _WEEK else None


def _tokens_per_s(hour: Row) -> float:
    return float(hour["tokens_per_s"])
