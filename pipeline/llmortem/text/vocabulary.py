"""The words that are known to be a program's. Any other may be a user's, or a secret.

They are those of the catalogue's files, so whatever a signature looks for is among them.
"""

import re
from functools import cache
from pathlib import Path

_CATALOGUE = Path(__file__).parents[1] / "catalog"
# The rest of the APIs' fields and of JSON Schema.
_API_WORDS = """
    additional annotations anthropic app arguments array assistant audio boolean choices citations const contains
    content contents criteria defs definitions dependent developer documents effort embeds enum exclusive format
    frequency function include instructions integer items logit logprobs maximum messages metadata minimum multiple
    names null number object pattern penalty prefix presence previous properties property ref refusal required rerank
    responses role schema score strict string suffix summary system temperature thinking tmp tool tools top
    transcriptions translations truncation unevaluated unique user video
"""
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# So few letters say nothing of anyone.
_SHORTEST_TELLING = 3


@cache
def _known_words() -> frozenset[str]:
    texts = [path.read_text(encoding="utf-8") for ending in ("toml", "txt") for path in _CATALOGUE.rglob(f"*.{ending}")]
    tokens = set(" ".join([_API_WORDS, *texts]).split())
    return frozenset(" ".join(_WORD.findall(" ".join(tokens))).lower().split())


def has_only_known_words(text: str) -> bool:
    """Names are taken apart, so that `maxItems` and `max_tokens` are two words each."""
    words = (word.lower() for word in _WORD.findall(text) if len(word) >= _SHORTEST_TELLING)
    return text.isascii() and all(word in _known_words() for word in words)


def known_share(text: str) -> float:
    """The share of its characters that are in known words."""
    words = (word for word in _WORD.findall(text) if len(word) >= _SHORTEST_TELLING)
    return sum(len(word) for word in words if word.lower() in _known_words()) / len(text)


def joined_share(name: str) -> float:
    """The same for a name such as `gpunode12`, where nothing shows how far a word goes. Short words occur by chance."""
    spans = (range(start, end) for start in range(min(len(name), 64)) for end in range(start + 4, start + 16))
    words = (
        span for span in spans if span.stop <= len(name) and name[span.start : span.stop].lower() in _known_words()
    )
    return len({place for span in words for place in span}) / len(name)
