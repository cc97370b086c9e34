"""Notifications at the end of every Dagster run.

They are no step of a job: a step would hold the lake's lock while it waits for a service, and would be skipped in the
very runs that fail.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import dagster as dg

from llmortem.lake.store import Lake
from llmortem.notify.after_batch import failure_reason, notify_after_batch
from llmortem.notify.situation import BatchEnd
from llmortem.settings import Settings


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
        if (settings.notify or settings.textfile) and context.instance and context.run and context.log:
            batch = _batch_end(context.instance, context.run, problems)
            for problem in notify_after_batch(lake, settings, batch, info=context.log.info):
                context.log.error(problem)


def _batch_end(instance: dg.DagsterInstance, run: dg.DagsterRun, problems: list[str]) -> BatchEnd:
    kinds = {dg.DagsterEventType.STEP_FAILURE, dg.DagsterEventType.ASSET_MATERIALIZATION}
    failures, week = [], None
    for entry in instance.all_logs(run.run_id, of_type=kinds):
        made = entry.asset_materialization
        if made is None:
            failures.append(f"The step {entry.step_key} failed in Dagster's run {run.run_id[:8]}.")
        elif made.asset_key == dg.AssetKey("weekly_report"):
            week = Path(str(made.metadata["html"].value)).stem
    return BatchEnd(run.job_name, " ".join([*failures, *problems]) or None, week=week)
