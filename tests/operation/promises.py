"""What must hold of a lake whatever happened to its writer."""

from polars.testing import assert_frame_equal

import llmortem
from llmortem.lake.store import Lake
from llmortem.lake.tables import TABLES
from tests.lakes import ABOUT_FILES, assert_same_contents

KEYS = {
    "requests": "request_key",
    "log_events": "path, line",
    "metric_samples": "path, line",
    "engine_stats": "path, line",
    "timeline": "server, started_at",
    "incidents": "incident_id",
}


def doubled(table):
    return f"select count(*) - count(distinct ({KEYS[table]})) from {table}"


def assert_readable(lake, **options):
    with llmortem.connect(lake, **options) as connection:
        for name in TABLES:
            connection.sql(f"from {name}").to_arrow_table()
        assert [name for name in KEYS if connection.execute(doubled(name)).fetchone()[0]] == []


def assert_completed(lake, reference):
    """The same tables as a run that nothing disturbed, with no work left over."""
    assert_same_contents(lake, reference)
    own, other = Lake(lake), Lake(reference)
    for name in ABOUT_FILES:
        assert_frame_equal(own.read(TABLES[name]), other.read(TABLES[name]), check_row_order=False)
    manifest = own.manifest()
    assert (manifest.marked, manifest.unchecked, manifest.is_resolved) == ({}, [], True)
    staged = {path.name for path in (lake / "staged").iterdir()}
    assert staged == {*manifest.staged, manifest.inputs, manifest.segments, manifest.placements, manifest.runs}
    assert [*(lake / "scratch").iterdir(), *(lake / "pending").iterdir()] == []
