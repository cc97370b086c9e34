"""Incidents in time and across replicas."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from tests.lakes import analyse
from tests.synthetic.scenario import CAUSES, Incident, Scenario
from tests.synthetic.server import Server
from tests.telemetry import PROSE, START, Log, exchange, failure, save_trace, stream

REFUSED = "ConnectError: [Errno 111] Connection refused"


def test_every_planted_incident_is_found_once_with_its_times(tmp_path):
    start = datetime(2026, 11, 2, 23, 20, tzinfo=UTC)
    planted = [Incident(cause, start + timedelta(minutes=9 + 6 * n)) for n, cause in enumerate(CAUSES)]
    truth = Server(Scenario(start, planted, log_zone="Asia/Kolkata")).write(tmp_path / "in", timedelta(hours=1))
    sql = analyse(tmp_path / "lake", tmp_path / "in")
    found = sql("select cause, started_at, ended_at from incidents order by started_at")
    assert [cause for cause, *_ in found] == list(CAUSES)
    for (cause, first, last), incident in zip(found, planted, strict=True):
        assert abs((first - incident.start).total_seconds()) <= 30, cause
        assert abs((last - incident.end).total_seconds()) <= 45, cause
    assert sql("select count(*) from requests where has_client_record") == [(truth.requests,)]


def test_an_id_survives_more_data_and_a_rerun(tmp_path):
    bangs = [exchange(n, "!" * 50, "length") for n in range(0, 90, 10)]
    first = analyse(tmp_path / "lake", save_trace(tmp_path / "in/t.jsonl", bangs[:3]))(
        "select incident_id from incidents"
    )
    later = analyse(tmp_path / "lake", save_trace(tmp_path / "in/t.jsonl", bangs))(
        "select incident_id, affected_requests from incidents"
    )
    assert later == [(first[0][0], 9)]
    assert analyse(tmp_path / "other", tmp_path / "in")("select incident_id from incidents") == first


def test_episodes_with_healthy_traffic_between_them_stay_apart(tmp_path):
    records = [exchange(at, "!" * 50, "length") if at % 2000 < 50 else exchange(at) for at in range(0, 2500, 10)]
    sql = analyse(tmp_path / "lake", save_trace(tmp_path / "t.jsonl", records))
    assert sql("select epoch(ended_at - started_at), affected_requests from incidents") == [(41, 5), (41, 5)]


def test_a_short_halt_counts_when_requests_time_out_in_it(tmp_path):
    for name, records in (("quiet", [exchange(50)]), ("hurt", [failure(85, "ReadTimeout", took=20)])):
        Log().launch().stats(10, 100).stats(100, 110, generated=0, prompt=0).stats(120, 200).save(
            tmp_path / f"in/{name}/s.log"
        )
        save_trace(tmp_path / f"in/{name}/t.jsonl", records)
    assert analyse(tmp_path / "lake", tmp_path / "in")("select server, cause from incidents") == [
        ("hurt", "engine_stall")
    ]


def test_an_outage_claims_requests_until_the_server_is_back(tmp_path):
    Log().launch().stats(10, 100).crash(100, "AssertionError").launch(2000).stats(2010, 2500).save(
        tmp_path / "in/s.log"
    )
    records = [failure(at, REFUSED) for at in (110, 900, 1990)] + [failure(2400, "ReadTimeout", took=5)]
    save_trace(tmp_path / "in/t.jsonl", records)
    sql = analyse(tmp_path / "lake", tmp_path / "in")
    assert sql("select cause, affected_requests from incidents order by started_at") == [
        ("engine_bug", 3),
        ("client_timeout", 1),
    ]


def test_a_fleet_says_whether_one_replica_is_hit_or_all(tmp_path):
    records = []
    for pod in ("chat-5d9c7-aaaaa", "chat-5d9c7-bbbbb"):
        log = Log().launch().stats(10, 1000).stats(1000, 1100, running=20, waiting=40, kv=97)
        for n in range(20):
            id_, is_bad = f"chatcmpl-{pod[-1]}{n}", pod.endswith("b") and n >= 15
            log.say(100 + n, f"Received request {id_}: params: SamplingParams(n=1, max_tokens=9), lora_request: None.")
            records.append(exchange(100 + n, *(("!" * 50, "length") if is_bad else ()), id_=id_))
        log.save(tmp_path / f"in/pods/{pod}.log")
    save_trace(tmp_path / "in/trace.jsonl", [*records, failure(1020, "ReadTimeout", took=30)])
    sql = analyse(tmp_path / "lake", tmp_path / "in")
    assert sql(
        "select cause, count(*), count(distinct group_id), max(replicas_hit), max(replicas) from incidents group by "
        "all order by all"
    ) == [
        ("kv_cache_exhaustion", 2, 1, 2, 2),
        ("numerical_corruption", 1, 1, 1, 2),
    ]
    assert sql("select server, deployment, cause, count(*) from requests group by all order by all") == [
        ("chat-5d9c7-aaaaa", "chat", None, 20),
        ("chat-5d9c7-bbbbb", "chat", "numerical_corruption", 5),
        ("chat-5d9c7-bbbbb", "chat", None, 15),
        (None, "chat", "kv_cache_exhaustion", 1),
    ]


@pytest.mark.parametrize(
    ("failing", "clean", "cause"),
    [
        ({"kv_cache_dtype": "fp8"}, {}, "kv_quantization"),
        ({"quantization": "fp8"}, {}, "weight_quantization"),
        ({"quantization": "fp8"}, {"quantization": "fp8", "enforce_eager": True}, "repetition_loop"),
        ({"quantization": "fp8"}, {"version": "0.15.0"}, "repetition_loop"),
    ],
)
def test_a_clean_run_blames_the_one_quantization_that_it_lacks(tmp_path, failing, clean, cause):
    Log().launch(**failing).stats(10, 100).launch(200, **clean).stats(210, 300).save(tmp_path / "in/s.log")
    records = [exchange(20 + n, "so so " * 80, "length") for n in range(4)] + [
        exchange(at + n) for n in range(4) for at in (30, 220)
    ]
    save_trace(tmp_path / "in/t.jsonl", records)
    sql = analyse(tmp_path / "lake", tmp_path / "in")
    assert sql("select cause from incidents") == [(cause,)]
    assert {name for (name,) in sql("select setting from run_changes")} == {
        name for name, _ in failing.items() ^ clean.items()
    }


@pytest.mark.parametrize(("dtype", "cause"), [("fp8", "kv_quantization"), ("auto", "repetition_loop")])
def test_loops_on_long_prompts_only_point_to_a_quantized_cache(tmp_path, dtype, cause):
    Log().launch(kv_cache_dtype=dtype).stats(10, 100).save(tmp_path / "in/s.log")
    records = [exchange(20 + n, "so so " * 80, "length", usage={"prompt_tokens": 30_000}) for n in range(4)]
    save_trace(tmp_path / "in/t.jsonl", records + [exchange(30 + n) for n in range(6)])
    assert analyse(tmp_path / "lake", tmp_path / "in")("select cause from incidents") == [(cause,)]


@pytest.mark.parametrize(("stops", "confidence", "role"), [([1], "confirmed", "for"), ([1, 7], "suspected", "against")])
def test_the_checkpoints_files_name_tokens_and_settle_a_missing_stop(tmp_path, stops, confidence, role):
    save_trace(tmp_path / "in/t.jsonl", [stream(0, [PROSE] + [""] * 60)])
    tokens = {"1": {"content": "[EOS]"}, "7": {"content": "<|im_end|>"}}
    (tmp_path / "in/tokenizer_config.json").write_text(
        json.dumps({"added_tokens_decoder": tokens, "eos_token": "[EOS]"})
    )
    (tmp_path / "in/generation_config.json").write_text(json.dumps({"eos_token_id": stops}))
    sql = analyse(tmp_path / "lake", tmp_path / "in")
    assert sql("select cause, confidence, started_at from incidents") == [("missing_stop_token", confidence, START)]
    [(told_as, statement)] = sql("select role, statement from evidence where path like '%.json'")
    assert told_as == role
    assert ("token id 7 (`<|im_end|>`)" in statement) == (role == "for")


def test_in_heavy_traffic_one_suspect_answer_is_background_and_one_clear_nan_is_not(tmp_path):
    records = [exchange(at) for at in range(1500)]
    records += [
        stream(100, [""] * 80, id_="suspect"),
        failure(100, "ReadTimeout"),
        exchange(1200, "!" * 50, "length", id_="clear"),
    ]
    sql = analyse(tmp_path / "lake", save_trace(tmp_path / "t.jsonl", records))
    assert sql("select request_id from requests where incident_id is not null") == [("clear",)]
    assert sql("select affected_requests from incidents") == [(1,)]
