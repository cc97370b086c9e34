"""Replica-hours and money. The definitions are the macros of sql/macros.sql, which users can query too."""

import math
from dataclasses import astuple, dataclass
from zoneinfo import ZoneInfo

import duckdb
import polars as pl

from llmortem.plan.forecast import Range
from llmortem.plan.headroom import Headroom
from llmortem.plan.history import History
from llmortem.plan.selection import rows
from llmortem.settings import Prices


@dataclass(frozen=True)
class Replicas:
    replica_hours: float
    idle_replica_hours: float
    unneeded_replica_hours: float | None
    needed_by_hour: dict[int, Range]
    """For each hour of the day, the fewest that would have met the objectives on its busiest day."""


@dataclass(frozen=True)
class CallerCost:
    caller: str
    load_ratio: float
    cost: float | None


@dataclass(frozen=True)
class Cost:
    """Null where the GPUs of a replica are unknown."""

    gpu_hours: float | None
    cost: float | None
    cost_per_million_tokens: float | None
    cost_per_million_output_tokens: float | None
    callers: list[CallerCost]


def replicas_of(
    connection: duckdb.DuckDBPyConnection, history: History, prompt_weight: float, headroom: Headroom, zone: ZoneInfo
) -> Replicas | None:
    """None where no server's own data shows when it ran."""
    most, low, high = (traffic or 0 for traffic in astuple(headroom.traffic))
    hours = rows(
        connection, "hours", **_period(history), prompt_weight=prompt_weight, replica_load=headroom.replica_load
    )
    if hours.is_empty():
        return None
    hour = pl.col("hour_at").dt.convert_time_zone(zone.key).dt.hour()
    busiest = (
        hours.drop_nulls("needed_replicas").group_by(hour).agg(pl.max("needed_replicas", "peak_load").fill_null(0))
    )

    def needed_if(traffic: float, load: float) -> int | None:
        return max(math.ceil(load / headroom.replica_load * most / traffic), 1) if traffic else None

    needed = {
        at: Range(value, needed_if(high, load), needed_if(low, load)) for at, value, load in sorted(busiest.rows())
    }
    total, idle, unneeded = hours.select(pl.sum("replica_hours", "idle_replica_hours", "unneeded_replica_hours")).row(0)
    return Replicas(total, idle, unneeded if most else None, needed)


def cost_of(
    connection: duckdb.DuckDBPyConnection, history: History, prompt_weight: float, prices: Prices
) -> Cost | None:
    """None without a price."""
    price = prices.gpu_hour_by_deployment.get(history.deployment, prices.gpu_hour)
    if price is None:
        return None
    asked = _period(history) | {"price": price, "gpus": prices.gpus_by_deployment.get(history.deployment)}
    costs = rows(connection, "costs", **asked)
    callers = rows(connection, "callers", **asked, prompt_weight=prompt_weight)
    figures = costs.row(0, named=True) if costs.height else dict.fromkeys(costs.columns)
    return Cost(**figures, callers=[CallerCost(**row) for row in callers.iter_rows(named=True)])


def _period(history: History) -> dict[str, object]:
    return {"deployment": history.deployment, "since": history.since, "until": history.until}
