"""What a cause file holds."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from msgspec import field

from llmortem.catalog.conditions import Advice, Condition, Text, filled, has_settings, parts_of
from llmortem.catalog.files import CatalogEntry
from llmortem.catalog.names import names_more
from llmortem.catalog.review import better_parser
from llmortem.catalog.run import Run
from llmortem.catalog.structure import known_names, way_round
from llmortem.catalog.suspects import advice_from_contrast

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
Tier = Literal["user", "root", "specific", "general", "fallback"]
"""How much a match says. Of the signatures that fit one error, the earliest tier wins:

user       an entry of [[signatures]] in llmortem.toml
root       a resource or a device failed, which explains whatever was raised around it
specific   the message names the problem
general    a library's error class, or what the failing frame was doing
fallback   only the stage is known
"""


class Sign(NamedTuple):
    """Why an incident has its cause: the rule or signature that fired, and the values that it found."""

    rule: str
    parameters: Mapping[str, Any]


class Fact(Condition, frozen=True, kw_only=True):
    """What the server's own settings say for or against the cause."""

    text: str
    role: Literal["for", "against"] = "for"
    is_from_other_line: bool = False
    """Whether the log shows it somewhere else than in the line of launch arguments."""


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
    families: tuple[str, ...] = ()
    """Families of error from structure.toml, of which it is one."""
    owners: tuple[str, ...] = ()
    """Whose code raised it."""
    subsystems: tuple[str, ...] = ()
    """The part of the engine in which it was raised."""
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
    follows_a_request: bool = False
    """Whether the server stops itself because a request just failed, whose cause is then the failure's."""
    reason: str = ""
    """In harmless.toml: why it can be ignored."""
    note: str = ""
    """In a user's signature: words to put before the matched line in the evidence."""
    time_limit_s: float | None = None
    """How long its patterns may run on one error. A user's pattern may backtrack without end."""
    advice: tuple[Advice, ...] = ()

    matches: tuple[str, ...] = ()
    """Examples that it must win against every other signature."""
    never_matches: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not (self.message or self.codes or self.exception or self.frame or self.families):
            raise ValueError(f"The signature {self.id} needs a message, codes, an exception, a frame or families")
        for key in ("families", "owners", "subsystems"):
            if (given := set(getattr(self, key))) and not given <= (known := known_names()[key]):
                raise ValueError(f"The {key} of the signature {self.id} must be among {', '.join(sorted(known))}")

    @property
    def is_structural(self) -> bool:
        """Whether it tests how an error was raised, and not only what it says."""
        return bool(self.exception or self.frame or self.families)

    @property
    def wordings(self) -> tuple[str, ...]:
        return parts_of(self.message)

    def fits_server(self, run: Run) -> bool:
        return has_settings(run, self.settings, self.unless)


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

    @property
    def experiment(self) -> str:
        """As `experiment_for`, in the newest vLLM's flags. So are `fix` and `will_not_help`."""
        return self.experiment_for(Run())

    @property
    def fix(self) -> str:
        return filled(self.fix_text, Run())

    @property
    def will_not_help(self) -> str:
        return self.will_not_help_for(Run())

    def experiment_for(self, run: Run) -> str:
        return filled(self.experiment_text, run)

    def will_not_help_for(self, run: Run) -> str:
        return filled(self.will_not_help_text, run)

    def facts_for(self, run: Run) -> Iterator[tuple[Fact, str]]:
        return ((fact, text) for fact in self.facts if fact.fits(run) and (text := run.fill(fact.text)))

    def next_step(self, run: Run, signs: Iterable[Sign] = ()) -> str:
        """The first advice that fits: that of the signs, most telling first, then the cause's own, then its fix."""
        signs = list(signs)
        engines = (entry.engine for sign in signs if (entry := self.signature(sign.rule)) and entry.engine)
        run = run.assuming(next(engines, None))
        contrast = list(advice_from_contrast(self.id, run))
        signs = [Sign(sign.rule, _with_ways_round(sign.parameters, run, " ".join(contrast))) for sign in signs]
        options = [(advice, sign.parameters) for sign in signs for advice in self._advice_on(sign.rule)]
        merged = {name: value for sign in reversed(signs) for name, value in sign.parameters.items()}
        options += [(advice, merged) for advice in self.advice if advice.rule is None]
        worded = (advice.worded_for(run, parameters) for advice, parameters in options)
        step = next(filter(None, worded), None) or filled(self.fix_text, run, merged)
        is_open = run.get("has_complaint") and not any(self._is_certain(sign.rule) for sign in signs)
        if is_open and not re.search("(?i)upgrade|newe(?:r|st) release|go back", step) and not run.is_regression:
            step = f"{step.removesuffix('.')}. If that does not cure it, upgrade: the fault may be this release's own."
        if self.is_callers_fault:
            return step
        # An error says more than what its reporter suspects, and a description says less.
        is_first = "described" in merged or self.shows_in_answers
        unsaid = [text for text in contrast if text not in step]
        steps = [*unsaid, step] if is_first else [step, *(text for text in unsaid if names_more(text, step))]
        if self.takes_server_down and "described" in merged and "raised" not in merged:
            steps.append("The server's whole log, down to the last line of any traceback, would settle the cause.")
        return " ".join([*_what_changed(run, step), *steps])

    def signature(self, rule: str) -> Signature | None:
        return next((entry for entry in self.signatures if rule == f"{self.id}.{entry.id}"), None)

    def _is_certain(self, rule: str) -> bool:
        return (entry := self.signature(rule)) is not None and entry.confidence == "confirmed"

    def _advice_on(self, rule: str) -> Iterator[Advice]:
        yield from entry.advice if (entry := self.signature(rule)) else ()
        yield from (
            entry for entry in self.advice if entry.rule and re.fullmatch(rf"{self.id}\.(?:{entry.rule})", rule)
        )


def _with_ways_round(parameters: Mapping[str, Any], run: Run, suspected: str) -> Mapping[str, Any]:
    """`suspected` is what a report ties its fault to, and `way_round` avoids the other parts on the error's way."""
    others = way_round(parameters.get("subsystems", ()), run, suspected)
    parsers = {f"better_{kind}_parser": better_parser(kind, run) for kind in ("reasoning", "tool_call")}
    return {**parameters, **parsers, "suspected": suspected, "way_round": others}


def _what_changed(run: Run, step: str) -> Iterator[str]:
    """What sets this server apart from one that works comes before any other advice."""
    if patched := run.get("patched_file"):
        yield f"Your {patched} is mounted over the engine's, and may be for another release: try the stock code first."
    if run.is_regression and "was removed" not in step:
        sign = f"It worked on {run.worked_on}" if run.worked_on else "It began with an upgrade"
        way_back = "" if "o back to " in step else f" Until then, {run.way_back}."
        yield f"{sign}, so it is a regression, which a newer release may fix.{way_back}"
