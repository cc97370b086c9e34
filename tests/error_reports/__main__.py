"""Scores the error reports in this folder: `python -m tests.error_reports [ROUND or CASE]...`.

Each is a public bug report, rebuilt with invented names and figures, and model-labelled. A case passes if each of its
`causes` has an incident, no incident has a cause outside `causes` and `also_ok`, and the advice fits its patterns.
"""

import multiprocessing
import os
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tests.error_reports.scoring import faults

HERE = Path(__file__).parent


def main(names):
    cases = [path.parent for path in sorted(HERE.glob("*/*/expected.json"))]
    cases = [case for case in cases if not names or {case.name, case.parent.name} & set(names)]
    if not cases:
        sys.exit(f"No round or case in {HERE} is called {' or '.join(names)}.")
    passed = Counter()
    # A case is a few rows, so threads within one cost more than they save.
    os.environ["POLARS_MAX_THREADS"] = "1"
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        for case, found in zip(cases, pool.map(faults, cases), strict=True):
            passed[case.parent.name] += not found
            if found:
                print(f"FAIL {case.parent.name}/{case.name}: {'; '.join(found)}", flush=True)
    for name, total in Counter(case.parent.name for case in cases).items():
        print(f"{name}: {passed[name]} of {total}")
    print(f"{passed.total()} passed, {len(cases) - passed.total()} failed")
    return int(passed.total() < len(cases))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
