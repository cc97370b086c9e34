"""Searches the new hours for slowdowns, and keeps what the hours after them need.

For each day, the lake's slowdowns/ holds DAY.json, the slowdowns that became final in it, and DAY.state, all that the
search knew at the day's last whole hour. A batch goes on from the latest state before the first change. The search is
the same from whichever state it starts, so the order in which data arrives makes no difference.
"""

import io
from concurrent.futures import Executor
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import msgspec
import polars as pl

from llmortem.detect.slowdowns.blocks import read_blocks, read_tails, sound
from llmortem.detect.slowdowns.callers import top_caller
from llmortem.detect.slowdowns.describe import Describer, Times, overlapping
from llmortem.detect.slowdowns.found import Slowdown
from llmortem.detect.slowdowns.watch import HOUR_S, Memory, Watch
from llmortem.lake.days import day_bounds, files_between, scan_between
from llmortem.lake.parts import UNSETTLED, Bounds
from llmortem.lake.store import Lake
from llmortem.lake.tables import HISTOGRAMS, SERVER_RUNS, SIGNALS, SOURCES
from llmortem.settings import Objectives, Settings

_Key = tuple[str, str | None]
"""A deployment and a role."""


class _Found(msgspec.Struct, forbid_unknown_fields=True):
    final: list[Slowdown]
    latest: list[Slowdown]
    """Those after the day's state, as far as the day's data goes. They count only while it is the last day."""


class _State(msgspec.Struct, forbid_unknown_fields=True):
    at: int
    watches: list[tuple[_Key, Memory, bytes]]
    final: list[Slowdown]
    """Those of its day so far."""


def stored_slowdowns(lake: Lake) -> list[Slowdown]:
    """Incidents and remarks, as the last batch found them."""
    days = [found for day in lake.days(SIGNALS) if (found := _read_found(lake, day))]
    return [slowdown for found in days for slowdown in found.final] + (days[-1].latest if days else [])


def find_slowdowns(lake: Lake, changed_days: list[str], settings: Settings, executor: Executor) -> list[Slowdown]:
    """The lake's slowdowns, less the remarks without a long queue, after a search of what has changed."""
    days, manifest = lake.days(SIGNALS), lake.manifest()
    changes = [manifest.changed_from(day) for day in changed_days if not manifest.is_pruned(day)]
    changes += [day_bounds(day)[0] for day in days if _read_found(lake, day) is None]
    if changes:
        search = Search(lake, settings, executor)
        for day in search.resume(days, min(changes)):
            search.search_day(day)
    return [slowdown for slowdown in stored_slowdowns(lake) if not slowdown.is_remark or slowdown.has_long_queue]


def _bounds(times: Times) -> Bounds:
    return datetime.fromtimestamp(times[0], UTC), datetime.fromtimestamp(times[1], UTC)


def _tails_in(bounds: Bounds, objectives: Objectives, files: list[Path]) -> pl.DataFrame:
    is_then = pl.col("started_at").is_between(*bounds, closed="left")
    return read_tails(HISTOGRAMS.scan(files).filter(is_then).collect(), objectives)


def _path(lake: Lake, day: str, suffix: str) -> Path:
    return lake.root / "slowdowns" / f"{day}.{suffix}"


def _read_found(lake: Lake, day: str) -> _Found | None:
    """None if the file is missing, damaged or of an earlier release. It is then made again from `signals`."""
    try:
        return msgspec.json.decode(_path(lake, day, "json").read_bytes(), type=_Found)
    except (FileNotFoundError, msgspec.DecodeError):
        return None


@dataclass
class Search:
    lake: Lake
    settings: Settings
    executor: Executor
    at: int = 0
    watches: dict[_Key, Watch] = field(default_factory=dict)
    final: list[Slowdown] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._runs = self.lake.read(SERVER_RUNS)
        roles = self.lake.read(SOURCES, columns=["server", "role"]).drop_nulls()
        self._roles = roles.group_by("server").agg(pl.col("role").min())

    def resume(self, days: list[str], changed_from: datetime) -> list[str]:
        """Load the latest state that the change leaves valid, and return the days to search from there."""
        for number, day in reversed(list(enumerate(days))):
            if day_bounds(day)[0] > changed_from or _read_found(self.lake, day) is None:
                continue
            try:
                state = msgspec.msgpack.decode(_path(self.lake, day, "state").read_bytes(), type=_State)
                watches = {key: Watch(pl.read_parquet(sample), memory) for key, memory, sample in state.watches}
            except (FileNotFoundError, msgspec.DecodeError, pl.exceptions.ComputeError):
                continue
            if state.at <= changed_from.timestamp():
                is_over = day_bounds(day)[1] <= changed_from
                self.at, self.watches, self.final = state.at, watches, [] if is_over else state.final
                return days[number + is_over :]
        return days

    def search_day(self, day: str) -> None:
        day_start, day_end = (int(edge.timestamp()) for edge in day_bounds(day))
        times = (self.at or day_start, day_end)
        signals = self._signals(times)
        tails = self._tails(times)
        hours: dict[int, dict[_Key, pl.DataFrame]] = {}
        for (deployment, role), rows in signals.partition_by("deployment", "role", as_dict=True).items():
            blocks = read_blocks(rows, tails.filter(deployment=deployment), self._runs)
            for (hour,), part in blocks.group_by(pl.col("at") // HOUR_S * HOUR_S):
                hours.setdefault(hour, {})[deployment, role] = part
        last_at = signals.select(pl.max("at")).item() or day_start
        state_at = max((last_at - UNSETTLED.seconds) // HOUR_S * HOUR_S, times[0])
        for hour in sorted(hour for hour in hours if hour < state_at):
            self.final += self._advance(self.watches, hour, hours[hour])
        self.at = state_at
        self.watches = {key: watch for key, watch in self.watches.items() if not watch.is_forgotten(state_at)}
        ahead = {key: watch.copy() for key, watch in self.watches.items()}
        latest = [one for hour in sorted(hours) if hour >= state_at for one in self._advance(ahead, hour, hours[hour])]
        for key, watch in ahead.items():
            latest += [
                self._describer(key).describe(group, watch.memory.slow_times)
                for group in overlapping(watch.unsettled())
            ]
        self._store(day, latest)
        self.final = []

    def _advance(self, watches: dict[_Key, Watch], hour: int, blocks: dict[_Key, pl.DataFrame]) -> list[Slowdown]:
        """Judge one hour, and return the slowdowns that nothing later can join."""
        final = []
        for key in sorted(watches.keys() | blocks.keys(), key=str):
            watch = watches.setdefault(key, Watch())
            watch.advance(blocks.get(key, pl.DataFrame()), hour, self.settings.thresholds)
            memory = watch.memory
            horizon = min((stretch.start for stretch in memory.open.values()), default=hour + HOUR_S)
            for group in list(overlapping(memory.ended)):
                if max(stretch.end for stretch in group) <= horizon:
                    final.append(self._describer(key).describe(group, memory.slow_times))
                    memory.ended = [stretch for stretch in memory.ended if stretch not in group]
        return final

    def _describer(self, key: _Key) -> Describer:
        deployment, role = key
        is_own = (pl.col("deployment") == deployment) & pl.col("role").eq_missing(pl.lit(role, pl.String))
        read = partial(self._signals, is_wanted=is_own)
        return Describer(
            deployment, role, read, partial(top_caller, self.lake, deployment), self._runs, self.settings.thresholds
        )

    def _tails(self, times: Times) -> pl.DataFrame:
        """A file at a time, since a fleet's day of histograms takes gigabytes. No block is in two files."""
        files = [[file] for file in files_between(self.lake, HISTOGRAMS, _bounds(times))] or [[]]
        return pl.concat(self.executor.map(partial(_tails_in, _bounds(times), self.settings.objectives), files))

    def _signals(self, times: Times, is_wanted: pl.Expr | bool = True) -> pl.DataFrame:
        rows = (
            scan_between(self.lake, SIGNALS, "started_at", _bounds(times))
            .join(self._roles.lazy(), on="server", how="left")
            .filter(is_wanted)
        )
        return sound(rows.with_columns(at=pl.col("started_at").dt.epoch("s")).collect()).sort("at", "server")

    def _store(self, day: str, latest: list[Slowdown]) -> None:
        watches = []
        for key, watch in self.watches.items():
            watch.sample.write_parquet(sample := io.BytesIO())
            watches.append((key, watch.memory, sample.getvalue()))
        files = {
            "state": msgspec.msgpack.encode(_State(self.at, watches, self.final)),
            "json": msgspec.json.encode(_Found(self.final, latest)),
        }
        for suffix, content in files.items():
            (scratch := self.lake.scratch(f".{suffix}")).write_bytes(content)
            (path := _path(self.lake, day, suffix)).parent.mkdir(exist_ok=True)
            self.lake.install(scratch, path)
