"""The flags and variables that each release of an engine takes, from engines/names/NAME.txt.

Only some releases were read. A name counts as refused only if the releases on both sides of the server's lack it.
"""

import re
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import NamedTuple

from packaging.version import Version

from llmortem.catalog.engines import ENGINE_NAMES
from llmortem.catalog.files import FOLDER

# difflib's ratio. It passes a swapped or missing letter, and not a flag that merely shares a word.
_LEAST_LIKENESS = 0.87


class Refusal(NamedTuple):
    """Why a release does not take a name. At most one of the fields is set."""

    last_in: Version | None = None
    """The newest earlier release that is known to take it."""
    first_in: Version | None = None
    """The oldest later release that is known to take it."""
    meant: str | None = None
    """The name that it seems to misspell."""


def names_path(engine: str) -> Path:
    return FOLDER / "engines" / "names" / f"{engine}.txt"


@cache
def release_names(engine: str) -> dict[Version, frozenset[str]]:
    """Oldest first. Empty for an engine whose releases were not read."""
    path, names = names_path(engine), dict[Version, set[str]]()
    for releases, group in re.findall(r"(?m)^\[(.*)\]([^\[]*)", path.read_text() if path.exists() else ""):
        for release in releases.split():
            names.setdefault(Version(release), set()).update(group.split())
    return {release: frozenset(names[release]) for release in sorted(names)}


def takes(names: frozenset[str], name: str) -> bool:
    """A switch is taken with or without `no-` before it."""
    return not names.isdisjoint((name, name.replace("--no-", "--", 1), name.replace("--", "--no-", 1)))


def is_engines_flag(flag: str) -> bool:
    """Whether any release of an engine takes it. Docker and benchmarks have an address and a port too."""
    name = flag.partition(".")[0].replace("_", "-")
    releases = (names for engine in ENGINE_NAMES for names in release_names(engine).values())
    return name not in ("--port", "--host") and any(takes(names, name) for names in releases)


def refusal(engine: str, release: Version | None, name: str) -> Refusal | None:
    """None if the release takes the name, or may. An unknown release counts as the newest."""
    known = release_names(engine)
    release = release or max(known, default=None)
    earlier = [other for other in known if release and other <= release]
    later = [other for other in known if release and other >= release]
    if not earlier or any(takes(known[other], name) for other in (earlier[-1], *later[:1])):
        return None
    if had := [other for other in earlier if name in known[other]]:
        return Refusal(last_in=had[-1])
    if will_have := [other for other in later if name in known[other]]:
        return Refusal(first_in=will_have[0])
    # argparse takes the opening letters of a flag. A release newer than any that was read may have added the name.
    if not later or (name.startswith("--") and any(other.startswith(name) for other in known[earlier[-1]])):
        return None
    meant = get_close_matches(name, known[earlier[-1]], 1, _LEAST_LIKENESS)
    return Refusal(meant=meant[0]) if meant else None


def names_in(advice: str) -> list[str]:
    """The flags and the engines' variables that a text names."""
    return re.findall(r"(?<![\w-])(?:--[a-z][a-z\d-]*[a-z\d]|(?:VLLM|SGLANG|SGL)_[A-Z\d_]+)", advice)


def names_more(advice: str, said: str) -> bool:
    """Whether advice adds to what is said: it names another setting, or none."""
    return not names_in(advice) or any(name not in said for name in names_in(advice))
