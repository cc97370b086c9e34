"""Relays a WebSocket, such as vLLM's /v1/realtime. Nothing of it is recorded."""

import asyncio
from http import HTTPStatus

import aiohttp
from aiohttp import WSCloseCode, WSMsgType, hdrs, web
from multidict import CIMultiDict
from yarl import URL

from llmortem.record.options import MIB

Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse
# What uvicorn, which serves vLLM, accepts.
_LARGEST_MESSAGE_BYTES = 16 * MIB


class NotUpgradedError(Exception):
    """The upstream gave an ordinary answer, which the client must get as it is."""

    def __init__(self, answer: aiohttp.ClientResponse) -> None:
        self.answer = answer


async def stop_unless_upgraded(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """A client middleware. Without it `ws_connect` follows redirects, with the client's keys, and drops a refusal."""
    answer = await send(request)
    if hdrs.UPGRADE in request.headers and answer.status != HTTPStatus.SWITCHING_PROTOCOLS:
        raise NotUpgradedError(answer)
    return answer


async def relay_websocket(
    request: web.Request, session: aiohttp.ClientSession, url: URL, headers: CIMultiDict[str]
) -> web.StreamResponse:
    offered = [name.strip() for name in headers.get(hdrs.SEC_WEBSOCKET_PROTOCOL, "").split(",") if name.strip()]
    passed_on = [(name, value) for name, value in headers.items() if not name.lower().startswith("sec-websocket-")]
    upstream = await session.ws_connect(url, headers=passed_on, protocols=offered, max_msg_size=_LARGEST_MESSAGE_BYTES)
    async with upstream:
        chosen = [upstream.protocol] if upstream.protocol else []
        client = web.WebSocketResponse(protocols=chosen, max_msg_size=_LARGEST_MESSAGE_BYTES, compress=False)
        await client.prepare(request)
        await asyncio.gather(_copy(client, upstream), _copy(upstream, client), return_exceptions=True)
    return client


async def _copy(source: Socket, target: Socket) -> None:
    code: int = WSCloseCode.GOING_AWAY
    reason = ""
    try:
        while (message := await source.receive()).type in (WSMsgType.TEXT, WSMsgType.BINARY):
            await (target.send_str if message.type is WSMsgType.TEXT else target.send_bytes)(message.data)
        if message.type is WSMsgType.CLOSE:
            code, reason = message.data or WSCloseCode.OK, message.extra or ""
    finally:
        await target.close(code=code, message=reason.encode())
