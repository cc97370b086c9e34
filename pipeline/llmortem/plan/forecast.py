"""A deployment's model, tuned to reproduce its own history, and what it predicts with ranges."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from llmortem.measures.definitions import ANSWER_LENGTH, BY_NAME, LATENCY, STEP_S, TOKEN_TIME, TTFT
from llmortem.measures.histograms import quantile, share_above
from llmortem.model.queue import Engine
from llmortem.model.speed import Z90, Floats, SpeedModel, terms
from llmortem.plan.engine import Change, context_tokens
from llmortem.plan.history import History
from llmortem.plan.replay import Deployment, Replay, replay
from llmortem.plan.traffic import Traffic

OVERLOADED_WAIT_S = 30
FIGURES = ("latency_mean_s", "latency_p95_s", "ttft_mean_s", "ttft_p95_s", "token_time_mean_s")
AS_IT_IS = Change()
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
# The speed is tuned by at most this factor. A larger miss has another reason.
_MOST_TUNING = 1.5
# Mean sizes of a burst, beyond its first request, that are tried until the queue is as long as it was.
_BURSTS = (0, 0.5, 1.5, 4)
# In another period they may be larger by the first of these, and by the second as far as its scrapes show bursts.
_OTHER_BURSTS = (0.5, 6)
_CACHE_RATIOS = (1, 1.07, 1.15, 1.3)
_NOTICEABLE_MISS = 0.005
_NOTICEABLE_QUEUE, _MOST_QUEUE_FACTOR = 0.05, 5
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


class Observed(NamedTuple):
    latency_s: float | None
    ttft_s: float | None
    token_time_s: float | None
    prefill_s: float | None
    queue_s: float | None

    @classmethod
    def in_steps(cls, steps: pl.DataFrame) -> Self:
        measures = (LATENCY, TTFT, TOKEN_TIME, BY_NAME["prefill_mean_s"], BY_NAME["queue_mean_s"])
        return cls(*steps.select(measure.value.alias(measure.name) for measure in measures).row(0))

    def beyond_intake_s(self, played: Replay) -> float | None:
        """The time in the queue. Some engines count in it the rest of the step in which a request arrives."""
        if self.ttft_s is None:
            return self.queue_s
        most_s = max(self.ttft_s - (self.prefill_s or played.mean(played.prefill_s)) - played.mean(played.intake_s), 0)
        return most_s if self.queue_s is None else min(self.queue_s, most_s)


@dataclass(frozen=True)
class _Correction:
    """What is left between the replay and the history after tuning. All but the times are factors."""

    token_time: float
    decode: float
    prefill: float
    intake_s: float
    """Added to the wait before a request is queued, for the front end's work."""
    queue: float
    queue_s: float
    """The replay's mean time in the queue. Time beyond that comes from a change, and is not corrected."""
    unexplained_s: float
    prompt_tokens: float
    """Time in the queue that the replay does not have, and the prompt tokens in its steps. It falls with them."""
    tails: dict[str, float]

    def applied(self, played: Replay) -> Replay:
        queue = 1 + (self.queue - 1) * min(self.queue_s / max(played.mean(played.queue_s), 1e-9), 1)
        return replace(
            played,
            intake_s=played.intake_s + max(self.intake_s, -played.mean(played.intake_s)),
            queue_s=played.queue_s * queue + self.unexplained_s * min(played.work[2] / self.prompt_tokens, 1),
            prefill_s=played.prefill_s * self.prefill,
            decode_s=played.decode_s * self.decode,
            output_tokens=played.output_tokens * self.decode / self.token_time,
        )


class Forecaster:
    """Raises LookupError if the history has no request to replay."""

    def __init__(self, history: History, speed: SpeedModel, engine: Engine, most_requests: int = MOST_REQUESTS) -> None:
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
        self.deployment, self._played = _tuned(Deployment(speed, engine, tokens_per_step, usual_batch), self.traffic)
        # Against the whole period, the correction also makes up for the sample. Other traffic has another sample.
        self._correction = _correction(self._played, self.observed, history)
        sampled = _correction(self._played, Observed.in_steps(self.traffic.sampled_steps), history)
        self._sample_correction = replace(sampled, decode=sampled.token_time * self._decode_ratio(), unexplained_s=0)
        self.errors = self._errors()

    def traffic_of(self, history: History, most_requests: int = MOST_REQUESTS, scale: float = 1) -> Traffic:
        context = context_tokens(history) if history.blocks.height else self._context
        return Traffic(history, self.prompt_weight, context, most_requests, scale)

    def replay(self, traffic: Traffic, change: Change, deployment: Deployment | None = None) -> Replay | None:
        is_known = traffic is self.traffic and change == AS_IT_IS and deployment is None
        played = self._played if is_known else replay(deployment or self.deployment, traffic, change)
        return played and (self._correction if traffic is self.traffic else self._sample_correction).applied(played)

    def tail_factor(self, name: str) -> float:
        return self._correction.tails.get(name, 1)

    def predict(self, change: Change = AS_IT_IS, traffic: Traffic | None = None) -> Prediction:
        traffic = traffic or self.traffic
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
        for name, error in self.errors.items():
            error *= 1 if traffic.history is self.history else _OTHER_PERIOD
            spread = Z90 * math.hypot(error, by_chance if name != "token_time_mean_s" else 0)
            value, edges = values[name], (lows[name], values[name], highs[name])
            down, up = (math.hypot(math.log(edge / value), spread) for edge in (min(edges), max(edges)))
            has_top = name == "token_time_mean_s" or not is_unbounded
            figures[name] = Range(value, value / math.exp(down), value * math.exp(up) if has_top else None)
        return Prediction(figures, is_overloaded, is_unbounded, float(played.work[0]), beyond)

    def figures(self, played: Replay) -> dict[str, float]:
        return {
            "latency_mean_s": played.mean(played.latency_s),
            "latency_p95_s": played.quantile(played.latency_s, 0.95) * self.tail_factor("latency_s"),
            "ttft_mean_s": played.mean(played.ttft_s),
            "ttft_p95_s": played.quantile(played.ttft_s, 0.95) * self.tail_factor("ttft_s"),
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
        known += [name.replace("_s", "_p95_s") for name in self._correction.tails]
        return {name: math.hypot(_LEAST_ERRORS[name], noise) for name in FIGURES if name in known}


def _tuned(deployment: Deployment, traffic: Traffic) -> tuple[Deployment, Replay]:
    """Tunes the speed to the time per token, and then the bursts or the cache to the time in the queue."""

    def played_with(deployment: Deployment) -> Replay:
        if (played := replay(deployment, traffic, AS_IT_IS)) is None:
            raise LookupError(traffic.history.deployment)
        return played

    observed, played = Observed.in_steps(traffic.sampled_steps), played_with(deployment)
    if observed.token_time_s and abs(observed.token_time_s / played.token_time_s - 1) > _NOTICEABLE_MISS:
        # A slower engine has larger batches, which slow it further. So the change needed is less than the miss.
        floor_share = deployment.speed.floor_s / (played.token_time_s * deployment.tokens_per_step)
        factor = (observed.token_time_s / played.token_time_s) ** float(np.clip(floor_share, 0.3, 1))
        deployment = deployment.slowed(float(np.clip(factor, 1 / _MOST_TUNING, _MOST_TUNING)))
        played = played_with(deployment)
    if (queue_s := observed.queue_s) is None:
        return deployment, played

    def miss_of(played: Replay) -> float:
        """Bursts slow every prompt. Where first tokens were quick, a queue came from a few overloads instead."""
        ttft_miss_s = played.mean(played.ttft_s) - observed.ttft_s if observed.ttft_s else -math.inf
        return max(played.mean(played.queue_s) - (observed.beyond_intake_s(played) or 0), ttft_miss_s)

    miss_s = miss_of(played)
    if abs(miss_s) < _NOTICEABLE_QUEUE * played.mean(played.ttft_s):
        return deployment, played
    if miss_s < 0:
        name, values = "burst_gap_s", [burst / traffic.arrivals_per_s for burst in _BURSTS]
    elif played.limit == "kv_cache_tokens" and played.mean(played.queue_s) > queue_s:
        name, values = "cache_ratio", list(_CACHE_RATIOS)
    else:
        return deployment, played
    for last, value in pairwise(values):
        played = played_with(replace(deployment, **{name: value}))  # type: ignore[arg-type]
        last_miss_s, miss_s = miss_s, miss_of(played)
        if miss_s * last_miss_s <= 0:
            between = last + (value - last) * last_miss_s / (last_miss_s - miss_s)
            deployment = replace(deployment, **{name: between})  # type: ignore[arg-type]
            return deployment, played_with(deployment)
    return replace(deployment, **{name: values[-1]}), played  # type: ignore[arg-type]


def _correction(played: Replay, observed: Observed, history: History) -> _Correction:
    intake_s, queue_s, prefill_s = map(played.mean, (played.intake_s, played.queue_s, played.prefill_s))
    token_time = observed.token_time_s / played.token_time_s if observed.token_time_s else 1
    ttft_s = observed.ttft_s or intake_s + (observed.queue_s or queue_s) + prefill_s
    true_queue_s = queue_s if (seen_s := observed.beyond_intake_s(played)) is None else seen_s
    true_prefill_s = min(observed.prefill_s or prefill_s, ttft_s)
    queue = min(true_queue_s / max(queue_s, 1e-9), _MOST_QUEUE_FACTOR)
    decode = token_time
    if observed.latency_s and observed.latency_s > ttft_s and history.steps["latency_count"].sum() > 0:
        decode = (observed.latency_s - ttft_s) / played.mean(played.decode_s)
    correction = _Correction(
        token_time=token_time,
        decode=decode,
        prefill=true_prefill_s / prefill_s,
        intake_s=ttft_s - true_prefill_s - true_queue_s - intake_s,
        queue=queue,
        queue_s=queue_s,
        unexplained_s=true_queue_s - queue * queue_s,
        prompt_tokens=max(played.work[2], 1e-9),
        tails={},
    )
    corrected, tails = correction.applied(played), {}
    for name, times in (("latency_s", corrected.latency_s), ("ttft_s", corrected.ttft_s)):
        if seen_s := _p95(history.histograms.filter(measure=name)):
            tails[name] = seen_s / corrected.quantile(times, 0.95)
    return replace(correction, tails=tails)


def _p95(buckets: pl.DataFrame) -> float | None:
    """Where it can be, taken to fall off exponentially within its bucket, as a tail does."""
    if (seen := quantile(buckets, 0.95)) is None:
        return None
    at_low, at_high = (above.value if (above := share_above(buckets, edge)) else 0 for edge in (seen.low, seen.high))
    if math.isinf(seen.high) or not 0 < at_high < 0.05 < at_low:
        return seen.value
    return seen.low + (seen.high - seen.low) * math.log(at_low / 0.05) / math.log(at_low / at_high)
