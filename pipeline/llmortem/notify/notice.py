"""One thing to tell, and the channels that can carry it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol

from llmortem.lake.announcements import Standing
from llmortem.present.views.document import Block, Item

Phase = Literal["once", "opens", "continues", "closes"]
"""`once` has no end to wait for. `continues` was announced before, and is news only to Alertmanager."""


class DeliveryError(Exception):
    """A message was not delivered. The text never holds the address."""

    def __init__(self, problem: str, status: int | None = None) -> None:
        super().__init__(problem)
        self.status = status
        """The HTTP status, if the service answered."""


@dataclass(frozen=True)
class Notice:
    blocks: list[Block]
    """The first heading is the message's title."""
    labels: dict[str, str]
    """What identifies it to a service that keeps alerts open. They stay the same from its opening to its close."""
    phase: Phase = "once"
    is_silent: bool = False
    """Whether it only keeps such an alert open or closes it, and is no message for people."""
    former_labels: dict[str, str] | None = None
    """Its labels until now, if its cause has changed."""
    report_link: Callable[[], str | None] = lambda: None
    """Writes the report that it links to, and so is called only for a message that is sent."""
    is_open: bool = False
    """Whether it tells of an incident that has not ended, even if that is too old to keep an alert open."""
    is_follow_up: bool = False
    harm_rank: int = 0
    """In a digest, the lowest comes first."""
    incident_memos: list[tuple[Standing, dict[str, Any]]] = field(default_factory=list)
    ledger_values: dict[str, Any] = field(default_factory=dict)
    """These and the memos go into the ledger once it is delivered."""

    @property
    def title(self) -> str:
        return self.blocks[0].heading

    def without_quotes(self) -> "Notice":
        """For a receiver that refuses the full text, as a firewall may for what a log says."""
        items = [item for item in self.blocks[0].items if item.label in ("When", "State", "More")]
        # Only an incident's title may quote a log, and it does so after its cause.
        news, cause, _ = self.title.partition(f"{self.labels.get('cause')} (")
        title = f"{news}{self.labels['cause']} on {self.labels['deployment']}" if cause else self.title
        refused = Item("The full message was refused. `llmortem incidents` has the rest.", "Note")
        return replace(self, blocks=[Block(title, [*items, refused], self.blocks[0].tone)])


class Channel(Protocol):
    keeps_alerts: bool
    """Whether each notice is an alert of its own there, which stays open until it is closed."""
    is_pager: bool
    """Whether every message wakes someone, and stays open for good unless it is closed."""

    def send(self, notice: Notice) -> None:
        """Raises DeliveryError."""
