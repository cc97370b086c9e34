"""Keeps keys, tokens and users' text out of the lake.

Readers apply these to all text that they store, and `rebuild` to what older releases stored, so applying one twice
must change nothing more. In each pattern the groups are kept, and what lies between them is masked.
"""

import hashlib
import re
from collections.abc import Sequence
from typing import Any

import polars as pl

MASK = "[redacted]"
NAME_COLUMNS = ("request_id", "model", "caller")
"""Clients choose these, and some put a key there."""
_LONGEST_SECRET = 300
_NAMES = (
    r"api[-_ ]?keys?|secret(?:[-_]?(?:access[-_])?key)?|pass(?:w(?:or)?d|phrase)"
    r"|(?:hf|hub|access|auth|session|api|refresh|sas|bearer|security)[-_]token|(?:access|private|account)[-_]?key(?:_id)?"
)
# These name a secret only as a whole key: `eos_token` and `token: 5` do not.
_WHOLE_NAMES = r"token|auth|(?:proxy-)?authorization|(?:set-)?cookie|credentials?"
SECRET_NAME = re.compile(rf"(?i)(?:{_NAMES}|^(?:{_WHOLE_NAMES})|credentials?|(?-i:_TOKEN|_KEY))$")

_QUOTE = r"""\\?['"]"""
_VARIABLE = r"\b[A-Z_]*[A-Z]_(?:TOKEN|KEY|PASS|PAT|CREDENTIALS?)"
_FLAG_VALUE = r"""['"]?(?:[^\s'"-][^\s'"]{5,}|[^\s'"-]*\d[^\s'"]*)"""
_SECRETS = (
    r"""(?i)(\b(?:bearer|authorization\W{1,8}(?:b['"])?(?:basic|token))\s+)[\w.~+/=-]{6,}""",
    # The quotes stay, so that JSON is still JSON. A header may be a pair: (b'x-api-key', b'...').
    rf"""(?i)((?:(?:{_NAMES})(?:{_QUOTE})?\s*[:=]|{_QUOTE}(?:{_WHOLE_NAMES}){_QUOTE}\s*:|\btoken="""
    rf"""|\(b?{_QUOTE}(?:[\w-]*(?:{_NAMES})|{_WHOLE_NAMES}){_QUOTE},)\s*b?{_QUOTE})(?:[^'"\\\n]|\\[^'"])+""",
    rf"""(?i)((?:{_NAMES}|[?&](?:token|key|sig|x-amz-(?:signature|credential)))(?:{_QUOTE})?\s*[:=][ \t]*)"""
    r"""(?:\[[^\]]*\]|[^\s,&'"\\)}]{2}[^\s,&'")}]{3,})""",
    rf"""(?i)(--api[-_]k\w*['"]?,?\s+(?:- )?){_FLAG_VALUE}(?:['"]?,?[ \t]+{_FLAG_VALUE})*""",
    rf"""(?i)(--(?:[\w-]*(?:{_NAMES})|token)(?:['"]?,?\s+(?:- )?|=)){_FLAG_VALUE}""",
    rf"""({_VARIABLE}(?:{_QUOTE})?(?:\s*[:=]|\s+value:)\s*(?:{_QUOTE})?)[\w.~+/=-]{{8,}}""",
    r"""(\w://)[^/\s'"]+(@)""",
    r"()\b(?:sk-[\w-]{16,}|hf_[A-Za-z0-9]{20,}|gh[pousr]_[A-Za-z0-9]{20,}|github_pat_\w{20,}|A[KS]IA[0-9A-Z]{16}"
    r"|(?:nvapi|xox[abp]|glpat)-[\w-]{16,}|AIza[\w-]{30,}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]+)",
)
_HINTS = [
    "bearer", "auth", "api_k", "api-k", "api key", "apikey", "secret", "passw", "passph", "_pass", "_token=",
    "_token:", "token'", 'token"', "token\\", "_token ", "_token\n", "-token", "token=", "key=", "_key", "-key",
    "sskey", "tekey", "ntkey", "_pat", "sig=", "signature=", "credential", "cookie", "@", "sk-", "hf_", "ghp_", "gho_",
    "ghu_", "ghs_", "ghr_", "akia", "asia", "nvapi-", "xox", "glpat-", "aiza", "eyj",
]  # fmt: skip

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
    r"""(/[^\s'"?]*\?)[^\s'"=]+=[^\s'"]*[^\s'"),.:]""",
)
_ANY_USER_TEXT = "(?m)" + "|".join(f"(?:{pattern})" for pattern in _USER_TEXT)


def _masked(text: pl.Expr, patterns: Sequence[str]) -> pl.Expr:
    for pattern in patterns:
        text = text.str.replace_all(f"(?m){pattern}", "${1}" + MASK + "${2}")
    return text


def without_secrets(texts: pl.Series) -> pl.Series:
    """The texts with their secrets masked. The patterns run only on rows that could hold one."""
    suspects = texts.str.contains_any(_HINTS, ascii_case_insensitive=True).arg_true()
    if suspects.is_empty():
        return texts
    return texts.clone().scatter(
        suspects, texts.gather(suspects).to_frame().select(_masked(pl.first(), _SECRETS)).to_series()
    )


def without_echoes(text: pl.Expr) -> pl.Expr:
    """A message without the prompts, answers, token ids and URL queries that it echoes."""
    marked = text.str.replace_all(rf"""(['"](?:{_SAFE_KEYS}))(['"]:)""", "${1}" + _KEEP + "${2}")
    return _masked(marked, _USER_TEXT).str.replace_all(_KEEP, "", literal=True)


def without_user_text(texts: pl.Series) -> pl.Series:
    """As `without_echoes`, for texts of which few hold any."""
    suspects = texts.str.contains(_ANY_USER_TEXT).arg_true()
    if suspects.is_empty():
        return texts
    masked = texts.gather(suspects).to_frame().select(without_echoes(pl.first())).to_series()
    return texts.clone().scatter(suspects, masked)


def without_secret_names(names: pl.Series) -> pl.Series:
    """Ids and names, with a digest in place of any that is a key, so that different ones stay different."""
    masked = without_secrets(names)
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
        return without_secrets(pl.Series([value.encode(errors="replace").decode()]))[0]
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
