"""The questions that are asked of every block, and its answers."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from llmortem.detect.slowdowns.baseline import Baseline, column, usual
from llmortem.detect.slowdowns.blocks import BLOCK_S
from llmortem.detect.slowdowns.found import Subject
from llmortem.model.speed import Floats, SpeedModel, terms_of
from llmortem.settings import Thresholds


class Question(NamedTuple):
    subject: Subject
    """Answers on one subject that overlap in time are one slowdown."""
    most: float = 1
    """How many blocks' worth of evidence one very slow block can give."""
    lasts_s: float | None = None
    """How long the answer must be yes. Unset, that grows with the length of the record."""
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
    "waited_long": Question("waiting", most=4, is_calibrated=False),
    "reuse_lost": Question("waiting", is_fault=True),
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


def ask(blocks: pl.DataFrame, baseline: Baseline, thresholds: Thresholds) -> Iterator[tuple[str, Answer]]:
    """Each question that the baseline allows."""
    yield "drafts_rejected", _drafts(blocks, thresholds)
    yield from _waiting(blocks, baseline, thresholds)
    if baseline.model:
        yield from _work(blocks, baseline, baseline.model)
        yield from _engine(blocks, baseline, baseline.model, thresholds)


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
# A wait that has this many times the least margin is an incident however often it comes.
_LONG_WAIT = 3


def _waiting(blocks: pl.DataFrame, baseline: Baseline, thresholds: Thresholds) -> Iterator[tuple[str, Answer]]:
    """How much longer did requests take than they need to, against how much longer they usually take?"""
    past, need_s, noise = baseline.blocks, baseline.need_s(blocks), baseline.noise(blocks)
    past_need_s = baseline.need_s(past)
    stretch = usual(column(past, "spent_s") / past_need_s, past_need_s, baseline.noise(past))
    outside_s = np.nan_to_num(
        column(blocks, "outside_s")
        - column(blocks, "arrivals") * baseline.quantile(pl.col("outside_s") / pl.col("arrivals"), 0.9)
    )
    usual_s, arrivals = stretch.median * need_s, column(blocks, "arrivals")
    ratio = (column(blocks, "spent_s") + np.maximum(outside_s, 0)) / usual_s
    margin = np.fmax(thresholds.slowdown_load_ratio - 1, thresholds.slowdown_min_added_s * arrivals / usual_s)

    prompts_need_s = np.nan_to_num(baseline.prompts_need_s(blocks))
    past_wait_s = (column(past, "first_tokens_s") - np.nan_to_num(baseline.prompts_need_s(past))) / column(
        past, "arrivals"
    )
    usual_wait_s = max(baseline.quantile(pl.lit(pl.Series(past_wait_s)), 0.5), 0)
    usual_first_s = prompts_need_s / arrivals + usual_wait_s
    first_ratio = column(blocks, "first_tokens_s") / arrivals / usual_first_s
    first_margin = np.maximum(thresholds.slowdown_ttft_ratio - 1, _LATE_FIRST_TOKEN_S / usual_first_s)

    margins = {"waited": np.fmax(margin, np.expm1(2 * stretch.spread)), "waited_long": _LONG_WAIT * margin}
    for name, scale in (("waited", 1), ("waited_long", _LONG_WAIT)):
        whole = _answer(ratio, 1 + margins[name], noise)
        first = _answer(first_ratio, 1 + scale * first_margin, noise)
        yield name, Answer(np.where(np.isnan(ratio), np.nan, np.fmax(whole.excess, first.excess)), whole.noise)
    slow = _answer(ratio, thresholds.slowdown_ratio, noise)
    yield "reuse_lost", Answer(np.minimum(slow.excess, _reuse_lost(blocks, baseline)), slow.noise)


_LOST_HITS, _LOST_DRAFTS = 0.1, 0.15


def _reuse_lost(blocks: pl.DataFrame, baseline: Baseline) -> Floats:
    """How far prefix hits or accepted drafts are below the least that is usual, as an `Answer.excess`."""
    hits = baseline.quantile(pl.col("hit_ratio"), 0.02) - column(blocks, "hit_ratio")
    drafts = baseline.quantile(pl.col("tokens_per_step"), 0.02) / column(blocks, "tokens_per_step") - 1
    return np.asarray(np.fmax(hits / _LOST_HITS, drafts / _LOST_DRAFTS) - 1)


_MORE_WORK = 2
# Far outside is this many times the largest that was seen, or this many spreads above the usual size. The mix of
# callers changes over a day, so the margin grows from the first hours to the end of that day.
_FAR_SPREADS, _FAR_MARGINS, _FAR_AGES_S = 3, (1.5, 4), (3 * 3600, 24 * 3600)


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


# The share of the time by which the tail must grow, and must make the mean step longer than the model allows.
_TAIL_GROWTH = 0.04


def _engine(
    blocks: pl.DataFrame, baseline: Baseline, model: SpeedModel, thresholds: Thresholds
) -> Iterator[tuple[str, Answer]]:
    """Does this work take longer than the model says? A slow block that unseen work may explain says nothing."""
    work = blocks.with_columns(pl.col("batch", "cached_tokens", "prompt_tokens", "prompt_length").fill_null(0))
    own_speed, expected_s = baseline.speed_of_servers(blocks), model.expected_s(work)
    ratio = column(blocks, "step_s") / expected_s / own_speed
    unexplained = column(blocks, "step_s") / _longest_step_s(work, baseline, model, expected_s, ratio) / own_speed
    noise = np.hypot(model.error, column(blocks, "noise"))
    limit = 1 + max(thresholds.slowdown_ratio - 1, 2 * model.error)
    yield "slower", _unless_explained(ratio, unexplained, limit, noise)

    growth = 1 + column(blocks, "tail_share") - baseline.quantile(pl.col("tail_share"), 0.5)
    # Slow tokens must also show in their block's mean. A slow request is booked later than the time that it lost.
    in_mean = np.where(column(blocks, "is_tail_of_requests") == 1, growth, ratio)
    growth = np.minimum(growth, in_mean).clip(1)
    yield "tail", _unless_explained(growth, np.minimum(growth, in_mean * unexplained / ratio), 1 + _TAIL_GROWTH, 0)


def _unless_explained(ratio: Floats, unexplained: Floats, limit: float, noise: float | Floats) -> Answer:
    seen, sure = _answer(ratio, limit, noise), _answer(unexplained, limit, noise)
    return Answer(np.where(seen.excess < 0, seen.excess, np.maximum(sure.excess, 0)), seen.noise)


# Prefill that takes this many times what the engine's speed explains shared its steps with other prompts.
_CROWDED = (1.3, 2.5)
# A full cache preempts requests, and no counter shows the work of computing them again.
_FULL_CACHE, _RECOMPUTING = 0.9, 1.5


def _longest_step_s(
    blocks: pl.DataFrame, baseline: Baseline, model: SpeedModel, expected_s: Floats, ratio: Floats
) -> Floats:
    """The longest that a healthy engine's steps might take, given what the block does not show.

    A scrape averages a burst away. Its requests still give it away, since they queue and share their prefill steps,
    and those that are decoding meanwhile lose about as much time.
    """
    per_step = column(blocks, "arrivals") / column(blocks, "steps")
    prefill_s = column(blocks, "prefill_s")
    alone_s = model.prefill_s(np.nan_to_num(column(blocks, "computed_length"))) * np.maximum(ratio, 1)
    crowding = np.interp(prefill_s / alone_s, _CROWDED, (0, 1))
    burst_s = 2 * per_step * (np.maximum(prefill_s - alone_s, 0) + crowding * np.nan_to_num(column(blocks, "queue_s")))
    # A burst lasts at least as long as its requests, which limits how much denser than the mean it can be.
    denser = np.fmax(column(blocks, "resolution_s") * column(blocks, "arrivals") / column(blocks, "spent_s"), 1)
    densest_s = (expected_s - model.step_s(1, 0, 0)) * (denser - 1)
    is_queued = column(blocks, "waiting") > 0
    burst_s = np.where(np.isnan(burst_s), np.where(is_queued, np.inf, 0), burst_s)
    prompts_s = baseline.prompts_need_s(blocks) / column(blocks, "steps")
    prompts_s -= baseline.quantile(pl.lit(pl.Series(baseline.prompts_need_s(baseline.blocks))) / pl.col("steps"), 0.5)
    prompts_s = np.where(np.isnan(column(blocks, "first_tokens_s")), 2 * np.maximum(prompts_s, 0), 0)
    # Past the loads that it has seen the model is a guess, but twice the work never takes more than twice the time.
    loads = (pl.col("output"), pl.col("computed"), pl.col("cached_tokens") / pl.col("batch"))
    most = baseline.sound_blocks.select(load.quantile(0.99, "higher") for load in loads).cast(pl.Float64).to_numpy()
    growth = (blocks.select(loads).to_numpy() / most).T
    beyond = np.where(model.covers(blocks), 1, np.fmax.reduce([np.ones(len(ratio)), *growth]))
    recomputing = np.where(column(blocks, "kv_usage") >= _FULL_CACHE, _RECOMPUTING, 1)
    longest_s = (
        expected_s * (1 + 2 * model.doubt(terms_of(blocks)))
        + np.minimum(burst_s, np.where(blocks["is_timed"].fill_null(False).to_numpy(), densest_s * 3, np.inf))
        + prompts_s
    )
    return np.asarray(longest_s * beyond * recomputing)
