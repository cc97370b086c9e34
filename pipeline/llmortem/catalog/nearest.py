"""Leads for an error that fits no signature: the causes whose known errors share most words with it."""

import math
import re
from collections import Counter
from functools import lru_cache
from urllib.parse import quote_plus

from llmortem.catalog.loader import CAUSES
from llmortem.catalog.tracebacks import parse_error

_WORD = re.compile(r"[A-Z]?[a-z]{3,}|[A-Z]{3,}")
_NOT_FOR_SEARCH = re.compile(r"\S*/\S+|\S*\d\S*|\[redacted\]|[^\w\s.]")
# Below this cosine, two errors share little but words such as "error" and "failed".
_LEAST_LIKENESS = 0.2
_MOST_HINTS, _MOST_SEARCH_WORDS = 3, 8

Vector = dict[str, float]


def _words(text: str) -> set[str]:
    return {word.lower() for word in _WORD.findall(text)}


def _vector(words: set[str], weights: Vector) -> Vector:
    rarest = max(weights.values())
    length = math.hypot(*(weights.get(word, rarest) for word in words))
    return {word: weights[word] / length for word in words if word in weights}


@lru_cache(maxsize=1)
def _examples(_digest: str) -> tuple[Vector, list[tuple[str, Vector]]]:
    """Each word's inverse document frequency, and each signature's example with its cause."""
    examples = [
        (cause.id, _words(parse_error(text).text))
        for cause in CAUSES.values()
        for signature in cause.signatures
        for text in signature.matches
        if not cause.is_unexplained
    ]
    counts = Counter(word for _, words in examples for word in words)
    weights = {word: math.log(len(examples) / count) for word, count in counts.items()}
    return weights, [(cause_id, _vector(words, weights)) for cause_id, words in examples]


def nearest_causes(error: str) -> list[str]:
    """Their ids, the nearest first."""
    weights, examples = _examples(CAUSES.digest)
    asked = _vector(_words(error), weights)
    scored = [(sum(weight * known.get(word, 0) for word, weight in asked.items()), id_) for id_, known in examples]
    near = [cause_id for likeness, cause_id in sorted(scored, reverse=True) if likeness >= _LEAST_LIKENESS]
    return list(dict.fromkeys(near))[:_MOST_HINTS]


def search_words(error: str) -> str:
    """The error's opening words without its paths and numbers, quoted for a URL."""
    return quote_plus(" ".join(_NOT_FOR_SEARCH.sub(" ", error).split()[:_MOST_SEARCH_WORDS]))
