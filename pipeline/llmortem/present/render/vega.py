"""Parts of Vega-Lite charts. They are drawn to SVG when the report is written, so that the page needs no script."""

import math
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime, timedelta
from itertools import pairwise
from statistics import median
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import vl_convert

from llmortem.present.report.period import Span

Spec = dict[str, Any]
Point = tuple[float, float]

# From Okabe and Ito's palette, which stays distinct under every common colour blindness.
BLUE, VERMILION, AMBER, GREEN = "#0072b2", "#d55e00", "#e69f00", "#009e73"
GREY, LIGHT_GREY = "#5b6570", "#aeb7c0"
# Narrow enough that the labels can still be read when the chart is scaled to a phone.
_WIDTH = 370
_TICK_STEPS_S = (10, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400)
_LONGEST_SCRAPE_S = 300
_CONFIG = {
    "font": "Helvetica, Arial, sans-serif",
    "aria": False,
    "background": None,
    "view": {"stroke": None},
    "axis": {"labelFontSize": 12, "labelColor": GREY, "title": None, "gridColor": "#e6e9ec", "tickColor": "#b8bfc6"},
    "axisX": {"domainColor": "#b8bfc6", "labelFlush": False, "labelOverlap": True},
    "axisY": {"domain": False, "ticks": False, "labelPadding": 5, "minExtent": 40},
    "title": {"anchor": "start", "frame": "group", "fontSize": 12, "fontWeight": 600, "color": "#1c2530", "offset": 4},
}
_STROKES: dict[str, Spec] = {
    "thin": {"strokeWidth": 1},
    "line": {"strokeWidth": 1.6},
    "thick": {"strokeWidth": 3.5},
    "dashed": {"strokeWidth": 1, "strokeDash": [4, 3]},
    "dotted": {"strokeWidth": 1.2, "strokeDash": [1, 2]},
}


class Panel(NamedTuple):
    title: str
    height: int
    layers: list[Spec]


def stretches(points: Sequence[Point], step_s: float, reach_s: float) -> list[list[Point]]:
    """Runs of points for a step line, each closed one step after its last. Points over `reach_s` apart stay apart."""
    runs: list[list[Point]] = []
    for point in points:
        if not runs or point[0] - runs[-1][-1][0] > reach_s:
            runs.append([])
        runs[-1].append(point)
    return [[*run, (run[-1][0] + step_s, run[-1][1])] for run in runs]


def held(points: Sequence[Point], step_s: int) -> list[list[Point]]:
    """As `stretches`, for a value that holds until its next reading is overdue."""
    spacing_s = median([later[0] - earlier[0] for earlier, later in pairwise(points)] or [step_s])
    # A 15 s scrape lands in 10 s buckets that are one or two apart.
    return stretches(points, step_s, max(step_s, min(max(spacing_s * 1.5, 20), _LONGEST_SCRAPE_S)))


def scale(low: float, high: float, axis: Spec) -> Spec:
    domain = {"domain": [low, high], "nice": False, "zero": False, "clamp": True}
    return {"field": "v", "type": "quantitative", "stack": None, "scale": domain, "axis": axis}


def ratio_scale() -> Spec:
    return scale(0, 1, {"values": [0, 1], "format": ".0%"})


def number_scale(peak: float) -> Spec:
    return scale(0, peak * 1.05 or 1, {"tickCount": 3, "labelExpr": "format(datum.value, ',~r')"})


def line(runs: list[list[Point]], colour: str, y: Spec, shape: str = "line") -> Spec:
    return _steps(runs, {"type": "line", "color": colour, **_STROKES[shape]}, y)


def level(value: float, window: Span, colour: str, shape: str, y: Spec) -> Spec:
    return line([[(edge.timestamp(), value) for edge in window]], colour, y, shape)


def area(runs: list[list[Point]], colour: str, y: Spec, opacity: float = 0.3) -> Spec:
    """One that is not opaque gets an outline."""
    outline = {"line": {"color": colour, "strokeWidth": 1.4}} if opacity < 1 else {}
    return _steps(runs, {"type": "area", "color": colour, "opacity": 1, "fillOpacity": opacity, **outline}, y)


def dots(points: list[Point], colour: str, y: Spec) -> Spec:
    return _plain(points, {"type": "circle", "color": colour, "size": 16, "opacity": 0.55}, y)


def curve(points: list[Point], colour: str, y: Spec) -> Spec:
    return _plain(points, {"type": "line", "color": colour, **_STROKES["line"]}, y)


def _plain(points: list[Point], mark: Spec, y: Spec) -> Spec:
    return {"data": {"values": [{"t": t, "v": value} for t, value in points]}, "mark": mark, "encoding": {"y": y}}


def bands(spans: Iterable[Span], window: Span) -> Spec:
    """Shading for stretches of time. An instant is widened until it can be seen, and overlaps are shaded once."""
    shaded: list[Span] = []
    for since, until in spans:
        shaded += Span(since, max(until, since + (window.until - window.since) / 150)).without(shaded)
    return _shading([(span.since.timestamp(), span.until.timestamp()) for span in shaded])


def _shading(edges: list[tuple[float, float]]) -> Spec:
    return {
        "data": {"values": [{"t": start, "end": end} for start, end in edges]},
        "mark": {"type": "rect", "color": GREY, "opacity": 0.16},
        "encoding": {"x2": {"field": "end"}},
    }


def rules(moments: Iterable[datetime]) -> Spec:
    values = [{"t": moment.timestamp()} for moment in moments]
    return {"data": {"values": values}, "mark": {"type": "rule", "color": GREEN, "strokeWidth": 1.5}}


def stacked(panels: list[Panel], marks: list[Spec], window: Span, zone: ZoneInfo) -> str:
    """The panels as SVG, one above the other on one time axis, with the same marks behind each."""
    return _stacked(panels, marks, lambda has_labels: _x(window, zone, has_labels=has_labels))


def against_load(panels: list[Panel], limit: float, most: float) -> str:
    """The panels as SVG, on one axis of load that is shaded past the limit."""

    def x(has_labels: bool) -> Spec:
        title = "Peak load on a replica, tokens/s" if has_labels else None
        axis = {"labels": has_labels, "ticks": has_labels, "title": title, "titleFontWeight": 400, "tickCount": 5}
        return scale(0, most, axis) | {"field": "t"}

    return _stacked(panels, [_shading([(limit, most)])], x)


def _stacked(panels: list[Panel], marks: list[Spec], x: Callable[[bool], Spec]) -> str:
    drawn = [
        {
            "title": {"text": panel.title, "limit": _WIDTH},
            "width": _WIDTH,
            "height": panel.height,
            "encoding": {"x": x(panel is panels[-1])},
            "layer": [layer for layer in (*marks, *panel.layers) if layer["data"]["values"]],
        }
        for panel in panels
    ]
    return _svg({"vconcat": drawn, "spacing": 8})


def _steps(runs: list[list[Point]], mark: Spec, y: Spec) -> Spec:
    # A null between two runs breaks the line.
    points = [point for run in runs for point in (*run, (run[-1][0], None))]
    return {
        "data": {"values": [{"t": t, "v": value, "place": place} for place, (t, value) in enumerate(points)]},
        "mark": mark | {"interpolate": "step-after", "invalid": "break-paths-show-domains"},
        "encoding": {"y": y} | ({"order": {"field": "place"}} if mark["type"] == "line" else {}),
    }


def _x(window: Span, zone: ZoneInfo, *, has_labels: bool) -> Spec:
    """Vega knows only UTC and the machine's zone, so time is a plain number here and the ticks are worked out."""
    ticks = time_ticks(window, zone)
    labels = " : ".join([*(f"datum.value == {at} ? '{label}'" for at, label in ticks.items()), "''"])
    return {
        "field": "t",
        "type": "quantitative",
        "scale": {"domain": [edge.timestamp() for edge in window], "nice": False, "zero": False, "clamp": True},
        "axis": {"values": list(ticks), "labelExpr": labels, "labels": has_labels, "ticks": has_labels},
    }


def time_ticks(window: Span, zone: ZoneInfo) -> dict[int, str]:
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
