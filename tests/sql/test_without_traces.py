"""The ready-made queries on metrics alone, and the reasons for an empty answer."""

import json

import pytest

from llmortem.cli.sql import sql
from tests.lakes import analyse
from tests.report.commands import invoke
from tests.telemetry import START

OLD, NEW = "chat-7d9f8c6b54-aaaaa", "chat-5c8b7f9d66-bbbbb"


def series(name, per_s, since, until, **labels):
    values = [[START.timestamp() + at, str(per_s * (at - since))] for at in range(since, until + 1, 20)]
    return {"metric": {"__name__": name, **labels}, "values": values}


def pod(name, since, until, latency_s):
    """Two requests a second, each of 100 tokens."""
    rates = {
        "e2e_request_latency_seconds_count": 2, "e2e_request_latency_seconds_sum": 2 * latency_s,
        "generation_tokens_total": 200, "inter_token_latency_seconds_sum": 2 * latency_s, "num_requests_waiting": 0,
    }  # fmt: skip
    buckets = {"2": 2 * (latency_s <= 2), "4": 2, "+Inf": 2}
    where = {"since": since, "until": until, "pod": name, "model_name": "m"}
    return [
        *(series(f"vllm:{metric}", per_s, **where) for metric, per_s in rates.items()),
        *(series("vllm:e2e_request_latency_seconds_bucket", per_s, le=le, **where) for le, per_s in buckets.items()),
    ]


def lake_of(folder, result):
    (folder / "range.json").write_text(
        json.dumps({"status": "success", "data": {"resultType": "matrix", "result": result}})
    )
    analyse(folder / "lake", folder / "range.json")
    return folder / "lake"


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    return lake_of(tmp_path_factory.mktemp("metrics"), pod(OLD, 0, 600, 1) + pod(NEW, 620, 1220, 3))


def answer(lake, query, *columns):
    rows = json.loads(invoke(sql, query, "--lake", lake, "--format", "json").stdout)
    return [tuple(row[column] for column in columns) for row in rows]


@pytest.mark.parametrize(
    ("query", "column", "old", "new"),
    [
        ("latency_by_server", "server", OLD, NEW),
        ("latency_by_version", "pod_template", "7d9f8c6b54", "5c8b7f9d66"),
    ],
)
def test_the_new_pod_is_slower(lake, query, column, old, new):
    rows = answer(lake, query, column, "requests", "latency_p95_s", "latency_mean_s", "time_per_token_s")
    assert {row[0]: row[1:] for row in rows} == {
        old: pytest.approx((1200, 1.9, 1, 0.01), rel=0.02),
        new: pytest.approx((1200, 3.9, 3, 0.03), rel=0.02),
    }


def test_callers_come_from_a_gateways_metrics_else_models_stand_in(lake, tmp_path):
    columns = ("caller", "basis", "requests", "latency_mean_s")
    assert answer(lake, "traffic_by_caller", *columns) == [("m", "label model_name", 2400, 2)]
    gateway = [
        series(f"litellm_request_total_latency_metric_{part}", per_s, 0, 600, team_alias=team, api_key_alias=key)
        for team, key, count in (("search", "k1", 1.5), ("None", "cron", 0.5))
        for part, per_s in (("count", count), ("sum", 3))
    ]
    assert answer(lake_of(tmp_path, pod(OLD, 0, 600, 1) + gateway), "traffic_by_caller", *columns) == [
        ("search", "label team_alias", 900, 2),
        ("cron", "label api_key_alias", 300, 6),
    ]


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["latency_by_server", "-p", "server=chatt"], "The lake has no server 'chatt'. Did you mean chat?"),
        (["latency_by_server", "-p", "since=2027-01-01"], "The lake covers 2026-05-12 10:00:00 to 2026-05-12 10:20:20"),
        (["slowest_requests"], "The table requests is empty. It takes a client's trace"),
        (["data_gaps"], "No server was silent for that long."),
        (["ttft_from_metrics"], "The lake has no metric 'time_to_first_token_seconds_bucket'."),
        (["from counter_rate('generation_token_total', '5 minutes')"], "Did you mean generation_tokens_total?"),
        (["from metric_quantile('e2e_request_latency', 0.5, '5 min')"], "Did you mean e2e_request_latency_seconds?"),
        (["from counter_rate('generation_tokens_total', '5 seconds')"], "a window needs two of its samples"),
        (["from metric_samples where name = 'vllm:waiting'"], "The lake has no metric 'vllm:waiting'."),
    ],
)
def test_an_empty_answer_says_why(lake, arguments, reason):
    result = invoke(sql, *arguments, "--lake", lake, "--format", "json")
    assert json.loads(result.stdout) == []
    assert reason in result.stderr
