"""Notifications at the end of every Dagster run.

They are no step of a job: a step would hold the lake's lock while it waits for a service, and would be skipped in the
very runs that fail. A run that dies without sending any is told of by a sensor.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from logging import Logger
from pathlib import Path

import dagster as dg

from llmortem.lake.store import Lake
from llmortem.lake.tables import INCIDENTS
from llmortem.notify.after_batch import failure_reason, notify_after_batch
from llmortem.notify.situation import BatchEnd
from llmortem.settings import Settings

DELIVERY_CHECK = "alerts_delivered"
_TOLD_TAG = "llmortem/notified"


@contextmanager
def notifying(context: dg.InitResourceContext, lake: Lake, settings: Settings) -> Iterator[list[str]]:
    """What is added to the yielded list counts as the run's failure, as a failed step does."""
    problems: list[str] = []
    try:
        yield problems
    except Exception as error:
        problems.append(failure_reason(error))
        raise
    finally:
        if context.instance and context.run and context.log:
            _notify(context.instance, context.run, context.log, lake, settings, problems)


def failure_sensor(load_settings: Callable[[], Settings]) -> dg.SensorDefinition:
    @dg.run_failure_sensor(default_status=dg.DefaultSensorStatus.RUNNING)
    def run_died(context: dg.RunFailureSensorContext) -> None:
        """Notifies of a run that was killed or could not start, and so could not tell of its own failure."""
        run, settings = context.dagster_run, load_settings()
        if _TOLD_TAG not in run.tags:
            problem = f"Dagster's run {run.run_id[:8]} died before its end."
            _notify(context.instance, run, context.log, Lake(Path(settings.lake)), settings, [problem])

    return run_died


def _notify(
    instance: dg.DagsterInstance, run: dg.DagsterRun, log: Logger, lake: Lake, settings: Settings, problems: list[str]
) -> None:
    if not (settings.notify or settings.textfile):
        return
    steps = instance.get_run_step_stats(run.run_id)
    failed = [step.step_key for step in steps if step.status and step.status.value == "FAILURE"]
    failures = [f"The step {name} failed in Dagster's run {run.run_id[:8]}." for name in failed]
    batch = BatchEnd(run.job_name, " ".join([*failures, *problems]) or None, week=_reported_week(instance, run))
    undelivered = notify_after_batch(lake, settings, batch, info=log.info)
    instance.add_run_tags(run.run_id, {_TOLD_TAG: "true"})
    for problem in undelivered:
        log.error(problem)
    if settings.notify:
        # The run's steps have ended, so the check is reported beside the run.
        facts = {"undelivered": dg.MetadataValue.text("\n".join(undelivered))}
        result = dg.AssetCheckEvaluation(dg.AssetKey(INCIDENTS.name), DELIVERY_CHECK, not undelivered, facts)
        instance.report_runless_asset_event(result)


def _reported_week(instance: dg.DagsterInstance, run: dg.DagsterRun) -> str | None:
    for record in instance.fetch_materializations(dg.AssetKey("weekly_report"), limit=1).records:
        if record.run_id == run.run_id and record.asset_materialization:
            return Path(str(record.asset_materialization.metadata["html"].value)).stem
    return None
