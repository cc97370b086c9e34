"""Names the cause of a slowdown: of the things that moved with it, the one furthest upstream."""

import math
from typing import Literal, NamedTuple

import numpy as np

from llmortem.catalog import Run
from llmortem.catalog.model import Confidence
from llmortem.detect.slowdowns.comparison import SlowPeriod
from llmortem.detect.slowdowns.steps import Steps, change

QueueRole = Literal["cause", "beside", "evidence"]
"""What a slowdown is to a full cache or a queue at the same time: its cause, another incident, or only evidence."""

# The least that a figure must move, as a factor, to be the reason for a slowdown.
_MOVED, _SLIGHTLY_MOVED = 1.2, 1.12
_CLEARLY_SLOWER = 1.25
# An engine that spends 60% of each step on its batch becomes 1.5% slower for 1% more load.
_LOAD_ELASTICITY = 1.5
_UNEVEN_RATIO = 1.5
_SAME_CALLERS_RATIO = 2.5
# Prefill servers answer with one token. Replicas whose answers differ this much do not share one stream of requests.
_OTHER_ROLE_RATIO = 3
_CLOCK_RATIO = 1.1
_CPU_THROTTLED_SHARE = 0.15
_LOST_HITS = 0.1
# Where nothing says how long prefill takes, this share of a request is assumed.
_PREFILL_SHARE = 0.2
# A fixed number of clients keeps the requests in flight this steady. Random arrivals give a ratio of about 1.
_STEADY_VARIANCE_RATIO = 0.15


class NamedCause(NamedTuple):
    cause: str
    rule: str
    confidence: Confidence = "likely"
    effect: float = 1
    """By what factor it can have raised latency, to choose between causes that moved at once."""

    @property
    def is_vague(self) -> bool:
        return self.cause == "unexplained_slowdown"

    @property
    def is_about_sizes(self) -> bool:
        return self.cause in ("longer_prompts", "longer_answers")

    @property
    def comes_with_load(self) -> bool:
        """Whether it may be no more than the rise and fall of a healthy service's work."""
        return self.is_vague or self.is_about_sizes or self.cause == "traffic_surge"

    @property
    def has_direct_sign(self) -> bool:
        """Whether a figure other than latency and load shows it."""
        return not self.is_vague and self.cause != "traffic_surge" and self.rule not in ("speed", "restart")

    def role_beside_queues(self, seen: SlowPeriod, *, has_long_baseline: bool) -> QueueRole:
        """In a short record, many more requests in flight may be a load test, whatever else moved."""
        if self.is_vague:
            return "evidence"
        if has_long_baseline and (self.confidence != "suspected" or not self.comes_with_load):
            return "cause"
        has_same_callers = seen.change("in_flight").ratio < _SAME_CALLERS_RATIO
        if self.cause == "longer_prompts" and seen.change("prompt_length").is_known and has_same_callers:
            return "cause"
        if self.comes_with_load or not self.has_direct_sign:
            return "evidence"
        return "cause" if has_same_callers or self.cause in ("gpu_throttling", "speculation_collapse") else "beside"


def name_cause(seen: SlowPeriod) -> NamedCause:
    if seen.phase_share("outside") > 0.7 and seen.latency.ratio < _UNEVEN_RATIO:
        return NamedCause("unexplained_slowdown", "outside_engine", "suspected")
    if is_routed_unevenly(seen):
        return NamedCause("uneven_routing", "share")
    work = [verdict for verdict in (_prompts(seen), _answers(seen), _traffic(seen)) if verdict]
    speed = [verdict for verdict in (_speculation(seen), _engine(seen)) if verdict]
    best = max([*work, *speed], key=lambda verdict: verdict.effect, default=None)
    if best is not None and best.cause == "traffic_surge":
        # More requests raise latency only through the load that they add, so a clear change in their kind comes first.
        rivals = [verdict for verdict in (*work, *speed) if verdict.effect >= best.effect**0.5 and verdict is not best]
        best = max(
            (rival for rival in rivals if rival.cause != "prefix_cache_collapse"),
            key=lambda rival: rival.effect,
            default=best,
        )
    is_slight_surge = best is not None and best.cause == "traffic_surge" and best.effect < _UNEVEN_RATIO
    if (best is None or best.cause == "engine_slowdown" or is_slight_surge) and is_gpu_throttled(seen):
        return NamedCause("gpu_throttling", "clock", "confirmed" if throttle_reason(seen) else "likely")
    # Requests for more adapters also share fewer prefixes, and may come with other sizes.
    if _waits_for_adapters(seen) and (best is None or seen.during.mean("deferred_share") >= 0.5 or best.effect < 2):
        return NamedCause("lora_slot_limit", "adapters", "likely")
    if _is_regression(seen, best):
        return NamedCause(
            "restart_regression", "settings" if seen.settings else "restart", "likely" if seen.settings else "suspected"
        )
    return best or NamedCause("unexplained_slowdown", "unexplained", "suspected")


def is_routed_unevenly(seen: SlowPeriod) -> bool:
    load = change(seen.siblings, seen.during, "request_rate", "output_rate")
    if not load.rose(_UNEVEN_RATIO):
        return False
    answers = change(seen.siblings, seen.during, "answer_length", "estimated_answer_length")
    if answers.ratio > _OTHER_ROLE_RATIO or answers.ratio < 1 / _OTHER_ROLE_RATIO:
        return False
    # A replica that has always had a larger share, and coped with it, has not become slow because of that.
    usual = change(seen.siblings_before, seen.before, load.figure)
    was_even = seen.basis == "siblings" or not load.ratio < _MOVED * usual.ratio
    has_room = not seen.siblings.mean("waiting") > max(1, seen.during.mean("waiting") / 4)
    return was_even and has_room and not seen.change(load.figure).ratio < _SLIGHTLY_MOVED


def _prompts(seen: SlowPeriod) -> NamedCause | None:
    before, during = seen.prompts
    if seen.prompt_growth < _MOVED:
        return None
    first_token = seen.change("prefill", "ttft")
    share = (
        first_token.before / seen.latency.before if first_token.is_known and seen.latency.before > 0 else _PREFILL_SHARE
    )
    effect = 1 + (seen.prompt_growth - 1) * min(max(share, _PREFILL_SHARE), 1)
    has_lost_hits = before.hit_ratio - during.hit_ratio >= _LOST_HITS
    if math.isnan(before.length + during.length):
        # Without request counts, shorter answers would look the same.
        if has_lost_hits:
            return NamedCause("prefix_cache_collapse", "hits", "suspected", effect)
        return (
            NamedCause("longer_prompts", "length", "suspected", effect)
            if seen.change("prompt_rate").rose(_MOVED)
            else None
        )
    # A longer prompt behind the same cached prefix also lowers the hit rate, but not the tokens that are found.
    if has_lost_hits and before.cached - during.cached >= during.length - before.length:
        return NamedCause("prefix_cache_collapse", "hits", "likely", effect)
    if during.length < _SLIGHTLY_MOVED * before.length:
        return None
    return NamedCause("longer_prompts", "length", "likely", effect)


def _answers(seen: SlowPeriod) -> NamedCause | None:
    return NamedCause("longer_answers", "length", "likely", seen.answers.ratio) if seen.answers.rose(_MOVED) else None


def _traffic(seen: SlowPeriod) -> NamedCause | None:
    if seen.rate.rose(_SLIGHTLY_MOVED):
        return NamedCause("traffic_surge", "rate", "likely", seen.rate.ratio)
    if not seen.rate.is_known and seen.output_rate.rose(_MOVED):
        return NamedCause("traffic_surge", "tokens", "suspected", seen.output_rate.ratio)
    if _takes_in_more_prompts(seen):
        return NamedCause(
            "traffic_surge", "prompt_tokens", "suspected", seen.change("prompt_rate").ratio / seen.prompt_growth
        )
    # A server with no compute to spare ends no more requests when more arrive. They pile up instead.
    in_flight = seen.change("in_flight")
    is_as_fast = not seen.output_rate.ratio < 1 / _SLIGHTLY_MOVED and seen.phase_share("queue") > 0.5
    if in_flight.rose(_UNEVEN_RATIO) and is_as_fast and _has_fixed_clients(seen.before):
        return NamedCause("traffic_surge", "clients", "suspected", _MOVED)
    return None


def _takes_in_more_prompts(seen: SlowPeriod) -> bool:
    """In a sudden overload the engine computes many more prompts before it ends any more requests."""
    return seen.change("prompt_rate").rose(_UNEVEN_RATIO * seen.prompt_growth) and seen.change("in_flight").rose(2)


def _speculation(seen: SlowPeriod) -> NamedCause | None:
    loss = seen.speculation_loss
    return NamedCause("speculation_collapse", "fell", "likely", loss) if loss >= _SLIGHTLY_MOVED else None


def _engine(seen: SlowPeriod) -> NamedCause | None:
    slowness = engine_slowness(seen)
    if not slowness >= _SLIGHTLY_MOVED:
        return None
    throttled = seen.change("cpu_throttled")
    if throttled.after - throttled.before >= _CPU_THROTTLED_SHARE:
        return NamedCause("engine_slowdown", "cpu_throttled", "likely", slowness)
    if seen.change("kv_transfer").rose(2):
        return NamedCause("engine_slowdown", "kv_transfer", "likely", slowness)
    sees_engine = seen.change("kv_usage").is_known or seen.change("hit_ratio").is_known
    # Lost prefix hits also slow decoding, but they slow the first token far more.
    if (
        math.isnan(seen.prompts[1].hit_ratio)
        and not sees_engine
        and seen.change("prefill", "ttft").ratio > 2 * slowness
    ):
        return NamedCause("unexplained_slowdown", "first_token", "suspected", slowness)
    return NamedCause(
        "engine_slowdown", "speed", "likely" if seen.rate.is_known and sees_engine else "suspected", slowness
    )


def engine_slowness(seen: SlowPeriod) -> float:
    """How many times as long the same work took, at the least. NaN where more work could explain it.

    A healthy engine gives each request fewer tokens a second only when it has more to do.
    """
    if not seen.token_time.is_known:
        return math.nan
    if _takes_in_more_prompts(seen) or (
        _has_fixed_clients(seen.before) and seen.change("in_flight").rose(_UNEVEN_RATIO)
    ):
        # However slow the engine is, the same clients cannot have more requests in flight.
        return math.nan
    context = seen.change("kv_per_request")
    # Longer prompts and contexts cannot slow a step by more than they grew.
    heavier = max(seen.prompt_growth, context.ratio if context.rose(_MOVED) else 1)
    decoding = seen.token_time.ratio / seen.speculation_loss if seen.token_time.z >= 2 else 1
    is_busier = (
        seen.rate.rose(_SLIGHTLY_MOVED)
        or seen.output_rate.rose(_SLIGHTLY_MOVED)
        or seen.output_rate.ratio > _UNEVEN_RATIO
    )
    if is_busier:
        slowness = seen.modelled_slowness if not math.isnan(seen.modelled_slowness) else _beyond_load(seen, decoding)
        return slowness / heavier if slowness >= _CLEARLY_SLOWER else math.nan
    if decoding < _SLIGHTLY_MOVED:
        # Prefill, the front end or a KV transfer may be slower while decoding is not.
        first_token = seen.change("ttft")
        is_before_decoding = seen.phase_share("prefill", "front_end") > 0.5 or seen.change("kv_transfer").rose(2)
        is_known = is_before_decoding and first_token.rose(_MOVED) and not math.isnan(seen.prompts[1].hit_ratio)
        return min(first_token.ratio / heavier, max(seen.latency.ratio, _MOVED)) if is_known else math.nan
    if seen.change("running").rose(_MOVED):
        # A larger batch follows from a slower engine, but also from more clients on a server with no compute to spare.
        has_lost_output = seen.output_rate.fell(_MOVED)
        is_thrashing = seen.during.mean("preemption_rate") > 0 or seen.during.mean("kv_usage") > 0.85
        was_saturated = _has_fixed_clients(seen.before) or seen.before.mean("waiting") > 1 or not seen.rate.is_known
        if seen.modelled_slowness < _SLIGHTLY_MOVED or (was_saturated and (is_thrashing or not has_lost_output)):
            return math.nan
    return decoding / heavier


def _beyond_load(seen: SlowPeriod, decoding: float) -> float:
    """Without a speed model: the part of a slowdown that a slight rise in load, which left no queue, cannot explain."""
    load = float(np.nanmax([seen.rate.ratio, seen.output_rate.ratio]))
    has_headroom = not seen.during.mean("waiting") > 1 and not _has_fixed_clients(seen.before)
    return decoding / load**_LOAD_ELASTICITY if load < _CLEARLY_SLOWER and has_headroom else math.nan


def _has_fixed_clients(steps: Steps) -> bool:
    recent = steps.on(steps.servers[:1])[-30:]
    in_flight = recent.sums("in_flight")[recent.counts("in_flight") == 1]
    if len(in_flight) < 6 or np.median(in_flight) < 2:
        return False
    low, middle, high = np.quantile(in_flight, [0.16, 0.5, 0.84])
    return bool(((high - low) / 2) ** 2 < _STEADY_VARIANCE_RATIO * middle and high - low < 0.2 * middle)


def is_gpu_throttled(seen: SlowPeriod) -> bool:
    clock = seen.change("gpu_clock")
    if not clock.is_known:
        clock = change(seen.siblings, seen.during, "gpu_clock")
    if clock.is_known:
        return clock.ratio <= 1 / _CLOCK_RATIO and not seen.token_time.ratio < _SLIGHTLY_MOVED
    return throttle_reason(seen) in ("overheated", "braked")


def throttle_reason(seen: SlowPeriod) -> str | None:
    """A reason that the GPU gave for most of the slow period, and not before it."""
    reasons = ("overheated", "braked", "power_capped")
    return next((name for name in reasons if seen.during.mean(name) >= 0.5 and not seen.before.mean(name) >= 0.5), None)


def _waits_for_adapters(seen: SlowPeriod) -> bool:
    if seen.phase_share("queue", "first_token") < 0.5 or seen.during.mean("kv_usage") > 0.8:
        return False
    if seen.during.mean("adapters") > seen.during.mean("adapter_slots"):
        return True
    run = Run(seen.run_of(seen.during) or {})
    has_adapters = bool(run.get("enable_lora")) or seen.during.mean("adapters") > 0
    if not has_adapters or run.get("kv_transfer_config") or seen.during.has("kv_transfer"):
        return False
    is_below_cap = seen.during.mean("running") < (run.get("max_num_seqs") or 0) / 2
    return seen.during.mean("deferred_share") >= 0.5 or (is_below_cap and not seen.during.has("adapters"))


def _is_regression(seen: SlowPeriod, best: NamedCause | None) -> bool:
    """New settings are upstream of lost speed, lost hits, lost drafts and a new queue, but not of what callers send."""
    if not (seen.is_after_restart or (seen.basis == "siblings" and seen.settings)):
        return False
    if best is None:
        return bool(seen.settings) and not seen.output_rate.rose(_MOVED)
    if best.cause == "engine_slowdown":
        return best.rule != "cpu_throttled"
    return best.cause in ("prefix_cache_collapse", "speculation_collapse") and seen.settings != []
