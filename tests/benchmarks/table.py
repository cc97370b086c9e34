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
    """Higher is better, in every row."""
    at_least: float | None = None

    def markdown(self) -> str:
        ratio = "" if self.ratio is None else f"{self.ratio:.3g}×"
        target = met = ""
        if self.at_least and self.ratio is not None:
            target, met = f"≥ {self.at_least:.3g}×", "yes" if self.ratio >= self.at_least else "**no**"
        return "| " + " | ".join([self.work, self.baseline, self.ours, self.theirs, ratio, target, met]) + " |"


def times(work: str, baseline: str, ours_s: float, theirs_s: float, at_most: float) -> Result:
    """For work that may take `at_most` times as long as its baseline."""
    return Result(work, baseline, seconds(ours_s), seconds(theirs_s), theirs_s / ours_s, 1 / at_most)


def sizes(work: str, baseline: str, ours: float, theirs: float, at_most: float | None = 1) -> Result:
    return Result(work, baseline, size(ours), size(theirs), theirs / ours, at_most and 1 / at_most)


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
