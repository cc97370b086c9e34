"""Rows on stdout, as a table for people or as JSON or CSV for programs."""

import csv
import json
import math
import shutil
import sys
from collections.abc import Iterable
from datetime import UTC, date, datetime, time
from decimal import Decimal
from enum import StrEnum
from typing import TYPE_CHECKING, Any

from rich.cells import cell_len
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from llmortem.text.escaping import one_line, plain

if TYPE_CHECKING:
    import pyarrow as pa

Row = tuple[Any, ...]
_GAP = 2
_NARROWEST_WRAP = 30


class Format(StrEnum):
    table = "table"
    json = "json"
    csv = "csv"


def print_rows(table: "pa.Table", format: Format) -> None:
    print_tuples(table.column_names, zip(*map(_values, table.columns), strict=True), format)


def _values(column: "pa.ChunkedArray") -> list[Any]:
    import pyarrow as pa

    if pa.types.is_timestamp(column.type) and column.type.tz:
        # Arrow imports pandas to convert a zoned time, which would double a command's run time.
        return [
            value and value.replace(tzinfo=UTC) for value in column.cast(pa.timestamp("us"), safe=False).to_pylist()
        ]
    return list(column.to_pylist())


def print_tuples(names: list[str], rows: Iterable[Row], format: Format) -> None:
    """Print rows as they come. Only the table format holds them all in memory."""
    if format == Format.json:
        _print_json(_distinct(names), rows)
    elif format == Format.csv:
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow(map(_csv_cell, names))
        writer.writerows(map(_csv_cell, row) for row in rows)
    else:
        _print_table(names, list(rows))


def _distinct(names: list[str]) -> list[str]:
    """A join may give two columns one name, and a JSON object would keep only the last."""
    taken: list[str] = []
    for name in names:
        candidate, number = name, 0
        while candidate in taken or (number and candidate in names):
            number += 1
            candidate = f"{name}_{number}"
        taken.append(candidate)
    return taken


def _json_value(value: Any) -> Any:
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if isinstance(value, Decimal):
        return int(value) if value == int(value) else float(value)
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, dict):
        return {key: _json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_json_value(item) for item in value]
    return str(value)


def _print_json(names: list[str], rows: Iterable[Row]) -> None:
    opening = "["
    for row in rows:
        sys.stdout.write(opening + json.dumps(dict(zip(names, map(_json_value, row), strict=True))))
        opening = ",\n "
    print("[]" if opening == "[" else "]")


def _text(value: Any) -> str:
    simple = _json_value(value)
    return simple if isinstance(simple, str) else json.dumps(simple, ensure_ascii=False)


def _csv_cell(value: Any) -> str:
    if not isinstance(value, str):
        return "" if value is None else plain(_text(value))
    is_formula = value.startswith(("\t", "\r")) or value.lstrip().startswith(
        ("=", "+", "-", "@", "＝", "＋", "－", "＠")
    )
    return "'" * is_formula + plain(value)


def _table_cell(value: Any) -> str:
    if value is None:
        return "NULL"
    if isinstance(value, float):
        return f"{value:.3f}".rstrip("0").rstrip(".") if 1 <= abs(value) < 1e15 else f"{value:.4g}"
    if isinstance(value, datetime):
        return value.isoformat(" ", "milliseconds" if value.microsecond else "seconds").replace("+00:00", "Z")
    return one_line(_text(value))


def _print_table(names: list[str], rows: list[Row]) -> None:
    """Columns side by side. On a narrow terminal the widest wraps, or else each row becomes a block. Nothing is cut."""
    names = [one_line(name) for name in names]
    cells = [[_table_cell(value) for value in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(names, *cells, strict=True)]
    needed = sum(widths) + _GAP * (len(widths) - 1)
    excess = max(needed - shutil.get_terminal_size().columns, 0) if sys.stdout.isatty() and cells else 0
    if excess and max(widths) - excess < _NARROWEST_WRAP:
        name_width = max(map(cell_len, names))
        for number, row in enumerate(cells, 1):
            print(f"-- row {number} ".ljust(name_width + 12, "-"))
            _print_grid([Column(width=name_width), Column(width=max(map(cell_len, row)))], zip(names, row, strict=True))
        return
    widths[widths.index(max(widths))] -= excess
    is_number = [any(type(row[n]) in (int, float, Decimal) for row in rows) for n in range(len(names))]
    columns = [
        Column(width=width, justify="right" if is_right else "left", overflow="fold")
        for width, is_right in zip(widths, is_number, strict=True)
    ]
    _print_grid(columns, [names, ["-" * width for width in widths], *cells])


def _print_grid(columns: list[Column], rows: Iterable[Iterable[str]]) -> None:
    grid = Table.grid(*columns, padding=(0, _GAP, 0, 0))
    for row in rows:
        # As `Text`, a cell's brackets are not taken for markup.
        grid.add_row(*map(Text, row))
    console = Console(width=sum((column.width or 0) + _GAP for column in columns), height=1)
    for line in console.render_lines(grid, pad=False):
        print("".join(segment.text for segment in line).rstrip())
