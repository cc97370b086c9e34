"""How much more traffic a deployment's busiest hour could take, what stops it, and which settings would help."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import cache
from typing import Literal

import polars as pl

from llmortem.model.queue import Limit
from llmortem.plan.engine import UNLIMITED_CACHE, Change
from llmortem.plan.forecast import Forecaster, Range
from llmortem.plan.history import History
from llmortem.plan.replay import Deployment, Replay
from llmortem.settings import Objectives

PEAK_S = 300
_PROBE_REQUESTS = 6000
_SHORT_PERIOD = timedelta(minutes=90)
# Without objectives, a request may take this many times as long as on an idle server, and at least these times.
_ASSUMED_SLOWNESS, _ASSUMED_TTFT_S, _ASSUMED_TOKEN_TIME_S = 3, 2, 0.05
# The search starts at this share of what a full batch could generate, and gives up outside the other two.
_FIRST_GUESS, _IDLE, _IMPOSSIBLE = 0.5, 0.002, 8
_RESOLUTION, _FIRST_STRIDE, NEAR_STRIDE = 1.06, 1.6, 1.12
# A setting is worth naming if the deployment then takes this many times the traffic.
_WORTHWHILE = 1.1
_MOST_SETTINGS = 2
# A limit comes first if requests spent at least this share of their wait for a first token in the queue.
_QUEUED_SHARE = 0.2
# A tail that was longer than this many times the replay's came from congestion, which less traffic would not have.
_MOST_TAIL_FACTOR = 1.5
_SMALLEST_BUDGET, _LARGEST_BUDGET = 512, 32_768


@dataclass(frozen=True)
class Objective:
    name: Literal["ttft_s", "latency_s", "token_time_s"]
    limit_s: float
    share: float
    is_assumed: bool


@dataclass(frozen=True)
class Gain:
    setting: str
    now: int
    value: int
    traffic: float
    """The most traffic with that value, as a multiple of today's."""


@dataclass(frozen=True)
class Headroom:
    peak_at: datetime
    replicas: int
    """At that time."""
    traffic: Range
    """The most traffic that meets the objectives, as a multiple of today's. 0 if even an idle server misses one."""
    first_missed: str
    limit: Limit
    batch: float
    beyond: float
    """The batch at that traffic, and how many times larger it is than any that was seen."""
    replica_load: float
    """The load that one replica then has in the busiest five minutes. See `replica_hours` in sql/macros.sql."""


def objectives_of(forecaster: Forecaster, given: Objectives) -> list[Objective]:
    share = given.latency_share
    objectives = [Objective("ttft_s", given.ttft_s, share, is_assumed=False)] if given.ttft_s else []
    if given.latency_s and forecaster.history.has_requests:
        objectives.append(Objective("latency_s", given.latency_s, share, is_assumed=False))
    if objectives:
        return objectives
    deployment = forecaster.deployment
    long_prompt = pl.Series(forecaster.period.usual_prompts[0]).quantile(share) or 0
    idle_ttft_s = float(deployment.speed.prefill_s(long_prompt))
    idle_token_s = float(deployment.speed.step_s(1, 0, 0)) / deployment.tokens_per_step
    return [
        Objective(name, max(least_s, float(f"{_ASSUMED_SLOWNESS * idle_s:.1g}")), share, is_assumed=True)  # type: ignore[arg-type]
        for name, least_s, idle_s in (
            ("ttft_s", _ASSUMED_TTFT_S, idle_ttft_s),
            ("token_time_s", _ASSUMED_TOKEN_TIME_S, idle_token_s),
        )
    ]


def _tuned_to_hour(forecaster: Forecaster, at: datetime) -> tuple[Forecaster, History]:
    """A busy hour often has bursts that the others lack. A short period is taken whole."""
    period, deployment, since = forecaster.period.history, forecaster.deployment, at.replace(minute=0)
    if period.until - period.since <= _SHORT_PERIOD:
        return forecaster, period
    hour = period.between(since, since + timedelta(hours=1))
    if hour.blocks.height and hour.since_change is hour:
        with suppress(LookupError):
            forecaster = Forecaster(hour, deployment.speed, deployment.engine, _PROBE_REQUESTS)
    return forecaster, hour


class BusiestHour:
    """The hour with the five minutes in which a replica had the most load."""

    def __init__(self, forecaster: Forecaster, objectives: list[Objective]) -> None:
        self.objectives = objectives
        windows = forecaster.period.steps.group_by(pl.col("started_at").dt.truncate(f"{PEAK_S}s")).agg(
            pl.first("replicas"), load=pl.sum("load") / pl.first("replicas") / PEAK_S, engines=pl.first("engines")
        )
        self.peak_at, self.replicas, self.load, engines = windows.sort("load", "started_at").row(-1)
        self._full = forecaster.full_load * engines / self.replicas / self.load
        self.forecaster, hour = _tuned_to_hour(forecaster, self.peak_at)
        self.traffic = self.forecaster.traffic_of(hour, _PROBE_REQUESTS, scale=_FIRST_GUESS * self._full)
        self.play = cache(self._play)

    def headroom(self) -> Headroom:
        most = self._most(Change(), None, _FIRST_GUESS * self._full, _FIRST_STRIDE)
        over = self.play(max(most * NEAR_STRIDE, _IDLE * self._full))
        at_most = self.play(most) if most else over
        edges = [most]
        if most and at_most:
            edges += [self._most(Change(), self.forecaster.edge(at_most, side), most, NEAR_STRIDE) for side in (1, -1)]
        is_queued = over and over.mean(over.queue_s) >= _QUEUED_SHARE * over.mean(over.ttft_s)
        return Headroom(
            peak_at=self.peak_at,
            replicas=self.replicas,
            traffic=Range(most, min(edges) / _RESOLUTION, max(edges) * _RESOLUTION),
            first_missed=max(self.objectives, key=lambda objective: self._strain(over, objective)).name,
            limit=over.limit if over and is_queued else "compute",
            batch=float(at_most.work[0]) if at_most else 1,
            beyond=self.forecaster.beyond(at_most) if at_most and most else 1,
            replica_load=most * self.load,
        )

    def gains(self, headroom: Headroom) -> list[Gain]:
        engine, most = self.forecaster.deployment.engine, headroom.traffic.value or 0
        budget = engine.max_num_batched_tokens
        tried = [("max_num_batched_tokens", value) for value in (budget // 4, budget * 4)]
        tried = [(name, value) for name, value in tried if _SMALLEST_BUDGET <= value <= _LARGEST_BUDGET]
        if headroom.limit == "max_num_seqs":
            tried.append((headroom.limit, 4 * engine.max_num_seqs))
        elif headroom.limit == "kv_cache_tokens" and engine.kv_cache_tokens < UNLIMITED_CACHE:
            tried.append((headroom.limit, 2 * engine.kv_cache_tokens))
        gains = []
        for name, value in tried:
            change, worthwhile = Change(settings={name: value}), _WORTHWHILE * most
            if most and self._worst(replace(change, traffic=worthwhile), None) <= 1:
                traffic = self._most(change, None, worthwhile, NEAR_STRIDE)
                gains.append(Gain(name, getattr(engine, name), value, traffic))
        return sorted(gains, key=lambda gain: -gain.traffic)[:_MOST_SETTINGS]

    def _play(self, traffic: float) -> Replay | None:
        return self.forecaster.replay(self.traffic, Change(traffic))

    def _most(self, change: Change, deployment: Deployment | None, guess: float, stride: float) -> float:
        """Strides that double find traffic on either side of the limit, and halving closes in on it."""
        met, missed = (0.0, 0.0), (math.inf, math.inf)
        while missed[0] > met[0] * _RESOLUTION:
            if not _IDLE < guess / self._full < _IMPOSSIBLE:
                return met[0]
            strain = self._worst(replace(change, traffic=guess), deployment)
            met, missed = ((guess, strain), missed) if strain <= 1 else (met, (guess, strain))
            is_bracketed = met[0] and math.isfinite(missed[0])
            guess = math.sqrt(met[0] * missed[0]) if is_bracketed else guess * stride ** (1 if met[0] else -1)
            stride = min(stride**2, 3)
        return met[0] + (missed[0] - met[0]) * (1 - met[1]) / (missed[1] - met[1])

    def _worst(self, change: Change, deployment: Deployment | None) -> float:
        played = self.forecaster.replay(self.traffic, change, deployment)
        return max(self._strain(played, objective) for objective in self.objectives)

    def _strain(self, played: Replay | None, objective: Objective) -> float:
        """The time that the objective's share of requests stays within, over its limit."""
        if played is None:
            return 0
        if objective.name == "token_time_s":
            # By tokens, or answers of two or three tokens that met another's prompt would decide.
            played = replace(played, weight=played.weight * played.output_tokens)
            return played.quantile(played.decode_s / played.output_tokens, objective.share) / objective.limit_s
        times = getattr(played, objective.name) * min(self.forecaster.tail_factor(objective.name), _MOST_TAIL_FACTOR)
        return played.quantile(times, objective.share) / objective.limit_s
