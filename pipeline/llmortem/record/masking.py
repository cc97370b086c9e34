"""Error messages without the prompt or the key that they may repeat."""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

MASK = "[redacted]"
_CREDENTIAL_HEADER = re.compile(r"(?i)auth|key|token|secret|cookie|password")
# Validation errors end with the input that they refuse.
_ECHO = re.compile(r"""(input_value=|\\?['"](?:input|body)\\?['"]: ?).*""")
_WORD_START = re.compile(r"\b\w|[^\x00-\x7f]")
_LONGEST_MESSAGE = 1000
_SHORTEST_QUOTE_BYTES = 16
_SHORTEST_KEY = 6


def credentials(headers: Mapping[str, str]) -> list[str]:
    """The keys in a request's headers, without a scheme such as `Bearer`."""
    values = (value.rpartition(" ")[2] for name, value in headers.items() if _CREDENTIAL_HEADER.search(name))
    return [value for value in values if len(value) >= _SHORTEST_KEY]


def caller_name(header: str, value: str) -> str:
    """A header's value as a caller's name. Callers that are told apart by their keys get a digest of the key."""
    if _CREDENTIAL_HEADER.search(header):
        key = value.rpartition(" ")[2].encode(errors="surrogateescape")
        return f"key-{hashlib.sha256(key).hexdigest()[:12]}"
    return value.encode(errors="surrogateescape").decode(errors="replace")[:200]


def safe_message(error: Any, keys: list[str], prompt_ends: bytes | None) -> str:
    """The message of an error in any shape. With no `prompt_ends`, prompts may be written, and quotes are kept."""
    if isinstance(error, dict) and isinstance(error.get("message"), str):
        error = error["message"]
    message = error if isinstance(error, str) else json.dumps(error, ensure_ascii=False)
    for key in keys:
        message = message.replace(key, MASK)
    message = message.strip()[:_LONGEST_MESSAGE]
    return message if prompt_ends is None else _without_quotes(_ECHO.sub(rf"\1{MASK}", message), prompt_ends)


def _without_quotes(message: str, prompt: bytes) -> str:
    """A quote may run into the part of a long prompt that was not kept, so the rest of the message goes with it."""
    for word in _WORD_START.finditer(message):
        piece = message[word.start() :][:_SHORTEST_QUOTE_BYTES].encode()[:_SHORTEST_QUOTE_BYTES]
        text = piece.decode(errors="ignore")
        forms = (text, json.dumps(text)[1:-1], json.dumps(text, ensure_ascii=False)[1:-1])
        if len(piece) == _SHORTEST_QUOTE_BYTES and any(form.encode() in prompt for form in set(forms)):
            return message[: word.start()] + MASK
    return message
