"""The progress bar."""

from concurrent.futures import Executor, Future

from rich.console import Console

from llmortem.cli.progress import StageProgress, bar
from llmortem.ingest.containers import Budget, unpacked
from llmortem.ingest.discover import discover
from llmortem.ingest.task import Task
from llmortem.lake.store import Lake
from llmortem.settings import Settings


class Idle(Executor):
    def submit(self, task):
        return Future()


def test_reading_is_measured_in_bytes_and_within_a_file(tmp_path):
    (tmp_path / "large.log").write_text("x" * 3000)
    (tmp_path / "small.log").write_text("x" * 1000)
    lake, stage = Lake(tmp_path / "lake"), StageProgress(Idle())
    large, small = discover(str(tmp_path), lake)
    stage.submit(Task(lake, Settings(), [large], [], lake.scratch()))
    stage.submit(Task(lake, Settings(), [small], [], lake.scratch())).set_result(None)
    assert stage.share_done() == 0.25
    with unpacked(large, Budget(Settings().limits)) as (stream, _):
        stream.read(2000)
        assert stage.share_done() == 0.75


def test_the_files_of_one_task_add_up(tmp_path):
    for name in ("a.log", "b.log"):
        (tmp_path / name).write_text("x" * 1000)
    lake, stage = Lake(tmp_path / "lake"), StageProgress(Idle())
    files = discover(str(tmp_path), lake)
    stage.submit(Task(lake, Settings(), files, [], lake.scratch()))
    with unpacked(files[1], Budget(Settings().limits)) as (stream, _):
        stream.read(500)
        assert stage.share_done() == 0.75
    assert stage.share_done() == 0.75, "between two files, the bar does not go back"


def test_the_time_left_follows_from_the_share_done(capsys):
    Console().print(bar(0.25, elapsed_s=30), bar(0, elapsed_s=30))
    first, second = capsys.readouterr().out.splitlines()
    assert first.rstrip().endswith("25%, about 1 min 30 s left")
    assert second.rstrip().endswith("30 s so far")
