"""Finds a request of one segment in another, which ties their clocks and their servers together.

A log's sampled ids are looked up in traces and spans that are timed in UTC. An undated trace's ids are looked up in
logs and spans. Matches are kept with the placements, so only what is new is searched.
"""

import polars as pl

from llmortem.align.curves import HOUR_US
from llmortem.align.settled import SegmentIndex
from llmortem.lake.schema import INT, TEXT, WALL_TIME, Column, Table
from llmortem.lake.store import Lake

MATCH_COLUMNS = ["match_segment", "match_written_at", "match_other_at"]
LAG = pl.col("match_written_at") + pl.col("year_shift") - pl.col("match_other_at")
"""How much later a segment wrote its matched request than the other source did."""
# The furthest that a zone is from UTC, and a long request.
_REACH_US = 15 * HOUR_US
_KIND, _CLOCK = pl.col("kind"), pl.col("clock")
_IS_DATED_LOG = (_KIND == "logs") & (_CLOCK != "undated")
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
        at=pl.col("hour") + pl.col("year_shift"), is_new=~pl.col("segment").is_in(before["segment"].implode())
    )
    # A segment whose match was retired, or whose year has changed, is searched for as a new one is.
    was_matched = pl.col("segment").is_in(before.drop_nulls("match_segment")["segment"].implode())
    has_lost_match = was_matched & ~pl.col("segment").is_in(kept["segment"].implode())
    has_moved = rows.join(before, on="segment", how="left", maintain_order="left", suffix="_was").select(
        (pl.col("year_shift") != pl.col("year_shift_was")).fill_null(True)
    )
    dated = _dated_matches(lake, rows.with_columns(is_new=has_lost_match | has_moved.to_series()), kept, index)

    undated = rows.filter(
        (_KIND == "requests") & (_CLOCK == "undated") & ~pl.col("segment").is_in(kept["segment"].implode())
    )
    timed = rows.filter(_KIND.is_in(["logs", "spans"]) & (_CLOCK != "undated"))
    timed = timed if undated["is_new"].any() else timed.filter("is_new")
    probes = _ids(lake, undated).collect().drop_nulls().with_columns(year_shift=0)
    placed = _look_up(lake, probes, timed).sort("match_other_at")

    columns = ["segment", *MATCH_COLUMNS]
    kept = kept.join(rows.filter(_IS_DATED_LOG), on="segment", how="anti")
    found = pl.concat([dated.select(columns), placed.select(columns), kept]).unique("segment", keep="first")
    return segments.join(found, on="segment", how="left", maintain_order="left")


def _dated_matches(lake: Lake, rows: pl.DataFrame, kept: pl.DataFrame, index: SegmentIndex) -> pl.DataFrame:
    """Each log segment's matches, the closest first. An old log is not compared with an old trace again."""
    logs = rows.filter(_IS_DATED_LOG)
    traces = rows.filter(pl.col("role").is_in(["requests", "spans"]) & (_CLOCK == "utc"))
    new_traces = traces.filter("is_new")
    probes = logs.filter(pl.col("is_new") | _is_near(new_traces["at"], _REACH_US))
    probes = index.with_details(probes.select("segment", "year_shift", "is_new", "at"), "sample_ids")
    probes = probes.explode("sample_ids").unnest("sample_ids").drop_nulls()
    columns = ["segment", *MATCH_COLUMNS, "year_shift"]
    found = _look_up(lake, probes, new_traces).filter(LAG.abs() <= _REACH_US)
    # Once one of a segment's requests is found, the others are within the hour. Otherwise the zone may be any.
    probes = probes.filter("is_new")
    unmatched = probes.join(found, on="segment", how="anti")
    is_near = _is_near(found.filter("is_new")["match_other_at"], HOUR_US) | _is_near(unmatched["at"], _REACH_US)
    earlier = _look_up(lake, probes, traces.filter(~pl.col("is_new"), is_near)).filter(LAG.abs() <= _REACH_US)
    kept = kept.join(logs.filter(~pl.col("is_new")), on="segment")
    return pl.concat(part.select(columns) for part in (found, earlier, kept)).sort(LAG, "match_other_at")


def _is_near(times: pl.Series, reach_us: int) -> pl.Expr:
    """Whether a segment's hour may hold a time within this reach of the hour of one of `times`."""
    hours, reach = (times // HOUR_US).unique(), reach_us // HOUR_US + 1
    return (pl.col("at") // HOUR_US).is_in(pl.concat(hours + step for step in range(-reach, reach + 1)).implode())


def _ids(lake: Lake, segments: pl.DataFrame) -> pl.LazyFrame:
    rows = lake.scan_staged(_IDS, *segments["file"].unique())
    # A file may hold many hours, and its row groups can be skipped by their times.
    times = segments.select(pl.min("first_at"), pl.max("last_at")).fill_null(0).cast(pl.Datetime("us")).row(0)
    return rows.filter(pl.col("written_at").is_between(*times), pl.col("segment").is_in(segments["segment"].implode()))


def _look_up(lake: Lake, probes: pl.DataFrame, among: pl.DataFrame) -> pl.DataFrame:
    rows = _ids(lake, among.head(0) if probes.is_empty() else among)
    others = rows.filter(pl.col("request_id").is_in(probes["request_id"].implode())).collect(engine="streaming")
    others = others.select("request_id", match_segment="segment", match_other_at=pl.col("written_at").cast(pl.Int64))
    return probes.join(others, on="request_id").with_columns(match_written_at=pl.col("written_at").cast(pl.Int64))
