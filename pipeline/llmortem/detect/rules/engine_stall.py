"""How engine_stall shows in gauges."""

import polars as pl

from llmortem.detect.rules.readings import GENERATION_RATE, KV, PROMPT_RATE, RUNNING, WAITING, stretches
from llmortem.detect.rules.terms import percent, say, whole
from llmortem.settings import Thresholds

# A prompt this long can take a whole step's budget for minutes, with no token to show until it is done.
_LONG_PROMPT_TOKENS = 8192
# Untimed lines, such as health checks, which show that a log went on after its gauges stopped.
_LINES_AFTER_GAUGES = 3
_SLOWEST_PREFILL_TOKENS_PER_S = 100
_LONGER_PREFILL = 2
_MADE_UP_RATIO = 1.6


def window_rule(readings: pl.DataFrame, t: Thresholds) -> pl.DataFrame:
    work = RUNNING.fill_null(0) + WAITING.fill_null(0)
    # The gauges are those of the last step, so they still count requests that were aborted since.
    has_work = (work > pl.col("recent_aborts")) & ~pl.col("is_asleep").fill_null(False)
    is_frozen = has_work & (GENERATION_RATE == 0) & (PROMPT_RATE.fill_null(0) == 0)
    readings = readings.with_columns(
        next_prompt=(PROMPT_RATE * pl.col("interval_s")).shift(-1).over("lane"),
        # An idle engine had no token to move, and its first request may have come just before the reading.
        working_before_s=pl.when((work.shift(1) == 0).over("lane")).then(0).otherwise("interval_s"),
        # A range query that repeats one scrape shows a pause, and then twice the tokens. A real halt is never made up.
        is_made_up=(GENERATION_RATE.shift(-1) >= _MADE_UP_RATIO * GENERATION_RATE.shift(1)).over("lane")
        & (GENERATION_RATE.shift(1) > 0),
    )
    found = stretches(
        readings,
        is_frozen,
        breaks=(KV.diff() != 0) | (pl.col("index").diff() != 1),
        working_before_s=pl.col("working_before_s").first(),
        lane=pl.col("lane").first(),
        silent_until=pl.col("silent_until").last(),
        lines_after=pl.col("lines_after").last(),
        next_prompt=pl.col("next_prompt").last(),
        is_final=pl.col("is_final").last(),
        is_repeat=(pl.len() == 1) & (pl.col("source").first() == "metrics") & pl.col("is_made_up").first(),
    ).filter(~pl.col("is_repeat").fill_null(False))
    found = found.with_columns(
        started_at=pl.col("started_at") - pl.duration(seconds="working_before_s"),
        ended_at=pl.max_horizontal("ended_at", "silent_until"),
    ).with_columns(seconds=(pl.col("ended_at") - pl.col("started_at")).dt.total_seconds())
    seconds, running = pl.col("seconds"), pl.col("peak_running")
    fills_the_time = pl.col("next_prompt") >= pl.max_horizontal(
        _LONG_PROMPT_TOKENS, _SLOWEST_PREFILL_TOKENS_PER_S * seconds
    )
    is_lone_prefill = (running.is_between(1, 2) & fills_the_time).fill_null(False)
    # Where the data ends within a prefill, no prompt count follows. The engine's earlier ones say how long it may take.
    longest_prefill_s = pl.when(is_lone_prefill).then(seconds).cum_max().forward_fill().over("lane")
    is_lone_prefill |= (
        pl.col("next_prompt").is_null() & running.is_between(1, 2) & (seconds <= _LONGER_PREFILL * longest_prefill_s)
    ).fill_null(False)
    is_long = seconds >= t.stall_min_s
    ends_while_stalled = pl.col("is_final") & (
        (pl.col("lines_after") >= _LINES_AFTER_GAUGES) | (running > 2)
    ).fill_null(False)
    return found.filter((ends_while_stalled | (seconds * 2 >= t.stall_min_s)) & ~is_lone_prefill).with_columns(
        symptom=pl.lit("frozen"),
        rule=pl.when(running > 0)
        .then(pl.lit("step_never_returned"))
        .when(running == 0)
        .then(pl.lit("nothing_admitted")),
        needs_support=~is_long & ~ends_while_stalled,
        confidence=pl.when(is_long).then(pl.lit("likely")).otherwise(pl.lit("suspected")),
        statement=say(
            "{} no token moved, with {} running, {} waiting and the KV cache fixed at {}%.",
            pl.when(ends_while_stalled & ~is_long)
            .then(pl.lit("In the run's last gauges"))
            .otherwise(say("For {} s", whole("seconds"))),
            "peak_running",
            "peak_waiting",
            percent("peak_kv"),
        ),
    )
