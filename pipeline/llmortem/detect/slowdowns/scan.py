"""Finds the stretches in which a series of latencies is worse than its baseline.

A change-point library would place changes using all of the data, and so move them as more arrives. Incident ids are
made from the onset, so here it depends only on the steps up to the first alarm.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from llmortem.detect.slowdowns.steps import FROM_SNAPSHOTS, SNAPSHOT_VARIANCE, STEP_S, Floats, Steps
from llmortem.settings import Thresholds

# In steps: a minute finds a sharp change at once, and an hour finds a slight one in thin traffic.
_WINDOWS = (6, 12, 30, 90, 360)
_NOISE_BLOCKS = (1, 2, 3, 6, 12, 30, 90)
_BLOCKS_IN_BASELINE = 5
LONGEST_BASELINE, SHORTEST_BASELINE = 720, 6
FEWEST_REQUESTS = 8
_ALARM_Z = 2.5
_SNAPSHOT_ERRORS = 1.6
_SHORTEST_RECOVERY, LONGEST_RECOVERY = 4, 60
# However bad a slowdown is, it is over only when latency is back within this factor of the baseline.
_STILL_SLOW = 1.6
# In order of preference. Of each group, the first that the data has is used.
_MEASURES = (("latency", "estimated_latency"), ("ttft",), ("token_time", "estimated_token_time"), ("client_latency",))


class WatchedLatency(NamedTuple):
    """A kind of latency, and by how much it must rise to matter."""

    figure: str
    ratio: float
    added_s: float

    def limit(self, usual: Floats | float) -> Floats:
        return np.asarray(np.maximum(usual * self.ratio, usual + self.added_s))


def measures_of(steps: Steps, thresholds: Thresholds) -> list[WatchedLatency]:
    found = []
    for group in _MEASURES:
        rows = {figure: np.count_nonzero(steps.counts(figure)) for figure in group}
        if figure := next((figure for figure in group if 2 * rows[figure] > max(rows.values())), None):
            ratio = thresholds.slowdown_ttft_ratio if figure == "ttft" else thresholds.slowdown_ratio
            found.append(WatchedLatency(figure, ratio, 0 if "token" in figure else thresholds.slowdown_min_added_s))
    return found


@dataclass(frozen=True)
class LatencySeries:
    """The busy steps of one or more servers, added up for each instant."""

    at: NDArray[np.int64]
    requests: Floats
    sums: dict[str, Floats]
    counts: dict[str, Floats]
    resolution: int
    """In steps."""

    @classmethod
    def of(cls, steps: Steps, figures: list[str]) -> "LatencySeries":
        at, place = np.unique(steps.at, return_inverse=True)
        totals = {figure: steps.by_block(figure, place) for figure in figures}
        counted = [steps.by_block("request_rate", place)[0], steps.by_block("latency", place)[1]]
        requests = np.maximum(*counted) if steps.requests() else np.full(len(at), math.inf)
        return cls(
            at,
            np.minimum(requests, FEWEST_REQUESTS),
            {figure: total[0] for figure, total in totals.items()},
            {figure: total[1] for figure, total in totals.items()},
            max(round(float(np.median(steps.resolution_s)) / STEP_S), 1),
        )

    def level(self, figure: str, start: int, end: int) -> float:
        count = self.counts[figure][start:end].sum()
        return float(self.sums[figure][start:end].sum() / count) if count else math.nan


class Stretch(NamedTuple):
    """Places in a series."""

    start: int
    end: int
    ratio: float
    """How many times its baseline the worst measure was."""
    slow_above: dict[str, float]
    """For each measure that got worse, the level above which it counts as still slow."""


def _running_total(values: Floats) -> Floats:
    return np.concatenate([[0.0], np.cumsum(values)])


def alarms(series: LatencySeries, measures: list[WatchedLatency]) -> Iterator[tuple[int, int, WatchedLatency]]:
    """The start, end and measure of each window that is clearly worse than the steps before it, earliest first."""
    found = []
    requests = _running_total(series.requests)
    for number, measure in enumerate(measures):
        totals = _running_total(series.sums[measure.figure]), _running_total(series.counts[measure.figure]), requests
        # Most series never rise by enough to matter, and their noise need not be measured.
        noise = cache(partial(_noise, series, measure.figure))
        for width in (width for width in _WINDOWS if series.resolution <= width < len(series.at)):
            ends = _alarm_ends(series, measure, width, totals, noise)
            found.append(np.column_stack([ends, np.full_like(ends, width), np.full_like(ends, number)]))
    rows = np.concatenate(found) if found else np.zeros((0, 3), int)
    for end, width, number in rows[np.lexsort(rows.T[::-1])].tolist():
        yield end - width, end, measures[number]


def _noise(series: LatencySeries, figure: str) -> dict[int, Floats]:
    """For each size of block, and each step: the variance per unit of count in the baseline that ends there.

    It is measured on blocks, because a queue or a burst lasts for several steps.
    """
    sums, counts = _running_total(series.sums[figure]), _running_total(series.counts[figure])
    end = np.arange(len(sums))
    start = np.maximum(end - LONGEST_BASELINE, 0)
    noise = {}
    with np.errstate(divide="ignore", invalid="ignore"):
        usual = (sums - sums[start]) / (counts - counts[start])
        for size in _NOISE_BLOCKS:
            back = np.maximum(end - size, 0)
            total, count = sums - sums[back], counts - counts[back]
            squares, cross, count_squares, weight = (
                (running := np.cumsum(term)) - running[start] for term in (total**2, total * count, count**2, count)
            )
            variance = np.maximum(squares - 2 * usual * cross + usual**2 * count_squares, 0) / weight
            # Blocks shorter than the time between readings repeat one figure.
            noise[size] = variance * max(series.resolution / size, 1) / np.maximum(1 - size / (end - start), 0.5)
    return noise


def _alarm_ends(
    series: LatencySeries,
    measure: WatchedLatency,
    width: int,
    totals: tuple[Floats, ...],
    noise: Callable[[], dict[int, Floats]],
) -> NDArray[np.intp]:
    sums, counts, requests = totals
    split = np.arange(max(SHORTEST_BASELINE, 3 * series.resolution), len(sums) - width)
    start, end = np.maximum(split - LONGEST_BASELINE, 0), split + width
    with np.errstate(divide="ignore", invalid="ignore"):
        before, during = counts[split] - counts[start], counts[end] - counts[split]
        usual, level = (sums[split] - sums[start]) / before, (sums[end] - sums[split]) / during
        highest = usual
        if measure.figure in FROM_SNAPSHOTS:
            highest = usual * _snapshot_margin(sums[split] - sums[start], split - start)
        is_worse = (level >= measure.limit(highest)) & (usual > 0)
        if not is_worse.any():
            return end[:0]
        variance = noise()[1][split]
        for size in (size for size in _NOISE_BLOCKS[1:] if size <= width):
            variance = np.where(split - start >= _BLOCKS_IN_BASELINE * size, noise()[size][split], variance)
        error = np.sqrt(variance * (1 / before + 1 / during)) / usual
        is_worse &= np.log(level / usual) >= _ALARM_Z * error
    has_requests = np.minimum(requests[split] - requests[start], requests[end] - requests[split]) >= FEWEST_REQUESTS
    return np.asarray(end[is_worse & has_requests & (during > 0)])


def stretch_around(
    series: LatencySeries, measures: list[WatchedLatency], alarm: tuple[int, int, WatchedLatency], earliest: int
) -> Stretch:
    """From an alarm, back to where the slowdown began and on to where it ended."""
    window_start, window_end, measure = alarm
    first = max(window_start - (window_end - window_start), earliest, SHORTEST_BASELINE)
    above = _slow_above(series, measure, window_start, window_end)
    excess = _excess(series, measure.figure, above)[first:window_end]
    start = window_end - 1 - int(np.argmax(np.cumsum(excess[::-1])))
    end = end_of(series, {measure.figure: above}, start, window_end)
    # The first minutes show how bad it is, and which other measures got worse with it.
    seen_until = min(max(end, window_end), start + max(LONGEST_RECOVERY, window_end - start))
    worse = {measure.figure: _slow_above(series, measure, start, seen_until)} | {
        other.figure: _slow_above(series, other, start, seen_until)
        for other in measures
        if series.level(other.figure, start, seen_until) >= other.limit(_usual(series, other.figure, start))
    }
    worse = {figure: above for figure, above in worse.items() if math.isfinite(above)}
    end = end_of(series, worse, start, window_end)
    ratios = [
        series.level(figure, start, end) / (series.level(figure, max(start - LONGEST_BASELINE, 0), start) + 1e-9)
        for figure in worse
    ]
    return Stretch(start, end, float(np.nan_to_num(ratios).max(initial=0)), worse)


def _usual(series: LatencySeries, figure: str, start: int) -> float:
    first = max(start - LONGEST_BASELINE, 0)
    margin = _snapshot_margin(series.sums[figure][first:start].sum(), start - first) if figure in FROM_SNAPSHOTS else 1
    return series.level(figure, first, start) * float(margin)


def _snapshot_margin(total: Floats | float, steps: NDArray[np.intp] | int) -> Floats:
    """By what factor the baseline of an often idle server may be higher than its few readings show."""
    error = np.sqrt(SNAPSHOT_VARIANCE / np.maximum(total, 1))
    return np.where(total < STEP_S * steps, np.exp(_SNAPSHOT_ERRORS * error), 1)


def _slow_above(series: LatencySeries, measure: WatchedLatency, start: int, end: int) -> float:
    """Half way from the baseline to the slow level, on a logarithmic scale."""
    usual = _usual(series, measure.figure, start)
    limit = float(measure.limit(usual))
    half_way = math.sqrt(usual * max(limit, series.level(measure.figure, start, end)))
    return min(half_way, max(usual * _STILL_SLOW, limit))


def _excess(series: LatencySeries, figure: str, above: float) -> Floats:
    return series.sums[figure] - above * series.counts[figure]


def end_of(series: LatencySeries, slow_above: dict[str, float], start: int, alarm: int) -> int:
    """The step after the last slow one, on the measure that stays slow longest."""
    ends = [start]
    for figure, above in slow_above.items():
        total = _running_total(_excess(series, figure, above)[start:])
        elapsed = np.arange(len(total))
        # The longer it has lasted, or the longer it took to see, the longer a recovery must last to be believed.
        recovery = np.clip(np.maximum(elapsed // 4, (alarm - start) // 2), _SHORTEST_RECOVERY, LONGEST_RECOVERY)
        recovery = np.maximum(recovery, max(2 * series.resolution, _steps_to_tell(series, figure, above, start, alarm)))
        has_recovered = (total < total[np.maximum(elapsed - recovery, 0)]) & (
            elapsed >= np.maximum(alarm - start, recovery)
        )
        until = int(np.argmax(has_recovered)) if has_recovered.any() else len(total) - 1
        last = int(np.argmax(total[: until + 1]))
        # A dip in the data's last steps is not yet a recovery.
        is_open = not has_recovered.any() and last > 0 and until - last < recovery[until] // 2
        ends.append(start + (until if is_open else last))
    return max(ends)


def _steps_to_tell(series: LatencySeries, figure: str, above: float, start: int, alarm: int) -> int:
    """How many steps it takes, in this series' noise, to tell the level before `start` from a slow one."""
    excess = _excess(series, figure, above)
    healthy, slow = excess[max(start - LONGEST_BASELINE, 0) : start], excess[start : alarm + SHORTEST_BASELINE]
    if len(healthy) < SHORTEST_BASELINE or not healthy.mean() < 0:
        return 0
    # The steps that raised the alarm were picked for being slow, so only a part of their excess is counted on.
    gap = max(-healthy.mean(), slow.mean() / 3)
    return int(min(2 * (_ALARM_Z * healthy.std() / gap) ** 2, start / 2, 2 * LONGEST_RECOVERY))


def lasting_runs(ratios: Floats, limit: float, shortest: int) -> Iterator[tuple[int, int]]:
    """Runs of blocks that are half way to `limit` or more, and whose median reaches it for `shortest` blocks."""
    if len(ratios) < shortest:
        return
    medians = np.median(sliding_window_view(ratios, shortest), axis=1)
    is_raised = np.concatenate([[False], medians >= math.sqrt(limit), [False]])
    for first, last in np.flatnonzero(np.diff(is_raised)).reshape(-1, 2).tolist():
        if medians[first:last].max() >= limit:
            # The windows at a run's edges also hold healthy blocks.
            total = _running_total(np.sign(ratios[first : last + shortest - 1] - math.sqrt(limit)))
            start = int(np.argmin(total[:shortest]))
            yield first + start, first + start + 1 + int(np.argmax(total[start + 1 :]))
