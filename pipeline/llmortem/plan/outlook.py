"""The part of a plan that the weekly report shows: headroom, and how speed falls with load."""

from dataclasses import dataclass

import polars as pl

from llmortem.measures.definitions import TOKEN_TIME, TTFT
from llmortem.plan.headroom import NEAR_STRIDE, PEAK_S, BusiestHour, Headroom, Objective, objectives_of
from llmortem.plan.history import History
from llmortem.plan.planner import forecaster_of
from llmortem.settings import Objectives

# Every run writes a report, so this replays fewer requests than `plan` does.
_MOST_REQUESTS = 4000
_SHARES_OF_THE_LIMIT = (0.1, 0.4, 0.7, 0.9, 1, NEAR_STRIDE)


@dataclass(frozen=True)
class Speed:
    """Means over an hour."""

    load: float
    """On one replica in the hour's busiest five minutes. See `replica_hours` in sql/macros.sql."""
    ttft_s: float | None
    token_time_s: float | None


@dataclass(frozen=True)
class Outlook:
    objectives: list[Objective]
    headroom: Headroom
    predicted: list[Speed]
    """The busiest hour under more or less traffic."""
    observed: list[Speed]


def outlook_of(history: History, given: Objectives) -> Outlook | None:
    """None without a few minutes of traffic."""
    if (forecaster := forecaster_of(history, _MOST_REQUESTS)) is None:
        return None
    objectives = objectives_of(forecaster, given)
    hour = BusiestHour(forecaster, objectives)
    headroom = hour.headroom()
    at = pl.col("started_at").dt
    load = (pl.col("load") / pl.col("replicas")).sum().over(at.truncate(f"{PEAK_S}s")) / PEAK_S
    hours = (
        forecaster.period.steps.with_columns(load=load)
        .group_by(hour_at=at.truncate("1h"), maintain_order=True)
        .agg(pl.max("load"), ttft_s=TTFT.value, token_time_s=TOKEN_TIME.value)
    )
    most, predicted = headroom.traffic.value or 0, []
    for share in _SHARES_OF_THE_LIMIT if most else ():
        if played := hour.play(share * most):
            ttft_s = played.mean(played.ttft_s) if forecaster.observed.ttft_s else None
            predicted.append(Speed(share * headroom.replica_load, ttft_s, played.token_time_s))
    return Outlook(objectives, headroom, predicted, [Speed(*row) for row in hours.drop("hour_at").rows()])
