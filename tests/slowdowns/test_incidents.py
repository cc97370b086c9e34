"""From logs and traces to the incidents of slowdowns and of queues."""

from datetime import date, timedelta

import pytest

from llmortem.detect.slowdowns import stage
from llmortem.detect.slowdowns.coverage import why_not_comparable
from llmortem.lake.manifest import Manifest
from llmortem.lake.store import Lake
from llmortem.lake.writing import writing
from llmortem.upkeep.prune import prune
from tests.lakes import CAPTURE, analyse, assert_same_contents, query
from tests.report.lakes import report_on
from tests.report.test_latency import text_of
from tests.telemetry import START, Log, exchange, save_trace

CALM = {"running": 8, "waiting": 0, "kv": 20, "output": 400, "prompt": 800, "hits": 80, "requests": 10, "extra": ""}


def serve(log, since, until, **figures):
    f = CALM | figures
    for at in range(since, until, 10):
        for _ in range(f["requests"]):
            log.access(at - 5)
        log.say(
            at,
            f"Engine 000: Avg prompt throughput: {f['prompt']} tokens/s, Avg generation throughput: {f['output']} "
            f"tokens/s, Running: {f['running'] + at // 10 % 5 - 2} reqs, Waiting: {f['waiting']} reqs, {f['extra']}"
            f"GPU KV cache usage: {f['kv']}%, Prefix cache hit rate: {f['hits']}%",
        )
    return log


def started(**args):
    return serve(Log().launch(version="0.32.0", **args), 20, 300)


def drafting(accepted):
    log = Log().launch(version="0.32.0")
    for at in range(20, 120, 10):
        log.stats(at, at + 1).say(at, f"SpecDecoding metrics: Accepted: {accepted} tokens, Drafted: 800 tokens")
    return log


def sglang(new_tokens=200, cached=800, accept_length=3.0, per_s=400):
    """Five minutes as usual, then two with these figures."""
    log = Log().bare(0, f"[{START:%F %T}] server_args=ServerArgs(model_path='org/model')")
    for at in range(420):
        new, hit, length, rate = (200, 800, 3.0, 400) if at < 300 else (new_tokens, cached, accept_length, per_s)
        stamp, load = (
            f"[{START + timedelta(seconds=at):%F %T}]",
            f"token usage: 0.20, #running-req: {8 + cached // 100}",
        )
        log.bare(
            at, f"{stamp} Decode batch, {load}, accept len: {length}, gen throughput (token/s): {rate}, #queue-req: 0"
        )
        if at * rate // 400 > (at - 1) * rate // 400:
            log.bare(at, f"{stamp} Prefill batch, #new-token: {new}, #cached-token: {hit}, {load}, #queue-req: 0")
            log.bare(at, f'{stamp} INFO:     10.0.0.1:4000 - "POST /v1/chat/completions HTTP/1.1" 200 OK')
    return log


LOGS = {
    "sglang-drafts": sglang(accept_length=1.2, per_s=160),
    "sglang-prefix": sglang(1000, 0, per_s=200),
    "slower": serve(started(), 300, 420, output=160, prompt=320, requests=4),
    "unshared": serve(started(), 300, 500, running=12, waiting=6, kv=98, prompt=4000, hits=0),
    "overloaded": serve(started(), 300, 500, running=20, waiting=30, kv=98, prompt=1600, output=800, requests=20),
    "warming": serve(serve(started().launch(400, version="0.32.0"), 420, 520, running=24), 520, 800),
    "upgraded": serve(started().launch(400, version="0.33.0"), 420, 800, running=24),
    "adapters": serve(started(enable_lora=True, max_loras=2), 300, 400, waiting=9, extra="Deferred: 9 reqs, "),
    "transfers": serve(started(kv_transfer_config="Nixl"), 300, 400, waiting=9, extra="Deferred: 9 reqs, "),
    "prefilling": serve(Log().launch(version="0.32.0"), 20, 100, waiting=200, prompt=14_000, kv=3),
    "load-test": serve(started(), 300, 700, running=60, output=1200, prompt=2400, requests=30),
    "longer": serve(started(), 300, 700, running=24, output=1200),
    "rejected": drafting(3),
    "accepted": drafting(300),
    "brief": serve(Log().launch(version="0.32.0"), 20, 60),
}


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slowdowns")
    for name, log in LOGS.items():
        # Servers of one model would be replicas of each other.
        (folder / "in" / name).mkdir(parents=True)
        (folder / "in" / name / "server.log").write_text(log.text().replace("org/model", name))
    calls = [exchange(at, took=2 if at < 200 else 6, user="shop") for at in range(0, 300, 2)]
    calls += [exchange(at / 2, took=6, user="evals") for at in range(400, 600)]
    save_trace(folder / "traced/gateway/trace.jsonl", sorted(calls, key=lambda call: call["started_at"]))
    analyse(folder / "lake", folder / "in")
    analyse(folder / "traced-lake", folder / "traced")
    return folder / "lake"


@pytest.mark.parametrize(
    ("server", "cause", "words"),
    [
        ("slower", "engine_slowdown", "The same work took 2."),
        ("unshared", "prefix_cache_collapse", "the KV cache peaked at 98"),
        ("overloaded", "kv_cache_exhaustion", "The request rate rose from 1.0 to 2.0 a second"),
        ("upgraded", "restart_regression", "version from 0.32.0 to 0.33.0"),
        ("adapters", "lora_slot_limit", "--max-loras (now 2)"),
        ("transfers", "unknown", "KV connector"),
        ("prefilling", "prefill_saturation", "near 14000 tokens/s"),
        ("rejected", "speculation_collapse", "MTP head"),
        ("sglang-drafts", "speculation_collapse", "accept length fell from 3.0 to 1.2"),
        ("sglang-prefix", "prefix_cache_collapse", "from 80% to 0%"),
        ("warming", None, ""),
        ("load-test", None, ""),
        ("longer", None, ""),
        ("accepted", None, ""),
    ],
)
def test_each_log_gives_one_cause(lake, server, cause, words):
    rows = query(
        lake,
        "select cause, concat_ws(' ', summary, next_step, string_agg(statement, ' ')) from incidents "
        f"join evidence using (incident_id) where server = '{server}' group by incident_id, cause, summary, next_step",
    )
    assert [(found, words in text) for found, text in rows] == ([(cause, True)] if cause else []), rows


def test_a_slowdown_has_its_cost_and_what_was_ruled_out(lake):
    cost = "slowed_requests, baseline_latency_s, latency_s, added_latency_s"
    assert query(lake, f"select {cost} from incidents where server = 'slower'") == [
        pytest.approx((48, 8, 20, 576), rel=0.25)
    ]
    ruled_out = "select statement from evidence join incidents using (incident_id) where server = 'slower'"
    assert ("Not longer_answers: the mean answer stayed at 400 tokens.",) in query(lake, ruled_out)


def test_a_surge_names_its_caller(lake):
    ((cause, summary, advice),) = query(
        lake.with_name("traced-lake"), "select cause, summary, next_step from incidents"
    )
    assert (cause, "caller evals" in summary, "evals" in advice) == ("traffic_surge", True, True)


def test_too_little_data_is_told_from_no_slowdown(lake):
    period = START, START + timedelta(hours=1)
    assert why_not_comparable(Lake(lake), "warming", *period) is None
    assert "only 40 s of traffic" in why_not_comparable(Lake(lake), "brief", *period)


def test_days_in_any_order_give_the_same_incidents_whose_ids_last(tmp_path, monkeypatch):
    midnight, day = 14 * 3600, 86_400
    slow = {"output": 160, "prompt": 320, "requests": 4}
    first = serve(
        serve(Log().launch(midnight - 4000), midnight - 3980, midnight - 3700), midnight - 3700, midnight - 3600, **slow
    )
    logs = [first, *(serve(Log(), midnight + n * day + 4000, midnight + n * day + 4200, **slow) for n in range(3))]
    ids = set()
    for number, log in enumerate(logs):
        log.save(tmp_path / f"in/alpha/server.log.{number}")
        if number in (0, 2):
            ids |= set(analyse(tmp_path / "lake", tmp_path / "in")("select incident_id, cause from incidents"))
    searched, search_day = [], stage.Search.search_day
    monkeypatch.setattr(stage.Search, "search_day", lambda search, day: searched.append(day) or search_day(search, day))
    sql = analyse(tmp_path / "lake", tmp_path / "in")
    assert searched == ["2026-05-15"]
    assert set(sql("select incident_id, cause from incidents")) > ids
    assert sql("select cause, count(*) from incidents group by cause") == [("engine_slowdown", 4)]
    ids = set(sql("select incident_id, cause from incidents"))

    for numbers in ((3, 2), (1, 0)):
        for number in numbers:
            logs[number].save(tmp_path / f"late/alpha/server.log.{number}")
        analyse(tmp_path / "backwards", tmp_path / "late")
    assert_same_contents(tmp_path / "backwards", tmp_path / "lake")
    with writing(lake := Lake(tmp_path / "lake")):
        prune(lake, date(2026, 5, 15), is_dry_run=False)
    (tmp_path / "lake/slowdowns/2026-05-12.json").write_text("[{")
    (tmp_path / "lake/slowdowns/2026-05-11.state").write_text("")
    serve(Log(), midnight + 2 * day + 5000, midnight + 2 * day + 5100).save(tmp_path / "in/alpha/server.log.4")
    assert set(analyse(tmp_path / "lake", tmp_path / "in")("select incident_id, cause from incidents")) == ids


def test_aborts_share_a_deadline_across_midnight(tmp_path):
    midnight = 14 * 3600
    log = Log().launch(midnight - 100).stats(midnight - 80, midnight + 200)
    for number, at in enumerate(range(midnight - 70, midnight + 90, 40)):
        log.say(at, f"Received request cmpl-{number}x: params: SamplingParams(n=1, max_tokens=99), lora_request: None.")
        log.say(at + 30, f"Request cmpl-{number}x aborted.")
    sql = analyse(tmp_path / "lake", log.save(tmp_path / "in/server.log"))
    assert sql("select cause, affected_requests from incidents") == [("client_timeout", 4)]


def gauges(*readings, **args):
    """A log of stats lines, each given as running, waiting and KV usage."""
    log = Log().launch(version="0.32.0", **args)
    for number, (running, waiting, kv) in enumerate(readings):
        serve(
            log,
            20 + number * 10,
            30 + number * 10,
            running=running - (2 + number) % 5 + 2,
            waiting=waiting,
            kv=kv,
            requests=0,
        )
    return log


def runaway(minutes):
    log = serve(Log().launch(version="0.32.0"), 20, 60)
    for at in range(60, 60 + minutes * 60, 10):
        serve(log, at, at + 10, running=3 - at // 10 % 5, prompt=0, output=110, kv=round(at / 300, 1), requests=0)
    return log


def test_queues_are_named_for_their_limit_and_short_ones_in_a_long_record_are_left_out(tmp_path):
    calm, full, hours = [(8, 0, 20)], [(8, 3, 97)], 7 * 360
    logs = {
        "dipping": gauges(*[(24, 0, 60)] * 3, *[(22, 3, 96), (21, 4, 92), *[(20, 5, 86)] * 4] * 3),
        "capped": gauges(*[(32, 90, 7), (29, 93, 6), (28, 93, 6)] * 3, max_num_seqs=32),
        "early": gauges(*calm * 30, *full * 3, *calm * 6),
        "late": gauges(*calm * hours, *full * 3, *calm * 6),
        "standing": gauges(*calm * hours, *full * 31),
        "runaway": runaway(20),
        "reasoning": runaway(10),
    }
    for name, log in logs.items():
        (tmp_path / "in" / name).mkdir(parents=True)
        (tmp_path / "in" / name / "server.log").write_text(log.text().replace("org/model", name))
    assert sorted(analyse(tmp_path / "lake", tmp_path / "in")("select server, cause from incidents")) == [
        ("capped", "concurrency_cap"),
        ("dipping", "kv_cache_exhaustion"),
        ("early", "kv_cache_exhaustion"),
        ("runaway", "repetition_loop"),
        ("standing", "kv_cache_exhaustion"),
    ]


@pytest.mark.parametrize(("waiting", "causes"), [(90, ["concurrency_cap"]), (12, [])], ids=["long", "short"])
def test_a_burst_at_the_cap_is_an_incident_if_its_queue_is_long_even_after_a_worse_one(tmp_path, waiting, causes):
    log, late = Log().launch(version="0.32.0", max_num_seqs=64), 6 * 3600 + 600
    surge = {"running": 62, "output": 1200, "prompt": 2400, "requests": 30}
    serve(serve(log, 20, 3700), 3700, 3940, **surge, waiting=200)
    serve(serve(log, late - 3600, late), late, late + 120, **surge, waiting=waiting)
    sql = analyse(tmp_path / "lake", serve(log, late + 120, late + 600).save(tmp_path / "in/server.log"))
    assert [cause for (cause,) in sql("select cause from incidents order by started_at")][1:] == causes


@pytest.mark.parametrize(
    ("during", "cause"),
    [
        ({"running": 12, "waiting": 40, "kv": 5, "requests": 30, "prompt": 2400, "output": 600}, "concurrency_cap"),
        ({"running": 12, "waiting": 40, "kv": 70, "requests": 30, "prompt": 2400, "output": 600}, "traffic_surge"),
    ],
    ids=["a low cap", "a busy server"],
)
def test_more_traffic_explains_no_queue_at_a_cap_that_leaves_the_server_unused(tmp_path, during, cause):
    log = serve(serve(Log().launch(version="0.32.0", max_num_seqs=12), 20, 4000, kv=4), 4000, 4600, **during)
    assert analyse(tmp_path / "lake", log.save(tmp_path / "in/server.log"))("select cause from incidents") == [(cause,)]


def test_a_burst_of_prompts_that_fills_the_cache_is_one_incident(tmp_path):
    log, late = Log().launch(version="0.32.0"), 6 * 3600 + 600
    surge = {"running": 62, "output": 1200, "prompt": 2400, "requests": 30, "waiting": 200, "kv": 99}
    serve(serve(serve(log, 20, 3700), 3700, 3940, **surge), late - 3600, late)
    serve(log, late, late + 30, **surge | {"output": 20, "prompt": 30_000, "kv": 50, "waiting": 0})
    serve(serve(log, late + 30, late + 110, **surge | {"kv": 50, "waiting": 0}), late + 110, late + 200, **surge)
    sql = analyse(tmp_path / "lake", serve(log, late + 200, late + 600).save(tmp_path / "in/server.log"))
    assert [cause for (cause,) in sql("select cause from incidents order by started_at")][1:] == ["kv_cache_exhaustion"]


def test_a_real_log_alone_shows_lost_prefix_hits_although_its_hit_rate_lags(tmp_path):
    sql = analyse(tmp_path / "lake", CAPTURE.parent / "docs/examples/slowdown/server.log")
    assert sql("select cause from incidents") == [("prefix_cache_collapse",)]


def test_lost_prefix_hits_that_slow_nobody_are_no_incident(tmp_path):
    log = serve(started(), 300, 600, prompt=4000, hits=0)
    assert analyse(tmp_path / "lake", log.save(tmp_path / "in/server.log"))("select cause from incidents") == []


def test_slowed_requests_point_to_their_incident_and_add_up_to_its_cost(lake):
    traced = lake.with_name("traced-lake")
    ((id_, summary, slowed, usual_s, latency_s, added_s),) = query(
        traced,
        "select incident_id, summary, slowed_requests, baseline_latency_s, latency_s, added_latency_s from incidents",
    )
    assert f"was {latency_s:.2f} s, against {usual_s:.2f} s" in summary
    assert added_s == pytest.approx(slowed * (latency_s - usual_s))
    hit = dict(
        query(traced, f"select caller, count(*) from requests where slowed_by = '{id_}' and cause is null group by 1")
    )
    assert (hit.keys(), sum(hit.values())) == ({"shop", "evals"}, slowed)


def test_bursts_are_one_incident_and_a_milder_one_is_a_remark(tmp_path):
    log, surge = Log().launch(version="0.32.0"), {"running": 80, "output": 1200, "prompt": 2400, "requests": 30}
    for start in range(0, 7200, 2400):
        serve(serve(log, start + 20, start + 1820), start + 1820, start + 2420, **surge, waiting=2)
    serve(serve(serve(log, 7220, 9020), 9020, 10_400, **surge | {"running": 41}), 10_400, 10_800)
    sql = analyse(tmp_path / "lake", log.save(tmp_path / "in/server.log"))
    ((cause, occurrences, summary),) = sql("select cause, occurrences, summary from incidents")
    assert (cause, occurrences, "in 3 bursts" in summary) == ("traffic_surge", 3, True)
    report = report_on(Lake(tmp_path / "lake"), START, hours=3)
    (remark,) = report.remarks
    assert "## Changes in the work" in text_of(report)
    assert [(moved.name, moved.before, moved.during) for moved in report.problems[0].detail.slowness.moved] == [
        ("requests_per_s", pytest.approx(1, rel=0.05), pytest.approx(3, rel=0.05))
    ]
    assert (remark.title, remark.statement) == ("More traffic", "The request rate rose from 1.0 to 3.0 a second.")


def test_prefill_and_decode_servers_are_judged_apart_and_the_short_side_is_named(tmp_path):
    for role, kind in (("prefill", "kv_producer"), ("decode", "kv_consumer")):
        log = Log().launch(version="0.32.0", kv_transfer_config={"kv_connector": "NixlConnector", "kv_role": kind})
        usual = {"output": 1, "running": 3, "prompt": 9000} if role == "prefill" else {"prompt": 0}
        serve(serve(log, 20, 600, **usual), 600, 700, **usual, **({"waiting": 9, "kv": 98} if role == "decode" else {}))
        log.save(tmp_path / f"in/llm-{role}/server.log")
    sql = analyse(tmp_path / "lake", tmp_path / "in")
    assert sql("select server, cause from incidents") == [("llm-decode", "kv_cache_exhaustion")]
    assert ("The decode side is short, and the prefill side is not. Add decode servers.",) in sql(
        "select statement from evidence"
    )


def test_slow_requests_that_were_there_from_the_start_are_no_slowdown(tmp_path):
    calls = [exchange(at, took=60 if at % 12 == 0 else 2) for at in range(0, 1200, 3)]
    sql = analyse(tmp_path / "lake", save_trace(tmp_path / "in/trace.jsonl", calls))
    assert sql("select cause from incidents") == []


def test_a_later_hour_is_searched_from_the_stored_state_with_the_same_result(tmp_path, monkeypatch):
    slow = {"output": 160, "prompt": 320, "requests": 4}
    first = serve(serve(Log().launch(version="0.32.0"), 20, 7000), 7000, 9000, **slow)
    first.save(tmp_path / "in/alpha/server.log.0")
    analyse(tmp_path / "lake", tmp_path / "in")
    serve(serve(Log(), 9000, 11_000, **slow), 11_000, 12_000).save(tmp_path / "in/alpha/server.log.1")
    hours, advance = [], stage.Watch.advance
    with monkeypatch.context() as patch:
        patch.setattr(Manifest, "changed_from", lambda *_: START + timedelta(seconds=9000))
        patch.setattr(stage.Watch, "advance", lambda *given: hours.append(given[2]) or advance(*given))
        analyse(tmp_path / "lake", tmp_path / "in")
    assert [hour - START.timestamp() for hour in hours] == [3600, 7200, 10_800]
    analyse(tmp_path / "at-once", tmp_path / "in")
    found = stage.stored_slowdowns(Lake(tmp_path / "at-once"))
    assert stage.stored_slowdowns(Lake(tmp_path / "lake")) == found
    (slowdown,) = [one for one in found if one.subject == "engine"]
    assert (slowdown.cause, slowdown.end - slowdown.start) == ("engine_slowdown", pytest.approx(4000, abs=40))


@pytest.mark.parametrize(
    ("log", "causes"),
    [
        (serve(serve(Log().launch(), 20, 600, requests=0), 600, 900, running=40, output=1200, requests=0), []),
        (
            serve(started(), 300, 600, running=30, waiting=40, kv=99, prompt=8000, hits=10, requests=12),
            [("kv_cache_exhaustion",)],
        ),
    ],
    ids=["no queue", "evicted prefixes"],
)
def test_a_load_test_in_a_log_is_an_incident_only_at_its_limit(tmp_path, log, causes):
    assert analyse(tmp_path / "lake", log.save(tmp_path / "in/server.log"))("select cause from incidents") == causes


def test_aborts_without_access_lines_do_not_make_the_other_answers_look_longer(tmp_path):
    for name, tokens in (("aborts", 200), ("arrivals", 200), ("arrivals-of-longer", 1000)):
        log = Log().launch(model=name).stats(10, 600, running=8, generated=200)
        log.stats(600, 1200, running=tokens // 25, generated=tokens)
        for at in range(10, 1200):
            if "arrivals" in name:
                log.say(at, f"Received request cmpl-{name}{at}: params: SamplingParams(n=1), lora_request: None.")
            if at > 600 and (at % 5 or at >= 1080):
                log.say(at + 6, f"Aborted request(s) cmpl-{name}{at}.")
            else:
                log.access(at)
        log.save(tmp_path / "in" / name / "server.log")
    sql = analyse(tmp_path / "lake", tmp_path / "in")
    assert sql("select server from outcomes where outcome = 'unexplained'") == []
    assert sorted(sql("select server, cause from incidents")) == [
        ("aborts", "client_timeout"),
        ("arrivals", "client_timeout"),
        ("arrivals-of-longer", "client_timeout"),
        ("arrivals-of-longer", "longer_answers"),
    ]


def test_a_new_pod_of_an_old_deployment_has_its_short_queue_forgiven_whenever_the_history_arrives(tmp_path):
    new = Log(START + timedelta(days=5)).launch().stats(10, 40).stats(40, 70, running=20, waiting=40, kv=97)
    sql = analyse(tmp_path / "lake", new.stats(70, 200).save(tmp_path / "in/chat-6f7d9c5b8-x2k4z.log").parent)
    assert sql("select cause from incidents") == [("kv_cache_exhaustion",)]
    Log().launch().stats(10, 7 * 3600).save(tmp_path / "in/chat-6f7d9c5b8-b7m9q.log")
    assert analyse(tmp_path / "lake", tmp_path / "in")("select cause from incidents") == []
