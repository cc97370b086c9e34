"""The report's sentences: the verdict, the headline figures, what to change first, and each incident's facts."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal

from llmortem.report.clock import Clock
from llmortem.report.grids import when
from llmortem.report.model import CauseTotal, Detail, Episode, Evidence, Objective, Problem, Report
from llmortem.words import count, duration, number, percent, points, share, some, target

Tone = Literal["good", "bad", "plain"]
DEFINITIONS = (
    "Written by llmortem. A well-formed answer arrived whole, and was not empty, garbled, looping or cut off. "
    "Client errors count towards neither success rate. The error budget is the share of requests that the objective "
    "allows to fail. Downtime is time in which no replica of a deployment was serving. A dash means no data."
)
_FAILURES = ("crash", "startup_failure")
_STOP_KINDS = dict.fromkeys(_FAILURES, "server failure") | {"shutdown": "orderly stop"}
_MOST_PRIORITIES = 3
_MOST_EVIDENCE = 5
_PARTLY_COVERED = 0.9
_TIME_OBJECTIVES = {"ttft_s": "First token", "latency_s": "Whole answer"}


@dataclass(frozen=True)
class Tile:
    label: str
    value: str
    notes: list[str]
    tone: Tone = "plain"


@dataclass(frozen=True)
class Priority:
    total: CauseTotal
    harm: str


def _earlier_name(report: Report) -> str:
    return "the week before" if report.week else "the period before"


def subtitle(report: Report, clock: Clock) -> list[str]:
    parts = [f"{clock.period(report.since, report.until)} ({report.timezone})"]
    # In a fleet, a deployment's own name stands for the requests whose replica is unknown.
    fleets = {service.deployment for service in report.services if service.server not in (None, service.deployment)}
    if replicas := [server.server for server in report.coverage.servers if server.server not in fleets]:
        parts.append(replicas[0] if len(replicas) == 1 else count(len(replicas), "server"))
    if traffic := report.current.traffic.requests:
        parts.append(count(traffic, "request"))
    if errors := report.current.traffic.client_errors:
        parts[-1] += f", including {count(errors, 'client error')}"
    if report.week and report.previous is None:
        parts.append("no data for the week before")
    return parts


def verdict(report: Report) -> tuple[Tone, str]:
    if not (report.coverage.servers or report.causes):
        return "plain", "There is no data for this period, so nothing can be said about it."
    success, *times = report.current.objectives
    goal = f"the {target(success.target)} objective"
    if success.achieved is None:
        if _is_missed(success):
            return "bad", f"Missed {goal} on errors and downtime alone. Malformed answers would not show in this data."
        incidents = sum(len(problem.episodes) for problem in report.problems)
        found = f"Found {count(incidents, 'incident')}." if incidents else "Found no incident."
        return "plain", f"{found} The success rate is not measurable without response traces."
    rate = f"{percent(success.achieved)} of requests got a well-formed answer"
    if success.achieved < success.target:
        return "bad", f"Missed {goal}: {rate}."
    if _is_missed(success):
        return "bad", f"Missed {goal} through downtime, although {rate}."
    if any(map(_is_missed, times)):
        return "bad", f"Met {goal} ({rate}), but answers were too slow."
    return "good", f"Met {goal}{'' if report.problems else ', with no incident'}: {rate}."


def caveats(report: Report, clock: Clock) -> list[str]:
    """What a reader must know before trusting the verdict."""
    traffic, coverage, found = report.current.traffic, report.coverage, []
    if coverage.first_at and coverage.last_at:
        covered = max(server.covered_ratio for server in coverage.servers)
        extent = (coverage.last_at - coverage.first_at) / (report.until - report.since)
        if extent < _PARTLY_COVERED:
            found.append(f"The data covers only {clock.stretch(coverage.first_at, coverage.last_at)}.")
        elif covered < _PARTLY_COVERED and any(server.gaps for server in coverage.servers):
            found.append(f"The data has gaps: no server is covered for more than {share(covered)} of the time.")
    requests = max(traffic.requests, coverage.logged_requests or 0)
    if traffic.judged_requests and traffic.judged_requests + traffic.client_errors < requests * _PARTLY_COVERED:
        found.append(
            f"The success rate rests on {traffic.judged_requests:,} of {requests:,} requests; the rest are untraced."
        )
    if report.excluded:
        left_out = count(sum(item.requests for item in report.excluded), "request")
        incidents = count(sum(item.incidents for item in report.excluded), "incident")
        found.append(f"The operator's notes leave out {left_out} and {incidents}.")
    if coverage.faults:
        found.append(f"The data has {count(len(coverage.faults), 'quality warning')}, listed at the end.")
    return found


def tiles(report: Report) -> list[Tile]:
    now, before = report.current, report.previous
    traffic, (success, *times) = now.traffic, now.objectives

    def change(rate: float | None, earlier: float | None) -> list[str]:
        if rate is None or earlier is None:
            return []
        return [f"{points(rate, earlier)} points from {percent(earlier)} {_earlier_name(report)}"]

    if traffic.success_rate is None:
        answers = Tile("Well-formed answers", "not measurable", ["No response traces"])
    else:
        notes = [f"{traffic.failed_requests:,} of {traffic.judged_requests:,} failed"]
        notes += change(traffic.success_rate, before.traffic.success_rate if before else None)
        tone: Tone = "bad" if traffic.success_rate < success.target else "good"
        answers = Tile("Well-formed answers", percent(traffic.success_rate), notes, tone)

    if traffic.http_success_rate is None:
        http = Tile("HTTP success", "not measurable", ["No client traces or access logs"])
    else:
        notes = [f"{traffic.http_failures:,} of {traffic.http_requests:,} got an error or no reply"]
        if traffic.hidden_failures:
            notes = [f"Hides {count(traffic.hidden_failures, 'failure')} that had HTTP\u00a0200"]
        notes += change(traffic.http_success_rate, before.traffic.http_success_rate if before else None)
        http = Tile("HTTP success", percent(traffic.http_success_rate), notes)

    notes = [f"Objective: {target(success.target)}"]
    if (success.budget_spent or 0) >= 10:
        notes = [f"A multiple of what the {target(success.target)} objective allows"]
    if now.missed_requests:
        notes.append(f"Includes about {count(now.missed_requests, 'request')} missed in downtime")
    if before and (earlier := before.objectives[0]).budget_spent is not None:
        notes.append(f"{_spent(earlier)} {_earlier_name(report)}")
    budget = Tile("Error budget spent", _spent(success), notes, _tone(success))

    stops = [stop for stop in report.stops if stop.stopped_at >= report.since]
    kinds = Counter(_STOP_KINDS.get(stop.reason, "unexplained stop") for stop in stops)
    notes = [", ".join(count(stopped, kind) for kind, stopped in kinds.most_common()) or "No server stopped"]
    if stops and not now.outage_s and any(stop.downtime_s for stop in stops):
        notes.append("Another replica was always up")
    if before:
        notes.append(f"{duration(before.outage_s) if before.outage_s else 'None'} {_earlier_name(report)}")
    downtime = Tile("Downtime", duration(now.outage_s) if now.outage_s else "none", notes)
    servers = Counter(service.deployment for service in report.services if service.server)
    if any(s.reason in _FAILURES and not s.back_at and servers[s.deployment] <= 1 for s in stops):
        value = f"over {duration(now.outage_s)}" if now.outage_s else "unknown"
        downtime = Tile("Downtime", value, [notes[0], "Still down when the data ends"], "bad")
    if not report.stops and not any("logs" in server.kinds for server in report.coverage.servers):
        downtime = Tile("Downtime", "not measurable", ["No server logs"])

    result = [answers, http, budget, downtime]
    for index, objective in enumerate(times, 1):
        label = f"{_TIME_OBJECTIVES[objective.name]} within {objective.limit_s:g}\u00a0s"
        notes = [f"Objective: {target(objective.target)}"]
        if objective.achieved is not None:
            notes[0] += f"; budget spent: {_spent(objective)}"
        notes += change(objective.achieved, before.objectives[index].achieved if before else None)
        value = "not measurable" if objective.achieved is None else percent(objective.achieved)
        result.append(Tile(label, value, notes, _tone(objective)))
    return result


def priorities(report: Report) -> list[Priority]:
    ranked = [total for total in report.causes if total.trend != "gone"]
    ours = [total for total in ranked if total.spends_budget] or [total for total in ranked if total.incidents]
    return [Priority(total, _harm(total)) for total in ours[:_MOST_PRIORITIES]]


def all_clear(report: Report) -> str:
    traffic = report.current.traffic
    if traffic.failed_requests or traffic.http_failures or report.current.outage_s:
        return "No incident was found, and the data does not name a cause for the HTTP errors or downtime above."
    if traffic.success_rate is None:
        return "No incident was found. Malformed answers would not show in this data: add response traces to see them."
    return "Nothing needs changing: no incident was found, and no request failed on the server's side."


def certainty(episode: Episode) -> str:
    return episode.confidence if episode.cause == episode.diagnosed_cause else "corrected"


def episode_facts(problem: Problem, clock: Clock) -> list[str]:
    worst, episodes = problem.episodes[0], len(problem.episodes)
    facts = [when(worst, clock), some(worst.servers), problem.cause]
    if (worst.replicas or 0) > 1 and worst.servers != [worst.deployment]:
        facts[1] += f" ({len(worst.servers)} of {worst.replicas} replicas)"
    if (worst.occurrences or 0) > 1:
        facts[0] += f", {worst.occurrences:,} times"
    if episodes > 1:
        facts[0] = f"The worst of {episodes:,} incidents: {facts[0]}"
    harm = ", ".join(_harm_words(worst.failed_requests, worst.slowed_requests, worst.downtime_s))
    return [*facts, harm] if harm else facts


def key_evidence(detail: Detail) -> list[Evidence]:
    """The first few facts, and every one that speaks against the cause."""
    return [fact for rank, fact in enumerate(detail.evidence) if rank < _MOST_EVIDENCE or fact.role == "against"]


def _harm_words(failed: int | None, slowed: int | None, downtime_s: float) -> list[str]:
    parts = [f"{count(failed, 'request')} failed"] if failed else []
    if slowed:
        parts.append(f"{number(slowed)} slowed" if failed else f"{count(slowed, 'request')} slowed")
    if downtime_s:
        parts.append(f"server down {duration(downtime_s)}")
    return parts


def _harm(total: CauseTotal) -> str:
    parts = _harm_words(total.failed_requests, total.slowed_requests, total.downtime_s)
    parts.append(count(total.incidents, "incident") if total.incidents else "a steady trickle")
    if not total.spends_budget:
        parts.append("a client error")
    return ", ".join(parts)


def _is_missed(objective: Objective) -> bool:
    return (objective.budget_spent or 0) > 1


def _tone(objective: Objective) -> Tone:
    return "bad" if _is_missed(objective) else "plain" if objective.achieved is None else "good"


def _spent(objective: Objective) -> str:
    spent = objective.budget_spent
    if spent is None or (objective.is_lower_bound and not spent):
        return "not measurable"
    shown = f"{spent:,.0f}×" if spent >= 10 else percent(spent, 0)
    return f"at least {shown}" if objective.is_lower_bound else shown
