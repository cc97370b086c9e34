"""Runs the checks that are due, and keeps their results in the `checks` table.

Great Expectations takes only pandas, and gigabytes for a busy day. So polars sums up all rows, and Great Expectations
tests those figures: one row per input file and day, and one column per check.
"""

from collections.abc import Iterator
from concurrent.futures import Executor
from datetime import date, timedelta

import polars as pl

from llmortem.lake.manifest import WHOLE_FILES
from llmortem.lake.store import Lake
from llmortem.lake.tables import CHECKS, REQUESTS, SERVER_RUNS, SOURCES
from llmortem.quality.accounting import records_unaccounted
from llmortem.quality.suites import ROWS_ADD_UP, SUITES, Suite
from llmortem.quality.summaries import renew_summary, scan_summaries
from llmortem.quality.telemetry import EARLIER_DAYS, Day
from llmortem.quality.validator import Validator

_FIGURES = pl.Schema({"day": pl.String, "path": pl.String, "check_name": pl.String, "observed": pl.Float64})


def run_checks(lake: Lake, validator: Validator, executor: Executor | None = None) -> pl.DataFrame:
    """Check the days that changed since the last time, and the whole-lake tables. Returns those results."""
    manifest = lake.manifest()
    due = manifest.due_checks()
    if not due:
        return CHECKS.frame()
    days = [day for day in due if day != WHOLE_FILES]
    results = [CHECKS.frame()]
    for suite in SUITES.values():
        for day in days if suite.table.is_daily else []:
            renew_summary(lake, suite, day, executor)
        figures = [_FIGURES.to_frame(), *_figures(lake, suite, days)]
        if suite.table is REQUESTS and (lost := records_unaccounted(lake, manifest)) is not None:
            figures.append(pl.DataFrame([{"check_name": ROWS_ADD_UP.name, "observed": lost}], _FIGURES))
        results.append(_validate(suite, pl.concat(figures), validator))
    new = pl.concat(results)
    kept = lake.read(CHECKS).filter(pl.col("day").is_not_null(), ~pl.col("day").is_in(days))
    lake.publish_whole(CHECKS, pl.concat([kept, new]).sort("day", "table_name", "check_name", "path"))
    manifest.finish_checks(due)
    lake.commit(manifest)
    return new


def _figures(lake: Lake, suite: Suite, days: list[str]) -> Iterator[pl.DataFrame]:
    for day, summaries in _summaries(lake, suite, days):
        for check in suite.checks:
            if check is not ROWS_ADD_UP:
                rows = check.figure(summaries) if check.figure else _total(summaries.rows, check.name)
                rows = rows.select(day=pl.lit(day), path="path", check_name=pl.lit(check.name), observed="observed")
                yield rows.cast(_FIGURES).fill_nan(None).drop_nulls("observed")


def _total(rows: pl.DataFrame, column: str) -> pl.DataFrame:
    return rows.group_by("path").agg(observed=pl.col(column).sum())


def _summaries(lake: Lake, suite: Suite, days: list[str]) -> Iterator[tuple[str | None, Day]]:
    runs = lake.read(SERVER_RUNS, columns=["server", "started_at", "ended_at"])
    if not suite.table.is_daily:
        rows = suite.summarise(lake.scan(suite.table)).collect()
        yield None, Day(rows, rows.clear(), runs)
        return
    deployments = lake.read(SOURCES).group_by("server").agg(pl.col("deployment").min()).lazy()

    def read(days: list[str]) -> pl.DataFrame:
        rows = scan_summaries(lake, suite, days)
        return (
            rows.join(deployments, on="server", how="left") if "server" in rows.collect_schema() else rows
        ).collect()

    known = lake.days(REQUESTS)
    for day in days:
        since = str(date.fromisoformat(day) - timedelta(days=EARLIER_DAYS))
        yield day, Day(read([day]), read([other for other in known if since <= other < day]), runs)


def _validate(suite: Suite, figures: pl.DataFrame, validator: Validator) -> pl.DataFrame:
    """A row of `checks` for each file and day that failed, and one per day for all files that passed."""
    if figures.is_empty():
        return CHECKS.frame()
    table = figures.pivot("check_name", index=["day", "path"], values="observed", aggregate_function="max")
    checks = [check for check in suite.checks if check.name in table.columns]
    expectations = [
        ("expect_column_values_to_be_between", {"column": check.name, "max_value": check.limit}) for check in checks
    ]
    answers = validator.unexpected_rows(
        suite.table.name, expectations, table.drop("day", "path").to_dict(as_series=False)
    )
    results = []
    for check, unexpected in zip(checks, answers, strict=True):
        rows = table.with_columns(passed=~pl.int_range(pl.len()).is_in(unexpected)).drop_nulls(check.name)
        has_failed = ~pl.col("passed")
        rows = rows.group_by("day", "passed", path=pl.when(has_failed).then("path")).agg(observed=pl.max(check.name))
        named = {"table_name": pl.lit(suite.table.name), "check_name": pl.lit(check.name)}
        results.append(
            CHECKS.conform(rows.with_columns(**named, detail=pl.when(has_failed).then(pl.lit(check.detail))))
        )
    return pl.concat(results)
