"""A short bug report gets a cause and a fix from its error's structure, its sentences, or a scrap of an answer."""

import json

import pytest

from llmortem.catalog import CAUSES, Run
from llmortem.catalog.described import described_symptoms
from llmortem.catalog.matcher import SeenError, current_matcher
from llmortem.catalog.model import Sign
from llmortem.catalog.nearest import nearest_causes, search_words
from llmortem.detect.errors import with_derived
from llmortem.detect.failed_steps import describe_step
from llmortem.readers.pastes.complaints import find_complaint
from llmortem.readers.pastes.facts import facts_in, settings_in
from llmortem.readers.pastes.lines import Line
from llmortem.readers.pastes.sentences import sentences_of
from tests.lakes import analyse
from tests.readers.samples import chat, stats
from tests.telemetry import Log


def sentences(text):
    return sentences_of([Line(number, line) for number, line in enumerate(text.split("\n"), 1)])


def traceback(*places, error):
    frames = (f'  File "/v/site-packages/{p.split(":")[0]}", line 1, in {p.split(":")[1]}' for p in places)
    return "\n".join(["Traceback (most recent call last):", *frames, error])


def advised(error, figures=None, **args):
    run = Run({"engine": "vllm", "args": json.dumps(args)})
    match = next(current_matcher().matches(SeenError(error, run, has_error_level=True, figures=figures or {})))
    parameters = json.loads(with_derived(match.cause, match.parameters))
    return match.cause.id, match.cause.next_step(run, [Sign(match.rule, parameters)])


@pytest.mark.parametrize(
    ("text", "version", "worked_on"),
    [
        ("vLLM 0.26.0 in Docker. Since the upgrade from 0.25.1 it fails.", "0.26.0", "0.25.1"),
        ("v0.24.0 worked, v0.25.1 and v0.26.0 raise an error.", "0.25.1", "0.24.0"),
        ("SGLang 0.5.17 hangs. Rolling back to version 0.5.15.post1 helps.", "0.5.17", "0.5.15.post1"),
        ("vLLM 0.19.0 does not work, but 0.18.1 is fine.", "0.19.0", "0.18.1"),
        ("vLLM 0.19.0 fails. 0.20.0 works.", "0.19.0", None),
        ("vLLM 0.20.1 works until the first image arrives.", "0.20.1", None),
        ("vLLM with LMCache v0.3.11 at a utilization of 0.85, on 0.0.0.0.", None, None),
    ],
)
def test_sentences_give_the_version_and_the_last_that_worked(text, version, worked_on):
    facts = facts_in(sentences(text), "")
    assert (facts.get("version"), facts.get("worked_on")) == (version, worked_on)


@pytest.mark.parametrize(
    ("text", "platform", "capability"),
    [
        ("8xH100", "cuda", 9.0),
        ("two DGX Sparks", "cuda", 12.1),
        ("an MI300X", "rocm", None),
        ("port :3090", None, None),
    ],
)
def test_sentences_give_the_hardware(text, platform, capability):
    run = Run({"args": json.dumps(facts_in(sentences(f"Gemma 4 on {text}."), ""))})
    assert (run.platform, run.gpu and run.gpu.capability, run.model_names) == (platform, capability, "Gemma-4")


def test_a_setting_counts_only_where_it_is_said_to_be_in_use():
    text = "TP=8 with MTP and `--max-num-seqs 4`, without prefix caching. I tried --enforce-eager."
    assert settings_in(sentences(text), "vllm") == {
        "tensor_parallel_size": 8, "speculative_config": "on", "max_num_seqs": 4,
    }  # fmt: skip


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("The answers turn into gibberish.", "numerical_corruption"),
        ("An fp8 KV cache produces garbage in long chats.", "kv_quantization"),
        ("It hangs while loading the weights.", "startup_timeout"),
        ("After an hour the server hangs.", "engine_stall"),
        ("Tool calls come back as plain text.", "tool_parser_failure"),
        ("The whole answer lands in `reasoning`.", "reasoning_parser_mismatch"),
        ("The model repeats one phrase until max_tokens.", "repetition_loop"),
        ("With a JSON schema it writes newlines forever.", "grammar_whitespace_runaway"),
        ("It hangs with tensor parallelism.", "startup_timeout"),
        ("With tensor parallelism, requests hang.", "engine_stall"),
        ("[Bug] Illegal memory access with a draft model\n\nAt first I suspected NaN.", "kernel_fault"),
        ("[Bug] Gibberish in long chats\n\nDropping the fp8 KV cache cures it.", "kv_quantization"),
        ("[Bug] The decode node reports NIXL errors", "kv_transfer_failure"),
        ("[Bug] An assertion trips in the scheduler", "engine_bug"),
        ("[Bug] It fails to start with transformers 5.2", "version_mismatch"),
        ("[Bug] It fails to start\n  --watchdog-timeout 600 \\", "unknown"),
        ("There is no hang, and no garbage.", None),
        ("The garbage collector runs often.", None),
    ],
)
def test_a_described_symptom_points_to_its_cause(text, cause):
    found = find_complaint(sentences(text), [], [])
    assert (found and found.symptom.cause) == cause


def test_each_described_symptom_has_a_cause():
    assert {symptom.cause for symptom in described_symptoms()} <= set(CAUSES)


@pytest.mark.parametrize(
    ("error", "cause", "advice"),
    [
        (
            traceback("vllm/v1/spec_decode/eagle.py:propose", error="IndexError: 4"),
            "engine_bug",
            "--speculative-config",
        ),
        (
            traceback("vllm/x/fused_moe/a.py:__init__", error="ValueError: bad tile"),
            "bad_configuration",
            "--moe-backend",
        ),
        ("TypeError: Layer.__init__() got an unexpected keyword argument 'a'", "engine_bug", "pgrade"),
        ("TypeError: PlanWrapper.run() got an unexpected keyword argument 'a'", "version_mismatch", "pip check"),
        ("transformers.utils.OddError: 'head_dim' varies", "version_mismatch", "downgrade"),
        ("RuntimeError: the output tensor must be contiguous", "engine_bug", "pgrade"),
        ("AssertionError: max_num_seqs must be even", "bad_configuration", "names --max-num-seqs"),
        ("RuntimeError: HIP error: an illegal memory access was encountered", "kernel_fault", "AMD_SERIALIZE_KERNEL"),
    ],
)
def test_an_error_never_seen_before_is_placed_by_its_structure(error, cause, advice):
    found, step = advised(error)
    assert found == cause
    assert advice in step


def test_a_refusal_that_names_no_setting_does_not_claim_to():
    assert "names" not in advised("ValueError: This layout is not supported")[1]


def test_a_regression_gets_the_way_back_and_no_upgrade():
    step = advised("KeyError: 7", worked_on="0.25.1")[1]
    assert "Go back to 0.25.1" in step
    assert "pgrade" not in step


@pytest.mark.parametrize(
    ("own", "weights", "advice"),
    [(14.6, "14.19", "The weights take 14.2"), (6.0, "4.0", "Other processes hold 8.6"), (14.6, "4.0", "Lower --gpu")],
)
def test_an_out_of_memory_error_is_read_with_the_size_of_the_weights(own, weights, advice):
    error = (
        "torch.OutOfMemoryError: CUDA out of memory. GPU 0 has a total capacity of 15.47 GiB of which 857.31 MiB is "
        f"free. Including non-PyTorch memory, this process has {own} GiB memory in use."
    )
    assert advised(error, {"weights_gib": weights})[1].startswith(advice)


def test_the_schedulers_dump_names_the_request():
    dump = "NewRequestData(req_id=a-1,prompt_token_ids_len=31200,prompt_logprobs=20), num_scheduled_tokens={a-1: 8192}"
    assert describe_step(dump) == "one request, a-1, with 31,200 prompt tokens and prompt_logprobs=20"
    assert describe_step("num_scheduled_tokens={a: 1, b: 1}") == "2 requests and 2 tokens"


def test_an_unknown_error_gets_leads():
    assert "distributed_failure" in nearest_causes("the client socket could not connect to its peer")
    assert nearest_causes("zebra quagga") == []
    assert search_words("OddError: /srv/a.bin has 7 holes") == "OddError+has+holes"


def fenced(*texts):
    return "\n".join(["```", *texts, "```"])


LAUNCH = fenced("vllm serve org/m --speculative-config '{}' --tool-call-parser llama4_pythonic")
STARTING = "INFO 05-05 10:00:00 [pynccl.py:1] vLLM is using nccl==2.27.3"
BAR = "Capturing batches:  68%|###   | 15/22 [05:24<04:39, 39.96s/it]"
CALL = '{"name": "ls", "parameters": {}}'


@pytest.mark.parametrize(
    ("report", "cause", "confidence", "advice"),
    [
        (f"{LAUNCH}\n{fenced(json.dumps(chat(CALL), indent=2))}", "tool_parser_failure", "suspected", "(now llama4_p"),
        (f"vLLM answers:\n{fenced('Hello.', '</think>', 'Hi.')}", "reasoning_parser_mismatch", "likely", "parser"),
        ('vLLM 0.26.0, up from 0.25.1.\nActual: "Done.<turn|>"', "missing_stop_token", "suspected", "back to 0.25.1"),
        (f"It hangs at start-up.\n{LAUNCH}", "startup_timeout", "suspected", "py-spy"),
        (f"It hangs, then:\n{fenced('[Rank 1] Watchdog caught collective operation timeout:')}",
         "distributed_failure", "likely", "NCCL"),
        ("vLLM 0.11.2 fails. Error info:\nKeyError: 'layers.0.mlp.w1'", "engine_bug", "suspected", "config.json"),
        ("vLLM 0.24.0 worked, v0.25.1 raises CUDA_ERROR_ILLEGAL_ADDRESS.", "kernel_fault", "likely", "back to 0.24.0"),
        ("vLLM, JSON schema, output:\n" + fenced('{"a": 1,', *[" "] * 9), "grammar_whitespace_runaway", "suspected",
         "disable_any_whitespace"),
        (f"It hangs here:\n{fenced(STARTING)}", "startup_timeout", "suspected", "py-spy"),
        ("[Bug] No available memory for the cache blocks, it says", "startup_kv_insufficient",
         "likely", "--context-length"),
        ("[Bug] Radix cache: the GPU runs out of memory", "gpu_oom", "suspected", "--mem-fraction-static"),
        (f"[Bug]: KeyError: 7 now\n{fenced('ERROR 05-05 10:00:00 [a.py:1] step(batch)')}", "engine_bug", "suspected",
         "pgrade"),
        ("[Bug]: Garbled answers with MTP\n\nEager gives `ValueError: not supported`.", "numerical_corruption",
         "suspected", "Drop --speculative-config"),
        (BAR + "[2026-05-05 10:00:00 TP0] Scheduler hit an exception: "
         + traceback("sglang/srt/a.py:step", error="KeyError: 7"),
         "engine_bug", "likely", "sglang/issues"),
        (f"It is slow.\n{fenced(stats())}", "kv_cache_exhaustion", "likely", "Admit"),
        ("WARNING 05-05 10:00:00 [a.py:1] No module named 'timm'", "missing_dependency", "suspected", "timm"),
    ],
)  # fmt: skip
def test_a_report_gets_one_incident(tmp_path, report, cause, confidence, advice):
    (tmp_path / "paste.md").write_text(report)
    (found,) = analyse(tmp_path / "lake", tmp_path / "paste.md")("select cause, confidence, next_step from incidents")
    assert found[:2] == (cause, confidence)
    assert advice in found[2]


def test_notes_beside_a_healthy_log_are_no_incident(tmp_path):
    (folder := tmp_path / "input").mkdir()
    Log().launch().stats(10, 120).save(folder / "server.log")
    (folder / "notes.md").write_text("We moved to vLLM 0.20.0, because the old server hangs.")
    assert analyse(tmp_path / "lake", folder)("select cause from incidents") == []


@pytest.mark.parametrize(
    ("title", "line"),
    [
        ("", "copied part-{}.bin to /models, 4.9 GB"),
        ("", "step {} of the job's own preparation is done"),
        ("", '{{"step": {}, "loss": 0.25}}'),
        ("timestamp, name, utilization.gpu [%]\n", "2026/03/01 05:00:00.{:04}, NVIDIA H100, 0 %"),
    ],
)
def test_a_log_is_found_behind_a_jobs_other_output(tmp_path, title, line):
    log = Log().launch().crash(60, "torch.OutOfMemoryError: CUDA out of memory.").save(tmp_path / "job.log")
    log.write_text(title + "".join(line.format(number) + "\n" for number in range(9000)) + log.read_text())
    assert analyse(tmp_path / "lake", log)("select cause from incidents") == [("gpu_oom",)]


def test_a_traceback_that_a_parent_logs_at_info_is_an_error(tmp_path):
    error = traceback("sglang/srt/managers/scheduler.py:run_scheduler_process", error="KeyError: 7")
    (tmp_path / "job.log").write_text(
        "".join(f"2026-03-08 02:04:48,693 - __main__ - INFO - {line}\n" for line in error.split("\n"))
    )
    assert analyse(tmp_path / "lake", tmp_path / "job.log")("select cause from incidents") == [("engine_bug",)]


def test_a_script_beside_a_log_names_its_uncommon_flags_and_adds_no_run(tmp_path):
    (folder := tmp_path / "input").mkdir()
    Log().stats(10, 60).crash(60, "KeyError: 7").save(folder / "server.log")
    (folder / "serve.sh").write_text("vllm serve org/m --port 9000 --enable-dbo\n")
    ask = analyse(tmp_path / "lake", folder)
    assert ask("select count(*), max(last_seen_at - started_at) < interval 5 minutes from server_runs") == [(1, True)]
    assert "less common flags (--enable-dbo)" in ask("select next_step from incidents")[0][0]


def test_a_trainers_error_is_not_given_to_the_server_beside_it(tmp_path):
    error = traceback(
        "verl/trainer/ppo.py:fit", "torch/optim/adam.py:step", error="torch.OutOfMemoryError: CUDA out of memory."
    )
    log = Log().launch().stats(10, 60).say(61, error, "ERROR").stats(70, 120).save(tmp_path / "job.log")
    ((cause, step),) = analyse(tmp_path / "lake", log)("select cause, next_step from incidents")
    assert cause == "unknown"
    assert "not the engine's code" in step


def test_a_pasted_answer_is_not_asked_for_again(tmp_path):
    (tmp_path / "paste.txt").write_text("!" * 32 + "\n")
    missing = analyse(tmp_path / "lake", tmp_path / "paste.txt")(
        "select statement from evidence where role = 'missing'"
    )
    assert [statement for (statement,) in missing if "Responses would" in statement] == []


def test_a_report_is_advised_for_its_own_engine_and_a_link_is_no_mounted_file(tmp_path):
    commands = fenced("vllm serve org/m", "", "python -m sglang.launch_server --model-path org/m")
    link = "https://github.com/sgl-project/sglang/blob/main/python/sglang/srt/managers/scheduler.py"
    (tmp_path / "paste.md").write_text(f"[Bug] SGLang runs out of memory\n\nSee {link}\n{commands}")
    ((step,),) = analyse(tmp_path / "lake", tmp_path / "paste.md")("select next_step from incidents")
    assert step.startswith("Lower --mem-fraction-static")


def test_advice_names_the_engines_own_variables_and_lists_no_list_of_one():
    run = Run({"engine": "sglang", "args": json.dumps({"speculative_config": "on"})})
    assert run.fill("Set VLLM_HOST_IP. {list.switching_off}.") == (
        "Set SGLANG_HOST_IP. Switch off speculative decoding (drop --speculative-algorithm)."
    )


def test_a_title_does_not_outrank_the_error_that_a_request_got(tmp_path):
    error = {"message": "'NoneType' object has no attribute 'strip'", "type": "Internal Server Error", "code": 500}
    call = """curl http://localhost:8000/v1/responses -d '{"model": "m", "input": "hi"}'"""
    answer = fenced(json.dumps({"error": error}))
    text = f"[Bug] The endpoint crashes with a NoneType error\n\n{fenced(call)}\nIt gives:\n{answer}"
    (tmp_path / "paste.md").write_text(text)
    failed = analyse(tmp_path / "lake", tmp_path / "paste.md")("select symptom, cause from requests")
    assert failed == [("server_error", "request_handler_bug")]


@pytest.mark.parametrize(
    ("text", "said", "unsaid"),
    [
        ("[Bug] A core is at 100% CPU while SGLang is idle", "--sleep-on-idle", "GPU waits"),
        ("[Bug]: CPU usage is 100% with no requests on vLLM 0.11.0", "VLLM_SLEEP_WHEN_IDLE=1", "GPU waits"),
        ("[Bug]: CPU usage is 100% with no requests on vLLM 0.8.5", "so upgrade", "Warm it"),
        ("[Bug]: vLLM 0.30.0 hangs\n\nWe tried all versions from 0.28.0 to 0.30.0.", "py-spy", "regression"),
        ("[Bug]: vLLM hangs\n\nEven after upgrading it stays.", "py-spy", "regression"),
        ("[Bug]: It fails\n\nRuntimeError: no kernel image is available for execution on the device", "GPU", "video"),
        (f"[Bug] It hangs\n\n{fenced('sglang: Commit 1a2b3c', 'vllm: 0.8.5')}", "py-spy", "--max-model-len"),
        ("[Bug]: The server cannot fetch the image from its URL", "If that does not cure it, upgrade", "go back"),
    ],
)
def test_advice_fits_what_the_report_says(tmp_path, text, said, unsaid):
    (tmp_path / "paste.md").write_text(text)
    ((step,),) = analyse(tmp_path / "lake", tmp_path / "paste.md")("select next_step from incidents")
    assert said in step
    assert unsaid not in step


def test_a_cpu_has_no_cuda_graphs_to_switch_off():
    runs = (Run({"version": "0.30.0", "args": json.dumps({"platform": name})}) for name in ("cuda", "cpu"))
    assert ["CUDA graphs" in run.fill("{list.switching_off}") for run in runs] == [True, False]


def test_a_rendered_prompt_is_no_answer(tmp_path):
    prompt = fenced("<|im_start|>system", "Be brief.<|im_end|>", "<|im_start|>user", "Hello<|im_end|>")
    (tmp_path / "paste.md").write_text(f"[Bug]: vLLM's template adds a space\n\nThe text is:\n{prompt}")
    assert analyse(tmp_path / "lake", tmp_path / "paste.md")("select count(*) from requests") == [(0,)]
