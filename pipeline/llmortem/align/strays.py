"""Finds records whose time cannot be right, such as one from 2099, or one written before the clock was set.

Left in, a single one would become the newest data of its source, or move a whole log to another year. They are
listed in `rejects` instead. A source whose times are all odd is left alone: its clock is wrong, not its records.
"""

from datetime import datetime

import polars as pl

from llmortem.align.curves import DAY_US
from llmortem.lake.staged import REJECTED
from llmortem.lake.store import Lake
from llmortem.times.instants import STAND_IN_YEAR, micros

_EARLIEST_US = micros(datetime(2020, 1, 1))
_GAP_US, _FAR_US = 2 * DAY_US, 30 * DAY_US
_FEW_RECORDS, _FEW_SHARE = 3, 0.05
# A machine may log a whole start before its clock is set.
_UNSET_SHARE = 0.2
_LANE = ("stream", "is_yearless")
_START, _END, _ROWS = pl.col("start"), pl.col("end"), pl.col("rows")


def split_strays(lake: Lake, segments: pl.DataFrame, now: datetime) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The segments to place, and those to set aside. Times are as written, so this comes before the years."""
    timed = _in_stretches(segments.filter(pl.col("clock") != "undated"))
    stretches = timed.group_by("stretch", maintain_order=True).agg(
        pl.col(*_LANE, "first_at").first(),
        _START.min(),
        _END.max(),
        rows=_ROWS.filter(is_counted()).sum(),
    )
    # No zone is two days ahead.
    is_impossible = ~pl.col("is_yearless") & ((_END < _EARLIEST_US) | (micros(now) + _GAP_US < _START))
    possible_rows, lane_rows = _ROWS.filter(~is_impossible).sum(), _ROWS.sum().over(_LANE)
    is_outnumbered = (possible_rows.over(_LANE) > _ROWS) | ((lane_rows <= _FEW_RECORDS) & (possible_rows > lane_rows))
    gaps = (_START - _END.shift().over(_LANE), _START.shift(-1).over(_LANE) - _END)
    is_far = (pl.min_horizontal(gaps) > _FAR_US).fill_null(False)
    is_few = (_ROWS <= _FEW_RECORDS) & (lane_rows * _FEW_SHARE >= _ROWS)
    began = pl.col("first_at").cast(pl.Datetime("us"))
    is_unset = (began.dt.ordinal_day() == 1) & (began.dt.hour() == 0) & (_END - _START < DAY_US)
    stretches = stretches.with_columns(
        is_stray=(is_impossible & is_outnumbered) | (is_far & is_unset & (lane_rows * _UNSET_SHARE >= _ROWS)),
        is_suspect=is_far & is_few,
    )
    stray = stretches.filter(
        pl.col("is_stray") | pl.col("stretch").is_in(_enclosed(lake, timed, stretches.filter("is_suspect")).implode())
    )
    is_stray = pl.col("segment").is_in(timed.join(stray, on="stretch", how="semi")["segment"].implode())
    return segments.filter(~is_stray), segments.filter(is_stray)


def is_counted() -> pl.Expr:
    """Whether a segment's rows are records. A log's other rows repeat its records."""
    return (pl.col("kind") == "logs") | ((pl.col("role") != "log") & (pl.col("kind") != "lifecycle"))


def scan_places(lake: Lake, segments: pl.DataFrame) -> pl.LazyFrame:
    """The `line` and `written_at` of each row of these segments, with the segment's columns."""
    # Every staged table opens with the same columns as this one.
    rows = lake.scan_staged(REJECTED, *segments["file"].unique()).select("segment", "line", "written_at")
    return rows.join(segments.lazy(), on="segment")


def _in_stretches(segments: pl.DataFrame) -> pl.DataFrame:
    """Number each stream's runs of segments that no long gap divides."""
    is_yearless = pl.col("clock") == "yearless"
    # Each New Year moves a yearless log four stand-in years on, where only one has passed.
    skipped_years = (pl.col("hour").cast(pl.Datetime("us")).dt.year().cast(pl.Int64) - STAND_IN_YEAR) // 4 * 3
    skipped = pl.when(is_yearless).then(skipped_years * 365 * DAY_US).otherwise(0)
    segments = segments.with_columns(
        is_yearless=is_yearless, start=pl.col("first_at") - skipped, end=pl.col("last_at") - skipped
    )
    opens = (_START - _END.cum_max().shift().over(_LANE) > _GAP_US).fill_null(True)
    return segments.sort(*_LANE, "start").with_columns(stretch=opens.cum_sum())


def _enclosed(lake: Lake, timed: pl.DataFrame, suspects: pl.DataFrame) -> pl.Series:
    """Those that stand in the middle of another stretch's lines. A few old records that stand apart are real."""
    sources = timed.join(suspects, on="stretch", how="semi")["source"]
    segments = timed.filter(pl.col("source").is_in(sources.implode()), is_counted())
    lines = (
        scan_places(lake, segments)
        .group_by("stretch", "source", "stream")
        .agg(first_line=pl.col("line").min(), last_line=pl.col("line").max())
        .collect(engine="streaming")
    )
    pairs = lines.join(suspects, on="stretch", how="semi").join(lines, on=["source", "stream"], suffix="_around")
    is_inside = (pl.col("first_line_around") < pl.col("first_line")) & (
        pl.col("last_line") < pl.col("last_line_around")
    )
    return pairs.filter(is_inside)["stretch"]
