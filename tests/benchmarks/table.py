"""The results as Markdown."""

import platform
import re
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import psutil

HEADING = "| Work | Baseline | llmortem | Baseline's figure | Ratio | Target | Met |\n|---|---|---|---|---|---|---|"


@dataclass(frozen=True)
class Result:
    work: str
    baseline: str
    ours: str
    theirs: str
    ratio: float | None = None
    at_least: float | None = None
    at_most: float | None = None

    @property
    def is_met(self) -> bool | None:
        """None where there is no target, or nothing was measured."""
        if self.ratio is None or (self.at_least is None and self.at_most is None):
            return None
        return (self.at_least or 0) <= self.ratio <= (self.at_most or self.ratio)

    def markdown(self) -> str:
        target = f"≥ {self.at_least:g}×" if self.at_least else f"≤ {self.at_most:g}×" if self.at_most else ""
        ratio = "" if self.ratio is None else f"{self.ratio:.3g}×"
        met = {True: "yes", False: "**no**", None: ""}[self.is_met]
        return "| " + " | ".join([self.work, self.baseline, self.ours, self.theirs, ratio, target, met]) + " |"


def times(work: str, baseline: str, ours_s: float, theirs_s: float, at_most: float) -> Result:
    return Result(work, baseline, seconds(ours_s), seconds(theirs_s), ours_s / theirs_s, at_most=at_most)


def size(count: float) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def seconds(count: float) -> str:
    return f"{count:.2f} s"


def hardware() -> str:
    described = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", described.read_text()) if described.exists() else None
    libraries = ", ".join(f"{name} {version(name)}" for name in ("polars", "duckdb", "pyarrow", "dagster"))
    return (
        f"{model[1] if model else platform.machine()}, {psutil.cpu_count()} cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.system()}; "
        f"Python {platform.python_version()}, {libraries}"
    )
