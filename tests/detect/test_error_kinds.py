"""Errors that no wording knows get their cause from who raised them and why, and advice for their own engine."""

import json
import re

import pytest

from llmortem.catalog import CAUSES, Run
from llmortem.catalog.matcher import SeenError, current_matcher
from llmortem.catalog.model import Sign
from tests.detect.test_errors import trace
from tests.lakes import analyse

START = "vllm/v1/worker/gpu_worker.py:load_model"
LOADER = "vllm/model_executor/models/acme.py:load_weights"
CAPTURE = "vllm/v1/worker/gpu_model_runner.py:capture_model"
LAYER = "vllm/model_executor/layers/scan.py:apply"
SCALE = trace("KeyError: 'layers.2.mixer.in_scale'", START, LOADER)


def decided(error, **args):
    run = Run({"args": json.dumps(args)})
    match = next(current_matcher().matches(SeenError(error, run)))
    return match.cause.id, match.cause.next_step(run, [Sign(match.rule, match.parameters)])


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (trace("ValueError: Wanted 12 heads, and was handed 16", START, LAYER), "engine_bug"),
        (trace("ValueError: Wanted 12 heads, and was handed 16", "vllm/config/model.py:verify"), "bad_configuration"),
        (trace("AssertionError: the batch must be sorted", START, LAYER), "engine_bug"),
        (trace("AssertionError: page_size must be 64 here", START, LAYER), "bad_configuration"),
        (trace("ValueError: Windows are not supported", START, LAYER), "bad_configuration"),
        (
            trace("ValueError: Windows are not supported", START, LAYER, "flashinfer/decode.py:plan"),
            "bad_configuration",
        ),
        (trace("IndexError: list index out of range", CAPTURE, LAYER), "engine_bug"),
        (trace("IndexError: list index out of range", CAPTURE, "torch/_inductor/ir.py:fuse"), "compilation_failure"),
        (trace("TypeError: Scan.run() missing 1 required positional argument: 'x'", START, LAYER), "engine_bug"),
        (trace("TypeError: scan(): incompatible function arguments", START, LAYER), "version_mismatch"),
        (trace("IndexError: no frame 9", "vllm/multimodal/processing.py:apply"), "request_handler_bug"),
        (SCALE, "engine_bug"),
        (trace("ValueError: pixels dim[2] expected 4, got 3", "vllm/utils/schema.py:_validate_size"), "engine_bug"),
        (trace("KeyError: 'eoi'", "vllm/models/processing_acme.py:__init__"), "engine_bug"),
        ("Error: `AcmeProcessor' object has no attribute 'sizes`", "version_mismatch"),
        (
            trace("ValueError: Cannot find 'bits'", START, "vllm/layers/quantization/q.py:from_config"),
            "version_mismatch",
        ),
    ],
)
def test_the_kind_of_check_and_its_place_decide(error, cause):
    assert decided(error)[0] == cause


@pytest.mark.parametrize(
    ("model", "cause"), [("acme/chat-8b", "engine_bug"), ("/runs/sft/checkpoint-80", "bad_checkpoint")]
)
def test_weights_that_do_not_load_are_the_checkpoints_fault_only_if_it_is_home_made(model, cause):
    assert decided(SCALE, model=model)[0] == cause


def test_advice_names_the_frame_that_called_torch_and_the_way_round_its_subsystem():
    places = ("vllm/v1/worker/gpu_ubatch_wrapper.py:split", "torch/_ops.py:__call__")
    _, step = decided(trace("RuntimeError: bad split", START, *places))
    assert "split (gpu_ubatch_wrapper.py)" in step
    assert "Drop --enable-dbo" in step


def test_what_a_report_blames_comes_before_the_frames_and_is_said_once():
    error = trace("IndexError: no layer 9", START, "vllm/v1/spec_decode/eagle.py:propose", LAYER)
    _, step = decided(error, blamed="speculation pipeline_parallel")
    assert step.index("in place of --pipeline-parallel-size") < step.index("It failed in")
    assert step.count("Drop --speculative-config") == 1


def test_weights_that_do_not_load_are_not_blamed_on_how_steps_run():
    _, step = decided(SCALE, enable_prefix_caching=True, load_format="runai_streamer")
    assert "without --load-format" in step
    assert "prefix" not in step


@pytest.mark.parametrize("cause", CAUSES.values(), ids=CAUSES)
def test_sglang_is_never_told_to_set_a_variable_of_vllms(cause):
    run = Run({"engine": "sglang"})
    steps = [cause.next_step(run, [Sign(f"{cause.id}.{signature.id}", {})]) for signature in cause.signatures]
    assert all(steps)
    assert not [step for step in steps if re.search(r"VLLM_|\.cache/vllm", step)]


def fenced(title, said, *printed):
    return f"[Bug]: {title}\n\n{said}\n\n" + "".join(f"```\n{text}\n```\n\n" for text in printed)


REPORTS = {
    "aside": (
        fenced("The server hangs at startup", "Another node logged `RuntimeError: no such pool` last week."),
        ("startup_timeout", "suspected"),
    ),
    "other-report": (
        fenced("The server hangs at startup", "See also:\n\n- #12346: `CUDA error: invalid device ordinal` on H100"),
        ("startup_timeout", "suspected"),
    ),
    "own-weights": (fenced("Cannot load", "I fine-tuned it on our tickets.", SCALE), ("bad_checkpoint", "likely")),
    "api": (
        fenced("Empty input breaks it", "The Responses API returns 500 for it.", "KeyError: 'summary'"),
        ("request_handler_bug", "suspected"),
    ),
    "collector": (
        fenced("Odd output", "With vLLM:", re.sub("(?m)^", "[pool.py:71] ", trace("KeyError: 3", START, LAYER))),
        ("engine_bug", "suspected"),
    ),
    "two-attempts": (
        fenced(
            "Two errors",
            "vLLM gave the first, and then the second.",
            "ImportError: Numba needs NumPy 2.2 or less.",
            "RuntimeError: CUDA error: no kernel image is available for execution on the device",
        ),
        ("version_mismatch", "likely"),
    ),
}


@pytest.mark.parametrize("name", REPORTS)
def test_a_report_is_weighed_as_a_whole(tmp_path, name):
    text, verdict = REPORTS[name]
    (tmp_path / "paste.md").write_text(text)
    assert analyse(tmp_path / "lake", tmp_path / "paste.md")("select cause, confidence from incidents") == [verdict]


def test_a_failed_warm_up_belongs_to_the_error_of_its_request(tmp_path):
    handler = trace(
        "KeyError: 'pixels'", "starlette/routing.py:app", "sglang/srt/managers/tokenizer_manager.py:tokenize"
    )
    lines = [
        "[2026-03-02 10:00:00] server_args=ServerArgs(model_path='acme/chat-8b', tp_size=1)",
        "[2026-03-02 10:01:00] INFO:     Application startup complete.",
        f"[2026-03-02 10:01:02] Error in request: 'pixels'\n{handler}",
        "[2026-03-02 10:01:02] Initialization failed. warmup error: AssertionError: res=<Response [500]>",
    ]
    (tmp_path / "server.log").write_text("\n".join(lines) + "\n")
    sql = analyse(tmp_path / "lake", tmp_path / "server.log")
    assert sql("select cause from incidents") == [("request_handler_bug",)]


@pytest.mark.parametrize(
    ("error", "confidence"),
    [
        ("OSError: [Errno 98] Address already in use", "confirmed"),
        ("zmq.error.ZMQError: Address already in use", "likely"),
        ("vllm serve: error: argument --reasoning-parser: invalid choice: 'acme9'", "likely"),
    ],
)
def test_a_setting_is_confirmed_as_the_cause_only_if_the_engine_cannot_be(error, confidence):
    match = next(current_matcher().matches(SeenError(error, Run())))
    assert (match.cause.id, match.signature.confidence) == ("bad_configuration", confidence)


def native_crash(*functions):
    return "\n".join(
        ["!!!!!!! Segfault encountered !!!!!!!", *(f'  File "<unknown>", line 0, in {f}' for f in functions)]
    )


THREADS = """Fatal Python error: Segmentation fault

Thread 0x01 (most recent call first):
  File "/v/site-packages/mooncake/store.py", line 1 in wait

Current thread 0x02 (most recent call first):
  File "/v/site-packages/pyarrow/lib.py", line 1 in read

Extension modules: nixl._bindings (total: 1)"""


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (native_crash("cuMemAlloc", "ncclCommInitAll"), "distributed_failure"),
        (native_crash("cuStreamQuery", "ucp_worker_progress"), "kv_transfer_failure"),
        (native_crash("cuLaunchKernelEx", "run_tile"), "kernel_fault"),
        (native_crash("strlen", "PyEval_EvalCode"), "engine_killed"),
        (THREADS, "engine_killed"),
        (THREADS.replace("pyarrow", "lmcache"), "kv_transfer_failure"),
    ],
)
def test_a_native_crash_belongs_to_the_library_on_top_of_its_stack(error, cause):
    assert decided(error)[0] == cause


DIED = "ERROR 03-01 05:00:00 [core.py:1] Worker proc VllmWorker-0 died unexpectedly, shutting down executor."
NO_MODULE = "ModuleNotFoundError: No module named 'acme'"
WRONG_TYPE = "TypeError: argument 'sizes' must be a list"


@pytest.mark.parametrize(
    ("title", "block", "cause", "confidence"),
    [
        ("It stops", DIED, "engine_killed", "suspected"),
        ("NCCL fails to connect two GPUs", DIED, "distributed_failure", "suspected"),
        ("No compiled scan for CUDA device capability 120", trace("", START)[:-1], "driver_mismatch", "likely"),
        ("It stops", "41:(Worker pid=3) 05:00 KeyError: 'scale'", "engine_bug", "suspected"),
        ("It stops", WRONG_TYPE, "engine_bug", "suspected"),
        ("It stops with FlashInfer 0.9", WRONG_TYPE, "version_mismatch", "suspected"),
        ("It stops\nWe have FlashInfer 0.9 and one GPU.", WRONG_TYPE, "engine_bug", "suspected"),
        ("It stops", NO_MODULE, "missing_dependency", "confirmed"),
        ("The answers are gibberish after a crash", NO_MODULE, "missing_dependency", "likely"),
    ],
)
def test_a_reports_words_are_weighed_against_its_error(tmp_path, title, block, cause, confidence):
    (tmp_path / "paste.md").write_text(f"[Bug]: {title}\n\n```\n{block}\n```\n")
    found = analyse(tmp_path / "lake", tmp_path / "paste.md")("select cause, confidence from incidents")
    assert found == [(cause, confidence)]


def test_sglangs_speculation_is_among_the_features_to_switch_off():
    run = Run({"engine": "sglang", "args": json.dumps({"speculative_algorithm": "EAGLE"})})
    assert run.features()[0] == "speculative decoding (drop --speculative-algorithm)"


STEP = "vllm/v1/engine/core.py:step"
GONE = (
    '{"error":{"message":"EngineCore encountered an issue. See stack trace (above) for the root cause.",'
    '"type":"InternalServerError","param":null,"code":500}}'
)
DIED = "Worker proc VllmWorker-0 died unexpectedly, shutting down executor."
STATS = "Decode batch, #running-req: 3, #token: 9, token usage: 0.10, gen throughput (token/s): 4.1, #queue-req: 0, "
FRAMES = trace("KeyError: 3", STEP, LAYER).partition("\n")[2]


def logged(text, file="core.py"):
    return re.sub("(?m)^", f"(EngineCore pid=7) ERROR 03-02 10:00:00 [{file}:1] ", text)


def cut_off(*places):
    return logged("EngineCore encountered a fatal error.\n" + trace("", *places).rstrip())


PASTED = {
    "blanked-colours": (" [36m(Engine pid=7) [0m Fatal Python error: Floating point exception", "engine_killed"),
    "spelt-colours": (r"\x1b[36m(Engine pid=7)\x1b[0m Fatal Python error: none_dealloc", "engine_killed"),
    "nested-actor": ("(MapWorker(MapBatches(Stage)) pid=7) MemoryError", "host_oom"),
    "time-of-day": ("10:00:00 EngineCore encountered a fatal error.\n10:00:00 MemoryError: full", "host_oom"),
    "after-a-bar": ("Capturing:  0%|   | 0/5 [00:00<?, ?it/s]CUDA error (/src/scan.cu:9): unknown", "kernel_fault"),
    "hopper-kernel": ("CUDA error (/src/attention/hopper/launch.h:188): invalid argument", "driver_mismatch"),
    "killed-loading": (
        "[2026-03-02 10:00:00] Load weight begin. avail mem=70 GB\n[2026-03-02 10:00:40] Exit code: -9",
        "host_oom",
    ),
    "behind-a-dump": (logged("Dumping scheduler stats: none", "dump_input.py") + "\n" + logged(FRAMES), "engine_bug"),
    "behind-stats": (f"[2026-03-02 10:00:00 TP0] {STATS}\n{FRAMES}", "engine_bug"),
    "cut-after-a-death": (f"{logged(DIED, 'executor.py')}\n{cut_off(STEP)}", "engine_killed"),
    "cut-in-a-header": (f"{cut_off(STEP)}\n(EngineCore pid=7) ERROR 03-02 10:00:00 [co...", "engine_bug"),
    "native-assertion": (
        f"ker: /src/io.cpp:4: mori::io::Manager(): Assertion `n > 0' failed.\n{logged('EngineCore failed to start.')}",
        "kv_transfer_failure",
    ),
    "engine-gone": (GONE, "engine_bug"),
    "gone-after-an-error": (f"{logged('torch.OutOfMemoryError: CUDA out of memory.')}\n```\n```\n{GONE}", "gpu_oom"),
    "larger-than-cache": (
        "[2026-03-02 10:00:00 TP0] Request 7f exceeds the maximum number of tokens: 9000 > 8000",
        "context_length_exceeded",
    ),
}


@pytest.mark.parametrize("name", PASTED)
def test_a_pasted_failure_is_one_incident(tmp_path, name):
    text, cause = PASTED[name]
    (tmp_path / "paste.md").write_text(fenced("It fails", "With vLLM:", text))
    assert analyse(tmp_path / "lake", tmp_path / "paste.md")("select cause from incidents") == [(cause,)]


def test_a_report_with_a_list_of_packages_is_no_scrape(tmp_path):
    packages = "\n".join(f"package{number}    1.{number}.0" for number in range(60))
    (tmp_path / "paste.md").write_text(f"It fails\n\n```\n{SCALE}\n```\n\n```\n{packages}\n```\n")
    assert analyse(tmp_path / "lake", tmp_path / "paste.md")("select cause from incidents") == [("engine_bug",)]


@pytest.mark.parametrize("text", ["# against CUDA out of memory", "shm_size: 8g  # or NCCL error: system error"])
def test_a_comment_names_no_cause(text):
    assert not list(current_matcher().matches(SeenError(text, Run())))


FAKE = "torch._dynamo.exc.TorchRuntimeError: Dynamo failed to run FX node with fake tensors: "


@pytest.mark.parametrize(
    ("error", "args", "cause", "advised"),
    [
        (FAKE + "no fake kernel", {}, "compilation_failure", "--enforce-eager"),
        (FAKE + "cannot broadcast 3 to 4", {}, "engine_bug", "--enforce-eager"),
        ("RuntimeError: Invalid thread config: k = -1", {}, "bad_configuration", "Lower --tensor-parallel-size"),
        ("RuntimeError: Invalid thread config: k = -1", {"tensor_parallel_size": 1}, "bad_configuration", "kernel"),
        ("RuntimeError: f(Tensor&) failed to dispatch data type Float", {}, "bad_configuration", "--dtype"),
        ("CUDA error (/src/hopper/launch.h:1): invalid argument", {"gpu": "H100"}, "kernel_fault", "Upgrade"),
        ("ValueError: The Acme backend is only supported on SM100", {}, "bad_configuration", "settings"),
        ("ImportError: Requires Acme-Kernels version >=2.1 but got 2.0", {}, "version_mismatch", "Acme-Kernels"),
        (
            trace("NameError: name 'Vae' is not defined", "run.py:<module>", "sglang/a.py:<module>"),
            {},
            "engine_bug",
            "",
        ),
    ],
)
def test_a_librarys_complaint_gets_its_cause_and_a_change_that_fits(error, args, cause, advised):
    found, step = decided(error, **args)
    assert (found, advised in step) == (cause, True)
