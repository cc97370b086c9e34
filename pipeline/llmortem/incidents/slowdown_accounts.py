"""What the slowdowns behind an incident add to it: its summary, its cost and its evidence."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import polars as pl

from llmortem.catalog import CAUSES
from llmortem.detect.slowdowns.causes import LOAD_CAUSES
from llmortem.detect.slowdowns.found import Slowdown
from llmortem.incidents import slowdown_words as words
from llmortem.incidents.evidence import ROLES, EvidenceRow
from llmortem.incidents.spans import END, START


class Account(NamedTuple):
    columns: dict[str, str | float | None]
    """Of `incidents`."""
    first: Sequence[EvidenceRow] = ()
    last: Sequence[EvidenceRow] = ()
    """Evidence that goes before and after what the findings say."""

    def around(self, evidence: list[EvidenceRow]) -> list[EvidenceRow]:
        return sorted(dict.fromkeys([*self.first, *evidence, *self.last]), key=lambda row: ROLES.index(row.role))


def accounts(
    incidents: pl.DataFrame, findings: pl.DataFrame, slowdowns: list[Slowdown], runs: pl.DataFrame
) -> dict[str, Account]:
    """By incident id. The incidents of a group share their figures, and their costs add up to the group's."""
    rows = findings.select("incident_id", "server", "slowdown", "set_off_by").join(
        incidents.select("incident_id", "group_id", "cause"), on="incident_id"
    )
    found = {}
    for id_, number in rows.group_by("incident_id").agg(pl.min("set_off_by")).drop_nulls().iter_rows():
        if (trigger := slowdowns[number]).cause != "unexplained_slowdown" and trigger.rule != "bursts":
            found[id_] = Account({}, [], [EvidenceRow("for", words.cause_sentence(trigger))])
    for group in rows.drop_nulls("slowdown").partition_by("group_id"):
        members = [slowdowns[number] for number in group["slowdown"].unique().sort()]
        worst, cost = max(members, key=lambda slowdown: slowdown.requests), words.cost_of(members)
        harm = words.harm_sentence(members)
        summary = f"{CAUSES[worst.cause].title}: {harm[0].lower()}{harm[1:]} {words.cause_sentence(worst)}"
        for (id_,), own in group.partition_by("incident_id", as_dict=True).items():
            pieces = own.select("slowdown", "server").iter_rows()
            requests = sum(
                hit.requests for n, server in pieces for hit in slowdowns[n].hits if hit.server == (server or "")
            )
            columns: dict[str, str | float | None] = {"summary": summary, "slowed_requests": requests or None}
            if cost:
                added_s = round((cost.latency_s - cost.usual_s) * requests, 2)
                columns |= {"baseline_latency_s": cost.usual_s, "latency_s": cost.latency_s, "added_latency_s": added_s}
            found[id_] = Account(
                columns, [EvidenceRow("for", harm)], [EvidenceRow(*row) for row in words.evidence(worst)]
            )
    for id_, side in _short_sides(incidents, slowdowns, runs):
        account = found.get(id_, Account({}))
        found[id_] = account._replace(last=[side, *account.last])
    return found


def _short_sides(
    incidents: pl.DataFrame, slowdowns: list[Slowdown], runs: pl.DataFrame
) -> Iterator[tuple[str, EvidenceRow]]:
    """Where a deployment splits prefill from decoding, which of the two lacked capacity."""
    roles = dict(runs.drop_nulls("role").select("server", "role").iter_rows())
    roles |= {hit.server: slowdown.role for slowdown in slowdowns for hit in slowdown.hits if slowdown.role}
    role = pl.col("place").replace_strict(roles, default=None, return_dtype=pl.String)
    short = incidents.filter(pl.col("cause").is_in(LOAD_CAUSES)).with_columns(role=role).drop_nulls("role")
    for id_, deployment, own, start, end in short.select("incident_id", "deployment", "role", START, END).iter_rows():
        other = "decode" if own == "prefill" else "prefill"
        text = f"The {own} side is short, and the {other} side is not. Add {own} servers."
        if short.filter(start <= END, end >= START, deployment=deployment, role=other).height:
            text = "Both the prefill and the decode side were short at that time."
        yield id_, EvidenceRow("for", text)
