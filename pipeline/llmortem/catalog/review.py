"""Settings that are worth changing, from review.toml, and the parsers that fit each family of models."""

import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, Literal, NamedTuple

from msgspec import field

from llmortem.catalog.conditions import Condition, Text, filled, parts_of
from llmortem.catalog.files import FOLDER, CatalogEntry, as_model, read_toml
from llmortem.catalog.run import Run

Stake = Literal["start", "answers", "speed", "cost", "tidiness"]
"""What a setting puts at risk, the most pressing first."""


class Suggestion(NamedTuple):
    rule: str
    stake: Stake
    title: str
    evidence: str
    change: str
    gain: str | None


class Entry(Condition, frozen=True, kw_only=True):
    """One rule may have several entries. The first that fits a server words it."""

    rule: str
    stake: Stake
    title: str
    logged: Text = ()
    """Patterns for a line of the log, which polars must be able to read too. Named groups become parameters."""
    unless_logged: str = ""
    is_measured: bool = False
    """Whether code finds it. An entry that is neither measured nor logged holds wherever its condition does."""
    least_capability: float = 0
    """A GPU that is known to be older than this compute capability is left out."""
    evidence: str = "The log says: {line}"
    change: Text
    gain: str = ""
    """Left out where its placeholders have no values."""
    matches: tuple[str, ...] = ()
    """Lines that it must win against every other entry."""

    def worded_for(self, run: Run, parameters: Mapping[str, Any]) -> Suggestion | None:
        is_too_old = run.gpu is not None and (run.gpu.capability or 0) < self.least_capability
        evidence = run.fill(self.evidence, parameters) if self.fits(run) and not is_too_old else None
        if not evidence or not (change := filled(self.change, run, parameters)):
            return None
        return Suggestion(self.rule, self.stake, self.title, evidence, change, run.fill(self.gain, parameters) or None)


class ModelFamily(CatalogEntry, frozen=True, kw_only=True):
    name: str
    model: str
    """A pattern for the model's name or path, in any case."""
    thinks: str = "(?!)"
    """A pattern for those of its models that think unless told not to."""
    reasoning: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """For each engine, the parsers that fit, the usual one first."""
    tool_call: dict[str, tuple[str, ...]] = field(default_factory=dict)


class _File(CatalogEntry, frozen=True, kw_only=True):
    entry: tuple[Entry, ...]
    family: tuple[ModelFamily, ...]
    replaced: dict[str, dict[str, str]]


@cache
def review_file() -> _File:
    return as_model(read_toml(FOLDER / "review.toml"), _File, FOLDER / "review.toml")


def family_of(run: Run) -> ModelFamily | None:
    model = str(run.get("model") or "")
    return next((family for family in review_file().family if re.search(family.model, model, re.IGNORECASE)), None)


def better_parser(kind: str, run: Run) -> str | None:
    """The model's usual `reasoning` or `tool_call` parser, if the server has none, or another family's."""
    fitting, given = getattr(family_of(run), kind, {}).get(run.engine, ()), run.value(f"{kind}_parser")
    # A parser that no family lists may be a plugin, or newer than this list.
    known = {parser for family in review_file().family for parser in getattr(family, kind).get(run.engine, ())}
    return fitting[0] if fitting and (not given or (str(given) in known and given not in fitting)) else None


def suggest(rule: str, run: Run, parameters: Mapping[str, Any]) -> Suggestion | None:
    entries = (entry for entry in review_file().entry if entry.rule == rule and entry.is_measured)
    return next(filter(None, (entry.worded_for(run, parameters) for entry in entries)), None)


def from_settings(run: Run) -> Iterator[Suggestion]:
    entries = (entry for entry in review_file().entry if not entry.logged and not entry.is_measured)
    return filter(None, (entry.worded_for(run, {}) for entry in entries))


def logged_pattern() -> str:
    """Finds every line that some entry is about."""
    patterns = (pattern for entry in review_file().entry for pattern in parts_of(entry.logged))
    return "|".join("(?:{})".format(re.sub(r"\(\?P<\w+>", "(?:", pattern)) for pattern in patterns)


def from_line(line: str, run: Run, quote: str) -> Suggestion | None:
    """The first rule that knows a line decides, also where none of its entries is for this server."""
    rule = None
    for entry in review_file().entry:
        found = next(filter(None, (re.search(pattern, line) for pattern in parts_of(entry.logged))), None)
        if found and rule in (None, entry.rule) and not (entry.unless_logged and re.search(entry.unless_logged, line)):
            rule = entry.rule
            if suggestion := entry.worded_for(run, {**found.groupdict(), "line": quote}):
                return suggestion
    return None
