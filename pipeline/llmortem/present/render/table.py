"""Rows on stdout, as a table for people or as JSON or CSV for programs."""

import csv
import json
import math
import shutil
import sys
import textwrap
import unicodedata
from collections.abc import Iterable
from datetime import UTC, date, datetime, time
from decimal import Decimal
from enum import StrEnum
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

from llmortem.text.escaping import one_line, plain

if TYPE_CHECKING:
    import pyarrow as pa

Row = tuple[Any, ...]
_GAP = "  "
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


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)


def _print_table(names: list[str], rows: list[Row]) -> None:
    """Columns side by side. On a narrow terminal the widest wraps, or else each row becomes a block. Nothing is cut."""
    names = [one_line(name) for name in names]
    cells = [[_table_cell(value) for value in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(names, *cells, strict=True)]
    if sys.stdout.isatty() and cells:
        excess = sum(widths) + len(_GAP) * (len(widths) - 1) - shutil.get_terminal_size().columns
        if excess > 0 and max(widths) - excess < _NARROWEST_WRAP:
            _print_blocks(names, cells)
            return
        widths[widths.index(max(widths))] -= max(excess, 0)
    is_number = [any(type(row[n]) in (int, float, Decimal) for row in rows) for n in range(len(names))]
    for row in (names, ["-" * width for width in widths], *cells):
        wrapped = (textwrap.wrap(c, w) if _width(c) > w else [c] for c, w in zip(row, widths, strict=True))
        for line in zip_longest(*wrapped, fillvalue=""):
            print(_GAP.join(map(_padded, line, widths, is_number)).rstrip())


def _padded(cell: str, width: int, is_right_aligned: bool) -> str:
    space = " " * (width - _width(cell))
    return space + cell if is_right_aligned else cell + space


def _print_blocks(names: list[str], cells: list[list[str]]) -> None:
    width = max(map(_width, names))
    for number, row in enumerate(cells, 1):
        print(f"-- row {number} ".ljust(width + 12, "-"))
        for name, cell in zip(names, row, strict=True):
            print(_padded(name, width, False) + _GAP + cell)
