"""Files of a lake that were deleted, emptied or overwritten are noticed, and made again."""

import shutil

import pytest

from llmortem.errors import LlmortemError
from llmortem.lake.opening import open_for_writing
from llmortem.lake.store import Lake
from llmortem.lake.tables import INCIDENTS
from llmortem.upkeep.prune import mark_everything
from tests.align.test_lasting_ids import crashing
from tests.lakes import analyse, assert_same_contents, query
from tests.telemetry import exchange, save_trace

DAY = "2026-05-12"


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound")
    crashing().save(folder / "in/server.log")
    save_trace(folder / "in/trace.jsonl", [exchange(at, "!" * 50, "length") for at in range(20, 60, 10)])
    assert len(analyse(folder / "lake", folder / "in")("from incidents")) == 2
    return folder


@pytest.fixture
def lake(sound, tmp_path):
    return shutil.copytree(sound / "lake", tmp_path / "lake")


def empty(path):
    path.write_bytes(b"")


@pytest.mark.parametrize(("spoil", "state"), [(empty, "damaged"), (lambda path: path.unlink(), "missing")])
def test_a_reader_names_the_file_and_never_says_there_are_no_incidents(lake, spoil, state):
    spoil(lake / f"tables/requests/{DAY}.parquet")
    with pytest.raises(LlmortemError, match=f"requests/{DAY}.parquet is {state}.*llmortem rebuild"):
        query(lake, "from requests")
    spoil(lake / "tables/incidents/all.parquet")
    for _ in ("before a run", "after one that died"):
        with pytest.raises(LlmortemError, match=r"incidents/all\.parquet is"):
            Lake(lake).read(INCIDENTS)
        with open_for_writing(Lake(lake)):
            pass


@pytest.mark.parametrize(
    "patterns",
    [("tables/incidents/*", "tables/load_effects/*", "tables/sources/*"), ("tables/requests/*", "findings/*"),
     ("staged/placements-*", "staged/server_runs-*")],
)  # fmt: skip
def test_the_next_run_mends_it_without_the_raw_files(sound, lake, patterns, caplog):
    first, *others = (path for pattern in patterns for path in lake.glob(pattern))
    first.unlink()
    for path in others:
        empty(path)
    analyse(lake)
    assert "Making that again" in caplog.text
    assert_same_contents(lake, sound / "lake")


def test_damage_inside_a_file_is_named_as_such_and_a_rebuild_mends_it(lake):
    path = lake / "tables/incidents/all.parquet"
    path.write_bytes(bytes(200) + path.read_bytes()[200:])
    with pytest.raises(LlmortemError, match=r"cannot be decoded.*llmortem rebuild"), open_for_writing(Lake(lake)):
        Lake(lake).read(INCIDENTS)
    with open_for_writing(Lake(lake)):
        mark_everything(Lake(lake))
    assert len(analyse(lake)("from incidents")) == 2


def test_a_damaged_staged_file_is_named_and_read_again_from_a_copy(sound, lake, tmp_path, caplog):
    (path,) = lake.glob("staged/requests-*")
    empty(path)
    sql = analyse(lake)
    assert f"{path}. That loses 4 records of {sound}/in/trace.jsonl" in caplog.text
    assert len(sql("from files where reason like '%were lost%'")) == 1
    sql = analyse(lake, shutil.copy(sound / "in/trace.jsonl", tmp_path))
    assert sql("from files where reason like '%were lost%'") == []
    assert Lake(lake).manifest().staged.keys() >= {next(lake.glob("staged/requests-*")).name}
    assert_same_contents(lake, sound / "lake")


@pytest.mark.parametrize("pattern", ["staged/segments-*", "staged/inputs-*"])
def test_a_lost_index_stops_runs_and_not_queries(lake, pattern):
    for path in lake.glob(pattern):
        empty(path)
    with pytest.raises(LlmortemError, match="can no longer grow"):
        analyse(lake)
    assert len(query(lake, "from incidents")) == 2


def test_the_manifest_does_not_list_the_inputs(lake):
    assert "trace.jsonl" not in (lake / "manifest.json").read_text()
    assert len(Lake(lake).manifest().files) == 2
