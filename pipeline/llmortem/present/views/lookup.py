"""Finds the incident that an id stands for, even one that has since been replaced."""

from typing import Any

import polars as pl

from llmortem.errors import LlmortemError
from llmortem.lake.notes import load_notes
from llmortem.lake.store import Lake
from llmortem.lake.tables import INCIDENTS, REPLACED_INCIDENTS
from llmortem.present.views.document import Block
from llmortem.present.views.groups import IncidentGroup, merge_replicas

_SHORTEST_PREFIX = 3


def group_of(lake: Lake, incident: dict[str, Any]) -> IncidentGroup:
    """The incident with those of the other replicas, as the notes have them."""
    groups = merge_replicas(lake.read(INCIDENTS).filter(group_id=incident["group_id"]).to_dicts(), load_notes(lake))
    return next(
        group for group in groups if any(row["incident_id"] == incident["incident_id"] for row in group.members)
    )


def find_incident(lake: Lake, prefix: str) -> tuple[dict[str, Any] | None, list[Block]]:
    """The incident whose id starts so, and what to say first if that id is an old one."""
    is_it = pl.col("incident_id").str.starts_with(prefix) & pl.lit(len(prefix) >= _SHORTEST_PREFIX)
    incidents = lake.read(INCIDENTS)
    found = incidents.filter(is_it).to_dicts() or lake.read(REPLACED_INCIDENTS).filter(is_it).to_dicts()
    if len(found) > 1:
        ids = " or ".join(row["incident_id"] for row in found[:4])
        raise LlmortemError(f"{prefix!r} could be {ids}. Give more of the id.")
    if not found or "replaced_by" not in found[0]:
        return next(iter(found), None), []
    old = found[0]
    was = f"{old['incident_id']} was {old['cause']} on {old['server']}"
    for successor in incidents.filter(pl.col("incident_id").eq_missing(old["replaced_by"])).iter_rows(named=True):
        return successor, [Block(f"{was}. It has been replaced by {successor['incident_id']}.", [], "aside")]
    raise LlmortemError(
        f"{was} at {old['started_at']:%F %T} UTC. With later data, settings or rules, it is no longer an incident."
    )
