"""Lays the operator's notes over the views `incidents` and `requests`. The Parquet files stay as diagnosed."""

from typing import Any

from llmortem.lake.engine import literal
from llmortem.lake.schema import FLAG, TEXT, Column, Table
from llmortem.lake.tables import INCIDENTS, REQUESTS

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
    return f"from {rows}"


def _by_id(column: str, noted: list[dict[str, Any]], otherwise: str) -> str:
    given = ((row["incident_id"], row[column]) for row in noted if row[column] is not None)
    cases = "".join(
        f"when {literal(id_)} then {value if isinstance(value, bool) else literal(value)} " for id_, value in given
    )
    return f"case incident_id {cases}else {otherwise} end" if cases else otherwise
