"""Masks text in a report that is already written, and leaves the rest of the file as it is."""

import html
import json
import re
from collections.abc import Callable
from pathlib import Path

import polars as pl

from llmortem.text.escaping import markdown_text
from llmortem.text.secrets import MASK

Mask = Callable[[pl.Series], pl.Series]
_JSON_STRING = r'("(?:[^"\\\n]|\\.)*")'
# Styles and scripts match too, but as part of no group.
_HTML_TEXT = r'(?s)<(?:style|script)\b.*?</(?:style|script)>|(?<=>)([^<]+)|(?<= title=")([^"]+)'
_MARKDOWN_TEXT = r"((?:[^|\\\n]|\\.)+)"
# Where each format shows an answer. Then what takes its place.
_ANSWERS = {
    ".html": (r"(?s)(?<=<h4>An affected output</h4>\n<pre>).*?(?=</pre>)", MASK),
    ".md": (r"(?ms)(?<=\*\*An affected output\*\*\n\n)(`{3,}).*?^\1$", MASK),
    ".json": (rf'"excerpt": ?{_JSON_STRING}', '"excerpt": null'),
}


def scrub_report(path: Path, mask: Mask, *, keeps_answers: bool) -> str | None:
    """The report's new text, if masking changes it."""
    scrubber = {".html": _scrub_html, ".md": _scrub_markdown, ".json": scrub_json}.get(path.suffix)
    if scrubber is None or not path.is_file():
        return None
    text = path.read_text(encoding="utf-8", errors="replace")
    scrubbed = scrubber(text if keeps_answers else re.sub(*_ANSWERS[path.suffix], text), mask)
    return None if scrubbed == text else scrubbed


def scrub_json(text: str, mask: Mask) -> str:
    def decode(literal: str) -> str:
        try:
            return str(json.loads(literal)).encode(errors="replace").decode()
        except ValueError:
            return literal

    return _replace(text, _JSON_STRING, decode, json.dumps, mask)


def _scrub_html(text: str, mask: Mask) -> str:
    return _replace(text, _HTML_TEXT, html.unescape, html.escape, mask)


def _scrub_markdown(text: str, mask: Mask) -> str:
    def decode(written: str) -> str:
        return re.sub(r"\\(\W|_)", r"\1", written).replace("\u2060", "")

    def encode(plain: str) -> str:
        marker = re.match(r"[\s#>*-]*", plain)
        start = marker.end() if marker else 0
        return plain[:start] + markdown_text(plain[start:])

    return _replace(text, _MARKDOWN_TEXT, decode, encode, mask)


def _replace(text: str, pattern: str, decode: Callable[[str], str], encode: Callable[[str], str], mask: Mask) -> str:
    pieces = list({found[0] for found in re.finditer(pattern, text) if found.lastindex})
    plain = [decode(piece) for piece in pieces]
    masked = mask(pl.Series(plain, dtype=pl.String))
    changes = {piece: encode(new) for piece, old, new in zip(pieces, plain, masked, strict=True) if new != old}
    return re.sub(pattern, lambda found: changes.get(found[0], found[0]), text) if changes else text
