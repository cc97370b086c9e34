"""Upkeep of Dagster's own records: it deletes no run by itself, and cannot tell that a run's machine has rebooted."""

from datetime import datetime, timedelta

import dagster as dg

from llmortem.lake.store import Lake

LAKE_TAG = "llmortem/lake"
"""A run gets this tag just before it takes the lake's lock, and again as it lets go, which dates its record."""
TIDY_JOB = "tidy_history"
SENSOR_TAG = "dagster/sensor_name"
RANGE_TAGS = ("dagster/asset_partition_range_start", "dagster/asset_partition_range_end")

# A run whose process was killed stays "started" for ever. One that has not held the lock for this long is such a run.
_ABANDONED_AFTER_S = 600
_KEEP_ROUTINE_RUNS = timedelta(hours=6)
_KEEP_OTHER_RUNS = timedelta(days=30)
# A long history goes over several runs, so that none of them holds up the queue.
_MOST_DELETED = 2_000
_ENDED = [dg.DagsterRunStatus.SUCCESS, dg.DagsterRunStatus.FAILURE, dg.DagsterRunStatus.CANCELED]


def fail_abandoned_runs(instance: dg.DagsterInstance, lake: Lake, now: float) -> None:
    """A run that a reboot cut short would block the queue for hours."""
    if lake.is_being_written():
        return
    started = dg.RunsFilter(statuses=[dg.DagsterRunStatus.STARTED], tags={LAKE_TAG: str(lake.root)})
    for record in instance.get_run_records(started):
        if now - record.update_timestamp.timestamp() > _ABANDONED_AFTER_S:
            instance.report_run_failed(record.dagster_run, "Its process is gone. The next run completes its work.")


def delete_old_runs(instance: dg.DagsterInstance, lake: Lake, now: datetime) -> int:
    """Delete this lake's old runs, and return how many.

    The newest success of each job, and of each range of days, stays: the assets' latest materializations are in it.
    """
    records = instance.get_run_records(dg.RunsFilter(statuses=_ENDED, tags={LAKE_TAG: str(lake.root)}))
    seen, old = set(), []
    for record in records:
        run = record.dagster_run
        work = (run.job_name, *(run.tags.get(tag) for tag in (*RANGE_TAGS, "dagster/partition")))
        if run.is_success and work not in seen:
            seen.add(work)
            continue
        is_routine = run.is_success and (run.job_name == TIDY_JOB or SENSOR_TAG in run.tags)
        if now - record.create_timestamp > (_KEEP_ROUTINE_RUNS if is_routine else _KEEP_OTHER_RUNS):
            old.append(run.run_id)
    for run_id in old[-_MOST_DELETED:]:
        instance.delete_run(run_id)
        instance.compute_log_manager.delete_logs(prefix=[run_id])
    return min(len(old), _MOST_DELETED)
