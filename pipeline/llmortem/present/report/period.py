"""The stretch of time that a report covers, and the one that it is compared with."""

import re
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from typing import NamedTuple
from zoneinfo import ZoneInfo

from llmortem.errors import LlmortemError

BUCKET_S = 10
"""The grain of the `timeline` table."""
_STEPS_S = (10, 20, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400)


class Span(NamedTuple):
    """From `since` up to, but not including, `until`. Both are in UTC."""

    since: datetime
    until: datetime

    @property
    def seconds(self) -> float:
        return max(0.0, (self.until - self.since).total_seconds())

    def within(self, other: "Span") -> "Span":
        return Span(max(self.since, other.since), min(self.until, other.until))

    def without(self, holes: "list[Span]") -> "list[Span]":
        pieces, start = [], self.since
        for hole in sorted(hole for hole in holes if self.within(hole).seconds):
            pieces.append(Span(start, hole.since))
            start = max(start, hole.until)
        return [piece for piece in (*pieces, Span(start, self.until)) if piece.seconds]

    def in_whole_buckets(self) -> "Span":
        """Widened to the timeline's buckets, the one that holds `until` included."""
        first, last = (edge.timestamp() // BUCKET_S * BUCKET_S for edge in self)
        return Span(datetime.fromtimestamp(first, UTC), datetime.fromtimestamp(last + BUCKET_S, UTC))

    def step_s(self, most: int) -> int:
        """The shortest round step that cuts it into at most that many pieces."""
        days = -int(-self.seconds // (most * 86400))
        return next((step for step in _STEPS_S if self.seconds <= step * most), days * 86400)


@dataclass(frozen=True)
class Period:
    span: Span
    previous: Span
    zone: ZoneInfo
    week: str | None = None

    @property
    def name(self) -> str:
        return self.week or "-".join(f"{edge:%Y%m%dT%H%M%SZ}" for edge in self.span)


def week_of(moment: datetime, zone: ZoneInfo) -> str:
    return f"{moment.astimezone(zone):%G-W%V}"


def iso_week(week: str, zone: ZoneInfo) -> Period:
    """Monday to Monday on the zone's clocks, so a week in which they change is an hour shorter or longer."""
    found = re.fullmatch(r"([12]\d{3})-?[Ww](\d{1,2})", week.strip())
    if not found:
        raise LlmortemError(f"{week!r} is not an ISO week. Write it like 2026-W52.")
    try:
        monday = date.fromisocalendar(int(found[1]), int(found[2]), 1)
    except ValueError:
        raise LlmortemError(f"{found[1]} has no week {found[2]}.") from None
    before, since, until = (
        datetime.combine(monday + timedelta(7 * n), time(), zone).astimezone(UTC) for n in (-1, 0, 1)
    )
    return Period(Span(since, until), Span(before, since), zone, week_of(since, zone))


def between(since: datetime, until: datetime, zone: ZoneInfo) -> Period:
    since, until = since.astimezone(UTC), until.astimezone(UTC)
    if since >= until:
        raise LlmortemError(
            f"The period would start at {since.astimezone(zone):%Y-%m-%d %H:%M:%S} and end at "
            f"{until.astimezone(zone):%Y-%m-%d %H:%M:%S} ({zone.key}). Give an earlier --since or a later --until."
        )
    return Period(Span(since, until), Span(since - (until - since), since), zone)
