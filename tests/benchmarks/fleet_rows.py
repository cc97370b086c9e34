"""The rows in which the bytes are few, and the files, servers or restarts are many."""

import shutil
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

from tests.benchmarks.bench import Bench
from tests.benchmarks.measure import BenchmarkError, Usage, typical
from tests.benchmarks.table import Result, times
from tests.telemetry import START, Log

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."


def pods(bench: Bench) -> Iterator[Result]:
    many, joined = _pods(bench, 300), bench.emptied("pods-joined")
    (joined / "server.log").write_text("".join(path.read_text() for path in sorted(many.iterdir())))
    ours, theirs = bench.run(many), bench.run(joined)
    _require(bench, bench.lake(many), "select count(distinct server) as n from server_runs", 300)
    yield times("`run` on 300 pods' logs", "the same lines in one file", ours.cpu_s, theirs.cpu_s, 1.5)


def one_line(bench: Bench) -> Iterator[Result]:
    many, alone, lake = _pods(bench, 1000), bench.emptied("one-line"), bench.scratch / "lake-one-line"
    before = bench.scratch / "lake-1000-pods"
    bench.run_afresh(many, before)
    line = Log(START + timedelta(minutes=2 * 999), pid=1).stats(600, 610).text()
    with max(many.iterdir()).open("a") as log:
        log.write(line)
    (alone / "server.log").write_text(line)

    def attempt() -> Usage:
        shutil.rmtree(lake, ignore_errors=True)
        return bench.llmortem("run", many, "--lake", shutil.copytree(before, lake))

    ours = typical(attempt, bench.repeats)
    _require(bench, lake, "select count(*) as n from engine_stats", 59 * 1000 + 1)
    work = "One new line into a lake of 1,000 pods"
    yield times(work, "the same into an empty lake", ours.cpu_s, bench.run(alone).cpu_s, 1.3)


def restarts(bench: Bench) -> Iterator[Result]:
    spent = []
    for count in (1, 300, 3000):
        folder, log = bench.emptied(f"restarts-{count}"), Log(pid=1)
        for at in range(0, 300 * count, 300):
            log.launch(at).stats(at + 10, at + 70).crash(at + 70, OOM)
        log.save(folder / "server.log")
        spent.append(bench.run(folder).cpu_s)
        _require(bench, bench.lake(folder), "select count(*) as n from server_runs where end_reason = 'crash'", count)
    start_up, few, many = spent
    yield times("`run` on 3,000 restarts, less one on 1", "300 restarts, likewise", many - start_up, few - start_up, 11)


def _pods(bench: Bench, count: int) -> Path:
    """An autoscaled fleet: a new pod every two minutes, and each lives for ten."""
    folder = bench.emptied(f"pods-{count}")
    for n in range(count):
        log = Log(START + timedelta(minutes=2 * n), pid=1).launch()
        log.stats(10, 600, running=lambda at, n=n: 1 + (at * at + n) % 7).save(folder / f"chat-6f7d9c8b5-{n:05}.log")
    return folder


def _require(bench: Bench, lake: Path, sql: str, expected: int) -> None:
    if (found := bench.query(lake, sql)[0]["n"]) != expected:
        raise BenchmarkError(f"`{sql}` gives {found} in {lake}, and not {expected}.")
