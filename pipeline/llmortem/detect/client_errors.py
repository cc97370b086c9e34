"""Matches the errors that clients got against the catalogue's signatures."""

import polars as pl

from llmortem.catalog import Run
from llmortem.catalog.matcher import Match, Matcher, SeenError, current_matcher
from llmortem.detect.errors import with_derived

SHAPE = pl.col("error").str.replace_all(r"[\w-]*\d{4}[\w-]*", "#").hash()
"""Errors that differ only in ids and large numbers are matched once."""
_COLUMNS = ("cause", "confidence", "rule", "parameters")
# A refusal may quote the request, so only a signature for refusals can say what an HTTP 4xx means.
_EFFECTS = {"refusal": ("refusal",), "failure": ("refusal", "outside_proof", "fault", "notice")}


def client_errors(requests: pl.LazyFrame) -> pl.DataFrame:
    """For each `error_shape` and `is_client_error` that a signature fits: `error_cause`, `error_rule` and so on."""
    matcher = current_matcher()
    distinct = (
        requests.drop_nulls("error")
        .group_by("error_shape", "is_client_error")
        .agg(pl.col("error").min())
        .with_columns(literals=pl.col("error").str.to_lowercase().str.extract_many(matcher.literals, overlapping=True))
        .collect()
    )
    rows = []
    for shape, is_client_error, error, literals in distinct.iter_rows():
        match = _best(matcher, error, literals, _EFFECTS["refusal" if is_client_error else "failure"])
        if match and match.cause:
            parameters = with_derived(match.cause, match.parameters)
            is_refusal = match.signature.effect == "refusal"
            rows.append(
                (shape, is_client_error, is_refusal, match.cause.id, match.signature.confidence, match.rule, parameters)
            )
    schema = {"error_shape": pl.UInt64, "is_client_error": pl.Boolean, "error_is_refusal": pl.Boolean}
    return pl.DataFrame(rows, schema=schema | {f"error_{name}": pl.String for name in _COLUMNS}, orient="row")


def _best(matcher: Matcher, error: str, literals: list[str], effects: tuple[str, ...]) -> Match | None:
    """A client's traceback shows the client's own code, so signatures for frames and exception types are left out."""
    return next(
        (
            match
            for match in matcher.matches(SeenError(error, Run(), "handling_request"), literals)
            if match.cause
            and match.signature.effect in effects
            and not (match.signature.needs_support or match.signature.is_structural)
        ),
        None,
    )
