"""Lakes of a deployment whose engine is known, so that every what-if has a true answer."""

import json
from collections import Counter, defaultdict
from functools import cache

import numpy as np

from tests.model.scheduler import Request, serve
from tests.report.lakes import at, make_lake, run

MINUTES, CACHE_TOKENS = 30, 400_000
BOUNDS = {"latency_s": np.arange(0, 5000, 0.5), "ttft_s": np.arange(0, 5000, 0.05)}
BOUNDS |= dict.fromkeys(("prompt_tokens", "output_tokens"), np.array([0, 20, 50, 100, 200, 500, 1000, 2000, 5000]))


def step_s(batch, cached, prompt):
    """Not the formula that is fitted: after a fixed overhead, reading memory and arithmetic overlap wholly."""
    return 0.006 + max(0.024 + 1.5e-7 * cached, 1.2e-4 * (batch + prompt))


@cache
def served(traffic=1.0, cap=64):
    """One replica's requests and steps. The load rises and falls twice."""
    random = np.random.default_rng(7)
    times = np.sort(random.uniform(0, MINUTES * 60, round(MINUTES * 60 * 2.4 * traffic)))
    times = times[random.random(len(times)) < 0.65 + 0.35 * np.sin(times / 140)]
    requests = [Request(time, int(random.integers(100, 1500)), int(random.integers(20, 160))) for time in times]
    return requests, list(serve(requests, step_s, cap, 2048))


def truth(traffic=1.0, cap=64):
    requests, _ = served(traffic, cap)
    return {
        "latency_mean_s": np.mean([request.ended_s - request.at_s for request in requests]),
        "latency_p95_s": np.quantile([request.ended_s - request.at_s for request in requests], 0.95),
        "ttft_mean_s": np.mean([request.first_s - request.at_s for request in requests]),
    }


def metrics(server, cap=64, traffic=1.0, **offset):
    """Rows of `signals` and of `histograms`."""
    requests, steps = served(traffic, cap)
    sums, buckets = defaultdict(Counter), Counter()
    for now, took_s, batch, running, cached in steps:
        gauges = {"running": running * took_s / 10, "kv_usage_ratio": cached / CACHE_TOKENS * took_s / 10}
        sums[now // 10].update(gauges, output_tokens=batch, decoding_s=batch * took_s)
    for request in requests:
        latency_s, ttft_s = request.ended_s - request.at_s, request.first_s - request.at_s
        sums[request.first_s // 10].update(
            ttft_count=1,
            ttft_sum_s=ttft_s,
            prompt_tokens=request.prompt,
            computed_tokens=request.prompt,
            output_tokens=1,
        )
        sums[request.ended_s // 10].update(
            requests=1, latency_count=1, latency_sum_s=latency_s, size_count=1, prompt_sum_tokens=request.prompt,
            output_sum_tokens=request.answer, phase_count=1, queue_sum_s=request.admitted_s - request.at_s,
            prefill_sum_s=request.first_s - request.admitted_s,
        )  # fmt: skip
        for measure, value in zip(BOUNDS, (latency_s, ttft_s, request.prompt, request.answer), strict=True):
            buckets[request.ended_s // 600, measure, np.searchsorted(BOUNDS[measure], value)] += 1
    came, left = (np.array([getattr(request, name) for request in requests]) for name in ("at_s", "admitted_s"))
    for step, row in sums.items():
        row["waiting"] = int((came <= 10 * step + 10).sum() - (left <= 10 * step + 10).sum())
    place, names = {"server": server, "deployment": server.partition("-")[0]}, set().union(*sums.values())
    signals = [
        place
        | {"started_at": at(seconds=10 * step, **offset), "resolution_s": 10}
        | {name: row[name] for name in names}
        for step, row in sums.items()
    ]
    histograms = [
        place | {"started_at": at(seconds=600 * step, **offset), "measure": measure, "count": count}
        | {"lower": BOUNDS[measure][bucket - 1], "upper": BOUNDS[measure][bucket]}
        for (step, measure, bucket), count in buckets.items()
    ]  # fmt: skip
    return signals, histograms


def launch(server, cap=64, since=None, until=None, **args):
    args = {"max_num_batched_tokens": 2048, "tensor_parallel_size": 2} | args
    return run(
        since or at(), until or at(minutes=MINUTES), server=server, args=json.dumps(args), max_num_seqs=cap,
        kv_cache_tokens=CACHE_TOKENS, model="org/model", is_launch_logged=True,
    )  # fmt: skip


def lake_of(folder, servers=("chat-a",), cap=64, **tables):
    parts = [metrics(server, cap) for server in servers]
    known = {
        "signals": [row for signals, _ in parts for row in signals],
        "histograms": [row for _, histograms in parts for row in histograms],
        "server_runs": [launch(server, cap) for server in servers],
    }
    return make_lake(folder, **known | tables)
