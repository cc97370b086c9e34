"""An answer's events or body, cut down to a list of allowed fields.

Servers repeat the prompt in many places: `prompt_token_ids`, `prompt_logprobs`, `instructions`, `input_messages`.
A field that is not declared here is never written, so a new such place cannot leak.
"""

import json
import re
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
from msgspec import Raw

from llmortem.record.options import MIB

_NAN_LOGPROB = re.compile(rb'logprob": ?NaN')
_NO_LOGPROBS = Raw()
_ONE_NAN_LOGPROB = Raw(b'{"content":[{"logprob":NaN}]}')
_MOST_DOCUMENT_BYTES = 16 * MIB
_MOST_INFLATED_BYTES = 64 * MIB
_LAST_EVENTS = ("message_stop", "response.completed", "response.incomplete", "response.failed")


class UnreadableError(Exception):
    """The client got its answer, and the recorder cannot look into it."""


class _Fields(msgspec.Struct, omit_defaults=True, gc=False):
    pass


class Message(_Fields):
    content: Any = None
    reasoning: Any = None
    reasoning_content: Any = None
    tool_calls: Any = None


class Choice(_Fields):
    index: int | None = 0
    delta: Message | None = None
    message: Message | None = None
    text: Any = None
    finish_reason: Any = None
    stop_reason: Any = None
    matched_stop: Any = None
    token_ids: Any = None
    logprobs: Raw = _NO_LOGPROBS


class Event(_Fields):
    """A stream's event or a whole body, of any of the four APIs."""

    id: Any = None
    object: Any = None
    type: Any = None
    created: Any = None
    model: Any = None
    choices: list[Choice] | None = None
    usage: Any = None
    metrics: Any = None
    # Responses
    response: "Event | None" = None
    created_at: Any = None
    status: Any = None
    output: Any = None
    output_index: Any = None
    max_output_tokens: Any = None
    # Messages
    index: Any = None
    delta: Any = None
    content: Any = None
    content_block: Any = None
    stop_reason: Any = None
    stop_sequence: Any = None
    message: Any = None
    # Errors, which may also be in `message`
    error: Any = None
    detail: Any = None

    @property
    def problem(self) -> Any:
        """The error that it reports, in any of the shapes that servers use."""
        return self.error or self.detail or (self.message if "error" in (self.object, self.type) else None)

    @property
    def is_last(self) -> bool:
        return self.type in _LAST_EVENTS or any(choice.finish_reason for choice in self.choices or ())


_decode = msgspec.json.Decoder(Event).decode


def parse_event(text: bytes) -> Event | None:
    """None if the text is no JSON object. Of the log-probabilities, only a NaN is kept."""
    logprobs = _NO_LOGPROBS
    try:
        event = _decode(text)
    except (msgspec.MsgspecError, ValueError, RecursionError):
        try:
            event = _decode(_as_standard_json(text))
        except (msgspec.MsgspecError, ValueError, RecursionError):
            return None
        logprobs = _ONE_NAN_LOGPROB if _NAN_LOGPROB.search(text) else _NO_LOGPROBS
    for choice in event.choices or ():
        choice.logprobs = logprobs
    return event


def _as_standard_json(text: bytes) -> bytes:
    """NaN, broken UTF-8 and half a surrogate pair are faults worth recording, and the fast parser refuses them."""
    value = json.loads(text.decode(errors="replace"), parse_constant=lambda _: None, strict=False)
    wide = json.dumps(value, ensure_ascii=False).encode("utf-16", errors="surrogatepass")
    return wide.decode("utf-16", errors="replace").encode()


def decompressed(blocks: Iterable[bytes], encoding: str) -> Iterator[bytes]:
    if not encoding:
        yield from blocks
        return
    if encoding not in ("gzip", "deflate"):
        raise UnreadableError("the answer is compressed, and not with gzip or deflate")
    inflater, total = zlib.decompressobj(zlib.MAX_WBITS | 32), 0
    for block in blocks:
        while block and not inflater.eof:
            try:
                data = inflater.decompress(block, MIB)
            except zlib.error:
                raise UnreadableError("the answer cannot be decompressed") from None
            block, total = inflater.unconsumed_tail, total + len(data)
            if total > _MOST_INFLATED_BYTES:
                raise UnreadableError("the answer is too large")
            yield data


def whole_document(blocks: Iterable[bytes]) -> bytes:
    document = bytearray()
    for block in blocks:
        document += block
        if len(document) > _MOST_DOCUMENT_BYTES:
            raise UnreadableError("the answer is too large")
    return bytes(document)


def stream_events(blocks: Iterable[bytes]) -> Iterator[Event]:
    """The events of a server-sent stream. Comments, `[DONE]` and an event that was cut short are left out."""
    for line in _lines(blocks):
        if line.startswith(b"data:") and (event := parse_event(line[len(b"data:") :])):
            yield event


def _lines(blocks: Iterable[bytes]) -> Iterator[bytes]:
    pieces: list[bytes] = []
    for block in blocks:
        first, *others = block.split(b"\n")
        pieces.append(first)
        if others:
            yield b"".join(pieces)
            yield from others[:-1]
            pieces = others[-1:]
    yield b"".join(pieces)
