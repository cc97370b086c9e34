"""Holds piped and unpacked input, which is not yet redacted, where a kill cannot leave it behind."""

import os
import tempfile
import weakref
from collections.abc import Callable
from typing import IO

from llmortem.lake.store import Lake

_STEP_BYTES = 1 << 20


class UnnamedFile:
    """A copy on the lake's disk that has no name. Only this process can read it, and it ends with the process."""

    def __init__(self, read: Callable[[int], bytes], lake: Lake) -> None:
        with tempfile.TemporaryFile(dir=lake.scratch().parent) as file:
            while data := read(_STEP_BYTES):
                file.write(data)
            self.size, self._descriptor = file.tell(), os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)

    def open(self) -> IO[bytes]:
        """All readers share one position, so there may be only one at a time."""
        os.lseek(self._descriptor, 0, os.SEEK_SET)
        return os.fdopen(os.dup(self._descriptor), "rb")
