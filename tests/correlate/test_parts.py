"""A busy day is worked on in parts, which must not show in the tables. New data leaves the other parts alone."""

import shutil
from datetime import UTC, datetime, timedelta
from pkgutil import resolve_name

import pytest

from llmortem.correlate import parts
from llmortem.detect import request_findings
from llmortem.lake.store import Lake
from llmortem.lake.tables import REQUESTS
from tests.lakes import analyse, assert_same_contents
from tests.operation.telemetry import changed_files, file_states
from tests.synthetic.scenario import Incident, Scenario
from tests.synthetic.server import Server
from tests.telemetry import Log, exchange, save_scrapes, save_trace

# Both incidents run across noon.
START = datetime(2026, 11, 2, 11, 54, tzinfo=UTC)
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
        (False, 20_000, ["0000-0", "0000-1", "1200-0", "1200-1"]),
        (True, 15_000, ["0000-0", "1130-0", "1200-0", "1230-0"]),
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


def write_hour(folder, hour):
    """From 10:00. A request runs for 20 minutes into the next hour, and no scrape is taken in an hour's last 15."""
    since = hour * HOUR_S
    Log(pid=1).stats(since, since + HOUR_S).save(folder / f"server-{hour}.log")
    save_scrapes(folder / f"scrapes-{hour}.txt", range(since, since + 2700, 60), generation_tokens_total=lambda at: at)
    calls = [
        exchange(since + 600, "!" * 50, "length", id_=f"a-{hour}"),
        exchange(since + 3000, id_=f"b-{hour}", took=1800),
    ]
    save_trace(folder / f"trace-{hour}.jsonl", calls)


def test_hours_in_any_order_give_the_same_tables_and_touch_only_their_neighbours(tmp_path, monkeypatch):
    for hour in range(4):
        write_hour(tmp_path / "in", hour)
    analyse(tmp_path / "whole", tmp_path / "in")
    shutil.rmtree(tmp_path / "in")
    monkeypatch.setattr(parts, "LEAST_COST", 1)
    lake = tmp_path / "lake"
    for hours in ([1], [0, 2]):
        for hour in hours:
            write_hour(tmp_path / "in", hour)
        analyse(lake, tmp_path / "in")
    before, done = file_states(lake / "tables"), []
    write_hour(tmp_path / "in", 3)
    for task in ("correlate.task.CorrelatePart", "detect.stage.Diagnose"):
        monkeypatch.setattr(f"llmortem.{task}.__call__", recorded(task, done))
    analyse(lake, tmp_path / "in")
    assert part_names(lake) == ["0000-0", "1100-0", "1200-0", "1300-0"]
    assert sorted(done) == [12, 12, 13, 13]
    assert [name for name in changed_files(lake / "tables", before) if "T0000" in name or "T1100" in name] == []
    assert_same_contents(lake, tmp_path / "whole")


def recorded(name, hours):
    call = resolve_name(f"llmortem.{name}").__call__

    def noting(task):
        hours.append(getattr(task, "part", task).bounds[0].hour)
        return call(task)

    return noting
