"""Healthy data that looks like a fault, and advice that depends on what an answer shows."""

import json

import pytest

from llmortem.catalog import CAUSES, Run
from llmortem.catalog.model import Sign
from tests.ingest.staging import staged
from tests.lakes import analyse
from tests.readers.samples import API, CREATED, json_lines, lines
from tests.telemetry import Log

UNAVAILABLE = json.dumps({"object": "error", "message": "Not ready", "code": 503})
REFUSED = "curl: (7) Failed to connect to 10.0.0.7 port 8000"


@pytest.mark.parametrize(
    ("name", "content", "requests"),
    [
        ("1773480413.prom", UNAVAILABLE, 0),
        ("loop.log", lines(REFUSED, "  failed for http://10.0.0.7:8000/metrics", REFUSED), 0),
        ("answer.json", UNAVAILABLE, 1),
        ("session.txt", lines("$ curl llm/health", "$ curl llm/v1/completions", REFUSED), 1),
    ],
    ids=["name", "text", "answer", "session"],
)
def test_a_failed_fetch_of_samples_is_no_request(tmp_path, name, content, requests):
    assert staged(tmp_path, content, name).table("requests").height == requests


def test_a_logged_stream_is_raw_text_and_a_logged_response_is_parsed(tmp_path):
    def logged(message):
        return f"{API}INFO 03-14 09:26:53 [logger.py:1] {message}"

    output = r"output: '<think>Hm.</think>\nParis.', finish_reason: stop"
    (tmp_path / "server.log").write_text(
        lines(
            logged("vLLM API server version 0.15.0"),
            logged("non-default args: {'model': 'org/m', 'reasoning_parser': 'qwen3'}"),
            logged(f"Generated response chatcmpl-a (streaming complete): {output}"),
            logged(f"Generated response chatcmpl-b: {output}"),
        )
    )
    ask = analyse(tmp_path / "lake", tmp_path / "server.log")
    assert ask("select request_id, symptom from requests order by all") == [
        ("chatcmpl-a", None), ("chatcmpl-b", "reasoning_in_answer"),
    ]  # fmt: skip


@pytest.mark.parametrize(("full", "flagged"), [(20, 0), (5, 5)])
def test_spans_that_all_reach_their_limit_are_a_benchmark(tmp_path, full, flagged):
    def span(n):
        values = {"request.id": f"cmpl-{n}", "request.max_tokens": 90, "usage.completion_tokens": 90 - (n >= full)}
        attributes = {f"gen_ai.{key}": value for key, value in values.items()}
        times = {"start_time": CREATED + n, "end_time": CREATED + n + 1}
        return {"name": "llm_request", "span_id": str(n), "attributes": attributes, **times}

    (tmp_path / "spans.jsonl").write_text(json_lines(*map(span, range(20))))
    assert analyse(tmp_path / "lake", tmp_path / "spans.jsonl")("select count(*), count(symptom) from requests") == [
        (20, flagged)
    ]


def test_a_call_as_text_names_the_parser_that_reads_it(tmp_path):
    call = r"<tool_call>\n<function=f>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>"
    printed = f"Choice(finish_reason='stop', index=0, message=ChatCompletionMessage(content='{call}'))"
    (style,) = staged(tmp_path, printed).rows("requests", "tool_markup_style")

    def advice(parser):
        run = Run({"engine": "vllm", "tool_call_parser": parser})
        return CAUSES["tool_parser_failure"].next_step(
            run, [Sign("tool_parser_failure.tool_call_as_text", {"style": style})]
        )

    assert "--tool-call-parser (now hermes) to qwen3_coder" in advice("hermes")
    assert "upgrade" in advice("qwen3_xml")


@pytest.mark.parametrize(("stopped_at", "causes"), [(460, []), (900, [("engine_stall",)])])
def test_a_log_that_ends_within_another_long_prefill_shows_no_stall(tmp_path, stopped_at, causes):
    prefill = {"running": 1, "generated": 0, "prompt": 0}
    log = Log().launch().stats(10, 100, running=1).stats(100, 110, **prefill)
    log.stats(290, 300, running=1, generated=1, prompt=19_000).stats(300, 310, **prefill)
    log.bare(stopped_at, "INFO:     Shutting down")
    assert analyse(tmp_path / "lake", log.save(tmp_path / "server.log"))("select cause from incidents") == causes


def test_readings_that_catch_bursts_of_short_requests_show_no_starved_decoding(tmp_path):
    def in_burst(at):
        return at in (300, 320, 340)

    log = (
        Log()
        .launch()
        .stats(
            10,
            500,
            running=lambda at: 9 if in_burst(at) else 1,
            generated=lambda at: 15 if in_burst(at) else 40,
            prompt=lambda at: 4000 if in_burst(at) else 800,
        )
    )
    assert analyse(tmp_path / "lake", log.save(tmp_path / "server.log"))("select cause from incidents") == []
