"""Which causes a whole report reads like, by a linear model of its words. scripts/learn_reports.py fits the weights."""

import re
from collections.abc import Iterator
from functools import cache
from itertools import islice, pairwise

import polars as pl

from llmortem.catalog.files import FOLDER

WEIGHTS = FOLDER / "likeness.parquet"
"""A row for each term, with its `rarity` and a column for each cause, in hundredths."""
OPENING = " It reads like reports of "
NO_FAULT = "no_fault"
"""The label of questions, proposals, failed builds, and reports that do not show their symptom."""
# The first cause is mostly wrong if it scores less than this, or is so far behind `NO_FAULT`.
_LOWEST_SCORE, _BEHIND_NO_FAULT = -0.6, 0.3
# A cause that scores so much lower than the first is not listed.
_FARTHEST = 0.55

_PART_WEIGHTS = {"title": 0.6, "account": 1.0, "errors": 0.5, "frames": 0.4, "all": 0.7}
_WORD = re.compile(r"[Ff][Pp]\d+|[A-Z]?[a-z]{2,}|[A-Z]{2,}(?![a-z])|\b[45]0\d\b|!!!|[\u4e00-\u9fff]")
_ERROR = re.compile(r"\b\w*?(?:Error|Exception|error|Fatal)\b.{0,200}")
_EXCEPTION = re.compile(r"\w(?:Error|Exception)(?::|$)")
_FRAME = re.compile(r'File "(?:[^"]*-packages/)?([^"]+)", line \d+, in (\S+)')
_SENTENCE = re.compile(r"(?: [a-z]+){3}|[\u4e00-\u9fff]{4}")
_NO_SENTENCE = re.compile(r"^(?:- \[|Flags|###|\s\s)|INFO|ERROR|WARN|Vulnerab|Collapsed|output of")
_STEM_CHARS, _LINE_CHARS, _PROSE_CHARS, _MOST_ERRORS, _MOST_FRAMES = 6, 600, 1500, 6, 4


def terms_of(lines: list[str]) -> pl.DataFrame:
    """A report's distinct words and pairs of words, each under the `part` that it stands in."""
    title, *body = [line[:_LINE_CHARS] for line in lines]
    errors = dict.fromkeys(found[0] for line in body if (found := _ERROR.search(line)))
    said = " ".join(line for line in body if _SENTENCE.search(line) and not _NO_SENTENCE.search(line))
    texts = {"title": title, "errors": " ".join(islice(errors, _MOST_ERRORS))}
    texts["frames"] = " ".join(list(_first_traceback(body))[-_MOST_FRAMES:])
    texts["account"] = " ".join([*texts.values(), said[:_PROSE_CHARS]])
    texts["all"] = " ".join([title, *body])
    rows = []
    for part, text in texts.items():
        words = [word.lower()[:_STEM_CHARS] for word in _WORD.findall(text)]
        pairs = [] if part in ("frames", "all") else map(" ".join, pairwise(words))
        rows += [(part, term) for term in sorted({*words, *pairs})]
    return pl.DataFrame(rows, schema={"part": pl.String, "term": pl.String}, orient="row")


def _first_traceback(lines: list[str]) -> Iterator[str]:
    has_begun = False
    for line in lines:
        if frame := _FRAME.search(line):
            has_begun = True
            yield " ".join([*frame[1].split("/")[-3:], frame[2]])
        elif has_begun and _EXCEPTION.search(line):
            return


def strength(*report: str) -> pl.Expr:
    """A term's share of its part, so that a long log does not drown the title. `report` tells reports apart."""
    rarity = pl.col("rarity")
    return pl.col("part").replace_strict(_PART_WEIGHTS) * rarity / (rarity**2).sum().sqrt().over("part", *report)


@cache
def _weights() -> pl.DataFrame:
    return pl.read_parquet(WEIGHTS)


def known_causes() -> list[str]:
    """Those of which enough reports were labelled."""
    return _weights().drop("part", "term", "rarity", NO_FAULT).columns


def likeness(lines: list[str]) -> str:
    """A sentence with the causes that it reads like, each with its score, the best first. Empty if there are none."""
    weights, causes = _weights(), pl.col(*known_causes(), NO_FAULT)
    found = weights.join(terms_of(lines), on=["part", "term"]).select((causes * strength()).sum())
    scores = ((found + weights.filter(part="prior").select(causes)) / 100).row(0, named=True)
    lowest = max(scores.pop(NO_FAULT) - _BEHIND_NO_FAULT, _LOWEST_SCORE)
    if (best := max(scores.values())) < lowest:
        return ""
    near = sorted((cause for cause in scores if scores[cause] > best - _FARTHEST), key=scores.__getitem__, reverse=True)
    return OPENING + ", ".join(f"{cause} ({scores[cause]:.2f})" for cause in near) + "."


def listed_in(message: str) -> dict[str, float]:
    """What `likeness` put into a message."""
    return {cause: float(score) for cause, score in re.findall(r"(\w+) \((\S+)\)", message.partition(OPENING)[2])}
