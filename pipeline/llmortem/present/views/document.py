"""The shape of every view: a list of blocks, each a heading and some labelled lines of plain text."""

from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, NamedTuple
from zoneinfo import ZoneInfo

from llmortem.text.words import duration

Tone = Literal["plain", "good", "warning", "bad", "aside"]


class Item(NamedTuple):
    text: str
    label: str = "-"
    source: str = ""
    kind: Literal["text", "verbatim", "link"] = "text"


@dataclass
class Block:
    heading: str
    items: list[Item] = field(default_factory=list)
    tone: Tone = "plain"
    incident: dict[str, Any] | None = None
    """For a program: the main fields of the incident that it tells of."""


def with_text(*items: Item) -> list[Item]:
    return [item for item in items if item.text]


def cited(row: dict[str, Any], path: str = "path", line: str = "line") -> str:
    """`file:line`, without the working folder."""
    if not row.get(path):
        return ""
    name = str(row[path]).removeprefix(f"{Path.cwd()}/")
    return f"{name}:{row[line]}" if row.get(line) else name


def stretch(first: datetime, last: datetime | None, zone: str, *, is_dated: bool = True) -> str:
    start = first.astimezone(ZoneInfo(zone))
    if not is_dated:
        return f"undated (placed at {start:%F %H:%M %Z})"
    if last is None or (last - first).total_seconds() < 1:
        return f"{start:%F %T %Z}"
    end = last.astimezone(start.tzinfo)
    return (
        f"{start:%F %T} to {end:{'%T' if end.date() == start.date() else '%F %T'} %Z} "
        f"({duration((last - first).total_seconds())})"
    )
