"""Reads the bytes of one source that the lake does not have yet."""

import hashlib
import io
import pickle
import zlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from itertools import pairwise

import numpy as np
import pyarrow as pa

from llmortem.errors import RefusedError
from llmortem.ingest.containers import ByteStream
from llmortem.ingest.encodings import sheet_as_utf8
from llmortem.ingest.segments import Stager
from llmortem.lake.manifest import Source
from llmortem.lake.staged import PROOF_BYTES
from llmortem.readers.base import Chunk, Parsed
from llmortem.readers.formats import FORMATS
from llmortem.settings import MIB, Settings

# Each chunk has a fixed cost. Larger ones are no quicker, since their buffers go back to the system after each use.
CHUNK_BYTES = 26 * MIB
_STEP_BYTES = MIB // 2
_LONGEST_WAIT_BYTES = 32 * MIB
# Few enough that a file of nothing but line ends stays as cheap as any other.
CHUNK_LINES = 400_000


def _hash(data: bytes) -> "hashlib.blake2b":
    return hashlib.blake2b(data, digest_size=12)


def digest(data: bytes) -> str:
    return _hash(data).hexdigest()


class Openings:
    """Sources by their first bytes. A task is sent all that were ever rotated away, and unpacks only its matches."""

    def __init__(self, sources: list[Source]) -> None:
        alike: dict[str, list[Source]] = defaultdict(list)
        for source in sources:
            alike[source.head_hash].append(source)
        self._lengths = sorted({source.head_bytes for source in sources})
        self._packed = {head_hash: pickle.dumps(group) for head_hash, group in alike.items()}

    def like(self, head: bytes) -> list[Source]:
        """The sources whose first bytes `head` begins with. It is hashed once, however many there are."""
        found, running = [], _hash(b"")
        for start, end in pairwise([0, *(length for length in self._lengths if length <= len(head))]):
            running.update(head[start:end])
            if packed := self._packed.get(running.hexdigest()):
                found += pickle.loads(packed)
        return found


def skip_known(stream: ByteStream, source: Source, *, is_same_file: bool) -> tuple[bytes, bytes] | None:
    """Move past what was read of `source`, if the stream starts with all of it.

    Returns the bytes of its unsettled end, and its last bytes. A file that is known by its inode or its URL is
    checked at both ends only, so that growing costs the new bytes; any other is checked in full.
    """
    start = min(source.offset, max(source.length - PROOF_BYTES, 0))
    crc = 0
    if is_same_file and stream.file:
        stream.seek_to(start)
    else:
        is_same_file, left = False, start
        while left and (data := stream.read(min(left, CHUNK_BYTES))):
            crc, left = zlib.crc32(data, crc), left - len(data)
    end = stream.read(source.length - start)
    if len(end) < source.length - start or digest(end[-PROOF_BYTES:]) != source.tail_hash:
        return None
    if not is_same_file and zlib.crc32(end, crc) != source.crc:
        return None
    return end[source.offset - start :], end[-PROOF_BYTES:]


def _is_utf8(data: bytes) -> bool:
    """Arrow checks the bytes where they lie, while `decode` would make a copy of up to four times their size."""
    ends = pa.py_buffer(np.array([0, len(data)], np.int64))
    try:
        pa.LargeStringArray.from_buffers(1, ends, pa.py_buffer(data)).validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def _count_lines(data: bytes) -> int:
    values = np.frombuffer(data, np.uint8)
    return sum(int(np.count_nonzero(values[at : at + MIB] == ord("\n"))) for at in range(0, len(data), MIB))


@cache
def _keep_freed_memory() -> None:
    """glibc keeps freed buffers for further use only once it has seen a larger one freed, of up to 32 MiB.

    Getting their pages again for each chunk would take a twentieth of the time. This one's are never touched.
    """
    bytes(31 * MIB)


class SourceReader:
    """Feeds a stream to its reader in chunks of whole lines, and keeps the source's bookmarks."""

    def __init__(
        self, source: Source, stager: Stager, settings: Settings, chunk_bytes: int, before_chunk: Callable[[], None]
    ) -> None:
        self._before_chunk = before_chunk
        self.source = replace(source, provisional_records=0, provisional_rejected=0, notes=list(source.notes))
        self._stager, self._settings, self._chunk_bytes = stager, settings, chunk_bytes
        self._format = FORMATS[source.reader]
        self._last_bytes = b""
        self._keys: list[str] = []

    def read(self, stream: ByteStream, unsettled: bytes = b"", last_bytes: bytes = b"") -> Source:
        self._last_bytes = last_bytes
        limits, pending = self._settings.limits, unsettled
        while stream.peek(1):
            pending = self._extended(pending, stream)
            if len(pending) > MIB:
                _keep_freed_memory()
            if self._format.last_cut:
                pending = self._settle_before(self._format.last_cut, pending)
            elif not self._format.is_whole and (
                self.source.reader != "transcript" or len(pending) > MIB or stream.peek(1)
            ):
                pending = self._settle(pending)
            line_start = pending.rfind(b"\n") + 1
            if self._has_line_limit and len(pending) - line_start > limits.line_mib * MIB:
                pending = self._drop_long_line(pending, line_start, stream)
            elif len(pending) > limits.document_mib * MIB:
                raise RefusedError(
                    f"one document of more than {limits.document_mib} MiB (limits.document_mib). "
                    "Split it, write it as JSON Lines, or raise the limit.",
                    self.source.line + 1,
                )
        end = self._parse(pending, is_last=True) if pending else Parsed()
        if stream.damage:
            line = self.source.line + pending.count(b"\n") + 1
            end.rejects.append(
                (line, f"the compressed data is damaged from here on ({stream.damage[0]}); copy the file again")
            )
        counts = self._stager.add(end, self.source.id, is_provisional=True)
        self.source.provisional_records, self.source.provisional_rejected = counts
        self.source.tail_hash = digest(self._last_bytes)
        return self.source

    def take(self, data: bytes, parsed: Parsed) -> Source:
        """Stage a small file that was parsed along with others. All of it is provisional, as a file's end is."""
        self._count(data)
        source = self.source
        source.format, source.notes, source.tail_hash = parsed.format or "", parsed.notes, digest(self._last_bytes)
        source.provisional_records, _ = self._stager.add(parsed, source.id, is_provisional=True)
        return source

    @property
    def _has_line_limit(self) -> bool:
        """A JSON file's first line may be a whole document, which has a limit of its own."""
        return self.source.reader in ("log", "exposition") or (self.source.line > 0 and not self._format.last_cut)

    def _next_size(self, pending: bytes) -> int:
        # A long record is parsed again each time that its chunk grows, so the chunk doubles, up to the limit.
        limits = self._settings.limits
        room = limits.document_mib * MIB - len(pending)
        if self._has_line_limit:
            room = min(room, limits.line_mib * MIB - (len(pending) - pending.rfind(b"\n") - 1))
        # JSON packs three samples into the bytes that a line of a scrape takes for one, and they take more to parse.
        usual = max(self._chunk_bytes // (6 if self._format.last_cut else 1), 1)
        return min(max(usual, len(pending)), max(room, 0) + 1)

    def _extended(self, pending: bytes, stream: ByteStream) -> bytes:
        """With the next chunk after it. That ends at a line end if it can, so that it need not be copied again.

        Small steps keep the bytes in the processor's cache for their checksum, and need no second large buffer.
        """
        chunk, left = io.BytesIO(), self._next_size(pending)
        chunk.write(pending)
        while left > _STEP_BYTES and (data := self._more(stream, _STEP_BYTES)):
            left -= chunk.write(data)
        last = stream.peek(min(left, _STEP_BYTES))
        size = last.rfind(b"\n") + 1 if len(last) == left and b"\n" in last else len(last)
        chunk.write(self._more(stream, size))
        return chunk.getvalue()

    def _more(self, stream: ByteStream, size: int) -> bytes:
        return self._count(stream.read(size))

    def _count(self, data: bytes) -> bytes:
        self._before_chunk()
        self.source.length += len(data)
        self.source.crc = zlib.crc32(data, self.source.crc)
        self._last_bytes = (self._last_bytes + data[-PROOF_BYTES:])[-PROOF_BYTES:]
        return data

    def _settle(self, pending: bytes, *, force: bool = False) -> bytes:
        """Stage the records that no later line can change, and return the rest."""
        end = pending.rfind(b"\n") + 1
        count = _count_lines(pending)
        # One JSON document of a transcript may run over any number of lines.
        is_divisible = self.source.reader != "transcript"
        if is_divisible and count > CHUNK_LINES:
            middle = pending.rfind(b"\n", 0, end // 2) + 1 or end
            if middle < end:
                return self._settle(self._settle(pending[:middle], force=True) + pending[middle:], force=force)
        if not end:
            return pending
        # Lines cannot wait for ever for a time, or for the end of a record.
        force = force or (is_divisible and end > _LONGEST_WAIT_BYTES)
        parsed = self._parse(pending[:end], is_last=force)
        left = 0 if parsed.unread_from is None else self.source.line + count + 1 - parsed.unread_from
        for _ in range(min(left, count)):
            end = pending.rfind(b"\n", 0, end - 1) + 1
        self._accept(parsed, lines=count - min(left, count), size=end)
        return pending[end:]

    def _settle_before(self, last_cut: Callable[[bytes], int], pending: bytes) -> bytes:
        if end := last_cut(pending):
            settled = pending[:end]
            self._accept(self._parse(settled, is_last=False), lines=_count_lines(settled), size=end)
        return pending[end:]

    def _accept(self, parsed: Parsed, *, lines: int, size: int) -> None:
        records, rejected = self._stager.add(parsed, self.source.id, is_provisional=False)
        source = self.source
        source.records, source.rejected = source.records + records, source.rejected + rejected
        source.offset, source.line, source.state = source.offset + size, source.line + lines, parsed.state

    def _drop_long_line(self, pending: bytes, line_start: int, stream: ByteStream) -> bytes:
        self._settle(pending[:line_start], force=True)
        size, rest = len(pending) - line_start, b""
        while data := self._more(stream, MIB):
            end = data.find(b"\n") + 1
            size += end or len(data)
            if end:
                rest = data[end:]
                break
        reason = f"longer than the limit of {self._settings.limits.line_mib} MiB (limits.line_mib)"
        self._accept(Parsed(rejects=[(self.source.line + 1, reason)], state=self.source.state), lines=1, size=size)
        return self._settle(rest)

    def _parse(self, data: bytes, *, is_last: bool) -> Parsed:
        source = self.source
        if source.reader != "parquet" and not _is_utf8(data):
            data = sheet_as_utf8(data) if source.reader == "csv" else data.decode(errors="replace").encode()
        parsed = self._format.read(
            Chunk(data, source.line, is_last, source.state, source.path, self._settings, self._keys)
        )
        if parsed.format and source.format in ("", "request body"):
            source.format = parsed.format
        source.notes = list(dict.fromkeys([*source.notes, *parsed.notes]))[:10]
        return parsed
