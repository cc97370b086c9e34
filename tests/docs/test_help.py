import re

import pytest
import typer
from typer.testing import CliRunner

from llmortem.cli.app import app


def help_of(*command):
    return CliRunner().invoke(app, [*command, "--help"], prog_name="llmortem", catch_exceptions=False).stdout


@pytest.mark.parametrize("command", typer.main.get_command(app).commands)
def test_a_help_page_has_no_python_notation(command):
    assert re.findall(r"<(?:str|int|float|path|list)\b|x[<>]=|\[\[[A-Z]|\{|\bNone\b", help_of(command)) == []


def test_a_help_page_shows_arguments_defaults_and_what_is_required():
    assert help_of("triage").startswith("Usage: llmortem triage [OPTIONS] [FILE]...\n")
    page = " ".join(help_of("record").split())
    assert "--port N The port for clients. 0 picks a free one. Required." in page
    assert "--host ADDRESS The address to listen on. Default: 127.0.0.1." in page


def test_the_list_of_commands_cuts_no_summary_short():
    assert "..." not in help_of().partition("Commands:")[2]
