"""Weighs slowdowns against the other findings, and adds their words and cost to the incidents."""

import json
import math
from typing import Any

import polars as pl

from llmortem.catalog import CAUSES
from llmortem.detect.run import with_runs
from llmortem.detect.slowdowns.model import Hit, Slowdown
from llmortem.incidents.spans import END, SECOND, START, clustered
from llmortem.lake.tables import EVIDENCE, INCIDENTS

_CAUSE, _SYMPTOM = pl.col("cause"), pl.col("symptom")
_SLOWER = "slower"
# Latency is booked when a request ends, so a slowdown is seen later than the gauges that go with it.
_LAG_S = 60
# A fault that covers this share of a slowdown accounts for it.
_COVERED_SHARE = 0.25
_SPOILED_SHARE = 0.1
_ROLES = ("for", "consequence", "against", "ruled_out", "missing")


def add_slowdowns(findings: pl.DataFrame, slowdowns: list[Slowdown], runs: pl.DataFrame) -> pl.DataFrame:
    """Add a finding for each server of each slowdown that is no consequence. Its `slowdown` is its place in the list.

    A slowdown takes over the queues that it caused. But where a short record shows more work running into a limit, as
    in a load test, the limit is the finding, and the slowdown only tells what reached it.
    """
    findings = findings.with_columns(slowdown=pl.lit(None, pl.Int64), added_by=pl.lit(None, pl.Int64))
    rows = []
    for number, slowdown in enumerate(slowdowns):
        start, end = min(hit.start for hit in slowdown.hits) * SECOND, max(hit.end for hit in slowdown.hits) * SECOND
        is_near = (pl.col("deployment") == slowdown.deployment) & (start - _LAG_S * SECOND <= END) & (end >= START)
        near = findings.filter(is_near)
        if _follows_from_fault(slowdown, near, start, end):
            continue
        servers = [hit.server for hit in slowdown.hits]
        is_here = is_near & (pl.col("place").is_in(servers) | pl.col("server").is_null() | pl.lit(servers == [""]))
        is_queue = _CAUSE.is_in(CAUSES.having("slows_requests")) | _SYMPTOM.is_in(["backlog", "deferred"])
        is_queue &= is_here & (pl.col("scope") == "window") & (_SYMPTOM != "frozen") & ~pl.col("is_claimed")
        queues = findings.filter(is_queue)
        limits = queues.filter(_CAUSE.is_in(CAUSES.having("slows_requests")), slowdown.cause != _CAUSE)
        covered = _covered(queues if slowdown.is_vague else limits, start, end)
        if slowdown.queue_role == "evidence" and covered >= _COVERED_SHARE:
            findings = findings.with_columns(added_by=pl.when(is_queue).then(number).otherwise("added_by"))
            continue
        taken = queues if slowdown.queue_role == "cause" else queues.filter(_SYMPTOM == "backlog")
        findings = _take_over(findings, slowdown, taken.filter(start - 2 * _LAG_S * SECOND <= START), is_here)
        rows += [_finding(slowdown, hit) | {"slowdown": number} for hit in slowdown.hits]
    if not rows:
        return findings
    added = pl.DataFrame(rows, schema_overrides={"server": pl.String}).with_columns(
        id=pl.int_range(pl.len()) + (findings["id"].max() or 0) + 1,
        # A run's first step may begin a moment before the run does.
        started_at=(START + 10 * SECOND).cast(runs.schema["started_at"]),
    )
    added = with_runs(added.lazy(), runs, "started_at", "start").collect().rename({"run_start": "run"})
    return pl.concat([findings, added.drop("started_at")], how="diagonal_relaxed")


def _covered(findings: pl.DataFrame, start: int, end: int, slack_s: int = 0) -> float:
    """The share of the time from `start` to `end` in which any of the findings holds."""
    spans = clustered(findings, slack_s, keys=("deployment",))
    inside = (END + slack_s * SECOND).clip(start, end) - START.clip(start, end)
    return float(spans.select(inside.sum()).item() / (end - start))


def _follows_from_fault(slowdown: Slowdown, near: pl.DataFrame, start: int, end: int) -> bool:
    """A stall or a crash delays requests, and output that runs away makes answers long."""
    halts = near.filter(_CAUSE.is_in(CAUSES.having("takes_server_down")) | (_SYMPTOM == "frozen"))
    is_distinct = slowdown.queue_role == "cause" or slowdown.is_after_restart
    if not is_distinct and _covered(halts, start, end, _LAG_S) >= _COVERED_SHARE:
        return True
    if _covered(halts.filter(_SYMPTOM == "frozen"), start, end) >= _COVERED_SHARE:
        return True
    spoiled = near.filter(pl.col("scope") == "request", _CAUSE.is_in(CAUSES.having("shows_in_answers"))).height
    return spoiled > _SPOILED_SHARE * sum(hit.requests for hit in slowdown.hits)


def _take_over(findings: pl.DataFrame, slowdown: Slowdown, queues: pl.DataFrame, is_here: pl.Expr) -> pl.DataFrame:
    """Make the queues, and the failures that they had claimed, consequences of the slowdown."""
    queues = queues.filter(slowdown.cause != _CAUSE)
    if queues.is_empty():
        return findings
    was_claimed = is_here & pl.col("is_claimed") & _CAUSE.is_in(queues["cause"].implode())
    is_taken = (pl.col("id").is_in(queues["id"].implode()) & (pl.col("scope") == "window")) | was_claimed
    place = pl.lit(slowdown.deployment) if not slowdown.hits[0].server else pl.col("place")
    return findings.with_columns(
        cause=pl.when(is_taken).then(pl.lit(slowdown.cause)).otherwise(_CAUSE),
        place=pl.when(is_taken).then(place).otherwise("place"),
        is_claimed=pl.col("is_claimed") | is_taken.fill_null(False),
        template=pl.when(~is_taken.fill_null(False)).then("template"),
    )


def _finding(slowdown: Slowdown, hit: Hit) -> dict[str, Any]:
    return {
        "scope": "window",
        "symptom": _SLOWER,
        "server": hit.server or None,
        "deployment": slowdown.deployment,
        "place": hit.server or slowdown.deployment,
        "cause": slowdown.cause,
        "rule": f"{slowdown.cause}.{slowdown.rule}",
        "parameters": json.dumps(slowdown.parameters),
        "confidence": slowdown.confidence,
        "statement": slowdown.statement,
        "start": hit.start * SECOND,
        "end": hit.end * SECOND,
        "day": hit.start // 86_400,
        # Of several days' pieces, the first is the one to cite.
        "weight": 1.0,
        "is_dated": True,
        "needs_support": False,
        "is_claimed": False,
        "is_root": False,
    }


def describe_slowdowns(
    incidents: pl.DataFrame, evidence: pl.DataFrame, findings: pl.DataFrame, slowdowns: list[Slowdown]
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """`incidents` and `evidence`, with what each slowdown cost and what moved with it."""
    rows = findings.drop_nulls("incident_id").sort("start")
    updates, facts = [], []
    for (id_,), pieces in rows.drop_nulls("slowdown").partition_by("incident_id", as_dict=True).items():
        first = slowdowns[pieces["slowdown"][0]]
        hits = [
            (slowdowns[number], hit)
            for number, server in pieces.select("slowdown", "server").iter_rows()
            for hit in slowdowns[number].hits
            if hit.server == (server or "")
        ]
        updates.append({"incident_id": id_, "summary": f"{CAUSES[first.cause].title}: {first.summary}", **_cost(hits)})
        facts += [{"incident_id": id_, "role": role, "statement": text, "rank": 1} for role, text in first.evidence]
    triggers = rows.drop_nulls("added_by").unique("incident_id", keep="first", maintain_order=True)
    for id_, number in triggers.select("incident_id", "added_by").iter_rows():
        if not (slowdown := slowdowns[number]).is_vague:
            text = f"Compared with its baseline, {slowdown.summary}"
            facts.append({"incident_id": id_, "role": "for", "statement": text, "rank": len(evidence)})
    if not updates and not facts:
        return incidents, evidence
    ordered = pl.concat([evidence, EVIDENCE.frame(facts)]).sort(
        pl.col("incident_id").cast(pl.Enum(incidents["incident_id"])),
        pl.col("role").cast(pl.Enum(_ROLES)),
        "rank",
        maintain_order=True,
    )
    return (
        incidents.update(INCIDENTS.frame(updates), on="incident_id"),
        ordered.with_columns(rank=pl.int_range(1, pl.len() + 1).over("incident_id")),
    )


def _cost(hits: list[tuple[Slowdown, Hit]]) -> dict[str, float | None]:
    timed = [
        (hit.requests, slowdown.baseline_latency_s, hit.latency_s)
        for slowdown, hit in hits
        if hit.requests and slowdown.baseline_latency_s is not None and hit.latency_s is not None
    ]
    cost: dict[str, float | None] = {"slowed_requests": round(math.fsum(hit.requests for _, hit in hits)) or None}
    if requests := sum(count for count, _, _ in timed):
        usual, slow = (sum(row[0] * row[side] for row in timed) / requests for side in (1, 2))
        cost |= {
            "baseline_latency_s": round(usual, 3),
            "latency_s": round(slow, 3),
            "added_latency_s": round(max(slow - usual, 0) * requests, 1),
        }
    return cost
