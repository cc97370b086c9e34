"""Errors in a pasted report that say less than its words, or than another of its errors."""

import polars as pl

from llmortem.catalog import CAUSES

_CAUSE, _SYMPTOM, _RULE = pl.col("cause"), pl.col("symptom"), pl.col("rule")


def without_guesses(found: pl.DataFrame, described: pl.DataFrame) -> pl.DataFrame:
    """The findings, with such errors left unexplained, so that they become evidence of what says more."""
    unexplained = {"cause": CAUSES.blamed_for("logged_error"), "symptom": "logged_error", "rule": None}
    unexplained |= {"confidence": "suspected"}
    for said in described.iter_rows(named=True):
        is_here = (pl.col("path") == said["path"]) & (pl.col("scope") == "event") & (said["cause"] != _CAUSE)
        is_guess = (is_here & _says_less_than(said)).fill_null(False)
        found = found.with_columns(
            pl.when(is_guess).then(pl.lit(value)).otherwise(name).alias(name) for name, value in unexplained.items()
        )
    return found


def _says_less_than(said: dict[str, str]) -> pl.Expr:
    cause, killed = CAUSES[said["cause"]], CAUSES.blamed_for("death")
    is_kill = (killed == _CAUSE) & _SYMPTOM.is_in(["loss", "death"])
    is_explained = (_SYMPTOM.is_in(["fault", "exception"]) & ~pl.col("needs_support") & _RULE.is_not_null()).any()
    # A kill follows from whatever else took the server down.
    is_aftermath = is_kill & (is_explained.over("path") | (said["symptom"] == "loss" and not said["is_vague"]))
    if cause.is_unexplained or not said["is_title"]:
        return is_aftermath
    is_fallback, parameters = _has_tier("fallback"), pl.col("parameters")
    if cause.id in (CAUSES.blamed_for("frozen"), CAUSES.blamed_for("start_hung")):
        # Whoever waits for a process that hangs times out, in its own words.
        is_wait = (
            (_SYMPTOM == "loss")
            & _has_tier("general")
            & pl.col("statement").str.contains("(?i)time[sd]? ?out|timing out")
        )
        return is_aftermath | is_wait | (is_fallback & ~parameters.str.contains('"function":', literal=True))
    # A title is often a loose wording of the exception below it. One about answers or speed is about something else,
    # unless a package raised it: the reporter's own script fails on the bad answer.
    lacks = '"raised":' if said["symptom"] == "loss" else '"library":'
    is_comparison = pl.col("statement").str.contains("AssertionError.*not (?:close|equal)") & (
        said["symptom"] == "notice"
    )
    return is_aftermath | (is_fallback & (is_comparison | ~parameters.str.contains(lacks, literal=True)))


def _has_tier(tier: str) -> pl.Expr:
    return _RULE.is_in(
        [f"{one.id}.{sign.id}" for one in CAUSES.values() for sign in one.signatures if sign.tier == tier]
    )


def without_contested(found: pl.DataFrame, described: pl.DataFrame) -> pl.DataFrame:
    """Nothing is confirmed in a report that also points to another cause, nor by the answers that it shows as examples.

    A report that shows only a kill has mostly left out what came before it.
    """
    said = described.filter((pl.col("is_title") & ~pl.col("is_vague")) | (_SYMPTOM == "notice")).select("path", "cause")
    errors = found.filter(pl.col("scope") == "event", ~pl.col("needs_support").fill_null(False)).select("path", "cause")
    named = pl.concat([said, errors]).filter(~_CAUSE.is_in([*CAUSES.having("is_vague"), CAUSES.blamed_for("death")]))
    contested = named.filter(_CAUSE.n_unique().over("path") > 1)["path"]
    confidence, is_reported = pl.col("confidence"), pl.col("path").is_in(described["path"].implode())
    return found.with_columns(
        confidence=pl.when(is_reported & (CAUSES.blamed_for("death") == _CAUSE))
        .then(pl.lit("suspected"))
        .when(is_reported & (pl.col("path").is_in(contested.implode()) | (pl.col("scope") == "request")))
        .then(confidence.replace("confirmed", "likely"))
        .otherwise(confidence)
    )
