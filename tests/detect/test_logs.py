"""What a server's log alone is taken for. Each situation is a server of its own in one lake."""

import pytest

from llmortem.errors import LlmortemError
from llmortem.settings import Settings
from tests.lakes import analyse
from tests.telemetry import Log

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
NCCL = "torch.distributed.DistBackendError: NCCL error in: ProcessGroupNCCL.cpp:3356, remote process exited"
DIED = "Engine core proc EngineCore_DP0 died unexpectedly, shutting down client."
FSM = "Failed to advance FSM for request chatcmpl-{} for tokens {}. Please file an issue."
TOO_LONG = "ValueError: This model's maximum context length is 100 tokens."
SPECULATIVE = {"speculative_config": {"method": "ngram"}}


def serving(**args):
    return Log().launch(**args).stats(10, 300)


def starting(exception, log=None, at=0):
    return (log or Log()).launch(at, comes_up=False).traceback(at + 8, "EngineCore failed to start.", exception)


def killed(log, at=300):
    return log.say(at, DIED, "ERROR")


def aborting(ages):
    log = serving()
    for n, age in enumerate(ages):
        log.say(
            20 * n + 10, f"Received request cmpl-{n}x: params: SamplingParams(n=1, max_tokens=99), lora_request: None."
        )
        log.say(20 * n + 10 + age, f"Request cmpl-{n}x aborted.")
    return log


def aborted_share(percent):
    """Without arrival lines, so no abort has an age."""
    log = serving()
    for at in range(10, 290):
        log.access(at)
        if at * 37 % 100 < percent:
            log.say(at, f"Aborted request(s) cmpl-{at}x.")
    return log


def health_checks(log, at):
    for _ in range(10):
        log.access(at, route="GET /health")
    return log


def crash_loop():
    log = Log()
    for n in range(5):
        starting(
            "ValueError: Total number of attention heads (64) must be divisible by tensor parallel size (3).",
            log,
            320 * n,
        )
    return log


def stopped_starts(count):
    log = Log()
    for n in range(count):
        log.launch(100 * n, comes_up=False).bare(100 * n + 90, "KeyboardInterrupt: terminated")
    return log


CASES = {
    "healthy": (serving(), []),
    "full-without-queue": (serving().stats(300, 600, kv=98), []),
    "arrival-burst": (serving().stats(300, 310, waiting=30, kv=95).stats(310, 400), []),
    "idle": (serving().stats(300, 310, running=0, kv=0, generated=0, prompt=0).stats(900, 950), []),
    "clean-stop": (
        serving().say(300, "Shutdown initiated (timeout=0)").crash(301, "RuntimeError: gone").say(302, DIED, "ERROR"),
        ["shutdown_interrupted"],
    ),
    "idle-stop": (serving().say(300, "Shutdown initiated (timeout=0)").say(301, DIED, "ERROR"), []),
    "stop-that-aborts": (
        serving().say(300, "Shutdown initiated (timeout=0)").say(300, "Aborting 4 requests"),
        ["shutdown_interrupted"],
    ),
    "survived-start-error": (
        serving().traceback(3, "Cannot use the fast path.", "ImportError: No module named 'x'"),
        [],
    ),
    "disconnect": (serving().traceback(50, "Exception in ASGI application", "asyncio.exceptions.CancelledError"), []),
    "other-programs-kill": (serving().bare(100, "kernel: Out of memory: Killed process 9 (chrome) total-vm:1kB"), []),
    "people-cancelling": (aborting([3, 9, 14, 27, 41, 55]), []),
    "few-aborts": (aborted_share(8), []),
    "draft-tokens": (serving(**SPECULATIVE).say(50, FSM.format("a1", 512), "ERROR"), []),
    "lone-prefill": (
        serving().stats(300, 310, running=1, generated=0, prompt=0).stats(400, 410, running=1, prompt=9000),
        [],
    ),
    "end-of-script": (killed(Log().launch().bare(299, "Processed prompts: 100%|####| 4/4 [00:01<00:00]")), []),
    "ramp-up": (
        Log()
        .launch()
        .stats(10, 40, running=1, generated=25, prompt=0)
        .stats(40, 70, running=90, generated=60, prompt=1300)
        .stats(70, 200, running=100, generated=250, prompt=0),
        [],
    ),
    "exporter-trouble": (serving().say(50, "Failed to export traces to otel:4317", "ERROR"), []),
    "printed-error-text": (serving().bare(50, "the model said CUDA out of memory"), []),
    "one-or-two-waiting": (serving().stats(300, 400, running=45, waiting=2, kv=93), []),
    "native-oom": (
        serving().bare(299, "gpu1:7:9 [0] alloc.h:1 NCCL WARN Cuda failure 2 'out of memory'").crash(300, NCCL),
        ["gpu_oom"],
    ),
    "shell-says-killed": (serving().bare(300, "Killed"), ["engine_killed"]),
    "raised-in-detokenizer": (
        serving().crash(300, "TypeError: bad id", file="detokenizer.py"),
        ["detokenizer_failure"],
    ),
    "hang-then-restart": (serving().stats(300, 310, generated=0, prompt=0).launch(500), ["engine_stall"]),
    "waiting-then-a-rush": (
        serving().stats(300, 310, running=0, waiting=5, generated=0, prompt=0).stats(800, 810, prompt=9000),
        ["engine_stall"],
    ),
    "sanitised-nan": (
        serving().bare(50, "NaN detected in logits; values were sanitized before sampling."),
        ["numerical_corruption"],
    ),
    "shared-deadline": (aborting([30, 31, 30, 30, 4]), ["client_timeout"]),
    "mostly-aborted": (aborted_share(80), ["client_timeout"]),
    "full-cache": (serving().stats(300, 400, running=20, waiting=40, kv=97), ["kv_cache_exhaustion"]),
    "few-huge-requests": (serving().stats(300, 400, running=3, waiting=9, kv=82), ["kv_cache_exhaustion"]),
    "logged-cap": (serving(max_num_seqs=8).stats(300, 400, running=8, waiting=40), ["concurrency_cap"]),
    "bursts-at-the-cap": (
        serving(max_num_seqs=32)
        .stats(300, 310, running=32, waiting=60)
        .stats(310, 380)
        .stats(380, 390, running=32, waiting=45),
        ["concurrency_cap"],
    ),
    "plateau": (serving().stats(300, 400, running=256, waiting=40, kv=40), ["concurrency_cap"]),
    "unexplained-backlog": (
        serving(max_num_seqs=256).stats(300, 600, running=lambda at: 9 + at % 7, waiting=50),
        ["unknown"],
    ),
    "long-prefill": (
        serving().stats(300, 360, generated=2, prompt=0, kv=lambda at: at / 10).stats(360, 370, prompt=7000),
        ["prefill_interference"],
    ),
    "hang": (serving().stats(300, 310, generated=0, prompt=0).stats(400, 450), ["engine_stall"]),
    "hang-to-the-end": (
        health_checks(Log(is_stamped=False).launch().stats(10, 90).stats(90, 100, generated=0, prompt=0), 95),
        ["engine_stall"],
    ),
    "nothing-admitted": (
        serving().stats(300, 400, running=0, waiting=5, kv=0, generated=0, prompt=0),
        ["engine_stall"],
    ),
    "hang-then-probe-kill": (killed(serving().stats(300, 310, generated=0, prompt=0), 420), ["engine_stall"]),
    "rpc-timeout": (serving().crash(300, "TimeoutError: RPC call to execute_model timed out."), ["engine_stall"]),
    "token-zero": (serving().say(50, FSM.format("a1", 0), "ERROR"), ["numerical_corruption"]),
    "other-token": (serving().say(50, FSM.format("a1", 512), "ERROR"), ["grammar_desync"]),
    "oom": (serving().crash(300, OOM), ["gpu_oom"]),
    "oom-seen-late": (
        serving().crash(300, NCCL).traceback(305, "WorkerProc hit an exception.", OOM, "Worker_TP1"),
        ["gpu_oom"],
    ),
    "oom-then-hang": (
        serving()
        .traceback(295, "WorkerProc hit an exception.", OOM, "Worker_TP1")
        .stats(300, 310, generated=0, prompt=0)
        .crash(600, "TimeoutError: RPC call to x timed out."),
        ["gpu_oom"],
    ),
    "dump-before-oom": (
        serving()
        .say(299, "Dumping input data with config: No module named, illegal memory access", "ERROR")
        .crash(300, OOM),
        ["gpu_oom"],
    ),
    "nccl": (serving().crash(300, NCCL), ["distributed_failure"]),
    "hang-in-collective": (
        serving()
        .stats(300, 310, generated=0, prompt=0)
        .crash(900, "RuntimeError: Watchdog caught collective operation timeout"),
        ["distributed_failure"],
    ),
    "illegal-access": (
        serving().crash(300, "RuntimeError: CUDA error: an illegal memory access was encountered").crash(303, NCCL),
        ["kernel_fault"],
    ),
    "ecc": (
        serving().crash(300, "RuntimeError: CUDA error: uncorrectable ECC error encountered"),
        ["gpu_hardware_fault"],
    ),
    "xid": (
        serving()
        .bare(299, "kernel: NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus.")
        .crash(300, "RuntimeError: CUDA error: unspecified launch failure"),
        ["gpu_hardware_fault"],
    ),
    "killed": (killed(serving()), ["engine_killed"]),
    "killed-then-nccl": (
        killed(serving()).traceback(303, "WorkerProc hit an exception.", NCCL, "Worker_TP1"),
        ["engine_killed"],
    ),
    "oom-killer": (
        killed(serving().bare(299, "kernel: Out of memory: Killed process 7 (python3) total-vm:1kB")),
        ["host_oom"],
    ),
    "ray-oom": (
        serving().crash(300, "ray.exceptions.OutOfMemoryError: Task was killed due to the node running low on memory."),
        ["host_oom"],
    ),
    "assertion": (serving().crash(300, "AssertionError"), ["engine_bug"]),
    "misleading-frame": (serving().crash(300, "KeyError: 3", frame="DecodeStream"), ["engine_bug"]),
    "fatal-bad-request": (serving().crash(300, "ValueError: top_k must be at least 1"), ["engine_bug"]),
    "strange-error": (
        serving().traceback(50, "Exception in ASGI application", "MoonError: phase 3 is wrong", "APIServer"),
        ["unknown"],
    ),
    "small-cache": (starting("ValueError: No available memory for the cache blocks."), ["startup_kv_insufficient"]),
    "busy-gpu": (starting("ValueError: Free memory on device (9/80 GiB) on startup is less than desired"), ["gpu_oom"]),
    "no-module": (starting("ModuleNotFoundError: No module named 'flashinfer'"), ["missing_dependency"]),
    "odd-value": (starting("ValueError: frobnication must be even"), ["bad_configuration"]),
    "crash-loop": (crash_loop(), ["bad_configuration"]),
    "two-stopped-starts": (stopped_starts(2).launch(200), []),
    "short-probe": (stopped_starts(3), ["probe_kill"]),
    "gated": (starting("OSError: You are trying to access a gated repo."), ["model_unavailable"]),
    "unlevelled-refusal": (
        serving().bare(50, "[http_server] Error: The input (900 tokens) is longer than the model's context length."),
        ["context_length_exceeded"],
    ),
    "harmony-header": (
        serving().traceback(50, "Error in stream", "openai_harmony.HarmonyError: Unexpected token 9", "APIServer"),
        ["tool_parser_failure"],
    ),
    "opens-in-a-frame": (
        Log().say(0, f'    run()\n  File "/x/a.py", line 1, in run\n    go()\n{TOO_LONG}', "ERROR").stats(10, 50),
        ["context_length_exceeded"],
    ),
    "opens-at-the-raise": (
        Log().say(0, f"    raise ValueError(\n{TOO_LONG}", "ERROR").stats(10, 50),
        ["context_length_exceeded"],
    ),
    "template-refuses": (
        serving().traceback(50, "An error occurred", "jinja2.exceptions.TemplateError: No system role", "APIServer"),
        ["invalid_request"],
    ),
    "queue-then-crash": (
        serving().stats(300, 400, running=20, waiting=40, kv=97).crash(400, OOM),
        ["kv_cache_exhaustion", "gpu_oom"],
    ),
}


@pytest.fixture(scope="module")
def sql(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    for name, (log, _) in CASES.items():
        log.save(folder / "in" / name / "server.log")
    return analyse(folder / "lake", folder / "in")


@pytest.mark.parametrize("name", CASES)
def test_a_log_gives_its_causes_and_no_consequences(sql, name):
    assert sql(f"select count(*) > 0 from server_runs where server = '{name}'") == [(True,)]
    assert [
        cause for (cause,) in sql(f"select cause from incidents where server = '{name}' order by started_at")
    ] == CASES[name][1]


def test_every_incident_cites_a_line_for_its_cause(sql):
    assert (
        sql(
            "select server from incidents anti join (from evidence where role = 'for' and line > 0) using (incident_id)"
        )
        == []
    )


def test_a_crash_loop_is_one_incident_with_a_count(sql):
    assert sql("select occurrences from incidents where server = 'crash-loop'") == [(5,)]
    assert sql("select end_reason, count(*) from server_runs where server = 'crash-loop' group by all") == [
        ("startup_failure", 5)
    ]


def test_a_run_ends_for_the_reason_that_came_first(sql):
    reasons = dict(sql("select server, end_reason from server_runs"))
    assert (reasons["clean-stop"], reasons["killed"], reasons["healthy"]) == ("shutdown", "crash", None)


def test_an_exception_without_a_message_is_cited_with_its_place(sql):
    told = sql(
        "select statement from evidence join incidents using (incident_id) where server = 'assertion' and rank = 1"
    )
    assert told == [("The log says: AssertionError: raised in step (core.py)",)]


def test_unknown_errors_are_grouped_by_template(tmp_path):
    log = serving()
    for n, error in enumerate(["MoonError: phase 3 is wrong", "MoonError: phase 71 is wrong", "TideError: low"]):
        log.traceback(50 + 20 * n, "Exception in ASGI application", error, "APIServer")
    sql = analyse(tmp_path / "lake", log.save(tmp_path / "server.log"))
    assert sorted(sql("select statement from evidence where role = 'for'")) == [
        ("The log says (2 such records): MoonError: phase 3 is wrong",),
        ("The log says: TideError: low",),
    ]


def test_a_users_signature_applies_to_a_lake_that_was_already_diagnosed(tmp_path):
    path = CASES["strange-error"][0].save(tmp_path / "server.log")
    analyse(tmp_path / "lake", path)
    own = Settings(signatures=[{"pattern": r"Moon(?=Error)", "cause": "bad_configuration", "note": "Our plugin"}])
    sql = analyse(tmp_path / "lake", path, settings=own)
    assert sql("select cause, statement from incidents join evidence using (incident_id) where rank = 1") == [
        ("bad_configuration", "The log says: Our plugin: MoonError: phase 3 is wrong")
    ]


def test_a_runaway_signature_is_stopped_and_named(tmp_path):
    path = serving().say(50, "a" * 60 + "b", "ERROR").save(tmp_path / "server.log")
    slow = Settings(
        signatures=[{"pattern": r"^(a|aa)+(?!b)\1$", "cause": "unknown"}], thresholds={"signature_timeout_s": 0.01}
    )
    with pytest.raises(LlmortemError, match=r"signature .* ran for more than 0.01 s"):
        analyse(tmp_path / "lake", path, settings=slow)


def test_an_undated_kernel_log_explains_a_kill(tmp_path):
    killed(serving()).save(tmp_path / "in/server.log")
    (tmp_path / "in/dmesg.txt").write_text("[ 8123.456] Out of memory: Killed process 7 (python3) total-vm:1kB\n")
    assert analyse(tmp_path / "lake", tmp_path / "in")("select cause, confidence from incidents") == [
        ("host_oom", "likely")
    ]


@pytest.mark.parametrize(
    ("server", "words"),
    [
        ("busy-gpu", "Another process holds the GPU"),
        ("oom", "Lower --gpu-memory-utilization"),
        ("gated", "HF_TOKEN"),
        ("short-probe", "failureThreshold"),
        ("nothing-admitted", "The scheduler admits nothing"),
        ("hang", "A step never returned"),
    ],
)
def test_the_next_step_fits_the_error(sql, server, words):
    ((step,),) = sql(f"select next_step from incidents where server = '{server}'")
    assert words in step


def test_advice_for_sglang_is_in_its_own_flags(tmp_path):
    log = Log().bare(0, "[2026-05-12 10:00:00] server_args=ServerArgs(model_path='m', mem_fraction_static=0.85)")
    log.bare(9, "RuntimeError: Not enough memory. Please try to increase --mem-fraction-static.")
    assert analyse(tmp_path / "lake", log.save(tmp_path / "server.log"))("select next_step from incidents") == [
        ("Lower --context-length, raise --mem-fraction-static (now 0.85), or add GPUs.",)
    ]


@pytest.mark.parametrize(
    ("message", "causes"), [("Internal server error", ["gpu_oom"]), ("the moon is wrong", ["gpu_oom", "unknown"])]
)
def test_an_undated_500_that_says_nothing_follows_from_the_logged_crash(tmp_path, message, causes):
    serving().crash(300, OOM).save(tmp_path / "in/server.log")
    body = {"error": {"message": message}}
    (tmp_path / "in/client.txt").write_text(f"openai.InternalServerError: Error code: 500 - {body}\n")
    rows = analyse(tmp_path / "lake", tmp_path / "in")(
        "select cause, ended_at - started_at < interval 1 minute from incidents order by cause"
    )
    assert rows == [(cause, True) for cause in causes]


@pytest.mark.parametrize(
    "line", ["/opt/env/bin/python3: No module named vllm", "job.sh: line 4: vllm: command not found"]
)
def test_a_log_of_one_line_says_that_vllm_is_missing(tmp_path, line):
    path = Log(is_stamped=False).bare(0, line).save(tmp_path / "job.out")
    assert analyse(tmp_path / "lake", path)("select cause from incidents") == [("missing_dependency",)]
