"""A Dask cluster of real worker processes."""

import os
import signal

import pytest

from llmortem.batch import open_batch
from llmortem.errors import LlmortemError
from llmortem.lake.store import Lake
from llmortem.settings import Settings
from llmortem.workers import executors
from tests.lakes import analyse, assert_same_contents, command
from tests.operation.servers import eventually
from tests.operation.telemetry import MINUTE, across_midnight

distributed = pytest.importorskip("distributed")


def cluster(workers, folder):
    return distributed.LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        processes=True,
        memory_limit=0,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        local_directory=str(folder),
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dask")
    across_midnight().write(folder / "in", 8 * MINUTE)
    analyse(folder / "local", folder / "in")
    return folder


@pytest.fixture(scope="module")
def running(folder):
    with cluster(2, folder) as running:
        yield running


@pytest.fixture(scope="module")
def address(running):
    return running.scheduler_address


def test_the_command_gives_the_tables_of_a_local_run(folder, address):
    with distributed.Client(address, set_as_default=False) as client:
        result = command("run", folder / "in", "--lake", folder / "spread", "--scheduler", address)
        executed = client.run(lambda dask_worker: dask_worker.state.executed_count)
    assert result.returncode == 0, result.stderr
    assert sum(executed.values()) >= 7
    assert_same_contents(folder / "spread", folder / "local")


def test_workers_killed_midway_change_nothing(folder, address):
    def dying_once(task, marker):
        """The worker dies when the task has written its files, and before anyone has heard of them."""
        result = task()
        try:
            marker.touch(exist_ok=False)
        except FileExistsError:
            return result
        return os.kill(os.getpid(), signal.SIGKILL)

    with open_batch(Lake(folder / "killed"), Settings(), [str(folder / "in")], scheduler=address) as batch:
        submit = batch.executor.submit
        markers = {f"llmortem.{name}": folder / name for name in ("ingest.task", "correlate.task")}
        batch.executor.submit = lambda task, *arguments: (
            submit(dying_once, task, marker)
            if (marker := markers.get(type(task).__module__))
            else submit(task, *arguments)
        )
        batch.ingest()
        batch.find_incidents()
    assert all(marker.exists() for marker in markers.values())
    assert_same_contents(folder / "killed", folder / "local")


def test_a_worker_that_cannot_see_the_lake_is_named(address, tmp_path):
    with (
        pytest.raises(LlmortemError, match=r"worker tcp://127.* cannot see .*unshared"),
        executors.open_executor(address, tmp_path / "unshared"),
    ):
        pass


def test_an_empty_cluster_and_a_stopped_one_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(executors, "WORKER_TIMEOUT_S", 0.2)
    with cluster(0, tmp_path) as empty:
        address = empty.scheduler_address
        with pytest.raises(LlmortemError, match="no workers"), executors.open_executor(address):
            pass
    monkeypatch.setattr(executors, "CONNECT_TIMEOUT_S", 0.5)
    with pytest.raises(LlmortemError, match="Cannot reach the Dask scheduler"), executors.open_executor(address):
        pass


def test_a_run_whose_workers_all_vanish_ends_and_frees_the_lake(folder, running, monkeypatch):
    """The last test here, since it empties the cluster."""
    lake = Lake(folder / "deserted")
    with (
        pytest.raises(LlmortemError, match=r"no workers for 0.5 s. The next run resumes"),
        open_batch(lake, Settings(), [str(folder / "in")], scheduler=running.scheduler_address) as batch,
    ):
        monkeypatch.setattr(executors, "WORKER_TIMEOUT_S", 0.5)
        running.scale(0)
        eventually(lambda: not running.scheduler.workers, "the workers to go")
        batch.ingest()
    assert not lake.is_being_written()
