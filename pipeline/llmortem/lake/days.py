"""Work on one UTC day: its bounds, and a DuckDB connection that turns models into that day's files."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

import duckdb
import polars as pl
import pyarrow as pa

from llmortem.lake.engine import (
    file_list,
    literal,
    macros_for,
    no_rows,
    open_database,
    parquet_rows,
    sql_text,
    sql_type,
)
from llmortem.lake.machine import machine, task_slots
from llmortem.lake.parts import Bounds, periods_of, start_of
from llmortem.lake.schema import Table
from llmortem.lake.store import Lake

MARGIN = timedelta(hours=1)
"""How far a day's work looks into its neighbours. A request or a counter's step that is longer is cut there."""
ROW_GROUP_ROWS = 61_440
_PARQUET = f"format parquet, parquet_version v2, write_bloom_filter false, row_group_size {ROW_GROUP_ROWS}"
# Learning a model's columns takes as long as running it on a quiet day.
_MODEL_TYPES: dict[Table, dict[str, str]] = {}


def day_bounds(day: str) -> tuple[datetime, datetime]:
    start = datetime.fromisoformat(day).replace(tzinfo=UTC)
    return start, start + timedelta(days=1)


def days_between(first: datetime, last: datetime) -> list[str]:
    first_day = first.astimezone(UTC).date()
    return [str(first_day + timedelta(days=n)) for n in range((last.astimezone(UTC).date() - first_day).days + 1)]


def files_between(lake: Lake, table: Table, bounds: Bounds, *, published: bool = False) -> list[Path]:
    """A daily table's files that may hold rows of this time. Opening all of a busy day's takes long."""
    found = []
    for day in days_between(bounds[0], bounds[1] - timedelta(microseconds=1)):
        files = lake.files(table, [day], published=published)
        starts = {start for start, end in periods_of(day, files) if start < bounds[1] and end > bounds[0]}
        found += [path for part, path in files.items() if start_of(part) in starts]
    return found


def scan_between(lake: Lake, table: Table, time: str, bounds: Bounds, *, published: bool = False) -> pl.LazyFrame:
    """For the lake's writer: the rows whose column `time` is within the bounds."""
    files = files_between(lake, table, bounds, published=published)
    return table.scan(files).filter(pl.col(time).is_between(*bounds, closed="left"))


@dataclass(frozen=True)
class DayDatabase:
    lake: Lake
    connection: duckdb.DuckDBPyConnection

    def attach(self, name: str, table: Table, paths: list[Path], columns: str = "*", where: str = "true") -> None:
        """Make a view of some files of a table, which is empty if there are none."""
        if paths:
            rows = parquet_rows(table, file_list(paths))
        else:
            # The planner drops whole joins on these, which it cannot do for an empty file.
            rows = no_rows(table) + (", (select 0::bigint as file_row_number)" if "file_row_number" in columns else "")
        self.connection.execute(f"create view {name} as select {columns} from {rows} where {where}")

    def run(self, *models: str) -> None:
        for model in models:
            self.connection.execute(sql_text(f"models/{model}")).fetchall()

    def set_bounds(self, bounds: Bounds) -> None:
        """The time whose rows the models give: a day, or a part of one."""
        for name, moment in zip(("day_start", "day_end"), bounds, strict=True):
            self.connection.execute(f"create or replace macro {name}() as timestamptz '{moment}'")

    def write(self, table: Table, *, where: str = "true", is_draft: bool = False) -> Path:
        """Write the table's model to a scratch file, in the table's declared shape."""
        query, path = sql_text(f"models/{table.name}"), self.lake.scratch()
        if table not in _MODEL_TYPES:
            model = self.connection.sql(query)
            _MODEL_TYPES[table] = dict(zip(model.columns, map(str, model.types), strict=True))
        present = _MODEL_TYPES[table]

        def shaped(name: str, type_: pa.DataType) -> str:
            # An enum is written as text, and faster than text would be.
            cast = "" if present.get(name, "").startswith("ENUM") else f"::{sql_type(type_)}"
            return (f'model."{name}"' if name in present else "null") + f'{cast} as "{name}"'

        columns = ", ".join(shaped(name, type_) for name, type_, _ in table.columns)
        options = f"{_PARQUET}, compression " + ("snappy" if is_draft else "zstd, compression_level 1")
        rows = f"select {columns} from ({query}\n) as model where {where}"
        self.connection.execute(f"copy ({rows}) to {literal(path)} ({options})").fetchall()
        return path


@contextmanager
def open_day(lake: Lake, bounds: Bounds, tasks: int = 1) -> Iterator[DayDatabase]:
    """`tasks` is how many such databases there are to work through. Those that run at once share the machine."""
    at_once = min(tasks, task_slots())
    threads, memory = max(min(machine().cores, 4) // at_once, 1), f"{machine().memory_bytes // at_once}B"
    with open_database(threads=threads, memory_limit=memory, temp_directory=str(lake.scratch(".spill"))) as connection:
        # The models read each file many times, and none changes meanwhile.
        connection.execute(f"""
            set enable_external_file_cache = false;
            set parquet_metadata_cache = true;
            create macro margin_s() as {int(MARGIN.total_seconds())};
            create macro bucket(moment) as epoch_us(moment) // 10000000;
            {macros_for("counter_delta")}
        """)
        database = DayDatabase(lake, connection)
        database.set_bounds(bounds)
        yield database
