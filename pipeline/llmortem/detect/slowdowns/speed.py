"""A server's speed as a function of its work, to tell a busier engine from a slower one."""

import math
from dataclasses import dataclass

import numpy as np

from llmortem.detect.slowdowns.steps import Floats, Steps

# Each block must average out the noise of gauges, which are snapshots.
_BLOCK_S, _FEWEST_BLOCKS = 30, 6
_WIDE_RANGE = 2
_REACH = 1.35
_MOST_DRAFTED_SHARE = 0.95


@dataclass(frozen=True)
class SpeedModel:
    """An engine step takes `step_s + request_s * batch + prompt_token_s * prompt tokens computed in the step`."""

    step_s: float
    request_s: float
    prompt_token_s: float
    most_output_rate: float
    most_prompt_rate: float
    """The heaviest load that it was fitted on, in tokens per second. Past that it is a guess."""

    def step_time(self, batch: float, prompt_tokens: float = 0) -> float:
        return self.step_s + self.request_s * batch + self.prompt_token_s * prompt_tokens

    def covers(self, steps: Steps) -> bool:
        is_heavier = steps.mean("prompt_rate") > _REACH * self.most_prompt_rate
        return steps.mean("output_rate") <= _REACH * self.most_output_rate and not is_heavier

    def slowness(self, steps: Steps, token_time: str) -> float:
        """How many times as long as predicted the engine's steps took."""
        step_time, work, _, _ = _blocks(steps, token_time)
        predicted = work @ [self.step_s, self.request_s, self.prompt_token_s]
        return float(np.median(step_time / predicted)) if len(predicted) else math.nan


def fit_speed(token_time: str, *periods: Steps) -> SpeedModel | None:
    """Least squares without negative costs. None unless the batch varied enough to show what a request costs.

    `token_time` is the figure to fit: "token_time" where it is measured, else "estimated_token_time".
    """
    parts = [_blocks(steps, token_time) for steps in periods if steps.has(token_time)]
    if not parts:
        return None
    step_time, work, output_rate, prompt_rate = map(np.concatenate, zip(*parts, strict=True))
    if len(step_time) < _FEWEST_BLOCKS:
        return None
    small, large = np.quantile(work[:, 1], [0.1, 0.9])
    if large < _WIDE_RANGE * small:
        return None
    # Errors are relative, so that the busiest blocks do not decide alone.
    scaled, best, least_error = work / step_time[:, None], np.zeros(3), math.inf
    for terms in ([0], [0, 1], [0, 2], [1, 2], [0, 1, 2]):
        costs = np.zeros(3)
        costs[terms] = np.linalg.lstsq(scaled[:, terms], np.ones(len(scaled)))[0]
        if (costs >= 0).all() and (error := ((scaled @ costs - 1) ** 2).sum()) < least_error:
            best, least_error = costs, error
    return SpeedModel(*map(float, best), float(output_rate.max()), float(prompt_rate.max()))  # type: ignore[call-arg]


def tokens_per_step(drafted_share: float | Floats) -> Floats:
    """With speculation a step gives each request one token, and those of its drafts that are accepted."""
    return np.asarray(1 / (1 - np.minimum(np.nan_to_num(drafted_share), _MOST_DRAFTED_SHARE)))


def _blocks(steps: Steps, token_time: str) -> tuple[Floats, Floats, Floats, Floats]:
    """For each block: the step time, the model's three terms, and the rates of output and prompt tokens."""
    blocks = steps.blocks(least_s=_BLOCK_S) if len(steps) else np.zeros(0, np.intp)
    with np.errstate(divide="ignore", invalid="ignore"):
        per_token, output_rate, prompt_rate, drafted = (
            np.divide(*steps.by_block(figure, blocks))
            for figure in (token_time, "output_rate", "prompt_rate", "drafted_share")
        )
        step_time, batch, prompt_rate = (
            per_token * tokens_per_step(drafted),
            per_token * output_rate,
            np.nan_to_num(prompt_rate),
        )
        # A mean batch below 1 is a server that idles for part of the time, and works on one request otherwise.
        work = np.column_stack(
            [np.ones(len(batch)), np.maximum(batch, 1), prompt_rate * step_time / np.minimum(batch, 1)]
        )
    is_known = np.isfinite(work).all(axis=1) & (step_time > 0)
    return step_time[is_known], work[is_known], output_rate[is_known], prompt_rate[is_known]
