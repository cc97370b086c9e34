"""How a table is declared: its grain, and each column's type and meaning, in one place."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import pyarrow as pa

from llmortem.errors import LlmortemError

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
    """The columns that tell its rows apart. A file that breaks this is not published; rows with a null there pass."""

    def __hash__(self) -> int:
        return hash(self.name)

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

    def require_key(self, path: Path) -> None:
        if not self.key:
            return
        keys = self.scan([path]).select(self.key).drop_nulls().collect()
        if (repeated := keys.filter(keys.is_duplicated())).height:
            shown = ", ".join(f"{name} = {value}" for name, value in repeated.row(0, named=True).items())
            raise LlmortemError(
                f"`{self.name}` would have two rows with {shown}, so it was not published, and stays as it was. "
                "This is a fault in llmortem: please report it."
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
