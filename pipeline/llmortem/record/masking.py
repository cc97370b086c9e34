"""Error messages without the prompt or the key that they may repeat."""

import hashlib
import json
import re
from collections.abc import Iterable
from typing import Any

from llmortem.text.quotes import mask_echoes_of, mask_quoted_values
from llmortem.text.secrets import MASK, mask_secrets

_CREDENTIAL_HEADER = re.compile(r"(?i)auth|key|token|secret|cookie|password|sig|code")
# Validation errors end with the input that they refuse.
_ECHO = re.compile(r"""(input_value=|\\?['"](?:input|body)\\?['"]: ?).*""")
_ESCAPE = re.compile(r'(?:\\u[0-9a-fA-F]{4})+|\\["\\/nrt]')
_LONGEST_MESSAGE = 1000
_SHORTEST_KEY = 6


def credentials(fields: Iterable[tuple[str, str]]) -> list[str]:
    """The keys in a request's headers and query, without a scheme such as `Bearer`."""
    values = (value.rpartition(" ")[2] for name, value in fields if _CREDENTIAL_HEADER.search(name))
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
    message = mask_secrets(message.strip()[: 2 * _LONGEST_MESSAGE])[:_LONGEST_MESSAGE]
    if prompt_ends is None:
        return message
    message = mask_quoted_values(_ECHO.sub(rf"\1{MASK}", message))
    prompt = _ESCAPE.sub(lambda escape: json.loads(f'"{escape[0]}"'), prompt_ends.decode(errors="ignore"))
    before, mask, _ = mask_echoes_of(prompt, message.replace(MASK, "\0")).partition(MASK)
    # An echo may run into the part of a long prompt that was not held, so the rest of the message goes with it.
    return before.replace("\0", MASK) + mask
