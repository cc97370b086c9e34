"""The figures that a comparison shows. Each is a ratio of two sums over the steps of `signals`."""

from dataclasses import dataclass
from typing import Literal

import polars as pl

STEP_S = 10
Kind = Literal["latency", "failures", "traffic", "signal"]
Unit = Literal["s", "tokens", "requests", "ratio", "per_s", "mhz"]


@dataclass(frozen=True, eq=False)
class Measure:
    name: str
    label: str
    kind: Kind
    unit: Unit
    smallest: float = 0
    """The least difference that matters, in its unit."""
    fractions: tuple[tuple[pl.Expr, pl.Expr], ...] = ()
    """Ways to work it out, best first. The first that both sides allow is used for both."""
    inferred_way: int | None = None
    """The index of the fraction that rests on a log's gauges."""
    quantile: tuple[str, float] | None = None
    """Instead of fractions: a column of `requests`, and the share."""


def known_sums(top: pl.Expr, bottom: pl.Expr) -> tuple[pl.Expr, pl.Expr]:
    """The two sums of a fraction, over the steps that have both."""
    is_known = (top + bottom).is_finite()
    return pl.when(is_known).then(top).sum(), pl.when(is_known).then(bottom).sum()


def _total(amount: pl.Expr) -> pl.Expr:
    return pl.when(amount.count() > 0).then(amount.sum())


def _over(top: str, bottom: str) -> tuple[pl.Expr, pl.Expr]:
    return pl.col(top), pl.col(bottom)


def _mean(gauge: str) -> tuple[pl.Expr, pl.Expr]:
    return pl.col(gauge), pl.lit(1.0)


_REQUESTS, _OUTPUT = pl.col("requests"), pl.col("output_tokens")
# Logs hold no latencies. By Little's law, the time spent by all of them is the running and waiting counts added up.
_RUNNING_S = pl.col("running") * STEP_S
_IN_FLIGHT_S = _RUNNING_S + pl.col("waiting").fill_null(0) * STEP_S
_LOGGED_PROMPT_TOKENS = pl.col("computed_tokens") / (1 - pl.col("reported_hit_ratio").clip(0, 0.99))

LATENCY = Measure("latency_mean_s", "Mean latency", "latency", "s", 0.02, (
    _over("latency_sum_s", "latency_count"), (_IN_FLIGHT_S, _REQUESTS),
), inferred_way=1)  # fmt: skip
CLIENT_LATENCY = Measure("client_latency_mean_s", "Mean latency at the client", "latency", "s", 0.02, (
    _over("client_sum_s", "client_count"),
))  # fmt: skip
TTFT = Measure("ttft_mean_s", "Mean time to first token", "latency", "s", 0.03, (_over("ttft_sum_s", "ttft_count"),))
TOKEN_TIME = Measure("time_per_token_s", "Time per output token", "latency", "s", 0.0002, (
    _over("decoding_s", "output_tokens"), (_RUNNING_S, _OUTPUT),
), inferred_way=1)  # fmt: skip
PROMPT_LENGTH = Measure("prompt_tokens", "Prompt length", "traffic", "tokens", 16, (
    _over("prompt_sum_tokens", "size_count"), _over("prompt_tokens", "requests"), (_LOGGED_PROMPT_TOKENS, _REQUESTS),
), inferred_way=2)  # fmt: skip
ANSWER_LENGTH = Measure("answer_tokens", "Answer length", "traffic", "tokens", 1, (
    _over("output_sum_tokens", "size_count"), (_OUTPUT, _REQUESTS),
))  # fmt: skip
PREFIX_HITS = Measure("prefix_hit_ratio", "Prefix cache hits", "signal", "ratio", 0.05, (
    _over("prefix_hits", "prefix_queries"),
    # With prefix caching off, nothing is looked up.
    (pl.col("prompt_tokens") - pl.col("computed_tokens"), pl.col("prompt_tokens")),
    _mean("reported_hit_ratio"),
))  # fmt: skip
RUNNING = Measure("running", "Requests running", "signal", "requests", 0.5, (_mean("running"),))
WAITING = Measure("waiting", "Requests waiting", "signal", "requests", 0.5, (_mean("waiting"),))
REQUEST_RATE = Measure("requests_per_s", "Requests finished", "traffic", "per_s")
OUTPUT_RATE = Measure("output_tokens_per_s", "Output tokens", "traffic", "per_s")
IN_FLIGHT = Measure("requests_in_flight", "Requests in flight", "traffic", "requests")
LOADS = {
    REQUEST_RATE: _total(_REQUESTS),
    OUTPUT_RATE: _total(_OUTPUT),
    # A gauge is blind between its readings, and the engine does not time a request that was aborted.
    IN_FLIGHT: pl.max_horizontal(_total(_IN_FLIGHT_S), _total(pl.col("latency_sum_s"))),
}
"""Totals over some steps, warm or not, to be divided by their seconds. Null where no step has the figure."""

MEASURES = (
    LATENCY,
    Measure("latency_p50_s", "Median latency", "latency", "s", 0.02, quantile=("latency_s", 0.5)),
    Measure("latency_p95_s", "p95 latency", "latency", "s", 0.05, quantile=("latency_s", 0.95)),
    Measure("latency_p99_s", "p99 latency", "latency", "s", 0.05, quantile=("latency_s", 0.99)),
    CLIENT_LATENCY,
    TTFT,
    Measure("ttft_p95_s", "p95 time to first token", "latency", "s", 0.1, quantile=("ttft_s", 0.95)),
    TOKEN_TIME,
    PROMPT_LENGTH,
    ANSWER_LENGTH,
    Measure("queue_mean_s", "Time in the queue", "signal", "s", 0.03, (_over("queue_sum_s", "phase_count"),)),
    Measure("prefill_mean_s", "Time in prefill", "signal", "s", 0.01, (_over("prefill_sum_s", "phase_count"),)),
    Measure("decode_mean_s", "Time in decoding", "signal", "s", 0.02, (_over("decode_sum_s", "phase_count"),)),
    Measure("computed_tokens", "Prompt tokens computed", "signal", "tokens", 16, (
        _over("computed_tokens", "requests"),
    )),
    PREFIX_HITS,
    Measure("draft_acceptance_ratio", "Draft acceptance", "signal", "ratio", 0.05, (
        _over("accepted_tokens", "draft_tokens"), _mean("reported_acceptance_ratio"),
    )),
    Measure("kv_usage_ratio", "KV cache usage", "signal", "ratio", 0.05, (_mean("kv_usage_ratio"),)),
    WAITING,
    Measure("preemptions_ratio", "Preemptions per request", "signal", "ratio", 0.005, (
        _over("preemptions", "requests"),
    )),
    Measure("kv_transfer_mean_s", "KV transfer time", "signal", "s", 0.005, (
        _over("kv_transfer_sum_s", "kv_transfer_count"),
    )),
    Measure("gpu_clock_mhz", "GPU clock", "signal", "mhz", 50, (_mean("gpu_clock_mhz"),)),
    Measure("cpu_throttled_ratio", "CPU periods throttled", "signal", "ratio", 0.05, (
        _over("cpu_throttled_periods", "cpu_periods"),
    )),
)  # fmt: skip


def value_of(measure: Measure, steps: pl.DataFrame) -> float | None:
    """Over some rows of `signals`, unweighted. None for a quantile, and where they do not show it."""
    if measure in LOADS:
        ways = [(LOADS[measure], pl.col("started_at").n_unique() * STEP_S)]
    else:
        ways = [known_sums(top, bottom) for top, bottom in measure.fractions]
    sums = (steps.select(top=top, bottom=bottom).row(0) for top, bottom in ways)
    return next((max(top / bottom, 0) for top, bottom in sums if bottom and top is not None), None)
