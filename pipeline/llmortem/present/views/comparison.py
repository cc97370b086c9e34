"""A comparison as a person reads it, and as a program does."""

import math
from typing import Any

from llmortem.compare.before_after import changes_in_words
from llmortem.compare.figure_words import amount, has_ratio, interval, relative
from llmortem.compare.figures import Figure
from llmortem.compare.result import Comparison
from llmortem.compare.sides import Extent, Side
from llmortem.measures.definitions import Kind
from llmortem.present.views.document import Block, Item, Tone, stretch, with_text
from llmortem.text.words import count

_TONES: dict[str, Tone] = {"better": "good", "worse": "bad", "mixed": "warning", "inconclusive": "warning"}
_READINGS = {"traffic": "may be the traffic", "unclear": ""}
_MOST_INCIDENTS = 5


def comparison_blocks(result: Comparison, zone: str) -> list[Block]:
    before, after = result.before, result.after
    name = after.deployment if before.deployment == after.deployment else f"{before.deployment} → {after.deployment}"
    head = with_text(
        Item(result.summary, "Why"),
        Item(_side_in_words(before, result.extents[0], zone), "Before"),
        Item(_side_in_words(after, result.extents[1], zone), "After"),
        Item(changes_in_words(result.changes), "Changed"),
        Item(result.method and f"{result.method} Intervals are 95%.", "Load"),
    )
    moved = result.reading_as("higher", "lower", kind="signal")
    sections = {
        "Latency": _of_kind(result, "latency"),
        "Failures": _of_kind(result, "failures"),
        "Traffic, per replica" if result.per_replica else "Traffic": _of_kind(result, "traffic"),
        "Signals that moved": moved,
    }
    cells = {figure: _cells(figure, result) for figures in sections.values() for figure in figures}
    widths = [max(map(len, column)) for column in zip(*cells.values(), strict=True)]

    def row(figure: Figure) -> Item:
        label, old, new, change, within, reading = cells[figure]
        text = f"{label:<{widths[0]}}  {old:>{widths[1]}} → {new:>{widths[2]}}  {change:>{widths[3]}}  "
        return Item(f"{text}{within:<{widths[4]}}  {reading}".rstrip(), "", kind="verbatim")

    incidents = [
        Item(f"{row['cause']} on {row['server']} (llmortem explain {row['incident_id']})", label)
        for label, side in (("Before", before), ("After", after))
        for row in side.incidents[:_MOST_INCIDENTS]
    ]
    blocks = [
        *(Block(heading, [row(figure) for figure in figures]) for heading, figures in sections.items()),
        Block("Incidents", incidents),
    ]
    verdict = Block(f"{name}: {result.verdict.replace('_', ' ')}", head, _TONES.get(result.verdict, "plain"))
    return [verdict, *(block for block in blocks if block.items)]


def _of_kind(result: Comparison, kind: Kind) -> list[Figure]:
    return [figure for figure in result.figures.values() if figure.measure.kind == kind]


def _cells(figure: Figure, result: Comparison) -> tuple[str, ...]:
    measure, reading = figure.measure, result.readings.get(figure.measure.name, "")
    return (
        "  " * ("." in measure.name) + measure.label,
        amount(figure.before, measure.unit),
        amount(figure.after, measure.unit),
        relative(figure.change.ratio) if has_ratio(figure) else "",
        f"({interval(figure)})" if interval(figure) else "",
        ", ".join(filter(None, [_READINGS.get(reading, reading), "from histogram buckets" * figure.is_rough])),
    )


def _side_in_words(side: Side, extent: Extent, zone: str) -> str:
    parts = [
        side.name,
        stretch(*extent.period, zone) if extent.period else "",
        count(len(extent.servers), "replica") if len(extent.servers) > 1 else "",
        count(extent.requests, "request") if extent.requests else "",
        "without warm-up" if extent.lacks_warm_up else "",
    ]
    return ", ".join(filter(None, parts))


def comparison_json(result: Comparison) -> dict[str, Any]:
    return {
        "deployment": result.after.deployment,
        "verdict": result.verdict,
        "summary": result.summary,
        "before": _side_json(result.before, result.extents[0]),
        "after": _side_json(result.after, result.extents[1]),
        "changed_settings": {name: [old, new] for name, old, new in result.changes},
        "matched_on": result.matched_on and result.matched_on.name,
        "is_load_per_replica": result.per_replica,
        "figures": [_figure_json(figure, result) for figure in result.figures.values()],
    }


def _side_json(side: Side, extent: Extent) -> dict[str, Any]:
    since, until = (edge.isoformat() for edge in extent.period) if extent.period else (None, None)
    return {
        "name": side.name or None,
        "deployment": side.deployment,
        "servers": extent.servers,
        "since": since,
        "until": until,
        "version": side.run and side.run["version"],
        "requests": extent.requests,
        "crashes": side.crashes,
        "incidents": [{key: row[key] for key in ("incident_id", "cause", "server")} for row in side.incidents],
    }


def _figure_json(figure: Figure, result: Comparison) -> dict[str, Any]:
    def rounded(value: float) -> float | None:
        return float(f"{value:.5g}") if math.isfinite(value) else None

    ratios = [rounded(value) if has_ratio(figure) else None for value in figure.change]
    return {
        "name": figure.measure.name,
        "kind": figure.measure.kind,
        "before": rounded(figure.before),
        "after": rounded(figure.after),
        **dict(zip(("ratio", "ratio_low", "ratio_high"), ratios, strict=True)),
        "reading": result.readings.get(figure.measure.name),
        "is_from_histogram": figure.is_rough,
    }
