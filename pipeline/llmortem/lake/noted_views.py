"""Lays the operator's notes over the views `incidents` and `requests`. The Parquet files stay as diagnosed."""

from collections.abc import Sequence
from datetime import datetime, tzinfo
from typing import Any, Protocol

from llmortem.lake.engine import literal
from llmortem.lake.schema import FLAG, TEXT, Column, Table
from llmortem.lake.tables import EVIDENCE, INCIDENTS, REQUESTS

NOTES_NAME = "notes.toml"
NOTE_COLUMNS = (
    Column("diagnosed_cause", TEXT, "The cause before any note corrected it."),
    Column("status", TEXT, "From its note: `acknowledged`, `expected` or `fixed`."),
    Column("owner", TEXT, "From its note: who is on it."),
    Column("ticket", TEXT, "From its note."),
    Column("note", TEXT, "Its note's text."),
    Column("is_excluded", FLAG, "Whether its note leaves it out of reports and alerts."),
)
NOTE_NAMES = [column.name for column in NOTE_COLUMNS]
_CORRECTED = ("cause", "confidence", "summary", "next_step")
OVERRULED = "overruled"
"""The role of a fact that spoke for a cause which a note has corrected. Of that cause's other facts, only the
consequences still hold."""


class Excluding(Protocol):
    """An `[[exclude]]` of the notes."""

    reason: str
    server: str | None
    deployment: str | None
    caller: str | None

    def span(self, zone: tzinfo) -> tuple[datetime, datetime]: ...


def with_notes(table: Table, rows: str, noted: list[dict[str, Any]]) -> str:
    """A query over `rows`. `noted` are incidents with their notes applied."""
    corrected = [row for row in noted if row["cause"] != row["diagnosed_cause"]]
    if table is INCIDENTS:
        replaced = ", ".join(f"{_by_id(name, corrected, name)} as {name}" for name in _CORRECTED)
        added = "".join(f"{_by_id(name, noted, 'null::varchar')} as {name}, " for name in NOTE_NAMES[1:-1])
        excluded = [row["incident_id"] for row in noted if row["is_excluded"]]
        return (
            f"select * replace ({replaced}), stored.cause as diagnosed_cause, {added}"
            f"list_contains([{', '.join(map(literal, excluded))}]::varchar[], incident_id) as is_excluded "
            f"from {rows} as stored"
        )
    if table is REQUESTS and corrected:
        blame = _by_id("is_callers_fault", corrected, "is_callers_fault")
        return (
            f"select * replace (if(cause is null, null, {_by_id('cause', corrected, 'cause')}) as cause, "
            f"if(cause is null, null, {blame}) as is_callers_fault) from {rows}"
        )
    if table is EVIDENCE and corrected:
        is_corrected = f"incident_id in ({', '.join(literal(row['incident_id']) for row in corrected)})"
        return (
            f"select * replace (if({is_corrected} and role = 'for', '{OVERRULED}', role) as role) from {rows} "
            f"where not {is_corrected} or role in ('for', 'consequence')"
        )
    return f"from {rows}"


def exclusion_macros(rules: Sequence[Excluding], zone: tzinfo, noted: list[dict[str, Any]]) -> str:
    """`_exclusion` gives the reason why the notes leave something out, or null.

    It is a macro and no join: without notes it folds to a constant, and `caller` is never read.
    """
    tests, edges = [], []
    for rule in rules:
        since, until = (f"timestamptz {literal(edge.isoformat())}" for edge in rule.span(zone))
        names = {"_server": rule.server, "_deployment": rule.deployment, "_caller": rule.caller}
        equal = "".join(f" and {column} = {literal(name)}" for column, name in names.items() if name is not None)
        tests.append(f"when _at >= {since} and _at < {until}{equal} then {literal(rule.reason)}")
        edges += [since, until]
    tests += [
        f"when _incident = {literal(row['incident_id'])} then {literal(why)}"
        for row in noted
        if (why := excluded_because(row))
    ]
    reason = f"case {' '.join(tests)} end" if tests else "null::varchar"
    return (
        f"create or replace macro _exclusion(_at, _server, _deployment, _caller, _incident) as {reason};"
        f"create or replace macro _exclusion_edges() as [{', '.join(edges)}]::timestamptz[]"
    )


def excluded_because(incident: dict[str, Any]) -> str | None:
    return (incident["note"] or f"Incident {incident['group_id']}") if incident["is_excluded"] else None


def _by_id(column: str, noted: list[dict[str, Any]], otherwise: str) -> str:
    given = ((row["incident_id"], row[column]) for row in noted if row[column] is not None)
    cases = "".join(
        f"when {literal(id_)} then {value if isinstance(value, bool) else literal(value)} " for id_, value in given
    )
    return f"case incident_id {cases}else {otherwise} end" if cases else otherwise
