"""A server's runs: each start, its settings, and why it ended."""

import json
import re
from bisect import bisect_left, bisect_right
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from llmortem.align.curves import MINUTE_US
from llmortem.align.launch import merge_settings

_OPENING = ("start", "args", "config")
# Several API servers, or data-parallel engines, each log the same start.
_SAME_START_US = 30_000_000
_CLEAN_UP_US = 5_000_000
# An engine says this once, as it dies.
_LAST_WORDS = ("EngineCore encountered a fatal error", "EngineCore failed to start")
_TEXT_COLUMNS = ("engine", "version", "model", "architecture", "kv_cache_dtype", "quantization", "reasoning_parser")
_COUNT_COLUMNS = ("max_num_seqs", "max_model_len", "kv_cache_tokens")
_NOT_ARGS = ("engine", "version", "architecture", "kv_cache_tokens", "kv_cache_blocks")


class LifecycleRecord(NamedTuple):
    at: int
    kind: str
    message: str
    path: str
    line: int
    process: str | None


class Seen(NamedTuple):
    """The time that one segment of logs or samples covers."""

    first_at: int
    last_at: int
    path: str
    is_log: bool


@dataclass
class _Run:
    started_at: int
    is_start_seen: bool
    path: str | None = None
    line: int | None = None
    ready_at: int | None = None
    ended_at: int | None = None
    end_reason: str | None = None
    end_path: str | None = None
    end_line: int | None = None
    error_at: int | None = None
    """The first error since the start last made progress."""
    last_error_at: int | None = None
    last_record_at: int = 0
    was_starting: bool = False
    """Whether a progress bar or a traceback shows it starting."""
    served_at: int | None = None
    """The first traceback that could only come from a serving engine."""
    opened: dict[str, int] = field(default_factory=dict)
    records: list[tuple[str, str]] = field(default_factory=list)
    engine_deaths: dict[str, int] = field(default_factory=dict)

    def dies_again(self, at: int, message: str, process: str | None) -> bool:
        """Whether an engine that had died says so once more. It was started again unseen, or is another pod's."""
        if not message.startswith(_LAST_WORDS):
            return False
        name, has_pid, _ = (process or "").partition(" pid=")
        since_namesake = at - self.engine_deaths.setdefault(name, at)
        since_own = at - self.engine_deaths.setdefault(process, at) if process and has_pid else 0
        return since_namesake > _SAME_START_US or since_own > _CLEAN_UP_US

    def stops_itself(self, at: int, message: str) -> bool:
        """Whether a shutdown is the clean-up after a failed start. An interrupt comes from outside."""
        is_starting = self.is_start_seen and self.ready_at is None and self.served_at is None
        has_just_failed = self.error_at is not None and at - (self.last_error_at or 0) <= _CLEAN_UP_US
        return (
            is_starting and has_just_failed and not re.search("KeyboardInterrupt|SIGTERM|CANCELLED|Stopping", message)
        )

    def is_followed_by(self, kind: str, at: int) -> bool:
        """Whether an opening record belongs to the next start."""
        if self.ended_at is not None or self.ready_at is not None or not self.is_start_seen:
            return True
        return kind in self.opened and (
            self.error_at is not None or (kind != "config" and at - self.opened[kind] > _SAME_START_US)
        )


def build_runs(
    records: list[LifecycleRecord], seen: list[Seen], active_minutes: np.ndarray[Any, Any]
) -> list[dict[str, Any]]:
    """One server's rows of `server_runs`, with times in microseconds.

    `records` are its lifecycle records, `seen` its segments, and `active_minutes` those in which it logged gauges or
    served requests. All are in order of time. A fleet has thousands of servers and runs, so no query is made for each.
    """
    launches = [(record.at, record.message) for record in records if record.kind == "launch"]
    records = [record for record in records if record.kind != "launch"]
    caches = [record for record in records if record.kind == "cache_config"]
    runs = _from_log(
        [r for r in records if r.kind not in ("process_start", "cache_config")], seen, active_minutes[:1].tolist()
    )
    is_logged = bool(runs)
    runs = runs or _from_metrics(records, seen)
    edges = sorted(at for segment in seen if segment.is_log == is_logged for at in (segment.first_at, segment.last_at))
    active_at = active_minutes * MINUTE_US
    rows = []
    platform: dict[str, Any] = {}
    for run, following in zip(runs, [*runs[1:], None], strict=False):
        until = following.started_at if following else 2**62
        edges_before = bisect_left(edges, until)
        last_seen = edges[edges_before - 1] if edges_before else 0
        active_until = bisect_left(active_at, until - MINUTE_US * bool(following))
        within = active_at[bisect_right(active_at, run.started_at - MINUTE_US) : active_until]
        active = [*within[:1].tolist(), *within[-1:].tolist()]
        last_seen = max(last_seen, run.started_at, run.ended_at or 0, run.error_at or 0, run.last_record_at)
        if following and active:
            # One segment may hold both runs, and then only the minute of the last activity is known.
            last_seen = max(last_seen, min(active[-1] + MINUTE_US - 1, until)) if last_seen < active[-1] else last_seen
        if run.ready_at is None and active and (run.ended_at is None or active[0] <= run.ended_at):
            run.ready_at = max(active[0], run.started_at, *run.opened.values())
        if run.ready_at is None and run.served_at is not None:
            run.ready_at = min(max([run.started_at, *run.opened.values()]), run.served_at)
        elif run.was_starting:
            run.is_start_seen = True
        if (
            run.is_start_seen
            and run.ready_at is None
            and (run.end_reason == "crash" or (run.end_reason is None and run.error_at))
        ):
            run.ended_at, run.end_reason = run.ended_at or run.error_at, "startup_failure"
        elif run.end_reason is None and following:
            run.ended_at, run.end_reason = last_seen, "unknown"
        caches_before = bisect_left(caches, until, key=lambda record: record.at)
        cache = [("cache_config", caches[caches_before - 1].message)] if caches_before else []
        settings = _settings_of((*run.records, *cache, *_launches_of(run, launches)))
        # The line that names the platform comes before a start's first record, so it fell to the run before.
        platform = {"platform": settings["platform"]} if "platform" in settings else platform
        rows.append(_row(run, platform | settings, last_seen))
    return rows


def _launches_of(run: _Run, launches: list[tuple[int, str]]) -> list[tuple[str, str]]:
    """The last command before the run, else the first after it; and all that was said apart from a command."""
    commands = [(at, message) for at, message in launches if '"flags": {"' in message]
    before = [message for at, message in commands if at <= max([run.started_at, *run.opened.values()])]
    chosen = before[-1:] or [message for _, message in commands[:1]]
    facts = dict.fromkeys(message for _, message in launches if '"flags": {"' not in message)
    return [("launch", message) for message in (*facts, *chosen)]


@lru_cache(maxsize=256)
def _settings_of(records: tuple[tuple[str, str], ...]) -> dict[str, Any]:
    """Replicas, and the restarts of a crash loop, all log the same start."""
    return merge_settings(list(records))


def _from_log(records: list[LifecycleRecord], seen: list[Seen], active_minutes: list[int]) -> list[_Run]:
    first = next((segment for segment in seen if segment.is_log), None)
    if first is None:
        return []
    runs = [_Run(first.first_at, is_start_seen=False, path=first.path, line=1)]
    has_begun = False
    for at, kind, message, path, line, process in records:
        run = runs[-1]
        if kind == "engine_death" and run.dies_again(at, message, process):
            runs.append(run := _Run(at - _CLEAN_UP_US, is_start_seen=False, path=path, line=line))
            run.dies_again(at, message, process)
        was_serving = bool(active_minutes) and (active_minutes[0] + 1) * MINUTE_US <= at
        if kind in ("context", "feature"):
            run.records += [] if (kind, message) in run.records[-20:] else [(kind, message)]
            phase = json.loads(message).get("phase") if kind == "context" else None
            if phase == "serving" and (run.ended_at is None or at <= run.ended_at):
                run.served_at = run.served_at or at
            run.was_starting |= phase == "starting" and run.ready_at is None and not was_serving
            continue
        if kind in _OPENING or (kind == "setup" and not has_begun):
            if not has_begun and not was_serving and run.served_at is None:
                run.is_start_seen, run.path, run.line = True, path, line
            elif run.is_followed_by(kind, at):
                runs.append(run := _Run(at, is_start_seen=True, path=path, line=line))
            if kind == "args" and kind not in run.opened:
                run.path, run.line = path, line
            run.opened.setdefault(kind, at)
        if kind in (*_OPENING, "setup"):
            run.records.append((kind, message))
            run.error_at = None
        elif kind == "ready" and run.ended_at is not None and at > run.ended_at:
            runs.append(_Run(at, is_start_seen=False, path=path, line=line, ready_at=at))
        elif kind == "ready":
            # Times are in whole seconds, and an error earlier in this second still belongs to the start.
            run.ready_at = run.ready_at or at + (run.last_error_at == at)
        elif kind == "error":
            run.error_at, run.last_error_at = run.error_at or at, at
        elif run.ended_at is None:
            # A clean stop goes on to report a dead engine, and a crash to report a shutdown. The first one counts.
            is_stop = kind == "shutdown" and not run.stops_itself(at, message)
            run.ended_at, run.end_reason = at, "shutdown" if is_stop else "crash"
            run.end_path, run.end_line = path, line
        runs[-1].last_record_at = at
        has_begun = has_begun or kind != "error"
    return runs


def _from_metrics(records: list[LifecycleRecord], seen: list[Seen]) -> list[_Run]:
    starts = []
    for record in (record for record in records if record.kind == "process_start"):
        with suppress(ValueError):
            if 10**15 <= (start := float(record.message) * 1e6) <= 6 * 10**15:
                starts.append((int(start), record))
    runs, earlier = [], 0
    for start, record in sorted(starts):
        # The start is worked out from the boot time at each scrape, and may wobble by a second.
        if start - earlier > _SAME_START_US:
            runs.append(_Run(start, True, record.path, record.line, ready_at=max(record.at, start)))
        runs[-1].last_record_at, earlier = max(runs[-1].last_record_at, record.at), start
    if runs or not records or not seen:
        return runs
    return [_Run(seen[0].first_at, False, seen[0].path, 1, ready_at=seen[0].first_at)]


def _row(run: _Run, settings: dict[str, Any], last_seen: int) -> dict[str, Any]:
    args = {key: value for key, value in sorted(settings.items()) if key not in _NOT_ARGS and value is not None}
    counts = {name: settings.get(name) for name in _COUNT_COLUMNS}
    return {
        **{
            name: getattr(run, name)
            for name in (
                "started_at",
                "ready_at",
                "ended_at",
                "end_reason",
                "is_start_seen",
                "path",
                "line",
                "end_path",
                "end_line",
            )
        },
        **{name: None if settings.get(name) is None else str(settings[name]) for name in _TEXT_COLUMNS},
        **{name: count if isinstance(count, int) and 0 < count < 2**62 else None for name, count in counts.items()},
        "args": json.dumps(args, ensure_ascii=False) if args else None,
        "is_launch_logged": any(kind in _OPENING for kind, _ in run.records),
        "last_seen_at": last_seen,
    }
