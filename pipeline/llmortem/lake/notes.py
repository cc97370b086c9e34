"""The operator's notes: `notes.toml` in the lake's root. llmortem reads it and never writes it."""

from datetime import UTC, date, datetime, tzinfo
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, model_validator

from llmortem.lake.store import Lake
from llmortem.lake.tables import REPLACED_INCIDENTS
from llmortem.settings import CauseId, SettingsTable, load_toml

NOTES_NAME = "notes.toml"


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
    """An incident's id, or its group's."""
    cause: CauseId | None = None
    """The true cause, where the diagnosis was wrong."""
    ticket: str | None = None
    note: str | None = None
    exclude: bool = False
    """Whether reports leave out the incident and its failed requests."""


class Notes(SettingsTable):
    exclude: list[Exclusion] = []  # noqa: RUF012
    incident: list[IncidentNote] = []  # noqa: RUF012

    def for_incident(self, incident_id: str, group_id: str) -> IncidentNote | None:
        """The last note on the incident itself, else the last on its group."""
        by_id = {note.id: note for note in self.incident}
        return by_id.get(incident_id) or by_id.get(group_id)


def load_notes(lake: Lake) -> Notes:
    """A note on an id that has been replaced moves to the new id, and gives way to a note on the new id itself."""
    path = lake.root / NOTES_NAME
    notes = load_toml(path, Notes) if path.exists() else Notes()
    if not notes.incident or not lake.is_readable(lake.published(REPLACED_INCIDENTS)):
        return notes
    new_ids = dict(lake.read(REPLACED_INCIDENTS, columns=["incident_id", "replaced_by"]).drop_nulls().iter_rows())
    moved = [note.model_copy(update={"id": new_ids[note.id]}) for note in notes.incident if note.id in new_ids]
    return notes.model_copy(update={"incident": moved + [note for note in notes.incident if note.id not in new_ids]})
