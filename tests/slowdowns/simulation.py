"""A seeded fleet, simulated straight into rows of `signals`."""

import json
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import pairwise

import numpy as np
import polars as pl

from llmortem.detect.slowdowns.blocks import read_blocks, read_tails, sound
from llmortem.detect.slowdowns.describe import Describer, overlapping
from llmortem.detect.slowdowns.period import AT
from llmortem.detect.slowdowns.watch import Watch
from llmortem.incidents.slowdowns import explains
from llmortem.lake.tables import HISTOGRAMS, SERVER_RUNS, SIGNALS
from llmortem.settings import Objectives, Thresholds

START = datetime(2026, 3, 2, tzinfo=UTC)
MINUTE, HOUR, DAY = 6, 360, 8640
"""In steps of 10 s."""
STEP_S, REQUEST_S, PROMPT_TOKEN_S = 0.012, 0.0006, 0.00004
PROMPT, ANSWER, HITS, ACCEPTED, DRAFTS = 2000, 220, 0.8, 0.6, 2
PEAK_RATE, RATE_PER_REPLICA, MOST_BUSY = 14, 3.5, 0.9


@dataclass
class Fault:
    """From step `start` to `end`, `knob` is multiplied by `factor`: at once or gradually, everywhere or on one."""

    knob: str
    factor: float
    start: int
    end: int
    is_creep: bool = False
    is_on_one: bool = False


def _demand(rng, steps):
    """Requests a second: a daily cycle, quiet weekends, busier and calmer days, a slow drift, and bursts."""
    hour, day = np.arange(steps) % DAY / HOUR, np.arange(steps) // DAY
    daily = np.where(np.arange(day[-1] + 2) % 7 >= 5, 0.6, 1) * rng.lognormal(0, 0.08, day[-1] + 2)
    cycle = 0.15 + 0.85 * np.exp(-(((hour - 14) / 5) ** 2))
    rate = (
        PEAK_RATE
        * cycle
        * np.interp(np.arange(steps) / DAY - 0.5, np.arange(len(daily)), daily)
        * _drift(rng, steps, 0.06)
    )
    for start in rng.integers(0, steps, rng.poisson(6 * steps / DAY)):
        rate[start : start + rng.integers(3, 18)] *= rng.uniform(1.5, 3.5)
    return rate


def _drift(rng, steps, spread):
    knots = np.arange(0, steps + HOUR, HOUR // 2)
    return np.interp(np.arange(steps), knots, rng.lognormal(0, spread, len(knots)))


def _pods(rng, demand, rollouts):
    """Each pod's slot, first step, last step and version. The autoscaler acts on the last 10 minutes' mean rate."""
    steps = len(demand)
    seen = demand[: steps // 60 * 60].reshape(-1, 60).mean(axis=1)
    wanted = np.repeat(np.clip(np.ceil(np.r_[seen[0], seen] / RATE_PER_REPLICA), 2, 8), 60)[:steps]
    for slot in range(8):
        version = np.searchsorted(np.array(rollouts) + slot * 2 * MINUTE, np.arange(steps), side="right")
        state = np.where(wanted > slot, version, -1)
        edges = np.r_[0, np.flatnonzero(np.diff(state)) + 1, steps]
        yield from ((slot, int(a), int(b), int(state[a])) for a, b in pairwise(edges) if state[a] >= 0)


def simulate(seed, steps, faults=(), *, source="metrics", rollouts=None):
    """`signals` and `server_runs`. Metrics are scraped every 30 s; a log has only gauges and counts, every 10 s."""
    rng = np.random.default_rng(seed)
    demand, sizes = _demand(rng, steps), (_drift(rng, steps, 0.05), _drift(rng, steps, 0.05))
    harmless = sorted(rng.integers(0, steps, rng.poisson(2 * steps / (7 * DAY))))
    pods = list(_pods(rng, demand, harmless if rollouts is None else rollouts))
    replicas = np.zeros(steps)
    for _, first, last, _ in pods:
        replicas[first:last] += 1
    frames, runs = [], []
    for number, (slot, first, last, version) in enumerate(pods):
        at, name = np.arange(first, last), f"llm-{number:04}"
        knobs = {knob: np.ones(len(at)) for knob in ("rate", "prompt", "answer", "hits", "accepted", "step")}
        for fault in (fault for fault in faults if slot == 0 or not fault.is_on_one):
            height = (at - fault.start) / (fault.end - fault.start) if fault.is_creep else 1
            knobs[fault.knob] *= np.where((fault.start <= at) & (at < fault.end), fault.factor**height, 1)
        if first:
            # A new pod's cache is cold, and it compiles kernels for a minute or two.
            knobs["step"] *= np.where(at - first < rng.integers(6, 15), 1.8, 1)
            knobs["hits"] *= np.minimum((at - first + 1) / 12, 1)
        knobs["step"] *= rng.lognormal(0, 0.02)
        knobs["rate"] *= demand[at] / replicas[at]
        knobs["prompt"] *= sizes[0][at]
        knobs["answer"] *= sizes[1][at]
        frames.append(_observed(rng, at, _served(rng, knobs), source).with_columns(server=pl.lit(name)))
        started = START + timedelta(seconds=first * 10 - 120)
        settings = {"version": f"0.{30 + version}.0", "args": json.dumps({"model": "m"}), "engine": "vllm"}
        runs.append({"server": name, "started_at": started, "ready_at": started, "is_start_seen": True, **settings})
    signals = SIGNALS.conform(pl.concat(frames).with_columns(deployment=pl.lit("llm")))
    return signals.sort("started_at"), SERVER_RUNS.frame(runs)


def _served(rng, knobs):
    """A step takes a fixed time, plus a time for each request and prompt token in it. Work beyond capacity queues."""
    prompt, answer, hits, accepted = (
        usual * knobs[name]
        for usual, name in ((PROMPT, "prompt"), (ANSWER, "answer"), (HITS, "hits"), (ACCEPTED, "accepted"))
    )
    steps_per_answer = answer / (1 + DRAFTS * accepted)
    cost_s = knobs["step"] * (REQUEST_S * steps_per_answer + PROMPT_TOKEN_S * prompt * (1 - hits))
    arrived, capacity = rng.poisson(knobs["rate"] * 10), MOST_BUSY * 10 / cost_s
    surplus = np.cumsum(arrived - capacity)
    waiting = surplus - np.minimum(np.minimum.accumulate(surplus), 0)
    served = arrived - np.diff(waiting, prepend=0)
    step_s = STEP_S * knobs["step"] / (1 - np.minimum(served * cost_s / 10, MOST_BUSY))
    # Lengths vary about as much as their mean.
    prompts, answers = (rng.gamma(np.maximum(served, 1e-9), usual) for usual in (prompt, answer))
    decoding = answers * steps_per_answer / answer * step_s
    prefill = served * step_s + prompts * (1 - hits) * PROMPT_TOKEN_S * knobs["step"]
    queue = waiting * served / capacity * 10
    return pl.DataFrame({
        "requests": served, "prompt_tokens": prompts, "computed_tokens": prompts * (1 - hits), "output_tokens": answers,
        "decoding_s": decoding, "latency_count": served, "latency_sum_s": queue + prefill + decoding,
        "ttft_count": served, "ttft_sum_s": queue + prefill, "phase_count": served, "queue_sum_s": queue,
        "prefill_sum_s": prefill, "decode_sum_s": decoding, "size_count": served, "prompt_sum_tokens": prompts,
        "output_sum_tokens": answers, "prefix_queries": prompts, "prefix_hits": prompts * hits,
        "draft_tokens": answers / (1 + DRAFTS * accepted) * DRAFTS,
        "accepted_tokens": answers * (1 - 1 / (1 + DRAFTS * accepted)),
        "running": (running := rng.poisson((prefill + decoding) / 10).astype(float)), "waiting": waiting.round(),
        "kv_usage_ratio": np.minimum(running * (prompt * (1 - hits) + answer) / 400_000, 1),
    })  # fmt: skip


def _observed(rng, at, rows, source):
    if source == "logs":
        recent = max(int(1000 / max(rows["requests"].mean(), 1)), 1)
        hits, queries = (pl.col(name).rolling_sum(recent, min_samples=1) for name in ("prefix_hits", "prefix_queries"))
        logged = (
            "requests",
            "computed_tokens",
            "output_tokens",
            "draft_tokens",
            "accepted_tokens",
            "running",
            "waiting",
        )
        rows = rows.select(*logged, "kv_usage_ratio", reported_hit_ratio=hits / queries, resolution_s=10.0)
    else:
        # One scrape in fifty is missed, so the next covers twice the time.
        is_scraped = (at % 3 == 0) & (rng.random(len(at)) > 0.02)
        scrape, gauges = pl.Series(np.cumsum(is_scraped)), ("running", "waiting", "kv_usage_ratio")
        rows = rows.with_columns(
            pl.exclude(gauges).mean().over(scrape),
            pl.col(gauges).last().over(scrape),
            resolution_s=pl.len().over(scrape) * 10.0,
        )
    times = pl.Series(int(START.timestamp()) + at * 10) * 1_000_000
    # Nothing is collected for 20 minutes of every third day.
    return rows.with_columns(started_at=times.cast(pl.Datetime("us", "UTC"))).filter(
        pl.Series((at + 999) % (3 * DAY + 777) >= 120)
    )


def search(signals, runs, histograms=None, objectives=None):
    """The slowdowns that are no remarks, as the lake's stage finds them."""
    rows = sound(signals.with_columns(at=pl.col("started_at").dt.epoch("s"))).sort("at", "server")
    watch, histograms = Watch(), HISTOGRAMS.frame() if histograms is None else histograms
    for (hour,), blocks in read_blocks(rows, read_tails(histograms, objectives or Objectives()), runs).group_by(
        AT // 3600 * 3600, maintain_order=True
    ):
        watch.advance(blocks, hour, Thresholds())
    describer = Describer(
        "llm", None, lambda times: rows.filter(AT.is_between(*times, "left")), lambda *_: None, runs, Thresholds()
    )
    groups = (group for group in overlapping(watch.unsettled()) if group[0].is_alarm)
    found = [describer.describe(group, watch.memory.slow_times) for group in groups]
    found = [one for one in found if not one.is_remark]
    kept = [one for one in found if not any(explains(other, one) for other in found)]
    return sorted(kept, key=lambda one: one.start)


def stretches(slowdowns):
    """Cause, first step and last step of each."""
    zero = START.timestamp()
    return [(one.cause, (one.start - zero) / 10, (one.end - zero) / 10) for one in slowdowns]
