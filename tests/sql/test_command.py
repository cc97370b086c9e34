import csv
import io
import json
import os
import subprocess
import sys

import pyarrow as pa
import pytest

from llmortem.cli.sql import sql
from llmortem.cli.sql_prompt import prompt
from llmortem.cli.sql_session import open_session
from llmortem.errors import LlmortemError
from llmortem.present.render.table import Format, print_rows
from tests.report.commands import invoke
from tests.report.lakes import at, make_lake, request

HOSTILE = "=cmd|'/c calc'!A1 \x1b]0;title\x07 [bold]x[/bold] \u202e"


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    return make_lake(tmp_path_factory.mktemp("lake"), requests=[request(at(), excerpt=HOSTILE), request(at(days=1))])


@pytest.fixture
def ask(lake):
    return lambda *arguments, **stdin: invoke(sql, "--lake", lake.root, *arguments, **stdin)


def rows(result):
    return json.loads(result.stdout, parse_constant=pytest.fail)


def test_json_is_strict_and_loses_nothing(ask):
    query = "select min(started_at) t, sum(completion_tokens) n, 1.5 n, 'nan'::double x, "
    query += "max(excerpt) e, [null] l from requests"
    assert rows(ask(query, "--format", "json")) == [
        {"t": "2026-12-14T00:00:00+00:00", "n": 200, "n_1": 1.5, "x": "NaN", "e": HOSTILE, "l": [None]}
    ]
    assert ask("from incidents", "--format", "json").stdout == "[]\n"


def test_a_query_comes_from_a_file_or_standard_input_and_takes_parameters(ask, tmp_path):
    text = "create table t as from requests; select 0; select count(*) n from t where started_at >= $since;"
    (tmp_path / "my query.sql").write_text(text)
    options = ("--format", "json", "-p", "since=2026-12-15")
    assert rows(ask(tmp_path / "my query.sql", *options)) == [{"n": 1}]
    assert rows(ask("-", *options, stdin=text)) == rows(ask(*options, stdin=text)) == [{"n": 1}]


def test_text_cannot_drive_a_terminal_or_a_spreadsheet(ask):
    query = "select max(excerpt) as text, -1 as n, ' @a' as \"+b\" from requests"
    shown = "=cmd|'/c calc'!A1 \\x1b]0;title\\x07 [bold]x[/bold] \\u202e"
    assert ask(query).stdout.splitlines()[2].startswith(f"{shown}  -1")
    cells = list(csv.reader(io.StringIO(ask(query, "--format", "csv").stdout)))
    assert cells == [["text", "n", "'+b"], [f"'{shown}", "-1", "' @a"]]


def test_only_the_table_format_stops_at_a_thousand_rows(ask):
    table = ask("from range(30000)")
    assert (len(table.stdout.splitlines()), "first 1,000 rows" in table.stderr) == (1002, True)
    assert len(rows(ask("from range(30000)", "--format", "json"))) == 30000


def test_listings_describe_what_there_is(ask):
    def listed(*options):
        return {next(iter(row.values())): row for row in rows(ask(*options, "--format", "json"))}

    assert listed("--tables")["rejects"]["description"] == "One row per record that could not be read."
    assert listed("--columns", "requests")["ttft_s"]["type"] == "DOUBLE"
    assert listed("--queries")["slowest_requests"]["parameters"] == "server since until limit=20"
    assert {"counter_rate(metric, step)", "latency_mean_s(s)"} <= listed("--macros").keys()
    assert "order by latency_s desc" in ask("--show", "slowest_requests").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["from reqests"], 'Did you mean "requests"'),
        (["select latncy_s from requests"], 'Candidate bindings: "latency_s"'),
        (["select queue_s from incidents"], "queue_s is a column of: requests."),
        (["slowest_reqests"], "Did you mean slowest_requests"),
        (["requests"], "requests is a table"),
        (["--columns", "incident"], "Did you mean incidents"),
        (["slowest_requests", "-p", "limt=1"], r"no parameter \$limt. Did you mean limit"),
        (["slowest_requests", "-p", "limit"], "written NAME=VALUE"),
        (["select $n"], "Pass --param n=VALUE"),
        (["absent.sql"], "Cannot read absent.sql"),
        (["-- nothing"], "The query is empty"),
        (["select excerpt::int from requests"], r"\\x1b\]0;title"),
    ],
)
def test_mistakes_get_help(ask, arguments, message):
    with pytest.raises(LlmortemError, match=message):
        ask("--", *arguments) if arguments == ["-- nothing"] else ask(*arguments)


def test_the_prompt_keeps_its_session_through_mistakes(lake, monkeypatch, capsys):
    typed = [
        "create table t as",
        "select 'a;",
        "b' as x;",
        "from nowhere;",
        ".tabels",
        ".format json",
        "from t; -- done",
    ]
    typed += [".run failure_rate_by_hour since=2026-12-15", ".quit", "select 'unreached';"]
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(typed)))
    with open_session(lake, Format.table) as session:
        prompt(session)
    out, err = capsys.readouterr()
    assert '[{"x": "a;\\nb"}]' in out
    assert '"hour": "2026-12-15T00:00:00+00:00"' in out
    assert "unreached" not in out
    assert "nowhere does not exist" in err and "Did you mean .tables?" in err


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        (80, ["2026-12-14 00:00:00Z  " + "word " * 9 + "end"]),
        (56, ["2026-12-14 00:00:00Z  " + "word " * 6 + "word", " " * 22 + "word word end"]),
        (40, ["text  " + "word " * 9 + "end"]),
    ],
)
def test_a_narrow_terminal_wraps_rather_than_cuts(monkeypatch, capsys, columns, expected):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", str(columns))
    print_rows(pa.table({"at": [at()], "text": ["word " * 9 + "end"]}), Format.table)
    assert capsys.readouterr().out.splitlines()[2:] == expected


def test_a_query_loads_no_heavy_library(lake):
    script = (
        "import sys, typer; from llmortem.cli.sql import sql; app = typer.Typer(); app.command()(sql);"
        "app(standalone_mode=False); print({'pandas', 'polars', 'jinja2', 'dagster'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, "slowest_requests", "--lake", os.fspath(lake.root)]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.endswith("set()\n")
