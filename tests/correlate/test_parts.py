"""A busy day is worked on in parts, which must not show in the tables."""

from datetime import UTC, datetime, timedelta

import pytest

from llmortem.correlate import parts, stage
from llmortem.detect import request_findings
from llmortem.lake import days
from tests.lakes import analyse, assert_same_contents
from tests.synthetic.scenario import Incident, Scenario
from tests.synthetic.server import Server

# Noon is where a day is cut in two, four or six.
START = datetime(2026, 11, 2, 11, 54, tzinfo=UTC)


def write_fleet(folder, *, shares_a_trace):
    for name, cause in (("chat-0", "kv_cache_exhaustion"), ("chat-1", "max_tokens_truncation")):
        planted = [Incident(cause, START + timedelta(minutes=5))]
        Server(Scenario(START, planted, name=name, requests_per_s=1)).write(folder, timedelta(minutes=12))
    for trace in sorted(folder.glob("*/requests*")) if shares_a_trace else []:
        with (folder / "requests.jsonl").open("a") as shared:
            shared.write(trace.read_text())
        trace.unlink()
    return folder


@pytest.mark.parametrize(("shares_a_trace", "size"), [(False, 1500), (True, 500)], ids=["by server", "by time"])
def test_parts_give_the_same_tables_as_the_whole(tmp_path, monkeypatch, shares_a_trace, size):
    folder = write_fleet(tmp_path / "in", shares_a_trace=shares_a_trace)
    assert len(analyse(tmp_path / "whole", folder)("from incidents")) == 2
    made = []
    monkeypatch.setattr(parts, "PART_REQUESTS", size)
    monkeypatch.setattr(request_findings, "_BATCH_ROWS", 400)
    monkeypatch.setattr(stage, "cut", lambda day: made.extend(parts.cut(day)) or made)
    analyse(tmp_path / "parts", folder)
    assert len(made) > 1
    assert (len({part.bounds for part in made}) > 1) == shares_a_trace
    assert_same_contents(tmp_path / "parts", tmp_path / "whole")


def test_a_step_that_outgrows_its_memory_is_given_more(tmp_path, monkeypatch):
    monkeypatch.setattr(days, "_MEMORY", "4MB")
    assert len(analyse(tmp_path / "lake", write_fleet(tmp_path / "in", shares_a_trace=False))("from incidents")) == 2
