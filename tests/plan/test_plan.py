"""`llmortem plan`, against an engine whose true answers come from running it again."""

import json
from unittest.mock import ANY

import pytest
from typer.testing import CliRunner

from llmortem.cli.app import app
from llmortem.errors import LlmortemError
from tests.lakes import query
from tests.plan.lakes import MINUTES, lake_of, launch, metrics, served, truth
from tests.report.lakes import at, incident, make_lake, request

LOGGED = (
    "server",
    "deployment",
    "started_at",
    "resolution_s",
    "requests",
    "computed_tokens",
    "output_tokens",
    "running",
)


def printed(lake, *arguments, config=""):
    (lake.root / "settings.toml").write_text(config)
    options = ["--lake", str(lake.root), "--config", str(lake.root / "settings.toml")]
    return CliRunner().invoke(app, ["plan", *options, *arguments], catch_exceptions=False).stdout


def planned(lake, *arguments, **options):
    (plan,) = json.loads(printed(lake, "--format", "json", *arguments, **options))
    return plan


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    return lake_of(tmp_path_factory.mktemp("lake"))


@pytest.mark.parametrize(
    ("arguments", "true"),
    [
        (["--traffic", "2"], {"traffic": 2}),
        (["--replicas", "2"], {"traffic": 0.5}),
        (["--traffic", "6", "--replicas", "3"], {"traffic": 2}),
        (["--set=--max-num-seqs=12"], {"cap": 12}),
    ],
    ids=str,
)
def test_a_change_is_predicted_within_its_range(lake, arguments, true):
    plan = planned(lake, *arguments)
    assert plan["latency_mean_s"]["value"] == pytest.approx(truth(**true)["latency_mean_s"], rel=0.08)
    assert plan["before"]["latency_mean_s"]["value"] == pytest.approx(truth()["latency_mean_s"], rel=0.01)
    for name in ("latency_mean_s", "latency_p95_s"):
        assert plan[name]["low"] <= truth(**true)[name] <= plan[name]["high"]
    assert plan["is_overloaded"] is False


def test_an_overload_is_called_and_has_no_upper_bound(lake):
    assert truth(cap=4)["ttft_mean_s"] > 30
    plan = planned(lake, "--set", "max_num_seqs=4")
    assert (plan["is_overloaded"], plan["latency_mean_s"]["high"]) == (True, None)
    assert plan["ttft_p95_s"]["value"] < plan["latency_p95_s"]["value"]
    assert printed(lake, "--traffic", "100").startswith("chat: overloaded.")


def test_an_overloaded_period_shows_what_a_remedy_would_give(tmp_path):
    lake = lake_of(tmp_path, cap=4, server_runs=[launch("chat-a", 4, until=at(hours=1))])
    plan = planned(lake, "--replicas", "3")
    assert (plan["before"]["is_overloaded"], plan["is_overloaded"]) == (True, False)
    assert plan["latency_mean_s"]["value"] == pytest.approx(truth(1 / 3, 4)["latency_mean_s"], rel=0.15)


def test_after_a_change_of_settings_the_headroom_is_still_that_of_the_busiest_hour(tmp_path, lake):
    busy = metrics("chat-a", traffic=2, hours=-2)[0]
    runs = [launch("chat-a", 32, at(hours=-2), at()), launch("chat-a")]
    changed = planned(lake_of(tmp_path, signals=busy + metrics("chat-a")[0], server_runs=runs))["headroom"]
    assert changed["peak_at"].startswith("2026-12-13T22")
    assert changed["traffic"]["value"] == pytest.approx(planned(lake)["headroom"]["traffic"]["value"] / 2, rel=0.15)


def test_ranges_widen_beyond_the_data_and_a_load_test_is_named(tmp_path):
    lake = lake_of(tmp_path, server_runs=[launch("chat-a", cap=256)])
    near, far = (planned(lake, "--traffic", factor) for factor in ("1.1", "3.5"))
    near_width, far_width = (
        plan["token_time_mean_s"]["high"] / plan["token_time_mean_s"]["low"] for plan in (near, far)
    )
    assert far_width - 1 > 3 * (near_width - 1)
    assert near["load_test"] is None
    assert far["load_test"]["concurrency"] > 2 * far["load_test"]["most_batch_seen"]
    assert "vllm bench serve --model org/model" in printed(lake, "--traffic", "3.5")


def test_headroom_ends_where_the_objective_is_missed_and_names_the_cap(tmp_path):
    plan = planned(lake_of(tmp_path, cap=16), config="[objectives]\nttft_s = 2")
    most = plan["headroom"]["traffic"]["value"]

    def late_share(traffic):
        requests, _ = served(round(traffic, 2), 16)
        return sum(request.first_s - request.at_s > 2 for request in requests) / len(requests)

    assert late_share(most / 1.15) < 0.05 < late_share(most * 1.15)
    assert (plan["headroom"]["limit"], plan["gains"][0]["setting"]) == ("max_num_seqs", "max_num_seqs")
    assert plan["objectives"] == [{"name": "ttft_s", "limit_s": 2, "share": 0.95, "is_assumed": False}]
    latency = plan["check"]["figures"]["latency_mean_s"]
    assert latency["predicted"] == pytest.approx(latency["observed"], rel=0.05)


def test_an_objective_that_an_idle_server_misses_gets_no_number_of_replicas(lake):
    text = printed(lake, config="[objectives]\nlatency_s = 1")
    assert text.startswith("chat: even an idle server misses the objective for the whole answer.")
    assert "Replicas needed" not in text


def test_costs_and_unneeded_replicas_are_what_sql_gives(tmp_path):
    requests = [request(at(), "chat-a", caller=caller, prompt_tokens=500) for caller in ("app", "app", "app", "evals")]
    runs = [launch(f"chat-{name}") for name in "abc"]
    lake = lake_of(tmp_path, ("chat-a", "chat-b"), requests=requests, server_runs=runs)
    plan = planned(lake, config="[prices]\ngpu_hour = 2")
    # Three replicas of two GPUs for half an hour. One gets no request, and one would do.
    assert plan["cost"]["cost"] == pytest.approx(6)
    assert [(row["caller"], round(row["cost"], 2)) for row in plan["cost"]["callers"]] == [("app", 4.5), ("evals", 1.5)]
    assert plan["needs"] == {
        "replica_hours": 1.5, "idle_replica_hours": pytest.approx(0.5, abs=0.04),
        "unneeded_replica_hours": pytest.approx(1),
        "needed_by_hour": {"0": {"value": 1, "low": 1, "high": ANY}},
    }  # fmt: skip
    per_million = 6e6 / sum(2 * request.answer for request in served()[0])
    assert plan["cost"]["cost_per_million_output_tokens"] == pytest.approx(per_million)
    sql = "select cost_per_million_output_tokens from token_costs('2026-12-14', '2026-12-15', 2)"
    assert query(lake.root, sql) == [(pytest.approx(per_million),)]


def test_a_log_gives_means_with_wider_ranges_and_no_percentiles(tmp_path, lake):
    signals = [{name: row[name] for name in LOGGED} for row in metrics("chat-a")[0]]
    logged, timed = (planned(one, "--traffic", "2") for one in (make_lake(tmp_path, signals=signals), lake))
    assert logged["ttft_mean_s"] == logged["latency_p95_s"] == {"value": None, "low": None, "high": None}
    assert logged["latency_mean_s"]["low"] < timed["latency_mean_s"]["low"] < truth(2)["latency_mean_s"]
    assert logged["assumed_settings"] == ["max_num_seqs", "max_num_batched_tokens", "kv_cache_tokens"]


def test_recorded_requests_give_the_arrivals_and_sizes(tmp_path):
    requests = [
        request(at(seconds=one.at_s), "chat-a", prompt_tokens=one.prompt, completion_tokens=one.answer, is_dated=True)
        for one in served()[0]
    ]
    uncounted = [row | {"requests": None, "ttft_count": None, "ttft_sum_s": None} for row in metrics("chat-a")[0]]
    plan = planned(lake_of(tmp_path, signals=uncounted, histograms=[], requests=requests), "--traffic", "2")
    assert plan["requests"] == len(requests)
    assert plan["latency_mean_s"]["value"] == pytest.approx(truth(2)["latency_mean_s"], rel=0.08)


@pytest.mark.parametrize("why", ["fault", "other settings", "note"])
def test_a_stretch_that_is_not_like_today_is_left_out(tmp_path, why):
    earlier = [row | {"latency_sum_s": 3 * row["latency_sum_s"]} for row in metrics("chat-a", hours=-1)[0]]
    tables = {"signals": earlier + metrics("chat-a")[0]}
    if why == "fault":
        tables["incidents"] = [incident("i", "engine_slowdown", at(hours=-1), at(), "chat-a")]
    elif why == "other settings":
        tables["server_runs"] = [launch("chat-a", 8, at(hours=-1), at()), launch("chat-a")]
    lake = lake_of(tmp_path, **tables)
    if why == "note":
        (lake.root / "notes.toml").write_text('[[exclude]]\nreason = "Load test"\nuntil = 2026-12-14')
    before = planned(lake, "--replicas", "2")["before"]
    assert before["latency_mean_s"]["value"] == pytest.approx(truth()["latency_mean_s"], rel=0.03)


def test_a_backlog_carries_over_between_the_sampled_parts_of_a_long_period(tmp_path):
    signals = [row for half in range(24) for row in metrics("chat-a", minutes=MINUTES * half)[0] if row["requests"]]
    lake = lake_of(tmp_path, signals=list({row["started_at"]: row for row in signals}.values()))
    # The backlog that half an hour leaves grows for twelve hours.
    assert planned(lake, "--set", "max_num_seqs=4")["ttft_mean_s"]["value"] > 5 * truth(cap=4)["ttft_mean_s"]


def test_what_the_data_cannot_say_is_null(tmp_path):
    off = lake_of(tmp_path / "off", server_runs=[launch("chat-a", enable_prefix_caching=False)])
    split = lake_of(tmp_path / "split", sources=[{"server": "chat-a", "deployment": "chat", "role": "decode"}])
    short = make_lake(tmp_path / "short", signals=metrics("chat-a")[0][:3])
    for lake, why in ((off, "prefix caching off"), (split, "prefill and decode"), (short, "a few minutes")):
        plan = planned(lake, "--set", "enable_prefix_caching=true")
        assert (plan["latency_mean_s"]["value"], plan["is_overloaded"]) == (None, None)
        assert why in plan["unknown_because"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            ["--set", "dtype=fp8"],
            "cannot model 'dtype'. It takes max_num_seqs, max_num_batched_tokens, kv_cache_tokens, e",
        ),
        (["--set", "max_num_seqs=0"], "takes a whole number from 1 up, not '0'"),
        (["--set", "enable_prefix_caching"], "takes true or false"),
        (["--traffic", "nan"], "takes a factor from 0.01 to 100"),
        (["--deployment", "code"], "These do: chat"),
        (["--since", "2027-01-01"], "This period has no traffic. The lake's runs from 2026-12-14 00:00"),
    ],
)
def test_what_cannot_be_asked_is_refused(lake, arguments, message):
    with pytest.raises(LlmortemError, match=message):
        printed(lake, *arguments)
