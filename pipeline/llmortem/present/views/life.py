"""An incident beyond its diagnosis: whether it is open, what people said of it, its earlier times, and its fix."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from textwrap import shorten
from typing import NamedTuple
from zoneinfo import ZoneInfo

from llmortem.incidents.fixes import Fix, read_fixes
from llmortem.incidents.states import read_states
from llmortem.lake.store import Lake
from llmortem.present.views.document import Item, stretch
from llmortem.present.views.groups import IncidentGroup
from llmortem.settings import Settings
from llmortem.text.words import duration, ordinal


class State(NamedTuple):
    """A row of `incident_states`."""

    is_open: bool
    data_until: datetime | None
    problem_id: str
    nth: int
    previous_at: datetime | None
    changes_since: str | None


@dataclass(frozen=True)
class Lives:
    lake: Lake
    settings: Settings

    @cached_property
    def _states(self) -> dict[str, State]:
        rows = read_states(self.lake, self.settings.thresholds).select("incident_id", *State._fields)
        return {id_: State(*rest) for id_, *rest in rows.iter_rows()}

    @cached_property
    def fixes(self) -> list[Fix]:
        return read_fixes(self.lake)

    def state(self, group: IncidentGroup) -> State:
        return self._states[group.lead["incident_id"]]

    def is_open(self, group: IncidentGroup) -> bool:
        """One that a person marked fixed is not, even if its deployment gives no more data."""
        return self.state(group).is_open and group.status != "fixed"

    def fix_after(self, group: IncidentGroup) -> Fix | None:
        return next((fix for fix in self.fixes if fix.incident_id == group.lead["group_id"]), None)

    def state_in_words(self, group: IncidentGroup) -> str:
        state = self.state(group)
        reach = max(state.data_until or group.ended_at, group.ended_at)
        if state.is_open:
            return f"Not known to have ended. The data reaches {self._moment(reach)}."
        return f"No sign of it in the {duration((reach - group.ended_at).total_seconds())} of data since."

    def items(self, group: IncidentGroup) -> Iterator[Item]:
        """Only what there is to say: nothing for a first incident that no rollout has followed."""
        state = self.state(group)
        if state.previous_at or (state.nth > 1 and state.changes_since):
            before = f"; the incident before began {self._moment(state.previous_at)}" if state.previous_at else ""
            changed = f"Changed in between: {state.changes_since}" if state.changes_since else "No rollout came between"
            yield Item(f"The {ordinal(state.nth)} time on {group.lead['deployment']}{before}. {changed}.", "Again")
        if fix := self.fix_after(group):
            yield Item(fix_in_words(fix, self.settings.report_timezone), "Fixed?")

    def _moment(self, moment: datetime) -> str:
        return stretch(moment, None, self.settings.report_timezone)


def fix_in_words(fix: Fix, zone: str) -> str:
    rolled_out = f"{fix.rolled_out_at.astimezone(ZoneInfo(zone)):%a %F %H:%M}"
    rollout = f"the rollout of {rolled_out}" + (
        f" ({shorten(fix.changes, 120, placeholder=' …')})" if fix.changes else ""
    )
    if fix.came_back_at:
        return f"It came back: {fix.cause} was seen again {stretch(fix.came_back_at, None, zone)}, after {rollout}."
    record = f"no {fix.cause} in {duration(fix.served_s)} of traffic since {rollout}."
    if round(fix.expected) >= 2:
        record += f" At its earlier rate it would have struck about {fix.expected:,.0f} times."
    return f"It has held: {record}" if fix.outcome == "held" else f"Too early to tell: {record}"
