"""How an answer that never ends shows in gauges, where no source has its text."""

import polars as pl

from llmortem.detect.rules.readings import GENERATION_RATE, KV, PROMPT_RATE, RUNNING, stretches
from llmortem.detect.rules.terms import say, whole

# The longest reasoning that model cards advise is about 82,000 tokens.
_MOST_ANSWER_TOKENS = 100_000
# Benchmarks ask for long answers on purpose, many at a time.
_MOST_RUNNING = 4


def runaway_windows(readings: pl.DataFrame) -> pl.DataFrame:
    """While no prompt is computed, no request begins, so the one that runs longest made its share of all tokens."""
    found = stretches(
        readings,
        (PROMPT_RATE == 0) & (GENERATION_RATE > 0) & RUNNING.is_between(1, _MOST_RUNNING),
        breaks=(pl.col("index").diff() != 1) | (KV.diff() < 0) & (RUNNING.diff() >= 0),
        tokens=(GENERATION_RATE / RUNNING * pl.col("interval_s")).sum(),
    )
    return found.filter(pl.col("tokens") >= _MOST_ANSWER_TOKENS).with_columns(
        cause=pl.lit("repetition_loop"),
        symptom=pl.lit("runaway"),
        confidence=pl.lit("suspected"),
        statement=say(
            "One answer ran for {} minutes and about {} tokens, while no new prompt was computed. The stats lines do "
            "not show its text.",
            (pl.col("seconds") / 60).round().cast(pl.Int64),
            whole("tokens"),
        ),
    )
