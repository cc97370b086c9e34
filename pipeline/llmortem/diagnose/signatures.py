"""Matches log records against the user's signatures, then the causes'."""

from typing import get_args

import polars as pl
import regex

from llmortem.catalog import CAUSES
from llmortem.catalog.model import Effect, Signature
from llmortem.diagnose.messages import FOLLOW_ON, HARMLESS, QUOTE_CHARS, line_with, own_exception, template_of
from llmortem.errors import LlmortemError
from llmortem.settings import Settings

_KIND, _GIST, _SYMPTOM = pl.col("kind"), pl.col("gist"), pl.col("symptom")
_SIGNATURES: list[tuple[str, Signature]] = sorted(
    ((cause.id, signature) for cause in CAUSES.values() for signature in cause.signatures),
    key=lambda pair: (pair[1].while_starting, bool(pair[1].raised_in), get_args(Effect).index(pair[1].effect)),
)


def _holds_unlevelled(cause: str, signature: Signature) -> bool:
    """Drivers, NCCL and shells print without a level, and so does all of SGLang."""
    return signature.at_any_level or CAUSES[cause].family == "Process"


ANY_UNLEVELLED = "|".join(
    f"(?:{own.message})" for cause, own in _SIGNATURES if own.message and _holds_unlevelled(cause, own)
)


def labels(cause: str, symptom: str, confidence: str) -> dict[str, pl.Expr]:
    return {"cause": pl.lit(cause), "symptom": pl.lit(symptom), "confidence": pl.lit(confidence)}


def _applies(cause: str, signature: Signature) -> pl.Expr:
    holds = pl.col("raised_in" if signature.raised_in else "gist").str.contains(
        signature.raised_in or signature.message
    )
    if not signature.at_any_level:
        holds &= _KIND != "warning"
    holds &= (_KIND != "other") | (pl.col("level").is_null() & pl.lit(_holds_unlevelled(cause, signature)))
    if signature.while_starting:
        holds &= pl.col("is_starting") & pl.col("is_fatal")
    if signature.effect == "refusal":
        # A bad request that gets past validation and kills the engine is a crash.
        holds &= (_KIND != "engine_death") & ~pl.col("is_starting")
    return holds


def classify(texts: pl.DataFrame, settings: Settings) -> pl.DataFrame:
    """Add a cause, symptom and statement to each distinct `gist` that means something."""
    first = pl.coalesce(pl.when(_applies(cause, signature)).then(n) for n, (cause, signature) in enumerate(_SIGNATURES))
    parts, texts = [], texts.with_columns(is_users=False)
    for own in settings.signatures:
        quotes = pl.Series([_search(own.pattern, gist, settings) for gist in texts["gist"]], dtype=pl.String)
        effect = {"Process": "fault", "Start-up": "fault", "Client": "refusal"}.get(CAUSES[own.cause].family, "notice")
        statement = pl.concat_str(
            pl.lit(own.note or None, pl.String), quotes.drop_nulls(), separator=": ", ignore_nulls=True
        )
        parts.append(
            texts.filter(quotes.is_not_null()).with_columns(
                **labels(own.cause, effect, "likely"), statement=statement, is_users=True
            )
        )
        texts = texts.filter(quotes.is_null())
    texts = texts.with_columns(signature=first)
    for (number,), matched in texts.drop_nulls("signature").partition_by("signature", as_dict=True).items():
        cause, signature = _SIGNATURES[int(str(number))]
        quote = pl.coalesce(line_with(_GIST, signature.raised_in or signature.message), own_exception(_GIST))
        parts.append(
            matched.with_columns(
                **labels(cause, signature.effect, signature.confidence),
                rule=pl.lit(f"{cause}.{signature.id}"),
                # Bare output may be anybody's, so it counts only beside a death.
                needs_support=pl.lit(signature.needs_support)
                | ((_KIND == "other") & pl.lit(not signature.at_any_level)),
                statement=pl.coalesce(own_exception(_GIST), quote) if cause == "invalid_request" else quote,
            )
        )
    rest = texts.filter(pl.col("signature").is_null() & _KIND.is_in(["error", "engine_death"]))
    exception = pl.col("exception")
    symptom = (
        pl.when(exception.is_not_null() & pl.col("is_fatal")).then(pl.lit("exception"))
        .when(exception.is_not_null()).then(pl.lit("logged_error"))
        .when((_KIND == "engine_death") | _GIST.str.contains(f"(?m){FOLLOW_ON}")).then(pl.lit("death"))
        .when(~_GIST.str.contains(f"(?m){HARMLESS}") & (_GIST != "")).then(pl.lit("logged_error"))
    )  # fmt: skip
    quote = pl.coalesce(exception, line_with(_GIST, f"(?m){FOLLOW_ON}"), line_with(_GIST, r"\S"))
    rest = (
        rest.with_columns(exception=own_exception(_GIST))
        .with_columns(symptom=symptom, statement=quote)
        .drop_nulls("symptom")
    )
    parts.append(
        rest.with_columns(
            cause=_SYMPTOM.replace_strict(
                {"exception": "engine_bug", "death": "engine_killed"}, default="unknown", return_dtype=pl.String
            ),
            confidence=pl.when((_SYMPTOM == "exception") & ~pl.col("is_starting"))
            .then(pl.lit("likely"))
            .otherwise(pl.lit("suspected")),
            template=pl.when(_SYMPTOM == "logged_error").then(template_of(pl.col("statement"))),
            needs_support=False,
            rule=pl.lit(None, pl.String),
        )
    )
    return pl.concat(parts, how="diagonal_relaxed")


def _search(pattern: str, gist: str, settings: Settings) -> str | None:
    limit = settings.thresholds.signature_timeout_s
    try:
        found = regex.search(pattern, gist, timeout=limit)
    except TimeoutError:
        raise LlmortemError(
            f"The signature {pattern!r} ran for more than {limit} s on one log message. Simplify it under "
            "[[signatures]] in llmortem.toml, and run again; nothing was lost."
        ) from None
    return gist[gist.rfind("\n", 0, found.start()) + 1 :].partition("\n")[0][:QUOTE_CHARS] if found else None
