"""Finds the signature that an error fits best.

The lowest tier wins, then the earliest effect. Among equals, the signature that fits the earliest line wins, since that
is where the trouble began, or the one that fits the innermost frame. The order of causes settles the rest.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from typing import Any, NamedTuple, get_args

import regex

from llmortem.catalog.engines import load_engine
from llmortem.catalog.files import FOLDER, CatalogEntry, as_model, read_toml
from llmortem.catalog.hardware import platform_shown
from llmortem.catalog.loader import CAUSES
from llmortem.catalog.model import Cause, Effect, Signature, Tier
from llmortem.catalog.reading import Stage, code_names, codes_in, deciding_exception, doing, phase_shown, stage_shown
from llmortem.catalog.run import Run
from llmortem.catalog.structure import family_of, owner_of, subsystems_of, telling_frame
from llmortem.catalog.tracebacks import ErrorText, Raised, parse_error
from llmortem.errors import LlmortemError

QUOTE_CHARS = 300
_CHARS_BEFORE_MATCH = 120
_SHORTEST_LITERAL = 4
_ESCAPE, _CLASS, _GROUP = re.compile(r"\\."), re.compile(r"\[[^\]]*\]"), re.compile(r"\([^()]*\)")
_NOT_LITERAL = re.compile(r"[^|](?:[?*]|\{[\d,]+\})|[.^$+?\0`']")
_VALIDATION_DETAILS = re.compile(r" \[type=\w+, input_value=.*")
_PATH = re.compile(r"""(?<![\w:/.])(?:~|\.{1,2})?/[^\s'"`,;:)\]]*[^\s'"`,;:)\].]""")
_SETTING = re.compile(r"(?<![\w-])(?:--[a-z][\w-]+|(?:VLLM|SGLANG)_[A-Z\d_]+|[a-z]+(?:_[a-z]+)+\b)")
_MESSAGE_LINES = 3
_SEGFAULT = "signal 11"
# People use a shorter wording in sentences of their own.
_FEWEST_SPACES_OF_WORDING = 2


class _HarmlessFile(CatalogEntry, frozen=True, kw_only=True):
    signature: tuple[Signature, ...]


@cache
def harmless_signatures() -> tuple[Signature, ...]:
    return as_model(read_toml(FOLDER / "harmless.toml"), _HarmlessFile, FOLDER / "harmless.toml").signature


def literals_of(pattern: str) -> list[str] | None:
    """Lower-case words of which every match holds at least one. None if the pattern promises no such words."""
    bare = _CLASS.sub("\0", _ESCAPE.sub("\0", pattern))
    while (ungrouped := _GROUP.sub("\0", bare)) != bare:
        bare = ungrouped
    longest = [max(_NOT_LITERAL.split(branch), key=len).lower() for branch in bare.split("|")]
    return longest if min(map(len, longest)) >= _SHORTEST_LITERAL else None


@lru_cache(maxsize=4096)
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.MULTILINE)


@dataclass(frozen=True)
class SeenError:
    """An error, and what is known of the server that printed it."""

    message: str
    run: Run
    stage: Stage | None = None
    """As the log around it shows."""
    last_phase: str | None = None
    """The phase of the last milestone before it."""
    is_fatal: bool = False
    has_error_level: bool = False
    """Whether it was logged or shown as an error. Any other line may be a remark."""
    figures: Mapping[str, Any] = field(default_factory=dict)
    """What other lines of the log add for the advice, such as the size of the weights."""

    @cached_property
    def error(self) -> ErrorText:
        return parse_error(self.message)

    @cached_property
    def codes(self) -> dict[str, int]:
        return codes_in(self.error)

    @cached_property
    def exception(self) -> Raised | None:
        return deciding_exception(self.error)

    @cached_property
    def best_stage(self) -> Stage | None:
        shown = stage_shown(self.error)
        is_request = shown == "handling_request" and not (self.is_fatal and self.stage != "starting")
        return shown if is_request else self.stage or shown or self.run.get("reported_stage")

    @cached_property
    def _own_words(self) -> str:
        first = self.exception.line if self.exception else 0
        return "\n".join(self.error.lines[first : first + _MESSAGE_LINES])

    @cached_property
    def family(self) -> str | None:
        """A line that is no exception has one only if fatal, or in an excerpt: a server outlives many such lines."""
        if self.exception:
            return family_of(self.exception.type, self._own_words)
        is_telling = self.has_error_level and (self.is_fatal or not self.stage) and not self.error.exceptions
        return family_of("", self._own_words) if is_telling else None

    @cached_property
    def owner(self) -> str:
        return owner_of(self.exception)

    @cached_property
    def subsystems(self) -> list[str]:
        if _SEGFAULT in self.codes and not (self.exception and self.exception.line <= self.codes[_SEGFAULT]):
            stack = self.error.crashed_in
            said = [line for line in self.error.lines if not line.startswith("Extension modules")]
            return subsystems_of(stack, "\n".join([*said, *(frame.function for frame in stack)]))
        return subsystems_of(self.exception.frames if self.exception else self.error.frames[::-1], self._own_words)

    @cached_property
    def phase(self) -> str | None:
        if self.best_stage in ("serving", "handling_request"):
            return phase if (phase := phase_shown(self.error)) == "compiling" else None
        return phase_shown(self.error) or self.last_phase

    def quote(self, line: int | None = None, column: int = 0) -> str:
        """A line of the error, by default that of the deciding exception."""
        raised, lines = self.exception, self.error.lines
        line = (raised.line if raised else 0) if line is None else line
        text = lines[line][max(column - _CHARS_BEFORE_MATCH, 0) :] if lines else ""
        if raised and raised.line == line:
            if "validation error" in text:
                text = " ".join([f"{text}:", *lines[line + 1 : line + 3]]).partition(" For further information")[0]
            elif text.rstrip(":") == raised.type and raised.frames:
                text = f"{raised.type}: raised in {raised.frames[0].function} ({raised.frames[0].file})"
        return _VALIDATION_DETAILS.sub("", text)[:QUOTE_CHARS].strip()

    def parameters(self, quote: str) -> dict[str, Any]:
        """The values that advice on any error may use."""
        frames = self.exception.frames if self.exception else ()
        frame = telling_frame(frames)
        path = _PATH.search(quote)
        values = {
            "error": quote,
            "raised": self.exception and self.quote(),
            "stage": self.best_stage,
            "doing": doing(self.phase) or doing(self.best_stage),
            "function": frame and frame.function.strip("?"),
            "file": frame and frame.file,
            "library": frames and frames[0].package,
            "path": path and path[0],
            "flags": " or ".join(dict.fromkeys(filter(None, map(self._as_setting, _SETTING.findall(quote))))),
            "subsystems": self.subsystems,
            "platform": platform_shown(self.message),
        }
        return {name: value for name, value in (values | dict(self.figures)).items() if value}

    def _as_setting(self, name: str) -> str | None:
        """A flag or a variable as it is, and a name in the engine's code as the flag that sets it."""
        if name.startswith("--") or name.isupper():
            return name
        return self.run.flag(name) if name in load_engine(self.run.engine).flags else None


class Match(NamedTuple):
    cause: Cause | None
    """None for a harmless error."""
    signature: Signature
    quote: str
    parameters: dict[str, Any]

    @property
    def rule(self) -> str:
        return f"{self.cause.id if self.cause else 'harmless'}.{self.signature.id}"


class _Fit(NamedTuple):
    distance: int
    line: int | None
    column: int
    groups: dict[str, Any]


class Matcher:
    def __init__(self, entries: Iterable[tuple[Cause | None, Signature]]) -> None:
        """Each signature with its cause, which is None for a harmless error."""
        self.entries = list(entries)
        self._by_literal: dict[str, list[int]] = {}
        self._by_code: dict[str, list[int]] = {}
        self._always: list[int] = []
        for number, (_, signature) in enumerate(self.entries):
            each = [None if signature.tier == "user" else literals_of(wording) for wording in signature.wordings]
            literals = [literal for words in each for literal in words or ()] if all(each) else []
            for key in literals or signature.codes:
                (self._by_literal if literals else self._by_code).setdefault(key, []).append(number)
            if not literals and not signature.codes:
                self._always.append(number)

    @property
    def literals(self) -> list[str]:
        """A caller with many texts searches them all for these at once, and passes on what it found."""
        return list(self._by_literal)

    @cached_property
    def telling_words(self) -> list[str]:
        """A line without a level is worth matching only if it holds one of these, in any case."""
        return [*self._by_literal, *code_names(), "errno", "os error", "xid", "cuda failure", "cuda error"]

    def wordings_in(self, text: str) -> list[str]:
        """The pieces of any text that would name a cause if they were all of an error."""
        lowered = text.lower()
        numbers = {n for literal, numbers in self._by_literal.items() if literal in lowered for n in numbers}
        entries = (entry for cause, entry in map(self.entries.__getitem__, sorted({*numbers, *self._always})) if cause)
        named = (entry for entry in entries if entry.tier in ("root", "specific") and not entry.is_structural)
        found = (_compiled(wording).search(text) for entry in named for wording in entry.wordings)
        return [match[0] for match in found if match and match[0].count(" ") >= _FEWEST_SPACES_OF_WORDING]

    def matches(self, seen: SeenError, literals: Collection[str] | None = None) -> Iterator[Match]:
        """Every signature that fits, the best first."""
        if literals is None:
            literals = [literal for literal in self._by_literal if literal in seen.message.lower()]
        candidates = {
            *self._always,
            *(number for literal in literals for number in self._by_literal[literal]),
            *(number for code in seen.codes for number in self._by_code.get(code, ())),
        }
        fits = [(number, fit) for number in candidates if (fit := _fit(self.entries[number][1], seen))]
        for number, fit in sorted(fits, key=self._rank):
            quote = seen.quote(fit.line, fit.column)
            yield Match(*self.entries[number], quote, seen.parameters(quote) | fit.groups)

    def _rank(self, pair: tuple[int, _Fit]) -> tuple[bool, int, int, int, int]:
        cause, signature = self.entries[pair[0]]
        tier, effect = get_args(Tier).index(signature.tier), get_args(Effect).index(signature.effect)
        if signature.tier == "user":
            return False, tier, 0, 0, pair[0]
        return cause is not None, tier, effect, pair[1].distance, pair[0]


def _fit(signature: Signature, seen: SeenError) -> _Fit | None:
    distance, line, column, groups = 0, None, 0, dict[str, Any]()
    text, raised = seen.error.text, seen.exception
    if signature.codes:
        code = min((code for code in signature.codes if code in seen.codes), key=seen.codes.__getitem__, default=None)
        if code is None:
            return None
        line, groups["code"] = seen.codes[code], code.partition(" ")[2]
    # The cheap tests come first, so that most patterns are never compiled.
    if signature.phases and {seen.best_stage or "unknown", seen.phase}.isdisjoint(signature.phases):
        return None
    if signature.exception and not (raised and _compiled(signature.exception).search(raised.type)):
        return None
    if signature.families and seen.family not in signature.families:
        return None
    if signature.owners and seen.owner not in signature.owners:
        return None
    if signature.subsystems and next(iter(seen.subsystems), None) not in signature.subsystems:
        return None
    if signature.message:
        found = next(
            filter(None, (_search(wording, text, signature.time_limit_s) for wording in signature.wordings)), None
        )
        if found is None:
            return None
        line, column = text.count("\n", 0, found.start()), found.start() - text.rfind("\n", 0, found.start()) - 1
        groups |= {name: value for name, value in found.groupdict().items() if value}
        # A signature for a type of exception quotes that exception, whichever line it tests besides.
        line, column = (None, 0) if signature.exception or signature.families else (line, column)
    if signature.frame:
        frames = raised.frames if raised and not signature.message and not signature.codes else seen.error.frames[::-1]
        hits = ((depth, _compiled(signature.frame).search(frame.place)) for depth, frame in enumerate(frames))
        distance, hit = next(((depth, hit) for depth, hit in hits if hit), (0, None))
        if hit is None or (signature.max_depth is not None and distance > signature.max_depth):
            return None
        groups |= {name: value for name, value in hit.groupdict().items() if value}
    if signature.unless_frame and any(_compiled(signature.unless_frame).search(f.place) for f in seen.error.frames):
        return None
    if signature.reason and raised and (line or 0) > raised.line:
        # A harmless line that follows an exception does not excuse it.
        return None
    if signature.unless_message and _compiled(signature.unless_message).search(text):
        return None
    if not signature.fits_server(seen.run):
        return None
    is_by_line = signature.tier in ("root", "specific") and line is not None
    return _Fit(line or 0 if is_by_line else distance, line, column, groups)


def _search(pattern: str, text: str, limit_s: float | None) -> re.Match[str] | regex.Match[str] | None:
    if limit_s is None:
        # Markdown takes backticks for its own, so people who paste an error replace them.
        found = _compiled(pattern).search(text)
        return found or (_compiled(pattern.replace("`", "'")).search(text) if "`" in pattern else None)
    try:
        return regex.search(pattern, text, timeout=limit_s)
    except TimeoutError:
        raise LlmortemError(
            f"The signature {pattern!r} ran for more than {limit_s} s on one log message. Simplify it "
            "under [[signatures]] in llmortem.toml, and run again; nothing was lost."
        ) from None


class UsersEntry(NamedTuple):
    """An entry of `[[signatures]]` in llmortem.toml."""

    pattern: str
    cause_id: str
    note: str
    time_limit_s: float

    def with_cause(self) -> tuple[Cause, Signature]:
        cause = CAUSES[self.cause_id]
        effect: Effect = "fault" if cause.takes_server_down else "refusal" if cause.is_callers_fault else "notice"
        return cause, Signature(
            id="user", message=self.pattern, tier="user", effect=effect, confidence="likely", note=self.note,
            time_limit_s=self.time_limit_s,
        )  # fmt: skip


@lru_cache(maxsize=2)
def _matcher(_digest: str, users: tuple[UsersEntry, ...]) -> Matcher:
    harmless = ((None, signature) for signature in harmless_signatures())
    known = ((cause, signature) for cause in CAUSES.values() for signature in cause.signatures)
    return Matcher([*(entry.with_cause() for entry in users), *harmless, *known])


def current_matcher(users: tuple[UsersEntry, ...] = ()) -> Matcher:
    return _matcher(CAUSES.digest, users)
