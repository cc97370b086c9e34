"""Finds the input files, here or behind an fsspec URL, without opening any."""

import glob
import os
import re
import stat
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import IO, Any

from llmortem.errors import LlmortemError
from llmortem.ingest.unnamed import UnnamedFile
from llmortem.lake.store import Lake
from llmortem.settings import CONFIG_NAME
from llmortem.text.names import expanded, public_name

STANDARD_INPUT = "-"
_HIDDEN = "hidden"
# s3fs reads 50 MiB ahead by default, which would fetch a grown object whole just to look at its start.
_REMOTE_BLOCK_BYTES = 256 << 10


@dataclass(frozen=True)
class Found:
    path: str
    """Its name in the lake: absolute, or a URL without credentials."""
    root: str
    location: str
    """Where to open it."""
    size: int
    modified: float
    signature: str
    inode: int | None = None
    problem: str | None = None
    """Why it cannot be read, where that shows without opening it."""
    copy: UnnamedFile | None = None
    """For a pipe or an archive's member, what is opened in place of `location`."""

    @property
    def is_hidden(self) -> bool:
        """Whether a walk met it under a name that starts with a dot. It is then listed, but never opened."""
        return self.signature == _HIDDEN

    def open(self) -> IO[bytes]:
        if self.copy:
            return self.copy.open()
        if "://" not in self.location:
            return Path(self.location).open("rb")
        filesystem, path = _filesystem(self.location)
        file: IO[bytes] = filesystem.open(path, "rb", block_size=_REMOTE_BLOCK_BYTES)
        return file


def discover(location: str, lake: Lake) -> list[Found]:
    """Every file at or under a path, glob or URL, in a fixed order."""
    if "://" in location:
        return _remote(location)
    path = Path(os.path.abspath(expanded(location)))  # noqa: PTH100
    if path.exists():
        folder = path if path.is_dir() else path.parent
        return list(_walk(path, public_name(str(folder)), lake, set(), is_named=True))
    if not glob.has_magic(location):
        raise LlmortemError(f"{location} does not exist. Give a file or folder of logs, scrapes or traces.")
    root = next(parent for parent in path.parents if not glob.has_magic(str(parent)))
    matches = sorted(glob.glob(str(path), recursive=True))  # noqa: PTH207
    if not matches:
        raise LlmortemError(f"Nothing matches {location}. Check the pattern.")
    return [found for match in matches for found in _walk(Path(match), public_name(str(root)), lake, set())]


def _walk(path: Path, root_name: str, lake: Lake, seen: set[int], *, is_named: bool = False) -> Iterator[Found]:
    name = public_name(str(path))
    try:
        status = path.stat()
        if stat.S_ISDIR(status.st_mode):
            if status.st_ino not in seen and not _is_lake(path, lake):
                seen.add(status.st_ino)
                for child in sorted(path.iterdir()):
                    if child.name.startswith("."):
                        if not _is_lake(child, lake):
                            yield Found(public_name(str(child)), root_name, str(child), 0, 0, _HIDDEN)
                    elif child.name != CONFIG_NAME:
                        yield from _walk(child, root_name, lake, seen)
        elif stat.S_ISREG(status.st_mode):
            signature = f"{status.st_size}:{status.st_mtime_ns}:{status.st_ino}"
            yield Found(name, root_name, str(path), status.st_size, status.st_mtime, signature, status.st_ino)
        elif is_named:
            with path.open("rb") as pipe:
                yield spool(pipe, name, lake)
        else:
            yield Found(name, root_name, str(path), 0, 0, "special", problem="not a regular file")
    except OSError as error:
        yield Found(name, root_name, str(path), 0, 0, "unreadable", problem=f"cannot be opened: {error.strerror}")


def _is_lake(path: Path, lake: Lake) -> bool:
    # Unlike `Path.exists`, these do not raise for a folder that may not be entered.
    return path == lake.root or (os.path.exists(path / "manifest.json") and os.path.isdir(path / "staged"))  # noqa: PTH110, PTH112


def spool(stream: IO[bytes], name: str, lake: Lake) -> Found:
    """A pipe can be read only once, and recognising a source may take two passes."""
    copy = UnnamedFile(stream.read, lake)
    return Found(name, str(Path(name).parent), name, copy.size, time.time(), uuid.uuid4().hex, copy=copy)


def _filesystem(url: str) -> tuple[Any, str]:
    import fsspec

    try:
        filesystem, path = fsspec.core.url_to_fs(url, skip_instance_cache=False, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        hint = "Install llmortem with its `s3` extra." if url.startswith("s3") else "Install its fsspec package."
        raise LlmortemError(f"Cannot open {public_name(url)}: {error}. {hint}") from None
    return filesystem, path


def _remote(url: str) -> list[Found]:
    filesystem, path = _filesystem(url)
    # Before the first slash, brackets hold an IPv6 address. In a web address, `?` starts the query.
    wildcard = re.compile(r"[*\[]" if url.startswith("http") else r"[*\[?]")
    address = url.partition("?")[0] if url.startswith("http") else url
    first_wildcard = wildcard.search(address, address.find("/", address.index("://") + 3))
    try:
        listing = filesystem.glob(path, detail=True) if first_wildcard else {}
        # A name may really hold a bracket.
        listing = listing or ({} if "*" in path else filesystem.find(path, detail=True))
    # Each storage library raises errors of its own.
    except Exception as error:
        raise LlmortemError(
            f"Cannot list {public_name(url)}: {error}. Check the address and the credentials."
        ) from None
    tail = url[first_wildcard.start() :] if first_wildcard else ""
    root, found = public_name(url.removesuffix(tail)), []
    for name, info in sorted(listing.items()):
        if info["type"] == "file":
            changed = next(
                (info[key] for key in ("LastModified", "mtime", "updated", "created") if info.get(key)), None
            )
            changed = datetime.fromisoformat(changed) if isinstance(changed, str) else changed
            modified = changed.timestamp() if isinstance(changed, datetime) else float(changed or time.time())
            location = (
                url if name == path else url[: url.rindex(path.removesuffix(tail.rstrip("/")).rstrip("/"))] + name
            )
            # An object that is uploaded again unchanged gets a new date, and keeps its ETag.
            signature = f"{info['size']}:{info.get('ETag') or changed}"
            found.append(Found(public_name(location), root, location, info["size"], modified, signature))
    if not found:
        raise LlmortemError(f"There are no files at {public_name(url)}. Check the bucket, the prefix and the pattern.")
    return found
