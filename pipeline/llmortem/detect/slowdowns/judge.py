"""Decides whether a slow stretch is news, and describes it if so."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from llmortem.catalog.settings_diff import changed_settings
from llmortem.detect.slowdowns import wording
from llmortem.detect.slowdowns.causes import NamedCause, name_cause
from llmortem.detect.slowdowns.comparison import Basis, Runs, SlowPeriod
from llmortem.detect.slowdowns.model import Slowdown
from llmortem.detect.slowdowns.scan import FEWEST_REQUESTS, SHORTEST_BASELINE, WatchedLatency, measures_of
from llmortem.detect.slowdowns.steps import DAY_S, HOUR_S, STEP_S, FigureChange, Steps
from llmortem.settings import Thresholds
from llmortem.text.words import sentence

EXPLAINED_S = HOUR_S
"""The cause is named from a slowdown's first hour, so that later data cannot change it, or the incident's id."""
BURST_S = 600
"""The longest spike that is kept out of a baseline."""
# With this much healthy traffic to compare with, the baseline is the service's normal, and not the start of a test.
_ESTABLISHED_S = HOUR_S
# A blip must be this share of the traffic before it, up to a limit, to be news: a long record holds many blips.
_NEWS_SHARE, _NEWS_S, _WORK_NEWS_S = 1 / 10, 300, 420
_MOST_COUNTED_RATIO = 4
# The standard errors that are enough when another signal bears the slowdown out.
_SUPPORTED_Z = 1.5
# The more stretches of this length there have been, the more extreme the worst of them is by chance alone.
_Z_PER_LOG_TRIAL = 0.4
_SLOW_BLOCK_SHARE = 0.6
_TRIMMED_READINGS = 9
# A baseline of fewer requests may hold only short ones by chance, so a slowdown against it needs a reason.
_FEWEST_FOR_VAGUE = 30
# Sizes have a long tail, so a few large requests can by chance nearly double the mean of a small sample.
_FEWEST_FOR_SIZES, _BEYOND_CHANCE = 30, 2
_SAME_RATE = 1.25

TopCaller = Callable[[list[str], tuple[int, int], tuple[int, int]], tuple[str, str] | None]
"""From servers, a baseline and a slow period, to the caller whose traffic grew and a sentence on it."""


def is_blip(ratio: float, lasted_s: float, earlier_s: float) -> bool:
    """Whether it added too little time to be news, after this much traffic."""
    return (min(ratio, _MOST_COUNTED_RATIO) - 1) * lasted_s < min(earlier_s * _NEWS_SHARE, _NEWS_S)


@dataclass(frozen=True)
class Judge:
    """What is known about one deployment on one day."""

    deployment: str
    steps: Steps
    """The day's steps, after those of the last hours before it."""
    day_start: int
    history: Steps
    """The healthy hours of earlier days."""
    runs: Runs
    thresholds: Thresholds
    top_caller: TopCaller

    @cached_property
    def busy(self) -> Steps:
        return self.steps if self.steps.is_busy.all() else self.steps[self.steps.is_busy]

    @cached_property
    def by_server(self) -> dict[str, Steps]:
        return self.busy.by_server()

    @cached_property
    def measures(self) -> list[WatchedLatency]:
        return measures_of(self.busy, self.thresholds)

    @cached_property
    def history_s(self) -> int:
        return len(np.unique(self.history.at)) * HOUR_S

    def compare(self, basis: Basis, before: Steps, during: Steps) -> SlowPeriod:
        during = during.between(0, during.at[0] + EXPLAINED_S)
        # The first and the last reading are part healthy and part slow.
        edge_s = max(float(np.median(during.resolution_s)), STEP_S)
        if len(np.unique(during.at)) * STEP_S >= _TRIMMED_READINGS * edge_s:
            during = during.between(during.at[0] + edge_s, during.at[-1] + STEP_S - edge_s)
        before, during = (self._without_spikes(steps) for steps in (before, during))

        # A replica that is still starting takes no share.
        serving = {server for server, steps in self.by_server.items() if steps.at[0] <= during.at[-1]}
        siblings = sorted(serving - {*during.servers, ""})

        def others(steps: Steps) -> Steps:
            rows = self.steps.between(steps.at[0], steps.at[-1] + STEP_S)
            return rows.on(siblings)

        recent = self.history.between(self.day_start - 2 * DAY_S, math.inf)
        return SlowPeriod(basis, before, during, others(during), others(before), recent, self.runs, changed_settings)

    def _without_spikes(self, steps: Steps) -> Steps:
        """One burst can double the mean of an hour, and would then pass for the hour's cause or hide it."""
        if len(np.unique(steps.at)) * STEP_S < 3 * BURST_S or not steps.has(self.measures[0].figure):
            return steps
        blocks = steps.blocks()
        sums, counts = steps.by_block(self.measures[0].figure, blocks)
        levels = sums / np.where(counts > 0, counts, np.nan)
        highest = max(np.nanmedian(levels) * self.thresholds.slowdown_load_ratio, np.nanquantile(levels, 0.8))
        return steps[~(levels > highest)[blocks]]

    def _harm(self, seen: SlowPeriod) -> FigureChange | None:
        """The first measure that is worse by a margin that matters, for most of the time and beyond doubt."""
        worse = []
        for measure in self.measures:
            found = seen.change(measure.figure)
            if found.after >= measure.limit(found.before) and found.z >= _SUPPORTED_Z:
                sums, counts = seen.during.by_block(measure.figure, seen.during.blocks(8, least_s=2 * STEP_S))
                is_slow = sums > counts * found.before * math.sqrt(measure.ratio)
                if is_slow[counts > 0].mean() >= _SLOW_BLOCK_SHARE:
                    worse.append(found)
        clear = [found for found in worse if found.z >= self.thresholds.slowdown_min_z]
        return next(iter(clear or worse), None)

    def judge(self, seen: SlowPeriod, whole: Steps, earlier_s: float) -> Slowdown | None:
        harm, limits = self._harm(seen), self.thresholds
        if harm is None or 0 < seen.during.requests() < FEWEST_REQUESTS:
            return None
        lasted_s = len(np.unique(whole.at)) * STEP_S
        if is_blip(harm.ratio, lasted_s, earlier_s) or self._is_warm_up(whole):
            return None
        verdict = name_cause(seen)
        is_borne_out = verdict.has_direct_sign and not 1 < verdict.effect < limits.slowdown_load_ratio
        trials = max(min(earlier_s, DAY_S) / lasted_s, 1)
        # More traffic makes a slowdown more plausible, but a server may well keep up with it.
        least_z = limits.slowdown_min_z - (1 if verdict.rule == "rate" and verdict.effect >= 2 else 0)
        if harm.z < (_SUPPORTED_Z if is_borne_out else least_z) + _Z_PER_LOG_TRIAL * math.log(trials):
            return None
        if verdict.comes_with_load and self._is_usual_load(seen, harm, verdict, lasted_s, earlier_s):
            return None
        return self._described(seen, verdict, harm, is_established=earlier_s >= _ESTABLISHED_S)

    def _is_usual_load(
        self, seen: SlowPeriod, harm: FigureChange, verdict: NamedCause, lasted_s: float, earlier_s: float
    ) -> bool:
        """Latency rises and falls with the work in any healthy service."""
        limits = self.thresholds
        worst = max(np.nan_to_num(seen.change(measure.figure).ratio / measure.ratio) for measure in self.measures)
        if worst * limits.slowdown_ratio < limits.slowdown_load_ratio or lasted_s < min(
            earlier_s * _NEWS_SHARE, _WORK_NEWS_S
        ):
            return True
        if verdict.is_vague and 0 < seen.before.requests() < _FEWEST_FOR_VAGUE:
            return True
        if verdict.is_about_sizes and 0 < seen.during.requests() < _FEWEST_FOR_SIZES and harm.ratio < _BEYOND_CHANCE:
            return True
        if seen.basis == "siblings":
            # Replicas that have always had different work, such as prefill and decode servers, are no baseline.
            return True
        if seen.basis == "days" and verdict.is_about_sizes:
            return lasted_s < DAY_S / 2 and self._is_daily(seen, harm, verdict)
        # Until a whole week has been seen, the earlier days may all be a weekend.
        is_first_week = seen.basis == "days" and self.day_start - self.history.at[0] <= 6 * DAY_S
        return bool(is_first_week) or self._is_daily(seen, harm, verdict)

    def _is_warm_up(self, during: Steps) -> bool:
        """Slow from a process's first requests, and over within minutes while that process goes on serving."""
        if (during.uptime_s <= self.thresholds.warm_up_s).mean() < 0.5:
            return False
        is_from_start = during.uptime_s.min() <= 3 * STEP_S
        after = self.busy.between(during.at[-1] + STEP_S, math.inf)
        has_recovered = np.isin(after.run, during.run).sum() >= SHORTEST_BASELINE
        return bool(
            is_from_start and (has_recovered or during.uptime_s.max() < 2 * self.thresholds.slowdown_min_s - STEP_S)
        )

    def same_hours(self, at: int, reach_s: int) -> Steps:
        apart = (self.history.at + HOUR_S // 2 - at + DAY_S // 2) % DAY_S - DAY_S // 2
        return self.history[np.abs(apart) <= reach_s]

    def _is_daily(self, seen: SlowPeriod, harm: FigureChange, verdict: NamedCause) -> bool:
        """Whether the busier earlier days were about as slow around this time, or had the same rise in traffic."""
        during = seen.during
        hours = self.same_hours(int(during.at[0] + during.at[-1]) // 2, 3 * HOUR_S // 2)
        days_ago = np.round((during.at[0] - hours.at) / DAY_S)

        def usual(figure: Callable[[Steps], float]) -> float:
            days = (hours[days_ago == day] for day in np.unique(days_ago))
            peaks = [max(np.nan_to_num(figure(day[day.at == at])) for at in np.unique(day.at)) for day in days]
            return float(np.quantile(peaks, 0.75, method="higher")) if peaks else 0

        if harm.after < usual(lambda hour: hour.mean(harm.figure)) * self.thresholds.slowdown_load_ratio:
            return True
        if verdict.rule != "rate":
            return False
        # An autoscaler meets the same peak a little earlier or later each day, so its latency varies more than it does.
        before, rate = (steps.requests() / len(np.unique(steps.at)) / STEP_S for steps in (seen.before, during))
        return _SAME_RATE * before < rate < _SAME_RATE * usual(lambda hour: hour.requests() / HOUR_S)

    def _described(
        self, seen: SlowPeriod, verdict: NamedCause, harm: FigureChange, *, is_established: bool
    ) -> Slowdown:
        harmed, cause = wording.harm_clause(seen, harm), wording.cause_clause(seen, verdict)
        cause += wording.crowd_clause(seen, verdict)
        evidence = list(wording.evidence(seen, verdict, harm))
        parameters = {"servers": ", ".join(seen.during.servers), "changes": wording.settings_clause(seen)}
        if verdict.comes_with_load and seen.basis == "earlier":
            before, during = ((int(steps.at[0]), int(steps.at[-1]) + STEP_S) for steps in (seen.before, seen.during))
            if caller := self.top_caller(seen.during.servers, before, during):
                parameters["caller"], cause = caller[0], f"{cause}. {caller[1].removesuffix('.')}"
                evidence.insert(1, ("for", caller[1]))
        return Slowdown(
            deployment=self.deployment,
            cause=verdict.cause,
            rule=verdict.rule,
            confidence=verdict.confidence,
            summary=f"{harmed}. {sentence(cause)}.",
            statement=f"{sentence(harmed)}.",
            evidence=evidence,
            parameters=parameters,
            latency_figure=seen.latency.figure if seen.latency.is_known else None,
            baseline_latency_s=seen.latency.before if seen.latency.is_known else None,
            is_after_restart=seen.is_after_restart,
            is_vague=verdict.is_vague,
            comes_with_load=verdict.comes_with_load,
            has_direct_sign=verdict.has_direct_sign,
            queue_role=verdict.role_beside_queues(seen, has_long_baseline=is_established),
        )
