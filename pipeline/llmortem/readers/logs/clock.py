"""Gives every log record a time as written, counting the New Years and clock changes that the log passes through."""

from datetime import datetime, timedelta
from typing import Any

import polars as pl

from llmortem.readers.base import WALL_TIME
from llmortem.times.instants import EPOCH, STAND_IN_YEAR, micros

_AT, _CLOCK = pl.col("written_at"), pl.col("clock")
_DAY_US = 86_400_000_000
_UNSET_US, _LONGEST_SILENCE_DAYS = 600_000_000, 300
_UNDATED: dict[str, Any] = {"at": 0, "clock": "undated", "fold": 0}
# Clocks go back in these months, north or south, and always at night.
WINTER_TIME_MONTHS = [3, 4, 9, 10, 11]


def assign_times(records: pl.DataFrame, state: dict[str, Any]) -> tuple[pl.DataFrame, dict[str, Any]]:
    """Add `written_at`, `clock`, `fold` and `is_time_borrowed`. `state` holds where each origin's clock stood."""
    prefers_stamp = pl.col("stamp").is_not_null()
    records = records.with_columns(
        written_at=pl.when(prefers_stamp).then("stamp").otherwise("header_at"),
        clock=pl.when(prefers_stamp).then("stamp_clock").otherwise("header_clock"),
    ).with_columns(is_time_borrowed=_AT.is_null())
    known = max(state.values(), key=lambda clock: clock["line"], default=_UNDATED)
    state, timed = dict(state), []
    is_one = (records["origin"] == records["origin"][0]).all()
    for part in [records] if is_one else records.partition_by("origin"):
        origin = part["origin"][0]
        part, after = _time_one_origin(part, state.get(origin))
        timed.append(part)
        if after:
            state[origin] = after
    records = timed[0] if len(timed) == 1 else pl.concat(timed).sort("line", maintain_order=True)
    # An origin with no time of its own, such as a line that only looks prefixed, takes its neighbours'.
    names = ("written_at", "clock", "fold")
    fallback = (EPOCH + timedelta(microseconds=known["at"]), known["clock"], known["fold"])
    filled = (
        pl.col(name)
        .forward_fill()
        .fill_null(pl.col(name).backward_fill() if known["clock"] == "undated" else value)
        .fill_null(value)
        for name, value in zip(names, fallback, strict=True)
        if records[name].has_nulls()
    )
    return records.with_columns(filled), state


def _time_one_origin(
    records: pl.DataFrame, before: dict[str, Any] | None
) -> tuple[pl.DataFrame, dict[str, Any] | None]:
    start = before or {"at": None, "clock": None, "fold": 0, "years": 0, "wall": {}, "fold_day": None}
    wall, fold_day, leap = dict(start["wall"]), start["fold_day"], start.get("leap")
    fold, years = pl.lit(start["fold"], pl.Int64), pl.lit(start["years"], pl.Int64)
    present = set(records["clock"].unique())
    for clock in sorted(present & {"yearless", "local"}):
        on_clock = pl.when(clock == _CLOCK).then(_AT)
        previous = on_clock.forward_fill().shift(1).fill_null(pl.lit(wall.get(clock), pl.Int64).cast(WALL_TIME))
        step = (on_clock - previous).dt.total_seconds()
        has_jumps = records.select((step.is_between(-1799, 180 * 86400).not_()).any()).item()
        if has_jumps and (clock == "yearless" or "yearless" not in present | set(wall)):
            went_back = step.is_between(-3605, -1800) & ((_AT.dt.hour() < 4) | (_AT.dt.hour() == 23))
            # A slower process may write the old time once more, so only the night's first step back counts.
            day = pl.when(went_back & _AT.dt.month().is_in(WINTER_TIME_MONTHS)).then(_AT.dt.ordinal_day())
            day_before = day.forward_fill().shift(1).fill_null(pl.lit(fold_day, pl.Int16))
            fold += (day.is_not_null() & day.ne_missing(day_before)).cum_sum()
            fold_day = records.select(day.drop_nulls().last()).item() or fold_day
        if has_jumps and clock == "yearless":
            steps = records.select(left=previous, reached=on_clock).cast(pl.Int64)
            new_years, leap = _count_new_years(steps, leap)
            years += pl.lit(new_years)
        wall[clock] = records.select(on_clock.drop_nulls().last().cast(pl.Int64)).item()
    records = records.with_columns(fold=fold, years=years)
    if (records["years"] != 0).any():
        moved = _AT.dt.offset_by(pl.format("{}y", pl.col("years").clip(-7, (2099 - STAND_IN_YEAR) // 4) * 4))
        records = records.with_columns(written_at=pl.when(_CLOCK == "yearless").then(moved).otherwise(_AT))
    records = records.with_columns(
        _AT.forward_fill().fill_null(pl.lit(start["at"], pl.Int64).cast(WALL_TIME)).backward_fill(),
        _CLOCK.forward_fill().fill_null(pl.lit(start["clock"], pl.String)).backward_fill(),
    )
    last = records.select(_AT.cast(pl.Int64).alias("at"), "clock", "fold", "years", "line").row(-1, named=True)
    return records.drop("years"), (
        None if last["at"] is None else last | {"wall": wall, "fold_day": fold_day, "leap": leap}
    )


def _is_step_back(left: int, reached: int) -> bool:
    """Whether a leap from January to December goes back over New Year, as where `cat` put the newest file first."""
    # A machine may log before its clock is set, and then leap to any date.
    is_unset = left - micros(datetime(STAND_IN_YEAR, 1, 1)) < _UNSET_US
    return reached - left > (365 if is_unset else _LONGEST_SILENCE_DAYS) * _DAY_US


def _count_new_years(steps: pl.DataFrame, last_leap: list[int] | None) -> tuple[pl.Series, list[int] | None]:
    """How many New Years each record has passed, and the last leap of over half a year: from, to, and what it counted.

    A leap back is a New Year. But one that is soon undone was a line with a stray time, or a slower process that still
    wrote 31 December, and the two cancel out.
    """
    leaps = steps.with_row_index().filter((pl.col("reached") - pl.col("left")).abs() > 180 * _DAY_US)
    counts = []
    for left, reached in leaps.select("left", "reached").iter_rows():
        if last_leap and max(abs(reached - last_leap[0]), abs(left - last_leap[1])) < 7 * _DAY_US:
            counts.append(-last_leap[2])
        else:
            counts.append(1 if reached < left else -_is_step_back(left, reached))
        last_leap = [left, reached, counts[-1]]
    passed = pl.zeros(steps.height, pl.Int64, eager=True)
    return (passed.scatter(leaps["index"], counts) if counts else passed).cum_sum(), last_leap
