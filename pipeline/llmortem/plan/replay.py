"""A deployment's traffic played through the simulated queue."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl

from llmortem.model.queue import Arrivals, Engine, Limit, Served, for_single_requests, simulate
from llmortem.model.speed import Floats, SpeedModel
from llmortem.plan.engine import Change
from llmortem.plan.traffic import Indexes, Requests, Traffic

_MOST_REPEATS = 16
# A window in which the wait grows by this much shows how much load an engine can take.
_GROWING_WAIT_S = 5


@dataclass(frozen=True)
class Deployment:
    """All that a replay needs besides the traffic."""

    speed: SpeedModel
    engine: Engine
    tokens_per_step: float
    batch: float
    """The usual one."""
    cache_ratio: float = 1
    """How much larger the cache acts than it is. Long prompts and long answers seldom meet as chance would have it."""
    burst_gap_s: float = 0

    def slowed(self, factor: float) -> Self:
        return replace(self, speed=self.speed.with_costs(self.speed.costs * factor))


@dataclass(frozen=True)
class Replay:
    """Each simulated request's times, in seconds."""

    weight: Floats
    window: Indexes
    output_tokens: Floats
    intake_s: Floats
    """The rest of the step in which it arrived."""
    queue_s: Floats
    prefill_s: Floats
    decode_s: Floats
    blocked_s: dict[Limit, float]
    work: Floats
    """As in `Served`."""

    @property
    def ttft_s(self) -> Floats:
        return self.intake_s + self.queue_s + self.prefill_s

    @property
    def latency_s(self) -> Floats:
        return self.ttft_s + self.decode_s

    @property
    def token_time_s(self) -> float:
        return self.mean(self.decode_s) / self.mean(self.output_tokens)

    @property
    def limit(self) -> Limit:
        """What kept requests waiting for longest."""
        return max(self.blocked_s, key=lambda limit: self.blocked_s[limit])

    def mean(self, values: Floats) -> float:
        return float(np.average(values, weights=self.weight))

    def quantile(self, values: Floats, share: float) -> float:
        return float(np.quantile(values, share, weights=self.weight, method="inverted_cdf"))


def replay(deployment: Deployment, traffic: Traffic, change: Change) -> Replay | None:
    """Short traffic is played several times, each time drawn anew. None if not one request arrives."""
    engine, parts = change.applied_to(deployment.engine), []
    engine = replace(engine, kv_cache_tokens=round(engine.kv_cache_tokens * deployment.cache_ratio))
    speed = for_single_requests(
        deployment.speed,
        *traffic.usual_prompts,
        traffic.prompt_length,
        deployment.batch,
        deployment.engine.max_num_batched_tokens,
    )
    expected = traffic.per_engine(change.traffic, change.replicas)
    for seed in range(min(math.ceil(traffic.most_requests / max(expected, 1)), _MOST_REPEATS)):
        requests = traffic.requests(change.traffic, change.replicas, deployment.burst_gap_s, seed)
        if requests.weight.any():
            served = simulate(_arrivals(requests, deployment, engine), engine, speed, deployment.tokens_per_step)
            parts.append((requests, served))
    if not parts:
        return None
    requests = Requests(*map(np.concatenate, zip(*(requests for requests, _ in parts), strict=True)))
    queued, admitted, first, ended = map(np.concatenate, zip(*(served[:4] for _, served in parts), strict=True))
    backlog_s = np.concatenate([_backlog_s(traffic, change, *part) for part in parts])
    counts = requests.weight > 0
    return Replay(
        weight=requests.weight[counts],
        window=requests.window[counts],
        output_tokens=requests.output_tokens[counts],
        intake_s=(queued - requests.at_s)[counts],
        queue_s=(admitted - queued + backlog_s)[counts],
        prefill_s=(first - admitted)[counts],
        decode_s=(ended - first)[counts],
        blocked_s={limit: sum(served.blocked_s[limit] for _, served in parts) for limit in parts[0][1].blocked_s},
        work=np.mean([served.work for _, served in parts], axis=0),
    )


def _arrivals(requests: Requests, deployment: Deployment, engine: Engine) -> Arrivals:
    computed, held = requests.computed_tokens, requests.held_tokens
    if deployment.engine.enable_prefix_caching and not engine.enable_prefix_caching:
        # No prefix is shared any more.
        held = np.minimum(held + requests.prompt_tokens - computed, np.maximum(held, requests.prompt_tokens))
        computed = requests.prompt_tokens
    return Arrivals(requests.at_s, computed, requests.prompt_tokens, held, requests.output_tokens)


def _backlog_s(traffic: Traffic, change: Change, requests: Requests, served: Served) -> Floats:
    """The wait that each request inherits from overloaded windows before its own, where those were not played."""
    if traffic.is_whole:
        return np.zeros(len(requests.at_s))
    played = pl.DataFrame(
        {"window": requests.window, "at_s": requests.at_s, "wait_s": served.admitted_at_s - requests.at_s}
    )
    growth_s = pl.col("wait_s").last() - pl.col("wait_s").first()
    played = (
        played.filter(requests.weight > 0).group_by("window").agg(first_wait_s=pl.first("wait_s"), growth_s=growth_s)
    )
    load, seconds = (
        traffic.windows.select(pl.col("load") * traffic.factor(change.traffic, change.replicas), "seconds").to_numpy().T
    )
    growing = played.filter(pl.col("growth_s") > _GROWING_WAIT_S)
    if growing.is_empty():
        return np.zeros(len(requests.at_s))
    window = growing["window"].to_numpy()
    load_per_s = np.median(load[window] / (seconds[window] + growing["growth_s"].to_numpy()))
    # Lindley's recursion: the backlog is the surplus since the engine was last idle.
    surplus_s = np.concatenate([[0], (load / load_per_s - seconds).cumsum()])
    backlog_s = (surplus_s - np.minimum.accumulate(surplus_s))[:-1]
    backlog_s[played["window"].to_numpy()] -= played["first_wait_s"].to_numpy()
    return np.asarray(np.maximum(backlog_s, 0)[requests.window])
