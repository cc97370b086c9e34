"""Scores the error reports in this folder: `python -m tests.error_reports [ROUND or CASE]...`.

Each is a public bug report, rebuilt with invented names and figures, and model-labelled. A case passes if each of its
`causes` has an incident, no incident has a cause outside `causes` and `also_ok`, and the advice fits its patterns.
"""

import json
import multiprocessing
import os
import re
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from llmortem.lake.store import Lake
from llmortem.lake.tables import INCIDENTS
from tests.lakes import analyse

HERE = Path(__file__).parent


def faults(case):
    expected = json.loads((case / "expected.json").read_text())
    with tempfile.TemporaryDirectory() as folder:
        # The copy has a neutral name, so that a case's name cannot give its answer away.
        lake, inputs = Path(folder) / "lake", Path(folder) / "input"
        inputs.mkdir()
        for path in (case / "input").iterdir():
            (inputs / path.name).write_bytes(path.read_bytes())
        analyse(lake, inputs)
        incidents = Lake(lake).read(INCIDENTS).select("cause", "confidence", "next_step").rows()
    wanted = [set(choices.split("|")) for choices in expected["causes"]]
    allowed = {cause for choices in (*expected["causes"], *expected["also_ok"]) for cause in choices.split("|")}
    found, advice = {cause for cause, _, _ in incidents}, "\n".join(step for _, _, step in incidents)
    wrong = [f"missed {' or '.join(sorted(choices))}" for choices in wanted if not choices & found]
    wrong += [f"wrongly reported {cause} ({sureness})" for cause, sureness, _ in incidents if cause not in allowed]
    return wrong or [
        *(f"does not advise /{p}/" for p in expected.get("advises", []) if not re.search(p, advice, re.I)),
        *(f"wrongly advises /{p}/" for p in expected.get("never_advises", []) if re.search(p, advice, re.I)),
    ]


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
