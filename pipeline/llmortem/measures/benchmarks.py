"""A benchmark's results at one load, where the tool kept only their statistics."""

from dataclasses import dataclass
from typing import NamedTuple


class Statistic(NamedTuple):
    value: float
    deviation: float | None = None
    """The standard deviation of the requests' own values."""


@dataclass(frozen=True)
class BenchmarkStage:
    load: str | None
    """What the tool was told to send, in words, such as "8 clients". Stages are paired by it."""
    requests: int
    """Those that were answered."""
    failed: int
    figures: dict[str, Statistic]
    """By the name of the measure."""
    model: str | None = None
