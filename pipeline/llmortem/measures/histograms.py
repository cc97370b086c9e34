"""Quantiles and shares from rows of the `histograms` table.

Each function takes the rows of one measure, from any steps, servers and sources: only `lower`, `upper` and `count` are
read, and buckets may overlap. Values are taken to lie evenly within a bucket, as PromQL takes them.
"""

from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray


class Estimate(NamedTuple):
    """A figure, and the bounds that hold wherever in their buckets the values lie."""

    value: float
    low: float
    high: float
    """Infinite for a quantile in the bucket without an upper bound. `value` is then that bucket's lower bound."""


class _Buckets(NamedTuple):
    lower: NDArray[np.float64]
    upper: NDArray[np.float64]
    shares: NDArray[np.float64]


def quantile(rows: pl.DataFrame, share: float) -> Estimate | None:
    """The value that this share of the count does not exceed. None if nothing was counted."""
    buckets = _summed(rows)
    if buckets is None:
        return None
    values, low, high = quantiles(buckets.shares[None], buckets.lower, buckets.upper, share)
    return Estimate(float(values[0]), low, high)


def quantiles(
    counts: NDArray[np.float64], lower: NDArray[np.float64], upper: NDArray[np.float64], share: float
) -> tuple[NDArray[np.float64], float, float]:
    """The quantile of each row of counts in these buckets, or NaN for an empty row, and the first row's bounds."""
    totals = counts.sum(axis=1, keepdims=True)
    shares = counts / np.where(totals > 0, totals, np.nan)
    low, high = (_first_to_reach(edges, shares[0], share) for edges in (lower, upper))
    edges = np.unique(np.concatenate([lower, upper[np.isfinite(upper)]]))
    values = []
    for reached in np.einsum("rb,eb->re", shares, _parts_up_to(_Buckets(lower, upper, shares[0]), edges)):
        index = int(np.searchsorted(reached, share - 1e-12))
        around = slice(max(index - 1, 0), index + 1)
        values.append(np.interp(share, reached[around], edges[around]) if np.isfinite(reached[-1]) else np.nan)
    return np.array(values), low, high


def share_above(rows: pl.DataFrame, limit: float) -> Estimate | None:
    """The share of the count that exceeds the limit. None if nothing was counted."""
    buckets = _summed(rows)
    if buckets is None:
        return None
    above = 1 - _parts_up_to(buckets, np.array([limit]))[0]
    shares = buckets.shares
    return Estimate(
        *(float(part.sum()) for part in (shares * above, shares[buckets.lower >= limit], shares[above > 0]))
    )


def _summed(rows: pl.DataFrame) -> _Buckets | None:
    bounds = pl.col("lower").cast(pl.Float64), pl.col("upper").cast(pl.Float64).fill_null(np.inf)
    summed = rows.filter(pl.col("count") > 0).group_by(*bounds).agg(pl.col("count").sum()).sort("lower", "upper")
    if summed.is_empty():
        return None
    lower, upper, counts = (column.to_numpy() for column in summed)
    return _Buckets(lower, upper, counts / counts.sum())


def _parts_up_to(buckets: _Buckets, limits: NDArray[np.float64]) -> NDArray[np.float64]:
    """For each limit and bucket, the part of the bucket that does not exceed the limit."""
    within = (limits[:, None] - buckets.lower) / np.maximum(buckets.upper - buckets.lower, 1e-12)
    return np.where(limits[:, None] >= buckets.upper, 1, np.clip(within, 0, 1))


def _first_to_reach(edges: NDArray[np.float64], shares: NDArray[np.float64], share: float) -> float:
    order = np.argsort(edges)
    index = int(np.searchsorted(shares[order].cumsum(), share - 1e-12))
    return float(edges[order][min(index, len(edges) - 1)])
