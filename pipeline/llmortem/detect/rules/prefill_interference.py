"""How prefill_interference shows in gauges."""

import polars as pl

from llmortem.detect.rules.readings import GENERATION_RATE, PROMPT_RATE, RUNNING, stretches
from llmortem.detect.rules.terms import say, whole
from llmortem.settings import Thresholds

_FEW_READINGS = 60


def _usual(values: pl.Expr) -> pl.Expr:
    """A short capture may be mostly the episode itself, so there its second-best reading stands for health."""
    return (
        pl.when(values.count() < _FEW_READINGS)
        .then(values.drop_nulls().top_k(2).min())
        .otherwise(values.quantile(0.75))
        .over("lane")
    )


def window_rule(readings: pl.DataFrame, t: Thresholds) -> pl.DataFrame:
    is_busy, speed = RUNNING > 0, GENERATION_RATE / RUNNING
    # A reading may catch a burst of short requests, which were not there for most of the interval's tokens.
    stayed = pl.min_horizontal(RUNNING, RUNNING.shift(1).over("lane"))
    is_slow = t.decode_collapse_ratio * pl.col("usual_speed") * stayed > GENERATION_RATE
    # A growing batch slows each request too, but then the total goes up from where it was.
    total_before = pl.when(is_busy & ~is_slow).then(GENERATION_RATE).cum_max().forward_fill().over("lane")
    is_collapsed = (
        is_busy
        & is_slow
        & (2 * t.decode_collapse_ratio * pl.min_horizontal("usual_total", total_before) > GENERATION_RATE)
    )
    readings = readings.with_columns(
        usual_speed=_usual(speed.filter(is_busy)),
        usual_total=_usual(GENERATION_RATE.filter(is_busy)),
        # V1 books a prompt's tokens when its prefill ends, which may be in the next reading.
        prompt_work=pl.max_horizontal(PROMPT_RATE, PROMPT_RATE.shift(-1).over("lane")),
    ).with_columns(usual_prompt=PROMPT_RATE.filter(is_busy & ~is_collapsed).median().over("lane"))
    found = stretches(
        readings,
        is_collapsed,
        speed=speed.median(),
        usual_speed=pl.col("usual_speed").first(),
        generated=GENERATION_RATE.sum(),
        spike=pl.col("prompt_work").max(),
        usual_prompt=pl.col("usual_prompt").first(),
    )
    has_spike = pl.col("spike") > t.prompt_spike_ratio * pl.max_horizontal("usual_prompt", "usual_speed")
    # One request alone with its own prefill disturbs nobody.
    has_victims = (pl.col("peak_running") > 1) & (pl.col("generated") > 0)
    is_lasting = (pl.col("seconds") >= t.queue_min_s) & (pl.col("readings") >= 2)
    return found.filter(has_spike & has_victims & is_lasting).with_columns(
        symptom=pl.lit("decode_collapse"),
        confidence=pl.lit("likely"),
        statement=say(
            "For about {} s each request got {} tokens/s, against the usual {}, while prompt work reached {} tokens/s "
            "(usually {}).",
            whole("seconds"),
            pl.col("speed").round(1),
            pl.col("usual_speed").round(1),
            whole("spike"),
            whole("usual_prompt"),
        ),
    )
