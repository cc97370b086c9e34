"""The simulated scheduler, against one that takes every step, and under a cache that is too small."""

import numpy as np
import pytest

from llmortem.model.queue import Arrivals, Engine, simulate
from llmortem.model.speed import SpeedModel
from tests.model.scheduler import Request, serve

SPEED = SpeedModel(0.01, 1e-4, 0, 1e-7, 1e-4, 0, 0, 0, 1, 1, 0, 0, ())


def step_s(batch, cached, prompt):
    return 0.01 + 1e-4 * max(batch, 1) + 1e-7 * cached + max(1e-4 * prompt - max(0.007 - 1e-4 * batch, 0), 0)


def traffic(per_s=6, requests=300):
    random = np.random.default_rng(3)
    prompts = random.integers(20, 1500, requests).astype(float)
    at_s = random.exponential(1 / per_s, requests).cumsum()
    return Arrivals(at_s, prompts, prompts, prompts, random.integers(2, 120, requests).astype(float))


@pytest.mark.parametrize(("cap", "budget"), [(256, 8192), (6, 8192), (256, 256)])
def test_skipping_between_events_gives_what_every_step_gives(cap, budget):
    arrivals = traffic()
    requests = [
        Request(*row) for row in zip(arrivals.at_s, arrivals.prompt_tokens, arrivals.output_tokens, strict=True)
    ]
    list(serve(requests, step_s, cap, budget))
    served = simulate(arrivals, Engine(cap, budget, 10**9, enable_prefix_caching=True), SPEED)
    for times, name in ((served.first_token_at_s, "first_s"), (served.ended_at_s, "ended_s")):
        true_s = np.mean([getattr(request, name) - request.at_s for request in requests])
        assert (times - arrivals.at_s).mean() == pytest.approx(true_s, rel=0.02)
    assert (served.blocked_s["max_num_seqs"] > 0) == (cap == 6)


def test_a_small_cache_makes_requests_wait_and_evictions_cost_more_without_prefix_caching():
    arrivals = traffic()._replace(output_tokens=np.full(300, 400.0))
    roomy, small, uncached = (
        simulate(arrivals, Engine(256, 8192, tokens, caching), SPEED)
        for tokens, caching in ((10**9, True), (8000, True), (8000, False))
    )
    assert roomy.blocked_s["kv_cache_tokens"] == 0 < small.blocked_s["kv_cache_tokens"]
    assert small.work[1] <= 8000 < roomy.work[1]
    assert roomy.ended_at_s.max() < small.ended_at_s.max() < uncached.ended_at_s.max()


def test_a_request_larger_than_the_cache_runs_alone():
    served = simulate(traffic(requests=20), Engine(256, 8192, 10, enable_prefix_caching=True), SPEED)
    assert served.work[0] == 1
    assert (served.admitted_at_s[1:] >= served.ended_at_s[:-1]).all()
