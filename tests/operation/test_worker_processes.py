"""A large batch is read by worker processes. Here every batch counts as large."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from tests.lakes import CAPTURE, analyse, assert_same_contents, command

pytestmark = pytest.mark.skipif((os.cpu_count() or 1) < 2, reason="one core gets no worker processes")
PROGRAM = """
from llmortem.cli.app import main
from llmortem.ingest import stage
stage.PROCESS_BYTES = stage.TASK_BYTES = 1
main()
"""


def start(lake):
    """The command, and its workers once one of them is at work."""
    arguments = [sys.executable, "-c", PROGRAM, "run", CAPTURE, "--lake", lake]
    run = psutil.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, start_new_session=True)
    while run.poll() is None:
        # Another child may end between being listed and being asked.
        with suppress(psutil.NoSuchProcess):
            workers = [child for child in run.children() if "spawn_main" in " ".join(child.cmdline())]
            if len(workers) > 1 and all(os.getpgid(worker.pid) == worker.pid for worker in workers):
                return run, workers
        time.sleep(0.01)
    raise AssertionError(f"No worker was started: {run.stderr.read()}")


def have_ended(workers):
    alive, deadline = workers, time.monotonic() + 20
    while alive and time.monotonic() < deadline:
        time.sleep(0.05)
        alive = [worker for worker in alive if worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE]
    return not alive


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    lake = tmp_path_factory.mktemp("threads") / "lake"
    analyse(lake, CAPTURE)
    return lake


def test_workers_give_the_same_lake_as_threads(tmp_path, expected):
    run, workers = start(tmp_path / "lake")
    verdict, _ = run.communicate()
    assert (run.returncode, "numerical_corruption" in verdict, have_ended(workers)) == (0, True, True)
    assert_same_contents(tmp_path / "lake", expected)


@pytest.mark.parametrize(
    ("stop", "code", "says"),
    [
        pytest.param(lambda run, _: os.killpg(run.pid, signal.SIGINT), 130, "stopped.", id="Ctrl-C"),
        pytest.param(lambda run, _: run.kill(), -9, "", id="the command is killed"),
        pytest.param(lambda _, workers: workers[0].kill(), 1, "may need more memory", id="a worker is killed"),
    ],
)
def test_no_worker_outlives_the_command_and_the_next_run_finishes(tmp_path, expected, stop, code, says):
    run, workers = start(tmp_path / "lake")
    stop(run, workers)
    _, errors = run.communicate()
    assert (run.returncode, says in errors, "Traceback" in errors) == (code, True, False), errors
    assert have_ended(workers)
    assert command("run", CAPTURE, "--lake", tmp_path / "lake").returncode == 0
    assert_same_contents(tmp_path / "lake", expected)
