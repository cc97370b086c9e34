"""Processes that read a large batch's files. Much of reading JSON is Python, which threads would do by turns."""

import gc
import multiprocessing
import os
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from multiprocessing.connection import wait
from multiprocessing.queues import SimpleQueue
from typing import Any

from llmortem.workers import reading_positions

_REPORT_EVERY_S = 0.5


class WorkerProcesses(Executor):
    """Each imports the program's main module again, so that module must not run when it is imported."""

    def __init__(self, count: int) -> None:
        context = multiprocessing.get_context("spawn")
        self._positions: SimpleQueue[dict[str, int]] = context.SimpleQueue()
        self._pool = ProcessPoolExecutor(count, context, _start_worker, (self._positions,))
        threading.Thread(target=self._follow_positions, daemon=True).start()

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return self._pool.submit(fn, *args, **kwargs)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._pool.shutdown(wait, cancel_futures=cancel_futures)
        reading_positions.ELSEWHERE.clear()

    def _follow_positions(self) -> None:
        while True:
            reading_positions.ELSEWHERE.update(self._positions.get())


def _start_worker(positions: "SimpleQueue[dict[str, int]]") -> None:
    # Ctrl-C goes to a whole process group. The command decides how to stop, and keeps what has been read.
    os.setpgrp()
    os.environ.setdefault("POLARS_MAX_THREADS", "2")
    gc.set_threshold(100_000)
    threading.Thread(target=_report_until_orphaned, args=(positions,), daemon=True).start()


def _report_until_orphaned(positions: "SimpleQueue[dict[str, int]]") -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    while not wait([parent.sentinel], _REPORT_EVERY_S):
        positions.put(reading_positions.open_positions())
    # The command was killed, and its lock on the lake went with it.
    os._exit(1)
