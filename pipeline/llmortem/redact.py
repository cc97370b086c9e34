"""Keeps keys and tokens out of the lake. Readers apply it to all text that they store."""

import re
from typing import Any

import polars as pl

MASK = "[redacted]"
_LONGEST_SECRET = 300
_NAMES = r"api[-_ ]?keys?|secret(?:[-_]?(?:access[-_])?key)?|passw(?:or)?d|(?:hf|hub|access|auth|session)[-_]token"
SECRET_NAME = re.compile(rf"(?i)(?:{_NAMES}|^token|credentials?)$")

# Each pattern's first group is kept; the rest of the match is the secret.
_PATTERNS = (
    r"""(?i)(\b(?:bearer|authorization['"]?[:=]\s*['"]?(?:basic|token))\s+)[\w.~+/=-]{6,}""",
    rf"""(?i)((?:{_NAMES}|[?&](?:token|key|sig|x-amz-signature))\\?['"]?\s*[:=]\s*)"""
    r"""(?:\[[^\]]*\]|\\?['"][^'"]+['"]|[^\s,&'")}]{5,})""",
    r"""(?i)(--(?:api-key|hf-token|token)['"]?,?\s+['"]?)[^\s'"]+""",
    r"""(\b[A-Z_]*[A-Z]_(?:TOKEN|KEY)\\?['"]?\s*[:=]\s*\\?['"]?)[\w.~+/=-]{8,}""",
    r"(\w://)[^/\s:@]+:[^/\s@]+@",
    r"()\b(?:sk-[\w-]{16,}|hf_[A-Za-z0-9]{20,}|gh[pousr]_[A-Za-z0-9]{20,}|AKIA[0-9A-Z]{16}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]+)",
)
_HINTS = [
    "bearer", "authorization", "api_key", "api-key", "api key", "apikey", "secret", "passw", "_token=", "_token:",
    "_token'", '_token"', "_token\\", "_token ", "-token", "token=", "key=", "_key", "sig=", "signature=", "@",
    "sk-", "hf_", "ghp_", "gho_", "ghu_", "ghs_", "ghr_", "akia", "eyj",
]  # fmt: skip
# Validation errors echo the request that they refuse.
_ECHOES = (
    r"(?m)(input_value=).*?(, input_type=|$)",
    r"""(?m)(\\?['"](?:input|body)\\?['"]: ?).*()$""",
)


def without_secrets(texts: pl.Series) -> pl.Series:
    """The texts with their secrets masked. The patterns run only on rows that could hold one."""
    suspects = texts.str.contains_any(_HINTS, ascii_case_insensitive=True).arg_true()
    if suspects.is_empty():
        return texts
    masked = texts.gather(suspects)
    for pattern in _PATTERNS:
        masked = masked.str.replace_all(pattern, "${1}" + MASK)
    return texts.clone().scatter(suspects, masked)


def without_secret_values(value: Any, name: str = "") -> Any:
    """A JSON value with its secrets masked, whether their names or their shapes give them away."""
    if SECRET_NAME.search(name) and value and not isinstance(value, bool):
        return MASK
    if isinstance(value, dict):
        return {key: without_secret_values(inner, str(key)) for key, inner in value.items()}
    if isinstance(value, list):
        return [without_secret_values(inner) for inner in value]
    if isinstance(value, str):
        return without_secrets(pl.Series([value.encode(errors="replace").decode()]))[0]
    return value


def without_echoes(text: pl.Expr) -> pl.Expr:
    for pattern in _ECHOES:
        text = text.str.replace_all(pattern, "${1}" + MASK + "${2}")
    return text


def excerpts(texts: pl.Series, head: int, tail: int) -> pl.Series:
    """The start and end of each text, without secrets. A secret is masked before a cut can take away its name."""
    text = pl.first()
    wider = texts.to_frame().select(_clipped(text, head + _LONGEST_SECRET, tail + _LONGEST_SECRET)).to_series()
    return without_secrets(wider).to_frame().select(_clipped(text, head, tail)).to_series().alias(texts.name)


def _clipped(text: pl.Expr, head: int, tail: int) -> pl.Expr:
    """Long text cut down to its start and its end."""
    joined = pl.concat_str(text.str.head(head), pl.lit(" … "), text.str.tail(tail))
    return pl.when(text.str.len_chars() > head + tail + 3).then(joined).otherwise(text)
