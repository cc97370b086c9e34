"""How often `compare` is right on a simulated server: `python -m tests.benchmarks.comparisons`."""

import tempfile
from collections import Counter
from datetime import timedelta
from pathlib import Path

from tests.compare.fleets import Fleet
from tests.report.lakes import at

TRIALS = 50
# Minutes on each side, requests a second, and how many times as long a step takes after the change.
SETUPS = ((2, 0.5, 1), (10, 2, 1), (2, 0.5, 1.5), (10, 2, 1.2))

if __name__ == "__main__":
    for minutes, rate, slower in SETUPS:
        fleet = Fleet(seed=5)
        for n in range(TRIALS):
            fleet.serve(f"d{n}", 0, minutes, rate).serve(f"d{n}", minutes, 2 * minutes, rate, slower=slower)
        with tempfile.TemporaryDirectory() as folder:
            history, window = fleet.save(Path(folder)), (timedelta(minutes=minutes),)
            results = [history.compare_at(f"d{n}", at(minutes=minutes), window) for n in range(TRIALS)]
        verdicts = dict(Counter(result.verdict for result in results))
        changes = [result.figures["time_per_token_s"].change for result in results]
        covered = f"; {sum(low <= 1 <= high for _, low, high in changes)} intervals hold 1" if slower == 1 else ""
        print(f"{minutes} min, {rate}/s, steps {slower} times as long: {verdicts}{covered}")
