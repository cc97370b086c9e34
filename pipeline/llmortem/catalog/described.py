"""The symptoms that a report may describe, from described.toml."""

import re
from functools import cache
from typing import Any

from llmortem.catalog.files import FOLDER, CatalogEntry, as_model, read_toml
from llmortem.catalog.model import Effect
from llmortem.catalog.reading import Stage

_PATH = FOLDER / "described.toml"
OPENING = "The report describes "
"""How the log record begins that stands for a person's own words."""
BOTH = " && "
"""It joins patterns that one sentence must hold, in any order."""
QUOTED = "quoted in the report"
"""The logger of an error that was taken from a sentence, which may be about some other attempt."""


class DescribedSymptom(CatalogEntry, frozen=True, kw_only=True):
    words: str
    """They follow `OPENING`."""
    cause: str
    effect: Effect = "notice"
    said: tuple[str, ...] = ()
    titled: tuple[str, ...] = ()
    shown: tuple[str, ...] = ()
    logged: tuple[str, ...] = ()
    beside: str = ""
    unless: str = "(?!)"
    pasted: str = ""
    stage: Stage | None = None
    blames: str = ""
    outranks: tuple[str, ...] = ()
    refines: tuple[str, ...] = ()
    only_refines: bool = False
    is_vague: bool = False
    is_topic: bool = False

    @property
    def has_patterns(self) -> bool:
        return bool(self.said or self.titled or self.shown or self.logged)

    @property
    def message(self) -> str:
        return f"{OPENING}{self.words}"


@cache
def _written() -> dict[str, Any]:
    return read_toml(_PATH)


def spelled_out(value: Any) -> Any:
    """A pattern, or a list of them, with each `<<term>>` written out."""
    if isinstance(value, str):
        return re.sub(r"<<(\w+)>>", lambda name: f"(?:{spelled_out(_written()['terms'][name[1]])})", value)
    return [spelled_out(part) for part in value] if isinstance(value, list) else value


@cache
def described_symptoms() -> tuple[DescribedSymptom, ...]:
    entries = ({key: spelled_out(value) for key, value in entry.items()} for entry in _written()["symptom"])
    return tuple(as_model(entry, DescribedSymptom, _PATH) for entry in entries)
