"""A day's findings from log records: errors, tokens that a grammar rejected, preemptions and failed access lines."""

from datetime import timedelta

import polars as pl

from llmortem.catalog import CAUSES, Run
from llmortem.catalog.matcher import QUOTE_CHARS
from llmortem.catalog.reading import message_pattern
from llmortem.detect.error_findings import error_findings
from llmortem.detect.errors import HARMLESS
from llmortem.detect.failed_records import ERROR_KINDS, UNMATCHED, unmatched_errors
from llmortem.detect.rules.terms import IS_CLIENT_ERROR, STATUS, as_parameters, say
from llmortem.detect.run import is_near, with_runs
from llmortem.settings import Settings

_KIND, _AT, _SYMPTOM = pl.col("kind"), pl.col("logged_at"), pl.col("symptom")
# An access line borrows the time of a stats line, which may be some seconds old.
_BESIDE_A_RECORD, _BESIDE_A_REQUEST = timedelta(seconds=15), timedelta(seconds=60)
_MINUTE = _AT.dt.epoch("s") // 60
# Authentication answers these before the engine sees the request, so an error nearby is about something else.
_NEVER_LOGGED = [401, 403]


def event_findings(
    events: pl.LazyFrame, requests: pl.LazyFrame, runs: pl.DataFrame, settings: Settings
) -> pl.DataFrame:
    access = (
        events.filter("is_inference")
        .select("server", "logged_at", "is_dated", "path", "line", "http_status", "repeats")
        .collect()
    )
    access = access.sort("logged_at", "path", "line").with_columns(position=pl.int_range(pl.len()).over("server"))
    clients = (
        requests.filter("has_client_record").select("server", "started_at", "http_status").sort("started_at").collect()
    )
    errors = error_findings(events, runs, settings).with_columns(
        failures=pl.when(_KIND.is_in(ERROR_KINDS)).then("repeats").otherwise(0)
    )
    logged = pl.concat([errors, _grammar(events, runs, clients), _preemptions(events, runs)], how="diagonal_relaxed")
    logged = logged.sort("logged_at").join_asof(
        access.select("server", "logged_at", "position"), on="logged_at", by="server", check_sortedness=False
    )
    failed = _access_errors(access, errors.filter(_SYMPTOM != HARMLESS, ~pl.col("needs_support")), clients)
    traffic = access.group_by("server").agg(started_at=_AT.min(), ended_at=_AT.max(), weight=pl.len())
    return pl.concat(
        [
            _counted(pl.concat([logged, failed], how="diagonal_relaxed")),
            unmatched_errors(events, logged, runs),
            traffic.with_columns(scope=pl.lit("traffic"), symptom=pl.lit("access")),
        ],
        how="diagonal_relaxed",
    )


def _counted(found: pl.DataFrame) -> pl.DataFrame:
    """Like records within 10 s become one finding, with their number as its weight."""
    keys = ("server", "cause", "symptom", "confidence", "needs_support", "template", "rule", "run_started_at")
    scope = pl.when(_SYMPTOM == HARMLESS).then(pl.lit(HARMLESS)).otherwise(pl.col("scope").fill_null("event"))
    return (
        found.with_columns(pl.col("needs_support").fill_null(False), scope=scope)
        .sort("logged_at", "path", "line")
        .group_by("scope", *keys, _AT.dt.truncate("10s").alias("bucket"), maintain_order=True)
        .agg(
            pl.col("is_dated", "path", "line", "position", "statement", "parameters").first(),
            started_at=_AT.min(), ended_at=_AT.max(), weight=pl.col("repeats").fill_null(1).sum(),
            failures=pl.col("failures").sum(),
        )
    )  # fmt: skip


def _blamed(symptom: pl.Expr, *symptoms: str) -> pl.Expr:
    return symptom.replace_strict({name: CAUSES.blamed_for(name) for name in symptoms}, return_dtype=pl.String)


def _by_second(events: pl.LazyFrame, kind: str, *keys: pl.Expr | str) -> pl.LazyFrame:
    return (
        events.filter(kind == _KIND)
        .group_by("server", "logged_at", "is_dated", "path", *keys)
        .agg(pl.col("line").min(), repeats=pl.col("repeats").fill_null(1).sum())
    )


def _preemptions(events: pl.LazyFrame, runs: pl.DataFrame) -> pl.DataFrame:
    records = _by_second(events, "preemption", pl.col("message").str.head(QUOTE_CHARS).alias("statement"))
    return (
        with_runs(records, runs, "logged_at", "started_at")
        .with_columns(
            cause=pl.lit(CAUSES.blamed_for("preemption")), symptom=pl.lit("preemption"), confidence=pl.lit("confirmed")
        )
        .collect()
    )


def _grammar(events: pl.LazyFrame, runs: pl.DataFrame, clients: pl.DataFrame) -> pl.DataFrame:
    ends_request = pl.col("message").str.contains(message_pattern("rejection_ends_request")).alias("ends_request")
    records = _by_second(events, "fsm_failure", "token_id", ends_request).collect(engine="streaming")
    records = with_runs(records.lazy(), runs.with_row_index("row"), "logged_at", "started_at", "row").collect()
    rows = records["run_row"].drop_nulls().unique()
    speculative = [row for row in rows if Run(runs.row(row, named=True)).value("speculative_config")]
    is_zero = (pl.col("token_id") == 0).fill_null(False)
    # Where a client's trace shows the outcome, or draft tokens are in play, the line alone proves no harm.
    has_outcomes = pl.lit(is_near(records, clients, "started_at", _BESIDE_A_REQUEST))
    is_draft = pl.col("run_row").is_in(speculative).fill_null(False) & ~pl.col("ends_request")
    symptom = pl.when(is_zero).then(pl.lit("fsm_rejection")).otherwise(pl.lit("fsm_desync"))
    return records.with_columns(
        cause=_blamed(symptom, "fsm_rejection", "fsm_desync"),
        symptom=symptom,
        failures="repeats",
        confidence=pl.when(is_zero | pl.col("ends_request")).then(pl.lit("likely")).otherwise(pl.lit("suspected")),
        needs_support=~is_zero & (has_outcomes | is_draft),
        statement=pl.when(is_zero)
        .then(pl.lit("the grammar rejected {token}, which is sampled despite the mask only if logits are NaN"))
        .otherwise(pl.lit("the grammar rejected {token}")),
        parameters=as_parameters({"token_id": pl.col("token_id")}),
    )


def _errors_around(lines: pl.DataFrame, errors: pl.DataFrame) -> pl.Series:
    """For each line, how many errors its server logged in its minute and in those on either side."""
    minutes = pl.concat(errors.select("server", "repeats", minute=_MINUTE + shift) for shift in (-1, 0, 1))
    counts = minutes.group_by("server", "minute").agg(pl.col("repeats").sum())
    joined = lines.select("server", minute=_MINUTE).join(
        counts, on=["server", "minute"], how="left", maintain_order="left"
    )
    return joined["repeats"].fill_null(0)


def _access_errors(access: pl.DataFrame, errors: pl.DataFrame, clients: pl.DataFrame) -> pl.DataFrame:
    """Failed access lines. One that repeats a logged error or a client's record is no finding of its own."""
    failed = access.filter(STATUS >= 400)
    is_logged = pl.lit(is_near(failed, errors, "logged_at", _BESIDE_A_RECORD)) & ~STATUS.is_in(_NEVER_LOGGED)
    is_traced = is_near(failed, clients, "started_at", _BESIDE_A_REQUEST, "http_status")
    # A crash fails any number of requests with one error, but a server logs each refusal.
    nth_in_minute = pl.int_range(pl.len()).over("server", _MINUTE, IS_CLIENT_ERROR)
    is_explained = (is_logged & (~IS_CLIENT_ERROR | (nth_in_minute < _errors_around(failed, errors)))) | is_traced
    # The server answered these itself, so it was up.
    is_overload = STATUS.is_in([429, 503])
    symptom = pl.when(IS_CLIENT_ERROR).then(pl.lit("http_refusal")).otherwise(pl.lit("http_error"))
    cause = _blamed(
        pl.when(is_overload).then(pl.lit("http_overload")).otherwise(symptom),
        *("http_overload", "http_refusal", "http_error"),
    )
    is_telling = STATUS.is_in([401, 403, 413, 429])
    return failed.with_columns(needs_support=is_explained).with_columns(
        scope=pl.when(IS_CLIENT_ERROR & pl.col("needs_support")).then(pl.lit(UNMATCHED)),
        failures=pl.col("repeats").fill_null(1),
        cause=cause,
        symptom=symptom,
        confidence=pl.when(is_telling).then(pl.lit("likely")).otherwise(pl.lit("suspected")),
        template=pl.when(~IS_CLIENT_ERROR & ~is_overload).then(say("HTTP {}", STATUS)),
        rule=pl.format("{}.http_{}", cause, STATUS),
        parameters=as_parameters({"status": STATUS}),
        statement=say("HTTP {} on an inference route", STATUS)
        + pl.when(STATUS == 400)
        .then(pl.lit(", without the reason; an over-long prompt or a bad schema looks the same"))
        .otherwise(pl.lit("")),
    )
