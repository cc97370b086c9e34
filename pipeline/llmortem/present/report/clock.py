"""Dates and times as a report shows them."""

from dataclasses import dataclass
from datetime import datetime, time, timedelta
from zoneinfo import ZoneInfo


@dataclass(frozen=True)
class Clock:
    zone: ZoneInfo
    has_seconds: bool

    def day(self, moment: datetime) -> str:
        local = moment.astimezone(self.zone)
        return f"{local:%a} {local.day} {local:%b}"

    def time(self, moment: datetime) -> str:
        return moment.astimezone(self.zone).strftime("%H:%M:%S" if self.has_seconds else "%H:%M")

    def moment(self, moment: datetime) -> str:
        return f"{self.day(moment)} {self.time(moment)}"

    def stretch(self, since: datetime, until: datetime) -> str:
        if self.moment(since) == self.moment(until):
            return self.moment(since)
        return (
            f"{self.moment(since)} to {self.time(until) if self.day(since) == self.day(until) else self.moment(until)}"
        )

    def period(self, since: datetime, until: datetime) -> str:
        """With the year; whole days are named by the last day that they include."""
        first, end = since.astimezone(self.zone), until.astimezone(self.zone)
        if first.time() != time() or end.time() != time():
            if first.date() == end.date():
                return f"{self.day(first)} {first.year}, {self.time(first)} to {self.time(end)}"
            return f"{self.day(first)} {first.year}, {self.time(first)} to {self.day(end)} {end.year}, {self.time(end)}"
        last = end - timedelta(days=1)
        start = "" if first == last else f"{self.day(first)}{f' {first.year}' * (first.year != last.year)} to "
        return f"{start}{self.day(last)} {last.year}"
