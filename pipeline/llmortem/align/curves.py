"""Load and traffic by the minute, which is how two sources are compared without reading their rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

MINUTE_US = 60_000_000
HOUR_US = 60 * MINUTE_US
DAY_US = 24 * HOUR_US


@dataclass(frozen=True)
class Curve:
    """One value for each minute that has data."""

    minutes: np.ndarray[Any, Any]
    values: np.ndarray[Any, Any]

    @classmethod
    def of(cls, segments: pl.DataFrame, name: str, shift: str) -> "Curve":
        """`load` is averaged where segments share a minute, and `traffic` is added up."""
        return cls.by(segments.with_columns(key=0), "key", name, shift).get(0, NO_CURVE)

    @classmethod
    def by(cls, segments: pl.DataFrame, key: str, name: str, shift: str) -> dict[Any, "Curve"]:
        """The curve of each value of `key` that has one. One query for all costs little more than one for each."""
        dated = segments.filter(pl.col(name).is_not_null() & (pl.col("clock") != "undated"))
        if dated.is_empty():
            return {}
        start, value = (pl.col("hour") + pl.col(shift)) // MINUTE_US, pl.col("value")
        first, last = ((pl.col(edge) + pl.col(shift)) // MINUTE_US for edge in ("first_at", "last_at"))
        points = (
            dated.select(key, first=first, last=last, minute=pl.int_ranges(start, start + 60), value=name)
            .explode("minute", "value")
            .filter(value.is_not_nan(), pl.col("minute").is_between("first", "last"))
            .group_by(key, "minute")
            .agg(value.mean() if name == "load" else value.sum())
            .sort(key, "minute")
        )
        minutes, values = points["minute"].to_numpy(), points["value"].to_numpy()
        return {
            group: cls(minutes[at : at + length], values[at : at + length])
            for group, at, length in slices(points, key).iter_rows()
        }

    def shared_values(self, other: "Curve", lag_minutes: int = 0) -> tuple[np.ndarray[Any, Any], np.ndarray[Any, Any]]:
        """Both curves' values in the minutes that they share, once this one is moved back by the lag."""
        if not len(other.minutes):
            return other.values, other.values
        wanted = self.minutes - lag_minutes
        at = np.minimum(np.searchsorted(other.minutes, wanted), len(other.minutes) - 1)
        shared = other.minutes[at] == wanted
        return self.values[shared], other.values[at[shared]]

    def correlation(self, other: "Curve", lag_minutes: int = 0) -> float:
        """The correlation of the two; 0 where they share too little, or either is flat."""
        values, others = self.shared_values(other, lag_minutes)
        if (
            len(values) < max(4, min(len(self.minutes), len(other.minutes), 240) / 2)
            or not values.std()
            or not others.std()
        ):
            return 0.0
        return float(np.corrcoef(values, others)[0, 1])


NO_CURVE = Curve(np.empty(0, np.int64), np.empty(0))


def slices(rows: pl.DataFrame, key: str) -> pl.DataFrame:
    """Where each value of a sorted column starts, and its number of rows."""
    return rows.with_row_index().group_by(key).agg(pl.col("index").min(), pl.len())
