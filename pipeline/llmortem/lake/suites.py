"""The quality checks of the tables in `tables.py`. Users' SQL depends on the checks' names: never rename one."""

from dataclasses import replace

import polars as pl

from llmortem.lake import tables
from llmortem.lake.expectations import Check, Suite, in_range, one_of, required, unique
from llmortem.lake.schema import Table

# Processes flush their lines a little out of order.
_DISORDER_MINUTES = 2
_UNREAD_LIMIT = 0.01


def _log_minutes(events: pl.LazyFrame) -> pl.LazyFrame:
    """A log's minutes, and which begin before an earlier one has ended. Sorting every row would take gigabytes."""
    # Loki's lines are numbered as they are fetched, and `--since` may fetch an earlier period after a later one.
    files = events.filter(~pl.col("path").str.contains(r"^https?://.*/loki(#|$)"))
    minutes = files.group_by("path", "server", minute=pl.col("logged_at").dt.truncate("1m")).agg(
        first_line=pl.col("line").min(), last_line=pl.col("line").max()
    )
    earlier_end = pl.col("last_line").cum_max().shift(_DISORDER_MINUTES).over("path", "server")
    return minutes.sort("minute").with_columns(is_out_of_order=pl.col("first_line") < earlier_end)


_DECLARED = (
    Suite(tables.FILES, (
        replace(in_range("unread_share", "More than 1% of its records could not be read. See the `rejects` table.",
                         "unread_share", high=_UNREAD_LIMIT),
                count=pl.col("unread_share").max(), highest_count=_UNREAD_LIMIT),
        one_of("is_readable", "It was refused. See `reason` in the `files` table.", "status", "read", "skipped"),
    ), derived={"unread_share": (pl.col("rejected") / (pl.col("records") + pl.col("rejected"))).fill_nan(0)}),

    Suite(tables.LOG_EVENTS, (
        required("logged_at", "kind"),
        Check("time_order", "Its times jump backwards. Was it pasted together, or was the clock changed?",
              count=pl.col("is_out_of_order").sum()),
    ), before_counting=_log_minutes),

    Suite(tables.METRIC_SAMPLES, (
        required("sampled_at", "name"),
        in_range("counter_range", "A counter is negative. Export raw counters, not differences.", "counter", low=0),
        in_range("kv_usage_range", "KV usage is outside 0 to 1. A series that stays within 100 was read as a "
                 "percentage, and other such samples were ignored. Export the ratio.", "kv_usage", low=0, high=1.001),
    ), derived={
        "counter": pl.when(pl.col("meaning").str.ends_with("_total")).then("value"),
        "kv_usage": pl.when((pl.col("meaning") == "kv_cache_usage_perc") & pl.col("value").is_finite()).then("value"),
    }),

    Suite(tables.ENGINE_STATS, (
        in_range("kv_usage_range", "KV usage is outside 0 to 1.", "kv_usage_ratio", low=0, high=1.001),
        in_range("count_range", "A count of requests is negative.", "running", "waiting", low=0),
    )),

    Suite(tables.REQUESTS, (
        unique("unique_ids", "Request ids are used more than once, so they were joined in order of time. Give each "
               "attempt a new id.", "request_id"),
        in_range("time_order", "Requests have their first token after their end. Check the units of the trace's "
                 "times.", "first_token_after_end_s", high=1),
        in_range("token_range", "A token count is negative.", "prompt_tokens", "completion_tokens", low=0),
    ), derived={"first_token_after_end_s": pl.col("ttft_s") - pl.col("latency_s")}),

    Suite(tables.INCIDENTS, (
        required("cause", "started_at", "summary", "next_step"),
        in_range("time_order", "An incident ends before it starts. Please report this.", "duration_s", low=0),
    ), derived={"duration_s": (pl.col("ended_at") - pl.col("started_at")).dt.total_seconds()}),
)  # fmt: skip


def _suite_of(table: Table) -> Suite:
    suite = next((suite for suite in _DECLARED if suite.table is table), Suite(table))
    if not table.key:
        return suite
    detail = f"Two rows of `{table.name}` have the same {' and '.join(table.key)}. Please report this."
    return replace(suite, checks=(*suite.checks, unique("unique_keys", detail, *table.key)))


SUITES = {name: suite for name, table in tables.TABLES.items() if (suite := _suite_of(table)).checks}
"""By the table's name. A table that declares a key is checked for it, with or without a suite above."""
