"""The asset graph. Each asset is a stage of `Batch`, which `llmortem run` calls in the same order.

Every table in `lake/tables.py` is an asset. A new one belongs to `correlate` if it is daily, and else to `resolve`.
"""

import warnings
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

import dagster as dg
import polars as pl

from llmortem.batch import Batch
from llmortem.ingest.fetch import server_warnings
from llmortem.lake import tables as t
from llmortem.lake.schema import Table
from llmortem.lake.suites import SUITES
from llmortem.orchestration import summary
from llmortem.present.render.report_files import write_weekly_report
from llmortem.quality.freshness import quiet_sources

warnings.filterwarnings("ignore", category=dg.BetaWarning)

# Today's partition must exist, and a log in a zone that is not known yet may be a day ahead.
DAYS = dg.DailyPartitionsDefinition(start_date="2023-01-01", end_offset=2)
_ONE_RUN = dg.BackfillPolicy.single_run()
_MOST_FAILURES_SHOWN = 20
_JOINED = "joined_requests"

_ALIGNED = (t.FILES, t.REJECTS, t.SOURCES, t.SERVER_RUNS, t.ROLLOUT_RUNS, t.MODEL_TOKENS)
# `requests` and `timeline` are daily, but hold causes, which can depend on other days.
_CORRELATED = [table for table in t.TABLES.values() if table.is_daily and table not in (t.REQUESTS, t.TIMELINE)]
_RESOLVED = [table for table in t.TABLES.values() if table not in (*_ALIGNED, *_CORRELATED, t.CHECKS)]
_DAILY_ASSETS = [*(table.name for table in _CORRELATED), _JOINED, "findings"]

Results = Iterator[dg.MaterializeResult[None]]


def _specs(tables: Sequence[Table], group: str, deps: list[str]) -> list[dg.AssetSpec]:
    return [dg.AssetSpec(table.name, description=table.description, group_name=group, deps=deps) for table in tables]


def _materialized(name: str, rows: int, **metadata: dg.MarkdownMetadataValue) -> dg.MaterializeResult[None]:
    return dg.MaterializeResult(asset_key=name, metadata={"dagster/row_count": rows, **metadata})


def _row_count(batch: Batch, table: Table, days: list[str] | None = None) -> int:
    return int(batch.lake.scan(table, days).select(pl.len()).collect().item())


@dg.asset(group_name="ingest")
def staged_records(context: dg.AssetExecutionContext, batch: dg.ResourceParam[Batch]) -> dg.MaterializeResult[None]:
    """The new bytes of each source, redacted, with times as written."""
    read = batch.ingest()
    for problem in (*read.problems, *server_warnings(batch.lake.manifest(), batch.settings)):
        context.log.warning(problem)
    return dg.MaterializeResult(
        metadata={"dagster/row_count": sum(read.rows.values()), "changed_files": read.changed, **read.rows}
    )


@dg.multi_asset(specs=_specs(_ALIGNED, "align", ["staged_records"]))
def align(batch: dg.ResourceParam[Batch]) -> Results:
    batch.align()
    yield from (_materialized(table.name, _row_count(batch, table)) for table in _ALIGNED)


@dg.multi_asset(
    specs=[
        *_specs(_CORRELATED, "correlate", ["sources"]),
        dg.AssetSpec(
            _JOINED,
            description="Requests joined across sources, before their causes are known.",
            group_name="correlate",
            deps=["sources"],
        ),
    ],
    partitions_def=DAYS,
    backfill_policy=_ONE_RUN,
)
def correlate(context: dg.AssetExecutionContext, batch: dg.ResourceParam[Batch]) -> Results:
    days = list(context.partition_keys)
    batch.correlate(days)
    yield from (_materialized(table.name, _row_count(batch, table, days)) for table in _CORRELATED)
    yield _materialized(_JOINED, _row_count(batch, t.REQUESTS, days))


@dg.asset(
    group_name="diagnose",
    deps=["log_events", "engine_stats", _JOINED, "server_runs"],
    partitions_def=DAYS,
    backfill_policy=_ONE_RUN,
)
def findings(context: dg.AssetExecutionContext, batch: dg.ResourceParam[Batch]) -> dg.MaterializeResult[None]:
    """What the rules saw on a day, before one finding is weighed against another."""
    return _materialized("findings", batch.diagnose(list(context.partition_keys)))


@dg.asset(group_name="diagnose", deps=["findings", "sources"])
def caught_up_days(context: dg.AssetExecutionContext, batch: dg.ResourceParam[Batch]) -> dg.MaterializeResult[None]:
    """Correlates and diagnoses the days that the lake's manifest still marks as out of date.

    A run cannot choose its partitions after it has started, so this step does the days of a whole batch, and those
    that a killed run left. Their partitions then show as materialized.
    """
    days = batch.catch_up()
    for day in filter(DAYS.has_partition_key, days):
        for name in _DAILY_ASSETS:
            context.log_event(dg.AssetMaterialization(name, partition=day))
    return dg.MaterializeResult(metadata={"day_count": len(days), "days": ", ".join(days)})


@dg.multi_asset(specs=_specs(_RESOLVED, "resolve", ["findings", "caught_up_days", "server_runs"]))
def resolve(context: dg.AssetExecutionContext, batch: dg.ResourceParam[Batch]) -> Results:
    batch.resolve()
    summary.log_new_incidents(batch, context.log.warning)
    shown = {"verdict": dg.MetadataValue.md(summary.latest_verdict(batch))}
    for table in _RESOLVED:
        yield _materialized(table.name, _row_count(batch, table), **(shown if table is t.INCIDENTS else {}))


# Odd data is still worth diagnosing, so a failed check blocks nothing.
@dg.multi_asset_check(
    specs=[
        dg.AssetCheckSpec(
            "expectations",
            asset=name,
            additional_deps=[] if suite.table is t.INCIDENTS else [t.INCIDENTS.name],
            description=f"The Great Expectations suite `{name}`: {', '.join(check.name for check in suite.checks)}.",
        )
        for name, suite in SUITES.items()
    ],
    can_subset=True,
)
def quality(context: dg.AssetCheckExecutionContext, batch: dg.ResourceParam[Batch]) -> Iterator[dg.AssetCheckResult]:
    results = batch.check()
    results = batch.lake.read(t.CHECKS) if results.is_empty() else results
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


_REPORTED = ["incidents", "requests", "timeline", "files"]


@dg.asset(group_name="tell", deps=_REPORTED)
def run_report(batch: dg.ResourceParam[Batch]) -> dg.MaterializeResult[None]:
    """The HTML report on what this run read. A run that reads nothing itself, as the sensor's last, writes none."""
    path = batch.report()
    return dg.MaterializeResult(metadata={"path": dg.MetadataValue.path(path)} if path else {})


class Week(dg.Config):
    week: str | None = None
    """An ISO week, such as 2026-W52. Unset, it is the latest with data."""


@dg.asset(group_name="tell", deps=_REPORTED)
def weekly_report(batch: dg.ResourceParam[Batch], config: Week) -> dg.MaterializeResult[None]:
    """A week's reliability report, as HTML, Markdown and JSON."""
    paths = write_weekly_report(batch.lake, batch.settings, config.week)
    return dg.MaterializeResult(metadata={path.suffix[1:]: dg.MetadataValue.path(path) for path in paths})


ASSETS = [staged_records, align, correlate, findings, caught_up_days, resolve, run_report, weekly_report]
CHECKS = [quality, freshness]
