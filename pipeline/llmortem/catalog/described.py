"""The symptoms that a report may describe, from described.toml."""

from functools import cache

from llmortem.catalog.files import FOLDER, CatalogEntry, as_model, read_toml
from llmortem.catalog.model import Effect

OPENING = "The report describes "
"""How the log record begins that stands for a person's own words."""
QUOTED = "quoted in the report"
"""The logger of an error that was taken from a sentence, which may be about some other attempt."""


class DescribedSymptom(CatalogEntry, frozen=True, kw_only=True):
    words: str
    """They follow `OPENING`."""
    cause: str
    effect: Effect = "notice"
    said: tuple[str, ...] = ()
    shown: tuple[str, ...] = ()
    logged: tuple[str, ...] = ()
    beside: str = ""
    unless: str = "(?!)"

    @property
    def message(self) -> str:
        return f"{OPENING}{self.words}."


class _File(CatalogEntry, frozen=True, kw_only=True):
    symptom: tuple[DescribedSymptom, ...]


@cache
def described_symptoms() -> tuple[DescribedSymptom, ...]:
    return as_model(read_toml(FOLDER / "described.toml"), _File, FOLDER / "described.toml").symptom
