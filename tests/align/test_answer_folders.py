"""Folders that hold an answer each are not servers, and those that someone compares still are."""

import polars as pl
import pytest

from llmortem.align.answer_folders import gather_answers
from tests.lakes import analyse
from tests.telemetry import exchange, save_trace

SIX = range(6)


@pytest.mark.parametrize(
    ("homes", "requests", "expected"),
    [
        (["/e/task_01/seed_0", "/e/task_02/seed_0"], 50, {"/e"}),
        ([f"/e/{kind}/sample-{n}" for kind in ("fp8", "bf16") for n in (1, 2)], 1, {"/e/fp8", "/e/bf16"}),
        ([f"/e/django__django-{n}/out1" for n in SIX], 3, {"/e/out1"}),
        (["/e/before", "/e/after"], 1, None),
        ([f"/e/replica-{n}" for n in SIX], 1, None),
        ([f"/e/tp{n}" for n in SIX], 200, None),
        (["/logged/task_1", "/logged/task_2"], 1, None),
    ],
)
def test_which_folders_are_dropped(homes, requests, expected):
    rows = [{"home": home, "role": "requests"} for home in homes]
    rows += [{"home": f"/logged/task_{n}", "role": "log"} for n in (1, 2)]
    segments = pl.DataFrame(rows).with_columns(model=pl.lit("m"), rows=requests, stem=pl.lit("r"), source="home")
    assert set(gather_answers(segments).filter(role="requests")["home"]) == (expected or set(homes))


def test_each_model_is_one_server(tmp_path):
    for n in range(4):
        answer = exchange(n, "!" * 50, "length", model=f"org/{'llama' if n % 2 else 'qwen'}")
        save_trace(tmp_path / f"in/task_{n}/seed_0/response.jsonl", [answer])
    sql = analyse(tmp_path / "lake", *(tmp_path / "in").iterdir())
    assert sql("select server, affected_requests from incidents order by 1") == [("llama", 2), ("qwen", 2)]
