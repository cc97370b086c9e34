"""The rows for one new hour of a fleet: into a lake with a long past, of many replicas, and on several workers.

Times are CPU seconds but for Dask's, so that they hold on a busy machine. `--scale` shrinks the fleets, and leaves
 each replica's traffic as it is.
"""

import os
import shutil
import sys
from collections.abc import Iterator
from datetime import datetime, timedelta
from functools import partial
from itertools import product
from pathlib import Path

from tests.benchmarks.bench import Bench
from tests.benchmarks.cluster import local_cluster
from tests.benchmarks.datasets import HISTORY_DAYS, REPLICAS, START
from tests.benchmarks.measure import BenchmarkError, Usage, in_turns, typical
from tests.benchmarks.table import Result, seconds, sizes, times
from tests.synthetic.scenario import Incident, Scenario
from tests.synthetic.server import Server

HOUR, DAY = timedelta(hours=1), timedelta(days=1)
LARGE_FLEET_MEMORY = 2.5e9
_CLIENT_RECORDS = "select count(*) as n from requests where has_client_record"


def increment(bench: Bench) -> Iterator[Result]:
    """The past is thin: five minutes of each replica's log a day, and one incident. The last day is full."""
    replicas, folder = _replicas(bench, REPLICAS), _emptied(bench.scratch / "increment")
    source, before, lake = folder / "in", folder / "before", folder / "lake"
    print(f"Generating {HISTORY_DAYS} days of {replicas} replicas", file=sys.stderr)
    _write_past(source, replicas)
    servers = _fleet(replicas, START - HOUR)
    for name, hours in (("the day's first", 1), ("the last of a full day", 22)):
        for server in servers:
            server.write(source, hours * HOUR, rotate="hour")
        bench.llmortem("run", source, "--lake", before)
        # Raw files that have been read are rotated away, and their rows stay.
        requests = sum(
            server.write(_emptied(source / server.scenario.name).parent, HOUR, "hour").requests for server in servers
        )

        def attempt() -> Usage:
            _copy_lake(before, lake)
            return bench.llmortem("run", source, "--lake", lake)

        ours, alone = in_turns([attempt, partial(bench.run_afresh, source, folder / "empty")], bench.repeats)
        _require_requests(bench, lake, requests + bench.query(before, _CLIENT_RECORDS)[0]["n"])
        work = f"One new hour, {name}, into {HISTORY_DAYS} days of {replicas} replicas"
        yield times(f"{work}: CPU", "that hour into an empty lake", ours.cpu_s, alone.cpu_s, 1.2)
        yield sizes(f"{work}: memory", "likewise", ours.peak_bytes, alone.peak_bytes, 1.2)
        _copy_lake(lake, before)


def fleet(bench: Bench) -> Iterator[Result]:
    few, many = (_replicas(bench, count) for count in (REPLICAS, 10 * REPLICAS))
    small, large = (bench.run(_hour_of(bench, count)) for count in (few, many))
    yield times(f"One hour of {many} replicas: CPU", f"one of {few}", large.cpu_s, small.cpu_s, 11)
    yield sizes(f"One hour of {many} replicas: memory", "the limit", large.peak_bytes, LARGE_FLEET_MEMORY)


def dask(bench: Bench) -> Iterator[Result]:
    replicas, lake, usages = _replicas(bench, 10 * REPLICAS), bench.scratch / "lake-dask", []
    source = _hour_of(bench, replicas)
    for workers in (1, 2):
        with local_cluster(workers, bench.scratch / "dask") as (address, pids):
            attempt = partial(bench.run_afresh, source, lake, "--scheduler", address, also=pids)
            usages.append(typical(attempt, bench.repeats))
    _require_requests(bench, lake, sum(path.read_bytes().count(b"\n") for path in source.glob("*/requests-*")))
    one, two = (usage.wall_s for usage in usages)
    work = f"One hour of {replicas} replicas, on two Dask workers of one core"
    yield Result(f"{work}: wall time", "one such worker", seconds(two), seconds(one), one / two, at_least=1.7)


def _replicas(bench: Bench, count: int) -> int:
    return max(round(count * bench.scale), 2)


def _write_past(folder: Path, replicas: int) -> None:
    for day, number in product(range(HISTORY_DAYS), range(replicas)):
        start = START - (day + 1) * DAY + 12 * HOUR
        planted = [Incident("gpu_oom", start + timedelta(minutes=2))] * (number == day % replicas)
        scenario = Scenario(start, planted, name=f"vllm-{number}", requests_per_s=0.1)
        Server(scenario).write(folder, timedelta(minutes=5), sources=("server",))


def _fleet(replicas: int, start: datetime = START) -> list[Server]:
    return [Server(Scenario(start, name=f"vllm-{number}")) for number in range(replicas)]


def _hour_of(bench: Bench, replicas: int) -> Path:
    folder = bench.data.folder / f"hour-of-{replicas}"
    if not folder.exists():
        partial_folder = _emptied(bench.data.folder / "partial")
        for server in _fleet(replicas):
            server.write(partial_folder, HOUR)
        partial_folder.rename(folder)
    return folder


def _emptied(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def _copy_lake(source: Path, target: Path) -> None:
    """Parquet files never change, so they are linked. A gigabyte of copies would push the input out of memory."""

    def copy(path: str, to: str) -> None:
        (os.link if path.endswith(".parquet") else shutil.copy2)(path, to)

    shutil.rmtree(target, ignore_errors=True)
    shutil.copytree(source, target, copy_function=copy)


def _require_requests(bench: Bench, lake: Path, expected: int) -> None:
    if (found := bench.query(lake, _CLIENT_RECORDS)[0]["n"]) != expected:
        raise BenchmarkError(f"{expected} requests were traced, and {lake} has {found}.")
