"""The jobs over the asset graph."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import dagster as dg

from llmortem import stages
from llmortem.batch import Batch
from llmortem.orchestration import assets, history
from llmortem.orchestration.resource import BatchResource


def _job(name: str, description: str, *parts: dg.AssetsDefinition, checks: Sequence[Any] = ()) -> Any:
    selection = dg.AssetSelection.assets(*parts).without_checks()
    selection = selection | dg.AssetSelection.checks(*checks) if checks else selection
    return dg.define_asset_job(name, selection, description=description)


_READING = [assets.STEPS[stage] for stage in (stages.INGEST, stages.ALIGN)]
_CONCLUDING = [
    assets.caught_up_days,
    *(step for step in assets.STEPS.values() if step not in (*_READING, *assets.BY_DAY)),
]

INTAKE = _job("intake", "Read what is new, and mark the days that it touches.", *_READING)
DAYS = assets.DAYS_JOB
VERDICTS = _job(
    "verdicts", "Group findings into incidents, and check the tables.", *_CONCLUDING, checks=[assets.quality]
)
BATCH = _job(
    "batch",
    "Everything, from new files to checked tables.",
    *_READING,
    *_CONCLUDING,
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
