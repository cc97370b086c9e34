"""Every ready-made query, on a lake small enough to work the answers out by eye."""

import json

import pytest

from llmortem.cli.sql import sql
from llmortem.cli.sql_library import ready_queries
from tests.report.commands import invoke
from tests.report.lakes import at, incident, make_lake, request, run

LOOP = {"cause": "repetition_loop", "symptom": "loop", "finish_reason": "length", "is_structured": True}
USUAL = {"caller": "app", "finish_reason": "stop", "max_tokens": 256, "is_structured": False, "prompt_tokens": 100}
REQUESTS = [
    request(at(minutes=minute), server, request_id=f"r{minute}", **USUAL | changes)
    for minute, server, changes in [
        (10, "a", {"peak_kv_usage_ratio": 0.25}),
        (20, "a", LOOP | {"peak_kv_usage_ratio": 1.0, "prompt_tokens": 5000, "fsm_failures": 2, "caller": "batch"}),
        (30, "a", {"peak_kv_usage_ratio": 0.93, "latency_s": 40, "queue_s": 35, "prefill_s": 1, "decode_s": 4}),
        (70, "a", {"latency_s": 9, "queue_s": 1, "prefill_s": 1, "decode_s": 1}),
        (80, "b", {"cause": "engine_bug", "http_status": 500, "finish_reason": None, "latency_s": 8}),
    ]
]
FSM = {"kind": "fsm_failure", "token_id": 0}
LOGS = [
    {"server": "a", "logged_at": at(minutes=minute), "level": level, "message": message} | more
    for minute, level, message, more in [
        (1, "ERROR", "Rejected 0 for chatcmpl-0a1b2c3d4e5f60718", FSM | {"request_id": "x"}),
        (2, "ERROR", "Rejected 0 for chatcmpl-ffee2c3d4e5f60799", FSM | {"request_id": "y", "repeats": 3}),
        (3, "ERROR", "Traceback:\n  File a.py\nValueError: 12.5 GiB\n", {}),
        (4, "INFO", "All is well", {}),
        (0, "INFO", "Model loading took 15.0 GiB and 12.5 seconds", {}),
        (0, "INFO", "Graph capturing finished in 20 secs, took 0.5 GiB", {}),
    ]
]  # fmt: skip
SAMPLES = [
    {"server": "a", "sampled_at": at(minutes=minute), "meaning": meaning, "labels": labels, "value": value}
    for meaning, labels, values in [
        ("time_to_first_token_seconds_bucket", '{"le": "1.0"}', (100, 110, 120)),
        ("time_to_first_token_seconds_bucket", '{"le": "3.0"}', (100, 120, 140)),
        ("time_to_first_token_seconds_bucket", '{"le": "+Inf"}', (100, 120, 140)),
    ]
    for minute, value in enumerate(values, 1)
]
SIGNALS = [
    {"server": "a", "started_at": at(minutes=minute), "prefix_queries": queries, "prefix_hits": hits}
    for minute, queries, hits in [(2, 300, 90), (3, 100, 10)]
]
TIMELINE = [
    {"server": "a", "started_at": at(seconds=s), "waiting": n, "preemptions": 1}
    for s, n in [(0, 2), (60, 9), (70, 4), (680, 0)]
]

# A query with its parameters, the columns to look at, and their rows.
ANSWERS = {
    "busiest_minutes limit=2": ("peak_waiting preemptions", [(9, 2), (2, 1)]),
    "data_gaps": ("since gap_s", [(at(seconds=80).isoformat(), 600)]),
    "failure_rate_by_hour": ("requests failed top_cause", [(3, 1, "repetition_loop"), (2, 1, "engine_bug")]),
    "failure_rate_by_hour server=b": ("requests failure_rate", [(1, 1)]),
    "failure_rate_by_hour since=2026-12-14T00:20:00 until=2026-12-14T02:10:00+01:00": ("requests", [(2,)]),
    "failure_rate_by_kv": ("kv_from_percent requests failure_rate", [(20, 1, 0), (90, 2, 0.5)]),
    "failure_rate_by_prompt_length": ("from_tokens to_tokens failure_rate", [(64, 127, 0.25), (4096, 8191, 1)]),
    "failures_by_caller": ("caller failed prompt_tokens", [("app", 1, 400), ("batch", 1, 5000)]),
    "hidden_failures": ("cause requests latest_request_id", [("repetition_loop", 1, "r20")]),
    "latency_by_server": ("server requests latency_p50_s latency_p95_s", [("a", 3, 9, 40)]),
    "latency_by_version": ("version requests failed latency_p95_s", [("0.11.2", 4, 1, 40)]),
    "noisiest_errors": ("pattern records", [("Rejected N for chatcmpl-N", 4), ("ValueError: N GiB", 1)]),
    "prefix_cache_hit_rate": ("queried hit_rate", [(400, 0.25)]),
    "startup_by_phase until=2026-12-14T01:00": ("total_s weights_s graphs_s other_s", [(60, 12.5, 20, 27.5)]),
    "time_to_recover": ("cause incidents longest_s", [("gpu_oom", 1, 300)]),
    "rejected_tokens": ("token_id rejections requests", [(0, 4, 2)]),
    "restarts": ("server end_reason down_s", [("a", "crash", 300)]),
    "slowest_requests limit=3": ("latency_s mostly", [(40, "queue"), (9, "outside the engine"), (8, "decode")]),
    "structured_output_failures": ("is_structured failure_rate with_fsm_failure", [(False, 0.25, 0), (True, 1, 1)]),
    "traffic_by_caller": ("caller requests request_share", [("app", 4, 0.8), ("batch", 1, 0.2)]),
    "truncation_by_limit": ("max_tokens requests cut_rate", [(256, 4, 0.25)]),
    "ttft_from_metrics": ("p50_s p95_s", [(1, 2.8)]),
}  # fmt: skip


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    runs = [run(at(), at(hours=1), "crash"), run(at(minutes=64), at(hours=2))]
    crash = incident("i", "gpu_oom", at(hours=1), at(hours=1))
    tables = {"requests": REQUESTS, "log_events": LOGS, "metric_samples": SAMPLES, "timeline": TIMELINE}
    return make_lake(tmp_path_factory.mktemp("lake"), server_runs=runs, signals=SIGNALS, incidents=[crash], **tables)


@pytest.mark.parametrize("call", ANSWERS)
def test_the_answer(lake, call):
    name, *parameters = call.split()
    result = invoke(sql, name, "--lake", lake.root, "--format", "json", *(f"--param={pair}" for pair in parameters))
    columns, expected = ANSWERS[call]
    rows = [tuple(row[column] for column in columns.split()) for row in json.loads(result.stdout)]
    assert rows == [pytest.approx(row) for row in expected]


def test_every_query_has_an_answer_here():
    assert {call.split()[0] for call in ANSWERS} == set(ready_queries())
