"""What a client and an upstream see with the recorder between them."""

import asyncio
import gzip
import hashlib
import io
import json
import socket
from datetime import datetime

import aiohttp
import pytest
from aiohttp import web
from yarl import URL

from llmortem.errors import LlmortemError
from llmortem.record.options import MIB, parse_upstream
from llmortem.record.server import recording
from tests.record.harness import (
    CHAT,
    QUESTION,
    answer,
    delta,
    open_stream,
    options,
    record_one,
    recorded,
    records,
    replying,
    run_async,
    sse,
    until,
    upstream,
)


async def send_raw(port, request):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(request)
    reply = await reader.read()
    writer.close()
    return reply


@pytest.mark.parametrize("target", [CHAT, "/a%2Fb//c/../d%0A?x=%20&x=2+3"])
@run_async
async def test_bytes_and_headers_pass_unchanged_both_ways(tmp_path, target):
    body = gzip.compress(json.dumps(answer()).encode())
    head = (
        "HTTP/1.1 307 Look Elsewhere\r\nLocation: /other\r\nSet-Cookie: a=1\r\nSet-Cookie: b=2\r\nX-Name: Zoë\r\n"
        f"Content-Encoding: gzip\r\nContent-Length: {len(body)}\r\n"
    ).encode()
    seen = []

    async def serve(reader, writer):
        seen.append(await reader.readuntil(b"{ }"))
        writer.write(head + b"Connection: close\r\n\r\n" + body)
        writer.close()

    headers = "Authorization: Bearer k\r\nX-Request-ID: mine\r\nX-Twice: 1\r\nX-Twice: 2\r\nContent-Length: 3\r\n"
    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        async with recording(options(address, tmp_path)) as recorder:
            request = f"POST {target} HTTP/1.1\r\nHost: recorder\r\n{headers}Connection: close\r\n\r\n{{ }}".encode()
            replies = [await send_raw(recorder.port, request) for _ in range(2)]
    assert replies == 2 * [head + b"Connection: close\r\n\r\n" + body]
    assert seen == 2 * [f"POST {target} HTTP/1.1\r\nHost: {address}\r\n{headers}\r\n{{ }}".encode()]


@pytest.mark.parametrize("target", ["http://{other}/x", "//{other}/x", "/@{other}/x"])
@run_async
async def test_a_request_that_names_another_server_still_goes_to_the_upstream(tmp_path, target):
    async with upstream(replying({"from": "other"})) as other, recorded(replying({"from": "ours"}), tmp_path) as setup:
        other = other.removeprefix("http://")
        request = f"GET {target.format(other=other)} HTTP/1.0\r\nHost: {other}\r\n\r\n"
        assert (await send_raw(setup.recorder.port, request.encode())).endswith(b'{"from": "ours"}')
    assert records(tmp_path) == []


@run_async
async def test_each_chunk_arrives_before_the_next_is_sent_and_keep_alives_are_not_timed(tmp_path):
    pieces, may_go_on = [b": ping\n\n", b"da", sse(delta("Hi"))[2:], sse(delta(".", "stop"))], asyncio.Semaphore(0)

    async def handler(request):
        response = await open_stream(request)
        for piece in pieces:
            await may_go_on.acquire()
            await response.write(piece)
        return response

    async with recorded(handler, tmp_path) as setup, setup.client.post(CHAT, json=QUESTION) as got:
        for piece in pieces:
            may_go_on.release()
            assert await got.content.readexactly(len(piece)) == piece
            await asyncio.sleep(0.2 if piece is pieces[0] else 0)
        assert await got.read() == b""
    (record,) = records(tmp_path)
    assert [chunk["choices"][0]["delta"]["content"] for chunk in record["chunks"]] == ["Hi", "."]
    first, started = (datetime.fromisoformat(record[name]) for name in ("first_chunk_at", "started_at"))
    assert (first - started).total_seconds() >= 0.19


@pytest.mark.parametrize(
    ("sent", "expected"),
    [
        (None, {"client_left": True}),
        ([], {"client_left": True, "status": 200}),
        ([delta("Hi")], {"client_left": True, "status": 200}),
        ([delta("Hi", "stop")], {"status": 200}),
    ],
)
@run_async
async def test_a_client_that_leaves_closes_the_upstream_request(tmp_path, sent, expected):
    has_arrived, is_closed = asyncio.Event(), asyncio.Event()

    async def handler(request):
        try:
            if sent is not None:
                await (await open_stream(request)).write(sse(*sent))
            has_arrived.set()
            await asyncio.Future()
        finally:
            is_closed.set()

    async with recorded(handler, tmp_path) as setup:
        reader, writer = await asyncio.open_connection("127.0.0.1", setup.recorder.port)
        writer.write(f"POST {CHAT} HTTP/1.1\r\nHost: r\r\nContent-Length: 2\r\n\r\n{{}}".encode())
        await has_arrived.wait()
        if sent is not None:
            await reader.readuntil(b"Hi" if sent else b"\r\n\r\n")
        writer.close()
        await is_closed.wait()
    (record,) = records(tmp_path)
    assert {key: record[key] for key in ("client_left", "status", "error") if key in record} == expected


@run_async
async def test_a_slow_reader_holds_back_its_own_stream_only(tmp_path):
    sent = 0

    async def handler(request):
        nonlocal sent
        if request.path != CHAT:
            return web.Response(text="fine")
        response = await open_stream(request)
        while sent < 200 * MIB:
            await response.write(b": " + b"x" * 65536 + b"\n")
            sent += 65536
        return response

    async with recorded(handler, tmp_path) as setup, setup.client.post(CHAT, json=QUESTION):
        before = -1
        while before < sent:
            before = sent
            for _ in range(20):
                assert await (await setup.client.get("/health")).text() == "fine"
        # What is left is in the kernel's socket buffers.
        assert 0 < sent < 50 * MIB


@run_async
async def test_an_answer_that_the_upstream_breaks_off_is_broken_for_the_client_too(tmp_path):
    has_read = asyncio.Event()

    async def handler(request):
        await (response := await open_stream(request)).write(sse(delta("Hi")))
        await has_read.wait()
        request.transport.close()
        return response

    async with recorded(handler, tmp_path) as setup, setup.client.post(CHAT, json=QUESTION) as got:
        await got.content.readline()
        has_read.set()
        with pytest.raises(aiohttp.ClientPayloadError):
            await got.read()
    (record,) = records(tmp_path)
    assert record["error"].startswith("Connection closed by the upstream")
    assert (len(record["chunks"]), "client_left" in record) == (1, False)


@run_async
async def test_what_the_upstream_sent_just_before_it_died_reaches_the_client(tmp_path):
    last_words = sse(delta("Hi"), {"error": {"message": "EngineCore encountered an issue."}})

    async def serve(reader, writer):
        await reader.readuntil(b"{}")
        head = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
        writer.write(head + b"%x\r\n%b\r\n" % (len(last_words), last_words))
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        async with recording(options(address, tmp_path)) as recorder:
            request = f"POST {CHAT} HTTP/1.1\r\nHost: r\r\nContent-Length: 2\r\n\r\n{{}}".encode()
            assert (await send_raw(recorder.port, request)).endswith(last_words + b"\r\n")
    assert records(tmp_path)[0]["chunks"][-1] == {"error": "EngineCore encountered an issue."}


@run_async
async def test_an_upstream_that_is_down_gives_502_and_a_record(tmp_path):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{not_listening.getsockname()[1]}"
        async with recording(options(address, tmp_path)) as recorder, aiohttp.ClientSession() as client:
            got = await client.post(f"http://127.0.0.1:{recorder.port}{CHAT}", json=QUESTION)
            assert (got.status, (await got.json())["error"]["code"]) == (502, 502)
    (record,) = records(tmp_path)
    assert record["error"].startswith("Cannot connect to the upstream")


@pytest.mark.parametrize(
    ("path", "header", "in_body", "sent", "recorded_id"),
    [
        (CHAT, None, None, "new", "chatcmpl-new"),
        ("/v1/completions", None, None, "new", "cmpl-new"),
        ("/v1/responses", None, None, "new", None),
        (CHAT, "mine", "other", "mine", "chatcmpl-mine"),
        (CHAT, None, "mine", None, "chatcmpl-mine"),
    ],
)
@run_async
async def test_a_request_gets_an_id_only_if_it_has_none(
    tmp_path, monkeypatch, path, header, in_body, sent, recorded_id
):
    monkeypatch.setattr("llmortem.record.proxy.uuid.uuid4", lambda: type("Id", (), {"hex": "new"}))
    seen = []

    async def handler(request):
        seen.append(request.headers.get("X-Request-Id"))
        return web.Response(status=500)

    headers = {"x-request-id": header} if header else {}
    record = await record_one(tmp_path, handler, QUESTION | {"request_id": in_body}, path, headers)
    assert (seen, record.get("request_id")) == ([sent], recorded_id)


@pytest.mark.parametrize("is_chunked", [False, True])
@run_async
async def test_a_body_past_the_parsed_size_arrives_whole(tmp_path, is_chunked):
    body = json.dumps({"prompt": "long " * 2 * MIB}).encode()

    async def handler(request):
        return web.json_response(answer(hashlib.sha1(await request.read()).hexdigest()))

    async with recorded(handler, tmp_path) as setup:
        got = await setup.client.post(CHAT, data=io.BytesIO(body), chunked=is_chunked or None, expect100=True)
        assert hashlib.sha1(body).hexdigest() in await got.text()
    assert records(tmp_path)[0]["status"] == 200


@run_async
async def test_a_websocket_is_relayed(tmp_path):
    async def handler(request):
        if "Authorization" not in request.headers:
            return web.Response(status=401)
        await (peer := web.WebSocketResponse(protocols=["realtime"])).prepare(request)
        await peer.send_bytes((await peer.receive_str()).upper().encode())
        await peer.close(code=4000, message=b"done")
        return peer

    async with recorded(handler, tmp_path) as setup:
        with pytest.raises(aiohttp.WSServerHandshakeError, match="401"):
            await setup.client.ws_connect("/v1/realtime")
        peer = await setup.client.ws_connect("/v1/realtime", protocols=["realtime"], headers={"Authorization": "k"})
        await peer.send_str("hello")
        assert (peer.protocol, await peer.receive_bytes()) == ("realtime", b"HELLO")
        closing = await peer.receive()
        assert (closing.data, closing.extra) == (4000, "done")


@run_async
async def test_a_request_that_outlasts_the_drain_is_not_blamed_on_its_client(tmp_path):
    arrivals = []

    async def handler(request):
        arrivals.append(request)
        await asyncio.Future()

    async with upstream(handler) as address, aiohttp.ClientSession() as client:
        async with recording(options(address, tmp_path, drain_s=0)) as recorder:
            call = asyncio.ensure_future(client.post(f"http://127.0.0.1:{recorder.port}{CHAT}", json=QUESTION))
            await until(lambda: arrivals)
        with pytest.raises(aiohttp.ClientError):
            await call
    (record,) = records(tmp_path)
    assert (record["error"], "client_left" in record) == ("The recorder was stopped before the answer ended.", False)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("localhost:8000", "http://localhost:8000/v1/models"),
        (" http://[::1]:8000/v1/ ", "http://[::1]:8000/v1/models"),
        ("https://llm.example/team/v1/chat/completions", "https://llm.example/team/v1/models"),
    ],
)
def test_an_upstream_is_read_as_people_type_it(tmp_path, typed, meant):
    assert options(typed, tmp_path).upstream_url("/v1/models") == URL(meant)


@pytest.mark.parametrize(
    "typed", ["8000", "ftp://host", "http://", "host:port", "http://me:hunter2@host", "h/?k=hunter2"]
)
def test_a_bad_upstream_is_refused_without_repeating_it(typed):
    with pytest.raises(LlmortemError, match="UPSTREAM") as refusal:
        parse_upstream(typed)
    assert "hunter2" not in str(refusal.value)


def test_the_recorder_does_not_forward_to_itself(tmp_path):
    with pytest.raises(LlmortemError, match="forward to itself"):
        options("localhost:8000", tmp_path, port=8000)
