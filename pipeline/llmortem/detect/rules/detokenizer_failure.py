"""How detokenizer_failure shows in requests."""

from collections.abc import Iterator

import polars as pl

from llmortem.detect.rules.terms import IS_REAL_PROMPT, RequestRule, say
from llmortem.settings import Thresholds

# One or two may be the answer's subject, or a character that the limit cut in half.
_GARBLED_CHARS = 3


def request_rules(_: Thresholds) -> Iterator[RequestRule]:
    yield RequestRule(
        "garbled_text",
        (pl.col("garbled_chars") >= _GARBLED_CHARS) & IS_REAL_PROMPT,
        "suspected",
        say("holds {} replacement characters or raw byte-pair symbols", "garbled_chars"),
    )
