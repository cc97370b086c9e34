"""Incidents of one cause at one time on several replicas, told as one."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime

from llmortem.catalog import CAUSES
from llmortem.lake.notes import IncidentNote, Notes
from llmortem.present.views.harm import harm
from llmortem.present.views.rows import Row
from llmortem.text.words import count, duration, timing


def known_sum(counts: Iterable[int | None]) -> int | None:
    """None when no count is known, which is not the same as zero."""
    known = [count for count in counts if count is not None]
    return sum(known) if known else None


@dataclass(frozen=True)
class IncidentGroup:
    cause: str
    """As the operator's notes correct it, else as diagnosed."""
    members: list[Row]
    """Rows of `incidents` with their notes applied, the worst first. The report adds `downtime_s` to them."""
    notes: list[IncidentNote]

    @property
    def lead(self) -> Row:
        """The incident whose id, evidence and advice stand for the group."""
        return self.members[0]

    @property
    def servers(self) -> list[str]:
        return list(dict.fromkeys(member["server"] for member in self.members))

    @property
    def started_at(self) -> datetime:
        return min(self._times("started_at"))

    @property
    def ended_at(self) -> datetime:
        return max(self._times("ended_at"))

    @property
    def failed_requests(self) -> int | None:
        return known_sum(member["affected_requests"] for member in self.members)

    @property
    def slowed_requests(self) -> int | None:
        return known_sum(member["slowed_requests"] for member in self.members)

    @property
    def downtime_s(self) -> float:
        return sum(member.get("downtime_s", 0) for member in self.members)

    @property
    def added_latency_s(self) -> float:
        """How much longer than usual the slowed requests waited, in all."""
        return sum(member["added_latency_s"] or 0 for member in self.members)

    @property
    def is_slowdown(self) -> bool:
        """Whether it was measured against a baseline. Its summary and evidence then hold for all its replicas."""
        return self.lead["baseline_latency_s"] is not None

    @property
    def summary(self) -> str:
        lead = self.lead
        if len(self.members) == 1 or self.is_slowdown:
            return str(lead["summary"] or "")
        parts = [f"{count(self.failed_requests, 'request')} failed"] if self.failed_requests else []
        parts += [f"{count(self.slowed_requests, 'request')} came through slowly"] if self.slowed_requests else []
        return f"{CAUSES[lead['cause']].title}: {', '.join(filter(None, [*parts, self.spread]))}."

    @property
    def spread(self) -> str:
        """Such as "on 2 of 4 replicas". Empty for a lone server, and where the replica is unknown."""
        replicas = max(self.lead["replicas"] or 0, len(self.servers))
        is_known = replicas > 1 and self.servers != [self.lead["deployment"]]
        return f"on {len(self.servers)} of {replicas} replicas" if is_known else ""

    @property
    def cost(self) -> str:
        """Of a slowdown, over all its replicas. Empty for other incidents, whose summary counts the harm."""
        if not (self.slowed_requests and self.added_latency_s):
            return ""
        each, total = timing(self.added_latency_s / self.slowed_requests), duration(self.added_latency_s)
        failed = f" {count(self.failed_requests, 'request')} failed." if self.failed_requests else ""
        return f"{count(self.slowed_requests, 'request')} took {each} longer on average, {total} in all.{failed}"

    @property
    def fields(self) -> Row:
        """For a program."""
        named = ("incident_id", "cause", "confidence", "deployment", "is_dated", "next_step")
        own = ("servers", "started_at", "ended_at", "failed_requests", "slowed_requests", "summary", "status")
        return {name: self.lead[name] for name in named} | {name: getattr(self, name) for name in own}

    @property
    def status(self) -> str | None:
        """The mark that all its replicas' incidents have."""
        marks = {member.get("status") for member in self.members}
        return marks.pop() if len(marks) == 1 else None

    @property
    def owner(self) -> str | None:
        return next((note.owner for note in self.notes if note.owner), None)

    @property
    def ticket(self) -> str | None:
        return next((note.ticket for note in self.notes if note.ticket), None)

    @property
    def note(self) -> str | None:
        return next((note.note for note in self.notes if note.note), None)

    def _times(self, column: str) -> list[datetime]:
        return [member[column] for member in self.members]


def merge_replicas(incidents: Iterable[Row], notes: Notes) -> list[IncidentGroup]:
    """One group per `group_id`, in the order given. A replica whose cause the notes correct leaves its group."""
    members: dict[tuple[str, str], list[Row]] = defaultdict(list)
    noted: dict[tuple[str, str], list[IncidentNote]] = defaultdict(list)
    for incident in incidents:
        note = notes.for_incident(incident["incident_id"], incident["group_id"])
        row = notes.applied_to(incident)
        key = row["group_id"], row["cause"]
        members[key].append(row)
        noted[key] += [note] if note else []
    groups = []
    for key, rows in members.items():
        alone = worst_first(IncidentGroup(key[1], [row], []) for row in rows)
        groups.append(IncidentGroup(key[1], [group.lead for group in alone], noted[key]))
    return groups


def worst_first(groups: Iterable[IncidentGroup]) -> list[IncidentGroup]:
    """Where the harm is equal or unknown, the greater delay comes first, then the longer, then the earlier."""
    return sorted(
        groups,
        key=lambda group: (harm(group), -group.added_latency_s, group.started_at - group.ended_at, group.started_at),
    )
