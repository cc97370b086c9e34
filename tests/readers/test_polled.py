"""Tables that people's own polling scripts and load generators write."""

import json

import pytest

from llmortem.readers.traces.suggest import suggest_mapping
from tests.ingest.staging import staged
from tests.lakes import analyse, query

START = 1773480000


def polls():
    """The cache fills after five minutes, and requests wait and are preempted."""
    for t in range(0, 600, 5):
        full = max(t - 300, 0)
        yield {"running": 40, "waiting": 30 if full else 0, "kv": 0.99 if full else 0.4, "preemptions": full // 5}, t


def as_csv(rows):
    return "\n".join(",".join(map(str, row)) for row in [rows[0], *(row.values() for row in rows)]) + "\n"


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


FORMS = {
    "csv": as_csv([{"t_s": t, **row} for row, t in polls()]),
    "lines": as_lines([{"ts": START + t, **row} for row, t in polls()]),
    "nested": as_lines([{"timestamp": START + t, "engine": row} for row, t in polls()]),
    "document": json.dumps({"run": "a", "samples": [{"t": t, **row} for row, t in polls()]}, indent=1),
    "failed poll": as_lines([{"ts": START - 5, "error": "refused"}, *({"ts": START + t, **row} for row, t in polls())]),
}


@pytest.mark.parametrize("form", FORMS)
def test_polled_gauges_show_a_full_cache(tmp_path, form):
    (path := tmp_path / "polls.txt").write_text(FORMS[form])
    analyse(tmp_path / "lake", path)
    facts = """
        select (select list(cause) from incidents), (select sum(preemptions) from engine_stats), count(*)
        from requests
    """
    assert query(tmp_path / "lake", facts) == [(["kv_cache_exhaustion"], 59, 0)]


def test_a_count_for_each_interval_is_not_taken_for_a_counter(tmp_path):
    rows = [{"time": START + t, "running": 4, "gen_tokens": 900 + t % 15} for t in range(0, 300, 5)]
    lake = staged(tmp_path, as_csv(rows))
    assert lake.table("samples")["value"].unique().to_list() == [4]


def test_a_request_may_be_known_by_its_arrival(tmp_path):
    row = {"request_id": "a", "arrival_ts": START, "ttft_ms": 500, "e2e_ms": 2000, "queue_wait_ms": 250}
    requests = staged(tmp_path, as_csv([row, row | {"request_id": "b"}])).table("requests")
    assert requests.select("clock", "ttft_s", "latency_s", "queue_s").unique().rows() == [("utc", 0.5, 2, 0.25)]


def test_no_mapping_is_offered_for_a_table_of_averages():
    row = {"total_time": 9.5, "context_length": 1000, "generated_tokens": 200}
    assert suggest_mapping(row, "a.csv")
    assert suggest_mapping(row | {"avg_latency": 2.1, "p99_latency": 3.0}, "a.csv") is None


def test_of_a_poll_only_metrics_and_places_are_kept(tmp_path):
    private = {"last_prompt": "my words", "engine": "my words", "name": "Ann", "value": 1, "users": {"ann@x.org": 3}}
    rows = [{"ts": START, "server": name, "running": 4, "waiting": 1} | private for name in "ab"]
    assert set(staged(tmp_path, as_lines(rows)).rows("samples", "name", "labels")) == {
        (name, f'{{"server":"{server}"}}') for name in ("running", "waiting") for server in "ab"
    }


@pytest.mark.parametrize("more", [{"note": "\ud83d"}, {"\ud83d": 1}, {"date": "2026-03-14"}, {"time_taken": 0.1}])
def test_other_fields_cost_a_poll_nothing(tmp_path, more):
    rows = [more | {"ts": START + t, "running": 4, "waiting": 1} for t in range(3)]
    times = staged(tmp_path, as_lines(rows)).table("samples")["written_at"].dt.epoch("s")
    assert set(times) == {START, START + 1, START + 2}


@pytest.mark.parametrize("time", [{"date": "today"}, {"time": "03/04/2026 10:00:00"}])
def test_one_odd_poll_is_the_only_loss(tmp_path, time):
    rows = [{"running": 4, "waiting": 1} | when for when in (time, {"ts": START}, {"ts": START + 5})]
    assert staged(tmp_path, as_lines(rows)).rows("samples", "line") == [2, 2, 3, 3]


def test_a_request_with_gauges_beside_it_stays_a_request(tmp_path):
    call = {"ts": START, "request": {"model": "m", "messages": []}, "status": 500, "error": "boom"}
    assert staged(tmp_path, as_lines([call | {"engine": {"running": 3, "waiting": 1}}])).table("requests").height == 1
