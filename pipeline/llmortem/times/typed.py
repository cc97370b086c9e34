"""Times, periods and lengths of time as people type them."""

import re
from collections.abc import Iterable
from datetime import UTC, datetime, time, timedelta
from zoneinfo import ZoneInfo

from llmortem.errors import LlmortemError

Span = tuple[datetime, datetime]
_CLOCK = r"\d{1,2}:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?(?:Z|UTC|[+-]\d\d:?\d\d))?"
_DATE = r"\d{4}-\d\d-\d\d"
_TIME = rf"(?:{_DATE}(?:[T ]{_CLOCK})?|{_CLOCK})"
_PERIOD = re.compile(rf"({_TIME}) ?(?:\.\.|/) ?({_TIME})", re.IGNORECASE)
_UNITS_S = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_LENGTH_PART = r"(\d{1,9}(?:\.\d+)?) ?(s|secs?|seconds?|m|mins?|minutes?|h|hrs?|hours?|d|days?|w|weeks?) ?"
LONGEST = timedelta(days=366)


def is_time(text: str) -> bool:
    return re.fullmatch(_TIME, text.strip(), re.IGNORECASE) is not None


def is_period(text: str) -> bool:
    return _PERIOD.fullmatch(text.strip()) is not None


def moment_in(text: str, zone: ZoneInfo, spans: Iterable[Span] = ()) -> datetime:
    """In UTC. A length is that long before now. A time of day alone is on the last day whose data reaches it."""
    if length := _length(text.strip().lower().removesuffix("ago")):
        return datetime.now(UTC) - length
    spelled = re.sub(r"(?<![\d:+-])(\d:\d\d)", r"0\1", re.sub(r" ?(?:UTC|Z)$", "+00:00", text.strip().upper()))
    spelled = re.sub(r" (?=[+-]\d\d:?\d\d$)", "", spelled)
    if not re.fullmatch(_CLOCK, spelled):
        return _dated(spelled if is_time(text) else text, zone).astimezone(UTC)
    try:
        clock = time.fromisoformat(spelled)
    except ValueError:
        raise LlmortemError(f"{text!r} is not a time of day. Write it like 14:30 or 2026-12-21T14:30.") from None
    last = max((until for _, until in spans), default=datetime.now(UTC)).astimezone(clock.tzinfo or zone)
    moments = [datetime.combine(last.date() + timedelta(days), clock, last.tzinfo) for days in (-1, 0, 1)]
    # Data that ends just short of the time is nearer to it than the day before.
    return max(moment for moment in moments if moment <= last + timedelta(hours=1)).astimezone(UTC)


def period_in(text: str, zone: ZoneInfo, spans: list[Span]) -> Span | None:
    """`START..END`, or a date for that whole day. None if the text is neither."""
    if re.fullmatch(_DATE, text):
        start = _dated(text, zone)
        return start.astimezone(UTC), (start + timedelta(days=1)).astimezone(UTC)
    found = _PERIOD.fullmatch(text.strip())
    if not found:
        return None
    since = moment_in(found[1], zone, spans)
    # An end without a date is the first such time after the start.
    until = moment_in(found[2], zone, [(since, since + timedelta(hours=22, minutes=59))])
    if since >= until:
        raise LlmortemError(f"The period {text!r} ends before it starts.")
    return since, until


def length_of(text: str, option: str) -> timedelta:
    if length := _length(text.strip().lower()):
        return length
    raise LlmortemError(f"{option} {text!r} is not a length of time of up to a year. Write it like 30m, 2h or 1w.")


def _length(text: str) -> timedelta | None:
    if not re.fullmatch(f"(?:{_LENGTH_PART})+", text):
        return None
    seconds = sum(float(number) * _UNITS_S[unit[0]] for number, unit in re.findall(_LENGTH_PART, text))
    return timedelta(seconds=seconds) if seconds <= LONGEST.total_seconds() else None


def _dated(text: str, zone: ZoneInfo) -> datetime:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        moment = None
    if moment is None or not 1970 <= moment.year < 3000:
        raise LlmortemError(
            f"{text!r} is not a date or time. Write it like 2026-12-21, 2026-12-21T14:30, or 2h for two hours ago."
        )
    return moment.replace(tzinfo=moment.tzinfo or zone)
