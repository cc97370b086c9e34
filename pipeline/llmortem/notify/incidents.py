"""The notices on incidents: one when a group is new, and one when it ends or its cause changes."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from fnmatch import fnmatchcase
from functools import cached_property, partial

import polars as pl

from llmortem.catalog import CAUSES
from llmortem.catalog.model import CONFIDENCES
from llmortem.lake import tables as t
from llmortem.lake.announcements import Ledger, Standing
from llmortem.lake.notes import load_notes
from llmortem.notify.notice import Notice
from llmortem.notify.situation import Situation
from llmortem.present.views.document import Block, Item, stretch
from llmortem.present.views.groups import IncidentGroup, merge_replicas, worst_first
from llmortem.present.views.rows import rows_of
from llmortem.present.views.summary import describe_group
from llmortem.settings import Notify
from llmortem.text.words import duration, some

# Where the data stops during an incident, its alert stays open for this long after its last sign.
_OPEN_WITHOUT_DATA = timedelta(hours=3)


@dataclass(frozen=True)
class _Told:
    """What a listener was last told of a group. It is kept as the ledger's memo."""

    thread: str
    """The id that it was first announced under, which names its alert for good."""
    cause: str
    deployment: str
    is_over: bool
    ended_at: str


def incident_notices(situation: Situation, entry: Notify, ledger: Ledger) -> Iterator[Notice]:
    standings = {standing.incident["incident_id"]: standing for standing in ledger.standings()}
    groups = merge_replicas((standing.incident for standing in standings.values()), load_notes(situation.lake))
    extent = _DataExtent(situation)
    for rank, group in enumerate(worst_first(groups)):
        members = [standings[member["incident_id"]] for member in group.members]
        if notice := _Story(situation, entry, group, members, extent).notice():
            yield replace(notice, harm_rank=rank)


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
        and not (group.notes and all(note.exclude for note in group.notes))
    )


def is_wanted_deployment(deployment: str | None, entry: Notify) -> bool:
    return any(fnmatchcase(deployment or "", pattern) for pattern in entry.deployments or ["*"])


@dataclass
class _DataExtent:
    """How far the diagnosed data reaches. `sources` would be ahead of the incidents while a batch is under way."""

    situation: Situation

    @cached_property
    def by_server(self) -> dict[str, datetime]:
        timeline = rows_of(self.situation.lake, t.TIMELINE, pl.col("started_at") <= self.situation.now + timedelta(1))
        return dict(timeline.group_by("server").agg(pl.col("started_at").max()).collect(engine="streaming").iter_rows())

    @cached_property
    def _replicas(self) -> dict[str, set[str]]:
        replicas = defaultdict(set)
        for server, deployment in self.situation.lake.read(t.SOURCES, columns=["server", "deployment"]).iter_rows():
            replicas[deployment].add(server)
        return replicas

    def after(self, group: IncidentGroup) -> timedelta:
        """How much data its deployment has given since its last sign. Its own pods may have been replaced."""
        deployment = group.lead["deployment"]
        servers = {deployment, *group.servers, *self._replicas[deployment]}
        return max(self.by_server.get(server, group.ended_at) for server in servers) - group.ended_at


@dataclass
class _Story:
    """One group, and what one listener knows of it."""

    situation: Situation
    entry: Notify
    group: IncidentGroup
    members: list[Standing]
    extent: _DataExtent

    def notice(self) -> Notice | None:
        group = self.group
        said = [member.said for member in self.members if member.said and member.said.memo]
        if not said:
            is_new = any(member.is_due for member in self.members)
            return self._announcement("") if is_new and passes_filters(group, self.entry) else None
        told = _Told(**max(said, key=lambda each: each.said_at).memo)
        has_grown = any(member.is_due for member in self.members)
        if told.is_over and has_grown and group.ended_at - datetime.fromisoformat(told.ended_at) > self._quiet_time:
            return self._announcement("Again: ", told) if passes_filters(group, self.entry) else None
        if group.cause != told.cause:
            notice = self._announcement(f"Cause changed from {told.cause} to ", told)
            return self._as_follow_up(replace(notice, former_labels=None if told.is_over else _labels(told)))
        if told.is_over:
            return None
        if self._is_over:
            return self._as_follow_up(self._ending(told))
        if not self._is_open:
            return None
        # A replica that joins is no news, but must be known in case the others leave the group.
        joined = [(member, vars(told)) for member in self.members if member.said is None]
        return replace(self._announcement("", told), phase="continues", is_silent=True, incident_memos=joined)

    @cached_property
    def _quiet_time(self) -> timedelta:
        """How long after its last sign a new one would still belong to the same incident."""
        thresholds, is_crash = self.situation.settings.thresholds, CAUSES[self.group.cause].takes_server_down
        return timedelta(seconds=thresholds.crash_loop_gap_s if is_crash else thresholds.merge_gap_s)

    @cached_property
    def _is_over(self) -> bool:
        return self.extent.after(self.group) >= self._quiet_time

    @property
    def _is_open(self) -> bool:
        return not self._is_over and self.situation.now - self.group.ended_at < _OPEN_WITHOUT_DATA

    def _announcement(self, prefix: str, told: _Told | None = None) -> Notice:
        block = self._description(prefix)
        block.items.insert(1, Item(self._state(), "State"))
        now_told = self._told_now(told)
        return Notice(
            [block],
            _labels(now_told),
            "opens" if self._is_open else "once",
            report_link=partial(self.situation.link_to_period, self.entry, self.group.started_at, self.group.ended_at),
            incident_memos=[(member, vars(now_told)) for member in self.members],
        )

    def _ending(self, told: _Told) -> Notice:
        notice = self._announcement("Ended: ", told)
        (block,) = notice.blocks
        items = [item for item in block.items if item.label in ("When", "State", "More")]
        return replace(notice, blocks=[Block(block.heading, items, "good")], phase="closes")

    def _as_follow_up(self, notice: Notice) -> Notice:
        return replace(notice, is_silent="follow_up" not in self.entry.events)

    def _told_now(self, before: _Told | None) -> _Told:
        lead = self.group.lead
        thread, deployment = (before.thread, before.deployment) if before else (lead["incident_id"], lead["deployment"])
        return _Told(thread, self.group.cause, deployment or lead["server"], self._is_over, str(self.group.ended_at))

    def _description(self, prefix: str) -> Block:
        lake, group = self.situation.lake, self.group
        block = describe_group(lake, group, self.situation.settings.report_timezone, prefix)
        if self.entry.include_output:
            is_example = (pl.col("incident_id") == group.lead["incident_id"]) & (pl.col("excerpt") != "")
            victims = rows_of(lake, t.REQUESTS, is_example, during=(group.started_at, group.ended_at))
            for excerpt in victims.select("started_at", "excerpt").bottom_k(1, by="started_at").collect()["excerpt"]:
                block.items.insert(-2, Item(excerpt[:210], "Output"))
        return block

    def _state(self) -> str:
        group, after = self.group, self.extent.after(self.group)
        if not self._is_over:
            latest = stretch(group.ended_at + max(after, timedelta(0)), None, self.situation.settings.report_timezone)
            return f"Not known to have ended. The data reaches {latest}."
        gone = [
            server
            for server in group.servers
            if self.extent.by_server.get(server, group.ended_at) - group.ended_at < self._quiet_time / 2
        ]
        silence = f" Nothing has been heard from {some(gone)} since then." if gone else ""
        return f"No sign of it in the {duration(after.total_seconds())} of data since.{silence}"


def _labels(told: _Told) -> dict[str, str]:
    is_outage = told.cause in CAUSES and CAUSES[told.cause].takes_server_down
    return {
        "alertname": "LlmortemIncident",
        "incident": told.thread,
        "cause": told.cause,
        "deployment": told.deployment,
        "severity": "critical" if is_outage else "warning",
    }
