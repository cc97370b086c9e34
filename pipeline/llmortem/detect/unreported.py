"""Signs that a server failed although no error says so. They name no cause, so they only withhold "No incidents"."""

from datetime import timedelta

import polars as pl

from llmortem.detect.counted_failures import COUNTED
from llmortem.detect.failed_records import UNMATCHED
from llmortem.detect.lost_targets import MAY_BE_STOPPED, lost_targets
from llmortem.detect.rules.terms import say
from llmortem.detect.run import with_runs
from llmortem.lake.parts import Bounds
from llmortem.settings import Thresholds

OUTAGE = "outage"
"""The symptom of a server that went away, or said that it was unwell."""

_AT, _VALUE, _MEANING = pl.col("sampled_at"), pl.col("value"), pl.col("meaning")
# A supervisor restarts a server within this time. After a longer gap, part of the log may simply be missing.
_RESTART = timedelta(minutes=10)
_AGAIN = timedelta(hours=1)
# A busy server prints its gauges every 10 s.
_STILL_BUSY = timedelta(seconds=20)
_FEWEST = 3
_TOTALS = (
    "request_success_total", "admission_rejections_total",
    *(f"{by}_num_failed_{what}_total" for by in ("nixl", "mooncake") for what in ("transfers", "recvs")),
)  # fmt: skip


def unreported_failures(
    stats: pl.LazyFrame, events: pl.LazyFrame, samples: pl.LazyFrame, runs: pl.DataFrame,
    bounds: Bounds, thresholds: Thresholds,
) -> pl.DataFrame:  # fmt: skip
    """The readings, records and samples reach past the bounds."""
    # Collected first, so that no pattern is run on the many lines of inference calls.
    calls = events.filter(~pl.col("is_inference"))
    has_failures = calls.filter(pl.col("http_status") >= 500).select("server").head(1).collect().height
    calls = (calls if has_failures else calls.clear()).select(
        "server", "logged_at", "path", "line", "http_status", "message"
    )
    calls = calls.collect().lazy()
    outages = [_restarts(stats, runs), _failing_health_checks(calls, runs), lost_targets(samples, stats, runs)]
    found = [
        *(rows.with_columns(symptom=pl.lit(OUTAGE), failures=1) for rows in outages),
        _errors_on_other_routes(calls),
        _totals_of_lone_scrapes(samples, thresholds),
    ]
    return (
        pl.concat(found, how="diagonal_relaxed")
        .filter(pl.col("started_at").is_between(*bounds, closed="left"))
        .with_columns(scope=pl.lit(UNMATCHED), ended_at="started_at", is_dated=True)
        .collect()
    )


def _restarts(stats: pl.LazyFrame, runs: pl.DataFrame) -> pl.LazyFrame:
    """A kill leaves no line: the log stops amid requests, and the same launch begins again.

    Metrics do not show an orderly stop either, so there it takes a second restart soon after the first. Two may still
    be rollouts, and three hardly.
    """
    following = {name: pl.col(name).shift(-1).over("server") for name in ("started_at", "model", "args")}
    is_same = pl.all_horizontal((following[name] == pl.col(name)).fill_null(True) for name in ("model", "args"))
    has_earlier_run = pl.col("end_reason").shift().over("server") == "unknown"
    is_again = has_earlier_run & (following["started_at"] - pl.col("started_at") <= _AGAIN)
    lost = (
        runs.sort("started_at")
        .with_columns(is_again=is_again)
        .with_columns(is_third=pl.col("is_again").shift().over("server"))
        .filter(
            pl.col("end_reason") == "unknown", is_same, following["started_at"] - pl.col("last_seen_at") <= _RESTART
        )
    )
    last_readings = (
        lost.lazy()
        # A run's times and its readings are placed apart, and may differ within a second.
        .select("server", "is_again", "is_third", started_at="last_seen_at")
        .with_columns(until=pl.col("started_at") + timedelta(seconds=1))
        .sort("until")
        .join_asof(
            (stats if lost.height else stats.clear()).filter("is_dated").sort("sampled_at"),
            left_on="until", right_on="sampled_at", by="server", tolerance=_STILL_BUSY, check_sortedness=False,
        )
    )  # fmt: skip
    was_busy = (pl.col("running") > 0) & (pl.col("generation_tokens_per_s") > 0)
    return last_readings.filter(was_busy, (pl.col("source") == "log") | pl.col("is_again")).select(
        "server", "started_at", "path", "line",
        statement=pl.when((pl.col("source") == "log") | pl.col("is_third"))
        .then(pl.lit("It started again amid requests, with no error or shutdown. Check its last exit code."))
        .otherwise(pl.lit(f"It started again amid requests, twice within an hour. The {MAY_BE_STOPPED}")),
    )  # fmt: skip


def _failing_health_checks(calls: pl.LazyFrame, runs: pl.DataFrame) -> pl.LazyFrame:
    """Checks also fail during a start or a stop, so they count only if a run that goes on ends with them."""
    checks = calls.filter(pl.col("message").str.contains(r'"GET /(?:health\w*|ping)[ ?]'))
    has_failed = pl.col("http_status") >= 500
    return (
        with_runs(checks, runs, "logged_at", "started_at", "end_reason")
        .filter(pl.col("run_end_reason").fill_null("unknown") == "unknown")
        .sort("logged_at", "path", "line")
        .group_by("server", "run_started_at")
        .agg(
            pl.col("logged_at", "path", "line", "http_status").last(),
            is_failing=has_failed.tail(_FEWEST).sum() == _FEWEST,
        )
        .filter("is_failing")
        .select(
            "server", "path", "line", started_at="logged_at",
            statement=say("Its last health checks got HTTP {}.", "http_status"),
        )
    )  # fmt: skip


def _errors_on_other_routes(calls: pl.LazyFrame) -> pl.LazyFrame:
    """Server errors on routes that do not run the model, such as loading an adapter, by the minute."""
    call = pl.col("message").str.extract(r'"(POST [^\s?]+)')
    return (
        calls.filter(pl.col("http_status") >= 500)
        .filter(call.is_not_null())
        .sort("logged_at", "path", "line")
        .group_by("server", pl.col("logged_at").dt.truncate("1m").alias("minute"))
        .agg(
            pl.col("path", "line").first(),
            started_at=pl.col("logged_at").first(),
            failures=pl.len(),
            statement=say("{} got HTTP {}.", call, "http_status").first(),
        )
        .with_columns(symptom=pl.lit("http_error"))
    )


def _totals_of_lone_scrapes(samples: pl.LazyFrame, thresholds: Thresholds) -> pl.LazyFrame:
    """One scrape shows no rise, but its counters hold every failure since the server started."""
    is_finished = _MEANING == "request_success_total"
    is_error = is_finished & pl.col("labels").str.contains('"finished_reason":"error"', literal=True)
    is_rejected = _MEANING == "admission_rejections_total"
    # A failed transfer also ends its request with an error.
    failed = pl.max_horizontal(_VALUE.filter(is_error).sum(), _VALUE.filter(~is_finished & ~is_rejected).sum())
    totals = samples.filter(_MEANING.is_in(_TOTALS), _VALUE.is_finite())
    lone = totals.group_by("server").agg(is_lone=_AT.min() == _AT.max()).filter("is_lone").collect()
    return (
        (totals if lone.height else totals.clear())
        .join(lone.lazy(), on="server", how="semi", nulls_equal=True)
        .group_by("server")
        .agg(
            pl.col("path", "line").get(_VALUE.arg_max()),
            started_at=_AT.min(),
            failures=(failed + _VALUE.filter(is_rejected).sum()).cast(pl.Int64, strict=False),
            total=_VALUE.filter(is_finished | is_rejected).sum(),
        )
        .filter(pl.col("failures") >= _FEWEST)
        .filter(pl.col("failures") > thresholds.background_max_rate * pl.col("total"))
        .with_columns(
            rule=pl.lit("unknown" + COUNTED),
            statement=pl.lit("They failed or were turned away since the server started. More scrapes would say when."),
        )
    )
