"""Keys never reach the lake, and users' text only as far as `store_text` allows."""

import json

import polars as pl
import pytest

from llmortem.settings import Settings
from llmortem.text.redact import without_secrets
from tests.ingest.staging import Staging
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
