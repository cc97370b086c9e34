"""The lake as DuckDB views: in memory for llmortem's own commands, and as a file for other tools."""

import hashlib
import weakref
from contextlib import ExitStack
from typing import IO

import duckdb

from llmortem.lake.engine import all_macros, glob_escaped, literal, no_rows, open_database, parquet_rows
from llmortem.lake.store import Lake
from llmortem.lake.tables import TABLES

CATALOG_NAME = "catalog.duckdb"
# SQL has no constant for "the folder of this database", but DuckDB names its default spill folder after the file.
_OWN_FOLDER = f"nullif(regexp_extract(current_setting('temp_directory'), '^(.*)/{CATALOG_NAME}[.]tmp$', 1), '')"


def _views(lake: Lake, root: str, pinned: dict[str, list[IO[bytes]]] | None = None) -> list[str]:
    """`root` is an SQL expression for the lake's folder. A table that an older lake lacks is empty."""
    statements = []
    for table in TABLES.values():
        descriptors = [f"/dev/fd/{file.fileno()}" for file in (pinned or {}).get(table.name, [])]
        files = str(descriptors) if descriptors else f"{root} || '/tables/{table.name}/*.parquet'"
        has_files = descriptors or any(lake.published(table).parent.glob("*.parquet"))
        statements += [
            f"create view {table.name} as from {parquet_rows(table, files) if has_files else no_rows(table)}",
            f"comment on view {table.name} is {literal(table.description)}",
        ]
    return statements


def open_views(lake: Lake, *, snapshot: bool = False) -> duckdb.DuckDBPyConnection:
    """With `snapshot`, the views read the files that are there now, whatever a run does meanwhile."""
    lake.require()
    lake.require_tables()
    with ExitStack() as stack:
        pinned = {name: [stack.enter_context(file) for file in lake.pin(table)] for name, table in TABLES.items()}
        connection = open_database()
        if snapshot:
            weakref.finalize(connection, stack.pop_all().close)
    views = _views(lake, literal(glob_escaped(lake.root)), pinned if snapshot else None)
    # Day files are replaced under the same name, so nothing read from them may be remembered.
    connection.execute(";".join(["set enable_external_file_cache = false", *views, all_macros()])).fetchall()
    return connection


def export_catalog(lake: Lake) -> None:
    """Write the catalog file, unless it already describes these tables at this location.

    Its views look for the lake in the variable `llmortem_lake`, else beside the file, else where it is now.
    """
    if lake.is_temporary:
        return
    folder = f"coalesce(getvariable('llmortem_lake'), {_OWN_FOLDER}, {literal(lake.root)})"
    comments = (
        f'comment on column {table.name}."{column.name}" is {literal(column.description)}'
        for table in TABLES.values()
        for column in table.columns
    )
    views = _views(lake, rf"regexp_replace({folder}, '[*?\[]', '[\0]', 'g')")
    script = ";".join(["begin", *views, *comments, all_macros(), "commit"])
    digest = hashlib.sha256(script.encode()).hexdigest()
    target, stamp = lake.root / CATALOG_NAME, lake.root / ".catalog"
    if target.exists() and stamp.exists() and stamp.read_text() == digest:
        return
    temporary = lake.scratch(".duckdb")
    with open_database(str(temporary), storage_compatibility_version="v1.4.0") as connection:
        connection.execute(script).fetchall()
    # A log left by someone who wrote to the old file would keep everyone out of the new one.
    target.with_name(f"{CATALOG_NAME}.wal").unlink(missing_ok=True)
    lake.install(temporary, target)
    stamp.write_text(digest)
