"""Model output and log text, made harmless for where it is shown."""

import codecs
import re

# Controls, the marks that reorder or break a line, and lone surrogates, which cannot be encoded.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# An underscore between letters or digits is never emphasis, and escaping it would litter every flag and cause id.
_MARKUP = re.compile(r"[\\`*\[\]<>|~&$]|(?<![^\W_])_|_(?![^\W_])")
_BLOCK_START = re.compile(r"^(?:[-+=]|\d+[.)](?= |$))")
_HEADING_MARK = re.compile(r"^#|(?<= )#(?=#*$)")
# Trackers and chats turn these into links and pings whatever is escaped. An invisible word joiner breaks them up.
_AUTOLINK = re.compile(r"(?i)(?<=\w:)(?=//)|(?<=\bwww)(?=\.)|(?<=@)(?=\w)")


def plain(text: str) -> str:
    """Text for a terminal: control characters and escape codes are spelled out. Line feeds and tabs stay."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str) -> str:
    """As `plain`, with line feeds and tabs spelled out too."""
    return plain(text).replace("\n", "\\n").replace("\t", "\\t")


def markdown_text(text: str) -> str:
    """Text that stays one line of text in a Markdown paragraph, heading, list item or table cell."""
    escaped = _MARKUP.sub(r"\\\g<0>", " ".join(plain(text).split()))
    escaped = _BLOCK_START.sub(lambda found: f"{found[0][:-1]}\\{found[0][-1]}", escaped)
    return _AUTOLINK.sub("\u2060", _HEADING_MARK.sub(r"\\#", escaped))


def markdown_block(text: str) -> str:
    """A fenced block that its content cannot close."""
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}text\n{plain(text)}\n{fence}"


LOOK_ALIKES = "llmortem.look_alikes"
"""The name of an error handler for encoders: ASCII for llmortem's own punctuation, and escapes for the rest."""
_ASCII = {"→": "->", "…": "...", "“": '"', "”": '"', "×": "x"}


def _look_alikes(error: UnicodeError) -> tuple[str, int]:
    if not isinstance(error, UnicodeEncodeError):
        raise error
    text = error.object[error.start : error.end].translate(str.maketrans(_ASCII))
    return text.encode("ascii", "backslashreplace").decode(), error.end


codecs.register_error(LOOK_ALIKES, _look_alikes)
