"""How a table's quality checks are declared. Great Expectations is named here, and imported only where it runs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import polars as pl

from llmortem.lake.schema import Table


class Expectation(NamedTuple):
    type: str
    """Its name in Great Expectations."""
    arguments: dict[str, Any]

    @property
    def columns(self) -> list[str]:
        return list(self.arguments.get("column_list") or [self.arguments["column"]])


@dataclass(frozen=True, eq=False)
class Check:
    name: str
    detail: str
    """What a failure means, and what to do."""
    expectations: tuple[Expectation, ...] = ()
    """What Great Expectations asks of the sampled rows."""
    count: pl.Expr | None = None
    """The faults among all rows of one file on one day, where a sample could miss them."""
    highest_count: float = 0


@dataclass(frozen=True)
class Suite:
    """The checks of one table. In Great Expectations it has the table's name."""

    table: Table
    checks: tuple[Check, ...] = ()
    derived: Mapping[str, pl.Expr] = field(default_factory=dict)
    """Columns that the checks use and the table lacks."""
    before_counting: Callable[[pl.LazyFrame], pl.LazyFrame] = lambda rows: rows
    """Turns the rows into those that the counts are taken over."""


def in_range(name: str, detail: str, *columns: str, low: float | None = None, high: float | None = None) -> Check:
    """Nulls and NaN pass."""
    limits = {"min_value": low, "max_value": high}
    bounds = (float("-inf") if low is None else low, float("inf") if high is None else high)
    return Check(
        name,
        detail,
        tuple(Expectation("expect_column_values_to_be_between", {"column": column, **limits}) for column in columns),
        pl.sum_horizontal((~pl.col(c).cast(pl.Float64).fill_nan(None).is_between(*bounds)).sum() for c in columns),
    )


def unique(name: str, detail: str, *columns: str) -> Check:
    """Within one file and day. Rows with a null in these columns pass."""
    arguments = {"column_list": ["file_and_day", *columns], "ignore_row_if": "any_value_is_missing"}
    # Hashes take a fraction of the memory of a busy day's ids.
    hashes = pl.struct(columns).hash().filter(pl.all_horizontal(pl.col(columns).is_not_null()))
    return Check(
        name,
        detail,
        (Expectation("expect_compound_columns_to_be_unique", arguments),),
        hashes.len() - hashes.n_unique(),
    )


def one_of(name: str, detail: str, column: str, *values: str) -> Check:
    """Nulls pass."""
    expectation = Expectation("expect_column_values_to_be_in_set", {"column": column, "value_set": list(values)})
    return Check(name, detail, (expectation,), (~pl.col(column).is_in(values)).sum())


def required(*columns: str) -> Check:
    """A bug that loses a column loses it in many rows, so the sample is enough."""
    return Check(
        "required_values",
        f"Rows lack a value in one of {', '.join(columns)}. Please report this.",
        tuple(Expectation("expect_column_values_to_not_be_null", {"column": column}) for column in columns),
    )
