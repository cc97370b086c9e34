"""What is written for a call, and what `run` makes of it."""

import asyncio
import gzip
import hashlib
import json
import random
import tracemalloc

import pytest
from aiohttp import web

from llmortem.record.call import Body, Call
from llmortem.record.options import MIB
from llmortem.record.trace import trace_line
from tests.lakes import analyse
from tests.record.harness import (
    CHAT,
    QUESTION,
    answer,
    delta,
    open_stream,
    record_one,
    recorded,
    records,
    replying,
    run_async,
    sse,
    written,
)

PROMPT = QUESTION["messages"][0]["content"]
KEY = "token-abc123xyz"
BANGS = "!" * 200
RESPONSE = {"id": "resp_1", "object": "response", "model": "m", "status": "incomplete", "instructions": PROMPT}
OUTPUT = [{"type": "message", "content": [{"type": "output_text", "text": BANGS}]}]
MESSAGE = {"id": "chatcmpl-m", "type": "message", "model": "m", "usage": {"input_tokens": 9, "output_tokens": 200}}
COMPLETION = {"object": "text_completion", "model": "m"}
CORRUPTED = {
    ("chat", False): answer(BANGS, "length"),
    ("chat", True): [*(delta("!") for _ in BANGS), delta("", "length")],
    ("completions", False): COMPLETION | {"choices": [{"text": BANGS, "finish_reason": "length"}]},
    ("completions", True): [
        COMPLETION | {"choices": [{"text": BANGS}]},
        COMPLETION | {"choices": [{"text": "", "finish_reason": "length"}]},
    ],
    ("responses", False): RESPONSE | {"output": OUTPUT},
    ("responses", True): [
        {"type": "response.created", "response": RESPONSE | {"id": "resp_2", "status": "in_progress", "output": []}},
        {"type": "response.output_text.delta", "delta": BANGS},
        {"type": "response.incomplete", "response": RESPONSE | {"id": "resp_2", "output": OUTPUT}},
    ],
    ("messages", False): MESSAGE | {"content": [{"type": "text", "text": BANGS}], "stop_reason": "max_tokens"},
    ("messages", True): [
        {"type": "message_start", "message": MESSAGE | {"id": "chatcmpl-n", "content": []}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": BANGS}},
        {"type": "message_delta", "delta": {"stop_reason": "max_tokens"}, "usage": {"output_tokens": 200}},
        {"type": "message_stop"},
    ],
}


async def scripted(request):
    """Answers with what the request's body asks for."""
    script = (await request.json())["script"]
    return await replying(script["body"], script.get("status", 200))(request)


@run_async
async def test_all_four_apis_are_diagnosed_streamed_or_not(tmp_path):
    async with recorded(scripted, tmp_path / "in", caller_header="X-Team") as setup:
        for (api, is_stream), body in CORRUPTED.items():
            request = QUESTION | {"stream": is_stream, "max_tokens": 200, "script": {"body": body}}
            path = CHAT if api == "chat" else f"/v1/{api}"
            await (await setup.client.post(path, json=request, headers={"X-Team": "search"})).read()
    assert "Zebediah" not in written(tmp_path / "in")
    rows = analyse(tmp_path / "lake", tmp_path / "in")(
        "select api, is_stream, ttft_s is not null, caller, model, finish_reason, bang_run_chars, cause from requests"
    )
    assert sorted(rows) == [
        (api, is_stream, is_stream, "search", "m", "length", 200, "numerical_corruption")
        for api, is_stream in sorted(CORRUPTED)
    ]


@pytest.mark.parametrize(
    ("extra", "body", "status", "kept"),
    [
        ({"tools": [{"description": PROMPT}], "api_key": KEY, "stop": [PROMPT]}, answer(), 200, '"tools":[{}]'),
        ({"response_format": {"type": "json_schema", "json_schema": {"title": PROMPT}}}, answer(), 200, "json_schema"),
        ({"structured_outputs": {"regex": PROMPT}, "guided_choice": [PROMPT]}, answer(), 200, '{"regex":true}'),
        ({}, answer(prompt_text=PROMPT, prompt_logprobs=[{"decoded_token": "Zebediah"}]), 200, "Paris"),
        ({"echo": True}, COMPLETION | {"choices": [{"text": PROMPT, "finish_reason": "stop"}]}, 200, '"stop"'),
        ({}, {"detail": [{"msg": "Field required", "input": {"name": "Zebediah"}}]}, 422, "Field required"),
        ({}, {"error": {"message": "1 validation error: {'input': 'Zebediah'}"}}, 400, "1 validation error"),
        ({}, {"object": "error", "message": f"Cannot render {PROMPT!r}"}, 400, "Cannot render"),
        ({}, [delta("Hi"), {"error": {"message": f"Failed on {PROMPT}"}}], 200, "Failed on"),
        ({}, {"error": {"message": f"Incorrect API key provided: {KEY}"}}, 401, "Incorrect API key"),
    ],
)
@run_async
async def test_no_prompt_or_key_is_written(tmp_path, extra, body, status, kept):
    headers = {"Authorization": f"Bearer {KEY}"}
    record = await record_one(
        tmp_path, replying(body, status), QUESTION | extra, f"{CHAT}?key={KEY}", headers, caller_header="authorization"
    )
    text = written(tmp_path)
    assert ("Zebediah" in text, KEY in text, kept in text) == (False, False, True)
    assert record["caller"] == f"key-{hashlib.sha256(KEY.encode()).hexdigest()[:12]}"


@run_async
async def test_prompts_are_written_when_asked_and_keys_still_are_not(tmp_path):
    request = QUESTION | {"max_tokens": 5, "guided_json": {"type": "object"}}
    async with recorded(replying(answer()), tmp_path, keeps_prompts=True) as setup:
        await setup.client.post(CHAT, data=json.dumps(request | {"api_key": KEY}, indent=2))
    assert [record["request"] for record in records(tmp_path)] == [request]


@run_async
async def test_answers_that_strict_json_refuses_are_recorded_as_they_came(tmp_path):
    nan = answer("Half a pair: \ud83d")
    nan["choices"][0]["logprobs"] = {"content": [{"token": "Half", "logprob": float("nan")}]}

    async def compressed(request):
        return web.Response(body=gzip.compress(json.dumps(nan).encode()), headers={"Content-Encoding": "gzip"})

    async def html(request):
        return web.Response(text="<h1>Sign in</h1>")

    await record_one(tmp_path / "in", compressed)
    await record_one(tmp_path / "in", html)
    rows = analyse(tmp_path / "lake", tmp_path / "in")
    assert rows("select excerpt, has_nan_logprobs, error from requests order by started_at") == [
        ("Half a pair: \ufffd", True, None),
        (None, False, "The answer is not a JSON object."),
    ]


def test_an_endless_answer_is_held_in_bounded_memory_with_both_its_ends():
    body, noise = Body(), random.Random(1)
    body.add(b"start")
    for _ in range(200):
        body.add(noise.randbytes(64 * 1024))
    body.add(b"end")
    kept = b"".join(body.blocks())
    assert (kept[:5], kept[-3:], body.has_gap) == (b"start", b"end", True)
    assert body.held_bytes < 2.5 * MIB


@run_async
async def test_an_open_stream_does_not_hold_its_prompt(tmp_path):
    async def handler(request):
        while await request.content.readany():
            pass
        await (await open_stream(request)).write(sse(delta("Hi")))
        await asyncio.Future()

    body = json.dumps({"prompt": "word " * (MIB // 5)}).encode()
    async with recorded(handler, tmp_path, drain_s=0) as setup:
        tracemalloc.start()
        try:
            streams = [await setup.client.post(CHAT, data=body) for _ in range(10)]
            held = tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()
        assert [stream.status for stream in streams] == [200] * 10
    assert held < 3 * MIB


PROSE = "The quarter closed well, and the team shipped what it had planned to. Then came a review of costs. "
SAMPLED = {
    "healthy": answer(PROSE * 30),
    "healthy stream": [*(delta(f"{word} ") for word in (PROSE * 30).split()), delta("", "stop")],
    "healthy Chinese": answer("这个季度的收入增长了，团队按计划完成了 API 的工作。" * 40),
    "bangs inside": answer(PROSE * 9 + BANGS + PROSE * 9),
    "turn marker inside": answer(f"{PROSE * 9}<|im_end|>user {PROSE * 9}"),
    "role name inside": answer(f"{PROSE * 9}Done.assistant\n\n{PROSE * 9}"),
    "tool call inside": answer(f'{PROSE * 9}\n[TOOL_CALLS][{{"name": "f"}}]\n{PROSE * 9}'),
    "garbled inside": answer(PROSE * 9 + "wordĠword\ufffd " * 30 + PROSE * 9),
    "salad inside": answer(PROSE * 2 + "abвгאבبتdeαβдеכל" * 30 + PROSE * 2),
    "loop": answer(PROSE * 30, "length"),
    "empty": answer(""),
    "empty tail": [delta(PROSE), *(delta("") for _ in range(300)), delta("", "stop")],
}


@run_async
async def test_sampling_shortens_healthy_answers_and_changes_no_count_or_verdict(tmp_path):
    tables = []
    for sample in (1, 0):
        folder = tmp_path / str(sample)
        async with recorded(scripted, folder, sample=sample, caller_header="X-Case") as setup:
            for name, body in SAMPLED.items():
                request = QUESTION | {"stream": isinstance(body, list), "script": {"body": body}}
                await (await setup.client.post(CHAT, json=request, headers={"X-Case": name})).read()
        tables.append(
            analyse(tmp_path / f"lake-{sample}", folder)(
                "select caller, symptom, cause, features_version, content_chars, completion_tokens, finish_reason, "
                "is_stream, ttft_s is null, excerpt from requests order by caller"
            )
        )
    assert tables[0] == tables[1]
    assert len(tables[0]) == len(SAMPLED)
    shortened = [record for record in records(tmp_path / "0") if "omitted_chars" in record]
    assert [record["caller"] for record in shortened] == ["healthy", "healthy stream", "healthy Chinese"]
    assert max(len(json.dumps(record, ensure_ascii=False)) for record in shortened) < 900


def left_after(seconds, number, *, has_tokens):
    call = Call("chat", f"http://127.0.0.1:8000{CHAT}", None, [], request_id=f"chatcmpl-{number}", ending="client_left")
    if has_tokens:
        call.status, call.is_stream = 200, True
        call.receive(sse(delta("Once upon")))
    call.started_at, call.latency_s = 1_780_000_000 + number, seconds
    return trace_line(call, keeps_prompts=False, may_thin=False)


def test_clients_that_leave_at_one_age_have_a_deadline_and_those_at_scattered_ages_cancelled(tmp_path):
    servers = {
        "readers": ([1, 4, 9, 15, 22, 40], True, None),
        "editors": ([0.1, 0.4, 0.5, 0.7, 1.1, 1.6], False, None),
        "total-limit": ([30, 30.01, 30.02, 30, 30.01, 3], True, "client_timeout"),
        "short-limit": ([0.999, 1, 1.002, 1.001, 0.998, 1], False, "client_timeout"),
        "waiters": ([8, 20, 45, 60, 90, 120], False, "client_timeout"),
    }
    for offset, (name, (ages, has_tokens, _)) in enumerate(servers.items()):
        lines = [left_after(age, 100 * offset + n, has_tokens=has_tokens) for n, age in enumerate(ages)]
        (tmp_path / "in" / name).mkdir(parents=True)
        (tmp_path / "in" / name / "requests.jsonl").write_bytes(b"".join(lines))
    rows = analyse(tmp_path / "lake", tmp_path / "in")
    assert rows("select has_client_left, finish_reason, count(*) from requests group by all") == [(True, "abort", 30)]
    assert dict(rows("select server, cause from incidents")) == {
        name: cause for name, (_, _, cause) in servers.items() if cause
    }


@run_async
async def test_a_stream_under_another_content_type_is_still_a_stream(tmp_path):
    async def handler(request):
        return web.Response(body=sse(delta("Hi", "stop")), content_type="text/plain")

    record = await record_one(tmp_path, handler)
    assert (len(record["chunks"]), "error" in record) == (1, False)
