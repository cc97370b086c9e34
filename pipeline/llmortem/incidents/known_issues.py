"""The upstream reports that incidents resemble, judged on the whole text of their errors."""

from collections.abc import Mapping
from datetime import UTC, datetime

import polars as pl

from llmortem.catalog import CAUSES, Run
from llmortem.catalog.known_issues import Resemblance, resembling
from llmortem.incidents.evidence import signs_of
from llmortem.incidents.rows import Tally
from llmortem.lake.store import Lake
from llmortem.lake.tables import LOG_EVENTS

# A traceback ends with what identifies it.
_LONGEST_TEXT = 8000
Records = Mapping[tuple[str | None, int | None], str]


def cited_records(lake: Lake, tallies: Mapping[str, list[Tally]]) -> Records:
    """By path and line. A finding keeps only its error's last line, and many bugs are known by their frames."""
    cited = [row for rows in tallies.values() for row in rows if row["scope"] == "event" and row["line"]]
    days = {f"{datetime.fromtimestamp(row['start'] / 1e6, UTC):%F}" for row in cited}
    records = lake.scan(LOG_EVENTS, sorted(days)).filter(
        pl.col("kind").is_in(["error", "warning", "other", "engine_death"]),
        pl.col("line").is_in([row["line"] for row in cited]),
    )
    texts = records.select("path", "line", pl.col("message").str.tail(_LONGEST_TEXT)).collect()
    return {(path, line): text for path, line, text in texts.iter_rows()}


def known_issues(cause_id: str, run: Run, tallies: list[Tally], records: Records) -> list[Resemblance]:
    own = [row for row in tallies if not row["is_claimed"]]
    errors = "\n".join(f"{row['statement']}\n{records.get((row['path'], row['line']), '')}" for row in own)
    signatures = (CAUSES.signature(sign.rule) for sign in signs_of(own))
    run = run.assuming(next((entry.engine for entry in signatures if entry and entry.engine), None))
    return resembling(cause_id, run, errors)
