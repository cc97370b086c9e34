"""Passes every request to the upstream, and its answer back as it arrives."""

import asyncio
import re
import uuid
from collections.abc import AsyncIterator, Callable

import aiohttp
from aiohttp import hdrs, web
from multidict import CIMultiDict, MultiMapping

from llmortem.record.call import Call
from llmortem.record.masking import caller_name, credentials
from llmortem.record.options import MIB, Options
from llmortem.record.request import read_request
from llmortem.record.websocket import NotUpgradedError, relay_websocket, stop_unless_upgraded

BUFFER_BYTES = 64 * 1024
LONGEST_HEADER_BYTES = 64 * 1024
_LARGEST_PARSED_REQUEST_BYTES = 8 * MIB
_LARGEST_HELD_REQUEST_BYTES = 16 * 1024
_CONNECT_TIMEOUT_S = 10
# vLLM closes a connection after 5 idle seconds, and a request that is sent just then is lost.
_KEEP_ALIVE_S = 2
_REQUEST_ID = "X-Request-Id"
_INFERENCE_PATH = re.compile(r"/(?:(chat)/completions|(completions|responses|messages))/?$")
# What vLLM puts before X-Request-Id to make the answer's id. The Responses API ignores the header.
_ID_PREFIXES = {"chat": "chatcmpl-", "messages": "chatcmpl-", "completions": "cmpl-"}
_HOP_BY_HOP = (
    "Connection", "Keep-Alive", "Proxy-Authenticate", "Proxy-Authorization", "Proxy-Connection", "TE", "Trailer",
    "Transfer-Encoding", "Upgrade",
)  # fmt: skip


def upstream_session() -> aiohttp.ClientSession:
    """A client that adds nothing, remembers nothing, and lets an answer take as long as it takes."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_TIMEOUT_S),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=(hdrs.ACCEPT, hdrs.ACCEPT_ENCODING, hdrs.CONTENT_TYPE, hdrs.USER_AGENT),
        auto_decompress=False,
        middlewares=[stop_unless_upgraded],
        read_bufsize=BUFFER_BYTES,
        max_field_size=LONGEST_HEADER_BYTES,
    )


class _Relayed(web.StreamResponse):
    def __init__(self, answer: aiohttp.ClientResponse) -> None:
        super().__init__(status=answer.status, reason=answer.reason, headers=_end_to_end(answer.headers))
        self.absent_headers = [name for name in (hdrs.CONTENT_TYPE, hdrs.DATE, hdrs.SERVER) if name not in self.headers]


async def _remove_default_headers(_: web.Request, response: web.StreamResponse) -> None:
    for name in response.absent_headers if isinstance(response, _Relayed) else ():
        response.headers.popall(name, None)


class Proxy:
    def __init__(self, options: Options, session: aiohttp.ClientSession, record: Callable[[Call], None]) -> None:
        self._options, self._session, self._record = options, session, record
        self.in_flight = 0
        self.is_draining = self.is_stopping = False

    def application(self) -> web.Application:
        application = web.Application()
        application.router.add_route("*", r"/{path:[\s\S]*}", self._handle)
        application.on_response_prepare.append(_remove_default_headers)
        return application

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        call = self._new_call(request)
        self.in_flight += 1
        try:
            return await self._forward(request, call)
        except (asyncio.CancelledError, ConnectionError):
            if call:
                call.ending = "recorder_stopped" if self.is_stopping else "client_left"
            raise
        finally:
            self.in_flight -= 1
            if call:
                call.end()
                self._record(call)

    def _new_call(self, request: web.Request) -> Call | None:
        route = _INFERENCE_PATH.search(request.path) if request.method == hdrs.METH_POST else None
        if route is None:
            return None
        header = self._options.caller_header
        caller = caller_name(header, request.headers[header]) if header and header in request.headers else None
        # The query is left out, since some clients put their key there.
        url = str(self._options.upstream_url(request.rel_url.raw_path))
        return Call(route[1] or route[2], url, caller, credentials([*request.headers.items(), *request.query.items()]))

    async def _forward(self, request: web.Request, call: Call | None) -> web.StreamResponse:
        url = self._options.upstream_url(request.rel_url.raw_path, request.rel_url.raw_query_string)
        headers = _end_to_end(request.headers)
        for name in (hdrs.HOST, hdrs.EXPECT):
            headers.popall(name, None)
        try:
            if request.headers.get(hdrs.UPGRADE, "").lower() == "websocket":
                return await relay_websocket(request, self._session, url, headers)
            answer = await self._session.request(
                request.method, url, data=await self._body(request, call, headers), headers=headers,
                allow_redirects=False,
            )  # fmt: skip
        except NotUpgradedError as refusal:
            answer = refusal.answer
        except aiohttp.ClientError as error:
            failure = _note_failure(call, error)
            body = {"error": {"message": f"llmortem record: {failure}", "type": "bad_gateway", "code": 502}}
            return web.json_response(body, status=502)
        # Leaving this block early closes the upstream connection, which is what makes vLLM abort the request.
        async with answer:
            return await self._relay(request, answer, call)

    async def _body(
        self, request: web.Request, call: Call | None, headers: CIMultiDict[str]
    ) -> bytes | AsyncIterator[bytes] | None:
        """The body to send on. A call's is read first, up to a limit, because it decides the request's id."""
        pieces: list[bytes] = []
        if call:
            size = 0
            while size <= _LARGEST_PARSED_REQUEST_BYTES and (piece := await request.content.readany()):
                pieces.append(piece)
                size += len(piece)
            call.request = read_request(b"".join(pieces), keeps_prompts=self._options.keeps_prompts)
            # vLLM prefers the header to the body's `request_id`, so adding one would replace the client's id.
            # A body that was not parsed may hold one.
            id_ = headers.get(_REQUEST_ID) or call.request.fields.get("request_id")
            if not id_ and call.request.is_parsed:
                id_ = headers[_REQUEST_ID] = uuid.uuid4().hex
            if call.api in _ID_PREFIXES and isinstance(id_, str) and id_.isprintable():
                call.request_id = _ID_PREFIXES[call.api] + id_
            # This goes out in one packet with the headers, but stays in memory until the answer ends.
            if size <= _LARGEST_HELD_REQUEST_BYTES:
                return b"".join(pieces)
        return _sent_on(pieces, request.content) if request.body_exists else None

    async def _relay(
        self, request: web.Request, answer: aiohttp.ClientResponse, call: Call | None
    ) -> web.StreamResponse:
        response = _Relayed(answer)
        is_framed = hdrs.CONTENT_LENGTH in answer.headers or hdrs.TRANSFER_ENCODING in answer.headers
        ended_by = answer.connection.protocol if answer.connection and not is_framed else None
        if self.is_draining or request.version < aiohttp.HttpVersion11:
            response.force_close()
        if call:
            call.status, call.is_stream = answer.status, answer.content_type == "text/event-stream"
            call.encoding = answer.headers.get(hdrs.CONTENT_ENCODING, "").lower().removeprefix("identity")
        try:
            await response.prepare(request)
            while data := await _read(answer, call):
                # This waits while the client's buffer is full, and so the upstream's socket is not read either.
                await response.write(data)
            # aiohttp takes a reset for the proper end of an answer that ends with its connection.
            if ended_by is not None and isinstance(reset := ended_by.exception(), aiohttp.ClientOSError):
                _note_failure(call, reset)
                data = None
            if data is None and request.transport:
                # Closing without the last chunk tells the client that its answer is incomplete.
                request.transport.close()
        except ConnectionError:
            if call:
                call.ending = "client_left"
        return response


async def _sent_on(read_ahead: list[bytes], rest: aiohttp.StreamReader) -> AsyncIterator[bytes]:
    """Each piece is let go once it is sent, so that a long answer does not keep its prompt in memory."""
    while read_ahead:
        yield read_ahead.pop(0)
    async for piece in rest.iter_any():
        yield piece


async def _read(answer: aiohttp.ClientResponse, call: Call | None) -> bytes | None:
    """The bytes that have arrived: empty at the answer's end, and None if the upstream broke it off."""
    if call:
        call.wait_for_upstream()
    try:
        data = await answer.content.readany()
    except aiohttp.ClientError as error:
        _note_failure(call, error)
        return None
    if call:
        call.receive(data)
    return data


def _note_failure(call: Call | None, error: aiohttp.ClientError) -> str:
    """The error's own text is not used, since it may hold the request's URL and headers."""
    if isinstance(error, aiohttp.ClientSSLError):
        failure = "Cannot connect to the upstream: its TLS certificate or handshake was not accepted."
    elif isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
        failure = f"Cannot connect to the upstream ({type(error).__name__})."
    else:
        failure = f"Connection closed by the upstream before the answer was complete ({type(error).__name__})."
    if call:
        call.ending, call.failure = "upstream_failed", failure
    return failure


def _end_to_end(headers: MultiMapping[str]) -> CIMultiDict[str]:
    """The headers without those that describe one connection."""
    # aiohttp's client drops a repeated header unless its name is spelt the same each time.
    spellings: dict[str, str] = {}
    kept = CIMultiDict((spellings.setdefault(name.lower(), name), value) for name, value in headers.items())
    for name in (*_HOP_BY_HOP, *kept.get(hdrs.CONNECTION, "").split(",")):
        kept.popall(name.strip(), None)
    return kept
