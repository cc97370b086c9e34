"""A lake as the first release wrote it. The archive is never written again: later releases must open it as it is."""

from llmortem.lake.announcements import Ledger
from llmortem.lake.store import Lake
from llmortem.lake.tables import TABLES
from llmortem.upkeep.prune import mark_everything
from tests.lakes import analyse, query
from tests.telemetry import exchange, save_trace

ROWS = {
    "files": 9,
    "rejects": 1,
    "sources": 8,
    "server_runs": 2,
    "model_tokens": 1,
    "log_events": 1006,
    "metric_samples": 13020,
    "engine_stats": 72,
    "requests": 303,
    "timeline": 54,
    "incidents": 3,
    "evidence": 17,
    "load_effects": 8,
    "failure_factors": 0,
    "run_changes": 0,
    "capacity_limits": 1,
    "checks": 19,
}
INCIDENTS = "select incident_id, cause, affected_requests from incidents order by started_at"
FOUND = [
    ("5215d18c8c", "kv_cache_exhaustion", 0),
    ("5dd0869567", "numerical_corruption", 9),
    ("f298ca128c", "gpu_oom", 12),
]


def row_counts(lake):
    return {name: query(lake, f"select count(*) from {name}")[0][0] for name in ROWS}


def test_it_opens_whole_with_every_column_of_today(lake):
    assert row_counts(lake) == ROWS
    assert query(lake, INCIDENTS) == FOUND
    for name, table in TABLES.items():
        assert [column for column, *_ in query(lake, f"describe {name}")] == table.names


def test_it_is_diagnosed_again_without_its_raw_files(lake):
    with Lake(lake).writing():
        mark_everything(Lake(lake))
    assert analyse(lake)(INCIDENTS) == FOUND
    # The full cache gains a statement on how much slower it was than the traffic before it.
    assert row_counts(lake) == ROWS | {"evidence": ROWS["evidence"] + 1}


def test_it_takes_new_data(lake, tmp_path):
    sql = analyse(lake, save_trace(tmp_path / "new/trace.jsonl", [exchange(0, "!" * 50, "length")]))
    assert set(sql(INCIDENTS)) > set(FOUND)
    assert row_counts(lake)["requests"] == ROWS["requests"] + 1


def test_it_announces_what_is_new_and_not_its_past(lake, tmp_path):
    analyse(lake, save_trace(tmp_path / "new/trace.jsonl", [exchange(0, "!" * 50, "length")]))
    assert [due.incident["affected_requests"] for due in Ledger(Lake(lake), "anyone").due()] == [1]
