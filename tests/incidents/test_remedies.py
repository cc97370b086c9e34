"""Advice for an overload, on servers whose speed is known: a step takes `fixed_s`, and `each_s` for each request."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from llmortem.catalog import Run
from llmortem.incidents.analyses.capacity import concurrency_limits
from llmortem.incidents.analyses.overload import Overload
from llmortem.incidents.analyses.remedies import advice_from, remedies
from llmortem.model.speed import SpeedModel
from tests.lakes import analyse
from tests.telemetry import Log, exchange, failure, save_trace


def overload(fixed_s, each_s, running=16, in_flight=64, tokens=200, deadline_s=20, *, is_length_known=True):
    tokens_per_s = running / ((fixed_s or 0) + each_s * running)
    certain = ((0,) * 6,) * 6
    speed = fixed_s and SpeedModel(fixed_s, each_s, 0, 0, 0, 0, 0, 0, 1, running, 0, 0, certain)
    return Overload(running, in_flight, tokens_per_s, speed, 0, 0, tokens, is_length_known, deadline_s)


def server(version="0.32.0", engine="vllm", args="{}", **columns):
    return Run({"engine": engine, "version": version, "args": args, **columns})


ACTIVE = '{"max_num_active_seqs": 16}'
TWO_ENGINES = server(max_num_seqs=8, args='{"data_parallel_size": 2}')
SPARE, SPENT = overload(0.04, 0.0002), overload(0.004, 0.004)


def test_with_compute_to_spare_a_larger_cache_comes_first():
    ranked = remedies(SPARE, 16, server(args='{"num_gpu_blocks_override": 48}'), is_capped=False)
    # 200 tokens at 40 ms + 0.2 ms for each of 64.
    assert (ranked[0]["remedy"], ranked[0]["predicted_latency_s"]) == ("larger_cache", pytest.approx(10.56))
    assert advice_from(ranked) == (
        "Make the cache about 4.0 times as large (raise or drop --num-gpu-blocks-override (now 48)): an answer would "
        "take about 11 s, against the clients' deadline of 20 s."
    )


def test_without_it_fewer_requests_do_and_a_larger_cache_is_ruled_out():
    ranked = remedies(SPENT, 16, server(args='{"num_gpu_blocks_override": 48}'), is_capped=False)
    assert [(row["remedy"], row["value"], row["meets_deadline"]) for row in ranked] == [
        ("admit_fewer", 16, True),
        ("more_replicas", 4, True),
        ("larger_cache", 64, False),
    ]
    assert "A larger cache would not help, since the server has no compute to spare" in advice_from(ranked)


@pytest.mark.parametrize(
    ("run", "says", "never"),
    [
        (
            server(args='{"kv_cache_memory_bytes": 4000, "gpu_memory_utilization": 0.3}'),
            "--kv-cache-memory-bytes",
            "--gpu",
        ),
        (server(args='{"gpu_memory_utilization": 0.3}'), "raise --gpu-memory-utilization (now 0.3)", "fp8"),
        (server(args='{"gpu_memory_utilization": 0.9}'), "would serve them all", "--gpu"),
        (server("0.5.5", "sglang", '{"max_total_tokens": 9000}'), "--max-total-tokens (now 9000)", "--gpu"),
    ],
)
def test_the_flag_is_the_one_that_sets_this_caches_size(run, says, never):
    advice = advice_from(remedies(SPARE, 16, run, is_capped=False))
    assert (says in advice, never in advice) == (True, False), advice


@pytest.mark.parametrize(
    ("run", "says"),
    [
        (server("0.32.0"), "--max-num-queued-reqs 16 turns the rest away"),
        (server("0.28.0"), "This version has no flag that turns requests away"),
        (server(None), "--max-num-queued-reqs 16, from version 0.29,"),
        (server("0.5.5", "sglang"), "Set --max-running-requests to that and --max-queued-requests to a few"),
    ],
)
def test_the_flag_that_limits_admission_is_this_versions(run, says):
    assert says in advice_from(remedies(SPENT, 16, run, is_capped=False))


@pytest.mark.parametrize(
    ("load", "cache_fit", "run", "start"),
    [
        (SPARE, 500, server(max_num_seqs=16), "Raise --max-num-seqs (now 16) to about 64:"),
        (SPARE, 60, server(max_num_seqs=16), "Raise --max-num-seqs (now 16) to about 54:"),
        (SPARE, 500, TWO_ENGINES, "Raise --max-num-seqs (now 8) to about 32"),
        (SPARE, 500, server(max_num_seqs=256, args=ACTIVE), "Raise --max-num-active-seqs (now 16) to"),
        (SPARE, 500, server(max_num_seqs=32, args=ACTIVE), "Raise --max-num-active-seqs (now 16) and"),
        (SPENT, 500, server(max_num_seqs=16), "Admit about 18 requests at once, not 64"),
        (overload(None, 0.004), 500, server(max_num_seqs=16), "Raise --max-num-seqs (now 16) towards 64"),
        (overload(0.2, 0.001), 500, server(max_num_seqs=16), "Raise the clients' timeout, or ask for shorter answers."),
    ],
)  # fmt: skip
def test_a_cap_is_raised_only_where_that_would_do(load, cache_fit, run, start):
    assert advice_from(remedies(load, cache_fit, run, is_capped=True)).startswith(start)


def test_where_no_answer_finished_the_limit_is_said_to_be_a_guess():
    advice = advice_from(remedies(overload(0.004, 0.004, 64, is_length_known=False), None, server(), is_capped=False))
    assert advice.startswith("Admit about 9 requests at once, not 64. That is a guess")
    assert "more than 19 would be late" in advice
    assert "cache" not in advice


def test_a_cache_that_gains_little_must_do_at_the_slow_end_of_the_prediction():
    sure = overload(0.02, 0.002, in_flight=28, deadline_s=20)
    doubts = np.diag([1e-2, 1e-3, 0, 0, 0, 0]) ** 2
    unsure = replace(sure, speed=replace(sure.speed, covariance=tuple(map(tuple, doubts))))
    run = server(args='{"num_gpu_blocks_override": 48}')
    first = [remedies(load, 16, run, is_capped=False)[0]["remedy"] for load in (sure, unsure)]
    assert first == ["larger_cache", "admit_fewer"]


def test_without_a_speed_the_cache_gives_the_limit():
    timeline = pl.DataFrame({"running": [50], "waiting": [40], "kv_usage_ratio": [1.0]})
    _, ranked = concurrency_limits({"cause": "kv_cache_exhaustion"}, None, timeline, server())
    assert advice_from(ranked).startswith("Admit about 50 requests at once, which is what the cache fits.")


def test_the_speed_is_learnt_from_the_calm_before(tmp_path):
    # 40 ms a step and 0.2 ms a request: 2 running make 49.5 tokens/s, and 16 make 370.4.
    log = Log().launch(num_gpu_blocks_override=48).stats(10, 300, running=2, generated=49.5)
    log.stats(300, 500, running=16, waiting=48, kv=99, generated=370.4).save(tmp_path / "in/server.log")
    records = [failure(320 + n, "ReadTimeout", took=20) for n in range(9)]
    save_trace(tmp_path / "in/t.jsonl", [*records, exchange(330, took=19, usage={"completion_tokens": 200})])
    sql = analyse(tmp_path / "lake", tmp_path / "in")
    assert sql("select remedy, predicted_latency_s, meets_deadline from remedies where rank = 1") == [
        ("larger_cache", pytest.approx(10.56, rel=0.15), True)
    ]
    assert sql("select next_step from incidents where cause = 'kv_cache_exhaustion'")[0][0].startswith("Make the cache")
