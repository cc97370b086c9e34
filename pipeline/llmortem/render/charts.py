"""Charts: Vega-Lite specifications, drawn to SVG when the report is written, so that the page needs no script."""

import math
from collections.abc import Sequence
from datetime import datetime, timedelta
from itertools import pairwise
from statistics import median
from typing import Any
from zoneinfo import ZoneInfo

import vl_convert

from llmortem.report.model import Detail, Episode, Report
from llmortem.report.period import Span
from llmortem.words import duration, target

Spec = dict[str, Any]
Point = tuple[float, float]

# From Okabe and Ito's palette, which stays distinct under every common colour blindness.
_BLUE, _VERMILION, _AMBER, _GREY = "#0072b2", "#d55e00", "#e69f00", "#5b6570"
# Narrow enough that the labels can still be read when the chart is scaled to a phone.
_WIDTH = 370
_TICK_STEPS_S = (10, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400)
_LONGEST_SCRAPE_S = 300
_CONFIG = {
    "font": "Helvetica, Arial, sans-serif",
    "aria": False,
    "background": None,
    "view": {"stroke": None},
    "axis": {"labelFontSize": 12, "labelColor": _GREY, "title": None, "gridColor": "#e6e9ec", "tickColor": "#b8bfc6"},
    "axisX": {"domainColor": "#b8bfc6", "labelFlush": False, "labelOverlap": True},
    "axisY": {"domain": False, "ticks": False, "labelPadding": 5, "minExtent": 40},
    "title": {"anchor": "start", "frame": "group", "fontSize": 12, "fontWeight": 600, "color": "#1c2530", "offset": 4},
}


def stretches(points: Sequence[Point], step_s: float, reach_s: float) -> list[list[Point]]:
    """Runs of points for a step line, each closed one step after its last. Points over `reach_s` apart stay apart."""
    runs: list[list[Point]] = []
    for point in points:
        if not runs or point[0] - runs[-1][-1][0] > reach_s:
            runs.append([])
        runs[-1].append(point)
    return [[*run, (run[-1][0] + step_s, run[-1][1])] for run in runs]


def incident_chart(episode: Episode, detail: Detail, zone: ZoneInfo) -> tuple[str, list[str]]:
    """The panels that have data, on one time axis, and the names of those that have none."""
    per = f"per {duration(detail.step_s)}"
    signals = (
        ("kv_usage_ratio", "KV cache in use", "peak", _BLUE),
        ("waiting", "Queue depth", "peak", _BLUE),
        ("fsm_failures", "FSM failures", per, _VERMILION),
        ("degenerate_outputs", "Degenerate outputs", per, _VERMILION),
        ("failed_requests", "All failed requests", per, _VERMILION),
    )
    series = {
        name: [(r.started_at.timestamp(), value) for r in detail.readings if (value := getattr(r, name)) is not None]
        for name, *_ in signals
    }
    absent = [title for name, title, *_ in signals if not series[name]]
    if len(absent) == len(signals):
        return "", absent
    step = timedelta(seconds=detail.step_s)
    window = Span(
        min(detail.readings[0].started_at, episode.started_at),
        max(detail.readings[-1].started_at + step, episode.ended_at + step / 2),
    )
    start = episode.started_at.timestamp()
    band = {
        "data": {"values": [{"t": start, "end": max(episode.ended_at.timestamp(), start + window.seconds / 150)}]},
        "mark": {"type": "rect", "color": _GREY, "opacity": 0.16},
        "encoding": {"x2": {"field": "end"}},
    }
    panels, drawn = [], [signal for signal in signals if series[signal[0]]]
    for name, title, unit, colour in drawn:
        points, is_ratio = series[name], name == "kv_usage_ratio"
        # A gauge holds until its next reading is overdue. A count belongs to its own step only.
        reach_s = _reach_s(points, detail.step_s) if unit == "peak" else detail.step_s
        peak = max(value for _, value in points)
        top = max(1, peak)
        y = _y([0, top], {"values": [0, 1 if is_ratio else peak], "format": ".0%" if is_ratio else ",d"})
        area = {"type": "area", "color": colour, "fillOpacity": 0.3, "line": {"color": colour, "strokeWidth": 1.4}}
        layers = [band, _steps(stretches(points, detail.step_s, reach_s), area, y)]
        x = _x(window, zone, has_labels=name == drawn[-1][0])
        if peak or is_ratio:
            panels.append(_panel(f"{title}, {unit}" if unit == "peak" else f"{title} {unit}", 46, x, layers))
        else:
            panels.append(_panel(f"{title}: none", 10, x, layers))
    return _svg({"vconcat": panels, "spacing": 8}), absent


def overview_chart(report: Report) -> str:
    """Both success rates against the objective, over the traffic that they were measured on."""
    steps, step_s = report.steps, report.step_s
    if len(steps) < 2:
        return ""
    window, zone = Span(report.since, report.until), ZoneInfo(report.timezone)

    def runs(name: str) -> list[list[Point]]:
        points = [(s.started_at.timestamp(), value) for s in steps if (value := getattr(s, name)) is not None]
        return stretches(points, step_s, step_s)

    panels, goal = [], report.current.objectives[0].target
    if rates := [value for name in ("success_rate", "http_success_rate") for run in runs(name) for _, value in run]:
        lowest = max(0, 1 - (1 - min(goal, *rates)) * 1.15)
        digits = max(0, math.ceil(-math.log10((1 - lowest) * 100 / 4)))
        y = _y([lowest, 1], {"tickCount": 4, "format": f".{digits + 1}~%"})
        layers = [
            _steps([[(edge.timestamp(), goal) for edge in window]], _line(_GREY, 1) | {"strokeDash": [4, 3]}, y),
            _steps(runs("http_success_rate"), _line(_AMBER, 3.5), y),
            _steps(runs("success_rate"), _line(_BLUE, 1.6), y),
        ]
        title = f"Success rate per {duration(step_s)}, against {target(goal)}"
        panels.append(_panel(title, 120, _x(window, zone, has_labels=False), layers))
    y = _y(
        [0, max(1, *(step.requests for step in steps))],
        {"tickCount": 2, "labelExpr": "format(datum.value, '~s')", "tickMinStep": 1},
    )
    traffic = _steps(runs("requests"), {"type": "area", "color": "#aeb7c0"}, y)
    panels.append(_panel(f"Requests per {duration(step_s)}", 40, _x(window, zone, has_labels=True), [traffic]))
    return _svg({"vconcat": panels, "spacing": 8})


def _reach_s(points: Sequence[Point], step_s: int) -> float:
    spacing_s = median([later[0] - earlier[0] for earlier, later in pairwise(points)] or [step_s])
    # A 15 s scrape lands in 10 s buckets that are one or two apart.
    return max(step_s, min(max(spacing_s * 1.5, 20), _LONGEST_SCRAPE_S))


def _line(colour: str, width: float) -> Spec:
    return {"type": "line", "color": colour, "strokeWidth": width}


def _steps(runs: list[list[Point]], mark: Spec, y: Spec) -> Spec:
    # A null between two runs breaks the line.
    values = [{"t": t, "v": value} for run in runs for t, value in (*run, (run[-1][0], None))]
    return {
        "data": {"values": values},
        "mark": mark | {"interpolate": "step-after", "invalid": "break-paths-show-domains"},
        "encoding": {"y": y},
    }


def _panel(title: str, height: int, x: Spec, layers: list[Spec]) -> Spec:
    return {"title": title, "width": _WIDTH, "height": height, "encoding": {"x": x}, "layer": layers}


def _y(domain: list[float], axis: Spec) -> Spec:
    scale = {"domain": domain, "nice": False, "zero": False}
    return {"field": "v", "type": "quantitative", "stack": None, "scale": scale, "axis": axis}


def _x(window: Span, zone: ZoneInfo, *, has_labels: bool) -> Spec:
    """Vega knows only UTC and the machine's zone, so time is a plain number here and the ticks are worked out."""
    ticks = _ticks(window, zone)
    labels = " : ".join([*(f"datum.value == {at} ? '{label}'" for at, label in ticks.items()), "''"])
    return {
        "field": "t",
        "type": "quantitative",
        "scale": {"domain": [edge.timestamp() for edge in window], "nice": False, "zero": False, "clamp": True},
        "axis": {"values": list(ticks), "labelExpr": labels, "labels": has_labels, "ticks": has_labels},
    }


def _ticks(window: Span, zone: ZoneInfo) -> dict[int, str]:
    days = 86400 * math.ceil(window.seconds / 7.1 / 86400)
    step_s = next((step for step in _TICK_STEPS_S if window.seconds <= step * (5 if step < 60 else 6)), days)
    midnight = window.since.astimezone(zone).replace(hour=0, minute=0, second=0, microsecond=0)
    ticks = {}
    for index in range(int((window.seconds + 90_000) // step_s) + 1):
        local: datetime = midnight + timedelta(seconds=index * step_s)
        if window.since <= local < window.until:
            date = f"{local:%a} {local.day}" if step_s <= 86400 else f"{local.day} {local:%b}"
            is_date = step_s >= 3600 and local.hour == 0
            ticks[int(local.timestamp())] = date if is_date else local.strftime("%H:%M:%S" if step_s < 60 else "%H:%M")
    return ticks


def warm_up() -> None:
    """The first chart starts a JavaScript engine, which takes most of a second."""
    _svg({"mark": "point", "data": {"values": []}})


def _svg(spec: Spec) -> str:
    return vl_convert.vegalite_to_svg(spec | {"config": _CONFIG, "padding": 2}, allowed_base_urls=[])
