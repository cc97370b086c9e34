"""What a cause file holds."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from msgspec import field

from llmortem.catalog.engines import DEFAULT_ENGINE, Versioned
from llmortem.catalog.files import CatalogEntry
from llmortem.catalog.run import Run

Confidence = Literal["confirmed", "likely", "suspected"]
CONFIDENCES: tuple[Confidence, ...] = ("confirmed", "likely", "suspected")
Family = Literal["Output", "Grammar", "Capacity", "Slowdown", "Client", "Request", "Process", "Start-up", "Fallback"]
"""A heading in lists of causes. Code asks for a trait, never for the family."""

Effect = Literal["outside_proof", "refusal", "fault", "loss", "notice", "exception", "death"]
"""What a log signature proves, in the order in which signatures are tried:

outside_proof   the kernel, the driver or a supervisor names the reason for a death, which overrides the server's view
refusal         one request failed, and the server carries on
fault           a process failed with an error of its own
loss            a process says that another is gone or silent, which an earlier fault would explain
notice          the server reports the cause and carries on
exception       a process failed, and only the type and frames of its exception say why
death           a process is gone, and this record does not say why
"""
Tier = Literal["root", "specific", "general", "fallback"]
"""How much a match says. Of the signatures that fit one error, the earliest tier wins:

root       a resource or a device failed, which explains whatever was raised around it
specific   the message names the problem
general    a library's error class, or what the failing frame was doing
fallback   only the stage is known
"""
Text = str | tuple[str, ...]
"""Sentences with placeholders (see `Run.fill`). Of a list, the parts that cannot be filled in are left out."""


class Sign(NamedTuple):
    """Why an incident has its cause: the rule or signature that fired, and the values that it found."""

    rule: str
    parameters: Mapping[str, Any]


def _parts(text: Text) -> tuple[str, ...]:
    return (text,) if isinstance(text, str) else text


def _filled(text: Text, run: Run, parameters: Mapping[str, Any] | None = None) -> str:
    return " ".join(filter(None, (run.fill(part, parameters) for part in _parts(text))))


def _is_found(pattern: str, value: Any) -> bool:
    return bool(value) and re.search(pattern, str(value)) is not None


def _has_settings(run: Run, wanted: Mapping[str, str], unwanted: Mapping[str, str]) -> bool:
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
        names = " ".join(str(run.get(name) or "") for name in ("architecture", "model", "served_model_name"))
        return (
            self.engine in (None, run.engine)
            and re.search(self.architecture, names) is not None
            and _has_settings(run, self.settings, self.unless)
        )


class Advice(Condition, frozen=True, kw_only=True):
    """A fix. It fits only where the first part of its text can be filled in."""

    text: Text
    rule: str | None = None
    """The id of the rule in rules/ that it is for."""
    parameters: dict[str, str] = field(default_factory=dict)
    """Patterns for the finding's parameters."""

    def worded_for(self, run: Run, parameters: Mapping[str, Any]) -> str | None:
        fits = self.fits(run) and all(_is_found(want, parameters.get(name)) for name, want in self.parameters.items())
        return _filled(self.text, run, parameters) if fits and run.fill(_parts(self.text)[0], parameters) else None


class Fact(Condition, frozen=True, kw_only=True):
    """What the server's own settings say for or against the cause."""

    text: str
    role: Literal["for", "against"] = "for"
    is_from_other_line: bool = False
    """Whether the log shows it somewhere else than in the line of launch arguments."""


class KnownIssue(Condition, frozen=True, kw_only=True):
    """An upstream report that resembles the incident. It is advice, and never changes a verdict."""

    engine: str | None = DEFAULT_ENGINE
    certainty: Literal["confirmed by a maintainer", "suspected"]
    """Model-labelled. The first means that the cause was named or fixed upstream."""
    url: str
    advice: str

    def fits(self, run: Run) -> bool:
        """A server of unknown version may have any issue."""
        return self.fits_setup(run) and (run.version is None or self.holds_in(run.version))


class LookAlike(CatalogEntry, frozen=True, kw_only=True):
    cause: str
    difference: str
    ruled_out_by: tuple[str, ...] = ()
    """The symptoms that show the difference. An incident with none of them leaves the look-alike open."""


class Signature(CatalogEntry, frozen=True, kw_only=True):
    """A test on an error in a log, or on the error that a client got. Everything that is given must hold."""

    id: str
    message: str | tuple[str, ...] = ()
    """A pattern for its lines, stack frames aside, or one for each wording. Named groups become parameters."""
    unless_message: str = ""
    codes: tuple[str, ...] = ()
    """Error numbers from codes.toml, of which it holds one."""
    exception: str = ""
    """A pattern for the type of the exception where the trouble began."""
    frame: str = ""
    """A pattern for `path:function` of one of its frames."""
    unless_frame: str = ""
    max_depth: int | None = None
    """How many frames may lie inside the one that fits `frame`."""
    phases: tuple[str, ...] = ()
    """Stages or phases from phases.toml, of which the server was in one. "unknown" is a stage too."""
    settings: dict[str, str] = field(default_factory=dict)
    unless: dict[str, str] = field(default_factory=dict)
    engine: str | None = None
    """The engine that prints it. Advice then uses that engine's flags, even for one pasted line."""

    tier: Tier = "specific"
    effect: Effect = "fault"
    confidence: Confidence = "confirmed"
    at_any_level: bool = False
    """Whether it also holds for a warning, or for a line without a level."""
    needs_support: bool = False
    """Whether it counts only if the server failed after it."""
    reason: str = ""
    """In harmless.toml: why it can be ignored."""
    advice: tuple[Advice, ...] = ()

    matches: tuple[str, ...] = ()
    """Examples that it must win against every other signature."""
    never_matches: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not (self.message or self.codes or self.exception or self.frame):
            raise ValueError(f"The signature {self.id} needs a message, codes, an exception or a frame")

    @property
    def wordings(self) -> tuple[str, ...]:
        return _parts(self.message)

    def fits_server(self, run: Run) -> bool:
        return _has_settings(run, self.settings, self.unless)


class Cause(CatalogEntry, frozen=True, kw_only=True):
    id: str
    """The file's name."""
    family: Family
    order: int = 500
    """Its place in its family. Where two rules tie the earlier cause wins, so the general ones come last."""
    title: str
    mechanism: str
    rule: str = ""
    """How it is recognised, in words."""
    chain: tuple[str, ...] = ()
    steps_without_failures: int | None = None
    """How many steps of the chain to tell where no request is known to have failed. Unset, all."""
    experiment_text: Text = field(default="", name="experiment")
    fix_text: Text = field(name="fix")
    """The fix where no advice fits."""
    will_not_help_text: Text = field(default="", name="will_not_help")

    takes_server_down: bool = False
    is_callers_fault: bool = False
    """Whether its failures are left out of the service's success rate."""
    needs_live_server: bool = False
    """Whether an error that would be this cause is another one if the server dies of it."""
    is_unexplained: bool = False
    """Whether it only says that something failed. Its incidents are told apart by their messages."""
    is_vague: bool = False
    """Whether a cause that was active at the time explains its server errors better."""
    shows_in_answers: bool = False
    """Whether only the text of answers can show it, or show that it is absent."""
    may_spoil_answers: bool = False
    """Whether its victims' output, sampling settings and neighbours in the batch are worth a look."""
    slows_requests: bool = False
    """Whether requests that succeed during it were slowed by it."""
    is_settled_by_stop_tokens: bool = False
    """Whether the checkpoint's list of stop tokens is evidence for or against it."""
    limit: Literal["admission", "headroom", "answer_tokens", "reasoning_tokens"] | None = None
    """What to work out from an incident: how many requests to admit, how many more would fit, or a `max_tokens`."""
    background: Literal["routine", "in_bulk", "never"] = "never"
    """Whether a low, steady rate is normal in any busy service, only in very heavy traffic, or never."""
    blamed_for: tuple[str, ...] = ()
    """The symptoms that get this cause when no signature names another."""
    explains: frozenset[str] = frozenset()
    """Symptoms that are its consequences when they occur while it lasts."""
    explain_order: int = 500
    """A request that lived through two causes is counted under the one with the lower number."""
    fewest_to_explain: int = 1
    """How many findings in a row it needs before it explains others."""
    yields_to: tuple[str, ...] = ()
    """Causes that make its windows their consequence when the two touch."""

    wants: dict[str, str] = field(default_factory=dict)
    """For each kind of source, what it would add if it is missing."""
    look_alikes: tuple[LookAlike, ...] = field(default=(), name="look_alike")
    facts: tuple[Fact, ...] = field(default=(), name="fact")
    advice: tuple[Advice, ...] = ()
    signatures: tuple[Signature, ...] = field(default=(), name="signature")
    known_issues: tuple[KnownIssue, ...] = field(default=(), name="known_issue")

    @property
    def experiment(self) -> str:
        """As `experiment_for`, in the newest vLLM's flags. So are `fix` and `will_not_help`."""
        return self.experiment_for(Run())

    @property
    def fix(self) -> str:
        return _filled(self.fix_text, Run())

    @property
    def will_not_help(self) -> str:
        return self.will_not_help_for(Run())

    def experiment_for(self, run: Run) -> str:
        return _filled(self.experiment_text, run)

    def will_not_help_for(self, run: Run) -> str:
        return _filled(self.will_not_help_text, run)

    def facts_for(self, run: Run) -> Iterator[tuple[Fact, str]]:
        return ((fact, text) for fact in self.facts if fact.fits(run) and (text := run.fill(fact.text)))

    def known_issues_for(self, run: Run) -> list[KnownIssue]:
        return [issue for issue in self.known_issues if issue.fits(run)]

    def next_step(self, run: Run, signs: Iterable[Sign] = ()) -> str:
        """The first advice that fits: that of the signs, most telling first, then the cause's own, then its fix."""
        signs = list(signs)
        engines = (entry.engine for sign in signs if (entry := self.signature(sign.rule)) and entry.engine)
        run = run.assuming(next(engines, None))
        options = [(advice, sign.parameters) for sign in signs for advice in self._advice_on(sign.rule)]
        merged = {name: value for sign in reversed(signs) for name, value in sign.parameters.items()}
        options += [(advice, merged) for advice in self.advice if advice.rule is None]
        worded = (advice.worded_for(run, parameters) for advice, parameters in options)
        return next(filter(None, worded), None) or _filled(self.fix_text, run, merged)

    def signature(self, rule: str) -> Signature | None:
        return next((entry for entry in self.signatures if rule == f"{self.id}.{entry.id}"), None)

    def _advice_on(self, rule: str) -> Iterator[Advice]:
        yield from entry.advice if (entry := self.signature(rule)) else ()
        yield from (advice for advice in self.advice if rule == f"{self.id}.{advice.rule}")
