"""The operator's notes: `notes.toml` in the lake's root, as a person or `llmortem note` wrote it."""

from datetime import UTC, date, datetime, tzinfo
from typing import Annotated, Any, Literal, Self

from pydantic import AwareDatetime, BeforeValidator, model_validator

from llmortem.catalog import CAUSES
from llmortem.lake.noted_views import NOTE_NAMES, NOTES_NAME
from llmortem.lake.store import Lake
from llmortem.lake.tables import INCIDENTS, REPLACED_INCIDENTS
from llmortem.settings import CauseId, SettingsTable, load_toml
from llmortem.text.words import count


def _midnight(value: Any) -> Any:
    return datetime(value.year, value.month, value.day) if type(value) is date else value


Moment = Annotated[datetime, BeforeValidator(_midnight)]


class Exclusion(SettingsTable):
    """Traffic that reports leave out. Everything that is given must match."""

    reason: str
    since: Moment | None = None
    until: Moment | None = None
    server: str | None = None
    deployment: str | None = None
    caller: str | None = None

    @model_validator(mode="after")
    def _is_bounded(self) -> Self:
        if not (self.since or self.until or self.server or self.deployment or self.caller):
            raise ValueError("this would exclude everything; give since and until, a server, a deployment or a caller")
        if self.since and self.until:
            if (self.since.tzinfo is None) != (self.until.tzinfo is None):
                raise ValueError("give a UTC offset on both since and until, or on neither")
            if self.since >= self.until:
                raise ValueError("until must be later than since")
        return self

    def span(self, zone: tzinfo) -> tuple[datetime, datetime]:
        """Its start and end in UTC. A time without an offset is in `zone`."""
        edges = self.since or datetime(1900, 1, 1), self.until or datetime(9000, 1, 1)
        since, until = (edge.replace(tzinfo=edge.tzinfo or zone).astimezone(UTC) for edge in edges)
        return since, until


class IncidentNote(SettingsTable):
    id: str
    """An incident's id. The note holds for every replica that was hit with it."""
    this_replica_only: bool = False
    status: Literal["acknowledged", "expected", "fixed"] | None = None
    last_sign: AwareDatetime | None = None
    """The incident's last sign when it was marked fixed. A later one takes that mark away."""
    owner: str | None = None
    cause: CauseId | None = None
    """The true cause, where the diagnosis was wrong."""
    ticket: str | None = None
    note: str | None = None
    exclude: bool = False
    """Whether reports and alerts leave out the incident and its failed requests."""

    def applied_to(self, incident: dict[str, Any]) -> dict[str, Any]:
        """The row of `incidents` with the note's columns, and with the corrected cause's words."""
        has_lapsed = self.status == "fixed" and self.last_sign is not None and incident["ended_at"] > self.last_sign
        noted = {"status": None if has_lapsed else self.status, "owner": self.owner, "ticket": self.ticket}
        noted_row = incident | noted | {"note": self.note, "is_excluded": self.exclude}
        if self.cause in (None, incident["cause"]):
            return noted_row
        cause = CAUSES[str(self.cause)]
        failed = f": {count(incident['affected_requests'], 'request')} failed" if incident["affected_requests"] else ""
        return noted_row | {
            "cause": cause.id, "diagnosed_cause": incident["cause"], "confidence": "confirmed",
            "summary": f"{cause.title}{failed}.", "next_step": cause.fix, "is_callers_fault": cause.is_callers_fault,
        }  # fmt: skip


class Notes(SettingsTable):
    exclude: list[Exclusion] = []  # noqa: RUF012
    incident: list[IncidentNote] = []  # noqa: RUF012

    def for_incident(self, incident_id: str, group_id: str) -> IncidentNote | None:
        """The last note on the incident itself, else the last on its group."""
        by_id = {note.id: note for note in self.incident if note.id == incident_id or not note.this_replica_only}
        return by_id.get(incident_id) or by_id.get(group_id)

    def applied_to(self, incident: dict[str, Any]) -> dict[str, Any]:
        row = dict.fromkeys(NOTE_NAMES) | {"diagnosed_cause": incident["cause"], "is_excluded": False} | incident
        note = self.for_incident(incident["incident_id"], incident["group_id"])
        return note.applied_to(row) if note else row


def load_notes(lake: Lake) -> Notes:
    """A note moves from a replaced id to the new one, and on to its group. The note on the id itself comes last."""
    path = lake.root / NOTES_NAME
    notes = load_toml(path, Notes) if path.exists() else Notes()
    if not notes.incident or not lake.is_readable(lake.published(INCIDENTS)):
        return notes
    new_ids, groups = current_ids(lake), dict(lake.read(INCIDENTS, columns=["incident_id", "group_id"]).iter_rows())
    own = [note.model_copy(update={"id": new_ids[note.id]}) for note in notes.incident if note.id in new_ids]
    own += [note for note in notes.incident if note.id not in new_ids]
    shared = [
        note.model_copy(update={"id": groups[note.id]})
        for note in own
        if groups.get(note.id, note.id) != note.id and not note.this_replica_only
    ]
    return notes.model_copy(update={"incident": shared + own})


def current_ids(lake: Lake) -> dict[str, str]:
    """For each id that has been replaced, the one that took its place."""
    if not lake.is_readable(lake.published(REPLACED_INCIDENTS)):
        return {}
    return dict(lake.read(REPLACED_INCIDENTS, columns=["incident_id", "replaced_by"]).drop_nulls().iter_rows())


def noted_incidents(lake: Lake) -> list[dict[str, Any]]:
    """The rows of `incidents` as the notes have them, oldest first."""
    notes, rows = load_notes(lake), lake.read(INCIDENTS).sort("started_at", "cause", "server", "incident_id")
    return [notes.applied_to(row) for row in rows.iter_rows(named=True)]


def is_dismissed(incident: dict[str, Any]) -> bool:
    """Whether a noted incident should page nobody."""
    return bool(incident["is_excluded"] or incident["status"] in ("expected", "fixed"))
