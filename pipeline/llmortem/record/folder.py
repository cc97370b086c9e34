"""The output folder: compressed files that rotate, and together stay under a size cap."""

import calendar
import errno
import fcntl
import gzip
import os
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal

from llmortem.errors import LlmortemError
from llmortem.record.options import MIB

Kind = Literal["requests", "metrics"]

_SUFFIXES: dict[Kind, str] = {"requests": "jsonl.gz", "metrics": "txt.gz"}
_RECORDED_NAME = re.compile(r"(?:requests|metrics)-\d{8}T\d{6}Z\.(?:jsonl|txt)\.gz")
_STAMP = "%Y%m%dT%H%M%SZ"
# `run` unpacks a file again whenever it has grown, so no file grows for long.
_LARGEST_FILE_BYTES = 32 * MIB
_LONGEST_FILE_S = 3600
_FILES_UNDER_CAP = 10


class Folder:
    """Each append is one whole gzip member, so a file is valid after every write, whatever ends the process."""

    def __init__(self, path: Path, max_bytes: int) -> None:
        self._path, self._max_bytes = path, max_bytes
        self._file_bytes = min(_LARGEST_FILE_BYTES, max_bytes // _FILES_UNDER_CAP)
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise LlmortemError(f"Cannot record into {path}: {error.strerror}. Give another --output.") from None
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            raise LlmortemError(f"Another recorder is writing to {path}. Give each its own --output.") from None
        except OSError:
            pass  # NFS locks no folders.
        if not os.access(path, os.W_OK):
            self.close()
            raise LlmortemError(f"Cannot record into {path}: it is not writable. Give another --output.")
        self._sizes: dict[Path, int] = {}
        """The recorded files, oldest first."""
        self._current: dict[Kind, tuple[Path, float]] = {}
        self._count_files()

    def close(self) -> None:
        os.close(self._lock)

    def append(self, kind: Kind, text: bytes) -> None:
        """Writes all of the text or, raising OSError, none of it."""
        member = gzip.compress(text, compresslevel=4, mtime=0)
        if len(member) > self._max_bytes:
            raise OSError(errno.EFBIG, "a record is larger than --max-mib")
        self._make_room(len(member))
        path = self._file(kind)
        size = self._sizes.get(path, 0)
        try:
            with open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o640)) as file:
                file.write(member)
        except OSError:
            # What follows half a member cannot be read, so nothing more goes into this file.
            del self._current[kind]
            with suppress(OSError):
                os.truncate(path, size) if size else path.unlink()
            raise
        self._sizes[path] = size + len(member)

    def _file(self, kind: Kind) -> Path:
        path, opened = self._current.get(kind, (self._path, 0))
        is_open = 0 < self._sizes.get(path, 0) < self._file_bytes and time.monotonic() - opened < _LONGEST_FILE_S
        if is_open and path.exists():
            return path
        self._path.mkdir(parents=True, exist_ok=True)
        self._count_files()
        # Names sort by age, also when files follow each other within a second.
        taken = max((_stamp(other) for other in self._sizes if other.name.startswith(kind)), default="")
        second = int(time.time())
        if taken >= _stamp_at(second):
            second = calendar.timegm(time.strptime(taken, _STAMP)) + 1
        path = self._path / f"{kind}-{_stamp_at(second)}.{_SUFFIXES[kind]}"
        self._current[kind] = path, time.monotonic()
        return path

    def _count_files(self) -> None:
        """Earlier recordings count toward the cap, and files that the user has moved away no longer do."""
        found = []
        for path in self._path.iterdir():
            with suppress(FileNotFoundError):
                if _RECORDED_NAME.fullmatch(path.name):
                    status = path.stat()
                    found.append((status.st_mtime_ns, path, status.st_size))
        self._sizes = {path: size for _, path, size in sorted(found)}

    def _make_room(self, needed: int) -> None:
        if sum(self._sizes.values()) + needed <= self._max_bytes:
            return
        self._count_files()
        while sum(self._sizes.values()) + needed > self._max_bytes:
            oldest = next(iter(self._sizes))
            oldest.unlink(missing_ok=True)
            del self._sizes[oldest]


def _stamp(path: Path) -> str:
    return path.name.partition("-")[2].partition(".")[0]


def _stamp_at(second: int) -> str:
    return time.strftime(_STAMP, time.gmtime(second))
