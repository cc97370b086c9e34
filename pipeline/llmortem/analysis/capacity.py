"""How much can this server take, and how many tokens should a request allow?"""

import math
from typing import Any

import polars as pl

from llmortem.catalog import CAUSES, Run
from llmortem.words import count

_HEADROOM = 1.25
# The share of answers that a limit should let through.
_COVERED = 0.95
# When answers were cut, their real lengths are unknown; a limit a little higher would only be hit again.
_BLIND_FACTOR = 4


def concurrency_limits(
    incident: dict[str, Any], requests: pl.DataFrame, timeline: pl.DataFrame, run: Run
) -> list[dict[str, Any]]:
    """`timeline` is the server's during the incident, and `requests` its requests within an hour of it."""
    queued = timeline.filter(pl.col("waiting") > 0, pl.col("running") > 0)
    limits = [limit for limit in (_cache_fit(queued, run), _deadline(incident, requests, queued)) if limit]
    # Behind the cap the cache's limit is only headroom, and the advice is to raise the cap.
    if limits and CAUSES[incident["cause"]].limit == "admission":
        min(limits, key=lambda limit: limit["value"])["is_advice"] = True
    return limits


def _cache_fit(queued: pl.DataFrame, run: Run) -> dict[str, Any] | None:
    """The size is taken from the gauges, which count whole blocks and shared prefixes as token counts cannot."""
    usage = pl.col("kv_usage_ratio")
    share = queued.filter(usage > 0).select((usage / pl.col("running")).median()).item()
    if not share:
        return None
    fit, tokens = max(math.floor(1 / share), 1), run.get("kv_cache_tokens")
    if tokens:
        sums = f"{tokens:,} tokens of cache / {share * tokens:,.0f} tokens held by each running request"
    else:
        sums = f"100% / {share:.2%} held by each running request"
    return {
        "kind": "cache_fit",
        "value": fit,
        "is_advice": False,
        "statement": f"The cache fits {count(fit, 'request')}: {sums}.",
    }


def _deadline(incident: dict[str, Any], requests: pl.DataFrame, queued: pl.DataFrame) -> dict[str, Any] | None:
    """By Little's law, the requests in the system are the rate at which they finish times the time that each stays."""
    timeouts = requests.filter(pl.col("incident_id") == incident["incident_id"], pl.col("symptom") == "timeout")
    deadline, speed = (
        timeouts.select(pl.col("latency_s").median()).item(),
        queued.select(pl.col("generation_tokens_per_s").median()).item(),
    )
    is_during = (
        pl.col("started_at").cast(pl.Int64).is_between(incident["start"] - int((deadline or 0) * 1e6), incident["end"])
    )
    length = pl.col("completion_tokens")
    tokens = requests.select(pl.coalesce(length.filter(is_during).mean(), length.mean())).item()
    if not (deadline and speed and tokens):
        return None
    fit = max(math.floor(speed * deadline / tokens), 1)
    sums = f"{speed:,.0f} tokens/s × {deadline:,.0f} s / {tokens:,.0f} tokens per answer"
    return {
        "kind": "deadline",
        "value": fit,
        "is_advice": False,
        "statement": f"{count(fit, 'request')} can finish within the client's deadline: {sums}.",
    }


def token_limit(incident: dict[str, Any], requests: pl.DataFrame) -> list[dict[str, Any]]:
    length = pl.col("completion_tokens")
    cut = requests.filter(pl.col("incident_id") == incident["incident_id"])
    limit = cut.select(length.max()).item()
    if not limit:
        return []
    whole = requests.filter(
        pl.col("cause").is_null(), pl.col("finish_reason").is_in(["stop", "tool_calls"]), length > limit
    )
    if CAUSES[incident["cause"]].limit == "reasoning_tokens":
        whole = whole.filter((pl.col("reasoning_chars") > 0) | (pl.col("reasoning_tokens") > 0))
    if whole.height >= 5:
        usual = whole.select(length.quantile(_COVERED, "higher")).item()
        value = math.ceil(usual * _HEADROOM)
        sums = f"{_HEADROOM} × {usual:,.0f}, the 95th percentile of the {whole.height:,} longer answers that finished"
    else:
        value = limit * _BLIND_FACTOR
        sums = f"{_BLIND_FACTOR} × {limit:,}, the longest that was cut. Too few longer answers finished to say more"
    return [{"kind": "max_tokens", "value": value, "is_advice": True, "statement": f"max_tokens={value}: {sums}."}]
