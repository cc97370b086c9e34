"""A slowdown in sentences: the harm, what moved, what did not, and what the data cannot show."""

import math
from collections.abc import Iterator

from llmortem.catalog.settings_diff import SettingChange
from llmortem.detect.slowdowns.causes import NamedCause, engine_slowness, throttle_reason
from llmortem.detect.slowdowns.comparison import SlowPeriod
from llmortem.detect.slowdowns.steps import FigureChange, change
from llmortem.text.words import seconds, sentence, some

_MEASURES = {
    "latency": "mean latency",
    "client_latency": "mean latency at the client",
    "estimated_latency": "mean latency, estimated from the engine's gauges,",
    "ttft": "mean time to first token",
    "token_time": "the time per output token",
    "estimated_token_time": "the time per output token, estimated from the engine's gauges,",
}
_PHASES = {
    "queue": "in the queue",
    "prefill": "in prefill",
    "decode": "in decoding",
    "first_token": "before the first token",
    "running": "while running",
    "front_end": "in the API server",
    "outside": "outside the server",
}
_BASES = {
    "earlier": "The baseline is the traffic just before",
    "days": "The baseline is the same hours of earlier days",
    "siblings": "The baseline is the other replicas at the same time",
}
_THROTTLE_REASONS = {"overheated": "heat", "braked": "a hardware slowdown", "power_capped": "its power cap"}
_UNCHANGED = 1.15
_CROWD_RATIO = 5
_LONGEST_VALUE = 60


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 20 else f"{value:.2g}" if value < 1 else f"{value:.1f}"


def _moved(subject: str, before: float, after: float, unit: str = "", *, is_sibling: bool = False) -> str:
    """Such as "draft acceptance fell from 78% to 15%"."""
    shown = {"%": lambda value: f"{value:.0%}", "s": seconds}.get(unit, _number)
    old, new, suffix = shown(before), shown(after), "" if unit in ("%", "") else f" {unit}"
    if is_sibling:
        return f"{subject} was {new}{suffix}, against {old}{suffix} on the other replicas"
    if old == new:
        return f"{subject} stayed at {new}{suffix}"
    is_flat = before / _UNCHANGED < after < before * _UNCHANGED
    return f"{subject} {'went' if is_flat else 'rose' if after > before else 'fell'} from {old} to {new}{suffix}"


def harm_clause(seen: SlowPeriod, harm: FigureChange) -> str:
    scale, unit = (1000, "ms") if "token_time" in harm.figure else (1, "s")
    text = _moved(
        _MEASURES[harm.figure], harm.before * scale, harm.after * scale, unit, is_sibling=seen.basis == "siblings"
    )
    phase = max(_PHASES, key=seen.phase_share)
    if "latency" in harm.figure and phase != "running" and (share := seen.phase_share(phase)) >= 0.6:
        return f"{text}, {'nearly all' if share >= 0.85 else 'most'} of the difference {_PHASES[phase]}"
    return text


def _signals(seen: SlowPeriod) -> dict[str, tuple[float, str]]:
    """For each cause whose signal the data has: by what factor that moved towards it, and the clause that says so."""

    def said(subject: str, before: float, after: float, unit: str = "") -> str:
        return _moved(subject, before, after, unit, is_sibling=seen.basis == "siblings")

    (old, new), rate, clock = seen.prompts, seen.rate, seen.change("gpu_clock")
    replicas = " per replica" * (len(seen.before.servers) + len(seen.siblings.servers) > 1)
    hits = "the prefix cache's hit rate" + ", worked out from the log's lagging average," * seen.are_hits_estimated
    drafts, more_misses = seen.acceptance, (1.1 - new.hit_ratio) / (1.1 - old.hit_ratio)
    found = {
        "traffic_surge": (rate.ratio, (f"the request rate{replicas}", rate.before, rate.after, "a second")),
        "longer_prompts": ((new.length + 1) / (old.length + 1), ("the mean prompt", old.length, new.length, "tokens")),
        "longer_answers": (seen.answers.ratio, ("the mean answer", seen.answers.before, seen.answers.after, "tokens")),
        "prefix_cache_collapse": (more_misses, (hits, old.hit_ratio, new.hit_ratio, "%")),
        "speculation_collapse": (1 / drafts.ratio, ("draft acceptance", drafts.before, drafts.after, "%")),
        "gpu_throttling": (1 / clock.ratio, ("the GPU's clock", clock.before, clock.after, "MHz")),
    }  # fmt: skip
    return {cause: (factor, said(*words)) for cause, (factor, words) in found.items() if not math.isnan(factor)}


def _setting(changed: SettingChange) -> str:
    old, new = ("the default" if value is None else value[:_LONGEST_VALUE] for value in changed[1:])
    return f"{changed.name} from {old} to {new}"


def settings_clause(seen: SlowPeriod) -> str:
    changes = sorted(map(SettingChange._make, seen.settings or []), key=lambda changed: changed.name != "version")
    return some([_setting(changed) for changed in changes], 6)


def cause_clause(seen: SlowPeriod, verdict: NamedCause) -> str:
    """What shows the cause."""

    def said(subject: str, found: FigureChange, unit: str = "") -> str:
        return _moved(subject, found.before, found.after, unit, is_sibling=seen.basis == "siblings")

    signals = _signals(seen)
    match verdict.rule:
        case "share":
            load = change(seen.siblings, seen.during, "request_rate", "output_rate")
            noun = "requests" if load.figure == "request_rate" else "output tokens"
            return (
                f"on average {some(seen.during.servers)} served {_number(load.after)} {noun} a second, against "
                f"{_number(load.before)} on each of the other replicas"
            )
        case "clock":
            clock = signals.get(verdict.cause, (0, "the GPU was held back"))[1]
            reason, heat = throttle_reason(seen), seen.during.mean("gpu_temperature")
            return (
                f"on {some(seen.during.servers)}, {clock}"
                + ("" if math.isnan(heat) else f", at {heat:.0f} °C")
                + (f"; the GPU gives {_THROTTLE_REASONS[reason]} as the reason" if reason else "")
            )
        case "adapters" if seen.during.mean("adapters") > seen.during.mean("adapter_slots"):
            adapters, slots = (seen.during.mean(name) for name in ("adapters", "adapter_slots"))
            return f"requests wanted {_number(adapters)} LoRA adapters at a time, and a batch holds {slots:.0f}"
        case "adapters":
            return "requests waited on a server with LoRA adapters, while its cache and its batch had room"
        case "settings":
            subject = "the replica differs from the others in" if seen.basis == "siblings" else "a restart changed"
            return f"{subject} {settings_clause(seen)}"
        case "restart":
            logged = (
                "the data does not show its settings" if seen.settings is None else "its logged settings are the same"
            )
            return f"it began with a restart, and {logged}"
        case "tokens":
            return said("throughput", seen.output_rate, "tokens a second")
        case "prompt_tokens":
            return said("prompt throughput", seen.change("prompt_rate"), "tokens a second")
        case "clients":
            return said("the number of requests in flight", seen.change("in_flight")) + " at the same throughput"
        case "cpu_throttled":
            return said("the share of periods in which the pod ran out of CPU quota", seen.change("cpu_throttled"), "%")
        case "kv_transfer":
            return said("the mean KV transfer", seen.change("kv_transfer"), "s")
        case "speed":
            return f"the same work took {engine_slowness(seen):.1f} times as long"
        case "first_token":
            return "prompts as long as before took longer, and the data does not show whether they missed the cache"
        case "outside_engine":
            return said("the server's own latency", seen.latency, "s")
        case "fell" if not seen.acceptance.is_known and seen.change("tokens_per_step").is_known:
            return said("the accept length", seen.change("tokens_per_step"), "tokens a step")
        case "fell" if not seen.acceptance.fell(_UNCHANGED):
            drafted = (seen.before.mean("drafted_share"), seen.during.mean("drafted_share"))
            return _moved(
                "the share of tokens from accepted drafts", drafted[0], 0 if math.isnan(drafted[1]) else drafted[1], "%"
            )
        case "length" if verdict.cause not in signals:
            return said("prompt throughput", seen.change("prompt_rate"), "tokens a second")
    return signals.get(verdict.cause, (0, "the data does not show whether the work grew or the engine slowed"))[1]


def crowd_clause(seen: SlowPeriod, verdict: NamedCause) -> str:
    """Larger requests alone seldom multiply the requests in flight this much, so the reader should see it too."""
    in_flight = seen.change("in_flight")
    if not (verdict.is_about_sizes and in_flight.ratio >= _CROWD_RATIO):
        return ""
    return f", and {_moved('the number of requests in flight', in_flight.before, in_flight.after)}"


def evidence(seen: SlowPeriod, verdict: NamedCause, harm: FigureChange) -> Iterator[tuple[str, str]]:
    """Roles and statements, after the one on the harm."""
    yield "for", f"{sentence(cause_clause(seen, verdict))}."
    slowness = engine_slowness(seen)
    if verdict.cause in ("restart_regression", "gpu_throttling") and slowness >= _UNCHANGED:
        yield "for", f"The same work took {slowness:.1f} times as long."
    signals = sorted(_signals(seen).items(), key=lambda item: -item[1][0])
    others = [(cause, factor, clause) for cause, (factor, clause) in signals if cause != verdict.cause]
    if moved := [clause for _, factor, clause in others if factor >= _UNCHANGED]:
        yield "for", f"At the same time, {'; '.join(moved)}."
    if "latency" in harm.figure and len(seen.phases) > 1:
        parts = [f"{added:+.2f} s {_PHASES[name]}" for name, added in seen.phases.items() if abs(added) >= 0.005]
        yield "for", f"The mean request changed by {', '.join(parts)}."
    yield "for", f"{_BASES[seen.basis]}{_sample_sizes(seen)}."
    yield from (("ruled_out", f"Not {cause}: {clause}.") for cause, factor, clause in others if factor < _UNCHANGED)
    if seen.token_time.ratio < _UNCHANGED and not slowness >= _UNCHANGED and verdict.cause != "engine_slowdown":
        clause = _moved(_MEASURES["token_time"], seen.token_time.before * 1000, seen.token_time.after * 1000, "ms")
        yield "ruled_out", f"Not engine_slowdown: {clause}."
    elif seen.modelled_slowness < _UNCHANGED and not slowness >= _UNCHANGED:
        yield (
            "ruled_out",
            f"Not engine_slowdown: steps took {seen.modelled_slowness:.0%} of the time usual for their size.",
        )
    yield from (("missing", text) for text in _missing(seen, verdict))


def _sample_sizes(seen: SlowPeriod) -> str:
    before, during = seen.before.requests(), seen.during.requests()
    return f": {before:,.0f} requests, against a sample of {during:,.0f} slow ones" if before and during else ""


def _missing(seen: SlowPeriod, verdict: NamedCause) -> Iterator[str]:
    if not seen.change("latency", "client_latency").is_known:
        yield "Latency histograms, spans or a client trace would measure the latency, which is only estimated here."
    if not seen.rate.is_known:
        yield "Nothing counts requests here, so more of them cannot be told from larger ones."
    if verdict.rule not in ("speed", "restart", "unexplained", "first_token"):
        return
    if not seen.during.has("kv_usage") and not seen.acceptance.is_known:
        yield "The server's log or metrics would show whether prefix hits or accepted drafts were lost."
    if not seen.during.has("gpu_clock"):
        yield "GPU metrics (DCGM or `nvidia-smi --format=csv`) would show whether the GPU was throttled."
    if not seen.during.has("cpu_throttled"):
        yield "CPU metrics (cAdvisor) would show whether the engine ran out of CPU quota."
