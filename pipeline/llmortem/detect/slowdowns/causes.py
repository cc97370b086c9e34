"""Names a slowdown's cause, by putting each factor of the work into the speed model, one at a time."""

import math
from typing import NamedTuple

import numpy as np

from llmortem.catalog.model import Confidence
from llmortem.detect.slowdowns.baseline import FEWEST_REQUESTS
from llmortem.detect.slowdowns.period import Period
from llmortem.model.speed import SpeedModel

TRAFFIC_CAUSES = ("traffic_surge", "longer_prompts", "longer_answers")
LOAD_CAUSES = (*TRAFFIC_CAUSES, "kv_cache_exhaustion", "concurrency_cap", "prefill_saturation", "prefill_interference")
"""More work, and the limits that it runs into."""
_ABOUT_SIZES = {"more_work", "much_more_work"}
# The least that a figure must move, as a share, to be the reason for a slowdown.
_MOVED = 0.2
_LOST_HITS = 0.1
_UNEVEN_RATIO = 1.5
_CLOCK_RATIO = 0.9
_CPU_THROTTLED_SHARE = 0.15
# A gauge must have counted this many running requests to tell a slower engine from a burst.
_FEWEST_GAUGED = 100
# Where nothing counts requests, the tokens are taken to come in answers of this length.
_ASSUMED_ANSWER = 200
# Each round lets the batch grow with the latency of the round before. An overload never settles, so they are few.
_ROUNDS = 4


class Named(NamedTuple):
    cause: str
    rule: str
    confidence: Confidence = "likely"


class Work(NamedTuple):
    """What one server is asked to do."""

    rate: float
    prompt: float
    hit_ratio: float
    answer: float
    tokens_per_step: float

    def latency_s(self, model: SpeedModel | None) -> float:
        """In the steady state. Without a model, a prompt token is taken to cost a hundredth of a step."""
        computed, steps = self.prompt * (1 - self.hit_ratio), self.answer / self.tokens_per_step
        if model is None:
            return computed / 100 + steps
        context = self.prompt + self.answer / 2
        prefill_s, step_s = float(model.prefill_s(computed)), float(model.step_s(1, context, 0))
        for _ in range(_ROUNDS):
            batch = max(self.rate * (prefill_s + steps * step_s), 1)
            step_s = float(model.step_s(batch, batch * context, self.rate * computed * step_s, self.prompt))
        return prefill_s + steps * step_s


def works(seen: Period) -> tuple[Work, Work]:
    """Before and during."""

    def work(side: int) -> Work:
        def known(figure: str, otherwise: float) -> float:
            return float(np.nan_to_num(seen[figure][side], nan=otherwise))

        answer, hit_ratio = known("answer_tokens", _ASSUMED_ANSWER), min(known("prefix_hit_ratio", 0), 0.99)
        rate = known("requests_per_s", known("output_tokens_per_s", 0) / max(answer, 1))
        prompt = known("prompt_tokens", known("computed_tokens_per_s", 0) / max(rate, 1e-6) / (1 - hit_ratio))
        return Work(rate, prompt, hit_ratio, max(answer, 1), max(known("tokens_per_step", 1), 1))

    return work(0), work(1)


def name_cause(seen: Period, questions: set[str]) -> Named:
    """`questions` are those that were answered with yes."""
    if "drafts_rejected" in questions:
        has_fallen = seen["draft_acceptance_ratio"].ratio < 1 / 2
        return Named("speculation_collapse", "fell" if has_fallen else "near_zero")
    effects = _effects(seen, questions)
    if questions & {"slower", "tail"}:
        # Lost hits and drafts change the work in ways that the model knows poorly. Other traffic explains nothing here.
        effects = {named: effect for named, effect in effects.items() if named.cause not in TRAFFIC_CAUSES}
        effects[_slower_engine(seen, "speed" if "slower" in questions else "tail")] = max(1, seen["slowness"].ratio)
    elif limit := _routing(seen) or _adapters(seen):
        return limit
    named = max(effects, key=effects.__getitem__) if effects else _without_a_factor(seen, questions)
    if named.cause in TRAFFIC_CAUSES and sum(hit.requests for hit in seen.hits) < FEWEST_REQUESTS:
        # A few requests may be large by chance, and a queue holds back the others.
        named = named._replace(confidence="suspected")
    return _restart(seen, named) or named


def _effects(seen: Period, questions: set[str]) -> dict[Named, float]:
    """For each factor that clearly moved, how many times as long it alone would make a request."""
    before, during = works(seen)
    is_counted = "requests_per_s" in seen.figures
    confidence: Confidence = "likely" if is_counted else "suspected"
    moved: dict[Named, Work] = {}
    # Longer prompts behind the same prefix also lower the hit rate, but not the tokens that are found.
    lost_tokens = before.prompt * before.hit_ratio - during.prompt * during.hit_ratio
    if before.hit_ratio - during.hit_ratio >= _LOST_HITS and lost_tokens >= during.prompt - before.prompt:
        moved[Named("prefix_cache_collapse", "hits", confidence)] = before._replace(hit_ratio=during.hit_ratio)
    elif during.prompt >= before.prompt * (1 + _MOVED) and (
        seen.has_risen("prompt_tokens", _MOVED) or seen.has_risen("computed_tokens_per_s", _MOVED)
    ):
        longer = before._replace(prompt=during.prompt, hit_ratio=during.hit_ratio)
        moved[Named("longer_prompts", "length", confidence)] = longer
    if before.tokens_per_step >= during.tokens_per_step * (1 + _MOVED / 2):
        moved[Named("speculation_collapse", "fell")] = before._replace(tokens_per_step=during.tokens_per_step)
    if seen.has_risen("answer_tokens", _MOVED):
        moved[Named("longer_answers", "length")] = before._replace(answer=during.answer)
    effects = {named: work.latency_s(seen.model) / before.latency_s(seen.model) for named, work in moved.items()}
    if questions - _ABOUT_SIZES and seen.has_risen("requests_per_s" if is_counted else "output_tokens_per_s", _MOVED):
        # A model that has seen one load does not know what another costs, so the rise itself is a floor.
        effect = before._replace(rate=during.rate).latency_s(seen.model) / before.latency_s(seen.model)
        rise = math.sqrt(during.rate / max(before.rate, 1e-6))
        effects[Named("traffic_surge", "rate" if is_counted else "tokens", confidence)] = max(effect, rise)
    # The mix of callers moves the hit rate too. It is the cause only if it explains a good part of the harm.
    harm = max(1, seen["latency_mean_s"].ratio, seen["time_per_token_s"].ratio)
    is_sure = bool(questions & {"reuse_lost", "logged_hits_lost"})
    return {
        named: effect
        for named, effect in effects.items()
        if named.cause in TRAFFIC_CAUSES or is_sure or effect >= harm**0.3
    }


def _slower_engine(seen: Period, rule: str) -> Named:
    reasons = (seen[reason] for reason in ("overheated", "braked", "power_capped"))
    has_reason = any(share.during >= 0.5 > share.before for share in reasons)
    if seen["gpu_clock_mhz"].ratio <= _CLOCK_RATIO or (has_reason and "gpu_clock_mhz" not in seen.figures):
        return Named("gpu_throttling", "clock", "confirmed" if has_reason else "likely")
    if (throttled := seen["cpu_throttled_ratio"]).during - throttled.before >= _CPU_THROTTLED_SHARE:
        return Named("engine_slowdown", "cpu_throttled")
    sees_engine = "kv_usage_ratio" in seen.figures
    if rule == "tail" and not sees_engine:
        return Named("unexplained_slowdown", "tail", "suspected")
    return Named("engine_slowdown", rule, "likely" if sees_engine and rule != "same_load" else "suspected")


def _routing(seen: Period) -> Named | None:
    """A replica that has always had a larger share, and coped with it, has not become slow because of that."""
    load = seen["requests_per_s"] if "requests_per_s" in seen.figures else seen["output_tokens_per_s"]
    siblings_wait = seen.siblings["waiting"].fill_null(0).to_numpy().sum() / max(seen.siblings.height, 1)
    has_room = not siblings_wait > max(1, seen["waiting"].during / 4)
    # A burst can land on one replica by chance. A router that favours it does so step after step.
    rates = [rows["output_tokens"].fill_null(0).median() for rows in (seen.siblings, seen.during)]
    is_steady = None not in rates and rates[1] >= _UNEVEN_RATIO * rates[0]  # type: ignore[operator]
    is_uneven = seen["sibling_load"].ratio >= _UNEVEN_RATIO and load.ratio >= 1 + _MOVED
    return Named("uneven_routing", "share") if is_uneven and is_steady and has_room else None


def _adapters(seen: Period) -> Named | None:
    """Requests for more adapters also share fewer prefixes, and may come with other sizes."""
    waiting, adapters, slots, deferred = (
        seen.during[name].mean() for name in ("waiting", "adapters", "adapter_slots", "deferred")
    )
    if not seen["waiting"].ratio > 2 or seen["kv_usage_ratio"].during > 0.8 or not waiting:
        return None
    has_adapters = (seen.run.get("enable_lora") or adapters) and not seen.run.get("kv_transfer_config")
    is_short = (adapters and slots and adapters > slots) or (has_adapters and deferred and 2 * deferred >= waiting)  # type: ignore[operator]
    return Named("lora_slot_limit", "adapters") if is_short else None


def _without_a_factor(seen: Period, questions: set[str]) -> Named:
    """No mean of the work moved beyond doubt."""
    latency, client, token = seen["latency_mean_s"], seen["client_latency_mean_s"], seen["time_per_token_s"]
    if questions <= _ABOUT_SIZES:
        has_longer_prompts = seen["prompt_tokens"].ratio > seen["answer_tokens"].ratio
        return Named("longer_prompts" if has_longer_prompts else "longer_answers", "length", "suspected")
    if client.during - client.before > 3 * max(latency.during - latency.before, 0) and client.ratio > 1 + _MOVED:
        return Named("unexplained_slowdown", "outside_engine", "suspected")
    if seen["kv_transfer_mean_s"].ratio >= 2:
        return Named("engine_slowdown", "kv_transfer")
    # Prompts that come together share their steps, so prefill grows far more than decoding does.
    is_crowded = seen["prefill_mean_s"].ratio > (1 + _MOVED) * token.ratio
    # With measured phases and a long baseline, a slower engine would have been found as such.
    is_crowded |= seen.is_established and max(seen["prefill_mean_s"].ratio, seen["queue_mean_s"].ratio) > 1 + _MOVED
    has_queued = seen["queue_mean_s"].during > seen["prefill_mean_s"].during or seen["peak_waiting"].during > 1
    is_steady = (
        seen["waiting"].during * 3 > seen["peak_waiting"].during and seen["requests_in_flight"].ratio > 1 + _MOVED
    )
    if has_queued and is_steady:
        # A server with no compute to spare ends no more requests when more arrive. They pile up instead.
        return Named("traffic_surge", "clients", "suspected")
    is_busier = max(seen["output_tokens_per_s"].ratio, seen["computed_tokens_per_s"].ratio) > 1 + _MOVED
    is_spiky = token.ratio >= 1 + _MOVED > seen["median_token_s"].ratio
    is_spiky |= not seen.during["decoding_s"].count() and seen.during["running"].sum() < _FEWEST_GAUGED
    if is_crowded or has_queued or is_busier or is_spiky:
        return Named("traffic_surge", "bursts", "suspected")
    if token.ratio >= 1 + _MOVED:
        return _slower_engine(seen, "same_load")
    return Named("unexplained_slowdown", "unexplained", "suspected")


def _restart(seen: Period, named: Named) -> Named | None:
    """New settings are upstream of lost speed, lost hits, lost drafts and a new queue, but not of what callers send."""
    if named.rule in ("clock", "cpu_throttled", "outside_engine", "length", "rate", "tokens"):
        return None
    if seen.settings and (seen.is_after_restart or seen.before is seen.siblings):
        return Named("restart_regression", "settings")
    is_unknown = seen.settings is None and named.cause in ("prefix_cache_collapse", "speculation_collapse")
    if seen.is_after_restart and (named.cause == "engine_slowdown" or is_unknown):
        return Named("restart_regression", "restart", "suspected")
    return None
