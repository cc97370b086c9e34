"""Whether a deployment's data could have shown a slowdown, for saying so beside "no incidents"."""

from datetime import datetime, timedelta

import polars as pl

from llmortem.detect.slowdowns.baseline import FEWEST_REQUESTS
from llmortem.detect.slowdowns.blocks import BLOCK_S
from llmortem.lake.days import days_between
from llmortem.lake.store import Lake
from llmortem.lake.tables import SIGNALS
from llmortem.measures.definitions import STEP_S
from llmortem.model.speed import FEWEST_BLOCKS
from llmortem.text.words import duration

_LEAST_TRAFFIC_S = 2 * FEWEST_BLOCKS * BLOCK_S


def why_not_comparable(lake: Lake, deployment: str, since: datetime, until: datetime) -> str | None:
    """None if a slowdown in this period could have been found, else the reason in a clause."""
    first = since - timedelta(days=1)
    has_latency = pl.max_horizontal("latency_count", "ttft_count", "client_count") > 0
    has_estimate = pl.col("running").is_not_null() & (pl.max_horizontal("requests", "output_tokens") > 0)
    traffic_s, requests = (
        lake.scan(SIGNALS, days_between(first, until))
        .filter(pl.col("deployment") == deployment, pl.col("started_at").is_between(first, until))
        .filter(has_latency.fill_null(False) | has_estimate.fill_null(False))
        .select(pl.col("started_at").n_unique() * STEP_S, pl.max_horizontal("requests", "latency_count").sum())
        .collect()
        .row(0)
    )
    if not traffic_s:
        return "no source shows how long requests took, or the engine's gauges and throughput"
    if traffic_s < _LEAST_TRAFFIC_S:
        return f"there is only {duration(traffic_s)} of traffic, and a comparison needs {duration(_LEAST_TRAFFIC_S)}"
    if 0 < requests < 2 * FEWEST_REQUESTS:
        return f"there are only {round(requests)} of the {2 * FEWEST_REQUESTS} requests that a comparison needs"
    return None
