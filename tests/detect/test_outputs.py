"""What single answers are taken for. Each is alone in its hour, so that no neighbour speaks for it."""

import base64
import json
import random

import pytest

from tests.lakes import analyse
from tests.telemetry import PROSE, Log, exchange, failure, save_trace, stream

SCHEMA = {"response_format": {"type": "json_object"}}
TOOLS = {"tools": [{"type": "function"}]}
_random = random.Random(1)


def call(arguments):
    return {"tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}


def cut(content, **options):
    return lambda at, id_: exchange(at, content, "length", id_=id_, **options)


def whole(content, finish="stop", **options):
    return lambda at, id_: exchange(at, content, finish, id_=id_, **options)


def streamed(deltas, **options):
    return lambda at, id_: stream(at, deltas, id_=id_, **options)


def failed(error, **options):
    return lambda at, id_: failure(at, error, **options) | {"request_id": id_}


TABLE = "| id | state | owner |\n|---|---|---|\n" + "".join(f"| {n} | open | nobody |\n" for n in range(60))
CHORUS = "Row, row, down the stream we go,\nround and round and to and fro.\n"
SALAD = "theпоря 관련ment اللstructure 的ทุกing आपkeysдом نظرowany тестを 회사ation " * 2
STEMS = ["lan", "Ver", "hin", "mor", "cab", "tre", "gau", "orch", "skim", "fen"]
ENDINGS = ["tern", "dict", "ge", "occo", "inet", "aty", "ard", "nel", "age"]
WORDS = " ".join([PROSE, *(stem + ending for stem in STEMS for ending in ENDINGS)])
ANALYSIS, FINAL = f"<|channel|>analysis<|message|>{PROSE}", "<|end|><|start|>assistant<|channel|>final<|message|>It is"
STEPS = "".join(f"{n}. Open drawer {n * n}, and put the {n * 7} socks that are left into it.\n" for n in range(1, 90))


def raw(text, finish):
    body = {"object": "text_completion", "choices": [{"text": text, "finish_reason": finish}]}
    return lambda at, id_: exchange(at, "", finish, id_=id_) | {"response": body | {"id": id_}}


CASES = {
    "word salad": (whole(WORDS), "word_salad", "sampling_misconfigured"),
    "word salad when greedy": (whole(WORDS, temperature=0), "word_salad", "numerical_corruption"),
    "a salad of scripts when hot": (cut(SALAD, temperature=2), "script_salad", "sampling_misconfigured"),
    "a list of words": (whole(WORDS.replace(" ", ", ")), None, None),
    "raw channels": (raw(f"{ANALYSIS}{FINAL} nine.", "stop"), None, None),
    "raw channels, cut in the answer": (raw(ANALYSIS + FINAL, "length"), "cut_off", "max_tokens_truncation"),
    "raw channels, cut before it": (raw(ANALYSIS, "length"), "reasoning_cut_off", "reasoning_budget_exhausted"),
    "the same without special tokens": (
        raw(f"analysis{PROSE}", "length"),
        "reasoning_cut_off",
        "reasoning_budget_exhausted",
    ),
    "a formulaic answer with no finish reason": (whole(STEPS, None, max_tokens=9000), None, None),
    "prose": (whole(PROSE), None, None),
    "a closing banner": (whole(f"{PROSE}\n{'!' * 60}"), None, None),
    "a rule": (whole(f"Title\n{'-' * 150}\n{PROSE}"), None, None),
    "a table": (whole(TABLE), None, None),
    "a chorus": (whole(CHORUS * 6), None, None),
    "base64": (whole(base64.b64encode(_random.randbytes(900)).decode()), None, None),
    "an array of zeros": (whole(json.dumps([0] * 300), **SCHEMA), None, None),
    "a phrase book": (
        whole("Hello is привет in Russian, مرحبا in Arabic, 你好 in Chinese and 안녕 in Korean."),
        None,
        None,
    ),
    "a classifier": (cut("B", max_tokens=1), None, None),
    "a benchmark": (cut("the the " * 100, ignore_eos=True), None, None),
    "a tool call": (whole(None, "tool_calls", message=call('{"city": "Oslo"}'), **TOOLS), None, None),
    "talk of markers": (whole("Llama ends a turn with `<|eot_id|>`, and Qwen calls with `<tool_call>`."), None, None),
    "one excited JSON string": (whole('{"mood": "!!!!!"}', **SCHEMA), None, None),
    "an answer that quotes an error": (
        whole("You saw: torch.OutOfMemoryError: CUDA out of memory. Use less."),
        None,
        None,
    ),
    "cut JSON records": (
        cut(json.dumps([{"id": n, "state": "open"} for n in range(90)])[:-9]),
        "cut_off",
        "max_tokens_truncation",
    ),
    "a call after a sentence": (
        whole('I will check. <tool_call>\n{"name": "f"}', **TOOLS),
        "tool_call_as_text",
        "tool_parser_failure",
    ),
    "a call as bare JSON": (
        whole('{"type": "function", "name": "f", "parameters": {}}', **TOOLS),
        "tool_call_as_text",
        "tool_parser_failure",
    ),
    "a pythonic call after prose": (
        whole('I will look.\n\n[weather(city="Oslo")]', **TOOLS),
        "tool_call_as_text",
        "tool_parser_failure",
    ),
    "a step marker": (cut("Use sorted. <step> Source: user\n\nThanks, and"), "ran_past_turn", "missing_stop_token"),
    "a pythonic call": (whole('[weather(city="Oslo")]', **TOOLS), "tool_call_as_text", "tool_parser_failure"),
    "a promised call": (whole("", "tool_calls", **TOOLS), "broken_tool_call", "tool_parser_failure"),
    "a leaked channel": (
        whole("analysisIt is Paris.assistantfinalParis."),
        "reasoning_in_answer",
        "reasoning_parser_mismatch",
    ),
    "a cut table": (cut(TABLE), "cut_off", "max_tokens_truncation"),
    "cut prose": (cut(PROSE[:-20]), "cut_off", "max_tokens_truncation"),
    "a cut tool call": (cut(None, message=call('{"city": "Os'), **TOOLS), "cut_off", "max_tokens_truncation"),
    "only bangs": (cut("!" * 10, max_tokens=10), "character_run", "numerical_corruption"),
    "words, then bangs": (cut("Sure" + "!" * 300), "character_run", "numerical_corruption"),
    "bangs in reasoning": (cut(None, message={"reasoning": "Hm" + "!" * 99}), "character_run", "numerical_corruption"),
    "bangs in arguments": (
        cut(None, message=call('{"a": "' + "!" * 99), **TOOLS),
        "character_run",
        "numerical_corruption",
    ),
    "a long JSON string of bangs": (
        whole('{"a": "' + "!" * 40 + '"}', **SCHEMA),
        "character_run",
        "numerical_corruption",
    ),
    "a salad": (cut(SALAD), "script_salad", "numerical_corruption"),
    "only empty deltas": (streamed([""] * 80), "empty_output", "numerical_corruption"),
    "a word loop": (cut(PROSE + " and then" * 50), "loop", "repetition_loop"),
    "a Chinese loop": (cut("好的，" + "我们需要考虑这个问题，" * 30), "loop", "repetition_loop"),
    "an Arabic loop": (cut("نعم " + "هذا هو الجواب الصحيح " * 20), "loop", "repetition_loop"),
    "a paragraph loop": (cut((PROSE + "\n\n") * 4), "loop", "repetition_loop"),
    "a counting loop": (cut("".join(f"{n}. See the next step.\n" for n in range(1, 90))), "loop", "repetition_loop"),
    "a loop in reasoning": (cut(None, message={"reasoning": "Wait, let me check. " * 40}), "loop", "repetition_loop"),
    "whitespace": (cut('{"a": 1,' + "\n \t" * 60, **SCHEMA), "whitespace_runaway", "grammar_whitespace_runaway"),
    "a new turn": (cut(f"{PROSE}<|im_end|>\n<|im_start|>user\nMore?"), "ran_past_turn", "missing_stop_token"),
    "an empty tail": (streamed(["Done", "."] + [""] * 60), "empty_tail", "missing_stop_token"),
    "unfinished thought": (
        cut(None, message={"reasoning": PROSE[:-9]}, usage={"completion_tokens": 50}),
        "reasoning_cut_off",
        "reasoning_budget_exhausted",
    ),
    "an open think block": (cut("<think>" + PROSE[:-9]), "reasoning_cut_off", "reasoning_budget_exhausted"),
    "a misfiled answer": (
        whole(None, message={"reasoning_content": PROSE}),
        "answer_in_reasoning",
        "reasoning_parser_mismatch",
    ),
    "a stray marker": (whole(f"Let me see.\n</think>\n\n{PROSE}"), "reasoning_in_answer", "reasoning_parser_mismatch"),
    "a call as text": (
        whole('<tool_call>\n{"name": "f"}\n</tool_call>', **TOOLS),
        "tool_call_as_text",
        "tool_parser_failure",
    ),
    "broken arguments": (
        whole(None, "tool_calls", message=call('{"a": }'), **TOOLS),
        "broken_tool_call",
        "tool_parser_failure",
    ),
    "broken JSON": (whole('{"a": 1,, "b"}', **SCHEMA), "broken_json", "grammar_desync"),
    "garbled text": (whole("今天�天气�很好�我们去公园。"), "garbled_text", "detokenizer_failure"),
    "an empty answer": (whole(""), "early_stop", "unknown"),
    "too long": (
        failed("This model's maximum context length is 8 tokens.", status=400),
        "refused",
        "context_length_exceeded",
    ),
    "a refusal that quotes a crash": (
        failed("bad value: CUDA out of memory", status=400),
        "refused",
        "invalid_request",
    ),
    "a timeout": (failed("ReadTimeout", took=30), "timeout", "client_timeout"),
    "a strange 500": (failed("the moon is wrong", status=500), "server_error", "unknown"),
}


@pytest.fixture(scope="module")
def verdicts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outputs")
    records = [make(1500 * n, f"case {name}") for n, (name, (make, *_)) in enumerate(CASES.items())]
    sql = analyse(folder / "lake", save_trace(folder / "in/trace.jsonl", records))
    return {
        id_.removeprefix("case "): rest
        for id_, *rest in sql("select request_id, symptom, cause, incident_id from requests")
    }


@pytest.mark.parametrize("name", CASES)
def test_an_answer_gets_its_symptom_and_cause(verdicts, name):
    symptom, cause, incident = verdicts[name]
    assert (symptom, cause) == CASES[name][1:]
    assert (incident is None) == (cause is None)


def test_neighbours_settle_a_short_string_of_bangs(tmp_path):
    odd = '{"mood": "!!!!!"}'
    records = [
        exchange(0, odd, id_="beside", **SCHEMA),
        stream(5, [""] * 80),
        exchange(3000, odd, id_="alone", **SCHEMA),
    ]
    records += [exchange(6000 + n, odd, id_=f"several-{n}", **SCHEMA) for n in range(3)]
    causes = dict(
        analyse(tmp_path / "lake", save_trace(tmp_path / "t.jsonl", records))("select request_id, cause from requests")
    )
    assert (causes["beside"], causes["alone"], causes["several-0"]) == (
        "numerical_corruption",
        None,
        "numerical_corruption",
    )


def test_a_mild_salad_counts_beside_a_strong_one(tmp_path):
    mild = "Air grandfather group ปร addColumn 罢了 дом نظر Schul"
    records = [exchange(at, text, "length", id_=f"at-{at}") for at, text in ((0, SALAD), (9, mild), (3000, mild))]
    sql = analyse(tmp_path / "lake", save_trace(tmp_path / "t.jsonl", records))
    assert sql("select symptom from requests order by started_at") == [("script_salad",)] * 2 + [("cut_off",)]


@pytest.mark.parametrize(
    ("parser", "cause"), [("qwen3", "reasoning_parser_mismatch"), ("minimax_m2_append_think", None), (None, None)]
)
def test_a_whole_block_of_thinking_is_a_fault_only_under_a_parser(tmp_path, parser, cause):
    Log().launch(reasoning_parser=parser).stats(10, 90).save(tmp_path / "in/server.log")
    save_trace(tmp_path / "in/t.jsonl", [exchange(30, f"<think>Let me see.</think>{PROSE}")])
    assert analyse(tmp_path / "lake", tmp_path / "in")("select cause from requests") == [(cause,)]


def test_a_checkpoint_named_for_its_quantization_is_compared_with_its_original(tmp_path):
    log = Log().launch(0, model="vendor/Gem-4B-NVFP4", quantization="modelopt").launch(600, model="org/gem-4b-it")
    log.stats(610, 700).save(tmp_path / "in/server.log")
    records = [exchange(20 + n, "So " + "on and " * 200, "length") for n in range(4)]
    save_trace(tmp_path / "in/t.jsonl", records + [exchange(620 + n) for n in range(4)])
    assert analyse(tmp_path / "lake", tmp_path / "in")("select cause from incidents") == [("weight_quantization",)]


@pytest.mark.parametrize(("garbage", "cause"), [(SALAD, "weight_quantization"), ("!" * 300, "numerical_corruption")])
def test_float16_that_came_with_the_weights_is_blamed_only_for_token_zero(tmp_path, garbage, cause):
    log = Log().launch(0, quantization="awq", dtype="float16").launch(600, dtype="bfloat16")
    log.stats(610, 700).save(tmp_path / "in/server.log")
    records = [exchange(20 + n, garbage, "length") for n in range(4)]
    save_trace(tmp_path / "in/t.jsonl", records + [exchange(620 + n) for n in range(4)])
    assert analyse(tmp_path / "lake", tmp_path / "in")("select cause from incidents") == [(cause,)]


@pytest.mark.parametrize(("failed_at", "cause"), [(49, "grammar_desync"), (25, "unknown")])
def test_a_500_without_an_id_follows_from_a_token_rejected_at_that_moment(tmp_path, failed_at, cause):
    rejected = "Failed to advance FSM for request chatcmpl-a1 for tokens 763. Please file an issue."
    Log().launch().stats(10, 90).say(50, rejected, "ERROR").save(tmp_path / "in/server.log")
    save_trace(tmp_path / "in/t.jsonl", [failure(failed_at, "Internal server error", status=500), exchange(60)])
    assert analyse(tmp_path / "lake", tmp_path / "in")("select cause from incidents") == [(cause,)]


def test_a_refusal_kept_without_a_time_explains_the_logs_bare_400(tmp_path):
    Log().launch().stats(10, 90).access(50, 400).save(tmp_path / "in/server.log")
    error = {"error": {"message": "The schema has features not supported by xgrammar."}}
    (tmp_path / "in/client.txt").write_text(f"openai.BadRequestError: Error code: 400 - {error}\n")
    assert analyse(tmp_path / "lake", tmp_path / "in")("select distinct cause from incidents") == [
        ("grammar_unsupported",)
    ]
