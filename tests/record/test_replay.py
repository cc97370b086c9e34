"""The capture in data/, replayed by a local server to the official OpenAI client through the recorder.

Its five minutes are played event by event, with the recorder's clock set to each event's time.
"""

import asyncio
import gzip
import json
import re
from datetime import datetime
from functools import partial

import openai
from aiohttp import web

from llmortem.record.proxy import upstream_session
from llmortem.record.scraper import Scraper
from tests.lakes import CAPTURE, analyse, command, query
from tests.record.harness import open_stream, options, recorded, run_async, sse, until


class Clock:
    now = 0.0

    def time(self):
        return self.now

    monotonic = time


class ReplayedCall:
    """Both sides of one captured request. Each step returns once the other side has seen it."""

    def __init__(self, number, captured):
        self.number, self.captured = number, captured
        self.received = []
        self.has_arrived, self.may_answer, self.may_end, self.has_ended = (asyncio.Event() for _ in range(4))

    async def serve(self, request):
        try:
            assert await request.json() == self.captured["request"]
            stream = await open_stream(request) if self.captured["request"]["stream"] else None
            self.has_arrived.set()
            if chunks := self.captured.get("chunks"):
                await self.may_answer.wait()
                await stream.write(sse(*chunks))
            await self.may_end.wait()
            if stream is None:
                return web.json_response(self.captured["response"])
            await stream.write(b"data: [DONE]\n\n")
            return stream
        finally:
            self.has_ended.set()

    async def ask(self, client):
        body = dict(self.captured["request"])
        usual = {name: body.pop(name) for name in ("model", "messages", "stream")}
        answer = await client.chat.completions.create(**usual, extra_body=body, extra_headers={"X-Call": self.number})
        if not usual["stream"]:
            self.received = answer.to_dict()
            return
        async with answer:
            async for chunk in answer:
                self.received.append(chunk.to_dict())

    async def start(self, client):
        self.task = asyncio.create_task(self.ask(client))
        await self.has_arrived.wait()

    async def first_chunk(self):
        self.may_answer.set()
        await until(lambda: len(self.received) == len(self.captured["chunks"]))

    async def end(self):
        if "error" in self.captured:
            self.task.cancel()
        else:
            self.may_end.set()
            await self.task
        await self.has_ended.wait()


async def replay(output, clock, **changes):
    with gzip.open(CAPTURE / "requests.jsonl.gz") as lines:
        calls = [ReplayedCall(str(number), json.loads(line)) for number, line in enumerate(lines)]
    _, *scrapes = re.split(r"(?m)^(\d{4}-\S+Z)\n", gzip.decompress((CAPTURE / "metrics.txt.gz").read_bytes()).decode())
    pages = iter(scrapes[1::2])

    async def server(request):
        if request.path == "/metrics":
            return web.Response(text=next(pages))
        return await calls[int(request.headers["X-Call"])].serve(request)

    async with (
        recorded(server, output, **changes) as setup,
        upstream_session() as session,
        openai.AsyncOpenAI(base_url=f"{setup.url}/v1", api_key="none", max_retries=0) as client,
    ):
        scraper = Scraper(options(setup.upstream, output), session, setup.recorder.writer.add_scrape)
        steps = [(at, partial(scraper.scrape, 60)) for at in scrapes[::2]]
        for call in calls:
            steps.append((call.captured["started_at"], partial(call.start, client)))
            steps += [(call.captured["first_chunk_at"], call.first_chunk)] if call.captured.get("chunks") else []
            steps.append((call.captured["ended_at"], call.end))
        for at, step in sorted(steps, key=lambda step: datetime.fromisoformat(step[0])):
            clock.now = datetime.fromisoformat(at).timestamp()
            await step()
    return calls


@run_async
async def test_the_openai_client_gets_the_capture_and_run_finds_its_incidents(tmp_path, monkeypatch):
    clock = Clock()
    monkeypatch.setattr("llmortem.record.call.time", clock)
    monkeypatch.setattr("llmortem.record.scraper.time", clock)
    calls = await replay(tmp_path / "recording", clock)
    assert [call.received for call in calls] == [
        call.captured.get("response") or call.captured.get("chunks", []) for call in calls
    ]
    result = command("run", tmp_path / "recording", "--lake", tmp_path / "lake", "--fail-on", "unread")
    assert result.returncode == 0, result.stderr
    original = analyse(tmp_path / "original", CAPTURE / "requests.jsonl.gz", CAPTURE / "metrics.txt.gz")
    incidents = "select cause, affected_requests from incidents order by cause"
    assert [cause for cause, _ in original(incidents)] == ["kv_cache_exhaustion", "numerical_corruption"]
    assert query(tmp_path / "lake", incidents) == original(incidents)
    causes = "select cause, count(*) from requests group by all order by all"
    assert query(tmp_path / "lake", causes) == original(causes)
