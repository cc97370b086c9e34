"""Runs a stage in a child process that gets SIGKILL just before its nth change to the lake's files.

The children are forked from a process that has imported llmortem and done nothing else. That saves the imports, and
a fork after polars has started its threads would hang.
"""

import hashlib
import json
import os
import signal
import subprocess
import sys
import traceback
from contextlib import contextmanager
from datetime import date
from itertools import count
from pathlib import Path

import polars as pl

from llmortem.batch import open_batch
from llmortem.cli.alerts import Alerts
from llmortem.lake.store import Lake
from llmortem.lake.tables import INCIDENTS
from llmortem.settings import Settings
from llmortem.stages import CORRELATE, STAGES
from llmortem.upkeep.prune import prune
from tests.operation.telemetry import DAY, EVE

DELIVERED = "delivered.txt"
_CHANGES = ("os.rename", "os.link", "os.remove")


class LenientValidator:
    """Passes every row, without the seconds that Great Expectations takes to start. tests/quality has the real one."""

    def unexpected_rows(self, suite, expectations, columns):
        return [[] for _ in expectations]

    def close(self):
        pass


STEPS = {"open": lambda batch: None} | {stage.name: stage.run for stage in STAGES}


def announce(batch):
    """As `run --fail-on incident` does it, with a file in the lake in place of cron."""
    alerts = Alerts(batch.lake, ["incident"])
    due = batch.lake.read(INCIDENTS).filter(pl.col("incident_id").is_in(alerts.incident_ids))
    with (batch.lake.root / DELIVERED).open("a") as file:
        file.writelines(f"{state}\n" for state in states(due))
    alerts.record_printed()
    alerts.record_failing()


def states(incidents):
    return [str(row) for row in incidents.select("incident_id", "ended_at", "affected_requests").iter_rows()]


def backfill(batch):
    batch.redo([EVE, DAY], CORRELATE)
    batch.run(CORRELATE)


_UPKEEP = {
    "announce": announce,
    "backfill": backfill,
    "prune": lambda batch: prune(batch.lake, date.fromisoformat(DAY), is_dry_run=False),
}


def run_steps(lake, source, steps=STEPS, until=lambda step: False):
    """`until` is asked after each step. Returns whether all steps ran."""
    with open_batch(Lake(Path(lake)), Settings(), [str(source)]) as batch:
        batch.validator = LenientValidator()
        for step in steps:
            (STEPS | _UPKEEP)[step](batch)
            if until(step):
                return False
    return True


def _is_passing(path):
    return path.parts[0] in ("scratch", "versions", "catalog.duckdb", ".catalog")


def digest_of(lake):
    """Equal for lakes whose files are the same, but for scratch/, the catalog and the random names in staged/."""
    paths = (path for path in lake.rglob("*") if path.is_file() and not _is_passing(path.relative_to(lake)))
    files = {str(path.relative_to(lake)): path.read_bytes() for path in paths}
    for name in [name for name in files if name.startswith("staged/")]:
        content = files.pop(name)
        by_content = hashlib.sha256(content).hexdigest()
        files[by_content] = files.get(by_content, b"") + content
        files["manifest.json"] = files["manifest.json"].replace(Path(name).name.encode(), by_content.encode())
    return hashlib.sha256(repr(sorted(files.items())).encode()).hexdigest()


@contextmanager
def open_killer():
    """Yields a function of (lake, source, step, nth), which says whether the step lived long enough to be killed."""
    with subprocess.Popen(
        [sys.executable, "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        cwd=Path(__file__).parents[2],
    ) as process:

        def kill(lake, source, step, nth):
            print(json.dumps([str(lake), str(source), step, nth]), file=process.stdin, flush=True)
            code = int(process.stdout.readline())
            assert code in (0, -signal.SIGKILL), f"{step} ended with {code}"
            return code != 0

        yield kill


def _run_child(lake, source, step, nth):
    changes = count(1)

    def die_in_time(event, arguments):
        # Nothing reads scratch/, or a file in versions/ that the catalog does not name.
        target = str(arguments[0 if event == "os.remove" else 1]) if event in _CHANGES else "/scratch/"
        is_change = "/scratch/" not in target and "/versions/" not in target
        if is_change and next(changes) == nth:
            os.kill(os.getpid(), signal.SIGKILL)

    signal.alarm(300)
    sys.addaudithook(die_in_time)
    try:
        run_steps(lake, source, [step])
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    for line in sys.stdin:
        if (pid := os.fork()) == 0:
            _run_child(*json.loads(line))
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
