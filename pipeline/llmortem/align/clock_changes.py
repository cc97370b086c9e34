"""Which records were written in the second pass of autumn's repeated hour, also where a log was rotated in it."""

import polars as pl

from llmortem.align.curves import DAY_US, HOUR_US, MINUTE_US

CLOCK_CHANGE_MONTHS = (3, 4, 9, 10, 11)
IS_FLOATING = pl.col("clock").is_in(["local", "yearless"])
# How long a log may be silent where it is rotated, or where the hour turns.
_PAUSE_US = 5 * MINUTE_US
_NIGHT = ("stream", "night")


def mark_second_passes(segments: pl.DataFrame) -> pl.DataFrame:
    """Add `is_second_pass`, and `ends_its_hour`: whether its file goes on into the next hour without a step back."""
    moment = (pl.col("hour") + pl.col("year_shift")).cast(pl.Datetime("us"))
    is_night = moment.dt.month().is_in(CLOCK_CHANGE_MONTHS) & ((moment.dt.hour() < 5) | (moment.dt.hour() == 23))
    nights = segments.filter(IS_FLOATING, is_night).with_columns(night=(pl.col("hour") + HOUR_US) // DAY_US)
    in_file = (*_NIGHT, "source")
    nights = nights.with_columns(
        is_second_pass=pl.col("fold") > pl.col("fold").min().over(in_file),
        steps_back=pl.col("fold").n_unique().over(in_file) > 1,
    )
    hours = nights.group_by(*in_file, "hour").agg(
        pl.col("first_at", "file_date_us").min(),
        pl.col("steps_back").first(),
        last_at=pl.col("last_at").filter(pl.col("fold") == pl.col("fold").max()).max(),
        ends_in_second_pass=pl.col("is_second_pass").any(),
    )
    hours = hours.sort("hour").with_columns(
        is_first=pl.col("hour") == pl.col("hour").min().over(in_file),
        is_last=pl.col("hour") == pl.col("hour").max().over(in_file),
        ends_its_hour=~pl.col("steps_back")
        & (pl.col("first_at").shift(-1).over(in_file) - pl.col("last_at") <= _PAUSE_US).fill_null(False),
    )
    rotated = _rotated_into_second_pass(hours.filter(pl.len().over(*_NIGHT, "hour") > 1))
    keys = [*in_file, "hour"]
    marked = (
        nights.join(hours.select(*keys, "ends_its_hour"), on=keys)
        .join(rotated.select(*in_file, is_rotated=pl.lit(True)), on=in_file, how="left")
        .select("segment", "ends_its_hour", is_second_pass=pl.col("is_second_pass") | pl.col("is_rotated"))
    )
    return segments.join(marked, on="segment", how="left", maintain_order="left").with_columns(
        pl.col("is_second_pass", "ends_its_hour").fill_null(False)
    )


def _rotated_into_second_pass(hours: pl.DataFrame) -> pl.DataFrame:
    """The files that begin where another ends in the second pass, or an hour before it ends in the first."""
    pause = pl.col("first_at") - pl.col("last_at_before")
    pairs = (
        hours.filter("is_first", ~pl.col("steps_back"))
        .join(hours.filter("is_last"), on=[*_NIGHT, "hour"], suffix="_before")
        .filter(pl.col("source") != pl.col("source_before"))
    )
    is_older = (
        ~pl.col("is_first_before") | ~pl.col("is_last") | (pl.col("file_date_us_before") < pl.col("file_date_us"))
    )
    follows = pause.is_between(-MINUTE_US, _PAUSE_US)
    found = pairs.filter((follows & pl.col("ends_in_second_pass_before")) | (is_older & (pause < _PAUSE_US - HOUR_US)))
    found = found.select(*_NIGHT, "source").unique()
    while True:
        following = pairs.filter(follows).join(found.rename({"source": "source_before"}), on=[*_NIGHT, "source_before"])
        more = pl.concat([found, following.select(found.columns)]).unique()
        if more.height == found.height:
            return found
        found = more
