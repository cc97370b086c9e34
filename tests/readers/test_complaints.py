"""A report's symptom and its contrast give a suspected cause, and a way round."""

import json

import pytest

from llmortem.catalog import CAUSES, Run
from llmortem.catalog.described import described_symptoms
from llmortem.catalog.suspects import advice_from_contrast, suspects
from llmortem.readers.pastes.complaints import find_complaint
from llmortem.readers.pastes.contrasts import contrast_in
from llmortem.readers.pastes.facts import facts_in
from tests.detect.test_reports import fenced, sentences
from tests.lakes import analyse
from tests.readers.samples import chat
from tests.telemetry import Log


def assert_suspected(tmp_path, title, block, cause, advice):
    (tmp_path / "paste.md").write_text(f"[Bug]: {title}\n\n{fenced(block)}\n")
    (found,) = analyse(tmp_path / "lake", tmp_path / "paste.md")("select cause, confidence, next_step from incidents")
    assert found[:2] == (cause, "suspected")
    assert advice in found[2]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("Our GSM8K score fell by ten points.", "numerical_corruption"),
        ("Lower accuracy with an FP8 KV cache", "kv_quantization"),
        ("Nonsense answers\nThe bf16 checkpoint is fine, and the GPTQ one is not.", "weight_quantization"),
        ("Nonsense from the NVFP4 model with the CUTLASS MoE kernels", "numerical_corruption"),
        ("Wrong results behind NIXL", "kv_transfer_failure"),
        ("We get NCCL_ERROR_SYSTEM_ERROR with the new image", "distributed_failure"),
        ("Empty arguments in streamed tool calls", "tool_parser_failure"),
        ("A missing <think> tag after a tool call", "reasoning_parser_mismatch"),
        ("The reasoning parser bypasses the JSON schema", "grammar_desync"),
        ("Throughput is poor on our cluster", "unexplained_slowdown"),
        ("Throughput is poor\nDowngrading restores it.", "restart_regression"),
        ("A latency regression of 40% with EAGLE", "speculation_collapse"),
        ("EAGLE is slower than in 0.24.0", "restart_regression"),
        ("With EAGLE, throughput drops when enabling async scheduling", "engine_slowdown"),
        ("The first request after start-up takes much longer", "engine_slowdown"),
        ("Loading the weights is slow", "startup_timeout"),
        ("A low acc length with the hierarchical cache", "speculation_collapse"),
        ("The hit rate stays at 0", "prefix_cache_collapse"),
        ("High TTFT at a concurrency of 200", "prefill_saturation"),
        ("[Bug] Odd\nIt gets slower. Each answer is slow. Perhaps a NaN is involved.", "unexplained_slowdown"),
        ("The checkpoint takes 20+ minutes to load", "startup_timeout"),
        ("Batch invariance breaks on our GPUs", "numerical_corruption"),
        ("Nonsense from the AWQ model\nOn 0.24.0 it works.", "numerical_corruption"),
        ("The Hermes tool parser crashes under load", "tool_parser_failure"),
        ("[Bug] It does not stop when response_format is set", "grammar_desync"),
        ("Repetitive decoding on long pages", "repetition_loop"),
        ("It repeats the <|begin_of_text|> token", "numerical_corruption"),
        ("Gibberish at a repetition_penalty of 1.8", "sampling_misconfigured"),
        ("Gibberish at temperature 1.5 with LoRA", "numerical_corruption"),
        ("Our EAGLE head accepts no drafts", "speculation_collapse"),
        ("Zero accepted tokens with MTP", "speculation_collapse"),
        ("The reranker gives identical scores", "numerical_corruption"),
        ("Responses leak between concurrent callers", "numerical_corruption"),
        ("The model cannot see our images", "numerical_corruption"),
        ("Emoji are broken in the stream", "detokenizer_failure"),
        ("It keeps writing past <|im_end|>", "missing_stop_token"),
        ("The response is truncated", "max_tokens_truncation"),
        ("[Bug] Our model does not work with guided_json", "grammar_desync"),
        ("EAGLE doesnt improve the throughput", "speculation_collapse"),
        ("Latency grows with each image", "engine_slowdown"),
        ("It is slower than llama.cpp", "engine_slowdown"),
        ("TTFT is high after the previous request", "unexplained_slowdown"),
        ("Decoding stalls while a long prompt runs", "prefill_interference"),
        ("Requests are handled one by one", "concurrency_cap"),
        ("All requests go to one replica", "uneven_routing"),
        ("[Bug] Our new model\n\nOn our cluster the answers are **different** each time at temperature 0.",
         "numerical_corruption"),
        ("[Bug] Garbage\n\nThe answers are garbled when we use an fp8 KV cache.", "kv_quantization"),
        ("[Bug] Odd\n" + "Vulnerability Spectre:      Not affected\n" * 300 + "It hangs.", "engine_stall"),
        ("Repetitive warnings in the log", None),
        ("Does an FP8 KV cache lower the accuracy?", None),
        ("How do I avoid slow starts in vLLM?", None),
        ("[Performance]: Reduce the high overhead of the sampler", None),
        ("There is no drop in throughput, and it is not slow.", None),
    ],
)  # fmt: skip
def test_a_symptom_and_its_contrast_name_the_cause(text, cause):
    found = find_complaint(sentences(text), [], [])
    assert (found and found.symptom.cause) == cause


@pytest.mark.parametrize(
    ("text", "blamed", "works"),
    [
        ("Garbage\nIt is fine with `--enforce-eager`.", ["graphs"], "with --enforce-eager"),
        ("It hangs\nIt works without --enable-eplb.", ["balancer"], "without --enable-eplb"),
        ("Garbage\nVLLM_ROCM_USE_AITER=0 fixes it.", ["aiter"], "with VLLM_ROCM_USE_AITER=0"),
        ("Garbage\nIt does not work with `--enforce-eager` either.", [], None),
        ("Garbage\nIt does **not** work with `--enforce-eager`.", [], None),
        ("Garbage\nMy script works with --fixed 1, and a smaller --max-model-len works.", [], None),
        ("Garbage without prefix caching", [], None),
        ("Garbage, but it works with --enforce-eager", ["graphs"], "with --enforce-eager"),
        ("Garbage\nAdding --enforce-eager helps.", ["graphs"], "with --enforce-eager"),
        ("Garbage\nWith enforce_eager=True the output is as expected.", ["graphs"], None),
        ("Garbage with TP=2\nWith --tensor-parallel-size 2 the first answer is correct.", ["tensor_parallel"], None),
        ("EngineCore_DP0 and Worker_TP1_EP1 hang", [], None),
        ("Garbage\nIt happens with LoRA. It also happens without LoRA.", [], None),
        ("Garbage with TP=2 and FlashInfer MoE (Ray works fine)", ["moe_kernels", "tensor_parallel"], None),
    ],
)
def test_a_contrast_blames_a_feature_and_gives_a_way_round(text, blamed, works):
    assert contrast_in(sentences(text)) == (blamed, works)


def test_of_two_releases_that_are_compared_the_older_worked():
    facts = facts_in(sentences("SGLang is slower in 0.5.9 than in 0.5.4."), "")
    assert (facts["version"], facts["worked_on"]) == ("0.5.9", "0.5.4")
    assert "is_regression" not in facts_in(sentences("MTP gives a latency regression."), "")


@pytest.mark.parametrize(
    ("text", "fact", "value"),
    [
        ("On 0.24.0 and 0.25.0 it garbles prompts longer than a page.", "worked_on", None),
        ("vLLM 0.25.0 is slow. I tried downgrading to 0.24.0, but it did not help.", "worked_on", None),
        ("From 0.22.0 to 0.24.0 it is slower than 0.21.0.", "worked_on", "0.21.0"),
        ("It is garbled after updating the weights.", "is_regression", None),
        ("Garbage with VLLM_USE_FLASHINFER_MOE_FP8=1", "blamed_flag", "VLLM_USE_FLASHINFER_MOE_FP8"),
        ("It may be a regression in the kernels.", "is_regression", None),
        ("Logprobs cause a 70x TTFT regression.", "is_regression", None),
        ("A recent PR breaks Whisper.", "is_regression", True),
        ("Empty answers with --reasoning-config", "blamed_flag", "--reasoning-config"),
        ("Empty answers without --reasoning-config", "blamed_flag", None),
        ("--reasoning-config is ignored", "blamed_flag", None),
        ("Empty answers with --reasoning-parser", "blamed_flag", None),
    ],
)
def test_a_report_is_credited_only_with_what_it_says(text, fact, value):
    assert facts_in(sentences(text), "").get(fact) == value


def test_the_way_round_is_for_the_engine_and_the_cause():
    def advice(cause, engine, blamed):
        return " ".join(advice_from_contrast(cause, Run({"engine": engine, "args": json.dumps({"blamed": blamed})})))

    assert "--disable-radix-cache" in advice("numerical_corruption", "sglang", "prefix_cache")
    assert "--no-enable-prefix-caching" in advice("numerical_corruption", "vllm", "prefix_cache")
    assert advice("prefix_cache_collapse", "vllm", "prefix_cache") == ""
    assert advice("tool_parser_failure", "vllm", "small_weights") == ""


def test_the_catalogue_names_only_causes_and_suspects_that_exist():
    assert {cause for one in described_symptoms() for cause in (*one.refines, *one.outranks)} <= set(CAUSES)
    assert {one.is_told_by for one in suspects().values()} <= {"", *CAUSES}
    assert {one.blames for one in described_symptoms() if one.blames.isidentifier()} <= set(suspects())


def test_the_evidence_quotes_the_complaint_and_neither_a_prompt_nor_a_secret():
    def quote(text):
        return find_complaint(sentences(text), [], []).quote

    assert quote("Since Monday the throughput has dropped, says Ann.") == "throughput has dropped"
    assert "salary" not in quote('Accuracy on "what is the salary of our chief" is poor.')
    assert "hunter2" not in quote("With api_key=hunter2hunter2,throughput is poor.")


@pytest.mark.parametrize(
    ("shown", "title", "cause", "advice"),
    [
        (json.dumps(chat("The the of a", finish="length")), "Wrong output with LoRA", "numerical_corruption",
         "drop --enable-lora"),
        (json.dumps(chat("!" * 40)), "Garbage with an fp8 KV cache", "kv_quantization", "--kv-cache-dtype auto"),
        ("Error: the agent could not run its tool", "Malformed tool calls when streaming", "tool_parser_failure",
         "`stream` false"),
        (json.dumps(chat("Hm.</think>{")), "Structured output is ignored", "grammar_desync", "structured requests"),
        ("Mean TTFT (ms): 9100", "The first request is slow", "engine_slowdown", "warm-up"),
        ("A\nB", "Outputs vary at temperature 0", "numerical_corruption", "VLLM_BATCH_INVARIANT"),
        ("0.92", "Embeddings differ from Hugging Face's", "numerical_corruption", "compare the inputs"),
        ("0.92", "Loading is slow", "startup_timeout", "local disk"),
        ('Traceback (most recent call last):\n  File "/app/agent.py", line 9, in main\nIndexError: no such call',
         "Tool calls are missing", "tool_parser_failure", "tool parser"),
        ('Traceback (most recent call last):\n  File "/v/site-packages/torch/testing/_comparison.py", line 9, in f\n'
         "AssertionError: Tensor-likes are not close!", "Poor accuracy with DeepGEMM", "numerical_corruption",
         "DEEP_GEMM=0"),
    ],
)  # fmt: skip
def test_what_a_report_shows_does_not_displace_what_it_is_about(tmp_path, shown, title, cause, advice):
    assert_suspected(tmp_path, title, shown, cause, advice)


@pytest.mark.parametrize(
    ("title", "typed", "cause", "advice"),
    [
        ("Gibberish", "params = SamplingParams(repetition_penalty=1.8)", "sampling_misconfigured",
         "`repetition_penalty`"),
        ("Gibberish", "params = SamplingParams(temperature=0.7)", "numerical_corruption", "--enforce-eager"),
        ("The content is null", "vllm serve Qwen/Qwen3-4B-Instruct-2507 --reasoning-parser deepseek_r1",
         "reasoning_parser_mismatch", "Drop --reasoning-parser"),
        ("Thinking leaks into the content", "vllm serve zai-org/GLM-4.7 --port 80", "reasoning_parser_mismatch",
         "--reasoning-parser to glm45"),
        ("reasoning_content is missing", "vllm serve m --reasoning-parser qwen3", "reasoning_parser_mismatch",
         "Read the field `reasoning`"),
        ("Tool calls are missing", "vllm serve Qwen/Qwen3-Coder-30B --tool-call-parser hermes", "tool_parser_failure",
         "to qwen3_coder"),
        ("MTP does not work", 'vllm:spec_decode_num_accepted_tokens_total{engine="0"} 0.0', "speculation_collapse",
         "MTP head"),
        ("The reranker's scores are all the same", "vllm serve m --port 80", "numerical_corruption", "--hf-overrides"),
    ],
)  # fmt: skip
def test_what_was_typed_tells_why_the_symptom_is_there(tmp_path, title, typed, cause, advice):
    assert_suspected(tmp_path, title, typed, cause, advice)


@pytest.mark.parametrize(
    ("opening", "causes"),
    [
        ("Starting vLLM, which takes a long time...", []),
        ("=== High latency benchmark ===", []),
        ("Test 3: accuracy at low temperature", []),
        ("Its throughput is high and its latency is low.", []),
        ("Our throughput is poor.", [("unexplained_slowdown",)]),
    ],
)
def test_a_scripts_banner_above_a_healthy_log_is_no_complaint(tmp_path, opening, causes):
    log = Log().launch().stats(10, 60).save(tmp_path / "job.log")
    log.write_text(f"{opening}\n{log.read_text()}")
    assert analyse(tmp_path / "lake", log)("select cause from incidents") == causes


def test_a_refused_request_does_not_hide_a_complaint_of_slowness(tmp_path):
    refusal = "ERROR 05-05 10:00:00 [serving.py:1] Error with model message='The model `x` does not exist.' code=404"
    (tmp_path / "paste.md").write_text(f"[Bug]: Decoding is slow\n\n{fenced(refusal)}\n")
    found = analyse(tmp_path / "lake", tmp_path / "paste.md")("select cause, confidence from incidents order by cause")
    assert found == [("invalid_request", "likely"), ("unexplained_slowdown", "suspected")]
