"""Runs the checks that are due, and keeps their results in the `checks` table.

Great Expectations tests the rows. It takes only pandas, and gigabytes for a busy day, so of a large table it gets a
sample, and the faults that a sample could miss are counted over all rows in polars.
"""

from collections.abc import Iterator

import polars as pl

from llmortem.lake.expectations import Check, Suite
from llmortem.lake.manifest import WHOLE_FILES
from llmortem.lake.store import Lake
from llmortem.lake.suites import SUITES
from llmortem.lake.tables import CHECKS
from llmortem.quality.accounting import rows_add_up
from llmortem.quality.validator import Validator

SAMPLE_ROWS = 5_000
"""Per table and batch."""
# Stretches of rows, unlike single ones, let polars pass over most of a Parquet file.
_SAMPLE_STRETCHES = 5
_FILE_AND_DAY = ["path", "day"]


def run_checks(lake: Lake, validator: Validator) -> pl.DataFrame:
    """Check the days that changed since the last time, and the whole-lake tables. Returns those results."""
    manifest = lake.manifest()
    due = manifest.due_checks()
    if not due:
        return CHECKS.frame()
    days = [day for day in due if day != WHOLE_FILES]
    results = [rows_add_up(lake, manifest)]
    for suite in SUITES.values():
        parts = [_rows(lake, suite, day) for day in days] if suite.table.is_daily else [_rows(lake, suite, None)]
        results += _run_suite(suite, parts, validator)
    new = pl.concat(results)
    kept = lake.read(CHECKS).filter(pl.col("day").is_not_null(), ~pl.col("day").is_in(days))
    lake.publish_whole(CHECKS, pl.concat([kept, new]).sort("day", "table_name", "check_name", "path"))
    manifest.finish_checks(due)
    lake.commit(manifest)
    return new


def _rows(lake: Lake, suite: Suite, day: str | None) -> tuple[str | None, pl.LazyFrame]:
    """Results are kept per input file. A table that names none counts as one file, without a path."""
    rows = lake.scan(suite.table, [day] if day else None, published=True).with_columns(**suite.derived)
    return day, rows if "path" in suite.table.names else rows.with_columns(path=pl.lit(None, pl.String))


def _run_suite(
    suite: Suite, parts: list[tuple[str | None, pl.LazyFrame]], validator: Validator
) -> Iterator[pl.DataFrame]:
    samples, counts = [], []
    for day, rows in parts:
        if height := rows.select(pl.len()).collect().item():
            sample = _sample(suite, rows, height, max(SAMPLE_ROWS // len(parts), _SAMPLE_STRETCHES))
            samples.append(sample.with_columns(day=pl.lit(day, pl.String)))
            counts.append(
                _count_faults(suite, rows).with_columns(day=pl.lit(day, pl.String), is_sampled=sample.height < height)
            )
    if samples:
        unexpected = _validate(suite, pl.concat(samples), validator)
        yield from (_results(suite, check, pl.concat(counts), unexpected[check.name]) for check in suite.checks)


def _sample(suite: Suite, rows: pl.LazyFrame, height: int, size: int) -> pl.DataFrame:
    """The columns that the suite tests: all rows, or stretches spread evenly from the first row to the last."""
    tested = {column for check in suite.checks for each in check.expectations for column in each.columns}
    rows = rows.select(sorted((tested | {"path"}) - {"file_and_day"}))
    if height <= size:
        return rows.collect()
    length = size // _SAMPLE_STRETCHES
    starts = [(height - length) * n // (_SAMPLE_STRETCHES - 1) for n in range(_SAMPLE_STRETCHES)]
    return pl.concat([rows.slice(start, length).collect() for start in starts])


def _count_faults(suite: Suite, rows: pl.LazyFrame) -> pl.DataFrame:
    """One row per file, with a column for each check. It is null for a check that only the sample answers."""
    counts = {check.name: pl.lit(None) if check.count is None else check.count for check in suite.checks}
    per_file = suite.before_counting(rows).group_by("path").agg(**counts)
    return per_file.cast(dict.fromkeys(counts, pl.Float64)).collect(engine="streaming")


def _validate(suite: Suite, sample: pl.DataFrame, validator: Validator) -> dict[str, pl.DataFrame]:
    """For each check, how many values of each file and day Great Expectations did not expect."""
    asked = [(check.name, expectation) for check in suite.checks for expectation in check.expectations]
    # Uniqueness is asked within one file and day. Instants go as numbers, since JSON has none.
    columns = sample.with_columns(file_and_day=pl.struct(_FILE_AND_DAY).rank("dense")).with_columns(
        pl.col(pl.Datetime).dt.epoch()
    )
    tested = {column for _, expectation in asked for column in expectation.columns}
    answers = validator.unexpected_rows(
        suite.table.name, [expectation for _, expectation in asked], columns.select(tested).to_dict(as_series=False)
    )
    failing: dict[str, list[int]] = {check.name: [] for check in suite.checks}
    for (name, _), rows in zip(asked, answers, strict=True):
        failing[name] += rows
    places = sample.select(_FILE_AND_DAY)
    return {name: places[rows].group_by(_FILE_AND_DAY).len("unexpected") for name, rows in failing.items()}


def _results(suite: Suite, check: Check, counts: pl.DataFrame, unexpected: pl.DataFrame) -> pl.DataFrame:
    """A row for each file and day that failed, and one per day for all files that passed."""
    needs_count = pl.col("is_sampled") if check.expectations else pl.lit(True)
    is_over_limit = (pl.col(check.name) > check.highest_count).fill_null(False)
    has_failed = pl.col("unexpected").is_not_null() | (needs_count & is_over_limit)
    rows = (
        counts.join(unexpected, on=_FILE_AND_DAY, how="left", nulls_equal=True)
        .group_by("day", path=pl.when(has_failed).then("path"), passed=~has_failed)
        .agg(observed=pl.coalesce(check.name, "unexpected", 0).max())
    )
    detail = pl.when(~pl.col("passed")).then(pl.lit(check.detail))
    return CHECKS.conform(
        rows.with_columns(table_name=pl.lit(suite.table.name), check_name=pl.lit(check.name), detail=detail)
    )
