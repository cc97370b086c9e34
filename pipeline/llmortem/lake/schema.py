"""How a table is declared: its grain, and each column's type and meaning, in one place."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import pyarrow as pa

if TYPE_CHECKING:
    import polars as pl

TEXT = pa.string()
INT = pa.int64()
FLOAT = pa.float64()
FLAG = pa.bool_()
INSTANT = pa.timestamp("us", tz="UTC")
WALL_TIME = pa.timestamp("us")


class Column(NamedTuple):
    name: str
    type: pa.DataType
    description: str = ""


@dataclass(frozen=True)
class Table:
    name: str
    description: str
    columns: tuple[Column, ...]
    is_daily: bool = False
    key: tuple[str, ...] = ()
    """The columns that tell its rows apart, which a quality check holds it to. `suites.py` has the other checks."""

    @cached_property
    def schema(self) -> pa.Schema:
        return pa.schema([(column.name, column.type) for column in self.columns])

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @cached_property
    def dtypes(self) -> "pl.Schema":
        import polars as pl

        return pl.Schema(self.schema)

    def frame(self, rows: list[dict[str, Any]] | None = None) -> "pl.DataFrame":
        """Rows as a frame of this table's columns. Absent keys are null."""
        import polars as pl

        return pl.DataFrame(rows or [], schema=self.dtypes)

    def scan(self, files: list[Path] | list[IO[bytes]]) -> "pl.LazyFrame":
        """The rows of Parquet files, with this table's columns. A column that an older file lacks is null."""
        import polars as pl

        if not files:
            return self.frame().lazy()
        return pl.scan_parquet(
            files,
            schema=self.dtypes,
            missing_columns="insert",
            extra_columns="ignore",
            glob=False,
            hive_partitioning=False,
        )

    def conform(self, frame: "pl.DataFrame") -> "pl.DataFrame":
        """The frame with exactly this table's columns and types. Absent columns are null."""
        import polars as pl

        if frame.is_empty():
            return self.frame()
        have = frame.schema
        return frame.with_columns(
            (pl.col(name) if name in have else pl.lit(None)).cast(dtype).alias(name)
            for name, dtype in self.dtypes.items()
            if have.get(name) != dtype
        ).select(self.names)
