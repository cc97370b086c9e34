"""Keeps keys, tokens and users' text out of the lake.

Readers apply these to all text that they store, and `rebuild` to what older releases stored, so applying one twice
must change nothing more. In each pattern the groups are kept, and what lies between them is masked.
"""

import hashlib
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import polars as pl

from llmortem.text.quotes import MAY_QUOTE, mask_echoes_of, mask_quoted_values, possible_echoes
from llmortem.text.secrets import (
    BARE_TOKEN,
    MAY_HOLD_ONE_CASE_KEY,
    MAY_HOLD_RANDOM_TOKEN,
    MAY_HOLD_SECRET,
    MAY_HOLD_WORDLESS_TOKEN,
    MAY_NAME_KEY,
    MAY_NAME_SECRET,
    has_no_words,
    mask_one_case_keys,
    mask_secrets,
    mask_tokens,
    named_keys,
    random_part,
)
from llmortem.text.secrets import MASK as MASK
from llmortem.text.secrets import SECRET_NAME as SECRET_NAME

NAME_COLUMNS = ("request_id", "custom_id", "model", "caller")
"""Clients choose these, and some put a key there."""
_LONGEST_SECRET = 300
# Enough to share the cost of building a search, and few enough that it stays small if all of them differ.
_ERRORS_PER_SEARCH = 100
_QUOTE = r"""\\?['"]"""
# A string that was cut short runs to the end of its line.
_STRING = r"""(?:'(?:[^'\\\n]|\\.)*(?:'|\\?$)|"(?:[^"\\\n]|\\.)*(?:"|\\?$))"""
_TEXT_NAMES = (
    r"(?:\w+_)?(?:prompts?|texts?|content|reasoning|thinking|arguments|instructions|system|query|documents|messages"
    r"|refusal|suffix|output)"
)
# Under these keys, errors and engines put words of their own. Any other key's sentence is taken for a user's.
_SAFE_KEYS = r"msg|message|error|detail|reason|type|code|param|status"
_KEEP = "\x00"
_USER_TEXT = (
    r"(input_value=).*?(, input_type=|$)",
    rf"({_QUOTE}(?:input|body){_QUOTE}: ?).*",
    rf"""(\\+['"]{_TEXT_NAMES}\\+['"]: ?).*""",
    rf"""((?:['"]{_TEXT_NAMES}['"]: ?|\b{_TEXT_NAMES}=)\[?){_STRING}(?:, ?{_STRING})*""",
    rf"(?i)(\b(?:prompt|generated text|content|output|text|original|transformed): \[?){_STRING}",
    r"""(['"][\w-]+['"]: ?)(?:'[^'\n]*(?: [^'\n ]+){2}[^'\n]*'|"[^"\n]*(?: [^"\n ]+){2}[^"\n]*")""",
    r"""((?:(?:token|input|output)_ids['"]?|Accepted tokens)(?:=|: ?)(?:array\('\w', )?)[\[(]\d[\d, ]*(?:[\])]|$)""",
    r"(Parsed value ').*(' of parameter)",
    r"(response_body=|Unexpected content part: |Only string content is supported, but got |Invalid data URL format: "
    r"|(?i:model[ _]output|delta_text|payload|request body): |using error placeholder: |Messages: `"
    r"|tokens remaining in message header: ).+",
    r"(;base64,)[\w+/=]+",
    r"(⟦).*(⟧)",
)
_ANY_USER_TEXT = "(?m)" + "|".join(f"(?:{pattern})" for pattern in _USER_TEXT)


def masked_rows(texts: pl.Series, suspect: str | list[str], mask: Callable[[str], str]) -> pl.Series:
    """Few texts match `suspect`, a pattern or literals, and those repeat, so Python sees each of them once."""
    rows = (texts.str.contains(suspect) if isinstance(suspect, str) else texts.str.contains_any(suspect)).arg_true()
    if rows.is_empty():
        return texts
    suspects = texts.gather(rows)
    distinct = suspects.unique()
    return texts.clone().scatter(rows, suspects.replace_strict(distinct, [mask(text) for text in distinct]))


def without_secrets(texts: pl.Series) -> pl.Series:
    return masked_rows(texts, MAY_HOLD_SECRET, mask_secrets)


def without_bare_keys(texts: pl.Series) -> pl.Series:
    """Free text without the hexadecimal and random words that nothing names. Each different word is judged once."""
    texts = masked_rows(texts, MAY_HOLD_ONE_CASE_KEY, mask_one_case_keys)
    suspects = texts.filter(texts.str.contains(MAY_HOLD_WORDLESS_TOKEN))
    if suspects.is_empty():
        return texts
    words = suspects.unique().str.extract_all(BARE_TOKEN).explode().unique().drop_nulls()
    words = words.filter(words.str.contains(MAY_HOLD_WORDLESS_TOKEN))
    parts = {
        word: part for word in words.filter(words.str.contains(MAY_HOLD_RANDOM_TOKEN)) if (part := random_part(word))
    }
    wordless = {word for word in words if word not in parts and has_no_words(word)}
    mask = partial(mask_tokens, random_parts=parts, wordless=wordless)
    return masked_rows(texts, [*parts, *wordless], mask) if parts or wordless else texts


def keys_named_in(texts: pl.Series) -> list[str]:
    return sorted({key for text in texts.filter(texts.str.contains(MAY_NAME_KEY)).unique() for key in named_keys(text)})


def without_keys(texts: pl.Series, keys: list[str]) -> pl.Series:
    """Texts without keys that are known from elsewhere, wherever one is not part of a longer name."""
    any_key = re.compile(rf"(?<![\w-])(?:{'|'.join(map(re.escape, sorted(keys, reverse=True)))})(?![\w-])")
    # polars searches for a pattern of a few short literals ten times as quickly as for a list of them.
    return masked_rows(texts, "|".join(pl.escape_regex(key[:16]) for key in keys), partial(any_key.sub, MASK))


def without_stop_text(stops: pl.Expr) -> pl.Expr:
    """A stop string is the caller's own text, unless it is a special token, punctuation or SGLang's report of NaN."""
    return (
        pl.when(~stops.str.contains(r"^(?:<[\w|/｜▁]+>|\[/?[A-Z_]+\]|\W*|NaN happened)$"))
        .then(pl.lit(MASK))
        .otherwise(stops)
    )


def without_user_text(texts: pl.Series) -> pl.Series:
    """Any messages, without the prompts, answers and token ids that they print under a known name."""
    rows = texts.str.contains(_ANY_USER_TEXT).arg_true()
    if rows.is_empty():
        return texts
    masked = texts.gather(rows).str.replace_all(rf"""(['"](?:{_SAFE_KEYS}))(['"]:)""", "${1}" + _KEEP + "${2}")
    for pattern in _USER_TEXT:
        masked = masked.str.replace_all(f"(?m){pattern}", "${1}" + MASK + "${2}")
    return texts.clone().scatter(rows, masked.str.replace_all(_KEEP, "", literal=True))


def without_request_values(errors: pl.Series) -> pl.Series:
    """Errors about a request, which may quote any part of it under any name."""
    return without_bare_keys(masked_rows(without_user_text(errors), MAY_QUOTE, mask_quoted_values))


def without_echoes(errors: pl.Series, prompts: pl.Series) -> pl.Series:
    """Errors without the stretches that repeat their own prompts. Few do, and one pass over a prompt rules it out."""
    rows: list[int] = []
    for first in range(0, len(errors), _ERRORS_PER_SEARCH):
        some = slice(first, first + _ERRORS_PER_SEARCH)
        if openings := {opening for error in errors[some].unique() for _, opening in possible_echoes(error)}:
            rows += (prompts[some].str.contains_any(list(openings)).arg_true() + first).to_list()
    return errors.clone().scatter(rows, [mask_echoes_of(prompts[row], errors[row]) for row in rows]) if rows else errors


def without_secret_names(names: pl.Series) -> pl.Series:
    """Ids and names, with a digest in place of any that is a key, so that different ones stay different."""
    # Some servers' request ids are random words, so that alone does not make a name a key.
    masked = masked_rows(names, MAY_NAME_SECRET, mask_secrets)
    if masked is names or (rows := (masked != names).arg_true()).is_empty():
        return names
    digests = (hashlib.blake2b(name.encode(), digest_size=4).hexdigest() for name in names.gather(rows))
    return names.clone().scatter(rows, [f"redacted-{digest}" for digest in digests])


def without_secret_values(value: Any, name: str = "") -> Any:
    """A JSON value with its secrets masked, whether their names or their shapes give them away."""
    if SECRET_NAME.search(name) and value and not isinstance(value, bool):
        return MASK
    if isinstance(value, dict):
        return {key: without_secret_values(inner, str(key)) for key, inner in value.items()}
    if isinstance(value, list):
        return [without_secret_values(inner) for inner in value]
    if isinstance(value, str):
        return mask_secrets(value.encode(errors="replace").decode())
    return value


def excerpts(texts: pl.Series, head: int, tail: int) -> pl.Series:
    """The start and end of each text, without secrets. A secret is masked before a cut can take away its name."""
    text = pl.first()
    wider = texts.to_frame().select(_clipped(text, head + _LONGEST_SECRET, tail + _LONGEST_SECRET)).to_series()
    return without_secrets(wider).to_frame().select(_clipped(text, head, tail)).to_series().alias(texts.name)


def _clipped(text: pl.Expr, head: int, tail: int) -> pl.Expr:
    """Long text cut down to its start and its end."""
    joined = pl.concat_str(text.str.head(head), pl.lit(" … "), text.str.tail(tail))
    return pl.when(text.str.len_chars() > head + tail + 3).then(joined).otherwise(text)
