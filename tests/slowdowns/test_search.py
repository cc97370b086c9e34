"""The search for slowdowns, on simulated signals."""

import polars as pl
import pytest

from llmortem.incidents.slowdown_words import cause_sentence, harm_sentence
from tests.slowdowns.simulation import DAY, HOUR, MINUTE, Fault, search, simulate, stretches

NOON = 12 * HOUR


def found(seed, steps, *faults, **options):
    return stretches(search(*simulate(seed, steps, faults, **{"rollouts": []} | options)))


def test_healthy_days_with_an_autoscaler_and_rollouts_blame_no_engine():
    slowdowns = found(0, 3 * DAY, rollouts=[DAY, 2 * DAY + NOON])
    assert {cause for cause, _, _ in slowdowns} <= {"traffic_surge"}
    assert len(slowdowns) <= 3


@pytest.mark.parametrize("source", ["metrics", "logs"])
@pytest.mark.parametrize(
    ("knob", "factor", "is_on_one", "cause"),
    [
        ("step", 1.6, False, "engine_slowdown"),
        ("step", 2, True, "engine_slowdown"),
        ("hits", 0.01, False, "prefix_cache_collapse"),
        ("accepted", 0.2, False, "speculation_collapse"),
        ("prompt", 25, False, "longer_prompts"),
        ("answer", 4, False, "longer_answers"),
        ("rate", 6, False, "traffic_surge"),
        ("rate", 6, True, "uneven_routing"),
    ],
)
def test_each_fault_is_timed_and_named(source, knob, factor, is_on_one, cause):
    fault = Fault(knob, factor, 7 * HOUR, 8 * HOUR, is_on_one=is_on_one)
    ((named, start, end),) = [one for one in found(5, 9 * HOUR, fault, source=source) if one[2] > fault.start]
    assert named == cause
    assert (start, end) == (pytest.approx(fault.start, abs=5 * MINUTE), pytest.approx(fault.end, abs=20 * MINUTE))


def test_a_lasting_regression_names_the_version_and_becomes_the_new_normal():
    slowdowns = search(*simulate(3, 2 * DAY, [Fault("step", 1.6, NOON, 2 * DAY)], rollouts=[NOON - 30]))
    (regression,) = [one for one in slowdowns if one.cause != "traffic_surge"]
    assert (regression.cause, regression.is_new_normal) == ("restart_regression", True)
    assert regression.end - regression.start == pytest.approx(10 * 3600, abs=1800)
    assert "version from 0.30.0 to 0.31.0" in cause_sentence(regression)


def test_a_creep_over_days_is_found():
    assert "engine_slowdown" in {
        cause for cause, _, _ in found(2, 3 * DAY, Fault("step", 1.6, DAY, 3 * DAY, is_creep=True))
    }


def test_a_mild_daily_peak_is_news_once():
    peaks = [Fault("rate", 5, day * DAY + 4 * HOUR, day * DAY + 5 * HOUR) for day in range(3)]
    lasting = [one for one in found(5, 2 * DAY + 6 * HOUR, *peaks) if one[2] - one[1] > HOUR / 2]
    assert [(cause, start // DAY) for cause, start, _ in lasting] == [("traffic_surge", 0)]


def test_a_replica_that_was_always_slow_is_held_against_its_siblings():
    faults = [Fault("step", 2, 0, DAY, is_on_one=True)]
    signals, runs = simulate(5, NOON + HOUR, faults, rollouts=[])
    (slowdown,) = search(signals.filter(pl.col("started_at").dt.hour() == 12), runs)
    assert (slowdown.cause, [hit.server for hit in slowdown.hits]) == ("engine_slowdown", ["llm-0000"])
    assert "on the other replicas" in harm_sentence([slowdown])


def test_a_slower_engine_is_found_during_a_change_in_traffic():
    faults = Fault("answer", 4, 2 * HOUR, DAY), Fault("step", 1.5, 4 * HOUR, 5 * HOUR)
    assert [cause for cause, _, _ in found(5, 6 * HOUR, *faults)] == ["longer_answers", "engine_slowdown"]


def test_longer_answers_that_hurt_nobody_are_no_incident_after_a_day():
    assert not [
        one for one in found(5, DAY + 4 * HOUR, Fault("answer", 2.2, DAY + HOUR, DAY + 3 * HOUR)) if one[1] > DAY
    ]


@pytest.mark.parametrize(("source", "minutes"), [("metrics", 2), ("logs", 2), ("metrics", 20)])
def test_a_load_sweep_is_never_a_slower_engine(source, minutes):
    sweep = [Fault("rate", 1.3, step * minutes * MINUTE, DAY) for step in range(1, 13)]
    assert {cause for cause, _, _ in found(7, 13 * minutes * MINUTE, *sweep, source=source)} == {"traffic_surge"}
