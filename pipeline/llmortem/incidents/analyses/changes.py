"""What changed? The settings that differ between a run that failed and the nearest one that did not."""

from bisect import bisect_left
from collections import defaultdict
from functools import cache

import polars as pl

from llmortem.catalog import CAUSES
from llmortem.catalog.settings_diff import changed_settings
from llmortem.incidents.findings import micros
from llmortem.incidents.rows import RunRow, rows_as
from llmortem.lake.tables import RUN_CHANGES


def run_changes(incidents: pl.DataFrame, runs: pl.DataFrame) -> pl.DataFrame:
    """For rows of `incidents`, sealed ones too, since the clean run may come any time later."""
    runs = runs.filter(pl.col("args").is_not_null(), "is_start_seen")
    incidents = incidents.with_columns(micros("started_at"), micros("ended_at"), micros("run_started_at"))
    met = incidents.join(runs, on="server", suffix="_run").filter(
        (pl.col("started_at") <= pl.col("end")).fill_null(True), pl.col("ended_at") >= pl.col("start")
    )
    hit = set(met.select("cause", "server", "start").iter_rows())
    by_start = {(run["server"], run["start"]): run for run in rows_as(runs, RunRow)}

    @cache
    def clean_runs(cause: str, deployment: str, must_have_served: bool) -> dict[str | None, list[RunRow]]:
        """In order of time: those of each server, and under None all of the deployment's."""
        found: dict[str | None, list[RunRow]] = defaultdict(list)
        for run in by_start.values():
            # Only responses can show that a run's output was sound.
            has_served = run["answers"] if CAUSES[cause].shows_in_answers else run["requests"] or run["access"]
            is_clean = (
                run["deployment"] == deployment and run["ready"] and (cause, run["server"], run["start"]) not in hit
            )
            if is_clean and (has_served or not must_have_served):
                found[run["server"]].append(run)
                found[None].append(run)
        return found

    rows = []
    for id_, cause, server, start in incidents.select("incident_id", "cause", "server", "run_started_at").iter_rows():
        if (failing := by_start.get((server, start))) is None:
            continue
        clean = clean_runs(cause, failing["deployment"], failing["end_reason"] != "startup_failure")
        if nearest := _nearest(clean[server], failing) or _nearest(clean[None], failing):
            rows += [
                {
                    "incident_id": id_,
                    "setting": change.name,
                    "failing_value": change.after,
                    "clean_value": change.before,
                    "clean_server": nearest["server"],
                    "clean_started_at": nearest["started_at"],
                }
                for change in changed_settings(nearest, failing)
            ]
    return RUN_CHANGES.frame(rows)


def _nearest(runs: list[RunRow], failing: RunRow) -> RunRow | None:
    at = bisect_left(runs, failing["start"], key=lambda run: run["start"])
    around = (run for run in runs[max(at - 1, 0) : at + 2] if run is not failing)
    return min(around, key=lambda run: abs(run["start"] - failing["start"]), default=None)
