"""How long a server stayed down after a crash or a stop, so that the requests that it dropped can be found.

A run that begins over a day later says nothing about that.
"""

from bisect import bisect_right

import numpy as np
import polars as pl

from llmortem.incidents.rows import RunRow, rows_by
from llmortem.incidents.spans import DAY, SECOND
from llmortem.settings import Thresholds

# `Application startup complete` borrows an earlier line's time.
READY_US = 15 * SECOND
AFTERMATH_US = 60 * SECOND


class Downtime:
    def __init__(self, runs: pl.DataFrame, findings: pl.DataFrame, thresholds: Thresholds) -> None:
        self._runs = rows_by(runs.select("server", "start", "ready", "last_seen"), "server", RunRow)
        refusals = findings.filter(pl.col("symptom") == "connection_refused").partition_by("place", as_dict=True)
        self._refused_at = {place: rows["start"].to_numpy() for (place,), rows in refusals.items()}
        self._gap_us = int(thresholds.crash_loop_gap_s * SECOND)

    def _runs_after(self, server: str, moment: int) -> list[RunRow]:
        runs = self._runs[server]
        first, last = (bisect_right(runs, at, key=lambda run: run["start"]) for at in (moment, moment + DAY))
        return runs[first:last]

    def until(self, place: str, deployment: str | None, first: int, last: int) -> int:
        """When the server next came up. If the logs do not show it, for as long as connections are refused."""
        following = self._runs_after(place, first)
        if any(run["ready"] for run in following):
            # A start that fails has a chain of its own.
            return ready + READY_US if (ready := following[0]["ready"]) else following[0]["start"]
        places = {place, deployment} & self._refused_at.keys()
        times = np.sort(np.concatenate([[last], *(self._refused_at[place] for place in places)]))
        times = times[times >= last]
        breaks = np.flatnonzero(np.diff(times) > self._gap_us)
        return int(times[breaks[0] if len(breaks) else -1]) + AFTERMATH_US

    def end_of_crippled_run(self, place: str, run_start: int | None, error_at: int) -> int:
        """A server that came up without something it needs goes on failing. 0 for an error after it was ready."""
        run = next((run for run in self._runs[place] if run["start"] == run_start), None)
        return min(run["last_seen"], error_at + DAY) if run and (run["ready"] or 0) > error_at else 0
