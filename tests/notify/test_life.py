"""A fault is announced, acknowledged, recurs, is fixed by a rollout, and is confirmed gone."""

import json
import re
import tomllib
from datetime import UTC, datetime, timedelta

import pytest
from typer.testing import CliRunner

from llmortem.cli.app import app
from llmortem.errors import LlmortemError
from llmortem.lake.note_writing import write_note
from llmortem.lake.notes import noted_incidents
from tests.lakes import analyse, query
from tests.notify.listeners import StatedLake, incident, minute
from tests.telemetry import Log

HOUR = 3600
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
SETTINGS = """
lake = "lake"
textfile = "llmortem.prom"
sources = [{path = "in", quiet_after_hours = 1e6}]
notify = [{url_env = "HOOK"}]
"""


def llmortem(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


def test_from_the_page_to_the_closed_ticket(tmp_path, monkeypatch, hook):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "llmortem.toml").write_text(SETTINGS)
    log = Log(datetime.now(UTC).replace(microsecond=0) - timedelta(hours=16))

    def batch():
        log.save(tmp_path / "in/chat/server.log")
        llmortem("run")
        return "\n".join(f"{message['title']}\n{message['message']}" for message in hook.take())

    def serve(since, until, **flags):
        return log.launch(round(since * HOUR), **flags).stats(round(since * HOUR) + 10, round(until * HOUR))

    serve(0, 1, max_num_seqs=64).crash(HOUR, OOM)
    id_ = re.search(r"^gpu_oom \(confirmed\).*llmortem explain (\w+)", batch(), re.DOTALL)[1]

    (tmp_path / "lake/notes.toml").write_text("# Ask the platform team first.\n")
    assert "night-shift" in llmortem("note", id_[:5], "--status", "acknowledged", "--owner", "night-shift")
    assert "open, acknowledged, night-shift" in llmortem("incidents", "--open")
    assert query("lake", "select status, owner from incidents") == [("acknowledged", "night-shift")]
    assert (tmp_path / "lake/notes.toml").read_text().startswith("# Ask the platform team first.\n")

    serve(1.1, 2, max_num_seqs=64).crash(2 * HOUR, OOM)
    serve(2.1, 3, max_num_seqs=48).crash(3 * HOUR, OOM)
    told = batch()
    assert told.startswith("Worse: gpu_oom")
    assert re.search(r"The third time on \S+\. Changed in between: max_num_seqs 64 → 48\.", told)
    assert "It came back: gpu_oom was seen again" in told
    assert re.search(
        r'open_incidents\{cause="gpu_oom".*status="acknowledged"\} 1', (tmp_path / "llmortem.prom").read_text()
    )

    serve(3.1, 4, max_num_seqs=16)
    batch()
    last = json.loads(llmortem("incidents", "--format", "json"))[-1]
    assert (last["is_open"], last["nth"]) == (False, 3)
    assert "Too early to tell: no gpu_oom in 5" in llmortem("explain", last["incident_id"])

    log.stats(4 * HOUR, 12 * HOUR)
    told = batch()
    assert re.match(r"The rollout of \S+ has stopped gpu_oom\.", told)
    assert re.search(
        r"It has held: no gpu_oom in 8 h 5\d min of .*\(max_num_seqs 48 → 16\)\. At its earlier rate .* about 8 times",
        told,
    )
    assert (batch(), llmortem("incidents", "--open")) == ("", "")


def test_time_without_traffic_proves_no_fix(tmp_path):
    log = Log().launch(max_num_seqs=64).stats(10, 600).crash(600, OOM).launch(700, max_num_seqs=16)
    log.stats(710, 900).stats(900, 9 * HOUR, running=0, generated=0, prompt=0).save(tmp_path / "server.log")
    assert analyse(tmp_path / "lake", tmp_path / "server.log")("select outcome from fixes") == [("too_early",)]


def test_a_fixed_incident_opens_again_at_a_later_sign(tmp_path):
    lake = StatedLake(tmp_path).state(incident("a"))
    write_note(lake.lake, ["a"], {"status": "fixed", "last_sign": minute(10)})
    assert [row["status"] for row in noted_incidents(lake.lake)] == ["fixed"]
    assert [row["status"] for row in noted_incidents(lake.state(incident("a", until=11)).lake)] == [None]


def test_a_note_stays_text_and_replaces_only_what_is_given(tmp_path):
    lake, text = StatedLake(tmp_path).state(incident("a")).lake, "it's \"odd\"\n'); drop view incidents; --"
    (tmp_path / "notes.toml").write_bytes(b'\xef\xbb\xbf[[incident]]\r\nid = "a"\r\nticket = "OPS-1"  # urgent\r\n')
    write_note(lake, ["a"], {"note": text, "cause": "gpu_oom"})
    written = (tmp_path / "notes.toml").read_text()
    assert (len(tomllib.loads(written)["incident"]), "# urgent" in written) == (1, True)
    columns = "note, ticket, cause, diagnosed_cause"
    assert query(tmp_path, f"select {columns} from incidents") == [(text, "OPS-1", "gpu_oom", "kv_cache_exhaustion")]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["abc"], "Give at least one of"),
        (["abc", "--cause", "gpu_om"], "Did you mean gpu_oom"),
        (["abd", "--owner", "x"], "no incident 'abd'"),
    ],
)
def test_a_bad_note_is_refused(tmp_path, arguments, message):
    StatedLake(tmp_path).state(incident("abc"))
    with pytest.raises(LlmortemError, match=message):
        llmortem("note", *arguments, "--lake", str(tmp_path))
    assert not (tmp_path / "notes.toml").exists()
