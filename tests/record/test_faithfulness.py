"""What the recorder must pass on unchanged, and what it must not keep when it cannot be sure."""

import asyncio
import socket
import struct
from contextlib import asynccontextmanager

import aiohttp
import pytest
from aiohttp import web, web_protocol

from llmortem.record import server
from tests.record.harness import (
    CHAT,
    QUESTION,
    answer,
    options,
    record_one,
    recorded,
    records,
    replying,
    run_async,
    upstream,
    written,
)

UPGRADE = {
    "Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "dGhlIHNhbXBsZSBub25jZQ==",
}  # fmt: skip


@asynccontextmanager
async def noting_headers(output):
    seen = []

    async def handler(request):
        seen.append(request.headers)
        return await replying(answer())(request)

    async with recorded(handler, output) as setup:
        yield setup, seen


@pytest.mark.parametrize(
    "message",
    [
        "Invalid key Zebediah1",
        "403, message='Forbidden', url='https://bucket.example/scan.png?Signature=Zebediah'",
        "Only string content is supported, but got {'text': 'ask Zebediah'}",
        'Bad grammar: root ::= "Zebediah Quill"',
    ],
)
@run_async
async def test_an_error_is_written_without_what_it_repeats(tmp_path, message):
    handler = replying({"error": {"message": message}}, 400)
    record = await record_one(tmp_path, handler, {"prompt": "Hi"}, f"{CHAT}?api-key=Zebediah1")
    assert "Zebediah" not in written(tmp_path)
    assert record["error"].startswith(message[:11])


@pytest.mark.parametrize("body", [b'{"echo": "true"}', b'{"echo": true, "min_p": NaN}', b'\xef\xbb\xbf{"echo": true}'])
@run_async
async def test_an_answer_that_may_echo_its_prompt_is_written_without_text(tmp_path, body):
    async with recorded(replying(answer("Zebediah")), tmp_path, sample=0) as setup:
        assert "Zebediah" in await (await setup.client.post(CHAT, data=body)).text()
    assert "Zebediah" not in written(tmp_path)
    assert records(tmp_path)[0]["response"]["choices"][0]["finish_reason"] == "stop"


@pytest.mark.parametrize("status", [307, 401])
@run_async
async def test_a_websocket_that_is_redirected_or_refused_gets_the_upstreams_answer(tmp_path, status):
    async with upstream(replying({}, 404)) as other:

        async def handler(request):
            return web.Response(status=status, text="Not here", headers={"Location": other})

        async with recorded(handler, tmp_path) as setup:
            got = await setup.client.get("/v1/realtime", headers=UPGRADE, allow_redirects=False)
            assert (got.status, got.headers["Location"], await got.text()) == (status, other, "Not here")


@run_async
async def test_repeated_headers_are_passed_on(tmp_path, monkeypatch):
    monkeypatch.setattr(web_protocol, "HttpRequestParser", server._RequestParser)
    async with noting_headers(tmp_path) as (setup, seen):
        reader, writer = await asyncio.open_connection("127.0.0.1", setup.recorder.port)
        writer.write(
            b"GET / HTTP/1.1\r\nHost: x\r\nX-Team: a\r\nx-team: b\r\n" + b"Content-Type: a/b\r\n" * 2 + b"\r\n"
        )
        assert b" 200 " in await reader.readline()
        writer.close()
    assert (seen[0].getall("X-Team"), seen[0]["Content-Type"]) == (["a", "b"], "a/b")


@run_async
async def test_a_body_that_was_not_parsed_gets_no_id(tmp_path):
    async with noting_headers(tmp_path) as (setup, seen):
        await setup.client.post(CHAT, data=b'{"request_id": "mine", "min_p": NaN}')
        await setup.client.post(CHAT, json=QUESTION)
    assert ["X-Request-Id" in headers for headers in seen] == [False, True]


@run_async
async def test_a_reset_does_not_pass_for_the_end_of_an_answer(tmp_path):
    has_begun = asyncio.Event()

    async def reset(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\nHalf")
        await has_begun.wait()
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        writer.transport.abort()

    async with await asyncio.start_server(reset, "127.0.0.1", 0) as broken, aiohttp.ClientSession() as client:
        address = f"http://127.0.0.1:{broken.sockets[0].getsockname()[1]}"
        async with server.recording(options(address, tmp_path)) as recorder:
            got = await client.post(f"http://127.0.0.1:{recorder.port}{CHAT}", json=QUESTION)
            has_begun.set()
            with pytest.raises(aiohttp.ClientPayloadError):
                await got.read()
    assert "closed by the upstream" in records(tmp_path)[0]["error"]
