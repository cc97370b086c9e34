"""Compares two folders, files or lakes."""

import signal
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path

import polars as pl

from llmortem.cli.compare_lakes import open_history, whole_side
from llmortem.compare.before_after import RolloutHistory
from llmortem.compare.benchmarks import compare_stages, traced_stage
from llmortem.compare.comparison import compare
from llmortem.compare.result import Comparison
from llmortem.compare.sides import IS_BUSY, Side
from llmortem.errors import LlmortemError
from llmortem.lake.store import Lake
from llmortem.lake.tables import FILES, SIGNALS
from llmortem.measures.benchmarks import BenchmarkStage
from llmortem.settings import Settings
from llmortem.text.escaping import one_line
from llmortem.text.words import some


@dataclass(frozen=True)
class _Folder:
    path: str
    history: RolloutHistory
    reports: list[BenchmarkStage]

    @cached_property
    def traffic(self) -> pl.DataFrame:
        """Each deployment that served, and whether its requests were timed."""
        rows = self.history.lake.scan(SIGNALS, published=True).filter(IS_BUSY)
        return rows.group_by("deployment").agg(is_timed=pl.sum("latency_count") > 0).sort("deployment").collect()

    @property
    def deployments(self) -> list[str]:
        """A router's or a controller's log beside the engine's is left out."""
        down = self.history.runs.filter(pl.col("up_at").is_null() | (pl.col("end_reason") == "crash"))
        names = sorted({*self.traffic["deployment"], *down["deployment"]} & self.history.spans.keys())
        return names or list(self.history.spans)

    @cached_property
    def stages(self) -> list[BenchmarkStage]:
        return self.reports or traced_stage(self.history.lake)

    def side(self, name: str | None) -> Side:
        if name is None:
            return self.empty_side(next((stage.model for stage in self.stages if stage.model), "benchmark"))
        return replace(whole_side(self.history, name), name=self.path, starts_cold=True)

    def empty_side(self, deployment: str) -> Side:
        never = datetime.fromtimestamp(0, UTC)
        return replace(self.history.side(deployment, never, never), name=self.path, starts_cold=True)


def compare_folders(
    first: str, second: str, settings: Settings, only: str | None, tolerance: float, scratch: ExitStack
) -> list[Comparison]:
    """Deployments are paired by name. Where each folder has only one left over, whatever it is called."""
    # By default this signal would end the process without removing the temporary lakes.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    old, new = folders = [_read(path, settings, scratch) for path in (first, second)]
    is_one_each = not only and all(len(folder.deployments) <= 1 for folder in folders)
    is_timed = all(folder.traffic["is_timed"].any() for folder in folders)
    if is_one_each and ((old.reports and new.reports) or (not is_timed and old.stages and new.stages)):
        before, after = (folder.side(next(iter(folder.deployments), None)) for folder in folders)
        return [compare_stages(before, after, old.stages, new.stages, tolerance)]
    if lacking := next((folder for folder in folders if not folder.deployments), None):
        raise LlmortemError(f"{lacking.path} holds only a benchmark's summary. Give one for the other side too.")
    pairs = [(old.side(only), new.side(only))] if only else _pairs(old, new)
    if not pairs:
        raise LlmortemError(
            f"{first} has {some(old.deployments)}, and {second} has {some(new.deployments)}. "
            "Give two folders that each hold one deployment, or deployments of the same names."
        )
    return [compare(before, after, tolerance=tolerance) for before, after in pairs]


def _pairs(old: _Folder, new: _Folder) -> list[tuple[Side, Side]]:
    """One without a partner is held against nothing, so that its crashes still count."""
    shared = [name for name in old.deployments if name in new.deployments]
    gone, added = ([name for name in folder.deployments if name not in shared] for folder in (old, new))
    pairs = [(old.side(name), new.side(name)) for name in shared]
    if len(gone) == len(added) == 1:
        return [*pairs, (old.side(gone[0]), new.side(added[0]))]
    return pairs and [
        *pairs,
        *((old.side(name), new.empty_side(name)) for name in gone),
        *((old.empty_side(name), new.side(name)) for name in added),
    ]


def _read(path: str, settings: Settings, scratch: ExitStack) -> _Folder:
    from llmortem.batch import open_batch, require_inputs
    from llmortem.cli.progress import shown_progress
    from llmortem.ingest.benchmark_files import benchmark_stages
    from llmortem.ingest.discover import discover

    if "://" not in path and (Path(path) / "tables").is_dir() and Lake(Path(path)).manifest_path.exists():
        return _Folder(path, open_history(Lake(Path(path))), [])
    lake = Lake(Path(scratch.enter_context(tempfile.TemporaryDirectory(prefix="llmortem-"))))
    require_inputs(lake, [path])
    # A cluster's workers could not see the temporary lake.
    with (
        open_batch(lake, settings.model_copy(update={"scheduler": None}), [path]) as batch,
        shown_progress(batch, names_stages=False),
    ):
        batch.ingest()
        batch.find_incidents()
    troubled = lake.read(FILES).filter(pl.col("reason").is_not_null())
    refused = troubled.filter(status="refused")
    files = [file for file in discover(path, lake) if file.path not in refused["path"]]
    folder = _Folder(path, RolloutHistory(lake), benchmark_stages(files, settings.limits))
    if not folder.history.spans and not folder.reports:
        reason = f" {troubled['path'][0]}: {troubled['reason'][0]}" if troubled.height else ""
        raise LlmortemError(f"{path} holds nothing to compare.{reason}")
    for file in refused.iter_rows(named=True):
        print(one_line(f"Refused {file['path']}: {file['reason']}"), file=sys.stderr)
    return folder
