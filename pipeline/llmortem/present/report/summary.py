"""The report's sentences: its subtitle, what to change first, and each incident's facts."""

from dataclasses import dataclass

from llmortem.present.report.clock import Clock
from llmortem.present.report.grids import when
from llmortem.present.report.headline import headline, request_count
from llmortem.present.report.model import CauseTotal, Detail, Episode, Evidence, Problem, Report
from llmortem.text.words import count, duration, number, some

DEFINITIONS = (
    "Written by llmortem. A well-formed answer arrived whole, and was not empty, garbled, looping or cut off. "
    "Client errors count towards neither success rate. The error budget is the share of requests that the objective "
    "allows to fail. Downtime is time in which no replica of a deployment was serving. "
    "p95 and p99 are the times that 95% and 99% of requests stayed within. "
    "≈ marks an estimate, and a dash means no data."
)
_MOST_PRIORITIES = 3
_MOST_EVIDENCE = 5


@dataclass(frozen=True)
class Priority:
    total: CauseTotal
    harm: str


def subtitle(report: Report, clock: Clock) -> list[str]:
    parts = [f"{clock.period(report.since, report.until)} ({report.timezone})"]
    if len(report.deployments) == 1:
        (only,) = report.deployments
        parts.append(only.deployment + (f", {only.replicas} replicas" if (only.replicas or 0) > 1 else ""))
    elif report.deployments:
        parts.append(count(len(report.deployments), "deployment"))
    if requests := request_count(report):
        parts.append(count(requests, "request"))
    if errors := report.current.traffic.client_errors:
        parts[-1] += f", including {count(errors, 'client error')}"
    if report.week and report.previous is None:
        parts.append("no data for the week before")
    return parts


def priorities(report: Report) -> list[Priority]:
    ranked = [total for total in report.causes if total.trend != "gone"]
    ours = [total for total in ranked if total.spends_budget] or [total for total in ranked if total.incidents]
    return [Priority(total, _harm(total)) for total in ours[:_MOST_PRIORITIES]]


def all_clear(report: Report) -> str:
    traffic = report.current.traffic
    if traffic.failed_requests or traffic.http_failures or report.current.outage_s:
        return "No incident was found, and the data does not name a cause for the HTTP errors or downtime above."
    if headline(report)[0] != "good":
        return "No incident was found, so there is no cause to name. `llmortem explain TIME` looks into any moment."
    if traffic.success_rate is None:
        return "No incident was found, and this data shows nothing to change."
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
    harm += f" by {duration(worst.added_latency_s)} in all" if worst.added_latency_s and not worst.downtime_s else ""
    state = ["still open" * worst.is_open, worst.status or "", worst.owner or ""]
    return list(filter(None, [*facts, harm, *state]))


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
    parts.append(count(total.incidents, "incident") if total.incidents else "at a low, steady rate")
    if not total.spends_budget:
        parts.append("a client error")
    return ", ".join(parts)
