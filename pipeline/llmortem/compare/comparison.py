"""Did the change help? Two sides' figures, and the verdict that follows from them."""

import math
from dataclasses import dataclass, field
from typing import Literal

from llmortem.catalog import CAUSES
from llmortem.catalog.settings_diff import SettingChange, changed_settings
from llmortem.compare.blocks import Blocks, cut_into_blocks
from llmortem.compare.figure_words import amount, change_in_words, listed, short_change
from llmortem.compare.figures import (
    CALLERS_FAILURES,
    FAILURES,
    Figure,
    Matching,
    failure_figures,
    load_figures,
    match_load,
    matched_figures,
)
from llmortem.compare.sides import Side
from llmortem.measures.change import FEWEST_BLOCKS
from llmortem.measures.definitions import (
    ANSWER_LENGTH,
    CLIENT_LATENCY,
    LATENCY,
    PREFIX_HITS,
    PROMPT_LENGTH,
    TOKEN_TIME,
    TTFT,
    WAITING,
    Measure,
)
from llmortem.measures.load import OUTPUT_RATE, REQUEST_RATE, value_of
from llmortem.text.words import count

Verdict = Literal["better", "worse", "mixed", "no_change", "inconclusive"]
Reading = Literal["better", "worse", "same", "unclear", "traffic", "higher", "lower"]
"""Of one figure. `traffic` is a change that the traffic could explain. The last two are for what is not judged."""
TOLERANCE = 0.1
"""The least change of a mean latency that counts. A tail is noisier, and needs twice as much."""
# "No change" rules out a change of this many tolerances.
_SAME_WITHIN = 2.5
_FAILURES_BY, _SIGNALS_BY, _TRAFFIC_BY = 0.5, 0.1, 0.1
# Prompts or answers that differ by more are different work, and an unchanged latency then proves nothing.
_OTHER_WORK_BY = 0.25
# Where latency moved by more in the loads that were left out, "no change" would mislead.
_UNMATCHED_BY = 0.5
MOSTLY_SHARED = 0.9
# A rate that is already high cannot rise by half. This many points always count.
_FAILURE_POINTS = 0.1
_OF_FINISHED_REQUESTS = (
    LATENCY.name, PROMPT_LENGTH.name, ANSWER_LENGTH.name, "queue_mean_s", "prefill_mean_s", "decode_mean_s",
    "computed_tokens",
)  # fmt: skip
# One crash that does not come back may be luck.
_CRASHES_TO_CURE = 3


@dataclass
class Comparison:
    blocks: tuple[Blocks, Blocks]
    per_replica: bool
    tolerance: float
    verdict: Verdict = "inconclusive"
    reasons: list[str] = field(default_factory=list)
    figures: dict[str, Figure] = field(default_factory=dict)
    readings: dict[str, Reading] = field(default_factory=dict)
    matching: Matching | None = None
    needs_more_data: bool = False

    @property
    def before(self) -> Side:
        return self.blocks[0].side

    @property
    def after(self) -> Side:
        return self.blocks[1].side

    @property
    def summary(self) -> str:
        return " ".join(self.reasons)

    @property
    def changes(self) -> list[SettingChange]:
        old, new = self.before.run, self.after.run
        return changed_settings(old, new) if old and new else []

    def of(self, measure: Measure) -> Figure | None:
        return self.figures.get(measure.name)

    def tolerance_for(self, measure: Measure) -> float:
        return self.tolerance * (2 if measure.quantile and measure.quantile[1] > 0.5 else 1)

    def moved(self, measure: Measure, by: float) -> int:
        return figure.moved(by) if (figure := self.of(measure)) else 0

    def reading_as(self, *readings: Reading, kind: str = "latency") -> list[Figure]:
        return [f for name, f in self.figures.items() if f.measure.kind == kind and self.readings.get(name) in readings]


def compare(
    before: Side, after: Side, *, per_replica: bool = False, tolerance: float = TOLERANCE, with_histograms: bool = True
) -> Comparison:
    """Load is the whole side's, so that more replicas can help. With `per_replica` it is each server's."""
    old, new = cut_into_blocks(before, after)
    result = Comparison((old, new), per_replica, tolerance)
    figures = list(failure_figures(before, after))
    if min(old.sums.height, new.sums.height) >= FEWEST_BLOCKS:
        result.matching = match_load(old, new, per_replica=per_replica)
        figures = [
            *matched_figures(old, new, result.matching.weights, with_histograms=with_histograms),
            *figures,
            *load_figures(old, new, per_replica=per_replica),
        ]
    result.figures = {figure.measure.name: figure for figure in figures}
    _drop_misleading(result)
    result.readings = {name: reading for name, figure in result.figures.items() if (reading := _read(figure, result))}
    result.verdict, result.reasons = _faults(result) or _speed(result)
    if result.verdict in ("better", "no_change") and new.is_mostly_untimed:
        result.verdict = "inconclusive"
        result.reasons.append("But after the change, most of the server's time went to requests that never finished.")
    if result.verdict in ("better", "no_change") and result.readings.get(CALLERS_FAILURES.name) == "higher":
        result.verdict = "inconclusive"
        result.reasons.append(
            f"{change_in_words(result.figures[CALLERS_FAILURES.name])}, which a tighter limit on the server also does."
        )
    return result


def _drop_misleading(result: Comparison) -> None:
    engine, client = result.of(LATENCY), result.of(CLIENT_LATENCY)
    if (
        engine
        and client
        and all(
            math.isclose(*pair, rel_tol=0.05) for pair in ((engine.before, client.before), (engine.after, client.after))
        )
    ):
        del result.figures[CLIENT_LATENCY.name]
    if any(blocks.is_mostly_untimed for blocks in result.blocks):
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


def _read(figure: Figure, result: Comparison) -> Reading | None:
    measure = figure.measure
    if measure.kind == "latency" and not figure.is_rough:
        by = result.tolerance_for(measure)
        moved, is_same = figure.moved(by), figure.is_within(by * _SAME_WITHIN)
        if moved and moved != figure.moved(by, explained=_explained_by_lengths(measure, result)):
            return "traffic"
    elif measure is FAILURES:
        points = abs(figure.after - figure.before)
        moved, is_same = figure.moved(0 if points >= _FAILURE_POINTS else _FAILURES_BY), points < measure.smallest
    else:
        by = {"failures": _FAILURES_BY, "traffic": _TRAFFIC_BY}.get(measure.kind, _SIGNALS_BY)
        readings: dict[int, Reading] = {1: "higher", -1: "lower"}
        return None if figure.is_rough else readings.get(figure.moved(by))
    if not moved:
        return "same" if is_same else "unclear"
    if figure.follows_load and _could_be_load(moved, result, is_matched=measure is not FAILURES):
        return "traffic"
    return "worse" if moved > 0 else "better"


def _explained_by_lengths(measure: Measure, result: Comparison) -> tuple[float, float]:
    """The range of ratios that longer or shorter prompts and answers could account for."""
    prompt, answer = (
        figure.change.ratio if (figure := result.of(length)) and figure.moved(_TRAFFIC_BY / 2) else 1
        for length in (PROMPT_LENGTH, ANSWER_LENGTH)
    )
    # Shorter answers at one throughput are more requests, whose prefills interrupt decoding more often.
    by_answer = 1 if measure.name.startswith("ttft") else max(1 / answer, 1) if measure is TOKEN_TIME else answer
    return min(1, prompt, by_answer), max(1, prompt, by_answer)


def _could_be_load(moved: int, result: Comparison, *, is_matched: bool) -> bool:
    """Slower under no more traffic is worse, and faster under no less is better, even where loads are not alike."""
    if result.blocks[0].sums.height < FEWEST_BLOCKS:
        return True
    traffic = [figure for measure in (REQUEST_RATE, OUTPUT_RATE) if (figure := result.of(measure))]
    if result.matching is None or result.matching.load is None or not is_matched:
        return any(figure.change.ratio**moved > 1 + _TRAFFIC_BY for figure in traffic)
    # Behind a queue, throughput is what the server can do and no longer what is asked of it.
    is_saturated = result.matching.load in (REQUEST_RATE, OUTPUT_RATE) and result.moved(WAITING, 1) == moved
    return is_saturated and any(figure.moved(_TRAFFIC_BY) == moved for figure in traffic)


def _faults(result: Comparison) -> tuple[Verdict, list[str]] | None:
    """Crashes and failures outweigh speed."""
    before, after = result.before, result.after
    rose, fell = [], []
    crashes = f"Crashes and failed starts went from {before.crashes} to {after.crashes}."
    if after.crashes > 2 * before.crashes:
        rose.append(crashes)
    elif before.crashes and not after.crashes and after.steps.height:
        fell += [crashes] if before.crashes >= _CRASHES_TO_CURE or before.steps.is_empty() else []
    failures = result.of(FAILURES)
    if failures and (reading := result.readings[FAILURES.name]) in ("better", "worse"):
        causes = result.reading_as("higher" if reading == "worse" else "lower", kind="failures")
        named = listed([figure.measure.label for figure in causes if figure.measure is not CALLERS_FAILURES])
        (rose if reading == "worse" else fell).append(change_in_words(failures) + (f": {named}." if named else "."))
    elif (spoiled := _spoiling_causes(after) - _spoiling_causes(before)) and not after.has_client_records:
        # A log can show such a fault where no trace shows the answers.
        rose.append(f"There is a new incident: {listed(sorted(spoiled))}.")
    if rose:
        return "worse", [*rose, *fell, *_in_words(result, "worse")]
    if fell:
        slower = _in_words(result, "worse")
        return "mixed" if slower else "better", [*fell, *slower, *_in_words(result, "better")]
    return None


def _spoiling_causes(side: Side) -> set[str]:
    spoiling = {id_ for id_, cause in CAUSES.items() if cause.may_spoil_answers and not cause.is_callers_fault}
    return {row["cause"] for row in side.incidents if row["confidence"] != "suspected"} & spoiling


def _in_words(result: Comparison, reading: Reading) -> list[str]:
    """The first two figures that read so, means before quantiles."""
    figures = sorted(result.reading_as(reading), key=lambda figure: figure.measure.quantile is not None)
    return [f"{change_in_words(figure)}." for figure in figures[:2]]


def _speed(result: Comparison) -> tuple[Verdict, list[str]]:
    if result.matching is None:
        result.needs_more_data = True
        return "inconclusive", [_too_little(result)]
    worse, better = _in_words(result, "worse"), _in_words(result, "better")
    if worse and better:
        # If the first token and the last both come sooner, so do those in between, however slowly they follow.
        ends = {result.readings[measure.name] for measure in (LATENCY, TTFT) if measure.name in result.readings}
        if ends == {"better"} and result.reading_as("worse") == [result.of(TOKEN_TIME)]:
            return "better", [*better, *worse]
        if ends == {"worse"} and result.reading_as("better") == [result.of(TOKEN_TIME)]:
            return "worse", [*worse, *better]
        return "mixed", [worse[0], better[0]]
    if worse or better:
        moved = result.reading_as("higher", "lower", kind="signal")
        # The phases of a request, its queue and the cache only repeat that latency moved.
        causes = [f for f in moved if f.measure.unit in ("ratio", "mhz") and f.measure.name != "kv_usage_ratio"]
        return "worse" if worse else "better", [*worse, *better, *(f"{change_in_words(f)}." for f in causes[:2])]
    is_other_work = any(result.moved(length, _OTHER_WORK_BY) for length in (PROMPT_LENGTH, ANSWER_LENGTH))
    explained = result.reading_as("traffic") + result.reading_as("traffic", kind="failures")
    main = next(filter(None, map(result.of, (LATENCY, CLIENT_LATENCY, TOKEN_TIME))), None)
    if main is None:
        return "inconclusive", ["The data shows no latency. Bring the server's log, its metrics or a trace."]
    is_same = any(result.readings.get(measure.name) == "same" for measure in (main.measure, TOKEN_TIME))
    if (result.matching.load is None and is_same) or is_other_work or explained:
        traffic = result.reading_as("higher", "lower", kind="traffic")
        result.needs_more_data = result.matching.load is None
        differences = f": {listed([short_change(figure) for figure in traffic])}" if traffic else ""
        return "inconclusive", [f"The two sides' traffic is too different to tell{differences}."]
    # A figure that has probably moved enough to count keeps the question open. One that is merely noisy does not.
    doubts = [
        figure
        for figure in result.reading_as("unclear")
        if not figure.change.low <= 1 <= figure.change.high and _is_beyond(figure, result.tolerance_for(figure.measure))
    ]
    if doubts or not is_same or _is_beyond(main, _SAME_WITHIN * result.tolerance):
        result.needs_more_data = True
        hint = ["Logs hold no latencies, so metrics or a trace would tell sooner."] if main.is_inferred else []
        doubt = change_in_words([*doubts, main][0])
        return "inconclusive", [f"There is too little data, or it varies too much. {doubt}.", *hint]
    old, new = (value_of(main.measure, blocks.steps.filter("is_warm")) for blocks in result.blocks)
    if old and new and max(old / new, new / old) > 1 + _UNMATCHED_BY and result.matching.weights.shared < MOSTLY_SHARED:
        values = f"from {amount(old, 's')} to {amount(new, 's')}"
        return "inconclusive", [
            "The two sides' traffic is too different to tell. Nothing moved at the loads that both have, but over "
            f"all of their time {main.measure.label.lower()} went {values}."
        ]
    return "no_change", [f"Nothing moved by enough to matter. {change_in_words(main)}."]


def _is_beyond(figure: Figure, share: float) -> bool:
    is_far = max(figure.change.ratio, 1 / figure.change.ratio) > 1 + share
    return is_far and abs(figure.after - figure.before) >= figure.measure.smallest


def _too_little(result: Comparison) -> str:
    sides = {"before": result.before, "after": result.after}
    name, side = min(sides.items(), key=lambda pair: pair[1].steps.height)
    where = f"on {side.name}" if side.name else f"{name} the change"
    if requests := round(side.steps["requests"].sum()):
        return f"There is too little traffic {where}: {count(requests, 'request')} in too short a time."
    return f"The data shows no dated traffic {where}."
