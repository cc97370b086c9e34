"""What starts the jobs in a Dagster deployment: one sensor, and the schedules."""

import threading
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

import dagster as dg

from llmortem.batch import is_aligned
from llmortem.ingest.fetch import is_fetch_due
from llmortem.ingest.stage import changed_files, find_inputs
from llmortem.lake.manifest import Manifest
from llmortem.lake.store import Lake
from llmortem.orchestration import jobs
from llmortem.orchestration.history import SENSOR_TAGS, fail_abandoned_runs
from llmortem.present.report.period import week_of
from llmortem.settings import Settings

# Dagster ends a sensor's tick after 60 s.
LISTING_TIMEOUT_S = 15
_RETRY_AFTER_S = 300
_UNDER_WAY = [
    dg.DagsterRunStatus.QUEUED,
    dg.DagsterRunStatus.NOT_STARTED,
    dg.DagsterRunStatus.STARTING,
    dg.DagsterRunStatus.STARTED,
]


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
    if is_fetch_due(settings, manifest) or _may_have_new_files(lake, settings, manifest, problems):
        return dg.RunRequest(job_name=jobs.INTAKE.name)
    return dg.SkipReason(" ".join(["Nothing is new.", *problems]))


def _may_have_new_files(lake: Lake, settings: Settings, manifest: Manifest, problems: list[str]) -> bool:
    """Sources that take too long to list are left to the `intake` job, which has no time limit."""
    is_unchanged = threading.Event()

    def look() -> None:
        if not changed_files(manifest, find_inputs(lake, settings, [], problems), settings):
            is_unchanged.set()

    listing = threading.Thread(target=look, daemon=True)
    listing.start()
    listing.join(LISTING_TIMEOUT_S)
    return not is_unchanged.is_set()


def sensor(load_settings: Callable[[], Settings]) -> dg.SensorDefinition:
    @dg.sensor(
        jobs=[jobs.INTAKE, jobs.DAYS, jobs.VERDICTS],
        minimum_interval_seconds=load_settings().schedule.poll_seconds,
        default_status=dg.DefaultSensorStatus.RUNNING,
    )
    def new_data(context: dg.SensorEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        """Reads new and grown files, then works on just the days that they touch."""
        settings, now = load_settings(), time.time()
        lake = Lake(Path(settings.lake))
        if lake.is_being_written():
            return dg.SkipReason("A run is writing to the lake.")
        fail_abandoned_runs(context.instance, lake, now)
        for last in context.instance.get_run_records(dg.RunsFilter(tags=SENSOR_TAGS), limit=1):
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


def schedules(load_settings: Callable[[], Settings]) -> list[dg.ScheduleDefinition]:
    settings = load_settings()
    zone = settings.report_timezone

    def last_week(context: dg.ScheduleEvaluationContext) -> dg.RunRequest:
        week = week_of(context.scheduled_execution_time - timedelta(days=7), ZoneInfo(zone))
        return dg.RunRequest(run_key=week, run_config={"ops": {"weekly_report": {"config": {"week": week}}}})

    def schedule(
        name: str,
        job: Any,
        cron: str,
        request: Callable[[dg.ScheduleEvaluationContext], dg.RunRequest] = lambda _: dg.RunRequest(),
    ) -> dg.ScheduleDefinition:
        def tick(context: dg.ScheduleEvaluationContext) -> dg.RunRequest:
            # A tick does not wait in the queue, so it can free the queue for its run even when the sensor is off.
            if context.instance_ref:
                fail_abandoned_runs(context.instance, Lake(Path(load_settings().lake)), time.time())
            return request(context)

        return dg.ScheduleDefinition(
            name,
            job=job,
            description=job.description,
            cron_schedule=cron,
            execution_timezone=zone,
            execution_fn=tick,
            default_status=dg.DefaultScheduleStatus.RUNNING,
        )

    return [
        schedule("batch_schedule", jobs.BATCH, settings.schedule.batch_cron),
        schedule("freshness_schedule", jobs.FRESHNESS, "45 * * * *"),
        schedule("weekly_report_schedule", jobs.REPORT, settings.schedule.report_cron, last_week),
        schedule("tidy_history_schedule", jobs.tidy_history, "50 */3 * * *"),
    ]
