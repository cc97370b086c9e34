"""How long a server stayed down after a crash or a stop, so that the requests that it dropped can be found."""

from bisect import bisect_right
from typing import Any

import numpy as np
import polars as pl

from llmortem.incidents.spans import SECOND
from llmortem.settings import Thresholds

# `Application startup complete` borrows an earlier line's time.
READY_US = 15 * SECOND
AFTERMATH_US = 60 * SECOND


class Downtime:
    def __init__(self, runs: pl.DataFrame, findings: pl.DataFrame, thresholds: Thresholds) -> None:
        runs = runs.sort("start").select(
            "server",
            "start",
            "ready",
            last_seen=pl.col("last_seen_at").cast(pl.Int64),
            ever_ready=pl.col("ready").is_not_null().cum_max(reverse=True).over("server"),
        )
        self._runs = runs.rows_by_key("server", named=True)
        refusals = findings.filter(pl.col("symptom") == "connection_refused").partition_by("place", as_dict=True)
        self._refused_at = {place: rows["start"].to_numpy() for (place,), rows in refusals.items()}
        self._gap_us = int(thresholds.crash_loop_gap_s * SECOND)

    def _first_after(self, server: str, moment: int) -> dict[str, Any] | None:
        runs = self._runs.get(server, [])
        index = bisect_right(runs, moment, key=lambda run: run["start"])
        return dict(runs[index]) if index < len(runs) else None

    def until(self, row: dict[str, Any], last: int) -> int:
        """When the server next came up. If the logs do not show it, for as long as connections are refused."""
        following = self._first_after(row["place"], row["start"])
        if following and following["ever_ready"]:
            # A start that fails has a chain of its own.
            return int(following["ready"] + READY_US if following["ready"] else following["start"])
        places = {row["place"], row["deployment"]} & self._refused_at.keys()
        times = np.sort(np.concatenate([[last], *(self._refused_at[place] for place in places)]))
        times = times[times >= last]
        breaks = np.flatnonzero(np.diff(times) > self._gap_us)
        return int(times[breaks[0] if len(breaks) else -1]) + AFTERMATH_US

    def end_of_crippled_run(self, row: dict[str, Any]) -> int:
        """A server that came up without something it needs fails for as long as it runs. 0 for any other record."""
        run = None if row["run"] is None else self._first_after(row["place"], row["run"] - 1)
        return int(run["last_seen"]) if run and (run["ready"] or 0) > row["start"] else 0
