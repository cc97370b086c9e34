"""A server that streams like vLLM, and its clients. They speak bare HTTP, so that they cost less than the proxy.

Each chunk's text is the time at which it was sent, so a client can tell how long it was on its way.
"""

import asyncio
import json
import re
import time
from dataclasses import dataclass, field

CHUNKS_PER_S = 20
_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream; charset=utf-8\r\nTransfer-Encoding: chunked\r\n\r\n"
_EVENT = (
    b'data: {"id":"chatcmpl-7898764d64f14c70a15290e2adbbad88","object":"chat.completion.chunk","created":1798169073,'
    b'"model":"smollm2-135m","choices":[{"index":0,"delta":{"content":" t%d","reasoning_content":null},'
    b'"logprobs":null,"finish_reason":%b,"token_ids":null}]}\n\n'
)
_LAST_CHUNK = b"\r\n0\r\n\r\n"
_SENT_AT = re.compile(rb'" t(\d+)"')
_MAX_TOKENS = re.compile(rb'"max_tokens": (\d+)\}$')


class Upstream(asyncio.Protocol):
    """Sends the first chunk at once, and the others at a steady rate."""

    def connection_made(self, transport):
        self.transport, self.request = transport, b""

    def data_received(self, data):
        self.request += data
        if asked := _MAX_TOKENS.search(self.request[-30:]):
            self.request = b""
            self.send(int(asked[1]), time.monotonic(), _HEAD)

    def send(self, left, due, head=b""):
        if self.transport.is_closing():
            return
        event = _EVENT % (time.monotonic_ns(), b"null" if left > 1 else b'"stop"')
        self.transport.write(b"%b%x\r\n%b%b" % (head, len(event), event, b"\r\n" if left > 1 else _LAST_CHUNK))
        if left > 1:
            due += 1 / CHUNKS_PER_S
            asyncio.get_running_loop().call_later(due - time.monotonic(), self.send, left - 1, due)


@dataclass
class Tally:
    delays_ns: list[int] = field(default_factory=list)
    first_bytes_ns: list[int] = field(default_factory=list)


class Client(asyncio.Protocol):
    def __init__(self, tally):
        self.tally, self.done = tally, None

    def connection_made(self, transport):
        self.transport = transport

    def connection_lost(self, _):
        if self.done and not self.done.done():
            self.done.set_exception(ConnectionError("a stream was cut short"))

    async def ask(self, chunks):
        messages = [{"role": "user", "content": "A prompt of about a thousand tokens. " * 110}]
        body = json.dumps({"model": "smollm2-135m", "messages": messages, "stream": True, "max_tokens": chunks})
        head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        self.done, self.unread = asyncio.get_running_loop().create_future(), b""
        self.asked_ns = time.monotonic_ns()
        self.transport.write((head + body).encode())
        await self.done

    def data_received(self, data):
        now = time.monotonic_ns()
        events, _, self.unread = (self.unread + data).rpartition(b"\n\n")
        delays = [now - int(sent) for sent in _SENT_AT.findall(events)]
        self.tally.delays_ns += delays
        if delays and self.asked_ns:
            self.tally.first_bytes_ns.append(now - self.asked_ns)
            self.asked_ns = None
        if self.unread.endswith(_LAST_CHUNK):
            self.done.set_result(None)


async def connect(port, tally):
    return (await asyncio.get_running_loop().create_connection(lambda: Client(tally), "127.0.0.1", port))[1]
