"""A scheduled run's exit code: through signals, closed pipes and unreachable sources."""

import os
import signal
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from llmortem.cli.app import app
from tests.align.test_lasting_ids import crashing
from tests.operation.killer import run_steps
from tests.telemetry import Log

RUN = [sys.executable, "-m", "llmortem", "run", "--fail-on", "incident"]


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "llmortem.toml").write_text('lake = "lake"\n[[sources]]\npath = "in"\n')
    crashing().launch(400).save(tmp_path / "in/server.log")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def exit_code(condition="incident"):
    return CliRunner().invoke(app, ["run", "--fail-on", condition], catch_exceptions=False).exit_code


def test_a_crash_that_another_run_found_is_announced_once(project):
    run_steps(project / "lake", project / "in")
    with (project / "llmortem.toml").open("a") as settings:
        settings.write('[[sources]]\npath = "unmounted"\n')
    closed, pipe = os.pipe()
    os.close(closed)
    assert subprocess.run(RUN, stdout=pipe, stderr=pipe, check=False).returncode == 3
    os.close(pipe)
    (project / "unmounted").mkdir()
    with (project / "in/server.log").open("a") as log:
        log.write(Log().stats(-7 * 86400, -7 * 86400 + 10).stats(3600, 3630, running=0, generated=0, prompt=0).text())
    run_steps(project / "lake", project / "in")
    assert [exit_code(), exit_code("gpu_oom"), exit_code("gpu_oom"), exit_code("host_oom")] == [0, 3, 0, 0]


@pytest.mark.parametrize(("number", "stage"), [(signal.SIGINT, "Reading"), (signal.SIGTERM, "Correlating")])
def test_a_signal_gives_one_line_and_loses_no_alert(project, number, stage):
    with subprocess.Popen(RUN, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True, process_group=0) as run:
        next(line for line in run.stderr if line.startswith(stage))
        os.killpg(run.pid, number)
        said = [line for line in run.stderr if not line.endswith("…\n")]
    assert (run.returncode, len(said), said[0].startswith("llmortem: stopped")) == (128 + number, 1, True), said
    run_steps(project / "lake", project / "in")
    assert exit_code() == 3
