"""What `llmortem run` announces: the incidents that it prints, and the conditions of --fail-on."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TextIO

if TYPE_CHECKING:
    from llmortem.lake.store import Lake

FOUND_EXIT = 3
CONDITIONS = ("incident", "likely", "confirmed", "unexplained", "unread", "check", "quiet")
_PRINTED = "run"


def conditions_met(incident: dict[str, Any]) -> set[str]:
    by_confidence = {"confirmed": ["confirmed", "likely"], "likely": ["likely"]}
    return {"incident", incident["cause"], *by_confidence.get(incident["confidence"], [])}


class Alerts:
    """The incidents that a scheduled run has yet to print, or to fail on.

    Each condition is a listener of its own, so two cron jobs with different conditions do not silence each other.
    """

    def __init__(self, lake: "Lake", fail_on: Iterable[str]) -> None:
        from llmortem.lake.announcements import Ledger

        self._printed = Ledger(lake, _PRINTED)
        self._to_print = self._printed.due()
        self._ledgers = {condition: Ledger(lake, f"fail-on-{condition}") for condition in fail_on}
        self._due = {
            condition: [standing for standing in ledger.due() if condition in conditions_met(standing.incident)]
            for condition, ledger in self._ledgers.items()
        }

    @property
    def incident_ids(self) -> list[str]:
        return [standing.incident["incident_id"] for due in (self._to_print, *self._due.values()) for standing in due]

    @property
    def conditions(self) -> set[str]:
        return {condition for condition, due in self._due.items() if due}

    def record_printed(self) -> None:
        if self._to_print:
            self._printed.record(self._to_print)

    def record_failing(self) -> None:
        """Call this last of all, since the exit code is the delivery."""
        for condition in self.conditions:
            self._ledgers[condition].record(self._due[condition])


@contextmanager
def unless_closed(stream: TextIO) -> Iterator[None]:
    """Carry on if nobody reads the stream any more, as after `| head`. The exit code must still be right."""
    try:
        yield
    except BrokenPipeError:
        # Python flushes the stream once more as it exits, and would turn that failure into an exit code of its own.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def say(message: str) -> None:
    with unless_closed(sys.stderr):
        print(message, file=sys.stderr, flush=True)
