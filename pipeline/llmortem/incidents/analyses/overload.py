"""An overloaded server in a few figures, and how fast it would be with a larger or smaller batch."""

import math
from bisect import bisect_right
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, Self

import polars as pl

from llmortem.lake.tables import SERVER_RUNS
from llmortem.measures.definitions import STEP_S
from llmortem.model.speed import Z90, Floats, SpeedModel, fit_speed, terms
from llmortem.model.work import blocks_of

# Answers differ in length, so their mean time must stay this far inside the deadline.
DEADLINE_SHARE = 0.8
# How speed follows the batch shows only if this many tokens were generated at half the load or less.
_FEWEST_LIGHT_TOKENS = 200
# An overload may last only a minute, and the model needs several blocks.
_BLOCK_S, _STEADY = 10, 1.3
# Requests fail when most are in flight.
_BUSY_QUANTILE = 0.75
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
    speed: SpeedModel | None
    """None without lighter traffic to show how speed follows the batch."""
    context_tokens: float
    prompt_ratio: float
    """What each running request holds of the cache, and the prompt tokens computed for each of its steps."""
    answer_tokens: float | None
    is_length_known: bool
    """False where no answer like the failed ones finished. `answer_tokens` is then only a lower bound."""
    deadline_s: float | None

    def token_s(self, batch: float) -> float:
        """The measured time, changed by as much as the model's. Without a model, the worst case."""
        measured = self.running / self.tokens_per_s
        if self.speed is None:
            return measured * max(batch / self.running, 1)
        return measured * float(self._work(batch) @ self.speed.costs / (self._work(self.running) @ self.speed.costs))

    def throughput(self, batch: float) -> float:
        return batch / self.token_s(batch)

    def latency_s(self, in_flight: float, batch: float) -> float | None:
        """By Little's law, with at most `batch` of them running."""
        return self.answer_tokens and in_flight * self.answer_tokens / self.throughput(min(batch, in_flight))

    def is_in_time(self, in_flight: float, batch: float) -> bool:
        latency_s = self.latency_s(in_flight, batch)
        return bool(latency_s and self.deadline_s and latency_s <= DEADLINE_SHARE * self.deadline_s)

    def at_worst(self, batch: float) -> Self:
        """With the slowest model at that batch that the data allow."""
        if self.speed is None:
            return self
        return replace(self, speed=self.speed.between(self._work(self.running), self._work(batch), Z90))

    def _work(self, batch: float) -> Floats:
        length = self.speed.prompt_length if self.speed else 0
        return terms(batch, batch * self.context_tokens, batch * self.prompt_ratio, length)

    @property
    def most_in_time(self) -> int | None:
        """How many requests can be in flight and meet the deadline. 0 if not even one alone would."""
        if not (self.deadline_s and self.answer_tokens):
            return None
        token_budget_s = DEADLINE_SHARE * self.deadline_s / self.answer_tokens
        most = token_budget_s * self.tokens_per_s
        if most >= self.running or self.speed is None:
            return max(int(most), 1)
        return bisect_right(range(1, math.ceil(self.running)), token_budget_s, key=self.token_s)


def measure_overload(
    incident_id: str, during: tuple[datetime, datetime], steps: pl.DataFrame, requests: pl.DataFrame
) -> Overload | None:
    """`steps` are the run's rows of `signals`, and `requests` the server's, within an hour of the incident."""
    steps = steps.filter(_RUNNING.is_not_null(), _OUTPUT.is_not_null()).sort("started_at")
    loaded = steps.filter(pl.col("started_at").is_between(*during), _RUNNING > 0)
    loaded = loaded.filter(_IN_FLIGHT.quantile(0.9) / 2 <= _IN_FLIGHT)
    running, in_flight, output = loaded.select(
        _RUNNING.mean(), _IN_FLIGHT.quantile(_BUSY_QUANTILE).alias("all"), _OUTPUT.mean()
    ).row(0)
    if not output:
        return None
    failed = requests.filter(pl.col("incident_id") == incident_id)
    tokens, is_known = _answer_tokens(failed, requests, loaded, during)
    # The gauges are added up over a server's engines, so its blocks are taken as one engine's too.
    blocks = blocks_of(steps.filter(_is_steady()), SERVER_RUNS.frame(), _BLOCK_S)
    light = steps.filter(running / 2 >= _IN_FLIGHT)
    # The overload is unlike the rest of the run, and is no fault of the engine's.
    speed = fit_speed(blocks, trusts_blocks=True) if light["output_tokens"].sum() >= _FEWEST_LIGHT_TOKENS else None
    busy = blocks_of(loaded, SERVER_RUNS.frame(), _BLOCK_S)
    per_request = (pl.col("cached_tokens", "prompt_tokens") / pl.col("batch") * pl.col("steps")).sum() / pl.sum("steps")
    context, prompt_ratio = busy.select(per_request.fill_nan(0)).row(0)
    return Overload(
        running=running,
        in_flight=max(round(in_flight), running),
        tokens_per_s=output / STEP_S,
        speed=speed,
        context_tokens=context,
        prompt_ratio=prompt_ratio,
        answer_tokens=tokens,
        is_length_known=is_known,
        deadline_s=_deadline_s(failed),
    )


def _is_steady() -> pl.Expr:
    """In a step in which the load jumps, most tokens come from a larger batch than the mean shows."""
    batch = pl.col("decoding_s").clip(STEP_S)
    is_like = ((batch / batch.shift(by)).is_between(1 / _STEADY, _STEADY) for by in (-1, 1))
    return pl.any_horizontal(*is_like, batch.is_null())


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
