"""Makes a replay reproduce the history that it was rebuilt from."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from llmortem.measures.definitions import BY_NAME, LATENCY, TOKEN_TIME, TTFT
from llmortem.measures.histograms import quantile, share_above
from llmortem.plan.engine import AS_IT_IS
from llmortem.plan.history import History
from llmortem.plan.replay import Deployment, Replay, replay
from llmortem.plan.traffic import Traffic

# The speed is tuned by at most this factor. A larger miss has another reason.
_MOST_TUNING = 1.5
# Mean sizes of a burst, beyond its first request, that are tried until the queue is as long as it was.
_BURSTS = (0, 0.5, 1.5, 4)
_CACHE_RATIOS = (1, 1.07, 1.15, 1.3)
_NOTICEABLE_MISS = 0.005
_NOTICEABLE_QUEUE, _MOST_QUEUE_FACTOR = 0.05, 5
# A prompt takes at most this many times as long as in the replay, and the front end and the network this long. The rest
# of a first token's time is congestion.
_MOST_PREFILL_FACTOR, _MOST_INTAKE_S = 1.5, 0.3
# Congestion that the replay lacks falls with this power of the load, since a queue goes well before the load does.
_CONGESTION_POWER = 3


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
class Correction:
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

    def applied(self, played: Replay) -> Replay:
        queue = 1 + (self.queue - 1) * min(self.queue_s / max(played.mean(played.queue_s), 1e-9), 1)
        return replace(
            played,
            intake_s=played.intake_s + max(self.intake_s, -played.mean(played.intake_s)),
            queue_s=played.queue_s * queue
            + self.unexplained_s * min(played.work[2] / self.prompt_tokens, 1) ** _CONGESTION_POWER,
            prefill_s=played.prefill_s * self.prefill,
            decode_s=played.decode_s * self.decode,
            output_tokens=played.output_tokens * self.decode / self.token_time,
        )


def tuned(deployment: Deployment, traffic: Traffic) -> tuple[Deployment, Replay]:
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


def correction_of(played: Replay, observed: Observed, history: History) -> Correction:
    intake_s, queue_s, prefill_s = map(played.mean, (played.intake_s, played.queue_s, played.prefill_s))
    token_time = observed.token_time_s / played.token_time_s if observed.token_time_s else 1
    ttft_s = observed.ttft_s or intake_s + (observed.queue_s or queue_s) + prefill_s
    true_queue_s = queue_s if (seen_s := observed.beyond_intake_s(played)) is None else seen_s
    true_prefill_s = min(observed.prefill_s or prefill_s, ttft_s, _MOST_PREFILL_FACTOR * prefill_s)
    added_s = min(ttft_s - true_prefill_s - true_queue_s - intake_s, _MOST_INTAKE_S)
    true_queue_s = ttft_s - true_prefill_s - intake_s - added_s
    queue = min(true_queue_s / max(queue_s, 1e-9), _MOST_QUEUE_FACTOR)
    decode = token_time
    if observed.latency_s and observed.latency_s > ttft_s and history.steps["latency_count"].sum() > 0:
        decode = (observed.latency_s - ttft_s) / played.mean(played.decode_s)
    return Correction(
        token_time=token_time,
        decode=decode,
        prefill=true_prefill_s / prefill_s,
        intake_s=added_s,
        queue=queue,
        queue_s=queue_s,
        unexplained_s=true_queue_s - queue * queue_s,
        prompt_tokens=max(played.work[2], 1e-9),
    )


def tail_factors(corrected: Replay, history: History) -> dict[str, float]:
    """The history's 95th percentiles over the replay's, for the times that have histograms."""
    histograms, tails = history.histograms("latency_s", "ttft_s"), {}
    for name, times in (("latency_s", corrected.latency_s), ("ttft_s", corrected.ttft_s)):
        if seen_s := _p95(histograms.filter(measure=name)):
            tails[name] = seen_s / corrected.quantile(times, 0.95)
    return tails


def _p95(buckets: pl.DataFrame) -> float | None:
    """Where it can be, taken to fall off exponentially within its bucket, as a tail does."""
    if (seen := quantile(buckets, 0.95)) is None:
        return None
    at_low, at_high = (above.value if (above := share_above(buckets, edge)) else 0 for edge in (seen.low, seen.high))
    if math.isinf(seen.high) or not 0 < at_high < 0.05 < at_low:
        return seen.value
    return seen.low + (seen.high - seen.low) * math.log(at_low / 0.05) / math.log(at_low / at_high)
