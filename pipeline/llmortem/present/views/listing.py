"""The incidents that `llmortem incidents` lists, and their rows."""

from collections.abc import Iterator
from datetime import datetime
from zoneinfo import ZoneInfo

from llmortem.errors import LlmortemError
from llmortem.lake.notes import load_notes
from llmortem.lake.tables import INCIDENTS, SOURCES
from llmortem.present.views.groups import IncidentGroup, merge_replicas, worst_first
from llmortem.present.views.life import Lives
from llmortem.present.views.rows import Row
from llmortem.text.words import duration

HEADINGS = ["incident", "started", "lasted", "server", "cause", "confidence", "failed", "state"]
LIFE_COLUMNS = ("is_open", "problem_id", "nth", "corrected_cause")


def find_groups(
    lives: Lives,
    since: datetime | None,
    until: datetime | None,
    server: str | None,
    cause: str | None,
    *,
    only_open: bool,
) -> list[IncidentGroup]:
    """Oldest first, or of the open ones the worst first."""
    rows = lives.lake.read(INCIDENTS).sort("started_at", "cause", "server")
    if server:
        sources = lives.lake.read(SOURCES)
        names = sorted({*sources["server"].drop_nulls(), *sources["deployment"].drop_nulls(), *rows["server"]})
        if server not in names:
            raise LlmortemError(f"The lake has no server {server!r}. It has {', '.join(names[:10]) or 'none'}.")
    wanted = (
        row
        for row in rows.iter_rows(named=True)
        if (not since or row["ended_at"] >= since)
        and (not until or row["started_at"] < until)
        and (not server or server in (row["server"], row["deployment"]))
    )
    groups = [group for group in merge_replicas(wanted, load_notes(lives.lake)) if cause in (None, group.cause)]
    return worst_first(filter(lives.is_open, groups)) if only_open else groups


def full_rows(groups: list[IncidentGroup], lives: Lives) -> Iterator[Row]:
    for group in groups:
        state = lives.state(group)
        life = {"is_open": lives.is_open(group), "problem_id": state.problem_id, "nth": state.nth}
        for row in sorted(group.members, key=lambda row: (row["started_at"], row["server"])):
            yield row | life | {"corrected_cause": row["cause"] if row["cause"] != row["diagnosed_cause"] else None}


def list_row(group: IncidentGroup, zone: ZoneInfo, *, is_open: bool) -> tuple[str | int, ...]:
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
        ", ".join(filter(None, ["open" if is_open else "ended", group.status, group.owner])),
    )
