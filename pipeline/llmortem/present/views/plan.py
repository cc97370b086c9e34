"""A plan, in words and as JSON."""

import shlex
from collections.abc import Iterator
from dataclasses import asdict, astuple
from datetime import datetime
from itertools import groupby
from typing import Any
from zoneinfo import ZoneInfo

import msgspec

from llmortem.plan.cost import Cost, Replicas
from llmortem.plan.engine import UNLIMITED_CACHE
from llmortem.plan.forecast import FIGURES, OVERLOADED_WAIT_S, Prediction, Range
from llmortem.plan.headroom import Headroom, Objective
from llmortem.plan.planner import Check, LoadTest, Plan
from llmortem.present.views.document import Block, Item, Tone, stretch, with_text
from llmortem.text.words import MISSING, count, share, target, timing

_LABELS = dict(
    zip(FIGURES, ("Mean latency", "p95 latency", "Mean first token", "p95 first token", "Time per token"), strict=True)
)
_OBJECTIVES = {"ttft_s": "first token", "latency_s": "whole answer", "token_time_s": "time per token"}
_COUNTED = {"ttft_s": "first tokens", "latency_s": "whole answers", "token_time_s": "further tokens"}
LIMITS = {"compute": "Compute", "max_num_seqs": "The cap on running requests", "kv_cache_tokens": "The KV cache"}
_MOST_CALLERS = 5


def plan_json(plan: Plan) -> dict[str, Any]:
    """The figures at the top are those after the change."""
    rest = {name: value for name, value in asdict(plan).items() if name not in ("before", "after")}
    if plan.check:
        pairs = plan.check.figures.items()
        rest["check"]["figures"] = {name: {"predicted": guess, "observed": seen} for name, (guess, seen) in pairs}
    whole = {"deployment": plan.deployment, **_figures_json(plan.after), "before": _figures_json(plan.before), **rest}
    return dict(msgspec.to_builtins(whole))


def _figures_json(prediction: Prediction | None) -> dict[str, Any]:
    figures = prediction.figures if prediction else dict.fromkeys(FIGURES, Range())
    return {name: asdict(figure) for name, figure in figures.items()} | {
        "is_overloaded": prediction.is_overloaded if prediction else None
    }


def plan_blocks(plan: Plan, zone: ZoneInfo) -> list[Block]:
    period = stretch(plan.since, plan.until, zone.key)
    items = [Item(period + (f", {count(plan.requests, 'request')}" if plan.requests else ""), "Period")]
    remarks = [Item(remark, "Note") for remark in plan.remarks]
    if plan.before is None or plan.after is None:
        return [Block(f"{plan.deployment}: no plan. {plan.unknown_because}", [*items, *remarks], "warning")]
    items.append(Item(_setup(plan), "Now"))
    if plan.headroom:
        heading, tone = _capacity(plan.headroom)
        items += [Item(_time(figure), _LABELS[name]) for name, figure in plan.after.figures.items() if figure.value]
        items += _capacity_items(plan, zone)
    else:
        heading, tone = _outcome(plan.before, plan.after)
        items += [Item(_changes(plan), "Change"), *_side_by_side(plan.before, plan.after)]
    if plan.load_test:
        items += _load_test(plan.load_test)
    return [Block(f"{plan.deployment}: {heading}", [*items, *remarks], tone)]


def times(factor: float) -> str:
    return f"{factor:,.0f}" if factor >= 10 else f"{factor:.1f}" if factor >= 0.995 else f"{factor:.2g}"


def objectives_in_words(objectives: list[Objective]) -> str:
    words = (
        ", and ".join(
            f"{target(goal.share)} of {_COUNTED[goal.name]} within {timing(goal.limit_s)}" for goal in objectives
        )
        + "."
    )
    return f"Assumed: {words} Set your own under [objectives]." if objectives[0].is_assumed else words


def _time(figure: Range) -> str:
    if figure.value is None or figure.low is None:
        return MISSING
    within = f"{timing(figure.low)} to {timing(figure.high)}" if figure.high else f"{timing(figure.low)} or more"
    return f"{timing(figure.value)} ({within})"


def _setting(value: int | bool) -> str:
    return str(value).lower() if isinstance(value, bool) else f"{value:,}" if value < UNLIMITED_CACHE else "unlimited"


def _setup(plan: Plan) -> str:
    fewest, most = plan.replicas or (1, 1)
    settings = [
        f"{name} {_setting(value)}{' (assumed)' * (name in plan.assumed_settings)}"
        for name, value in (asdict(plan.engine) if plan.engine else {}).items()
    ]
    return ", ".join([f"{f'{fewest} to ' * (fewest < most)}{count(most, 'replica')}", *settings])


def _changes(plan: Plan) -> str:
    change = plan.change
    parts = [f"{change.traffic:g} times the traffic"] * (change.traffic != 1)
    parts += [count(change.replicas, "replica")] if change.replicas else []
    return ", ".join([*parts, *(f"{name} {_setting(value)}" for name, value in change.settings.items())])


def _outcome(before: Prediction, after: Prediction) -> tuple[str, Tone]:
    if after.is_overloaded:
        return f"overloaded. Requests would wait over {OVERLOADED_WAIT_S} s for a first token, on average.", "bad"
    name = "latency_mean_s" if after.figures["latency_mean_s"].value else "token_time_mean_s"
    then, now = after.figures[name].value, before.figures[name].value
    if then is None or now is None:
        return "too few requests would be left to time.", "warning"
    words = f"{_LABELS[name].lower()} would go from {timing(now)} to {timing(then)}."
    return (f"{words} An overload cannot be ruled out.", "warning") if after.may_be_overloaded else (words, "plain")


def _side_by_side(before: Prediction, after: Prediction) -> Iterator[Item]:
    rows = [("", "Before", "After")]
    rows += [
        (_LABELS[name], _time(figure), _time(after.figures[name]))
        for name, figure in before.figures.items()
        if figure.value
    ]
    width = max(len(left) for _, left, _ in rows) + 3
    return (Item(left.ljust(width) + right, label, kind="verbatim") for label, left, right in rows)


def _capacity(headroom: Headroom) -> tuple[str, Tone]:
    most, low, high = astuple(headroom.traffic)
    if not (most and high):
        return f"even an idle server misses the objective for the {_OBJECTIVES[headroom.first_missed]}.", "bad"
    takes = f"{times(most)} times its busiest hour's traffic ({times(low or 0)} to {times(high)})"
    if high < 1:
        return f"over capacity. It meets its objectives up to {takes}.", "bad"
    return (f"can take {takes}.", "good") if (low or 0) >= 1 else (f"near its limit. It can take {takes}.", "warning")


def _capacity_items(plan: Plan, zone: ZoneInfo) -> list[Item]:
    items = [Item(_check(plan.check, zone), "Check"), Item(objectives_in_words(plan.objectives), "Objectives")]
    if (headroom := plan.headroom) and headroom.traffic.value:
        first = (
            f"{LIMITS[headroom.limit]}, at about {headroom.batch:,.0f} running. "
            f"The objective for the {_OBJECTIVES[headroom.first_missed]} is missed first."
        )
        gains = [
            f"{gain.setting} {gain.value:,} in place of {gain.now:,} would take {times(gain.traffic)} times."
            for gain in plan.gains
        ]
        items += [
            Item(
                f"Around {_moment(headroom.peak_at, zone)}, on {count(headroom.replicas, 'replica')}.", "Busiest hour"
            ),
            Item(first, "First limit"),
            Item(" ".join(gains) or "No other cap, token budget or cache size would add 10%.", "Settings"),
        ]
    if plan.needs:
        items += with_text(
            Item(_needed(plan.needs, zone), "Replicas needed"), Item(_hours(plan.needs), "Replica-hours")
        )
    return [*items, *(_cost(plan.cost) if plan.cost else [])]


def _moment(at: datetime, zone: ZoneInfo) -> str:
    return f"{at.astimezone(zone):%F %H:%M %Z}"


def _check(check: Check | None, zone: ZoneInfo) -> str:
    if check is None:
        return "The period is too short to test the model on a part of it."
    misses = (f"{_LABELS[name].lower()} {guess / seen - 1:+.1%}" for name, (guess, seen) in check.figures.items())
    return f"A model fitted only until {_moment(check.since, zone)} had these errors on the rest: {', '.join(misses)}."


def _needed(needs: Replicas, zone: ZoneInfo) -> str:
    if not needs.needed_by_hour:
        return ""
    most = max(needs.needed_by_hour.values(), key=lambda needed: (needed.value, needed.high))
    within = f" ({most.low:,} {f'to {most.high:,}' if most.high else 'or more'})" * (most.low != most.high)
    by_hour = [(hour, needed.value) for hour, needed in needs.needed_by_hour.items()]
    if all(number == most.value for _, number in by_hour):
        return f"{most.value:,}{within}, in every hour."
    stretches = []
    # Hours that follow each other keep the same distance from their place in the list.
    for (number, _), run in groupby(enumerate(by_hour), lambda at: (at[1][1], at[1][0] - at[0])):
        hours = [hour for _, (hour, _) in run]
        stretches.append(f"{hours[0]:02}–{hours[-1] + 1:02}h={number:,}")
    return f"{most.value:,}{within} at the most. By hour, in {zone.key}: {', '.join(stretches)}."


def _hours(needs: Replicas) -> str:
    unneeded = "" if needs.unneeded_replica_hours is None else f", and {needs.unneeded_replica_hours:,.1f} not needed"
    return f"{needs.replica_hours:,.1f}, of which {needs.idle_replica_hours:,.1f} were idle{unneeded}."


def _money(amount: float | None) -> str:
    return MISSING if amount is None else f"{amount:,.2f}" if amount >= 0.1 else f"{amount:.2g}"


def _cost(cost: Cost) -> list[Item]:
    if cost.gpu_hours is None:
        return [
            Item(
                "No launch settings show its GPUs. Add the start of its log, or set prices.gpus_by_deployment.", "Cost"
            )
        ]
    total = (
        f"{_money(cost.cost)} for {cost.gpu_hours:,.1f} GPU-hours: {_money(cost.cost_per_million_tokens)} per million "
        f"tokens, or {_money(cost.cost_per_million_output_tokens)} per million generated."
    )
    callers = (f"{row.caller} {_money(row.cost)} ({share(row.load_ratio)})" for row in cost.callers[:_MOST_CALLERS])
    return with_text(Item(total, "Cost"), Item(", ".join(callers), "By caller"))


def _load_test(test: LoadTest) -> list[Item]:
    why = (
        f"The prediction is for about {test.concurrency:,} running requests, "
        f"and the data has up to {test.most_batch_seen:,.0f}. "
        "To narrow the ranges, send this to one replica for about ten minutes, and add its metrics to the lake:"
    )
    command = (
        f"vllm bench serve --model {shlex.quote(test.model or 'MODEL')} --dataset-name random "
        f"{f'--random-prefix-len {test.prefix_tokens} ' if test.prefix_tokens else ''}"
        f"--random-input-len {test.prompt_tokens} --random-output-len {test.output_tokens} "
        f"--max-concurrency {test.concurrency} --num-prompts {test.requests}"
    )
    return [Item(why, "Load test"), Item(command, "")]
