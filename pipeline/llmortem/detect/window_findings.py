"""Applies the causes' window rules to the gauges around a day."""

from datetime import datetime, timedelta

import polars as pl

from llmortem.catalog import CAUSES
from llmortem.detect.bursts import BURST_S, SHORT_QUEUE
from llmortem.detect.rules import functions_named
from llmortem.detect.rules.queues import queue_windows
from llmortem.detect.rules.readings import AT, LONGEST_INTERVAL_S
from llmortem.detect.rules.runaways import runaway_windows
from llmortem.detect.run import with_runs
from llmortem.lake.days import MARGIN
from llmortem.settings import Thresholds

_LANE = ("server", "engine_index", "source", "run_started_at")
_GAUGES = ("running", "waiting", "kv_usage_ratio")
_ABORT_REACH = timedelta(seconds=25)
_DEFAULT_INTERVAL_S = 10
_LAST_GAUGES = timedelta(minutes=2)
# A log with gaps, as in a paste, is no long record: in an older run, the last hour must hold this many readings.
_WATCHED_READINGS = 10


def prepare_readings(stats: pl.LazyFrame, events: pl.LazyFrame, runs: pl.DataFrame) -> pl.DataFrame:
    """`engine_stats` in lanes, with the columns that `readings` describes."""
    setting = pl.col("args").str.json_path_match
    runs = runs.with_columns(
        max_num_seqs=pl.min_horizontal("max_num_seqs", setting("$.max_num_active_seqs").cast(pl.Int64, strict=False)),
        has_adapters=setting("$.enable_lora") == "true",
        has_connector=setting("$.kv_transfer_config").is_not_null(),
    )
    of_run = ("started_at", "ended_at", "end_reason", "last_seen_at", "max_num_seqs", "has_adapters", "has_connector")
    rows = with_runs(stats, runs, "sampled_at", *of_run).collect()
    rows = rows.join_asof(
        _aborts(events),
        left_on="sampled_at",
        right_on="logged_at",
        by="server",
        tolerance=_ABORT_REACH,
        check_sortedness=False,
    )
    # A dead V0 engine goes on printing its last gauges.
    rows = rows.filter(
        (pl.col("run_ended_at") >= AT).fill_null(True)
        | (pl.col("run_end_reason") == "unknown")
        | (pl.col("run_last_seen_at") + _LAST_GAUGES < AT)
    )
    rows = rows.sort(*_LANE, "sampled_at", "line").with_columns(lane=pl.struct(_LANE).rle_id())
    step = AT.diff().dt.total_seconds().over("lane")

    def held(name: str) -> pl.Expr:
        """Exports of single metrics, and SGLang's two kinds of line, each give only some of the gauges."""
        age = AT - pl.when(pl.col(name).is_not_null()).then(AT).forward_fill().over("lane")
        return (
            pl.when(age <= timedelta(seconds=LONGEST_INTERVAL_S))
            .then(pl.col(name).forward_fill().over("lane"))
            .alias(name)
        )

    rows = rows.with_columns(step_s=step).with_columns(
        *map(held, _GAUGES),
        interval_s=pl.col("step_s")
        .filter(pl.col("step_s") > 0)
        .median()
        .over("lane")
        .fill_null(_DEFAULT_INTERVAL_S)
        .clip(0, LONGEST_INTERVAL_S),
        cap="run_max_num_seqs",
        is_watched=pl.min_horizontal(AT - AT.shift(_WATCHED_READINGS).over("lane"), AT - pl.col("run_started_at"))
        < MARGIN,
        is_final=(pl.col("source") == "log")
        & (AT.max().over("lane") == AT)
        & (pl.col("run_end_reason").fill_null("unknown") == "unknown")
        & (pl.col("run_last_seen_at") - AT < MARGIN).fill_null(False),
        recent_aborts=pl.col("recent_aborts").fill_null(0),
    )
    next_sign = pl.coalesce(
        AT.shift(-1).over("lane") - pl.duration(seconds="interval_s"), "run_ended_at", "run_last_seen_at"
    )
    rows = rows.with_columns(
        silent_until=pl.when(pl.col("source") == "log").then(pl.min_horizontal(next_sign.fill_null(AT), AT + MARGIN))
    )
    return rows.join(_lines_after(rows, events), on=["path", "line"], how="left", maintain_order="left")


def _aborts(events: pl.LazyFrame) -> pl.DataFrame:
    aborts = (
        events.filter(pl.col("kind") == "request_aborted")
        .group_by("server", "request_id")
        .agg(pl.col("logged_at").min())
    )
    count = pl.col("one").rolling_sum_by("logged_at", _ABORT_REACH).over("server")
    return (
        aborts.collect()
        .sort("logged_at")
        .with_columns(one=pl.lit(1, pl.Int64))
        .select("server", "logged_at", recent_aborts=count)
    )


def _lines_after(readings: pl.DataFrame, events: pl.LazyFrame) -> pl.DataFrame:
    is_last = (pl.col("source") == "log") & (pl.col("run_last_seen_at") == AT) & pl.col("run_ended_at").is_null()
    last = readings.filter(is_last).group_by("path").agg(pl.col("line").max(), logged_at=AT.max())
    if last.is_empty():
        return last.select("path", "line", lines_after=pl.lit(0))
    later = (
        events.filter("is_time_borrowed")
        .select("path", "logged_at", later="line")
        .join(last.lazy(), on=["path", "logged_at"])
    )
    return later.group_by("path", "line").agg(lines_after=(pl.col("later") > pl.col("line")).sum()).collect()


def window_findings(readings: pl.DataFrame, start: datetime, end: datetime, thresholds: Thresholds) -> pl.DataFrame:
    """The windows that touch the day, cut to it. Weighing joins the pieces again."""
    if readings.is_empty():
        return pl.DataFrame()
    parts = [queue_windows(readings, thresholds), runaway_windows(readings)]
    parts += [
        rule(readings, thresholds).with_columns(cause=pl.lit(id_)) for id_, rule in functions_named("window_rule")
    ]
    found = pl.concat(parts, how="diagonal_relaxed").filter(pl.col("started_at") < end, pl.col("ended_at") >= start)
    return found.with_columns(
        pl.col("started_at", "ended_at").clip(start, end),
        scope=pl.lit("window"),
        parameters=pl.when(_is_short_queue()).then(pl.lit(SHORT_QUEUE)),
        weight=pl.col("seconds"),
        needs_support=pl.col("needs_support").fill_null(False),
        template=pl.when(pl.col("cause").is_in(CAUSES.having("is_unexplained"))).then("symptom"),
        rule=pl.format("{}.{}", "cause", pl.coalesce("rule", "symptom")),
    )


def _is_short_queue() -> pl.Expr:
    is_queue = pl.col("cause").is_in(CAUSES.having("slows_requests")) | (pl.col("symptom") == "backlog")
    return is_queue & (pl.col("symptom") != "frozen") & pl.col("is_watched") & (pl.col("seconds") < BURST_S)
