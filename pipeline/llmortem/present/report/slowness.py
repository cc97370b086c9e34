"""What explains a slow stretch: where its time went, the signals that moved, and its replicas beside the others."""

import math
from typing import Literal, NamedTuple

from llmortem.incidents.slowdown_words import figure_of
from llmortem.present.report.model import ChartSeries, Episode, MovedSignal, Point, Slowness
from llmortem.present.report.period import Span
from llmortem.present.report.scope import Row, Scope

_MOST_MOVED = 2
_COLUMNS = {"draft_acceptance_ratio": "acceptance_ratio", "time_per_token_s": "token_s"}
_PHASES = ("queue_s", "prefill_s", "decode_s")


class Signal(NamedTuple):
    title: str
    unit: Literal["ratio", "number", "seconds"]
    harmful_direction: Literal[1, -1]
    least_change: float = 0.25
    """The smallest move worth a chart: in points for a ratio, else as a share of the value before."""


SIGNALS = {
    "requests_per_s": Signal("Requests per second", "number", 1),
    "prompt_tokens": Signal("Tokens per prompt", "number", 1),
    "answer_tokens": Signal("Tokens per answer", "number", 1),
    "prefix_hit_ratio": Signal("Prefix cache hits", "ratio", -1, 0.1),
    "acceptance_ratio": Signal("Draft tokens accepted", "ratio", -1, 0.1),
    "gpu_clock_mhz": Signal("GPU clock, MHz", "number", -1, 0.1),
    "cpu_throttled_ratio": Signal("CPU periods throttled", "ratio", 1, 0.1),
    "adapters": Signal("LoRA adapters in use", "number", 1),
    # It rises with nearly every cause, so it is shown only when none of the others moved.
    "token_s": Signal("Time per token", "seconds", 1, 0.15),
}
"""Columns of sql/report/incident_signals.sql."""


def slowness(scope: Scope, episode: Episode, window: Span, step_s: int) -> Slowness | None:
    rows = scope.rows(
        "incident_signals",
        deployment=episode.deployment,
        servers=episode.servers,
        started_at=episode.started_at,
        ended_at=episode.ended_at,
        step_s=step_s,
        **window._asdict(),
    )
    steps = [row for row in rows if row["step_at"] and not row["server"]]
    sides = {row["side"]: row for row in rows if row["side"]}
    phases = [_series(name, steps, name) for name in _PHASES]
    if not all(phase.points for phase in phases):
        phases = [_series("latency_s", steps, "latency_s")]
    servers = sorted({row["server"] for row in rows if row["server"]})
    replicas = [_series(name, [row for row in rows if row["server"] == name], "latency_s") for name in servers]
    replicas = [replica for replica in replicas if replica.points]
    before, during = sides.get("before", {}), sides.get("during", {})
    figures = _diagnosed(scope, episode) or {name: (before[name], during[name]) for name in _moved(before, during)}
    moved = [MovedSignal(name, old, new, _points(steps, name)) for name, (old, new) in figures.items()]
    if not (phases[0].points or moved):
        return None
    return Slowness(step_s, phases, moved, replicas if len(replicas) > 1 else [])


def _diagnosed(scope: Scope, episode: Episode) -> dict[str, tuple[float, float]]:
    """The figure that named a slowdown's cause, with the values that its evidence gives."""
    start, end = episode.started_at.timestamp(), episode.ended_at.timestamp()
    own = [
        one
        for one in scope.slowdowns
        if (one.deployment, one.cause, one.is_remark) == (episode.deployment, episode.diagnosed_cause, False)
        and start < one.end
        and one.start < end
    ]
    if not own:
        return {}
    worst = max(own, key=lambda one: one.requests)
    figure = figure_of(worst, worst.cause) or "time_per_token_s"
    name = _COLUMNS.get(figure, figure)
    return {name: worst.figures[figure]} if name in SIGNALS and figure in worst.figures else {}


def _moved(before: Row, during: Row) -> list[str]:
    """For a queue or a stall, the signals that moved furthest in the direction that slows a server."""
    sizes = {}
    for name, signal in SIGNALS.items():
        old, new = before.get(name), during.get(name)
        if old is None or new is None or not (old or signal.unit == "ratio"):
            continue
        change = (new - old) / (1 if signal.unit == "ratio" else old)
        if change * signal.harmful_direction >= signal.least_change:
            sizes[name] = abs(math.log(max(new, 0.01) / max(old, 0.01)))
    upstream = sorted(sizes.keys() - {"token_s"}, key=lambda name: (-sizes[name], name))
    return upstream[:_MOST_MOVED] or list(sizes)


def _series(name: str, rows: list[Row], column: str) -> ChartSeries:
    return ChartSeries(name, _points(rows, column))


def _points(rows: list[Row], column: str) -> list[Point]:
    return [Point(row["step_at"], row[column]) for row in rows if row[column] is not None]
