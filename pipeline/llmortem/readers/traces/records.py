"""One request as a harness recorded it: bodies under any key, or only a few columns, with timings beside them."""

import math
import re
from datetime import timedelta
from fnmatch import fnmatch
from typing import Any

from llmortem.readers.times import Written, parse_time
from llmortem.readers.traces.answers import decoded, status_in
from llmortem.readers.traces.apis import (
    Json,
    api_of_body,
    api_of_event,
    as_chat_body,
    as_chat_chunks,
    error_of,
    finish_reason_of,
    settings_in,
    status_of,
)
from llmortem.readers.traces.exchanges import Exchange
from llmortem.readers.traces.field_names import ALIASES, MOMENTS, clock_reading, is_flat_record, meaning_of, plain_name
from llmortem.settings import Settings
from llmortem.times.instants import EPOCH

_REQUEST_KEYS = {"messages", "prompt", "input", "max_tokens", "temperature", "model"}
_SEARCH_DEPTH = 4
_WORDED = ("latency_s", "ttft_s", "queue_s", "prompt_tokens", "completion_tokens")
_FAILURE_WORDS = ("error", "errored", "failure", "failed", "timeout")
SERVER_ID = re.compile(r"(?:chat)?cmpl-|resp_")


def mapping_for(path: str, settings: Settings) -> dict[str, str]:
    mappings = (m for m in settings.trace_mappings if fnmatch(path, m.match) or fnmatch(path, f"*/{m.match}"))
    return next(({str(field): name for field, name in mapping.fields.items()} for mapping in mappings), {})


def is_request_body(value: Any) -> bool:
    return isinstance(value, dict) and bool({"messages", "prompt", "input"} & set(value)) and not is_flat_record(value)


def from_events(events: list[Json], line: int) -> Exchange:
    api = next(filter(None, map(api_of_event, events)), None)
    request = next((settings_in(e["response"]) for e in events if isinstance(e.get("response"), dict)), None)
    return Exchange(line, api=api, record={"chunks": as_chat_chunks(events), "request": request})


def from_record(record: Json, line: int, mapping: dict[str, str]) -> Exchange | None:
    """The exchange that a JSON object records, or None if it records none."""
    if not mapping and isinstance(record.get("message"), dict) and "finish_reason" in record and "index" in record:
        # One choice, as `jq .choices[0]` or `print(response.choices[0])` shows it.
        record = {"choices": [record]}
    if not mapping and api_of_body(record):
        body = {"response": as_chat_body(record), "request": settings_in(record) or record.get("request")}
        exchange = Exchange(line, api=api_of_body(record), record=body)
        body["custom_id"] = record.get("custom_id")
        add_timings(exchange, named_fields({k: v for k, v in record.items() if k not in ("status", "created_at")}, {}))
        return exchange
    fields = named_fields(record, mapping)
    request = _decoded(fields.get("request"))
    request = request if isinstance(request, dict) and _REQUEST_KEYS & set(request) else None
    if isinstance(request, dict) and isinstance(request.get("extra_body"), dict):
        request = request | request["extra_body"]
    found = _find_answer({"response": fields["response"]} if "response" in mapping else record, _SEARCH_DEPTH)
    error = error_of(record) if error_of(record) is record else fields.get("error")
    if found is None:
        is_outcome = bool(mapping) or is_flat_record(record)
        is_call = request or (fields.get("started_at") and fields.get("ended_at"))
        if not is_outcome and not error and not (is_call and 100 <= (as_number(fields.get("http_status")) or 0) < 600):
            return None
        if isinstance(record.get("response"), dict) and not as_number(fields.get("http_status")):
            fields["http_status"] = named_fields(record["response"], {})["http_status"]
        exchange = Exchange(line, record={"response": _flat_body(fields)})
    else:
        holder, answer = found
        fields["http_status"] = as_number(fields.get("http_status")) or named_fields(holder, {}).get("http_status")
        if isinstance(answer, list):
            exchange = from_events(answer, line)
        else:
            exchange = Exchange(line, api=api_of_body(answer), record={"response": as_chat_body(answer)})
            request, error = request or settings_in(answer), error or error_of(answer)
            if not exchange.record["response"].get("usage"):
                exchange.record["response"]["usage"] = _flat_usage(fields)
    if request is None and (
        given := {
            key: as_number(fields.get(key)) for key in ("max_tokens", "temperature") if fields.get(key) is not None
        }
    ):
        request, exchange.record["is_request_partial"] = given, True
    status = (
        as_number(fields.get("http_status"))
        or status_of(error)
        or status_of(isinstance(error, dict) and error.get("error"))
    )
    status = status or (status_in(error) if isinstance(error, str) else None)
    if not error and not status and str(fields.get("http_status")).lower() in _FAILURE_WORDS:
        error = f"its status is {fields['http_status']}"
    elif not error and not status and found is None and str(fields.get("is_ok")).lower() in ("false", "0"):
        error = "it is marked as failed"
    # A harness's own row number is no request id.
    recorded_id = fields.get("request_id")
    is_id = "request_id" in mapping or record.get("request_id") or SERVER_ID.match(str(recorded_id))
    exchange.record |= {
        "request": request or exchange.record.get("request"), "error": error, "status": status,
        "request_id": recorded_id if is_id else None, "caller": fields.get("caller"), "url": fields.get("url"),
        "client_left": record.get("client_left"),
        "custom_id": record.get("custom_id"), "recorded_by": record.get("recorded_by"),
    }  # fmt: skip
    add_timings(exchange, fields)
    return exchange


def named_fields(record: Json, mapping: dict[str, str]) -> Json:
    plain = {plain_name(key): value for key, value in record.items() if value is not None}
    if isinstance(plain.get("usage"), dict):
        plain = plain["usage"] | plain
    fields = {field: next((plain[name] for name in names if name in plain), None) for field, names in ALIASES.items()}
    if not mapping:
        _add_by_words(fields, record)
    for field, path in mapping.items():
        value: Any = record
        for step in [path] if path in record else path.split("."):
            value = _decoded(value)
            is_index = isinstance(value, list) and step.isdecimal() and int(step) < len(value)
            value = value[int(step)] if is_index else value.get(step) if isinstance(value, dict) else None
        fields[field] = value
    return fields


def _add_by_words(fields: Json, record: Json) -> None:
    """Fill the fields that no known name gave. A moment that is no date goes under `running_clock`, in seconds."""
    readings: dict[str, float] = {}
    for name, value in record.items():
        if value is None or (meaning := meaning_of(str(name))) is None:
            continue
        field, unit_s, _ = meaning
        if field in MOMENTS:
            number = as_number(value, limit=math.inf)
            if number is not None and (reading := clock_reading(name, number)) is not None:
                readings.setdefault(field, reading)
                fields[field] = None if fields[field] is value else fields[field]
            elif fields[field] is None:
                fields[field] = value
        elif field in _WORDED and fields[field] is None and (number := as_number(value, limit=math.inf)) is not None:
            fields[field] = number * (unit_s or 1)
    fields["running_clock"] = readings


def _decoded(value: Any) -> Any:
    """Harnesses often keep a body as text: JSON, or the lines of a stream."""
    if isinstance(value, str) and not value.startswith(("data:", "event:", ":")):
        return decoded(value)
    lines = value.split("\n") if isinstance(value, str) else value
    if isinstance(lines, list) and all(isinstance(line, str) for line in lines):
        events = (decoded(line.removeprefix("data:")) for line in lines)
        return [event for event in events if isinstance(event, dict)] or value
    return value


def _find_answer(holder: Json, depth: int) -> tuple[Json, Json | list[Json]] | None:
    """The response body or list of stream events inside a wrapper, with the object that holds it."""
    skipped = {"messages", "prompt", "error", "content", "text", *ALIASES["request"]} - {"body"}
    values = [_decoded(value) for key, value in holder.items() if key not in skipped]
    for value in values:
        is_list = isinstance(value, list) and value and all(isinstance(item, dict) for item in value)
        if is_list and any(api_of_event(event) or (error_of(event) and len(event) <= 2) for event in value):
            return holder, value
    nested = [value for value in values if isinstance(value, dict)]
    for value in nested:
        if api_of_body(value):
            return holder, value
    for value in nested if depth else []:
        if found := _find_answer(value, depth - 1):
            return found
    return next(((holder, value) for value in nested if error_of(value)), None)


def _flat_usage(fields: Json) -> Json:
    usage: Json = {key: as_number(fields.get(key)) for key in ("prompt_tokens", "completion_tokens")}
    return usage | {"prompt_tokens_details": {"cached_tokens": as_number(fields.get("cached_tokens"))}}


def _flat_body(fields: Json) -> Json:
    usage = _flat_usage(fields)
    content, finish = fields.get("content"), fields.get("finish_reason")
    # A table has an empty cell for a request that got no answer, as well as for an answer that was empty.
    if content == "" and not finish and not usage["completion_tokens"]:
        content = None
    has_text = isinstance(content, str) or isinstance(fields.get("reasoning"), str)
    message = {"content": content if isinstance(content, str) else None, "reasoning": fields.get("reasoning")}
    choice = {"finish_reason": finish_reason_of(finish), "message": message if has_text else None}
    return {"model": fields.get("model"), "usage": usage, "choices": [choice] if has_text or finish else []}


def as_number(value: Any, limit: float = 1e12) -> float | None:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) and abs(number) < limit else None


def add_timings(exchange: Exchange, fields: Json) -> None:
    times: dict[str, Written | None] = {
        field: None if fields.get(field) is None else parse_time(str(fields[field])) for field in MOMENTS
    }
    started, running = times["started_at"], fields.get("running_clock") or {}
    for name, field in (("latency", "ended_at"), ("ttft", "first_chunk_at")):
        seconds, millis = as_number(fields.get(f"{name}_s")), as_number(fields.get(f"{name}_ms"))
        seconds = millis / 1000 if seconds is None and millis is not None else seconds
        if started and (moment := times[field]):
            seconds = (moment[0] - started[0]).total_seconds()
        elif seconds is None and field in running:
            # A name such as `first_token_s` may hold a reading of the clock, or the time since the start.
            since = running.get("started_at", math.inf)
            seconds = running[field] - since if running[field] >= since else running[field] if name == "ttft" else None
        exchange.record[f"{name}_s"] = seconds
    if started is None and (ended := times["ended_at"]):
        started = (ended[0] - timedelta(seconds=min(max(exchange.record["latency_s"] or 0, 0), 86400)), ended[1])
    elif started is None and "started_at" in running:
        started = (EPOCH + timedelta(seconds=running["started_at"]), "undated")
    exchange.started, exchange.queue_s = started, exchange.queue_s or as_number(fields.get("queue_s"))
