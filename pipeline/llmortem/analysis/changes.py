"""What changed? The settings that differ between a run that failed and the nearest one that did not."""

from collections.abc import Iterator
from typing import Any

from llmortem.analysis.settings_diff import changed_settings
from llmortem.catalog import CAUSES


def run_changes(incidents: list[dict[str, Any]], runs: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    by_start = {(run["server"], run["start"]): run for run in runs}
    for incident in incidents:
        failing = by_start.get((incident["place"], incident["run"]))
        if failing is None or not failing["args"] or not failing["is_start_seen"]:
            continue
        same = [other for other in incidents if other["cause"] == incident["cause"]]
        clean = [run for run in runs if _is_clean(run, failing, same)]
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


def _is_clean(run: dict[str, Any], failing: dict[str, Any], incidents: list[dict[str, Any]]) -> bool:
    is_comparable = (
        run["args"] and run["is_start_seen"] and run["ready"] and (run["deployment"] == failing["deployment"])
    )
    until = run["end"] or 2**62
    was_hit = any(i["place"] == run["server"] and i["start"] <= until and i["end"] >= run["start"] for i in incidents)
    # Only responses can show that a run's output was sound.
    shown = run["answers"] if CAUSES[incidents[0]["cause"]].shows_in_answers else run["requests"] or run["access"]
    return bool(
        is_comparable and not was_hit and run is not failing and (shown or failing["end_reason"] == "startup_failure")
    )
