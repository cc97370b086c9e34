"""Applies the causes' signatures, and the user's own, to a day's log records.

An event's symptom is the `Effect` of the signature that it matched, or one of:

    exception       the engine died of an exception that matches nothing
    death           the engine is gone, for a reason that this record does not give
    logged_error    any other error that matches nothing
    dropped         requests were aborted by an orderly stop
    fsm_rejection, fsm_desync, preemption, http_refusal, http_error
"""

from datetime import timedelta

import polars as pl

from llmortem.catalog import CAUSES
from llmortem.diagnose.messages import (
    DROPS_REQUESTS,
    NOT_ABOUT_SERVING,
    QUOTE_CHARS,
    SCRIPT_IS_DONE,
    gist_of,
    line_with,
    raised_in,
)
from llmortem.diagnose.run import with_runs
from llmortem.diagnose.signatures import ANY_UNLEVELLED, classify, labels
from llmortem.rules.terms import as_parameters, say
from llmortem.settings import Settings

_KIND, _AT, _GIST, _SYMPTOM = pl.col("kind"), pl.col("logged_at"), pl.col("gist"), pl.col("symptom")
_PROBLEMS = ["error", "engine_death", "host", "warning", "request_failed"]
_RUN_COLUMNS = ("started_at", "ready_at", "ended_at", "end_reason", "is_start_seen", "is_speculative")
_KEPT = ("server", "logged_at", "is_dated", "path", "line", "position", "repeats", "run_started_at")
_TEARDOWN = timedelta(minutes=2)
# An access line borrows the time of a stats line, which may be some seconds old.
_BESIDE_A_RECORD, _BESIDE_A_REQUEST = timedelta(seconds=15), timedelta(seconds=60)


def event_findings(
    events: pl.LazyFrame, requests: pl.LazyFrame, runs: pl.DataFrame, settings: Settings
) -> pl.DataFrame:
    runs = runs.with_columns(is_speculative=pl.col("args").str.contains('"speculative_', literal=True).fill_null(False))
    is_scheduler_line = pl.col("message").str.starts_with("Unexpected")
    is_wanted = _KIND.is_in([*_PROBLEMS, "fsm_failure", "preemption"])
    is_wanted |= (_KIND == "other") & (
        pl.lit(bool(settings.signatures))
        | pl.col("message").str.contains(f"{SCRIPT_IS_DONE}|{DROPS_REQUESTS}")
        | pl.when(pl.col("level").is_null()).then("message").str.contains(ANY_UNLEVELLED)
    )
    is_wanted &= ~pl.col("message").str.contains(NOT_ABOUT_SERVING)
    access = (
        events.filter("is_inference").select("server", "logged_at", "is_dated", "path", "line", "http_status").collect()
    )
    access = access.sort("logged_at", "path", "line").with_columns(position=pl.int_range(pl.len()).over("server"))
    # Records are cut down to their gist and counted as they stream past, so a log full of errors stays small.
    text = (
        pl.when(_KIND == "fsm_failure")
        .then(is_scheduler_line.cast(pl.String))
        .otherwise(gist_of(pl.when(_KIND != "fsm_failure").then("message")))
    )
    records = (
        events.filter(is_wanted)
        .group_by(
            "server",
            "logged_at",
            "is_dated",
            "path",
            "kind",
            "level",
            "token_id",
            gist=text,
            raised_in=raised_in(pl.col("message")),
        )
        .agg(pl.col("line").min(), repeats=pl.col("repeats").fill_null(1).sum())
        .collect(engine="streaming")
        .sort("logged_at", "path", "line")
        .join_asof(
            access.select("server", "logged_at", "position"), on="logged_at", by="server", check_sortedness=False
        )
    )
    records = with_runs(records.lazy(), runs, "logged_at", *_RUN_COLUMNS).collect()
    clients = (
        requests.filter("has_client_record").select("server", "started_at", "http_status").sort("started_at").collect()
    )
    problems = _problems(records.filter(~_KIND.is_in(["fsm_failure", "preemption"])), settings)
    found = [
        problems,
        _grammar(records.filter(_KIND == "fsm_failure"), clients),
        records.filter(_KIND == "preemption").select(
            *_KEPT,
            **labels(CAUSES.blamed_for("preemption"), "preemption", "confirmed"),
            statement=_GIST.str.head(QUOTE_CHARS),
        ),
        _access_errors(access, problems, clients),
    ]
    traffic = access.group_by("server").agg(started_at=_AT.min(), ended_at=_AT.max(), weight=pl.len())
    return pl.concat(
        [
            _counted(pl.concat(found, how="diagonal_relaxed")),
            traffic.with_columns(scope=pl.lit("traffic"), symptom=pl.lit("access")),
        ],
        how="diagonal_relaxed",
    )


def _counted(found: pl.DataFrame) -> pl.DataFrame:
    """Like records within 10 s become one finding, with their number as its weight."""
    keys = ("server", "cause", "symptom", "confidence", "needs_support", "template", "run_started_at")
    return (
        found.with_columns(pl.col("needs_support").fill_null(False))
        .sort("logged_at", "path", "line")
        .group_by(*keys, _AT.dt.truncate("10s").alias("bucket"), maintain_order=True)
        .agg(
            pl.col("is_dated", "path", "line", "position", "statement", "rule", "parameters").first(),
            started_at=_AT.min(), ended_at=_AT.max(), weight=pl.col("repeats").fill_null(1).sum(),
        )
        .with_columns(scope=pl.lit("event"))
    )  # fmt: skip


def _problems(records: pl.DataFrame, settings: Settings) -> pl.DataFrame:
    ready, ended = pl.col("run_ready_at"), pl.col("run_ended_at")
    is_before_ready = pl.col("run_is_start_seen") & (ready > _AT).fill_null(True)
    is_teardown = (pl.col("run_end_reason") == "shutdown") & (_AT - ended).is_between(timedelta(0), _TEARDOWN)
    # At the end of an offline script, the engine's normal exit is reported as a death.
    ends = records.filter(_GIST.str.contains(SCRIPT_IS_DONE))
    is_exit = _GIST.str.contains("died unexpectedly") & _is_near(
        records, ends, "logged_at", _BESIDE_A_REQUEST, ["server"]
    )
    records = records.filter(~is_exit)
    dropped = records.filter(is_teardown, _GIST.str.contains(DROPS_REQUESTS)).select(
        *_KEPT,
        **labels(CAUSES.blamed_for("dropped"), "dropped", "suspected"),
        needs_support=True,
        statement=line_with(_GIST, DROPS_REQUESTS),
    )
    records = (
        records.filter(~is_teardown.fill_null(False))
        .with_columns(
            is_starting=is_before_ready.fill_null(False) | _GIST.str.contains("failed to start", literal=True),
            came_up=(is_before_ready & ready.is_not_null()).fill_null(False),
            # An exception that nothing catches is printed bare, a moment before the others notice.
            is_fatal=(_KIND == "engine_death")
            | ((pl.col("run_end_reason") == "startup_failure") & (_KIND == "error") & (ended - _AT <= _TEARDOWN))
            | (
                (pl.col("run_end_reason") == "crash")
                & (_KIND == "error")
                & (ended - _AT).is_between(timedelta(0), timedelta(seconds=3))
            ),
        )
        .with_columns(pl.col("is_fatal").fill_null(False))
    )
    keys = ["gist", "raised_in", "kind", "level", "is_starting", "is_fatal"]
    records = records.join(classify(records.select(keys).unique(), settings), on=keys, nulls_equal=True)
    # An error that a server survived on its way up was harmless, unless a signature for warnings says otherwise.
    is_survived = pl.col("came_up") & _KIND.is_in(["error", "other"]) & ~pl.col("is_users")
    is_survived |= pl.col("is_starting") & ~pl.col("is_fatal") & (_SYMPTOM == "logged_error")
    records = records.filter(~is_survived).select(*dropped.columns, "template", "rule")
    return pl.concat([records, dropped], how="diagonal_relaxed")


def _is_near(rows: pl.DataFrame, others: pl.DataFrame, at: str, within: timedelta, by: list[str]) -> pl.Series:
    near = others.select(*by, other_at=at).sort("other_at")
    joined = rows.join_asof(
        near,
        left_on="logged_at",
        right_on="other_at",
        by=by,
        strategy="nearest",
        tolerance=within,
        check_sortedness=False,
    )
    return joined["other_at"].is_not_null()


def _grammar(records: pl.DataFrame, clients: pl.DataFrame) -> pl.DataFrame:
    is_zero = (pl.col("token_id") == 0).fill_null(False)
    # Where a client's trace shows the outcome, or draft tokens are in play, the line alone proves no harm.
    has_outcomes = pl.lit(_is_near(records, clients, "started_at", _BESIDE_A_REQUEST, ["server"]))
    is_draft = pl.col("run_is_speculative").fill_null(False) & (_GIST == "false")
    return records.select(
        *_KEPT,
        cause=pl.when(is_zero)
        .then(pl.lit(CAUSES.blamed_for("fsm_rejection")))
        .otherwise(pl.lit(CAUSES.blamed_for("fsm_desync"))),
        symptom=pl.when(is_zero).then(pl.lit("fsm_rejection")).otherwise(pl.lit("fsm_desync")),
        confidence=pl.when(is_zero | (_GIST == "true")).then(pl.lit("likely")).otherwise(pl.lit("suspected")),
        needs_support=~is_zero & (has_outcomes | is_draft),
        statement=pl.when(is_zero)
        .then(pl.lit("the grammar rejected {token}, which can beat its mask only when the scores are NaN"))
        .otherwise(pl.lit("the grammar rejected {token}")),
        parameters=as_parameters({"token_id": pl.col("token_id")}),
    )


def _access_errors(access: pl.DataFrame, problems: pl.DataFrame, clients: pl.DataFrame) -> pl.DataFrame:
    """Failures of which the log shows nothing but a status."""
    status = pl.col("http_status")
    failed = access.filter(status >= 400)
    is_explained = _is_near(failed, problems, "logged_at", _BESIDE_A_RECORD, ["server"]) | _is_near(
        failed, clients, "started_at", _BESIDE_A_REQUEST, ["server", "http_status"]
    )
    is_refusal = status.is_between(400, 499) & (status != 429)
    return (
        failed.with_columns(needs_support=is_explained)
        .filter(~is_refusal | ~pl.col("needs_support"))
        .with_columns(
            cause=pl.when(is_refusal)
            .then(pl.lit(CAUSES.blamed_for("http_refusal")))
            .otherwise(pl.lit(CAUSES.blamed_for("http_error"))),
            symptom=pl.when(is_refusal).then(pl.lit("http_refusal")).otherwise(pl.lit("http_error")),
            confidence=pl.lit("suspected"),
            template=pl.when(~is_refusal).then(say("HTTP {}", status)),
            statement=pl.when(is_refusal)
            .then(
                say(
                    "HTTP {} on an inference route, without the reason; an over-long prompt or a bad schema looks "
                    "the same",
                    status,
                )
            )
            .otherwise(say("HTTP {} on an inference route", status)),
        )
    )
