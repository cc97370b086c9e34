"""What went wrong: incidents merged into episodes, and causes ranked by their harm."""

from collections import Counter, defaultdict
from datetime import timedelta

from llmortem.catalog import CAUSES
from llmortem.incidents.fixes import Fix
from llmortem.lake.noted_views import excluded_because
from llmortem.present.report.model import Background, BudgetShare, CauseTotal, Episode, Excluded, Stop, Trend
from llmortem.present.report.period import Span
from llmortem.present.report.scope import Row, Scope
from llmortem.present.report.traffic import Tally
from llmortem.present.views.groups import IncidentGroup, known_sum, merge_replicas, worst_first
from llmortem.present.views.harm import harm
from llmortem.present.views.life import fix_in_words

# A dying server goes on logging for a while after the last sign of the cause.
_STOP_SLACK = timedelta(minutes=2)


class Failures:
    """One period's failed requests and incidents, with the notes applied."""

    def __init__(self, scope: Scope, span: Span, stops: list[Stop]) -> None:
        self._scope, self._span = scope, span
        self._all = scope.rows("failures")
        self._is_current = span == scope.period.span
        self._kept = [row for row in self._all if row["is_current"] == self._is_current and not row["exclusion"]]
        self._excluded_incidents: dict[str, set[str]] = defaultdict(set)
        self._untraced: Counter[str] = Counter()
        """For each cause, the failures that incidents count and no row of `requests` shows."""
        fixes = {row["incident_id"]: Fix(**row) for row in scope.rows("fixes")}
        groups = worst_first(merge_replicas(self._incidents(stops), scope.notes))
        self.episodes = [_episode(group, fixes.get(group.lead["group_id"]), scope.period.zone.key) for group in groups]

    @property
    def causes(self) -> set[str]:
        return {row["cause"] for row in self._kept} | {episode.cause for episode in self.episodes}

    def failed(self, cause: str) -> int | None:
        traced = [row["requests"] for row in self._kept if row["cause"] == cause]
        untraced = [self._untraced[cause]] if cause in self._untraced else []
        return known_sum(traced + untraced) if cause in self.causes else 0

    def spending(self, deployment: str) -> list[BudgetShare]:
        """The causes that spent a deployment's error budget, the largest first."""
        failed: Counter[str] = Counter()
        for row in self._kept:
            if row["deployment"] == deployment and not row["is_callers_fault"]:
                failed[row["cause"]] += row["requests"]
        own = [one for one in self.episodes if one.deployment == deployment and not CAUSES[one.cause].is_callers_fault]
        shares = []
        for cause in {*failed, *(one.cause for one in own)}:
            episodes = [one for one in own if one.cause == cause]
            requests = failed[cause] or sum(one.failed_requests or 0 for one in episodes)
            shares.append(BudgetShare(cause, CAUSES[cause].title, requests, sum(one.downtime_s for one in episodes)))
        spent = (share for share in shares if share.failed_requests or share.downtime_s)
        return sorted(spent, key=lambda share: (-share.failed_requests, -share.downtime_s, share.cause))

    def background(self) -> Counter[tuple[str, str]]:
        counts: Counter[tuple[str, str]] = Counter()
        for row in self._kept:
            if row["incident_id"] is None:
                counts[row["deployment"], row["cause"]] += row["requests"]
        return counts

    def total(self, cause: str, previous: "Failures | None") -> CauseTotal:
        episodes = [episode for episode in self.episodes if episode.cause == cause]
        trend: Trend | None = None
        if previous:
            trend = "gone" if cause not in self.causes else "recurring" if cause in previous.causes else "new"
        return CauseTotal(
            cause=cause,
            title=CAUSES[cause].title,
            spends_budget=not CAUSES[cause].is_callers_fault
            or any(not row["is_callers_fault"] for row in self._kept if row["cause"] == cause),
            incidents=len(episodes),
            failed_requests=self.failed(cause),
            background_requests=sum(count for (_, other), count in self.background().items() if other == cause),
            slowed_requests=known_sum(episode.slowed_requests for episode in episodes),
            tokens_lost=known_sum(row["tokens"] for row in self._kept if row["cause"] == cause),
            downtime_s=sum(episode.downtime_s for episode in episodes),
            previous_failed_requests=previous.failed(cause) if previous else None,
            trend=trend,
            fix=_still_to_do(episodes) if episodes else CAUSES[cause].fix,
        )

    def excluded(self) -> list[Excluded]:
        requests = {row["exclusion"]: row["requests"] for row in self._scope.rows("excluded")}
        reasons = sorted(requests.keys() | self._excluded_incidents.keys())
        return [Excluded(reason, requests.get(reason, 0), len(self._excluded_incidents[reason])) for reason in reasons]

    def _incidents(self, stops: list[Stop]) -> list[Row]:
        by_incident = defaultdict(list)
        for row in self._all:
            by_incident[row["incident_id"]].append(row)
        kept, unclaimed = [], list(stops)
        for incident in self._scope.incidents:
            rows = by_incident[incident["incident_id"]]
            in_period = [row for row in rows if row["is_current"] == self._is_current]
            if not in_period and (
                incident["started_at"] >= self._span.until or incident["ended_at"] < self._span.since
            ):
                continue
            if reason := self._exclusion(incident, in_period):
                self._excluded_incidents[reason].add(incident["group_id"])
                continue
            cause = incident["cause"]
            # Counts that cannot be split by time go to the period in which the incident began.
            began_here = incident["started_at"] >= self._span.since
            failed = sum(row["requests"] for row in in_period if not row["exclusion"]) if rows else None
            if not rows and began_here and (failed := incident["affected_requests"]) is not None:
                self._untraced[cause] += failed
            caused = [stop for stop in unclaimed if _led_to(incident, stop)]
            unclaimed = [stop for stop in unclaimed if stop not in caused] if caused else unclaimed
            slowed = incident["slowed_requests"] if began_here else None
            downtime_s = sum(stop.downtime_s for stop in caused)
            incident = incident if began_here else incident | {"added_latency_s": None}
            kept.append(incident | {"affected_requests": failed, "slowed_requests": slowed, "downtime_s": downtime_s})
        return kept

    def _exclusion(self, incident: Row, rows: list[Row]) -> str | None:
        """An incident is left out with all of its failed requests or, if it has none, with the time of its start."""
        if rows:
            return rows[0]["exclusion"] if all(row["exclusion"] for row in rows) else None
        spans = self._scope.excluded_spans(incident["server"], incident["deployment"])
        reasons = (reason for span, reason in spans if span.since <= incident["started_at"] < span.until)
        return excluded_because(incident) or next(reasons, None)


def _episode(group: IncidentGroup, fix: Fix | None, zone: str) -> Episode:
    lead = group.lead
    return Episode(
        incident_id=lead["incident_id"],
        incident_ids=[member["incident_id"] for member in group.members],
        cause=group.cause,
        diagnosed_cause=lead["diagnosed_cause"],
        confidence=lead["confidence"],
        deployment=lead["deployment"],
        servers=group.servers,
        replicas=lead["replicas"],
        occurrences=lead["occurrences"],
        started_at=group.started_at,
        ended_at=group.ended_at,
        is_dated=lead["is_dated"],
        failed_requests=group.failed_requests,
        slowed_requests=group.slowed_requests,
        downtime_s=group.downtime_s,
        summary=group.summary,
        added_latency_s=group.added_latency_s or None,
        fix=lead["next_step"] or CAUSES[group.cause].fix,
        ticket=group.ticket,
        note=group.note,
        is_open=lead["is_open"] and group.status != "fixed",
        status=group.status,
        owner=group.owner,
        fix_outcome=fix.outcome if fix else None,
        fix_result=fix_in_words(fix, zone) if fix else None,
    )


def _still_to_do(episodes: list[Episode]) -> str:
    """The advice for the worst deployment that still needs it, or else what became of the fix."""
    latest = {episode.deployment: episode for episode in sorted(episodes, key=lambda episode: episode.ended_at)}
    for episode in episodes:
        last = latest[episode.deployment]
        if last.fix_outcome in (None, "came_back") and last.status != "fixed":
            return episode.fix
    return latest[episodes[0].deployment].fix_result or "It is marked as fixed."


def _led_to(incident: Row, stop: Stop) -> bool:
    return bool(
        stop.server == incident["server"]
        and (CAUSES[incident["cause"]].takes_server_down or CAUSES[incident["cause"]].is_unexplained)
        and incident["started_at"] - _STOP_SLACK <= stop.stopped_at <= incident["ended_at"] + _STOP_SLACK
    )


def rank_causes(current: Failures, previous: Failures | None) -> list[CauseTotal]:
    totals = [current.total(cause, previous) for cause in current.causes | (previous.causes if previous else set())]
    return sorted(totals, key=lambda t: (t.trend == "gone", harm(t), -(t.tokens_lost or 0), t.cause))


def background_rates(current: Failures, previous: Failures | None, tally: Tally) -> list[Background]:
    def requests(rows: list[Row], deployment: str) -> int:
        return sum(row["requests"] for row in rows if row["deployment"] == deployment)

    before = previous.background() if previous else Counter()
    rates = []
    for (deployment, cause), count in current.background().items():
        earlier = requests(tally.previous, deployment)
        rate = count / max(count, requests(tally.current, deployment))
        previous_rate = before[deployment, cause] / earlier if earlier else None
        rates.append(Background(deployment, cause, CAUSES[cause].title, count, rate, previous_rate))
    return sorted(rates, key=lambda row: (-row.failed_requests, row.deployment, row.cause))
