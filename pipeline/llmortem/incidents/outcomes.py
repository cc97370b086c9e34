"""Says where each failure ended up: in an incident, in the background, judged harmless, or unexplained.

It compares the findings before and after weighing. A failure that weighing dropped is harmless only for a reason that
is named here. Any other is unexplained, and no summary then says "No incidents".
"""

import polars as pl

from llmortem.detect.counted_failures import COUNTED
from llmortem.detect.errors import HARMLESS
from llmortem.detect.failed_records import DURING_A_STOP, UNMATCHED
from llmortem.detect.unreported import OUTAGE
from llmortem.incidents.spans import END, HOUR, SECOND, START, touching
from llmortem.lake.tables import OUTCOMES

UNFINISHED_START = "unfinished_start"
"""The scope of a start that never got ready, and that no incident explains."""

_SCOPE, _SYMPTOM, _OUTCOME = pl.col("scope"), pl.col("symptom"), pl.col("outcome")
# An access line or a state dump comes within seconds of the failure that it repeats, but may borrow an older time.
_SAME_FAILURE_US = 120 * SECOND
_WEAK_SIGNS = {
    "aborted": "Cancelled by the caller, at no common deadline and during no fault.",
    "incomplete": "The record lacks a finish reason, and nothing else shows a fault.",
    "fsm_desync": "The grammar rejected a token, and no request failed of it.",
    "dropped": DURING_A_STOP,
    **dict.fromkeys(("outside_proof", "fault", "loss", "notice", "refusal"), "The server did not fail with it."),
}
_KIND = (
    pl.when(_SCOPE == UNFINISHED_START).then(pl.lit("start"))
    .when((_SCOPE == "request") | (_SYMPTOM == "request")).then(pl.lit("request"))
    .when(_SYMPTOM == OUTAGE).then(pl.lit("outage"))
    .when(pl.col("rule").str.ends_with(COUNTED)).then(pl.lit("counted_request"))
    .when(_SYMPTOM.is_in(["http_error", "http_refusal"])).then(pl.lit("access_line"))
    .otherwise(pl.lit("logged_error"))
)  # fmt: skip
_DECIDED = ("outcome", "cause", "incident_id")


def account_for(found: pl.DataFrame, weighed: pl.DataFrame, orderly_stops: pl.DataFrame) -> pl.DataFrame:
    """Rows of `outcomes`, from the findings as the rules wrote them and those that stand after weighing."""
    outcome = pl.when(pl.col("incident_id").is_null()).then(pl.lit("background")).otherwise(pl.lit("incident"))
    standing = weighed.with_columns(outcome=outcome)
    # Findings that weighing made stand for no records.
    decided = standing.drop_nulls("failures").select("id", *_DECIDED)
    kept = found.drop("cause").join(decided, on="id", validate="1:1")
    # A request with a fault in its answer has failed, whatever its status.
    kept = kept.with_columns(failures=pl.when(_SCOPE == "request").then(1).otherwise("failures"))
    request = ("day", "request_key")
    dropped = (
        found.filter(pl.col("failures") > 0)
        .join(decided, on="id", how="anti")
        .join(standing.filter(_SCOPE == "request"), on=request, how="anti")
        .sort("id")
        .filter((_SCOPE != "request") | pl.struct(request).is_last_distinct())
    )
    rows = pl.concat([kept, _outcomes_of_dropped(dropped, standing, orderly_stops)], how="diagonal_relaxed")
    return _by_hour(rows.filter(pl.col("failures") > 0))


def _outcomes_of_dropped(dropped: pl.DataFrame, standing: pl.DataFrame, orderly_stops: pl.DataFrame) -> pl.DataFrame:
    is_in_stop = pl.lit(touching(dropped, orderly_stops, 0)).is_not_null() & (_KIND == "logged_error")
    reason = pl.coalesce(
        pl.when(_SCOPE.is_in([HARMLESS, UNMATCHED])).then(pl.col("parameters").str.json_path_match("$.reason")),
        pl.when("needs_support").then(_SYMPTOM.replace_strict(_WEAK_SIGNS, default=None)),
        pl.when(is_in_stop).then(pl.lit(DURING_A_STOP)),
    )
    rows = dropped.with_columns(reason=reason).drop("cause").sort("start")
    # A log's line about a failure that stands is part of that failure.
    failures = standing.filter(_SCOPE != "window").sort("start", "id")
    is_line = _KIND.is_in(["access_line", "logged_error", "outage"]) & (_SCOPE != HARMLESS)
    for key in ("place", "deployment"):
        rows = rows.join_asof(
            failures.select(key, "start", pl.struct(_DECIDED).alias(f"by_{key}")),
            on="start",
            by=key,
            strategy="nearest",
            tolerance=_SAME_FAILURE_US,
            check_sortedness=False,
        )
    # Only an access line can repeat a failure that a client saw, on whichever replica.
    nearest = pl.coalesce("by_place", pl.when(_KIND == "access_line").then("by_deployment"))
    rows = rows.with_columns(nearest=pl.when(is_line).then(nearest)).drop("by_place", "by_deployment").unnest("nearest")
    fallback = pl.when(pl.col("reason").is_null()).then(pl.lit("unexplained")).otherwise(pl.lit("harmless"))
    return rows.with_columns(outcome=_OUTCOME.fill_null(fallback), reason=pl.when(_OUTCOME.is_null()).then("reason"))


def _by_hour(rows: pl.DataFrame) -> pl.DataFrame:
    keys = ("server", "deployment", "kind", *_DECIDED, "reason")
    hours = (
        rows.with_columns(kind=_KIND)
        .sort("start", "path", "line")
        .group_by(*keys, (START // HOUR).alias("hour"), maintain_order=True)
        .agg(
            pl.col("path", "line").first(),
            first_at=START.min(),
            last_at=END.max(),
            records=pl.col("failures").sum(),
            message=pl.col("statement").filter(_OUTCOME.is_in(["harmless", "unexplained"])).first(),
        )
    )
    return OUTCOMES.conform(hours).sort("first_at", *keys)
