"""`llmortem sql`."""

import re
import sys
from pathlib import Path
from typing import Annotated

import typer

from llmortem.cli.options import ConfigOption, LakeOption, open_lake
from llmortem.errors import LlmortemError
from llmortem.present.render.table import Format, print_rows


def sql(
    query: Annotated[
        str | None,
        typer.Argument(metavar="[QUERY]", help="SQL, a .sql file, a ready-made query's name, or - for standard input."),
    ] = None,
    param: Annotated[
        list[str] | None,
        typer.Option("--param", "-p", metavar="NAME=VALUE", help="The value of $NAME in the query. May be repeated."),
    ] = None,
    format: Annotated[Format, typer.Option("--format", help="How to print the rows.")] = Format.table,
    tables: Annotated[bool, typer.Option("--tables", help="List the tables.")] = False,
    columns: Annotated[str | None, typer.Option("--columns", metavar="TABLE", help="List a table's columns.")] = None,
    queries: Annotated[bool, typer.Option("--queries", help="List the ready-made queries.")] = False,
    show: Annotated[str | None, typer.Option("--show", metavar="NAME", help="Print a ready-made query's SQL.")] = None,
    macros: Annotated[bool, typer.Option("--macros", help="List the SQL macros.")] = False,
    lake: LakeOption = None,
    config: ConfigOption = None,
) -> None:
    """Query the lake in DuckDB's SQL. Without a query, open a prompt."""
    from llmortem.cli import sql_library as library
    from llmortem.cli.sql_prompt import prompt
    from llmortem.cli.sql_session import open_session, parse_parameters

    if sum([query is not None, tables, columns is not None, queries, show is not None, macros]) > 1:
        raise LlmortemError("Give only one of a query, --tables, --columns, --queries, --show and --macros.")
    if tables:
        print_rows(library.list_tables(), format)
    elif columns is not None:
        print_rows(library.list_columns(columns), format)
    elif queries:
        print_rows(library.list_queries(), format)
    elif macros:
        print_rows(library.list_macros(), format)
    elif show is not None:
        print(library.ready_query(show).text, end="")
    else:
        parameters = parse_parameters(param or [])
        is_prompt = query is None and sys.stdin.isatty()
        with open_session(open_lake(lake, config), format) as session:
            if is_prompt:
                prompt(session)
            elif query is None or query == "-":
                session.run(sys.stdin.read(), parameters)
            elif re.fullmatch(r"[\w-]+", query):
                session.run_ready(query, parameters)
            else:
                session.run(_read(Path(query)) if _is_file_name(query) else query, parameters)


def _is_file_name(query: str) -> bool:
    return query.lower().endswith(".sql") and not re.match(r"(?i)\s*(--|(select|from|with)\s)", query)


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise LlmortemError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise LlmortemError(f"{path} is not text in UTF-8.") from None
