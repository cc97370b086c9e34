"""Weighs slowdowns against the other findings: which is the cause, and which its consequence."""

import json

import polars as pl

from llmortem.catalog import CAUSES
from llmortem.detect.bursts import bursts_among_findings
from llmortem.detect.run import with_runs
from llmortem.detect.slowdowns.causes import TRAFFIC_CAUSES
from llmortem.detect.slowdowns.found import Slowdown
from llmortem.incidents.slowdown_words import advice_values, cause_sentence
from llmortem.incidents.spans import END, SECOND, START, clustered, touching

_CAUSE, _SYMPTOM, _IS_CLAIMED = pl.col("cause"), pl.col("symptom"), pl.col("is_claimed")
_IS_WINDOW = pl.col("scope") == "window"
# Latency is booked when a request ends, so a slowdown is seen later than the gauges that go with it.
_LAG_S = 60
# A fault that covers this share of a slowdown accounts for it.
_COVERED_SHARE = 0.25
_SPOILED_SHARE = 0.1
# In a short record, this many times the requests in flight may be a load test, whatever else moved.
_LOAD_TEST_RATIO = 2.5
# With less of its cache in use, a server could have taken the traffic that queued at its cap.
_ROOM_TO_SPARE_RATIO = 0.5


def add_slowdowns(findings: pl.DataFrame, slowdowns: list[Slowdown], runs: pl.DataFrame) -> pl.DataFrame:
    """Add a finding for each server of each slowdown that is no consequence. Its `slowdown` is its place in the list.

    A slowdown takes over the queues that it caused. But where a short record shows more work running into a limit, as
    in a load test, the limit is the finding, and gets the slowdown in `set_off_by`. So does the limit behind the long
    queue of a remark.
    """
    findings = findings.with_columns(slowdown=pl.lit(None, pl.Int64), set_off_by=pl.lit(None, pl.Int64))
    rows = []
    for number, slowdown in enumerate(slowdowns):
        if any(explains(other, slowdown) for other in slowdowns if not other.is_remark):
            continue
        start, end = slowdown.start * SECOND, slowdown.end * SECOND
        is_near = (pl.col("deployment") == slowdown.deployment) & (start - _LAG_S * SECOND <= END) & (end >= START)
        if _follows_from_fault(slowdown, findings.filter(is_near)):
            continue
        servers = [hit.server for hit in slowdown.hits]
        is_here = is_near & (pl.col("place").is_in(servers) | pl.col("server").is_null() | pl.lit(servers == [""]))
        is_limit = _CAUSE.is_in(CAUSES.having("slows_requests")) & (_SYMPTOM != "frozen")
        is_queue = is_here & _IS_WINDOW & ~_IS_CLAIMED & (is_limit | _SYMPTOM.is_in(["backlog", "deferred"]))
        is_vague, is_upstream = slowdown.cause == "unexplained_slowdown", _is_upstream(slowdown)
        limits = findings.filter(is_queue, (_SYMPTOM != "backlog") | is_vague)
        # The prompts that fill the cache or the cap also crowd the steps. That is no second incident.
        is_prefill = _CAUSE.str.starts_with("prefill")
        is_reached = is_queue & ~(is_prefill & (slowdown.is_established and limits.filter(~is_prefill).height > 0))
        set_off_by = pl.when(is_reached).then(number).otherwise("set_off_by")
        if slowdown.is_remark:
            findings = findings.with_columns(set_off_by=set_off_by)
            continue
        # Bursts that only crowd the steps have reached no limit that a setting could raise.
        is_upstream |= slowdown.is_established and slowdown.rule == "bursts" and limits.filter(~is_prefill).is_empty()
        is_work = not is_upstream and (is_vague or slowdown.cause in TRAFFIC_CAUSES)
        if (is_work and limits.height) or _was_evicted(slowdown, limits) or _was_held_back(slowdown, limits):
            findings = findings.with_columns(set_off_by=set_off_by)
            continue
        # A queue that stood well before the slowdown is a problem of its own.
        is_taken = is_queue & (is_upstream | (_SYMPTOM == "backlog")) & (start - 2 * _LAG_S * SECOND <= START)
        findings = _take_over(findings, slowdown, findings.filter(is_taken, slowdown.cause != _CAUSE), is_here)
        rows.append(_findings_of(slowdown, number))
    findings = _without_harmless_bursts(findings, runs)
    if not rows:
        return findings
    added = pl.concat(rows).with_columns(
        id=pl.int_range(pl.len()) + (findings["id"].max() or 0) + 1,
        # A run's first block may begin a moment before the run does.
        started_at=(START + 20 * SECOND).cast(runs.schema["started_at"]),
    )
    added = with_runs(added.lazy(), runs, "started_at", "start").collect().rename({"run_start": "run"})
    return pl.concat([findings, added.drop("started_at")], how="diagonal_relaxed")


def explains(other: Slowdown, slowdown: Slowdown) -> bool:
    """That users waited is no second incident beside the slower engine, or the rejected drafts, that made them wait."""
    if other.deployment != slowdown.deployment or not other.subject != slowdown.subject == "waiting":
        return False
    shared_s = min(other.end, slowdown.end) - max(other.start, slowdown.start)
    shares_server = {hit.server for hit in other.hits} & {hit.server for hit in slowdown.hits}
    return bool(shares_server) and 2 * shared_s >= slowdown.end - slowdown.start


def _is_upstream(slowdown: Slowdown) -> bool:
    """Whether it is the cause of a full cache or a queue at the same time."""
    is_traffic = slowdown.cause in TRAFFIC_CAUSES
    if slowdown.cause == "unexplained_slowdown" or (is_traffic and slowdown.confidence == "suspected"):
        return False
    if slowdown.is_established or slowdown.cause in ("gpu_throttling", "speculation_collapse"):
        return True
    in_flight = slowdown.figures.get("requests_in_flight")
    has_same_callers = in_flight is not None and in_flight.ratio < _LOAD_TEST_RATIO
    return has_same_callers and slowdown.cause in ("prefix_cache_collapse", "longer_prompts", "restart_regression")


def _was_evicted(slowdown: Slowdown, limits: pl.DataFrame) -> bool:
    """A full cache evicts prefixes. It is the cause of lost hits if it came first, or with many more callers."""
    full = limits.filter(CAUSES.blamed_for("preemption") == _CAUSE)
    came_first = not full.filter((slowdown.start - _LAG_S) * SECOND > START).is_empty()
    is_crowded = not full.is_empty() and not _is_upstream(slowdown)
    return slowdown.cause == "prefix_cache_collapse" and (came_first or is_crowded)


def _was_held_back(slowdown: Slowdown, limits: pl.DataFrame) -> bool:
    """More work does not explain a queue at a cap that leaves most of the server unused."""
    usage = slowdown.figures.get("kv_usage_ratio")
    has_room = usage is not None and usage.during < _ROOM_TO_SPARE_RATIO
    return slowdown.cause in TRAFFIC_CAUSES and has_room and "at_cap" in limits["symptom"]


def _covered(findings: pl.DataFrame, slowdown: Slowdown, slack_s: int = 0) -> float:
    """The share of the slowdown's time in which any of the findings holds."""
    start, end = slowdown.start * SECOND, slowdown.end * SECOND
    inside = (END + slack_s * SECOND).clip(start, end) - START.clip(start, end)
    return float(clustered(findings, slack_s, keys=("deployment",)).select(inside.sum()).item() / (end - start))


def _follows_from_fault(slowdown: Slowdown, near: pl.DataFrame) -> bool:
    """A stall or a crash delays requests, and output that runs away makes answers long."""
    stalls, crashes = near.filter(_SYMPTOM == "frozen"), near.filter(_CAUSE.is_in(CAUSES.having("takes_server_down")))
    is_distinct = _is_upstream(slowdown) or slowdown.is_after_restart
    delays = _covered(stalls, slowdown) if is_distinct else _covered(pl.concat([stalls, crashes]), slowdown, _LAG_S)
    spoiled = near.filter(_CAUSE.is_in(CAUSES.having("shows_in_answers")))
    runaways = _covered(spoiled.filter(_IS_WINDOW), slowdown) if slowdown.subject != "drafts" else 0
    failed = spoiled.filter(pl.col("scope") == "request").height
    # A long prompt is booked only when it is done, so until then its steps look like a slower engine's.
    starved = _covered(near.filter(_SYMPTOM == "decode_collapse"), slowdown) * (slowdown.cause == "engine_slowdown")
    return max(delays, runaways, starved) >= _COVERED_SHARE or failed > _SPOILED_SHARE * slowdown.requests


def _take_over(findings: pl.DataFrame, slowdown: Slowdown, queues: pl.DataFrame, is_here: pl.Expr) -> pl.DataFrame:
    """Make the queues, and the timeouts that they had claimed, consequences of the slowdown."""
    if queues.is_empty():
        return findings
    was_claimed = is_here & _IS_CLAIMED & _CAUSE.is_in(queues["cause"].implode())
    is_taken = ((pl.col("id").is_in(queues["id"].implode()) & _IS_WINDOW) | was_claimed).fill_null(False)
    place = pl.lit(slowdown.deployment) if not slowdown.hits[0].server else pl.col("place")
    return findings.with_columns(
        cause=pl.when(is_taken).then(pl.lit(slowdown.cause)).otherwise(_CAUSE),
        place=pl.when(is_taken).then(place).otherwise("place"),
        is_claimed=_IS_CLAIMED | is_taken,
        template=pl.when(~is_taken).then("template"),
    )


def _without_harmless_bursts(findings: pl.DataFrame, runs: pl.DataFrame) -> pl.DataFrame:
    """A short queue in a long record is an incident only if users waited for it, or requests failed in it."""
    is_burst = _IS_WINDOW & bursts_among_findings(runs) & ~_IS_CLAIMED & pl.col("set_off_by").is_null()
    bursts = findings.filter(is_burst)
    if bursts.is_empty():
        return findings
    harmful = bursts.filter(touching(bursts, findings.filter(~_IS_WINDOW), _LAG_S, same_cause=True).is_not_null())
    return findings.filter(~is_burst | pl.col("id").is_in(harmful["id"].implode()))


def _findings_of(slowdown: Slowdown, number: int) -> pl.DataFrame:
    return pl.DataFrame(slowdown.hits, orient="row").select(
        server=pl.col("server").replace("", None),
        place=pl.col("server").replace("", slowdown.deployment),
        start=START * SECOND,
        end=END * SECOND,
        day=START // 86_400,
        slowdown=pl.lit(number, pl.Int64),
        weight=pl.lit(float(slowdown.requests)),
        scope=pl.lit("window"),
        symptom=pl.lit("slower"),
        deployment=pl.lit(slowdown.deployment),
        cause=pl.lit(slowdown.cause),
        rule=pl.lit(f"{slowdown.cause}.{slowdown.rule}"),
        parameters=pl.lit(json.dumps(advice_values(slowdown))),
        confidence=pl.lit(slowdown.confidence),
        statement=pl.lit(cause_sentence(slowdown)),
        is_dated=True,
        needs_support=False,
        is_claimed=False,
        is_root=False,
    )
