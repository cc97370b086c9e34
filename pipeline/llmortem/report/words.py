"""Numbers and times as a reader wants them."""

from dataclasses import dataclass
from datetime import datetime, time, timedelta
from zoneinfo import ZoneInfo

MISSING = "–"


def number(value: int | None) -> str:
    return MISSING if value is None else f"{value:,}"


def percent(ratio: float | None, digits: int = 2) -> str:
    """With more digits where rounding would show a few failures as none, or a few successes as none."""
    if ratio is None:
        return MISSING
    if ratio in (0, 1):
        return f"{ratio:.0%}"
    while round(ratio * 100, digits) in (0, 100) and digits < 9:
        digits += 1
    return f"{ratio:,.{digits}%}"


def share(ratio: float | None) -> str:
    if ratio is not None and 0 < min(ratio, 1 - ratio) <= 0.005:
        return "<1%" if ratio < 0.5 else ">99%"
    return percent(ratio, 0)


def target(ratio: float) -> str:
    return f"{ratio * 100:.8g}%"


def points(now: float | None, before: float | None) -> str:
    """The change between two rates as they are shown, in percentage points."""
    if now is None or before is None:
        return MISSING
    change = round(round(now * 100, 2) - round(before * 100, 2), 2)
    return f"{change:+.2f}".replace("-", "−") if change else "0.00"


def seconds(value: float) -> str:
    return f"{value:.2f}" if value < 10 else f"{value:.1f}" if value < 100 else f"{value:,.0f}"


def duration(total_s: float) -> str:
    """In its two largest units."""
    if 0 < total_s < 1:
        return "<1 s"
    whole = round(total_s)
    for size, unit, part_size, part_unit in ((86400, "d", 3600, "h"), (3600, "h", 60, "min"), (60, "min", 1, "s")):
        if whole >= size:
            count, part = divmod(round(whole / part_size), size // part_size)
            return f"{count} {unit} {part} {part_unit}" if part else f"{count} {unit}"
    return f"{whole} s"


def some(names: list[str], most: int = 3) -> str:
    return (
        ", ".join(names) if len(names) <= most else f"{', '.join(names[: most - 1])} and {len(names) - most + 1} more"
    )


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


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
