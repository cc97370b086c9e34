"""The year of times that were written without one."""

import calendar
from datetime import datetime, timedelta
from fnmatch import fnmatch

import numpy as np
import polars as pl

from llmortem.align.streams import DAY_US
from llmortem.instants import EPOCH, STAND_IN_YEAR, micros
from llmortem.settings import Server, Settings

# A zone is at most a day away, and a trace may begin a day after the start-up log.
_NEAR_US = 2 * DAY_US


def setting_for(settings: Settings, path: str, *names: str | None) -> Server | None:
    """The [[servers]] entry that names a file, or a pod, instance or service in it."""

    def matches(pattern: str) -> bool:
        return (
            fnmatch(path, pattern)
            or fnmatch(path, f"*/{pattern}")
            or any(fnmatch(name, pattern) for name in names if name)
        )

    return next((server for server in settings.servers if any(map(matches, server.match))), None)


def in_year(stand_in_us: int, first_year: int) -> int | None:
    """A staged time, for a log that begins in `first_year`. None for a 29 February that the year lacks."""
    moment = EPOCH + timedelta(microseconds=stand_in_us)
    year = first_year + (moment.year - STAND_IN_YEAR) // 4
    if (moment.month, moment.day) == (2, 29) and not calendar.isleap(year):
        return None
    return micros(moment.replace(year=year))


def assign_years(segments: pl.DataFrame, settings: Settings) -> pl.DataFrame:
    """Add `year_shift` and `year_basis`."""
    dated = segments.filter(pl.col("clock").is_in(["utc", "local"]))
    rows = []
    for log in segments.filter(pl.col("clock") == "yearless").partition_by("source", "origin"):
        first, hours = log.row(0, named=True), log["hour"].to_list()
        near = dated.filter((pl.col("home") == first["home"]) | (pl.col("root") == first["root"]))
        server = setting_for(settings, first["path"], first["origin"])
        year, basis = _first_year(
            sorted(set(hours)), first["file_date_us"], near["hour"].unique().sort(), server.year if server else None
        )
        rows += [
            (id_, (in_year(hour, year) or hour) - hour, basis) for id_, hour in zip(log["segment"], hours, strict=True)
        ]
    found = pl.DataFrame(
        rows, schema={"segment": pl.Int64, "year_shift": pl.Int64, "year_basis": pl.String}, orient="row"
    )
    unshifted = pl.when(pl.col("clock") == "undated").then(pl.lit("file_date")).otherwise(pl.lit("written"))
    return segments.join(found, on="segment", how="left", maintain_order="left").with_columns(
        pl.col("year_shift").fill_null(0), pl.col("year_basis").fill_null(unshifted)
    )


def _first_year(hours: list[int], file_date_us: int, dated_hours: pl.Series, setting: int | None) -> tuple[int, str]:
    def placed(year: int) -> list[int] | None:
        moved = [in_year(hour, year) for hour in hours]
        return None if None in moved else [hour for hour in moved if hour is not None]

    def year_of(moment_us: int) -> int:
        moment: datetime = EPOCH + timedelta(microseconds=moment_us)
        return moment.year

    if setting and placed(setting):
        return setting, "setting"
    others = dated_hours.to_numpy()
    for year in sorted(
        {year_of(hour) + step for hour in others[:: max(len(others) // 200, 1)].tolist() for step in (-1, 0, 1)},
        reverse=True,
    ):
        if moved := placed(year):
            at = np.searchsorted(others, moved[0] - _NEAR_US)
            if at < len(others) and others[at] <= moved[-1] + _NEAR_US:
                return year, "other_sources"
    # An archive may stamp its members 1970, which says nothing.
    latest = max(file_date_us, micros(datetime(2023, 6, 1))) + DAY_US
    years = range(year_of(latest), year_of(latest) - 40, -1)
    return next((year for year in years if (moved := placed(year)) and moved[-1] <= latest), STAND_IN_YEAR), "file_date"
