"""Where the rules only guess at a report's cause, gives it the cause that its words as a whole are most like."""

import json

import polars as pl

from llmortem.catalog import CAUSES
from llmortem.measures.likeness import known_causes, listed_in

_CAUSE, _SYMPTOM, _CONFIDENCE = pl.col("cause"), pl.col("symptom"), pl.col("confidence")
_IS_EVENT = pl.col("scope") == "event"
# A rule's guess stands if it is so close behind the first cause, or if that one scores so little.
_NEAR, _WEAK = 0.15, -0.4


def with_likeness(found: pl.DataFrame, is_firm: pl.Expr, described: pl.DataFrame) -> pl.DataFrame:
    """Only a guess is replaced. A known error, a stated symptom or a bad answer stands."""
    is_unexplained = _CAUSE.is_in(CAUSES.having("is_unexplained"))
    is_guess = pl.col("rule").str.ends_with(".described") | is_unexplained | (_SYMPTOM == "death")
    # A fallback that tests a setting, or what the report blames, knows more than the words do.
    plain = [f"{c.id}.{s.id}" for c in CAUSES.values() for s in c.signatures if s.tier == "fallback" and not s.settings]
    is_guess |= pl.col("rule").is_in(plain) & (_CONFIDENCE == "suspected") & _IS_EVENT
    # Beside another file that names a cause, a guess could take that one for its consequence.
    naming = set(found.filter(is_firm, ~is_unexplained)["path"])
    for path, message, stated, is_vague in described.select("path", "message", "cause", "is_vague").iter_rows():
        if not naming <= {path} or not (scores := listed_in(message)) or CAUSES[next(iter(scores))].is_unexplained:
            continue
        is_here = (is_firm & (pl.col("path") == path)).fill_null(False)
        own = found.filter(is_here)
        named = set(own.filter(~is_unexplained)["cause"])
        is_open = own.select(is_guess.fill_null(False).all()).item() and (is_vague or stated not in named)
        if is_open and all(_gives_way(cause, scores) for cause in named):
            causes = (cause for cause in scores if not CAUSES[cause].is_unexplained)
            found = pl.concat([found.filter(~is_here), _under_first(own, *causes)], how="vertical_relaxed")
    return found


def _gives_way(guess: str, scores: dict[str, float]) -> bool:
    best = max(scores.values())
    return guess in known_causes() and best > _WEAK and (guess not in scores or scores[guess] < best - _NEAR)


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
