"""Running a user's SQL, and printing its result or a helpful error."""

import re
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, islice

import duckdb

from llmortem.cli.sql_empty import why_empty
from llmortem.cli.sql_library import ready_query, suggestion
from llmortem.errors import LlmortemError
from llmortem.lake.catalog import open_views, renew_views
from llmortem.lake.engine import literal
from llmortem.lake.store import Lake
from llmortem.lake.tables import TABLES
from llmortem.present.render.table import Format, print_tuples
from llmortem.text.escaping import one_line, plain

TABLE_ROWS = 1000
_BATCH_ROWS = 10_000
_SILENT = {"CREATE", "DROP", "ALTER", "SET", "VARIABLE_SET", "COPY", "INSERT", "UPDATE", "DELETE", "ATTACH", "DETACH"}


@dataclass
class Session:
    connection: duckdb.DuckDBPyConnection
    format: Format
    lake: Lake
    _committed_ns: int = 0

    def follow_lake(self) -> None:
        """Move on to the lake's newest version, if a run has made one."""
        committed_ns = self.lake.manifest_path.stat().st_mtime_ns
        if committed_ns != self._committed_ns:
            # The user may have put a table of their own in a view's place.
            with suppress(duckdb.CatalogException):
                renew_views(self.connection, self.lake)
            self._committed_ns = committed_ns

    def run_ready(self, name: str, parameters: Mapping[str, str]) -> None:
        query = ready_query(name)
        self.run(query.text, {**query.defaults, **parameters})

    def run(self, text: str, parameters: Mapping[str, str | None]) -> None:
        """Run every statement, and print the result of the last."""
        try:
            statements = self.connection.extract_statements(text)
            if not statements:
                raise LlmortemError("The query is empty.")
            _check_parameters({name for s in statements for name in s.named_parameters}, parameters)
            for statement in statements:
                values = {name: parameters[name] for name in statement.named_parameters}
                self.connection.execute(statement.query, values or None)
                if statement is statements[-1] and statement.type.name not in _SILENT:
                    if not self._print_result(statement.type):
                        self._explain_empty(text, parameters)
                    return
                self.connection.complete()
            if self.format == Format.json:
                print("[]")
        except duckdb.Error as error:
            raise LlmortemError(_explained(str(error))) from None
        finally:
            self.connection.abort()

    def _explain_empty(self, text: str, parameters: Mapping[str, str | None]) -> None:
        # At the prompt, the user may have dropped a view that this looks at.
        with suppress(duckdb.Error):
            if reason := why_empty(self.connection, text, parameters):
                print(one_line(f"No rows. {reason}"), file=sys.stderr)

    def _print_result(self, kind: duckdb.StatementType) -> bool:
        """Returns whether there were any rows."""
        names = [column[0] for column in self.connection.description or []]
        rows = chain.from_iterable(iter(lambda: self.connection.fetchmany(_BATCH_ROWS), []))
        # Most errors come with the first rows, and so before anything is printed.
        first = list(islice(rows, TABLE_ROWS + 1))
        if self.format != Format.table:
            print_tuples(names, chain(first, rows), self.format)
        elif kind == duckdb.StatementType.EXPLAIN:
            print(plain("\n".join(str(row[-1]) for row in first)))
        else:
            print_tuples(names, first[:TABLE_ROWS], self.format)
        if self.format == Format.table and len(first) > TABLE_ROWS:
            print(f"These are the first {TABLE_ROWS:,} rows. The csv and json formats give all.", file=sys.stderr)
        return bool(first)


@contextmanager
def open_session(lake: Lake, format: Format) -> Iterator[Session]:
    # A query that outgrows memory would otherwise spill into the working directory.
    with tempfile.TemporaryDirectory(prefix="llmortem-") as spill, open_views(lake) as connection:
        connection.execute(f"set temp_directory = {literal(spill)}")
        yield Session(connection, format, lake)


def parse_parameters(pairs: list[str]) -> dict[str, str]:
    for pair in pairs:
        if not re.match(r"\w+=", pair):
            raise LlmortemError(f"A parameter is written NAME=VALUE, which {pair!r} is not.")
    return dict(pair.split("=", 1) for pair in pairs)


def _check_parameters(wanted: set[str], given: Mapping[str, str | None]) -> None:
    if unknown := sorted(given.keys() - wanted):
        hint = suggestion(unknown[0], wanted) or (f" It takes {', '.join(sorted(wanted))}." if wanted else "")
        raise LlmortemError(f"The query has no parameter ${unknown[0]}.{hint}")
    if missing := sorted(wanted - given.keys()):
        raise LlmortemError(f"The query needs a value for ${missing[0]}. Pass --param {missing[0]}=VALUE.")


def _explained(message: str) -> str:
    """DuckDB's message, which suggests near names itself, and where a column lives that the query's tables lack."""
    found = re.search(r'(?:Referenced column|does not have a column named) "(\w+)"', message)
    owners = [table.name for table in TABLES.values() if found and found[1] in table.names]
    hint = f"\n{found[1]} is a column of: {', '.join(owners)}." if found and owners else ""
    return plain(message.strip() + hint)
