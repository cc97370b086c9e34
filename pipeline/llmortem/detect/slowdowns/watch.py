"""The one sequential test, for every server and question of a deployment, and what it carries from hour to hour.

It is a CUSUM. Each block adds its log-likelihood ratio to a score, but no more than its share of the time that a
slowdown must last. A score of 1 is therefore both long enough and beyond chance, and thin traffic gets there slowly.
"""

import math
import zlib
from copy import deepcopy
from dataclasses import dataclass, field

import msgspec
import numpy as np
import polars as pl

from llmortem.detect.bursts import BURST_S
from llmortem.detect.slowdowns.baseline import Baseline
from llmortem.detect.slowdowns.blocks import BLOCK_S
from llmortem.detect.slowdowns.questions import QUESTIONS, ask
from llmortem.model.speed import SpeedModel
from llmortem.settings import Thresholds

HOUR_S, DAY_S = 3600, 86_400
HISTORY_S = 7 * DAY_S
NEW_NORMAL_S = 10 * HOUR_S
"""What has been slow for this long is the new normal. Its slowdown ends, and the baseline starts again from it."""
# For traffic that comes sooner after a short baseline, which may itself have been the exception.
_OUTLASTS_BASELINE = 10
_SAMPLE_BLOCKS = 1500
# A long record holds many blips, so a slowdown must last this share of the traffic before it, up to `BURST_S`.
_LASTS_SHARE = 0.1
# The budget: a score must be this many times the level that the deployment's own noise passes so often a week.
_ABOVE_NOISE, _NOISE_PER_WEEK = 2, 2
# A stretch ends when its score has not risen for this long, as when its server is idle or gone.
_STALE_S = HOUR_S
_AT = pl.col("at")


class Stretch(msgspec.Struct):
    """A time in which one server's score for one question rose. Times are Unix seconds."""

    server: str
    question: str
    start: int
    end: int
    """When the score was highest."""
    threshold: float
    baseline_s: int
    """How much traffic had been seen before it."""
    calm_at: int
    """The latest block of the baseline."""
    model: SpeedModel | None
    score: float = 0
    peak: float = 0
    is_open: bool = True

    @property
    def is_new_normal(self) -> bool:
        if QUESTIONS[self.question].is_fault:
            return self.end - self.start >= NEW_NORMAL_S
        return self.end - self.start >= min(NEW_NORMAL_S, HOUR_S + _OUTLASTS_BASELINE * self.baseline_s)

    @property
    def is_alarm(self) -> bool:
        return self.peak >= self.threshold and not QUESTIONS[self.question].is_remark


class Memory(msgspec.Struct):
    seen_s: int = 0
    open: dict[str, Stretch] = {}
    """By question and server."""
    ended: list[Stretch] = []
    """Those that reached a score of 1, until their slowdown is stored."""
    noise: list[tuple[int, str, float]] = []
    """The end, question and peak of earlier stretches that were no fault of the engine."""
    slow_times: list[tuple[int, int]] = []


@dataclass
class Watch:
    """One deployment, or its servers of one role."""

    sample: pl.DataFrame = field(default_factory=pl.DataFrame)
    """Blocks of the last week, evenly thinned."""
    memory: Memory = field(default_factory=Memory)

    def is_forgotten(self, now: int) -> bool:
        return not self.unsettled() and (self.sample.is_empty() or self.sample["at"][-1] < now - HISTORY_S)

    def copy(self) -> "Watch":
        return Watch(self.sample, deepcopy(self.memory))

    def unsettled(self) -> list[Stretch]:
        return [*self.memory.ended, *(stretch for stretch in self.memory.open.values() if stretch.peak >= 1)]

    def advance(self, blocks: pl.DataFrame, hour: int, thresholds: Thresholds) -> None:
        """Judge the blocks of the hour that begins then. A young baseline is worked out again more often."""
        for stretch in list(self.memory.open.values()):
            if stretch.end < hour - _STALE_S:
                self._close(stretch)
        if blocks.is_empty():
            return
        self.sample = blocks.clear() if self.sample.is_empty() else self.sample.filter(hour - HISTORY_S <= _AT)
        while not blocks.is_empty():
            span_s = max(self.memory.seen_s // 4, BLOCK_S)
            taken = int(blocks["at"].search_sorted(blocks["at"][0] + span_s))
            self._judge(blocks[:taken], thresholds)
            blocks = blocks[taken:]
        self._forget(hour)

    def _judge(self, blocks: pl.DataFrame, thresholds: Thresholds) -> None:
        memory, rising = self.memory, self.memory.open
        doubts = [stretch for stretch in rising.values() if not QUESTIONS[stretch.question].is_remark]
        faults = [stretch for stretch in doubts if QUESTIONS[stretch.question].subject == "engine"]
        baseline = Baseline(self._sample_before(doubts), self._sample_before(faults))
        calm_at = baseline.blocks.select(pl.max("at")).item() or 0
        lasts_s = max(min(memory.seen_s * _LASTS_SHARE, BURST_S), thresholds.slowdown_min_s)
        beyond_chance = -math.log(max(math.erfc(thresholds.slowdown_min_z / math.sqrt(2)) / 2, 1e-300))
        times, servers = blocks["at"].to_list(), blocks["server"].to_list()
        self.sample = pl.concat([self.sample, blocks], how="diagonal_relaxed")
        with np.errstate(all="ignore"):
            answers = list(ask(blocks, baseline, thresholds))
        for name, answer in answers:
            question, threshold = QUESTIONS[name], self._threshold(name)
            share = BLOCK_S / (question.lasts_s or lasts_s) / question.longer
            weights = np.minimum(share, 2 / beyond_chance / np.maximum(answer.noise, 1e-3) ** 2)
            gains = np.nan_to_num(weights) * np.nan_to_num(np.minimum(answer.excess, question.most + 2 * answer.noise))
            for at, server, gain in zip(
                times, servers, gains.clip(-share, share * question.most).tolist(), strict=True
            ):
                key = f"{name} {server}"
                if gain > 0 and key not in rising:
                    rising[key] = Stretch(server, name, at, at, threshold, memory.seen_s, calm_at, baseline.model)
                if key in rising:
                    self._add(rising[key], at, gain)
        memory.seen_s += len(set(times)) * BLOCK_S

    def _sample_before(self, stretches: list[Stretch]) -> pl.DataFrame:
        since = {stretch.server: stretch.start for stretch in sorted(stretches, key=lambda stretch: -stretch.start)}
        return self.sample.filter(pl.col("server").replace_strict(since, default=2**62, return_dtype=pl.Int64) > _AT)

    def _threshold(self, question: str) -> float:
        peaks = sorted((peak for _, asked, peak in self.memory.noise if asked == question), reverse=True)
        allowed = int(_NOISE_PER_WEEK * min(self.memory.seen_s / HISTORY_S, 1))
        return max(1, _ABOVE_NOISE * peaks[allowed]) if len(peaks) > allowed and self.memory.seen_s >= HOUR_S else 1

    def _add(self, stretch: Stretch, at: int, gain: float) -> None:
        stretch.score += gain
        if stretch.score > stretch.peak:
            stretch.peak, stretch.end = stretch.score, at + BLOCK_S
        if stretch.score <= max(stretch.peak - 0.99, 0) or stretch.is_new_normal:
            self._close(stretch)

    def _close(self, stretch: Stretch) -> None:
        memory, question = self.memory, QUESTIONS[stretch.question]
        del memory.open[f"{stretch.question} {stretch.server}"]
        stretch.is_open = False
        if stretch.peak >= 1:
            memory.ended.append(stretch)
        if stretch.is_alarm:
            memory.slow_times.append((stretch.start, stretch.end))
        if stretch.is_alarm and stretch.is_new_normal:
            self.sample = self.sample.filter(stretch.start <= _AT)
        elif stretch.is_alarm and question.is_fault:
            is_slow = (pl.col("server") == stretch.server) & _AT.is_between(stretch.start, stretch.end)
            self.sample = self.sample.filter(~is_slow)
        elif question.is_calibrated and stretch.peak * _ABOVE_NOISE > 1:
            memory.noise.append((stretch.end, stretch.question, stretch.peak))

    def _forget(self, now: int) -> None:
        memory, oldest = self.memory, now - HISTORY_S
        memory.noise = [entry for entry in memory.noise if entry[0] >= oldest]
        memory.slow_times = [(start, end) for start, end in memory.slow_times if end >= oldest]
        sample = self.sample
        if sample.height > _SAMPLE_BLOCKS:
            # Multiplying by the golden ratio spreads the blocks that are kept evenly over time and servers.
            offsets = {server: zlib.crc32(server.encode()) for server in sample["server"].unique()}
            lot = (_AT // BLOCK_S + pl.col("server").replace_strict(offsets)) * 0.6180339887498949 % 1
            sample = sample.filter(lot.rank("ordinal") <= _SAMPLE_BLOCKS)
        self.sample = sample.rechunk()
