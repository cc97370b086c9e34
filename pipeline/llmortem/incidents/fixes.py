"""Did the fix work? After a rollout that follows an incident, watches for the same fault."""

from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass
from datetime import datetime, timedelta
from itertools import zip_longest
from typing import Literal, NamedTuple

import polars as pl

from llmortem.catalog import CAUSES
from llmortem.lake import tables as t
from llmortem.lake.days import days_between
from llmortem.lake.follow_up_tables import FIXES, INCIDENT_STATES
from llmortem.lake.store import Lake
from llmortem.settings import Thresholds

# A later rollout is hardly an answer to the incident.
_FIXED_WITHIN = timedelta(days=7)
_WATCHED_FOR = timedelta(days=14)
# A fix has held once a fault at its earlier rate would have stayed away so long in only this share of cases.
_BY_LUCK = 0.1
# Traffic is counted in stretches of this length, so that the pauses between requests count as served time.
_STRETCH = timedelta(minutes=10)


@dataclass(frozen=True)
class Fix:
    """A row of `fixes`."""

    incident_id: str
    problem_id: str
    deployment: str
    cause: str
    rollout_id: str
    rolled_out_at: datetime
    changes: str | None
    outcome: Literal["held", "too_early", "came_back"]
    served_s: float
    expected: float
    came_back_at: datetime | None


class _Group(NamedTuple):
    group_id: str
    problem_id: str
    deployment: str
    cause: str
    started_at: datetime
    ended_at: datetime
    occurrences: int
    affected_requests: int | None


class _Rollout(NamedTuple):
    rollout_id: str
    deployment: str
    started_at: datetime
    ended_at: datetime
    changes: str | None


def read_fixes(lake: Lake) -> list[Fix]:
    return [Fix(**row) for row in lake.read(FIXES).iter_rows(named=True)]


def watch_fixes(
    lake: Lake, groups: pl.DataFrame, thresholds: Thresholds, changed_days: Collection[str]
) -> pl.DataFrame:
    """`groups` has a row for each group of incidents, in order of time."""
    rollouts = [_Rollout(*row) for row in lake.read(t.ROLLOUTS).sort("started_at").select(_Rollout._fields).rows()]
    if not rollouts:
        return FIXES.frame()
    watch = _Watch(lake, rollouts, timedelta(seconds=thresholds.merge_gap_s), changed_days)
    problems = groups.filter("is_dated").select(_Group._fields).partition_by("problem_id")
    return FIXES.frame([asdict(fix) for rows in problems for fix in watch.of([_Group(*row) for row in rows.rows()])])


def _is_crash(group: _Group) -> bool:
    return group.cause in CAUSES and CAUSES[group.cause].takes_server_down


def _outlasts(group: _Group, rollout: _Rollout) -> bool:
    """Requests that the old replicas had begun may fail, and their queue may drain, after the new ones are up."""
    is_crash = _is_crash(group)
    never_served = is_crash and rollout.ended_at == rollout.started_at
    return group.ended_at > rollout.ended_at + timedelta(minutes=0 if never_served else 1 if is_crash else 5)


class _Watch:
    def __init__(
        self, lake: Lake, rollouts: list[_Rollout], merge_gap: timedelta, changed_days: Collection[str]
    ) -> None:
        self._changed_days = set(changed_days)
        self._lake, self._rollouts, self._merge_gap = lake, rollouts, merge_gap
        self._known = {(fix.incident_id, fix.rollout_id, fix.came_back_at): fix for fix in read_fixes(lake)}
        self._first_data = dict(lake.read(t.SOURCES).group_by("deployment").agg(pl.min("first_at")).iter_rows())
        states = lake.read(INCIDENT_STATES).select("incident_id", "data_until")
        self._judged_until: dict[str, datetime | None] = dict(states.iter_rows())

    def of(self, problem: list[_Group]) -> Iterator[Fix]:
        for number, (group, following) in enumerate(zip_longest(problem, problem[1:]), 1):
            if rollout := self._rollout_after(group, following):
                came_back_at = group.ended_at if _outlasts(group, rollout) else following and following.started_at
                yield self._judge(problem[:number], rollout, came_back_at)

    def _rollout_after(self, group: _Group, following: _Group | None) -> _Rollout | None:
        """The first that came after its last sign or else the last during it, and one with visible changes first."""
        until = group.ended_at + _FIXED_WITHIN
        until = min(until, following.started_at) if following else until
        between = [
            one
            for one in self._rollouts
            if one.deployment == group.deployment and group.started_at < one.started_at <= until
        ]
        later = [one for one in between if not _outlasts(group, one)]
        return min(later or between[-1:], key=lambda one: one.changes is None, default=None)

    def _judge(self, earlier: list[_Group], rollout: _Rollout, came_back_at: datetime | None) -> Fix:
        group, until = earlier[-1], came_back_at or rollout.ended_at + _WATCHED_FOR
        known = self._known.get((group.group_id, rollout.rollout_id, came_back_at))
        watched = rollout.ended_at, min(until, rollout.ended_at + _WATCHED_FOR)
        is_over = (self._judged_until.get(group.group_id) or rollout.ended_at) > until + timedelta(days=1)
        is_settled = is_over and self._changed_days.isdisjoint(days_between(*watched))
        served_s = known.served_s if known and is_settled else self._served_s(group.deployment, *watched)
        strikes, watched_s = self._earlier_rate(earlier, rollout)
        # The chance of no strike, where the rate itself is known only from those few.
        luck = (watched_s / (watched_s + served_s)) ** strikes
        return Fix(
            group.group_id, group.problem_id, group.deployment, group.cause, rollout.rollout_id, rollout.ended_at,
            rollout.changes, "came_back" if came_back_at else "held" if luck <= _BY_LUCK else "too_early",
            served_s, round(strikes * served_s / watched_s, 1), came_back_at,
        )  # fmt: skip

    def _earlier_rate(self, earlier: list[_Group], rollout: _Rollout) -> tuple[int, float]:
        """How often the fault struck, and in how long."""
        strikes = sum(self._strikes(group, rollout) for group in earlier)
        first = earlier[0].started_at
        since = first if strikes > 1 else max(self._first_data.get(rollout.deployment, first), first - _WATCHED_FOR)
        return max(strikes - 1, 1), max(rollout.started_at - since, _STRETCH).total_seconds()

    def _strikes(self, group: _Group, rollout: _Rollout) -> int:
        """An incident without a pause had a sign in each `merge_gap` of it. A crash lasts as long as the outage."""
        if group.occurrences > 1 or _is_crash(group):
            return group.occurrences
        stretches = (min(group.ended_at, rollout.started_at) - group.started_at) // self._merge_gap
        return max(min(stretches, group.affected_requests or stretches), 1)

    def _served_s(self, deployment: str, since: datetime, until: datetime) -> float:
        at, is_busy = pl.col("started_at"), (pl.col("requests") > 0) | (pl.col("output_tokens") > 0)
        steps = self._lake.scan(t.SIGNALS, days_between(since, until), published=True)
        busy = steps.filter(is_busy, at.is_between(since, until), deployment=deployment)
        stretches, last = busy.select(at.dt.truncate(_STRETCH).n_unique().alias("n"), at.max()).collect().row(0)
        return float(min(stretches * _STRETCH, last - since).total_seconds()) if last else 0.0
