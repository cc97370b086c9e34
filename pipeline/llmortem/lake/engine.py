"""DuckDB connections, and the .sql files that run on them."""

import re
from functools import cache
from pathlib import Path

import duckdb
import pyarrow as pa

from llmortem.lake.schema import Table
from llmortem.measures.definitions import signal_macros

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel carries sql/ inside the package; a checkout has it at the top.
SQL_FOLDER = _PACKAGE / "sql" if (_PACKAGE / "sql").is_dir() else _PACKAGE.parent.parent / "sql"
_SQL_TYPES = {
    "string": "varchar",
    "int64": "bigint",
    "double": "double",
    "bool": "boolean",
    "timestamp[us]": "timestamp",
    "timestamp[us, tz=UTC]": "timestamptz",
}


@cache
def sql_text(name: str) -> str:
    return (SQL_FOLDER / f"{name}.sql").read_text(encoding="utf-8")


def all_macros() -> str:
    return signal_macros() + sql_text("macros") + sql_text("reliability")


def macros_for(sql: str) -> str:
    """The macros that this SQL names, and those that they call. Making all of them takes longer than most queries."""
    named, needed = set(re.findall(r"\w+", sql.lower())), []
    # A macro can only call those that are defined before it.
    for statement in reversed(all_macros().split(";\n")):
        if (macro := re.search(r"(?ms)^create macro (\w+)\(.*", statement)) and macro[1] in named:
            needed.append(f"{macro[0]};\n")
            named.update(re.findall(r"(\w+)\(", macro[0]))
    return "".join(reversed(needed))


def open_database(path: str = ":memory:", **config: str | int) -> duckdb.DuckDBPyConnection:
    """A connection that works in UTC and never downloads an extension."""
    connection = duckdb.connect(path, config={"autoinstall_known_extensions": False, **config})
    connection.execute("set TimeZone = 'UTC'; set enable_progress_bar = false")
    return connection


def literal(text: str | Path) -> str:
    return "'" + str(text).replace("'", "''") + "'"


def glob_escaped(path: str | Path) -> str:
    """A path that DuckDB will not take for a pattern."""
    return "".join(f"[{char}]" if char in "*?[" else char for char in str(path))


def sql_type(type_: pa.DataType) -> str:
    if pa.types.is_list(type_):
        return f"{sql_type(type_.value_type)}[]"
    if pa.types.is_struct(type_):
        return "struct(" + ", ".join(f'"{field.name}" {sql_type(field.type)}' for field in type_) + ")"
    return _SQL_TYPES[str(type_)]


def file_list(paths: list[Path]) -> str:
    return f"[{', '.join(literal(glob_escaped(path)) for path in paths)}]"


def parquet_rows(table: Table, files: str) -> str:
    """SQL that reads files with the table's declared columns. A column that an older file lacks is null."""
    columns = ", ".join(
        f"'{name}': {{name: '{name}', type: '{sql_type(type_)}', default_value: null}}"
        for name, type_, _ in table.columns
    )
    return f"read_parquet({files}, hive_partitioning = false, schema = map {{{columns}}})"


def no_rows(table: Table) -> str:
    """SQL for the table's columns, without any rows."""
    columns = ", ".join(f'null::{sql_type(type_)} as "{name}"' for name, type_, _ in table.columns)
    return f"(select {columns} where false)"
