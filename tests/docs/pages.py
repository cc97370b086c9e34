"""The examples on a page: its code blocks, and the commands in its tables and sentences."""

import re
import shlex
import textwrap
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES = [*MANUAL, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"]

_EXAMPLE = re.compile(
    r"""
      ^[ ]*```(?P<language>\w*)\n (?P<code>.*?) ^[ ]*```\n (?: \n```text\n (?P<output>.*?) ^```\n )?
    | `(?P<inline>[^`]+)`
    """,
    re.M | re.S | re.X,
)
_PROMPT_THEN_OUTPUT = re.compile(r"^\$ ([^\n]*)\n(.*?)(?=^\$ |\Z)", re.M | re.S)


class Example(NamedTuple):
    language: str
    """A command with arguments in a table's cell is `sh`. Any other outside a block is a `mention`."""
    code: str
    output: str = ""


def examples_in(page):
    text = page.read_text(encoding="utf-8")
    for found in _EXAMPLE.finditer(text):
        if found["language"] == "console":
            yield from (Example("sh", *pair) for pair in _PROMPT_THEN_OUTPUT.findall(found["code"]))
        elif not found["inline"]:
            yield Example(found["language"], textwrap.dedent(found["code"]), found["output"] or "")
        elif re.search(r"(^|\| )llmortem [a-z]", found["inline"]):
            words = found["inline"].replace(r"\|", "|").split()
            is_in_table = text[text.rfind("\n", 0, found.start()) + 1] == "|"
            yield Example("sh" if is_in_table and len(words) > 2 else "mention", " ".join(words))


def commands_in(script):
    """The words of each simple command, with those of the command that is piped into it."""
    for line in script.replace("\\\n", " ").splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars="|&;")
        lexer.whitespace_split = True
        previous, is_piped = [], False
        for is_operator, group in groupby(lexer, {"|", "||", "&&", ";"}.__contains__):
            words = list(group)
            if is_operator:
                is_piped = words == ["|"]
            else:
                yield words, previous if is_piped else []
                previous = words
