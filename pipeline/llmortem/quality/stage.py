"""Runs the checks that are due, and keeps their results in the `checks` table."""

import polars as pl

from llmortem.lake.manifest import WHOLE_FILES
from llmortem.lake.schema import Table
from llmortem.lake.store import Lake
from llmortem.lake.tables import CHECKS
from llmortem.quality.suites import SUITES, figures
from llmortem.quality.validator import Validator


def _measure(lake: Lake, table: Table, day: str) -> pl.DataFrame:
    return figures(table, lake.scan(table, [day], published=True)).select(
        "path", pl.exclude("path").name.prefix(f"{table.name}."), day=pl.lit(day if table.is_daily else None, pl.String)
    )


def run_checks(lake: Lake, validator: Validator) -> pl.DataFrame:
    """Check what changed since the last time, and return those results."""
    manifest = lake.manifest()
    due = manifest.due_checks()
    if not due:
        return CHECKS.frame()
    # All suites go to Great Expectations together, since each call costs a tenth of a second.
    parts = [_measure(lake, table, day) for table in SUITES for day in due if (day != WHOLE_FILES) == table.is_daily]
    measured = pl.concat(parts, how="diagonal").with_row_index()
    checks = {f"{table.name}.{check.name}": check for table, suite in SUITES.items() for check in suite}
    checks = {name: check for name, check in checks.items() if name in measured.columns and measured[name].count()}
    limits = {name: check.highest for name, check in checks.items()}
    failing = validator.failing_rows(measured.select(*checks).to_dict(as_series=False), limits) if checks else {}
    results = [CHECKS.frame()]
    for name, check in checks.items():
        table_name, has_failed = name.partition(".")[0], pl.col("index").is_in(failing[name])
        rows = (
            measured.drop_nulls(name)
            .group_by("day", path=pl.when(has_failed).then("path"), passed=~has_failed)
            .agg(observed=pl.col(name).max())
        )
        detail = pl.when(~pl.col("passed")).then(pl.lit(check.detail))
        results.append(
            CHECKS.conform(
                rows.with_columns(table_name=pl.lit(table_name), check_name=pl.lit(check.name), detail=detail)
            )
        )
    new = pl.concat(results)
    kept = lake.read(CHECKS).filter(~pl.col("day").fill_null(WHOLE_FILES).is_in(due))
    lake.publish_whole(CHECKS, pl.concat([kept, new]).sort("day", "table_name", "check_name", "path"))
    manifest.finish_checks(due)
    lake.commit(manifest)
    return new
