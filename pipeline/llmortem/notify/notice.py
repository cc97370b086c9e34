"""One thing to tell, and the channels that can carry it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from llmortem.lake.announcements import Standing
from llmortem.present.views.document import Block

Phase = Literal["once", "opens", "continues", "closes"]
"""`once` has no end to wait for. `continues` was announced before, and is news only to Alertmanager."""


class DeliveryError(Exception):
    """A message was not delivered. The text never holds the address."""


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
    harm_rank: int = 0
    """In a digest, the lowest comes first."""
    incident_memos: list[tuple[Standing, dict[str, Any]]] = field(default_factory=list)
    ledger_values: dict[str, Any] = field(default_factory=dict)
    """These and the memos go into the ledger once it is delivered."""

    @property
    def title(self) -> str:
        return self.blocks[0].heading


class Channel(Protocol):
    def send(self, notice: Notice) -> None:
        """Raises DeliveryError."""
