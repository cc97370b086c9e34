"""The report's first sentence, and what a reader must know before trusting it."""

from statistics import median
from typing import Literal, NamedTuple

from llmortem.catalog import CAUSES
from llmortem.present.report.clock import Clock
from llmortem.present.report.model import DeploymentPeriod, Episode, Objective, Reliability, Report, RolloutSummary
from llmortem.present.report.period import Span
from llmortem.text.words import count, duration, percent, share, some, target, timing

Tone = Literal["good", "bad", "plain"]
_PARTLY_COVERED = 0.9
_FEWEST_TIMED = 100
"""Requests in a step, below which its slowest say little."""
_SPIKE = 2
"""How many times its usual value a step's latency must reach to be named."""
_RISE = 1.5
_MOST_LEAD_LINES = 3
_MEASURED = {"ttft_s": "first tokens", "latency_s": "answers"}


class Spike(NamedTuple):
    peak_s: float
    usual_s: float
    statistic: str


def is_missed(objective: Objective) -> bool:
    return (objective.budget_spent or 0) > 1


def is_met(objective: Objective) -> bool:
    """Where the bounds lie on both sides of the target, it is neither met nor missed."""
    if objective.achieved is None or is_missed(objective):
        return False
    return objective.achieved_low is None or objective.achieved_low >= objective.target


def achieved(objective: Objective) -> str:
    low, high = objective.achieved_low, objective.achieved_high
    if low is None or percent(low, 1) == percent(high, 1):
        return percent(objective.achieved)
    return f"{percent(low, 1)} to {percent(high, 1)}"


def episodes(report: Report) -> list[Episode]:
    return [episode for problem in report.problems for episode in problem.episodes]


def spike(report: Report, measure: Literal["ttft", "latency"] = "latency") -> Spike | None:
    """The slowest step, if it stands far above the usual one. A period's percentiles can hide it."""
    busy = [step for step in report.latency_steps if step.requests >= _FEWEST_TIMED]
    values, statistic = [times.p95_s for step in busy if (times := getattr(step, measure))], "p95"
    if not values and measure == "latency":
        values, statistic = [step.mean_latency_s for step in busy if step.mean_latency_s], "mean"
    if not values:
        return None
    peak_s, usual_s = max(values), median(values)
    return Spike(peak_s, usual_s, statistic) if peak_s >= _SPIKE * usual_s > 0 else None


def headline(report: Report) -> tuple[Tone, str]:
    """The worst thing that can be shown comes first. An objective that was met never hides a slow stretch."""
    if not (report.coverage.servers or report.causes):
        return "plain", "There is no data for this period, so nothing can be said about it."
    missed = [period for period in report.deployments if any(map(is_missed, period.current.objectives))]
    if len(report.deployments) > 1 and missed:
        names = some([period.deployment for period in missed], 4)
        return "bad", f"{len(missed)} of {len(report.deployments)} deployments missed an objective: {names}."
    if missed:
        return "bad", miss_in_words(missed[0].current)
    if silent := [period.deployment for period in report.deployments if period.silent_since]:
        return "bad", f"The data of {some(silent)} stops while the rest goes on, so a fault there would not show."
    success = (report.deployments[0].current if len(report.deployments) == 1 else report.current).objectives[0]
    judged = [period.current.traffic.success_rate is not None for period in report.deployments]
    goal = f"the {target(success.target)} objective"
    if len(judged) > 1:
        goal = "the objective in each deployment" + ("" if all(judged) else " whose answers were seen")
    rate = f"{percent(success.achieved)} of requests got a well-formed answer"
    met = "" if success.achieved is None else f" Still, {rate}."
    if slow_s := _slow_seconds(report):
        return "bad", f"Answers were slow for {duration(slow_s if slow_s < 600 else round(slow_s / 60) * 60)}.{met}"
    found = episodes(report)
    if worse := _worse_rollouts(report):
        return "bad", f"A rollout made {worse[-1].deployment} worse.{met}"
    if rise := _rise(report):
        return "plain", f"Found {count(len(found), 'incident') if found else 'no incident'}, but {rise}.{met}"
    if not found and (unsure := [fault.subject for fault in report.coverage.faults if fault.kind == "unexplained"]):
        return "plain", f"Found no incident, but {unsure[0]} has a start or a failure that nothing explains.{met}"
    if success.achieved is not None:
        return "good", f"Met {goal}{'' if found else ', with no incident'}: {rate}."
    if found:
        is_ours = any(not CAUSES[episode.cause].is_callers_fault for episode in found)
        return "bad" if is_ours else "plain", f"Found {count(len(found), 'incident')}."
    if latency := report.current.latency:
        about = "about " * (latency.source == "histograms")
        half, nearly_all = about + timing(latency.p50_s), about + timing(latency.p99_s)
        return "good", f"Found no incident. Half of all answers came within {half}, and 99% within {nearly_all}."
    if mean_s := report.current.mean_latency_s:
        return "good", f"Found no incident. An answer took about {timing(mean_s)} on average."
    return "plain", "Found no incident."


def miss_in_words(reliability: Reliability) -> str:
    success, *times = reliability.objectives
    goal = f"the {target(success.target)} objective"
    rate = f"{percent(success.achieved)} of requests got a well-formed answer"
    if success.achieved is not None and success.achieved < success.target:
        return f"Missed {goal}: {rate}."
    if is_missed(success):
        how = "on errors and downtime alone" if success.achieved is None else f"through downtime, although {rate}"
        return f"Missed {goal} {how}."
    late = next(filter(is_missed, times))
    within = f"{achieved(late)} of {_MEASURED[late.name]} came within {late.limit_s:g} s"
    return f"Missed the {target(late.target)} latency objective: {within}." + f" Still, {rate}." * (
        success.achieved is not None
    )


def _worse_rollouts(report: Report) -> list[RolloutSummary]:
    return [rollout for rollout in report.rollouts if rollout.verdict == "worse"]


def _rise(report: Report) -> str | None:
    """A clause on latency that stands far above the period before, or above the rest of this one."""
    now_s, before_s = report.current.mean_latency_s, report.previous.mean_latency_s if report.previous else None
    is_busy = sum(step.requests for step in report.latency_steps) >= _FEWEST_TIMED
    if is_busy and now_s and before_s and now_s >= _RISE * before_s:
        return f"mean latency rose to {timing(now_s)}, from {timing(before_s)} {earlier_period(report)}"
    if peak := spike(report):
        return f"{peak.statistic} latency peaked at {timing(peak.peak_s)}, from a usual {timing(peak.usual_s)}"
    return None


def earlier_period(report: Report) -> str:
    return "the week before" if report.week else "the period before"


def lead_lines(report: Report, clock: Clock) -> list[str]:
    """Under the headline: what spent each missed budget, and what is still open. With neither, the worst event."""
    lines = []
    for period in report.deployments[:_MOST_LEAD_LINES]:
        if any(map(is_missed, period.current.objectives)):
            own = f"{period.deployment}: {miss_in_words(period.current)} " * (len(report.deployments) > 1)
            lines.append((own + _spent_by(report, period)).strip())
    for episode in [episode for episode in episodes(report) if episode.is_open and episode.is_dated][:_MOST_LEAD_LINES]:
        marks = "".join(f", {mark}" for mark in (episode.status, episode.owner) if mark)
        lines.append(
            f"Still open on {episode.deployment} since {clock.moment(episode.started_at)}{marks}. {episode.summary}"
        )
    return list(filter(None, lines)) or list(filter(None, [_worst_event(report, clock)]))


def _spent_by(report: Report, period: DeploymentPeriod) -> str:
    if not is_missed(period.current.objectives[0]):
        slow = [one for one in episodes(report) if one.deployment == period.deployment and one.slowed_requests]
        return max(slow, key=lambda one: one.slowed_requests or 0).summary if slow else "No incident explains that."
    parts = []
    for spent in period.spent_by[:_MOST_LEAD_LINES]:
        harm = [f"{spent.failed_requests:,} failed"] * bool(spent.failed_requests)
        harm += [f"down {duration(spent.downtime_s)}"] * bool(spent.downtime_s)
        parts.append(f"{spent.cause} ({', '.join(harm)})")
    return f"The budget went to {'; '.join(parts)}." if parts else "The data names no cause for that."


def request_count(report: Report) -> int:
    return sum(period.requests for period in report.deployments)


def _worst_event(report: Report, clock: Clock) -> str:
    """On the worst incident or else the last rollout that did harm."""
    if not report.problems:
        worse = _worse_rollouts(report)
        return f"{clock.moment(worse[-1].started_at)}. {worse[-1].summary}" if worse else ""
    worst, found = report.problems[0].episodes[0], len(episodes(report))
    when = clock.stretch(worst.started_at, worst.ended_at) if worst.is_dated else "Time unknown"
    return f"{f'The worst of {found:,} incidents: ' * (found > 1)}{when}. {worst.summary}"


def _slow_seconds(report: Report) -> float:
    """The time in which any server was slowed, counted once."""
    counted: list[Span] = []
    for episode in episodes(report):
        cause = CAUSES[episode.cause]
        if cause.slows_requests and not cause.takes_server_down:
            counted += (
                Span(episode.started_at, episode.ended_at).within(Span(report.since, report.until)).without(counted)
            )
    return sum(span.seconds for span in counted)


def caveats(report: Report, clock: Clock) -> list[str]:
    traffic, coverage, found = report.current.traffic, report.coverage, []
    if coverage.first_at and coverage.last_at:
        covered = max(server.covered_ratio for server in coverage.servers)
        extent = (coverage.last_at - coverage.first_at) / (report.until - report.since)
        if extent < _PARTLY_COVERED:
            found.append(f"The data covers only {clock.stretch(coverage.first_at, coverage.last_at)}.")
        elif covered < _PARTLY_COVERED and any(server.gaps for server in coverage.servers):
            found.append(f"The data has gaps: no server is covered for more than {share(covered)} of the time.")
    covered_s = report.previous_covered_s if report.previous else None
    if covered_s and covered_s < _PARTLY_COVERED * (report.since - report.previous_since).total_seconds():
        found.append(f"{earlier_period(report).capitalize()} has only {duration(covered_s)} of data.")
    requests = request_count(report)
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


def missing_data(report: Report) -> str:
    """What other sources would add. This is the one place that says so."""
    now, missing = report.current, []
    if now.traffic.success_rate is None:
        missing.append(
            "This data holds no answers, so an empty, garbled or looping one would not show. To see those, put "
            "`llmortem record` in front of a replica, or add your gateway's log."
        )
    if now.latency is None and now.mean_latency_s:
        objectives = ", and judge the latency objective" * (len(now.objectives) > 1)
        missing.append(f"Scrapes of /metrics would give latency percentiles{objectives}.")
    if not report.stops and not any("logs" in server.kinds for server in report.coverage.servers):
        missing.append("The servers' logs would show crashes and downtime.")
    return " ".join(missing)
