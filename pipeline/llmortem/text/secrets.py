"""Finds the secrets in one text by where they stand: in a URL, in a PEM block, or after a credential's name.

Lists of vendors' key formats, such as gitleaks', are not used: they hold hundreds of patterns and miss every key that
an operator makes up. A long random word is masked instead, whoever issued it. Masking twice changes nothing more.
"""

import re
from functools import lru_cache
from itertools import pairwise

from llmortem.text.vocabulary import has_only_known_words, joined_share, known_share

MASK = "[redacted]"

# Whatever follows a name with one of these words is a secret.
_CERTAIN = (
    r"api[-_ ]?key|secret|passw(?:or)?d|pass[-_]?phrase|pwd|credential|authorization|cookie|conn(?:ection)?[-_]?str"
    r"|(?:access|private|account|license|signing|encryption|master|subscription|admin|app)[-_]?key"
    r"|(?:hf|hub|access|auth|session|api|refresh|sas|bearer|security|private)[-_]?token"
)
# Engines use these for other things too (`eos_token`, a weight's key), so the name or the value must settle it.
_POSSIBLE = (
    r"(?:tokens?|keys?)(?:[-_](?:data|value))?|(?:require)?pass|pw|pat|auth|sig|signature|session|sid|jwt|creds?|dsn"
    r"|salt|seed|webhook|login|license|pin"
)
_VARIABLE = (
    r"(?:^|_)(?:TOKENS?_(?:PROD|DEV)|TOKEN|KEYS?|PASS|PW|PAT|AUTH|JWT|CREDS?|DSN|SALT|WEBHOOK|HEADERS)(?:_|\d*$)"
)
SECRET_NAME = re.compile(
    rf"(?i)^(?!.*(?:error|exception|warning|[-_](?:file|path|dir|name|alias|env))$)"
    rf"(?:.*(?:{_CERTAIN})|(?:token|auth|pass)$|.*_pass$|.*(?-i:{_VARIABLE}))"
)
_POSSIBLE_NAME = re.compile(rf"(?:(?:^|[-_])(?i:{_POSSIBLE})|[a-z](?:Token|Key|Auth|Signature))\d*$")

_KNOWN_KEY = (
    r"sk-[\w-]{16,}|[sr]k_(?:live|test)_\w{10,}|(?:hf|gsk|npm|gh[pousr])_[A-Za-z0-9]{20,}|github_pat_\w{20,}"
    r"|A[KS]IA[0-9A-Z]{16}|(?:nvapi|xox[abp]|glpat)-[\w-]{16,}|AIza[\w-]{30,}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]+"
    r"|(?:lsv2_[a-z]{2}|dop_v1|wandb_v1|dckr_pat)_[\w-]{20,}|(?:ya29|hvs)\.[\w-]{20,}|dapi[0-9a-f]{32}|csk-\w{30,}"
)
_PASSWORD_OPTION = r"(?:login|sshpass|mysql|redis-cli) (?:[^\n]{0,120}? )?-[pa] ?"
MAY_NAME_SECRET = (
    rf"(?i:{_CERTAIN}|bearer|basic |(?:{_POSSIBLE})[0-9]*(?:\\*['\x22]|[ \t]*[:=\n]"
    r"| (?-i:[a-z :]{0,24}[0-9A-Z][^ \n]{4})))"
    r"|_(?:TOKEN|KEY|PASS|PW|PAT|AUTH|JWT|CRED|DSN|SALT|WEBHOOK|HEADERS)|(?:TOKEN|KEY|PASS|AUTH|JWT|WEBHOOK)_"
    r"|://[^ \n]*(?:[?#@]|hook|/bot[0-9])|:[^ \n]*@|\?[^ \n]*=|-----(?:BEGIN|END)|-u |--(?:proxy-)?user"
    r"|(?:login|sshpass|mysql|redis-cli) |sk-|k_live|k_test|(?:hf|gsk|npm|gh[pousr])_|github_pat|A[KS]IA|nvapi-|xox"
    r"|glpat-|AIza|eyJ|lsv2_|dop_v1|wandb_v1|dckr_|ya29|hvs\.|dapi"
)
"""A quick test for polars, which lets most texts skip `mask_secrets`."""
MAY_HOLD_SECRET = rf"{MAY_NAME_SECRET}|[A-Z][A-Za-z0-9+]{{23}}|[A-Za-z0-9+/]{{60}}"

_QUOTE = r"""\\*+['"]"""
_ASSIGNED = re.compile(
    rf"""(?<![\w-])(?P<name>(?i:api\ key)|[\w-]++)
    (?P<link>
        (?:{_QUOTE})?,?\s+(?:{_QUOTE})?value(?:{_QUOTE})?:[ ]*    # Kubernetes' and HAR's name and value
      | (?:{_QUOTE}\]?)?[ \t]*(?:=>|:(?!:)|=(?!=)|%3D|：|\|)[ \t]*
      | {_QUOTE},[ ]*(?=b?{_QUOTE}[^'"\n]*['"]\))                 # a header as a pair
      | >(?=[^<\n]+</)
      | (?:[ ](?:is|was|provided|given|used|set|to))*:?[ \t]+     # a sentence, or a command's arguments
    )""",
    re.VERBOSE,
)
_QUOTED = re.compile(r"""(?m)(b?(\\*+['"]))(.*?)(?:(?<!\\)\2|$)""")
# A list, an object or a call, such as `SecretStr('...')`, with one more level inside it.
_GROUP = re.compile(r"\w*+[\[{(](?:[^\[\]{}()]++|[\[{(][^\[\]{}()]*+[\]})])*+[\]})]")
_BARE = re.compile(r"""(?:(?![,;&][\w-]+=[^=\s]|</|\\+['"n])[^\s'"`])+(?<![,;)}\]])""")
_REST_OF_LINE = re.compile(r"""(?:="[^"\n]*"|(?!\\+['"n])[^\n'"])+""")
_NO_SECRET = re.compile(r"(?i)(?:none|null|true|false|\d{0,3}|<.*>?|\$\{?[a-z_]+\}?|\[\]|[{(].{0,1}|\*+)")
_FLAG_VALUE = r"""['"]?(?:[^\s'"-][^\s'"]{5,}|[^\s'"-]*\d[^\s'"]*)"""
# In each, group 1 is kept and the rest is masked.
_PLACES = [
    re.compile(pattern)
    for pattern in (
        r"()-----BEGIN [A-Z0-9 ]+-----(?:(?:(?!-----)[\s\S]){0,20000}+-----END [A-Z0-9 ]+-----|(?:\\n|[\s\w+/=])*)",
        r"(?m)(^[ \t]*+)(?=.*[a-z])(?=(?:[^A-Z\n]*+[A-Z]){3})[A-Za-z0-9+][A-Za-z0-9+/]{59,}={0,2}$",
        r"""(\w:\\?/\\?/)(?:[^/\s'":]*+:(?:[^\s'"]|'(?=\w)){0,300}|[^/\s'"]{1,300})(?=@(?!sha256:))""",
        r"""((?<![\w.:/-])[\w.-]++:)(?!//|\d{1,5}@)[^\s'"/]{1,300}(?=@(?!sha256:)[\w-])""",
        r"""(\w://[^\s'"?#]{1,2000}+(?:\?|#(?=[\w-]+=)))[^\s'"]*[^\s'"),.:]""",
        r"""(/[^\s'"?/]*+\?)[^\s'"=]++=[^\s'"]*[^\s'"),.:]""",
        r"""(\w://[^\s'"]{0,200}?(?:hook[^\s'"/]*/|/bot(?=\d)))[^\s'"]+""",
        r"(?i)(\bbearer(?:\s+|%20))(?:[\w.~+/=-]{6,}|(?=[a-z]*\d)\w{3,})",
        r"(\bBasic )(?=[a-zA-Z]*[\d+/=]|\w+[A-Z]\w*[A-Z])[\w+/=]{8,}",
        r"""((?<!\S)(?:-u|--(?:proxy-)?user)[ =]['"]?[^\s:'"]*+:)(?!\d+\s)[^\s'"]+""",
        rf"(\b{_PASSWORD_OPTION})(?!\d+\s)[^\s-]\S*",
        rf"""(?i)(--api[-_]k\w*['"]?,?\s+(?:- )?){_FLAG_VALUE}(?:['"]?,?[ \t]+{_FLAG_VALUE})*""",
        rf"""(?i)(--(?:[\w-]{{0,40}}(?:{_CERTAIN})s?|token)['"]?,?\s+(?:- )?){_FLAG_VALUE}""",
        rf"()\b(?:{_KNOWN_KEY})",
    )
]
_LONG_WORD = re.compile(r"[A-Za-z0-9+]{32,}")
_WORD = re.compile(r"[A-Za-z0-9]{10,}")
_ONE_WORD = re.compile(r"[A-Za-z0-9]{4,}[.!]?")
MAY_HOLD_ONE_CASE_KEY = r"(?:^|[^0-9A-Za-z_/.@-])(?:[0-9a-z]{16}|[0-9A-Z]{16})"
_ONE_CASE_WORD = re.compile(r"(?<![\w/.@-])(?!0x)(?:[0-9a-z]{16,}|[0-9A-Z]{16,})(?![\w/-])")
# A name has its digits in one or two places, and a vowel every few letters and after a rare one.
_NO_NAME = re.compile(r"(?i)^[\da-f]+$|[a-z]\d+[a-z]+\d|\d[a-z]+\d+[a-z]|[^aeiouy\d]{5}|[jqvxz][^aeiouy\d]")
_SAYS_ID = re.compile(
    r"(?i)req\w*\W{1,6}$|(?:(?<![a-z])(?:r|uu)?i|(?-i:I))ds?\b|\brev|trace(?!back)"
    r"|hash|sha\d|md5|commit|digest|checksum|etag|cache|container|schedul"
)
# A time, or an address in memory.
_FIGURE = re.compile(r"\d{1,31}|\d{8}T\d+Z?|0000[\da-fA-F]{12}")
# Random text changes between capitals, small letters and digits at 6 places in 10, and class names at fewer than 4.
_RANDOM_CHANGES = 0.45
BARE_TOKEN = r"[A-Za-z0-9_+/-]{16,}"
"""Letters, digits and the signs of both kinds of base64."""
_AMID_FOLDERS = re.compile(r"/?(?:[a-z][a-z_\d]{1,15}/)*(.+?)(?:/[a-z_]{3,}[a-z_\d]*)*/?")
MAY_HOLD_RANDOM_TOKEN = r"[a-z0-9][A-Z][A-Za-z0-9_+/-]{0,12}[a-z0-9][A-Z]"
MAY_HOLD_WORDLESS_TOKEN = rf"{MAY_HOLD_RANDOM_TOKEN}|[A-Z][0-9]+[a-z]|[A-Z]{{2}}[a-z]+[0-9]"
# Where a value stands: between spaces, quotes or brackets, or after `=` or `:`. No path, attribute or call does.
_STANDS_ALONE = re.compile(r"""(?<![^\s'"`=:,(\[{])(?<!::)[A-Za-z0-9]+(?=[.:!?]?(?:[\s'"`,;&)\]}\\]|$))""")
# The APIs' ids, and C++ symbols.
_NO_KEY = re.compile(r"(?:\w*cmpl|call|toolu|resp|msg|req|rs|fc|file|batch|gen|embd)[-_]|_+Z")
_ENDS_SAYING_ID = re.compile(r"(?i)(?:request|req|\br?id|[-_]id|uuid|hash|digest|etag|job|model|adapter)s?\W{1,6}$")
MAY_NAME_KEY = r"(?i:api[-_ ]?key|passw|pwd|_secret|secret_|bearer|[-_]token\b)|://[^ /]*:[^ ]*@"
_KEY_PLACES = re.compile(
    r"""(?:
        (?:api[-_ ]?keys?|passw(?:or)?d|_pwd|_secret|(?:secret|access|master)_key|(?:hf|hub|auth|access)[-_]token)
        \\*['"]?(?:[ ]*[:=][ ]*|(?<=-key)[ ])\[?\\*['"]?
      | bearer[ ]
      | ://[^\s/:]*:(?=[^\s/]+@)
    )([^\s'"\\,;@\[\]()<>{}]{8,200})""",
    re.VERBOSE | re.IGNORECASE,
)


def mask_secrets(text: str) -> str:
    for place in _PLACES:
        text = place.sub(rf"\1{MASK}", text)
    return _LONG_WORD.sub(lambda word: MASK if _is_random(word[0]) else word[0], _without_named_values(text))


def mask_one_case_keys(text: str) -> str:
    """For free text. A long word that is no name or number stays only where its line calls it an id or a hash."""

    def masked(found: re.Match[str]) -> str:
        word, before = found[0], text[max(found.start() - 2000, 0) : found.start()].rpartition("\n")[2]
        is_plain = len(set(word)) < 4 or _FIGURE.fullmatch(word) or not _NO_NAME.search(word)
        # Looking for words costs most, and a log may have an id on every line.
        return word if is_plain or _SAYS_ID.search(before) or joined_share(word) > 0.4 else MASK

    return _ONE_CASE_WORD.sub(masked, text)


def named_keys(text: str) -> list[str]:
    """The keys and passwords that a text names as such, if they could not be mistaken for a program's words."""
    values = (value for value in _KEY_PLACES.findall(text) if value[0] not in "/$*" and "://" not in value)
    return [value for value in values if not has_only_known_words(value) or re.search(r"[A-Za-z]\d{3}", value)]


def random_part(token: str) -> str | None:
    """Of a `BARE_TOKEN`, which may be a path. Names of classes, kernels and models have words, signs or many digits."""
    part = found[1] if len(token) <= 300 and (found := _AMID_FOLDERS.fullmatch(token)) else token
    letters = re.sub(r"[_+/-]", "", part)
    if len(part) < 16 or _NO_KEY.match(part) or len(part) - len(letters) > 1 + len(part) // 9:
        return None
    capitals, digits = sum(map(str.isupper, letters)), sum(map(str.isdigit, letters))
    is_even = min(capitals, len(letters) - capitals - digits) >= 0.15 * len(letters) and digits < 0.4 * len(letters)
    return part if is_even and _is_random(letters, changes=0.35) and known_share(part) < 0.3 else None


def has_no_words(token: str) -> bool:
    """Whether a `BARE_TOKEN` is of both cases and mostly unpronounceable. That is enough only where a value stands."""
    if not token.isalnum() or token in (token.lower(), token.upper()) or re.search(r"^0x|[0-9a-f]{12}", token):
        return False
    pieces = re.findall(r"[A-Z]?[a-z]{3,}", token)
    spoken = sum(len(piece) for piece in pieces if 5 * len(re.findall(r"(?i)[aeiouy]", piece)) >= len(piece))
    return spoken < 0.6 * len(token) and known_share(token) < 0.4


def mask_tokens(text: str, random_parts: dict[str, str], wordless: set[str]) -> str:
    """Without these `BARE_TOKEN`s' random parts, and the `wordless` ones that stand alone, unless it calls them ids."""

    def masked(token: re.Match[str]) -> str:
        start = token.start()
        is_value = token[0] in wordless and _STANDS_ALONE.match(text, start)
        part = token[0] if is_value else random_parts.get(token[0])
        is_kept = part is None or _ENDS_SAYING_ID.search(text, max(start - 20, 0), start)
        return token[0] if is_kept else token[0].replace(str(part), MASK)

    return re.sub(BARE_TOKEN, masked, text)


def _without_named_values(text: str) -> str:
    pieces, done = [], 0
    for found in _ASSIGNED.finditer(text):
        if found.start() >= done and (span := _secret_after(found)):
            pieces += [text[done : span[0]], MASK]
            done = span[1]
    return "".join([*pieces, text[done:]])


def _secret_after(assigned: re.Match[str]) -> tuple[int, int] | None:
    """Where the value is, if it is a secret. Its quotes stay, so that JSON is still JSON."""
    text, start, name, link = assigned.string, assigned.end(), assigned["name"], assigned["link"]
    is_certain, is_possible = _names_secret(name[-100:])
    if not is_certain and not (is_possible and _has_long_word_near(text, start)):
        return None
    is_sentence = link[0] in " \t" and not re.search(r"[=|]|value|^\s*:", link)
    if quoted := _QUOTED.match(text, start):
        span = quoted.span(3)
    else:
        # A header's value has several words, and so may a password on a line of its own.
        opens_line = not text[max(assigned.start() - 20, 0) : assigned.start()].rpartition("\n")[2].strip()
        has_words = re.search("(?i)authorization|cookie", name) or (
            opens_line and ":" in link and "pass" in name.lower()
        )
        value = _GROUP.match(text, start) or (_REST_OF_LINE if has_words and not is_sentence else _BARE).match(
            text, start
        )
        if value is None:
            return None
        span = value.span()
        # "Unexpected token: word" is an error's own wording.
        is_certain &= not (name.lower() in ("token", "auth", "pass") and link.startswith(":"))
    secret = text[span[0] : span[1]]
    if _NO_SECRET.fullmatch(secret) or ("TOKEN" in name and secret.isdigit()):
        return None
    # "Secret" in a sentence is followed by the name of a Kubernetes object.
    is_pointed_at = not is_sentence or (is_certain and not name.lower().startswith("secret"))
    is_made_up = is_pointed_at and _ONE_WORD.fullmatch(secret) and _is_made_up(secret, name)
    return span if (is_certain and not is_sentence) or is_made_up or _is_opaque(secret) else None


@lru_cache(maxsize=10_000)
def _names_secret(name: str) -> tuple[bool, bool]:
    """Whether it certainly does, and whether it may. Every word of a sentence is asked."""
    return SECRET_NAME.search(name) is not None, _POSSIBLE_NAME.search(name) is not None


def _is_made_up(word: str, name: str) -> bool:
    if word.isdigit():
        return name.lower() == "pin"
    return not has_only_known_words(word) or len(re.findall(r"\d+|\D+", word)) > 2


def _has_long_word_near(text: str, start: int) -> bool:
    """A cheap first test, which spares reading a long value to its end."""
    return re.search(r"[A-Za-z0-9]{4}", text[start : start + 100]) is not None


def _is_opaque(value: str) -> bool:
    """Whether it reads as a key, and not as a word, a number, a path or a weight's name."""
    if value.startswith("/") or "://" in value or re.match(r"(?:chat)?cmpl-", value):
        return False
    is_uuid = re.search(r"[0-9a-f]{8}-[0-9a-f]{4}-", value) is not None
    return is_uuid or any(not (word.isalpha() or word.isdigit()) or _is_random(word) for word in _WORD.findall(value))


def _is_random(word: str, changes: float = _RANDOM_CHANGES) -> bool:
    """Hashes and request ids have one case only, and so are kept."""
    if word in (word.lower(), word.upper()):
        return False
    kinds = [(letter.isupper(), letter.isdigit()) for letter in word]
    return sum(one != other for one, other in pairwise(kinds)) >= changes * len(word)
