"""An answer as a tracing tool keeps it (a body, a message, a list of parts, or bare text), as a chat response."""

import json
import re
from contextlib import suppress
from typing import Any

from llmortem.readers.traces.apis import Json, api_of_body, as_chat_body, finish_reason_of
from llmortem.readers.traces.reprs import PRINTED_OBJECT, parse_printed

_TOOL_PARTS = ("tool_call", "tool_use", "tool-call", "function_call", "function")
_THINKING_PARTS = ("reasoning", "thinking")
# Tracing tools cut long values. What is left of a serialized message is not the model's text.
_SERIALIZED = re.compile(r"""\[?\s*\{\s*["'](?:role|parts|choices|generations|id["']: ?["'](?:\w*cmpl|resp|msg))""")
_STATUS_IN_ERROR = re.compile(r"(?i)\b(?:error code|status[ _]?code|status|(?:client|server) error)[:= ']+([45]\d\d)\b")
_ERROR_CLASS = re.compile(r"\b([A-Z]\w+)Error\b")
_CLASS_STATUS = {
    "BadRequest": 400, "Authentication": 401, "PermissionDenied": 403, "NotFound": 404, "UnprocessableEntity": 422,
    "RateLimit": 429, "InternalServer": 500, "ServiceUnavailable": 503,
}  # fmt: skip


def decoded(value: Any) -> Any:
    """The object or array that a text spells, in JSON or as an SDK prints it. Any other value comes back as it is."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            if PRINTED_OBJECT.match(value, 0, 200):
                return parse_printed(value)
            if value.lstrip().startswith(("{", "[")):
                return json.loads(value, strict=False)
    return value


def as_object(value: Any) -> Json:
    value = decoded(value)
    return value if isinstance(value, dict) else {}


def first_of(values: Json, *keys: str) -> Any:
    return next((values[key] for key in keys if values.get(key) not in (None, "")), None)


def usage(prompt: Any = None, completion: Any = None, cached: Any = None, reasoning: Any = None) -> Json:
    counts = {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "prompt_tokens_details": None if cached is None else {"cached_tokens": cached},
        "completion_tokens_details": None if reasoning is None else {"reasoning_tokens": reasoning},
    }
    return {key: count for key, count in counts.items() if count is not None}


def status_in(error: str | None) -> int | None:
    """The HTTP status that an SDK's exception names, in its message or by its class."""
    if not error:
        return None
    if re.fullmatch(r"[45]\d\d", error):
        return int(error)
    if found := _STATUS_IN_ERROR.search(error, 0, 300):
        return int(found[1])
    return next((_CLASS_STATUS[name] for name in _ERROR_CLASS.findall(error[:300]) if name in _CLASS_STATUS), None)


def response_of(output: Any, *, finish: Any = None, counts: Json | None = None, **known: Any) -> Json:
    """A chat response. The finish reason, token counts and `known` keys fill in what the output itself lacks."""
    value, finish = decoded(output), finish_reason_of(finish)
    if isinstance(value, dict) and api_of_body(value):
        body = as_chat_body(value)
    else:
        choices = _choices(value)
        if choices is None:
            # An answer that is itself JSON is known only where it was kept as text.
            is_text = isinstance(output, str) and output and not _SERIALIZED.match(output)
            choices = [{"message": {"content": output}}] if is_text else [{}]
        body = {"choices": [_checked(choice, index, finish) for index, choice in enumerate(choices)]}
    body = known | {key: item for key, item in body.items() if item is not None}
    return body | {"usage": (counts or {}) | {k: v for k, v in as_object(body.get("usage")).items() if v is not None}}


def _checked(choice: Json, index: int, finish: str | None) -> Json:
    """Tracing tools drop reasoning and tool calls. Where that could explain an empty message, the text is unknown."""
    finish, message = choice.get("finish_reason") or finish, choice.get("message") or {}
    is_incomplete = (finish == "tool_calls" and not message.get("tool_calls")) or (
        finish != "stop" and not any(message.values())
    )
    return {"index": index, "finish_reason": finish, "message": None if is_incomplete else message or None}


def _choices(value: Any) -> list[Json] | None:
    """The choices in a message or a list of them. None if the value is neither."""
    if isinstance(value, dict):
        if isinstance(value.get("generations"), list):
            return _choices(value["generations"])
        choice = _choice(value)
        return None if choice is None else [choice]
    if not isinstance(value, list) or not value:
        return None
    if len(value) == 1 and isinstance(value[0], list):
        return _choices(value[0])
    if not all(isinstance(item, dict) for item in value):
        return None
    if any(item.get("type") in ("message", "function_call") for item in value):
        return list(as_chat_body({"object": "response", "output": value})["choices"])
    if all("role" not in item and (_is_call(item) or _is_part(item)) for item in value):
        return [{"message": _message({"content": value})}]
    # Some tools record the whole conversation. The answer is what follows the last turn of anyone else.
    start = max((n + 1 for n, item in enumerate(value) if item.get("role") in ("user", "system", "tool")), default=0)
    if start == len(value):
        return [{}]
    choices = [_choice(item) for item in value[start:]]
    return None if None in choices else [choice for choice in choices if choice]


def _choice(item: Json) -> Json | None:
    inner = item["message"] if isinstance(item.get("message"), dict) else item
    inner = as_object(inner.get("kwargs")) or inner  # LangChain's serialized messages
    is_langchain = inner.get("type") in ("ai", "AIMessageChunk") or "additional_kwargs" in inner
    is_message = inner.get("role") in ("assistant", "model", "ai") or ("finish_reason" in item and "role" not in inner)
    if not (is_message or is_langchain or "tool_calls" in inner or "generation_info" in item):
        return None
    about = (item, inner, as_object(inner.get("response_metadata")), as_object(item.get("generation_info")))
    finish = next(filter(None, (first_of(holder, "finish_reason", "stop_reason") for holder in about)), None)
    has_text = any(key in inner for key in ("content", "contents", "parts", "text", "tool_calls", "reasoning_content"))
    return {"finish_reason": finish_reason_of(finish), "message": _message(inner) if has_text else None}


def _is_call(part: Json) -> bool:
    return part.get("type") in _TOOL_PARTS or "tool.name" in part


def _is_part(part: Json) -> bool:
    return part.get("type") in ("text", *_THINKING_PARTS) and bool({"text", "content", "thinking"} & set(part))


def _message(item: Json) -> Json:
    item = as_object(item.get("additional_kwargs")) | {k: v for k, v in item.items() if v not in (None, [])}
    content = first_of(item, "parts", "content", "contents", "text")
    parts = content if isinstance(content, list) else [content] if content else []
    texts, thoughts = [], [first_of(item, "reasoning", "reasoning_content")]
    calls = [*(decoded(item.get("tool_calls")) or []), *(item.get("invalid_tool_calls") or [])]
    calls += [item["function_call"]] if item.get("function_call") else []
    for part in parts:
        part = part.get("message_content", part) if isinstance(part, dict) else {"text": part}
        if _is_call(part):
            calls.append(part)
        elif part.get("type") in _THINKING_PARTS:
            thoughts.append(first_of(part, "content", "text", "thinking"))
        elif part.get("type") in (None, "text", "output_text"):
            # Some tools parse an answer that is JSON, and store the object.
            text = first_of(part, "text", "content") if isinstance(content, list | str) else content
            texts.append(text if isinstance(text, str | None) else json.dumps(text, ensure_ascii=False))
    return {
        "content": "".join(filter(None, texts)),
        "reasoning": "".join(thought for thought in thoughts if isinstance(thought, str)),
        "tool_calls": [{"function": {"arguments": _arguments(call)}} for call in calls],
    }


def _arguments(call: Any) -> Any:
    call = as_object(call)
    call = as_object(call.get("tool_call")) or call
    return first_of(as_object(call.get("function")) or call, "arguments", "args", "input", "tool.args")
