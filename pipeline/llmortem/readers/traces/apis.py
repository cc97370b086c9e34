"""Responses, Anthropic Messages and LangChain bodies and streams, translated to the chat shape."""

import re
from typing import Any

from llmortem.readers.traces.reprs import parse_printed

Json = dict[str, Any]
LOOK_UP = re.compile(r"(?:^a?|_)(?:get|delete|cancel|list|retrieve|fetch|count)_")
"""In the name of a call, such as `aget_responses`: it generates nothing."""
INFERENCE_ROUTE = r"/(?:completions|responses|v1/messages|generate|generate_stream|invocations)/?(?:\?|$)"

_ANTHROPIC_FINISH = {"end_turn": "stop", "stop_sequence": "stop", "max_tokens": "length", "tool_use": "tool_calls"}
_FINISH_SPELLINGS = _ANTHROPIC_FINISH | {
    "eos": "stop", "eos_token": "stop", "complete": "stop", "completed": "stop", "max_output_tokens": "length",
    "model_length": "length", "tool_call": "tool_calls", "tool-calls": "tool_calls", "function_call": "tool_calls",
    "unknown": None, "none": None, "null": None,
}  # fmt: skip
_PRINTED_CHOICE = re.compile(r"\w*Choices?\(")
_ANTHROPIC_EVENTS = ("message_start", "message_delta", "message_stop", "ping")


def finish_reason_of(reason: Any) -> str | None:
    """A finish reason in any provider's or tracing tool's spelling, as vLLM spells it."""
    if not isinstance(reason, str) or not reason:
        return None
    name = reason.lower().removeprefix("finishreason.")
    return _FINISH_SPELLINGS.get(name, name)


def api_of_body(body: Json) -> str | None:
    """The API that a whole response belongs to, or None if it is no response."""
    # A multiple-choice question has `choices` too.
    if isinstance(body.get("choices"), list) and all(map(_is_choice, body["choices"][:1])):
        return "completions" if body.get("object") == "text_completion" else "chat"
    if body.get("object") == "response" or (isinstance(body.get("output"), list) and "status" in body):
        return "responses"
    if body.get("type") == "message" and isinstance(body.get("content"), list):
        return "messages"
    return "chat" if _is_langchain(body) else None


def _is_choice(choice: Any) -> bool:
    """A logger that cannot serialize an SDK's object writes it as Python prints it."""
    return isinstance(choice, dict) or (isinstance(choice, str) and _PRINTED_CHOICE.match(choice) is not None)


def _is_langchain(body: Json) -> bool:
    return isinstance(body.get("response_metadata"), dict) and "finish_reason" in body["response_metadata"]


def _from_langchain(body: Json) -> Json:
    about = body["response_metadata"]
    calls = [{"function": {"arguments": "{}"}} for _ in body.get("tool_calls") or []]
    calls += [{"function": {"arguments": call.get("args")}} for call in body.get("invalid_tool_calls") or []]
    message = (body.get("additional_kwargs") or {}) | {"content": body.get("content"), "tool_calls": calls}
    choices = [{"message": message, "finish_reason": about["finish_reason"]}]
    return {
        "id": about.get("id"),
        "model": about.get("model_name"),
        "usage": about.get("token_usage"),
        "choices": choices,
    }


def api_of_event(event: Json) -> str | None:
    """The API that a stream event belongs to, or None if it is no stream event."""
    kind = str(event.get("type"))
    if kind.startswith("response."):
        return "responses"
    if kind in _ANTHROPIC_EVENTS or kind.startswith("content_block_"):
        return "messages"
    choices = event.get("choices")
    if not isinstance(choices, list):
        return None
    if not all(isinstance(choice, dict) for choice in choices):
        return None
    if event.get("object") == "chat.completion.chunk" or any("delta" in choice for choice in choices):
        return "chat"
    return "completions" if not choices or ("text" in choices[0] and not event.get("usage")) else None


def error_of(body: Json) -> Any:
    """The error that a body reports, in any of the shapes that servers use."""
    if body.get("object") == "error" or (body.get("type") == "error" and "error" not in body):
        return body
    return body.get("error") or (body.get("detail") if len(body) == 1 else None)


def status_of(error: Any) -> int | None:
    code = error.get("code") if isinstance(error, dict) else None
    return code if isinstance(code, int) and 400 <= code < 600 else None


def as_chat_body(body: Json) -> Json:
    api = api_of_body(body)
    if api == "responses":
        return _from_responses(body)
    if api == "messages":
        return _from_messages(body)
    if _is_langchain(body):
        return _from_langchain(body)
    if not api:
        return {"error": error_of(body)}
    return body | {"choices": [parse_printed(item) if isinstance(item, str) else item for item in body["choices"]]}


def as_chat_chunks(events: list[Json]) -> list[Json]:
    api = next(filter(None, map(api_of_event, events)), None)
    if api not in ("responses", "messages"):
        return [event if "choices" in event else {"error": error_of(event)} for event in events]
    translate = _from_responses_event if api == "responses" else _from_messages_event
    usage: Json = {}
    chunks = [{"error": error_of(event)} if error_of(event) else translate(event, usage) for event in events]
    return [chunk for chunk in chunks if chunk]


def settings_in(body: Json) -> Json | None:
    """A Responses body repeats its request's settings."""
    keys = ("max_output_tokens", "temperature", "top_p", "tools", "text", "user")
    return {key: body.get(key) for key in keys} if api_of_body(body) == "responses" else None


def _choice(key: str, finish: str | None = None, **message: Any) -> Json:
    return {"choices": [{key: message, "finish_reason": finish}]}


def _call(arguments: Any, index: int | None = None) -> Json:
    return {"index": index, "function": {"arguments": arguments}}


def _usage(usage: Json | None) -> Json | None:
    if not usage:
        return None
    # The Messages API counts cached tokens apart from `input_tokens`.
    cached, prompt = usage.get("cache_read_input_tokens"), usage.get("input_tokens")
    return {
        "prompt_tokens": prompt and prompt + (cached or 0) + (usage.get("cache_creation_input_tokens") or 0),
        "prompt_tokens_details": usage.get("input_tokens_details") or {"cached_tokens": cached},
        "completion_tokens": usage.get("output_tokens"),
        "completion_tokens_details": usage.get("output_tokens_details"),
    }


def _from_responses(body: Json) -> Json:
    items = body.get("output") or []

    def text(kind: str) -> str:
        parts = (
            part
            for item in items
            if item.get("type") == kind
            for part in item.get("content") or item.get("summary") or []
        )
        return "".join(part.get("text") or "" for part in parts)

    calls = [_call(item.get("arguments")) for item in items if item.get("type") in ("function_call", "mcp_call")]
    # Up to 0.11.2 a truncated answer can say `completed`.
    limit, used = body.get("max_output_tokens"), (body.get("usage") or {}).get("output_tokens")
    finish = {
        "completed": "tool_calls" if calls else "stop",
        "incomplete": "length",
        "cancelled": "abort",
        "failed": "error",
    }
    reason = "length" if limit and used and used >= limit else finish.get(str(body.get("status")))
    return {
        "id": body.get("id"), "created": body.get("created_at"), "model": body.get("model"), "error": body.get("error"),
        "usage": _usage(body.get("usage")), "metrics": body.get("metrics"),
        **_choice("message", reason, content=text("message"), reasoning=text("reasoning"), tool_calls=calls),
    }  # fmt: skip


def _from_responses_event(event: Json, seen: Json) -> Json | None:
    kind, delta = event.get("type"), event.get("delta")
    if isinstance(event.get("response"), dict):
        body = _from_responses(event["response"])
        choice = body["choices"][0]
        # The closing event repeats the whole answer, which counts only where the deltas were not recorded.
        whole = choice.pop("message")
        choice["delta"] = {} if seen or not choice["finish_reason"] else whole
        for index, call in enumerate(choice["delta"].get("tool_calls", [])):
            call["index"] = index
        return body
    if kind == "response.output_text.delta":
        chunk = _choice("delta", content=delta)
    elif kind in ("response.reasoning_text.delta", "response.reasoning_summary_text.delta"):
        chunk = _choice("delta", reasoning=delta)
    elif kind == "response.function_call_arguments.delta":
        chunk = _choice("delta", tool_calls=[_call(delta, event.get("output_index") or 0)])
    else:
        return None
    seen["deltas"] = True
    return chunk


def _from_messages(body: Json) -> Json:
    blocks = body["content"]
    choice = _choice(
        "message",
        _ANTHROPIC_FINISH.get(str(body.get("stop_reason"))),
        content="".join(block.get("text") or "" for block in blocks),
        reasoning="".join(block.get("thinking") or "" for block in blocks),
        tool_calls=[_call(block.get("input")) for block in blocks if block.get("type") == "tool_use"],
    )
    choice["choices"][0]["stop_reason"] = body.get("stop_sequence")
    return {"id": body.get("id"), "model": body.get("model"), "usage": _usage(body.get("usage")), **choice}


def _from_messages_event(event: Json, usage: Json) -> Json | None:
    kind, delta, index = event.get("type"), event.get("delta") or {}, event.get("index") or 0
    if kind == "message_start":
        message = event.get("message") or {}
        usage.update({key: value for key, value in (message.get("usage") or {}).items() if "input" in key})
        return {"id": message.get("id"), "model": message.get("model"), **_choice("delta")}
    if kind == "content_block_start" and (event.get("content_block") or {}).get("type") == "tool_use":
        return _choice("delta", tool_calls=[_call("", index)])
    if kind == "content_block_delta":
        calls = [_call(delta["partial_json"], index)] if delta.get("partial_json") else []
        return _choice("delta", content=delta.get("text"), reasoning=delta.get("thinking"), tool_calls=calls)
    if kind == "message_delta":
        usage.update({key: value for key, value in (event.get("usage") or {}).items() if value is not None})
        return {"usage": _usage(usage), **_choice("delta", _ANTHROPIC_FINISH.get(str(delta.get("stop_reason"))))}
    return None
