"""The report's headline figures. What cannot be measured gets no tile."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Literal

from llmortem.present.report.headline import Tone, achieved, earlier_period, is_met, is_missed, spike
from llmortem.present.report.model import Objective, Percentiles, Report
from llmortem.text.words import count, duration, percent, points, target, timing

_FAILURES = ("crash", "startup_failure")
_STOP_KINDS = dict.fromkeys(_FAILURES, "server failure") | {"shutdown": "orderly stop"}
_MEASURES = {"latency": "Whole answer", "ttft": "First token"}
_MEDIANS = {"latency": "Median latency", "ttft": "Median first token"}


@dataclass(frozen=True)
class Tile:
    label: str
    value: str
    notes: list[str]
    tone: Tone = "plain"


def tiles(report: Report) -> list[Tile]:
    """None for several deployments, whose blend would hide the worst. They get a table."""
    if len(report.deployments) > 1:
        return []
    report = replace(report, current=report.deployments[0].current) if report.deployments else report
    found = [
        _well_formed(report),
        _latency(report, "latency") or _mean_latency(report),
        _latency(report, "ttft") or _token_time(report),
        _http(report),
        _budget(report),
        _downtime(report),
    ]
    return [tile for tile in found if tile]


def _rate_change(report: Report, rate: float | None, earlier: float | None) -> list[str]:
    if rate is None or earlier is None:
        return []
    if round(rate, 4) == round(earlier, 4):
        return [f"The same as {earlier_period(report)}"]
    return [f"{points(rate, earlier)} points from {percent(earlier)} {earlier_period(report)}"]


def _tone(objective: Objective) -> Tone:
    return "bad" if is_missed(objective) else "good" if is_met(objective) else "plain"


def _well_formed(report: Report) -> Tile | None:
    traffic, before = report.current.traffic, report.previous
    if traffic.success_rate is None:
        return None
    notes = [f"{traffic.failed_requests:,} of {traffic.judged_requests:,} failed"]
    notes += _rate_change(report, traffic.success_rate, before.traffic.success_rate if before else None)
    tone: Tone = "bad" if traffic.success_rate < report.current.objectives[0].target else "good"
    return Tile("Well-formed answers", percent(traffic.success_rate), notes, tone)


def _latency(report: Report, measure: Literal["latency", "ttft"]) -> Tile | None:
    """The median or, where there is an objective, the share of requests that met it."""
    times: Percentiles | None = getattr(report.current, measure)
    if times is None:
        return None
    tail = f"p95\u00a0{timing(times.p95_s)}, p99\u00a0{timing(times.p99_s)}"
    peak = _peak(report, measure)
    objective = next((item for item in report.current.objectives if item.name == f"{measure}_s"), None)
    if objective is None or objective.achieved is None:
        earlier: Percentiles | None = getattr(report.previous, measure, None)
        notes = (
            [f"Median {timing(earlier.p50_s)}, p95\u00a0{timing(earlier.p95_s)} {earlier_period(report)}"]
            if earlier
            else []
        )
        value = "≈ " * (times.source == "histograms") + timing(times.p50_s)
        return Tile(_MEDIANS[measure], value, [tail, *peak, *notes])
    notes = [f"Objective: {target(objective.target)}"]
    if not is_met(objective) and not is_missed(objective):
        notes[0] += ", which the histogram's buckets are too wide to judge"
    notes += [f"Median {timing(times.p50_s)}, {tail}", *peak]
    before = (
        next((item for item in report.previous.objectives if item.name == objective.name), None)
        if report.previous
        else None
    )
    if before and before.achieved_low != before.achieved_high:
        notes.append(f"{achieved(before)} {earlier_period(report)}")
    elif before:
        notes += _rate_change(report, objective.achieved, before.achieved)
    return Tile(
        f"{_MEASURES[measure]} within {objective.limit_s:g}\u00a0s", achieved(objective), notes, _tone(objective)
    )


def _peak(report: Report, measure: Literal["latency", "ttft"]) -> list[str]:
    if not (peak := spike(report, measure)):
        return []
    return [f"The {peak.statistic} peaked at {timing(peak.peak_s)}"]


def _mean_latency(report: Report) -> Tile | None:
    if not (mean_s := report.current.mean_latency_s):
        return None
    notes = ["Estimated from the load", *_peak(report, "latency")]
    if report.previous and (earlier_s := report.previous.mean_latency_s):
        notes.append(f"{timing(earlier_s)} {earlier_period(report)}")
    return Tile("Mean latency", f"≈ {timing(mean_s)}", notes)


def _token_time(report: Report) -> Tile | None:
    if not (token_s := report.current.time_per_token_s):
        return None
    notes = [f"{1 / token_s:,.0f} tokens/s for each request"]
    if report.previous and (earlier_s := report.previous.time_per_token_s):
        notes.append(f"{timing(earlier_s)} {earlier_period(report)}")
    return Tile("Time per token", f"≈ {timing(token_s)}", notes)


def _http(report: Report) -> Tile | None:
    traffic, before = report.current.traffic, report.previous
    if traffic.http_success_rate is None:
        return None
    notes = [f"{traffic.http_failures:,} of {traffic.http_requests:,} got an error or no reply"]
    if traffic.hidden_failures:
        notes = [f"Hides {count(traffic.hidden_failures, 'failure')} that had HTTP\u00a0200"]
    notes += _rate_change(report, traffic.http_success_rate, before.traffic.http_success_rate if before else None)
    return Tile("HTTP success", percent(traffic.http_success_rate), notes)


def _budget(report: Report) -> Tile | None:
    now, success = report.current, report.current.objectives[0]
    if not (spent := spent_in_words(success)):
        return None
    notes = [f"Objective: {target(success.target)}"]
    if (success.budget_spent or 0) >= 10:
        notes = [f"A multiple of what the {target(success.target)} objective allows"]
    if now.missed_requests:
        notes.append(f"Includes about {count(now.missed_requests, 'request')} missed in downtime")
    if report.previous and (earlier := spent_in_words(report.previous.objectives[0])):
        notes.append(f"{earlier.capitalize()} {earlier_period(report)}")
    return Tile("Error budget spent", spent, notes, _tone(success))


def spent_in_words(objective: Objective) -> str | None:
    """A floor of nothing says nothing."""
    spent = objective.budget_spent
    if spent is None or (objective.is_lower_bound and not spent):
        return None
    shown = f"{spent:,.0f}×" if spent >= 10 else percent(spent, 0)
    return f"at least {shown}" if objective.is_lower_bound else shown


def _downtime(report: Report) -> Tile | None:
    if not report.stops and not any("logs" in server.kinds for server in report.coverage.servers):
        return None
    outage_s, before = report.current.outage_s, report.previous
    stops = [stop for stop in report.stops if stop.stopped_at >= report.since]
    kinds = Counter(_STOP_KINDS.get(stop.reason, "unexplained stop") for stop in stops)
    notes = [", ".join(count(stopped, kind) for kind, stopped in kinds.most_common()) or "No server stopped"]
    servers = Counter(service.deployment for service in report.services if service.server)
    if any(stop.reason in _FAILURES and not stop.back_at and servers[stop.deployment] <= 1 for stop in stops):
        value = f"over {duration(outage_s)}" if outage_s >= 1 else "unknown"
        return Tile("Downtime", value, [*notes, "Still down when the data ends"], "bad")
    if not outage_s and any(stop.downtime_s for stop in stops):
        notes.append("Another replica was always up")
    if before:
        notes.append(f"{duration(before.outage_s) if before.outage_s else 'None'} {earlier_period(report)}")
    return Tile("Downtime", duration(outage_s) if outage_s else "none", notes)
