"""Whether a health probe stopped a server that was starting or busy, and the values that would leave it alone."""

import json
import math
from typing import TypedDict

from llmortem.catalog.model import Confidence
from llmortem.incidents.history import NEAR_US, Conclusion, History, last_of
from llmortem.incidents.rows import RunRow, StartSign
from llmortem.incidents.spans import SECOND
from llmortem.text.words import count

_SHORTEST_ALLOWANCE_S, _STARTUP_PERIOD_S = 1800, 10
_PATIENT_TIMEOUT_S, _PATIENT_FAILURES = 30, 6
# The kubelet waits 30 s between SIGTERM and SIGKILL, and a probe may be a period late.
_GRACE_S = 45


class ProbeFigures(TypedDict, total=False):
    """Parameters for advice. The first four are missing unless a pod or a manifest was read."""

    probe: str
    present: str
    present_period_s: int
    allowed_s: int
    new_timeout_s: int
    new_failures: int
    minutes: int
    period_s: int
    threshold: int


def probe_kill(server: History, signs: list[StartSign]) -> Conclusion | None:
    kill, exit_ = last_of(signs, "probe_killed"), last_of(signs, "container_exit") or last_of(signs, "clean_exit")
    fatal_probes = (kill["probe"],) if kill else ("liveness", "startup")
    failure = last_of([sign for sign in signs if sign.get("probe") in fatal_probes], "probe_failed")
    if (first := kill or failure) is None:
        return None
    run, probe, answer = server.run_at(exit_ or first), first["probe"], failure.get("answer") if failure else None
    figures = probe_figures(server.runs, run, probe)
    lived_s, allowed_s = exit_.get("lived_s") if exit_ else None, figures.get("allowed_s")
    # The first failure may come at once, a period before the allowance would have it.
    died_at_limit = bool(lived_s and allowed_s and -figures["present_period_s"] - 1 <= lived_s - allowed_s <= _GRACE_S)
    # The kubelet's own word for it may have expired. An engine that gets SIGTERM exits with any code.
    was_killed = kill or (exit_ and (exit_["code"] in (137, 143) or died_at_limit))
    # A startup probe fails during every healthy start, so a failure counts alone only if it is all that was given.
    is_alone = not server.runs and not exit_ and not last_of(signs, "running")
    if not (was_killed or is_alone) or server.has_failed(run, signs[0]["start"], signs[-1]["start"]):
        return None
    was_starting = run is not None and server.unfinished(run)
    had_served = run is not None and run["ready"] is not None and run["ready"] < first["start"]
    confidence: Confidence = "likely"
    if answer and answer.startswith("4"):
        rule, how = "wrong_request", f"because it answered the probe with HTTP {answer}"
    elif was_starting or probe == "startup" or died_at_limit or (answer == "refused" and not had_served):
        rule, how = "starting", server.doing_in(run)
        confidence = "confirmed" if kill and (was_starting or (died_at_limit and answer == "refused")) else "likely"
    elif answer == "timeout":
        rule, how = "slow_answer", "because it answered the probe too late"
    else:
        rule, how, confidence = "unhealthy", "for a reason that only its own log can show", "suspected"
    times = max(sum(sign["symptom"] == "probe_killed" for sign in signs), (kill.get("times") if kill else None) or 1)
    how_often = "" if kill is None else " once" if times == 1 else f" {times} times"
    statement = f"The {probe} probe stopped the container{how_often}, {how}."
    if not was_killed:
        statement = f"The {probe} probe is failing. Nothing here shows whether it has stopped the container yet."
        confidence = "suspected"
    if rule == "starting" and "allowed_s" in figures:
        statement += f" It allows {figures['allowed_s']:,} s for a start."
    quotes = [sign for sign in (kill, failure, exit_) if sign]
    start, end = min(sign["start"] for sign in quotes), max(sign["start"] for sign in quotes)
    if not first["is_dated"] and run:
        start = end = run["end"] or run["last_seen"]
    parameters = {**figures, "probe": probe, "answer": answer}
    return Conclusion("stopped_by_probe", rule, confidence, statement, start, end, run, quotes, parameters)


def systemd_timeout(server: History, signs: list[StartSign]) -> Conclusion | None:
    run = server.run_at(signs[-1])
    if run is None or not server.unfinished(run):
        return None
    start, end = signs[0]["start"], signs[-1]["start"]
    statement = f"systemd's start timeout stopped the server {server.doing_in(run)}."
    return Conclusion("stopped_by_probe", "systemd", "likely", statement, start, end, run, signs[-1:])


def busy_health_checks(server: History, signs: list[StartSign]) -> Conclusion:
    start, end, run = signs[0]["start"], signs[-1]["start"], server.run_at(signs[0])
    was_stopped = run is not None and run["end_reason"] == "shutdown" and 0 <= (run["end"] or 0) - end <= NEAR_US
    statement = (
        f"{count(len(signs), 'health check')} failed while the scheduler was working through prefills, which return "
        f"nothing until they end. {'The server was then told to stop.' if was_stopped else 'No stop followed yet.'}"
    )
    end = (run["end"] or end) if run and was_stopped else end
    limit_s = signs[0].get("limit_s") or 20
    parameters = {**probe_figures(server.runs, run, "liveness"), "limit_s": limit_s, "new_limit_s": 6 * limit_s}
    confidence: Confidence = "likely" if was_stopped else "suspected"
    return Conclusion("stopped_by_probe", "long_prefill", confidence, statement, start, end, run, signs[:1], parameters)


def silent_health_checks(server: History, signs: list[StartSign]) -> Conclusion | None:
    """Here the probe was right: nothing came back, and no prefill accounts for that."""
    start, end, run = signs[0]["start"], signs[-1]["start"], server.run_at(signs[0])
    if run is None or run["end"] is None or run["end_reason"] != "shutdown" or not 0 <= run["end"] - end <= NEAR_US:
        return None
    if (run["ready"] is None and run["is_start_seen"]) or server.has_failed(run, start, end):
        return None
    statement = f"{count(len(signs), 'health check')} got no output from the engine, and the server was then stopped."
    return Conclusion("frozen", "health_check", "likely", statement, start, run["end"], run, signs[:1])


def probe_figures(runs: list[RunRow], run: RunRow | None, probe: str, lived_s: int = 0) -> ProbeFigures:
    args = json.loads((run["args"] if run else None) or "{}")
    # Until a startup probe succeeds, the liveness probe does not run.
    probe = probe if f"{probe}_probe" in args else "startup"
    values = args.get(f"{probe}_probe")
    figures: ProbeFigures = {"new_timeout_s": _PATIENT_TIMEOUT_S, "new_failures": _PATIENT_FAILURES}
    if isinstance(values, dict):
        figures |= {
            "probe": probe,
            "present": ", ".join(f"{name}: {value}" for name, value in values.items()),
            "present_period_s": values["periodSeconds"],
            "allowed_s": values["initialDelaySeconds"] + values["periodSeconds"] * values["failureThreshold"],
            "new_timeout_s": max(_PATIENT_TIMEOUT_S, 2 * values["timeoutSeconds"]),
            "new_failures": max(_PATIENT_FAILURES, 2 * values["failureThreshold"]),
        }
    starts_s = [
        (other["ready"] - other["start"]) / SECOND for other in runs if other["is_start_seen"] and other["ready"]
    ]
    needed_s = max(_SHORTEST_ALLOWANCE_S, 3 * figures.get("allowed_s", lived_s), 2 * max(starts_s, default=0))
    minutes = math.ceil(needed_s / 60)
    return figures | {"minutes": minutes, "period_s": _STARTUP_PERIOD_S, "threshold": minutes * 60 // _STARTUP_PERIOD_S}
