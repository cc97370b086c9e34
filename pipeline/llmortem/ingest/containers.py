"""Unpacks a file: compression, archives and text encodings, each recognised by its first bytes."""

import bz2
import codecs
import gzip
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import PurePosixPath
from typing import IO, Any

import zstandard

from llmortem.errors import RefusedError, SkippedError
from llmortem.ingest.discover import Found
from llmortem.ingest.encodings import unicode_encoding_of
from llmortem.ingest.unnamed import UnnamedFile
from llmortem.lake.store import Lake
from llmortem.settings import MIB, Limits
from llmortem.workers.reading_positions import watched

DAMAGE = (
    EOFError,
    zlib.error,
    lzma.LZMAError,
    zstandard.ZstdError,
    gzip.BadGzipFile,
    tarfile.TarError,
    zipfile.BadZipFile,
)
_FREE_EXPANSION = 64 * MIB
_PEEK_BYTES = 512
_STEP_BYTES = MIB
Read = Callable[[int], bytes]


class _ZstdFile:
    """zstandard's own reader takes a file that is cut short for a whole one."""

    def __init__(self, stream: "ByteStream") -> None:
        self._stream, self._frame = stream, zstandard.ZstdDecompressor().decompressobj()
        self._input, self._is_between_frames = b"", True

    def read1(self, _: int) -> bytes:
        while True:
            # A small step bounds what one call can unpack, since zstd grows data at most about 32,000 times.
            data, self._input = self._input or self._stream.read(2048), b""
            if not data:
                if self._is_between_frames:
                    return b""
                raise EOFError("the zstd stream is cut short")
            unpacked = self._frame.decompress(data)
            self._is_between_frames = self._frame.eof
            if self._frame.eof:
                self._input, self._frame = self._frame.unused_data, zstandard.ZstdDecompressor().decompressobj()
            if unpacked:
                return unpacked


_COMPRESSIONS: dict[bytes | tuple[bytes, ...], Callable[[Any], Any]] = {
    b"\x1f\x8b": lambda stream: gzip.GzipFile(fileobj=stream),
    (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18"): _ZstdFile,
    tuple(b"BZh%d1AY" % level for level in range(1, 10)): bz2.BZ2File,
    b"\xfd7zXZ\x00": lzma.LZMAFile,
}


class ByteStream:
    """Bytes that can be looked at before they are read. Damage ends the stream, and is kept in `damage`."""

    def __init__(self, read: Read, damage: list[str], file: IO[bytes] | None = None) -> None:
        self._read, self._ahead, self._has_ended = read, bytearray(), False
        self.damage = damage
        self.file = file
        """The file itself, where nothing but `padding` lies between it and these bytes."""
        self.padding = 0

    def _fill(self, size: int) -> None:
        while len(self._ahead) < size and not self._has_ended:
            try:
                data = self._read(size - len(self._ahead) if self.file else min(size, _STEP_BYTES))
            except (*DAMAGE, OSError) as error:
                # bz2 reports bad data as an OSError without a number. Any other is a fault of the storage.
                if isinstance(error, OSError) and not isinstance(error, DAMAGE) and "Invalid data" not in str(error):
                    raise
                self.damage.append(str(error))
                data = b""
            self._ahead += data
            self._has_ended = not data

    def peek(self, size: int) -> bytes:
        self._fill(size)
        return bytes(memoryview(self._ahead)[:size])

    def read(self, size: int) -> bytes:
        if self.file and len(self._ahead) < size and not self._has_ended:
            ahead, self._ahead = bytes(self._ahead), bytearray()
            return ahead + self.file.read(size - len(ahead))
        data = self.peek(size)
        del self._ahead[:size]
        return data

    def seek_to(self, offset: int) -> None:
        assert self.file is not None
        self.file.seek(self.padding + offset)
        self._ahead, self._has_ended = bytearray(), False


@dataclass(frozen=True)
class Budget:
    """What the limits leave for one input file, over all its layers and members."""

    limits: Limits
    depth: int = 0
    room: int | None = None
    """For an archive's member, how far it may still grow."""

    def deeper(self) -> "Budget":
        if self.depth >= self.limits.archive_depth:
            raise RefusedError(
                f"packed in more than {self.limits.archive_depth} layers (limits.archive_depth). "
                "Unpack it, or raise the limit."
            )
        return replace(self, depth=self.depth + 1)

    def check(self, unpacked: int, packed: int) -> None:
        allowed = max(_FREE_EXPANSION, packed * self.limits.expansion_ratio)
        if unpacked > min(allowed, self.room or allowed):
            raise RefusedError(
                f"grows more than {self.limits.expansion_ratio} times when unpacked (limits.expansion_ratio). "
                "If it is real telemetry, unpack it or raise the limit."
            )


@contextmanager
def unpacked(found: Found, budget: Budget) -> Iterator[tuple[ByteStream, Budget]]:
    """The file's bytes without their compression."""
    with found.open() as file, watched(found.path, file):
        stream = ByteStream(file.read, [], file)
        while layer := next((c for magic, c in _COMPRESSIONS.items() if stream.peek(8).startswith(magic)), None):
            budget = budget.deeper()
            stream = ByteStream(_counted(layer(stream).read1, file, budget), stream.damage)
        yield stream, budget


def _counted(read: Read, file: IO[bytes], budget: Budget) -> Read:
    total = 0

    def counting(size: int) -> bytes:
        nonlocal total
        data = read(size)
        total += len(data)
        budget.check(total, file.tell())
        return data

    return counting


def is_archive(stream: ByteStream) -> bool:
    head = stream.peek(_PEEK_BYTES)
    return head.startswith((b"PK\x03\x04", b"PK\x05\x06")) or head[257:262] == b"ustar"


def members(archive: Found, stream: ByteStream, budget: Budget, lake: Lake) -> Iterator[tuple[Found, Budget]]:
    """Each member in turn, copied to a file without a name."""
    budget, total = budget.deeper(), 0
    room = budget.room or max(_FREE_EXPANSION, archive.size * budget.limits.expansion_ratio)

    def copy(read: Read) -> UnnamedFile:
        def counting(size: int) -> bytes:
            nonlocal total
            data = read(size)
            total += len(data)
            budget.check(total, archive.size)
            return data

        return UnnamedFile(counting, lake)

    with ExitStack() as cleanup:
        if stream.peek(2) != b"PK":
            listing = _tar_members(stream)
        else:
            listing = _zip_members(stream.file or cleanup.enter_context(copy(stream.read).open()))
        for name, modified, read in listing:
            parts = [
                part for part in PurePosixPath(name.encode(errors="replace").decode()).parts if part not in ("/", "..")
            ]
            if any(part.startswith((".", "__MACOSX")) for part in parts):
                continue
            member = Found(f"{archive.path}!/{'/'.join(parts)}", archive.root, archive.location, 0, modified, "")
            if isinstance(read, str):
                yield replace(member, problem=read), budget
            else:
                held = copy(read)
                yield replace(member, size=held.size, copy=held), replace(budget, room=max(room - total, 1))


def _tar_members(stream: Any) -> Iterator[tuple[str, float, Read | str]]:
    with tarfile.open(fileobj=stream, mode="r|") as archive:
        for member in archive:
            if member.isfile() and (file := archive.extractfile(member)):
                yield member.name, float(member.mtime), file.read
            elif not member.isdir():
                yield member.name, 0, "a link or device inside an archive"


def _zip_members(file: IO[bytes]) -> Iterator[tuple[str, float, Read | str]]:
    with zipfile.ZipFile(file) as archive:
        if "[Content_Types].xml" in archive.namelist():
            raise SkippedError("an Office document; save the sheet as CSV")
        for member in archive.infolist():
            if not member.is_dir():
                try:
                    modified = datetime(*member.date_time, tzinfo=UTC).timestamp()
                    content = archive.open(member)
                except (RuntimeError, ValueError):
                    yield member.filename, 0, "encrypted, or packed by an unknown method; unpack it first"
                else:
                    with content:
                        yield member.filename, modified, content.read


def as_utf8(stream: ByteStream) -> ByteStream:
    """The stream as UTF-8 with line feeds, without the leading NULs that copy-truncate leaves."""
    encoding = unicode_encoding_of(stream.peek(_PEEK_BYTES))
    if encoding != "utf-8":
        decoder, encoded = codecs.getincrementaldecoder(encoding)(errors="replace"), stream

        def transcoded(size: int) -> bytes:
            while data := encoded.read(size):
                if text := decoder.decode(data):
                    return text.encode()
            return b""

        stream = ByteStream(transcoded, stream.damage)
    while stream.peek(1) == b"\0":
        block = stream.peek(_STEP_BYTES)
        stream.padding += len(stream.read(len(block) - len(block.lstrip(b"\0"))))
    head = stream.peek(_PEEK_BYTES)
    head = head if b"\n" in head else stream.peek(64 * 1024)
    if b"\r" in head[:-1] and b"\n" not in head and b"%|" not in head:
        old = stream
        stream = ByteStream(lambda size: old.read(size).replace(b"\r", b"\n"), stream.damage)
    return stream
