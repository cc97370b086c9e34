"""One deployment's slowdowns on one day. Each baseline is tried in turn, on the steps that no earlier one took."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import msgspec
import numpy as np

from llmortem.analysis.slowdowns import scan, wording
from llmortem.analysis.slowdowns.causes import Verdict, name_cause
from llmortem.analysis.slowdowns.comparison import Basis, Comparison, Runs
from llmortem.analysis.slowdowns.model import Hit, Slowdown
from llmortem.analysis.slowdowns.scan import Measure, Series
from llmortem.analysis.slowdowns.steps import STEP_S, Change, Mask, Steps
from llmortem.settings import Thresholds
from llmortem.words import duration, sentence

HOUR_S, DAY_S = 3600, 86_400
# The cause is named from a slowdown's first hour, so that later data cannot change it, or the incident's id.
_EXPLAINED_S = HOUR_S
# With this much healthy traffic to compare with, the baseline is the service's normal, and not the start of a test.
_ESTABLISHED_S = HOUR_S
# A blip must be this share of the traffic before it, up to a limit, to be news: a long record holds many blips.
_NEWS_SHARE, _NEWS_S, _WORK_NEWS_S = 1 / 10, 300, 420
_MOST_COUNTED_RATIO = 4
_SUPPORTED_Z = 1.5
# The more stretches of this length there have been, the more extreme the worst of them is by chance alone.
_Z_PER_LOG_TRIAL = 0.4
_SKIPPED_STEPS = 90
_SLOW_BLOCK_SHARE = 0.6
_DAYS_BLOCK_S, _SIBLING_BLOCK_S, _SIBLING_BLOCKS = 300, 30, 20
_TRIMMED_READINGS = 9
_FLEET_SHARE = 0.8
_BURST_S, _SPIKE_RATIO = 600, 1.3
_SAME_RATE = 1.25
_FEWEST_DRAFTS = 500

TopCaller = Callable[[list[str], tuple[int, int], tuple[int, int]], tuple[str, str] | None]
"""From servers, a baseline and a slow period, to the caller whose traffic grew and a sentence on it."""


def is_in(steps: Steps, hits: list[Hit]) -> Mask:
    found = np.zeros(len(steps), bool)
    for hit in hits:
        rows = slice(*np.searchsorted(steps.at, [hit.start, hit.end]))
        found[rows] |= (steps.server[rows] == hit.server) | (steps.server[rows] == "") | (hit.server == "")
    return found


@dataclass
class Search:
    deployment: str
    steps: Steps
    """The day's steps, after those of the last hours before it."""
    day_start: int
    history: Steps
    """The healthy hours of earlier days."""
    runs: Runs
    thresholds: Thresholds
    top_caller: TopCaller = lambda *_: None
    found: list[Slowdown] = field(default_factory=list)
    bursts: list[Hit] = field(default_factory=list)

    def run(self, yesterday: list[Slowdown]) -> list[Slowdown]:
        self._yesterday = yesterday
        self._busy = self.steps[self.steps.is_busy]
        if not len(self._busy.between(self.day_start, math.inf)):
            return [msgspec.structs.replace(slowdown, hits=[]) for slowdown in yesterday if slowdown.is_open]
        self._measures = scan.measures_of(self._busy, self.thresholds)
        for slowdown in yesterday:
            if slowdown.is_open and slowdown.slow_above:
                self._continue(slowdown)
        replicas = [server for server in self._busy.servers if server]
        self._against_earlier(self._untaken())
        for server in replicas if len(replicas) > 1 else []:
            self._against_earlier(self._untaken().on([server]))
        for server in replicas if len(replicas) > 1 else []:
            self._against_siblings(server)
        self._against_days()
        for slowdown in list(self.found):
            self._within(slowdown)
        for server in replicas:
            self._rejected_drafts(server)
        return self.found

    def _untaken(self) -> Steps:
        hits = [hit for slowdown in (*self._yesterday, *self.found) for hit in slowdown.hits]
        return self._busy[~is_in(self._busy, hits + self.bursts)]

    def _series(self, steps: Steps) -> Series:
        return Series.of(steps, [measure.figure for measure in self._measures])

    def _continue(self, slowdown: Slowdown) -> None:
        """A slowdown that lasted to the end of the day before is still held against the baseline that it began with."""
        steps = self._busy.between(self.day_start, math.inf)
        steps = steps if slowdown.is_fleet_wide else steps.on(slowdown.servers)
        if not len(steps):
            return
        series = Series.of(steps, list(slowdown.slow_above))
        if end := scan.end_of(series, slowdown.slow_above, 0, min(scan.LONGEST_RECOVERY, len(series.at))):
            during = steps.between(0, series.at[end - 1] + STEP_S)
            self._add(slowdown, during, is_open=end == len(series.at), is_continued=True)

    def _against_earlier(self, steps: Steps, inside: Slowdown | None = None) -> None:
        since = self.day_start - HOUR_S
        while len(steps) > scan.SHORTEST_BASELINE:
            series = self._series(steps)
            earliest = int(np.searchsorted(series.at, since))
            for alarm in scan.alarms(series, self._measures):
                if alarm[0] < earliest:
                    continue
                stretch = scan.stretch_around(series, self._measures, alarm, earliest)
                if slowdown := self._judge_stretch(steps, series, stretch, inside):
                    steps, since = steps[~is_in(steps, slowdown.hits)], int(series.at[stretch.start])
                    break
                if burst := self._burst(steps, series, stretch, alarm[2]):
                    self.bursts += burst
                    steps, since = steps[~is_in(steps, burst)], int(series.at[stretch.start])
                    break
                # Whatever else is no slowdown joins the baseline. Another may begin before it ends.
                earliest = max(min(stretch.end, stretch.start + _SKIPPED_STEPS), alarm[0] + 1)
            else:
                return

    def _burst(self, steps: Steps, series: Series, stretch: scan.Stretch, measure: Measure) -> list[Hit]:
        """A brief spike in a long record is no news, but in the baseline it would hide what follows."""
        length = stretch.end - stretch.start
        is_high = (
            series.level(measure.figure, stretch.start, stretch.end)
            >= _SPIKE_RATIO * stretch.slow_above[measure.figure]
        )
        if not (is_high and 0 < length * STEP_S <= min(_BURST_S, stretch.start * STEP_S / 4)):
            return []
        start, end = int(series.at[stretch.start]), int(series.at[stretch.end - 1]) + STEP_S
        return [Hit(server, start, end, 0, None) for server in steps.between(start, end).servers]

    def _judge_stretch(
        self, steps: Steps, series: Series, stretch: scan.Stretch, inside: Slowdown | None
    ) -> Slowdown | None:
        if stretch.end <= stretch.start or series.at[stretch.end - 1] < self.day_start:
            return None
        if (stretch.end - stretch.start) * STEP_S < self.thresholds.slowdown_min_s:
            return None
        start, end = int(series.at[stretch.start]), int(series.at[stretch.end - 1]) + STEP_S
        before = steps.between(series.at[max(stretch.start - scan.LONGEST_BASELINE, 0)], start)
        during = steps.between(start, end)
        first = during.between(start, start + _EXPLAINED_S)
        servers = self._slow_servers(before, first, list(stretch.slow_above))
        # A slowdown of a few replicas is timed better by their own series, which are searched next.
        if 2 * len(first.on(servers)) <= len(first):
            return None
        is_fleet_wide = len(first.on(servers)) >= _FLEET_SHARE * len(self._busy.between(start, first.at[-1] + STEP_S))
        if is_fleet_wide:
            during = during[~np.isin(during.server, sorted(set(first.servers) - set(servers)))]
        else:
            during = during.on(servers)
            before = before.on(servers) if len(before.on(servers)) >= scan.SHORTEST_BASELINE * len(servers) else before
        seen = self._compare("earlier", before, during)
        earlier_s = stretch.start * STEP_S + len(np.unique(self.history.at)) * HOUR_S
        slowdown = self._judge(seen, during, earlier_s)
        if slowdown is None or (inside and (slowdown.cause == inside.cause or not slowdown.has_direct_sign)):
            return None
        if (
            not slowdown.has_direct_sign
            and not slowdown.comes_with_load
            and before.at[-1] < start - STEP_S * scan.LONGEST_RECOVERY
        ):
            slowdown = self._just_ended(during) or slowdown
        slowdown = msgspec.structs.replace(slowdown, slow_above=stretch.slow_above, is_fleet_wide=is_fleet_wide)
        return self._add(slowdown, during, is_open=stretch.end == len(series.at))

    def _slow_servers(self, before: Steps, during: Steps, figures: list[str]) -> list[str]:
        """Those that have at least a third of the whole group's slowdown, each against its own past if it has one."""
        if len(during.servers) == 1:
            return during.servers
        figure = max(figures, key=lambda name: np.nan_to_num(during.mean(name) / (before.mean(name) + 1e-9)))
        least = (during.mean(figure) / (before.mean(figure) + 1e-9)) ** (1 / 3)

        def is_spared(server: str) -> bool:
            past = before.on([server])
            usual = (past if len(past) >= scan.SHORTEST_BASELINE else before).mean(figure)
            return bool(during.on([server]).mean(figure) < least * usual)

        return [server for server in during.servers if not is_spared(server)]

    def _compare(self, basis: Basis, before: Steps, during: Steps) -> Comparison:
        during = during.between(0, during.at[0] + _EXPLAINED_S)
        # The first and the last reading are part healthy and part slow.
        edge_s = max(float(np.median(during.resolution_s)), STEP_S)
        if len(np.unique(during.at)) * STEP_S >= _TRIMMED_READINGS * edge_s:
            during = during.between(during.at[0] + edge_s, during.at[-1] + STEP_S - edge_s)
        before, during = (self._without_spikes(steps) for steps in (before, during))

        def others(steps: Steps) -> Steps:
            rows = self.steps.between(steps.at[0], steps.at[-1] + STEP_S)
            # A replica that is still starting, or draining, takes no share.
            is_serving = np.isin(rows.server, self._busy.between(0, during.at[-1] + STEP_S).servers)
            return rows[~np.isin(rows.server, [*during.servers, ""]) & is_serving]

        recent = self.history.between(self.day_start - 2 * DAY_S, math.inf)
        return Comparison(basis, before, during, others(during), others(before), recent, self.runs)

    def _without_spikes(self, steps: Steps) -> Steps:
        """One burst can double the mean of an hour, and would then pass for the hour's cause or hide it."""
        if len(np.unique(steps.at)) * STEP_S < 3 * _BURST_S or not steps.has(self._measures[0].figure):
            return steps
        blocks = steps.blocks()
        with np.errstate(divide="ignore", invalid="ignore"):
            levels = np.divide(*steps.by_block(self._measures[0].figure, blocks))
        highest = max(np.nanmedian(levels) * self.thresholds.slowdown_load_ratio, np.nanquantile(levels, 0.8))
        return steps[~(levels > highest)[blocks]]

    def _harm(self, seen: Comparison) -> Change | None:
        """The first measure that is worse by a margin that matters, for most of the time and beyond doubt."""
        worse = []
        for measure in self._measures:
            found = seen.change(measure.figure)
            if found.after >= measure.limit(found.before) and found.z >= _SUPPORTED_Z:
                sums, counts = seen.during.by_block(measure.figure, seen.during.blocks(8, least_s=2 * STEP_S))
                is_slow = sums > counts * found.before * math.sqrt(measure.ratio)
                if is_slow[counts > 0].mean() >= _SLOW_BLOCK_SHARE:
                    worse.append(found)
        clear = [found for found in worse if found.z >= self.thresholds.slowdown_min_z]
        return next(iter(clear or worse), None)

    def _judge(self, seen: Comparison, whole: Steps, earlier_s: float) -> Slowdown | None:
        harm, limits = self._harm(seen), self.thresholds
        if harm is None or 0 < seen.during.requests() < scan.FEWEST_REQUESTS:
            return None
        lasted_s = len(np.unique(whole.at)) * STEP_S
        if (min(harm.ratio, _MOST_COUNTED_RATIO) - 1) * lasted_s < min(earlier_s * _NEWS_SHARE, _NEWS_S):
            return None
        if self._is_warm_up(whole):
            return None
        verdict = name_cause(seen)
        is_borne_out = verdict.has_direct_sign and not 1 < verdict.effect < limits.slowdown_load_ratio
        trials = max(min(earlier_s, DAY_S) / lasted_s, 1)
        if harm.z < (_SUPPORTED_Z if is_borne_out else limits.slowdown_min_z) + _Z_PER_LOG_TRIAL * math.log(trials):
            return None
        if verdict.comes_with_load:
            # Latency rises and falls with the work in any healthy service.
            worst = max(np.nan_to_num(seen.change(measure.figure).ratio / measure.ratio) for measure in self._measures)
            is_slight = worst * limits.slowdown_ratio < limits.slowdown_load_ratio
            is_brief = lasted_s < min(earlier_s * _NEWS_SHARE, _WORK_NEWS_S)
            is_creep = seen.basis == "days" and lasted_s >= DAY_S / 2 and verdict.cause != "traffic_surge"
            if is_slight or is_brief or (not is_creep and self._is_daily(seen, harm, verdict)):
                return None
        return self._described(seen, verdict, harm, is_established=earlier_s >= _ESTABLISHED_S)

    def _is_warm_up(self, during: Steps) -> bool:
        """Slow from a process's first requests, and over within minutes while that process goes on serving."""
        if (during.uptime_s <= self.thresholds.warm_up_s).mean() < 0.5:
            return False
        is_from_start = during.uptime_s.min() <= 3 * STEP_S
        after = self._busy.between(during.at[-1] + STEP_S, math.inf)
        has_recovered = np.isin(after.run, during.run).sum() >= scan.SHORTEST_BASELINE
        return bool(
            is_from_start and (has_recovered or during.uptime_s.max() < 2 * self.thresholds.slowdown_min_s - STEP_S)
        )

    def _same_hours(self, at: int, reach_s: int) -> Steps:
        apart = (self.history.at + HOUR_S // 2 - at + DAY_S // 2) % DAY_S - DAY_S // 2
        return self.history[np.abs(apart) <= reach_s]

    def _is_daily(self, seen: Comparison, harm: Change, verdict: Verdict) -> bool:
        """Whether the busier earlier days were about as slow around this time, or had the same rise in traffic."""
        during = seen.during
        hours = self._same_hours(int(during.at[0] + during.at[-1]) // 2, 3 * HOUR_S // 2)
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

    def _described(self, seen: Comparison, verdict: Verdict, harm: Change, *, is_established: bool) -> Slowdown:
        harmed, cause = wording.harm_clause(seen, harm), wording.cause_clause(seen, verdict)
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
            is_vague=verdict.is_vague,
            comes_with_load=verdict.comes_with_load,
            has_direct_sign=verdict.has_direct_sign,
            queue_role=verdict.role_beside_queues(seen, has_long_baseline=is_established),
        )

    def _add(self, slowdown: Slowdown, during: Steps, *, is_open: bool, is_continued: bool = False) -> Slowdown:
        hits = []
        # A trace that cannot name the replica adds no incident beside those of the replicas.
        for server in [server for server in during.servers if server] or [""]:
            steps = during.on([server])
            latency = steps.mean(slowdown.latency_figure) if slowdown.latency_figure else math.nan
            # Nothing shows that it recovered while it had no traffic, so the incident goes on across the pause.
            start = slowdown.end if is_continued and server in slowdown.servers else int(steps.at[0])
            hits.append(
                Hit(
                    server,
                    start,
                    int(steps.at[-1]) + STEP_S,
                    steps.requests(),
                    None if math.isnan(latency) else latency,
                )
            )
        slowdown = msgspec.structs.replace(
            slowdown, hits=hits, servers=during.servers, end=max(hit.end for hit in hits), is_open=is_open
        )
        self.found.append(slowdown)
        return slowdown

    def _within(self, slowdown: Slowdown) -> None:
        """A second fault during a lasting one, against the level that the first had settled at."""
        steps = self._busy[is_in(self._busy, slowdown.hits)]
        if len(steps) and steps.at[-1] - steps.at[0] >= 2 * HOUR_S:
            self._against_earlier(steps.between(steps.at[0] + HOUR_S // 2, math.inf), inside=slowdown)

    def _against_siblings(self, server: str) -> None:
        """A replica that has no healthy past, such as a canary, or one that was slow before the data begins."""
        steps = self._untaken().between(self.day_start, math.inf)
        mine, others = steps.on([server]), steps[~np.isin(steps.server, [server, ""])]
        if not len(mine) or not len(others):
            return
        blocks = [(rows.at - self.day_start) // _SIBLING_BLOCK_S for rows in (mine, others)]
        shortest = int(np.clip(len(np.unique(self._busy.at)) * STEP_S // _SIBLING_BLOCK_S // 2, 3, _SIBLING_BLOCKS))

        def usual(measure: Measure, numbers: np.ndarray) -> np.ndarray:
            sums, counts = (
                np.pad(total, (0, DAY_S // _SIBLING_BLOCK_S)) for total in others.by_block(measure.figure, blocks[1])
            )
            return np.asarray(sums[numbers] / counts[numbers])

        for start, end in self._lasting(mine, _SIBLING_BLOCK_S, shortest, usual):
            self._judge_lasting("siblings", others.between(start, end), mine.between(start, end))

    def _against_days(self) -> None:
        """A creep, which the traffic just before follows. The older half of the history is the furthest from it."""
        steps = self._untaken().between(self.day_start, math.inf)
        if not len(steps) or not len(self.history):
            return

        def older(hour: int) -> Steps:
            hours = self._same_hours(hour * HOUR_S + HOUR_S // 2, 0)
            days = np.unique(hours.at)
            return hours.between(0, days[(len(days) - 1) // 2] + 1) if len(days) else hours

        by_hour = [older(hour) for hour in range(24)]

        def usual(measure: Measure, numbers: np.ndarray) -> np.ndarray:
            return np.take([hours.mean(measure.figure) for hours in by_hour], numbers * _DAYS_BLOCK_S // HOUR_S)

        for start, end in self._lasting(steps, _DAYS_BLOCK_S, HOUR_S // _DAYS_BLOCK_S, usual):
            hours = range(
                (start - self.day_start) // HOUR_S, (min(end, start + _EXPLAINED_S) - 1 - self.day_start) // HOUR_S + 1
            )
            before = sum((by_hour[hour] for hour in hours[1:]), by_hour[hours[0]])
            self._judge_lasting("days", before[np.argsort(before.at, kind="stable")], steps.between(start, end))

    def _lasting(
        self, steps: Steps, block_s: int, shortest: int, usual: Callable[[Measure, np.ndarray], np.ndarray]
    ) -> Iterator[tuple[int, int]]:
        """The times at which any measure stays above its usual level, which `usual` gives for each block."""
        numbers, place = np.unique((steps.at - self.day_start) // block_s, return_inverse=True)
        spans = []
        for measure in self._measures:
            with np.errstate(divide="ignore", invalid="ignore"):
                expected = usual(measure, numbers)
                # On this scale every measure reaches its limit at the same ratio.
                height = np.log(np.divide(*steps.by_block(measure.figure, place)) / expected) / np.log(
                    measure.limit(expected) / expected
                )
            known = np.flatnonzero(np.isfinite(height))
            for part in np.split(known, np.flatnonzero(np.diff(numbers[known]) > shortest) + 1):
                for first, last in scan.lasting_runs(np.exp(np.minimum(height[part], 9)), math.e, shortest):
                    spans.append((int(numbers[part[first]]), int(numbers[part[last - 1]]) + 1))
        reached = 0
        for first, last in sorted(spans, key=lambda span: (span[0], -span[1])):
            if last - max(first, reached) >= shortest:
                yield self.day_start + max(first, reached) * block_s, self.day_start + last * block_s
                reached = last

    def _judge_lasting(self, basis: Basis, before: Steps, during: Steps) -> None:
        if not len(before):
            return
        is_open = bool(during.at[-1] >= self._busy.on(during.servers).at[-1] - _DAYS_BLOCK_S)
        if earlier := self._just_ended(during):
            self._add(msgspec.structs.replace(earlier, slow_above={}), during, is_open=is_open)
            return
        earlier_s = len(np.unique(self.history.at)) * HOUR_S + len(np.unique(self._busy.at)) * STEP_S
        if slowdown := self._judge(self._compare(basis, before, during), during, earlier_s):
            self._add(msgspec.structs.replace(slowdown, is_fleet_wide=basis == "days"), during, is_open=is_open)

    def _just_ended(self, during: Steps) -> Slowdown | None:
        """The slowdown that these steps carry on, which another baseline or the day before has already named."""
        start, servers = during.at[0], during.servers
        for earlier in (*self.found, *self._yesterday):
            hits = (hit for hit in earlier.hits if hit.server in servers or earlier.is_fleet_wide)
            is_near = any(hit.start <= start <= hit.end + self.thresholds.merge_gap_s for hit in hits)
            if is_near and not earlier.comes_with_load and earlier.rule != "near_zero":
                return earlier
        return None

    def _rejected_drafts(self, server: str) -> None:
        """Drafts that are nearly all rejected only cost time, so this needs no baseline."""
        steps = self._untaken().between(self.day_start, math.inf).on([server])
        figure = "acceptance" if steps.has("acceptance") else "reported_acceptance"
        steps = steps[steps.counts(figure) > 0]
        limit = self.thresholds.draft_acceptance_min_ratio
        shortest = int(np.clip(len(steps) // 2, 3, _NEWS_S // STEP_S))
        # SGLang prints a rate of 0 while it has nothing to decode.
        headroom = limit / (steps.sums(figure) / steps.counts(figure) + limit / 100) * (steps.sums("output_rate") > 0)
        for first, last in scan.lasting_runs(headroom * 2, 2, shortest):
            during = steps[first:last]
            drafted, ratio = during.counts("acceptance").sum(), during.mean(figure)
            if ratio > limit or (figure == "acceptance" and drafted < _FEWEST_DRAFTS):
                continue
            clause = f"draft acceptance was {ratio:.1%} for {duration(len(during) * STEP_S)}" + (
                f", of {drafted:,.0f} drafted tokens" if drafted else ""
            )
            slowdown = Slowdown(
                deployment=self.deployment,
                cause="speculation_collapse",
                rule="near_zero",
                confidence="confirmed",
                summary=f"{clause}, so drafting only costs time.",
                statement=f"{sentence(clause)}.",
                evidence=[("missing", "A run without speculation would show how much time the drafts cost.")],
            )
            self._add(slowdown, during, is_open=False)
