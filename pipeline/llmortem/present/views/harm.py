"""The one ranking by harm, for incidents and for causes."""

from math import inf
from typing import Protocol

from llmortem.catalog import CAUSES

_SLOW_ANSWERS_PER_FAILURE = 10


class Harmful(Protocol):
    @property
    def cause(self) -> str: ...
    @property
    def failed_requests(self) -> int | None: ...
    @property
    def slowed_requests(self) -> int | None: ...
    @property
    def downtime_s(self) -> float: ...


def harm(item: Harmful) -> tuple[bool, float, float]:
    """A sort key, worst first. A crash whose requests no source counts leads, and callers' own errors come last."""
    cause = CAUSES[item.cause]
    is_uncounted = item.failed_requests is None and cause.takes_server_down
    return cause.is_callers_fault, -(inf if is_uncounted else weighed_requests(item)), -item.downtime_s


def weighed_requests(item: Harmful) -> float:
    return (item.failed_requests or 0) + (item.slowed_requests or 0) / _SLOW_ANSWERS_PER_FAILURE
