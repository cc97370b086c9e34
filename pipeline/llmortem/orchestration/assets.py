"""The asset graph: an asset for each table that `stages.py` declares, and a step for each stage."""

import warnings
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from graphlib import TopologicalSorter
from pathlib import Path

import dagster as dg
import polars as pl

from llmortem import stages
from llmortem.batch import Batch
from llmortem.ingest.fetch import server_warnings
from llmortem.lake import tables as t
from llmortem.lake.engine import sql_type
from llmortem.lake.schema import Table
from llmortem.lake.staged import FINDINGS, PLACEMENTS
from llmortem.lake.store import Lake
from llmortem.notify.after_batch import notify_after_batch
from llmortem.notify.situation import BatchEnd
from llmortem.orchestration import summary
from llmortem.orchestration.history import LAKE_TAG
from llmortem.orchestration.notifications import DELIVERY_CHECK
from llmortem.orchestration.partitions import CATCH_UP_TAG, DAYS, ranges_to_catch_up, register_days
from llmortem.orchestration.resource import find_settings
from llmortem.present.render.report_files import write_weekly_report
from llmortem.quality.freshness import quiet_sources
from llmortem.quality.suites import SUITES
from llmortem.stages import Stage

warnings.filterwarnings("ignore", category=dg.BetaWarning)

_MOST_FAILURES_SHOWN = 20
_CAUGHT_UP = "caught_up_days"

Results = Iterator[dg.MaterializeResult[None]]
Context = dg.AssetExecutionContext


def _spec(stage: Stage, table: Table) -> dg.AssetSpec:
    deps = [read.name for read in stage.writes[table]]
    columns = [dg.TableColumn(name, sql_type(type_), meaning or None) for name, type_, meaning in table.columns]
    return dg.AssetSpec(
        table.name,
        description=table.description,
        group_name=stage.name,
        deps=[*deps, _CAUGHT_UP] if table is t.INCIDENTS else deps,
        metadata={"dagster/column_schema": dg.TableSchema(columns)} if columns else {},
        kinds={"parquet"},
    )


def _step(stage: Stage, afterwards: Callable[[Context, Batch], None]) -> dg.AssetsDefinition:
    @dg.multi_asset(
        name=stage.name,
        description=stage.description,
        specs=[_spec(stage, table) for table in stage.writes],
        partitions_def=DAYS if stage.by_day else None,
        backfill_policy=dg.BackfillPolicy.single_run() if stage.by_day else None,
    )
    def step(context: dg.AssetExecutionContext, batch: dg.ResourceParam[Batch]) -> Results:
        days = list(context.partition_keys) if stage.by_day else None
        if days and CATCH_UP_TAG not in context.run.tags:
            batch.redo(days, stage)
        if stage is stages.RESOLVE:
            batch.prepare_checks()
        stage.run(batch, days)
        afterwards(context, batch)
        # Dagster wants each asset after those that it is made from.
        for table in filter(stage.writes.__contains__, TopologicalSorter(stage.writes).static_order()):
            for day in days or [None]:
                context.add_asset_metadata(
                    {"dagster/row_count": stages.row_count(batch.lake, table, day)}, table.name, day
                )
            yield dg.MaterializeResult(asset_key=table.name)

    return step


def _show_what_was_read(context: Context, batch: Batch) -> None:
    read = batch.ingested
    for problem in (*read.problems, *server_warnings(batch.lake.manifest(), batch.settings)):
        context.log.warning(problem)
    new_rows = {f"new_{kind}": rows for kind, rows in read.rows.items()}
    context.add_asset_metadata({"changed_files": read.changed, **new_rows}, stages.STAGED_RECORDS.name)


def _show_incidents(context: Context, batch: Batch) -> None:
    summary.log_new_incidents(batch, context.log.warning)
    context.add_asset_metadata({"verdict": dg.MetadataValue.md(summary.latest_summary(batch))}, t.INCIDENTS.name)


_AFTERWARDS: dict[Stage, Callable[[Context, Batch], None]] = {
    stages.INGEST: _show_what_was_read,
    stages.ALIGN: lambda context, batch: register_days(context.instance, batch.lake),
    stages.RESOLVE: _show_incidents,
}
STEPS = {stage: _step(stage, _AFTERWARDS.get(stage, lambda *_: None)) for stage in stages.STAGES}
BY_DAY = [step for stage, step in STEPS.items() if stage.by_day]
DAYS_JOB = dg.define_asset_job(
    "days",
    dg.AssetSelection.assets(*BY_DAY).without_checks(),
    description="Correlate and diagnose days. Backfill this over a range of days.",
)


@dg.asset(name=_CAUGHT_UP, group_name=stages.DIAGNOSE.name, deps=[FINDINGS.name, PLACEMENTS.name])
def caught_up_days(context: dg.AssetExecutionContext, batch: dg.ResourceParam[Batch]) -> dg.MaterializeResult[None]:
    """Runs the `days` job on each range of days that is still out of date.

    A run cannot choose its partitions after it has started, and a batch learns its days only by reading.
    """
    register_days(context.instance, batch.lake)
    ranges = ranges_to_catch_up(context.instance, batch.lake)
    # These runs share this one's hold on the lake. In the queue they would wait for this run, and it for them.
    held = dg.Definitions(list(STEPS.values()), jobs=[DAYS_JOB], resources={"batch": batch})
    days: list[str] = []
    for tags in ranges:
        tags |= {LAKE_TAG: str(batch.lake.root), "llmortem/started_by": context.run.run_id}
        result = held.resolve_job_def(DAYS_JOB.name).execute_in_process(instance=context.instance, tags=tags)
        days += sorted({event.partition or "" for event in result.get_asset_materialization_events()})
    return dg.MaterializeResult(metadata={"day_count": len(days), "days": ", ".join(days)})


# Odd data is still worth diagnosing, so a failed check blocks nothing.
@dg.multi_asset_check(
    specs=[
        dg.AssetCheckSpec(
            "expectations",
            asset=name,
            additional_deps=[t.CHECKS.name],
            description=f"The Great Expectations suite `{name}`: {', '.join(check.name for check in suite.checks)}.",
        )
        for name, suite in SUITES.items()
    ],
    can_subset=True,
)
def quality(context: dg.AssetCheckExecutionContext, batch: dg.ResourceParam[Batch]) -> Iterator[dg.AssetCheckResult]:
    batch.check()
    results = batch.lake.read(t.CHECKS) if batch.checked.is_empty() else batch.checked
    for key in context.selected_asset_check_keys:
        failed = results.filter(pl.col("table_name") == key.asset_key.to_user_string(), ~pl.col("passed"))
        lines = failed.select(pl.concat_str("path", "detail", separator=": ", ignore_nulls=True)).to_series()
        shown = "\n".join(lines.unique(maintain_order=True).head(_MOST_FAILURES_SHOWN))
        yield dg.AssetCheckResult(
            asset_key=key.asset_key,
            check_name=key.name,
            passed=failed.is_empty(),
            severity=dg.AssetCheckSeverity.WARN,
            metadata={"failures": failed.height, "files": dg.MetadataValue.text(shown)},
        )


@dg.asset_check(asset="sources")
def freshness(batch: dg.ResourceParam[Batch]) -> dg.AssetCheckResult:
    """Fails when a configured source has gone quiet."""
    quiet = quiet_sources(batch.lake, batch.settings, datetime.now(UTC))
    return dg.AssetCheckResult(passed=not quiet, metadata={"quiet": dg.MetadataValue.text("\n".join(quiet))})


@dg.asset_check(asset=t.INCIDENTS.name, name=DELIVERY_CHECK)
def delivery() -> dg.AssetCheckResult:
    """Fails when an alert could not be delivered. Every run reports it, and to execute it tries again."""
    settings = find_settings()
    batch = BatchEnd(checks_sources=False)
    undelivered = notify_after_batch(Lake(Path(settings.lake)), settings, batch, info=dg.get_dagster_logger().info)
    return dg.AssetCheckResult(
        passed=not undelivered, metadata={"undelivered": dg.MetadataValue.text("\n".join(undelivered))}
    )


_REPORTED = [table.name for table in (t.INCIDENTS, t.EVIDENCE, t.REQUESTS, t.SIGNALS, t.ROLLOUTS, t.CHECKS)]


class Week(dg.Config):
    week: str | None = None
    """An ISO week, such as 2026-W52. Unset, it is the latest with data."""


@dg.asset(group_name="tell", deps=_REPORTED)
def weekly_report(batch: dg.ResourceParam[Batch], config: Week) -> dg.MaterializeResult[None]:
    """A week's reliability report, as HTML, Markdown and JSON."""
    paths = write_weekly_report(batch.lake, batch.settings, config.week)
    return dg.MaterializeResult(metadata={path.suffix[1:]: dg.MetadataValue.path(path) for path in paths})


ASSETS = [*STEPS.values(), caught_up_days, weekly_report]
CHECKS = [quality, freshness, delivery]
