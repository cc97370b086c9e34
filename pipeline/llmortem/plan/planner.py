"""Each deployment's plan: what it can take as it is, or what a change would do."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import duckdb
import polars as pl

from llmortem.lake.notes import Notes
from llmortem.model.queue import Engine
from llmortem.model.speed import fit_speed
from llmortem.plan.cost import Cost, Replicas, cost_of, replicas_of
from llmortem.plan.engine import AS_IT_IS, Change, engine_of
from llmortem.plan.forecast import MOST_REQUESTS, Forecaster, Prediction, Range
from llmortem.plan.headroom import BusiestHour, Gain, Headroom, Objective, objectives_of
from llmortem.plan.history import History, read_history
from llmortem.plan.selection import rows
from llmortem.plan.tuning import Observed
from llmortem.settings import Settings
from llmortem.times.typed import Span

# The check fits on five days of a week, and predicts the other two.
_FITTED_SHARE, _SHORTEST_CHECKED = 5 / 7, timedelta(minutes=20)
# Work this many times past what was seen, or a range this wide, calls for a load test.
_FAR_BEYOND, _WIDE = 2, 2
_LOAD_TEST_S = 600
_FAILED_CHECK = 1.25


@dataclass(frozen=True)
class Check:
    """Means over the end of the period, as (predicted, observed), from a model that was fitted before it."""

    since: datetime
    figures: dict[str, tuple[float, float]]


@dataclass(frozen=True)
class LoadTest:
    """What one replica should be sent, for the model to see the work that it now guesses at."""

    model: str | None
    concurrency: int
    requests: int
    prefix_tokens: int
    prompt_tokens: int
    """Those after the shared prefix."""
    output_tokens: int
    most_batch_seen: float


@dataclass(frozen=True)
class Plan:
    deployment: str
    since: datetime
    until: datetime
    change: Change
    unknown_because: str | None = None
    """Why there is no `after`."""
    remarks: list[str] = field(default_factory=list)
    replicas: tuple[int, int] | None = None
    """The fewest and the most that served at once."""
    requests: int | None = None
    engine: Engine | None = None
    assumed_settings: list[str] = field(default_factory=list)
    prompt_weight: float | None = None
    before: Prediction | None = None
    after: Prediction | None = None
    load_test: LoadTest | None = None
    check: Check | None = None
    objectives: list[Objective] = field(default_factory=list)
    headroom: Headroom | None = None
    gains: list[Gain] = field(default_factory=list)
    needs: Replicas | None = None
    cost: Cost | None = None


@dataclass(frozen=True)
class Planner:
    connection: duckdb.DuckDBPyConnection
    settings: Settings
    notes: Notes
    zone: ZoneInfo

    def deployments(self, span: Span) -> dict[str, tuple[Span, bool]]:
        """Those that generated tokens: from when to when, and whether they split prefill from decoding."""
        found = rows(self.connection, "deployments", since=span[0], until=span[1])
        return {name: ((since, until), is_split) for name, since, until, is_split in found.iter_rows()}

    def history(self, deployment: str, span: Span) -> History:
        excluded = [(rule, rule.span(self.zone)) for rule in self.notes.exclude if rule.caller is None]
        return read_history(self.connection, deployment, span, excluded)

    def plan(self, deployment: str, span: Span, change: Change, *, is_split: bool) -> Plan:
        if is_split:
            return Plan(deployment, *span, change, "Separate prefill and decode servers are not modelled.")
        history = self.history(deployment, span)
        plan = Plan(deployment, history.since, history.until, change, remarks=list(history.remarks))
        if (forecaster := forecaster_of(history)) is None:
            return replace(plan, unknown_because="It takes a few minutes of healthy traffic, in metrics or a log.")
        engine, assumed = engine_of(history.since_change)
        replicas = history.steps["replicas"].to_numpy()
        plan = replace(
            plan,
            replicas=(int(replicas.min()), int(replicas.max())),
            requests=round(history.steps["arrivals"].sum()) if history.has_requests else None,
            engine=engine,
            assumed_settings=assumed,
            prompt_weight=forecaster.prompt_weight,
            before=forecaster.predict(),
        )
        return self._as_it_is(plan, forecaster) if change == AS_IT_IS else _what_if(plan, forecaster)

    def _as_it_is(self, plan: Plan, forecaster: Forecaster) -> Plan:
        history, weight = forecaster.period.history, forecaster.prompt_weight
        objectives = objectives_of(forecaster, self.settings.objectives.of(plan.deployment))
        plan = replace(plan, after=plan.before, check=_check(forecaster.history), objectives=objectives)
        plan = replace(plan, cost=cost_of(self.connection, history, weight, self.settings.prices))
        hour = BusiestHour(forecaster, objectives)
        headroom = hour.headroom()
        is_doubtful = headroom.beyond > _FAR_BEYOND or _is_wide(headroom.traffic)
        return replace(
            plan,
            remarks=[*plan.remarks, *self._doubts(plan, history)],
            headroom=headroom,
            gains=hour.gains(headroom),
            needs=replicas_of(self.connection, history, weight, headroom, self.zone),
            load_test=_load_test(forecaster, headroom.batch) if is_doubtful else None,
        )

    def _doubts(self, plan: Plan, history: History) -> Iterator[str]:
        if self.settings.objectives.latency_s and not history.has_requests:
            yield "The objective for the whole answer is not tested. It takes metrics, or a log with access lines."
        means = [pair for name, pair in plan.check.figures.items() if name != "ttft_mean_s"] if plan.check else []
        if any(not 1 / _FAILED_CHECK < predicted / observed < _FAILED_CHECK for predicted, observed in means):
            yield (
                "The check failed, so do not rely on these figures. The end of the period is unlike its start: see "
                "`llmortem incidents`, and choose a steady period with --since and --until."
            )


def forecaster_of(history: History, most_requests: int = MOST_REQUESTS) -> Forecaster | None:
    """None where the history is too short."""
    blocks = pl.concat([history.blocks, history.busiest_blocks]).unique(["server", "started_at"])
    speed = fit_speed(blocks.sort("server", "started_at"))
    if speed is None or history.blocks.is_empty() or not history.since_change.steps["output_tokens"].sum():
        return None
    try:
        return Forecaster(history, speed, engine_of(history.since_change)[0], most_requests)
    except LookupError:
        return None


def _what_if(plan: Plan, forecaster: Forecaster) -> Plan:
    now = forecaster.deployment.engine
    then = plan.change.applied_to(now)
    if then.enable_prefix_caching and not now.enable_prefix_caching:
        return replace(plan, unknown_because="With prefix caching off, nothing shows how many prefixes would be found.")
    after, remarks = forecaster.predict(plan.change), list(plan.remarks)
    longest = forecaster.history.run.value("max_model_len")
    if then.kv_cache_tokens != now.kv_cache_tokens and isinstance(longest, int) and then.kv_cache_tokens < longest:
        remarks.append(f"vLLM will not start with a cache below its context length, which is {longest:,} tokens.")
    if then.kv_cache_tokens != now.kv_cache_tokens and forecaster.traffic.has_prefix_hits:
        remarks.append("Prefix hits are taken to stay as they are, though they rise and fall with the cache's size.")
    is_doubtful = not after.is_overloaded and (
        after.beyond > _FAR_BEYOND or _is_wide(after.figures["token_time_mean_s"])
    )
    return replace(
        plan, after=after, remarks=remarks, load_test=_load_test(forecaster, after.batch) if is_doubtful else None
    )


def _is_wide(figure: Range) -> bool:
    return (figure.high or 0) > _WIDE * (figure.low or 0)


def _check(history: History) -> Check | None:
    if history.until - history.since < _SHORTEST_CHECKED:
        return None
    split_at = history.steps["started_at"][int(_FITTED_SHARE * history.steps.height)].replace(second=0)
    later = history.between(split_at, history.until)
    forecaster = forecaster_of(history.between(history.since, split_at), MOST_REQUESTS // 2)
    if forecaster is None or later.blocks.is_empty():
        return None
    traffic = forecaster.traffic_of(later)
    if (played := forecaster.replay(traffic, AS_IT_IS)) is None:
        return None
    predicted, seen = forecaster.figures(played), Observed.in_steps(traffic.sampled_steps)
    observed = {"latency_mean_s": seen.latency_s, "ttft_mean_s": seen.ttft_s, "token_time_mean_s": seen.token_time_s}
    return Check(split_at, {name: (predicted[name], value) for name, value in observed.items() if value})


def _load_test(forecaster: Forecaster, batch: float) -> LoadTest:
    history, speed = forecaster.history, forecaster.deployment.speed
    arrivals = pl.col("arrivals")
    sizes = (pl.col("mean_prompt", "mean_computed", "mean_output") * arrivals).sum() / arrivals.sum()
    prompt, computed, output = forecaster.traffic.steps.select(sizes.clip(1)).row(0)
    answer_s = output * float(speed.step_s(batch, batch * prompt, batch * computed / output))
    return LoadTest(
        model=history.run.get("model"),
        concurrency=max(round(batch), 1),
        requests=int(float(f"{max(batch * _LOAD_TEST_S / answer_s, 10):.1g}")),
        prefix_tokens=max(round(prompt - computed), 0),
        prompt_tokens=round(computed),
        output_tokens=round(output),
        most_batch_seen=speed.most_batch,
    )
