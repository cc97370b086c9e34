"""A deployment's model, tuned to reproduce its own history, and what it predicts with ranges."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from llmortem.measures.definitions import ANSWER_LENGTH, STEP_S
from llmortem.model.queue import Engine
from llmortem.model.speed import Z90, Floats, SpeedModel, terms
from llmortem.plan.engine import AS_IT_IS, Change, context_tokens
from llmortem.plan.history import History
from llmortem.plan.replay import Deployment, Replay, replay
from llmortem.plan.traffic import Traffic
from llmortem.plan.tuning import Observed, correction_of, tail_factors, tuned

OVERLOADED_WAIT_S = 30
FIGURES = ("latency_mean_s", "latency_p95_s", "ttft_mean_s", "ttft_p95_s", "token_time_mean_s")
MOST_REQUESTS = 12_000
# Each figure's relative standard error under work like the fitted one. They are set by the errors in docs/plan.md.
_LEAST_ERRORS = dict(zip(FIGURES, (0.02, 0.08, 0.1, 0.2, 0.015), strict=True))
# In a period that the model was not tuned to, they are this many times as large.
_OTHER_PERIOD = 1.5
# The formula's own relative error for each doubling of the batch beyond those that were seen.
_ERROR_PER_DOUBLING = 0.04
# Gauges show little of how speed follows the batch, and they count the time on the prompt as time per token.
_GAUGE_ERROR_PER_DOUBLING, _GAUGE_ERROR = 0.05, 0.05
# Traffic that gives this many times the usual number of requests is sampled anew. If that does not help, and it is
# this many times what a full batch gets through, it is not played.
_MOST_OVERRUN, _HOPELESS = 5, 5
# The rebuilt traffic is this much too heavy or too light. Near a limit, that decides the wait.
_TRAFFIC_ERROR = 0.02
# In another period, a burst may hold the first of these more requests, and the second as far as scrapes show bursts.
_OTHER_BURSTS = (0.5, 6)
# Load is counted in generated tokens at a batch of this size, or at the largest that the engine allows.
_FULL_BATCH = 64


@dataclass(frozen=True)
class Range:
    value: float | None = None
    low: float | None = None
    high: float | None = None
    """None beside a `low` is no upper bound."""


@dataclass(frozen=True)
class Prediction:
    figures: dict[str, Range]
    """For each of `FIGURES`."""
    is_overloaded: bool
    may_be_overloaded: bool = False
    batch: float = 1
    beyond: float = 1
    """How many times larger or smaller its batch is than any that was seen. 1 inside them."""


class Forecaster:
    """Tuned to the history since its last change of settings. Raises LookupError if that has no request to replay."""

    def __init__(self, period: History, speed: SpeedModel, engine: Engine, most_requests: int = MOST_REQUESTS) -> None:
        history = period.since_change
        self.history, self.observed = history, Observed.in_steps(history.steps)
        context = max(context_tokens(history), 1)
        tokens_per_step, usual_batch = np.average(
            history.blocks.select("tokens_per_step", "batch"), axis=0, weights=history.blocks["steps"]
        ).tolist()
        batch = max(min(engine.max_num_seqs, engine.kv_cache_tokens / context, _FULL_BATCH), 1)
        token_s = float(speed.step_s(batch, batch * context, 0)) / batch / tokens_per_step
        self.prompt_weight = round((speed.prompt_token_s + speed.attention_s * speed.prompt_length) / token_s, 4)
        self.full_load = 1 / token_s
        """The load that an engine gets through with a full batch."""
        self._context = context
        self.traffic = self.traffic_of(history, most_requests)
        self.period = self.traffic if history is period else self.traffic_of(period, most_requests)
        """The traffic that is predicted."""
        self.deployment, self._played = tuned(Deployment(speed, engine, tokens_per_step, usual_batch), self.traffic)
        # Against the whole period, the correction also makes up for the sample. Other traffic has another sample.
        self._correction = correction_of(self._played, self.observed, history)
        sampled = correction_of(self._played, Observed.in_steps(self.traffic.sampled_steps), history)
        self._sample_correction = replace(sampled, decode=sampled.token_time * self._decode_ratio())

    @cached_property
    def _tails(self) -> dict[str, float]:
        return tail_factors(self._correction.applied(self._played), self.history)

    def traffic_of(self, history: History, most_requests: int = MOST_REQUESTS, scale: float = 1) -> Traffic:
        context = context_tokens(history) if history.blocks.height else self._context
        return Traffic(history, self.prompt_weight, context, most_requests, scale)

    def replay(self, traffic: Traffic, change: Change, deployment: Deployment | None = None) -> Replay | None:
        is_known = traffic is self.traffic and change == AS_IT_IS and deployment is None
        played = self._played if is_known else replay(deployment or self.deployment, traffic, change)
        correction = self._correction if traffic is self.traffic else self._sample_correction
        return played and (
            correction if traffic.history is self.history else replace(correction, unexplained_s=0)
        ).applied(played)

    def tail_factor(self, name: str) -> float:
        return self._tails.get(name, 1)

    def predict(self, change: Change = AS_IT_IS, traffic: Traffic | None = None) -> Prediction:
        traffic = traffic or self.period
        if (expected := traffic.per_engine(change.traffic, change.replicas)) > _MOST_OVERRUN * MOST_REQUESTS:
            traffic = self.traffic_of(traffic.history, scale=expected / traffic.per_engine(1, None))
        load = traffic.steps.select((pl.col("load") * traffic.factor(change.traffic, change.replicas)).mean()).item()
        if (
            load > _HOPELESS * self.full_load * STEP_S
            and traffic.per_engine(change.traffic, change.replicas) > _MOST_OVERRUN * MOST_REQUESTS
        ):
            return Prediction(dict.fromkeys(FIGURES, Range()), is_overloaded=True)
        played = self.replay(traffic, change)
        if played is None:
            return Prediction(dict.fromkeys(FIGURES, Range()), is_overloaded=False)
        values = lows = highs = self.figures(played)
        if traffic is not self.traffic or change != AS_IT_IS:
            lows, highs = (self.figures(self.at_edge(traffic, change, played, side) or played) for side in (-1, 1))
        is_overloaded, beyond = values["ttft_mean_s"] > OVERLOADED_WAIT_S, self.beyond(played)
        is_unbounded = highs["ttft_mean_s"] > OVERLOADED_WAIT_S and change != AS_IT_IS
        figures = dict.fromkeys(FIGURES, Range())
        # More or less traffic holds other requests, whose sizes differ from the recorded ones by chance.
        by_chance = (
            0 if change.traffic == 1 else (min(change.traffic, 1) * float(traffic.steps["arrivals"].sum())) ** -0.5
        )
        for name, error in self._errors().items():
            error *= 1 if traffic.history is self.history else _OTHER_PERIOD
            spread = Z90 * math.hypot(error, by_chance if name != "token_time_mean_s" else 0)
            value, edges = values[name], (lows[name], values[name], highs[name])
            down, up = (math.hypot(math.log(edge / value), spread) for edge in (min(edges), max(edges)))
            has_top = name == "token_time_mean_s" or not is_unbounded
            figures[name] = Range(value, value / math.exp(down), value * math.exp(up) if has_top else None)
        return Prediction(figures, is_overloaded, is_unbounded, float(played.work[0]), beyond)

    def figures(self, played: Replay) -> dict[str, float]:
        added_s = max(played.mean(played.queue_s) - (self.observed.queue_s or 0), 0)

        def p95(name: str, times: Floats) -> float:
            """The history's tail says nothing about a queue that it did not have."""
            return float(played.quantile(times, 0.95) * self.tail_factor(name) ** (1 - added_s / played.mean(times)))

        return {
            "latency_mean_s": played.mean(played.latency_s),
            "latency_p95_s": p95("latency_s", played.latency_s),
            "ttft_mean_s": played.mean(played.ttft_s),
            "ttft_p95_s": p95("ttft_s", played.ttft_s),
            "token_time_mean_s": played.token_time_s,
        }

    def beyond(self, played: Replay) -> float:
        speed, batch = self.deployment.speed, played.work[0]
        # A mean of blocks hides that a request which arrives finds the others there, and adds itself.
        return float(max(batch / (speed.most_batch + 1), speed.least_batch / batch, 1))

    def edge(self, played: Replay, side: int) -> Deployment:
        """The fastest (-1) or slowest (1) deployment that the history allows, under the work of this replay."""
        # The tuning has settled the speed under the present work. Only the way from there is in doubt.
        speed = self.deployment.speed.between(self._terms(self._played.work), self._terms(played.work), side * Z90)
        error = _ERROR_PER_DOUBLING * math.log2(self.beyond(played))
        if not self.history.blocks["is_timed"].any():
            error += _GAUGE_ERROR_PER_DOUBLING * abs(math.log2(played.work[0] / self._played.work[0]))
        return replace(self.deployment, speed=speed).slowed((1 + Z90 * error) ** side)

    def at_edge(self, traffic: Traffic, change: Change, played: Replay, side: int) -> Replay | None:
        heavier = replace(change, traffic=change.traffic * (1 + _TRAFFIC_ERROR) ** side)
        deployment = self.edge(played, side)
        if traffic.history is not self.history:
            # The bursts inside a scrape were tuned to another period.
            more_s = (_OTHER_BURSTS[0] + _OTHER_BURSTS[1] * traffic.burst_share) / traffic.arrivals_per_s
            deployment = replace(deployment, burst_gap_s=deployment.burst_gap_s + more_s if side > 0 else 0)
        return self.replay(traffic, heavier, deployment)

    def _decode_ratio(self) -> float:
        """The time after the first token, over that of its tokens. A client's clock also sees the network."""
        latency_s, ttft_s, token_time_s, *_ = self.observed
        tokens = self.history.steps.select(ANSWER_LENGTH.value).item()
        return (
            max(latency_s - ttft_s, 1e-6) / tokens / token_time_s
            if latency_s and ttft_s and token_time_s and tokens
            else 1
        )

    def _terms(self, work: Floats) -> Floats:
        return terms(work[0], work[1], work[2], self.traffic.prompt_length)

    def _errors(self) -> dict[str, float]:
        """For the figures that the data can give. A log has no first-token times, and no spread of any time."""
        blocks = self.history.blocks
        noise = blocks.select(((pl.col("noise") * pl.col("steps")) ** 2).sum().sqrt() / pl.sum("steps")).item()
        noise = noise if blocks["is_timed"].any() else math.hypot(noise, _GAUGE_ERROR)
        known = ["token_time_mean_s"]
        known += ["latency_mean_s"] if self.history.has_requests else []
        known += ["ttft_mean_s"] if self.observed.ttft_s else []
        known += [name.replace("_s", "_p95_s") for name in self._tails]
        return {name: math.hypot(_LEAST_ERRORS[name], noise) for name in FIGURES if name in known}
