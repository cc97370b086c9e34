"""Compares two sides from their telemetry, at like load."""

import math

from llmortem.compare.blocks import Blocks, cut_into_blocks
from llmortem.compare.figure_words import amount
from llmortem.compare.figures import (
    failure_figures,
    load_figures,
    match_load,
    matched_figures,
)
from llmortem.compare.result import MOSTLY_SHARED, TOLERANCE, Comparison
from llmortem.compare.sides import Side
from llmortem.compare.verdict import judge
from llmortem.measures.change import FEWEST_BLOCKS
from llmortem.measures.definitions import (
    ANSWER_LENGTH,
    CLIENT_LATENCY,
    LATENCY,
    PREFIX_HITS,
    PROMPT_LENGTH,
    TOKEN_TIME,
)
from llmortem.measures.load import value_of

# Where latency moved by more in the loads that were left out, "no change" would mislead.
_UNMATCHED_BY = 0.5
_OF_FINISHED_REQUESTS = (
    LATENCY.name, PROMPT_LENGTH.name, ANSWER_LENGTH.name, "queue_mean_s", "prefill_mean_s", "decode_mean_s",
    "computed_tokens",
)  # fmt: skip


def compare(
    before: Side,
    after: Side,
    *,
    per_replica: bool = False,
    tolerance: float = TOLERANCE,
    waits_for_starts: bool = False,
) -> Comparison:
    """Load is the whole side's, so that more replicas can help. With `per_replica` it is each server's."""
    old, new = cut_into_blocks(before, after)
    result = Comparison(before, after, (old.extent, new.extent), tolerance, per_replica, waits_for_starts)
    result.has_enough_traffic = min(old.sums.height, new.sums.height) >= FEWEST_BLOCKS
    figures = list(failure_figures(before, after))
    if result.has_enough_traffic:
        weights, result.matched_on = match_load(old, new, per_replica=per_replica)
        result.shared_load = min(weights.shared, 1)
        figures = [*matched_figures(old, new, weights), *figures, *load_figures(old, new, per_replica=per_replica)]
    result.figures = {figure.measure.name: figure for figure in figures}
    _drop_misleading(result, is_mostly_untimed=old.is_mostly_untimed or new.is_mostly_untimed)
    result.method = _method(result)
    judge(result)
    if result.verdict in ("better", "no_change") and new.is_mostly_untimed:
        result.verdict = "inconclusive"
        result.reasons.append("But after the change, most of the server's time went to requests that never finished.")
    if result.verdict == "no_change" and (doubt := _change_at_other_loads(result, old, new)):
        result.verdict, result.reasons = "inconclusive", [doubt]
    return result


def _method(result: Comparison) -> str:
    if not result.has_enough_traffic:
        return ""
    if result.matched_on is None:
        return "The sides have too little load in common, so they are compared as they are."
    words = f"Latency is compared at like load, by {result.matched_on.label.lower()}"
    if result.shared_load < MOSTLY_SHARED:
        words += f"; the sides have {result.shared_load:.0%} of their load in common"
    is_inferred = (main := result.of(LATENCY) or result.of(TOKEN_TIME)) and main.is_inferred
    return f"{words}." + " No request is timed, so times come from the gauges." * bool(is_inferred)


def _change_at_other_loads(result: Comparison, *sides: Blocks) -> str | None:
    if result.main is None or result.shared_load >= MOSTLY_SHARED:
        return None
    measure = result.main.measure
    old, new = (value_of(measure, blocks.steps.filter("is_warm")) for blocks in sides)
    if not old or not new or max(old / new, new / old) <= 1 + _UNMATCHED_BY:
        return None
    return (
        "The two sides' traffic is too different to tell. Nothing moved at the loads that both have, but over all of "
        f"their time {measure.label.lower()} went from {amount(old, 's')} to {amount(new, 's')}."
    )


def _drop_misleading(result: Comparison, *, is_mostly_untimed: bool) -> None:
    engine, client = result.of(LATENCY), result.of(CLIENT_LATENCY)
    if (
        engine
        and client
        and all(
            math.isclose(*pair, rel_tol=0.05) for pair in ((engine.before, client.before), (engine.after, client.after))
        )
    ):
        del result.figures[CLIENT_LATENCY.name]
    if is_mostly_untimed:
        # These would describe only the quick requests that got through.
        result.figures = {
            name: figure
            for name, figure in result.figures.items()
            if not figure.is_rough and name not in _OF_FINISHED_REQUESTS
        }
    # A log's prompt lengths come from its hit rate, which lags while it moves.
    prompt, hits = result.of(PROMPT_LENGTH), result.of(PREFIX_HITS)
    if prompt and prompt.is_inferred and hits and not math.isclose(1 - hits.before, 1 - hits.after, rel_tol=0.1):
        del result.figures[PROMPT_LENGTH.name]
