"""polars and DuckDB give each figure the same value, whichever columns the rows lack."""

import random

import duckdb
import polars as pl
import pytest

from llmortem.lake.signal_columns import GAUGES, SUMS
from llmortem.measures.definitions import LATENCY, MEASURES, PREFIX_HITS, signal_macros
from llmortem.measures.load import value_of

COLUMNS = [column.name for column in (*SUMS, *GAUGES)]


def steps(*rows):
    return pl.DataFrame(rows, schema=dict.fromkeys(COLUMNS, pl.Float64))


@pytest.fixture
def database():
    with duckdb.connect() as connection:
        yield connection.execute(signal_macros())


@pytest.mark.parametrize("seed", range(8))
def test_sql_and_python_agree(database, seed):
    chance = random.Random(seed)
    known = [name for name in COLUMNS if chance.random() < 0.7]
    signals = steps(*({name: chance.choice([None, 0, chance.random()]) for name in known} for _ in range(12)))
    measures = [measure for measure in MEASURES if measure.terms]
    database.register("signals", signals.to_arrow())
    in_sql = database.execute(f"select {', '.join(f'{m.name}(signals)' for m in measures)} from signals").fetchone()
    assert list(in_sql) == pytest.approx([value_of(measure, signals) for measure in measures])


def test_a_step_with_prefix_caching_off_is_a_step_without_hits():
    on = {"prefix_queries": 100, "prefix_hits": 80, "prompt_tokens": 100}
    assert value_of(PREFIX_HITS, steps(on, on | {"prefix_queries": 0, "prefix_hits": 0})) == pytest.approx(0.4)


def test_a_mean_from_gauges_uses_only_the_steps_that_have_both_terms():
    assert value_of(LATENCY, steps({"running": 2, "requests": 10}, {"running": 2}, {"requests": 50})) == 2
    assert value_of(LATENCY, steps({"running": 0, "requests": 10})) is None
