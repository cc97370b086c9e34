"""What changed? The settings that differ between a run that failed and the nearest one that did not."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import Any

from llmortem.catalog import CAUSES
from llmortem.catalog.settings_diff import changed_settings


def run_changes(incidents: list[dict[str, Any]], runs: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    by_start = {(run["server"], run["start"]): run for run in runs}
    hits = defaultdict(list)
    for incident in incidents:
        hits[incident["cause"], incident["place"]].append((incident["start"], incident["end"]))

    @cache
    def spared(cause: str, deployment: str) -> list[dict[str, Any]]:
        return [run for run in runs if run["deployment"] == deployment and _was_spared(run, hits[cause, run["server"]])]

    for incident in incidents:
        failing = by_start.get((incident["place"], incident["run"]))
        if failing is None or not failing["args"] or not failing["is_start_seen"]:
            continue
        in_answers, never_started = (
            CAUSES[incident["cause"]].shows_in_answers,
            failing["end_reason"] == "startup_failure",
        )
        clean = [
            run
            for run in spared(incident["cause"], failing["deployment"])
            # Only responses can show that a run's output was sound.
            if run is not failing
            and (never_started or (run["answers"] if in_answers else run["requests"] or run["access"]))
        ]
        if not clean:
            continue
        nearest = min(clean, key=lambda run: (run["server"] != failing["server"], abs(run["start"] - failing["start"])))
        for change in changed_settings(nearest, failing):
            yield {
                "incident_id": incident["incident_id"],
                "setting": change.name,
                "failing_value": change.after,
                "clean_value": change.before,
                "clean_server": nearest["server"],
                "clean_started_at": nearest["started_at"],
            }


def _was_spared(run: dict[str, Any], hits: list[tuple[int, int]]) -> bool:
    """Whether a run came up with known settings, and met none of these incidents."""
    until = run["end"] or 2**62
    is_comparable = run["args"] and run["is_start_seen"] and run["ready"]
    return bool(is_comparable and not any(start <= until and end >= run["start"] for start, end in hits))
