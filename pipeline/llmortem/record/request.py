"""What is kept of a request's body: its settings, and its prompt only if that was asked for."""

import re
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec import Raw

_PROMPT_FIELDS = ("messages", "prompt", "input", "system", "instructions", "suffix")
_NAME_FIELDS = ("model", "user", "tool_choice", "reasoning_effort", "request_id")
_GRAMMAR_FIELDS = ("guided_json", "guided_regex", "guided_choice", "guided_grammar")
_NUMBER_OR_FLAG = re.compile(rb"true|false|-?\d[\d.eE+-]{0,30}")
_SECRET_NAME = re.compile(r"(?i)(?:key|token|secret|password|authorization|credentials?|headers|cookie)$")
_LONGEST_NAME = 256
_MOST_FIELDS = 200
_PROMPT_END_BYTES = 8 * 1024
_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode


@dataclass
class Request:
    fields: dict[str, Any] = field(default_factory=dict)
    """What is written."""
    prompt_ends: bytes | None = b""
    """The prompt's start and end, as JSON, to recognise it in an error's message. None if it may be written."""
    held_bytes: int = 0
    is_parsed: bool = False
    may_echo: bool = True
    """Whether the answer may open with the prompt. Only a body that was parsed can rule that out."""


def read_request(body: bytes, *, keeps_prompts: bool) -> Request:
    """A body that is no JSON object gives no fields; the upstream will say what is wrong with it."""
    try:
        given = _decode_fields(body)
        public = {name: raw for name, raw in list(given.items())[:_MOST_FIELDS] if not _SECRET_NAME.search(name)}
        settings = _settings(public)
        if keeps_prompts:
            texts = {name: Raw(msgspec.json.format(raw, indent=-1)) for name, raw in public.items()}
            plain = {name: value for name, value in settings.items() if isinstance(value, str | int | float)}
            fields = texts | {name: plain[name] for name in plain.keys() - _GRAMMAR_FIELDS}
            return Request(fields, None, len(body), is_parsed=True, may_echo=_asks_for_echo(given))
    except (msgspec.MsgspecError, ValueError, RecursionError):
        return Request(prompt_ends=_ends(memoryview(body)), held_bytes=2 * _PROMPT_END_BYTES)
    ends = b"\n".join(_ends(memoryview(given[name])) for name in _PROMPT_FIELDS if name in given)
    ends = ends or _ends(memoryview(body))
    return Request(settings, ends, len(ends), is_parsed=True, may_echo=_asks_for_echo(given))


def _asks_for_echo(given: dict[str, Raw]) -> bool:
    """The server also takes "true", "yes" and 1 for true."""
    return bytes(given.get("echo", b"null")) not in (b"false", b"null", b"0")


def _ends(text: memoryview) -> bytes:
    if len(text) <= 2 * _PROMPT_END_BYTES:
        return bytes(text)
    return bytes(text[:_PROMPT_END_BYTES]) + bytes(text[-_PROMPT_END_BYTES:])


def _settings(given: dict[str, Raw]) -> dict[str, Any]:
    """Numbers, flags and a few names. Of tools, schemas and grammars, only that they were there."""
    settings: dict[str, Any] = {}
    for name, raw in given.items():
        start = bytes(memoryview(raw)[: _LONGEST_NAME + 1])
        is_name = name in _NAME_FIELDS and start.startswith(b'"') and len(raw) <= _LONGEST_NAME
        if is_name or (len(name) <= _LONGEST_NAME and _NUMBER_OR_FLAG.fullmatch(start)):
            settings[name] = msgspec.json.decode(raw)
        elif name in _GRAMMAR_FIELDS and start != b"null":
            settings[name] = True
        elif name == "tools" and re.match(rb"\[\s*\{", start):
            settings[name] = [{}]
        elif name == "response_format" and start.startswith(b"{"):
            settings[name] = _format_type(raw)
        elif name == "text" and start.startswith(b"{") and (format_ := _decode_fields(raw).get("format")):
            settings[name] = {"format": _format_type(format_)}
        elif name == "structured_outputs" and start.startswith(b"{"):
            kinds = list(_decode_fields(raw).items())[:_MOST_FIELDS]
            settings[name] = {kind[:40]: True for kind, value in kinds if bytes(value) not in (b"null", b"false")}
    return settings


def _format_type(raw: Raw) -> dict[str, str]:
    kind = bytes(_decode_fields(raw).get("type", b"")) if bytes(memoryview(raw)[:1]) == b"{" else b""
    return {"type": kind.strip(b'"')[:40].decode(errors="replace")}
