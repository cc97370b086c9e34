"""Does the engine take longer for this work than its model says?

A block shows only mean work, and a scrape averages a burst away. So each figure comes twice: as it is seen, and less
the most that unseen work could explain.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from llmortem.detect.slowdowns.baseline import Baseline, column
from llmortem.detect.slowdowns.blocks import BLOCK_S
from llmortem.model.speed import Floats, SpeedModel, terms_of

# The bounds on a burst's cost are rough, so each is taken this many times.
_SAFETY = 2
# Prompts cost more in a step that is already full than in one with compute to spare, and the model has one price.
_PROMPT_COST_ERROR = 0.5
# A full cache preempts requests, and no counter shows the work of computing them again.
_FULL_CACHE, _RECOMPUTING = 0.9, 1.5
# Slow tokens come by the thousand in every block, and need no more weight than this. Slow requests are rare.
_MOST_TOKEN_TAIL = 1.16


@dataclass(frozen=True)
class Engine:
    blocks: pl.DataFrame
    baseline: Baseline
    model: SpeedModel

    def __getitem__(self, name: str) -> Floats:
        return column(self.blocks, name)

    def slowness(self) -> tuple[Floats, Floats]:
        """How many times as long as expected the steps took."""
        return self._ratio, self._unexplained(self._burst_s)

    def tail_growth(self) -> tuple[Floats, Floats]:
        """1, plus the added share of the time that went into the tail."""
        growth = 1 + self["tail_share"] - self.baseline.quantile(pl.col("tail_share"), 0.5)
        # Slow tokens must also show in their block's mean. A slow request is booked later than the time that it lost.
        is_of_requests = self["is_tail_of_requests"] == 1
        in_mean = np.where(is_of_requests, growth, self._ratio)
        growth = np.minimum(growth, np.where(is_of_requests, np.inf, np.minimum(in_mean, _MOST_TOKEN_TAIL))).clip(1)
        # A step that is long because of prompts is long for those prompts too, and holds up whoever is decoding: the
        # usual batch, and the first half of the burst. A pause holds up requests in the queue instead.
        in_long_steps = self["arrivals"] * self._shared_prefill_s(1) / self["tail_gap_s"]
        held_up = self["batch"] + in_long_steps * self["resolution_s"] / BLOCK_S / 2
        long_steps_s = _SAFETY * in_long_steps * self._prefill_alone_s * held_up / self["steps"]
        # Where the usual prompt is itself such a step, the model's error on prompts is all in the tail.
        is_long = (2 * self._prefill_alone_s / self["tail_gap_s"]).clip(0, 1)
        long_steps_s += is_long * _PROMPT_COST_ERROR * self._prompts_s(self.blocks)
        # A request waits for half a pause at most, on average. A longer queue is that of a burst.
        is_any_burst = is_of_requests | (2 * self["queue_s"] > self["tail_gap_s"])
        burst_s = np.where(is_any_burst, self._burst_s, np.fmin(long_steps_s, self._burst_s))
        return growth, np.minimum(growth, in_mean * self._unexplained(burst_s) / self._ratio)

    @cached_property
    def _work(self) -> pl.DataFrame:
        return self.blocks.with_columns(pl.col("batch", "cached_tokens", "prompt_tokens", "prompt_length").fill_null(0))

    @cached_property
    def _expected_s(self) -> Floats:
        return self.model.expected_s(self._work)

    @cached_property
    def _ratio(self) -> Floats:
        return self["step_s"] / self._expected_s / self.baseline.speed_of_servers(self.blocks)

    @cached_property
    def _prefill_alone_s(self) -> Floats:
        return self.model.prefill_s(np.nan_to_num(self["computed_length"]))

    def _shared_prefill_s(self, slowness: float | Floats) -> Floats:
        """The part of the mean prefill that went into other requests' prompts."""
        return np.maximum(self["prefill_s"] - self._prefill_alone_s * slowness, 0)

    @cached_property
    def _burst_s(self) -> Floats:
        """The most that bursts added to the mean step.

        Their requests give them away by queueing and sharing their prefill steps, and those that are decoding
        meanwhile lose about as much time. Any request waits up to one step to be admitted.
        """
        queue_s = np.fmax(self["queue_s"] - self["step_s"], 0)
        waited_s = (self._shared_prefill_s(np.maximum(self._ratio, 1)) + queue_s) * self["arrivals"] / self["steps"]
        burst_s = np.where(np.isnan(waited_s), np.where(self["waiting"] > 0, np.inf, 0), _SAFETY * waited_s)
        # A burst lasts at least as long as its requests. Where those take most of a scrape interval, it hides little.
        denser = np.fmax(self["resolution_s"] * self["arrivals"] / self["spent_s"], 1)
        densest_s = _SAFETY * self._expected_s * (denser - 1)
        return np.where(self["is_timed"] == 1, np.minimum(burst_s, densest_s), burst_s)

    def _unexplained(self, burst_s: Floats) -> Floats:
        # A few readings of a gauge can all be low by chance, and then the model is too sure of itself.
        chance = np.nansum(column(self.baseline.sound_blocks, "noise") ** -2) ** -0.5
        doubt = np.maximum(self.model.doubt(terms_of(self._work)), _SAFETY * chance)
        longest_s = self._expected_s * (1 + _SAFETY * doubt) + burst_s
        longest_s = (longest_s + self._more_prompts_s) * self._beyond_model
        longest_s *= np.where(self["kv_usage"] >= _FULL_CACHE, _RECOMPUTING, 1)
        return np.asarray(self._ratio * self._expected_s / longest_s)

    def _prompts_s(self, blocks: pl.DataFrame) -> Floats:
        """The part of a step that the model gives to other requests' prompts."""
        with_prompts_s = self.model.step_s(1, 0, column(blocks, "prompt_tokens"), column(blocks, "prompt_length"))
        return with_prompts_s - self.model.step_s(1, 0, 0)

    @cached_property
    def _more_prompts_s(self) -> Floats:
        """What more prompt work than usual may add to a step, beyond what the model gives it."""

        def added(cost_s: Callable[[pl.DataFrame], Floats]) -> Floats:
            usual_s = self.baseline.quantile(pl.lit(pl.Series(cost_s(self.baseline.blocks))), 0.8)
            return np.asarray(np.fmax(cost_s(self.blocks) - usual_s, 0))

        # Where first tokens are not timed, a step's time includes a share of its own request's prefill.
        own_s = added(lambda rows: self.baseline.prompts_need_s(rows) / column(rows, "steps"))
        return np.where(np.isnan(self["first_tokens_s"]), _SAFETY * own_s, added(self._prompts_s) * _PROMPT_COST_ERROR)

    @cached_property
    def _beyond_model(self) -> Floats:
        """Past the loads that it has seen the model is a guess, but twice the work takes at most twice the time."""
        loads = (pl.col("output"), pl.col("computed"), pl.col("cached_tokens") / pl.col("batch"))
        most = self.baseline.sound_blocks.select(load.quantile(0.99, "higher") for load in loads).cast(pl.Float64)
        growth = np.fmax.reduce(self.blocks.select(loads).to_numpy() / most.to_numpy(), axis=1, initial=1)
        return np.where(self.model.covers(self._work), 1, growth)
