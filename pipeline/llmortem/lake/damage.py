"""Notices files of the lake that were deleted, emptied or overwritten, and has the run that follows make them again."""

import logging
from collections.abc import Callable
from pathlib import Path

import polars as pl
import pyarrow as pa

from llmortem.errors import LlmortemError
from llmortem.lake.manifest import Manifest
from llmortem.lake.parts import day_of
from llmortem.lake.staged import SEGMENTS, SERIES
from llmortem.lake.store import EMPTY, Lake
from llmortem.lake.tables import CHECKS, REQUESTS, TABLES
from llmortem.text.escaping import one_line
from llmortem.text.words import count

_MOST_NAMED = 3
_LOST_NOTE = "Some of its records were lost from the lake. Give this file, or a copy, to `llmortem run` again."
_log = logging.getLogger("llmortem")


def decodes(path: Path) -> bool:
    """The thorough test, which also finds damage inside a file."""
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path) as file:
            for _ in file.iter_batches():
                pass
    except (OSError, ValueError, pa.ArrowException):
        return False
    return True


def mend(lake: Lake, manifest: Manifest, is_sound: Callable[[Path], bool], missing: list[Path]) -> bool:
    """Mark the work that replaces each bad file, and say so. Returns whether there was any. Needs the writer's lock."""
    if manifest.segments and not is_sound(lake.staged(manifest.segments)):
        raise LlmortemError(
            f"{lake.staged(manifest.segments)} is damaged or missing. It is the index of all staged data, so this lake "
            "can be queried, but can no longer grow. Restore it from a backup, or read the sources into a new lake."
        )
    staged = [name for name in manifest.staged if not is_sound(lake.staged(name))]
    derived = [
        *(path for folder in ("tables", "findings", "pending") for path in (lake.root / folder).rglob("*.parquet")),
        *(lake.staged(name) for name in (manifest.placements, manifest.runs) if name),
        *(lake.findings(day) for day in manifest.finished_days()),
    ]
    bad = sorted({path for path in derived if not is_sound(path)} | set(missing))
    if not staged and not bad:
        return False
    if staged:
        _give_up_staged(lake, manifest, staged)
    lost = [path for path in bad if not _plan_remaking(lake, manifest, path)]
    if lost:
        _warn(f"Damaged or missing: {_listed(lost)}. That day was pruned, so its incidents or its timeline are lost.")
    if remade := [path for path in bad if path not in lost]:
        _warn(f"Damaged or missing: {_listed(remade)}. Making that again from the staged data.")
    lake.commit(manifest)
    # A table stays missing until it is published again, so that no reader takes it for an empty one.
    for path in bad:
        path.unlink(missing_ok=True)
        if path.stem == EMPTY or path == lake.published(CHECKS):
            lake.start_table(TABLES[path.parent.name])
    return True


def _plan_remaking(lake: Lake, manifest: Manifest, path: Path) -> bool:
    """False if the file cannot be made again."""
    day = day_of(path.stem.rpartition(".")[2])
    if path.parent.name == "staged":
        manifest.forget_alignment()
    elif day == "all":
        manifest.publish_again(lake.days(REQUESTS))
    elif day[:1].isdigit():
        if manifest.is_pruned(day):
            manifest.forget_day(day)
            return False
        manifest.mark([day])
    return True


def _give_up_staged(lake: Lake, manifest: Manifest, names: list[str]) -> None:
    """The rows stay in the index without a file, as pruned ones do, until their sources are read again."""
    segments = lake.read_staged(SEGMENTS, manifest.segments)
    is_lost = pl.col("file").is_in(names).fill_null(False)
    # Any source of samples may have had its series' names in such a file.
    has_lost_series = SERIES.name in {manifest.staged[name] for name in names}
    lost = segments.filter(is_lost | ((pl.col("kind") == "samples") & has_lost_series))
    sources = [manifest.sources[id_] for id_ in lost["source"].unique().sort() if id_ in manifest.sources]
    for source in sources:
        manifest.read_again(source, _LOST_NOTE)
    manifest.staged = {name: kind for name, kind in manifest.staged.items() if name not in names}
    manifest.segments = lake.stage(SEGMENTS, segments.with_columns(file=pl.when(~is_lost).then("file")))
    _warn(
        f"Damaged or missing: {_listed([lake.staged(name) for name in names])}. "
        f"That loses {count(int(lost['rows'].sum()), 'record')} of {_listed(sorted(s.current_path for s in sources))}. "
        "`llmortem run` reads each such file again, as one of its sources or as a PATH; a copy will do. "
        "What was fetched from a server is not fetched again."
    )


def _listed(paths: list[Path] | list[str]) -> str:
    more = f" and {len(paths) - _MOST_NAMED} more" if len(paths) > _MOST_NAMED else ""
    return ", ".join(map(str, paths[:_MOST_NAMED])) + more


def _warn(message: str) -> None:
    _log.warning("llmortem: %s", one_line(message))
