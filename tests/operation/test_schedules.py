"""The code location's schedules and its sensor's decisions, with their runs executed in this process."""

import importlib
import threading
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import dagster as dg
import pytest

from llmortem.lake.store import Lake
from llmortem.orchestration import automation, history
from llmortem.quality.freshness import quiet_sources
from llmortem.settings import Settings, load_settings
from tests.lakes import assert_same_contents, command, query
from tests.operation.telemetry import EVE, write_noon

MONDAY = datetime(2025, 11, 10, 6, tzinfo=UTC)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("schedules")
    write_noon(folder / "in", EVE)
    (folder / "llmortem.toml").write_text('lake = "lake"\n[[sources]]\npath = "in"\n')
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LLMORTEM_CONFIG", str(folder / "llmortem.toml"))
        yield folder


@pytest.fixture(scope="module")
def defs(folder):
    return importlib.import_module("llmortem.definitions").defs


@pytest.fixture(scope="module")
def instance(tmp_path_factory):
    """On SQLite, as a deployment's is."""
    home = str(tmp_path_factory.mktemp("home"))
    with dg.DagsterInstance.local_temp(home, overrides={"telemetry": {"enabled": False}}) as instance:
        yield instance


@pytest.fixture(scope="module")
def tick(defs, instance):
    def tick(name):
        options = {"scheduled_execution_time": MONDAY, "repository_def": defs.get_repository_def()}
        with dg.build_schedule_context(instance, **options) as context:
            (request,) = defs.resolve_schedule_def(name).evaluate_tick(context).run_requests
        return request

    return tick


@pytest.fixture(scope="module")
def fire(defs, tick):
    def fire(name, instance=None):
        job, request = defs.resolve_job_def(defs.resolve_schedule_def(name).job_name), tick(name)
        return job.execute_in_process(request.run_config, instance, tags=request.tags)

    return fire


@pytest.fixture(scope="module")
def batch(fire, instance):
    return fire("batch_schedule", instance)


def test_the_batch_does_everything_in_one_run(folder, batch):
    assert ("numerical_corruption",) in query(folder / "lake", "select cause from incidents")
    days = {(event.asset_key.to_user_string(), event.partition) for event in batch.get_asset_materialization_events()}
    assert {("log_events", EVE), ("findings", EVE), ("incidents", None)} <= days
    passed = {check.asset_key.to_user_string() for check in batch.get_asset_check_evaluations() if check.passed}
    assert passed >= {"files", "log_events", "metric_samples", "engine_stats", "requests", "incidents"}
    (caught_up,) = (event for event in batch.asset_materializations_for_node("caught_up_days") if not event.partition)
    assert caught_up.metadata["days"].value == EVE


def test_the_batch_and_the_command_publish_the_same_tables(folder, batch, tmp_path):
    assert command("run", "--lake", tmp_path / "lake", cwd=folder).returncode == 0
    assert_same_contents(tmp_path / "lake", folder / "lake")


def test_the_incidents_asset_shows_the_verdict_and_the_log_names_the_new_one(folder, batch, instance):
    ((incident_id,),) = query(folder / "lake", "select incident_id from incidents")
    verdict = instance.get_latest_materialization_event(dg.AssetKey("incidents")).asset_materialization.metadata[
        "verdict"
    ]
    assert verdict.md_str.startswith("# 1 incident on vllm-0")
    assert f"llmortem explain {incident_id}" in verdict.md_str
    (line,) = (entry.user_message for entry in instance.all_logs(batch.run_id) if "New inc" in entry.user_message)
    assert line.startswith(f"New incident {incident_id} on vllm-0: numerical_corruption (")


def test_the_weekly_report_is_on_the_week_before(folder, fire, batch):
    fire("weekly_report_schedule")
    reports = folder / "lake/reports"
    assert {path.suffix for path in reports.glob("2025-W45.*")} == {".html", ".md", ".json"}
    assert "numerical_corruption" in (reports / "2025-W45.json").read_text()


def test_freshness_fails_when_a_source_is_quiet(folder, fire, batch, tmp_path, monkeypatch):
    (check,) = fire("freshness_schedule").get_asset_check_evaluations()
    assert not check.passed
    assert f"{folder}/in has been quiet for" in check.metadata["quiet"].value
    patient = f'lake = "{folder}/lake"\n[[sources]]\npath = "{folder}/in"\nquiet_after_hours = 1e6'
    (tmp_path / "llmortem.toml").write_text(patient)
    monkeypatch.setenv("LLMORTEM_CONFIG", str(tmp_path / "llmortem.toml"))
    (check,) = fire("freshness_schedule").get_asset_check_evaluations()
    assert check.passed


@pytest.mark.parametrize(
    ("path", "is_quiet"), [("in", False), ("in/*/server-*.log", False), ("in/**/*.txt", False), ("i", True)]
)
def test_each_source_answers_for_its_own_files(folder, batch, path, is_quiet):
    settings, now = Settings(sources=[{"path": str(folder / path)}]), datetime.fromisoformat(f"{EVE}T14:00Z")
    assert bool(quiet_sources(Lake(folder / "lake"), settings, now)) == is_quiet


def test_the_sensor_starts_a_run_only_when_there_is_work_and_the_lake_is_free(folder, defs, batch):
    lake, settings = Lake(folder / "lake"), load_settings()
    assert automation.next_run(lake, settings, may_read=True).skip_message == "Nothing is new."
    assert automation.next_run(Lake(folder / "none"), settings, may_read=True).job_name == "intake"
    assert "a moment ago" in automation.next_run(Lake(folder / "none"), settings, may_read=False).skip_message
    changed = settings.model_copy(update={"timezone": "Europe/Berlin"})
    assert automation.next_run(lake, changed, may_read=False).job_name == "intake"
    with lake.writing(), dg.DagsterInstance.ephemeral() as instance:
        skipped = defs.resolve_sensor_def("new_data")(dg.build_sensor_context(instance=instance))
    assert skipped.skip_message == "A run is writing to the lake."


def test_sources_that_are_slow_to_list_are_left_to_a_run(folder, batch, monkeypatch):
    has_answered = threading.Event()
    monkeypatch.setattr(automation, "LISTING_TIMEOUT_S", 0.01)
    monkeypatch.setattr(automation, "find_inputs", lambda *_: has_answered.wait() and [])
    assert automation.next_run(Lake(folder / "lake"), load_settings(), may_read=True).job_name == "intake"
    has_answered.set()


def test_without_the_sensor_a_schedule_frees_the_queue_after_a_reboot(folder, defs, instance, tick, monkeypatch):
    lake, job = Lake(folder / "lake"), defs.resolve_job_def("intake")
    runs = [
        instance.create_run_for_job(job, status=dg.DagsterRunStatus.STARTED, tags={history.LAKE_TAG: root})
        for root in (str(lake.root), "/another/lake")
    ]

    def statuses_after_a_tick():
        tick("batch_schedule")
        return [instance.get_run_by_id(run.run_id).status.value for run in runs]

    assert statuses_after_a_tick() == ["STARTED", "STARTED"]
    monkeypatch.setattr(automation, "time", SimpleNamespace(time=lambda: time.time() + 3600))
    with lake.writing():
        assert statuses_after_a_tick() == ["STARTED", "STARTED"]
    assert statuses_after_a_tick() == ["FAILURE", "STARTED"]


def test_old_runs_leave_the_history_and_the_disk(defs, instance, fire, tmp_path):
    lake, job = Lake(tmp_path), defs.resolve_job_def("source_freshness")

    def ended(status="SUCCESS", **tags):
        tags = {history.LAKE_TAG: str(lake.root), **history.SENSOR_TAGS, **tags}
        return instance.create_run_for_job(job, status=dg.DagsterRunStatus(status), tags=tags).run_id

    runs = {
        "routine": ended(),
        "failed": ended("FAILURE"),
        "last of its day": ended(**{"dagster/partition": EVE}),
        "another lake": ended(**{history.LAKE_TAG: "/another/lake"}),
        "newest": ended(),
    }

    def gone_after(**age):
        history.delete_old_runs(instance, lake, datetime.now(UTC) + timedelta(**age))
        gone = [name for name, run_id in runs.items() if not instance.has_run(run_id)]
        assert gone == [name for name, id_ in runs.items() if not any(Path(instance.root_directory).rglob(f"{id_}*"))]
        return gone

    assert gone_after(hours=5) == []
    assert gone_after(hours=7) == ["routine"]
    assert gone_after(days=31) == ["routine", "failed"]
    assert fire("tidy_history_schedule").success
