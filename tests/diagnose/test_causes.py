import re
from pathlib import Path

import pytest

from llmortem.diagnose import causes
from llmortem.diagnose.known_issues import known_issues
from llmortem.diagnose.registry import CAUSES
from llmortem.diagnose.run import Run
from llmortem.render.causes_page import as_page
from llmortem.settings import Thresholds
from llmortem.settings_template import settings_template

DOCS = Path(__file__).parents[2] / "docs"


def test_each_file_is_one_registered_cause():
    assert {path.stem for path in Path(causes.__file__).parent.glob("[a-z]*.py")} == set(CAUSES)


@pytest.mark.parametrize("cause", CAUSES.values(), ids=CAUSES)
def test_a_cause_names_only_causes_that_exist_and_advises_without_a_log(cause):
    assert {*(other.cause for other in cause.look_alikes), *cause.yields_to} <= set(CAUSES) - {cause.id}
    assert "None" not in (cause.advice(Run()) or cause.fix)


def test_the_page_of_causes_is_current():
    assert (DOCS / "causes.md").read_text() == as_page(list(CAUSES.values())), "llmortem causes --format markdown"


def test_the_page_of_settings_is_current():
    shown = re.search(r"(?s)```toml\n(# llmortem's settings.*?)```", (DOCS / "settings.md").read_text())[1]
    assert shown == settings_template([]), "copy the llmortem.toml that `llmortem init` writes"


def test_every_threshold_gives_its_reason():
    assert all(len(field.description) > 40 for field in Thresholds.model_fields.values())


@pytest.mark.parametrize(
    ("version", "architecture", "pulls"),
    [
        ("0.11.2", "KimiLinearForCausalLM", ["43961"]),
        ("0.32.0", "KimiLinearForCausalLM", []),
        ("0.11.2", "LlamaForCausalLM", []),
    ],
)
def test_a_known_issue_needs_its_architecture_and_version(version, architecture, pulls):
    run = Run({"engine": "vllm", "version": version, "architecture": architecture})
    assert [issue.url.rpartition("/")[2] for issue in known_issues("numerical_corruption", run)] == pulls


def test_advice_is_in_the_servers_own_flags_and_version():
    def advice(cause, **row):
        return CAUSES[cause].advice(Run({"engine": "vllm", **row}))

    assert "--max-num-seqs (now 4)" in advice("concurrency_cap", max_num_seqs=4)
    assert "--dtype bfloat16" in advice("numerical_corruption", args='{"dtype": "float16"}')
    assert "--structured-outputs-config" in advice("grammar_whitespace_runaway", version="0.15.0")
    assert "--guided-decoding-backend" in advice("grammar_whitespace_runaway", version="0.9.1")
