"""The figures of `signals`. Each is a ratio of two sums over steps, so any set of steps gives it a value.

A figure's terms are written once, in SQL over a row `s`. DuckDB reads them as macros, and polars as expressions.
"""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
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
    terms: tuple[tuple[str, str], ...] = ()
    """Ways to work it out, best first. Each is a numerator and a denominator, summed over the steps that have both."""
    inferred_way: int | None = None
    """The index of the way that rests on a log's gauges. Gauges that read 0 throughout give no value."""
    quantile: tuple[str, float] | None = None
    """Instead of terms: a measure of `histograms`, and the share."""

    @cached_property
    def fractions(self) -> tuple[tuple["pl.Expr", "pl.Expr"], ...]:
        """The terms, for polars."""
        return tuple((expression(top), expression(bottom)) for top, bottom in self.terms)

    @property
    def value(self) -> "pl.Expr":
        """An aggregate over rows of `signals`, by the best way that they allow. Null where they allow none."""
        import polars as pl

        sums = (known_sums(top, bottom) for top, bottom in self.fractions)
        return pl.coalesce(
            pl.when(bottom > 0, top > 0 if way == self.inferred_way else top >= 0).then(top / bottom)
            for way, (top, bottom) in enumerate(sums)
        )

    @property
    def macro(self) -> str:
        """`value`, for DuckDB."""
        ways = []
        for way, (top, bottom) in enumerate(self.terms):
            top_sum, bottom_sum = (f"sum({term}) filter (isfinite(({top}) + ({bottom})))" for term in (top, bottom))
            ways.append(f"if({bottom_sum} > 0 and {top_sum} {'>' if way == self.inferred_way else '>='} 0, "
                        f"{top_sum} / {bottom_sum}, null)")  # fmt: skip
        return (
            f"-- {self.label}, as an aggregate over rows of `signals`.\n"
            f"create macro {self.name}(s) as coalesce({', '.join(ways)});\n"
        )


def expression(term: str) -> "pl.Expr":
    import polars as pl

    return pl.sql_expr(re.sub(r"\bs\.", "", term)).cast(pl.Float64)


def known_sums(top: "pl.Expr", bottom: "pl.Expr") -> tuple["pl.Expr", "pl.Expr"]:
    """The two sums of a fraction, over the steps that have both."""
    import polars as pl

    is_known = (top + bottom).is_finite()
    return pl.when(is_known).then(top).sum(), pl.when(is_known).then(bottom).sum()


def _over(top: str, bottom: str) -> tuple[str, str]:
    return f"s.{top}", f"s.{bottom}"


def _mean(gauge: str) -> tuple[str, str]:
    return f"s.{gauge}", "1"


_REQUESTS, _OUTPUT = "s.requests", "s.output_tokens"
# Logs hold no latencies. By Little's law, the time spent by all of them is the running and waiting counts added up.
_RUNNING_S = f"s.running * {STEP_S}"
IN_FLIGHT_S = f"(s.running + coalesce(s.waiting, 0)) * {STEP_S}"
_REPORTED_MISSES = "case when s.reported_hit_ratio > 0.99 then 0.01 else 1 - s.reported_hit_ratio end"
_LOGGED_PROMPT_TOKENS = f"s.computed_tokens / {_REPORTED_MISSES}"
# With prefix caching off nothing is looked up, which is a hit rate of 0.
_LOOKED_UP = "case when s.prefix_queries = 0 then coalesce(s.prompt_tokens, 0) else s.prefix_queries end"

LATENCY = Measure("latency_mean_s", "Mean latency", "latency", "s", 0.02, (
    _over("latency_sum_s", "latency_count"), (IN_FLIGHT_S, _REQUESTS),
), inferred_way=1)  # fmt: skip
CLIENT_LATENCY = Measure("client_latency_mean_s", "Mean latency at the client", "latency", "s", 0.02, (
    _over("client_sum_s", "client_count"),
))  # fmt: skip
TTFT = Measure("ttft_mean_s", "Mean time to first token", "latency", "s", 0.03, (_over("ttft_sum_s", "ttft_count"),))
TOKEN_TIME = Measure("time_per_token_s", "Time per output token", "latency", "s", 0.0002, (
    _over("decoding_s", "output_tokens"), (_RUNNING_S, _OUTPUT),
), inferred_way=1)  # fmt: skip
TOKEN_TAIL = Measure(
    "token_time_p99_s", "p99 time between tokens", "latency", "s", 0.05, quantile=("token_time_s", 0.99)
)
PROMPT_LENGTH = Measure("prompt_tokens", "Prompt length", "traffic", "tokens", 16, (
    _over("prompt_sum_tokens", "size_count"), _over("prompt_tokens", "requests"), (_LOGGED_PROMPT_TOKENS, _REQUESTS),
), inferred_way=2)  # fmt: skip
ANSWER_LENGTH = Measure("answer_tokens", "Answer length", "traffic", "tokens", 1, (
    _over("output_sum_tokens", "size_count"), (_OUTPUT, _REQUESTS),
))  # fmt: skip
PREFIX_HITS = Measure("prefix_hit_ratio", "Prefix cache hits", "signal", "ratio", 0.05, (
    ("s.prefix_hits", _LOOKED_UP),
    ("s.prompt_tokens - s.computed_tokens", "s.prompt_tokens"),
    _mean("reported_hit_ratio"),
))  # fmt: skip
RUNNING = Measure("running", "Requests running", "signal", "requests", 0.5, (_mean("running"),))
WAITING = Measure("waiting", "Requests waiting", "signal", "requests", 0.5, (_mean("waiting"),))
PROMPT_WORK = Measure("computed_per_output_token", "Prompt work per output token", "signal", "requests", 0.1, (
    _over("computed_tokens", "output_tokens"),
))  # fmt: skip
DRAFT_ACCEPTANCE = Measure("draft_acceptance_ratio", "Draft acceptance", "signal", "ratio", 0.05, (
    _over("accepted_tokens", "draft_tokens"), _mean("reported_acceptance_ratio"),
))  # fmt: skip

MEASURES = (
    LATENCY,
    Measure("latency_p50_s", "Median latency", "latency", "s", 0.02, quantile=("latency_s", 0.5)),
    Measure("latency_p95_s", "p95 latency", "latency", "s", 0.05, quantile=("latency_s", 0.95)),
    Measure("latency_p99_s", "p99 latency", "latency", "s", 0.05, quantile=("latency_s", 0.99)),
    CLIENT_LATENCY,
    TTFT,
    Measure("ttft_p95_s", "p95 time to first token", "latency", "s", 0.1, quantile=("ttft_s", 0.95)),
    Measure("ttft_p99_s", "p99 time to first token", "latency", "s", 0.2, quantile=("ttft_s", 0.99)),
    TOKEN_TIME,
    TOKEN_TAIL,
    PROMPT_LENGTH,
    ANSWER_LENGTH,
    PROMPT_WORK,
    Measure("queue_mean_s", "Time in the queue", "signal", "s", 0.03, (_over("queue_sum_s", "phase_count"),)),
    Measure("prefill_mean_s", "Time in prefill", "signal", "s", 0.01, (_over("prefill_sum_s", "phase_count"),)),
    Measure("decode_mean_s", "Time in decoding", "signal", "s", 0.02, (_over("decode_sum_s", "phase_count"),)),
    Measure("computed_tokens", "Prompt tokens computed", "signal", "tokens", 16, (
        _over("computed_tokens", "requests"),
    )),
    PREFIX_HITS,
    DRAFT_ACCEPTANCE,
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

BY_NAME = {measure.name: measure for measure in MEASURES}


def signal_macros() -> str:
    return "".join(measure.macro for measure in MEASURES if measure.terms)
