"""An incident as one row of `llmortem incidents`."""

from zoneinfo import ZoneInfo

from llmortem.present.views.groups import IncidentGroup
from llmortem.text.words import duration

HEADINGS = ["incident", "started", "lasted", "server", "cause", "confidence", "failed"]


def list_row(group: IncidentGroup, zone: ZoneInfo) -> tuple[str | int, ...]:
    lead, replicas_hit = group.lead, len(group.members)
    replicas = max(member["replicas"] or 1 for member in group.members)
    return (
        lead["incident_id"],
        f"{group.started_at.astimezone(zone):%F %T %Z}" if lead["is_dated"] else "undated",
        duration((group.ended_at - group.started_at).total_seconds()),
        f"{lead['deployment']} ({replicas_hit} of {replicas})" if replicas_hit > 1 else lead["server"],
        group.cause + " (corrected)" * any(note.cause for note in group.notes),
        lead["confidence"],
        "?" if group.failed_requests is None else group.failed_requests,
    )
