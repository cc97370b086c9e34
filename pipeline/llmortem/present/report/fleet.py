"""The fleet overview: replicas against time, each step graded by how much slower than usual it was."""

from bisect import bisect_right
from dataclasses import dataclass
from datetime import timedelta

from llmortem.present.report.headline import episodes
from llmortem.present.report.model import ChartSeries, FleetOverview, Report
from llmortem.present.report.period import Span

GRADES = (1.3, 1.7, 2.5, 4)
"""Multiples of the deployment's usual latency, from each of which a cell is a shade darker."""
_MOST_REPLICAS = 30
_MOST_DEPLOYMENTS = 6


@dataclass(frozen=True)
class Cell:
    step: int
    """Its place in the row, from 0."""
    grade: int
    latency_s: float


@dataclass(frozen=True)
class ReplicaRow:
    server: str
    cells: list[Cell]
    incidents: list[Span]


@dataclass(frozen=True)
class Overview:
    fleet: FleetOverview
    window: Span
    steps: int
    rows: list[ReplicaRow]
    hidden_replicas: int


def overviews(report: Report) -> list[Overview]:
    """The deployments with the slowest steps first. Of a large one, the replicas with the slowest steps."""
    times = [point.started_at for fleet in report.fleets for replica in fleet.replicas for point in replica.points]
    if len(set(times)) < 2:
        return []
    window = Span(min(times), max(times) + timedelta(seconds=report.step_s))
    fleets = sorted(report.fleets, key=lambda fleet: -max(map(_slowest_s, fleet.replicas)) / fleet.usual_latency_s)
    return [_overview(report, fleet, window) for fleet in fleets[:_MOST_DEPLOYMENTS]]


def _overview(report: Report, fleet: FleetOverview, window: Span) -> Overview:
    shown = sorted(fleet.replicas, key=_slowest_s, reverse=True)[:_MOST_REPLICAS]
    dated = [episode for episode in episodes(report) if episode.is_dated and episode.deployment == fleet.deployment]
    rows = []
    for replica in sorted(shown, key=lambda replica: (replica.points[0].started_at, replica.name)):
        cells = [
            Cell(
                round((point.started_at - window.since).total_seconds() / report.step_s),
                bisect_right(GRADES, point.value / fleet.usual_latency_s),
                point.value,
            )
            for point in replica.points
        ]
        spans = [Span(item.started_at, item.ended_at).within(window) for item in dated if replica.name in item.servers]
        rows.append(ReplicaRow(replica.name, cells, [span for span in spans if span.since <= span.until]))
    return Overview(fleet, window, round(window.seconds / report.step_s), rows, len(fleet.replicas) - len(shown))


def _slowest_s(replica: ChartSeries) -> float:
    return max(point.value for point in replica.points)
