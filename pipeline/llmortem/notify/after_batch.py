"""The one call that `llmortem run` and Dagster's jobs make, once they have let go of the lake's lock."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from llmortem.errors import LlmortemError
from llmortem.lake.store import Lake
from llmortem.settings import Settings
from llmortem.text.words import count

if TYPE_CHECKING:
    from llmortem.notify.situation import BatchEnd

Log = Callable[[str], None]


def notify_after_batch(lake: Lake, settings: Settings, batch: "BatchEnd", *, info: Log) -> list[str]:
    """Returns what went wrong. An alert that was not delivered is a failure of the batch."""
    problems: list[str] = []
    if settings.notify:
        # Apprise is slow to import.
        from llmortem.notify.delivery import deliver
        from llmortem.notify.situation import Situation

        for delivery in deliver(Situation(lake, settings, datetime.now(UTC), batch)):
            if delivery.messages:
                info(f"Sent {count(len(delivery.messages), 'message')} through ${delivery.entry.url_env}.")
            problems += filter(None, [delivery.warning])
    if settings.textfile and batch.checks_sources:
        from llmortem.notify.textfile import write_textfile

        try:
            write_textfile(Path(settings.textfile), lake, settings, batch, datetime.now(UTC), undelivered=len(problems))
        except OSError as error:
            info(f"Cannot write {settings.textfile}: {error.strerror}. Check `textfile` in llmortem.toml.")
    return problems


@contextmanager
def notifying(lake: Lake, settings: Settings, *, checks_sources: bool, log: Log) -> Iterator[list[str]]:
    """Around `llmortem run`'s batch. What is added to the yielded list counts as its failure, as an error does.

    Afterwards the list also holds what could not be delivered.
    """
    problems: list[str] = []
    started_at = datetime.now(UTC)

    def notify(failure: str | None, *, has_ended: bool) -> list[str]:
        # These bring in the report's code, which the summary should not wait for.
        from llmortem.notify.situation import BatchEnd
        from llmortem.notify.weekly import last_settled_week

        week = last_settled_week(settings, started_at) if has_ended else None
        return notify_after_batch(lake, settings, BatchEnd("run", failure, checks_sources, week), info=log)

    try:
        yield problems
    except Exception as error:
        # A batch that was turned away has not failed: the one that holds the lock does its work.
        if isinstance(error, OSError) or not lake.is_being_written():
            for problem in notify(failure_reason(error), has_ended=False):
                log(problem)
        raise
    problems += notify(" ".join(problems) or None, has_ended=True)


def failure_reason(error: BaseException) -> str:
    """A library's error may quote the data that it failed on, so only its type is told."""
    if isinstance(error, LlmortemError | OSError):
        return str(error)
    return f"An unexpected {type(error).__name__}."
