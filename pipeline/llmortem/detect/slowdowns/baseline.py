"""What is usual for a deployment, from a sample of its blocks."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl

from llmortem.detect.slowdowns.blocks import BLOCK_S
from llmortem.model.speed import FEWEST_BLOCKS, Floats, SpeedModel, fit_speed

_MAD_TO_SD = 1.4826
FEWEST_REQUESTS = 20
# A server's own speed is known from this many blocks, over this long. Until then it is held against its siblings.
_FEWEST_OWN_BLOCKS, _OWN_SPEED_S = 10, 3600
# Long answers keep a block busy in which no request begins. This many tokens count as one request.
_TOKENS_PER_REQUEST = 500


def column(blocks: pl.DataFrame, name: str) -> Floats:
    """NaN where unknown."""
    return blocks[name].cast(pl.Float64).to_numpy()


class Usual(NamedTuple):
    median: float
    spread: float
    """The standard deviation of the logarithm, beyond what sampling explains."""
    most: float


def usual(values: Floats, weights: Floats, noise: Floats) -> Usual:
    """Of a figure of blocks in order of time, each with its relative standard error. NaN if they hold too little."""
    is_known = np.isfinite(values + weights + noise) & (weights > 0)
    values, weights, requests = values[is_known], weights[is_known], noise[is_known] ** -2
    if len(values) < FEWEST_BLOCKS or requests.sum() < FEWEST_REQUESTS or not values.any():
        return Usual(np.nan, np.nan, np.nan)
    # Thin blocks say little alone, so neighbours are pooled. What is left over joins the last pool.
    pools = np.minimum((requests.cumsum() - requests) // FEWEST_REQUESTS, requests.sum() // FEWEST_REQUESTS - 1)
    pools = np.unique(pools, return_inverse=True)[1]
    totals = np.bincount(pools, weights)
    means = np.maximum(np.bincount(pools, values * weights) / totals, values.max() * 1e-6)
    logs = np.log(means / np.median(means))
    variance = (_MAD_TO_SD * np.median(np.abs(logs))) ** 2 - 1 / np.median(np.bincount(pools, requests))
    return Usual(float(np.median(means)), float(np.sqrt(max(variance, 0))), float(np.quantile(means, 0.99)))


@dataclass(frozen=True)
class Baseline:
    blocks: pl.DataFrame
    """Those from before anything that is slow now."""
    sound_blocks: pl.DataFrame
    """Those and the later ones in which the engine was not in doubt. They teach the model what heavier work costs."""

    @cached_property
    def model(self) -> SpeedModel | None:
        return fit_speed(self.sound_blocks.drop_nulls("step_s"))

    def quantile(self, figure: pl.Expr, share: float) -> float:
        found = self.blocks.select(figure.fill_nan(None).quantile(share, "higher")).item()
        return np.nan if found is None else float(found)

    @cached_property
    def span_s(self) -> float:
        return self.quantile(pl.col("at"), 1) - self.quantile(pl.col("at"), 0)

    @cached_property
    def hit_ratio(self) -> float:
        return self.quantile(pl.col("hit_ratio"), 0.5)

    @cached_property
    def tokens_per_step(self) -> float:
        return self.quantile(pl.col("tokens_per_step"), 0.5)

    def prompts_need_s(self, blocks: pl.DataFrame) -> Floats:
        """The time that each block's prompts need, each alone on the engine, with at least the usual prefix hits."""
        if self.model is None:
            return np.zeros(blocks.height)
        missed = np.fmin((1.01 - self.hit_ratio) / (1.01 - np.minimum(column(blocks, "hit_ratio"), 1)), 1)
        tokens, arrivals = np.nan_to_num(column(blocks, "computed") * missed), np.nan_to_num(column(blocks, "arrivals"))
        length = np.nan_to_num(column(blocks, "prompt_length"))
        first_step_s = self.model.step_s(1, 0, 0)
        return arrivals * first_step_s + self.model.step_s(1, 0, tokens, length) - first_step_s

    def token_needs_s(self, blocks: pl.DataFrame) -> Floats:
        """The same for one output token, with the usual share of accepted drafts."""
        if self.model is None:
            return np.full(blocks.height, np.nan)
        context = np.nan_to_num(column(blocks, "cached_tokens") / column(blocks, "batch"))
        return self.model.step_s(1, context, 0) / self.tokens_per_step

    def need_s(self, blocks: pl.DataFrame) -> Floats:
        """The time that each block's work needs. Without a model, every request is taken to need one second."""
        if self.model is None:
            return column(blocks, "arrivals")
        return self.prompts_need_s(blocks) + column(blocks, "output") * self.token_needs_s(blocks)

    def noise(self, blocks: pl.DataFrame) -> Floats:
        """The relative standard error of the time spent, from having few requests or few readings of a gauge."""
        requests = np.fmax(column(blocks, "arrivals"), column(blocks, "output") / _TOKENS_PER_REQUEST)
        readings = np.fmin(self.need_s(blocks), BLOCK_S * 100) / column(blocks, "resolution_s")
        return np.asarray(np.where(blocks["is_measured"].to_numpy(), requests, readings) ** -0.5)

    def speed_of_servers(self, blocks: pl.DataFrame) -> Floats:
        """For each block, how many times as long as the model says its server's steps usually take."""
        known = self.sound_blocks.drop_nulls("step_s")
        if self.model is None:
            return np.ones(blocks.height)
        ratio = pl.col("step_s") / pl.Series(self.model.expected_s(known))
        ratios = known.with_columns(ratio=ratio).group_by("server").agg(
            pl.when(pl.col("is_timed").all()).then(pl.median("ratio"))
            .otherwise((pl.col("ratio") * pl.col("steps")).sum() / pl.sum("steps")).clip(1),
            is_known=(pl.len() >= _FEWEST_OWN_BLOCKS) & (pl.max("at") - pl.min("at") >= _OWN_SPEED_S),
        ).filter("is_known")  # fmt: skip
        found = blocks["server"].replace_strict(ratios["server"], ratios["ratio"], default=1.0, return_dtype=pl.Float64)
        return found.to_numpy()
