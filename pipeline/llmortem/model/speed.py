"""What an engine's step costs, fitted to a deployment's blocks of work."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]

FEWEST_BLOCKS = 3
# Work is inside the fitted range up to this factor past its edge.
_REACH = 1.35
# Before any data: the share of a typical step that each cost takes, and how far from that it may well be.
_USUAL_SHARES = np.array([0.75, 0.03, 0.0, 0.1, 0.1, 0.0])
_SHARE_SPREADS = np.array([1.0, 0.25, 0.12, 0.25, 0.3, 0.1])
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

    def shifted(self, work: Floats, errors: float) -> Self:
        """The likeliest model that is this many standard errors slower at one row of `terms`."""
        direction = np.array(self.covariance) @ work
        return self.with_costs(np.maximum(self.costs + errors * direction / np.sqrt(work @ direction), self.costs / 10))


_COSTS = ("floor_s", "request_s", "experts_s", "cached_token_s", "prompt_token_s", "attention_s")


def terms(batch: ArrayLike, cached_tokens: ArrayLike, prompt_tokens: ArrayLike, prompt_length: ArrayLike) -> Floats:
    """What each of the six costs is multiplied by, in the last axis."""
    batch, cached, prompt, length = np.broadcast_arrays(
        np.maximum(batch, 1.0), cached_tokens, prompt_tokens, prompt_length
    )
    return np.stack([np.ones_like(batch), batch, np.log(batch), cached, prompt, prompt * length], axis=-1)


def terms_of(blocks: pl.DataFrame) -> Floats:
    return terms(*blocks.select("batch", "cached_tokens", "prompt_tokens", "prompt_length").to_numpy().T)


def fit_speed(blocks: pl.DataFrame) -> SpeedModel | None:
    """Least squares on relative errors, with no negative cost. None for too few blocks.

    Blocks far from the rest lose their weight, so a faulty stretch does not bend the fit. Costs that the blocks cannot
    tell apart stay near their usual shares, and `covariance` says so.
    """
    from scipy.optimize import nnls

    if blocks["is_timed"].sum() >= max(FEWEST_BLOCKS, blocks.height / 4):
        blocks = blocks.filter("is_timed")
    if blocks.height < FEWEST_BLOCKS:
        return None
    observed, noise, steps = blocks.select("step_s", "noise", "steps").to_numpy().T
    is_timed, seen = blocks["is_timed"].to_numpy(), terms_of(blocks)
    usual_s = float(np.median(observed) if is_timed.all() else np.average(observed, weights=steps))
    if usual_s <= 0:
        return None
    prior, prior_targets, units = _prior(blocks, seen, usual_s)
    expected, work = np.full(len(observed), usual_s), seen
    for _ in range(_ROUNDS):
        if not is_timed.all():
            work = _without_gauge_noise(blocks, expected)
        misses = observed / expected - 1
        error = _error(misses, noise)
        spread = np.hypot(error, noise)
        trust = np.where(noise < _SKEWED, 1 / (1 + (misses / spread / _OUTLIER) ** 2), 1)
        weights = np.sqrt(trust * min(1, _MOST_INDEPENDENT_BLOCKS / len(observed))) / spread / expected
        rows = np.vstack([work * units * weights[:, None], prior])
        costs = nnls(rows, np.concatenate([observed * weights, prior_targets]), maxiter=1000)[0] * units
        expected = np.maximum(work @ costs, usual_s / 100)
    covariance = np.linalg.inv(rows.T @ rows) * np.outer(units, units)
    trusted = work[trust >= np.quantile(trust, 0.1)]
    least, most = np.quantile(trusted, [0.01, 0.995], axis=0)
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


def _error(misses: Floats, noise: Floats) -> float:
    variance = (_MAD_TO_SD * np.median(np.abs(misses))) ** 2 - np.median(noise) ** 2
    return float(np.sqrt(max(variance, _LEAST_ERROR**2)))


def _prior(blocks: pl.DataFrame, work: Floats, usual_s: float) -> tuple[Floats, Floats, Floats]:
    """Equations for what is believed before the fit, their targets, and the unit in which each cost is solved for."""
    # Without these least amounts, a term that hardly occurs could take any cost.
    typical = np.maximum(work.mean(axis=0), [1, 4, 1, 2000, 2, 2000])
    units = usual_s / typical
    rows, targets = np.diag(1 / _SHARE_SPREADS), _USUAL_SHARES / _SHARE_SPREADS
    prompts = blocks.filter(pl.col("prefill_s") > 0, pl.col("computed_length") > 0)
    if prompts.height < FEWEST_BLOCKS:
        return rows, targets, units
    prefill_s, tokens, length = prompts.select(pl.median("prefill_s", "computed_length", "prompt_length")).row(0)
    spread = _PREFILL_SPREAD * prefill_s
    # The measured time takes the place of the usual share.
    rows[4], targets[4] = terms(1, 0, tokens, length) * units / spread, prefill_s / spread
    return rows, targets, units


def _without_gauge_noise(blocks: pl.DataFrame, expected: Floats) -> Floats:
    """Rows of `terms`, had each block's gauge read what the model and the neighbouring blocks suggest.

    A gauge that reads high by chance raises both the batch and the step time, which would look like a cost.
    """
    observed, steps = blocks.select("step_s", "steps").to_numpy().T
    window = np.r_[np.ones(_NEIGHBOURS), 0, np.ones(_NEIGHBOURS)]
    seen_s, expected_s = (np.convolve(s * steps, window)[_NEIGHBOURS:-_NEIGHBOURS] for s in (observed, expected))
    is_gauged = ~blocks["is_timed"].to_numpy() & (observed > 0)
    factor = pl.Series(np.divide(expected * seen_s / expected_s, observed, out=np.ones(len(steps)), where=is_gauged))
    batch = (pl.col("batch") * factor).clip(1)
    cached_tokens = pl.col("cached_tokens") * batch / pl.col("batch")
    return terms_of(
        blocks.with_columns(batch=batch, cached_tokens=cached_tokens, prompt_tokens=pl.col("prompt_tokens") * factor)
    )
