"""Finds a request of one segment in another, which ties their clocks and their servers together.

A log's sampled ids are looked up in traces and spans that are timed in UTC. An undated trace's ids are looked up in
logs and spans. Matches are kept with the placements, so only the days that got new segments are searched.
"""

import polars as pl

from llmortem.align.curves import DAY_US, HOUR_US
from llmortem.align.settled import SegmentIndex
from llmortem.lake.schema import INT, TEXT, WALL_TIME, Column, Table
from llmortem.lake.store import Lake

MATCH_COLUMNS = ["match_segment", "match_written_at", "match_other_at"]
# The furthest that a zone is from UTC, and a long request.
_REACH_US = 15 * HOUR_US
_KIND, _CLOCK = pl.col("kind"), pl.col("clock")
_IDS = Table(
    "ids",
    "The columns that staged logs, requests and spans share.",
    (Column("segment", INT), Column("request_id", TEXT), Column("written_at", WALL_TIME)),
)


def match_ids(lake: Lake, segments: pl.DataFrame, before: pl.DataFrame, index: SegmentIndex) -> pl.DataFrame:
    """Add the match columns: the other segment, and the request's time as written in each."""
    kept = (
        before.select("segment", *MATCH_COLUMNS)
        .cast(pl.Int64)
        .join(segments.select(match_segment="segment"), on="match_segment", how="semi")
    )
    rows = segments.filter(pl.col("file").is_not_null()).with_columns(
        day=(pl.col("hour") + pl.col("year_shift")) // DAY_US,
        is_new=~pl.col("segment").is_in(before["segment"].implode()),
    )
    new_days = rows.filter("is_new")["day"].unique()

    def is_near(days: int) -> pl.Expr:
        return pl.col("day").is_in(pl.concat([new_days + step for step in range(-days, days + 1)]).implode())

    logs = rows.filter((_KIND == "logs") & (_CLOCK != "undated") & is_near(1))
    traces = rows.filter(pl.col("role").is_in(["requests", "spans"]) & (_CLOCK == "utc") & is_near(2))
    probes = index.with_details(logs.select("segment", "year_shift"), "sample_ids")
    probes = probes.explode("sample_ids").unnest("sample_ids").drop_nulls()
    lag = pl.col("match_written_at") + pl.col("year_shift") - pl.col("match_other_at")
    dated = _look_up(lake, probes, traces).filter(lag.abs() <= _REACH_US).sort(lag, "match_other_at")

    undated = rows.filter(
        (_KIND == "requests") & (_CLOCK == "undated") & ~pl.col("segment").is_in(kept["segment"].implode())
    )
    timed = rows.filter(_KIND.is_in(["logs", "spans"]) & (_CLOCK != "undated"))
    timed = timed if undated["is_new"].any() else timed.filter("is_new")
    probes = _ids(lake, undated).collect().drop_nulls().with_columns(year_shift=0)
    placed = _look_up(lake, probes, timed).sort("match_other_at")

    columns = ["segment", *MATCH_COLUMNS]
    kept = kept.filter(~pl.col("segment").is_in(logs["segment"].implode()))
    found = pl.concat([dated.select(columns), placed.select(columns), kept]).unique("segment", keep="first")
    return segments.join(found, on="segment", how="left", maintain_order="left")


def _ids(lake: Lake, segments: pl.DataFrame) -> pl.LazyFrame:
    rows = lake.scan_staged(_IDS, *segments["file"].unique())
    return rows.filter(pl.col("segment").is_in(segments["segment"].implode()))


def _look_up(lake: Lake, probes: pl.DataFrame, among: pl.DataFrame) -> pl.DataFrame:
    rows = _ids(lake, among.head(0) if probes.is_empty() else among)
    others = rows.filter(pl.col("request_id").is_in(probes["request_id"].implode())).collect(engine="streaming")
    others = others.select("request_id", match_segment="segment", match_other_at=pl.col("written_at").cast(pl.Int64))
    return probes.join(others, on="request_id").with_columns(match_written_at=pl.col("written_at").cast(pl.Int64))
