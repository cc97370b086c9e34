"""A new hour is placed without the old ones' curves, and the result is that of one pass over everything."""

import os
import shutil
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from polars.testing import assert_frame_equal

from llmortem.align.settled import SegmentIndex
from llmortem.lake.tables import SERVER_RUNS, SOURCES
from tests.align.placing import placed
from tests.align.test_apart import OOM, varied
from tests.telemetry import Log, save_scrapes

# The clocks go back on the fifth day.
FIRST_DAY, HOUR = datetime(2025, 10, 21, 6, tzinfo=UTC), 3600
ZONE = ZoneInfo("Europe/Berlin")


def save_hours(folder, since, until, *, kinds=("log", "metrics")):
    """Ten minutes of each hour, from two replicas whose metrics name only an address."""
    for n in range(2):
        log = Log(FIRST_DAY, is_stamped=False, zone=ZONE, pid=1)
        times = [at for hour in range(since, until) for at in range(hour * HOUR, hour * HOUR + 600, 60)]
        for at in times:
            log.stats(at, at + 1, running=varied(n))
        if since == 0:
            log.launch()
        if n and since <= 80 < until:
            log.crash(80 * HOUR + 700, OOM).launch(80 * HOUR + 800)
        if "log" in kinds:
            path = log.save(folder / f"in/chat-{n}.log.{since}")
            os.utime(path, ((FIRST_DAY + timedelta(hours=until)).timestamp(),) * 2)
        if "metrics" in kinds:
            path, address = folder / f"in/metrics/{'ab'[n]}.txt.{since}", f'instance="10.0.0.{n}:8000"'
            save_scrapes(path, times, FIRST_DAY, address, num_requests_running=varied(n))


def assert_same_as_one_pass(lake, folder):
    shutil.copytree(folder / "in", folder / "whole/in")
    whole = placed(folder / "whole")
    for table in (SOURCES, SERVER_RUNS):
        one, other = (each.read(table).drop("path", "end_path", strict=False) for each in (lake, whole))
        assert_frame_equal(one, other, check_row_order=False)


def test_a_new_hour_reads_only_the_latest_curves(tmp_path, monkeypatch):
    save_hours(tmp_path, 0, 80)
    placed(tmp_path)
    save_hours(tmp_path, 80, 81)
    read, with_details = [], SegmentIndex.with_details

    def counting(self, segments, *names, **options):
        found = with_details(self, segments, *names, **options)
        read.append(found["load"].count() if "load" in names else 0)
        return found

    monkeypatch.setattr(SegmentIndex, "with_details", counting)
    lake = placed(tmp_path)
    assert 4 <= sum(read) <= 20
    assert set(lake.read(SOURCES).select("server", "utc_offset_s").drop_nulls().rows()) == {
        ("chat-0", 7200),
        ("chat-1", 7200),
    }
    assert_same_as_one_pass(lake, tmp_path)


def test_a_zone_that_idle_days_could_not_show_is_found_when_load_comes(tmp_path):
    for since, until, running in ((0, 80, 0), (80, 82, varied(0))):
        log, times = Log(FIRST_DAY, is_stamped=False, zone=ZONE, pid=1), range(since * HOUR, until * HOUR, 240)
        for at in times:
            log.stats(at, at + 1, running=running)
        log.save(tmp_path / f"in/chat.log.{since}")
        save_scrapes(tmp_path / f"in/m.txt.{since}", times, FIRST_DAY, num_requests_running=running)
        lake = placed(tmp_path)
    assert_same_as_one_pass(lake, tmp_path)
    assert lake.read(SOURCES)["utc_offset_s"].drop_nulls().to_list() == [7200, 7200]


@pytest.mark.parametrize(
    "batches",
    [
        [(0, 100, "log", "metrics"), (100, 115, "log", "metrics"), (115, 122, "log", "metrics")],
        [(0, 100, "log"), (100, 101, "log"), (0, 101, "metrics")],
    ],
    ids=["the clocks change", "the metrics come late"],
)
def test_what_was_settled_gives_way_to_new_evidence(tmp_path, batches):
    for since, until, *kinds in batches:
        save_hours(tmp_path, since, until, kinds=kinds)
        lake = placed(tmp_path)
    assert_same_as_one_pass(lake, tmp_path)
