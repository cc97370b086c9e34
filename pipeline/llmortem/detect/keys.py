"""Digests that tell what a new release or a changed setting has outdated: the findings, or only the words."""

import hashlib
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from llmortem.catalog import CAUSES
from llmortem.catalog.files import FOLDER, read_toml
from llmortem.settings import Settings

_PACKAGE = Path(__file__).parent.parent
_DETECTING = ("detect/**/*.py", "model/*.py", "measures/*.py", "catalog/*.py")
_WORDING = ("incidents/**/*.py", "detect/**/wording.py", "text/words.py")
# The keys of the catalogue's files that no rule reads.
_WORDS = frozenset({
    "title", "mechanism", "rule", "chain", "steps_without_failures", "experiment", "fix", "will_not_help", "wants",
    "look_alike", "fact", "advice", "never_matches",
})  # fmt: skip


def rules_key(settings: Settings) -> str:
    """Changes when the same data could give other findings. Every day is then diagnosed again."""
    CAUSES.use_folders(settings.cause_folders)
    text = settings.model_dump_json(include={"thresholds", "signatures", "objectives"})
    return _digest(text.encode(), _causes_without_words(CAUSES.digest), _files(_DETECTING, but="wording.py"))


def wording_key(settings: Settings) -> str:
    """Changes when the same findings could give other incidents or other words. Those are then made again."""
    CAUSES.use_folders(settings.cause_folders)
    return _digest(CAUSES.digest.encode(), _files(_WORDING))


def _digest(*parts: bytes) -> str:
    return hashlib.blake2b(b"\0".join(parts), digest_size=6).hexdigest()


@cache
def _files(patterns: tuple[str, ...], but: str = "") -> bytes:
    paths = sorted(path for pattern in patterns for path in _PACKAGE.glob(pattern) if path.name != but)
    return hashlib.blake2b(b"\0".join(path.read_bytes() for path in paths)).digest()


@cache
def _causes_without_words(_version: str) -> bytes:
    def without_words(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: without_words(part) for key, part in value.items() if key not in _WORDS}
        return [without_words(part) for part in value] if isinstance(value, list | tuple) else value

    causes = msgspec.to_builtins(list(CAUSES.values()), order="deterministic")
    return msgspec.json.encode(without_words([causes, *map(read_toml, sorted(FOLDER.glob("*.toml")))]))
