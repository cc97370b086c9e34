"""What a postmortem or a bug report needs beyond the diagnosis: a timeline, the traceback, and the environment."""

import json
from collections.abc import Iterator
from datetime import datetime, timedelta

import polars as pl

from llmortem.catalog import Run
from llmortem.lake import tables as t
from llmortem.lake.store import Lake
from llmortem.present.views.document import Block, Item, stretch, with_text
from llmortem.present.views.groups import IncidentGroup
from llmortem.present.views.rows import Row, rows_of

_AROUND = timedelta(days=1)
# A crash loop has thousands of starts. The first few and the last tell its story.
_MOST_EVENTS = 20
_LONGEST_TRACEBACK = 120
_ENDS = {"crash": "crashed", "startup_failure": "failed to start", "shutdown": "was stopped"}


def postmortem_blocks(lake: Lake, group: IncidentGroup, incident: Row, run: Run, zone: str) -> list[Block]:
    environment = with_text(
        Item(" ".join(filter(None, map(run.get, ("engine", "version")))), "Engine"),
        *(
            Item(str(run.get(name) or ""), name.replace("_", " ").capitalize())
            for name in ("model", "architecture", "image")
        ),
        Item(
            str(run.get("gpu") or run.platform or "Not in the data. Add the output of `vllm collect-env`."), "Hardware"
        ),
    )
    launch = [Item(json.dumps(run.args, indent=1, ensure_ascii=False), kind="verbatim")] if run.args else []
    blocks = [
        Block("Timeline", _timeline(lake, group, zone) if incident["is_dated"] else []),
        Block("Traceback", _traceback(lake, incident)),
        Block("Environment", environment),
        Block("Launch settings", launch),
    ]
    return [block for block in blocks if block.items]


def _timeline(lake: Lake, group: IncidentGroup, zone: str) -> list[Item]:
    events = sorted(_events(lake, group), key=lambda event: event[0])
    items = [Item(text, stretch(moment, None, zone)) for moment, text in events]
    if len(items) > _MOST_EVENTS:
        half = _MOST_EVENTS // 2
        items = [*items[:half], Item(f"{len(items) - 2 * half:,} more events."), *items[-half:]]
    return items


def _events(lake: Lake, group: IncidentGroup) -> Iterator[tuple[datetime, str]]:
    first, last = group.started_at, group.ended_at
    yield first, "The first sign."
    if last > first:
        yield last, "Its last sign."
    start, end = pl.col("started_at"), pl.coalesce("ended_at", "last_seen_at", "started_at")
    is_near = start.is_between(first - _AROUND, last + _AROUND)
    for rollout in (
        rows_of(lake, t.ROLLOUTS, is_near, pl.col("deployment") == group.lead["deployment"]).collect().to_dicts()
    ):
        yield rollout["started_at"], f"A rollout began: {rollout['changes'] or 'no change is visible'}."
    # The runs that it hit, and the one after each server's last.
    runs = rows_of(lake, t.SERVER_RUNS, pl.col("server").is_in(group.servers), end >= first - timedelta(minutes=1))
    for run in runs.sort("started_at").filter((start > last).cum_sum().over("server") <= 1).collect().to_dicts():
        if run["is_start_seen"]:
            yield run["started_at"], f"{run['server']} started."
        if run["is_start_seen"] and run["ready_at"]:
            yield run["ready_at"], f"{run['server']} was ready."
        if run["ended_at"] and run["end_reason"] in _ENDS:
            yield run["ended_at"], f"{run['server']} {_ENDS[run['end_reason']]}."


def _traceback(lake: Lake, incident: Row) -> list[Item]:
    """The first record with one, among those that the evidence cites."""
    facts = rows_of(lake, t.EVIDENCE, pl.col("incident_id") == incident["incident_id"], pl.col("role") == "for")
    has_frames = pl.col("message").str.contains(r'(?m)^\W*File ".*", line \d+')
    records = rows_of(lake, t.LOG_EVENTS, has_frames, during=(incident["started_at"], incident["started_at"]))
    cited = facts.select("path", "line", "rank").join(records, ["path", "line"]).sort("rank").head(1).collect()
    items = []
    for message in cited["message"]:
        lines = message.splitlines()
        kept = lines if len(lines) <= _LONGEST_TRACEBACK else [*lines[:10], "…", *lines[10 - _LONGEST_TRACEBACK :]]
        items.append(Item("\n".join(kept), kind="verbatim"))
    return items
