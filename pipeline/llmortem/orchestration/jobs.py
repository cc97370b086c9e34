"""The jobs over the asset graph."""

from collections.abc import Sequence
from datetime import UTC, date, datetime
from itertools import groupby
from typing import Any

import dagster as dg

from llmortem.batch import Batch
from llmortem.orchestration import assets, history
from llmortem.orchestration.resource import BatchResource


def _job(name: str, description: str, *parts: dg.AssetsDefinition, checks: Sequence[Any] = ()) -> Any:
    selection = dg.AssetSelection.assets(*parts).without_checks()
    selection = selection | dg.AssetSelection.checks(*checks) if checks else selection
    return dg.define_asset_job(name, selection, description=description)


INTAKE = _job("intake", "Read what is new, and mark the days that it touches.", assets.staged_records, assets.align)
DAYS = _job("days", "Correlate and diagnose days. Backfill this over a date range.", assets.correlate, assets.findings)
VERDICTS = _job(
    "verdicts",
    "Resolve findings into incidents, and check the tables.",
    assets.caught_up_days,
    assets.resolve,
    assets.run_report,
    checks=[assets.quality],
)
BATCH = _job(
    "batch",
    "Everything in one run.",
    assets.staged_records,
    assets.align,
    assets.caught_up_days,
    assets.resolve,
    checks=[assets.quality, assets.freshness],
)
REPORT = _job("report", "Write a week's report.", assets.weekly_report)
FRESHNESS = dg.define_asset_job("source_freshness", dg.AssetSelection.checks(assets.freshness))


@dg.op
def delete_old_runs(context: dg.OpExecutionContext, batch: dg.ResourceParam[Batch]) -> None:
    deleted = history.delete_old_runs(context.instance, batch.lake, datetime.now(UTC))
    context.add_output_metadata({"deleted_runs": deleted})


@dg.job(name=history.TIDY_JOB, description="Delete old runs from Dagster's own history. The lake is not changed.")
def tidy_history() -> None:
    delete_old_runs()


def definitions(batch: BatchResource, jobs: list[Any], **more: Any) -> dg.Definitions:
    """Steps run in one process, which holds the lake's lock. Days and files are spread out by the batch's executor."""
    return dg.Definitions(
        assets=assets.ASSETS,
        asset_checks=assets.CHECKS,
        jobs=jobs,
        resources={"batch": batch},
        executor=dg.in_process_executor,
        **more,
    )


def day_ranges(days: list[str]) -> list[dict[str, str]]:
    """The run tags for each unbroken range of these sorted days."""
    ranges = []
    valid = [day for day in days if assets.DAYS.has_partition_key(day)]
    for _, numbered in groupby(enumerate(valid), lambda pair: date.fromisoformat(pair[1]).toordinal() - pair[0]):
        unbroken = [day for _, day in numbered]
        ranges.append(dict(zip(history.RANGE_TAGS, (unbroken[0], unbroken[-1]), strict=True)))
    return ranges
