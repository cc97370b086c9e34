"""The benchmark's input, generated on first use and kept.

Each server-day is generated once, as a *piece*. A data set is a folder of hard links to pieces, so the one day is also
the first of the ten. At a scale below 1 a "day" is that share of 24 hours, at the full request rate.
"""

import hashlib
import os
import pickle
import shutil
import sys
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from itertools import cycle
from pathlib import Path

from tests.benchmarks import stress_logs
from tests.synthetic import scenario
from tests.synthetic.scenario import CAUSES, Incident, Scenario, Truth
from tests.synthetic.server import SOURCES, Server

START = datetime(2026, 11, 2, tzinfo=UTC)
SERVER_DAYS = 10
REPLICAS = 20
HISTORY_DAYS = 90
INCIDENT_SPACING = timedelta(minutes=8)


@dataclass(frozen=True)
class Dataset:
    folder: Path
    truths: list[Truth]
    pieces: list[Path] = field(default_factory=list)

    @property
    def files(self) -> list[Path]:
        return sorted(path for path in self.folder.rglob("*") if path.is_file())

    def file(self, source: str) -> Path:
        """The first file of a source: `server`, `metrics`, `requests` or `spans`."""
        return next(path for path in self.files if path.name.startswith(source))


class Datasets:
    def __init__(self, work: Path, scale: float, servers: int) -> None:
        self.folder, self.scale, self.servers = work / f"data-{scale:g}", scale, servers
        self.day_length = timedelta(minutes=round(1440 * scale))
        self._drop_if_stale()

    def sample(self) -> Dataset:
        """Three minutes, to warm a program up before it is timed."""
        folder = self.folder / "sample"
        shutil.rmtree(folder, ignore_errors=True)
        return Dataset(folder, [Server(Scenario(START)).write(folder, timedelta(minutes=3))])

    def day(self) -> Dataset:
        return self._linked("day", [self._day(0, 0)])

    def fleet(self) -> Dataset:
        """Ten server-days."""
        days = range(SERVER_DAYS // self.servers)
        pieces = [self._day(server, day) for server in range(self.servers) for day in days]
        return self._linked(f"fleet-{self.servers}", pieces)

    def replicas(self) -> Dataset:
        return self._linked("replicas", [self._day(server, 0) for server in range(REPLICAS)])

    def extend(self, dataset: Dataset, piece: Path) -> Truth:
        truth: Truth = pickle.loads((piece / "truth.pickle").read_bytes())
        (dataset.folder / truth.server).mkdir(parents=True, exist_ok=True)
        for path in sorted((piece / truth.server).iterdir()):
            name = f"{path.stem}-{piece.name.removeprefix(f'{truth.server}-')}{path.suffix}"
            os.link(path, dataset.folder / truth.server / name)
        return truth

    def stress_log(self, name: str) -> Path:
        write, size = stress_logs.LOGS[name]
        folder = self.folder / f"stress-{name}"
        if not folder.exists():
            print(f"Generating {folder.name}", file=sys.stderr)
            partial = self.folder / "partial"
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            write(partial, START, int(size * self.scale))
            partial.rename(folder)
        return next(folder.rglob("*.log"))

    def _scenario(self, server: int, days: int = SERVER_DAYS) -> Scenario:
        """Every cause once a day, or as many as a shortened day has room for."""
        per_day = min(len(CAUSES), self.day_length // INCIDENT_SPACING)
        causes = cycle(CAUSES[server % len(CAUSES) :] + CAUSES[: server % len(CAUSES)])
        incidents = [
            Incident(next(causes), START + self.day_length * (day + (slot + 0.45) / per_day))
            for day in range(days)
            for slot in range(per_day)
        ]
        return Scenario(START, incidents, name=f"vllm-{server}", log_zone="Europe/Berlin")

    def _day(self, server: int, day: int) -> Path:
        before = self._day(server, day - 1) if day else Server(self._scenario(server))
        return self._piece(f"vllm-{server}-day{day}", before, self.day_length)

    def _piece(
        self, name: str, before: Path | Server, duration: timedelta, sources: tuple[str, ...] = tuple(SOURCES)
    ) -> Path:
        piece = self.folder / "pieces" / name
        if not (piece / "truth.pickle").exists():
            print(f"Generating {name}", file=sys.stderr)
            shutil.rmtree(piece, ignore_errors=True)
            server = before if isinstance(before, Server) else pickle.loads((before / "server.pickle").read_bytes())
            truth = server.write(piece, duration, sources=sources)
            (piece / "server.pickle").write_bytes(pickle.dumps(server))
            (piece / "truth.pickle").write_bytes(pickle.dumps(truth))
        return piece

    def _linked(self, name: str, pieces: list[Path]) -> Dataset:
        """Links that are right are left alone: touching them would make the files look changed to a lake."""
        dataset, listing = Dataset(self.folder / name, [], pieces), self.folder / f"{name}.txt"
        if listing.exists() and listing.read_text() == str(dataset.files):
            dataset.truths.extend(pickle.loads((piece / "truth.pickle").read_bytes()) for piece in pieces)
            return dataset
        shutil.rmtree(dataset.folder, ignore_errors=True)
        dataset.truths.extend(self.extend(dataset, piece) for piece in pieces)
        listing.write_text(str(dataset.files))
        return dataset

    def _drop_if_stale(self) -> None:
        sources = [*sorted(Path(scenario.__file__).parent.glob("*.py")), Path(stress_logs.__file__)]
        sources = [path for path in sources if not path.name.startswith("test_")]
        recipe = b"".join(path.read_bytes() for path in sources) + repr(self._scenario(0)).encode()
        digest, stamp = hashlib.sha256(recipe).hexdigest(), self.folder / "generator.sha256"
        if stamp.exists() and stamp.read_text() != digest:
            print(f"The generator has changed; dropping {self.folder}", file=sys.stderr)
            shutil.rmtree(self.folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        stamp.write_text(digest)
