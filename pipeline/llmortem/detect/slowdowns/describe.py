"""Joins the stretches of a deployment's servers into slowdowns, and gives each its cause and figures."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby

import polars as pl
from msgspec.structs import replace

from llmortem.detect.bursts import BURST_S, FIRST_HOURS_S
from llmortem.detect.slowdowns.blocks import IS_BUSY
from llmortem.detect.slowdowns.causes import TRAFFIC_CAUSES, name_cause, works
from llmortem.detect.slowdowns.found import Caller, Hit, Slowdown
from llmortem.detect.slowdowns.period import AT, SERVER, UNKNOWN, Period, rounded
from llmortem.detect.slowdowns.questions import QUESTIONS
from llmortem.detect.slowdowns.watch import HOUR_S, Stretch
from llmortem.settings import Thresholds

# The cause is named from a slowdown's beginning, so that later data cannot change it, or the incident's id.
_NAMED_FROM_S = 1800
# With less traffic than this before it, a replica is compared with its siblings.
_SHORT_BASELINE_S = 600
_SHORTEST_QUEUE = 1
Times = tuple[int, int]


def overlapping(stretches: list[Stretch]) -> Iterator[list[Stretch]]:
    """The stretches of one subject that overlap in time, with remarks apart from alarms."""

    def kind(stretch: Stretch) -> tuple[bool, str]:
        return stretch.is_alarm, QUESTIONS[stretch.question].subject

    for _, alike in groupby(sorted(stretches, key=lambda s: (kind(s), s.start, s.server, s.question)), kind):
        group: list[Stretch] = []
        for stretch in alike:
            if group and stretch.start >= max(other.end for other in group):
                yield group
                group = []
            group.append(stretch)
        yield group


@dataclass(frozen=True)
class Describer:
    deployment: str
    role: str | None
    read_signals: Callable[[Times], pl.DataFrame]
    top_caller: Callable[[list[str], Times, Times], Caller | None]
    runs: pl.DataFrame
    thresholds: Thresholds

    def describe(self, group: list[Stretch], slow_times: list[Times]) -> Slowdown:
        """`slow_times` are those of earlier alarms, which are no baseline."""
        first, end = group[0], max(stretch.end for stretch in group)
        since = min(first.calm_at or first.start, first.start) - HOUR_S
        rows = self.read_signals((since, end))
        was_slow = pl.any_horizontal(False, *(AT.is_between(*times) for times in slow_times if times[1] > since))
        before = rows.filter(first.start > AT, ~was_slow, IS_BUSY.any().over(SERVER, AT // 60))
        whole = self._period(group, rows, before, end)
        is_long = end > first.start + _NAMED_FROM_S
        early = self._period(group, rows, before, first.start + _NAMED_FROM_S) if is_long else whole
        named = name_cause(early, {s.question for s in group if s.start < first.start + _NAMED_FROM_S})
        servers, is_open = [hit.server for hit in whole.hits], any(stretch.is_open for stretch in group)
        is_warm_up = early.is_after_restart and not is_open and end - first.start <= self.thresholds.warm_up_s
        # A request is timed when it ends, so a baseline that is shorter than the slow ones could not have held any.
        slowest_s = early.during.select(pl.max("latency_p95_s")).item() or 0
        is_too_soon = named.confidence == "suspected" and first.baseline_s < 2 * slowest_s
        is_traffic = named.cause in TRAFFIC_CAUSES and not before.is_empty()
        usual_s = whole["latency_mean_s"].before
        if named.rule != "length":
            old, new = works(whole)
            sizes = {"answer": new.answer, "prompt": new.prompt}
            alone = old._replace(rate=0)
            usual_s *= alone._replace(**sizes).latency_s(whole.model) / alone.latency_s(whole.model)
        slowdown = Slowdown(
            deployment=self.deployment,
            role=self.role,
            subject=QUESTIONS[first.question].subject,
            **named._asdict(),
            hits=whole.hits,
            is_remark=is_warm_up or is_too_soon or not first.is_alarm,
            is_established=whole.is_established,
            is_new_normal=any(stretch.is_new_normal for stretch in group),
            has_missed_objective=any(stretch.question == "objective_missed" for stretch in group),
            is_after_restart=early.is_after_restart,
            is_against_siblings=whole.before is whole.siblings,
            figures=whole.figures,
            usual_latency_s=rounded(usual_s) if "latency_mean_s" in whole.figures else None,
            is_estimated=not whole.during["latency_count"].count(),
            settings=early.settings if named.cause == "restart_regression" else None,
            caller=self.top_caller(servers, (before["at"][0], first.start), (first.start, end)) if is_traffic else None,
        )
        is_forgiven = not before.is_empty() and self._is_ordinary(slowdown, first.baseline_s)
        return replace(slowdown, is_remark=True) if is_forgiven else slowdown

    def _is_ordinary(self, slowdown: Slowdown, baseline_s: int) -> bool:
        """Whether it is a change in the work that was only a burst, or for which nobody can be shown to have waited."""
        is_young, is_traffic = baseline_s < FIRST_HOURS_S, slowdown.cause in TRAFFIC_CAUSES
        if slowdown.has_missed_objective or slowdown.has_long_queue:
            return False
        if is_traffic and slowdown.end - slowdown.start < (self.thresholds.slowdown_min_s if is_young else BURST_S):
            return True
        # Gauges time no request. They show harm only by a queue, or by a clear change from hours of usual traffic.
        has_queue = slowdown.figures.get("waiting", UNKNOWN).during >= _SHORTEST_QUEUE
        may_be_work = is_traffic or slowdown.rule in ("same_load", "unexplained")
        is_unclear = may_be_work if is_young else is_traffic and slowdown.confidence == "suspected"
        return slowdown.is_estimated and is_unclear and not has_queue

    def _period(self, group: list[Stretch], rows: pl.DataFrame, before: pl.DataFrame, until: int) -> Period:
        spans = (
            pl.DataFrame([{"server": s.server, "start": s.start, "end": s.end} for s in group if s.start < until])
            .group_by(SERVER).agg(pl.min("start"), pl.max("end").clip(0, until)).sort("start", SERVER)
        )  # fmt: skip
        then = rows.filter(AT.is_between(group[0].start, until, closed="left"))
        during = then.join(spans, on="server", maintain_order="left").filter(
            AT.is_between("start", "end", closed="left")
        )
        requests = dict(during.group_by(SERVER).agg(pl.coalesce("latency_count", "requests").sum()).iter_rows())
        hits = [Hit(server, start, end, round(requests.get(server, 0))) for server, start, end in spans.iter_rows()]
        # A replica that is still starting takes no share.
        others = SERVER.is_in(rows.filter(IS_BUSY)["server"].unique().implode()) & (SERVER != "")
        siblings = then.filter(others, ~SERVER.is_in(spans["server"].implode()))
        has_siblings = 2 * siblings["at"].n_unique() > during["at"].n_unique()
        first = group[0]
        if has_siblings and first.baseline_s < _SHORT_BASELINE_S and QUESTIONS[first.question].subject == "engine":
            before = siblings
        during = during.select(rows.columns)
        return Period(hits, before, during, siblings, self.runs, first.model, first.baseline_s >= HOUR_S)
