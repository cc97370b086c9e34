"""Which requests? The traits that set an incident's failures apart from the requests that were fine."""

from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import polars as pl

from llmortem.catalog import CAUSES
from llmortem.incidents.rows import Incident

NUMBERS = (
    "prompt_tokens",
    "max_tokens",
    "temperature",
    "top_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)
CATEGORIES = ("is_structured", "is_stream", "has_tools", "caller", "model", "api")
# A G statistic of 8 arises by chance in about 1 table in 200. A trait must also make a practical difference.
_SIGNIFICANT, _RATE_GAP, _RATE_FACTOR = 8, 0.1, 2
_FEWEST_HEALTHY = 5
_WIDER = timedelta(minutes=10)
_MOST = 4
_FAILED = pl.col("failed")


def failure_factors(incident: Incident, requests: pl.DataFrame) -> list[dict[str, Any]]:
    """`requests` are the deployment's, within an hour of the incident."""
    started = pl.col("started_at")
    rows = requests.with_columns(failed=pl.col("incident_id").eq_missing(incident["incident_id"])).filter(
        _FAILED | pl.col("cause").is_null()
    )
    first, last = rows.filter(_FAILED).select(started.min(), started.max().alias("last")).row(0)
    if first is None:
        return []
    is_own = pl.col("place") == incident["place"]
    during = rows.filter(started.is_between(first, last))
    # Sampling settings shape an output. With other faults they only mark out whoever was calling at the time.
    is_about_output = CAUSES[incident["cause"]].may_spoil_answers
    cohort, numbers = during.filter(is_own), list(NUMBERS if is_about_output else NUMBERS[:2])
    if (~cohort["failed"]).sum() < _FEWEST_HEALTHY:
        cohort = rows.filter(is_own, started.is_between(first - _WIDER, last + _WIDER))
    elif incident["run"] is not None:
        cohort = cohort.with_columns(uptime_s=(started.cast(pl.Int64) - incident["run"]) // 1_000_000)
        numbers.append("uptime_s")
    candidates = [
        *(_best(_by_threshold(cohort, name), name) for name in numbers),
        *(_best(_by_value(cohort, name), name) for name in CATEGORIES),
        _best(_by_value(during, "server"), "server") if incident["replicas_hit"] == 1 else None,
    ]
    return sorted(filter(None, candidates), key=lambda row: -row["g"])[:_MOST]


def _counts(rows: pl.DataFrame, name: str) -> pl.DataFrame:
    return rows.group_by(value=name).agg(n=pl.len().cast(pl.Int64), k=_FAILED.sum().cast(pl.Int64)).sort("value")


def _by_value(rows: pl.DataFrame, name: str) -> Iterator[pl.DataFrame]:
    value = pl.col("value")
    yield _counts(rows.drop_nulls(name), name).with_columns(
        condition="= " + value.cast(pl.String),
        threshold=pl.lit(None, pl.Float64),
        all_n=pl.col("n").sum(),
        all_k=pl.col("k").sum(),
    )


def _by_threshold(rows: pl.DataFrame, name: str) -> Iterator[pl.DataFrame]:
    counts = _counts(rows.drop_nulls(name), name).with_columns(all_n=pl.col("n").sum(), all_k=pl.col("k").sum())
    # Failures that come early in an incident say nothing about the server's age. Those that grow with it do.
    for sign, is_reversed in ((">= ", True), ("<= ", False))[: 1 if name == "uptime_s" else 2]:
        yield counts.with_columns(
            pl.col("n", "k").cum_sum(reverse=is_reversed),
            condition=sign + pl.col("value").cast(pl.String),
            threshold=pl.col("value").cast(pl.Float64),
        )


def _best(splits: Iterator[pl.DataFrame], name: str) -> dict[str, Any] | None:
    n, k, other_n, other_k = pl.col("n"), pl.col("k"), pl.col("all_n") - pl.col("n"), pl.col("all_k") - pl.col("k")

    def likelihood(failures: pl.Expr, total: pl.Expr) -> pl.Expr:
        return pl.sum_horizontal(
            pl.when(part > 0).then(part * (part / total).log()) for part in (failures, total - failures)
        )

    g = 2 * (likelihood(k, n) + likelihood(other_k, other_n) - likelihood(pl.col("all_k"), pl.col("all_n")))
    rate, other_rate = k / n, other_k / other_n
    found = (
        pl.concat(splits)
        .filter(other_n > 0)
        .filter(rate - other_rate >= _RATE_GAP, rate >= _RATE_FACTOR * other_rate, g >= _SIGNIFICANT)
        .select(
            "condition",
            "threshold",
            g=g,
            matching_requests=n,
            matching_failures=k,
            other_requests=other_n,
            other_failures=other_k,
        )
        .sort("g", "condition", descending=[True, False])
    )
    if found.is_empty():
        return None
    row = found.row(0, named=True)
    is_monotonic = row["matching_failures"] == row["matching_requests"] if row["threshold"] is not None else None
    statement = (
        f"With {name} {row['condition']}, {row['matching_failures']:,} of {row['matching_requests']:,} requests "
        f"failed; otherwise {row['other_failures']:,} of {row['other_requests']:,}."
    )
    if is_monotonic is False and name == "prompt_tokens":
        statement += " Some prompts past that length were fine, so this is no hard limit."
    return row | {"factor": name, "is_monotonic": is_monotonic, "statement": statement}
