"""What `llmortem sql` can list: the tables, their columns, the macros and the ready-made queries."""

import difflib
import re
from collections.abc import Iterable
from dataclasses import dataclass

import pyarrow as pa

from llmortem.errors import LlmortemError
from llmortem.lake.engine import SQL_FOLDER, all_macros, sql_text
from llmortem.lake.noted_views import NOTE_COLUMNS
from llmortem.lake.schema import FLAG, FLOAT, INSTANT, INT, TEXT
from llmortem.lake.tables import INCIDENTS, TABLES

SQL_TYPES = {TEXT: "VARCHAR", INT: "BIGINT", FLOAT: "DOUBLE", FLAG: "BOOLEAN", INSTANT: "TIMESTAMPTZ"}
_PARAMETER = re.compile(r"^-- \$(\w+)(?: = (\S+))?:", re.MULTILINE)
_MACRO = re.compile(r"^-- (.+)\n(?:--.*\n)*create macro ([a-z]\w*\(.*?\)) as\b", re.MULTILINE)


@dataclass(frozen=True)
class ReadyQuery:
    """A file in sql/queries. Its first line is its question, and `-- $name = default: meaning` is a parameter."""

    name: str

    @property
    def text(self) -> str:
        return sql_text(f"queries/{self.name}")

    @property
    def question(self) -> str:
        return self.text.partition("\n")[0].removeprefix("-- ")

    @property
    def defaults(self) -> dict[str, str | None]:
        return {name: default or None for name, default in _PARAMETER.findall(self.text)}


def ready_queries() -> dict[str, ReadyQuery]:
    return {path.stem: ReadyQuery(path.stem) for path in sorted((SQL_FOLDER / "queries").glob("*.sql"))}


def ready_query(name: str) -> ReadyQuery:
    queries = ready_queries()
    if name in queries:
        return queries[name]
    if name in TABLES:
        raise LlmortemError(f'{name} is a table. Try "from {name} limit 10", or --columns {name}.')
    raise LlmortemError(f"There is no ready-made query {name!r}.{suggestion(name, queries)} --queries lists them.")


def suggestion(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def list_tables() -> pa.Table:
    return pa.Table.from_pylist([{"table": t.name, "description": t.description} for t in TABLES.values()])


def list_columns(name: str) -> pa.Table:
    if name not in TABLES:
        raise LlmortemError(f"There is no table {name!r}.{suggestion(name, TABLES)} --tables lists them.")
    columns = [*TABLES[name].columns, *(NOTE_COLUMNS if name == INCIDENTS.name else ())]
    return pa.Table.from_pylist(
        [{"column": c.name, "type": SQL_TYPES[c.type], "description": c.description} for c in columns]
    )


def list_queries() -> pa.Table:
    def parameters(query: ReadyQuery) -> str:
        return " ".join(f"{name}={default}" if default else name for name, default in query.defaults.items())

    return pa.Table.from_pylist(
        [{"query": q.name, "question": q.question, "parameters": parameters(q)} for q in ready_queries().values()]
    )


def list_macros() -> pa.Table:
    macros = _MACRO.findall(all_macros())
    return pa.Table.from_pylist([{"macro": call, "description": description} for description, call in macros])
