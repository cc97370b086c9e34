"""The rows that compare one reader or detector with its baseline, per CPU second, on one server-day."""

import statistics
from collections.abc import Iterator

import polars as pl

from tests.benchmarks.agreement import require_same_rows
from tests.benchmarks.baselines import lnav
from tests.benchmarks.bench import Bench
from tests.benchmarks.measure import BenchmarkError
from tests.benchmarks.table import Result, seconds, times

# Each source's staged table, and the job that is its Python baseline.
BASELINES = {
    "server": ("logs", "log_loop"),
    "metrics": ("samples", "prometheus_client"),
    "requests": ("requests", "request_loop"),
    "spans": ("spans", "span_loop"),
}


def logs(bench: Bench) -> Iterator[Result]:
    work = "Logs to Parquet"
    *_, drain3 = bench.jobs("server", "ingest", "log_loop", "drain3")
    yield _rates(bench, work, "server", "a Python `re` loop", _checked_baseline_cpu_s(bench, "server"), 2.5)
    yield _rates(bench, work, "server", "Drain3", drain3.cpu_s, 1.5)
    if not lnav.is_installed():
        yield Result(work, "lnav, indexing only", "", "not installed")
        return
    paths = bench.day.file("server"), bench.sample.file("server"), bench.scratch / "lnav"
    cpu_s = statistics.median(lnav.indexing_cpu_s(*paths) for _ in range(bench.repeats))
    yield _rates(bench, work, "server", "lnav, indexing only", cpu_s, None)


def scrapes(bench: Bench) -> Iterator[Result]:
    cpu_s = _checked_baseline_cpu_s(bench, "metrics")
    yield _rates(bench, "Scrapes to Parquet", "metrics", "prometheus_client's parser", cpu_s, 25)


def traces(bench: Bench) -> Iterator[Result]:
    for work, source, target in (("Client traces to Parquet", "requests", 2.5), ("Spans to Parquet", "spans", 1.3)):
        yield _rates(bench, work, source, "a `json` loop", _checked_baseline_cpu_s(bench, source), target)


def detection(bench: Bench) -> Iterator[Result]:
    ours, theirs = (usage.cpu_s for usage in bench.jobs("requests", "detect", "degen_guard"))
    flagged, alarms = (pl.read_parquet(bench.job_rows(name, "requests")).height for name in ("detect", "degen_guard"))
    planted = sum(bench.day.truths[0].outcomes[outcome] for outcome in ("corrupted", "looped"))
    if flagged != planted:
        raise BenchmarkError(f"llmortem flags {flagged} degenerate outputs, but {planted} were planted.")
    yield Result(
        f"Degenerate-output detection ({planted} planted), CPU time",
        "llm-degen-guard, streamed",
        f"{ours:.3f} s, {flagged} flagged",
        f"{seconds(theirs)}, {alarms} flagged",
        theirs / ours,
        at_least=50,
    )


def signatures(bench: Bench) -> Iterator[Result]:
    jobs = ("match_all", "match_a_tenth")
    whole, tenth = bench.jobs("server", *jobs)
    with_all, with_a_tenth = (pl.read_parquet(bench.job_rows(job, "server"))["cause"].n_unique() for job in jobs)
    if with_all <= with_a_tenth:
        raise BenchmarkError(f"The whole catalogue finds {with_all} causes, and a tenth of it {with_a_tenth}.")
    yield times("Signature matching with the whole catalogue, CPU time", "a tenth of it", whole.cpu_s, tenth.cpu_s, 1.5)


def _checked_baseline_cpu_s(bench: Bench, source: str) -> float:
    table, baseline = BASELINES[source]
    cpu_s = bench.jobs(source, "ingest", baseline)[1].cpu_s
    require_same_rows(bench.job_rows("ingest", source), table, bench.job_rows(baseline, source))
    return cpu_s


def _rates(bench: Bench, work: str, source: str, baseline: str, cpu_s: float, target: float | None) -> Result:
    megabytes, ours = bench.day.file(source).stat().st_size / 1e6, bench.jobs(source, "ingest")[0].cpu_s
    rates = (f"{megabytes / each:.1f} MB/s" for each in (ours, cpu_s))
    return Result(f"{work}, per CPU second", baseline, *rates, cpu_s / ours, at_least=target)
