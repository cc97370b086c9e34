"""A slowdown as it is found and stored: a rule and its figures, and no sentences. Times are Unix seconds."""

from typing import Literal, NamedTuple

import msgspec

from llmortem.catalog.model import Confidence
from llmortem.catalog.settings_diff import SettingChange

Subject = Literal["engine", "waiting", "drafts"]
"""What was found: a slower engine, users who waited or sent more work, or drafts that are all rejected."""
# A queue is long when this many requests stood in it for this long each, and for this many times their usual latency.
_MANY_REQUESTS, _LONG_QUEUE_S, _LONG_QUEUE_RATIO = 100, 2, 3


class Change(NamedTuple):
    before: float
    during: float

    @property
    def ratio(self) -> float:
        return (self.during + 1e-9) / (self.before + 1e-9)


class Hit(NamedTuple):
    """One server's part in a slowdown."""

    server: str
    """Empty where a trace cannot name the replica."""
    start: int
    end: int
    requests: int


class Caller(NamedTuple):
    """The caller that brought most of the added work, with its share of that unit of work."""

    name: str
    unit: str
    share: Change


class Slowdown(msgspec.Struct, frozen=True, kw_only=True):
    deployment: str
    role: str | None
    subject: Subject
    cause: str
    rule: str
    confidence: Confidence
    hits: list[Hit]
    is_remark: bool
    """Whether it hurt nobody, or no more than this deployment's traffic often does."""
    is_established: bool
    """Whether its baseline is a service's normal, and not the start of a load test."""
    is_new_normal: bool
    has_missed_objective: bool
    is_after_restart: bool
    is_against_siblings: bool
    """Whether `before` in its figures is the other replicas at the same time."""
    figures: dict[str, Change]
    """Those that both periods have, by the names in `period.FIGURES`."""
    usual_latency_s: float | None
    """The mean latency to compare with: the earlier one, scaled to these requests' sizes unless those are the cause."""
    is_estimated: bool
    """Whether its timings come from gauges."""
    settings: list[SettingChange] | None
    """What a restart changed. None if the data does not show that."""
    caller: Caller | None

    @property
    def start(self) -> int:
        return min(hit.start for hit in self.hits)

    @property
    def end(self) -> int:
        return max(hit.end for hit in self.hits)

    @property
    def requests(self) -> int:
        return sum(hit.requests for hit in self.hits)

    @property
    def has_long_queue(self) -> bool:
        """If so, the limit that it ran into is an incident, however often such traffic comes."""
        waiting, rate, latency = map(self.figures.get, ("waiting", "requests_per_s", "latency_mean_s"))
        if not (waiting and rate and latency) or self.requests < _MANY_REQUESTS:
            return False
        # By Little's law, so that a log's gauges are enough. A few readings can be too high, so the latency must agree.
        long_s = max(_LONG_QUEUE_S, _LONG_QUEUE_RATIO * latency.before)
        return waiting.during > rate.during * long_s and latency.during - latency.before > long_s
