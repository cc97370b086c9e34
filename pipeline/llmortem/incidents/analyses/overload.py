"""An overloaded server in a few figures, and how fast it would be with a larger or smaller batch."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

import polars as pl

from llmortem.measures.definitions import STEP_S, TOKEN_TIME
from llmortem.measures.load import value_of

# Answers differ in length, so their mean time must stay this far inside the deadline.
DEADLINE_SHARE = 0.8
_FEWEST_LIGHT_STEPS, _FEWEST_LIGHT_TOKENS = 3, 200
# However flat the measured curve is, a batch of twice the size takes at least this much longer a step.
_LEAST_SLOPE = 0.1
# Aborts show a deadline only if there are several, and nearly all come after the same time.
_FEWEST_ABORTS, _SAME_TIME = 5, 1.1
_RUNNING, _OUTPUT = pl.col("running"), pl.col("output_tokens")
_IN_FLIGHT = _RUNNING + pl.col("waiting").fill_null(0)


@dataclass(frozen=True)
class Overload:
    running: float
    in_flight: float
    """Running and waiting."""
    tokens_per_s: float
    """Output throughput, which has paid for the prompts too."""
    fixed_s: float | None
    """The part of a token's time that does not grow with the batch. None without lighter traffic to show it."""
    answer_tokens: float | None
    is_length_known: bool
    """False where no answer like the failed ones finished. `answer_tokens` is then only a lower bound."""
    deadline_s: float | None

    def token_s(self, batch: float) -> float:
        """A line through the time per token under light load and under this one. Without the first, the worst case."""
        measured = self.running / self.tokens_per_s
        if self.fixed_s is None:
            return measured * max(batch / self.running, 1)
        return self.fixed_s + (measured - self.fixed_s) * batch / self.running

    def throughput(self, batch: float) -> float:
        return batch / self.token_s(batch)

    def latency_s(self, in_flight: float, batch: float) -> float | None:
        """By Little's law, with at most `batch` of them running."""
        return self.answer_tokens and in_flight * self.answer_tokens / self.throughput(min(batch, in_flight))

    def is_in_time(self, in_flight: float, batch: float) -> bool:
        latency_s = self.latency_s(in_flight, batch)
        return bool(latency_s and self.deadline_s and latency_s <= DEADLINE_SHARE * self.deadline_s)

    @property
    def most_in_time(self) -> int | None:
        """How many requests can be in flight and meet the deadline. 0 if not even one alone would."""
        if not (self.deadline_s and self.answer_tokens):
            return None
        token_budget_s = DEADLINE_SHARE * self.deadline_s / self.answer_tokens
        most = token_budget_s * self.tokens_per_s
        if most >= self.running or self.fixed_s is None:
            return max(int(most), 1)
        return max(int(self.running * (token_budget_s - self.fixed_s) / (self.token_s(self.running) - self.fixed_s)), 0)


def measure_overload(
    incident_id: str, during: tuple[datetime, datetime], steps: pl.DataFrame, requests: pl.DataFrame
) -> Overload | None:
    """`steps` are the run's rows of `signals`, and `requests` the server's, within an hour of the incident."""
    steps = steps.filter(_RUNNING.is_not_null(), _OUTPUT.is_not_null())
    loaded = steps.filter(pl.col("started_at").is_between(*during), _RUNNING > 0)
    loaded = loaded.filter(_IN_FLIGHT.quantile(0.9) / 2 <= _IN_FLIGHT)
    running, in_flight, output = loaded.select(_RUNNING.mean(), _IN_FLIGHT.median().alias("all"), _OUTPUT.mean()).row(0)
    if not output:
        return None
    failed = requests.filter(pl.col("incident_id") == incident_id)
    tokens, is_known = _answer_tokens(failed, requests, loaded, during)
    fixed_s = _fixed_s(steps, running, running * STEP_S / output)
    return Overload(
        running, max(round(in_flight), running), output / STEP_S, fixed_s, tokens, is_known, _deadline_s(failed)
    )


def _fixed_s(steps: pl.DataFrame, running: float, token_s: float) -> float | None:
    light = steps.filter(running / 2 >= _IN_FLIGHT)
    tokens, weighted = light.select(_OUTPUT.sum(), (_OUTPUT * _RUNNING.clip(1)).sum().alias("weighted")).row(0)
    light_s = value_of(TOKEN_TIME, light)
    if (
        light.height < _FEWEST_LIGHT_STEPS
        or tokens < _FEWEST_LIGHT_TOKENS
        or not light_s
        or weighted >= running * tokens
    ):
        return None
    slope = (token_s - light_s) / (running - weighted / tokens)
    return float(min(max(token_s - slope * running, 0), token_s * (1 - _LEAST_SLOPE)))


def _deadline_s(failed: pl.DataFrame) -> float | None:
    timeouts, aborts = (failed.filter(symptom=name)["latency_s"].drop_nulls() for name in ("timeout", "aborted"))
    low, high = (aborts.quantile(share) or 0 for share in (0.25, 0.75))
    times = timeouts if len(timeouts) or len(aborts) < _FEWEST_ABORTS or high > _SAME_TIME * low else aborts
    return times.quantile(0.5, "linear") or None


def _answer_tokens(
    failed: pl.DataFrame, requests: pl.DataFrame, loaded: pl.DataFrame, during: tuple[datetime, datetime]
) -> tuple[float | None, bool]:
    """Short requests finish while long ones time out, so the mean of all that finished would be too low."""
    length = pl.col("completion_tokens")
    finished = requests.filter(length > 0, pl.col("symptom").is_in(["timeout", "aborted"]).not_().fill_null(True))
    if limits := failed["max_tokens"].drop_nulls().unique().to_list():
        finished = finished.filter(pl.col("max_tokens").is_in(limits))
    then = finished.filter(pl.col("started_at") <= during[1], pl.col("ended_at") >= during[0])
    usual: Any = (then if then.height else finished).select(length.mean()).item()
    if usual is None and not limits:
        # Only the engine's count of finished answers will do. A log's access lines count abandoned ones too.
        tokens, answers = loaded.select(pl.sum("output_sum_tokens", "size_count")).row(0)
        usual = tokens / answers if answers else None
    reached = failed.select(pl.coalesce(length, "chunks").quantile(0.9)).item() or 0
    if usual:
        return max(usual, reached), True
    generated = float(loaded["output_tokens"].sum())
    return max(reached, generated / failed.height) if failed.height else None, False
