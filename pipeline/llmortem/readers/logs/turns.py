"""Gives each record to its server, where several wrote one log at the same time and no prefix names them.

A record goes by its process. Where pods have the same pid, stats lines go by their moment in the period, a start's
steps to the server that has not taken them yet, and an end to the server that falls silent. Requests and their errors
then bear no mark at all, and are `SHARED`.
"""

import re
from bisect import bisect_right
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import polars as pl

from llmortem.readers.logs.overlaps import AT, IS_FRONT, IS_READY, IS_TICK, PERIOD_S, origins_with_overlaps
from llmortem.text.names import is_same_model
from llmortem.text.origins import PREFIX, SEPARATOR, SHARED

_KIND, _OWNER = pl.col("kind"), pl.col("owner")
_STEPS, _ENDS = ("args", "config", "setup", "ready"), ("shutdown", "engine_death")
# A server's processes end within the first of these times of each other, and may clean up until the second.
_GONE_S, _CLEAN_UP_S = 10, 60
# A server may print its gauges once more as it ends. One that lives on does so in this time after that.
_SILENCE_S = 3, 25
# Times are cut to seconds, and a busy server prints late.
_JITTER_S = 1.5
# A start that has logged no step for this long was probably killed.
_STALE_START_S = 600
_MARKED = ("origin", "kind")
_MODEL = re.compile(r"\bmodel(?:_path)?'?[=:] ?'([^']+)'")
_NUMBER = re.compile(r"(?<= )\d+(?:\.\d+)?")


class _Record(NamedTuple):
    at: float
    kind: str
    """Or "tick", or "up" for the line that makes a server ready."""
    process: str | None
    message: str

    @property
    def step(self) -> str:
        """What each server logs only once in a run."""
        return (self.process or "").partition(" pid=")[0] + re.sub(r"\d+", "", self.message[:40])[:24]


@dataclass
class _Server:
    name: str
    """Empty for the first, which goes on as the log's own server."""
    process: str | None
    is_ready: bool
    stepped_at: float
    steps: list[str] = field(default_factory=list)
    parts: list[str] = field(default_factory=list)
    """Its other processes, as far as its start showed them."""
    model: str | None = None
    has_error: bool = False
    ticked_at: float = 0
    """Its first period begins when it is ready."""
    gauges: str = ""
    ended_at: float | None = None
    is_stopped: bool = False
    """If so, it may still finish its requests."""

    def off_pace_s(self, at: float) -> float:
        """How far this time is from one at which it would print its gauges."""
        gap = at - self.ticked_at
        return abs(gap - PERIOD_S * max(round(gap / PERIOD_S), 1))

    def is_ticking(self, at: float) -> bool:
        return bool(self.gauges) and at - self.ticked_at <= PERIOD_S + _JITTER_S

    def may_tick(self, at: float) -> bool:
        is_draining = self.is_stopped and self.is_ticking(at)
        if self.ended_at and self.is_gone(at) and not is_draining:
            return False
        # A server that is still starting prints no gauges, but the line that made it ready may be missing.
        is_up = self.is_ready or at - self.stepped_at > _STALE_START_S
        return is_up and (at - self.ticked_at > PERIOD_S - 0.5 or not self.gauges)

    def is_gone(self, at: float) -> bool:
        """An idle server prints nothing, but says first that it is idle."""
        was_busy = bool(self.gauges) and "Running: 0 " not in self.gauges
        is_silent = was_busy and at - self.ticked_at > _CLEAN_UP_S
        return is_silent or (self.ended_at is not None and at > self.ended_at + _GONE_S)

    def distance(self, gauges: str) -> float:
        pairs = zip(*(map(float, _NUMBER.findall(text)) for text in (self.gauges, gauges)), strict=False)
        return sum(abs(one - other) / (one + other + 1) for one, other in pairs)


class _Turns:
    """Follows one origin's servers from record to record."""

    def __init__(self, servers: list[_Server], records: list[_Record], fronts: set[str | None]) -> None:
        self.servers, self.records, self.fronts = servers, records, fronts | {server.process for server in servers}
        self.ticks = sorted((record for record in records if record.kind == "tick"), key=lambda record: record.at)

    def owners(self, count: int) -> list[tuple[str | None, str]]:
        """For so many records: each one's server if known, and `only_one_alive` after it."""
        found: list[tuple[str | None, str]] = []
        for row, record in enumerate(self.records[:count]):
            if row and record == self.records[row - 1]:
                found.append(found[-1])
                continue
            server = self._owner(row, record)
            found.append((server.name if server else None, self.only_one_alive(record.at)))
        return found

    def only_one_alive(self, at: float) -> str:
        alive = [server.name for server in self.servers if not server.is_gone(at)] or [s.name for s in self.servers]
        return SHARED if len(alive) > 1 else "".join(alive)

    def _owner(self, row: int, record: _Record) -> _Server | None:
        is_front = record.process in self.fronts
        servers = [server for server in self.servers if server.process == record.process or not is_front]
        servers = [
            server for server in servers if record.process in server.parts and record.kind != "config"
        ] or servers
        if record.kind == "start":
            return self._start(record, servers)
        if record.kind == "tick":
            return self._tick(record, servers)
        if record.kind in _ENDS:
            return self._end(row, record, servers or [self._add(record, is_ready=True)])
        starting = [server for server in servers if not server.is_ready and server.ended_at is None]
        if record.kind == "ready":
            # uvicorn says so too, just before or after the server does.
            unready = [server for server in servers if record.step not in server.steps] or servers
            return self._step(record, sorted(unready, key=lambda server: server.stepped_at)[-1:])
        if record.kind != "error":
            return self._step(record, starting)
        # A server that is still starting has no requests, so an error that passed through no handler is its own.
        is_after_an_end = any(abs(record.at - (server.ended_at or 0)) <= _GONE_S for server in servers)
        if not starting or is_after_an_end or re.search(r"serving|run_asgi|run_busy_loop", record.message):
            return None
        server = min(starting, key=lambda server: len(server.steps))
        server.has_error = True
        return server

    def _add(self, record: _Record, *, is_ready: bool) -> _Server:
        has_own_pid = len(self.fronts) > 1 and all(server.process != record.process for server in self.servers)
        number = f"server-{len(self.servers) + 1}" if self.servers else ""
        self.servers.append(_Server((has_own_pid and record.process) or number, record.process, is_ready, record.at))
        return self.servers[-1]

    def _start(self, record: _Record, servers: list[_Server]) -> _Server:
        """It takes the place of a server that has ended, as a restart does."""
        for server in servers:
            has_failed = server.has_error and not server.is_ready
            if server.ended_at or has_failed or server.is_gone(record.at) or self._falls_silent(server, record.at):
                restarted = _Server(server.name, server.process, False, record.at)
                self.servers[self.servers.index(server)] = restarted
                return restarted
        return self._add(record, is_ready=False)

    def _step(self, record: _Record, starting: list[_Server]) -> _Server | None:
        def unlikeliness(server: _Server) -> tuple[bool, ...]:
            is_stale = record.at - server.stepped_at > _STALE_START_S
            is_other_model = bool(model and server.model and not is_same_model(model, server.model))
            return is_other_model, record.step in server.steps, server.has_error, is_stale

        model = found[1] if (found := _MODEL.search(record.message)) else None
        if record.kind == "up":
            starting = sorted(starting, key=lambda server: not any("KV cache" in step for step in server.steps))
        if server := min(starting, key=unlikeliness, default=None):
            server.steps = [*dict.fromkeys([*server.steps, record.step])]
            server.model, server.stepped_at, server.has_error = server.model or model, record.at, False
            server.parts += [record.process] if record.kind == "config" and record.process else []
            if record.kind == "up":
                server.is_ready, server.ticked_at = True, record.at
        return server

    def _tick(self, record: _Record, servers: list[_Server]) -> _Server:
        def unlikeliness(server: _Server) -> tuple[int, float]:
            off_s = server.off_pace_s(record.at)
            if server.is_ticking(record.at):
                return 0, server.distance(record.message) + off_s / PERIOD_S
            return 1 if server.is_ready else 2, off_s

        due = [server for server in servers if server.may_tick(record.at) or self.is_known_by_pid(server)]
        server = min(due, key=unlikeliness, default=None) or self._add(record, is_ready=True)
        server.ticked_at, server.gauges, server.is_ready = record.at, record.message, True
        return server

    def is_known_by_pid(self, server: _Server) -> bool:
        return server.name == server.process and sum(s.process == server.process for s in self.servers) == 1

    def _end(self, row: int, record: _Record, servers: list[_Server]) -> _Server:
        server = self._next_to_fail(row, servers) or self._ending(record, servers)
        if server.ended_at is None:
            server.ended_at, server.is_stopped = record.at, record.kind == "shutdown"
        server.steps = [*dict.fromkeys([*server.steps, record.step])]
        return server

    def _next_to_fail(self, row: int, servers: list[_Server]) -> _Server | None:
        """An engine's lines do not name its API server, but that one is the next to report a failure."""
        owners = {server.process: server for server in servers if self.is_known_by_pid(server)}
        for later in self.records[row : row + 100]:
            if later.at - self.records[row].at > _CLEAN_UP_S:
                break
            if (server := owners.get(later.process)) and (
                later.kind in _ENDS or (later.kind == "error" and not server.is_ready)
            ):
                return server
        return None

    def _ending(self, record: _Record, servers: list[_Server]) -> _Server:
        living = [server for server in servers if server.ended_at is None]
        starting = sorted((s for s in living if not s.is_ready), key=lambda s: (not s.has_error, len(s.steps)))
        silent = [server for server in living if self._falls_silent(server, record.at)]
        idle = [s for s in living if s.is_ready and not s.is_ticking(record.at)]
        is_at_start = re.search("failed to start|initialization failed", record.message)
        likely = starting if is_at_start else silent
        last = max(servers, key=lambda server: server.ended_at or 0)
        since_s = record.at - (last.ended_at or 0)
        if since_s <= _GONE_S and record.step not in last.steps:
            return last
        return [*likely, *([last] if since_s <= _CLEAN_UP_S else []), *idle, *starting, *living, last][0]

    def _falls_silent(self, server: _Server, at: float) -> bool:
        """Whether it printed its gauges in the period before this time, and no more after it."""
        if not server.is_ticking(at):
            return False
        first, last = (bisect_right(self.ticks, at + s, key=lambda tick: tick.at) for s in _SILENCE_S)
        rivals = [other for other in self.servers if other.gauges and not other.ended_at]
        for tick in self.ticks[first:last]:
            in_pace = [s for s in rivals if s.process == tick.process and s.off_pace_s(tick.at) <= _JITTER_S]
            if server is min(in_pace, key=lambda s: s.distance(tick.message), default=None):
                return False
        return True


def mark_turns(
    records: pl.DataFrame, ahead: pl.DataFrame, known: dict[str, Any]
) -> tuple[pl.DataFrame, dict[str, Any]]:
    """Add the server to each record's `origin`. `known`, and the dict returned, are each origin's servers so far.

    `ahead` are the records that are left for the next chunk. They may show which server has ended.
    """
    ahead = ahead.with_columns(fold=pl.lit(records["fold"][-1], records.schema["fold"]))
    seen = pl.concat(rows.select(*_MARKED, "written_at", "fold", "process", "message") for rows in (records, ahead))
    if records["clock"][-1] == "undated" or not (origins := [*known, *origins_with_overlaps(seen)]):
        return records, known
    seen = seen.with_row_index("row").with_columns(pl.col("written_at").forward_fill())
    known, parts = dict(known), []
    for (origin,), part in seen.filter(pl.col("origin").is_in(origins)).partition_by("origin", as_dict=True).items():
        servers = [_Server(**fields) for fields in known.get(origin, [])]
        parts.append(_marked(part, servers, records.height))
        known[origin] = [*map(asdict, servers)]
    if not parts:
        return records, known
    marked = pl.concat(parts)
    return records.with_columns(records[name].clone().scatter(marked["row"], marked[name]) for name in _MARKED), known


def _marked(records: pl.DataFrame, servers: list[_Server], taken: int) -> pl.DataFrame:
    """For the rows before `taken`: `row`, and the new `origin` and `kind`. The servers are brought up to date."""
    kind = pl.when(IS_TICK).then(pl.lit("tick")).when(IS_READY).then(pl.lit("up")).otherwise(_KIND.cast(pl.String))
    telling = records.filter(IS_FRONT | _KIND.is_in([*_STEPS, *_ENDS, "error"]))
    found = [*map(_Record._make, telling.select(AT, kind, "process", "message").iter_rows())]
    turns = _Turns(servers, found, set(records.filter(IS_FRONT)["process"]))
    first_alive = turns.only_one_alive(records.select(AT.min()).item() or 0)
    ended_at, ended = max(((server.ended_at or 0, server.name) for server in servers), default=(0, ""))
    records, telling = (rows.filter(pl.col("row") < taken) for rows in (records, telling))
    owners = pl.DataFrame(turns.owners(telling.height), schema={"owner": pl.String, "alive": pl.String}, orient="row")
    records = records.join(owners.with_columns(telling["row"]), on="row", how="left", maintain_order="left")
    by_pid = [server.name for server in servers if turns.is_known_by_pid(server)]

    end_at, ender = (pl.when(_KIND.is_in(_ENDS)).then(value) for value in (AT, _OWNER))
    since_end_s = (AT - end_at.forward_fill().fill_null(ended_at)).abs()
    is_5xx = (_KIND == "access") & pl.col("message").str.contains('" 50', literal=True)
    is_error = _KIND == "error"
    is_remark = _KIND.is_in(["other", "warning", "description", "host", "start", *_STEPS])
    name = pl.coalesce(
        pl.when(pl.col("process").is_in(by_pid)).then("process"),
        _OWNER,
        # A crash fails requests for some seconds, and its cause is logged just before it.
        pl.when((is_5xx & (since_end_s <= _GONE_S)) | (is_error & (since_end_s <= 2))).then(
            ender.forward_fill().fill_null(ended)
        ),
        pl.when(is_5xx | is_error, end_at.backward_fill() - AT <= _GONE_S).then(ender.backward_fill()),
        pl.when(is_remark).then(_OWNER.forward_fill()),
        pl.col("alive").forward_fill(),
        pl.when(is_remark).then(_OWNER.backward_fill()),
        pl.lit(first_alive),
    )
    mark = pl.when(name != "").then(f"{SEPARATOR}{PREFIX} " + name).otherwise(pl.lit(""))
    # Gauges that may be of either server would show queues and stalls that neither had.
    is_dropped = (name == SHARED) & (_KIND == "stats")
    kind = pl.when(is_dropped).then(pl.lit("other", records.schema["kind"])).otherwise(_KIND)
    return records.select("row", pl.col("origin") + mark, kind=kind)
