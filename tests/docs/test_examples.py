"""Follows each page from top to bottom, in a folder with the files that it names, and checks what it quotes.

A command that needs a server or another program is not run: its syntax and llmortem's flags are checked.
"""

import json
import re
import shutil
import subprocess
import tarfile
import tomllib
from functools import cache
from itertools import takewhile
from pathlib import Path

import pytest
import typer
import yaml
from typer.testing import CliRunner

from llmortem.catalog import CAUSES
from llmortem.cli.app import app
from llmortem.lake.notes import Notes
from llmortem.notify import textfile
from llmortem.quality.validator import Validator
from llmortem.settings import Settings, load_toml
from tests.docs.pages import PAGES, ROOT, commands_in, examples_in
from tests.lakes import query

COMMANDS = typer.main.get_command(app).commands
EXAMPLES = ROOT / "docs/examples"
CRASH_LOG = EXAMPLES / "failed-start/server.log"
TRACE = EXAMPLES / "empty-answers/requests.jsonl.gz"
# What the pages call the reader's own files.
OWN_FILES = {
    "server.log": CRASH_LOG,
    "crash/server.log": CRASH_LOG,
    "FOLDER/server.log": CRASH_LOG,
    "logs/server.log": EXAMPLES / "slowdown/server.log",
    "scrapes/metrics.txt.xz": EXAMPLES / "slowdown/metrics.txt.xz",
    **dict.fromkeys(["traces/a.jsonl.gz", "recording/a.gz", "before/a", "after/a", "before.json", "after.json"], TRACE),
}
OWN_SETTINGS = """
[[servers]]
name = "chat-0"
match = ["*-aaaaa"]
deployment = "chat"

[[servers]]
name = "canary-0"
match = ["*-ddddd"]
deployment = "chat-canary"
"""
# These pages need replicas or a rollout. The others work on the lake that the README makes.
FLEET_PAGES = ("compare.md", "did-my-change-help.md", "how-many-replicas.md")
OWN_IDS = {"ID": "select min(incident_id) from incidents", "REQUEST_ID": "select min(request_id) from requests"}
# Numbers, flags, files, ids and verdicts. A few of the words around them may change without failing this test.
FACT = re.compile(r"\d|_|^--|^(confirmed|likely|suspected|better|worse)$")
LEAST_SHARE_OF_WORDS = 0.85


def llmortem(*arguments, stdin=""):
    """In this process, which saves seconds of imports each time."""
    result = CliRunner().invoke(app, arguments, input=stdin, catch_exceptions=False)
    assert result.exit_code in ((0, 3) if "--fail-on" in arguments else (0,)), result.output
    return result.stdout


def check_flags(words):
    name, *arguments = takewhile(lambda word: not word.startswith(">"), words)
    return COMMANDS[name].make_context(name, arguments).params


def needs_a_server(words):
    sends = words[0] == "notify" and "--dry-run" not in words
    return sends or words[0] in ("record", "mcp") or any("://" in word or word == "URL" for word in words)


@pytest.fixture(scope="module")
def analysed(tmp_path_factory):
    """Does a `run` or `triage` once for all pages, and gives its output and lake."""

    @cache
    def analyse(*words, stdin=""):
        lake = tmp_path_factory.mktemp("lake")
        return llmortem(*words, *(["--lake", str(lake)] if words[0] == "run" else []), stdin=stdin), lake

    # Great Expectations takes seconds to start, so all runs share one.
    validator = Validator()
    process = validator.start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Validator, "start", lambda _: process)
        yield analyse
    validator.close()


class Reader:
    """Someone who tries a page's examples. Each public method takes the examples of one language."""

    def __init__(self, page, home, analysed, monkeypatch):
        self.page, self.home, self.analysed, self.monkeypatch = page, home, analysed, monkeypatch
        (home / "fleet.toml").write_text(OWN_SETTINGS)
        shutil.copytree(ROOT / "data", home / "data")
        shutil.copytree(EXAMPLES, home / "docs/examples")
        for name, source in OWN_FILES.items():
            (home / name).parent.mkdir(exist_ok=True)
            shutil.copy(source, home / name)
        with tarfile.open(home / "bundle.tgz", "w:gz") as bundle:
            bundle.add(CRASH_LOG, "server.log")
        monkeypatch.chdir(home)
        monkeypatch.delenv("SLACK_URL", raising=False)

    def _lake(self):
        """The lake that the page has made, or else a copy of a shared one."""
        if not Path("llmortem-lake").exists():
            fleet = ("docs/examples/restart", "docs/examples/fleet", "--config", "fleet.toml")
            _, lake = self.analysed("run", "data", *(fleet if self.page.name in FLEET_PAGES else ()), stdin="")
            shutil.copytree(lake, "llmortem-lake")
        return "llmortem-lake"

    def sh(self, script):
        subprocess.run(["bash", "-n"], input=script, text=True, check=True)
        script = re.sub(r"/(tmp|srv)/", f"{self.home}/", script).replace("/var/log/vllm", f"{self.home}/logs")
        printed = ""
        for (program, *words), feeder in commands_in(script):
            if Path(program).name == "llmortem":
                printed += self._command(words, feeder)
            elif program == "cd":
                self.monkeypatch.chdir(*words)
            elif program == "printf":
                text, _, path = words
                with Path(path).open("a") as file:
                    file.write(text.replace(r"\n", "\n"))
        return printed

    def _command(self, words, feeder):
        given = check_flags(words)
        if needs_a_server(words):
            return ""
        if words[0] == "triage" or (words[0] == "run" and given["paths"]):
            return self._analyse(words, feeder, given.get("lake"))
        if words[0] not in ("run", "init") and not given.get("lake"):
            self._lake()
        if words[0] == "notify" and not Path("llmortem.toml").exists():
            Path("llmortem.toml").write_text('[[notify]]\nurl_env = "SLACK_URL"\n')
        return llmortem(*(query(self._lake(), OWN_IDS[word])[0][0] if word in OWN_IDS else word for word in words))

    def _analyse(self, words, feeder, kept_in):
        stdin = f"{feeder[1]}\n" if feeder[:1] == ["echo"] else CRASH_LOG.read_text() if feeder else ""
        printed, lake = self.analysed(*(word for word in words if word not in ("--lake", str(kept_in))), stdin=stdin)
        if kept_in:
            shutil.copytree(lake, kept_in)
        return printed

    def mention(self, command):
        name, *words = command.partition("llmortem ")[2].split()
        flags = {flag for option in COMMANDS[name].params for flag in option.opts}
        assert {word for word in words if word.startswith("--")} <= flags, command

    def crontab(self, table):
        for command in re.findall(r"(?m)^(?:[\d*/,]+ +){5}(.*)", table):
            check_flags(next(commands_in(command))[0][1:])

    def sql(self, statements):
        for statement in filter(str.strip, statements.split(";")):
            llmortem("sql", statement, "--lake", self._lake())

    def toml(self, text):
        keys, path = tomllib.loads(text).keys(), self.home / "example.toml"
        if "family" in keys:
            (self.home / "causes").mkdir()
            (self.home / "causes/own_cause.toml").write_text(text)
            text = 'cause_folders = ["causes"]\n[[notify]]\nurl_env = "A"\ncauses = ["own_cause"]'
        path.write_text(text)
        try:
            load_toml(path, Notes if keys <= Notes.model_fields.keys() else Settings)
        finally:
            CAUSES.use_folders([])

    def python(self, source):
        """LiteLLM is not a dependency. tests/ingest/test_over_http.py calls the trace recipe."""
        code = compile(source, "example", "exec")
        if "litellm" not in source:
            self._lake()
            exec(code, {})

    def json(self, text):
        check_flags(json.loads(text)["mcpServers"]["llmortem"]["args"])

    def yaml(self, text):
        assert isinstance(yaml.safe_load(text), dict)

    def promql(self, expression):
        gauge = re.search(r"llmortem_\w+", expression)[0]
        assert f'"{gauge}"' in Path(textfile.__file__).read_text(encoding="utf-8")


def words_in(text):
    return {word.strip(".,:;()[]`…") for word in text.split()} - {""}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples_work(page, analysed, tmp_path, monkeypatch):
    reader = Reader(page, tmp_path, analysed, monkeypatch)
    for example in examples_in(page):
        printed = getattr(reader, example.language)(example.code)
        if expected := words_in(example.output):
            missing = expected - words_in(printed)
            assert sorted(filter(FACT.search, missing)) == [], printed
            assert 1 - len(missing) / len(expected) >= LEAST_SHARE_OF_WORDS, f"{missing} are not in\n{printed}"
