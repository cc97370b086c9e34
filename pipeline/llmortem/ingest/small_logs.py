"""Parses a fleet's many small logs together. One at a time, each would cost a tenth of a second whatever its size."""

from collections.abc import Callable, Iterator
from contextlib import suppress

import polars as pl

from llmortem.ingest.containers import Budget, as_utf8, is_archive, unpacked
from llmortem.ingest.discover import Found
from llmortem.lake.manifest import Source
from llmortem.lake.staged import PROOF_BYTES
from llmortem.readers.base import Chunk, Parsed
from llmortem.readers.formats import SNIFF_BYTES, recognise
from llmortem.readers.pastes.reader import read_plain_logs
from llmortem.settings import MIB, Settings

_SMALL_BYTES, _GROUP_BYTES = MIB // 2, 8 * MIB
_LEAST_FILES = 8
_OTHER_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".prom", ".parquet", ".sse", ".tar", ".zip")


def small_logs(
    files: list[Found], settings: Settings, continued_by: Callable[[Found, bytes], list[Source]]
) -> Iterator[tuple[Found, bytes, Parsed]]:
    """Each new small log, with its content and its rows. Files that are left out are read in the usual way."""
    files = [file for file in files if 0 < file.size <= _SMALL_BYTES and not file.path.endswith(_OTHER_SUFFIXES)]
    if len(files) < _LEAST_FILES:
        return
    group: list[tuple[Found, bytes]] = []
    size = 0
    for file in files:
        if (data := _content(file, settings)) and not continued_by(file, data[:PROOF_BYTES]):
            group.append((file, data))
            size += len(data)
        if size >= _GROUP_BYTES:
            yield from _parse(group, settings)
            group, size = [], 0
    yield from _parse(group, settings)


def _content(file: Found, settings: Settings) -> bytes | None:
    # Whatever is wrong with the file is reported when it is read alone.
    with suppress(Exception), unpacked(file, Budget(settings.limits)) as (stream, _):
        if not is_archive(stream):
            data = as_utf8(stream).read(_SMALL_BYTES + 1)
            if len(data) <= _SMALL_BYTES and not stream.damage and recognise(data[:SNIFF_BYTES]) == "log":
                return data
    return None


def _parse(group: list[tuple[Found, bytes]], settings: Settings) -> list[tuple[Found, bytes, Parsed]]:
    chunks = [Chunk(data.decode(errors="replace").encode(), 0, True, {}, file.path, settings) for file, data in group]
    # If one file breaks the reader, each is read alone, so that only that one is refused.
    with suppress(Exception, pl.exceptions.PanicException):
        parsed = read_plain_logs(chunks)
        return [(file, data, parsed[file.path]) for file, data in group if parsed.get(file.path, Parsed()).frames]
    return []
