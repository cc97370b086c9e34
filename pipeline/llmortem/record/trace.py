"""A call as one line in the trace record's format."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

import msgspec

from llmortem.record.answer import Event, UnreadableError, decompressed, parse_event, stream_events, whole_document
from llmortem.record.call import Call
from llmortem.record.masking import safe_message
from llmortem.record.options import MIB
from llmortem.record.thinning import is_plain_request, thinned

# nginx's status for a client that left without an answer.
CLIENT_CLOSED_REQUEST = 499
# A client that leaves while tokens flow has cancelled. One that leaves after this much silence has given up.
_GIVING_UP_SILENCE_S = 5
# An editor's autocompletion drops most of its requests sooner than this, at the next keystroke.
_GIVING_UP_WAIT_S = 2
_LARGEST_THINNED_BYTES = 4 * MIB
_JSON_CONSTRAINTS = ("response_format", "text", "structured_outputs", "guided_json")
_encode = msgspec.json.Encoder().encode


def iso_time(unix_s: float) -> str:
    return datetime.fromtimestamp(unix_s, UTC).isoformat(timespec="milliseconds")


def trace_line(call: Call, *, keeps_prompts: bool, may_thin: bool) -> bytes:
    return _encode(_Trace(call, keeps_prompts).record(may_thin)) + b"\n"


class _Trace:
    def __init__(self, call: Call, keeps_prompts: bool) -> None:
        self._call = call
        self._hides_text = call.request.may_echo and not keeps_prompts
        self._is_answered = False

    def record(self, may_thin: bool) -> dict[str, Any]:
        call = self._call
        fields = call.request.fields
        if call.body.has_gap:
            # JSON without its middle would pass for a broken answer.
            fields = {name: value for name, value in fields.items() if name not in _JSON_CONSTRAINTS}
        record: dict[str, Any] = {
            "started_at": iso_time(call.started_at),
            "first_chunk_at": None if call.first_token_s is None else iso_time(call.started_at + call.first_token_s),
            "ended_at": iso_time(call.started_at + call.latency_s),
            "url": call.url,
            "request_id": call.request_id,
            "caller": call.caller,
            "request": fields or None,
            "status": call.status,
            "recorded_by": "recorder",
        }
        try:
            record |= self._answer(may_thin) if call.status else {}
        except UnreadableError as error:
            record["note"] = f"Not recorded: {error}."
        if not self._is_answered:
            record |= self._early_end()
        return {key: value for key, value in record.items() if value is not None}

    def _answer(self, may_thin: bool) -> dict[str, Any]:
        call = self._call
        blocks = decompressed(call.body.blocks(), call.encoding)
        may_thin = may_thin and not self._hides_text
        may_thin = may_thin and call.body.size < _LARGEST_THINNED_BYTES and is_plain_request(call.request.fields)
        if call.is_stream:
            events: Iterable[Event] = stream_events(blocks)
            if may_thin and (short := thinned(events := list(events))):
                self._is_answered = True
                return short
            return self._stream(events)
        if call.body.has_gap:
            raise UnreadableError("the answer is too large")
        text = whole_document(blocks)
        body = parse_event(text)
        if (call.status or 0) >= 400 or (body and body.problem and body.output is None):
            self._is_answered = True
            problem = (body and body.problem) or text.decode(errors="replace")
            return {"error": self._message(problem) or f"HTTP {call.status}"}
        if body is None:
            return {"error": "The answer is not a JSON object."} if call.status == 200 else {}
        self._is_answered = True
        return (may_thin and thinned([body])) or {"response": self._private(body)}

    def _stream(self, events: Iterable[Event]) -> dict[str, Any]:
        chunks = bytearray()
        for event in events:
            if event.problem:
                event = Event(error=self._message(event.problem))
            if chunks and event.choices is not None:
                event.id = event.object = event.created = event.model = None
            self._is_answered = self._is_answered or event.is_last or event.error is not None
            chunks += b"," if chunks else b"["
            chunks += _encode(self._private(event))
        note = "The middle of the stream is left out." if self._call.body.has_gap else None
        if not chunks and self._call.ending == "complete":
            return {"error": "The stream ended without any event."}
        return {"chunks": msgspec.Raw(chunks + b"]") if chunks else None, "note": note}

    def _private(self, event: Event) -> Event:
        """With `echo`, the answer's text and tokens open with the prompt's."""
        for choice in (event.choices or ()) if self._hides_text else ():
            choice.text = choice.delta = choice.message = choice.token_ids = None
        body = event.response or event
        if body.error:
            body.error = self._message(body.error)
        return event

    def _message(self, error: Any) -> str:
        return safe_message(error, self._call.keys, self._call.request.prompt_ends)

    def _early_end(self) -> dict[str, Any]:
        call = self._call
        if call.ending == "upstream_failed":
            return {"error": call.failure}
        if call.ending == "recorder_stopped":
            return {"error": "The recorder was stopped before the answer ended."}
        if call.ending != "client_left":
            return {}
        if call.first_token_s is None and call.latency_s >= _GIVING_UP_WAIT_S:
            error = "The client left before it had an answer."
        elif call.silence_s >= _GIVING_UP_SILENCE_S:
            error = "The client left while the stream was silent."
        else:
            return {"client_left": True}
        return {"client_left": True, "status": CLIENT_CLOSED_REQUEST, "error": error}
