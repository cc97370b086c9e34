"""Decides what one error means: by the signature that it fits best, else by its form alone.

The symptom is the `Effect` of the signature that it matched, or one of:

    logged_error    an error that matches nothing, and that the server outlived
    harmless        an error that is known to do no harm, or that a start outlived
"""

import json
import re
from collections.abc import Collection
from typing import Any, NamedTuple

from llmortem.catalog import CAUSES, Cause
from llmortem.catalog.matcher import Match, Matcher, SeenError, UsersEntry, current_matcher
from llmortem.catalog.reading import message_pattern, says, stage_shown
from llmortem.catalog.structure import is_another_programs
from llmortem.detect.rules import functions_named
from llmortem.settings import Settings

HARMLESS = "harmless"
CUT_OFF = "cut_off"
"""The rule for a traceback that ends before its exception."""
CHANGING_PARTS = r"""'[^']*'|"[^"]*"|`[^`]*`|\S*/\S+|[\w-]*\d[\w.-]*"""
TEMPLATE_CHARS = 100
# Nothing, or what is left of a line where a long paste was cut.
_CUT_HEADER = re.compile(r"(?:\S*\.\.\.)?")
_WARNS = re.compile(r" WARN |(?:^|[\]:])\[W")


class ErrorMeaning(NamedTuple):
    cause: str | None
    symptom: str
    confidence: str
    statement: str
    needs_support: bool = False
    rule: str | None = None
    parameters: str | None = None
    template: str | None = None


class LogError(NamedTuple):
    seen: SeenError
    kind: str
    has_level: bool
    came_up: bool
    """Whether it was logged during a start that went on to succeed."""
    literals: Collection[str] | None
    is_singled_out: bool = False
    """Whether it is one of a few lines that someone pasted, none of which is an error."""


def template_of(text: str) -> str:
    """A message without the parts that change from one occurrence to the next."""
    return re.sub(CHANGING_PARTS, "#", text)[:TEMPLATE_CHARS]


def with_derived(cause: Cause, parameters: dict[str, Any]) -> str:
    """The parameters as JSON, with those that the cause's module in rules/ works out from them."""
    derive = dict(functions_named("more_parameters", cause.id)).get(cause.id)
    return json.dumps(parameters | (derive(parameters) if derive else {}))


def matcher_for(settings: Settings) -> Matcher:
    """The catalogue's matcher, with the `[[signatures]]` of these settings before all others."""
    limit_s = settings.thresholds.signature_timeout_s
    return current_matcher(tuple(UsersEntry(own.pattern, own.cause, own.note, limit_s) for own in settings.signatures))


def meaning_of(error: LogError, matcher: Matcher) -> ErrorMeaning | None:
    match = next((match for match in matcher.matches(error.seen, error.literals) if _applies(match, error)), None)
    is_error = error.kind in ("error", "engine_death")
    if match and match.cause is None:
        return _harmless(match.quote, match.signature.reason) if is_error else None
    if match and match.cause and match.signature.tier == "user":
        statement = ": ".join(filter(None, (match.signature.note, match.quote)))
        return ErrorMeaning(match.cause.id, match.signature.effect, match.signature.confidence, statement)
    # A warning that a resource is running out is settled once the start succeeds. One of a missing package is not.
    is_outlived = error.kind in ("error", "other") or (
        error.kind == "warning" and match and match.signature.tier == "root"
    )
    if error.came_up and is_outlived:
        return _harmless(error.seen.quote(), "The server came up afterwards.") if is_error else None
    is_foreign = error.seen.run.get("is_launch_logged") and is_another_programs(error.seen.error.frames)
    if match and match.cause and not is_foreign:
        return _by_signature(match, match.cause, error)
    return _unrecognised(error) if is_error else None


def _harmless(quote: str, reason: str) -> ErrorMeaning:
    return ErrorMeaning(
        None, HARMLESS, "likely", quote, parameters=json.dumps({"reason": reason}), template=template_of(quote)
    )


def _applies(match: Match, error: LogError) -> bool:
    signature, cause, seen = match.signature, match.cause, error.seen
    if cause is None:
        return error.kind != "engine_death"
    if signature.tier == "user":
        return True
    is_named = signature.tier in ("root", "specific")
    if error.kind == "warning" and error.is_singled_out and is_named:
        return True
    if error.kind == "warning" or (error.kind == "other" and error.has_level):
        return signature.at_any_level and error.kind == "warning"
    if error.kind in ("other", "host"):
        # Drivers, NCCL and shells print without a level, and so does all of SGLang.
        return signature.at_any_level or (cause.takes_server_down and (is_named or signature.effect == "loss"))
    if signature.effect == "refusal" and _has_failed(match, error):
        # A bad request that gets past validation and kills the engine is a crash.
        return not (cause.is_callers_fault or cause.needs_live_server)
    if signature.effect == "exception" or (signature.tier == "fallback" and signature.effect == "fault"):
        return seen.is_fatal or seen.stage is None or stage_shown(seen.error) == "serving"
    return True


def _has_failed(match: Match, error: LogError) -> bool:
    """Whether the error is a process's, and not one request's."""
    if match.cause and match.cause.is_callers_fault and match.signature.tier == "specific":
        # A pasted log may leave out the line that says the server was ready.
        return error.kind == "engine_death" or stage_shown(error.seen.error) == "starting"
    return error.kind == "engine_death" or error.seen.best_stage == "starting"


def _by_signature(match: Match, cause: Cause, error: LogError) -> ErrorMeaning:
    signature, seen, effect = match.signature, error.seen, match.signature.effect
    if effect == "refusal" and _has_failed(match, error) and error.kind != "warning":
        effect = "fault"
    elif effect == "fault" and seen.best_stage == "handling_request" and not says(seen.error.text, "engine_is_gone"):
        effect = "refusal"
    # Bare output and the host's log may be anybody's, so they count only beside a failure of the server.
    is_anybodys = error.kind == "other" or (error.kind == "host" and effect == "fault")
    is_hint = signature.needs_support and not (error.kind in ("error", "engine_death") and signature.at_any_level)
    needs_support = is_hint or (is_anybodys and not signature.at_any_level)
    confidence = signature.confidence
    if (
        error.is_singled_out
        and signature.tier in ("root", "specific")
        and (needs_support or not signature.at_any_level)
    ):
        needs_support, confidence = False, "suspected"
    elif effect == "fault" and confidence == "confirmed" and (error.kind == "warning" or _WARNS.search(match.quote)):
        # A program that only warns may well have carried on.
        confidence = "likely"
    parameters = with_derived(cause, match.parameters)
    return ErrorMeaning(cause.id, effect, confidence, match.quote, needs_support, match.rule, parameters)


def _unrecognised(error: LogError) -> ErrorMeaning | None:
    seen, raised = error.seen, error.seen.exception
    quote, text = seen.quote(), seen.error.text
    if raised:
        symptom = "exception" if seen.is_fatal else "logged_error"
    elif aftermath := re.search(message_pattern("engine_is_gone", "follows_a_death"), text):
        symptom, quote = "death", seen.quote(text.count("\n", 0, aftermath.start()))
    elif error.kind == "engine_death":
        # A process that lived to print a traceback was not killed, even if the paste ends before the exception.
        symptom = "exception" if seen.error.frames or says(text, "caught_an_exception") else "death"
    elif says(text, "exception_group", "no_failure") or _CUT_HEADER.fullmatch(text):
        return None
    else:
        symptom = "logged_error"
    if symptom == "logged_error" and seen.stage == "starting" and not seen.is_fatal:
        return None
    cause = CAUSES.blamed_for(symptom)
    quote = quote or "".join(f"Traceback through {frame.place}" for frame in seen.error.frames[-1:])
    rule = CUT_OFF if not raised and (symptom == "exception" or (symptom != "death" and seen.error.frames)) else symptom
    # The place where an exception was raised stays the same, whatever names and numbers its message holds.
    template = f"{raised.type} {raised.frames[0].place}" if raised and raised.frames else template_of(quote)
    return ErrorMeaning(
        cause, symptom, "suspected", quote, rule=f"{cause}.{rule}",
        parameters=with_derived(CAUSES[cause], seen.parameters(quote) | {"owner": seen.owner}),
        template=template if symptom != "death" else None,
    )  # fmt: skip
