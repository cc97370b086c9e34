"""The interactive SQL prompt."""

import shlex
import sys
from contextlib import suppress

import duckdb

from llmortem.cli import sql_library as library
from llmortem.cli.sql_session import Session, parse_parameters
from llmortem.errors import LlmortemError
from llmortem.lake.tables import TABLES
from llmortem.present.render.table import Format, print_rows

_COMMANDS = {
    ".tables": ("", "list the tables"),
    ".columns": ("TABLE", "list a table's columns"),
    ".macros": ("", "list the macros"),
    ".queries": ("", "list the ready-made queries"),
    ".run": ("QUERY [NAME=VALUE ...]", "run one"),
    ".show": ("QUERY", "print its SQL"),
    ".format": ("table|json|csv", "change the output format"),
    ".help": ("", "show this list"),
    ".quit": ("", "leave, as Ctrl-D does"),
}
_LISTS = {".tables": library.list_tables, ".macros": library.list_macros, ".queries": library.list_queries}


def prompt(session: Session) -> None:
    _complete_names()
    print("End a query with a semicolon. Tab completes names, and .help lists the commands.", file=sys.stderr)
    pending = ""
    while True:
        try:
            pending += input("     ...> " if pending else "llmortem> ") + "\n"
            entry = pending.strip()
            if entry in (".quit", ".exit"):
                return
            session.follow_lake()
            if entry.startswith("."):
                pending = ""
                _command(session, entry)
            elif not entry or _is_complete(entry):
                pending = ""
                if entry:
                    session.run(entry, {})
        except LlmortemError as error:
            print(error, file=sys.stderr)
        except (KeyboardInterrupt, RuntimeError) as error:
            # DuckDB reports Ctrl-C during a query as a RuntimeError.
            session.connection.interrupt()
            pending = ""
            print(f"\n{error}".rstrip(" "), file=sys.stderr)
        except EOFError:
            print(file=sys.stderr)
            return


def _is_complete(text: str) -> bool:
    """Whether the last token is a semicolon; one inside a string or a comment does not count."""
    starts = [start for start, kind in duckdb.tokenize(text) if kind != duckdb.token_type.comment]
    return bool(starts) and text.encode()[starts[-1] :].startswith(b";")


def _command(session: Session, line: str) -> None:
    try:
        words = shlex.split(line.removesuffix(";"))
    except ValueError as error:
        raise LlmortemError(f"{error}.") from None
    match words:
        case [name] if name in _LISTS:
            print_rows(_LISTS[name](), session.format)
        case [".columns", table]:
            print_rows(library.list_columns(table), session.format)
        case [".run", name, *pairs]:
            session.run_ready(name, parse_parameters(pairs))
        case [".show", name]:
            print(library.ready_query(name).text)
        case [".format", name] if name in list(Format):
            session.format = Format(name)
        case [".help"]:
            for name, (arguments, meaning) in _COMMANDS.items():
                print(f"{name} {arguments}".ljust(30), meaning)
        case [name, *_] if name in _COMMANDS:
            raise LlmortemError(f"Usage: {name} {_COMMANDS[name][0]}".rstrip())
        case _:
            hint = library.suggestion(words[0], _COMMANDS)
            raise LlmortemError(f"There is no command {words[0]!r}.{hint} .help lists them.")


def _complete_names() -> None:
    columns = (name for table in TABLES.values() for name in table.names)
    macros = (call.partition("(")[0] for call in library.list_macros()["macro"].to_pylist())
    names = sorted({*TABLES, *columns, *macros, *library.ready_queries()})

    def complete(start: str, index: int) -> str | None:
        matches = [name for name in names if name.startswith(start)]
        return matches[index] if index < len(matches) else None

    with suppress(ImportError):
        import readline

        readline.set_completer(complete)
        is_libedit = "libedit" in (readline.__doc__ or "")
        readline.parse_and_bind("bind ^I rl_complete" if is_libedit else "tab: complete")
