"""What an engine's step costs, fitted to a deployment's blocks of work."""

from dataclasses import dataclass, replace
from itertools import product
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]

FEWEST_BLOCKS = 3
# Ranges are meant to hold the truth nine times in ten.
Z90 = 1.645
# Work is inside the fitted range up to this factor past its edge.
_REACH = 1.35
_BLOCKS_PAST_RANGE = 5
# Before any data: each cost as a share of a step's usual time on a GPU, and how far from that it may well be. About
# 200 tokens of arithmetic, or 150,000 cached ones, take as long as reading the weights. Data that disagree override it.
_USUAL_COSTS = np.array([0.8, 1 / 300, 0.03, 1 / 150_000, 1 / 200, 1 / 200 / 50_000])
_COST_SPREADS = np.array([1.0, 1 / 100, 0.25, 1 / 100_000, 1 / 200, 1 / 200 / 3000])
# Where the data cannot tell a straight rise from one that levels off, the fit takes the straight one. It promises less.
_FITTED_SPREADS = _COST_SPREADS * [1, 1, 0.1, 1, 1, 1]
# The first round is looser, so that it can find a CPU's costs.
_FIRST_LOOSENESS = np.array([1, 30, 1, 10, 10, 10])
# A prompt's measured time also holds other prompts' chunks and the front end's work, so it is a loose guide.
_PREFILL_SPREAD = 0.3
# Neighbouring blocks err alike, and the formula is not exact, so more blocks than this add no certainty.
_MOST_INDEPENDENT_BLOCKS = 200
_LEAST_ERROR = 0.005
_ROUNDS = 8
# A block this many standard errors off has half its weight (Cauchy's loss, at 95% efficiency).
_OUTLIER = 2.4
# With more noise than this, a gauge mostly reads 0, and its rare high readings are no outliers.
_SKEWED = 0.3
_MAD_TO_SD = 1.4826
_NEIGHBOURS = 2


@dataclass(frozen=True)
class SpeedModel:
    """A step takes the sum of six costs, in seconds. It holds only floats, so it can be stored as JSON."""

    floor_s: float
    """Reading the weights, for one request."""
    request_s: float
    """For each request in the batch."""
    experts_s: float
    """Times the batch's logarithm. In a mixture of experts, each further request touches fewer new weights."""
    cached_token_s: float
    """For each token of KV cache that is read."""
    prompt_token_s: float
    """For each prompt token that is computed."""
    attention_s: float
    """For each of those, times the length of its prompt."""
    prompt_length: float
    """The usual length, for callers that give none."""
    error: float
    """The relative standard deviation of a healthy block's `step_s` around the model, beyond its `noise`."""
    least_batch: float
    most_batch: float
    most_cached_tokens: float
    most_prompt_tokens: float
    """The range of work that it was fitted on."""
    covariance: tuple[tuple[float, ...], ...]
    """Of the six costs."""

    @property
    def costs(self) -> Floats:
        return np.array([getattr(self, name) for name in _COSTS])

    def step_s(
        self,
        batch: ArrayLike,
        cached_tokens: ArrayLike,
        prompt_tokens: ArrayLike,
        prompt_length: ArrayLike | None = None,
    ) -> Floats:
        """For numbers or arrays of them."""
        length = self.prompt_length if prompt_length is None else prompt_length
        return np.asarray(terms(batch, cached_tokens, prompt_tokens, length) @ self.costs)

    def prefill_s(self, tokens: ArrayLike) -> Floats:
        """The time to compute a prompt on an idle engine."""
        return self.step_s(1, 0, tokens, tokens)

    def expected_s(self, blocks: pl.DataFrame) -> Floats:
        """What `step_s` should have been in each block."""
        return np.asarray(terms_of(blocks) @ self.costs)

    def doubt(self, work: Floats) -> Floats:
        """The relative standard error of the model itself, for rows of `terms`. It grows away from the fitted work."""
        variance = np.einsum("...i,ij,...j", work, np.array(self.covariance), work)
        return np.asarray(np.sqrt(np.maximum(variance, 0)) / (work @ self.costs))

    def covers(self, blocks: pl.DataFrame) -> NDArray[np.bool_]:
        """Whether each block's work is no heavier than what the model was fitted on."""
        most = np.array([self.most_batch, self.most_cached_tokens, self.most_prompt_tokens])
        work = blocks.select("batch", "cached_tokens", "prompt_tokens").to_numpy()
        return np.asarray((work <= _REACH * most + 1).all(axis=1))

    def with_costs(self, costs: Floats) -> Self:
        return replace(self, **dict(zip(_COSTS, costs.tolist(), strict=True)))

    def between(self, known: Floats, asked: Floats, errors: float) -> Self:
        """The likeliest model that is as fast at the `known` work, and this many standard errors slower at the `asked`.

        Both are rows of `terms`.
        """
        way = asked - known * (asked @ self.costs) / (known @ self.costs)
        direction = np.array(self.covariance) @ way
        if (variance := way @ direction) <= 0:
            return self
        costs = np.maximum(self.costs + errors * direction / np.sqrt(variance), self.costs / 10)
        return self.with_costs(costs * (known @ self.costs) / (known @ costs))


_COSTS = ("floor_s", "request_s", "experts_s", "cached_token_s", "prompt_token_s", "attention_s")
_WORK = ("batch", "cached_tokens", "prompt_tokens", "prompt_length")
_COST_SUBSETS = np.array(list(product((0.0, 1.0), repeat=len(_COSTS))))


def terms(batch: ArrayLike, cached_tokens: ArrayLike, prompt_tokens: ArrayLike, prompt_length: ArrayLike) -> Floats:
    """What each of the six costs is multiplied by, in the last axis."""
    batch, cached, prompt, length = np.broadcast_arrays(
        np.maximum(batch, 1.0), cached_tokens, prompt_tokens, prompt_length
    )
    return np.stack([np.ones_like(batch), batch, np.log(batch), cached, prompt, prompt * length], axis=-1)


def terms_of(blocks: pl.DataFrame) -> Floats:
    return terms(*blocks.select(_WORK).to_numpy().T)


def fit_speed(blocks: pl.DataFrame, *, trusts_blocks: bool = False) -> SpeedModel | None:
    """Least squares on relative errors, with no negative cost. None for too few blocks.

    Blocks far from the rest lose their weight, so a faulty stretch does not bend the fit. Costs that the blocks cannot
    tell apart stay near their usual values, and `covariance` says so. `trusts_blocks` is for a few blocks that all
    matter: each keeps its weight, and the usual values count for little.
    """
    # Timings and gauges do not measure quite the same, so only one of them is fitted.
    is_timed = bool(blocks["is_timed"].sum() >= max(FEWEST_BLOCKS, blocks.height / 4))
    blocks = blocks.filter(is_timed=is_timed)
    if blocks.height < FEWEST_BLOCKS:
        return None
    observed, noise, steps = blocks.select("step_s", "noise", "steps").to_numpy().T
    usual_s = float(np.median(observed) if is_timed else np.average(observed, weights=steps))
    if usual_s <= 0:
        return None
    prefill, units, costs = _measured_prefill(blocks), usual_s * _COST_SPREADS, None
    expected, work = np.full(len(observed), usual_s), terms_of(blocks)
    as_read = blocks.select(_WORK).to_numpy().T
    for _ in range(_ROUNDS):
        if not is_timed:
            work = _without_gauge_noise(as_read, observed, steps, expected)
        misses = observed / expected - 1
        error = _error(misses, noise)
        spread = np.hypot(error, noise)
        trust = np.where(trusts_blocks | (noise >= _SKEWED), 1, 1 / (1 + (misses / spread / _OUTLIER) ** 2))
        weights = np.sqrt(trust * min(1, _MOST_INDEPENDENT_BLOCKS / len(observed))) / spread / expected
        prior, prior_targets = _prior(usual_s, None if trusts_blocks else costs, prefill, _FITTED_SPREADS)
        rows = np.vstack([work * weights[:, None], prior]) * units
        costs = _least_squares_above_zero(rows, np.concatenate([observed * weights, prior_targets])) * units
        expected = np.maximum(work @ costs, usual_s / 100)
    assert costs is not None
    rows = np.vstack([work * weights[:, None], _prior(usual_s, costs, prefill, _COST_SPREADS)[0]]) * units
    covariance = np.linalg.inv(rows.T @ rows) * np.outer(units, units)
    trusted = work[trust >= np.quantile(trust, 0.1)]
    least, most = np.quantile(trusted, [0.01, max(0.995, 1 - _BLOCKS_PAST_RANGE / len(trusted))], axis=0)
    return SpeedModel(
        **dict(zip(_COSTS, costs.tolist(), strict=True)),
        prompt_length=float(np.median(blocks["prompt_length"].to_numpy())),
        error=_error(observed / expected - 1, noise),
        least_batch=float(least[1]),
        most_batch=float(most[1]),
        most_cached_tokens=float(most[3]),
        most_prompt_tokens=float(most[4]),
        covariance=tuple(map(tuple, covariance.tolist())),
    )


def _least_squares_above_zero(rows: Floats, targets: Floats) -> Floats:
    """The best fit without a negative cost is the plain fit of some subset of the costs, so all 64 are tried.

    SciPy's `nnls` gives the same, but takes as long to import as polars and DuckDB together.
    """
    norms = np.linalg.norm(rows, axis=0)
    rows, is_used = rows / norms, _COST_SUBSETS
    moments = rows.T @ targets * is_used
    products = np.where(is_used[:, :, None] * is_used[:, None, :], rows.T @ rows, np.eye(len(norms)))
    fits = np.linalg.solve(products, moments[:, :, None])[:, :, 0]
    explained = np.where((fits >= 0).all(axis=1), (fits * moments).sum(axis=1), -np.inf)
    return np.asarray(fits[explained.argmax()] / norms)


def _error(misses: Floats, noise: Floats) -> float:
    variance = (_MAD_TO_SD * np.median(np.abs(misses))) ** 2 - np.median(noise) ** 2
    return float(np.sqrt(max(variance, _LEAST_ERROR**2)))


def _measured_prefill(blocks: pl.DataFrame) -> tuple[Floats, float] | None:
    """The terms of a step that computes a usual prompt, and the time that this was seen to take."""
    prompts = blocks.filter(pl.col("prefill_s") > 0, pl.col("computed_length") > 0)
    if prompts.height < FEWEST_BLOCKS:
        return None
    prefill_s, tokens, length = prompts.select(pl.median("prefill_s", "computed_length", "prompt_length")).row(0)
    return terms(1, 0, tokens, length), prefill_s


def _prior(
    usual_s: float, costs: Floats | None, prefill: tuple[Floats, float] | None, shares: Floats
) -> tuple[Floats, Floats]:
    """Equations for what is believed apart from the step times. A belief is loosened as far as the last fit left it."""
    usual, spreads = usual_s * _USUAL_COSTS, usual_s * shares
    spreads = spreads * _FIRST_LOOSENESS if costs is None else np.hypot(spreads, (costs - usual) / _OUTLIER)
    rows, targets = np.diag(1 / spreads), usual / spreads
    if prefill is None:
        return rows, targets
    work, prefill_s = prefill
    return np.vstack([rows, work / (_PREFILL_SPREAD * prefill_s)]), np.append(targets, 1 / _PREFILL_SPREAD)


def _without_gauge_noise(as_read: Floats, observed: Floats, steps: Floats, expected: Floats) -> Floats:
    """Rows of `terms`, had each block's gauge read what the model and the neighbouring blocks suggest.

    A gauge that reads high by chance raises both the batch and the step time, which would look like a cost.
    """
    batch, cached_tokens, prompt_tokens, prompt_length = as_read
    window = np.r_[np.ones(_NEIGHBOURS), 0, np.ones(_NEIGHBOURS)]
    seen_s, expected_s = (np.convolve(s * steps, window)[_NEIGHBOURS:-_NEIGHBOURS] for s in (observed, expected))
    factor = np.divide(expected * seen_s / expected_s, observed, out=np.ones(len(steps)), where=observed > 0)
    likely_batch = np.maximum(batch * factor, 1)
    return terms(likely_batch, cached_tokens * likely_batch / batch, prompt_tokens * factor, prompt_length)
