"""Notifications at the end of `llmortem run` and of Dagster's jobs, and `llmortem notify`."""

import importlib
import re
from datetime import UTC, datetime

import dagster as dg
import pytest
from typer.testing import CliRunner

from llmortem.cli.app import app
from llmortem.errors import LlmortemError
from llmortem.lake.store import Lake
from llmortem.notify.weekly import last_settled_week
from llmortem.settings import Settings
from tests.lakes import analyse
from tests.operation.telemetry import EVE, write_noon

SETTINGS = """
lake = "lake"
report_url = "https://reports.invalid/llm/"
[[sources]]
path = "in"
quiet_after_hours = 1e6
[[notify]]
url_env = "HOOK"
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    write_noon(tmp_path / "in", EVE)
    (tmp_path / "llmortem.toml").write_text(SETTINGS)
    monkeypatch.setenv("LLMORTEM_CONFIG", str(tmp_path / "llmortem.toml"))
    return tmp_path


def invoke(*arguments):
    return CliRunner().invoke(app, arguments)


def linked_report(folder, message):
    return (
        folder / "lake/reports" / re.search(r"https://reports.invalid/llm/(\S+)$", message["message"])[1]
    ).read_text()


def test_run_survives_a_failed_delivery_and_the_next_one_sends_it(folder, hook):
    analyse(folder / "lake", folder / "in")
    shown = invoke("notify", "--dry-run").output
    assert (shown.startswith("Would send 1 message through $HOOK.\n\nnumerical_corruption"), hook.attempts) == (True, 0)
    assert "Output:" not in shown
    (folder / "output.toml").write_text(SETTINGS + "include_output = true")
    assert re.search("Output: .*!!!!", invoke("notify", "--dry-run", "--config", str(folder / "output.toml")).output)

    was_locked = []
    hook.status, hook.on_request = 500, lambda: was_locked.append(Lake(folder / "lake").is_being_written())
    result = invoke("run")
    assert (result.exit_code, "Could not notify through $HOOK" in str(result.exception)) == (1, True)
    assert isinstance(invoke("notify").exception, LlmortemError)
    hook.status = 200
    assert "Sent 1 message through $HOOK." in invoke("run").stderr
    assert invoke("run").exit_code == 0
    (message,) = hook.take()
    assert f"{message['title']}\n{message['message']}" in shown
    assert "numerical_corruption" in linked_report(folder, message)
    assert set(was_locked) == {False}


def test_a_run_that_fails_says_so_even_without_a_lake(folder, hook):
    assert isinstance(invoke("run", str(folder / "missing")).exception, LlmortemError)
    (message,) = hook.take()
    assert "batch failed" in message["title"]
    assert "missing does not exist" in message["message"]
    assert not (folder / "lake").exists()


def test_the_test_message_needs_no_lake(folder, hook):
    assert "A test from llmortem" in invoke("notify", "--test", "--dry-run").output
    assert hook.attempts == 0
    assert invoke("notify", "--test").output.startswith("Sent 1 message")
    assert [message["title"] for message in hook.take()] == ["A test from llmortem"]


def test_dagster_s_jobs_send_the_incident_the_week_a_quiet_source_and_a_failure(folder, hook, monkeypatch):
    analyse(folder / "lake", folder / "in")
    defs = importlib.import_module("llmortem.definitions").defs

    def messages(job):
        with dg.DagsterInstance.ephemeral(settings={"telemetry": {"enabled": False}}) as instance:
            defs.resolve_job_def(job).execute_in_process(instance=instance, raise_on_error=False)
            check = instance.get_latest_asset_check_evaluation_record(
                dg.AssetCheckKey(dg.AssetKey("incidents"), "alerts_delivered")
            )
        assert check.status.value == ("SUCCEEDED" if hook.status == 200 else "FAILED")
        return hook.take()

    assert [message["title"].split()[0] for message in messages("intake")] == ["numerical_corruption"]
    hook.status = 500
    messages("report")
    hook.status = 200
    (summary,) = messages("source_freshness")
    assert summary["title"].startswith("Week 2025-W45. Missed")
    assert "Fix 1: numerical_corruption" in summary["message"]
    assert "2025-W45" in linked_report(folder, summary)

    (folder / "llmortem.toml").write_text(SETTINGS.replace("1e6", "3"))
    (quiet,) = messages("source_freshness")
    assert "has been quiet for" in quiet["message"]
    monkeypatch.setattr("llmortem.stages.align", lambda *_: 1 / 0)
    (failure,) = messages("intake")
    assert "batch failed (intake)" in failure["title"]
    assert "The step align failed" in failure["message"]


def test_a_dagster_run_that_was_killed_is_told_of_by_a_sensor(folder, hook):
    defs = importlib.import_module("llmortem.definitions").defs
    with dg.DagsterInstance.ephemeral(settings={"telemetry": {"enabled": False}}) as instance:
        run = instance.create_run_for_job(defs.resolve_job_def("intake"), status=dg.DagsterRunStatus.STARTED)
        event = instance.report_run_failed(run, "Its process is gone.")
        context = dg.build_run_status_sensor_context("run_died", event, instance, run).for_run_failure()
        defs.resolve_sensor_def("run_died")(context)
    (failure,) = hook.take()
    assert "batch failed (intake)" in failure["title"]
    assert "died before its end" in failure["message"]


@pytest.mark.parametrize(("hour", "week"), [(4, "2026-W18"), (5, "2026-W19")])
def test_a_week_is_summed_up_from_six_on_monday_in_the_report_s_zone(hour, week):
    monday = datetime(2026, 5, 11, hour, tzinfo=UTC)
    assert last_settled_week(Settings(report_timezone="Europe/London"), monday) == week
