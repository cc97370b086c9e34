"""Periods of time in Unix seconds, as fetched from a server that is queried by time."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from llmortem.readers.base import Parsed

Period = Sequence[int]
"""A start and an end."""


class Fetched(NamedTuple):
    start: int
    end: int
    parsed: Parsed
    is_final: bool = True
    """If not, the server may yet have more for this period, so the next batch replaces these rows."""
    deployments: Mapping[str, str] = {}
    """By origin, where labels give them."""
    is_repeat: bool = False
    """Whether the lake has some of these samples already."""


def merged(periods: Iterable[Period]) -> list[list[int]]:
    """In order, with those that touch joined."""
    joined: list[list[int]] = []
    for start, end in sorted(map(tuple, periods)):
        if joined and start <= joined[-1][1]:
            joined[-1][1] = max(joined[-1][1], end)
        else:
            joined.append([start, end])
    return joined


def missing(wanted: Iterable[Period], done: Iterable[Period]) -> list[tuple[int, int]]:
    """The parts of `wanted` that `done` does not cover."""
    gaps, covered = [], merged(done)
    for start, end in merged(wanted):
        for done_start, done_end in covered:
            gaps.append((start, min(done_start, end)))
            start = max(start, done_end)
        gaps.append((start, end))
    return [(start, end) for start, end in gaps if start < end]
