"""What the last alignment settled, so that a new hour is placed without weighing the old ones again.

A stream is settled once a day of it was placed two days ago or more. It then keeps its server, its year and its zone,
and its curves stay on disk. Late data, a changed setting and `rebuild` unsettle everything, which is why the order of
arrival does not matter.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl

from llmortem.align.curves import DAY_US, HOUR_US
from llmortem.lake.schema import FLAG, INT, TEXT, Column, Table
from llmortem.lake.staged import PLACEMENTS, SEGMENTS
from llmortem.lake.store import Lake

RECENT_US = 2 * DAY_US
_LEAST_HOURS = 24
# A zone that was only guessed is looked for again in this much of the latest data.
_LATEST_US = 3 * HOUR_US
_DETAILS = ("load", "traffic", "sample_ids")
# `active_minutes` has a bit for each minute of the hour with gauges or requests.
_REMEMBERED = {
    "year_shift": INT, "year_basis": TEXT, "offset_us": INT, "clock_basis": TEXT, "has_load": FLAG,
    "active_minutes": INT,
}  # fmt: skip
PLACED = Table(
    PLACEMENTS.name,
    "The placements, with what only the next alignment needs.",
    (*PLACEMENTS.columns, *(Column(name, type_) for name, type_ in _REMEMBERED.items())),
)


@dataclass(frozen=True)
class SegmentIndex:
    """The index of staged rows. Nearly all of its size is in the lists, so those are read only where needed."""

    lake: Lake
    file: str | None

    def outline(self) -> pl.DataFrame:
        return self.lake.scan_staged(SEGMENTS, self.file).drop(_DETAILS).collect()

    def with_details(self, segments: pl.DataFrame, *names: str, where: pl.Expr | None = None) -> pl.DataFrame:
        """The segments with these list columns, which are null outside `where`."""
        wanted = (segments if where is None else segments.filter(where))["segment"].implode()
        rows = self.lake.scan_staged(SEGMENTS, self.file).filter(pl.col("segment").is_in(wanted))
        details = rows.select("segment", *names).collect(engine="streaming")
        return segments.drop(names, strict=False).join(details, on="segment", how="left", maintain_order="left")


def recall(segments: pl.DataFrame, before: pl.DataFrame, index: SegmentIndex, *, may_settle: bool) -> pl.DataFrame:
    """Add `is_new`, `is_settled`, the last alignment's answers as `was_…`, and the curves where `has_curves`."""
    earlier = before.select("segment", pl.col("server", "deployment", *_REMEMBERED).name.prefix("was_"))
    segments = segments.join(earlier, on="segment", how="left", maintain_order="left")
    is_new, is_dated = pl.col("was_clock_basis").is_null(), pl.col("clock") != "undated"
    placed_hour = pl.when(is_dated).then(pl.col("hour") + pl.col("was_year_shift"))
    recent = (segments.select(placed_hour.max()).item() or 0) - RECENT_US
    is_late = is_new & pl.col("clock").is_in(["utc", "local"]) & (pl.col("last_at") < recent)
    is_old = (placed_hour.min() < recent) & ((placed_hour.n_unique() > _LEAST_HOURS) | ~is_new.any()) & is_dated.all()
    may_settle = may_settle and not segments.select(is_late.any()).item()
    segments = segments.with_columns(is_new=is_new, is_settled=is_old.over("stream").fill_null(False) & may_settle)
    is_latest = (pl.col("hour") >= pl.col("hour").max() - _LATEST_US) & pl.col("is_new").any()
    segments = segments.with_columns(has_curves=pl.col("is_new") | ~pl.col("is_settled") | is_latest.over("stream"))
    is_read = pl.col("has_curves")
    segments = index.with_details(segments, "load", "traffic", where=is_read)
    active = pl.when(is_dated).then(pl.lit(_minutes(segments["load"], -1) | _minutes(segments["traffic"], 0)))
    return segments.with_columns(
        has_load=pl.when(is_read).then(pl.col("load").is_not_null() & is_dated).otherwise("was_has_load"),
        active_minutes=pl.when(is_read).then(active.otherwise(0)).otherwise("was_active_minutes"),
    )


def _minutes(curves: pl.Series, above: float) -> pl.Series:
    rows = curves.is_not_null().arg_true().to_numpy()
    bits = np.zeros(len(curves), np.int64)
    values = curves.drop_nulls().list.to_array(60).to_numpy()
    bits[rows] = (values > above) @ (1 << np.arange(60))
    return pl.Series(bits)
