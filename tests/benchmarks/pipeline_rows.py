"""The rows that run the real commands. Times include start-up and imports."""

import gzip
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from llmortem.lake.tables import TABLES
from tests.benchmarks import week_lake
from tests.benchmarks.agreement import misdiagnoses
from tests.benchmarks.bench import Bench
from tests.benchmarks.datasets import REPLICAS, SERVER_DAYS, START, Dataset
from tests.benchmarks.measure import BenchmarkError, Usage
from tests.benchmarks.reader_rows import BASELINES
from tests.benchmarks.table import Result, seconds, size, sizes, times

MEMORY_LIMIT = 2e9
INCIDENTS = "select server, cause, epoch(started_at) as start_s, epoch(ended_at) as end_s from incidents order by 3"
FAILURES = "select server, cause, count(*) as requests, median(latency_s) from requests group by server, cause"


def planted(bench: Bench) -> Iterator[Result]:
    yield _require_truth(bench, bench.day, bench.lake(bench.day.folder), "one server-day")
    yield _require_truth(bench, bench.fleet, bench.lake(bench.fleet.folder), "ten server-days")


def day(bench: Bench) -> Iterator[Result]:
    """The quick row to tune against: it needs no more than one server-day."""
    usage = bench.run(bench.day.folder)
    yield _require_truth(bench, bench.day, bench.lake(bench.day.folder), "one server-day")
    yield Result("`run` on one server-day", "", f"{seconds(usage.wall_s)}, {seconds(usage.cpu_s)} of CPU", "")
    yield _memory("Peak memory, one server-day", usage)


def run(bench: Bench) -> Iterator[Result]:
    """The baselines use one core, and `run` all there are, so the two clocks give different ratios."""
    usage, parsers = bench.run(bench.fleet.folder), [bench.jobs(name, job)[0] for name, (_, job) in BASELINES.items()]
    work, baseline = "All of `run` on ten server-days", "the Python baselines, parsing only (one day, times ten)"
    for suffix, clock, target in (("", "cpu_s", None), (": wall time", "wall_s", 10)):
        ours, theirs = getattr(usage, clock), SERVER_DAYS * sum(getattr(each, clock) for each in parsers)
        yield Result(work + suffix, baseline, seconds(ours), seconds(theirs), theirs / ours, target)


def scaling(bench: Bench) -> Iterator[Result]:
    ten = bench.run(bench.fleet.folder)
    yield _times("`run` on ten server-days", "`run` on one", ten, bench.run(bench.day.folder), 11)
    yield _memory("Peak memory, ten server-days", ten)


def replicas(bench: Bench) -> Iterator[Result]:
    fleet = bench.data.replicas()
    usage = bench.run(fleet.folder)
    yield _require_truth(bench, fleet, bench.lake(fleet.folder), f"one day of {REPLICAS} replicas")
    yield _times(
        f"`run` on one day of {REPLICAS} replicas", "`run` on one server-day", usage, bench.run(bench.day.folder), 20
    )
    yield _memory(f"Peak memory, one day of {REPLICAS} replicas", usage, limit=2.5e9)


def queries(bench: Bench) -> Iterator[Result]:
    lake, imports = bench.lake(bench.fleet.folder), bench.importing("duckdb, polars")
    largest = bench.query(lake, "select incident_id from incidents order by affected_requests desc nulls last limit 1")
    if not largest:
        raise BenchmarkError("The lake has no incident to explain.")
    for command in (["sql", FAILURES], ["incidents"], ["explain", largest[0]["incident_id"]]):
        usage = bench.quick(*command, "--lake", lake)
        yield _times(f"`{command[0]}` on ten server-days", "`import duckdb, polars`", usage, imports, 4)


def report(bench: Bench) -> Iterator[Result]:
    """The week is kept, and built anew when the tables' columns change."""
    lake, stamp = bench.data.folder / "week-lake", bench.data.folder / "week-lake.txt"
    schemas = repr({name: table.schema.to_string() for name, table in TABLES.items()})
    if not lake.exists() or not stamp.exists() or stamp.read_text() != schemas:
        stamp.unlink(missing_ok=True)
        week_lake.build(bench.lake(bench.day.folder), START.date(), lake)
        stamp.write_text(schemas)
    options = ["--week", f"{START:%G-W%V}", "--format", "html", "--output", bench.scratch / "week.html"]
    usage = bench.quick("report", *options, "--lake", lake)
    yield _times("`report` on a week of 20 servers", "`run` on one server-day", usage, bench.run(bench.day.folder), 1)
    yield _memory("Peak memory, that report", usage)


def lake_size(bench: Bench) -> Iterator[Result]:
    statuses = (path.stat() for path in bench.lake(bench.day.folder).rglob("*") if path.is_file())
    stored = sum({status.st_ino: status.st_size for status in statuses}.values())
    raw = sum(path.stat().st_size for path in bench.day.files)
    for name, other in (("the raw input", raw), ("the input after `gzip -6`", sum(map(_gzipped, bench.day.files)))):
        yield sizes("Size of one server-day's lake", name, stored, other, at_most=None)


def memory(bench: Bench) -> Iterator[Result]:
    for name, content in (("ordinary", "ordinary lines"), ("fsm", "FSM errors"), ("tracebacks", "tracebacks")):
        log = bench.data.stress_log(name)
        usage = bench.run_afresh(log, bench.scratch / "lake-stress")
        yield _memory(f"Peak memory, one {size(log.stat().st_size)} log of {content} ({seconds(usage.cpu_s)})", usage)


def _require_truth(bench: Bench, dataset: Dataset, lake: Path, name: str) -> Result:
    problems = misdiagnoses(dataset.truths, found := bench.query(lake, INCIDENTS))
    sent, stored = sum(truth.requests for truth in dataset.truths), _client_records(bench, lake)
    if sent != stored:
        problems.append(f"{sent} requests were traced, and the lake has {stored}")
    if problems:
        raise BenchmarkError("\n  ".join([f"The diagnosis of {name} in {lake} is wrong:", *problems]))
    count = sum(len(truth.incidents) for truth in dataset.truths)
    return Result(
        f"Incidents in {name}", "those planted", f"all, in {len(found)} incidents, and no other", f"{count} planted"
    )


def _client_records(bench: Bench, lake: Path) -> int:
    return bench.query(lake, "select count(*) as records from requests where has_client_record")[0]["records"]


def _times(work: str, baseline: str, ours: Usage, theirs: Usage, at_most: float) -> Result:
    return times(work, baseline, ours.cpu_s, theirs.cpu_s, at_most)


def _memory(work: str, usage: Usage, limit: float = MEMORY_LIMIT) -> Result:
    return sizes(work, "the limit", usage.peak_bytes, limit)


def _gzipped(path: Path) -> int:
    with path.open("rb") as file:
        return sum(len(gzip.compress(block, 6)) for block in iter(partial(file.read, 1 << 26), b""))
