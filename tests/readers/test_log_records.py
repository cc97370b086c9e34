"""Kinds, fields, grouping and times of log records."""

import json
from datetime import datetime

import pytest

from tests.ingest.staging import staged
from tests.readers.samples import ACCESS, API, CORE, CRASH, DEATH, FSM, TRACEBACK, lines, stats

INFO, ERROR = "INFO 03-14 09:26:53 [x.py:1] ", "ERROR 03-14 09:26:53 [x.py:1] "
SGLANG, TRT = "[2026-03-14 09:26:53 DP1 TP0] ", "[03/14/2026-09:26:53] [TRT-LLM] [RANK 0] [I] "
RATES = "Avg prompt throughput: 812.4 tokens/s, Avg generation throughput: 95.1 tokens/s"
RECORDS = [
    (stats(), "stats", {"running": 26, "waiting": 147, "kv_usage_ratio": 0.969, "prompt_tokens_per_s": 812.4}),
    (
        f"INFO 03-14 09:26:53 metrics.py:467] {RATES}, Running: 12 reqs, Swapped: 0 reqs, Pending: 3 reqs, "
        "GPU KV cache usage: 71.2%, CPU KV cache usage: 5.0%.",
        "stats", {"running": 12, "waiting": 3, "kv_usage_ratio": 0.712, "logger": "metrics.py"},
    ),
    (
        f"{INFO}Engine 003: {RATES}, Running: 4 reqs, Waiting: 7 reqs, Deferred: 2 reqs, Preemptions: 9, "
        "CPU KV cache usage: 97.0%, Corrupted: 3 reqs",
        "stats", {"engine_index": 3, "waiting": 7, "preemptions": 9, "corrupted_requests": 3, "kv_usage_ratio": 0.97},
    ),
    (f"{INFO}4 Engines Aggregated: {RATES}, Running: 40 reqs, Waiting: 0 reqs", "stats", {"running": 40}),
    (f"{INFO}Engine 000: Iteration(7): 3 context requests, GPU KV cache usage: 9.0%", "other", {"running": None}),
    (
        f"{SGLANG}Decode batch, #running-req: 14, full token usage: 0.43, mamba usage: 0.91, "
        "gen throughput (token/s): 951.20, #queue-req: 3",
        "stats", {"engine_index": 1, "running": 14, "waiting": 3, "kv_usage_ratio": 0.91, "clock": "local"},
    ),
    (
        f"{TRT}iter = 812, global_rank = 0, num_scheduled_requests = 8, kv_cache_util = 0.125",
        "stats", {"running": 8, "waiting": None, "kv_usage_ratio": 0.125, "level": "INFO", "logger": "TRT-LLM"},
    ),
    (ACCESS, "access", {"http_status": 200, "is_inference": True, "is_time_borrowed": True}),
    ('INFO:     ::1:5 - "GET /health HTTP/1.1" 503 No', "access", {"http_status": 503, "is_inference": False}),
    (FSM, "fsm_failure", {"request_id": "chatcmpl-ab12", "token_id": 0}),
    (
        f"{ERROR}Unexpected: grammar rejected tokens [198, 271] for request 1_cmpl-job7-0-9f3e11aa. "
        "Terminating request.",
        "fsm_failure", {"request_id": "cmpl-job7", "token_id": 271},
    ),
    (f"{SGLANG}Grammar accept_token failed for req ab12 with token 5: no", "fsm_failure", {"token_id": 5}),
    (
        f"{INFO}Received request cmpl-a-0: prompt: 'say max_tokens=1', params: SamplingParams(n=1, temperature=0.5, "
        "ignore_eos=True, max_tokens=99, guided_decoding=GuidedDecodingParams(json='{}'))",
        "request_received",
        {"request_id": "cmpl-a", "max_tokens": 99, "temperature": 0.5, "is_structured": True, "ignores_eos": True},
    ),
    (f"{INFO}Added request resp_ab12_0-9f3e11aa.", "request_added", {"request_id": "resp_ab12"}),
    (f"{INFO}Request chatcmpl-job-9f3e11aa aborted.", "request_aborted", {"request_id": "chatcmpl-job-9f3e11aa"}),
    (f"{INFO}Request chatcmpl-a failed (engine dead).", "request_failed", {"finish_reason": "error"}),
    (f"{INFO}non-default args: {{'max_num_seqs': 4}}", "args", {}),
    (f"{INFO}Initializing a V1 LLM engine (v0.15.0) with config: model='org/m'", "config", {}),
    (f"{ERROR}Dumping input data for V1 LLM engine (v0.15.0) with config: model='org/m'", "error", {}),
    (f"{INFO}[shutdown] EngineCore: trigger received signal=SIGTERM", "shutdown", {}),
    (f"{ERROR}Worker proc VllmWorker-1 died unexpectedly, shutting down executor.", "engine_death", {}),
    (f"{SGLANG}KV cache pool is full. Retract requests. #retracted_reqs: 2", "preemption", {}),
    ("[rank1]:[E314 09:26:53.1 ProcessGroupNCCL.cpp:616] Watchdog caught collective operation timeout", "error", {}),
    ("run.sh: line 4:  4711 Killed                  vllm serve org/m", "error", {}),
    ("[81234.5] NVRM: Xid (PCI:0000:3b:00): 79, pid=97, GPU has fallen off the bus.", "host", {}),
    ("[Sat Mar 14 09:26:53 2026] Out of memory: Killed process 97 (VLLM::EngineCor)", "host", {"clock": "local"}),
    ("Mar 14 09:26:53 gpu1 kernel: Memory cgroup out of memory: Killed process 97 (python3)", "host", {}),
    ("5m          Warning   OOMKilling   node/gpu1   Memory cgroup out of memory", "host", {}),
    ("serving   5m (x3 over 9m)   Warning   BackOff   Pod/llm-0   Back-off restarting failed container", "host", {}),
    ("llm-0   0/1     OOMKilled   3 (20s ago)   9m", "host", {}),
]  # fmt: skip


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    log = lines(*(line for text, _, _ in RECORDS for line in (stats(), text)))
    return {row["line"]: row for row in staged(tmp_path_factory.mktemp("log"), log).table("logs").to_dicts()}


@pytest.mark.parametrize("index", range(len(RECORDS)), ids=[f"{n}-{kind}" for n, (_, kind, _) in enumerate(RECORDS)])
def test_a_record_gives_its_kind_and_fields(records, index):
    _, kind, fields = RECORDS[index]
    assert {name: records[2 * index + 2][name] for name in ("kind", *fields)} == {"kind": kind, **fields}


CHAINED = [*TRACEBACK, "", "During handling of the above exception, another exception occurred:", "", *TRACEBACK]
NCCL = [*TRACEBACK, "ncclUnhandledCudaError: Call failed.", "Last error:", "Socket closed"]
WARNING = f"{API}WARNING 03-14 09:26:53 [x.py:1] Ignoring a flag."
GROUPS = {
    "interleaved processes": (
        [line for text in DEATH for line in (CORE + ERROR + text, API + ERROR + text)], [DEATH, DEATH],
    ),
    "two errors under one header": ([ERROR + text for text in DEATH * 2], [DEATH, DEATH]),
    "chained": ([ERROR + text for text in ["Failed.", *CHAINED]], [["Failed.", *CHAINED]]),
    "uvicorn": (["ERROR:    Exception in ASGI application", *CHAINED], [["Exception in ASGI application", *CHAINED]]),
    "bare after a warning": ([WARNING, *(API + text for text in TRACEBACK)], [["Ignoring a flag."], TRACEBACK]),
    "bare after sglang's stats": (
        [f"{SGLANG}Decode batch, #running-req: 1", *TRACEBACK], [["Decode batch, #running-req: 1"], TRACEBACK],
    ),
    "ranks": ([f"[rank{rank}]: {text}" for text in CHAINED for rank in (0, 1)], [CHAINED, CHAINED]),
    "slurm tasks": ([f"{task}: {text}" for text in TRACEBACK for task in (0, 1)], [TRACEBACK, TRACEBACK]),
    "nccl's further lines": ([*NCCL, "Goodbye"], [NCCL, ["Goodbye"]]),
    "cut at both ends": (CRASH[2:] + CRASH[:3], [DEATH[2:], DEATH[:3]]),
}  # fmt: skip


@pytest.mark.parametrize("case", GROUPS)
def test_a_traceback_is_one_record(tmp_path, case):
    log, expected = GROUPS[case]
    assert staged(tmp_path, lines(*log)).rows("logs", "message") == ["\n".join(record) for record in expected]


def test_a_record_after_a_progress_bar_is_found_on_its_line(tmp_path):
    bar = "Capturing graphs:  50%|█████     | 1/2 [00:01<00:01,  1.00it/s]"
    lake = staged(tmp_path, lines(stats(), f"\r{bar}\r{bar}{stats(waiting=2)}", f"{bar}\r{stats(waiting=3)}"))
    assert lake.rows("logs", "line", "waiting") == [(1, 147), (2, 2), (3, 3)]


@pytest.mark.parametrize(
    "quoting",
    [
        INFO + "Received request a: prompt: {!r}, params: SamplingParams(n=1)",
        INFO + "Generated response a: output: {!r}, finish_reason: stop",
        SGLANG + "Receive: obj=GenerateReqInput(rid='a', text={!r})",
        "Prompt: {!r}, Generated text: 'Fine.'",
    ],
)
def test_quoted_errors_are_not_errors(tmp_path, quoting):
    quoted = [FSM, stats(), "\n".join(CRASH), f"1.0it/s]{CRASH[0]}", "Assertion `x` failed", "a: line 4: 7 Killed"]
    lake = staged(tmp_path, lines(stats(), *map(quoting.format, quoted)))
    kinds = lake.rows("logs", "kind")[1:]
    assert len(kinds) == len(quoted)
    assert set(kinds) <= {"request_received", "response", "other"}


def test_logged_outputs_become_requests(tmp_path):
    log = lines(
        INFO + 'Generated response chatcmpl-a: output: "It\'s\\nfine.", output_token_ids: [9], finish_reason: stop',
        INFO + "Generated response chatcmpl-b (streaming delta): output: '!', finish_reason: length",
        INFO + f"Generated response chatcmpl-b (streaming complete): "
        f"output: '{'!' * 30}', finish_reason: streaming_complete",
        SGLANG + "Finish: obj=Req(rid='c'), out={'text': 'Hi', 'meta_info': {'finish_reason': {'type': 'length'}}}",
    )
    assert staged(tmp_path, log).rows("requests", "request_id", "finish_reason", "excerpt", "run_chars") == [
        ("chatcmpl-a", "stop", "It's\nfine.", None),
        ("chatcmpl-b", None, "!" * 30, 30),
        ("c", "length", "Hi", None),
    ]


def test_kubectl_describe_gives_the_pod_and_the_time_of_its_death(tmp_path):
    text = lines(
        "Name:             llm-0", "Namespace:        serving", "Containers:", "  vllm:", "    Last State:  Terminated",
        "      Reason:       OOMKilled", "      Finished:     Sat, 14 Mar 2026 10:26:53 +0100", "Events:",
        "  Type     Reason   Age  From     Message", "  Warning  BackOff  2m   kubelet  Back-off restarting",
    )  # fmt: skip
    rows = staged(tmp_path, text).rows("logs", "kind", "origin", "written_at", "message")
    for words in ("OOMKilled", "BackOff"):
        assert [row[:3] for row in rows if words in row[3]] == [("host", "llm-0", datetime(2026, 3, 14, 9, 26, 53))]


@pytest.mark.parametrize(
    ("times", "years", "folds"),
    [
        (["12-31 23:59:59", "01-01 00:00:01", "12-31 23:59:59", "01-01 00:00:02"], [2000, 2004, 2000, 2004], [0] * 4),
        (["12-20 10:00:00", "02-29 10:00:00", "03-01 10:00:00"], [2000, 2004, 2004], [0] * 3),
        (["03-29 01:59:55", "03-29 03:00:05"], [2000] * 2, [0, 0]),
        (["10-25 02:59:55", "10-25 02:00:05", "10-25 03:00:05"], [2000] * 3, [0, 1, 1]),
        (["11-01 01:59:58", "11-01 01:00:00", "11-01 01:59:59", "11-01 01:00:01"], [2000] * 4, [0, 1, 1, 1]),
        (["07-10 14:59:55", "07-10 14:00:05"], [2000] * 2, [0, 0]),
        (["09-01 10:00:00", "01-01 00:00:07", "09-01 10:00:10"], [2000, 2004, 2000], [0] * 3),
        (["02-01 10:00:00", "11-15 00:00:07", "02-01 10:00:10"], [2000] * 3, [0] * 3),
    ],
    ids=[
        "new year",
        "29 february",
        "summer time",
        "winter time",
        "a late line at the change",
        "no change by day",
        "a stray line behind",
        "a stray line ahead",
    ],
)
def test_the_clock_is_followed_through_its_jumps(tmp_path, times, years, folds):
    rows = staged(tmp_path, lines(*map(stats, times))).rows("logs", "written_at", "fold")
    assert [(f"{at:%m-%d %T}", at.year, fold) for at, fold in rows] == list(zip(times, years, folds, strict=True))


def test_an_untimed_line_takes_the_time_before_it(tmp_path):
    lake = staged(tmp_path, lines("starting", stats("03-14 09:00:00"), ACCESS, stats("03-14 09:05:00")))
    rows = lake.rows("logs", "written_at", "is_time_borrowed")
    assert [(at.minute, borrowed) for at, borrowed in rows] == [(0, True), (0, False), (0, True), (5, False)]


def test_each_request_of_an_abort_line_gets_a_record(tmp_path):
    ids = "chatcmpl-a-9f3e11aa,0_chatcmpl-b-8c00d1e2,1_chatcmpl-b-8c00d1e2"
    rows = staged(tmp_path, lines(f"{INFO}Aborted request(s) {ids}.")).rows("logs", "line", "kind", "request_id")
    assert rows == [(1, "request_aborted", "chatcmpl-a"), (1, "request_aborted", "chatcmpl-b")]


@pytest.mark.parametrize("between", [[], [f"{INFO}Chunked prefill is enabled."]])
def test_a_bare_traceback_does_not_join_the_banner_before_it(tmp_path, between):
    banner = [INFO + text for text in ("", "  █▄█▀ █  version 0.27.1", "")]
    log = staged(tmp_path, lines(*banner, *between, *(API + text for text in TRACEBACK)))
    records = log.rows("logs", "kind", "message")
    assert (records[0][0], records[-1]) == ("start", ("engine_death", "\n".join(TRACEBACK)))


@pytest.mark.parametrize("prefix", ["", SGLANG])
def test_sglang_json_request_log(tmp_path, prefix):
    asked = {"rid": "ab12", "text": "A private question", "sampling_params": {"max_new_tokens": 64, "temperature": 0.5}}
    out = {"text": 'He said "é"', "meta_info": {"id": "ab12", "finish_reason": {"type": "length", "length": 64}}}
    events = (
        {"timestamp": "2026-03-14T09:26:53.120000", "event": f"request.{name}", "rid": "ab12", "obj": asked} | more
        for name, more in (("received", {}), ("finished", {"out": out}))
    )
    log = staged(tmp_path, lines(*(prefix + json.dumps(event) for event in events)))
    assert log.rows("logs", "kind", "request_id", "max_tokens", "temperature", "message") == [
        ("request_received", "ab12", 64, 0.5, "Received request ab12"),
        ("response", "ab12", None, None, "Finish"),
    ]
    assert log.rows("requests", "request_id", "finish_reason", "excerpt") == [("ab12", "length", out["text"])]
    assert log.rows("logs", "written_at")[0].replace(microsecond=0) == datetime(2026, 3, 14, 9, 26, 53)


def test_an_empty_source_line_does_not_part_a_traceback_from_its_exception(tmp_path):
    frames = ["Traceback (most recent call last):", '  File "kernel.cu", line 3, in run', "    CHECK(ok)", "    "]
    texts = ["WorkerProc hit an exception.", *frames, "RuntimeError: first", *frames, "RuntimeError: second"]
    first = staged(tmp_path, lines(*(ERROR + text for text in texts))).table("logs")["message"][0]
    assert first.endswith("RuntimeError: first")
