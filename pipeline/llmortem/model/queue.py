"""One engine's scheduler, simulated from event to event.

As in vLLM, running requests are served first. Waiting ones are admitted in order while the step's token budget, the cap
and the cache allow. A full cache evicts the newest request, which is computed again.
"""

import math
from dataclasses import dataclass, replace
from heapq import heappop, heappush
from typing import Literal, NamedTuple

import numpy as np

from llmortem.model.speed import Floats, SpeedModel

Limit = Literal["compute", "max_num_seqs", "kv_cache_tokens"]
# More requests than this in one step would be compute-bound on any engine.
_LARGEST_BATCH = 4096
# This share of a step's floor is spent reading the weights, and arithmetic is done meanwhile at no cost in time.
_HIDDEN_SHARE = 0.7
_HALVINGS = 14


@dataclass(frozen=True)
class Engine:
    """The settings that shape the queue, under vLLM's names."""

    max_num_seqs: int
    max_num_batched_tokens: int
    kv_cache_tokens: int
    enable_prefix_caching: bool


class Arrivals(NamedTuple):
    """Requests in the order of their arrival."""

    at_s: Floats
    computed_tokens: Floats
    prompt_tokens: Floats
    held_tokens: Floats
    """What the prompt takes of the cache. A prefix that running requests share counts once."""
    output_tokens: Floats


class Served(NamedTuple):
    """When each request passed each point."""

    queued_at_s: Floats
    """The end of the step in which it arrived. vLLM counts its time in the queue from there."""
    admitted_at_s: Floats
    first_token_at_s: Floats
    ended_at_s: Floats
    blocked_s: dict[Limit, float]
    """For how long each limit kept a request waiting."""
    work: Floats
    """The batch, the cached tokens and the prompt tokens of a step, as a mean over the generated tokens."""


def for_single_requests(
    speed: SpeedModel, computed: Floats, prompts: Floats, prompt_length: float, batch: float, budget: int
) -> SpeedModel:
    """Prompt costs under which these requests delay a batch by as much in all as the fit found.

    The fit saw only blocks with a mean `prompt_length`, and only the arithmetic that did not hide behind the weights.
    """
    hidden_s = _HIDDEN_SHARE * speed.floor_s
    fitted_s = computed.sum() * (speed.prompt_token_s + speed.attention_s * prompt_length)
    # Short prompts hide more of their cost, which the fit took for attention.
    attention_s = max(speed.attention_s * prompt_length - hidden_s / computed.mean(), 0)
    attention_s *= computed.sum() / (computed * prompts).sum()
    chunks, low, high = np.ceil(computed / budget), 0.0, (fitted_s + hidden_s * len(computed)) / computed.sum() * 2
    for _ in range(_HALVINGS):
        token_s = (low + high) / 2
        delays_s = computed * (token_s + attention_s * prompts) - chunks * max(hidden_s - token_s * batch, 0)
        low, high = (token_s, high) if delays_s.clip(0).sum() < fitted_s else (low, token_s)
    return replace(speed, prompt_token_s=low, attention_s=attention_s)


def simulate(arrivals: Arrivals, engine: Engine, speed: SpeedModel, tokens_per_step: float = 1) -> Served:
    """Steps that only decode are taken many at once. It makes few calls, even to `min`: they would double its time."""
    total, cache, budget = len(arrivals.at_s), engine.kv_cache_tokens, engine.max_num_batched_tokens
    cap = min(engine.max_num_seqs, budget, _LARGEST_BATCH)
    at = [*arrivals.at_s.tolist(), math.inf]
    to_compute, held = arrivals.computed_tokens.clip(1).tolist(), arrivals.held_tokens.tolist()
    steps_left = np.rint((arrivals.output_tokens - 1) / tokens_per_step).clip(1).astype(int).tolist()
    token_s = (speed.prompt_token_s + speed.attention_s * arrivals.prompt_tokens).tolist()
    sizes = np.arange(cap + 1)
    # A generated token takes the arithmetic of a prompt token, of which the fit has found a part.
    unused_s = _HIDDEN_SHARE * speed.floor_s - speed.prompt_token_s * sizes
    hidden_s, batch_s = (
        unused_s.clip(0).tolist(),
        (speed.step_s(sizes, 0, 0) + (-unused_s - speed.request_s * sizes).clip(0)).tolist(),
    )
    cached_token_s = speed.cached_token_s
    queued, admitted, first, ended = at[:total], [0.0] * total, [0.0] * total, [0.0] * total
    blocked_s: dict[Limit, float] = {"compute": 0.0, "max_num_seqs": 0.0, "kv_cache_tokens": 0.0}

    last_steps: dict[int, int] = {}  # of the decoding requests, the newest last
    endings: list[tuple[int, int]] = []
    evicted: list[tuple[int, float]] = []
    now = used = grown = uncomputed = tokens = batch_sum = cached_sum = prompt_sum = 0.0
    step = following = noticed = done = 0
    prefilling = -1
    while done < total:
        batch = len(last_steps)
        if not batch and prefilling < 0 and not evicted:
            now, used = max(now, at[following]), 0.0
        while batch > 1 and used + batch * tokens_per_step > cache:
            request, last_step = last_steps.popitem()
            held[request] += (steps_left[request] - (last_step - step)) * tokens_per_step
            steps_left[request] = last_step - step
            used -= held[request]
            evicted.append((request, grown))
            batch -= 1

        room, prompt_s = float(budget - batch), 0.0
        prefilled: list[int] = []
        limit: Limit | None = "compute"
        while room > 0:
            if prefilling < 0:
                request = evicted[-1][0] if evicted else following
                if at[request] > now:
                    limit = None
                    break
                running = batch + len(prefilled)
                if running >= cap:
                    limit = "max_num_seqs"
                    break
                if running and used + held[request] + (running + 1) * tokens_per_step > cache:
                    limit = "kv_cache_tokens"
                    break
                if evicted:
                    # With prefix caching, it finds those of its blocks that the others have not grown into.
                    lost = grown - evicted.pop()[1] + 1 if engine.enable_prefix_caching else math.inf
                    uncomputed = min(held[request], lost)
                else:
                    admitted[request], uncomputed = now, to_compute[request]
                    following += 1
                prefilling = request
                used += held[request]
            chunk = uncomputed if uncomputed < room else room
            uncomputed -= chunk
            room -= chunk
            prompt_s += chunk * token_s[prefilling]
            if uncomputed <= 0:
                prefilled.append(prefilling)
                prefilling = -1

        step_s, growth, steps = batch_s[batch] + cached_token_s * used, batch * tokens_per_step, 1
        computed, prompt_s = budget - batch - room, prompt_s - hidden_s[batch] if prompt_s > hidden_s[batch] else 0
        if not computed:
            most: float = endings[0][0] - step
            if batch > 1 and (until_full := (cache - used) // growth) < most:
                most = until_full
            if limit is None and (until_arrival := (at[following] - now) / step_s + 1) < most:
                most = until_arrival
            steps = int(most) if most > 1 else 1
        took_s = steps * (step_s + cached_token_s * growth * (steps - 1) / 2) + prompt_s
        now += took_s
        if limit:
            blocked_s[limit] += took_s
        while at[noticed] <= now:
            step_end = at[noticed] + step_s + prompt_s
            queued[noticed] = step_end if step_end < now else now
            noticed += 1
        tokens += steps * batch
        batch_sum += steps * batch * batch
        cached_sum += steps * batch * (used + growth * steps / 2)
        prompt_sum += batch * computed
        step += steps
        used += steps * growth
        grown += steps * growth

        for request in prefilled:
            first[request] = first[request] or now
            last_steps[request] = step + steps_left[request]
            heappush(endings, (last_steps[request], request))
        # An evicted request leaves an entry behind that no longer holds.
        while endings and (endings[0][0] <= step or last_steps.get(endings[0][1]) != endings[0][0]):
            last_step, request = heappop(endings)
            if last_steps.get(request) == last_step:
                del last_steps[request]
                used -= held[request] + steps_left[request] * tokens_per_step
                ended[request] = now
                done += 1
    work = np.array([batch_sum, cached_sum, prompt_sum]) / max(tokens, 1)
    return Served(np.minimum(queued, admitted), np.array(admitted), np.array(first), np.array(ended), blocked_s, work)
