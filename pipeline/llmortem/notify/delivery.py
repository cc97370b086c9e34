"""Works out what each `[[notify]]` entry is due, sends it, and then records it."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

from filelock import FileLock, Timeout

from llmortem.errors import LlmortemError
from llmortem.lake.announcements import Ledger
from llmortem.lake.tables import TIMELINE
from llmortem.notify.alertmanager import AlertmanagerChannel
from llmortem.notify.digest import can_be_digested, digest
from llmortem.notify.incidents import incident_notices
from llmortem.notify.notice import Channel, DeliveryError, Notice
from llmortem.notify.operations import failure_notices, quiet_notices
from llmortem.notify.rollouts import rollout_notices
from llmortem.notify.situation import Situation
from llmortem.notify.through_apprise import AppriseChannel
from llmortem.notify.weekly import note_due_week, weekly_notices
from llmortem.present.views.document import Block, Item
from llmortem.settings import Notify

_MAKERS: dict[str, Callable[[Situation, Notify, Ledger], Iterator[Notice]]] = {
    "failure": failure_notices,
    "incident": incident_notices,
    "rollout": rollout_notices,
    "quiet": quiet_notices,
    "weekly": weekly_notices,
}
_MOST_SEPARATE_MESSAGES = 5
# One message may be refused for its content. After two, the service is taken to be down.
_MOST_FAILURES = 2
_LOCK_WAIT_S = 60


@dataclass
class Delivery:
    """What became of one entry's notices."""

    entry: Notify
    messages: list[Notice] = field(default_factory=list)
    """Those that were sent, or in a dry run would be."""
    problem: str | None = None

    @property
    def warning(self) -> str | None:
        return self.problem and f"Could not notify through ${self.entry.url_env}: {self.problem}."


def deliver(situation: Situation) -> list[Delivery]:
    """Never raises: one entry's trouble must reach neither the others nor the batch."""
    deliveries = [Delivery(entry) for entry in situation.settings.notify]
    for delivery in deliveries:
        try:
            _deliver(situation, delivery)
        except (DeliveryError, LlmortemError) as error:
            delivery.problem = str(error).rstrip(".")
        except Timeout:
            delivery.problem = "another run is still sending"
        except OSError as error:
            delivery.problem = f"the lake cannot be read or written ({error.strerror})"
        # The text of any other error could hold the address.
        except Exception as error:
            delivery.problem = f"llmortem failed with {type(error).__name__}; please report it"
    return deliveries


def deliver_test(situation: Situation) -> list[Delivery]:
    """A sample message to each entry. It needs no lake, and records nothing."""
    items = [
        Item("Nothing is wrong. Someone ran `llmortem notify --test`.", "Why"),
        Item("A real message gives the cause, the impact, the place and time, the evidence and the fix.", "Next"),
    ]
    labels = {"alertname": "LlmortemTest", "sent_at": f"{situation.now:%FT%TZ}", "severity": "info"}
    notice = Notice([Block("A test from llmortem", items)], labels)
    deliveries = [Delivery(entry) for entry in situation.settings.notify]
    for delivery in deliveries:
        try:
            if not situation.is_dry_run:
                _open_channel(situation, delivery.entry).send(notice)
            delivery.messages.append(notice)
        except DeliveryError as error:
            delivery.problem = str(error)
    return deliveries


def _deliver(situation: Situation, delivery: Delivery) -> None:
    entry, lake = delivery.entry, situation.lake
    ledger = Ledger(lake, f"notify:{entry.name or entry.url_env}")
    # A batch that failed before it made the lake can still say so, but has nowhere to record that.
    has_lake = lake.manifest_path.exists()
    may_record = has_lake and not situation.is_dry_run
    with FileLock(ledger.lock_path, timeout=_LOCK_WAIT_S, fallback_to_soft=False) if may_record else nullcontext():
        is_first_time = not ledger.get("has_begun")
        if may_record and "weekly" in entry.events:
            # For a first `run`, last week is history.
            note_due_week(situation.batch.week, ledger, is_history=is_first_time and situation.batch.job == "run")
        events = [event for event in _MAKERS if event in entry.events and (has_lake or event == "failure")]
        notices = _due(situation, entry, ledger, events, is_first_time)
        if situation.is_dry_run:
            delivery.messages = [notice for notice in notices if not notice.is_silent]
            return
        _send(_open_channel(situation, entry), notices, ledger if may_record else None, delivery)
        # The first batches may fail or only read, and the history then comes with a later one.
        if may_record and is_first_time and lake.days(TIMELINE) and not lake.manifest().marked:
            ledger.put({"has_begun": True})


def _due(
    situation: Situation, entry: Notify, ledger: Ledger, events: Sequence[str], is_first_time: bool
) -> Iterator[Notice]:
    """Lazy, so that a failed batch is announced even if the lake can no longer be read."""
    waiting = []
    for event in events:
        for notice in _MAKERS[event](situation, entry, ledger):
            # Alertmanager itself groups the alerts that open and close.
            if can_be_digested(notice) and not (entry.kind == "alertmanager" and notice.phase != "once"):
                waiting.append(notice)
            else:
                yield notice
    if len(waiting) <= (1 if is_first_time else _MOST_SEPARATE_MESSAGES):
        yield from waiting
        return
    yield digest(waiting, situation.now)
    closing = (notice for notice in waiting if notice.phase == "closes")
    yield from (replace(notice, is_silent=True, incident_memos=[]) for notice in closing)


def _send(channel: Channel, notices: Iterator[Notice], ledger: Ledger | None, delivery: Delivery) -> None:
    failures: list[DeliveryError] = []
    for notice in notices:
        try:
            channel.send(notice)
        except DeliveryError as error:
            failures.append(error)
            if len(failures) == _MOST_FAILURES:
                break
            continue
        if not notice.is_silent:
            delivery.messages.append(notice)
        if ledger and notice.incident_memos:
            ledger.record_each(notice.incident_memos)
        if ledger and notice.ledger_values:
            ledger.put(notice.ledger_values)
    if failures:
        raise DeliveryError(f"{failures[0]}. The next batch will try again")


def _open_channel(situation: Situation, entry: Notify) -> Channel:
    url = os.environ.get(entry.url_env, "").strip()
    if not url:
        raise DeliveryError("that environment variable is not set")
    if entry.kind == "alertmanager":
        return AlertmanagerChannel(url, os.environ.get(entry.token_env), entry.labels, situation.now)
    return AppriseChannel(url)
