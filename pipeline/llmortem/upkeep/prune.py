"""Changes to a lake that only a user asks for: starting its diagnosis over, and pruning old detail."""

import shutil
from dataclasses import dataclass
from datetime import date
from pathlib import Path

import polars as pl

from llmortem.align.streams import DATA_KINDS
from llmortem.errors import LlmortemError
from llmortem.lake.catalog import export_catalog
from llmortem.lake.damage import decodes, mend
from llmortem.lake.days import MARGIN, day_bounds
from llmortem.lake.staged import PLACEMENTS, SEGMENTS, STAGED
from llmortem.lake.store import Lake
from llmortem.lake.tables import ENGINE_STATS, LOG_EVENTS, METRIC_SAMPLES, REQUESTS

_DETAIL = (LOG_EVENTS, METRIC_SAMPLES, ENGINE_STATS, REQUESTS)
_TIMES = {LOG_EVENTS: "logged_at", ENGINE_STATS: "sampled_at"}


def mark_everything(lake: Lake) -> None:
    """Also decodes every file, where a run only looks at their ends."""
    manifest = lake.manifest()
    mend(lake, manifest, decodes, missing=[])
    shutil.rmtree(lake.root / "summaries", ignore_errors=True)
    manifest.start_over(lake.days(REQUESTS))
    lake.commit(manifest)


@dataclass(frozen=True)
class Pruned:
    days: list[str]
    size_bytes: int


def prune(lake: Lake, keep_from: date, *, is_dry_run: bool) -> Pruned:
    """Delete the detail of earlier days. Findings, incidents, runs and the timeline stay."""
    manifest, cutoff = lake.manifest(), str(keep_from)
    if manifest.marked or not manifest.is_resolved:
        raise LlmortemError(
            "The lake has unfinished work, whose incidents would be lost. Run `llmortem run` or `rebuild` first."
        )
    days = [day for day in lake.days(REQUESTS) if day < cutoff]
    published = [path for table in _DETAIL for path in lake.files(table, days).values()]
    placed = lake.read_staged(PLACEMENTS, manifest.placements)
    old = placed.filter(pl.col("kind").is_in(DATA_KINDS), pl.col("last_at") < day_bounds(cutoff)[0] - MARGIN)
    segments = lake.read_staged(SEGMENTS, manifest.segments)
    is_old = pl.col("segment").is_in(old["segment"].implode())
    shares = (
        segments.drop_nulls("file")
        .group_by("file")
        .agg(share=pl.col("rows").filter(is_old).sum() / pl.col("rows").sum())
    )
    shares = shares.filter(pl.col("share") > 0)
    size = sum(path.stat().st_size for path in published) + sum(
        lake.staged(name).stat().st_size * share for name, share in shares.iter_rows()
    )
    if is_dry_run or not (days or shares.height):
        return Pruned(days, int(size))
    segments = segments.with_columns(file=pl.when(~is_old).then("file"))
    for name, share in shares.iter_rows():
        table = STAGED[manifest.staged.pop(name)]
        if share < 1:
            live = segments.filter(pl.col("file") == name).select("segment")
            rest = lake.stage(
                table, lake.read_staged(table, name).join(live, on="segment", how="semi", maintain_order="left")
            )
            manifest.staged[rest] = table.name
            segments = segments.with_columns(pl.col("file").replace(name, rest))
    manifest.segments = lake.stage(SEGMENTS, segments)
    manifest.prune_before(cutoff)
    lake.commit(manifest)
    finish_pruning(lake)
    export_catalog(lake, keeps_replaced=False)
    lake.collect_garbage(manifest)
    return Pruned(days, int(size))


def finish_pruning(lake: Lake) -> None:
    """Complete a prune that was killed. Half of a day must never be diagnosed as the whole."""
    cutoff = lake.manifest().pruned_before
    if cutoff and any(day < cutoff for day in lake.days(REQUESTS)):
        _delete_days(lake, cutoff)


def _delete_days(lake: Lake, cutoff: str) -> None:
    """The rules of the first day that stays look back by a margin, so that much of their tables stays too."""
    margin_start = day_bounds(cutoff)[0] - MARGIN
    eve, changes = str(margin_start.date()), {}
    for table in _DETAIL:
        files: dict[str, Path | None] = dict.fromkeys(part for part in lake.files(table) if part < cutoff)
        if table in _TIMES and lake.files(table, [eve]):
            files[eve] = lake.write(
                table, lake.scan(table, [eve]).filter(pl.col(_TIMES[table]) >= margin_start).collect()
            )
        changes[table] = files
    lake.publish_files(changes)
