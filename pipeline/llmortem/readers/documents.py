"""Decides what each JSON value in a file is, and puts stream events back together into requests."""

import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from llmortem.readers.base import Chunk, Parsed, safe_cut
from llmortem.readers.json_formats import format_of
from llmortem.readers.logs.exports import is_log_entry, read_log_entries
from llmortem.readers.metrics.columns import as_reading, read_polls
from llmortem.readers.traces.answers import first_of
from llmortem.readers.traces.apis import Json, api_of_body, api_of_event, error_of
from llmortem.readers.traces.exchanges import Exchange, stage_request_bodies
from llmortem.readers.traces.field_names import is_flat_record
from llmortem.readers.traces.records import from_events, from_record, is_request_body, mapping_for
from llmortem.readers.traces.suggest import suggest_mapping

# A stream that has been silent for this many lines is taken as cut off.
STREAM_REACH_LINES = 5000
_LIST_KEYS = ("results", "responses", "records", "requests", "data", "items", "logs", "events")
_SCRAPE_NAME = re.compile(r"(?i)(?<![a-z])(?:metrics|scrapes?)(?![a-z])|\.prom\b")
_SCRAPE_TEXT = re.compile(rb"(?i)/(?:metrics|health|ping)\b|prometheus")
_INFERENCE_TEXT = re.compile(rb"/(?:completions|responses|messages|generate)\b")
_SUGGESTION_TRIES = 5
UNKNOWN_RECORD = "JSON, but no request, response, span or metric; map its fields under [[trace_mappings]]"


@dataclass
class _Stream:
    line: int
    last_line: int
    context: Json
    events: list[Json] = field(default_factory=list)


class Collector:
    """Takes a chunk's JSON values in order. Requests end up in `exchanges`, and everything else in `others`."""

    def __init__(self, chunk: Chunk) -> None:
        self.chunk = chunk
        self.mapping = mapping_for(chunk.path, chunk.settings)
        self.exchanges: list[Exchange] = []
        self.others: list[tuple[int, Parsed]] = []
        self.context: Json = {}
        """What came before the next response and belongs to it: its request body, or curl's status and date."""
        self.context_line: int | None = None
        self._open: dict[str | None, _Stream] = {}
        self._latest: _Stream | None = None
        self._streams: list[_Stream] = []
        self._bodies: list[Exchange] = []
        self._readings: list[tuple[int, Json]] = []
        self._suggestions_left = _SUGGESTION_TRIES if chunk.lines_before == 0 else 0

    @property
    def is_streaming(self) -> bool:
        return self._latest is not None and not _is_finished(self._latest)

    def reject(self, line: int, reason: str) -> None:
        self.others.append((line, Parsed(rejects=[(line, reason)])))

    def remember(self, line: int, **facts: Any) -> None:
        self.context |= facts
        self.context_line = self.context_line or line

    def take(self, value: Any, line: int, last_line: int | None = None, *, is_event: bool = False) -> None:
        limit = self.chunk.settings.limits.json_depth
        if _is_deeper(value, limit):
            self.reject(line, too_deep(limit))
            return
        try:
            self._take(value, line, last_line or line, is_event)
        except (AttributeError, TypeError, KeyError, IndexError, ValueError, OverflowError, RecursionError) as error:
            self.reject(line, f"a field has an unexpected type or value ({type(error).__name__})")

    def end_stream(self, line: int) -> None:
        if self._latest:
            self._latest.last_line = line
            self._open = {key: stream for key, stream in self._open.items() if stream is not self._latest}
        self._latest = None

    def finish(self, parsed: Parsed, end_line: int) -> list[Exchange]:
        """The exchanges that are complete. Other rows go to `parsed`, which also learns where reading stopped."""
        for stream in self._streams:
            try:
                exchange = from_events(stream.events, stream.line)
            except (AttributeError, TypeError, KeyError, IndexError):
                self.reject(stream.line, "a stream event has a field of an unexpected type")
                continue
            self._add(exchange, stream.last_line, stream.context)
        cut = end_line
        if not self.chunk.is_last:
            unfinished = (s for s in self._open.values() if s is self._latest or not _is_finished(s))
            open_lines = [
                s.context.get("line", s.line) for s in unfinished if s.last_line > end_line - STREAM_REACH_LINES
            ]
            spans = np.array([(e.line, e.last_line) for e in self.exchanges], dtype=np.int64).reshape(-1, 2)
            cut = safe_cut(spans[:, 0], spans[:, 1], min([end_line, self.context_line or end_line, *open_lines]))
            parsed.unread_from = cut
        else:
            self._set_body_aside()
        stage_request_bodies(parsed, [body for body in self._bodies if body.line < cut], self.chunk)
        readings = [reading for reading in self._readings if reading[0] < cut]
        for polls in read_polls(readings, self.chunk, len(self.exchanges) + len(self.others)):
            parsed.absorb(polls)
        if self._holds_only_failed_scrapes():
            parsed.format, self.exchanges = parsed.format or "failed scrape", []
            parsed.notes.append("Its errors are from fetching metrics or a health check, and are no requests.")
        for line, other in self.others:
            if line < cut:
                parsed.absorb(other)
        return sorted((exchange for exchange in self.exchanges if exchange.line < cut), key=lambda e: e.line)

    def _holds_only_failed_scrapes(self) -> bool:
        """A scrape that fails leaves curl's error, or the server's, where the metrics would be."""

        def is_bare_error(exchange: Exchange) -> bool:
            record = exchange.record
            is_described = record.get("request") or record.get("url") or record.get("latency_s") or exchange.api
            return bool(record.get("error")) and not is_described and not record.get("chunks")

        if not self.exchanges or not all(map(is_bare_error, self.exchanges)):
            return False
        name = "/".join(self.chunk.path.split("/")[-2:])
        is_scrape = self._readings or _SCRAPE_NAME.search(name) or _SCRAPE_TEXT.search(self.chunk.data)
        return bool(is_scrape) and not _INFERENCE_TEXT.search(self.chunk.data)

    def _take(self, value: Any, line: int, last_line: int, is_event: bool) -> None:
        if is_log_array(value):
            self.others.append((line, read_log_entries(value, line, self.chunk)))
        elif isinstance(value, list):
            for item in value:
                self.take(item, line, last_line)
        elif not isinstance(value, dict):
            self.reject(line, UNKNOWN_RECORD)
        elif not self.mapping and (api_of_event(value) or (is_event and error_of(value))):
            self._add_event(value, line, last_line)
        elif known := format_of(value, is_mapped=bool(self.mapping)):
            other, exchanges = known.read(value, line, self.chunk)
            self.others.append((line, other))
            for found in exchanges:
                found.last_line = last_line
            self.exchanges += exchanges
        elif inner := self._wrapped_records(value):
            self._take(inner, line, last_line, is_event)
        elif not self.mapping and (reading := as_reading(value)) and not _is_call(value):
            self._readings.append((line, reading))
        elif exchange := from_record(value, line, self.mapping):
            self._add(exchange, last_line, self._take_context())
        elif is_request_body(value) or is_request_body(value.get("body")):
            self.others.append((line, Parsed(format="request body")))
            self._set_body_aside()
            body = value["body"] if is_request_body(value.get("body")) else value
            self.remember(line, request=body, body_id=first_of(value | body, "custom_id", "request_id", "id"))
        elif inner := _nested_records(value):
            self._take(inner, line, last_line, is_event)
        else:
            self.reject(line, UNKNOWN_RECORD)
            if self._suggestions_left:
                self._suggestions_left -= 1
                if suggestion := suggest_mapping(value, self.chunk.path):
                    self.others.append((line, Parsed(notes=[suggestion])))
                    self._suggestions_left = 0

    def _set_body_aside(self) -> None:
        """No response followed the last request body, so it may be in another file."""
        context = self._take_context()
        if "request" in context:
            record = {"request": context["request"], "custom_id": context.get("body_id")}
            self._bodies.append(Exchange(context["line"], record=record))

    def _wrapped_records(self, value: Json) -> list[Any] | None:
        lists = (value.get(key) for key in _LIST_KEYS)
        records = next(
            (items for items in lists if isinstance(items, list) and items and isinstance(items[0], dict)), None
        )
        return records if records and not api_of_event(records[0]) else None

    def _take_context(self) -> Json:
        context = self.context | ({"line": self.context_line} if self.context_line else {})
        self.context, self.context_line = {}, None
        return context

    def _add(self, exchange: Exchange, last_line: int, context: Json) -> None:
        exchange.line, exchange.last_line = context.get("line", exchange.line), last_line
        exchange.record["request"] = exchange.record.get("request") or context.get("request")
        exchange.record["status"] = context.get("status") or exchange.record.get("status")
        exchange.started = exchange.started or context.get("date")
        self.exchanges.append(exchange)

    def _add_event(self, event: Json, line: int, last_line: int) -> None:
        key = str(event["id"]) if "choices" in event and event.get("id") else None
        opens = event.get("type") in ("message_start", "response.created")
        stream = None if opens else self._open.get(key) if key else self._latest
        if stream is None:
            stream = self._open[key] = _Stream(line, last_line, self._take_context())
            self._streams.append(stream)
        stream.events.append(event)
        stream.last_line, self._latest = last_line, stream
        if error_of(event) or event.get("type") in ("message_stop", "response.completed", "response.incomplete"):
            self.end_stream(last_line)


def _nested_records(value: Json) -> list[Any]:
    """The requests or readings that an object holds as its values, or in lists under any key."""

    def are_requests(items: list[Any]) -> bool:
        first = next(iter(items), None)
        if not isinstance(first, dict):
            return False
        known = format_of(first, is_mapped=False)
        if known:
            return known.is_trace
        return is_flat_record(first) or any(map(_is_response, [first, *first.values()])) or bool(as_reading(first))

    values = list(value.values())
    if all(isinstance(item, dict) for item in values) and are_requests(values):
        return values
    return [record for items in values if isinstance(items, list) and are_requests(items) for record in items]


def _is_call(value: Json) -> bool:
    """A client may note the server's gauges beside each request. An error alone may be that of a poll."""
    exchange = from_record(value, 0, {})
    return is_flat_record(value) or bool(exchange and (exchange.api or exchange.record.get("request")))


def _is_response(value: Any) -> bool:
    return isinstance(value, dict) and api_of_body(value) is not None


def is_log_array(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(is_log_entry, value))


def too_deep(limit: int) -> str:
    return f"JSON nested deeper than the limit of {limit} levels (limits.json_depth)"


def _is_finished(stream: _Stream) -> bool:
    choices = (choice for event in stream.events[-2:] for choice in event.get("choices") or [])
    return any(isinstance(choice, dict) and choice.get("finish_reason") for choice in choices)


def _is_deeper(value: Any, limit: int) -> bool:
    level = [value]
    for _ in range(limit + 1):
        level = [item for item in level if isinstance(item, dict | list)]
        if not level:
            return False
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    return True
