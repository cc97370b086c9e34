"""Counts, shares and durations as a reader wants them."""

MISSING = "–"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def ordinal(place: int) -> str:
    words = ("first", "second", "third", "fourth", "fifth")
    suffix = "th" if place % 100 in (11, 12, 13) else {1: "st", 2: "nd", 3: "rd"}.get(place % 10, "th")
    return words[place - 1] if 0 < place <= len(words) else f"{place:,}{suffix}"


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


def timing(value_s: float) -> str:
    """A latency, to two or three figures. The space does not break."""
    if value_s < 0.9995:
        return f"{value_s * 1000:.{value_s < 0.01:d}f}\u00a0ms"
    return f"{value_s:,.{value_s < 99.95:d}f}\u00a0s"


def duration(total_s: float) -> str:
    """In its two largest units."""
    total_s = abs(total_s)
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
