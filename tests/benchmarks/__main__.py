"""Measures llmortem beside its baselines on generated data, and prints a Markdown table.

Exits 1 if a row could not be measured or a check of correctness failed. A missed target only shows in the table.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from tests.benchmarks import (
    fleet_rows,
    hour_rows,
    pipeline_rows,
    reader_rows,
    recorder_rows,
    shape_rows,
    table,
    verdict_rows,
)
from tests.benchmarks.bench import Bench
from tests.benchmarks.datasets import SERVER_DAYS
from tests.benchmarks.measure import BenchmarkError

ROWS = {
    "planted": pipeline_rows.planted,
    "triage": verdict_rows.triage,
    "verdict": verdict_rows.verdict,
    "small": verdict_rows.small,
    "wide-csv": shape_rows.wide_csv,
    "long-answer": shape_rows.long_answer,
    "scraped-pods": shape_rows.scraped_pods,
    "distinct-errors": shape_rows.distinct_errors,
    "logs": reader_rows.logs,
    "scrapes": reader_rows.scrapes,
    "traces": reader_rows.traces,
    "detection": reader_rows.detection,
    "signatures": reader_rows.signatures,
    "day": pipeline_rows.day,
    "run": pipeline_rows.run,
    "scaling": pipeline_rows.scaling,
    "replicas": pipeline_rows.replicas,
    "increment": hour_rows.increment,
    "fleet": hour_rows.fleet,
    "pods": fleet_rows.pods,
    "one-line": fleet_rows.one_line,
    "restarts": fleet_rows.restarts,
    "queries": pipeline_rows.queries,
    "report": pipeline_rows.report,
    "size": pipeline_rows.lake_size,
    "dask": hour_rows.dask,
    "memory": pipeline_rows.memory,
    "recorder": recorder_rows.recorder,
}
SMALLEST_SCALE, QUICK_SCALE = 0.01, 0.05


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks", description=__doc__)
    add, work = parser.add_argument, Path(tempfile.gettempdir(), "llmortem-benchmark")
    add("--work", type=Path, default=work, metavar="DIR", help="kept and reused; a full run needs about 60 GB")
    add("--only", nargs="+", choices=ROWS, default=list(ROWS), metavar="ROW", help=f"any of: {', '.join(ROWS)}")
    add("--scale", type=float, default=1, help="shorten each day and large log to this share; the targets assume 1")
    add("--servers", type=int, choices=(1, 2, 5, 10), default=1, help="how many servers share the ten server-days")
    add("--repeats", type=int, default=3, help="take the median of this many attempts (default: 3)")
    add("--quick", action="store_true", help=f"the same as --scale {QUICK_SCALE} --repeats 1")
    add("--generate", choices=("day", "fleet"), help="only generate that data, and print its folder")
    options = parser.parse_args()
    if options.quick:
        options.scale, options.repeats = QUICK_SCALE, 1
    if not SMALLEST_SCALE <= options.scale <= 1 or options.repeats < 1:
        parser.error(f"--scale must be from {SMALLEST_SCALE} to 1, and --repeats at least 1")
    return options


def main() -> int:
    options = parse_options()
    bench = Bench(options.work, options.scale, options.servers, options.repeats)
    if options.generate:
        print(getattr(bench, options.generate).folder)
        return 0
    lines, failures = [], 0
    for name in (name for name in ROWS if name in options.only):
        print(f"Measuring {name}", file=sys.stderr)
        try:
            for result in ROWS[name](bench):
                if result.markdown() not in lines:
                    lines.append(result.markdown())
                    print(lines[-1], file=sys.stderr)
        except BenchmarkError as error:
            print(error, file=sys.stderr)
            if name == "planted":
                print("A wrong diagnosis is not worth timing. Use --only to time some rows anyway.", file=sys.stderr)
                return 1
            lines.append(table.Result(name, "", "**failed**", "").markdown())
            failures += 1
    print(table.HEADING, *lines, sep="\n")
    print("\nHigher ratios are better. Times are CPU seconds unless a row says wall time.")
    print(
        f"\nScale {options.scale:g}; the ten server-days are {options.servers} × {SERVER_DAYS // options.servers} "
        f"(servers × days); median of {options.repeats}. {table.hardware()}."
    )
    if options.scale < 1:
        print("The targets are for scale 1. On shortened days, fixed costs outweigh the work that they measure.")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
