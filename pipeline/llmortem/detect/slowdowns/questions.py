"""The questions that are asked of every block, and its answers."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from llmortem.detect.slowdowns.baseline import FEWEST_REQUESTS, Baseline, column, usual
from llmortem.detect.slowdowns.blocks import BLOCK_S
from llmortem.detect.slowdowns.engine import Engine
from llmortem.detect.slowdowns.found import Subject
from llmortem.model.speed import Floats, SpeedModel
from llmortem.settings import Thresholds


class Question(NamedTuple):
    subject: Subject
    """Answers on one subject that overlap in time are one slowdown."""
    most: float = 1
    """How many blocks' worth of evidence one very slow block can give."""
    lasts_s: float | None = None
    """How long the answer must be yes. Unset, that grows with the length of the record."""
    longer: float = 1
    """A factor on that time."""
    is_calibrated: bool = True
    """Whether it must also stand out from this deployment's earlier yeses."""
    is_fault: bool = False
    """Whether a yes is no part of the traffic, and so stays out of the baseline and of the noise."""
    is_remark: bool = False


QUESTIONS = {
    "slower": Question("engine", is_fault=True),
    # A tail is a few rare events, so it takes long to tell from chance.
    "tail": Question("engine", most=8, lasts_s=1200, is_fault=True),
    "waited": Question("waiting", most=6),
    "waited_long": Question("waiting", most=15, longer=1.5, is_calibrated=False),
    "objective_missed": Question("waiting", most=15, longer=1.5, is_calibrated=False),
    "reuse_lost": Question("waiting", is_fault=True),
    "logged_hits_lost": Question("waiting", most=1.5, is_fault=True),
    "much_more_work": Question("waiting", most=2),
    "more_work": Question("waiting", is_calibrated=False, is_remark=True),
    "drafts_rejected": Question("drafts", lasts_s=BLOCK_S, is_calibrated=False, is_fault=True),
}


class Answer(NamedTuple):
    """For each block, in units of the margin between usual and slow. NaN where the block cannot say."""

    excess: Floats
    """How far past the limit it is. A usual block has -1."""
    noise: Floats


def _answer(ratio: Floats, limit: float | Floats, noise: float | Floats) -> Answer:
    return Answer((ratio - limit) / (limit - 1), np.zeros(len(ratio)) + noise / (limit - 1))


# The share of the time by which the tail must grow.
_TAIL_GROWTH = 0.04


def ask(blocks: pl.DataFrame, baseline: Baseline, thresholds: Thresholds) -> Iterator[tuple[str, Answer]]:
    """Each question that the baseline allows."""
    yield "drafts_rejected", _drafts(blocks, thresholds)
    yield from _waiting(blocks, baseline, thresholds)
    if not blocks["is_measured"].all() and baseline.blocks["arrivals"].sum() >= FEWEST_REQUESTS:
        yield "logged_hits_lost", _logged_hits_lost(blocks, baseline, thresholds)
    if blocks["missed"].count() and baseline.blocks["missed"].count():
        yield "objective_missed", _objective(blocks, baseline)
    if baseline.model:
        yield from _work(blocks, baseline, baseline.model) if baseline.span_s >= _SIZES_KNOWN_S else ()
        engine = Engine(blocks, baseline, baseline.model)
        # A gauge's error averages out over many blocks. A timed block's is the model's own, and may last.
        lasting_error = np.where(column(blocks, "is_timed") == 1, baseline.model.error, 0)
        limit = 1 + np.maximum(thresholds.slowdown_ratio - 1, 2 * lasting_error)
        yield (
            "slower",
            _unless_explained(*engine.slowness(), limit, np.hypot(baseline.model.error, column(blocks, "noise"))),
        )
        yield "tail", _unless_explained(*engine.tail_growth(), 1 + _TAIL_GROWTH, 0)


def _unless_explained(ratio: Floats, unexplained: Floats, limit: float | Floats, noise: float | Floats) -> Answer:
    """A slow block says nothing if work that it does not show may explain it."""
    seen, sure = _answer(ratio, limit, noise), _answer(unexplained, limit, noise)
    return Answer(np.where(seen.excess < 0, seen.excess, np.maximum(sure.excess, 0)), seen.noise)


# Drafts come several to a step, and those of one answer fare alike.
_DRAFTS_PER_TRIAL = 200
_DRAFTS_PER_REPORT = 100


def _drafts(blocks: pl.DataFrame, thresholds: Thresholds) -> Answer:
    """Acceptance near zero is bad in itself, and needs no baseline."""
    drafted = np.nan_to_num(column(blocks, "drafted"), nan=_DRAFTS_PER_REPORT)
    excess = 1 - column(blocks, "acceptance") / thresholds.draft_acceptance_min_ratio
    return Answer(2 * excess, np.sqrt(_DRAFTS_PER_TRIAL / drafted) / 2)


# However long the answers are, users notice a first token that comes this much later.
_LATE_FIRST_TOKEN_S = 0.5
# A long wait is an incident however often it comes. Requests then take this many times what they need, and this many
# times what is usual; or their first tokens are late by this many times the least that counts.
_LONG_STRETCH, _LONG_RATIO, _VERY_LATE = 2.5, 1.75, 5
# It is judged on the mean of this long, so that a burst's many requests outweigh the few in the lull after it.
_LONG_WAIT_BIN_S = 300


def _waiting(blocks: pl.DataFrame, baseline: Baseline, thresholds: Thresholds) -> Iterator[tuple[str, Answer]]:
    """How much longer did requests take than they need to, against how much longer they usually take?"""
    past, noise, arrivals = baseline.blocks, baseline.noise(blocks), column(blocks, "arrivals")
    past_need_s = baseline.need_s(past)
    stretch = usual(column(past, "spent_s") / past_need_s, past_need_s, baseline.noise(past))
    if np.isnan(stretch.median):
        return
    if not past["output"].count():
        stretch = stretch._replace(median=max(stretch.median, _lasting_latency_s(past)))
    usual_s = stretch.median * baseline.need_s(blocks)
    usual_outside_s = arrivals * baseline.quantile(pl.col("outside_s") / pl.col("arrivals"), 0.9)
    added_s = column(blocks, "spent_s") + np.fmax(column(blocks, "outside_s") - usual_outside_s, 0) - usual_s
    noticed_s = np.fmax(thresholds.slowdown_min_added_s * arrivals, 0)

    past_wait_s = column(past, "first_tokens_s") - baseline.prompts_need_s(past)
    usual_wait_s = max(baseline.quantile(pl.lit(pl.Series(past_wait_s)) / pl.col("arrivals"), 0.5), 0)
    usual_first_s = baseline.prompts_need_s(blocks) + usual_wait_s * arrivals
    later_s = column(blocks, "first_tokens_s") - usual_first_s
    late_s = np.maximum((thresholds.slowdown_ttft_ratio - 1) * usual_first_s, _LATE_FIRST_TOKEN_S * arrivals)

    margin = max(thresholds.slowdown_load_ratio - 1, np.expm1(2 * stretch.spread))
    margin_s = np.maximum(margin * usual_s, noticed_s)
    yield "waited", Answer(np.fmax(added_s / margin_s, later_s / late_s) - 1, noise * usual_s / margin_s)

    margin = max(min(_LONG_STRETCH / stretch.median, _LONG_STRETCH), _LONG_RATIO, thresholds.slowdown_load_ratio) - 1
    margin_s = np.maximum(margin * usual_s, noticed_s)
    excess = np.fmax(_binned(blocks, added_s, margin_s), _binned(blocks, later_s, _VERY_LATE * late_s))
    yield "waited_long", Answer(excess, noise * usual_s / margin_s / np.sqrt(np.fmax(excess, 1)))

    margin_s = np.maximum((thresholds.slowdown_ratio - 1) * usual_s, noticed_s)
    yield (
        "reuse_lost",
        Answer(np.minimum(added_s / margin_s - 1, _reuse_lost(blocks, baseline)), noise * usual_s / margin_s),
    )


def _lasting_latency_s(past: pl.DataFrame) -> float:
    """Without token counts, a spell of small requests looks like a faster server. So the slower times are the usual."""
    bins = past.group_by("server", pl.col("at") // _LONG_WAIT_BIN_S).agg(pl.sum("spent_s", "arrivals"))
    latency_s = (pl.col("spent_s") / pl.col("arrivals")).filter(pl.col("arrivals") >= FEWEST_REQUESTS)
    return bins.select(latency_s.quantile(0.8, "lower")).item() or 0.0


def _binned(blocks: pl.DataFrame, added_s: Floats, margin_s: Floats) -> Floats:
    """An excess of at most 1 for each bin, given to the blocks that lost the time. They set the edges."""
    bins = blocks.select(pl.struct("server", pl.col("at") // _LONG_WAIT_BIN_S).rank("dense") - 1).to_series().to_numpy()
    added_s, margin_s = np.nan_to_num(added_s), np.nan_to_num(margin_s)

    def total(amount: Floats) -> Floats:
        return np.asarray(np.bincount(bins, amount)[bins])

    excess, lost_s = (4 * (total(added_s) / total(margin_s) - 1)).clip(-1, 1), np.maximum(added_s - margin_s, 0)
    return np.where(excess > 0, excess * lost_s / total(lost_s) * total(np.ones(len(bins))), excess)


def _objective(blocks: pl.DataFrame, baseline: Baseline) -> Answer:
    """Twice as many misses as the objective allows, and as are usual. One that is never met is the report's matter."""
    usual_misses = baseline.blocks.select(pl.sum("missed") / pl.sum("may_miss")).item()
    most = 2 * max(usual_misses, 1) * column(blocks, "may_miss")
    excess = _binned(blocks, column(blocks, "missed"), most)
    return Answer(excess, most**-0.5 / np.sqrt(np.fmax(excess, 1)) / 2)


_LOST_HITS, _LOST_DRAFTS = 0.1, 0.15


def _reuse_lost(blocks: pl.DataFrame, baseline: Baseline) -> Floats:
    """How far prefix hits or accepted drafts are below the least that is usual, as an `Answer.excess`."""
    hits = baseline.quantile(pl.col("hit_ratio"), 0.02) - column(blocks, "hit_ratio")
    drafts = baseline.quantile(pl.col("tokens_per_step"), 0.02) / column(blocks, "tokens_per_step") - 1
    return np.asarray(np.fmax(hits / _LOST_HITS, drafts / _LOST_DRAFTS) - 1)


# Prompts must need this many times the most computing that is usual, while the hit rate is this far below its median.
_MORE_COMPUTED, _LOST_LOGGED_HITS = 2, 0.05
# Below this hit rate, losing all hits could not do that.
_LEAST_USUAL_HITS = 1 - 1 / _MORE_COMPUTED
# The baseline's last moments may hold a loss that the hit rate did not show yet.
_HITS_LAG_S = 60


def _logged_hits_lost(blocks: pl.DataFrame, baseline: Baseline, thresholds: Thresholds) -> Answer:
    """A log's hit rate is a lagging mean, and its few gauge readings prove no wait. But it counts tokens exactly.

    So the evidence is the tokens computed for each request. The hit rate and the gauges need only agree.
    """
    is_settled = pl.col("at") <= pl.max("at") - _HITS_LAG_S
    computed = pl.when(is_settled & (pl.col("arrivals") > 0)).then(pl.col("computed") / pl.col("arrivals"))
    arrivals = np.where(blocks["is_measured"].to_numpy(), np.nan, column(blocks, "arrivals"))
    more = column(blocks, "computed") / arrivals / baseline.quantile(computed, 0.98) / _MORE_COMPUTED
    lost = (baseline.hit_ratio - column(blocks, "hit_ratio")) / _LOST_LOGGED_HITS
    excess = np.minimum(2 * (more - 1), np.maximum(lost - 1, 0)) * (baseline.hit_ratio >= _LEAST_USUAL_HITS)
    usual_s = baseline.blocks.drop_nulls("arrivals").select(pl.sum("spent_s") / pl.sum("arrivals")).item()
    slow_s = max(usual_s * thresholds.slowdown_load_ratio, usual_s + thresholds.slowdown_min_added_s)
    is_slow = column(blocks, "spent_s") >= slow_s * arrivals
    return Answer(np.where(is_slow, excess, np.minimum(excess, 0)), arrivals**-0.5)


_MORE_WORK = 2
# When traffic begins, the short answers end first.
_SIZES_KNOWN_S = 80
# Far outside is this many times the largest that was seen, or this many spreads above the usual size. The mix of
# callers changes over a day, so the margin grows from the first hours to the end of that day.
_FAR_SPREADS, _FAR_MARGINS, _FAR_AGES_S = 3, (1.6, 8), (3 * 3600, 24 * 3600)


def _work(blocks: pl.DataFrame, baseline: Baseline, model: SpeedModel) -> Iterator[tuple[str, Answer]]:
    """Does a request need more time, because it is larger? That is a remark, unless it is far outside the usual."""

    def request_s(rows: pl.DataFrame) -> tuple[Floats, Floats, Floats]:
        prompt_s = model.prefill_s(np.nan_to_num(column(rows, "computed_length")))
        finished = column(rows, "finished")
        return prompt_s + column(rows, "answer_length") * baseline.token_needs_s(rows), finished, finished**-0.5

    size, (needs_s, _, noise) = usual(*request_s(baseline.blocks)), request_s(blocks)
    yield "more_work", _answer(needs_s / size.median, _MORE_WORK, noise)
    largest_s = max(size.most, size.median * np.exp(_FAR_SPREADS * size.spread))
    yield "much_more_work", _answer(needs_s / largest_s, np.interp(baseline.span_s, _FAR_AGES_S, _FAR_MARGINS), noise)
