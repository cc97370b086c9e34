"""SIGKILL before each rename, link and deletion in the lake: it stays readable, and the next run completes it.

Every incident is then announced, and not again once that was recorded.
"""

import shutil
from collections import Counter
from itertools import count

import pytest

from llmortem.cli.alerts import Alerts
from llmortem.lake.store import Lake
from llmortem.lake.tables import ENGINE_STATS, INCIDENTS, LOG_EVENTS
from tests.lakes import query
from tests.operation.killer import DELIVERED, STEPS, digest_of, open_killer, run_steps, states
from tests.operation.promises import assert_completed, assert_readable
from tests.operation.telemetry import DAY, EVE, MINUTE, across_midnight

# For each step: the distance between kill points, and how many there must be at the least. They add up to over 50.
FIRST_RUN = {"open": (6, 3), "ingest": (4, 2), "align": (2, 3), "correlate": (2, 3), "diagnose": (1, 2),
             "resolve": (3, 4), "check": (1, 2), "announce": (1, 2)}  # fmt: skip
NEXT_RUN = {"ingest": (2, 4), "align": (2, 4), "correlate": (1, 11), "diagnose": (1, 3), "resolve": (2, 7),
            "check": (1, 2), "announce": (2, 1)}  # fmt: skip
WHOLE_RUN = [*STEPS, "announce"]
_proven = set()


@pytest.fixture(scope="module")
def kill():
    with open_killer() as kill:
        yield kill


def copy(lake, to):
    shutil.rmtree(to, ignore_errors=True)
    return shutil.copytree(lake, to) if lake.exists() else to


def history(folder, minutes):
    """Makes the lake as it is before each step of the last of these runs, and `done` after it.

    Kills happen to a copy at the first place, `lake`. Anywhere else, each run would write the catalog anew.
    """
    server, lake = across_midnight(), folder / "lake"
    for earlier in minutes[:-1]:
        server.write(folder / "in", earlier * MINUTE)
        run_steps(lake, folder / "in", WHOLE_RUN)
    server.write(folder / "in", minutes[-1] * MINUTE)
    for step in WHOLE_RUN:
        copy(lake, folder / step)
        run_steps(lake, folder / "in", [step])
    copy(lake, folder / "done")
    return folder


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    return history(tmp_path_factory.mktemp("first"), [3])


@pytest.fixture(scope="module")
def next_run(tmp_path_factory):
    folder = history(tmp_path_factory.mktemp("next"), [5.5, 2.5])
    stall = "select started_at::date::text, ended_at::date::text from incidents where cause = 'engine_stall'"
    assert query(folder / "done", stall) == [(EVE, DAY)]
    return folder


def assert_announced(lake, times):
    delivered = Counter((lake.root / DELIVERED).read_text().splitlines())
    assert set() < set(states(lake.read(INCIDENTS))) <= set(delivered)
    assert max(delivered.values()) <= times
    assert Alerts(lake, ["incident"]).incident_ids == []


def assert_recovers(lake, source, recovery, after, times):
    """Most kills lead back to a state that an earlier recovery went through. From there on, that one is the proof."""
    passed = []

    def is_proven(step):
        passed.append((after, times, step, digest_of(lake)))
        return passed[-1] in _proven

    if run_steps(lake, source, recovery, until=is_proven):
        assert_completed(lake, after)
        assert_announced(Lake(lake), times)
    _proven.update(passed)


def survive(kill, source, step, before, after, lake, stride=1, recovery=WHOLE_RUN):
    """Returns the number of kill points."""
    for kills, nth in enumerate(count(1, stride)):
        if not kill(copy(before, lake), source, step, nth):
            return kills
        print(f"killed before change {nth} of {step}")
        if Lake(lake).manifest_path.exists():
            assert_readable(lake)
        # Only a kill between a delivery and its record repeats it.
        assert_recovers(lake, source, recovery, after, times=2 if step == "announce" else 1)
    raise AssertionError


@pytest.mark.parametrize("step", FIRST_RUN)
def test_a_first_run(kill, first_run, step):
    stride, least = FIRST_RUN[step]
    assert (
        survive(kill, first_run / "in", step, first_run / step, first_run / "done", first_run / "lake", stride) >= least
    )


@pytest.mark.parametrize("step", NEXT_RUN)
def test_a_later_run_across_midnight(kill, next_run, step):
    stride, least = NEXT_RUN[step]
    assert survive(kill, next_run / "in", step, next_run / step, next_run / "done", next_run / "lake", stride) >= least


def test_a_backfill_of_days_that_were_up_to_date(kill, next_run, tmp_path):
    lake = Lake(copy(next_run / "done", tmp_path / "lake"))
    # As after an upgrade, the files that the backfill writes differ from those that the lake has.
    for table in (LOG_EVENTS, ENGINE_STATS):
        for day in (EVE, DAY):
            lake.read(table, [day]).write_parquet(lake.published(table, day), compression="snappy")
    assert kill(lake.root, next_run / "in", "backfill", 3)
    run_steps(lake.root, next_run / "in")
    assert_completed(lake.root, next_run / "done")


def test_a_prune(kill, next_run, tmp_path):
    pruned = copy(next_run / "done", tmp_path / "pruned")
    run_steps(pruned, next_run / "in", ["prune", *STEPS])
    assert query(pruned, "select distinct started_at::date::text from requests") == [(DAY,)]
    assert (
        survive(kill, next_run / "in", "prune", next_run / "done", pruned, next_run / "lake", 2, ["prune", *STEPS]) >= 3
    )
