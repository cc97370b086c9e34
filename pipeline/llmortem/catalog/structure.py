"""An error's family, the owner of the code that raised it, and the engine's subsystems on its way."""

import re
from collections.abc import Iterable, Sequence
from functools import cache

from llmortem.catalog.conditions import Advice
from llmortem.catalog.files import FOLDER, CatalogEntry, as_model, read_toml
from llmortem.catalog.names import names_more
from llmortem.catalog.run import Run
from llmortem.catalog.tracebacks import Frame, Raised

_PYTHONS_OWN = re.compile(r"^<|/lib(?:64)?/python3[\d.]*/(?!(?:site|dist)-packages)")
_PASSES_ON = re.compile(r"(?:^|/)(?:torch|pydantic|tvm_ffi)/|:(?:__getattr\w*|<lambda>|<\w+comp>|<genexpr>)$")
# More ways round than this are a list of everything.
_MOST_WAYS_ROUND = 2


class _Family(CatalogEntry, frozen=True, kw_only=True):
    id: str
    types: str
    words: str = ""


class Subsystem(CatalogEntry, frozen=True, kw_only=True):
    id: str
    name: str
    frames: str
    words: str = "(?!)"
    way_round: tuple[str | Advice, ...] = ()

    @property
    def advice(self) -> list[Advice]:
        return [Advice(text=entry) if isinstance(entry, str) else entry for entry in self.way_round]


class _Structure(CatalogEntry, frozen=True, kw_only=True):
    other_programs: str
    family: tuple[_Family, ...]
    owners: dict[str, str]
    subsystem: tuple[Subsystem, ...]


@cache
def _structure() -> _Structure:
    return as_model(read_toml(FOLDER / "structure.toml"), _Structure, FOLDER / "structure.toml")


def known_names() -> dict[str, set[str]]:
    """The values that each of a signature's structural keys may hold."""
    return {
        "families": {family.id for family in _structure().family},
        "owners": {*_structure().owners, "foreign", "unseen"},
        "subsystems": set(subsystems()),
    }


def subsystems() -> dict[str, Subsystem]:
    return {subsystem.id: subsystem for subsystem in _structure().subsystem}


def family_of(type_name: str, message: str) -> str | None:
    """`type_name` is empty for an error that is no exception."""
    fitting = (f.id for f in _structure().family if re.search(f.types, type_name) and re.search(f.words, message))
    return next(fitting, None)


def _owner(place: str) -> str | None:
    return next((owner for owner, pattern in _structure().owners.items() if re.search(pattern, place)), None)


def is_another_programs(frames: Iterable[Frame]) -> bool:
    places = [frame.place for frame in frames if not _PYTHONS_OWN.search(frame.path)]
    is_theirs = any(re.search(_structure().other_programs, place) for place in places)
    return is_theirs and "engine" not in map(_owner, places)


def owner_of(raised: Raised | None) -> str:
    frames = [frame for frame in (raised.frames if raised else ()) if not _PYTHONS_OWN.search(frame.path)]
    # A missing attribute is the mistake of the code that asked for it.
    frames = [frame for frame in frames if not frame.function.startswith("__getattr")] or frames
    owners = [_owner(frame.place) or ("foreign" if frame.package else None) for frame in frames]
    is_whole_script = any(frame.function == "<module>" for frame in frames) or is_another_programs(frames)
    if "engine" not in owners and ("foreign" in owners or (is_whole_script and "transformers" not in owners)):
        return "foreign"
    return next(filter(None, owners), None) or (raised and _owner(raised.type)) or "unseen"


def telling_frame(frames: Sequence[Frame]) -> Frame | None:
    """The innermost frame that does more than pass a call on."""
    return next((frame for frame in frames if not _PASSES_ON.search(frame.place)), next(iter(frames), None))


def subsystems_of(frames: Iterable[Frame], message: str) -> list[str]:
    """Those of the frames, innermost first, and then those that the message mentions."""
    known = _structure().subsystem
    places = [frame.place for frame in frames]
    by_frame = [entry.id for place in places for entry in known if re.search(entry.frames, place)]
    return list(dict.fromkeys([*by_frame, *(entry.id for entry in known if re.search(entry.words, message))]))


def way_round(subsystem_ids: Iterable[str], run: Run, said: str) -> str:
    """How to avoid the first few of these subsystems that this server can do without, beyond what is `said`."""
    entries = (entry for name in subsystem_ids if (entry := subsystems().get(name)))
    ways = ((entry, " ".join(filter(None, (a.worded_for(run, {}) for a in entry.advice)))) for entry in entries)
    told = [(entry.name, text) for entry, text in ways if text and names_more(text, said)][:_MOST_WAYS_ROUND]
    return " ".join(f"It {'also ' * at}involves {name}. {text}" for at, (name, text) in enumerate(told))
