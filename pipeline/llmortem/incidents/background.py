"""Tells a steady trickle of failures in heavy traffic from a burst.

Failures are placed by their position among the server's requests, so quiet hours and busy ones weigh alike. A burst
is a stretch that is far likelier at a raised rate than at the trickle's own. Each day is judged with its neighbours.
"""

import math
from typing import Any

import numpy as np
import polars as pl

from llmortem.catalog import CAUSES
from llmortem.settings import Thresholds

Positions = np.ndarray[Any, np.dtype[np.int64]]
Flags = np.ndarray[Any, np.dtype[np.bool_]]
_LOWEST_RATE = 0.002
_BURST_FACTOR, _LOWEST_BURST_RATE = 5, 0.1
# Every failure is a chance for a false burst, so the bar (a natural logarithm of odds) rises with their number.
# It rises a little faster than that, since heavy traffic is watched every day and on many servers.
_CAUTION, _TRIES_EXPONENT = 9, 1.4
# A few loops among hundreds of requests are an incident. In ten times the traffic a low, steady rate is normal.
_BULK_FACTOR = 10
_COUNTED_IN_LOGS = ["refusal", "http_refusal", "http_error", "logged_error"]


def with_positions(findings: pl.DataFrame, traffic: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Turn each `position` in its day into one in the whole lake. Also returns each day's `offset` and `total`."""
    stream = pl.when(pl.col("symptom") == "access").then(pl.lit("event")).otherwise(pl.lit("request"))
    days = (
        traffic.filter(pl.col("symptom") != "answers")
        .group_by("day", origin="place", scope=stream)
        .agg(total=pl.col("weight").sum().cast(pl.Int64))
        .sort("day")
        .with_columns(offset=(pl.col("total").cum_sum() - pl.col("total")).over("origin", "scope"))
    )
    findings = findings.with_columns(origin="place").join(days.drop("total"), on=["origin", "scope", "day"], how="left")
    return findings.with_columns(position=pl.col("position").fill_null(0) + pl.col("offset")).drop("offset"), days


def mark_background(findings: pl.DataFrame, days: pl.DataFrame, thresholds: Thresholds) -> pl.DataFrame:
    """Add `is_background`."""
    is_counted = (pl.col("scope") == "request") | pl.col("symptom").is_in(_COUNTED_IN_LOGS)
    is_counted &= ~pl.col("is_claimed") & pl.col("position").is_not_null()
    # Real callers always send a few bad requests. A benchmark's are all meant to be served.
    is_counted &= pl.col("symptom") != "refused_in_benchmark"
    # Among many thousands of answers a few will always look suspect, whatever the cause that they suggest.
    ordinary = [cause.id for cause in CAUSES.values() if cause.background != "never"]
    may_trickle = pl.col("cause").is_in(ordinary) | (pl.col("confidence") == "suspected")
    quiet: list[Positions] = [np.empty(0, np.int64)]
    lanes = days.partition_by("origin", "scope", as_dict=True)
    candidates = (
        findings.filter(is_counted)
        .select("id", "origin", "scope", "cause", "day", "position", "weight")
        .sort("position")
    )
    for (origin, scope, cause), failures in candidates.partition_by("origin", "scope", "cause", as_dict=True).items():
        repeats = failures["weight"].cast(pl.Int64).clip(1, 1000).to_numpy()
        ids, positions, on_day = (np.repeat(failures[name].to_numpy(), repeats) for name in ("id", "position", "day"))
        lane, is_routine = lanes[origin, scope], CAUSES[str(cause)].background == "routine"
        totals = dict(lane.select("day", "total").iter_rows())
        for day in np.unique(on_day).tolist():
            total = sum(totals.get(other, 0) for other in (day - 1, day, day + 1))
            near = np.abs(on_day - day) <= 1
            if total >= thresholds.background_min_requests * (1 if is_routine else _BULK_FACTOR):
                is_burst = find_bursts(positions[near], total, thresholds.background_max_rate)
                quiet.append(ids[near][~is_burst & (on_day[near] == day)])
    is_quiet = pl.col("id").is_in(pl.Series(np.concatenate(quiet)).implode())
    return findings.with_columns(is_background=(is_quiet & may_trickle).fill_null(False))


def find_bursts(positions: Positions, total: int, max_rate: float) -> Flags:
    """Which of these sorted failures, among `total` requests, are no part of a steady trickle."""

    def outside(in_burst: Flags) -> tuple[int, int]:
        covered = sum(positions[last] - positions[first] + 1 for first, last in _runs(in_burst))
        return int((~in_burst).sum()), max(total - int(covered), 1)

    # The trickle's rate is measured away from anything that might be a burst.
    steady, traffic = outside(_bursts_over(positions, max_rate, total, _CAUTION / 4))
    in_burst = _bursts_over(positions, min(max((steady + 1) / traffic, _LOWEST_RATE), max_rate), total, _CAUTION)
    steady, traffic = outside(in_burst)
    is_too_high = steady - math.sqrt(steady) > max_rate * traffic
    return np.ones(len(positions), bool) if is_too_high else in_burst


def _runs(flags: Flags) -> list[tuple[int, int]]:
    edges = np.flatnonzero(np.diff(np.concatenate([[0], flags, [0]])))
    return list(zip(edges[::2].tolist(), (edges[1::2] - 1).tolist(), strict=True))


def _bursts_over(positions: Positions, rate: float, total: int, caution: float) -> Flags:
    bar = _TRIES_EXPONENT * math.log(max(rate * total, 1)) + caution
    raised = min(max(_BURST_FACTOR * rate, _LOWEST_BURST_RATE), (1 + rate) / 2)
    in_burst = np.zeros(len(positions), bool)
    for first, last in _stretches(positions, rate, raised, bar):
        # The burst's own rate draws its edges more sharply, and leaves out a stray failure just before or after it.
        inside = positions[first : last + 1]
        seen = min(max(len(inside) / (inside[-1] - inside[0] + 1), raised), max(0.8, raised))
        inner = _stretches(inside, rate, seen, bar / 2) or [(0, last - first)]
        in_burst[first + inner[0][0] : first + inner[-1][1] + 1] = True
    return in_burst


def _stretches(positions: Positions, rate: float, raised: float, bar: float) -> list[tuple[int, int]]:
    """The first and last failure of each stretch whose log-likelihood ratio passes the bar."""
    if not len(positions) or rate >= 1:
        return []
    gain, loss = math.log(raised / rate), math.log((1 - rate) / (1 - raised))
    costs = np.maximum(np.diff(positions, prepend=positions[0]) - 1, 0) * loss
    level = np.cumsum(gain - costs)
    if (level - np.minimum.accumulate(level - gain)).max() < bar:
        return []
    found, first, best, score, peak = [], 0, 0, 0.0, 0.0
    for n, cost in enumerate([*costs.tolist(), math.inf]):
        score -= cost
        if score < 0 or score < peak - bar:
            if peak >= bar:
                found.append((first, best))
            first, score, peak = n, 0.0, 0.0
        score += gain
        if score > peak:
            best, peak = n, score
    return found
