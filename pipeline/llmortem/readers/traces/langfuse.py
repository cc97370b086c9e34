"""Langfuse's observations, from its API, its download buttons and its blob storage export. Generations are requests."""

import json
import re
from contextlib import suppress
from typing import Any

from llmortem.readers.base import Parsed
from llmortem.readers.traces.answers import as_object, decoded, first_of, response_of, status_in, usage
from llmortem.readers.traces.apis import Json
from llmortem.readers.traces.exchanges import Exchange
from llmortem.readers.traces.genai import answer_in
from llmortem.readers.traces.records import add_timings

NAME = "langfuse"
_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z])")


def _is_observation(value: Any) -> bool:
    if not isinstance(value, dict) or "type" not in value or not ("startTime" in value or "start_time" in value):
        return False
    return "traceId" in value or "trace_id" in value or value["type"] == "GENERATION"


def _observations(value: Json) -> list[Any]:
    listed = value.get("observations") or as_object(value.get("trace")).get("observations")
    return listed if isinstance(listed, list) else [value]


def matches(value: Json) -> bool:
    return _is_observation(next(iter(_observations(value)), None)) or _is_trace_row(value)


def _is_trace_row(value: Json) -> bool:
    """A trace's output is an application's, which may have made any number of model calls."""
    return "bookmarked" in value or "htmlPath" in value


def read(value: Json, line: int, parsed: Parsed) -> list[Exchange]:
    observations = [item for item in _observations(value) if _is_observation(item)]
    if not observations:
        parsed.notes.append("Langfuse traces without their observations hold no requests. Export the observations.")
    trace = as_object(value.get("trace")) or value
    generations = (item for item in observations if str(item["type"]).upper() == "GENERATION")
    return [_exchange(_snake_case(item), trace.get("userId"), line) for item in generations]


def _snake_case(observation: Json) -> Json:
    return {_WORD_START.sub("_", key).lower(): item for key, item in observation.items()}


def _exchange(generation: Json, user: Any, line: int) -> Exchange:
    metadata = as_object(generation.get("metadata"))
    error = (generation.get("status_message") or "level ERROR") if generation.get("level") == "ERROR" else None
    # Langfuse's OpenAI wrapper stores a setting that was not given as "inf", "Infinity" or "null".
    settings = as_object(generation.get("model_parameters")).items()
    request = {key: decoded(item) for key, item in settings if str(item).lower() not in ("inf", "infinity", "null")}
    given = decoded(generation.get("input"))
    request |= {"messages": given, "tools": as_object(given).get("tools") or request.get("tools")}
    request.setdefault("response_format", metadata.get("response_format"))
    record = {
        "request": request,
        "is_request_partial": True,
        "response": _response(generation, metadata, has_failed=error is not None),
        "status": status_in(error),
        "error": error,
        "caller": generation.get("user_id") or user or metadata.get("user_api_key_team_alias"),
        "url": metadata.get("api_base"),
        "recorded_by": NAME,
        "link_id": generation.get("id"),
        "parent_link_id": generation.get("parent_observation_id"),
    }
    exchange = Exchange(line, record=record)
    names = {"started_at": "start_time", "ended_at": "end_time", "first_chunk_at": "completion_start_time"}
    # `latency` is in seconds in some exports and in milliseconds in others. All times are UTC, with or without a zone.
    add_timings(exchange, {field: generation.get(name) for field, name in names.items()})
    exchange.started = exchange.started and (exchange.started[0], "utc")
    return exchange


def _unquoted(output: Any) -> Any:
    """Some exports encode every output as JSON, plain text too."""
    with suppress(ValueError):
        if isinstance(output, str) and output.startswith('"'):
            return json.loads(output)
    return output


def _response(generation: Json, metadata: Json, *, has_failed: bool) -> Json:
    details = as_object(generation.get("usage")) | as_object(generation.get("usage_details"))
    counts = {key: count for key, count in (generation | details).items() if count and not isinstance(count, dict)}

    def count(*keys: str) -> int | None:
        return next((int(counts[key]) for key in keys if str(counts.get(key)).isdecimal()), None)

    def total(side: str, *other_names: str) -> int | None:
        """Langfuse takes cached and reasoning tokens out of `input` and `output`, and lists them beside those."""
        parts = [count(key) or 0 for key in details if key.startswith(side) and "cost" not in key.lower()]
        return (sum(parts) if side in details else 0) or count(f"{side}_usage", f"{side}_tokens", *other_names)

    tokens = usage(
        total("input", "prompt_tokens"),
        total("output", "completion_tokens"),
        count("input_cached_tokens", "input_cache_read", "cache_read_input_tokens", "prompt_details.cache_read"),
        count("output_reasoning_tokens", "output_reasoning", "completion_details.reasoning"),
    )
    # A generation that arrived as an OpenTelemetry span keeps its attributes, with the id and the finish reason.
    span = answer_in(as_object(metadata.get("attributes")))
    finish = metadata.get("finish_reason") or span["choices"][0].get("finish_reason") if span["choices"] else None
    # Some integrations put the error's text in the output.
    output = None if has_failed else _unquoted(generation.get("output"))
    body = response_of(output, finish=finish, counts=tokens, id=span.get("id"))
    return body | {"model": first_of(generation, "model", "provided_model_name") or body.get("model")}
