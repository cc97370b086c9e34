"""Which records count as failures, and a finding for each of them that no rule takes.

With these, every failed request and every logged error is in some finding's `failures`, whatever the rules do.
incidents/outcomes.py then says where each one ended up.
"""

from datetime import timedelta

import polars as pl

from llmortem.catalog.matcher import QUOTE_CHARS
from llmortem.catalog.reading import message_pattern
from llmortem.detect.rules.terms import FINISH, HAS_FAILED, IS_LIMITED, IS_REAL_PROMPT, as_parameters
from llmortem.detect.run import with_runs

UNMATCHED = "unmatched"
"""The scope of a finding that is not weighed. It shares the outcome of a failure near it, or has a harmless reason."""
IS_FAILED_REQUEST = (HAS_FAILED | (FINISH == "abort")).fill_null(False)
ERROR_KINDS = ["error", "engine_death", "request_failed", "fsm_failure"]
"""The kinds of log record that report a failure."""
DURING_A_STOP = "It was logged during an orderly stop."

_SECOND = ("server", "logged_at", "path")
_MESSAGE = pl.col("message")
_TEARDOWN = timedelta(minutes=2)


def unmatched_requests(requests: pl.LazyFrame, found: pl.DataFrame) -> pl.DataFrame:
    """The requests that ended badly and have no finding, counted by the minute."""
    rows = requests.filter(IS_FAILED_REQUEST | (IS_LIMITED & pl.col("is_fixed_length")))
    if not found.is_empty():
        rows = rows.join(found.lazy().select("request_key"), on="request_key", how="anti")
    reason = (
        pl.when(IS_LIMITED)
        .then(pl.lit("Nearly all answers in the file run to their limit, as a benchmark's do on purpose."))
        .when(~IS_REAL_PROMPT & ~HAS_FAILED)
        .then(pl.lit("Cancelled by a benchmark."))
    )
    return (
        rows.sort("started_at", "request_key")
        .group_by(
            "deployment", pl.col("started_at").dt.truncate("1m").alias("minute"), server="recorded_server", why=reason
        )
        .agg(
            pl.col("started_at", "is_dated", "path", "line").first(),
            ended_at=pl.col("started_at").max(),
            failures=pl.len(),
            statement=pl.format("finish_reason={}", FINISH).first(),
        )
        .with_columns(scope=pl.lit(UNMATCHED), symptom=pl.lit("request"), parameters=_reason(pl.col("why")))
        .collect()
    )


def unmatched_errors(events: pl.LazyFrame, matched: pl.DataFrame, runs: pl.DataFrame) -> pl.DataFrame:
    """The error records that `matched` does not count in its `failures`, by the second."""
    errors = events.filter(pl.col("kind").is_in(ERROR_KINDS))
    counted = matched.lazy().group_by(_SECOND).agg(counted=pl.col("failures").sum())
    left = (
        errors.group_by(_SECOND)
        .agg(logged=pl.col("repeats").fill_null(1).sum())
        .join(counted, on=_SECOND, how="left", nulls_equal=True)
        .select(*_SECOND, failures=pl.col("logged") - pl.col("counted").fill_null(0))
        .filter(pl.col("failures") > 0)
        .collect(engine="streaming")
    )
    if left.is_empty():
        return left.clear()
    cited = (
        errors.join(left.lazy(), on=_SECOND, nulls_equal=True)
        .join(matched.lazy().select("path", "line", is_matched=True).unique(), on=["path", "line"], how="left")
        .sort(pl.col("is_matched").is_not_null(), "line")
        .unique(_SECOND, keep="first")
    )
    since_end = pl.col("logged_at") - pl.col("run_ended_at")
    reason = (
        pl.when((pl.col("run_end_reason") == "shutdown") & (since_end.abs() <= _TEARDOWN))
        .then(pl.lit(DURING_A_STOP))
        .when(_MESSAGE.str.contains(message_pattern("no_failure")))
        .then(pl.lit("A client disconnected, or a process was told to stop."))
        .when(_MESSAGE.str.contains(message_pattern("exit_seen_as_death")))
        .then(pl.lit("The engine exited at the end of an offline script."))
        .when(_MESSAGE == "")
        .then(pl.lit("The record is empty."))
    )
    return (
        with_runs(cited, runs, "logged_at", "ended_at", "end_reason")
        .select(
            "server", "is_dated", "path", "line", "failures",
            scope=pl.lit(UNMATCHED), symptom=pl.lit("logged_error"), started_at="logged_at", ended_at="logged_at",
            statement=_MESSAGE.str.strip_chars().str.extract(r"[^\n]*$", 0).str.head(QUOTE_CHARS),
            parameters=_reason(reason),
        )
        .collect()
    )  # fmt: skip


def _reason(reason: pl.Expr) -> pl.Expr:
    return as_parameters({"reason": reason})
