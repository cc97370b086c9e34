"""The Prometheus textfile that a batch leaves."""

import subprocess
from dataclasses import replace
from datetime import timedelta

import pytest
from prometheus_client.parser import text_string_to_metric_families

from llmortem.errors import LlmortemError
from llmortem.lake.store import Lake
from llmortem.notify.after_batch import notifying
from llmortem.notify.situation import BatchEnd
from llmortem.notify.textfile import write_textfile
from llmortem.settings import Settings
from tests.lakes import analyse
from tests.operation.servers import program
from tests.telemetry import START, Log

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."


def samples(path):
    families = text_string_to_metric_families(path.read_text())
    return {(s.name.removeprefix("llmortem_"), *s.labels.values()): s.value for f in families for s in f.samples}


def test_it_holds_the_batchs_health_and_the_incident_counts(tmp_path):
    for pod in ("chat-0", "chat-1"):
        Log().launch().stats(10, 100).crash(100, OOM).save(tmp_path / "in" / pod / "server.log")
    settings = Settings(sources=[{"path": str(tmp_path / "in")}])
    analyse(tmp_path / "lake", settings=settings)
    path, lake, good = tmp_path / "llmortem.prom", Lake(tmp_path / "lake"), BatchEnd("run")
    soon, later = START + timedelta(hours=1), START + timedelta(hours=30)

    write_textfile(path, lake, settings, good, soon)
    assert samples(path) == {
        ("batch_success", "run"): 1,
        ("batch_last_run_timestamp_seconds", "run"): soon.timestamp(),
        ("batch_last_success_timestamp_seconds", "run"): soon.timestamp(),
        ("source_quiet", str(tmp_path / "in")): 0,
        ("refused_files",): 0,
        ("rejected_records",): 0,
        ("failed_checks",): 0,
        ("undelivered_listeners",): 0,
        ("open_incidents", "gpu_oom", "confirmed", "chat", "new"): 1,
        ("incidents", "gpu_oom", "confirmed", "chat"): 1,
        ("incident_failed_requests", "gpu_oom", "confirmed", "chat"): 2,
    }
    lint = subprocess.run([program("promtool"), "check", "metrics"], input=path.read_bytes(), capture_output=True)
    assert (lint.returncode, lint.stderr) == (0, b"")

    write_textfile(path, lake, settings, replace(good, failure="The disk is full."), later)
    after = samples(path)
    assert (after["batch_success", "run"], after["batch_last_success_timestamp_seconds", "run"]) == (
        0,
        soon.timestamp(),
    )
    assert after["source_quiet", str(tmp_path / "in")] == 1
    assert [key for key in after if key[0] == "incidents"] == []


def test_a_batch_that_fails_before_there_is_a_lake_still_says_so(tmp_path):
    settings = Settings(textfile=str(tmp_path / "llmortem.prom"))
    with pytest.raises(LlmortemError), notifying(Lake(tmp_path / "none"), settings, checks_sources=True, log=print):
        raise LlmortemError("No room.")
    assert samples(tmp_path / "llmortem.prom")["batch_success", "run"] == 0


def test_an_alert_that_was_not_delivered_fails_the_batch(tmp_path):
    settings = Settings(textfile=str(tmp_path / "llmortem.prom"), notify=[{"url_env": "LLMORTEM_UNSET"}])
    with notifying(Lake(tmp_path / "none"), settings, checks_sources=True, log=print) as problems:
        pass
    gauges = samples(tmp_path / "llmortem.prom")
    assert (len(problems), gauges["batch_success", "run"], gauges["undelivered_listeners",]) == (1, 0, 1)


def test_a_folder_that_is_missing_is_a_warning(tmp_path):
    settings, said = Settings(textfile=str(tmp_path / "missing/llmortem.prom")), []
    with notifying(Lake(tmp_path / "none"), settings, checks_sources=True, log=said.append):
        pass
    assert said == [f"Cannot write {settings.textfile}: No such file or directory. Check `textfile` in llmortem.toml."]
