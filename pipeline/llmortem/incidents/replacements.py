"""Keeps old incident ids working: each id that is no longer in `incidents` leads to the one that took its place.

An id is made from a server, a cause and a first finding, so later data or a later release can change it.
"""

import polars as pl

from llmortem.lake.store import Lake
from llmortem.lake.tables import EVIDENCE, INCIDENTS, REPLACED_INCIDENTS

_ID, _NEW_ID = pl.col("incident_id"), pl.col("incident_id_new")
_START, _END, _NEW_START, _NEW_END = map(pl.col, ("started_at", "ended_at", "started_at_new", "ended_at_new"))
_IS_SAME_CAUSE = pl.col("cause") == pl.col("cause_new")
_OVERLAP = pl.min_horizontal(_END, _NEW_END) - pl.max_horizontal(_START, _NEW_START)
_SLACK = pl.duration(minutes=1)
_WIDEST_ZONE_GAP = pl.duration(hours=27)


def replaced_incidents(lake: Lake, incidents: pl.DataFrame, findings: pl.DataFrame) -> pl.DataFrame:
    """The table's rows once these `incidents` take the place of the published ones."""
    before, live = lake.read(INCIDENTS), incidents["incident_id"].implode()
    former = pl.concat([REPLACED_INCIDENTS.conform(before), lake.read(REPLACED_INCIDENTS)])
    former = former.filter(~_ID.is_in(live)).unique("incident_id", keep="first")
    lost = former.filter(pl.col("replaced_by").is_null())
    if lost.height:
        candidates = incidents.select("incident_id", "server", "deployment", "cause", "started_at", "ended_at")
        candidates = candidates.with_columns(is_fresh=~_ID.is_in(before["incident_id"].implode()))
        candidates = candidates.select(pl.all().name.suffix("_new"))
        successors = _by_cited_lines(lost, lake.read(EVIDENCE), findings, candidates)
        successors |= _by_time(lost.filter(~_ID.is_in(list(successors))), candidates)
        leads_to = pl.coalesce("replaced_by", "incident_id").replace(successors)
        former = former.with_columns(replaced_by=pl.when(leads_to.is_in(live)).then(leads_to))
    return former.sort("started_at", "incident_id")


def _by_cited_lines(
    lost: pl.DataFrame, evidence: pl.DataFrame, findings: pl.DataFrame, candidates: pl.DataFrame
) -> dict[str, str]:
    """The lines that proved an incident stay the same when its server, its cause or its clock is corrected."""
    cited = evidence.filter(pl.col("role").is_in(["for", "consequence"])).select("incident_id", "path", "line")
    pairs = (
        lost.join(cited, on="incident_id")
        .join(findings.select("path", "line", incident_id_new="incident_id").unique(), on=["path", "line"])
        .join(candidates, on="incident_id_new")
        # Rotation gives one path and line to many records, so the two must also be near, or have moved as a whole.
        .filter((_OVERLAP >= -_WIDEST_ZONE_GAP) | (_IS_SAME_CAUSE & pl.col("is_fresh_new")))
    )
    return _best(pairs, _OVERLAP >= -_SLACK, _IS_SAME_CAUSE, pl.len().over(_ID, _NEW_ID), _OVERLAP)


def _by_time(lost: pl.DataFrame, candidates: pl.DataFrame) -> dict[str, str]:
    pairs = pl.concat(
        lost.join(candidates, left_on=old, right_on=f"{new}_new", coalesce=False).filter(_OVERLAP >= -_SLACK)
        for old, new in (("server", "server"), ("server", "deployment"), ("deployment", "server"))
    )
    # With another cause and no line in common, it must have appeared just now, over much the same time.
    covers_both = pl.max_horizontal(_END - _START, _NEW_END - _NEW_START) <= 2 * _OVERLAP + _SLACK
    return _best(pairs.filter(_IS_SAME_CAUSE | (pl.col("is_fresh_new") & covers_both)), _IS_SAME_CAUSE, _OVERLAP)


def _best(pairs: pl.DataFrame, *merits: pl.Expr) -> dict[str, str]:
    best = pairs.sort(*merits, _NEW_ID, descending=True).unique("incident_id", keep="first")
    return dict(best.select(_ID, _NEW_ID).iter_rows())
