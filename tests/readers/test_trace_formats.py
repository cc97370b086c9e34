"""What gateways, tracing tools and evaluation harnesses record.

The files in recorded/ are the same five calls to a local stand-in server, made with openai 3.76 and recorded by the
LiteLLM proxy 1.115, nginx, and the OpenTelemetry SDK 1.46 with each instrumentation. Only local paths were removed.
"""

import base64
import csv
import gzip
import io
import json
import tomllib
from datetime import datetime
from pathlib import Path

import pytest

from llmortem.settings import Settings
from tests.ingest.staging import Staging, staged
from tests.lakes import analyse
from tests.readers.samples import CREATED, REQUEST, chat, deltas, json_lines, lines, sse, stats

RECORDED = Path(__file__).parent / "recorded"
AT = datetime(2026, 3, 14, 9, 26, 53)
START, END = "2026-03-14T09:26:53.000Z", "2026-03-14T09:26:55.500Z"


@pytest.fixture(scope="module")
def rows_of(tmp_path_factory):
    """The staged requests of one of this module's samples. They are all read in one run, with no reject."""
    recorded = {path.name: path.read_bytes() for path in RECORDED.iterdir()}
    envoy_logs = {
        name: lines(line, line.replace("/v1/chat/completions", "/health")) for name, line in ENVOY_FORMS.items()
    }
    hidden = {name: json_lines(record) for name, record in UNKNOWN_TEXTS.items()}
    lake = Staging(tmp_path_factory.mktemp("formats")).read(recorded | envoy_logs | hidden | FORMS | DUMPS)
    assert lake.rows("rejects", "file", "reason") == []
    requests = lake.table("requests")
    return lambda name: requests.filter(file=name)


@pytest.mark.parametrize("convention", ["genai-events", "genai-messages", "openinference", "openllmetry"])
def test_a_console_exporter_gives_what_otlp_gives(rows_of, convention):
    console, otlp = (
        rows_of(f"{convention}-{form}.xz").select("request_id", "excerpt", "finish_reason", "error", "max_tokens")
        for form in ("console.txt", "otlp.jsonl")
    )
    assert console.height >= 5
    assert sorted(console.rows(), key=str) == sorted(otlp.rows(), key=str)


@pytest.mark.parametrize("name", sorted(path.name for path in RECORDED.glob("*.jsonl.xz")))
def test_five_real_calls_give_the_same_verdicts_whoever_recorded_them(tmp_path, name):
    ask = analyse(tmp_path, RECORDED / name)
    verdict = "if(symptom = 'timeout', symptom, cause)"
    rows = ask(f"select request_id, completion_tokens, tool_calls, {verdict}, model from requests order by started_at")
    assert rows == [
        ("chatcmpl-1", 3, 0, None, "org/m"),
        ("chatcmpl-2", 3, 0, "numerical_corruption", "org/m"),
        ("chatcmpl-3", 3, 1, None, "org/m"),
        (None, None, 0, "context_length_exceeded", "org/m"),
        (None, None, 0, "timeout", "org/m"),
    ]
    assert ask("select count(*) from rejects") == [(0,)]
    assert ask("select count(*) from requests as r where r::varchar like '%SECRET%'") == [(0,)]


@pytest.mark.parametrize("form", ["combined", "ingress", "timed", "json"])
def test_a_real_nginx_log_gives_its_requests_and_its_own_timeout(rows_of, form):
    rows = rows_of(f"nginx-{form}.log.xz")
    assert rows["http_status"].to_list() == [200, 200, 200, 400, 504]
    assert rows["gateway_timeout"].to_list() == [None] * 4 + ["nginx_proxy_read_timeout"]
    assert rows["gateway_timeout_s"][-1] == (None if form == "combined" else pytest.approx(1, abs=0.1))
    assert rows["address"].count() == (0 if form == "combined" else 5)


def envoy(status=200, flags="-", ms=2500, extra="", path="/v1/chat/completions", start=START, id_="1"):
    return (
        f'[{start}] "POST {path} HTTP/1.1" {status} {flags} {extra}154 900 {ms} 20 "10.0.35.28" "OpenAI/Python 2.1" '
        f'"{id_}" "llm" "10.0.0.7:8000"'
    )


ENVOY_JSON = {
    "start_time": START, "method": "POST", "x-envoy-origin-path": "/v1/chat/completions", "response_code": 504,
    "response_flags": "UT", "duration": "15000", "x-request-id": "1", "upstream_host": "10.0.0.7:8000",
}  # fmt: skip
TIMED_OUT = envoy(504, "UT", 15000)
ENVOY_FORMS = {
    "default": TIMED_OUT,
    "istio": envoy(504, "UT", 15000, 'response_timeout - "-" ') + " outbound|8000||llm - 10.96.0.1:80 - - default",
    "kubectl's prefix": f"[pod/gateway-0/envoy] {START} {TIMED_OUT}",
    "docker's envelope": json.dumps({"log": TIMED_OUT + "\n", "stream": "stdout", "time": START}),
    "json": json.dumps(ENVOY_JSON),
}


@pytest.mark.parametrize("form", ENVOY_FORMS)
def test_each_form_of_envoys_log_gives_the_same_request(rows_of, form):
    columns = ("written_at", "request_id", "address", "http_status", "gateway_timeout", "gateway_timeout_s")
    assert rows_of(form).select(columns).rows() == [(AT, "chatcmpl-1", "10.0.0.7:8000", 504, "envoy_route_timeout", 15)]


def test_a_gateways_timeout_is_named_with_its_length(tmp_path):
    cut = [envoy(200, "UT", 60001, start=f"2026-03-14T09:2{n}:00.000Z", id_=n) for n in range(3)]
    (tmp_path / "envoy.log").write_text(lines(envoy(), envoy(200, "DC", 900, id_="left"), *cut))
    ask = analyse(tmp_path / "lake", tmp_path / "envoy.log")
    ((cause, affected, advice),) = ask("select cause, affected_requests, next_step from incidents")
    assert (cause, affected) == ("client_timeout", 3)
    assert "route timeout" in advice
    assert "after 60 s" in advice


def test_a_gateways_lines_among_the_engines_are_requests_too(tmp_path):
    log = [f"vllm-1  | {stats()}", *(f"envoy-1 | {envoy(id_=n)}" for n in range(3))]
    (tmp_path / "compose.log").write_text(lines(*log))
    ask = analyse(tmp_path / "lake", tmp_path / "compose.log")
    assert ask("select recorded_by, min(started_at)::varchar, count(*) from requests group by all") == [
        ("envoy", "2026-03-14 09:26:53+00", 3)
    ]
    assert ask("select server from server_runs") == [("vllm-1",)]


def test_a_gateways_bare_400_takes_its_reason_from_the_servers_log(tmp_path):
    refusal = "ValueError: This model's maximum context length is 2048 tokens. However, you requested 3000 tokens."
    log = [stats(), f"ERROR 03-14 09:26:53 [serving_chat.py:1] {refusal}"]
    files = {"envoy.log": lines(envoy(400, ms=5)), "server.log": lines(*(f"{START} {line}" for line in log))}
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    ask = analyse(tmp_path / "lake", *(tmp_path / name for name in files))
    assert ask("select cause, affected_requests from incidents") == [("context_length_exceeded", 1)]


def span(**attributes):
    return {
        "name": "chat", "context": {"span_id": "0x1"}, "start_time": START, "end_time": END, "attributes": attributes,
    }  # fmt: skip


def har(content, **entry):
    request = {"method": "POST", "url": "http://llm/v1/chat/completions", "postData": {"text": json.dumps(REQUEST)}}
    call = {"startedDateTime": START, "time": 2500, "request": request, "response": {"status": 200, "content": content}}
    page = call | {"request": {"method": "GET", "url": "http://llm/"}}
    return json.dumps({"log": {"entries": [page, call | entry]}}, indent=1)


def sheet(row):
    writer = csv.DictWriter(text := io.StringIO(), list(row))
    writer.writeheader()
    writer.writerow({key: json.dumps(item) if isinstance(item, dict) else item for key, item in row.items()})
    return text.getvalue()


INDEXED = {
    "llm.request.type": "chat", "gen_ai.usage.completion_tokens": 3, "gen_ai.completion.0.content": "Paris.",
    "gen_ai.completion.0.finish_reason": "stop",
}  # fmt: skip
GENERATION = {
    "id": "g", "traceId": "t", "type": "GENERATION", "startTime": START, "endTime": END, "level": "DEFAULT",
    "output": {"role": "assistant", "content": "Paris."}, "usageDetails": {"input": 9, "output": 3},
}  # fmt: skip
BLOB_ROW = {
    "id": "g", "trace_id": "t", "type": "GENERATION", "start_time": "2026-03-14 09:26:53.000000",
    "end_time": "2026-03-14 09:26:55.500000", "output": "Paris.", "usage_details": {"output": 3},
}  # fmt: skip
SPEND_ROW = {
    "request_id": "chatcmpl-1", "call_type": "acompletion", "startTime": START, "endTime": END, "cache_hit": "False",
    "completion_tokens": 3, "response": chat(), "metadata": {"user_api_key_team_alias": "shop"},
}  # fmt: skip
PHOENIX = {"llm": {"token_count": {"completion": 3}, "output_messages": [{"message": GENERATION["output"]}]}}
PACKED = gzip.compress(json.dumps(chat()).encode())
CONSOLE = json.dumps(span(**INDEXED) | {"kind": "SpanKind.CLIENT"}, indent=4)
NODE_SPAN = f"""{{
  resource: {{ attributes: {{ 'service.name': 'shop' }} }},
  traceId: 'ab', parentSpanContext: undefined, name: 'chat m', id: 'cd',
  timestamp: {CREATED}000000, duration: 2500000,
  attributes: {INDEXED},
  status: {{ code: 0 }}
}}
"""
FORMS = {
    "indexed completions": json.dumps(span(**INDEXED)),
    "the Node console exporter": NODE_SPAN,
    "jaeger": json.dumps({"data": [{"spans": [{
        "spanID": "1", "operationName": "chat", "startTime": CREATED * 10**6, "duration": 2_500_000,
        "tags": [{"key": key, "value": value} for key, value in INDEXED.items()],
    }]}]}),
    "phoenix": json_lines(span(**PHOENIX) | {"span_kind": "LLM"}, span(**PHOENIX) | {"span_kind": "CHAIN"}),
    "langfuse's api": json.dumps({"data": [GENERATION | {"type": "SPAN"}, GENERATION], "meta": {}}),
    "langfuse's download": json.dumps({"trace": {"output": chat()}, "observations": [GENERATION]}, indent=2),
    "langfuse's blob export": json_lines(BLOB_ROW),
    "langfuse's csv": sheet(GENERATION),
    "litellm's spend log": json.dumps([SPEND_ROW, SPEND_ROW | {"cache_hit": "True"}]),
    "litellm's look-ups": json_lines(SPEND_ROW, SPEND_ROW | {"request_id": "b", "call_type": "aget_responses"}),
    "litellm's spend log as csv": sheet(SPEND_ROW),
    "a callback's arguments": json_lines({"model": "m", "standard_logging_object": SPEND_ROW}),
    "printed choices": json_lines({
        "started_at": START, "ended_at": END, "completion_tokens": 3,
        "response": {"choices": ["Choices(finish_reason='stop', message=Message(content='Paris.'))"]},
    }),
    "a printed response": json_lines(SPEND_ROW | {"response": f"ModelResponse(choices={chat()['choices']})"}),
    "spans among an application's log": f"INFO:app:asking\nINFO:httpx:HTTP Request\n{CONSOLE}\n",
    "langfuse's quoted text": json_lines(BLOB_ROW | {"output": '"Paris."'}),
    "har on one line": json.dumps(json.loads(har({"text": json.dumps(chat())}))),
    "har": har({"text": json.dumps(chat())}),
    "har of a stream": har({"text": ": ping\r\n\r\n" + sse(*deltas(), chat() | {"choices": []})}),
    "har in base64": har({"text": base64.b64encode(PACKED).decode(), "encoding": "base64"}),
    "polly's har": har({"text": json.dumps([PACKED[:9].hex(), PACKED[9:].hex()])}),
}  # fmt: skip


@pytest.mark.parametrize("form", FORMS)
def test_each_export_gives_the_same_request(rows_of, form):
    assert rows_of(form).select("written_at", "clock", "latency_s", "excerpt", "completion_tokens", "error").rows() == [
        (AT, "utc", 2.5, "Paris.", 3, None)
    ]


UNKNOWN_TEXTS = {
    "redacted": SPEND_ROW | {"response": chat("redacted-by-litellm")},
    "shortened": SPEND_ROW | {"response": chat('{"a": ... (litellm_truncated skipped 900 chars) ... 1}')},
    "not captured": span(**{"gen_ai.operation.name": "chat", "gen_ai.response.finish_reasons": ["stop"]}),
    "a cut attribute": span(**{"gen_ai.operation.name": "chat", "gen_ai.output.messages": '[{"role": "assistant", "p'}),
    "calls left out": span(**INDEXED | {"gen_ai.completion.0.finish_reason": "tool_calls"}),
    "a parsed answer": GENERATION | {"output": {"city": "Paris"}},
}


@pytest.mark.parametrize("case", UNKNOWN_TEXTS)
def test_text_that_a_tool_hid_is_unknown_and_not_empty(rows_of, case):
    assert rows_of(case)["content_chars"].to_list() == [None]


def test_litellm_gives_its_team_and_the_cached_tokens(tmp_path):
    response = chat() | {"usage": {"prompt_tokens": 9, "prompt_tokens_details": {"cached_tokens": 4}}}
    lake = staged(tmp_path, json_lines(SPEND_ROW | {"response": response, "end_user": "ann"}))
    assert lake.rows("requests", "caller", "cached_tokens", "completion_tokens") == [("shop", 4, 3)]


def test_a_generation_without_a_finish_reason_is_cut_off_if_it_used_its_limit(tmp_path):
    limited = GENERATION | {"modelParameters": {"max_tokens": 3}}
    (tmp_path / "a.jsonl").write_text(json_lines(limited, limited | {"id": "h", "output": "It is in"}))
    ask = analyse(tmp_path / "lake", tmp_path / "a.jsonl")
    assert ask("select excerpt, symptom from requests order by all") == [("It is in", "cut_off"), ("Paris.", None)]


def test_a_call_in_a_har_that_got_no_response_is_a_failure(tmp_path):
    lake = staged(tmp_path, har({}, response={"status": 0, "_error": "net::ERR_TIMED_OUT"}))
    assert lake.rows("requests", "http_status", "error") == [(None, "net::ERR_TIMED_OUT")]


SAMPLE = {"doc_id": 0, "arguments": {"gen_args_0": {"arg_0": "Q", "arg_1": {"until": []}}}, "resps": [["Paris."]]}
SCORED = {"doc_id": 1, "arguments": {"gen_args_0": {"arg_0": "Q", "arg_1": " A"}}, "resps": [[["-1.5", "False"]]]}
DUMPS = {
    "lm-eval": json_lines(SAMPLE, SCORED),
    "mt-bench": json_lines({"question_id": 1, "choices": [{"index": 0, "turns": ["Paris."]}]}),
    "beside the reference": json_lines({"question": "Q", "choices": ["a"], "answer": "a", "prediction": "Paris."}),
    "an array": json.dumps([{"instruction": "Q", "output": "Paris.", "generator": "m"}], indent=2),
    "keyed by number": json.dumps({"0": {"origin_prompt": "Q", "prediction": "Paris.", "gold": "x"}}, indent=2),
    "under any key": json.dumps({"score": 1, "details": [{"prompt": "Q", "responses": ["Paris."]}]}),
    "a conversation": json_lines({"uid": "1", "messages": [{"role": "assistant", "content": {"answer": "Paris."}}]}),
    "a sheet": sheet({"question": "Q", "model_output": "Paris."}),
}


@pytest.mark.parametrize("dump", DUMPS)
def test_an_evaluation_dump_gives_the_models_answer(rows_of, dump):
    assert rows_of(dump)["excerpt"].to_list() == ["Paris."]


def test_a_jobs_settings_are_no_evaluation(tmp_path):
    settings = json.dumps({"model": "m", "input": "a.jsonl", "output": "results/a"})
    assert staged(tmp_path, settings).rows("requests", "line") == []


ODD = {"when": START, "tookMs": 2500, "userText": "Q", "replyText": "Paris.", "tokens_out": 3}


@pytest.mark.parametrize("content", [json_lines(ODD, ODD), sheet(ODD)], ids=["json", "csv"])
def test_the_suggested_mapping_reads_the_file(tmp_path, content):
    lake = staged(tmp_path, content)
    (entry,) = lake.entries().values()
    lake.settings = Settings(**tomllib.loads(entry.reason.split("\n", 1)[1]))
    lake.run()
    assert set(lake.rows("requests", "written_at", "latency_s", "excerpt", "completion_tokens")) == {
        (AT, 2.5, "Paris.", 3)
    }


def test_a_file_is_read_again_when_its_mapping_changes(tmp_path):
    lake = staged(tmp_path, json_lines({"ts": START, "finish_reason": "stop", "said": "Paris.", "meant": "Oslo."}))
    assert lake.rows("requests", "excerpt") == [None]
    for key, text in (("said", "Paris."), ("meant", "Oslo.")):
        lake.settings = Settings(trace_mappings=[{"match": "*.txt", "fields": {"content": key}}])
        lake.run()
        assert lake.rows("requests", "excerpt") == [text]
    assert lake.run().changed == 0


def test_a_record_with_no_usable_field_is_a_reject(tmp_path):
    mappings = [{"match": "*", "fields": {"started_at": "when", "content": "misspelt"}}]
    lake = staged(tmp_path, json_lines(ODD), trace_mappings=mappings)
    assert lake.rows("requests", "line") == []
    assert "no answer, status, error" in lake.rows("rejects", "reason")[0]
