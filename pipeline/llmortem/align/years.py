"""The year of times that were written without one."""

import calendar
import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from fnmatch import fnmatch
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from llmortem.align.curves import DAY_US, HOUR_US
from llmortem.settings import Server, Settings
from llmortem.text.origins import Origin, read_origin
from llmortem.times.instants import EPOCH, STAND_IN_YEAR, micros

# A zone is at most a day away, and a trace may begin a day after the start-up log.
_NEAR_US = 2 * DAY_US
_ZONE_US, _TOGETHER_US = 14 * HOUR_US, 30 * DAY_US
_DATE = re.compile(r"(?<!\d)(20\d\d)[-_./]?([01]\d)[-_./]?([0-3]\d)")


def setting_for(settings: Settings, path: str, who: Origin, address: str | None = None) -> Server | None:
    """The [[servers]] entry that names a file, or a pod, instance or service in it."""
    if not settings.servers:
        return None
    name = "/".join(filter(None, (who.name, who.replica)))
    scoped = ("/".join(filter(None, (*scope, name))) for scope in ((who.namespace,), (who.cluster, who.namespace)))
    names = (who.name, name, *scoped, address)

    def matches(pattern: str) -> bool:
        return (
            fnmatch(path, pattern)
            or fnmatch(path, f"*/{pattern}")
            or any(fnmatch(name, pattern) for name in names if name)
        )

    return next((server for server in settings.servers if any(map(matches, server.match))), None)


@lru_cache(maxsize=16_384)
def in_year(stand_in_us: int, first_year: int) -> int | None:
    """A staged time, for a log that begins in `first_year`. None for a 29 February that the year lacks."""
    moment = EPOCH + timedelta(microseconds=stand_in_us)
    year = first_year + (moment.year - STAND_IN_YEAR) // 4
    if (moment.month, moment.day) == (2, 29) and not calendar.isleap(year):
        return None
    return micros(moment.replace(year=year))


class _Dated(NamedTuple):
    """The hours that dated sources cover, in order, each with its file's date."""

    hours: np.ndarray[Any, Any]
    file_dates: np.ndarray[Any, Any]


class _Log(NamedTuple):
    path: str
    hours: list[int]
    """Its first, those on a 29 February, and its last."""
    file_date_us: int
    earlier_year: int | None
    """The year in which it began when it was last placed."""

    def span_in(self, year: int) -> tuple[int, int] | None:
        """Its first and last hour if it began in that year; None if it has a 29 February that would not exist."""
        moved = [in_year(hour, year) for hour in self.hours]
        return None if None in moved else (moved[0] or 0, moved[-1] or 0)

    def year_holding(self, moment_us: int, slack_us: int) -> int | None:
        """The first year that puts this moment inside the log, and none of the log in the future."""
        latest, soon = _year_of(moment_us) + 1, max(moment_us, micros(datetime.now(UTC))) + _NEAR_US
        for year in range(latest, latest - 3 - (_year_of(self.hours[-1]) - STAND_IN_YEAR) // 4, -1):
            span = self.span_in(year)
            if span and span[0] - slack_us <= moment_us <= span[1] + HOUR_US + slack_us and span[1] <= soon:
                return year
        return None


def assign_years(segments: pl.DataFrame, before: pl.DataFrame, settings: Settings) -> pl.DataFrame:
    """Add `year_shift` and `year_basis`. `before` is the last placements."""
    is_kept = (pl.col("is_settled") & ~pl.col("is_new")).all().over("source", "origin")
    yearless = segments.filter(pl.col("clock") == "yearless").with_columns(is_kept=is_kept)
    dated = segments.select("clock", "home", "root", "hour", "file_date_us")
    dated = dated.filter(pl.col("clock").is_in(["utc", "local"])).sort("hour")
    near = {
        (key, folder): _Dated(rows["hour"].to_numpy(), rows["file_date_us"].to_numpy())
        for key in ("home", "root")
        for (folder,), rows in dated.select(key, "hour", "file_date_us").partition_by(key, as_dict=True).items()
    }
    earlier_years = dict(before.group_by("source").agg(pl.col("first_at").min().dt.year()).iter_rows())
    hour, moment = pl.col("hour"), pl.col("hour").cast(pl.Datetime("us"))
    is_leap_day = (moment.dt.month() == 2) & (moment.dt.day() == 29)
    telling = hour.filter((hour == hour.min()) | (hour == hour.max()) | is_leap_day).unique().sort()
    logs = (
        yearless.filter(~pl.col("is_kept"))
        .group_by("source", "origin")
        .agg("segment", "hour", pl.col("path", "home", "root", "file_date_us").first(), telling=telling)
    )
    rows = []
    for row in logs.iter_rows(named=True):
        log = _Log(row["path"], row["telling"], row["file_date_us"], earlier_years.get(row["source"]))
        others = [near[key, row[key]] for key in ("home", "root") if (key, row[key]) in near]
        server = setting_for(settings, log.path, read_origin(row["origin"]))
        if server and server.year and log.span_in(server.year):
            year, basis = server.year, "setting"
        else:
            year, basis = _first_year(log, others)
        shifts = [(in_year(at, year) or at) - at for at in row["hour"]]
        rows += [(segment, shift, basis) for segment, shift in zip(row["segment"], shifts, strict=True)]
    found = pl.DataFrame(
        rows, schema={"segment": pl.Int64, "year_shift": pl.Int64, "year_basis": pl.String}, orient="row"
    )
    kept = yearless.filter("is_kept").select("segment", year_shift="was_year_shift", year_basis="was_year_basis")
    found = pl.concat([found, kept])
    unshifted = pl.when(pl.col("clock") == "undated").then(pl.lit("file_date")).otherwise(pl.lit("written"))
    return segments.join(found, on="segment", how="left", maintain_order="left").with_columns(
        pl.col("year_shift").fill_null(0), pl.col("year_basis").fill_null(unshifted)
    )


def _year_of(moment_us: int) -> int:
    return (EPOCH + timedelta(microseconds=moment_us)).year


def _first_year(log: _Log, others: list[_Dated]) -> tuple[int, str]:
    """A lake that is over a year old has data on a log's days in several years, so that alone does not settle it."""
    # A file date that falls on the log's own days is when it was written, and not when it was copied.
    written_year = log.year_holding(log.file_date_us, _ZONE_US)
    shared = _years_shared(log, others, only_saved_together=written_year is not None)
    if named_year := _year_in_name(log):
        return named_year, "other_sources" if named_year in shared else "file_name"
    if written_year:
        shared = [year for year in shared if year <= written_year]
    # An archive may stamp its members 1970, which says nothing.
    latest = max(log.file_date_us, micros(datetime(2023, 6, 1))) + DAY_US

    def is_by_file_date(year: int) -> bool:
        return (span := log.span_in(year)) is not None and span[0] <= latest

    if shared:
        return max(shared, key=lambda year: (is_by_file_date(year), year == log.earlier_year, year)), "other_sources"
    years = range(_year_of(latest), _year_of(latest) - 40, -1)
    ended_before = (year for year in years if (span := log.span_in(year)) and span[1] <= latest)
    # A file's date is frozen when it is first read, so a log that has grown since runs past it.
    return written_year or next(ended_before, STAND_IN_YEAR), "file_date"


def _year_in_name(log: _Log) -> int | None:
    """From a date in the log's path, such as server-20250901.log, if that is one of its days."""
    for date in reversed(_DATE.findall(log.path)):
        with suppress(ValueError):
            if year := log.year_holding(micros(datetime.fromisoformat("".join(date))), _NEAR_US):
                return year
    return None


def _years_shared(log: _Log, others: list[_Dated], *, only_saved_together: bool) -> list[int]:
    """The years in which a dated source nearby has data on the log's days."""
    years = set()
    for hours, file_dates in others:
        for year in range(_year_of(int(hours[0])) - 1, _year_of(int(hours[-1])) + 2):
            if span := log.span_in(year):
                begin, end = np.searchsorted(hours, [span[0] - _NEAR_US, span[1] + _NEAR_US + 1])
                saved_apart = np.abs(file_dates[begin:end] - log.file_date_us)
                is_its_time = span[0] - _ZONE_US <= log.file_date_us <= span[1] + HOUR_US + _ZONE_US
                if begin < end and (is_its_time or not only_saved_together or saved_apart.min() <= _TOGETHER_US):
                    years.add(year)
    return sorted(years)
