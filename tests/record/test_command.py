"""`llmortem record` as a process, and the signals that end it."""

import asyncio
import re
import signal
import socket
import sys
from contextlib import asynccontextmanager, suppress

import aiohttp
import psutil
import pytest
from aiohttp import web

from llmortem.errors import LlmortemError
from llmortem.record.server import recording
from tests.record.harness import (
    CHAT,
    QUESTION,
    answer,
    delta,
    open_stream,
    options,
    records,
    replying,
    run_async,
    sse,
    until,
    upstream,
    written,
)


@asynccontextmanager
async def command(handler, output):
    async with upstream(handler) as address:
        arguments = ["-m", "llmortem", "record", f"{address}/v1", "--port", "0", "--output", output, "--drain", "100"]
        process = await asyncio.create_subprocess_exec(sys.executable, *arguments, stderr=asyncio.subprocess.PIPE)
        try:
            while not (listening := re.search(r"Listening on (\S+)", (await process.stderr.readuntil()).decode())):
                pass
            async with aiohttp.ClientSession(listening[1]) as client:
                yield process, client
        finally:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()


def listeners(process):
    return [each.laddr for each in psutil.Process(process.pid).net_connections() if each.status == psutil.CONN_LISTEN]


@run_async
async def test_sigterm_lets_a_stream_finish_and_writes_it(tmp_path):
    may_finish = asyncio.Event()

    async def handler(request):
        if request.path == "/metrics":
            return web.Response(text="vllm:num_requests_running 1.0\n")
        await (response := await open_stream(request)).write(sse(delta("Hi")))
        await may_finish.wait()
        await response.write(sse(delta(".", "stop")))
        return response

    async with command(handler, tmp_path) as (process, client):
        (address,) = listeners(process)
        assert address.ip == "127.0.0.1"
        reader, writer = await asyncio.open_connection(*address)
        writer.write(b"GET / HTTP/1.1\r\nAuthorization: Bearer hunter2\0\r\n\r\n")
        assert b" 400 " in await reader.read()
        writer.close()
        got = await client.post(CHAT, json=QUESTION)
        process.send_signal(signal.SIGTERM)
        await until(lambda: not listeners(process))
        may_finish.set()
        assert await got.read() == sse(delta("Hi"), delta(".", "stop"))
        assert (await process.stderr.read()).decode().splitlines() == [
            "llmortem: Waiting up to 100 s for 1 request. Signal again to stop now.",
            "llmortem: Recorded 1 request, and dropped 0.",
        ]
        assert await process.wait() == 0
    assert [len(record["chunks"]) for record in records(tmp_path)] == [2]
    assert written(tmp_path, "metrics").count("vllm:num_requests_running") >= 2


@run_async
async def test_after_sigkill_the_files_are_whole(tmp_path):
    async with command(replying(answer()), tmp_path) as (process, client):
        while not any(path.stat().st_size for path in tmp_path.glob("requests-*")):
            await client.post(CHAT, json=QUESTION)
            await asyncio.sleep(0.02)
        process.kill()
    assert {record["response"]["choices"][0]["message"]["content"] for record in records(tmp_path)} == {"It is Paris."}


@run_async
async def test_a_port_in_use_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(LlmortemError, match="already in use"):
        async with (
            upstream(replying({})) as address,
            recording(options(address, tmp_path, port=taken.getsockname()[1])),
        ):
            pass
