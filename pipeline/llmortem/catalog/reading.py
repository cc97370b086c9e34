"""What an error says apart from its cause: its error numbers, its deciding exception, and the phase of the server."""

import re
from functools import cache
from itertools import chain
from typing import Literal

from msgspec import field

from llmortem.catalog.files import FOLDER, CatalogEntry, as_model, read_toml
from llmortem.catalog.tracebacks import ErrorText, Raised

Stage = Literal["starting", "serving", "handling_request"]
_DOING = {"starting": "starting", "serving": "serving", "handling_request": "handling a request"}


class _Vendor(CatalogEntry, frozen=True, kw_only=True):
    numbers: tuple[str, ...] = ()
    names: dict[str, tuple[str, ...]] = field(default_factory=dict)


class _Phase(CatalogEntry, frozen=True, kw_only=True):
    doing: str = ""
    frames: tuple[str, ...] = ()
    weak_frames: tuple[str, ...] = ()
    headings: tuple[str, ...] = ()
    milestones: tuple[str, ...] = ()


class _Phases(CatalogEntry, frozen=True, kw_only=True):
    stages: dict[Stage, _Phase]
    phases: dict[str, _Phase]


@cache
def _vendors() -> dict[str, _Vendor]:
    return as_model(read_toml(FOLDER / "codes.toml"), dict[str, _Vendor], FOLDER / "codes.toml")


@cache
def _phases() -> _Phases:
    return as_model(read_toml(FOLDER / "phases.toml"), _Phases, FOLDER / "phases.toml")


@cache
def _messages() -> dict[str, list[str]]:
    return read_toml(FOLDER / "messages.toml")


@cache
def _any_of(patterns: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(patterns) or "(?!)", re.MULTILINE)


def message_pattern(*names: str) -> str:
    """One pattern for entries of messages.toml. It suits polars as well as `re`."""
    return "(?m)" + "|".join(pattern for name in names for pattern in _messages()[name])


def says(text: str, *names: str) -> bool:
    return re.search(message_pattern(*names), text) is not None


def circumstances_in(report: str) -> dict[str, bool]:
    """What a report's sentences say about where its error came from. Signatures test these as `settings`."""
    return {
        "is_own_checkpoint": says(report, "made_the_checkpoint"),
        "is_api_error": says(report, "api_server_failed") and not says(report, "engine_died"),
    }


def code_names() -> list[str]:
    return [name for vendor in _vendors().values() for names in vendor.names.values() for name in names]


def codes_in(error: ErrorText) -> dict[str, int]:
    """Each error number in the text, such as `cuda 700`, with the first line that holds it."""
    found, text = list[tuple[int, str]](), error.text
    for vendor_name, vendor in _vendors().items():
        for number in _any_of(vendor.numbers).finditer(text):
            found.append((number.start(), f"{vendor_name} {number[number.lastindex or 0]}"))
        for code, names in vendor.names.items():
            found += [(text.index(name), f"{vendor_name} {code}") for name in names if name in text]
    return {code: text.count("\n", 0, position) for position, code in sorted(found, reverse=True)}


def deciding_exception(error: ErrorText) -> Raised | None:
    """The exception where the trouble began. Reports of another's death, and routine lookups, are passed over."""
    failures = [
        raised
        for raised in error.exceptions
        if not says(error.lines[raised.line], "engine_is_gone", "follows_a_death", "exception_group", "no_failure")
    ]
    while len(failures) > 1 and failures[1].is_while_handling and says(failures[0].type, "routine_exception"):
        failures.pop(0)
    return failures[0] if failures else None


def stage_shown(error: ErrorText) -> Stage | None:
    """The stage that the frames or the heading show."""
    places = "\n".join(frame.place for frame in error.frames)
    stages = _phases().stages.items()
    shown = chain(
        (stage for stage, signs in stages if _any_of(signs.headings).match(error.text)),
        (stage for stage, signs in stages if _any_of(signs.frames).search(places)),
        (stage for stage, signs in stages if _any_of(signs.weak_frames).search(places)),
    )
    return next(shown, None)


def phase_shown(error: ErrorText) -> str | None:
    deciding = deciding_exception(error)
    frames = [*(deciding.frames if deciding else ()), *reversed(error.frames)]
    # Every start begins in a script's top level, which is no import.
    script = next((frame for frame in error.frames if frame.function == "<module>"), None)
    places = [frame.place for frame in frames if frame != script]
    phases = _phases().phases.items()
    return next((name for place in places for name, phase in phases if _any_of(phase.frames).search(place)), None)


def milestones() -> dict[str, str]:
    """For each phase, a pattern for the log lines with which it begins."""
    return {name: "|".join(phase.milestones) for name, phase in _phases().phases.items() if phase.milestones}


def doing(phase: str | None) -> str | None:
    """A phase or a stage, worded to follow "while"."""
    return _phases().phases[phase].doing if phase in _phases().phases else _DOING.get(phase or "")
