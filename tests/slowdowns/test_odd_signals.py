"""The search runs inside every batch, so no mix of missing, sparse or odd signals may stop it or reach its words."""

import re

import numpy as np
import polars as pl
import pytest

from llmortem.incidents.slowdown_words import cause_sentence, evidence, harm_sentence
from llmortem.lake.signal_columns import GAUGES, SUMS
from tests.slowdowns.simulation import DAY, HOUR, Fault, search, simulate

COLUMNS = [column.name for column in (*SUMS, *GAUGES)]
KNOBS = (("step", 3), ("hits", 0.02), ("accepted", 0.01), ("prompt", 9), ("answer", 3), ("rate", 6))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(12))
def test_damaged_signals_give_sound_slowdowns_or_none(seed):
    rng = np.random.default_rng(seed)
    steps = int(rng.choice([40, HOUR, 2 * HOUR]))
    fault = Fault(*KNOBS[seed % len(KNOBS)], int(rng.choice([0, steps // 2])), DAY, is_on_one=rng.random() < 0.3)
    rollouts = [fault.start] if rng.random() < 0.3 else []
    signals, runs = simulate(seed, max(steps, 60), [fault], source=rng.choice(["metrics", "logs"]), rollouts=rollouts)
    is_late = pl.col("started_at") >= pl.col("started_at").median()
    for name in rng.choice(COLUMNS, rng.integers(0, 25), replace=False):
        where = [pl.lit(True), is_late, ~is_late, pl.Series(rng.random(signals.height) < 0.5)][rng.integers(4)]
        odd = [None, None, 0, -1, 1e12][rng.integers(5)]
        signals = signals.with_columns(pl.when(where).then(odd).otherwise(name).cast(signals.schema[name]).alias(name))
    signals = signals.filter(pl.Series(rng.random(signals.height) < rng.choice([1, 1, 0.3])))
    if rng.random() < 0.2:
        signals = signals.with_columns(pl.when(pl.col("server") != "llm-0000").then("server"))
    # Half of the runs cross midnight.
    shift = pl.duration(seconds=-int(rng.choice([0, steps * 7])))
    for slowdown in search(signals.with_columns(pl.col("started_at") + shift), runs if seed % 3 else runs.clear()):
        assert all(hit.start < hit.end for hit in slowdown.hits)
        words = " ".join(
            [harm_sentence([slowdown]), cause_sentence(slowdown), *(text for _, text in evidence(slowdown))]
        )
        assert not re.search(r"\b(nan|inf|None)\b", words), words
