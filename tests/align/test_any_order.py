"""However the data arrives, the tables end up as after one run over all of it."""

import gzip
import json
import os
import random
from datetime import UTC, datetime, timedelta

import pytest

from tests.lakes import analyse, assert_same_contents
from tests.synthetic.scenario import Incident, Scenario
from tests.synthetic.server import Server
from tests.telemetry import exchange, save_trace

START = datetime(2026, 11, 2, 23, 52, tzinfo=UTC)
RUNS = 5


def add_stray_times(folder):
    strays = {
        "server-2026-11-02.log": "INFO 01-01 00:00:07 [core.py:1] The clock is not set yet.\n",
        "requests-2026-11-02.jsonl": json.dumps(exchange(0, start=datetime(2099, 1, 1, tzinfo=UTC))) + "\n",
    }
    for name, stray in strays.items():
        path = folder / name
        lines, modified = path.read_text().splitlines(keepends=True), path.stat().st_mtime
        path.write_text("".join([*lines[:100], stray, *lines[100:]]))
        os.utime(path, (modified, modified))


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """Two replicas, one with its log in another zone, through midnight and through a crash.

    One has stray times, and two load tests beside them both number their requests from 0.
    """
    folder = tmp_path_factory.mktemp("whole")
    plans = {
        "chat-0": ("America/New_York", [("kv_cache_exhaustion", 7), ("max_tokens_truncation", 12)]),
        "chat-1": ("UTC", [("numerical_corruption", 3), ("gpu_oom", 7.5)]),
    }
    for name, (zone, planted) in plans.items():
        incidents = [Incident(cause, START + timedelta(minutes=minutes)) for cause, minutes in planted]
        Server(Scenario(START, incidents, name=name, log_zone=zone, requests_per_s=0.5)).write(
            folder / "in", timedelta(minutes=16)
        )
    add_stray_times(folder / "in/chat-1")
    for name, content in (("a", "Paris."), ("b", "!" * 50)):
        load_test = [
            exchange(10 * n, content, id_=f"req-{n}", start=START, model=f"org/{name}", url=f"http://{name}/v1/x")
            for n in range(10)
        ]
        save_trace(folder / f"in/load-{name}/requests.jsonl", load_test)
    sql = analyse(folder / "lake", folder / "in")
    assert len(sql("from incidents")) == 5
    assert len(sql("from rejects where reason like '%set aside'")) == 2
    assert len(sql("from requests where request_id like 'req-%'")) == 20
    return folder


@pytest.mark.parametrize("seed", range(4))
def test_pieces_in_any_order_give_the_same_tables(tmp_path, whole, seed):
    chance = random.Random(seed)
    files = sorted(path for path in (whole / "in").rglob("*") if path.is_file())
    # Each file appears at some run, grows by cuts at any byte, and may be compressed once it is whole.
    growth = {}
    for path in files:
        first, last = sorted(chance.randrange(RUNS) for _ in range(2))
        sizes = sorted(chance.randrange(path.stat().st_size) for _ in range(last - first))
        growth[path] = dict(zip(range(first, last + 1), [*sizes, path.stat().st_size], strict=True))
    for run in range(RUNS):
        for path, sizes in growth.items():
            target = tmp_path / path.relative_to(whole)
            target.parent.mkdir(parents=True, exist_ok=True)
            if run in sizes:
                with target.open("ab") as file:
                    file.write(path.read_bytes()[file.tell() : sizes[run]])
                os.utime(target, (path.stat().st_mtime,) * 2)
            elif run > max(sizes) and target.exists() and chance.random() < 0.3:
                target.with_name(f"{target.name}.gz").write_bytes(gzip.compress(target.read_bytes(), 1))
                target.unlink()
        analyse(tmp_path / "lake", tmp_path / "in")
    assert_same_contents(tmp_path / "lake", whole / "lake")
