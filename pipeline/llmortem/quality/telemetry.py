"""Figures that show bad telemetry, worked out from a day's summaries. Each gives rows of `path` and `observed`."""

from typing import NamedTuple

import polars as pl

GAUGES = ("running", "waiting", "kv_usage_ratio")
FIELDS = ("latency_s", "prompt_tokens", "completion_tokens", "finish_reason")
EARLIER_DAYS = 7
_FEWEST_EARLIER_DAYS = 3
# A share of fewer records than this says little.
_FEWEST_RECORDS = 20
# Processes flush their lines a little out of order.
_DISORDER_MINUTES = 2
_SHORTEST_GAP_S = 120
# A restart shows in the scrapes up to this long before or after its record.
_RESTART_SLACK = pl.duration(minutes=1)
# A log has six stats lines a minute while the engine is busy, and none while it is idle.
_LINES_OF_A_BUSY_MINUTE = 5
_FEWEST_SHARED_MINUTES = 10
_ROWS, _PATH = pl.col("rows"), pl.col("path")


class Day(NamedTuple):
    rows: pl.DataFrame
    """The table's summary for the day."""
    earlier: pl.DataFrame
    """Its summaries for the days before."""
    runs: pl.DataFrame


def minutes_out_of_order(day: Day) -> pl.DataFrame:
    """A log's minutes that begin before an earlier one has ended."""
    # Loki's lines are numbered as they are fetched, and `--since` may fetch an earlier period after a later one.
    minutes = day.rows.filter(~_PATH.str.contains(r"^https?://.*/loki(#|$)")).sort("minute")
    is_early = pl.col("first_line") < pl.col("last_line").cum_max().shift(_DISORDER_MINUTES).over("path", "server")
    return minutes.with_columns(observed=is_early).group_by("path").agg(pl.col("observed").sum())


def share_in_gaps(day: Day) -> pl.DataFrame:
    """The share of a server's scraped time that lies in gaps of several intervals, under the file after the longest."""
    by_minute = day.rows.filter("is_dated", source="metrics").group_by("server", "minute")
    minutes = by_minute.agg(_PATH.min(), pl.col("first_at").min(), pl.col("last_at").max()).sort("minute")
    gap_s = (pl.col("first_at") - pl.col("since")).dt.total_seconds()
    minutes = minutes.with_columns(since=pl.col("last_at").shift().over("server")).with_columns(gap_s=gap_s)
    restarts = day.runs.unpivot(["started_at", "ended_at"], index="server", value_name="restart_at").drop_nulls()
    minutes = minutes.with_columns(until=pl.col("first_at") + _RESTART_SLACK).join_asof(
        restarts.sort("restart_at"), left_on="until", right_on="restart_at", by="server", check_sortedness=False
    )
    gap_s = pl.col("gap_s")
    is_explained = (pl.col("restart_at") >= pl.col("since") - _RESTART_SLACK).fill_null(False)
    lost_s = pl.when(gap_s > _SHORTEST_GAP_S, gap_s > 3 * gap_s.median(), ~is_explained).then(gap_s).otherwise(0)
    span_s = (pl.col("last_at").max() - pl.col("first_at").min()).dt.total_seconds()
    servers = minutes.group_by("server").agg(_PATH.get(lost_s.arg_max()), observed=lost_s.sum() / span_s, n=pl.len())
    return servers.filter(pl.col("n") >= _FEWEST_SHARED_MINUTES)


def log_mismatch(day: Day) -> pl.DataFrame:
    """The factor between the tokens that a server's counters and its log report for the same minutes."""
    by_minute = (
        day.rows.filter("is_dated").drop_nulls("tokens_per_s").group_by("server", "engine_index", "minute", "source")
    )
    minutes = by_minute.agg(_PATH.min(), _ROWS.sum(), pl.col("tokens_per_s").mean())
    logged = minutes.filter(_ROWS >= _LINES_OF_A_BUSY_MINUTE, source="log")
    both = minutes.filter(source="metrics").join(logged, on=["server", "engine_index", "minute"], suffix="_logged")
    # One token a second is added to each, so that an idle server agrees with itself.
    ratio = (pl.col("tokens_per_s").mean() + 1) / (pl.col("tokens_per_s_logged").mean() + 1)
    servers = both.group_by("server").agg(_PATH.max(), observed=pl.max_horizontal(ratio, 1 / ratio), n=pl.len())
    return servers.filter(pl.col("n") >= _FEWEST_SHARED_MINUTES)


def unjoined_share(day: Day) -> pl.DataFrame:
    """Where either side is only a sample, the other's surplus is no failure: only pairs that are left over count."""
    left_over = pl.min_horizontal("only_recorded", pl.col("only_served").sum().over("deployment", "minute"))
    files = day.rows.with_columns(left_over=left_over).group_by("path").agg(pl.col("left_over", "joined").sum())
    pairs = pl.col("left_over") + pl.col("joined")
    return files.filter(pairs >= _FEWEST_RECORDS).with_columns(observed=pl.col("left_over") / pairs)


def _null_rise(day: Day, columns: tuple[str, ...], total: str, by: list[str]) -> pl.DataFrame:
    """The most that any column's share of nulls has risen since the days before."""
    today, before = (
        rows.group_by(by)
        .agg(_PATH.sort_by(total, "path").last(), pl.col(columns).sum() / pl.col(total).sum(), n=pl.col(total).sum())
        .filter(pl.col("n") >= _FEWEST_RECORDS)
        for rows in (day.rows, day.earlier)
    )
    rise = pl.max_horizontal(0, *(pl.col(name) - pl.col(f"{name}_right") for name in columns))
    return today.join(before, on=by).with_columns(observed=rise)


def gauges_gone(day: Day) -> pl.DataFrame:
    return _null_rise(day, GAUGES, "rows", ["deployment", "source"])


def fields_gone(day: Day) -> pl.DataFrame:
    return _null_rise(day, FIELDS, "answered", ["deployment"])


def missing_volume(day: Day) -> pl.DataFrame:
    """The share of a deployment's usual records that is missing, up to the hour in which its data ends."""
    by = [name for name in ("deployment", "source") if name in day.rows.columns]
    hour, date = pl.col("minute").dt.hour(), pl.col("minute").dt.date().alias("date")
    ends = day.rows.group_by("deployment").agg(last_hour=hour.max())
    today, before = (rows.join(ends, on="deployment").filter(hour < pl.col("last_hour")) for rows in day[:2])
    by_day = before.group_by(*by, date).agg(_ROWS.sum(), _PATH.max()).sort("date").group_by(by)
    usual = by_day.agg(usual=_ROWS.median(), last_path=_PATH.last(), days=pl.len())
    usual = usual.filter(pl.col("days") >= _FEWEST_EARLIER_DAYS, pl.col("usual") >= _FEWEST_RECORDS)
    return usual.join(today.group_by(by).agg(_ROWS.sum(), _PATH.max()), on=by, how="left").select(
        path=pl.coalesce("path", "last_path"), observed=(1 - _ROWS.fill_null(0) / pl.col("usual")).clip(0)
    )
