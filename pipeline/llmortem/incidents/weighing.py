"""Weighs findings against each other, in the order in which causes take over their consequences."""

from collections.abc import Collection
from typing import NamedTuple

import polars as pl

from llmortem.detect.errors import HARMLESS
from llmortem.detect.failed_records import UNMATCHED
from llmortem.detect.slowdowns.found import Slowdown
from llmortem.incidents.background import mark_background, with_positions
from llmortem.incidents.claims import (
    claim_for_outages,
    claim_for_windows,
    claim_undated,
    corroborate,
    drop_unsupported,
    name_refusals,
)
from llmortem.incidents.controls import Control, apply_controls
from llmortem.incidents.crashes import explain_crashes, shutdowns
from llmortem.incidents.episodes import number_episodes
from llmortem.incidents.outcomes import UNFINISHED_START
from llmortem.incidents.slowdowns import add_slowdowns
from llmortem.incidents.spans import DAY, END, HOUR, START
from llmortem.incidents.starts import explain_starts
from llmortem.settings import Thresholds


class Weighed(NamedTuple):
    found: pl.DataFrame
    """The findings as the rules wrote them, and the starts that never got ready."""
    standing: pl.DataFrame
    """Those that stand, each under its final cause and with its incident."""
    orderly_stops: pl.DataFrame


def weigh(
    found: pl.DataFrame,
    traffic: pl.DataFrame,
    runs: pl.DataFrame,
    *,
    days: Collection[int],
    controls: list[Control],
    slowdowns: list[Slowdown],
    thresholds: Thresholds,
) -> Weighed:
    """The findings must include those of a day on either side of `days`. They count as context only."""
    is_in_days = (START // DAY).is_in(list(days)) | pl.col("day").is_in(list(days)).fill_null(False)
    findings, lanes = with_positions(found.filter(~pl.col("scope").is_in([HARMLESS, UNMATCHED])), traffic)
    findings, restarts, restart_spans = explain_starts(findings, runs)
    is_unfinished = pl.col("scope") == UNFINISHED_START
    found = pl.concat([found, restarts.filter(is_unfinished).select(found.columns)])
    findings, outages = explain_crashes(findings, runs, thresholds)
    stopped = runs.filter((END // DAY).is_in([day - before for day in days for before in (0, 1)]))
    stops, stop_spans = shutdowns(findings, stopped, runs, thresholds)
    findings = claim_for_outages(pl.concat([findings, stops]), pl.concat([outages, restart_spans, stop_spans]))
    findings = pl.concat([findings, restarts.filter(~is_unfinished)])
    findings = drop_unsupported(claim_for_windows(apply_controls(corroborate(findings), controls)))
    findings = name_refusals(claim_undated(findings))
    findings = add_slowdowns(findings, slowdowns, runs)
    # On the days of context the background is judged on too little, so their failures must not join an incident. What
    # may have consequences within `days` stays.
    is_close = pl.any_horizontal(
        ((edge + shift) // DAY).is_in(list(days)) for edge, shift in ((END, HOUR), (START, -HOUR))
    )
    may_explain = ~pl.col("scope").is_in(["request", "event"]) | pl.col("is_root") | pl.col("is_claimed") | is_close
    findings = mark_background(findings, lanes, thresholds).filter(is_in_days | may_explain)
    return Weighed(found.filter(is_in_days), number_episodes(findings, thresholds), stop_spans)
