"""Findings for the symptoms that a pasted report describes, where nothing that it shows names a cause."""

import polars as pl

from llmortem.catalog import CAUSES
from llmortem.catalog.described import described_symptoms
from llmortem.lake.store import Lake
from llmortem.lake.tables import SERVER_RUNS, SOURCES


def described_findings(lake: Lake, events: pl.LazyFrame, found: pl.DataFrame) -> pl.DataFrame:
    """`found` holds the other rules' findings for the same events.

    Beside a server's own traffic or gauges a description is only somebody's note, and those decide.
    """
    symptoms = pl.DataFrame(
        [(symptom.message, symptom.cause, symptom.effect) for symptom in described_symptoms()],
        schema=["message", "cause", "symptom"],
        orient="row",
    )
    described = events.filter(kind="description").collect().join(symptoms, on="message")
    if described.is_empty():
        return pl.DataFrame()
    is_elsewhere = ~pl.col("path").is_in(described["path"].implode())
    has_served = not lake.read(SERVER_RUNS).filter(is_elsewhere, pl.col("ready_at").is_not_null()).is_empty()
    has_traffic = not lake.read(SOURCES).filter(is_elsewhere, pl.col("kind").is_in(["requests", "samples"])).is_empty()
    firm = found.filter(
        pl.col("scope").is_in(["event", "request", "window"]), ~pl.col("needs_support").fill_null(False)
    )
    vague = [*CAUSES.having("is_unexplained"), CAUSES.blamed_for("death")]
    if has_served or has_traffic or not firm["cause"].is_in(vague).all():
        return pl.DataFrame()
    return described.filter(pl.lit(firm.is_empty()) | ~pl.col("cause").is_in(vague)).select(
        "server", "is_dated", "path", "line", "cause", "symptom",
        scope=pl.lit("event"), confidence=pl.lit("suspected"), needs_support=False, weight=1.0, statement="message",
        started_at="logged_at", ended_at="logged_at", rule=pl.format("{}.described", "cause"),
        parameters=pl.struct(described="message").struct.json_encode(),
    )  # fmt: skip
