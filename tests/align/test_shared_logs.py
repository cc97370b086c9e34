"""Servers that wrote one log, with no prefix, get the verdicts that they would get from a log each."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from llmortem.lake.tables import SOURCES
from llmortem.settings import Settings
from tests.align.placing import ends, placed, write
from tests.lakes import analyse
from tests.telemetry import START, Log

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
STOP = "Shutting down FastAPI HTTP server."
DIED = "Engine core proc EngineCore_DP0 died unexpectedly, shutting down client."


def pod(start, until, *, pid=1, generated=100, **args):
    return Log(pid=pid, is_stamped=False).launch(start, **args).stats(start + 10, until, generated=generated)


def failed(start, pid=1):
    log = Log(pid=pid, is_stamped=False).launch(start, comes_up=False)
    return log.traceback(start + 25, "EngineCore failed to start.", OOM)


def mixed(*logs):
    lines = sorted((line for log in logs for line in log.lines), key=lambda line: line[0])
    return "".join(f"{line}\n" for _, line in lines)


SHARED_LOGS = {
    "a crash beside a healthy pod": ([pod(0, 600), pod(3, 300).crash(300, OOM)], [[None], ["crash"]]),
    "the first pod crashes": ([pod(0, 300).crash(300, OOM), pod(3, 600)], [["crash"], [None]]),
    "even turns": ([pod(0, 300).say(300, STOP), pod(5, 340, generated=300).crash(340, OOM)], [["shutdown"], ["crash"]]),
    "the same seconds": ([pod(0, 600), pod(0, 340, generated=300).crash(340, OOM)], [[None], ["crash"]]),
    "two crashes at once": ([pod(0, 300).crash(300, OOM), pod(3, 300).crash(303, OOM)], [["crash"], ["crash"]]),
    "two stops": ([pod(0, 300).say(300, STOP), pod(3, 304).say(304, STOP).say(315, DIED, "ERROR")], [["shutdown"]] * 2),
    "a rolling update": ([pod(0, 315).say(315, STOP), pod(295, 600)], [["shutdown"], [None]]),
    "an old pod drains": ([pod(0, 400).say(315, STOP), pod(295, 600)], [["shutdown"], [None]]),
    "a restart, and then a drain": ([pod(0, 100), pod(200, 400).say(315, STOP)], [["unknown", "shutdown"]]),
    "one restarts": ([pod(0, 900), pod(3, 300).crash(300, OOM).launch(350).stats(366, 900)], [[None], ["crash", None]]),
    "a crash loop": ([pod(0, 600), failed(103), failed(203)], [[None], ["startup_failure"] * 2]),
    "one start of two fails": ([pod(0, 0), failed(2)], [[None], ["startup_failure"]]),
    "idle, under two pids": ([pod(0, 0, pid=7).say(200, STOP), pod(100, 0, pid=9)], [["shutdown"], [None]]),
    "a crash while the other idles": (
        [pod(0, 0).stats(500, 600), pod(103, 300).crash(300, OOM)], [[None], ["crash"]]
    ),
    "three pods": ([pod(0, 600), pod(3, 300).crash(300, OOM), pod(6, 600)], [[None], ["crash"], [None]]),
    "one server every 5 s": ([pod(0, 300, generated=lambda at: at).stats(15, 300, generated=lambda at: at)], [[None]]),
    "each line twice": ([pod(0, 300), pod(0, 300)], [[None]]),
    "a kill and a restart": ([pod(0, 300), pod(300, 600)], [["unknown", None]]),
}  # fmt: skip


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    for number, (logs, _) in enumerate(SHARED_LOGS.values()):
        write(folder / f"in/{number}/all.log", mixed(*logs).replace("org/model", f"org/model{number}"))
    lake = placed(folder)
    runs = ends(lake)
    return [(path, runs[server]) for path, server in lake.read(SOURCES)["path", "server"].drop_nulls().unique().rows()]


@pytest.mark.parametrize(("number", "case"), list(enumerate(SHARED_LOGS)), ids=SHARED_LOGS)
def test_each_server_has_its_own_runs(servers, number, case):
    found = [runs for path, runs in servers if path.endswith(f"/{number}/all.log")]
    assert sorted(found, key=str) == sorted(SHARED_LOGS[case][1], key=str)


def test_two_pods_stay_two_when_the_clocks_go_back(tmp_path):
    start, zone = datetime(2025, 10, 26, 0, 55, tzinfo=UTC), "Europe/Berlin"
    pods = [
        Log(start, pid=1, is_stamped=False, zone=ZoneInfo(zone)).launch(at).stats(at + 10, 600, generated=100 + 99 * at)
        for at in (0, 3)
    ]
    write(tmp_path / "in/all.log", mixed(*pods))
    sql = analyse(tmp_path / "lake", tmp_path / "in", settings=Settings(timezone=zone))
    assert sql("select count(*) from engine_stats group by server") == [(59,), (59,)]


def test_gauges_that_bear_no_mark_give_no_verdict(tmp_path):
    log = Log(is_stamped=False)
    lines = [(at, "server_args=ServerArgs(model_path='org/model')") for at in (0, 3)]
    lines += [(at, "The server is fired up and ready to roll!") for at in (20, 24)]
    for at in range(30, 400):
        load = f"#running-req: 8, token usage: {0.99 if at % 2 else 0.1}, #queue-req: {0 if at % 2 else 30}"
        lines.append((at, f"Decode batch, {load}, gen throughput (token/s): 400"))
    for at, text in lines:
        log.bare(at, f"[{START + timedelta(seconds=at):%F %T}] {text}")
    sql = analyse(tmp_path / "lake", log.save(tmp_path / "in/all.log"))
    assert sql("select count(distinct server) from server_runs") == [(2,)]
    assert sql("select * from engine_stats") == sql("select * from incidents") == []


def test_each_pod_keeps_its_settings_gauges_and_faults_as_the_log_grows(tmp_path):
    capped = pod(0, 300, max_num_seqs=8).stats(300, 700, running=8, waiting=30)
    crashed = pod(3, 500, generated=400, max_num_seqs=64).crash(500, OOM)
    for at in range(20, 700, 2):
        capped.access(at, 400 if 100 < at < 160 else 200)
    text = mixed(capped, crashed)
    # The reader leaves the last lines for later, and the first cut makes those begin just after the crash.
    lines = text.splitlines(keepends=True)
    crash_line = next(number for number, line in enumerate(lines) if "EngineDeadError" in line)
    for length in (crash_line + 66, len(lines)):
        write(tmp_path / "in/all.log", "".join(lines[:length]))
        sql = analyse(tmp_path / "lake", tmp_path / "in")
    assert sql("select server, max_num_seqs, end_reason from server_runs order by 1") == [
        ("all", 8, None),
        ("server-2", 64, "crash"),
    ]
    assert sql("select server, deployment, cause from incidents order by cause") == [
        ("all", "model", "concurrency_cap"),
        ("server-2", "model", "gpu_oom"),
        ("all/shared-lines", "all/shared-lines", "invalid_request"),
    ]
    assert sql("select server from sources where warning like 'Several servers wrote it%'") == [("all/shared-lines",)]
    assert sql("select * from rollouts") == sql("select * from outcomes where outcome = 'unexplained'") == []
