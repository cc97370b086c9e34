"""How far past its bounds a part must read. An hour would always do, and would triple the work on a busy day."""

from datetime import datetime, timedelta
from typing import NamedTuple

import polars as pl

from llmortem.correlate.parts import Part
from llmortem.lake.days import MARGIN
from llmortem.lake.parts import Bounds
from llmortem.lake.schema import Table
from llmortem.lake.staged import LOGS, RECORDS, SAMPLES, SPANS
from llmortem.lake.store import Lake

# Several scrapes and stats lines, and more than clocks differ by once they are aligned.
_LEAST = timedelta(minutes=3)
_AT, _FIRST, _LAST = pl.col("at"), pl.col("first_at"), pl.col("last_at")


class Reach(NamedTuple):
    back: timedelta = MARGIN
    ahead: timedelta = MARGIN
    watched: timedelta = MARGIN
    """Data that arrives for a later time than this past the part's end cannot change it."""


def reach_of(lake: Lake, part: Part) -> Reach:
    """Over the requests that are open at its bounds, and to each server's nearest scrape on either side."""
    start, end = part.bounds
    ends_at = _AT + pl.duration(seconds=pl.col("latency_s").fill_nan(None).clip(0, MARGIN.total_seconds()))
    timed = (_rows(lake, part, table, (start - MARGIN, end), "latency_s") for table in (RECORDS, SPANS))
    overhang = {"back": start - _AT.filter(ends_at >= start).min(), "ahead": ends_at.max() - end}
    requests = pl.concat(timed).select(**overhang).collect()
    if requests["ahead"].item() is None:
        named = _rows(lake, part, LOGS, (start - MARGIN, end), "request_id").select(pl.col("request_id").count())
        if named.collect().item():
            # Only the log names requests, and nothing says how long they take.
            return Reach()
    scrapes = _rows(lake, part, SAMPLES, (start - MARGIN, end + MARGIN)).group_by("server")
    gaps = scrapes.agg(
        back=start - _AT.filter(start > _AT).max(), ahead=_AT.filter(end <= _AT).min() - end,
        has_earlier=(end > _AT).any(), has_later=(start <= _AT).any(),
    ).collect()  # fmt: skip
    back = [*requests["back"], *gaps.filter("has_later")["back"]]
    next_scrapes = gaps.filter("has_earlier")["ahead"]
    back_by, ahead_by = (
        min(max([timedelta(), *filter(None, lengths)]) + _LEAST, MARGIN)
        for lengths in (back, [*requests["ahead"], *next_scrapes])
    )
    return Reach(back_by, ahead_by, MARGIN if next_scrapes.has_nulls() else ahead_by)


def within(placed: pl.DataFrame, window: Bounds) -> pl.DataFrame:
    return placed.filter(window[1] > _FIRST, window[0] <= _LAST)


def as_written(placed: pl.DataFrame, window: Bounds) -> tuple[datetime, datetime]:
    """Times on the segments' own clocks that take in the window. A filter on those skips most of a staged file."""
    least, most = placed.select(least=pl.col("shift_us").min(), most=pl.col("shift_us").max()).fill_null(0).row(0)
    since, until = (edge.replace(tzinfo=None) for edge in window)
    return since - timedelta(microseconds=most), until - timedelta(microseconds=least)


def _rows(lake: Lake, part: Part, table: Table, window: Bounds, *columns: str) -> pl.LazyFrame:
    """The different values of `columns` in the window, with their `server` and their time `at`."""
    placed = within(part.placed.filter(kind=table.name), window)
    rows = lake.scan_staged(table, *placed["file"].unique()).filter(
        pl.col("written_at").is_between(*as_written(placed, window))
    )
    at = (pl.col("written_at") + pl.duration(microseconds="shift_us")).dt.replace_time_zone("UTC")
    return (
        rows.select("segment", "written_at", *columns)
        .unique()
        .join(placed.lazy().select("segment", "server", "shift_us"), on="segment")
        .select("server", *columns, at=at)
        .filter(_AT.is_between(*window, closed="left"))
    )
