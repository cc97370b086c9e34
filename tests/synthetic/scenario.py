"""What to simulate: a server, its traffic, and the incidents planted in it."""

import math
from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from pathlib import Path

CAUSES = (
    "numerical_corruption",
    "kv_cache_exhaustion",
    "concurrency_cap",
    "max_tokens_truncation",
    "context_length_exceeded",
    "repetition_loop",
    "engine_stall",
    "gpu_oom",
)
REQUESTS_PER_DAY = 200_000
MAX_MODEL_LEN = 4096
CLIENT_TIMEOUT_S = 30.0
STARTUP_S = 40.0


@dataclass(frozen=True)
class Incident:
    """A fault to plant. For `gpu_oom`, `duration` runs from the crash until the new process serves.

    A queue outlives the burst behind it by up to the client timeout, so keep incidents a minute or more apart.
    """

    cause: str
    start: datetime
    duration: timedelta = timedelta(minutes=2)

    def __post_init__(self) -> None:
        if self.cause not in CAUSES:
            raise ValueError(f"Cannot plant {self.cause!r}. Choose from {', '.join(CAUSES)}.")
        if self.cause == "gpu_oom" and self.duration.total_seconds() < STARTUP_S + 5:
            raise ValueError(f"A crash and its restart take at least {STARTUP_S + 5:.0f} s.")

    @property
    def end(self) -> datetime:
        return self.start + self.duration


@dataclass(frozen=True)
class Scenario:
    """One server's life. It is launched at `start`, and serves from `STARTUP_S` later.

    `requests_per_s` is the mean over a day: the rate swings by 30% around it, and some incidents add traffic.
    `background` is the share of requests that fail outside incidents. `log_zone` is an IANA name.
    """

    start: datetime
    incidents: tuple[Incident, ...] | list[Incident] = ()
    name: str = "vllm-0"
    model: str = "heron-8b-instruct"
    requests_per_s: float = REQUESTS_PER_DAY / 86_400
    stream_share: float = 0.1
    background: float = 0.014
    log_zone: str = "UTC"
    seed: int = 0
    is_seeded_by_start: bool = True
    """False gives the same traffic at any start, for a test that must begin shortly before now."""

    def __post_init__(self) -> None:
        if self.start.tzinfo is None:
            raise ValueError("`start` needs a time zone.")

    @property
    def size(self) -> int:
        """How many times the smallest engine this one is, so that ordinary traffic never queues."""
        return max(1, math.ceil(self.requests_per_s / 4))

    @property
    def max_num_seqs(self) -> int:
        return 32 * self.size

    @property
    def kv_tokens(self) -> int:
        return 40_960 * self.size

    def windows(self, cause: str) -> list[tuple[float, float]]:
        """The start and end of each incident of one cause, in seconds since the epoch."""
        return sorted((each.start.timestamp(), each.end.timestamp()) for each in self.incidents if each.cause == cause)


@dataclass
class Truth:
    """What one call to `write` put on disk.

    `incidents` overlap the time written. `outcomes` counts the records of the client trace: `ok`, `truncated`,
    `too_long`, `invalid`, `corrupted`, `rejected_token`, `looped`, `timed_out`, `crashed` and `refused`.
    """

    server: str
    start: datetime
    end: datetime
    incidents: list[Incident]
    outcomes: Counter[str] = field(default_factory=Counter)
    files: list[Path] = field(default_factory=list)

    @property
    def requests(self) -> int:
        return self.outcomes.total()
