"""Sums and differences of periods whose edges are whole numbers."""

from collections.abc import Iterable, Sequence

Period = Sequence[int]
"""A start and an end."""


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
