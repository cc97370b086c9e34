"""What starts the jobs in a Dagster deployment: one sensor, and three schedules."""

import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import dagster as dg

from llmortem.batch import is_aligned
from llmortem.ingest.prometheus import is_due
from llmortem.ingest.stage import changed_files, find_inputs
from llmortem.lake.manifest import Manifest
from llmortem.lake.store import Lake
from llmortem.orchestration import jobs
from llmortem.report.period import week_of
from llmortem.settings import Settings

_UNDER_WAY = [
    dg.DagsterRunStatus.QUEUED,
    dg.DagsterRunStatus.NOT_STARTED,
    dg.DagsterRunStatus.STARTING,
    dg.DagsterRunStatus.STARTED,
]
LAKE_TAG = "llmortem/lake"
"""A run gets this tag just before it takes the lake's lock."""
_OURS = {"dagster/sensor_name": "new_data"}
_RETRY_AFTER_S = 300
# A run whose process was killed stays "started" for ever. One that has not held the lock for this long is such a run.
_ABANDONED_AFTER_S = 600


def next_run(lake: Lake, settings: Settings, *, may_read: bool) -> dg.RunRequest | dg.SkipReason:
    """The lake's manifest says what is left to do, so the sensor keeps no state that a crash could lose."""
    exists = lake.manifest_path.exists()
    manifest = lake.manifest() if exists else Manifest()
    if exists and not is_aligned(lake, settings):
        return dg.RunRequest(job_name=jobs.INTAKE.name)
    if ranges := jobs.day_ranges(manifest.days_at("correlate")):
        return dg.RunRequest(job_name=jobs.DAYS.name, tags=ranges[0])
    if manifest.has_unfinished_work():
        return dg.RunRequest(job_name=jobs.VERDICTS.name)
    if not may_read:
        return dg.SkipReason("The sources were read a moment ago (schedule.intake_minutes).")
    problems: list[str] = []
    found = find_inputs(lake, settings, [], problems)
    if changed_files(manifest, found, settings) or any(is_due(server, manifest) for server in settings.prometheus):
        return dg.RunRequest(job_name=jobs.INTAKE.name)
    return dg.SkipReason(" ".join(["Nothing is new.", *problems]))


def fail_abandoned_runs(instance: dg.DagsterInstance, lake: Lake, now: float) -> None:
    """Call this while nobody holds the lock. Else a run that a reboot cut short would block the queue for hours."""
    started = dg.RunsFilter(statuses=[dg.DagsterRunStatus.STARTED], tags={LAKE_TAG: str(lake.root)})
    for run in instance.get_runs(started):
        last = instance.get_records_for_run(run.run_id, limit=1, ascending=False).records
        if all(now - record.timestamp > _ABANDONED_AFTER_S for record in last):
            instance.report_run_failed(run, "Its process is gone. The next run completes its work.")


def sensor(load: Callable[[], Settings]) -> dg.SensorDefinition:
    @dg.sensor(
        jobs=[jobs.INTAKE, jobs.DAYS, jobs.VERDICTS],
        minimum_interval_seconds=load().schedule.poll_seconds,
        default_status=dg.DefaultSensorStatus.RUNNING,
    )
    def new_data(context: dg.SensorEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        """Reads new and grown files, then works on just the days that they touch."""
        settings, now = load(), time.time()
        lake = Lake(Path(settings.lake))
        if lake.is_being_written():
            return dg.SkipReason("A run is writing to the lake.")
        fail_abandoned_runs(context.instance, lake, now)
        for last in context.instance.get_run_records(dg.RunsFilter(tags=_OURS), limit=1):
            age, status = now - last.update_timestamp.timestamp(), last.dagster_run.status
            if status in _UNDER_WAY:
                return dg.SkipReason("The last run has not ended.")
            if status == dg.DagsterRunStatus.FAILURE and age < _RETRY_AFTER_S:
                return dg.SkipReason("The last run failed. It will be tried again in a few minutes.")
        request = next_run(
            lake, settings, may_read=now - float(context.cursor or 0) >= settings.schedule.intake_minutes * 60
        )
        if isinstance(request, dg.RunRequest) and request.job_name == jobs.INTAKE.name:
            context.update_cursor(str(now))
        return request

    return new_data


def schedules(settings: Settings) -> list[dg.ScheduleDefinition]:
    running, zone = dg.DefaultScheduleStatus.RUNNING, settings.report_timezone

    @dg.schedule(
        job=jobs.REPORT, cron_schedule=settings.schedule.report_cron, execution_timezone=zone, default_status=running
    )
    def weekly_report_schedule(context: dg.ScheduleEvaluationContext) -> dg.RunRequest:
        """The report on the last whole week."""
        week = week_of(context.scheduled_execution_time - timedelta(days=7), ZoneInfo(zone))
        return dg.RunRequest(run_key=week, run_config={"ops": {"weekly_report": {"config": {"week": week}}}})

    return [
        dg.ScheduleDefinition(
            "batch_schedule",
            job=jobs.BATCH,
            cron_schedule=settings.schedule.batch_cron,
            execution_timezone=zone,
            default_status=running,
        ),
        dg.ScheduleDefinition(
            "freshness_schedule", job=jobs.FRESHNESS, cron_schedule="45 * * * *", default_status=running
        ),
        weekly_report_schedule,
    ]
