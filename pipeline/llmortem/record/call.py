"""One inference call, as the proxy notes it while bytes pass. Parsing the answer is left to the writer's thread."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

import zstandard

from llmortem.record.options import MIB
from llmortem.record.request import Request

_BLOCK_BYTES = 16 * 1024
# A stream's events differ in a few bytes each, so either limit holds more than 100,000 tokens.
_MOST_PACKED_BYTES = 2 * MIB
_MOST_BYTES = 64 * MIB
_TAIL_BLOCKS = 2
# Responses and Messages streams open with events that precede the first token. No API's keep-alives hold these.
_FIRST_TOKEN_MARKS = {"chat": b"data:", "completions": b"data:", "responses": b".delta", "messages": b"content_block"}
_compress = zstandard.ZstdCompressor(level=1).compress

Ending = Literal["complete", "client_left", "upstream_failed", "recorder_stopped"]


class Body:
    """An answer's bytes, compressed in blocks as they arrive. Past a limit, only the start and the end are kept."""

    def __init__(self) -> None:
        self._blocks: list[bytes] = []
        self._latest = bytearray()
        self._packed_bytes = self._unpacked_bytes = self._blocks_past_limit = 0

    def add(self, data: bytes) -> None:
        self._latest += data
        if len(self._latest) < _BLOCK_BYTES:
            return
        if self._blocks_past_limit or self._packed_bytes > _MOST_PACKED_BYTES or self._unpacked_bytes > _MOST_BYTES:
            self._blocks_past_limit += 1
            if self.has_gap:
                self._packed_bytes -= len(self._blocks.pop(-_TAIL_BLOCKS))
        self._blocks.append(_compress(self._latest))
        self._packed_bytes += len(self._blocks[-1])
        self._unpacked_bytes += len(self._latest)
        self._latest = bytearray()

    @property
    def has_gap(self) -> bool:
        return self._blocks_past_limit > _TAIL_BLOCKS

    @property
    def size(self) -> int:
        return self._unpacked_bytes + len(self._latest)

    @property
    def held_bytes(self) -> int:
        return self._packed_bytes + len(self._latest)

    def would_hold(self, mark: bytes, data: bytes) -> bool:
        """Whether the mark would appear, perhaps across two reads, once the data is added."""
        return mark in self._latest[-len(mark) :] + data

    def blocks(self) -> Iterator[bytes]:
        yield from map(zstandard.ZstdDecompressor().decompress, self._blocks)
        yield bytes(self._latest)


@dataclass
class Call:
    api: str
    url: str
    caller: str | None
    keys: list[str]
    """The credentials that it carried, so that they can be masked where an error repeats them."""
    request: Request = field(default_factory=Request)
    request_id: str | None = None
    status: int | None = None
    is_stream: bool = False
    encoding: str = ""
    body: Body = field(default_factory=Body)
    ending: Ending = "complete"
    failure: str | None = None
    first_token_s: float | None = None
    latency_s: float = 0
    silence_s: float = 0
    """How long the upstream had sent nothing when the call ended."""

    def __post_init__(self) -> None:
        self.started_at, self._started = time.time(), time.monotonic()
        self._waiting_since: float | None = None

    def receive(self, data: bytes) -> None:
        self._waiting_since = None
        if self.first_token_s is None and not self.body.size:
            # Some gateways send a stream under another content type.
            self.is_stream |= data.startswith((b"data:", b"event:"))
        if (
            self.first_token_s is None
            and self.is_stream
            and (self.encoding or self.body.would_hold(_FIRST_TOKEN_MARKS[self.api], data))
        ):
            self.first_token_s = time.monotonic() - self._started
        self.body.add(data)

    def wait_for_upstream(self) -> None:
        self._waiting_since = time.monotonic()

    def end(self) -> None:
        now = time.monotonic()
        self.latency_s = now - self._started
        self.silence_s = 0 if self._waiting_since is None else now - self._waiting_since

    @property
    def held_bytes(self) -> int:
        overhead = 2048
        return overhead + self.body.held_bytes + self.request.held_bytes
