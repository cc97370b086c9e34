"""Where no rule names a report's cause, it gets that of the public reports which it reads like."""

import importlib.util
from pathlib import Path

import polars as pl
import pytest

from llmortem.catalog import CAUSES
from llmortem.measures import likeness
from tests.detect.test_reports import fenced, traceback
from tests.lakes import analyse

SCRIPTS = Path(__file__).parents[2] / "scripts"
GUESS = "This one is a guess"


def verdict(tmp_path, text):
    (tmp_path / "paste.md").write_text(text)
    ask = analyse(tmp_path / "lake", tmp_path / "paste.md")
    ((cause, confidence, step),) = ask("select cause, confidence, next_step from incidents")
    return cause, confidence, step, " ".join(statement for (statement,) in ask("select statement from evidence"))


@pytest.mark.parametrize(
    ("title", "cause", "advice"),
    [
        (
            "The usage field lacks prompt_tokens_details in the chat completions API",
            "request_handler_bug",
            "mishandle an option",
        ),
        ("Cannot import AutoProcessor with this version of transformers", "version_mismatch", "whole log"),
        ("The second node never joins the Ray cluster", "distributed_failure", "NCCL_SOCKET_IFNAME"),
    ],
)
def test_a_report_that_fits_no_rule_gets_a_guess_that_says_so(tmp_path, title, cause, advice):
    found, confidence, step, evidence = verdict(tmp_path, f"[Bug]: {title}\n")
    assert (found, confidence) == (cause, "suspected")
    assert advice in step
    assert GUESS in evidence
    assert likeness.OPENING not in evidence


@pytest.mark.parametrize("title", ["Something is odd", "A typo in the docs"])
def test_a_report_without_a_symptom_stays_unknown(tmp_path, title):
    assert verdict(tmp_path, f"[Bug]: {title}\n")[0] == "unknown"


def test_a_known_error_keeps_its_cause_in_a_report_about_something_else(tmp_path):
    error = traceback("vllm/config/model.py:__init__", error="ImportError: cannot import name 'X' from 'transformers'")
    text = "[Bug]: NIXL and Mooncake disaggregation\n\nWe use the NIXL connector for the KV transfer over RDMA."
    cause, confidence, _, evidence = verdict(tmp_path, f"{text}\n\n{fenced(error)}")
    assert (cause, confidence) == ("version_mismatch", "likely")
    assert GUESS not in evidence


def test_a_weak_likeness_does_not_replace_the_guess_of_a_rule(tmp_path):
    assert verdict(tmp_path, "[Bug]: --enable-lora is incompatible with --enable-sleep-mode")[0] == "bad_configuration"


def test_no_guess_is_made_beside_a_file_that_names_a_cause(tmp_path):
    (folder := tmp_path / "in").mkdir()
    (folder / "a.md").write_text("[Bug]: The second node never joins the Ray cluster")
    (folder / "b.md").write_text("[Bug]: vLLM crashes when I send a request with logprobs")
    causes = analyse(tmp_path / "lake", folder)("select cause from incidents where cause != 'unknown'")
    assert causes == [("engine_bug",)]


def test_a_stated_symptom_is_never_replaced(tmp_path):
    text = "[Bug]: NCCL on a multi-node Ray cluster gives gibberish\n\nThe nodes use NCCL and Ray over a socket."
    assert "numerical_corruption" not in likeness.listed_in(likeness.likeness(text.splitlines()))
    assert verdict(tmp_path, text)[0] == "numerical_corruption"


def test_the_weights_and_labels_name_causes_of_the_catalogue():
    labelled = set(pl.read_csv(SCRIPTS / "report_labels.csv")["cause"]) - {likeness.NO_FAULT}
    assert set(likeness.known_causes()) < labelled <= set(CAUSES)


def test_the_script_learns_weights_that_tell_its_reports_apart(monkeypatch):
    spec = importlib.util.spec_from_file_location("learn_reports", SCRIPTS / "learn_reports.py")
    spec.loader.exec_module(script := importlib.util.module_from_spec(spec))
    words = {"gpu_oom": "apples pears", "engine_stall": "rivers lakes", "engine_bug": "drums flutes"}
    rows = [(f"About {text}\n\nWe see some more {text}", cause) for cause, text in words.items()] * 20
    rows += [("How do I", likeness.NO_FAULT)] * 20 + [
        ("Zebulon's own trouble", "host_oom"),
        ("Zebulon and apples", "gpu_oom"),
    ]
    weights = script.learned(pl.DataFrame(rows, ["text", "cause"], orient="row"))
    monkeypatch.setattr(likeness, "_weights", lambda: weights)
    assert {cause: [*likeness.listed_in(likeness.likeness([f"More {text}"]))][:1] for cause, text in words.items()} == {
        cause: [cause] for cause in words
    }
    assert "zebulo" not in weights["term"]
