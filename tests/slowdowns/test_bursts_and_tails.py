"""What a mean hides: bursts that a scrape averages away, pauses, and missed objectives."""

import numpy as np
import polars as pl
import pytest

from llmortem.incidents.slowdown_words import evidence
from llmortem.lake.tables import HISTOGRAMS, SERVER_RUNS, SIGNALS
from llmortem.settings import Objectives
from tests.slowdowns.simulation import HOUR, MINUTE, START, search

RATE, PROMPT, ANSWER, STEP_S, PREFILL_S = 30, 300, 50, 0.022, 0.04
"""The rate is per 10 s."""
CALM = {"slow_share": 0.0, "prefill_s": PREFILL_S, "queue_s": 0.01, "late_share": 0.0}


def served(change, since, until, rate=RATE, hours=3):
    """One server, scraped every minute. `slow_share` of its tokens take 1.5 s."""
    at = np.arange(hours * HOUR)
    knobs = {name: np.where((since <= at) & (at < until), change.get(name, calm), calm) for name, calm in CALM.items()}
    requests = np.repeat(np.random.default_rng(1).poisson(6 * rate, len(at) // 6) / 6, 6)
    tokens, first_s = requests * ANSWER, requests * (knobs["prefill_s"] + knobs["queue_s"])
    decoding_s = tokens * (STEP_S + knobs["slow_share"] * 1.5)
    keys = {"started_at": pl.Series(START.timestamp() * 1e6 + at * 1e7).cast(pl.Int64).cast(pl.Datetime("us", "UTC"))}
    keys |= {"server": "a", "deployment": "llm"}
    signals = pl.DataFrame({
        **keys, **dict.fromkeys(("requests", "ttft_count", "latency_count", "phase_count", "size_count"), requests),
        **dict.fromkeys(("prompt_tokens", "computed_tokens", "prompt_sum_tokens"), requests * PROMPT),
        "output_tokens": tokens, "output_sum_tokens": tokens, "decoding_s": decoding_s, "ttft_sum_s": first_s,
        "latency_sum_s": first_s + decoding_s, "prefill_sum_s": requests * knobs["prefill_s"], "running": 3.0,
        "queue_sum_s": requests * knobs["queue_s"], "waiting": 0.0, "kv_usage_ratio": 0.01, "resolution_s": 60.0,
    })  # fmt: skip
    buckets = (
        ("token_time_s", 0.01, 0.025, tokens * (1 - knobs["slow_share"])),
        ("token_time_s", 1.0, 2.5, tokens * knobs["slow_share"]),
        ("ttft_s", 0.02, 0.04, requests * (1 - knobs["late_share"])),
        ("ttft_s", 0.5, 0.75, requests * knobs["late_share"]),
    )
    histograms = pl.concat(
        pl.DataFrame({**keys, "measure": measure, "lower": lower, "upper": upper, "count": count, "source": "metrics"})
        for measure, lower, upper, count in buckets
    )
    return SIGNALS.conform(signals), SERVER_RUNS.frame(), HISTOGRAMS.conform(histograms.filter(pl.col("count") > 0))


PAUSES = {"slow_share": 0.002, "queue_s": 0.12, "prefill_s": 0.05}
BURSTS = {"slow_share": 0.04, "queue_s": 3, "prefill_s": 0.8}


@pytest.mark.parametrize(
    ("change", "minutes", "rate", "named"),
    [
        (PAUSES, 40, RATE, [("engine_slowdown", "tail")]),
        (PAUSES | {"prefill_s": 0.3}, 40, RATE, []),
        (PAUSES, 3, RATE, []),
        (BURSTS, 10, RATE, [("traffic_surge", "bursts")]),
        (BURSTS, 10, 0.02, []),
    ],
    ids=["pauses", "slow tokens that prompts explain", "brief pauses", "bursts", "one request"],
)
def test_slow_tokens_are_the_engines_fault_only_if_no_prompts_explain_them(change, minutes, rate, named):
    found = search(*served(change, 2 * HOUR, 2 * HOUR + minutes * MINUTE, rate))
    assert [(one.cause, one.rule) for one in found] == named


@pytest.mark.parametrize(("hours", "minutes", "is_incident"), [(2, 3, True), (7, 3, False), (7, 10, True)])
def test_a_short_surge_is_news_only_in_the_first_hours(hours, minutes, is_incident):
    found = search(*served(BURSTS, hours * HOUR, hours * HOUR + minutes * MINUTE, hours=hours + 1))
    assert [one.cause for one in found] == ["traffic_surge"] * is_incident


def test_a_mild_wait_is_an_incident_only_if_it_misses_an_objective():
    data = served({"late_share": 0.2, "queue_s": 0.1}, 2 * HOUR, 2 * HOUR + 20 * MINUTE)
    assert search(*data) == search(*data, Objectives(ttft_s=1)) == []
    (slowdown,) = search(*data, Objectives(ttft_s=0.5))
    assert slowdown.end - slowdown.start == 1200
    assert any("missed a time objective" in text for _, text in evidence(slowdown))
