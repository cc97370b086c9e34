"""Spans and log events as OTLP, the SDKs' console exporters, Jaeger, Zipkin and Phoenix write them, in one shape."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from llmortem.readers.traces.answers import as_object, first_of
from llmortem.readers.traces.apis import Json

_OTLP_KEYS = ("resourceSpans", "resource_spans", "batches")
_LOG_EVENTS = "genAiLogRecords"
_SCOPE_KEYS = ("scopeSpans", "scope_spans", "instrumentationLibrarySpans")
_START_KEYS = ("startTimeUnixNano", "start_time_unix_nano", "start_time", "startTime", "timestamp")
_END_KEYS = ("endTimeUnixNano", "end_time_unix_nano", "end_time", "endTime")
_EVENT_TIME_KEYS = ("timeUnixNano", "timestamp", "time", "observedTimeUnixNano", "observed_timestamp")
_ID_KEYS = ("spanId", "span_id", "spanID", "context.span_id", "id")
_PARENT_KEYS = ("parentSpanId", "parent_span_id", "parent_id", "parentId")
# Attributes whose value is one JSON document, even where an export has parsed it.
_DOCUMENT = re.compile(r"\.(?:value|invocation_parameters|messages|definitions|parameters|output)$|^message$")


@dataclass
class TraceSpan:
    name: str
    attributes: Json
    start: Any = None
    end: Any = None
    id: str | None = None
    parent_id: str | None = None
    has_failed: bool = False
    status_message: str | None = None
    events: list["TraceSpan"] = field(default_factory=list)
    resource: Json = field(default_factory=dict)
    is_event: bool = False
    """A log record that was written during the span with this `id`."""


def holds_spans(value: Json) -> bool:
    if any(isinstance(value.get(key), list) for key in _OTLP_KEYS):
        return True
    spans = value.get("spans")
    if isinstance(spans, list) and spans and isinstance(spans[0], dict):
        return _is_span(spans[0])
    return _is_span(value) or _is_log_event(value)


def spans_in(value: Json) -> Iterator[TraceSpan]:
    for group in first_of(value, *_OTLP_KEYS) or ():
        resource = attributes_of(group.get("resource") or {})
        for scope in first_of(group, *_SCOPE_KEYS) or ():
            yield from (_span(span, resource) for span in scope.get("spans") or ())
    if isinstance(value.get("spans"), list):
        processes = as_object(value.get("processes"))
        for span in value["spans"]:
            process = as_object(processes.get(span.get("processID")))
            yield _span(span, attributes_of(process) | {"service.name": process.get("serviceName")})
    elif _is_log_event(value):
        yield _log_event(value)
    elif _is_span(value):
        yield _span(value, {})
    yield from map(_log_event, value.get(_LOG_EVENTS) or ())


def attributes_of(holder: Json) -> Json:
    """Attributes by their dotted names, from a list of pairs, a flat or nested object, or an export's columns."""
    given = first_of(holder, "attributes", "tags", "fields")
    if isinstance(given, list):
        return {pair["key"]: _plain(pair.get("value")) for pair in given}
    columns = {key[11:]: item for key, item in holder.items() if key.startswith("attributes.")}
    return dict(_dotted(as_object(given) | columns, ""))


def under(values: Json, prefix: str) -> Any:
    """The attribute of this name, or the list that `prefix.0.key`, `prefix.1.key`... spell out."""
    if prefix in values:
        given = values[prefix]
        return [_nested(dict(_dotted(as_object(item), ""))) for item in given] if isinstance(given, list) else given
    return _nested({key[len(prefix) + 1 :]: item for key, item in values.items() if key.startswith(f"{prefix}.")})


def _nested(values: Json) -> Any:
    groups: dict[str, Json] = {}
    for key, item in values.items():
        head, _, rest = key.partition(".")
        groups.setdefault(head, {})[rest] = item
    built = {head: _leaf(group[""]) if "" in group else _nested(group) for head, group in groups.items()}
    return [built[key] for key in sorted(built, key=int)] if built and all(map(str.isdecimal, built)) else built


def _leaf(value: Any) -> Any:
    is_list = isinstance(value, list) and all(isinstance(item, dict) for item in value)
    return [_nested(item) for item in value] if is_list else value


def _dotted(values: Json, prefix: str) -> Iterator[tuple[str, Any]]:
    for key, item in values.items():
        if isinstance(item, dict) and not _DOCUMENT.search(f"{prefix}{key}"):
            yield from _dotted(item, f"{prefix}{key}.")
        elif item is not None:
            yield f"{prefix}{key}", item


def _plain(value: Any) -> Any:
    """An OTLP `AnyValue` without its type tags."""
    if not isinstance(value, dict):
        return value
    inner: Any
    kind, inner = next(iter(value.items()), ("", None))
    if kind in ("arrayValue", "array_value"):
        return [_plain(item) for item in inner.get("values") or ()]
    if kind in ("kvlistValue", "kvlist_value"):
        return {pair["key"]: _plain(pair.get("value")) for pair in inner.get("values") or ()}
    return inner


def _is_span(value: Json) -> bool:
    has_id = any(key in value for key in ("spanId", "span_id", "spanID", "context.span_id")) or (
        "span_id" in as_object(value.get("context")) or {"traceId", "id", "duration"} <= value.keys()
    )
    has_attributes = "attributes" in value or "tags" in value or "span_kind" in value
    return has_id and has_attributes and ("name" in value or "operationName" in value)


def _span(span: Json, resource: Json) -> TraceSpan:
    values, status = attributes_of(span), as_object(span.get("status"))
    if span.get("span_kind"):
        values.setdefault("openinference.span.kind", span["span_kind"])
    code = first_of(status, "code", "status_code") or span.get("status_code") or values.get("otel.status_code")
    start, end = _time(first_of(span, *_START_KEYS)), _time(first_of(span, *_END_KEYS))
    if end is None and isinstance(start, int | float) and isinstance(span.get("duration"), int | float):
        end = start + span["duration"]
    references = span.get("references") or [span.get("parent") or span.get("parentSpanContext") or {}]
    return TraceSpan(
        name=str(first_of(span, "name", "operationName")),
        attributes=values,
        start=start,
        end=end,
        id=_id(first_of(as_object(span.get("context")), "span_id") or first_of(span, *_ID_KEYS)),
        parent_id=_id(first_of(span, *_PARENT_KEYS) or first_of(as_object(references[0]), *_ID_KEYS)),
        has_failed=str(code).upper() in ("2", "ERROR", "STATUS_CODE_ERROR") or values.get("error") is True,
        status_message=first_of(status, "message", "description")
        or span.get("status_message")
        or values.get("otel.status_description"),
        events=[_event(event) for event in first_of(span, "events", "logs") or () if isinstance(event, dict)],
        resource=attributes_of(as_object(span.get("resource"))) or resource,
    )


def _event(event: Json) -> TraceSpan:
    values = attributes_of(event)
    name = first_of(event, "name", "eventName", "event_name") or first_of(values, "event.name", "event")
    return TraceSpan(str(name), values, start=_time(first_of(event, *_EVENT_TIME_KEYS)))


def _is_log_event(value: Json) -> bool:
    return "body" in value and "span_id" in value and _event(value).name.startswith("gen_ai.")


def take_log_events(export: Json) -> Json:
    """Remove the GenAI events, which hold prompts and answers, from an OTLP log export. `spans_in` reads the result."""
    events: list[Json] = []
    for group in export["resourceLogs"] or ():
        for scope in group.get("scopeLogs") or ():
            records, scope["logRecords"] = scope.get("logRecords") or (), []
            for record in records:
                (events if _event(record).name.startswith("gen_ai.") else scope["logRecords"]).append(record)
    return {_LOG_EVENTS: events}


def _log_event(record: Json) -> TraceSpan:
    event = _event(record)
    body = record.get("body")
    event.attributes |= as_object(body if "span_id" in record else _plain(body))
    event.id, event.is_event = _id(first_of(record, *_ID_KEYS)), True
    return event


def _id(value: Any) -> str | None:
    text = str(value or "").removeprefix("0x")
    return text if text.strip("0") else None


def _time(value: Any) -> Any:
    """JavaScript's SDK writes a time as seconds and nanoseconds."""
    return value[0] + value[1] / 1e9 if isinstance(value, list) and len(value) == 2 else value
