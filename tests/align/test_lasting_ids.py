"""A server keeps its name, and an id that was shown keeps leading to its incident."""

from datetime import timedelta
from zoneinfo import ZoneInfo

from typer.testing import CliRunner

from llmortem.cli.app import app
from llmortem.lake.announcements import Ledger
from llmortem.lake.notes import load_notes
from llmortem.lake.store import Lake
from llmortem.settings import Settings
from tests.lakes import analyse
from tests.telemetry import START, Log, exchange, save_trace

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
INCIDENTS = "select incident_id, server, cause from incidents order by started_at"
REPLACED = "select incident_id, replaced_by from replaced_incidents"


def crashing(exception=OOM, **options):
    def running(at):
        return at // 60 + 1

    log = Log(**options).launch().stats(10, 300, running=running, generated=lambda at: 40 * running(at))
    return log.crash(300, exception)


def announced(lake):
    ledger = Ledger(Lake(lake), "test")
    ledger.record(ledger.due())
    return ledger


def test_a_server_keeps_its_name_when_an_older_namesake_arrives(tmp_path):
    (first,) = analyse(tmp_path / "lake", crashing().save(tmp_path / "a/input/server.log"))(INCIDENTS)
    sql = analyse(tmp_path / "lake", crashing(start=START - timedelta(days=9)).save(tmp_path / "b/input/server.log"))
    assert [row[1] for row in sql(INCIDENTS)] == ["model#2", "model"]
    assert (sql(INCIDENTS)[1], sql(REPLACED)) == (first, [])


def test_a_server_keeps_its_name_when_a_neighbour_arrives(tmp_path):
    (first,) = analyse(tmp_path / "lake", crashing().save(tmp_path / "in/blue.log").parent)(INCIDENTS)
    Log().launch().stats(10, 300, running=30).save(tmp_path / "in/green.log")
    sql = analyse(tmp_path / "lake", tmp_path / "in")
    assert sql(INCIDENTS) == [first]
    assert sql("select server from server_runs order by 1") == [("green",), ("model",)]


def test_an_id_follows_its_incident_through_renames_and_back(tmp_path):
    lake, log = tmp_path / "lake", crashing().save(tmp_path / "in/server.log")
    ((first, _, _),) = analyse(lake, log)(INCIDENTS)
    ledger = announced(lake)
    (lake / "notes.toml").write_text(f'[[incident]]\nid = "{first}"\nticket = "OPS-1"\n')
    shown = [first]
    for name in ("east", "west", None):
        sql = analyse(lake, log, settings=Settings(servers=[{"name": name, "match": ["*.log"]}] if name else []))
        ((id_, server, _),) = sql(INCIDENTS)
        assert server == (name or "model")
        assert set(sql(REPLACED)) == {(old, id_) for old in shown if old != id_}
        assert load_notes(Lake(lake)).for_incident(id_, id_).ticket == "OPS-1"
        assert ledger.due() == []
        shown.append(id_)
    assert shown[-1] == first


def test_an_id_follows_a_corrected_cause(tmp_path):
    lake, log = (
        tmp_path / "lake",
        crashing("FrobnicationError: the widget is sideways").save(tmp_path / "in/server.log"),
    )
    ((first, _, cause),) = analyse(lake, log)(INCIDENTS)
    ledger = announced(lake)
    sql = analyse(lake, log, settings=Settings(signatures=[{"pattern": "sideways", "cause": "gpu_hardware_fault"}]))
    assert sql(REPLACED) == [(first, sql(INCIDENTS)[0][0])]
    told = CliRunner().invoke(app, ["explain", first[:6], "--lake", str(lake)], catch_exceptions=False).stdout
    assert told.startswith(f"{first} was {cause} on model. It has been replaced by {sql(INCIDENTS)[0][0]}.")
    assert "gpu_hardware_fault" in told
    assert [(s.news, s.said.cause, s.incident["cause"]) for s in ledger.standings()] == [
        ("changed", cause, "gpu_hardware_fault")
    ]


def test_an_id_follows_a_corrected_zone(tmp_path):
    lake, log = tmp_path / "lake", crashing(is_stamped=False, zone=ZoneInfo("Asia/Tokyo")).save(tmp_path / "in/a.log")
    ((first, _, _),) = analyse(lake, log)(INCIDENTS)
    ledger = announced(lake)
    sql = analyse(lake, log, settings=Settings(timezone="Asia/Tokyo"))
    assert (sql(REPLACED), ledger.due()) == ([(first, sql(INCIDENTS)[0][0])], [])


def test_late_requests_that_join_two_incidents_leave_both_ids_working(tmp_path):
    def save(name, *times):
        return save_trace(tmp_path / "in" / name, [exchange(at, "!" * 50, "length") for at in times]).parent

    hours = 3600
    early, late = analyse(tmp_path / "lake", save("a.jsonl", 0, 10, 8 * hours, 8 * hours + 10))(INCIDENTS)
    ledger = announced(tmp_path / "lake")
    sql = analyse(tmp_path / "lake", save("b.jsonl", 4 * hours))
    assert (sql(INCIDENTS), sql(REPLACED)) == ([early], [(late[0], early[0])])
    assert [(s.news, s.said.affected_requests) for s in ledger.standings()] == [("grown", 4)]
