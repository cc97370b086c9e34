"""A recorder between a client and an upstream, all in one event loop on 127.0.0.1."""

import asyncio
import functools
import gzip
import json
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import aiohttp
from aiohttp import web

from llmortem.record.options import MIB, Options, parse_upstream
from llmortem.record.server import Recording, recording

CHAT = "/v1/chat/completions"
QUESTION = {"model": "m", "messages": [{"role": "user", "content": "My patient Zebediah Quill has a rare illness"}]}
DEADLINE_S = 120


def run_async(test):
    @functools.wraps(test)
    def run(*arguments, **fixtures):
        asyncio.run(asyncio.wait_for(test(*arguments, **fixtures), DEADLINE_S))

    return run


def options(upstream, output, **changes):
    usual = {
        "host": "127.0.0.1", "port": 0, "caller_header": None, "keeps_prompts": False, "sample": 1,
        "max_bytes": 100 * MIB, "metrics_path": "/metrics", "scrape_interval_s": 0, "drain_s": 60,
    }  # fmt: skip
    return Options(parse_upstream(upstream), output, **usual | changes)


@asynccontextmanager
async def upstream(handler):
    """Yields the address of a server that gives every request to the handler."""
    application = web.Application(client_max_size=100 * MIB)
    application.router.add_route("*", r"/{path:[\s\S]*}", handler)
    runner = web.AppRunner(application, handler_cancellation=True, shutdown_timeout=0.1, auto_decompress=False)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


@dataclass
class Setup:
    client: aiohttp.ClientSession
    recorder: Recording
    upstream: str

    @property
    def url(self):
        return f"http://127.0.0.1:{self.recorder.port}"


@asynccontextmanager
async def recorded(handler, output, **changes):
    async with (
        upstream(handler) as address,
        recording(options(address, output, **changes)) as recorder,
        aiohttp.ClientSession(f"http://127.0.0.1:{recorder.port}", auto_decompress=False) as client,
    ):
        yield Setup(client, recorder, address)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


def written(output: Path, kind="requests"):
    return b"".join(gzip.decompress(path.read_bytes()) for path in sorted(output.glob(f"{kind}-*"))).decode()


def records(output):
    return [json.loads(line) for line in written(output).splitlines()]


def answer(content="It is Paris.", finish="stop", **more):
    choice = {"index": 0, "message": {"role": "assistant", "content": content}, "finish_reason": finish}
    usage = {"prompt_tokens": 9, "completion_tokens": max(len(content) // 4, 1)}
    return {"object": "chat.completion", "model": "m", "choices": [choice], "usage": usage} | more


def delta(content=None, finish=None, **more):
    choice = {"index": 0, "delta": {"content": content}, "finish_reason": finish}
    return {"object": "chat.completion.chunk", "model": "m", "choices": [choice]} | more


def sse(*events):
    return b"".join(b"data: %b\n\n" % json.dumps(event).encode() for event in events)


async def open_stream(request):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
    await response.prepare(request)
    return response


def replying(body, status=200):
    """A handler that always gives this JSON object, or this list of events as a stream."""

    async def handler(request):
        await request.read()
        if isinstance(body, list):
            return web.Response(body=sse(*body) + b"data: [DONE]\n\n", content_type="text/event-stream")
        return web.json_response(body, status=status)

    return handler


async def record_one(output, handler, body=QUESTION, path=CHAT, headers=None, **changes):
    async with (
        recorded(handler, output, **changes) as setup,
        setup.client.post(path, json=body, headers=headers) as got,
    ):
        await got.read()
    return records(output)[-1]
