import numpy as np
import pytest

from llmortem.incidents.background import RISE, find_bursts, find_raised_rates


@pytest.mark.parametrize("rate", [0.001, 0.01, 0.02, 0.028])
def test_a_steady_trickle_has_no_bursts(rate):
    for seed in range(20):
        failures = np.flatnonzero(np.random.default_rng(seed).random(200_000) < rate)
        assert not find_bursts(failures, 200_000, 0.03).any(), seed


@pytest.mark.parametrize(("rate", "length"), [(1.0, 15), (0.5, 60), (0.2, 600)])
def test_a_burst_is_found_with_its_edges(rate, length):
    for seed in range(20):
        chances = np.full(50_000, 0.015)
        chances[20_000 : 20_000 + length] = rate
        failures = np.flatnonzero(np.random.default_rng(seed).random(50_000) < chances)
        found = failures[find_bursts(failures, 50_000, 0.03)]
        inside = failures[(failures >= 20_000) & (failures < 20_000 + length)]
        assert np.isin(inside, found).mean() >= 0.9, seed
        assert found[0] > 20_000 - 12 / rate, seed
        assert found[-1] < 20_000 + length + 12 / rate, seed


def test_a_rate_above_the_limit_is_no_background_however_steady():
    assert find_bursts(np.arange(0, 10_000, 16), 10_000, 0.03).all()


def test_two_bursts_leave_the_trickle_between_them_alone():
    failures = np.concatenate([np.arange(1000, 1300), np.arange(1400, 2000, 100), np.arange(2100, 2130)])
    assert failures[~find_bursts(failures, 5000, 0.03)].tolist() == list(range(1400, 2000, 100))


@pytest.mark.parametrize("rate", [0.002, 0.01, 0.025])
def test_a_rate_that_only_follows_the_time_of_day_is_steady(rate):
    for seed in range(20):
        chances = rate * (1 + 0.5 * np.sin(np.arange(60_000) / 3000))
        failures = np.flatnonzero(np.random.default_rng(seed).random(60_000) < chances)
        assert not find_raised_rates(failures, 60_000, RISE).any(), seed


@pytest.mark.parametrize("raised", [slice(4000, None), slice(None, 3000), slice(3000, 6000), slice(1500, None)])
def test_a_low_rate_that_begins_or_ends_is_not_steady(raised):
    for seed in range(20):
        chances = np.full(9000, 0.0002)
        chances[raised] = 0.02
        failures = np.flatnonzero(np.random.default_rng(seed).random(9000) < chances)
        assert find_raised_rates(failures, 9000, RISE).mean() >= 0.85, seed
