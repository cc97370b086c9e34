"""The one ranking by harm, for incidents and for causes."""

from math import inf
from typing import Protocol

from llmortem.diagnose.registry import CAUSES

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


def is_callers_fault(cause: str) -> bool:
    """A stored incident may name a cause from a file that the user has since removed."""
    return cause in CAUSES and CAUSES[cause].family == "Client"


def takes_server_down(cause: str) -> bool:
    return cause in CAUSES and CAUSES[cause].family in ("Process", "Start-up")


def harm(item: Harmful) -> tuple[bool, float, float]:
    """A sort key, worst first. A crash whose requests no source counts leads, and callers' own errors come last."""
    if item.failed_requests is None and takes_server_down(item.cause):
        requests = inf
    else:
        requests = (item.failed_requests or 0) + (item.slowed_requests or 0) / _SLOW_ANSWERS_PER_FAILURE
    return is_callers_fault(item.cause), -requests, -item.downtime_s
