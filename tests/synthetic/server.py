"""Seeded raw telemetry of a vLLM server: its log, its scrapes, a client trace and spans, all from one simulation.

    start = datetime(2026, 11, 2, 23, 50, tzinfo=UTC)
    stall = Incident("engine_stall", start + timedelta(minutes=8), timedelta(minutes=2))
    server = Server(Scenario(start, [stall], name="vllm-0", log_zone="Europe/Berlin"))
    truth = server.write(folder, timedelta(minutes=20))  # folder/vllm-0/server-2026-11-02.log and so on
    later = server.write(folder, timedelta(hours=1))     # the same process, with its counters carried on

The same scenario and the same calls give the same bytes. A `Server` can be pickled between calls.
"""

import math
import os
import time
import zlib
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from operator import attrgetter, itemgetter
from pathlib import Path
from typing import Literal

import numpy as np

from tests.synthetic import traces, traffic
from tests.synthetic.engine import Engine
from tests.synthetic.logs import Line, Log
from tests.synthetic.readings import Readings
from tests.synthetic.scenario import STARTUP_S, Scenario, Truth
from tests.synthetic.scrapes import scrapes

SOURCES = {"server": "log", "metrics": "txt", "requests": "jsonl", "spans": "jsonl"}
SCRAPE_S = 15
STATS_S = 10
REQUESTS_PER_STEP = 10_000


class Server:
    """A simulated server. `now` is how far its telemetry has been written, in seconds since the epoch."""

    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        self.now = scenario.start.timestamp()
        time_seed = int(self.now) if scenario.is_seeded_by_start else 0
        self._rng = np.random.default_rng([scenario.seed, zlib.crc32(scenario.name.encode()), time_seed])
        self._engine = Engine(scenario)
        self._ready_times = [self.now + STARTUP_S] + [ready_at for _, ready_at in self._engine.outages]
        self._logs = [Log(scenario, pid) for pid in self._rng.integers(300, 60_000, len(self._ready_times)).tolist()]
        self._counters: list[dict[str, float]] = [{} for _ in self._ready_times]
        self._recent: list[traffic.Request] = []

    def write(
        self,
        folder: Path,
        duration: timedelta,
        rotate: Literal["day", "hour"] = "day",
        sources: tuple[str, ...] = tuple(SOURCES),
    ) -> Truth:
        """Append the next `duration` to the files in `folder / name`, with a set of files for each UTC day or hour.

        A request that is still open at the end has its first log lines only; the next call writes the rest.
        Each file's date is the time of its end, as on a real server.
        """
        start = datetime.fromtimestamp(self.now, UTC)
        end = start + duration
        planted = [each for each in self.scenario.incidents if each.start < end and each.end > start]
        truth = Truth(self.scenario.name, start, end, planted)
        home = folder / self.scenario.name
        home.mkdir(parents=True, exist_ok=True)
        while self.now < end.timestamp():
            period = time.strftime("%Y-%m-%d" if rotate == "day" else "%Y-%m-%dT%H", time.gmtime(self.now))
            until = self._step_end(end.timestamp())
            for source, text in self._step(until, sources, truth):
                path = home / f"{source}-{period}.{SOURCES[source]}"
                with path.open("ab") as file:
                    file.write(text.encode())
                os.utime(path, (until, until))
                if path not in truth.files:
                    truth.files.append(path)
            self.now = until
        return truth

    def _step_end(self, end: float) -> float:
        """A step is small, and lies within one hour and one state of the process."""
        changes = self._ready_times + [crash for crash, _ in self._engine.outages]
        longest = math.ceil(REQUESTS_PER_STEP / max(self.scenario.requests_per_s, 1))
        return min(end, (self.now // 3600 + 1) * 3600, self.now + longest, *(at for at in changes if at > self.now))

    def _step(self, end: float, sources: tuple[str, ...], truth: Truth) -> Iterator[tuple[str, str]]:
        start, scenario, engine = self.now, self.scenario, self._engine
        sent = engine.serve(traffic.arrivals(scenario, self._rng, start, end))
        traffic.add_text(self._rng, sent)
        # Stats lines look two intervals back, and gauges as far back as the start of a stall.
        horizon = engine.frozen(np.array([start - 2 * STATS_S]))[0]
        requests = self._recent = [request for request in self._recent if request.ended >= horizon] + sent
        ended = sorted((request for request in requests if start <= request.ended < end), key=attrgetter("ended"))
        truth.outcomes.update(request.outcome for request in ended)

        run = max(0, sum(ready_at <= start for ready_at in self._ready_times) - 1)
        ready_at, log = self._ready_times[run], self._logs[run]
        is_up = ready_at <= start and not any(crash <= start < back for crash, back in engine.outages)
        scrape_times = _ticks(scenario.start.timestamp() + 7.2, SCRAPE_S, start, end) if is_up else np.array([])
        if "server" in sources:
            lines = list(self._lifecycle(run))
            lines += [line for request in requests for line in log.request(request)]
            lines += map(log.scraped, scrape_times.tolist())
            if is_up:
                lines += log.stats(Readings(engine, requests, _ticks(ready_at, STATS_S, start - 2 * STATS_S, end)))
            yield "server", "".join(line for at, line in sorted(lines, key=itemgetter(0)) if start <= at < end)
        if "metrics" in sources and is_up:
            readings = Readings(engine, requests, np.array([start, *scrape_times, end]))
            yield "metrics", scrapes(readings, requests, ready_at, self._counters[run])
        if "requests" in sources:
            yield "requests", "".join(traces.client_record(scenario, request) for request in ended)
        if "spans" in sources:
            yield "spans", traces.span_batches(scenario, log.pid, ended)

    def _lifecycle(self, run: int) -> Iterator[Line]:
        """The lines that no request causes, for this process and the start of the next."""
        for log, ready_at in zip(self._logs[run : run + 2], self._ready_times[run : run + 2], strict=True):
            yield from log.startup(ready_at)
        for crash, _ in self._engine.outages[run : run + 1]:
            yield from self._logs[run].crash(crash)
        for opens, closes in self._engine.stalls:
            yield from self._logs[run].stall(opens, closes)


def _ticks(origin: float, period: int, start: float, end: float) -> np.ndarray:
    return origin + period * np.arange(math.ceil((start - origin) / period), math.ceil((end - origin) / period))
