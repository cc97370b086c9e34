"""What a pasted report says in words, weighed against what it shows."""

import polars as pl

from llmortem.catalog import CAUSES
from llmortem.catalog.described import QUOTED, described_symptoms
from llmortem.detect.guesses import without_contested, without_guesses
from llmortem.detect.likeness import with_likeness
from llmortem.lake.store import Lake
from llmortem.lake.tables import SERVER_RUNS, SOURCES
from llmortem.measures.likeness import OPENING

_CAUSE, _SYMPTOM = pl.col("cause"), pl.col("symptom")
_IS_FIRM = pl.col("scope").is_in(["event", "request", "window"]) & ~pl.col("needs_support").fill_null(False)


def with_descriptions(lake: Lake, events: pl.LazyFrame, found: pl.DataFrame) -> pl.DataFrame:
    """The other rules' findings, and the symptom that a report describes if those name no cause.

    Beside a server's own traffic or gauges a description is only somebody's note, and those decide.
    """
    said = events.filter((pl.col("kind") == "description") | (pl.col("logger") == QUOTED)).collect()
    if said.is_empty():
        return found
    is_elsewhere = ~pl.col("path").is_in(said["path"].implode())
    has_served = not lake.read(SERVER_RUNS).filter(is_elsewhere, pl.col("ready_at").is_not_null()).is_empty()
    has_traffic = not lake.read(SOURCES).filter(is_elsewhere, pl.col("kind").is_in(["requests", "samples"])).is_empty()
    if has_served or has_traffic:
        return found
    vague = [*CAUSES.having("is_unexplained"), CAUSES.blamed_for("death")]
    described = _described(said)
    found = without_guesses(_without_outranked(found, described), described)
    found = without_contested(found, described)
    stated, firm = described.drop("outranks", "is_vague", "is_title", "message"), found.filter(_IS_FIRM)
    # A refused request does not explain a slow server.
    if described["cause"].is_in(CAUSES.having("slows_requests")).any():
        firm = firm.filter(~_CAUSE.is_in(CAUSES.having("is_callers_fault")))
    if firm.filter(~_CAUSE.is_in(vague), _SYMPTOM != "timeout").is_empty():
        stated = stated.filter(pl.lit(firm.is_empty()) | ~_CAUSE.is_in(vague))
        found = pl.concat([found, stated], how="diagonal_relaxed")
    return with_likeness(_as_one_failure(found, _IS_FIRM & ~is_elsewhere), _IS_FIRM, described)


def _described(said: pl.DataFrame) -> pl.DataFrame:
    symptoms = pl.DataFrame(
        [(s.message, s.cause, s.effect, s.is_vague, [*s.outranks, *s.refines]) for s in described_symptoms()],
        schema=["described", "cause", "symptom", "is_vague", "outranks"],
        schema_overrides={"outranks": pl.List(pl.String)},
        orient="row",
    ).unique("described", keep="first")
    records = said.filter(kind="description").with_columns(described=pl.col("message").str.extract(r"^[^:.]*", 0))
    return records.join(symptoms, on="described").select(
        "server", "is_dated", "path", "line", "cause", "symptom", "outranks", "is_vague", "message",
        is_title=pl.col("line") == 1, statement=pl.col("message").str.split(OPENING).list.first(),
        scope=pl.lit("event"), confidence=pl.lit("suspected"), needs_support=False, weight=1.0,
        started_at="logged_at", ended_at="logged_at", rule=pl.format("{}.described", "cause"),
        parameters=pl.struct("described").struct.json_encode(),
    )  # fmt: skip


def _without_outranked(found: pl.DataFrame, described: pl.DataFrame) -> pl.DataFrame:
    """A report shows its answers to make a point. That they end at the limit which it set for them is beside it."""
    for path, cause, outranked in described.select("path", "cause", "outranks").iter_rows():
        is_example = (pl.col("scope") == "request") & (pl.col("path") == path) & (cause != _CAUSE)
        is_beside_point = _CAUSE.is_in(outranked) | (
            _SYMPTOM.is_in(["cut_off", "reached_limit"]) & (cause != "unknown")
        )
        found = found.filter(~(is_example & is_beside_point).fill_null(False))
    return found


def _as_one_failure(found: pl.DataFrame, is_reported: pl.Expr) -> pl.DataFrame:
    """A report is about one failure. Its scraps of errors belong to that, and are no failures of their own."""
    is_unexplained = _CAUSE.is_in(CAUSES.having("is_unexplained"))
    is_scrap, is_named = is_reported & is_unexplained, is_reported & ~is_unexplained
    fatal_cause = _CAUSE.filter(is_named & _SYMPTOM.is_in(["fault", "loss", "exception", "death"])).first().over("path")
    is_fatal = fatal_cause.is_not_null()
    is_aftermath = is_scrap & is_fatal & _SYMPTOM.is_in(["logged_error", "exception"])
    named = _CAUSE.filter(is_named).first().over("path")
    is_taken = is_scrap & ~is_fatal & named.is_not_null() & ~_SYMPTOM.is_in(["exception", "death"])
    first_template = pl.when(is_scrap).then("template").drop_nulls().first().over("path")
    return found.with_columns(
        symptom=pl.when(is_aftermath).then(pl.lit("death")).otherwise(_SYMPTOM),
        cause=pl.when(is_taken).then(named).when(is_scrap & is_fatal).then(fatal_cause).otherwise(_CAUSE),
        template=pl.when(is_taken | (is_scrap & is_fatal))
        .then(None)
        .when(is_scrap)
        .then(first_template)
        .otherwise("template"),
    )
