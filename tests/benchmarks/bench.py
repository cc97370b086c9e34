"""One run of the benchmark: its folders, and the measurements that several rows share."""

import compileall
import json
import os
import shutil
import statistics
import sys
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from llmortem.cli.app import ENVIRONMENT
from tests.benchmarks.datasets import Dataset, Datasets
from tests.benchmarks.measure import LONG_S, Usage, measure, typical

ROOT = Path(__file__).parents[2]
REQUIREMENTS = Path(__file__).with_name("requirements.txt")
PEER_JOBS = ("drain3", "degen_guard")


class Bench:
    def __init__(self, work: Path, scale: float, servers: int, repeats: int) -> None:
        self.work, self.scale, self.repeats = work.resolve(), scale, repeats
        self.data = Datasets(self.work, scale, servers)
        self.scratch = self.work / f"scratch-{scale:g}"
        self.scratch.mkdir(exist_ok=True)
        # An install compiles the package. A checkout does not, and under PYTHONDONTWRITEBYTECODE never would.
        compileall.compile_dir(ROOT / "pipeline", quiet=1)
        self._quick: dict[tuple[str | Path, ...], Usage] = {}
        self._jobs: dict[tuple[str, str], Usage] = {}
        self._runs: dict[Path, Usage] = {}

    @cached_property
    def day(self) -> Dataset:
        return self.data.day()

    @cached_property
    def fleet(self) -> Dataset:
        return self.data.fleet()

    @cached_property
    def sample(self) -> Dataset:
        return self.data.sample()

    @cached_property
    def peers(self) -> Path:
        """The folder that holds the peers, installed if the pins have changed."""
        folder = self.work / "peers"
        pins = folder / REQUIREMENTS.name
        if not pins.exists() or pins.read_text() != REQUIREMENTS.read_text():
            print("Installing the peers", file=sys.stderr)
            shutil.rmtree(folder, ignore_errors=True)
            uv = ["uv", "pip", "install", "--python", sys.executable]
            installer = uv if shutil.which("uv") else [sys.executable, "-m", "pip", "install"]
            measure([*installer, "--no-deps", "--target", folder, "-r", REQUIREMENTS])
            shutil.copy(REQUIREMENTS, pins)
        return folder

    def jobs(self, source: str, *names: str) -> list[Usage]:
        """The median times of some of `jobs.JOBS` on one source of the server-day, without imports.

        They take turns, so that a slow spell of the machine falls on all of them.
        """
        new = [name for name in names if (name, source) not in self._jobs]
        rounds = [[self._attempt(name, source) for name in new]]
        if sum(usage.wall_s for usage in rounds[0]) < LONG_S:
            rounds += [[self._attempt(name, source) for name in new] for _ in range(self.repeats - 1)]
        for name, usages in zip(new, zip(*rounds, strict=True), strict=True):
            wall_s, cpu_s = (statistics.median(getattr(each, key) for each in usages) for key in ("wall_s", "cpu_s"))
            self._jobs[name, source] = Usage(wall_s, cpu_s, max(usage.peak_bytes for usage in usages))
        return [self._jobs[name, source] for name in names]

    def _attempt(self, name: str, source: str) -> Usage:
        paths = [self.sample.file(source), self.day.file(source), self.job_rows(name, source).parent]
        search = [self.peers, os.environ.get("PYTHONPATH")] if name in PEER_JOBS else []
        env = {"PYTHONPATH": os.pathsep.join(str(entry) for entry in search if entry)} if search else {}
        usage = measure([sys.executable, "-m", "tests.benchmarks.jobs", name, *paths], ENVIRONMENT | env, ROOT)
        return Usage(**json.loads(usage.stdout.splitlines()[-1]), peak_bytes=usage.peak_bytes)

    def job_rows(self, name: str, source: str) -> Path:
        return self.scratch / f"{name}-{source}" / "rows"

    def llmortem(self, *arguments: str | Path, also: Sequence[int] = ()) -> Usage:
        """The real command, in a folder without settings."""
        return measure([sys.executable, "-m", "llmortem", *arguments], cwd=self.scratch, also=also)

    def quick(self, *arguments: str | Path) -> Usage:
        """A command that changes nothing, measured once for all rows."""
        if arguments not in self._quick:
            self._quick[arguments] = typical(lambda: self.llmortem(*arguments), self.repeats)
        return self._quick[arguments]

    def emptied(self, name: str) -> Path:
        folder = self.scratch / name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        return folder

    def run_afresh(self, source: Path, lake: Path, *options: str, also: Sequence[int] = ()) -> Usage:
        shutil.rmtree(lake, ignore_errors=True)
        return self.llmortem("run", source, "--lake", lake, *options, also=also)

    def run(self, source: Path) -> Usage:
        """`llmortem run` into an empty lake, measured once for all rows."""
        if source not in self._runs:
            self._runs[source] = typical(lambda: self.run_afresh(source, self._lake_path(source)), self.repeats)
        return self._runs[source]

    def lake(self, source: Path) -> Path:
        self.run(source)
        return self._lake_path(source)

    def query(self, lake: Path, sql: str) -> list[dict[str, Any]]:
        return json.loads(self.llmortem("sql", sql, "--lake", lake, "--format", "json").stdout)

    def importing(self, modules: str) -> Usage:
        """Quick commands are noisy, so this is the median of at least five."""
        return typical(lambda: measure([sys.executable, "-c", f"import {modules}"]), max(self.repeats, 5))

    def _lake_path(self, source: Path) -> Path:
        return self.scratch / f"lake-{source.parent.name}-{source.stem}"
