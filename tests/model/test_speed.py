"""The speed model, on signals made from costs that are known."""

from datetime import UTC, datetime, timedelta

import msgspec
import numpy as np
import polars as pl
import pytest
from scipy.optimize import nnls

from llmortem.lake.tables import SERVER_RUNS, SIGNALS
from llmortem.model.speed import SpeedModel, _least_squares_above_zero, fit_speed
from llmortem.model.work import blocks_of

START = datetime(2026, 3, 2, tzinfo=UTC)
CACHE_TOKENS = 500_000


def true_step_s(batch, cached, prompt):
    return 0.012 + 1e-4 * batch + 1e-7 * cached + 5e-5 * prompt


def rows_of(table, **columns):
    return pl.concat([pl.DataFrame(schema=table.dtypes), pl.DataFrame(columns)], how="diagonal_relaxed")


def signals(minutes=240, slower=1.0, *, is_log=False, engines=1):
    """The last quarter runs `slower` times as slowly."""
    random = np.random.default_rng(1)
    batch, context, prompt = (random.uniform(*span, minutes).repeat(6) for span in ((4, 40), (500, 4000), (0, 80)))
    step_s = true_step_s(batch, batch * context, prompt) * np.where(np.arange(len(batch)) < 4.5 * minutes, 1, slower)
    running = random.poisson(batch) if is_log else batch
    return rows_of(
        SIGNALS,
        server="a",
        started_at=[START + timedelta(seconds=10 * step) for step in range(len(batch))],
        output_tokens=engines * 10 * batch / step_s,
        computed_tokens=engines * 10 * prompt / step_s,
        decoding_s=None if is_log else engines * 10 * batch,
        running=engines * running,
        kv_usage_ratio=running * context / CACHE_TOKENS,
        resolution_s=10.0,
    )


def blocks(engines=1, **options):
    args = f'{{"data_parallel_size": {engines}}}'
    runs = rows_of(SERVER_RUNS, server=["a"], started_at=[START], kv_cache_tokens=[CACHE_TOKENS], args=[args])
    return blocks_of(signals(engines=engines, **options), runs)


@pytest.mark.parametrize("options", [{}, {"slower": 2.2}, {"engines": 4}], ids=str)
@pytest.mark.parametrize("work", [(4, 2000, 0), (4, 16_000, 0), (40, 20_000, 80), (80, 300_000, 200)], ids=str)
def test_each_cost_is_found_despite_a_faulty_stretch(options, work):
    assert fit_speed(blocks(**options)).step_s(*work) == pytest.approx(true_step_s(*work), rel=0.03)


def test_the_noise_of_a_logged_gauge_is_not_taken_for_a_cost():
    from_log, from_metrics = fit_speed(blocks(is_log=True)), fit_speed(blocks())
    work = np.array([1, 40, np.log(40), 100_000, 40, 0])
    assert from_log.step_s(40, 100_000, 40) == pytest.approx(true_step_s(40, 100_000, 40), rel=0.05)
    assert from_log.doubt(work) > 3 * from_metrics.doubt(work)


def test_the_model_knows_its_range_and_can_be_stored():
    seen = blocks()
    model = fit_speed(seen)
    assert model.covers(seen).all()
    assert not model.covers(seen.with_columns(batch=100)).any()
    assert msgspec.json.decode(msgspec.json.encode(model), type=SpeedModel) == model


def test_two_minutes_give_no_model():
    assert fit_speed(blocks(minutes=2)) is None


def test_the_fit_without_negative_costs_is_that_of_scipy():
    random = np.random.default_rng(3)
    for _ in range(50):
        rows, targets = random.normal(size=(20, 6)) * 10.0 ** random.integers(-4, 4, 6), random.normal(size=20)
        assert _least_squares_above_zero(rows, targets) == pytest.approx(nnls(rows, targets)[0])
