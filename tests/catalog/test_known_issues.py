import json
import re

import pytest
from packaging.version import Version

from llmortem.catalog import CAUSES, Run
from llmortem.catalog.conditions import parts_of
from llmortem.catalog.known_issues import issues_of, resembling
from tests.lakes import analyse

PER_LAYER = "AmbiguousGlobalPerLayerAttributeError: 'head_dim' is a per-layer attribute"
ILLEGAL = "CUDA error: an illegal memory access was encountered"
MTP = {"model": "Qwen/Qwen3.5-27B", "speculative_config": {"method": "mtp"}}


def run(version=None, **args):
    return Run({"engine": "vllm", "version": version, "args": json.dumps(args)})


@pytest.mark.parametrize("engine", ["vllm", "sglang", "tensorrt-llm"])
def test_every_entry_can_be_found_and_is_in_order(engine):
    issues = issues_of(engine).issue
    assert len({issue.thread for issue in issues}) == len(issues)
    for issue in issues:
        assert issue.error or issue.causes, issue
        assert set(issue.causes) <= set(CAUSES), issue
        assert not any(re.search(pattern, "RuntimeError: it failed") for pattern in parts_of(issue.error)), issue
        releases = [Version(text) for text in (issue.worked_in, *issue.seen_in, issue.fixed_in) if text]
        assert releases == sorted(set(releases)), issue


@pytest.mark.parametrize(
    ("cause", "server", "errors", "thread", "is_match"),
    [
        ("version_mismatch", run("0.27.1"), PER_LAYER, 51744, True),
        ("version_mismatch", run(), PER_LAYER, 51744, False),
        ("version_mismatch", run("0.28.0"), PER_LAYER, 51744, None),
        ("kernel_fault", run("0.25.1", **MTP), ILLEGAL, 34948, True),
        ("kernel_fault", run(**MTP), ILLEGAL, 34948, True),
        ("kernel_fault", run("0.36.0", **MTP), ILLEGAL, 34948, False),
        ("kernel_fault", run("0.25.1", model="Qwen/Qwen3.5-27B"), ILLEGAL, 34948, None),
        ("kernel_fault", run("0.25.1", **MTP | {"model": "acme/heron"}), ILLEGAL, 34948, None),
        ("kernel_fault", run("0.28.0", model="Nemotron-3.5", gpu="Jetson Thor"), ILLEGAL, 55406, True),
        ("kernel_fault", run("0.28.0", model="Nemotron-3.5"), ILLEGAL, 55406, False),
        ("kernel_fault", run("0.28.0", model="Nemotron-3.5", gpu="H100"), ILLEGAL, 55406, None),
        ("missing_stop_token", run("0.26.0", model="google/gemma-4-31B-it"), "", 49955, False),
        ("missing_stop_token", run("0.36.0", model="google/gemma-4-31B-it"), "", 49955, None),
        ("gpu_oom", run("0.26.0", model="google/gemma-4-31B-it"), "", 49955, None),
    ],
)
def test_an_issue_is_a_match_a_hint_or_left_out(cause, server, errors, thread, is_match):
    found = {int(issue.url.rpartition("/")[2]): issue.is_match for issue in resembling(cause, server, errors)}
    assert found.get(thread) is is_match


def test_a_workaround_that_the_release_refuses_is_left_out():
    def advice(version):
        server = run(version, model="acme/heron", speculative_config="dflash")
        return " ".join(issue.advice for issue in resembling("speculation_collapse", server, ""))

    assert "VLLM_USE_V2_MODEL_RUNNER=0" in advice("0.25.1")
    assert "VLLM_USE_V2_MODEL_RUNNER" not in advice("0.36.0")


@pytest.mark.parametrize(("version", "is_match"), [("0.16.0", True), ("0.36.0", False)])
def test_a_bug_that_only_its_frames_identify_reaches_the_incident(tmp_path, version, is_match):
    lines = [
        "EngineCore failed to start.",
        "Traceback (most recent call last):",
        '  File "/venv/vllm/model_executor/layers/mamba/ops/causal_conv1d.py", line 1160, in causal_conv1d_update',
        "    assert num_cache_lines >= batch",
        "AssertionError",
    ]
    (tmp_path / "server.log").write_text(
        f"INFO 03-01 06:00:00 [api_server.py:88] vLLM API server version {version}\n"
        + "".join(f"ERROR 03-01 06:00:20 [core.py:14] {line}\n" for line in lines)
    )
    query = analyse(tmp_path / "lake", tmp_path / "server.log")
    ((next_step,),) = query("select next_step from incidents")
    ((statement,),) = query("select statement from evidence where role = 'known_issue'")
    assert statement.endswith("https://github.com/vllm-project/vllm/issues/34094")
    assert ("issues/34094" in next_step) is is_match
