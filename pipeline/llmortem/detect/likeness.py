"""Weighs what the rules found in a report against the causes that its words as a whole are most like."""

import json

import polars as pl

from llmortem.catalog import CAUSES
from llmortem.detect.guesses import has_tier
from llmortem.measures.likeness import known_causes, listed_in

_CAUSE, _SYMPTOM, _CONFIDENCE = pl.col("cause"), pl.col("symptom"), pl.col("confidence")
_IS_EVENT = pl.col("scope") == "event"
# A guess stands if it is so close behind the first cause.
_NEAR = 0.15


def with_likeness(found: pl.DataFrame, is_firm: pl.Expr, described: pl.DataFrame) -> pl.DataFrame:
    """Only a guess is replaced. A known error, a stated symptom or a bad answer can only lose confidence."""
    is_unexplained = _CAUSE.is_in(CAUSES.having("is_unexplained"))
    is_guess = pl.col("rule").str.ends_with(".described") | is_unexplained | (_SYMPTOM == "death")
    is_guess |= has_tier("fallback") & (_CONFIDENCE == "suspected") & _IS_EVENT
    for path, message, stated, is_vague in described.select("path", "message", "cause", "is_vague").iter_rows():
        if not (behind := listed_in(message)) or CAUSES[next(iter(behind))].is_unexplained:
            continue
        is_here = (is_firm & (pl.col("path") == path)).fill_null(False)
        own = found.filter(is_here)
        named = set(own.filter(~is_unexplained)["cause"])
        if (stated in named and not is_vague) or not own.select(is_guess.fill_null(False).all()).item():
            # To read like its own symptom, such as a hang, says nothing against the error behind that.
            unlike = [] if next(iter(behind)) == stated else sorted(set(known_causes()) - set(behind))
            is_unlike = is_here & _CAUSE.is_in(unlike)
            lower = _CONFIDENCE.replace({"confirmed": "likely", "likely": "suspected"})
            found = found.with_columns(confidence=pl.when(is_unlike).then(lower).otherwise(_CONFIDENCE))
        elif named <= set(known_causes()) and not any(gap < _NEAR for cause, gap in behind.items() if cause in named):
            causes = (cause for cause in behind if not CAUSES[cause].is_unexplained)
            found = pl.concat([found.filter(~is_here), _under_first(own, *causes)], how="vertical_relaxed")
    return found


def _under_first(guesses: pl.DataFrame, cause: str, *others: str) -> pl.DataFrame:
    is_down = CAUSES[cause].takes_server_down
    effect = _SYMPTOM.replace(["notice", "refusal", "logged_error"], "loss") if is_down else pl.lit("notice")
    parameters = ({"described": "a fault", **json.loads(text or "{}")} for text in guesses["parameters"])
    return guesses.with_columns(
        cause=pl.lit(cause),
        confidence=pl.lit("suspected"),
        rule=pl.lit(f"{cause}.described"),
        symptom=pl.when(_IS_EVENT).then(effect).otherwise(_SYMPTOM),
        parameters=pl.Series(
            [json.dumps(known | {"next_most_like": others[:2]}) for known in parameters], dtype=pl.String
        ),
        template=None,
    )
