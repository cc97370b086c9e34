"""Checks that no request record is lost or counted twice between its file and the `requests` table."""

import polars as pl

from llmortem.lake.days import MARGIN, day_bounds
from llmortem.lake.manifest import Manifest
from llmortem.lake.staged import PLACEMENTS, RECORDS, SEGMENTS
from llmortem.lake.store import Lake
from llmortem.lake.tables import CHECKS, REQUESTS


def rows_add_up(lake: Lake, manifest: Manifest) -> pl.DataFrame:
    """A row of `checks`: the records that were read, and not rejected, against the sum of `requests.records`."""
    segments = _request_segments(lake, manifest)
    if segments.is_empty() or manifest.marked:
        return CHECKS.frame()
    records = pl.col("records")
    counted, uncounted = (
        lake.scan(REQUESTS, published=True).select(records.sum(), nulls=records.null_count()).collect().row(0)
    )
    if uncounted:
        # An earlier release wrote those days.
        return CHECKS.frame()
    fewest = most = int(segments["rows"].sum())
    if manifest.pruned_before:
        # A segment at the edge of the pruned days may have any of its rows left.
        edge = day_bounds(manifest.pruned_before)[0]
        fewest = int(segments.filter(pl.col("first_at") >= edge + MARGIN)["rows"].sum())
        most = int(segments.filter(pl.col("last_at") >= edge - MARGIN)["rows"].sum())
    difference = counted - min(max(counted, fewest), most)
    detail = (
        f"{counted - difference:,} request records were read, and the rows of `requests` account for {counted:,}. "
        "Run `llmortem rebuild`, and please report this if it stays."
    )
    result = {"passed": not difference, "observed": abs(difference), "detail": detail if difference else None}
    return CHECKS.frame([{"table_name": REQUESTS.name, "check_name": "rows_add_up", **result}])


def _request_segments(lake: Lake, manifest: Manifest) -> pl.DataFrame:
    """The placed segments of requests, without the answers that a server logged: those are no records of their own."""
    placed = lake.read_staged(PLACEMENTS, manifest.placements).filter(pl.col("kind") == RECORDS.name)
    index = lake.read_staged(SEGMENTS, manifest.segments).select("segment", "file", "rows")
    segments = placed.join(index, on="segment")
    logs = [source.id for source in manifest.sources.values() if source.reader not in ("json_lines", "access_log")]
    files = segments.filter(pl.col("source").is_in(logs))["file"].drop_nulls().unique()
    logged = RECORDS.scan([lake.staged(name) for name in files]).group_by("segment").agg(pl.col("is_from_log").sum())
    return segments.join(logged.collect(), on="segment", how="left").with_columns(
        pl.col("rows") - pl.col("is_from_log").fill_null(0)
    )
