"""What a run is doing, on stderr: a line for each stage and, on a terminal, a bar with the time left."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from typing import Any

from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from llmortem.batch import Batch
from llmortem.cli.alerts import say
from llmortem.ingest.discover import Found
from llmortem.ingest.task import Task
from llmortem.text.escaping import one_line
from llmortem.text.words import duration
from llmortem.workers.reading_positions import bytes_read

_QUIET_S = 2
"""A stage that ends sooner gets no bar."""


class StageProgress(Executor):
    """Passes tasks on to an executor, and measures the present stage by them: files by bytes, and days by count."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self.restart()

    def restart(self) -> None:
        self._started = time.monotonic()
        self._tasks: list[tuple[object, Future[Any]]] = []
        self._furthest: dict[Future[Any], int] = {}

    def submit(self, task: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
        future = self._executor.submit(task, *arguments, **keywords)
        self._tasks.append((task, future))
        return future

    def share_done(self) -> float:
        done = total = 0
        for task, future in self._tasks:
            files = task.files if isinstance(task, Task) else []
            size = max(1, sum(file.size for file in files))
            # Between two files, none is open.
            furthest = size if future.done() else max(self._furthest.get(future, 0), _position(files))
            self._furthest[future] = furthest
            done, total = done + min(size, furthest), total + size
        return done / total if total else 0

    def __rich__(self) -> RenderableType:
        elapsed_s = time.monotonic() - self._started
        return "" if elapsed_s < _QUIET_S else bar(self.share_done(), elapsed_s)


def _position(files: list[Found]) -> int:
    """A task reads its files in order, so those before the last one with a position are done."""
    passed = furthest = 0
    for file in files:
        if position := bytes_read(file.path):
            furthest = passed + position
        passed += file.size
    return furthest


def bar(share: float, elapsed_s: float) -> Table:
    """Until some of the work is done, or once only the last steps remain, the time left is unknown."""
    line = Table.grid(padding=(0, 1))
    if 0 < share < 1:
        left = duration(max(1, elapsed_s * (1 - share) / share))
        line.add_row(ProgressBar(1, share, width=30), f"{int(share * 100)}%, about {left} left")
    else:
        line.add_row(ProgressBar(None, width=30), f"{duration(elapsed_s)} so far")
    return line


@contextmanager
def shown_progress(batch: Batch, *, names_stages: bool = True) -> Iterator[Callable[[], None]]:
    """Yields a function that takes the bar off the screen until the next stage, so that stdout can be written."""
    stage = StageProgress(batch.executor)
    console = Console(stderr=True)
    live = Live(stage, console=console, transient=True, redirect_stdout=False)

    def begin(message: str) -> None:
        stage.restart()
        if console.is_interactive:
            live.start()
        if names_stages:
            say(f"{one_line(message)}…")

    batch.executor, batch.progress = stage, begin
    try:
        yield live.stop
    finally:
        live.stop()
