"""What starts the jobs in a Dagster deployment: two sensors, and the schedules."""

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
from llmortem.orchestration.history import LAKE_TAG, RANGE_TAGS, fail_abandoned_runs
from llmortem.orchestration.partitions import ranges_to_catch_up
from llmortem.present.report.period import week_of
from llmortem.settings import Settings

# Dagster ends a sensor's tick after 60 s.
LISTING_TIMEOUT_S = 15
_RETRY_AFTER_S = 300
_HANDOVER_S = 60
_WRITING_JOBS = [job.name for job in (jobs.INTAKE, jobs.DAYS, jobs.VERDICTS, jobs.BATCH)]
_UNDER_WAY = [
    dg.DagsterRunStatus.QUEUED,
    dg.DagsterRunStatus.NOT_STARTED,
    dg.DagsterRunStatus.STARTING,
    dg.DagsterRunStatus.STARTED,
]


def intake_or_skip(lake: Lake, settings: Settings, *, may_read: bool) -> dg.RunRequest | dg.SkipReason:
    """The lake's manifest says what is left to do, so the sensor keeps no state that a crash could lose."""
    exists = lake.manifest_path.exists()
    manifest = lake.manifest() if exists else Manifest()
    if exists and (manifest.has_unfinished_work() or not is_aligned(lake, settings)):
        return dg.RunRequest()
    if not may_read:
        return dg.SkipReason("The sources were read a moment ago (schedule.intake_minutes).")
    problems: list[str] = []
    if is_fetch_due(settings, manifest) or _may_have_new_files(lake, settings, manifest, problems):
        return dg.RunRequest()
    return dg.SkipReason(" ".join(["Nothing is new.", *problems]))


def run_after(run: dg.DagsterRun, instance: dg.DagsterInstance, lake: Lake) -> dg.RunRequest | dg.SkipReason:
    """After `intake`, `days` on each range of days that is out of date, and then `verdicts`."""
    if _is_under_way(instance):
        return dg.SkipReason("Another run has not ended, and the work goes on after that one.")
    done_until = run.tags.get(RANGE_TAGS[1], "")
    for tags in ranges_to_catch_up(instance, lake):
        if tags[RANGE_TAGS[0]] > done_until:
            return dg.RunRequest(job_name=jobs.DAYS.name, tags=tags)
    if lake.manifest().has_unfinished_work() or run.job_name == jobs.DAYS.name:
        return dg.RunRequest(job_name=jobs.VERDICTS.name)
    return dg.SkipReason("No day has changed.")


def _is_under_way(instance: dg.DagsterInstance) -> bool:
    return any(run.job_name in _WRITING_JOBS for run in instance.get_runs(dg.RunsFilter(statuses=_UNDER_WAY)))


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


def sensors(load_settings: Callable[[], Settings]) -> list[dg.SensorDefinition]:
    poll_s, running = load_settings().schedule.poll_seconds, dg.DefaultSensorStatus.RUNNING

    @dg.sensor(job=jobs.INTAKE, minimum_interval_seconds=poll_s, default_status=running)
    def new_data(context: dg.SensorEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        """Starts `intake` when files are new or have grown, or a run has left work undone."""
        settings, now = load_settings(), time.time()
        lake = Lake(Path(settings.lake))
        if lake.is_being_written():
            return dg.SkipReason("A run is writing to the lake.")
        fail_abandoned_runs(context.instance, lake, now)
        if _is_under_way(context.instance):
            return dg.SkipReason("The last run has not ended.")
        for last in context.instance.get_run_records(dg.RunsFilter(tags={LAKE_TAG: str(lake.root)}), limit=1):
            age, run = now - last.update_timestamp.timestamp(), last.dagster_run
            if run.is_failure and run.job_name in _WRITING_JOBS and age < _RETRY_AFTER_S:
                return dg.SkipReason("The last run failed. It will be tried again in a few minutes.")
            if age < poll_s + _HANDOVER_S and lake.manifest_path.exists() and lake.manifest().has_unfinished_work():
                return dg.SkipReason("The sensor `next_stage` is about to start the next run.")
        may_read = now - float(context.cursor or 0) >= settings.schedule.intake_minutes * 60
        request = intake_or_skip(lake, settings, may_read=may_read)
        if isinstance(request, dg.RunRequest):
            context.update_cursor(str(now))
        return request

    @dg.run_status_sensor(
        run_status=dg.DagsterRunStatus.SUCCESS,
        monitored_jobs=[jobs.INTAKE, jobs.DAYS],
        request_jobs=[jobs.DAYS, jobs.VERDICTS],
        minimum_interval_seconds=poll_s,
        default_status=running,
    )
    def next_stage(context: dg.RunStatusSensorContext) -> dg.RunRequest | dg.SkipReason:
        """Follows `intake` with `days` on just the days that changed, and that or a backfill with `verdicts`."""
        return run_after(context.dagster_run, context.instance, Lake(Path(load_settings().lake)))

    return [new_data, next_stage]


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
