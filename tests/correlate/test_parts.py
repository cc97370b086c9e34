"""A busy day is worked on in parts, which must not show in the tables. New data leaves the other parts alone."""

from datetime import UTC, datetime, timedelta

import pytest

from llmortem.correlate import parts
from llmortem.correlate.task import CorrelatePart
from llmortem.detect import request_findings, stage
from llmortem.detect.slowdowns.watch import Watch
from llmortem.lake.store import Lake
from llmortem.lake.tables import REQUESTS
from tests.lakes import analyse, assert_same_contents
from tests.operation.telemetry import changed_files, file_states
from tests.synthetic.scenario import Incident, Scenario
from tests.synthetic.server import Server
from tests.telemetry import Log, exchange, save_scrapes, save_trace

# Both incidents run across the cut at 11:50.
START = datetime(2026, 11, 2, 11, 44, tzinfo=UTC)
HOUR_S = 3600


def write_fleet(folder, *, shares_a_trace):
    for name, cause in (("chat-0", "kv_cache_exhaustion"), ("chat-1", "max_tokens_truncation")):
        planted = [Incident(cause, START + timedelta(minutes=5))]
        Server(Scenario(START, planted, name=name, requests_per_s=1)).write(folder, timedelta(minutes=12))
    for trace in sorted(folder.glob("*/requests*")) if shares_a_trace else []:
        with (folder / "requests.jsonl").open("a") as shared:
            shared.write(trace.read_text())
        trace.unlink()
    return folder


def part_names(lake):
    return [name[11:] for name in Lake(lake).files(REQUESTS)]


@pytest.mark.parametrize(
    ("shares_a_trace", "most", "names"),
    [
        (False, 40_000, ["0000-0", "0000-1", "1150-0", "1150-1"]),
        (True, 33_000, ["0000-0", "1120-0", "1150-0"]),
    ],
    ids=["by server", "by time"],
)
def test_parts_give_the_same_tables_as_the_whole(tmp_path, monkeypatch, shares_a_trace, most, names):
    folder = write_fleet(tmp_path / "in", shares_a_trace=shares_a_trace)
    assert len(analyse(tmp_path / "whole", folder)("from incidents")) == 2
    monkeypatch.setattr(parts, "LEAST_COST", 1)
    monkeypatch.setattr(parts, "MOST_COST", most)
    monkeypatch.setattr(request_findings, "_BATCH_ROWS", 400)
    analyse(tmp_path / "parts", folder)
    assert part_names(tmp_path / "parts") == names
    assert_same_contents(tmp_path / "parts", tmp_path / "whole", but=["evidence"])


def write_hour(folder, hour, scraped_s, took):
    """From 10:00. One request begins two minutes before the cut."""
    since = hour * HOUR_S
    Log(pid=1).stats(since, since + HOUR_S).save(folder / f"server-{hour}.log")
    times = range(since, since + scraped_s, 60)
    save_scrapes(folder / f"scrapes-{hour}.txt", times, generation_tokens_total=lambda at: at)
    garbage = exchange(since + 600, "!" * 50, "length", id_=f"a-{hour}")
    save_trace(folder / f"trace-{hour}.jsonl", [garbage, exchange(since + 2880, id_=f"b-{hour}", took=took)])


@pytest.mark.parametrize(
    ("scraped_s", "took", "correlated"),
    [
        (HOUR_S, 300, ["12:50", "13:50"]),
        (2700, 300, ["11:50", "12:50", "13:50"]),
        (HOUR_S, 1800, ["11:50", "12:50", "13:50"]),
    ],
    ids=["steady", "a gap in the scrapes", "long requests"],
)
def test_hours_in_any_order_give_the_same_tables_and_cost_only_what_they_reach(
    tmp_path, monkeypatch, scraped_s, took, correlated
):
    lake, least, done = tmp_path / "lake", parts.LEAST_COST, []
    monkeypatch.setattr(parts, "LEAST_COST", 1)
    for hours in ([1], [0, 2]):
        for hour in hours:
            write_hour(tmp_path / "in", hour, scraped_s, took)
        analyse(lake, tmp_path / "in")
    before = file_states(lake / "tables")
    write_hour(tmp_path / "in", 3, scraped_s, took)
    monkeypatch.setattr(CorrelatePart, "__call__", recorded(done))
    analyse(lake, tmp_path / "in")
    assert part_names(lake) == ["0000-0", "1050-0", "1150-0", "1250-0", "1350-0"]
    assert sorted(done) == correlated
    assert [name for name in changed_files(lake / "tables", before) if "T0000" in name or "T1050" in name] == []
    monkeypatch.setattr(parts, "LEAST_COST", least)
    analyse(tmp_path / "whole", tmp_path / "in")
    assert_same_contents(lake, tmp_path / "whole")


def test_a_new_hour_judges_only_the_aborts_of_the_hour_before_it_again(tmp_path, monkeypatch):
    """Two aborts before the cut show no deadline, until two more come in the next hour."""
    least, judged, judge = parts.LEAST_COST, [], stage.request_traffic
    monkeypatch.setattr(parts, "LEAST_COST", 1)
    for hour, since in enumerate([2700, HOUR_S + 300]):
        log = Log(pid=1).stats(hour * HOUR_S, since)
        for at in (since, since + 60):
            log.say(at, f"Added request cmpl-{at}x.").stats(at, at + 30).say(at + 30, f"Request cmpl-{at}x aborted.")
        write_hour(tmp_path / "in", hour, HOUR_S, 1)
        log.stats(since + 100, (hour + 1) * HOUR_S).save(tmp_path / "in" / f"server-{hour}.log")
        timeouts = analyse(tmp_path / "lake", tmp_path / "in")("from requests where cause = 'client_timeout'")
        assert len(timeouts) == 4 * hour
        monkeypatch.setattr(stage, "request_traffic", lambda *given: judged.append(given) or judge(*given))
    assert (part_names(tmp_path / "lake"), len(judged)) == (["0000-0", "1050-0", "1150-0"], 2)
    monkeypatch.setattr(parts, "LEAST_COST", least)
    analyse(tmp_path / "whole", tmp_path / "in")
    assert_same_contents(tmp_path / "lake", tmp_path / "whole")


def recorded(starts):
    call = CorrelatePart.__call__
    return lambda task: starts.append(f"{task.part.bounds[0]:%H:%M}") or call(task)


def test_a_new_hour_is_searched_for_slowdowns_without_the_rest_of_its_day(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "LEAST_COST", 1)
    for hour in range(3):
        write_hour(tmp_path / "in", hour, HOUR_S, 300)
    analyse(tmp_path / "lake", tmp_path / "in")
    write_hour(tmp_path / "in", 3, HOUR_S, 300)
    hours, advance = set(), Watch.advance
    monkeypatch.setattr(Watch, "advance", lambda *given: hours.add(given[2] // HOUR_S % 24) or advance(*given))
    analyse(tmp_path / "lake", tmp_path / "in")
    assert hours == {12, 13}
