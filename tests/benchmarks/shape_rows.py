"""The rows for inputs that are small or usual in bytes, and odd in shape: wide, in one piece, or all different."""

import csv
import gzip
import json
import random
import string
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

from tests.benchmarks.bench import ROOT, Bench
from tests.benchmarks.measure import BenchmarkError
from tests.benchmarks.table import Result, sizes, times
from tests.benchmarks.verdict_rows import crash_log
from tests.telemetry import START, failure, save_trace

CSV_SERIES, CSV_ROWS = 800, 400
ANSWER_BYTES, ANSWER_MEMORY = 77e6, 0.7e9
ERRORS, MOST_INCIDENTS = 1000, 5
_SCRAPE_S = 30
_COUNTERS = ("_total", "_bucket", "_sum", "_count")


def wide_csv(bench: Bench) -> Iterator[Result]:
    path, scrape = bench.emptied("wide-csv") / "metrics.csv", _real_scrape()
    engines = (
        (name.replace('engine="0"', f'engine="{engine}"'), value)
        for engine in range(CSV_SERIES)
        for name, value in scrape.items()
    )
    series = dict(next(engines) for _ in range(CSV_SERIES))
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow([*series, "timestamp"])
        for row in range(CSV_ROWS):
            writer.writerow([*(_at_step(name, value, row) for name, value in series.items()), _time(row)])
    usage = bench.quick("triage", path)
    if f"{CSV_SERIES * CSV_ROWS:,}" not in usage.stdout:
        raise BenchmarkError(f"`triage` did not read all cells of {path}:\n{usage.stdout}")
    work = f"`triage` on a CSV of {CSV_SERIES} series by {CSV_ROWS} rows"
    yield times(work, "`triage` on one crash log", usage.cpu_s, crash_log(bench).cpu_s, 2)


def long_answer(bench: Bench) -> Iterator[Result]:
    for factor in (1, 10):
        path = bench.emptied("long-answer") / "prometheus.json"
        _write_answer(path, factor * ANSWER_BYTES * bench.scale)
        usage = bench.llmortem("triage", path)
        work = f"Peak memory, `triage` on one Prometheus answer of {path.stat().st_size / 1e6:.0f} MB"
        yield sizes(work, "the limit", usage.peak_bytes, ANSWER_MEMORY)


def scraped_pods(bench: Bench) -> Iterator[Result]:
    start_up, few, many = (_triage_of_pods(bench, count) for count in (1, 300, 3000))
    yield times("`triage` on 3,000 pods' scrapes, less start-up", "300 pods", many - start_up, few - start_up, 11)


def distinct_errors(bench: Bench) -> Iterator[Result]:
    path, letters = bench.emptied("distinct-errors") / "requests.jsonl", random.Random(1)
    words = ("".join(letters.choices(string.ascii_lowercase, k=8)) for _ in range(2 * ERRORS))
    save_trace(path, [failure(at, f"{next(words)} {next(words)} failed", status=500) for at in range(ERRORS)])
    incidents = bench.query(bench.lake(path), "select count(*) as n from incidents")[0]["n"]
    if not 1 <= incidents <= MOST_INCIDENTS:
        raise BenchmarkError(f"The errors in {path} make {incidents} incidents.")
    work = f"`triage` on {ERRORS:,} differently worded errors"
    yield times(work, "`triage` on one crash log", bench.quick("triage", path).cpu_s, crash_log(bench).cpu_s, 2)


def _real_scrape() -> dict[str, float]:
    """The last value of each of an engine's series in the capture."""
    with gzip.open(ROOT / "data" / "metrics.txt.gz", "rt") as lines:
        samples = (line.rsplit(" ", 1) for line in lines if line.startswith("vllm:") and 'engine="0"' in line)
        return {name: float(value) for name, value in samples if "_created{" not in name and "_info{" not in name}


def _at_step(name: str, value: float, step: int) -> float:
    return value * (step + 1) if name.partition("{")[0].endswith(_COUNTERS) else value


def _time(step: int) -> str:
    return f"{START + timedelta(seconds=_SCRAPE_S * step):%FT%TZ}"


def _write_answer(path: Path, size: float) -> None:
    """One server, for as long as it takes to fill about that many bytes."""
    scrape, first = _real_scrape(), int(START.timestamp())
    steps = range(int(size / len(scrape) / len('[1778580000,"1234567"],')))
    with path.open("w") as file:
        file.write('{"status":"success","data":{"resultType":"matrix","result":[')
        for number, (series, value) in enumerate(scrape.items()):
            name, _, pairs = series.removesuffix('"}').partition("{")
            labels = {"__name__": name} | dict(pair.split('="', 1) for pair in pairs.split('",'))
            values = ",".join(f'[{first + _SCRAPE_S * n},"{_at_step(series, value, n):.0f}"]' for n in steps)
            file.write(f'{"," * bool(number)}{{"metric":{json.dumps(labels)},"values":[{values}]}}')
        file.write("]}}")


def _triage_of_pods(bench: Bench, count: int) -> float:
    path = bench.emptied(f"scraped-pods-{count}") / "metrics.txt"
    with path.open("w") as file:
        for step in range(10):
            figures = {"num_requests_running": 2, "num_requests_waiting": 0, "generation_tokens_total": 3000 * step}
            file.write(f"{_time(step)}\n")
            file.writelines(
                f'vllm:{name}{{model_name="org/model",pod="chat-6f7d9c8b5-{pod:05}"}} {value}\n'
                for pod in range(count)
                for name, value in figures.items()
            )
    return bench.quick("triage", path).cpu_s
