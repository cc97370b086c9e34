"""How far each open input file has been read, for the progress bar."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

_OPEN: dict[str, IO[bytes]] = {}
ELSEWHERE: dict[str, int] = {}
"""What this machine's worker processes last reported."""


@contextmanager
def watched(path: str, file: IO[bytes]) -> Iterator[None]:
    _OPEN[path] = file
    try:
        yield
    finally:
        _OPEN.pop(path, None)


def open_positions() -> dict[str, int]:
    return {path: bytes_read(path) for path in _OPEN.copy()}


def bytes_read(path: str) -> int:
    """0 for a file that is not open on this machine, such as one that a Dask worker reads."""
    try:
        return _OPEN[path].tell()
    except (KeyError, ValueError):
        return ELSEWHERE.get(path, 0)
