"""Where independent tasks run: on this machine's cores, or on a Dask cluster that shares the lake's storage."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from llmortem.errors import LlmortemError
from llmortem.lake.machine import task_slots

CONNECT_TIMEOUT_S = 15
WORKER_TIMEOUT_S = 120
_LOOK_EVERY_S = 1


def open_executor(
    scheduler: str | None, shared: Path | None = None, *, may_spawn: bool = False
) -> AbstractContextManager[Executor]:
    """`shared` is a folder that every worker must see. Only the command `may_spawn`: see `WorkerProcesses`."""
    return _local(may_spawn) if scheduler is None else _cluster(scheduler, shared)


@contextmanager
def _local(may_spawn: bool) -> Iterator[Executor]:
    executor = _LocalExecutor(may_spawn)
    try:
        yield executor
    except BrokenExecutor:
        raise LlmortemError(
            "A process that was reading files was killed; it may need more memory. The next run resumes."
        ) from None
    finally:
        executor.shutdown(cancel_futures=True)


class _LocalExecutor(Executor):
    """Threads suit most tasks, whose work happens in polars and DuckDB. One that `wants_process` gets that."""

    def __init__(self, may_spawn: bool) -> None:
        self._count = task_slots()
        self._threads, self._may_spawn = ThreadPoolExecutor(self._count), may_spawn and self._count > 1
        self._processes: Executor | None = None

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        if self._may_spawn and getattr(fn, "wants_process", False):
            from llmortem.workers.processes import WorkerProcesses

            self._processes = self._processes or WorkerProcesses(self._count)
            return self._processes.submit(fn, *args, **kwargs)
        if self._processes:
            # The next stage has begun, and needs their memory.
            self._processes.shutdown()
            self._processes = None
        return self._threads.submit(fn, *args, **kwargs)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        for pool in filter(None, (self._processes, self._threads)):
            pool.shutdown(wait, cancel_futures=cancel_futures)


@contextmanager
def _cluster(scheduler: str, shared: Path | None) -> Iterator[Executor]:
    try:
        import distributed
    except ImportError:
        raise LlmortemError("--scheduler needs Dask. Install llmortem with its `dask` extra.") from None
    # It logs a long traceback for each fault that is told in one line below.
    logging.getLogger("distributed.client").setLevel(logging.CRITICAL)
    connect: Any = distributed.Client
    try:
        client = connect(scheduler, timeout=CONNECT_TIMEOUT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        raise LlmortemError(f"Cannot reach the Dask scheduler at {scheduler}: {error}") from None
    with client:
        _require_workers(client, scheduler, shared)
        executor = _WatchedExecutor(client)
        try:
            yield executor
        except distributed.KilledWorker:
            raise LlmortemError(
                "Several Dask workers died on the same task; they may need more memory. The next run resumes."
            ) from None
        except CancelledError:
            if executor.has_lost_workers:
                raise LlmortemError(f"{_no_workers(scheduler)} The next run resumes.") from None
            raise LlmortemError(f"Lost the Dask scheduler at {scheduler}. The next run resumes.") from None
        finally:
            executor.shutdown()


class _WatchedExecutor(Executor):
    """Cancels tasks that have no worker left. Dask would keep them for ever, and the run would keep the lake's lock."""

    def __init__(self, client: Any) -> None:
        self._client, self._tasks = client, client.get_executor(pure=False)
        self._waiting: set[Future[Any]] = set()
        self._is_closed = threading.Event()
        self.has_lost_workers = False
        threading.Thread(target=self._watch, daemon=True).start()

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = self._tasks.submit(fn, *args, **kwargs)
        self._waiting.add(future)
        future.add_done_callback(self._waiting.discard)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._is_closed.set()

    def _watch(self) -> None:
        last_well = time.monotonic()
        # A lost scheduler cancels the tasks by itself.
        with suppress(OSError, CancelledError):
            while not self._is_closed.wait(_LOOK_EVERY_S):
                # An adaptive cluster has no workers while it has no tasks.
                if not self._waiting or self._client.nthreads():
                    last_well = time.monotonic()
                elif time.monotonic() - last_well > WORKER_TIMEOUT_S:
                    self.has_lost_workers = True
                    for future in self._waiting.copy():
                        future.cancel()


def _no_workers(scheduler: str) -> str:
    return f"The Dask scheduler at {scheduler} has had no workers for {WORKER_TIMEOUT_S} s."


def _require_workers(client: Any, scheduler: str, shared: Path | None) -> None:
    """Without this, a run would wait for ever on an empty cluster, or fail deep inside a task."""
    try:
        client.wait_for_workers(1, timeout=WORKER_TIMEOUT_S)
    except TimeoutError:
        raise LlmortemError(_no_workers(scheduler)) from None
    if shared:
        answers = client.run(os.path.isdir, str(shared), on_error="ignore")
        if blind := sorted(worker for worker, sees_it in answers.items() if not sees_it):
            raise LlmortemError(f"The Dask worker {blind[0]} cannot see {shared}. Mount it there under the same path.")
