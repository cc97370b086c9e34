"""Lakes of earlier formats open, rebuild and grow, with their incident ids."""

import pytest

from llmortem.lake.announcements import Ledger
from llmortem.lake.store import Lake
from llmortem.lake.tables import TABLES
from llmortem.lake.writing import writing
from llmortem.upkeep.prune import mark_everything
from tests.lake.old_lakes import FIRST, INCIDENTS, SECOND, THIRD, row_counts
from tests.lakes import analyse, query
from tests.telemetry import exchange, save_trace

# The other tables hold what a release concludes, which may grow.
RECORDED = ("files", "rejects", "server_runs", "log_events", "metric_samples", "engine_stats", "requests", "timeline")
pytestmark = pytest.mark.parametrize("old", [FIRST, SECOND, THIRD], ids=lambda old: old.name)


def followed(lake, incidents):
    """A slowdown's id comes from its start, which today's search may put elsewhere. Other ids must stay."""
    new_ids = dict(
        query(lake, "select incident_id, replaced_by from replaced_incidents where cause = 'prefix_cache_collapse'")
    )
    return [(new_ids.get(id_, id_), *rest) for id_, *rest in incidents]


def test_it_opens_whole_with_every_column_of_today(old, tmp_path):
    lake = old.unpack(tmp_path)
    assert row_counts(lake, old.rows) == old.rows
    assert query(lake, INCIDENTS) == old.incidents
    columns = "select table_name, list(column_name order by column_index) from duckdb_columns() group by all"
    described = dict(query(lake, columns))
    assert [name for name, table in TABLES.items() if not set(table.names) <= set(described[name])] == []


def test_it_is_diagnosed_again_without_its_raw_files(old, tmp_path):
    lake = old.unpack(tmp_path)
    with writing(Lake(lake)):
        mark_everything(Lake(lake))
    assert analyse(lake)(INCIDENTS) == followed(lake, old.incidents)
    assert row_counts(lake, RECORDED) == {name: old.rows[name] for name in RECORDED}


def test_it_takes_new_data_and_announces_only_that(old, tmp_path):
    lake = old.unpack(tmp_path)
    sql = analyse(lake, save_trace(tmp_path / "new/trace.jsonl", [exchange(0, "!" * 50, "length")]))
    assert set(sql(INCIDENTS)) > set(followed(lake, old.incidents))
    assert sql("select count(*) from requests") == [(old.rows["requests"] + 1,)]
    assert [due.incident["affected_requests"] for due in Ledger(Lake(lake), "fail-on-incident").due()] == [1]
