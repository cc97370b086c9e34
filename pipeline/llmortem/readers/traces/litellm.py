"""LiteLLM's standard logging payload, which its callbacks get, and the rows of its spend log."""

import re

from llmortem.readers.base import Parsed
from llmortem.readers.traces.answers import as_object, decoded, first_of, response_of, status_in, usage
from llmortem.readers.traces.apis import LOOK_UP, Json
from llmortem.readers.traces.exchanges import Exchange
from llmortem.readers.traces.records import SERVER_ID, add_timings, as_number

NAME = "litellm"
_APIS = {"text_completion": "completions", "completion": "chat", "responses": "responses", "messages": "messages"}
_PROVIDER = re.compile(r"^(?:hosted_vllm|openai|openai_like|text-completion-openai|vllm|litellm_proxy)/")
_TIMEOUT_LENGTH = re.compile(r"(?i)timeout (?:passed|value)=(\d+(?:\.\d+)?)")
_CALLER_KEYS = (
    "user_api_key_team_alias", "team_alias", "user_api_key_team_id", "team_id", "user_api_key_alias", "end_user",
    "user", "user_api_key_user_id",
)  # fmt: skip


def _payload(value: Json) -> Json:
    """A callback that writes all its keyword arguments has the payload among them."""
    holder = value["kwargs"] if isinstance(value.get("kwargs"), dict) else value
    payload = holder.get("standard_logging_object")
    return payload if isinstance(payload, dict) else value


def matches(value: Json) -> bool:
    payload = _payload(value)
    return "startTime" in payload and ("call_type" in payload or "model_group" in payload)


def read(value: Json, line: int, parsed: Parsed) -> list[Exchange]:
    payload = _payload(value)
    # A request that the gateway turned away may have no call type, or its route for one.
    call_type = str(payload.get("call_type") or "completion")
    api = next((api for suffix, api in _APIS.items() if suffix in call_type), None)
    if api is None or LOOK_UP.search(call_type) or str(payload.get("cache_hit")).lower() == "true":
        parsed.notes.append("Cache hits, and calls that generate no text (embeddings, look-ups), are left out.")
        return []
    metadata = as_object(payload.get("metadata"))
    status, error = _outcome(payload, metadata)
    request = as_object(payload.get("model_parameters")) or _proxy_request(payload)
    recorded_id = str(first_of(payload, "id", "request_id") or "")
    record = {
        "request": request | as_object(request.get("extra_body")) | _stream_and_prompt(payload, request),
        "is_request_partial": not request,
        "response": _response(payload, metadata, has_failed=error is not None),
        "status": status,
        "error": error,
        # A failed call has an id of LiteLLM's own, which no other source knows.
        "request_id": recorded_id if SERVER_ID.match(recorded_id) or (recorded_id and not error) else None,
        "caller": first_of(payload | {key: item for key, item in metadata.items() if item}, *_CALLER_KEYS),
        "url": payload.get("api_base") or as_object(payload.get("hidden_params")).get("api_base"),
        "recorded_by": NAME,
    }
    if status == 408:
        length = _TIMEOUT_LENGTH.search(error or "")
        record |= {"gateway_timeout": "litellm_timeout", "gateway_timeout_s": length and float(length[1])}
    exchange = Exchange(line, api=api, record=record)
    # Without a stream, LiteLLM gives the end as the first token's time.
    first = payload.get("completionStartTime")
    first = None if first == payload.get("endTime") or (error and status != 499) else first
    add_timings(
        exchange, {"started_at": payload["startTime"], "ended_at": payload.get("endTime"), "first_chunk_at": first}
    )
    return [exchange]


def _proxy_request(payload: Json) -> Json:
    request = as_object(payload.get("proxy_server_request"))
    return as_object(request.get("body")) or request


def _stream_and_prompt(payload: Json, request: Json) -> Json:
    stream = payload.get("stream") or request.get("stream")
    return {"stream": stream, "messages": payload.get("messages") or request.get("messages")}


def _outcome(payload: Json, metadata: Json) -> tuple[int | None, str | None]:
    about = as_object(payload.get("error_information")) or as_object(metadata.get("error_information"))
    error = payload.get("error_str") or first_of(about, "error_message", "error_class")
    if not error and "failure" not in (payload.get("status"), metadata.get("status")):
        return 200, None
    error = str(error or "LiteLLM logged a failure without a message")
    code = as_number(about.get("error_code")) or status_in(error) or (408 if "litellm.Timeout" in error else None)
    return (int(code) if code and 400 <= code < 600 else None), error


def _response(payload: Json, metadata: Json, *, has_failed: bool) -> Json:
    counts = usage(payload.get("prompt_tokens") or None, payload.get("completion_tokens") or None)
    if not has_failed:
        counts = as_object(metadata.get("usage_object")) | counts
    body = response_of(decoded(payload.get("response")) or None, counts=counts)
    # The body names the gateway's alias, and a failure has no body. The upstream's name is the one in its own log.
    model = _PROVIDER.sub("", str(first_of(payload, "model", "model_group") or "")) or body.get("model")
    return body | {"model": model}
