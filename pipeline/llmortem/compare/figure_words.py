"""A comparison's figures in words."""

import math

from llmortem.compare.figures import Figure
from llmortem.measures.definitions import Unit


def listed(parts: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))


def amount(value: float, unit: Unit) -> str:
    if unit == "ratio":
        return f"{value:.0%}" if value >= 0.1 or not value else f"{value:.1%}" if value >= 0.001 else f"{value:.3%}"
    if unit == "s" and value < 1:
        return f"{value * 1000:.{0 if value >= 0.1 else 1}f} ms"
    number = f"{value:,.0f}" if value >= 100 or unit == "tokens" else f"{value:.{1 if value >= 10 else 2}f}"
    return number + {"s": " s", "tokens": " tokens", "per_s": "/s", "mhz": " MHz"}.get(unit, "")


def relative(ratio: float) -> str:
    return f"{round(ratio - 1, 2) + 0:+.0%}" if ratio < 11 else f"×{ratio:,.0f}"


def has_ratio(figure: Figure) -> bool:
    """A change from or to almost nothing is better told by its two values."""
    return min(figure.before, figure.after) > figure.measure.smallest / 10


def interval(figure: Figure) -> str:
    _, low, high = figure.change
    return f"{relative(low)} to {relative(high)}" if has_ratio(figure) and math.isfinite(high) and high < 1e4 else ""


def _values(figure: Figure) -> str:
    return f"from {amount(figure.before, figure.measure.unit)} to {amount(figure.after, figure.measure.unit)}"


def short_change(figure: Figure) -> str:
    return f"{figure.measure.label.lower()} went {_values(figure)}"


def change_in_words(figure: Figure) -> str:
    """Without the full stop."""
    measure = figure.measure
    if measure.kind != "latency" or not interval(figure):
        return f"{measure.label} went {_values(figure)}"
    return f"{measure.label} went {_values(figure)} ({relative(figure.change.ratio)}; 95% interval {interval(figure)})"
