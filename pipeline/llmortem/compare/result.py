"""What a comparison found: the two sides, their figures, and the verdict."""

from dataclasses import dataclass, field
from typing import Literal

from llmortem.catalog.settings_diff import SettingChange, changed_settings
from llmortem.compare.figures import Figure
from llmortem.compare.sides import Extent, Side
from llmortem.measures.definitions import (
    CLIENT_LATENCY,
    LATENCY,
    TOKEN_TIME,
    Measure,
)

Verdict = Literal["better", "worse", "mixed", "no_change", "inconclusive"]
Reading = Literal["better", "worse", "same", "unclear", "traffic", "higher", "lower"]
"""Of one figure. `traffic` is a change that the traffic could explain. The last two are for what is not judged."""
TOLERANCE = 0.1
"""The least change of a mean latency that counts. A tail is noisier, and needs twice as much."""
MOSTLY_SHARED = 0.9


@dataclass
class Comparison:
    before: Side
    after: Side
    extents: tuple[Extent, Extent]
    tolerance: float
    per_replica: bool = False
    waits_for_starts: bool = False
    """Whether a start that is still under way gets the time that one usually needs."""
    has_enough_traffic: bool = True
    matched_on: Measure | None = None
    """The load at which the sides are compared. None if they have too little in common, and are taken as they are."""
    shared_load: float = 1
    method: str = ""
    """How the sides were made alike, in words."""
    figures: dict[str, Figure] = field(default_factory=dict)
    readings: dict[str, Reading] = field(default_factory=dict)
    verdict: Verdict = "inconclusive"
    reasons: list[str] = field(default_factory=list)
    needs_more_data: bool = False

    @property
    def main(self) -> Figure | None:
        """The figure that stands for the sides' speed."""
        return next(filter(None, map(self.of, (LATENCY, CLIENT_LATENCY, TOKEN_TIME))), None)

    @property
    def summary(self) -> str:
        return " ".join(self.reasons)

    @property
    def changes(self) -> list[SettingChange]:
        old, new = self.before.run, self.after.run
        return changed_settings(old, new) if old and new else []

    def of(self, measure: Measure) -> Figure | None:
        return self.figures.get(measure.name)

    def tolerance_for(self, measure: Measure) -> float:
        return self.tolerance * (2 if measure.quantile and measure.quantile[1] > 0.5 else 1)

    def moved(self, measure: Measure, by: float) -> int:
        return figure.moved(by) if (figure := self.of(measure)) else 0

    def reading_as(self, *readings: Reading, kind: str = "latency") -> list[Figure]:
        return [f for name, f in self.figures.items() if f.measure.kind == kind and self.readings.get(name) in readings]
