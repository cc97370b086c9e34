"""A lake on disk: its layout, its writer's lock, and commits that survive a crash at any point.

manifest.json   replaced last; names everything in staged/ that is live
staged/         immutable Parquet from the readers and from alignment
pending/        day files that are worked out but not yet published
findings/       what the rules saw, one file per day
tables/         the published tables: one file per UTC day, or one in all
announced/      what each listener has been told
scratch/        files being written
"""

from __future__ import annotations

import filecmp
import json
import os
import re
import resource
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING

from llmortem.errors import LlmortemError
from llmortem.lake import locks
from llmortem.lake.damage import damage_error, decodes, mend, missing_tables
from llmortem.lake.manifest import FORMAT_VERSION, Manifest
from llmortem.lake.schema import Table
from llmortem.lake.tables import CHECKS, TABLES
from llmortem.lake.upgrade import table_widths, upgrade
from llmortem.text.names import expanded

if TYPE_CHECKING:
    import polars as pl

WHOLE = "all"
EMPTY = "empty"
_FOLDERS = ("staged", "pending", "findings", "tables", "scratch", "reports")
_OPEN_FILES = 10_000
_MANIFEST_ATTEMPTS = 3


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def is_whole_parquet(file: IO[bytes]) -> bool:
    """Whether a file ends as Parquet does. One that was emptied, cut short or overwritten does not."""
    size = os.fstat(file.fileno()).st_size
    return size >= 12 and os.pread(file.fileno(), 4, size - 4) == b"PAR1"


@dataclass(frozen=True)
class Lake:
    root: Path
    is_temporary: bool = False
    """Whether it ends with this process. It then need not survive a crash, or open in other tools."""

    def __post_init__(self) -> None:
        # `Path` has made one slash of a URL's two.
        if scheme := re.match(r"([a-z][a-z0-9+]+):(?:/|$)", str(self.root)):
            raise LlmortemError(
                f"The lake cannot be at a URL ({scheme[1]}://…), since it needs locks and renames. "
                "Give a local or mounted folder. Only sources may be URLs."
            )
        object.__setattr__(self, "root", expanded(self.root).resolve())

    @property
    def manifest_path(self) -> Path:
        return self.root / "manifest.json"

    def staged(self, name: str) -> Path:
        return self.root / "staged" / name

    def published(self, table: Table, day: str = WHOLE) -> Path:
        return self.root / "tables" / table.name / f"{day}.parquet"

    def pending(self, table: Table, day: str) -> Path:
        return self.root / "pending" / f"{table.name}.{day}.parquet"

    def findings(self, day: str) -> Path:
        return self.root / "findings" / f"{day}.parquet"

    def newest(self, table: Table, day: str) -> Path | None:
        """The day's pending file, else its published one."""
        return next((path for path in (self.pending(table, day), self.published(table, day)) if path.exists()), None)

    def days(self, table: Table) -> list[str]:
        """The days that a table has a file for, pending or published."""
        pending = {path.suffixes[0][1:] for path in (self.root / "pending").glob(f"{table.name}.*.parquet")}
        return sorted(pending | {path.stem for path in self.published(table).parent.glob("[0-9]*.parquet")})

    def scan(self, table: Table, days: list[str] | None = None, *, published: bool = False) -> pl.LazyFrame:
        """The newest rows of a table, or its published ones: a whole-lake table, or some or all days of a daily one."""
        parts = (self.days(table) if days is None else days) if table.is_daily else [WHOLE]
        paths = [self.published(table, part) if published else self.newest(table, part) for part in parts]
        found = [path for path in paths if path and path.exists()]
        is_writer = locks.is_held_by_process(self.root)
        if not is_writer and not table.is_daily and not found:
            self.require_tables(table)
        with ExitStack() as stack:
            # polars takes copies of the descriptors.
            sources = found if is_writer else [stack.enter_context(file) for file in self.pin(table, found)]
            return table.scan(sources)

    def read(self, table: Table, days: list[str] | None = None, columns: list[str] | None = None) -> pl.DataFrame:
        return self.scan(table, days).select(columns or table.names).collect()

    def scan_staged(self, table: Table, *names: str | None) -> pl.LazyFrame:
        return table.scan([self.staged(name) for name in names if name])

    def read_staged(self, table: Table, *names: str | None) -> pl.DataFrame:
        return self.scan_staged(table, *names).collect()

    @staticmethod
    def is_readable(path: Path) -> bool:
        with suppress(FileNotFoundError), path.open("rb") as file:
            return is_whole_parquet(file)
        return False

    def require(self) -> None:
        """Fail clearly unless this is a lake that this release can open. Reads only the manifest's first bytes."""
        try:
            with self.manifest_path.open() as file:
                found = re.search(r'"format_version":\s*(\d+)', file.read(200))
        except (FileNotFoundError, NotADirectoryError):
            raise LlmortemError(
                f"There is no lake at {self.root}. Make one with `llmortem run PATH`, or name another with --lake."
            ) from None
        if found is None:
            raise LlmortemError(f"{self.manifest_path} is not a lake's manifest. Name another folder with --lake.")
        if int(found[1]) > FORMAT_VERSION:
            raise LlmortemError(
                f"The lake at {self.root} has format {found[1]}, and this llmortem reads formats up to "
                f"{FORMAT_VERSION}. Upgrade llmortem; the lake was not changed."
            )

    def require_tables(self, only: Table | None = None) -> None:
        """Fail if a published file was deleted, which would otherwise pass for a time without data or incidents."""

        def missing() -> list[Path]:
            paths = missing_tables(self, self.manifest()) if self.manifest_path.exists() else []
            return [path for path in paths if only is None or path.parent.name == only.name]

        # A prune may have deleted a day since the manifest was read, so only a second look counts.
        if missing() and (paths := missing()):
            raise damage_error(paths[0], "missing")

    def manifest(self) -> Manifest:
        self.require()
        try:
            # A run may replace both files between the two reads.
            for _ in range(_MANIFEST_ATTEMPTS):
                data = json.loads(self.manifest_path.read_text())
                with suppress(FileNotFoundError):
                    return Manifest.from_json(
                        data, self.staged(data["inputs"]).read_bytes() if data.get("inputs") else b""
                    )
            return Manifest.from_json(data, b"")
        except (ValueError, TypeError, KeyError) as error:
            raise LlmortemError(f"{self.manifest_path} is damaged ({error}). Restore it from a backup.") from None

    def commit(self, manifest: Manifest) -> None:
        text, packed = manifest.pack()
        if packed and manifest.inputs and not self.staged(manifest.inputs).exists():
            temporary = self.scratch(".zst")
            temporary.write_bytes(packed)
            self.install(temporary, self.staged(manifest.inputs))
        temporary = self.scratch(".json")
        temporary.write_text(text)
        for folder in ("staged", "pending", "findings"):
            self._sync(self.root / folder)
        self.install(temporary, self.manifest_path)
        self._sync(self.root)

    def scratch(self, suffix: str = ".parquet") -> Path:
        return self.root / "scratch" / f"{uuid.uuid4().hex}{suffix}"

    def write(self, table: Table, frame: pl.DataFrame) -> Path:
        """Write rows to a scratch file, for `install` or `publish`."""
        path = self.scratch()
        table.conform(frame).write_parquet(path, compression="zstd", compression_level=1)
        return path

    def stage(self, table: Table, frame: pl.DataFrame) -> str:
        """Write rows to staged/. They count once a committed manifest names the file."""
        path = self.write(table, frame)
        name = f"{table.name}-{path.name}"
        self.install(path, self.staged(name))
        return name

    def _sync(self, path: Path) -> None:
        if not self.is_temporary:
            sync(path)

    def install(self, temporary: Path, target: Path) -> None:
        self._sync(temporary)
        temporary.replace(target)

    def publish(self, table: Table, files: dict[str, Path]) -> None:
        """Move finished files into a table. A file whose content has not changed stays untouched."""
        changed = {}
        for day, path in files.items():
            target = self.published(table, day)
            if target.exists() and filecmp.cmp(path, target, shallow=False):
                path.unlink()
            else:
                self._sync(path)
                changed[target] = path
        with locks.folder_lock(self.published(table).parent, is_exclusive=True):
            if len(changed) > 1:
                # A row may be moving to another day. Blanking the old files first keeps it from showing twice.
                for target in filter(Path.exists, changed):
                    self.install(self.write(table, table.frame()), target)
            for target, path in changed.items():
                path.replace(target)
        self._sync(self.published(table).parent)

    def pin(self, table: Table, paths: list[Path] | None = None) -> list[IO[bytes]]:
        """Open a table's files as they are now, for a reader that does not hold the writer's lock.

        DuckDB and polars open a path once for its footer and again for its rows, and fail if it is replaced in between.
        """
        folder = self.published(table).parent
        files: list[IO[bytes]] = []
        # Five tables of a year's days are more than the usual soft limit of open files.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < _OPEN_FILES:
            resource.setrlimit(resource.RLIMIT_NOFILE, (_OPEN_FILES if hard < 0 else min(hard, _OPEN_FILES), hard))
        with locks.folder_lock(folder, is_exclusive=False) if folder.exists() else nullcontext():
            for path in sorted(folder.glob("*.parquet")) if paths is None else paths:
                with suppress(FileNotFoundError):
                    files.append(path.open("rb"))
        if damaged := [file.name for file in files if not is_whole_parquet(file)]:
            for file in files:
                file.close()
            raise damage_error(damaged[0], "damaged")
        return files

    def publish_whole(self, table: Table, frame: pl.DataFrame) -> None:
        self.publish(table, {WHOLE: self.write(table, frame)})

    def collect_garbage(self, manifest: Manifest) -> None:
        live = {*manifest.staged, manifest.inputs, manifest.segments, manifest.placements, manifest.runs}
        for path in (self.root / "staged").iterdir():
            if path.name not in live:
                path.unlink()

    @contextmanager
    def writing(self, wait_s: float = 0) -> Iterator[None]:
        """Hold the writer's lock, making the lake if there is none. A thread that holds it may enter again."""
        if locks.is_held_by_thread(self.root):
            yield
            return
        self._refuse_foreign_folder()
        self.root.mkdir(parents=True, exist_ok=True)
        with locks.writer_lock(self.root, wait_s):
            try:
                self._prepare()
                yield
            except (LlmortemError, OSError):
                raise
            except Exception:
                self._require_room()
                if self.mend_thoroughly():
                    raise LlmortemError("The lake had a damaged file. Run the same command again to mend it.") from None
                raise
            finally:
                # After a full disk, this gives back the room that the unfinished files took.
                self._empty_scratch()

    def mend_thoroughly(self) -> bool:
        """Decode every file, where each run only looks at their ends. Returns whether any was damaged."""
        return mend(self, self.manifest(), decodes, missing=[])

    def is_being_written(self) -> bool:
        return locks.is_held(self.root)

    def _refuse_foreign_folder(self) -> None:
        if self.manifest_path.exists():
            self.require()
        elif self.root.is_file() or (
            self.root.exists()
            and not (self.root / locks.LOCK_NAME).exists()
            and any(path.name not in ("lost+found", "notes.toml") for path in self.root.iterdir())
        ):
            raise LlmortemError(f"{self.root} holds other files and is not a lake. Give --lake a new or empty folder.")

    def _require_room(self) -> None:
        """Raises the system's own error if the disk is full. polars may report that as a fault of the format."""
        self.scratch(".probe").write_bytes(os.urandom(1 << 20))

    def _empty_scratch(self) -> None:
        for leftover in (self.root / "scratch").glob("*"):
            shutil.rmtree(leftover, ignore_errors=True) if leftover.is_dir() else leftover.unlink(missing_ok=True)

    def _prepare(self) -> None:
        """Make what a new lake lacks, and clear away what a killed run left."""
        for folder in _FOLDERS:
            (self.root / folder).mkdir(exist_ok=True)
        self._empty_scratch()
        is_new = not self.manifest_path.exists()
        manifest = Manifest(table_widths=table_widths()) if is_new else self.manifest()
        if not is_new:
            mend(self, manifest, self.is_readable, missing_tables(self, manifest))
        for table in TABLES.values():
            # A view needs at least one file, so every table starts with one that has no rows.
            first = self.published(table, EMPTY if table.is_daily else WHOLE)
            is_being_remade = not (is_new or table.is_daily or table is CHECKS) and table.name in manifest.table_widths
            if not first.exists():
                first.parent.mkdir(exist_ok=True)
                if not is_being_remade:
                    self.install(self.write(table, table.frame()), first)
        if is_new:
            self.commit(manifest)
        upgrade(self, manifest)
        self.collect_garbage(manifest)
        if manifest.is_resolved:
            for path in (self.root / "pending").iterdir():
                path.unlink()
