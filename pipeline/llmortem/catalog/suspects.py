"""The features that a report may tie its fault to, from suspects.toml."""

from collections.abc import Iterator
from functools import cache

from msgspec import field

from llmortem.catalog.conditions import Advice
from llmortem.catalog.files import FOLDER, CatalogEntry, as_model, read_toml
from llmortem.catalog.run import Run

# More than these are a list of everything.
_MOST_TOLD = 2


class Suspect(CatalogEntry, frozen=True, kw_only=True):
    id: str
    name: str
    words: str
    way_round: tuple[str | Advice, ...]
    bears_on: tuple[str, ...] = ("engine",)
    is_told_by: str = ""
    is_usual: bool = False
    sets: dict[str, str | bool] = field(default_factory=dict)

    def way_round_for(self, run: Run) -> str:
        parts = (Advice(text=part) if isinstance(part, str) else part for part in self.way_round)
        return " ".join(filter(None, (part.worded_for(run, {}) for part in parts)))


class _File(CatalogEntry, frozen=True, kw_only=True):
    causes: dict[str, tuple[str, ...]]
    suspect: tuple[Suspect, ...]


@cache
def _file() -> _File:
    return as_model(read_toml(path := FOLDER / "suspects.toml"), _File, path)


@cache
def suspects() -> dict[str, Suspect]:
    return {suspect.id: suspect for suspect in _file().suspect}


def advice_from_contrast(cause: str, run: Run) -> Iterator[str]:
    """The way round that a report has found itself, and how to do without what it ties its fault to."""
    blamed = (suspects()[name] for name in (run.get("blamed") or "").split() if name in suspects())
    fitting = (suspect for suspect in blamed if any(cause in _file().causes[group] for group in suspect.bears_on))
    told = [(one, text) for one in fitting if one.is_told_by != cause and (text := one.way_round_for(run))]
    if works := run.get("works"):
        yield f"The report says that it works {works}, so that is a way round."
    elif (flag := run.get("blamed_flag")) and not any(flag in text for _, text in told):
        yield f"The report ties it to {flag}: try without it, or with another value."
    for at, (suspect, text) in enumerate(told[:_MOST_TOLD]):
        if not (at and suspect.is_usual):
            yield f"{'It also names' if at else 'The report ties it to'} {suspect.name}. {text}"
