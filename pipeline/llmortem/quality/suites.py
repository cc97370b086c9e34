"""The quality checks. Each is a figure per input file and day, and a limit that Great Expectations holds it to.

Users' SQL depends on the checks' names: never rename one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import polars as pl

from llmortem.lake import tables as t
from llmortem.lake.schema import Table
from llmortem.quality import telemetry
from llmortem.quality.telemetry import Day


class Check(NamedTuple):
    name: str
    detail: str
    """What a failure means, and what to do."""
    limit: float = 0
    figure: Callable[[Day], pl.DataFrame] | None = None
    """Gives `path` and `observed`. Without one, the figure is the sum of the summary's column of the check's name."""


@dataclass(frozen=True)
class Suite:
    """The checks of one table. In Great Expectations it has the table's name."""

    table: Table
    summarise: Callable[[pl.LazyFrame], pl.LazyFrame]
    """Turns rows into a few counts for each `path`, which add up over the parts of a day."""
    checks: tuple[Check, ...]


def _outside(*values: str | pl.Expr, low: float = 0, high: float = float("inf")) -> pl.Expr:
    """How many values are out of range. Nulls and NaN pass."""
    numbers = ((pl.col(each) if isinstance(each, str) else each).cast(pl.Float64).fill_nan(None) for each in values)
    return pl.sum_horizontal((~number.is_between(low, high)).sum() for number in numbers)


def _nulls(*columns: str) -> pl.Expr:
    return pl.sum_horizontal(pl.col(columns).null_count())


def _minute(column: str) -> pl.Expr:
    return pl.col(column).dt.truncate("1m").alias("minute")


def _files(rows: pl.LazyFrame) -> pl.LazyFrame:
    rejected = pl.col("rejected").sum()
    return rows.group_by("path").agg(
        unread_share=(rejected / (pl.col("records").sum() + rejected)).fill_nan(0),
        is_readable=(pl.col("status") == "refused").sum(),
    )


def _log_events(rows: pl.LazyFrame) -> pl.LazyFrame:
    return rows.group_by("path", "server", _minute("logged_at")).agg(
        rows=pl.len(),
        first_line=pl.col("line").min(),
        last_line=pl.col("line").max(),
        required_values=_nulls("logged_at", "kind"),
    )


def _metric_samples(rows: pl.LazyFrame) -> pl.LazyFrame:
    meaning, value = pl.col("meaning"), pl.col("value")
    return rows.group_by("path").agg(
        required_values=_nulls("sampled_at", "name"),
        counter_range=_outside(pl.when(meaning.str.ends_with("_total")).then(value)),
        kv_usage_range=_outside(pl.when(meaning == "kv_cache_usage_perc", value.is_finite()).then(value), high=1.001),
    )


def _engine_stats(rows: pl.LazyFrame) -> pl.LazyFrame:
    at = pl.col("sampled_at")
    return rows.group_by("path", "server", "source", "engine_index", "is_dated", _minute("sampled_at")).agg(
        *(pl.col(name).null_count() for name in telemetry.GAUGES),
        rows=pl.len(),
        first_at=at.min(),
        last_at=at.max(),
        tokens_per_s=pl.col("generation_tokens_per_s").mean(),
        kv_usage_range=_outside("kv_usage_ratio", high=1.001),
        count_range=_outside("running", "waiting"),
    )


def _requests(rows: pl.LazyFrame) -> pl.LazyFrame:
    is_served, has_id = pl.col("has_span") | pl.col("has_log_lines"), pl.col("request_id").is_not_null()
    is_recorded = pl.col("has_client_record")
    is_answered = is_recorded & (pl.col("http_status") == 200).fill_null(False)
    rows = rows.with_columns(is_reused=has_id & ~pl.struct("path", "request_id").hash().is_first_distinct())
    return rows.group_by("path", "deployment", _minute("started_at")).agg(
        *((is_answered & pl.col(name).is_null()).sum().alias(name) for name in telemetry.FIELDS),
        rows=pl.len(),
        records=pl.col("records").sum(),
        answered=is_answered.sum(),
        joined=(is_recorded & is_served).sum(),
        only_recorded=(is_recorded & has_id & ~is_served).sum(),
        only_served=(~is_recorded).sum(),
        unique_ids=pl.col("is_reused").sum(),
        time_order=(pl.col("ttft_s") - pl.col("latency_s") > 1).sum(),
        token_range=_outside("prompt_tokens", "completion_tokens"),
    )


def _incidents(rows: pl.LazyFrame) -> pl.LazyFrame:
    return rows.group_by(path=pl.lit(None, pl.String)).agg(
        required_values=_nulls("cause", "started_at", "summary", "next_step"),
        time_order=(pl.col("ended_at") < pl.col("started_at")).sum(),
    )


_REQUIRED = Check("required_values", "Rows lack a value that every row must have. Please report this.")
_NULL_SHARE = "A field that earlier days had is now missing from most records. Did an upgrade rename it?"
_VOLUME = "It has under a tenth of the records of the same hours on earlier days. Has a collector stopped?"

ROWS_ADD_UP = Check(
    "rows_add_up",
    "The rows of `requests` do not account for the request records that were read. Run `llmortem rebuild`, and please "
    "report this if it stays.",
)
"""It is made once for the whole lake, and not for a day."""

SUITES = {suite.table.name: suite for suite in (
    Suite(t.FILES, _files, (
        Check("unread_share", "More than 1% of its records could not be read. See the `rejects` table.", 0.01),
        Check("is_readable", "It was refused. See `reason` in the `files` table."),
    )),
    Suite(t.LOG_EVENTS, _log_events, (
        _REQUIRED,
        Check("time_order", "Its times jump backwards. Was it pasted together, or was the clock changed?",
              figure=telemetry.minutes_out_of_order),
        Check("volume", _VOLUME, 0.9, telemetry.missing_volume),
    )),
    Suite(t.METRIC_SAMPLES, _metric_samples, (
        _REQUIRED,
        Check("counter_range", "A counter is negative. Export raw counters, not differences."),
        Check("kv_usage_range", "KV usage is outside 0 to 1. A series that stays within 100 was read as a "
              "percentage, and other such samples were ignored. Export the ratio."),
    )),
    Suite(t.ENGINE_STATS, _engine_stats, (
        Check("kv_usage_range", "KV usage is outside 0 to 1."),
        Check("count_range", "A count of requests is negative."),
        Check("scrape_gaps", "Scrapes are missing for over a tenth of the time, with no restart to explain it. A "
              "short incident in a gap would be missed.", 0.1, telemetry.share_in_gaps),
        Check("counters_match_logs", "These metrics and this server's log differ more than twofold on the tokens "
              "generated. They may be of different servers, or on different clocks.", 2, telemetry.log_mismatch),
        Check("null_share", _NULL_SHARE, 0.5, telemetry.gauges_gone),
        Check("volume", _VOLUME, 0.9, telemetry.missing_volume),
    )),
    Suite(t.REQUESTS, _requests, (
        Check("unique_ids", "Request ids are used more than once, so they were joined in order of time. Give each "
              "attempt a new id."),
        Check("time_order", "Requests have their first token after their end. Check the units of the trace's times."),
        Check("token_range", "A token count is negative."),
        Check("unjoined_share", "Most of its requests match no span or log line of the same minute, so each may be "
              "counted twice. Does a gateway replace the response's id?", 0.5, telemetry.unjoined_share),
        Check("null_share", _NULL_SHARE, 0.5, telemetry.fields_gone),
        Check("volume", _VOLUME, 0.9, telemetry.missing_volume),
        ROWS_ADD_UP,
    )),
    Suite(t.INCIDENTS, _incidents, (
        _REQUIRED, Check("time_order", "An incident ends before it starts. Please report this."),
    )),
)}  # fmt: skip
