"""A slowdown as it is stored between runs."""

import msgspec

from llmortem.catalog.model import Confidence
from llmortem.detect.slowdowns.causes import QueueRole


class Hit(msgspec.Struct, frozen=True):
    """One server's part in a slowdown, on one day. Times are Unix seconds."""

    server: str
    """Empty where a trace cannot name the replica."""
    start: int
    end: int
    requests: float
    latency_s: float | None


class Slowdown(msgspec.Struct, frozen=True, kw_only=True):
    deployment: str
    cause: str
    rule: str
    confidence: Confidence
    summary: str
    """Sentences that follow the cause's title and a colon."""
    statement: str
    """The harm."""
    evidence: list[tuple[str, str]]
    """Further statements, each with its role."""
    parameters: dict[str, str] = {}
    """For the cause's advice."""
    latency_figure: str | None = None
    baseline_latency_s: float | None = None
    is_after_restart: bool = False
    is_vague: bool = False
    comes_with_load: bool = False
    has_direct_sign: bool = True
    """`NamedCause` explains these three."""
    queue_role: QueueRole = "beside"

    hits: list[Hit] = []
    servers: list[str] = []
    end: int = 0
    is_fleet_wide: bool = False
    is_open: bool = False
    """Whether it lasted to the end of the day's data."""
    slow_above: dict[str, float] = {}
    """For each measure that got worse, the level above which the next day counts as still slow."""
