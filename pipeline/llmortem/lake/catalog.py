"""The lake as DuckDB views: in memory for llmortem's own commands, and as a file for other tools."""

import hashlib
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from datetime import UTC, tzinfo
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

import duckdb

from llmortem.lake.engine import (
    all_macros,
    file_list,
    glob_escaped,
    literal,
    macros_for,
    no_rows,
    open_database,
    parquet_rows,
)
from llmortem.lake.noted_views import NOTES_NAME, exclusion_macros, with_notes
from llmortem.lake.parts import day_of
from llmortem.lake.schema import Table
from llmortem.lake.store import Lake, most_open_files
from llmortem.lake.tables import TABLES

CATALOG_NAME = "catalog.duckdb"
# SQL has no constant for "the folder of this database", but DuckDB names its default spill folder after the file.
_OWN_FOLDER = f"nullif(regexp_extract(current_setting('temp_directory'), '^(.*)/{CATALOG_NAME}[.]tmp$', 1), '')"
_KEEP_REPLACED_S = 3600
_closers: weakref.WeakKeyDictionary[duckdb.DuckDBPyConnection, Callable[[], object]] = weakref.WeakKeyDictionary()
"""For each snapshot, what closes its files."""


def _noted(lake: Lake, zone: tzinfo | None = None) -> tuple[list[dict[str, Any]], str]:
    """The incidents with their notes, and the macros for what the notes exclude."""
    if not (lake.root / NOTES_NAME).exists():
        return [], exclusion_macros([], UTC, [])
    # Notes need polars and the catalogue, which a query otherwise starts without.
    from llmortem.lake.notes import load_notes, noted_incidents
    from llmortem.settings import load_settings

    rules, noted = load_notes(lake).exclude, noted_incidents(lake)
    zone = zone or (ZoneInfo(load_settings(None).report_timezone) if rules else UTC)
    return noted, exclusion_macros(rules, zone, noted)


def _view(table: Table, files: str | None, noted: list[dict[str, Any]]) -> list[str]:
    """`files` is an SQL expression. A table without any, as one that an older lake lacks, is empty."""
    rows = parquet_rows(table, files) if files else no_rows(table)
    return [
        f"create or replace view {table.name} as {with_notes(table, rows, noted)}",
        f"comment on view {table.name} is {literal(table.description)}",
    ]


def open_views(
    lake: Lake,
    *,
    snapshot: bool = True,
    zone: tzinfo | None = None,
    only_for: str | None = None,
    days: list[str] | None = None,
) -> duckdb.DuckDBPyConnection:
    """The views read the files that are there now, whatever a run does meanwhile. Without `snapshot` they follow it.

    `only_for` is all the SQL that will be run, if that is known. Macros that it does not need are left out.
    With `days`, a snapshot's daily tables hold only those.
    """
    lake.require()
    connection = open_database()
    # Files are replaced under the same name, so nothing read from them may be remembered.
    connection.execute("set enable_external_file_cache = false")
    renew_views(connection, lake, snapshot=snapshot, zone=zone, days=days)
    if macros := all_macros() if only_for is None else macros_for(only_for):
        connection.execute(macros).fetchall()
    return connection


def renew_views(
    connection: duckdb.DuckDBPyConnection,
    lake: Lake,
    *,
    snapshot: bool = True,
    zone: tzinfo | None = None,
    days: list[str] | None = None,
) -> None:
    lake.require_tables()
    noted, exclusions = _noted(lake, zone)
    connection.execute(exclusions).fetchall()
    with ExitStack() as stack:
        held, older = _held_and_older(lake, days)
        pinned = stack.enter_context(lake.pinned(TABLES.values(), held))
        if snapshot:
            paths = {
                table: older.get(table, []) + [Path(f"/dev/fd/{each.fileno()}") for each in own]
                for table, own in pinned.items()
            }
            files = {table: file_list(own) for table, own in paths.items() if own}
        else:
            folders = {table: lake.published(table).parent for table in pinned}
            files = {table: literal(f"{glob_escaped(at)}/*.parquet") for table, at in folders.items() if at.exists()}
        connection.execute(
            ";".join(line for table in pinned for line in _view(table, files.get(table), noted))
        ).fetchall()
        if close_earlier := _closers.get(connection):
            close_earlier()
        if snapshot:
            _closers[connection] = weakref.finalize(connection, stack.pop_all().close)


def _held_and_older(lake: Lake, days: list[str] | None) -> tuple[list[str] | None, dict[Table, list[Path]]]:
    """The days whose files can be held open, and the files of any days before those.

    Months of a busy fleet are more files than a process may open. Old days seldom change, so they are read by name.
    """
    files = {table: lake.files(table, days, published=True) for table in TABLES.values() if table.is_daily}
    newest_first = sorted((day_of(part) for parts in files.values() for part in parts), reverse=True)
    # The SQL prompt holds two snapshots while it moves on, and a query opens its files again.
    beyond = newest_first[most_open_files() // 4 :]
    if not beyond:
        return days, {}
    older = {
        table: [path for part, path in parts.items() if day_of(part) <= beyond[0]] for table, parts in files.items()
    }
    return [day for day in dict.fromkeys(newest_first) if day > beyond[0]], older


def keep_to_deployment(connection: duckdb.DuckDBPyConnection, name: str) -> None:
    """Hide every other deployment's rows, behind temporary views of the tables' names."""
    own = f"select server from memory.main.sources where deployment = {literal(name)} union select {literal(name)}"
    for table in TABLES.values():
        if {"deployment", "server"} & set(table.names):
            is_own = f"deployment = {literal(name)}" if "deployment" in table.names else f"server in ({own})"
            connection.execute(
                f"create temp view {table.name} as from memory.main.{table.name} where {is_own}"
            ).fetchall()


def export_catalog(lake: Lake, *, keeps_replaced: bool = True) -> None:
    """Write the catalog file, unless it already describes these files at this location.

    Its views name the files of this version, through links that outlive it by an hour for queries that are under way.
    `live('requests')` follows tables/. Both look for the lake in the variable `llmortem_lake`, else beside the
    catalog, else where it is now.
    """
    if lake.is_temporary:
        return
    folder = f"coalesce(getvariable('llmortem_lake'), {_OWN_FOLDER}, {literal(lake.root)})"
    root = rf"regexp_replace({folder}, '[*?\[]', '[\0]', 'g')"
    noted, exclusions = _noted(lake)
    links = {table: _link_version(lake, table) for table in TABLES.values()}
    statements = [f"create macro live(name) as table from read_parquet({root} || '/tables/' || name || '/*.parquet')"]
    for table, names in links.items():
        files = f"[{root} || '/versions/' || name for name in {names}]" if names else None
        statements += _view(table, files, noted)
        statements += [
            f'comment on column {table.name}."{column.name}" is {literal(column.description)}'
            for column in table.columns
        ]
    script = ";".join(["begin", *statements, exclusions, all_macros(), "commit"])
    digest = hashlib.sha256(script.encode()).hexdigest()
    target, stamp = lake.root / CATALOG_NAME, lake.root / ".catalog"
    if not (target.exists() and stamp.exists() and stamp.read_text() == digest):
        temporary = lake.scratch(".duckdb")
        with open_database(str(temporary), storage_compatibility_version="v1.4.0") as connection:
            connection.execute(script).fetchall()
        # A log left by someone who wrote to the old file would keep everyone out of the new one.
        target.with_name(f"{CATALOG_NAME}.wal").unlink(missing_ok=True)
        lake.install(temporary, target)
        stamp.write_text(digest)
    in_use = {name for names in links.values() for name in names}
    for path in (lake.root / "versions").glob("*"):
        # A file's ctime moves when it loses its name in tables/.
        if path.name not in in_use and not (keeps_replaced and time.time() - path.stat().st_ctime < _KEEP_REPLACED_S):
            path.unlink()


def _link_version(lake: Lake, table: Table) -> list[str]:
    """Give each of the table's files a second name, which no other content ever gets. Returns those names."""
    (folder := lake.root / "versions").mkdir(exist_ok=True)
    names = []
    for part, path in lake.files(table, published=True).items():
        status = path.stat()
        names.append(f"{table.name}.{part}.{status.st_ino:x}-{status.st_size:x}.parquet")
        if not (folder / names[-1]).exists():
            (folder / names[-1]).hardlink_to(path)
    return names
