"""Which servers an entry of the catalogue is for, and advice that is worded for one."""

import re
from collections.abc import Mapping
from typing import Any

from msgspec import field

from llmortem.catalog.engines import Versioned
from llmortem.catalog.run import Run

Text = str | tuple[str, ...]
"""Sentences with placeholders (see `Run.fill`). Of a list, the parts that cannot be filled in are left out."""


def parts_of(text: Text) -> tuple[str, ...]:
    return (text,) if isinstance(text, str) else text


def filled(text: Text, run: Run, parameters: Mapping[str, Any] | None = None) -> str:
    return " ".join(filter(None, (run.fill(part, parameters) for part in parts_of(text))))


def _is_found(pattern: str, value: Any) -> bool:
    return bool(value) and re.search(pattern, str(value)) is not None


def has_settings(run: Run, wanted: Mapping[str, str], unwanted: Mapping[str, str]) -> bool:
    return all(_is_found(pattern, run.value(name)) for name, pattern in wanted.items()) and not any(
        _is_found(pattern, run.value(name)) for name, pattern in unwanted.items()
    )


class Condition(Versioned, frozen=True, kw_only=True):
    """The servers that an entry is for. Everything that is given must hold."""

    engine: str | None = None
    architecture: str = ""
    """A pattern for the model's architecture or name."""
    settings: dict[str, str] = field(default_factory=dict)
    """Patterns for launch settings or columns of `server_runs`. "." means that the setting is on."""
    unless: dict[str, str] = field(default_factory=dict)

    def fits(self, run: Run) -> bool:
        needs_version = bool(self.since or self.before)
        return self.fits_setup(run) and (not needs_version or (run.version is not None and self.holds_in(run.version)))

    def fits_setup(self, run: Run) -> bool:
        return (
            self.engine in (None, run.engine)
            and re.search(self.architecture, run.model_names) is not None
            and has_settings(run, self.settings, self.unless)
        )


class Advice(Condition, frozen=True, kw_only=True):
    """A fix. It fits only where the first part of its text can be filled in."""

    text: Text
    rule: str | None = None
    """The id of the rule that it is for, or several with `|` between them."""
    parameters: dict[str, str] = field(default_factory=dict)
    """Patterns for the finding's parameters."""

    def worded_for(self, run: Run, parameters: Mapping[str, Any]) -> str | None:
        fits = self.fits(run) and all(_is_found(want, parameters.get(name)) for name, want in self.parameters.items())
        return filled(self.text, run, parameters) if fits and run.fill(parts_of(self.text)[0], parameters) else None
