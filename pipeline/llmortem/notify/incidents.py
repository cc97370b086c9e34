"""The notices on incidents: when a group is new, gets worse, gets another cause, or ends."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from fnmatch import fnmatchcase
from functools import partial

import polars as pl

from llmortem.catalog import CAUSES
from llmortem.catalog.model import CONFIDENCES
from llmortem.incidents.states import quiet_time
from llmortem.lake import tables as t
from llmortem.lake.announcements import Ledger, Standing
from llmortem.lake.notes import is_dismissed, load_notes
from llmortem.notify.notice import Notice
from llmortem.notify.situation import Situation
from llmortem.present.views.document import Block, Item
from llmortem.present.views.groups import IncidentGroup, merge_replicas, worst_first
from llmortem.present.views.harm import weighed_requests
from llmortem.present.views.rows import rows_of
from llmortem.present.views.summary import describe_group
from llmortem.settings import Notify
from llmortem.text.words import count

# Where the data stops during an incident, its alert stays open for this long after its last sign.
_OPEN_WITHOUT_DATA = timedelta(hours=3)


# An incident is clearly worse once its harm has doubled, by at least this many requests and this many times as fast.
_WORSE_BY_REQUESTS, _WORSE_PACE = 20, 3
# While an incident goes on, this many failed requests make it critical, or this many corrupt answers.
_CRITICAL_FAILURES, _CRITICAL_CORRUPTIONS = 100, 5


@dataclass(frozen=True)
class _Told:
    """What a listener was last told of a group. It is kept as the ledger's memo."""

    thread: str
    """The id that it was first announced under, which names its alert for good."""
    cause: str
    deployment: str
    is_over: bool
    ended_at: str
    is_critical: bool = False
    harm: float | None = None
    replicas: int | None = None
    """These two are None in a memo of format 2."""
    escalations: int = 0
    is_dismissed: bool = False


def incident_notices(situation: Situation, entry: Notify, ledger: Ledger) -> Iterator[Notice]:
    standings = {standing.incident["incident_id"]: standing for standing in ledger.standings()}
    groups = merge_replicas((standing.incident for standing in standings.values()), load_notes(situation.lake))
    for rank, group in enumerate(worst_first(groups)):
        members = [standings[member["incident_id"]] for member in group.members]
        if notice := _Story(situation, entry, group, members).notice():
            yield replace(notice, harm_rank=rank)
    threads = {standing.said.memo.get("thread") for standing in standings.values() if standing.said}
    gone = {said.memo["thread"]: _Told(**said.memo) for said in ledger.withdrawn().values() if said.memo}
    for thread, told in gone.items():
        if thread not in threads and not told.is_over and not ledger.get(key := f"withdrawn:{thread}"):
            title = f"Withdrawn: with more data, {told.cause} on {told.deployment} ({thread}) is no incident."
            is_silent = "follow_up" not in entry.events
            yield Notice([Block(title, tone="good")], _labels(told), "closes", is_silent, ledger_values={key: True})


def passes_filters(group: IncidentGroup, entry: Notify) -> bool:
    """A server that went down is large enough, and so is an incident whose requests no source counts."""
    confidence = min(CONFIDENCES.index(member["confidence"]) for member in group.members)
    counts = [count for count in (group.failed_requests, group.slowed_requests) if count is not None]
    is_large = (not counts or sum(counts) >= entry.min_requests) and (
        group.ended_at - group.started_at >= timedelta(minutes=entry.min_minutes)
    )
    return (
        group.cause in (entry.causes or [group.cause])
        and group.cause not in entry.skip_causes
        and confidence <= CONFIDENCES.index(entry.min_confidence)
        and is_wanted_deployment(group.lead["deployment"], entry)
        and (is_large or CAUSES[group.cause].takes_server_down)
    )


def is_wanted_deployment(deployment: str | None, entry: Notify) -> bool:
    return any(fnmatchcase(deployment or "", pattern) for pattern in entry.deployments or ["*"])


@dataclass
class _Story:
    """One group, and what one listener knows of it."""

    situation: Situation
    entry: Notify
    group: IncidentGroup
    members: list[Standing]

    def notice(self) -> Notice | None:
        group = self.group
        said = [member.said for member in self.members if member.said and member.said.memo]
        has_grown = any(member.is_due for member in self.members)
        if not said:
            return self._announcement("") if has_grown and passes_filters(group, self.entry) else None
        told = _Told(**max(said, key=lambda each: each.said_at).memo)
        if self._is_dismissed:
            return None if told.is_over else self._ending(f"Marked {group.status or 'excluded'}: ", told)
        quiet = timedelta(0) if told.is_dismissed else self._quiet_time
        if told.is_over and has_grown and group.ended_at - datetime.fromisoformat(told.ended_at) > quiet:
            return self._announcement("Again: ", told) if passes_filters(group, self.entry) else None
        if group.cause != told.cause:
            notice = self._announcement(f"Cause changed from {told.cause} to ", told)
            return self._as_follow_up(replace(notice, former_labels=None if told.is_over else _labels(told)))
        if has_grown and (worse := self._worsening(told)):
            notice = self._announcement("Worse: ", replace(told, escalations=told.escalations + 1))
            notice.blocks[0].items.insert(1, Item(worse, "Change"))
            return replace(notice, former_labels=None if told.is_over else _labels(told))
        if told.is_over:
            return None
        if self._is_over:
            return self._ending("Ended: ", told)
        if not self._is_alive:
            return None
        # A replica that joins may be no news, but must be known in case the others leave the group.
        joined = [(member, vars(told)) for member in self.members if member.said is None]
        renewal = self._announcement("", told)
        return replace(renewal, labels=_labels(told), phase="continues", is_silent=True, incident_memos=joined)

    def _worsening(self, told: _Told) -> str | None:
        """In words, if it is clearly worse than the listener was last told."""
        group, replicas = self.group, len(self.group.servers)
        said = [member.said for member in self.members if member.said]
        harm = sum(each.affected_requests or 0 for each in said) if told.harm is None else told.harm
        hit = told.replicas or len(said)
        is_all_down = CAUSES[group.cause].takes_server_down and replicas >= (group.lead["replicas"] or 0)
        if replicas >= 2 * hit or (replicas > hit and is_all_down):
            return f"It has spread from {count(hit, 'replica')} to {replicas}."
        then = datetime.fromisoformat(told.ended_at)
        crashes, quiet = max(member["occurrences"] for member in group.members), self._quiet_time
        is_recurring = crashes >= 2 * max(each.occurrences for each in said) and group.ended_at - then > quiet
        if is_recurring and CAUSES[group.cause].takes_server_down:
            return f"It has now happened {crashes:,} times."
        before, since = (max(span, timedelta(minutes=10)) for span in (then - group.started_at, group.ended_at - then))
        added = weighed_requests(group) - harm
        if added >= max(harm, _WORSE_BY_REQUESTS) and added * before >= _WORSE_PACE * harm * since:
            return (
                f"It now harms requests {added * before / (harm * since):,.0f} times as fast."
                if harm
                else "It now harms requests."
            )
        return "It goes on, and is now critical." if self._is_critical and not _is_critical(told) else None

    @property
    def _quiet_time(self) -> timedelta:
        return quiet_time(self.group.cause, self.situation.settings.thresholds)

    @property
    def _is_dismissed(self) -> bool:
        return all(map(is_dismissed, self.group.members))

    @property
    def _is_over(self) -> bool:
        return not self.situation.lives.state(self.group).is_open

    @property
    def _is_alive(self) -> bool:
        """Whether it is open, and recent enough to keep an alert open."""
        return not self._is_over and self.situation.now - self.group.ended_at < _OPEN_WITHOUT_DATA

    @property
    def _is_critical(self) -> bool:
        cause, failed = CAUSES[self.group.cause], self.group.failed_requests or 0
        is_harmful = failed >= (_CRITICAL_CORRUPTIONS if cause.may_spoil_answers else _CRITICAL_FAILURES)
        return cause.takes_server_down or (is_harmful and not cause.is_callers_fault and not self._is_over)

    def _announcement(self, prefix: str, told: _Told | None = None) -> Notice:
        block, lives = self._description(prefix), self.situation.lives
        block.items.insert(1, Item(lives.state_in_words(self.group), "State"))
        now_told = self._told_now(told)
        return Notice(
            [block],
            _labels(now_told),
            "opens" if self._is_alive else "once",
            report_link=partial(self.situation.link_to_period, self.entry, self.group.started_at, self.group.ended_at),
            is_open=not self._is_over,
            incident_memos=[(member, vars(now_told)) for member in self.members],
        )

    def _ending(self, prefix: str, told: _Told) -> Notice:
        notice = self._announcement(prefix, told)
        (block,) = notice.blocks
        items = [item for item in block.items if item.label in ("When", "State", "Owner", "Note", "More")]
        blocks = [Block(block.heading, items, "good")]
        return self._as_follow_up(replace(notice, blocks=blocks, labels=_labels(told), phase="closes", is_open=False))

    def _as_follow_up(self, notice: Notice) -> Notice:
        return replace(notice, is_follow_up=True, is_silent="follow_up" not in self.entry.events)

    def _told_now(self, before: _Told | None) -> _Told:
        group, lead = self.group, self.group.lead
        return _Told(
            thread=before.thread if before else lead["incident_id"],
            cause=group.cause,
            deployment=before.deployment if before else lead["deployment"] or lead["server"],
            is_over=self._is_over or self._is_dismissed,
            ended_at=str(group.ended_at),
            is_critical=self._is_critical,
            harm=weighed_requests(group),
            replicas=len(group.servers),
            escalations=before.escalations if before else 0,
            is_dismissed=self._is_dismissed,
        )

    def _description(self, prefix: str) -> Block:
        lake, group = self.situation.lake, self.group
        block = describe_group(self.situation.lives, group, prefix)
        if self.entry.include_output:
            is_example = (pl.col("incident_id") == group.lead["incident_id"]) & (pl.col("excerpt") != "")
            victims = rows_of(lake, t.REQUESTS, is_example, during=(group.started_at, group.ended_at))
            for excerpt in victims.select("started_at", "excerpt").bottom_k(1, by="started_at").collect()["excerpt"]:
                block.items.insert(-2, Item(excerpt[:210], "Output"))
        return block


def _is_critical(told: _Told) -> bool:
    return told.is_critical or (told.cause in CAUSES and CAUSES[told.cause].takes_server_down)


def _labels(told: _Told) -> dict[str, str]:
    """Alertmanager notifies again only of an alert with other labels, which `escalation` gives it."""
    return {
        "alertname": "LlmortemIncident",
        "incident": told.thread,
        "cause": told.cause,
        "deployment": told.deployment,
        "severity": "critical" if _is_critical(told) else "warning",
    } | ({"escalation": str(told.escalations)} if told.escalations else {})
