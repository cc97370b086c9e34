"""Points each request that succeeded slowly to the incident that slowed it."""

import polars as pl

from llmortem.catalog import CAUSES
from llmortem.incidents.spans import END, START, clustered


def slow_windows(findings: pl.DataFrame) -> pl.DataFrame:
    """The times in which incidents slowed each server, and its deployment where a request names no replica."""
    windows = findings.drop_nulls("incident_id").filter(
        pl.col("cause").is_in(CAUSES.having("slows_requests")), ~pl.col("is_claimed"), scope="window"
    )
    windows = clustered(
        windows.with_columns(is_by_end=pl.col("slowdown").is_not_null()), 0, ("incident_id", "is_by_end")
    )
    instant = pl.Datetime("us", "UTC")
    times = {
        "slow_from": START.cast(instant),
        "slow_until": END.cast(instant),
        "is_by_end": pl.col("is_by_end"),
    }
    places = [windows.select(slowed_by="incident_id", slow_place=key, **times) for key in ("place", "deployment")]
    return pl.concat(places).unique().sort("slow_from", "slow_until", "slow_place", "slowed_by")


def with_slowed_by(requests: pl.LazyFrame, windows: pl.DataFrame) -> pl.LazyFrame:
    """A slowdown counts the requests that ended in it, and a queue or a stall all that were open during it."""
    if windows.is_empty():
        return requests.with_columns(slowed_by=pl.lit(None, pl.String))
    ends = requests.select(
        "request_key", "started_at", "ended_at", slow_place=pl.coalesce("recorded_server", "deployment")
    )
    slowed = (
        ends.drop_nulls("ended_at").sort("ended_at")
        .join_asof(windows.lazy(), left_on="ended_at", right_on="slow_from", by="slow_place", check_sortedness=False)
        .filter(pl.when("is_by_end").then("ended_at").otherwise("started_at") < pl.col("slow_until"))
    )  # fmt: skip
    rows = requests.drop("slowed_by").join(
        slowed.select("request_key", "slowed_by"), on="request_key", how="left", maintain_order="left"
    )
    return rows.with_columns(pl.when(pl.col("cause").is_null()).then("slowed_by"))
