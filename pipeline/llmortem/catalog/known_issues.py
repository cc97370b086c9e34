"""Bugs that others have reported upstream, from issues/ENGINE.toml. They add advice, and never change a cause."""

import re
from functools import cache
from typing import NamedTuple

from msgspec import field
from packaging.version import Version

from llmortem.catalog.conditions import Text, has_settings, parts_of
from llmortem.catalog.engines import load_engine
from llmortem.catalog.files import FOLDER, CatalogEntry, as_model, read_toml
from llmortem.catalog.hardware import platform_shown
from llmortem.catalog.names import names_in, refusal, release_names
from llmortem.catalog.run import Run

_MOST_TOLD = 3


class KnownIssue(CatalogEntry, frozen=True, kw_only=True):
    thread: int | str
    """Its number in the engine's tracker, or `OWNER/REPOSITORY/issues/N` for another project's."""
    what: str
    error: Text = ()
    """Patterns for the error's record, frames included, of which one must be found."""
    causes: tuple[str, ...] = ()
    """The causes that its symptom gets."""
    model: str = ""
    """A key of the file's `models`, or a pattern of its own, in any case."""
    settings: dict[str, str] = field(default_factory=dict)
    platform: str = ""
    capabilities: tuple[float, ...] = ()
    seen_in: tuple[str, ...] = ()
    """The first and the last release that it was reported on."""
    worked_in: str = ""
    """The last release before it."""
    fixed_in: str = ""
    fixed_by: int | None = None
    """The merged pull request, where the release that holds it is not known."""
    workaround: str = ""


class _File(CatalogEntry, frozen=True, kw_only=True):
    models: dict[str, str] = field(default_factory=dict)
    issue: tuple[KnownIssue, ...]


class Resemblance(NamedTuple):
    url: str
    advice: str
    is_match: bool
    """Whether the error's text fits, and so does the release, model or hardware. Anything less is a hint."""

    @property
    def as_fix(self) -> str:
        """Stands before the cause's own advice."""
        return f"This fits a known bug ({self.url}). {self.advice} Otherwise:"


@cache
def issues_of(engine: str) -> _File:
    path = FOLDER / "issues" / f"{engine}.toml"
    return as_model(read_toml(path), _File, path)


def resembling(cause: str, run: Run, errors: str) -> list[Resemblance]:
    """The known issues that an incident resembles, the closest first. `errors` are its log's and clients' errors."""
    known = issues_of(run.engine)
    names = " ".join([run.model_names, *re.findall(r"/models/([\w/]+)\.py", errors)])
    ranked = []
    for issue in known.issue:
        model = known.models.get(issue.model, issue.model)
        if not re.search(model, names, re.IGNORECASE) or not has_settings(run, issue.settings, {}):
            continue
        hardware, release = _is_its_hardware(issue, run, errors), _is_its_release(issue, run)
        traits = bool(model) + len(issue.settings) + bool(hardware)
        is_open = hardware is None and bool(issue.platform or issue.capabilities)
        if hardware is False or _is_clear_of(issue, run.version) or (is_open and not traits):
            continue
        has_error = any(re.search(pattern, errors) for pattern in parts_of(issue.error))
        if has_error or (cause in issue.causes and release is not False and (traits or release or not issue.seen_in)):
            is_match = has_error and not is_open and (traits > 0 if release is None else release)
            found = Resemblance(_url(issue, run.engine), _advice(issue, run), is_match)
            ranked.append(((is_match, has_error, bool(release), traits), found))
    return [found for _, found in sorted(ranked, key=lambda pair: pair[0], reverse=True)[:_MOST_TOLD]]


def _is_its_hardware(issue: KnownIssue, run: Run, errors: str) -> bool | None:
    """None where the issue or the data names no hardware."""
    platform = run.platform or platform_shown(errors)
    if issue.capabilities:
        return run.gpu.capability in issue.capabilities if run.gpu else None if platform in (None, "cuda") else False
    return platform == issue.platform if platform and issue.platform else None


def _is_clear_of(issue: KnownIssue, release: Version | None) -> bool:
    return release is not None and bool(
        (issue.fixed_in and release >= Version(issue.fixed_in))
        or (issue.worked_in and release <= Version(issue.worked_in))
    )


def _is_its_release(issue: KnownIssue, run: Run) -> bool | None:
    """Nobody reports every release, so the reported range widens to the nearest releases whose names are known."""
    if run.version is None or not issue.seen_in:
        return None
    first, last, steps = Version(issue.seen_in[0]), Version(issue.seen_in[-1]), list(release_names(run.engine))
    first = max((step for step in steps if step < first), default=first)
    last = Version(issue.fixed_in) if issue.fixed_in else min((step for step in steps if step > last), default=last)
    return first <= run.version <= last


def _url(issue: KnownIssue, engine: str) -> str:
    is_own = isinstance(issue.thread, int)
    return f"{load_engine(engine).tracker if is_own else 'https://github.com'}/{issue.thread}"


def _advice(issue: KnownIssue, run: Run) -> str:
    """A workaround is left out where the server's release lacks one of its flags or variables."""
    is_refused = run.version and any(refusal(run.engine, run.version, name) for name in names_in(issue.workaround))
    parts = [issue.what, "" if is_refused else issue.workaround]
    if issue.fixed_in:
        parts.append(f"Upgrade to {issue.fixed_in} or later, which has the fix.")
    elif issue.fixed_by:
        parts.append(f"Upgrade to a release that has pull request {issue.fixed_by}.")
    if issue.worked_in and not issue.fixed_in:
        parts.append(f"Going back to {issue.worked_in} avoids it.")
    if issue.seen_in and not issue.fixed_in:
        parts.append(f"It was reported on {' to '.join(issue.seen_in)}.")
    return " ".join(filter(None, parts))
