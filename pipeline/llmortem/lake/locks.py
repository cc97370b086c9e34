"""The lake's two locks: one for its single writer, and a brief one that keeps publishing apart from opening."""

import fcntl
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from llmortem.errors import LlmortemError

LOCK_NAME = ".lock"
TABLES_LOCK_NAME = ".tables.lock"
# The sensor takes the lock for an instant, to see whether it is free. That must not turn a run away.
_LEAST_WAIT_S = 0.5
_writers: dict[Path, int] = {}
"""The lakes that this process is writing to, each with the thread that took the lock."""


def is_held_by_process(root: Path) -> bool:
    return root in _writers


def is_held_by_thread(root: Path) -> bool:
    return _writers.get(root) == threading.get_ident()


def is_held(root: Path) -> bool:
    """Whether any process holds the writer's lock."""
    from filelock import FileLock, Timeout

    if not (root / LOCK_NAME).exists():
        return False
    try:
        with FileLock(root / LOCK_NAME, blocking=False, fallback_to_soft=False):
            return False
    except Timeout:
        return True


@contextmanager
def writer_lock(root: Path, wait_s: float) -> Iterator[None]:
    from filelock import FileLock, Timeout

    # A soft lock is a file that would outlive a killed run.
    lock = FileLock(root / LOCK_NAME, fallback_to_soft=False)
    try:
        acquired = lock.acquire(timeout=max(wait_s, _LEAST_WAIT_S))
    except Timeout:
        raise LlmortemError(
            f"Another llmortem run is writing to {root}. Nothing was changed. "
            "Try again when it ends, or pass --wait SECONDS."
        ) from None
    with acquired:
        _writers[root] = threading.get_ident()
        try:
            yield
        finally:
            del _writers[root]


@contextmanager
def tables_lock(root: Path, *, is_exclusive: bool) -> Iterator[None]:
    """Held while files are renamed into tables/, or opened there. A reader needs no right to write."""
    path = root / TABLES_LOCK_NAME
    if not is_exclusive and not path.exists():
        # No release that takes this lock has written to the lake.
        yield
        return
    with path.open("a" if is_exclusive else "r") as file:
        fcntl.flock(file, fcntl.LOCK_EX if is_exclusive else fcntl.LOCK_SH)
        yield
