"""Cuts a busy day into parts by hour and server, so that new data costs what it holds and memory stays bounded.

The cut follows from the day's data alone, and not from how it arrived. Hours are gathered from midnight on, so a new
hour leaves the earlier parts as they are.
"""

from collections.abc import Iterator
from datetime import timedelta
from itertools import pairwise
from typing import NamedTuple

import polars as pl

from llmortem.lake.days import MARGIN, day_bounds
from llmortem.lake.parts import CUT_AT, Bounds, part_name

# A core correlates about a million units of cost a second. A sample is quicker than its cost says, but the windows
# over its series take some 300 bytes of memory for it.
_COST_OF_ROW = {"samples": 3, "logs": 3, "requests": 12, "spans": 3}
LEAST_COST = 2_000_000
"""A stretch of hours ends once it holds this much. Any part costs a third of a second, whatever it holds."""
MOST_COST = 5_000_000
"""More than this is shared out by server."""
# Each divides an hour into multiples of the five minutes for which `histograms` chooses a source.
_SLICES = (1, 2, 3, 4, 6)
_KIND, _FIRST, _LAST = pl.col("kind"), pl.col("first_at"), pl.col("last_at")
_COST = pl.col("rows") * _KIND.replace_strict(_COST_OF_ROW, default=0)


class Part(NamedTuple):
    name: str
    bounds: Bounds
    placed: pl.DataFrame
    """The segments of its servers, within the margin of its bounds."""


def cut(day: str, placed: pl.DataFrame) -> list[Part]:
    """`placed` holds the segments within the margin of the day."""
    parts = [
        Part(part_name(bounds[0], number), bounds, _near(pack, bounds))
        for hours in _stretches(day, placed)
        for slices, packs in [_shared_out(hours, _near(placed, hours))]
        for bounds in slices
        for number, pack in enumerate(packs)
    ]
    return parts if len(parts) > 1 else [Part(day, day_bounds(day), placed)]


def _near(placed: pl.DataFrame, bounds: Bounds) -> pl.DataFrame:
    return placed.filter(bounds[1] + MARGIN > _FIRST, bounds[0] - MARGIN <= _LAST)


def _cost_within(bounds: Bounds) -> pl.Expr:
    """A segment's rows count as spread evenly over its time."""
    first, last = _FIRST, _LAST + timedelta(seconds=1)
    share = (last.clip(*bounds) - first.clip(*bounds)) / (last - first)
    return (_COST * share).cast(pl.Int64).sum()


def _has_undated_requests(placed: pl.DataFrame) -> bool:
    """Such a record takes the time of the span or log line with its id, which may be in any hour."""
    return not placed.filter(_KIND == "requests", ~pl.col("is_dated")).is_empty()


def _stretches(day: str, placed: pl.DataFrame) -> Iterator[Bounds]:
    start, end = day_bounds(day)
    hours = placed.group_by(_FIRST.dt.truncate("1h")).agg(cost=_cost_within((start, end))).filter(pl.col("cost") > 0)
    filled = 0
    last = placed.select(_LAST.filter(end > _FIRST).max()).item()
    for hour, cost in [] if _has_undated_requests(placed) else hours.sort("first_at").rows():
        filled += cost
        if filled >= LEAST_COST and start < hour + CUT_AT <= last:
            yield start, (start := hour + CUT_AT)
            filled = 0
    yield start, end


def _shared_out(bounds: Bounds, placed: pl.DataFrame) -> tuple[list[Bounds], list[pl.DataFrame]]:
    """By server where no trace ties servers together. Where one ties too many, the last hour is also sliced."""
    is_shared = pl.col("server").is_null() & _KIND.is_in(["requests", "spans"])
    group = (
        pl.when((is_shared & pl.col("deployment").is_null()).any()).then(pl.lit(""))
        .when(is_shared.any().over("deployment")).then("deployment")
        .otherwise("server")
    )  # fmt: skip
    placed = placed.with_columns(group=group)
    groups = placed.group_by("group").agg(cost=_cost_within(bounds)).sort("group")
    # Packs of like size keep the workers equally busy.
    total, largest = int(groups["cost"].sum()), int(str(groups["cost"].max() or 0))
    pack_count = max(-(-total // MOST_COST), 1)
    middle = pl.col("cost").cum_sum() - pl.col("cost") / 2
    groups = groups.with_columns(pack=(middle * pack_count // max(total, 1)).clip(0, pack_count - 1))
    packs = [
        placed.filter(pl.col("group").is_in(pack["group"].implode(), nulls_equal=True)).drop("group")
        for pack in groups.partition_by("pack")
    ]
    slices = next((count for count in _SLICES if largest <= 1.5 * count * MOST_COST), _SLICES[-1])
    if slices == 1 or _has_undated_requests(placed):
        return [bounds], packs
    last = placed.select(_LAST.filter(bounds[1] > _FIRST).max().dt.truncate("10m")).item() + timedelta(minutes=10)
    cuts = (min(last, bounds[1]) - timedelta(hours=n / slices) for n in range(1, slices))
    edges = sorted({*bounds, *(at for at in cuts if at > bounds[0])})
    return list(pairwise(edges)), packs
