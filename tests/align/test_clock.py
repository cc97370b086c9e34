"""The year and the zone of a log, which vLLM does not write."""

import os
import random
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import polars as pl
import pytest

from llmortem.lake.tables import SOURCES
from llmortem.settings import Settings
from tests.align.placing import placed, write
from tests.lakes import analyse
from tests.telemetry import START, Log, exchange, save_scrapes, save_trace

BERLIN = ZoneInfo("Europe/Berlin")
PLACED = "select clock_basis, year_basis, utc_offset_s from sources where kind = 'logs'"
SPAN = "select min(sampled_at), max(sampled_at), count(distinct sampled_at) from engine_stats where source = 'log'"


def dated(path, moment):
    os.utime(path, (moment.timestamp(), moment.timestamp()))
    return path


def load(at):
    return random.Random(at // 60).randrange(1, 30)


@pytest.mark.parametrize(
    ("start", "file_date"),
    [
        (datetime(2025, 12, 31, 23, 58, tzinfo=UTC), datetime(2026, 3, 1, tzinfo=UTC)),
        (datetime(2024, 2, 29, 12, tzinfo=UTC), datetime(2026, 6, 1, tzinfo=UTC)),
        (datetime(2025, 2, 28, 23, 58, tzinfo=UTC), datetime(2025, 6, 1, tzinfo=UTC)),
        (datetime(2026, 1, 1, 8, tzinfo=UTC), datetime(2025, 12, 31, 23, tzinfo=UTC)),
    ],
    ids=["new year", "29 February", "no 29 February", "a day ahead of its file"],
)
def test_a_lone_log_takes_its_year_from_the_file_date(tmp_path, start, file_date):
    path = dated(Log(start, is_stamped=False).stats(0, 300).save(tmp_path / "s.log"), file_date)
    sql = analyse(tmp_path / "lake", path)
    assert sql(SPAN) == [(start, start + timedelta(seconds=290), 30)]
    assert sql(PLACED) == [("assumed_utc", "file_date", 0)]


@pytest.mark.parametrize(
    "start",
    [datetime(2025, 3, 29, 23, 30, tzinfo=UTC), datetime(2025, 10, 25, 23, 30, tzinfo=UTC)],
    ids=["spring", "autumn"],
)
@pytest.mark.parametrize("basis", ["setting", "request_ids", "curves"])
def test_a_log_is_followed_through_a_change_of_the_clocks(tmp_path, start, basis):
    log, end = Log(start, is_stamped=False, zone=BERLIN).stats(0, 10_800, running=load), 10_800
    if basis == "request_ids":
        for at in range(0, end, 300):
            log.say(
                at, f"Received request chatcmpl-r{at}: params: SamplingParams(n=1, max_tokens=9), lora_request: None."
            )
        save_trace(
            tmp_path / "in/t.jsonl", [exchange(at, id_=f"chatcmpl-r{at}", start=start) for at in range(0, end, 300)]
        )
    if basis == "curves":
        save_scrapes(tmp_path / "in/m.txt", range(0, end, 15), start, num_requests_running=load)
    dated(log.save(tmp_path / "in/s.log"), start + timedelta(days=1))
    sql = analyse(
        tmp_path / "lake", tmp_path / "in", settings=Settings(timezone=BERLIN.key if basis == "setting" else None)
    )
    assert sql(SPAN) == [(start, start + timedelta(seconds=end - 10), end // 10)]
    assert sql(PLACED)[0][0] == basis


@pytest.mark.parametrize("start", [datetime(2026, 3, 29, tzinfo=UTC), datetime(2026, 10, 25, tzinfo=UTC)])
def test_a_flat_log_is_followed_through_a_change_of_the_clocks_and_a_restart_just_after_it(tmp_path, start):
    log = Log(start, is_stamped=False, zone=BERLIN).launch(420).stats(430, 3600).launch(3602).stats(3620, 5400)
    dated(log.save(tmp_path / "in/s.log"), start + timedelta(days=1))
    metrics = {"num_requests_running": 4, "process_start_time_seconds": start.timestamp() + 420}
    save_scrapes(tmp_path / "in/m.txt", range(430, 3000, 15), start, **metrics)
    sql = analyse(tmp_path / "lake", tmp_path / "in")
    assert sql("select count(distinct server), max(logged_at) from log_events") == [
        (1, start + timedelta(seconds=5390))
    ]


def test_the_process_start_time_gives_the_zone_of_a_flat_log(tmp_path):
    Log(is_stamped=False, zone=ZoneInfo("America/Denver")).launch().stats(10, 30_000).save(tmp_path / "in/s.log")
    save_scrapes(
        tmp_path / "in/m.txt", [20_000], num_requests_running=4, process_start_time_seconds=START.timestamp() - 12
    )
    assert analyse(tmp_path / "lake", tmp_path / "in")(PLACED) == [("process_start", "other_sources", -6 * 3600)]


def test_a_zone_that_only_overlap_suggests_is_marked_as_a_guess(tmp_path):
    Log(is_stamped=False, zone=BERLIN).launch().stats(10, 100).save(tmp_path / "in/s.log")
    save_trace(tmp_path / "in/t.jsonl", [exchange(50)])
    sql = analyse(tmp_path / "lake", tmp_path / "in")
    assert sql(
        "select clock_basis, utc_offset_s, warning like '%Set `timezone`%' from sources where kind = 'logs'"
    ) == [("overlap", 7200, True)]


def test_sources_that_do_not_overlap_are_said_not_to(tmp_path):
    Log().launch().stats(10, 100).save(tmp_path / "in/s.log")
    save_trace(tmp_path / "in/t.jsonl", [exchange(3 * 86400)])
    assert analyse(tmp_path / "lake", tmp_path / "in")(
        "select count(*) from sources where warning like '%do not overlap%'"
    ) == [(2,)]


def test_a_later_source_moves_a_log_that_was_already_published(tmp_path):
    log = Log(is_stamped=False, zone=ZoneInfo("Pacific/Kiritimati")).stats(0, 900, running=load)
    dated(log.save(tmp_path / "in/s.log"), START + timedelta(days=1))
    assert analyse(tmp_path / "lake", tmp_path / "in")(SPAN)[0][0] == START + timedelta(hours=14)
    save_scrapes(tmp_path / "in/m.txt", range(0, 900, 15), num_requests_running=load)
    assert analyse(tmp_path / "lake", tmp_path / "in")(SPAN) == [(START, START + timedelta(seconds=890), 90)]


def test_an_undated_answer_joins_its_log_lines_by_id(tmp_path):
    Log().launch().say(
        30, "Received request chatcmpl-u1: params: SamplingParams(n=1, max_tokens=77), lora_request: None."
    ).save(tmp_path / "in/s.log")
    (tmp_path / "in/answer.json").write_text(
        '{"id": "chatcmpl-u1", "type": "message", "content": [{"type": "text", "text": "Hi."}], "stop_reason": '
        '"end_turn"}'
    )
    sql = analyse(tmp_path / "lake", tmp_path / "in")
    assert sql("select started_at, max_tokens, has_client_record from requests") == [
        (START + timedelta(seconds=30), 77, True)
    ]


def test_an_untimed_scrape_takes_the_file_date_with_a_warning(tmp_path):
    (tmp_path / "now.prom").write_text("vllm:num_requests_running 3\n")
    sql = analyse(tmp_path / "lake", dated(tmp_path / "now.prom", START))
    assert sql("select sampled_at, is_dated from engine_stats") == [(START, False)]
    assert "took the file's date" in sql("select reason from files")[0][0]


def log_span(lake):
    return lake.read(SOURCES).select(pl.min("first_at"), pl.max("last_at")).row(0)


@pytest.mark.parametrize("days", [(2, 1, 0), (2, 0, 1), (40, 0)])
def test_a_log_whose_newest_day_comes_first_stays_in_the_past(tmp_path, days):
    start = datetime(2025, 12, 30, 10, tzinfo=UTC)
    text = "".join(Log(start + timedelta(days=day), is_stamped=False).stats(0, 300).text() for day in days)
    write(tmp_path / "in/s.log", text)
    dated(tmp_path / "in/s.log", start + timedelta(days=max(days), hours=20))
    assert log_span(placed(tmp_path)) == (start, start + timedelta(days=max(days), seconds=290))


@pytest.mark.parametrize(
    ("cuts", "zone"),
    [
        ((0, 7300, 9000), BERLIN.key),
        ((0, 3600, 7200, 9000), BERLIN.key),
        ((0, 7300, 8000, 9000), BERLIN.key),
        ((7300, 12_000), BERLIN.key),
        ((0, 7200, 9000), None),
    ],
    ids=["in the second pass", "hourly", "twice", "only the later file", "no zone is set"],
)
def test_a_log_may_be_rotated_in_the_repeated_hour(tmp_path, cuts, zone):
    start = datetime(2025, 10, 25, 23, tzinfo=UTC)
    for n, (since, until) in enumerate(pairwise(cuts)):
        log = Log(start, is_stamped=False, zone=BERLIN, pid=1).stats(since, until, prompt=lambda at: at)
        dated(log.save(tmp_path / f"in/s.log.{9 - n}"), start + timedelta(seconds=until))
    first = start + timedelta(seconds=cuts[0], hours=0 if zone else 2)
    assert log_span(placed(tmp_path, timezone=zone)) == (first, first + timedelta(seconds=cuts[-1] - cuts[0] - 10))
