"""One server's runs, failures and signs, from which its restarts are judged."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from llmortem.catalog.model import Confidence
from llmortem.catalog.reading import doing
from llmortem.incidents.rows import Finding, RunRow, StartSign
from llmortem.incidents.spans import DAY, SECOND

ERRORS = ["outside_proof", "fault", "exception"]
NEAR_US = 120 * SECOND


@dataclass
class Conclusion:
    """Why a server was stopped, or did not come up."""

    symptom: str
    """The cause is the one that is `blamed_for` it."""
    rule: str
    confidence: Confidence
    statement: str
    start: int
    end: int
    run: RunRow | None
    quotes: Sequence[Finding]
    parameters: Mapping[str, object] = field(default_factory=dict)


@dataclass
class History:
    runs: list[RunRow]
    signs: list[StartSign]
    """In order of time."""
    findings: list[Finding]
    """Its failures, stalls and refused connections."""

    def around(self, start: int, end: int) -> "History":
        """The part within a day of this time, and what has no time. Anything further off is about other starts."""

        def is_near(row: Finding) -> bool:
            return not row["is_dated"] or start - DAY <= row["start"] <= end + DAY

        runs = [run for run in self.runs if run["start"] <= end + DAY and run["last_seen"] >= start - DAY]
        return History(runs or self.runs, [*filter(is_near, self.signs)], [*filter(is_near, self.findings)])

    def around_signs(self, signs: list[StartSign]) -> "History":
        return self.around(signs[0]["start"], signs[-1]["start"]) if all(sign["is_dated"] for sign in signs) else self

    def signs_of(self, run: RunRow) -> dict[str, StartSign]:
        """The last sign of each sort."""
        return {sign["symptom"]: sign for sign in self.signs if sign["run"] == run["start"]}

    def has_failed(self, run: RunRow | None, start: int, end: int) -> bool:
        """Whether an error or a stall of its own explains a stop in that time."""
        has_crashed = run is not None and run["end_reason"] in ("crash", "startup_failure")
        return has_crashed or any(
            row["symptom"] in (*ERRORS, "frozen")
            and not row["needs_support"]
            and (not row["is_dated"] or (row["end"] >= start - NEAR_US and row["start"] <= end + NEAR_US))
            for row in self.findings
        )

    def phase_of(self, run: RunRow | None) -> str | None:
        milestone = self.signs_of(run).get("milestone") if run else None
        return milestone.get("phase") if milestone else None

    def unfinished(self, run: RunRow) -> bool:
        """Whether a start never got ready, and left no error to say why."""
        if not run["is_start_seen"] or run["ready"] is not None or run["requests"] or run["access"]:
            return False
        failed = any(row["run"] == run["start"] and row["symptom"] in ERRORS and not row["needs_support"]
                     for row in self.findings)  # fmt: skip
        is_quiet = run["end_reason"] not in ("crash", "startup_failure") and not failed
        return is_quiet and "engine_up" not in self.signs_of(run)

    def run_at(self, sign: StartSign) -> RunRow | None:
        """The run that a sign is about: the last to start before it, else the first."""
        before = [run for run in self.runs if run["start"] < sign["start"] - SECOND]
        return before[-1] if before else next(iter(self.runs), None)

    def doing_in(self, run: RunRow | None) -> str:
        return f"while {doing(self.phase_of(run)) or 'starting'}"


def last_of(signs: list[StartSign], symptom: str) -> StartSign | None:
    return next((sign for sign in reversed(signs) if sign["symptom"] == symptom), None)
