"""The lake from plain DuckDB and from Python."""

import resource
import shutil
import subprocess
import sys
from datetime import date, timedelta
from functools import partial

import duckdb
import pytest

import llmortem
from llmortem.lake.catalog import export_catalog, renew_views
from llmortem.lake.tables import REQUESTS
from tests.lakes import command
from tests.report.lakes import at, make_lake, request

COUNT = "select count(*) from requests"


@pytest.fixture
def lake(tmp_path):
    lake = make_lake(tmp_path / "it's [a] lake", requests=[request(at())])
    export_catalog(lake)
    return lake


def test_a_moved_lake_still_opens(lake, tmp_path):
    moved = lake.root.rename(tmp_path / "moved [2]")
    with llmortem.connect(moved) as connection:
        assert connection.execute(COUNT).fetchall() == [(1,)]
    with duckdb.connect(moved / "catalog.duckdb", read_only=True) as connection:
        assert connection.execute(COUNT).fetchall() == [(1,)]
        assert connection.execute("select counter_delta(3, 9)").fetchall() == [(3,)]
        comment = "select comment from duckdb_columns() where table_name = 'requests' and column_name = 'latency_s'"
        assert connection.execute(comment).fetchall() == [("From start to end.",)]
    with duckdb.connect() as connection:
        connection.execute(f"attach '{moved}/catalog.duckdb' as lake (read_only); use lake")
        connection.execute(f"set variable llmortem_lake = '{moved}'")
        assert connection.execute(COUNT).fetchall() == [(1,)]


def test_analysts_never_block_a_writer_and_keep_their_version_unless_they_follow_the_lake(lake):
    script = (
        "import duckdb, sys; c = duckdb.connect(sys.argv[1], read_only=True)\n"
        "for line in sys.stdin: print(c.execute(line).fetchall(), flush=True)"
    )
    command = [sys.executable, "-c", script, lake.root / "catalog.duckdb"]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as analyst,
        llmortem.connect(lake.root) as snapshot,
        llmortem.connect(lake.root, snapshot=False) as following,
    ):
        for expected in (1, 3):
            print(f"select ({COUNT}), (select count(*) from live('requests'))", file=analyst.stdin, flush=True)
            assert analyst.stdout.readline() == f"[(1, {expected})]\n"
            assert [each.execute(COUNT).fetchall() for each in (snapshot, following)] == [[(1,)], [(expected,)]]
            make_lake(lake.root, requests=[request(at()), request(at()), request(at(days=1))])
            export_catalog(lake)
        renew_views(snapshot, lake)
        assert snapshot.execute(COUNT).fetchall() == [(3,)]
    with duckdb.connect(lake.root / "catalog.duckdb", read_only=True) as connection:
        assert connection.execute(COUNT).fetchall() == [(3,)]


def test_replaced_files_leave_the_disk_after_an_hour(lake, monkeypatch):
    make_lake(lake.root, requests=[request(at()), request(at())])
    for keep_s, versions in ((3600, 2), (-1, 1)):
        monkeypatch.setattr("llmortem.lake.catalog._KEEP_REPLACED_S", keep_s)
        export_catalog(lake)
        assert len(list(lake.root.glob("versions/requests.*"))) == versions


def test_an_unchanged_catalog_is_left_alone(lake):
    before = (lake.root / "catalog.duckdb").stat().st_ino
    export_catalog(lake)
    assert (lake.root / "catalog.duckdb").stat().st_ino == before


def test_a_damaged_table_is_named(lake):
    lake.published(REQUESTS, "2026-12-14").write_text("not Parquet, but long enough to be opened")
    with pytest.raises(llmortem.LlmortemError, match=r"Cannot open a table.*2026-12-14\.parquet"):
        llmortem.connect(lake.root)


def test_a_lake_with_more_files_than_may_be_open_is_read_whole(lake):
    (day,) = lake.files(REQUESTS).values()
    for number in range(300):
        shutil.copy(day, lake.published(REQUESTS, str(date(2020, 1, 1) + timedelta(days=number))))
    limited = partial(resource.setrlimit, resource.RLIMIT_NOFILE, (128, 128))
    counted = command("sql", COUNT, "--lake", lake.root, "--format", "csv", preexec_fn=limited)
    assert counted.stdout.split()[-1:] == ["301"]
