"""Each stop of a server, and how long it kept that server down."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from llmortem.present.report.model import Stop
from llmortem.present.report.period import Span
from llmortem.present.report.scope import Scope


@dataclass(frozen=True)
class _Break:
    stop: Stop
    down: list[Span]


class Uptime:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._breaks = list(self._find_breaks())

    def stops(self, span: Span) -> list[Stop]:
        """The stops that began in the span or kept a server down during it, with their downtime inside it."""
        stops = (replace(b.stop, downtime_s=sum(piece.within(span).seconds for piece in b.down)) for b in self._breaks)
        kept = (stop for stop in stops if stop.downtime_s or span.since <= stop.stopped_at < span.until)
        return sorted(kept, key=lambda stop: (stop.stopped_at, stop.server))

    def _find_breaks(self) -> Iterator[_Break]:
        for row in self._scope.rows("stops"):
            stop = Stop(row["server"], row["deployment"], row["end_reason"], row["stopped_at"], row["back_at"], 0)
            excluded = [span for span, _ in self._scope.excluded_spans(stop.server, stop.deployment)]
            pieces = Span(row["down_since"], row["down_until"]).without(excluded)
            if pieces or not any(span.since <= stop.stopped_at < span.until for span in excluded):
                yield _Break(stop, pieces)
