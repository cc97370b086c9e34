"""Stops and downtime, from the list of server runs."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from llmortem.present.report.model import Stop
from llmortem.present.report.period import Span
from llmortem.present.report.scope import Row, Scope


@dataclass(frozen=True)
class _Break:
    stop: Stop
    down: list[Span]


class Uptime:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._runs: dict[str, list[Row]] = defaultdict(list)
        for run in scope.rows("runs"):
            self._runs[run["deployment"]].append(run)
        self._breaks = list(self._find_breaks())

    def stops(self, span: Span) -> list[Stop]:
        """The stops that began in the span or kept a server down during it, with their downtime inside it."""
        stops = (replace(b.stop, downtime_s=sum(piece.within(span).seconds for piece in b.down)) for b in self._breaks)
        kept = (stop for stop in stops if stop.downtime_s or span.since <= stop.stopped_at < span.until)
        return sorted(kept, key=lambda stop: (stop.stopped_at, stop.server))

    def outages(self, span: Span) -> dict[str, list[Span]]:
        """For each deployment, when a server was down and no other replica was up."""
        downs: dict[str, list[Span]] = defaultdict(list)
        for found in self._breaks:
            downs[found.stop.deployment] += [inside for piece in found.down if (inside := piece.within(span)).seconds]
        outages: dict[str, list[Span]] = defaultdict(list)
        for deployment, pieces in downs.items():
            up = _joined([Span(run["up_at"], run["down_at"]) for run in self._runs[deployment] if run["up_at"]])
            counted_until = span.since
            for piece in sorted(pieces, key=lambda piece: piece.since):
                # A crash loop has thousands of runs, and only those that touch the piece matter.
                first = bisect_left(up, piece.since, key=lambda running: running.until)
                last = bisect_right(up, piece.until, key=lambda running: running.since)
                outages[deployment] += piece.without([*up[first:last], Span(span.since, counted_until)])
                counted_until = max(counted_until, piece.until)
        return outages

    def _find_breaks(self) -> Iterator[_Break]:
        for row in self._scope.rows("stops"):
            stop = Stop(row["server"], row["deployment"], row["end_reason"], row["stopped_at"], row["back_at"], 0)
            excluded = [span for span, _ in self._scope.excluded_spans(stop.server, stop.deployment)]
            pieces = Span(row["down_since"], row["down_until"]).without(excluded)
            if pieces or not any(span.since <= stop.stopped_at < span.until for span in excluded):
                yield _Break(stop, pieces)


def _joined(spans: list[Span]) -> list[Span]:
    """The same time as spans that are in order and do not overlap."""
    joined: list[Span] = []
    for span in sorted((span for span in spans if span.since < span.until), key=lambda span: span.since):
        if joined and span.since <= joined[-1].until:
            joined[-1] = Span(joined[-1].since, max(joined[-1].until, span.until))
        else:
            joined.append(span)
    return joined
