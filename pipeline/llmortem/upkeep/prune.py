"""Changes to a lake that only a user asks for: starting its diagnosis over, and pruning old detail."""

from dataclasses import dataclass
from datetime import date

import polars as pl

from llmortem.align.streams import DATA_KINDS
from llmortem.errors import LlmortemError
from llmortem.lake.days import MARGIN, day_bounds
from llmortem.lake.staged import PLACEMENTS, SEGMENTS, STAGED
from llmortem.lake.store import Lake
from llmortem.lake.tables import ENGINE_STATS, LOG_EVENTS, METRIC_SAMPLES, REQUESTS

# A day counts as present while it has requests, so they go last.
_DETAIL = (LOG_EVENTS, METRIC_SAMPLES, ENGINE_STATS, REQUESTS)
_TIMES = {LOG_EVENTS: "logged_at", ENGINE_STATS: "sampled_at"}


def mark_everything(lake: Lake) -> None:
    lake.mend_thoroughly()
    manifest = lake.manifest()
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
    published = [path for table in _DETAIL for day in days if (path := lake.published(table, day)).exists()]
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
    for table in _DETAIL:
        for day in (day for day in lake.days(table) if day < cutoff):
            if table in _TIMES and day == str(margin_start.date()):
                margin = lake.scan(table, [day]).filter(pl.col(_TIMES[table]) >= margin_start).collect()
                lake.publish(table, {day: lake.write(table, margin)})
            else:
                lake.published(table, day).unlink()
