"""One ingest task: a few input files in, staged files out. It changes nothing that the manifest names."""

import errno
import traceback
import uuid
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import polars as pl

from llmortem.errors import RefusedError, SkippedError
from llmortem.ingest.containers import DAMAGE, Budget, ByteStream, as_utf8, is_archive, members, unpacked
from llmortem.ingest.discover import Found
from llmortem.ingest.segments import Stager
from llmortem.ingest.small_logs import small_logs
from llmortem.ingest.source import CHUNK_BYTES, Openings, SourceReader, digest, skip_known
from llmortem.lake.manifest import Entry, Source
from llmortem.lake.staged import PROOF_BYTES
from llmortem.lake.store import Lake
from llmortem.readers.documents import UNKNOWN_RECORD
from llmortem.readers.formats import SNIFF_BYTES, recognise
from llmortem.readers.traces.records import mapping_for
from llmortem.readers.traces.suggest import SUGGESTION
from llmortem.settings import Settings
from llmortem.text.origins import origin_in_path

READER_FAULT = "llmortem failed on this file"


class _Stopped(BaseException):
    """Not an `Exception`, which would count as a fault of the file."""


def has_other_mapping(source: Source, settings: Settings) -> bool:
    """Whether its `[[trace_mappings]]` entry was added, edited or removed since it was read."""
    return source.reader not in ("log", "late_log", "backward_log", "exposition") and (
        source.mapping != mapping_for(source.path, settings)
    )


def _new_id() -> str:
    return uuid.uuid4().hex[:16]


@dataclass
class Outcome:
    entry: Entry
    source: Source | None = None
    read_id: str | None = None
    """What its new segments are filed under, until the coordinator accepts them."""
    is_retryable: bool = False
    is_read_again: bool = False
    """Whether its segments replace all that the lake has of the source."""


@dataclass
class TaskResult:
    outcomes: dict[str, list[Outcome]] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    segments: pl.DataFrame = field(default_factory=pl.DataFrame)


@dataclass(frozen=True)
class Task:
    lake: Lake
    settings: Settings
    files: list[Found]
    candidates: Openings
    """Sources whose own file has changed or gone, and which any of these files may continue."""
    stop_file: Path
    """Once this exists, the task returns the files that it has finished. A file reaches Dask's workers too."""
    chunk_bytes: int = CHUNK_BYTES
    wants_process: bool = False

    def __call__(self) -> TaskResult:
        stager = Stager(self.lake)
        outcomes = {}
        with suppress(_Stopped):
            for found, data, parsed in small_logs(self.files, self.settings, self._candidates_for):
                source = Source(_new_id(), found.path, found.root, found.path, "log", "", found.modified)
                source = self._reader(source, stager).take(data, parsed)
                outcomes[found.path] = [self._outcome(found, source, data[:PROOF_BYTES], source.id)]
            for found in self.files:
                if found.path not in outcomes:
                    outcomes[found.path] = self._read_file(found, Budget(self.settings.limits), stager)
        return TaskResult(outcomes, stager.files, stager.close())

    def _reader(self, source: Source, stager: Stager) -> SourceReader:
        def stop_if_asked() -> None:
            if self.stop_file.exists():
                raise _Stopped

        return SourceReader(source, stager, self.settings, self.chunk_bytes, stop_if_asked)

    def _read_file(self, found: Found, budget: Budget, stager: Stager) -> list[Outcome]:
        outcomes: list[Outcome] = []
        entry = Entry(found.path, "refused", found.size, reason=found.problem)
        if found.problem:
            return [Outcome(entry, is_retryable=True)]
        try:
            if found.is_hidden:
                raise SkippedError("hidden; to read it, name it as a path of its own")
            with unpacked(found, budget) as (stream, inner):
                if not is_archive(stream):
                    return [self._read_source(found, as_utf8(stream), budget, stager)]
                for member, room in members(found, stream, inner, self.lake):
                    outcomes += self._read_file(member, room, stager)
                if stream.damage:
                    raise EOFError(stream.damage[0])
                if not outcomes:
                    raise SkippedError("an empty archive")
                return outcomes
        except SkippedError as error:
            entry = replace(entry, status="skipped", reason=str(error))
        except RefusedError as error:
            entry.reason = str(error)
        except DAMAGE as error:
            entry.reason = f"a damaged archive ({error}). Copy it again."
        except OSError as error:
            if self._is_lake_fault(error):
                raise
            entry.reason = f"cannot be read: {error.strerror or error}"
            return [*outcomes, Outcome(entry, is_retryable=True)]
        # One file must not stop the others. The error's own text is left out, since it may quote the file.
        except (Exception, pl.exceptions.PanicException) as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            entry.reason = f"{READER_FAULT} ({type(error).__name__} in {place.name}). Please report it."
            return [*outcomes, Outcome(entry, is_retryable=True)]
        return [*outcomes, Outcome(entry)]

    def _is_lake_fault(self, error: OSError) -> bool:
        return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS) or str(self.lake.root) in str(
            error
        )

    def _read_source(self, found: Found, stream: ByteStream, budget: Budget, stager: Stager) -> Outcome:
        read_id = _new_id()
        head = stream.peek(PROOF_BYTES)
        for known in self._candidates_for(found, head):
            is_same_file = known.inode == found.inode if found.inode else known.current_path == found.path
            with unpacked(found, budget) as (again, _):
                again = as_utf8(again)
                if (ends := skip_known(again, known, is_same_file=is_same_file)) is None:
                    continue
                if known.is_incomplete or has_other_mapping(known, self.settings):
                    source = Source(read_id, known.path, known.root, found.path, known.reader, "", known.file_date)
                    source = replace(self._read_whole(source, stream, stager), id=known.id)
                    return replace(self._outcome(found, source, head, read_id), is_read_again=True)
                reader = self._reader(replace(known, id=read_id), stager)
                return self._outcome(found, replace(reader.read(again, *ends), id=known.id), head, read_id)
        if stream.peek(SNIFF_BYTES) == b"" and stream.damage:
            raise RefusedError(f"the compressed data is damaged ({stream.damage[0]}). Copy the file again.")
        reader_name = recognise(stream.peek(SNIFF_BYTES))
        source = Source(read_id, found.path, found.root, found.path, reader_name, "", found.modified)
        return self._outcome(found, self._read_whole(source, stream, stager), head, read_id)

    def _read_whole(self, source: Source, stream: ByteStream, stager: Stager) -> Source:
        source.mapping = mapping_for(source.path, self.settings)
        source = self._reader(source, stager).read(stream)
        has_records = source.records + source.provisional_records > 0
        if not has_records and not source.format and not source.rejected + source.provisional_rejected:
            raise SkippedError("no log records, metrics or requests in it; docs/inputs.md lists what is read")
        if not has_records and source.reader in ("transcript", "json_lines") and stager.last_reject == UNKNOWN_RECORD:
            raise SkippedError(next((note for note in source.notes if note.startswith(SUGGESTION)), UNKNOWN_RECORD))
        return source

    def _candidates_for(self, found: Found, head: bytes) -> list[Source]:
        def is_same_file(source: Source) -> bool:
            return source.current_path == found.path or (found.inode is not None and source.inode == found.inode)

        alike = [s for s in self.candidates.like(head) if s.can_move or s.is_incomplete or is_same_file(s)]
        # Two pods' logs may begin alike.
        alike = [s for s in alike if not origin_in_path(s.path).contradicts(origin_in_path(found.path))]
        return sorted(alike, key=lambda source: (not is_same_file(source), -source.length))

    @staticmethod
    def _outcome(found: Found, source: Source, head: bytes, read_id: str) -> Outcome:
        # Scrapes all open alike, and so do the first untimed lines of logs. Only times make a file's start unique.
        has_times = (
            source.state.get("has_own_times")
            if source.reader == "exposition"
            else (
                source.state.get("clocks")
                or source.state.get("at")
                or len(head) >= PROOF_BYTES
                or (source.reader == "log" and source.provisional_records > 3)
            )
        )
        head = head[: source.length]
        source = replace(
            source, current_path=found.path, inode=found.inode, head_bytes=len(head), head_hash=digest(head),
            can_move=bool(has_times),
        )  # fmt: skip
        return Outcome(Entry(found.path, "read", found.size, source.id), source, read_id)
