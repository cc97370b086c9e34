"""The rows on how long a user waits for the verdict on a small input."""

import io
import shutil
import statistics
import subprocess
import sys
import tarfile
from collections.abc import Iterator
from pathlib import Path

from tests.benchmarks.bench import ROOT, Bench
from tests.benchmarks.fleet_rows import OOM
from tests.benchmarks.measure import BenchmarkError, Usage, measure, until_output
from tests.benchmarks.table import Result, times
from tests.telemetry import Log

FIRST_RELEASE = "48f9911"


def triage(bench: Bench) -> Iterator[Result]:
    usage, imports = crash_log(bench), bench.importing("duckdb, polars")
    yield times("`triage` on one crash log", "`import duckdb, polars`", usage.cpu_s, imports.cpu_s, 4)


def crash_log(bench: Bench) -> Usage:
    log = bench.scratch / "one-crash.log"
    Log(pid=1).launch().stats(10, 300).crash(300, OOM).save(log)
    usage = bench.quick("triage", log)
    if "gpu_oom" not in usage.stdout:
        raise BenchmarkError(f"`triage` did not find the crash in {log}.")
    return usage


def verdict(bench: Bench) -> Iterator[Result]:
    lake, release = bench.scratch / "lake-verdict", _first_release(bench)
    command = [sys.executable, "-m", "llmortem", "run", ROOT / "data", "--lake", lake]
    ours, theirs = [], []
    for _ in range(max(bench.repeats, 5)):
        shutil.rmtree(lake, ignore_errors=True)
        theirs.append(measure(command, {"PYTHONPATH": str(release / "pipeline")}, bench.scratch).wall_s)
        shutil.rmtree(lake)
        ours.append(until_output(command, bench.scratch))
    work, baseline = "`run` on data/, until the summary: wall time", f"all of `run` at commit `{FIRST_RELEASE}`"
    yield times(work, baseline, statistics.median(ours), statistics.median(theirs), 0.6)


def small(bench: Bench) -> Iterator[Result]:
    usage, imports = bench.run(ROOT / "data" / "server.log"), bench.importing("dagster, great_expectations")
    yield times(
        "All of `run` on one small file", "`import dagster, great_expectations`", usage.cpu_s, imports.cpu_s, 1.5
    )


def _first_release(bench: Bench) -> Path:
    folder = bench.work / FIRST_RELEASE
    if not folder.exists():
        archive = subprocess.run(["git", "archive", FIRST_RELEASE, "pipeline", "sql"], cwd=ROOT, capture_output=True)
        if archive.returncode:
            raise BenchmarkError(f"This row needs a git clone that has commit {FIRST_RELEASE}.")
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(folder, filter="data")
        measure([sys.executable, "-m", "compileall", "-q", folder])
    return folder
