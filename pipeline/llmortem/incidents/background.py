"""Tells a low, steady rate of failures in heavy traffic from a burst, and from a rate that began or ended.

Failures are placed by their position among the server's requests, so quiet hours and busy ones weigh alike. A burst
is a stretch that is far likelier at a raised rate than at the steady one. Each day is judged with its neighbours.
"""

import math
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from llmortem.catalog import CAUSES
from llmortem.settings import Thresholds

Positions = NDArray[np.int64]
Flags = NDArray[np.bool_]
_LOWEST_RATE = 0.002
_BURST_FACTOR, _LOWEST_BURST_RATE = 5, 0.1
# Every failure is a chance for a false burst, so the bar (a natural logarithm of odds) rises with their number.
# It rises a little faster than that, since heavy traffic is watched every day and on many servers.
_CAUTION, _TRIES_EXPONENT = 9, 1.4
# A few loops among hundreds of requests are an incident. In ten times the traffic a low, steady rate is normal.
_BULK_FACTOR = 10
_COUNTED_IN_LOGS = ["refusal", "http_refusal", "http_error", "logged_error"]
_LANE = ("origin", "lane")


class Rise(NamedTuple):
    """What makes a rate under `background_max_rate` an incident all the same."""

    quiet_share: float
    """The least share of the traffic, in one stretch, that ran at a fifth of the rate or less."""
    lowest_rate: float
    """A raised rate under this is too low to act on."""


RISE = Rise(0.05, 0.005)
# Callers' own mistakes come and go with the callers, and one caller's batch job may be a long clean stretch.
_ROUTINE_RISE = Rise(0.15, 0.01)


def with_positions(findings: pl.DataFrame, traffic: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Turn each `position` in its day into one across the days. Also returns each day's `offset` and `total`.

    Positions count within a lane: a server's access lines, its requests, or the answers of a data set.
    """

    def lane(is_logged: pl.Expr) -> pl.Expr:
        of_request = pl.when(pl.col("is_served").fill_null(True)).then(pl.lit("request")).otherwise(pl.lit("text"))
        return pl.when(is_logged).then(pl.lit("log")).otherwise(of_request)

    days = (
        traffic.filter(pl.col("symptom") != "answers")
        .group_by("day", origin="place", lane=lane(pl.col("symptom") == "access"))
        .agg(total=pl.col("weight").sum().cast(pl.Int64))
        .sort("day")
        .with_columns(offset=(pl.col("total").cum_sum() - pl.col("total")).over(_LANE))
    )
    is_counted = pl.col("scope").is_in(["request", "event"])
    findings = findings.with_columns(origin="place", lane=pl.when(is_counted).then(lane(pl.col("scope") == "event")))
    findings = findings.join(days.drop("total"), on=[*_LANE, "day"], how="left", maintain_order="left")
    return findings.with_columns(position=pl.col("position").fill_null(0) + pl.col("offset")).drop("offset"), days


def mark_background(findings: pl.DataFrame, days: pl.DataFrame, thresholds: Thresholds) -> pl.DataFrame:
    """Add `is_background`."""
    is_counted = (pl.col("scope") == "request") | pl.col("symptom").is_in(_COUNTED_IN_LOGS)
    is_counted &= ~pl.col("is_claimed") & pl.col("position").is_not_null()
    # Real callers always send a few bad requests. A benchmark's are all meant to be served.
    is_counted &= pl.col("symptom") != "refused_in_benchmark"
    # Among many thousands of answers a few will always look suspect, whatever the cause that they suggest.
    ordinary = [cause.id for cause in CAUSES.values() if cause.background != "never"]
    may_be_steady = pl.col("cause").is_in(ordinary) | (pl.col("confidence") == "suspected")
    steady: list[Positions] = [np.empty(0, np.int64)]
    lanes = days.select(*_LANE, "day", "offset", "total").rows_by_key(_LANE)
    candidates = findings.filter(is_counted).select("id", *_LANE, "cause", "day", "position", "weight").sort("position")
    for (origin, lane, cause), failures in candidates.partition_by(*_LANE, "cause", as_dict=True).items():
        repeats = failures["weight"].cast(pl.Int64).clip(1, 1000).to_numpy()
        ids, positions, on_day = (np.repeat(failures[name].to_numpy(), repeats) for name in ("id", "position", "day"))
        is_routine = CAUSES[str(cause)].background == "routine"
        for day in np.unique(on_day).tolist():
            around = [(offset, total) for other, offset, total in lanes[origin, lane] if abs(other - day) <= 1]
            total, near = sum(total for _, total in around), np.abs(on_day - day) <= 1
            if total >= thresholds.background_min_requests * (1 if is_routine else _BULK_FACTOR):
                places = positions[near] - around[0][0]
                is_raised = find_bursts(places, total, thresholds.background_max_rate)
                is_raised[~is_raised] = find_raised_rates(
                    places[~is_raised], total, _ROUTINE_RISE if is_routine else RISE
                )
                steady.append(ids[near][~is_raised & (on_day[near] == day)])
    is_steady = pl.col("id").is_in(pl.Series(np.concatenate(steady)).implode())
    return findings.with_columns(is_background=(is_steady & may_be_steady).fill_null(False))


def find_raised_rates(positions: Positions, total: int, rise: Rise) -> Flags:
    """Which of these sorted failures came at several times the rate that a good part of the traffic ran at."""
    count, none = len(positions), np.zeros(len(positions), bool)
    if not count:
        return none
    # The quietest stretch lies between two of these edges, where failures fall furthest behind half their mean rate.
    edges = np.concatenate([[0], positions, [total]])
    behind = edges * (count / total / 2) - np.arange(count + 2)
    last = int(np.argmax(behind - np.minimum.accumulate(behind)))
    first = int(np.argmin(behind[: last + 1]))
    quiet_requests, quiet_failures = int(edges[last] - edges[first]), max(last - first - 1, 0)
    if not rise.quiet_share * total <= quiet_requests < total:
        return none
    quiet_rate = (quiet_failures + 1) / quiet_requests
    rate = min((count - quiet_failures) / (total - quiet_requests), 0.5)
    # The stretch was picked for being quiet, so its true rate is likely higher than it shows.
    if rate < _BURST_FACTOR * (quiet_rate + 2 * math.sqrt(quiet_failures) / quiet_requests):
        return none
    # The odds for two rates against one. Any of the failures could have been the edge, so the bar rises with them.
    parts = ((quiet_failures, quiet_requests), (count - quiet_failures, total - quiet_requests))
    evidence = sum(failed * math.log(failed / requests * total / count) for failed, requests in parts if failed)
    if evidence < _CAUTION + math.log(count):
        return none
    is_raised = none.copy()
    for start, end in _stretches(positions, quiet_rate, rate, _CAUTION):
        is_raised[start : end + 1] = end - start >= rise.lowest_rate * (positions[end] - positions[start])
    return is_raised


def find_bursts(positions: Positions, total: int, max_rate: float) -> Flags:
    """Which of these sorted failures, among `total` requests, lie in a burst. All do if the rest are too many."""

    def outside(in_burst: Flags) -> tuple[int, int]:
        covered = sum(positions[last] - positions[first] + 1 for first, last in _runs(in_burst))
        return int((~in_burst).sum()), max(total - int(covered), 1)

    # The steady rate is measured away from anything that might be a burst.
    steady, traffic = outside(_bursts_over(positions, max_rate, total, _CAUTION / 4))
    in_burst = _bursts_over(positions, min(max((steady + 1) / traffic, _LOWEST_RATE), max_rate), total, _CAUTION)
    steady, traffic = outside(in_burst)
    return np.ones(len(positions), bool) if steady > max_rate * traffic else in_burst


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
