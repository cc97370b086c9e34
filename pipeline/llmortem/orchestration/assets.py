"""The asset graph. `llmortem run` and a Dagster deployment materialize these same assets."""

import warnings
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import dagster as dg
import polars as pl

from llmortem.batch import Batch
from llmortem.ingest.prometheus import server_warnings
from llmortem.lake import tables as t
from llmortem.lake.schema import Table
from llmortem.quality.freshness import quiet_sources
from llmortem.quality.suites import SUITES
from llmortem.render.report_files import write_weekly_report

warnings.filterwarnings("ignore", category=dg.BetaWarning)

# Today's partition must exist, and a log in a zone that is not known yet may be a day ahead.
DAYS = dg.DailyPartitionsDefinition(start_date="2023-01-01", end_offset=2)
_ONE_RUN = dg.BackfillPolicy.single_run()
_NEEDS = {"batch"}
_ALIGNED = (t.FILES, t.REJECTS, t.SOURCES, t.SERVER_RUNS, t.MODEL_TOKENS)
_DAILY = (t.LOG_EVENTS, t.METRIC_SAMPLES, t.ENGINE_STATS)
_RESOLVED = (t.REQUESTS, t.TIMELINE, t.INCIDENTS, t.EVIDENCE, *t.ANALYSES)
_JOINED = "joined_requests"
Results = Iterator[dg.MaterializeResult[None]]


def _batch(context: Any) -> Batch:
    batch: Batch = context.resources.batch
    return batch


def _specs(tables: tuple[Table, ...], group: str, deps: list[str]) -> list[dg.AssetSpec]:
    return [dg.AssetSpec(table.name, description=table.description, group_name=group, deps=deps) for table in tables]


def _counted(name: str, rows: int) -> dg.MaterializeResult[None]:
    return dg.MaterializeResult(asset_key=name, metadata={"dagster/row_count": rows})


def _published(batch: Batch, tables: tuple[Table, ...]) -> Results:
    for table in tables:
        yield _counted(table.name, batch.lake.scan(table, published=True).select(pl.len()).collect().item())


@dg.asset(group_name="ingest", required_resource_keys=_NEEDS)
def staged_records(context: dg.AssetExecutionContext) -> dg.MaterializeResult[None]:
    """The new bytes of each source, redacted, with times as written."""
    batch = _batch(context)
    read = batch.ingest()
    for problem in (*read.problems, *server_warnings(batch.lake.manifest(), batch.settings)):
        context.log.warning(problem)
    return dg.MaterializeResult(
        metadata={"dagster/row_count": sum(read.rows.values()), "changed_files": read.changed, **read.rows}
    )


@dg.multi_asset(specs=_specs(_ALIGNED, "align", ["staged_records"]), required_resource_keys=_NEEDS)
def align(context: dg.AssetExecutionContext) -> Results:
    _batch(context).align()
    yield from _published(_batch(context), _ALIGNED)


@dg.multi_asset(
    specs=[
        *_specs(_DAILY, "correlate", ["sources"]),
        dg.AssetSpec(
            _JOINED,
            description="Requests joined across sources, before their causes are known.",
            group_name="correlate",
            deps=["sources"],
        ),
    ],
    partitions_def=DAYS,
    backfill_policy=_ONE_RUN,
    required_resource_keys=_NEEDS,
)
def correlate(context: dg.AssetExecutionContext) -> Results:
    rows = _batch(context).correlate(list(context.partition_keys))
    yield from (_counted(table.name, rows.get(table.name, 0)) for table in _DAILY)
    yield _counted(_JOINED, rows.get(t.REQUESTS.name, 0))


@dg.asset(
    group_name="diagnose", deps=["log_events", "engine_stats", _JOINED, "server_runs"], partitions_def=DAYS,
    backfill_policy=_ONE_RUN, required_resource_keys=_NEEDS,
)  # fmt: skip
def findings(context: dg.AssetExecutionContext) -> dg.MaterializeResult[None]:
    """What the rules saw on a day, before one finding is weighed against another."""
    return _counted("findings", _batch(context).diagnose(list(context.partition_keys)))


@dg.multi_asset(specs=_specs(_RESOLVED, "resolve", ["findings", "server_runs"]), required_resource_keys=_NEEDS)
def resolve(context: dg.AssetExecutionContext) -> Results:
    batch = _batch(context)
    for day in batch.catch_up():
        for name in (*(table.name for table in _DAILY), _JOINED, "findings") if DAYS.has_partition_key(day) else ():
            context.log_event(dg.AssetMaterialization(name, partition=day))
    batch.resolve()
    yield from _published(batch, _RESOLVED)


# Odd data is still worth diagnosing, so a failed check blocks nothing.
@dg.multi_asset_check(
    specs=[
        dg.AssetCheckSpec(
            "expectations", asset=table.name, additional_deps=[t.INCIDENTS.name],
            description=f"Great Expectations: {', '.join(check.name for check in suite)}.",
        )
        for table, suite in SUITES.items()
    ],
    can_subset=True,
    required_resource_keys=_NEEDS,
)  # fmt: skip
def quality(context: dg.AssetCheckExecutionContext) -> Iterator[dg.AssetCheckResult]:
    batch = _batch(context)
    results = batch.check()
    results = batch.lake.read(t.CHECKS) if results.is_empty() else results
    for key in context.selected_asset_check_keys:
        failed = results.filter(pl.col("table_name") == key.asset_key.to_user_string(), ~pl.col("passed"))
        lines = [
            f"{path}: {detail}"
            for path, detail in failed.select("path", "detail").unique(maintain_order=True).head(20).iter_rows()
        ]
        yield dg.AssetCheckResult(
            asset_key=key.asset_key,
            check_name=key.name,
            passed=failed.is_empty(),
            severity=dg.AssetCheckSeverity.WARN,
            metadata={"failures": failed.height, "files": dg.MetadataValue.text("\n".join(lines))},
        )


@dg.asset_check(asset="sources", required_resource_keys=_NEEDS)
def freshness(context: dg.AssetCheckExecutionContext) -> dg.AssetCheckResult:
    """Fails when a configured source has gone quiet."""
    batch = _batch(context)
    quiet = quiet_sources(batch.lake, batch.settings, datetime.now(UTC))
    return dg.AssetCheckResult(passed=not quiet, metadata={"quiet": dg.MetadataValue.text("\n".join(quiet))})


_REPORTED = ["incidents", "requests", "timeline", "files"]


@dg.asset(group_name="tell", deps=_REPORTED, required_resource_keys=_NEEDS)
def run_report(context: dg.AssetExecutionContext) -> dg.MaterializeResult[None]:
    """The HTML report on what this run read. A run that reads nothing itself, as the sensor's last, writes none."""
    path = _batch(context).report()
    return dg.MaterializeResult(metadata={"path": dg.MetadataValue.path(path)} if path else {})


class Week(dg.Config):
    week: str | None = None
    """An ISO week, such as 2026-W52. Unset, it is the latest with data."""


@dg.asset(group_name="tell", deps=_REPORTED, required_resource_keys=_NEEDS)
def weekly_report(context: dg.AssetExecutionContext, config: Week) -> dg.MaterializeResult[None]:
    """A week's reliability report, as HTML, Markdown and JSON."""
    batch = _batch(context)
    paths = write_weekly_report(batch.lake, batch.settings, config.week)
    return dg.MaterializeResult(metadata={path.suffix[1:]: dg.MetadataValue.path(path) for path in paths})


ASSETS = [staged_records, align, correlate, findings, resolve, run_report, weekly_report]
CHECKS = [quality, freshness]
