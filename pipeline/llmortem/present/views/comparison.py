"""A comparison as a person reads it, and as a program does."""

import math
from typing import Any

from llmortem.compare.before_after import changes_in_words
from llmortem.compare.blocks import Blocks
from llmortem.compare.comparison import MOSTLY_SHARED, Comparison
from llmortem.compare.figure_words import amount, has_ratio, interval, relative
from llmortem.compare.figures import Figure
from llmortem.measures.definitions import LATENCY, TOKEN_TIME, Kind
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
        Item(_side_in_words(result.blocks[0], zone), "Before"),
        Item(_side_in_words(result.blocks[1], zone), "After"),
        Item(changes_in_words(result.changes), "Changed"),
        Item(_load_in_words(result), "Load"),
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
        "from histogram buckets" if figure.is_rough else _READINGS.get(reading, reading),
    )


def _side_in_words(blocks: Blocks, zone: str) -> str:
    name, servers = blocks.side.name, blocks.servers
    parts = [
        name,
        stretch(*blocks.extent, zone),
        count(len(servers), "replica") if len(servers) > 1 else "",
        count(blocks.requests, "request") if blocks.requests else "",
        "without warm-up" if not blocks.steps["is_warm"].all() else "",
    ]
    return ", ".join(filter(None, parts))


def _load_in_words(result: Comparison) -> str:
    if result.matching is None:
        return ""
    if result.matching.load is None:
        return "The sides have too little load in common, so they are compared as they are. Intervals are 95%."
    shared = min(result.matching.weights.shared, 1)
    words = f"Latency is compared at like load, by {result.matching.load.label.lower()}"
    words += f"; the sides have {shared:.0%} of their load in common" if shared < MOSTLY_SHARED else ""
    is_inferred = (main := result.of(LATENCY) or result.of(TOKEN_TIME)) and main.is_inferred
    return f"{words}. Intervals are 95%." + " No request is timed, so times come from the gauges." * bool(is_inferred)


def comparison_json(result: Comparison) -> dict[str, Any]:
    return {
        "deployment": result.after.deployment,
        "verdict": result.verdict,
        "summary": result.summary,
        "before": _side_json(result.blocks[0]),
        "after": _side_json(result.blocks[1]),
        "changed_settings": {name: [old, new] for name, old, new in result.changes},
        "matched_on": result.matching.load.name if result.matching and result.matching.load else None,
        "is_load_per_replica": result.per_replica,
        "figures": [_figure_json(figure, result) for figure in result.figures.values()],
    }


def _side_json(blocks: Blocks) -> dict[str, Any]:
    side, (since, until) = blocks.side, blocks.extent
    return {
        "name": side.name or None,
        "deployment": side.deployment,
        "servers": blocks.servers,
        "since": since.isoformat(),
        "until": until.isoformat(),
        "version": side.run and side.run["version"],
        "requests": blocks.requests,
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
