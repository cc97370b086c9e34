"""Keys never reach the lake, and users' text only as far as `store_text` allows."""

import io
import json
import tarfile

import polars as pl
import pytest

from llmortem.batch import open_batch
from llmortem.ingest.containers import Budget, members, unpacked
from llmortem.ingest.discover import spool
from llmortem.lake.store import Lake
from llmortem.lake.writing import writing
from llmortem.present.render.report_files import write_weekly_report
from llmortem.settings import Settings
from llmortem.text.redact import without_bare_keys, without_echoes, without_secrets
from llmortem.upkeep.prune import mark_everything
from llmortem.upkeep.scrub import scrub
from tests.ingest.staging import Staging
from tests.ingest.test_planted_text import found_in
from tests.lakes import analyse
from tests.readers.samples import REQUEST, chat, json_lines, lines, record

SECRET = "Zq81madeUpValue77"
INFO, ERROR = "INFO 03-14 09:26:53 [x.py:1] ", "ERROR 03-14 09:26:53 [x.py:1] "
PROMPT, ANSWER = REQUEST["messages"][0]["content"], "A private answer"
SPELLINGS = [
    "Authorization: Bearer {}", "'api_key': ['{}']", "api_key='{}'", "vllm serve m --api-key {} --port 1",
    "HF_TOKEN={}", "WANDB_KEY:  {}", "'hf_token': '{}'", "https://me:{}@host/repo", "/v1/models?key={}", "sk-{}",
    '{{\\"password\\": \\"{}\\"}}',
]  # fmt: skip


def everything_in(lake):
    tables = (json.dumps(pl.read_parquet(path).rows(), default=str) for path in lake.lake.root.rglob("*.parquet"))
    return (
        "".join(tables)
        + lake.lake.manifest_path.read_text()
        + repr([lake.lake.manifest().files, lake.lake.manifest().sources])
    )


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_secret_is_masked(spelling):
    (masked,) = without_secrets(pl.Series([spelling.format(SECRET)]))
    assert SECRET not in masked
    assert "[redacted]" in masked


def test_settings_that_only_sound_secret_are_kept():
    text = "api_key=None, max_tokens=100000, eos_token='<|im_end|>', tokenizer='org/m', 'hf_overrides': {}"
    assert without_secrets(pl.Series([text])).to_list() == [text]


@pytest.mark.parametrize("store_text", ["none", "excerpt", "all"])
def test_what_reaches_the_lake(tmp_path, store_text):
    key = f"api_key={SECRET}"
    log = lines(
        f"{INFO}non-default args: {{'api_key': ['{SECRET}']}}",
        f'INFO:     10.0.0.7:1 - "GET /v1/models?{key} HTTP/1.1" 200 OK',
        f"{INFO}Received request a: prompt: '{PROMPT} {key}', params: SamplingParams(n=1)",
        f"{INFO}Request a details: prompt: '{PROMPT}', prompt_token_ids: [1]",
        f"{INFO}Generated response a: output: '{ANSWER} {key}', finish_reason: stop",
        f"{ERROR}Dumping scheduler output: NewRequestData(prompt='{PROMPT}')",
        f"{ERROR}Invalid: [{{'type': 'missing', 'input': {{'content': '{PROMPT}'}}}}]",
        f"WARNING 03-14 09:26:53 [x.py:1] LLMatcher error: bad token after {key}",
    )
    trace = json_lines(
        record(response=chat(f"{ANSWER} {key}"), url=f"http://me:{SECRET}@llm/v1", headers={"x-api-key": SECRET}),
        record(response=chat(f"{'long ' * 99}{key} {'.' * 80}")),
        record(status=401, error=f"Bad key: Bearer {SECRET}", caller=f"sk-{SECRET}"),
    )
    files = {
        "log": log,
        "trace": trace + f'{{"request": "{PROMPT} {key}',
        "scrape": f'vllm:x{{api_key="{SECRET}",url="https://me:{SECRET}@host"}} 1\n',
        "query": json.dumps({"status": "error", "errorType": "bad", "error": key, "warnings": [key]}),
    }
    stored = everything_in(Staging(tmp_path, Settings(store_text=store_text)).read(files))
    assert SECRET not in stored
    assert (PROMPT in stored) == (store_text == "all")
    assert (ANSWER in stored) == (store_text != "none")


def test_a_prompt_that_comes_back_in_an_answer_or_an_error_is_not_stored(tmp_path):
    prompt = "Zebediah Quill has a rare illness."
    echo = {"object": "text_completion", "choices": [{"text": f"{prompt} Rest.", "finish_reason": "stop"}]}
    trace = json_lines(
        record(request={"prompt": prompt, "echo": True}, response=echo),
        record(request={"prompt": [7, 8], "echo": True}, response=echo),
        record(request={"prompt": prompt}, status=400, error=f"Cannot render {prompt} Shorten it."),
    )
    stored = everything_in(Staging(tmp_path, Settings()).read({"trace": trace}))
    assert ("Quill" in stored, " Rest." in stored, "Shorten it." in stored) == (False, True, True)


def test_piped_and_unpacked_input_is_in_no_file_that_a_kill_could_leave(tmp_path):
    packed, lake = io.BytesIO(), Lake(tmp_path)
    with tarfile.open(fileobj=packed, mode="w") as archive:
        (entry := tarfile.TarInfo("server.log")).size = len(SECRET)
        archive.addfile(entry, io.BytesIO(SECRET.encode()))
    with writing(lake):
        pipe = spool(io.BytesIO(packed.getvalue()), "stdin", lake)
        with unpacked(pipe, Budget(Settings().limits)) as (stream, budget):
            ((member, _),) = members(pipe, stream, budget, lake)
        with member.open() as file:
            assert file.read() == SECRET.encode()
        assert not any(SECRET.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("store_text", "gone"), [("excerpt", [PROMPT, "Middle"]), ("none", [PROMPT, "Middle", ANSWER])]
)
def test_a_rebuild_applies_the_present_store_text(tmp_path, store_text, gone):
    answer = f"{ANSWER} {'word ' * 40} Middle {'!' * 500}"
    (tmp_path / "in").mkdir()
    trace = (record(request=REQUEST, response=chat(answer, id_=f"chatcmpl-{n}")) for n in range(20))
    (tmp_path / "in/trace.jsonl").write_text(json_lines(*trace))
    (tmp_path / "in/server.log").write_text(
        lines(
            f"{INFO}Received request a: prompt: '{PROMPT}', params: SamplingParams(n=1)",
            f"{INFO}Generated response a: output: '{answer}', finish_reason: stop",
        )
    )
    lake, settings = Lake(tmp_path / "lake"), Settings(store_text=store_text)
    analyse(lake.root, tmp_path / "in", settings=Settings(store_text="all"))
    write_weekly_report(lake, Settings(store_text="all"), None)
    assert {place for place, _ in found_in(lake.root, [ANSWER])} >= {"staged", "tables", "reports"}
    with open_batch(lake, settings, []) as batch:
        mark_everything(lake)
        scrub(lake, settings)
        batch.find_incidents()
        assert scrub(lake, settings) == 0
    assert found_in(lake.root, gone) == set()
    assert bool(found_in(lake.root, [ANSWER])) == (store_text == "excerpt")


def test_an_error_loses_only_what_its_own_prompt_holds():
    error, prompt = "Cannot handle my diagnosis is a rare one here", "Well, my diagnosis is a rare one"
    prompts = pl.Series(["Something else", None] * 120 + [prompt])
    masked = without_echoes(pl.Series([error] * len(prompts)), prompts).to_list()
    assert masked == [error] * 240 + ["Cannot handle [redacted] here"]


@pytest.mark.parametrize(
    ("line", "masked"),
    [
        ("upstream refused q7RkZ2mWx9LpB4tN today", "upstream refused [redacted] today"),
        ("upstream refused cqM7np0uywd6Ragi.", "upstream refused [redacted]."),
        ("with tenant=W57kKFAX6SRQOHpW, ['4ajPdxiC04cd0cqh']", "with tenant=[redacted], ['[redacted]']"),
        ("in /cache/cqM7np0uywd6Ragi/a.so, torch.W57kKFAX6SRQOHpW and request 4ajPdxiC04cd0cqh", None),
        ("k3j9x0q2m8z7w1pv, A7K2M9Q4X1B8C5D3E6F0 and 9f86d081884c7d65", "[redacted], [redacted] and [redacted]"),
        ("internationalization of 1712345678901234567 at 0x00007f2c51a0b7d0 in span id 9f86d081884c7d65", None),
        ("Request failed: invalid, got k3j9x0q2m7z5w8r1b4", "Request failed: invalid, got [redacted]"),
        ("deepseekr1distillqwen32b and p2pncclconnector at 20250101T120000Z in 00007f3a2c1b4d50", None),
        ("signed with obkiqtamuzdewolpa", "signed with [redacted]"),
        ("NPUW4A8Int8DynamicMoEMethod and FlashInferFP4MoE failed", None),
        ("'Jd8-qLw2Zx_R5vKp0Ty3-HnB7uMe1CsG9oAf4WiXk6Y'", "'[redacted]'"),
        ("signed with t9Gh/Kw2ZpQx7+LmV4bRs0Ye/Nc8JuD3iAf6WoXk", "signed with [redacted]"),
        ("no /root/.triton/cache/q7RkZ2mWx9LpB4tN/kernel.json", "no /root/.triton/cache/[redacted]/kernel.json"),
        ("using lsv2_pt_0a1b2c3d4e5f60718293a4b5_c6d7e8f901", "using [redacted]"),
        ("Request q7RkZ2mWx9LpB4tN and call_Kud0j0DxWSmLzv9W5m6qVqXn are late", None),
        ("GptOssForCausalLM of Qwen/Qwen3-235B-A22B-Instruct-2507-FP8 at 0x7F2C51A0B7D0", None),
        ("undefined symbol: _ZN3c104cuda9SetDeviceEa in Cijk_Alik_Bljk_BBS_BH_MT128x128x32_MI32x32x8x1", None),
    ],
)
def test_a_random_word_is_masked_without_any_name(line, masked):
    assert without_secrets(without_bare_keys(pl.Series([line, masked or line]))).to_list() == [masked or line] * 2


@pytest.mark.parametrize("lines_between", [0, 3000])
def test_a_key_that_one_line_names_is_masked_where_it_stands_bare(tmp_path, monkeypatch, lines_between):
    monkeypatch.setattr("llmortem.ingest.source.CHUNK_LINES", 1000)
    log = lines(
        f"{INFO}non-default args: {{'model': 'tiny-model', 'api_key': ['plumquartz', 'tiny-model']}}",
        f"{INFO}Using redis://app:wombat2024@cache",
        *[f"{INFO}Still here"] * lines_between,
        f"{ERROR}Upstream refused plumquartz and wombat2024 for tiny-model.",
    )
    stored = everything_in(Staging(tmp_path, Settings()).read({"log": log}))
    assert ("plumquartz" in stored, "wombat2024" in stored) == (False, False)
    assert "Upstream refused [redacted] and [redacted] for tiny-model." in stored


def test_a_key_in_a_pasted_command_is_masked_in_its_output(tmp_path):
    paste = lines("$ vllm serve org/m --api-key plumquartz", f"{ERROR}ValueError: cannot use plumquartz here")
    assert "cannot use [redacted] here" in everything_in(Staging(tmp_path, Settings()).read({"paste.txt": paste}))
