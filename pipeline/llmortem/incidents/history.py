"""One server's runs, failures and signs, from which its restarts are judged."""

from dataclasses import dataclass, field
from typing import Any

from llmortem.catalog.model import Confidence
from llmortem.catalog.reading import doing
from llmortem.incidents.spans import SECOND

Row = dict[str, Any]
ERRORS = ["outside_proof", "fault", "exception"]
NEAR_US = 120 * SECOND


@dataclass
class Verdict:
    symptom: str
    """The cause is the one that is `blamed_for` it."""
    rule: str
    confidence: Confidence
    statement: str
    start: int
    end: int
    run: Row | None
    quotes: list[Row]
    parameters: Row = field(default_factory=dict)


@dataclass
class History:
    runs: list[Row]
    signs: list[Row]
    """In order of time, each with its parameters as keys."""
    findings: list[Row]
    """Its failures, stalls and refused connections."""

    def signs_of(self, run: Row) -> dict[str, Row]:
        """The last sign of each sort."""
        return {sign["symptom"]: sign for sign in self.signs if sign["run"] == run["start"]}

    def has_failed(self, run: Row | None, start: int, end: int) -> bool:
        """Whether an error or a stall of its own explains a stop in that time."""
        has_crashed = run is not None and run["end_reason"] in ("crash", "startup_failure")
        return has_crashed or any(
            row["symptom"] in (*ERRORS, "frozen")
            and not row["needs_support"]
            and (not row["is_dated"] or (row["end"] >= start - NEAR_US and row["start"] <= end + NEAR_US))
            for row in self.findings
        )

    def phase_of(self, run: Row | None) -> str | None:
        return self.signs_of(run).get("milestone", {}).get("phase") if run else None

    def unfinished(self, run: Row) -> bool:
        """Whether a start never got ready, and left no error to say why."""
        is_starting = run["is_start_seen"] and run["ready"] is None and not (run["requests"] or run["access"])
        failed = any(row["run"] == run["start"] and row["symptom"] in ERRORS and not row["needs_support"]
                     for row in self.findings)  # fmt: skip
        is_quiet = run["end_reason"] not in ("crash", "startup_failure") and not failed
        return bool(is_starting and is_quiet and "engine_up" not in self.signs_of(run))

    def run_at(self, sign: Row) -> Row | None:
        """The run that a sign is about: the last to start before it, else the first."""
        before = [run for run in self.runs if run["start"] < sign["start"] - SECOND]
        return before[-1] if before else next(iter(self.runs), None)

    def doing_in(self, run: Row | None) -> str:
        return f"while {doing(self.phase_of(run)) or 'starting'}"


def last_of(signs: list[Row], symptom: str) -> Row | None:
    return next((sign for sign in reversed(signs) if sign["symptom"] == symptom), None)
