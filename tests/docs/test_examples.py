"""Runs the examples of the README and the task pages, and checks the output that they quote."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest
from typer.testing import CliRunner

from llmortem.cli.app import app

ROOT = Path(__file__).parents[2]
TASK_PAGES = [
    "server-will-not-start",
    "bad-answers",
    "it-got-slower",
    "did-my-change-help",
    "how-many-replicas",
    "diagnosis",
    "every-hour",
    "on-call",
    "assistants",
    "pastes",
]
PAGES = ["README.md", *(f"docs/{name}.md" for name in TASK_PAGES)]
COMMANDS_THEN_OUTPUT = re.compile(r"```sh\n((?:(?!```).)*)```\n\n```text\n(.*?)```", re.S)
PROMPT_THEN_OUTPUT = re.compile(r"^\$ ([^\n]*)\n(.*?)(?=^\$ |^```)", re.S | re.M)
# Numbers, flags, files, ids and verdicts. The sentences around them may be reworded without failing this test.
FACT = re.compile(r"\d|_|^--|^(confirmed|likely|suspected|better|worse)$")
LEAST_SHARE_OF_WORDS = 0.7


def examples_in(page):
    text = (ROOT / page).read_text(encoding="utf-8")
    return COMMANDS_THEN_OUTPUT.findall(text) + PROMPT_THEN_OUTPUT.findall(text)


def words_in(text):
    return {word.strip(".,:;()[]`…") for word in text.split()} - {""}


def run_commands(commands, monkeypatch):
    """What the commands print. llmortem runs in this process, which saves seconds of imports each time."""
    printed = ""
    for line in commands.splitlines():
        feeder, _, command = line.rpartition(" | ")
        program, *arguments = shlex.split(command)
        if program == "llmortem":
            result = CliRunner().invoke(app, arguments, input=shell(feeder), catch_exceptions=False)
            assert result.exit_code == 0, result.output
            printed += result.stdout
        elif program == "cd":
            monkeypatch.chdir(*arguments)
        else:
            printed += shell(line)
    return printed


def shell(line):
    return subprocess.run(line, shell=True, check=True, capture_output=True, text=True).stdout


@pytest.fixture(scope="module")
def printed_by():
    """The output of each example that has run, since the README repeats some."""
    return {}


@pytest.mark.parametrize("page", PAGES)
def test_a_page_quotes_what_its_commands_print(page, printed_by, tmp_path, monkeypatch):
    examples = examples_in(page)
    assert examples
    for commands, quoted in examples:
        commands = commands.strip().replace("/tmp/", f"{tmp_path}/")
        monkeypatch.chdir(ROOT)
        if commands not in printed_by:
            printed_by[commands] = run_commands(commands, monkeypatch)
        printed, expected = printed_by[commands], words_in(quoted)
        missing = expected - words_in(printed)
        assert sorted(filter(FACT.search, missing)) == [], printed
        assert 1 - len(missing) / len(expected) >= LEAST_SHARE_OF_WORDS, printed
