"""How far each open input file has been read in this process, for the progress bar."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

_OPEN: dict[str, IO[bytes]] = {}


@contextmanager
def watched(path: str, file: IO[bytes]) -> Iterator[None]:
    _OPEN[path] = file
    try:
        yield
    finally:
        _OPEN.pop(path, None)


def bytes_read(path: str) -> int:
    """0 for a file that is not open here, such as one that a Dask worker reads."""
    try:
        return _OPEN[path].tell()
    except (KeyError, ValueError):
        return 0
