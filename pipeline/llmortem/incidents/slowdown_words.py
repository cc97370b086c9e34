"""A slowdown in sentences: the harm, what shows its cause, what did not move, and what the data cannot show."""

from collections.abc import Iterator
from typing import NamedTuple

from llmortem.detect.slowdowns.found import Change, Slowdown
from llmortem.text.words import duration, seconds, sentence, some

_UNCHANGED = 1.15
_LONGEST_VALUE = 60
# For each figure: its subject, and its unit.
_SUBJECTS = {
    "requests_per_s": ("the request rate", "a second"),
    "output_tokens_per_s": ("throughput", "tokens a second"),
    "computed_tokens_per_s": ("prompt throughput", "tokens a second"),
    "prompt_tokens": ("the mean prompt", "tokens"),
    "answer_tokens": ("the mean answer", "tokens"),
    "prefix_hit_ratio": ("the prefix cache's hit rate", "%"),
    "draft_acceptance_ratio": ("draft acceptance", "%"),
    "tokens_per_step": ("the accept length", "tokens a step"),
    "gpu_clock_mhz": ("the GPU's clock", "MHz"),
    "cpu_throttled_ratio": ("the share of periods in which the pod ran out of CPU quota", "%"),
    "kv_transfer_mean_s": ("the mean KV transfer", "s"),
    "latency_mean_s": ("mean latency", "s"),
    "client_latency_mean_s": ("mean latency at the client", "s"),
    "ttft_mean_s": ("the mean time to first token", "s"),
    "time_per_token_s": ("the time per output token", "ms"),
    "queue_mean_s": ("the time in the queue", "s"),
    "prefill_mean_s": ("the time in prefill", "s"),
    "requests_in_flight": ("the number of requests in flight", ""),
}
SHOWN_BY = {
    "traffic_surge": ("requests_per_s", "output_tokens_per_s"),
    "longer_prompts": ("prompt_tokens", "computed_tokens_per_s"),
    "longer_answers": ("answer_tokens",),
    "prefix_cache_collapse": ("prefix_hit_ratio",),
    "speculation_collapse": ("draft_acceptance_ratio", "tokens_per_step"),
    "gpu_throttling": ("gpu_clock_mhz",),
}
"""The figures that show each cause, best first."""
_RULE_FIGURES = {"cpu_throttled": "cpu_throttled_ratio", "kv_transfer": "kv_transfer_mean_s"}
_THROTTLE_REASONS = {"overheated": "heat", "braked": "a hardware slowdown", "power_capped": "its power cap"}
_MISSING = {
    "kv_usage_ratio": "The server's log or metrics would show whether prefix hits or accepted drafts were lost.",
    "gpu_clock_mhz": "GPU metrics (DCGM or `nvidia-smi --format=csv`) would show whether the GPU was throttled.",
    "cpu_throttled_ratio": "CPU metrics (cAdvisor) would show whether the engine ran out of CPU quota.",
}


class Cost(NamedTuple):
    """Of all the slowdowns in a group of incidents. Every figure that is printed about the harm comes from this."""

    requests: int
    usual_s: float
    latency_s: float


def cost_of(slowdowns: list[Slowdown]) -> Cost | None:
    timed = [
        (s.requests, s.usual_latency_s, s.figures["latency_mean_s"].during) for s in slowdowns if s.usual_latency_s
    ]
    requests = sum(row[0] for row in timed)
    if not requests:
        return None
    usual_s, latency_s = (
        float(seconds(sum(row[0] * row[side] for row in timed) / requests).replace(",", "")) for side in (1, 2)
    )
    return Cost(requests, usual_s, latency_s) if latency_s > usual_s else None


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 20 else f"{value:.2g}" if value < 1 else f"{value:.1f}"


def _moved(slowdown: Slowdown, figure: str) -> str:
    """Such as "draft acceptance fell from 78% to 15%"."""
    (subject, unit), change = _SUBJECTS[figure], slowdown.figures[figure]
    shown = {"%": lambda value: f"{value:.0%}", "s": seconds, "ms": lambda value: _number(value * 1000)}
    old, new = map(shown.get(unit, _number), change)
    suffix = "" if unit in ("%", "") else f" {unit}"
    subject += " per replica" * (unit.endswith("a second") and len(slowdown.hits) > 1)
    if slowdown.is_against_siblings:
        return f"{subject} was {new}{suffix}, against {old}{suffix} on the other replicas"
    if old == new:
        return f"{subject} stayed at {new}{suffix}"
    is_flat = 1 / _UNCHANGED < change.ratio < _UNCHANGED
    return f"{subject} {'went' if is_flat else 'rose' if change.ratio > 1 else 'fell'} from {old} to {new}{suffix}"


def figure_of(slowdown: Slowdown, cause: str) -> str | None:
    """The figure that shows the cause, if the data has one."""
    figures = [name for name in SHOWN_BY.get(cause, ()) if name in slowdown.figures]
    return next((name for name in figures if slowdown.figures[name] != Change(1, 1)), None)


def harm_sentence(slowdowns: list[Slowdown]) -> str:
    worst, cost = max(slowdowns, key=lambda slowdown: slowdown.requests), cost_of(slowdowns)
    if worst.rule == "near_zero":
        return "Nearly every drafted token was rejected, so each step gave one token."
    if cost is None or worst.rule == "outside_engine":
        timings = ("client_latency_mean_s", "ttft_mean_s", "time_per_token_s", "requests_in_flight")
        figure = next(
            (name for name in timings if name in worst.figures and worst.figures[name].ratio > _UNCHANGED), None
        )
        return f"{sentence(_moved(worst, figure))}." if figure else "Requests took longer than they need to."
    estimated = ", as estimated from the engine's gauges" * worst.is_estimated
    against = "on the other replicas" if worst.is_against_siblings else "before"
    same = " for requests of that size" * (worst.rule != "length" and "answer_tokens" in worst.figures)
    bursts = f"In {len(slowdowns)} bursts, mean" if len(slowdowns) > 1 else "Mean"
    slow, usual = seconds(cost.latency_s), seconds(cost.usual_s)
    return f"{bursts} latency was {slow} s, against {usual} s {against}{same}{estimated}."


def advice_values(slowdown: Slowdown) -> dict[str, str]:
    changes = [
        f"{name} from {(old or 'the default')[:_LONGEST_VALUE]} to {(new or 'the default')[:_LONGEST_VALUE]}"
        for name, old, new in sorted(slowdown.settings or [], key=lambda changed: changed.name != "version")
    ]
    caller = {"caller": slowdown.caller.name} if slowdown.caller else {}
    return {"servers": some([hit.server for hit in slowdown.hits]), "changes": some(changes, 6), **caller}


def cause_sentence(slowdown: Slowdown) -> str:
    text = f"{sentence(_cause_clause(slowdown))}."
    if caller := slowdown.caller:
        text += (
            f" Most of the added work came from the caller {caller.name}, whose share of {caller.unit} rose from "
            f"{caller.share.before:.0%} to {caller.share.during:.0%}."
        )
    return text


def _cause_clause(slowdown: Slowdown) -> str:
    figures, values = slowdown.figures, advice_values(slowdown)
    figure = _RULE_FIGURES.get(slowdown.rule) or figure_of(slowdown, slowdown.cause)
    match slowdown.rule:
        case "share":
            noun = "requests" if "requests_per_s" in figures else "output tokens"
            others, own = map(_number, figures["sibling_load"])
            return f"{values['servers']} served {own} {noun} a second, against {others} on each of the other replicas"
        case "clock":
            reasons = (
                why for name, why in _THROTTLE_REASONS.items() if name in figures and figures[name].during >= 0.5
            )
            heat = f", at {figures['gpu_temperature_c'].during:.0f} °C" if "gpu_temperature_c" in figures else ""
            reason = next((f"; the GPU gives {why} as the reason" for why in reasons), "")
            clock = _moved(slowdown, figure) if figure else "the GPU was held back"
            return f"on {values['servers']}, {clock}{heat}{reason}"
        case "adapters":
            return "requests waited for a LoRA adapter slot, while the cache had room"
        case "settings":
            subject = "the replica differs from the others in" if slowdown.is_against_siblings else "a restart changed"
            return f"{subject} {values['changes']}"
        case "restart":
            logged = "the data does not show its settings" if slowdown.settings is None else "its settings are the same"
            return f"it began with a restart, and {logged}"
        case "speed" if "slowness" in figures and figures["slowness"].ratio >= _UNCHANGED:
            return f"the same work took {figures['slowness'].ratio:.1f} times as long"
        case "speed" | "same_load":
            return "each token took longer, and no rise in the work explains that"
        case "tail" if slowdown.cause == "engine_slowdown":
            return "most steps were as fast as before, but a few took many times as long, and no prompts explain them"
        case "tail":
            return "most requests were as fast as before, but a few of the usual size took many times as long"
        case "bursts":
            return "requests came in bursts, and waited for each other"
        case "clients":
            return f"{_moved(slowdown, 'requests_in_flight')}, and the engine got no more done"
        case "outside_engine":
            return f"on the server, {_moved(slowdown, 'latency_mean_s')}"
        case "near_zero":
            return "the engine reports that almost none of its drafts were accepted"
    return _moved(slowdown, figure) if figure else "the data does not show whether the work grew or the engine slowed"


def _towards(slowdown: Slowdown, figure: str) -> float:
    """By what factor a figure moved in the direction that slows a server."""
    before, during = change = slowdown.figures[figure]
    if figure == "prefix_hit_ratio":
        return (1.1 - during) / (1.1 - before)
    return (
        1 / change.ratio if figure in ("draft_acceptance_ratio", "tokens_per_step", "gpu_clock_mhz") else change.ratio
    )


def evidence(slowdown: Slowdown) -> Iterator[tuple[str, str]]:
    """Roles and statements, after those on the harm and the cause."""
    figures = slowdown.figures
    timings = [name for name in ("ttft_mean_s", "time_per_token_s", "queue_mean_s") if name in figures]
    if slower := [_moved(slowdown, name) for name in timings if figures[name].ratio >= _UNCHANGED]:
        yield "for", f"{sentence('; '.join(slower))}."
    others = {cause: name for cause in SHOWN_BY if cause != slowdown.cause and (name := figure_of(slowdown, cause))}
    if moved := [_moved(slowdown, name) for name in others.values() if _towards(slowdown, name) >= _UNCHANGED]:
        yield "for", f"At the same time, {'; '.join(moved)}."
    if slowdown.has_missed_objective:
        yield "for", "More than twice as many requests missed a time objective as it allows."
    if slowdown.is_new_normal:
        yield (
            "for",
            f"It did not recover. After {duration(slowdown.end - slowdown.start)}, this counts as the new normal.",
        )
    for cause, name in others.items():
        if _towards(slowdown, name) < _UNCHANGED:
            yield "ruled_out", f"Not {cause}: {_moved(slowdown, name)}."
    if slowdown.subject == "waiting" and "slowness" in figures and figures["slowness"].ratio < _UNCHANGED:
        yield "ruled_out", "Not engine_slowdown: its steps took as long as usual for their size."
    if slowdown.is_estimated and figures:
        yield "missing", "Latency histograms, spans or a client trace would measure what is only estimated here."
    if "requests_per_s" not in figures and figures:
        yield "missing", "Nothing counts requests here, so more of them cannot be told from larger ones."
    if slowdown.rule in ("speed", "same_load", "tail", "restart", "unexplained"):
        yield from (("missing", text) for figure, text in _MISSING.items() if figure not in figures)
