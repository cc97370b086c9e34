"""A Loki source, against the stand-in of `loki.py`."""

import json
import random
from datetime import UTC, datetime
from types import SimpleNamespace

import polars as pl
import pytest
import requests

from llmortem.batch import open_batch
from llmortem.ingest import fetch, loki_pages, query_api
from llmortem.ingest import loki as loki_source
from llmortem.ingest.loki_pages import NS, Pager
from llmortem.lake.store import Lake
from llmortem.settings import InputPath, Loki, Settings
from tests.lakes import analyse
from tests.operation.loki import RefusedError, serving_loki
from tests.telemetry import START, Log, exchange, save_trace

T0 = START.timestamp()
POD = "chat-6f7d9c5b8-x2k4p"
LABELS = {"namespace": "llm", "pod": POD, "container": "vllm"}
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
MESSAGES = "select message from log_events order by logged_at, line"


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = SimpleNamespace(now=T0 + 3600)
    monkeypatch.setattr(fetch, "time", SimpleNamespace(time=lambda: clock.now))
    monkeypatch.setattr(query_api, "BACKOFF_S", 0)
    return clock


@pytest.fixture
def loki():
    with serving_loki() as loki:
        yield loki


def push(loki, log, **labels):
    """A runtime stamps each line of a message a moment after the one before."""
    lines = sorted(log.lines, key=lambda line: line[0])
    loki.push(LABELS | labels, [(T0 + at + n / 1e5, text) for n, (at, text) in enumerate(lines)])


def log():
    return Log(is_stamped=False)


def say(loki, *times):
    loki.push(LABELS, [(T0 + at, log().say(at, f"Line {at}").lines[0][1]) for at in times])


def settings(loki, **keys):
    return Settings(loki=[{"url": loki.url, "backfill_hours": 2} | keys])


def problems(lake, settings, since=None):
    with open_batch(Lake(lake), settings, []) as batch:
        batch.since = since and datetime.fromtimestamp(since, UTC)
        return batch.ingest().problems


def lines(ask):
    return [int(message.removeprefix("Line ")) for (message,) in ask(MESSAGES)]


@pytest.mark.parametrize("seed", range(4))
def test_paging_neither_loses_nor_doubles_lines_with_equal_timestamps(seed, monkeypatch):
    """The server allows a quarter of the page first asked for. Up to 19 lines share an instant, some of them equal."""
    monkeypatch.setattr(loki_pages, "PAGE_ENTRIES", 40)
    chance = random.Random(seed)
    with serving_loki(max_entries=10, max_hours=0.1) as loki:
        for at in sorted(chance.sample(range(1200), 25)):
            count = chance.choice([1, 2, 5, 9, 10, 11, 19])
            for n in range(count):
                text = f"{at} {n if count >= 10 else chance.randrange(3)}"
                loki.push(LABELS | {"pod": chance.choice("ab")}, [(T0 + at, text)], level=chance.choice("xy"))
        pager = Pager(query_api.QueryApi(Loki(url=loki.url)), window_minutes=30)
        got = [entry for page in pager.pages('{container="vllm"}', int(T0) * NS, int(T0 + 1200) * NS) for entry in page]
    for pod in "ab":
        expected = [text for _, labels, text, _ in loki.entries if labels["pod"] == pod]
        assert [entry.text for entry in got if ("pod", pod) in entry.labels] == expected
    assert pager.crowded_instants == []


def test_of_many_lines_at_one_instant_only_equal_ones_can_be_lost(loki, tmp_path, monkeypatch):
    monkeypatch.setattr(loki_pages, "PAGE_ENTRIES", 10)
    loki.push(LABELS, [(T0 + 5, f"INFO 05-12 10:00:05 [a.py:1] Line {n}") for n in range(75)])
    loki.push(LABELS, [(T0 + 9, "INFO 05-12 10:00:09 [a.py:1] Line 99")] * 25)
    ask = analyse(tmp_path, settings=settings(loki))
    assert sorted(set(lines(ask))) == [*range(75), 99]
    assert len([line for line in lines(ask) if line != 99]) == 75
    ((reason,),) = ask("select reason from rejects")
    assert reason.startswith("lines of 2026-05-12 10:00:09 UTC may be missing")


def test_a_query_too_large_for_one_querier_is_shortened(loki, tmp_path, monkeypatch):
    def answer(parameters, headers):
        if int(parameters["end"]) - int(parameters["start"]) > 60 * NS:
            raise RefusedError(400, "query too large to execute on a single querier: (query: 200 GiB, limit: 150 GiB)")
        return served(parameters, headers)

    served = loki.answer
    monkeypatch.setattr(loki, "answer", answer)
    say(loki, 3100, 3500)
    chosen = settings(loki, selector='{container="vllm"}', backfill_hours=0.2)
    assert lines(analyse(tmp_path, settings=chosen)) == [3100, 3500]


def test_every_kind_of_engine_container_is_found_in_every_batch(loki, clock, tmp_path):
    push(loki, log().launch().stats(10, 100), app="vllm")
    push(loki, log().say(50, "Routing"), pod="vllm-router-0", container="router-container", app="vllm-router")
    push(loki, log().say(50, "Step 1 of a workflow"), pod="argo-0", container="main")
    assert problems(tmp_path, settings(loki)) == []
    clock.now += 900
    for container in ("modelserver", "main"):
        push(loki, log().launch().crash(4000, OOM), pod=f"{container}-0", container=container)
    ask = analyse(tmp_path, settings=settings(loki))
    assert ask("select server, cause from incidents order by 1") == [
        ("main-0", "gpu_oom"),
        ("modelserver-0", "gpu_oom"),
    ]
    assert ask("select count(distinct server), count(*) filter (kind = 'stats') from log_events") == [(3, 9)]


def test_a_late_line_is_read_by_the_next_batch_and_none_twice(loki, clock, tmp_path):
    say(loki, 100, 3000, 3300, 3590)
    assert lines(analyse(tmp_path, settings=settings(loki))) == [100, 3000, 3300, 3590]
    say(loki, 3100, 3700)
    clock.now += 900
    ask = analyse(tmp_path, settings=settings(loki))
    assert lines(ask) == [100, 3000, 3100, 3300, 3590, 3700]
    assert ask("select list(line order by logged_at), any_value(path) from log_events") == [
        ([1, 2, 3, 4, 5, 6], f"{loki.url}/loki")
    ]
    assert ask("select records from files") == [(6,)]


def test_lines_that_a_collector_held_back_for_hours_are_read_once(loki, clock, tmp_path):
    say(loki, 100, 900)
    analyse(tmp_path, settings=settings(loki))
    say(loki, 1500, 2500, 3500)
    loki.push(LABELS | {"pod": "chat-new"}, [(T0 + 2000, log().say(2000, "Line 2000").lines[0][1])])
    for _ in range(2):
        clock.now += 3600
        assert lines(analyse(tmp_path, settings=settings(loki))) == [100, 900, 1500, 2000, 2500, 3500]


def test_a_query_for_late_lines_that_is_too_long_holds_nothing_up(loki, clock, tmp_path, monkeypatch):
    """nginx, which often stands before Loki, takes 8 KB."""
    send = requests.Session.send

    def through_nginx(session, request, **options):
        response = send(session, request, **options)
        response.status_code = 414 if len(request.url) > 8192 else response.status_code
        return response

    monkeypatch.setattr(requests.Session, "send", through_nginx)
    for number in range(130):
        loki.push(LABELS | {"pod": f"llama-70b-instruct-vllm-6f7d9c5b8-{number:05}"}, [(T0 + 50, "Up")])
    say(loki, 100)
    chosen = settings(loki, selector='{container="vllm"}', events_selector="")
    assert problems(tmp_path, chosen) == []
    say(loki, 1500, 4000)
    clock.now += 3600
    assert problems(tmp_path, chosen) == []
    (source,) = Lake(tmp_path).manifest().sources.values()
    assert source.records == 133
    assert any("HTTP 414" in note for note in source.notes)


def test_an_outage_loses_nothing(loki, clock, tmp_path):
    say(loki, 100, 3300, 3700, 7000)
    chosen = settings(loki, selector='{container="vllm"}', events_selector="")
    assert problems(tmp_path, chosen) == []
    clock.now += 3600
    loki.failing = range(len(loki.queries), 999)
    assert "HTTP 503 (no healthy upstream)" in problems(tmp_path, chosen)[0]
    assert lines(analyse(tmp_path, settings=chosen)) == [100, 3300]
    loki.failing = range(len(loki.queries) + 2, 999)
    assert problems(tmp_path, chosen)
    loki.failing = ()
    assert lines(analyse(tmp_path, settings=chosen)) == [100, 3300, 3700, 7000]


def test_an_interrupted_fetch_keeps_the_files_that_were_read(loki, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    path = log().launch().save(tmp_path / "server.log")
    monkeypatch.setattr(loki_source.LokiFetcher, "fetch", interrupt)
    with pytest.raises(KeyboardInterrupt):
        problems(tmp_path / "lake", Settings(sources=[{"path": str(path)}], loki=[{"url": loki.url}]))
    assert list(Lake(tmp_path / "lake").manifest().files) == [str(path)]


def test_a_prompt_and_a_key_stay_out_of_the_lake(loki, tmp_path):
    received = "Received request chatcmpl-1: prompt: 'my dear diary', params: SamplingParams(n=1, max_tokens=9)"
    push(loki, log().launch(api_key=["hunter2-hunter2"]).say(20, received).say(3500, received))
    assert problems(tmp_path, settings(loki)) == []
    staged = "".join(str(pl.read_parquet(path).rows()) for path in tmp_path.glob("staged/*.parquet"))
    kept = staged + str(Lake(tmp_path).manifest().sources)
    assert ["chatcmpl-1" in kept, "diary" in kept, "hunter2" in kept] == [True, False, False]


def test_a_traceback_across_the_edge_of_a_fetch_is_one_record(loki, tmp_path, monkeypatch):
    monkeypatch.setattr(loki_pages, "PAGE_ENTRIES", 100)
    monkeypatch.setattr(loki_source, "CHUNK_ENTRIES", 100)
    push(loki, log().launch().stats(10, 2990))
    crash = [text for _, text in log().crash(2999, OOM).lines]
    # Lines from second 3,000 on are within the lag, and so are staged apart.
    loki.push(LABELS, [(T0 + 2999.8 + n / 10, text) for n, text in enumerate(crash)])
    ask = analyse(tmp_path, settings=settings(loki))
    assert ask("select count(*), count(distinct line) from log_events where kind = 'stats'") == [(298, 298)]
    assert ask(f"select message like 'EngineCore encountered%' from log_events where message like '%{OOM}'") == [
        (True,)
    ]
    assert ask("select server, deployment, cause from incidents") == [(POD, "chat", "gpu_oom")]


def test_labels_give_the_pod_and_the_deployment(tmp_path):
    with serving_loki(tenant="team-a") as loki:
        for pod in ("heron-a", "heron-b"):
            lines = [(T0 + at, text) for at, text in log().launch().stats(10, 100).lines]
            loki.push({"container": "vllm", "app": "heron"}, lines, pod=pod)
        assert "Set `tenant`" in problems(tmp_path / "refused", settings(loki))[0]
        ask = analyse(tmp_path / "lake", settings=settings(loki, tenant="team-a", deployment_label="app"))
    assert ask("select server, deployment from server_runs order by 1") == [("heron-a", "heron"), ("heron-b", "heron")]


def test_a_sidecars_recordings_join_the_pod_that_their_folder_names(loki, tmp_path):
    pods = [POD, POD.replace("x2k4p", "m9q7z")]
    for pod in pods:
        push(loki, log().launch().stats(10, 100), pod=pod)
        save_trace(tmp_path / "recordings" / pod / "requests.jsonl", [exchange(20)])
    both = settings(loki).model_copy(update={"sources": [InputPath(path=str(tmp_path / "recordings"))]})
    assert {server for (server,) in analyse(tmp_path / "lake", settings=both)("select server from requests")} == set(
        pods
    )


def test_without_a_selector_pods_are_found_by_what_they_log(loki, tmp_path):
    push(loki, log().say(3000, "Serving the shop"), pod="shop-0", container="web")
    assert "Set `selector`" in problems(tmp_path, settings(loki))[0]
    push(loki, log().launch().stats(3000, 3100), container="server")
    assert analyse(tmp_path, settings=settings(loki))("select distinct server from log_events") == [(POD,)]


def test_an_earlier_since_fetches_only_what_the_lake_lacks(loki, tmp_path):
    say(loki, 100, 1000, 2000, 3500)
    assert problems(tmp_path, settings(loki), since=T0 + 1500) == []
    assert lines(analyse(tmp_path, settings=Settings())) == [2000, 3500]
    assert problems(tmp_path, settings(loki), since=T0 + 500) == []
    assert lines(analyse(tmp_path, settings=Settings())) == [1000, 2000, 3500]


def test_events_about_the_servers_pods_are_evidence(loki, tmp_path):
    push(loki, log().launch().stats(10, 600))
    evicted = "The node was low on resource: memory."
    logfmt = 'name={} kind=Pod objectAPIversion=v1 reason=Evicted type=Warning count=1 msg="{}" '
    event = {
        "involvedObject": {"kind": "Pod", "name": POD},
        "type": "Warning",
        "reason": "BackOff",
        "message": "Back-off",
    }
    stored = [
        logfmt.format(POD, evicted),
        logfmt.format("shop-0", "Another program's."),
        json.dumps(
            {"kind": "Pod", "name": POD, "type": "Normal", "reason": "Killing", "msg": "Stopping container vllm"}
        ),
        json.dumps(event),
        '{"cut short',
    ]
    loki.push({"job": "loki.source.kubernetes_events"}, [(T0 + 601 + n, text) for n, text in enumerate(stored)])
    ask = analyse(tmp_path, settings=settings(loki))
    assert ask("select server, message from log_events where kind = 'host' order by logged_at") == [
        (POD, f"Warning Evicted: {evicted}"),
        (POD, "Normal Killing: Stopping container vllm"),
        (POD, "Warning BackOff: Back-off"),
    ]
    assert ask(f"select count(*) > 0 from evidence where statement like '%{evicted[:-1]}%'") == [(True,)]
