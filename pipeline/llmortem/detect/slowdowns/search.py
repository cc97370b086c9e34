"""One deployment's slowdowns on one day. Each baseline is tried in turn, on the steps that no earlier one took."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import msgspec
import numpy as np

from llmortem.detect.slowdowns import scan
from llmortem.detect.slowdowns.comparison import Basis, is_from_new_process
from llmortem.detect.slowdowns.judge import BURST_S, EXPLAINED_S, Judge, is_blip
from llmortem.detect.slowdowns.model import Hit, Slowdown
from llmortem.detect.slowdowns.scan import LatencySeries, WatchedLatency
from llmortem.detect.slowdowns.steps import DAY_S, HOUR_S, STEP_S, Floats, Mask, Steps
from llmortem.text.words import duration, sentence

_SKIPPED_STEPS = 90
_DAYS_BLOCK_S, _SIBLING_BLOCK_S, _SIBLING_BLOCKS = 300, 30, 20
_FLEET_SHARE = 0.8
_SPIKE_RATIO = 1.3
_FEWEST_DRAFTS, _REJECTED_STEPS = 500, 30


def is_in(steps: Steps, hits: list[Hit]) -> Mask:
    found = np.zeros(len(steps), bool)
    for hit in hits:
        rows = slice(*np.searchsorted(steps.at, [hit.start, hit.end]))
        found[rows] |= (steps.server[rows] == hit.server) | (steps.server[rows] == "") | (hit.server == "")
    return found


class Search:
    def __init__(self, judge: Judge, yesterday: list[Slowdown]) -> None:
        self._judge, self._yesterday = judge, yesterday
        self._busy, self._day_start, self._thresholds = judge.busy, judge.day_start, judge.thresholds
        self.found: list[Slowdown] = []
        self.bursts: list[Hit] = []

    def run(self) -> list[Slowdown]:
        yesterday = self._yesterday
        if not len(self._busy.between(self._day_start, math.inf)):
            return [msgspec.structs.replace(slowdown, hits=[]) for slowdown in yesterday if slowdown.is_open]
        for slowdown in yesterday:
            if slowdown.is_open and slowdown.slow_above:
                self._continue(slowdown)
        replicas = [server for server in self._judge.by_server if server]
        self._against_earlier(self._untaken())
        if len(replicas) > 1:
            for server in replicas:
                self._against_earlier(self._untaken(server))
            self._against_siblings(replicas)
        self._against_days()
        for slowdown in list(self.found):
            self._within(slowdown)
        if self._busy.has("acceptance") or self._busy.has("reported_acceptance"):
            for server in replicas:
                self._rejected_drafts(server)
        return self.found

    def _untaken(self, server: str | None = None) -> Steps:
        steps = self._busy if server is None else self._judge.by_server[server]
        hits = [hit for slowdown in (*self._yesterday, *self.found) for hit in slowdown.hits]
        is_taken = is_in(steps, hits + self.bursts)
        return steps[~is_taken] if is_taken.any() else steps

    def _series(self, steps: Steps) -> LatencySeries:
        return LatencySeries.of(steps, [measure.figure for measure in self._judge.measures])

    def _continue(self, slowdown: Slowdown) -> None:
        """A slowdown that lasted to the end of the day before is still held against the baseline that it began with."""
        steps = self._busy.between(self._day_start, math.inf)
        steps = steps if slowdown.is_fleet_wide else steps.on(slowdown.servers)
        if not len(steps):
            return
        series = LatencySeries.of(steps, list(slowdown.slow_above))
        if end := scan.end_of(series, slowdown.slow_above, 0, min(scan.LONGEST_RECOVERY, len(series.at))):
            during = steps.between(0, series.at[end - 1] + STEP_S)
            self._add(slowdown, during, is_open=end == len(series.at), is_continued=True)

    def _against_earlier(self, steps: Steps, inside: Slowdown | None = None) -> None:
        since = self._day_start - HOUR_S
        while len(steps) > scan.SHORTEST_BASELINE:
            series = self._series(steps)
            earliest = int(np.searchsorted(series.at, since))
            for alarm in scan.alarms(series, self._judge.measures):
                if alarm[0] < earliest:
                    continue
                stretch = scan.stretch_around(series, self._judge.measures, alarm, earliest)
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

    def _burst(self, steps: Steps, series: LatencySeries, stretch: scan.Stretch, measure: WatchedLatency) -> list[Hit]:
        """A brief spike in a long record is no news, but in the baseline it would hide what follows."""
        length = stretch.end - stretch.start
        is_high = series.level(measure.figure, stretch.start, stretch.end) >= _SPIKE_RATIO * stretch.slow_above.get(
            measure.figure, math.inf
        )
        if not (is_high and 0 < length * STEP_S <= min(BURST_S, stretch.start * STEP_S / 4)):
            return []
        start, end = int(series.at[stretch.start]), int(series.at[stretch.end - 1]) + STEP_S
        return [Hit(server, start, end, 0, None) for server in steps.between(start, end).servers]

    def _judge_stretch(
        self, steps: Steps, series: LatencySeries, stretch: scan.Stretch, inside: Slowdown | None
    ) -> Slowdown | None:
        if stretch.end <= stretch.start or series.at[stretch.end - 1] < self._day_start:
            return None
        lasted_s, earlier_s = (stretch.end - stretch.start) * STEP_S, stretch.start * STEP_S + self._judge.history_s
        # The slow replicas alone may be worse than this, but then their own series will show it.
        if lasted_s < self._thresholds.slowdown_min_s or is_blip(1.2 * stretch.ratio, lasted_s, earlier_s):
            return None
        start, end = int(series.at[stretch.start]), int(series.at[stretch.end - 1]) + STEP_S
        before = steps.between(series.at[max(stretch.start - scan.LONGEST_BASELINE, 0)], start)
        during = steps.between(start, end)
        first = during.between(start, start + EXPLAINED_S)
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
        seen = self._judge.compare("earlier", before, during)
        slowdown = self._judge.judge(seen, during, earlier_s)
        if slowdown is None or (inside and (slowdown.cause == inside.cause or not slowdown.has_direct_sign)):
            return None
        if (
            not slowdown.has_direct_sign
            and not slowdown.comes_with_load
            and before.at[-1] < start - STEP_S * scan.LONGEST_RECOVERY
        ):
            slowdown = self._just_ended(during) or slowdown
        if seen.is_after_restart:
            # The old replicas are still draining.
            during = during[is_from_new_process(during, int(seen.during.at[0]))]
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
            # A replica that came with a rollout may have been slow for all of its short past.
            usual = (past if 2 * len(past) >= len(np.unique(before.at)) else before).mean(figure)
            return bool(during.on([server]).mean(figure) < least * usual)

        return [server for server in during.servers if not is_spared(server)]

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

    def _against_siblings(self, replicas: list[str]) -> None:
        """A replica that has no healthy past, such as a canary, or one that was slow before the data begins."""
        fleet = self._untaken().between(self._day_start, math.inf)
        fleet = fleet[fleet.server != ""] if "" in self._judge.by_server else fleet
        shortest = int(np.clip(len(np.unique(self._busy.at)) * STEP_S // _SIBLING_BLOCK_S // 2, 3, _SIBLING_BLOCKS))

        def totals(steps: Steps, figure: str) -> Floats:
            blocks = (steps.at - self._day_start) // _SIBLING_BLOCK_S
            return np.array(
                [
                    np.bincount(blocks, part, DAY_S // _SIBLING_BLOCK_S)
                    for part in (steps.sums(figure), steps.counts(figure))
                ]
            )

        of_fleet = {measure.figure: totals(fleet, measure.figure) for measure in self._judge.measures}

        def of_others(mine: Steps, measure: WatchedLatency, numbers: np.ndarray) -> np.ndarray:
            sums, counts = (of_fleet[measure.figure] - totals(mine, measure.figure))[:, numbers]
            return np.where(counts > 1e-3, sums / counts, np.nan)

        for server in replicas:
            mine = self._untaken(server).between(self._day_start, math.inf)
            for start, end in self._lasting(mine, _SIBLING_BLOCK_S, shortest, partial(of_others, mine)):
                others = fleet.between(start, end)
                self._judge_lasting("siblings", others[others.server != server], mine.between(start, end))

    def _against_days(self) -> None:
        """A creep, which the traffic just before follows. The older half of the history is the furthest from it."""
        steps = self._untaken().between(self._day_start, math.inf)
        if not len(steps) or not len(self._judge.history):
            return

        def older(hour: int) -> Steps:
            hours = self._judge.same_hours(hour * HOUR_S + HOUR_S // 2, 0)
            days = np.unique(hours.at)
            return hours.between(0, days[(len(days) - 1) // 2] + 1) if len(days) else hours

        by_hour = [older(hour) for hour in range(24)]

        def usual(measure: WatchedLatency, numbers: np.ndarray) -> np.ndarray:
            levels = np.array([hours.mean(measure.figure) for hours in by_hour])
            return np.asarray(levels[numbers * _DAYS_BLOCK_S // HOUR_S])

        for start, end in self._lasting(steps, _DAYS_BLOCK_S, HOUR_S // _DAYS_BLOCK_S, usual):
            hours = range(
                (start - self._day_start) // HOUR_S, (min(end, start + EXPLAINED_S) - 1 - self._day_start) // HOUR_S + 1
            )
            before = sum((by_hour[hour] for hour in hours[1:]), by_hour[hours[0]])
            self._judge_lasting("days", before[np.argsort(before.at, kind="stable")], steps.between(start, end))

    def _lasting(
        self, steps: Steps, block_s: int, shortest: int, usual: Callable[[WatchedLatency, np.ndarray], np.ndarray]
    ) -> Iterator[tuple[int, int]]:
        """The times at which any measure stays above its usual level, which `usual` gives for each block."""
        numbers, place = np.unique((steps.at - self._day_start) // block_s, return_inverse=True)
        spans = []
        for measure in self._judge.measures:
            with np.errstate(divide="ignore", invalid="ignore"):
                expected = usual(measure, numbers)
                # On this scale every measure reaches its limit at the same ratio.
                height = np.log(np.divide(*steps.by_block(measure.figure, place)) / expected) / np.log(
                    measure.limit(expected) / expected
                )
            known = np.flatnonzero(np.isfinite(height))
            if not (height[known] >= 1).any():
                continue
            for part in np.split(known, np.flatnonzero(np.diff(numbers[known]) > shortest) + 1):
                for first, last in scan.lasting_runs(np.exp(np.minimum(height[part], 9)), math.e, shortest):
                    spans.append((int(numbers[part[first]]), int(numbers[part[last - 1]]) + 1))
        reached = 0
        for first, last in sorted(spans, key=lambda span: (span[0], -span[1])):
            if last - max(first, reached) >= shortest:
                yield self._day_start + max(first, reached) * block_s, self._day_start + last * block_s
                reached = last

    def _judge_lasting(self, basis: Basis, before: Steps, during: Steps) -> None:
        if not len(before):
            return
        is_open = bool(during.at[-1] >= self._busy.on(during.servers).at[-1] - _DAYS_BLOCK_S)
        if earlier := self._just_ended(during):
            self._add(msgspec.structs.replace(earlier, slow_above={}), during, is_open=is_open)
            return
        earlier_s = self._judge.history_s + len(np.unique(self._busy.at)) * STEP_S
        if slowdown := self._judge.judge(self._judge.compare(basis, before, during), during, earlier_s):
            self._add(msgspec.structs.replace(slowdown, is_fleet_wide=basis == "days"), during, is_open=is_open)

    def _just_ended(self, during: Steps) -> Slowdown | None:
        """The slowdown that these steps carry on, which another baseline or the day before has already named."""
        start, servers = during.at[0], during.servers
        for earlier in (*self.found, *self._yesterday):
            hits = (hit for hit in earlier.hits if hit.server in servers or earlier.is_fleet_wide)
            is_near = any(hit.start <= start <= hit.end + self._thresholds.merge_gap_s for hit in hits)
            has_lasted = earlier.is_open or any(hit.end - hit.start >= HOUR_S for hit in earlier.hits)
            if is_near and has_lasted and earlier.rule != "near_zero" and not earlier.comes_with_load:
                return earlier
        return None

    def _rejected_drafts(self, server: str) -> None:
        """Drafts that are nearly all rejected only cost time, so this needs no baseline."""
        steps = self._untaken(server).between(self._day_start, math.inf)
        figure = "acceptance" if steps.has("acceptance") else "reported_acceptance"
        steps = steps[steps.counts(figure) > 0]
        limit = self._thresholds.draft_acceptance_min_ratio
        shortest = int(np.clip(len(steps) // 2, 3, _REJECTED_STEPS))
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
                deployment=self._judge.deployment,
                cause="speculation_collapse",
                rule="near_zero",
                confidence="confirmed",
                summary=f"{clause}, so drafting only costs time.",
                statement=f"{sentence(clause)}.",
                evidence=[("missing", "A run without speculation would show how much time the drafts cost.")],
            )
            self._add(slowdown, during, is_open=False)
