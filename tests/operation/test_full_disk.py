"""A disk that fills up: one clear line, a readable lake, and the same result once there is room."""

import os
import resource
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest

from llmortem.cli import app
from tests.operation.killer import STEPS, run_steps
from tests.operation.promises import assert_completed, assert_readable
from tests.operation.telemetry import MINUTE, across_midnight

_ADVICE = "Nothing was lost: make room, and run the same command again."


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds the lake `before` the files grew, and `after`."""
    folder, server = tmp_path_factory.mktemp("disk"), across_midnight()
    for name, minutes in (("before", 3), ("after", 5)):
        server.write(folder / "in", minutes * MINUTE)
        run_steps(folder / "after", folder / "in")
        if name == "before":
            shutil.copytree(folder / "after", folder / name)
    return folder


@contextmanager
def small_files():
    """Writes past 1 KiB fail, in polars and DuckDB as in Python."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1024, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        yield None
        return
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@contextmanager
def filled(disk):
    free = os.statvfs(disk)
    (disk / "filler").write_bytes(bytes(free.f_bavail * free.f_frsize))
    yield
    (disk / "filler").unlink()


def test_no_room_in_each_stage(folder, small_disk, tmp_path, monkeypatch):
    """The disk is really full where this user may mount one. Elsewhere the size of files is limited."""
    lake = shutil.copytree(folder / "before", (small_disk or tmp_path) / "lake")
    for step in list(STEPS)[1:]:
        monkeypatch.setattr(app, "app", lambda step=step, **_: run_steps(lake, folder / "in", [step]))
        with filled(small_disk) if small_disk else small_files(), pytest.raises(SystemExit, match=_ADVICE):
            app.main()
        assert_readable(lake)
        assert list((lake / "scratch").iterdir()) == []
        run_steps(lake, folder / "in", [step])
    assert_completed(lake, folder / "after")


def test_the_command_says_so_in_one_line(folder, tmp_path):
    lake = shutil.copytree(folder / "before", tmp_path / "lake")
    limited = ["sh", "-c", 'ulimit -f 16; exec "$@"', "sh", sys.executable, "-m", "llmortem"]
    result = subprocess.run([*limited, "run", folder / "in", "--lake", lake], capture_output=True, text=True)
    assert result.returncode == 1
    lines = [line for line in result.stderr.splitlines() if not line.endswith("…")]
    assert lines == [f"llmortem: File too large. {_ADVICE}"]
    run_steps(lake, folder / "in")
    assert_completed(lake, folder / "after")
