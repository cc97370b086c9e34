"""Decides which files to read, runs the tasks, and commits what they staged."""

import hashlib
import sys
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path

import polars as pl

from llmortem.errors import LlmortemError
from llmortem.ingest.compaction import compact
from llmortem.ingest.discover import STANDARD_INPUT, Found, discover, spool
from llmortem.ingest.fetch import fetch_all
from llmortem.ingest.source import CHUNK_BYTES, Openings
from llmortem.ingest.task import Outcome, Task, TaskResult, has_other_mapping
from llmortem.lake.manifest import RETRY, Entry, InputFile, Manifest, Source
from llmortem.lake.staged import PLACEMENTS, REQUEST_BODIES, SEGMENTS
from llmortem.lake.store import Lake
from llmortem.readers.times import time_in_name
from llmortem.settings import MIB, Settings
from llmortem.text.names import public_name
from llmortem.text.origins import origin_in_path
from llmortem.text.words import count

TASK_BYTES = 16 * MIB
TASK_FILES = 500
# Larger tasks stage files that need no merging, which this process would do alone.
_MOST_TASK_BYTES, _FEWEST_TASKS = 256 * MIB, 16
PROCESS_BYTES = 512 * MIB
"""From here on, worker processes make up for the second that they take to start."""
_STOP_WAIT_S, _SIGNAL_CHECK_S = 10, 0.2


@dataclass
class Ingested:
    paths: list[str] = field(default_factory=list)
    """Every file that was looked at."""
    changed: int = 0
    rows: dict[str, int] = field(default_factory=dict)
    new_segments: list[int] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """Configured sources that could not be reached. The others were still read."""


def find_inputs(lake: Lake, settings: Settings, paths: list[str], problems: list[str]) -> list[Found]:
    """The files under `paths`, or under the configured sources if there are none."""
    found: list[Found] = []
    for path in paths:
        files = (
            [spool(sys.stdin.buffer, public_name("stdin"), lake)] if path == STANDARD_INPUT else discover(path, lake)
        )
        if all(file.is_hidden for file in files):
            raise LlmortemError(f"There are no files in {public_name(path)}. Give a folder of logs, scrapes or traces.")
        found += files
    for source in [] if paths else settings.sources:
        try:
            found += discover(source.path, lake)
        except LlmortemError as error:
            problems.append(str(error))
    named = {file.path: file for file in found if not file.is_hidden}
    return list(({file.path: file for file in found} | named).values())


def changed_files(manifest: Manifest, found: list[Found], settings: Settings) -> list[Found]:
    """A file that was not read is tried again once the readers' settings change, and any file once its mapping does."""
    suffix = _settings_digest(settings)
    remapped = {source.id for source in manifest.sources.values() if has_other_mapping(source, settings)}
    return [
        f
        for f in found
        if f.path not in manifest.files
        or not (f.is_hidden or manifest.files[f.path].signature in (f.signature, f.signature + suffix))
        or any(entry.source in remapped for entry in manifest.files[f.path].entries)
    ]


def _settings_digest(settings: Settings) -> str:
    text = settings.model_dump_json(include={"date_order", "trace_mappings", "limits"})
    return "/" + hashlib.blake2b(text.encode(), digest_size=4).hexdigest()


def ingest(
    lake: Lake,
    settings: Settings,
    paths: list[str],
    executor: Executor,
    progress: Callable[[str], None] = lambda _: None,
    chunk_bytes: int = CHUNK_BYTES,
    since: datetime | None = None,
) -> Ingested:
    manifest, result = lake.manifest(), Ingested()
    found = find_inputs(lake, settings, paths, result.problems)
    changed = changed_files(manifest, found, settings)
    result.paths, result.changed = [file.path for file in found], len(changed)
    intake = _Intake(lake, manifest, _settings_digest(settings))
    candidates = intake.movable_sources(found, changed)
    while changed:
        progress(
            f"Reading {count(len(changed), 'file')}, {max(sum(file.size for file in changed) / MIB, 0.1):,.1f} MiB"
        )
        stop_file = lake.scratch(".stop")
        groups = _grouped(changed)
        is_large = len(groups) > 1 and _new_bytes(manifest, changed) >= PROCESS_BYTES
        openings = Openings(candidates)
        tasks = [Task(lake, settings, files, openings, stop_file, chunk_bytes, is_large) for files in groups]
        futures, results = [_submit(task, executor) for task in tasks], []
        try:
            # polars has waits resume after a signal, so one without a limit would outlast Ctrl-C.
            for future in futures:
                while not future.done():
                    wait([future], _SIGNAL_CHECK_S)
                results.append(future.result())
        except Exception:
            raise
        except BaseException:
            # Ctrl-C or SIGTERM, which Dagster raises under a name of its own.
            stop_file.touch()
            intake.keep_finished(changed, candidates, futures)
            raise
        # Two files may both continue one source. The one that loses is read again, as a source of its own.
        changed, candidates = intake.accept(changed, results), []
    if since or not paths:
        # A first fetch can take long, and may be killed. The files and each part of it are committed as they come.
        intake.commit_changes(result)
        for fetched in fetch_all(lake, settings, manifest, result.problems, progress, since):
            intake.accept_fetched(fetched)
            intake.commit_changes(result)
            result.paths += [path for path in fetched.outcomes if path not in result.paths]
    intake.commit_changes(result)
    return result


def _submit(task: Task, executor: Executor) -> Future[TaskResult]:
    """Only this process can read the copy of a pipe."""
    if not any(file.copy for file in task.files):
        return executor.submit(task)
    here = ThreadPoolExecutor(1)
    future = here.submit(task)
    here.shutdown(wait=False)
    return future


def _new_bytes(manifest: Manifest, files: list[Found]) -> int:
    known = (entry for file in files if file.path in manifest.files for entry in manifest.files[file.path].entries)
    return sum(file.size for file in files) - sum(entry.size_bytes for entry in known)


def _grouped(files: list[Found]) -> list[list[Found]]:
    """Large files first and alone, so that they finish early; small ones together, so that they share files.

    The last groups are smaller, so that no worker waits long for another.
    """
    full = min(max(sum(file.size for file in files) // _FEWEST_TASKS, TASK_BYTES), _MOST_TASK_BYTES)
    groups = [[file] for file in sorted(files, key=lambda file: -file.size) if file.size >= full]
    small = [file for file in files if file.size < full]
    room, left = 0, sum(file.size for file in small)
    for file in small:
        if room <= 0 or len(groups[-1]) >= TASK_FILES:
            groups.append([])
            room = min(max(left // 3, TASK_BYTES), full)
        groups[-1].append(file)
        room, left = room - file.size, left - file.size
    return groups


class _Intake:
    """The manifest and the segment index, as the tasks' results change them."""

    def __init__(self, lake: Lake, manifest: Manifest, settings_digest: str) -> None:
        self._lake, self._manifest, self._settings_digest = lake, manifest, settings_digest
        self._new: list[pl.DataFrame] = []
        self._reopened: set[str] = set()
        self._replaced: set[str] = set()
        self.is_changed = False

    def movable_sources(self, found: list[Found], changed: list[Found]) -> list[Source]:
        """The sources whose file has changed or gone. One that gave no records is simply read anew."""
        changed_paths = {file.path for file in changed}
        unchanged = {file.path for file in found} - changed_paths
        movable = []
        for source in list(self._manifest.sources.values()):
            file = source.current_path.split("!/")[0]
            if file in changed_paths and not source.records + source.provisional_records:
                self._replaced.add(self._manifest.sources.pop(source.id).id)
            elif (
                file in changed_paths
                or source.is_incomplete
                or (source.can_move and file not in unchanged and not Path(file).exists())
            ):
                movable.append(source)
        return movable

    def accept(self, files: list[Found], results: list[TaskResult]) -> list[Found]:
        manifest, retries = self._manifest, []
        accepted: dict[str, str] = {}
        outcomes = {path: file_outcomes for result in results for path, file_outcomes in result.outcomes.items()}
        contents = {_content(source): source for source in manifest.sources.values()}

        def continues_its_source(file: Found) -> bool:
            known = (manifest.sources.get(outcome.source.id) for outcome in outcomes[file.path] if outcome.source)
            return any(source and source.current_path == file.path for source in known)

        for file in sorted(files, key=lambda file: (not continues_its_source(file), len(file.path), file.path)):
            file_outcomes = outcomes[file.path]
            if any(
                o.source and o.source.id in accepted.values() and _content(o.source) not in contents
                for o in file_outcomes
            ):
                retries.append(file)
                continue
            for outcome in file_outcomes:
                self._accept_source(outcome, contents, accepted)
            is_whole = all(o.source and o.source.records + o.source.provisional_records for o in file_outcomes)
            signature = file.signature + ("" if is_whole else self._settings_digest)
            entry = InputFile(
                RETRY if any(o.is_retryable for o in file_outcomes) else signature, [o.entry for o in file_outcomes]
            )
            self.is_changed |= manifest.files.get(file.path) != entry
            manifest.files[file.path] = entry
        for result in results:
            manifest.staged |= result.files
            segments = result.segments.filter(pl.col("source").is_in(list(accepted)))
            self._new.append(segments.with_columns(pl.col("source").replace(accepted)))
        return retries

    def keep_finished(self, files: list[Found], candidates: list[Source], futures: list[Future[TaskResult]]) -> None:
        """Commit the files that were read whole before the tasks were stopped."""
        done, _ = wait([future for future in futures if not future.cancel()], _STOP_WAIT_S)
        results = [future.result() for future in futures if future in done and not future.exception()]
        outcomes = {path: read for result in results for path, read in result.outcomes.items()}
        # A rotated log's old content may be in a file that was not reached. Its new content must wait for that one,
        # or the next run would not look for the old source under another name.
        waiting = {
            path
            for source in candidates
            if (path := source.current_path.split("!/")[0]) in outcomes
            and not any(outcome.source and outcome.source.id == source.id for outcome in outcomes[path])
        }
        self.accept([file for file in files if file.path in outcomes and file.path not in waiting], results)
        self.commit()

    def _accept_source(self, outcome: Outcome, contents: dict[object, Source], accepted: dict[str, str]) -> None:
        source, sources = outcome.source, self._manifest.sources
        if source is None or outcome.read_id is None:
            return
        if outcome.is_read_again and source.id not in accepted.values():
            self._replaced.add(source.id)
            self.is_changed = True
            sources[source.id] = contents[_content(source)] = source
            accepted[outcome.read_id] = source.id
            return
        twin = contents.get(_content(source))
        if (
            twin
            and (twin.id != source.id or source.id in accepted.values())
            and _content(sources[twin.id]) == _content(source)
            and (source.id not in sources or source.id == twin.id)
        ):
            outcome.entry = replace(outcome.entry, source=twin.id)
            return
        if source.id in sources and _content(sources[source.id]) == _content(source):
            # Renamed, touched or compressed: its rows are the ones that the lake has.
            sources[source.id] = replace(sources[source.id], current_path=source.current_path, inode=source.inode)
            accepted[f"unchanged {source.id}"] = source.id
            return
        self._reopened.add(source.id)
        sources[source.id] = contents[_content(source)] = source
        accepted[outcome.read_id] = source.id

    def accept_fetched(self, result: TaskResult) -> None:
        for path, (outcome,) in result.outcomes.items():
            assert outcome.source is not None
            self._manifest.sources[outcome.source.id] = outcome.source
            self._reopened.add(outcome.source.id)
            self._manifest.files[path] = InputFile("fetched", [Entry(path, "read", 0, outcome.source.id)])
        self._manifest.staged |= result.files
        self._new.append(result.segments)
        self.is_changed = True

    def commit_changes(self, result: Ingested) -> None:
        if self.is_changed:
            new = self.commit()
            for kind, rows in new.group_by("kind").agg(pl.col("rows").sum()).iter_rows():
                result.rows[kind] = result.rows.get(kind, 0) + rows
            result.new_segments += new["segment"].to_list()
            self._new, self._reopened, self._replaced, self.is_changed = [], set(), set(), False

    def commit(self) -> pl.DataFrame:
        lake, manifest = self._lake, self._manifest
        source = pl.col("source")
        is_retired = (pl.col("is_provisional") & source.is_in(self._reopened)) | source.is_in(self._replaced)
        new = pl.concat([SEGMENTS.frame(), *self._new])
        segments = pl.concat([lake.read_staged(SEGMENTS, manifest.segments).filter(~is_retired), new])
        if (new["kind"] == REQUEST_BODIES.name).any():
            # A request's body has no time, so its response may be on any day.
            requests = lake.read_staged(PLACEMENTS, manifest.placements).filter(pl.col("kind") == "requests")
            manifest.mark(pl.concat([requests["first_at"], requests["last_at"]]).dt.strftime("%F").unique())
        manifest.segments = lake.stage(SEGMENTS, compact(lake, manifest, segments))
        lake.commit(manifest)
        lake.collect_garbage(manifest)
        return new


def _content(source: Source) -> object:
    """Equal for the same data given twice. Equal files whose names give different times or pods are different data."""
    is_timed_by_name = source.reader == "exposition" and not source.state.get("has_own_times")
    named = (is_timed_by_name and time_in_name(source.path), origin_in_path(source.path))
    return source.length, source.crc, source.head_hash, source.tail_hash, named
