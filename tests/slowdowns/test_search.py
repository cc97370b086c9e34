"""The search for slowdowns, on simulated signals."""

import polars as pl
import pytest

from llmortem.detect.slowdowns.speed import fit_speed
from llmortem.detect.slowdowns.steps import Steps, with_figures
from tests.slowdowns import simulation
from tests.slowdowns.simulation import DAY, HOUR, MINUTE, Fault, search, simulate, stretches

NOON = 12 * HOUR


def found(seed, steps, *faults, **options):
    return stretches(search(*simulate(seed, steps, faults, **{"rollouts": []} | options)))


def test_a_healthy_week_has_at_most_one_slowdown():
    assert len(found(0, 7 * DAY, rollouts=None)) <= 1


@pytest.mark.parametrize("source", ["metrics", "logs"])
@pytest.mark.parametrize(
    ("knob", "factor", "is_on_one", "cause"),
    [
        ("step", 1.6, False, "engine_slowdown"),
        ("step", 2, True, "engine_slowdown"),
        ("hits", 0.05, False, "prefix_cache_collapse"),
        ("accepted", 0.2, False, "speculation_collapse"),
        ("prompt", 7, False, "longer_prompts"),
        ("answer", 2, False, "longer_answers"),
        ("rate", 3.5, False, "traffic_surge"),
        ("rate", 3.5, True, "uneven_routing"),
    ],
)
def test_each_fault_is_timed_and_named(source, knob, factor, is_on_one, cause):
    fault = Fault(knob, factor, NOON, NOON + HOUR, is_on_one=is_on_one)
    ((named, start, end),) = found(5, NOON + 2 * HOUR, fault, source=source)
    assert named == cause
    assert (start, end) == (pytest.approx(fault.start, abs=5 * MINUTE), pytest.approx(fault.end, abs=10 * MINUTE))


def test_a_lasting_regression_stays_one_slowdown_and_names_the_version():
    slowdowns = search(*simulate(3, 4 * DAY, [Fault("step", 1.6, DAY + NOON, 4 * DAY)], rollouts=[DAY + NOON - 30]))
    assert stretches(slowdowns) == [("restart_regression", pytest.approx(DAY + NOON, abs=10 * MINUTE), 4 * DAY)]
    assert "version from 0.30.0 to 0.31.0" in slowdowns[-1].summary


def test_a_creep_over_days_is_found():
    creep = found(2, 5 * DAY, Fault("step", 1.8, DAY, 5 * DAY, is_creep=True))
    assert {cause for cause, _, _ in creep} == {"engine_slowdown"}
    assert creep[-1][2] == 5 * DAY


def test_a_daily_peak_is_news_once():
    peaks = [Fault("rate", 3.5, day * DAY + NOON, day * DAY + NOON + HOUR) for day in range(3)]
    assert [(cause, start // DAY) for cause, start, _ in found(5, 3 * DAY, *peaks)] == [("traffic_surge", 0)]


def test_a_replica_that_was_always_slow_is_held_against_its_siblings():
    (slowdown,) = search(*simulate(5, 3 * HOUR, [Fault("step", 2, 0, DAY, is_on_one=True)], rollouts=[]))
    assert (slowdown.cause, slowdown.servers) == ("engine_slowdown", ["llm-0000"])
    assert "on the other replicas" in slowdown.summary


def test_a_second_fault_shows_during_a_lasting_one():
    faults = Fault("answer", 2, 2 * HOUR, DAY), Fault("accepted", 0.1, 6 * HOUR, 7 * HOUR)
    assert [cause for cause, _, _ in found(5, 8 * HOUR, *faults)] == ["longer_answers", "speculation_collapse"]


@pytest.mark.parametrize(("source", "minutes"), [("metrics", 2), ("logs", 2), ("metrics", 20)])
def test_a_load_sweep_is_never_a_slower_engine(source, minutes):
    sweep = [Fault("rate", 1.3, step * minutes * MINUTE, DAY) for step in range(1, 13)]
    assert {cause for cause, _, _ in found(7, 13 * minutes * MINUTE, *sweep, source=source)} == {"traffic_surge"}


def test_the_speed_model_recovers_the_engines_costs():
    signals, _ = simulate(5, 4 * HOUR, [Fault("rate", 8, 0, 4 * HOUR, is_creep=True)], rollouts=[])
    rows = signals.with_columns(at=pl.col("started_at").dt.epoch("s"), run=0, uptime_s=0.0, is_busy=True)
    steps = Steps.of(with_figures(rows))
    model = fit_speed("token_time", steps)
    assert model.step_time(1) == pytest.approx(simulation.STEP_S + simulation.REQUEST_S, rel=0.15)
    assert model.step_time(20, 50) == pytest.approx(0.026, rel=0.15)
    assert fit_speed("token_time", steps[: 10 * MINUTE]) is None
