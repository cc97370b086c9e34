"""For a summary without incidents: the latency that was seen, and whether a slowdown could have been found."""

from collections.abc import Iterator
from datetime import datetime, timedelta

import polars as pl

from llmortem.detect.slowdowns.causes import TRAFFIC_CAUSES
from llmortem.detect.slowdowns.coverage import why_not_comparable
from llmortem.detect.slowdowns.stage import stored_slowdowns
from llmortem.detect.slowdowns.watch import HISTORY_S
from llmortem.lake.store import Lake
from llmortem.lake.tables import SIGNALS, SOURCES
from llmortem.measures.definitions import LATENCY, STEP_S, TOKEN_TIME, known_sums
from llmortem.present.views.document import Item
from llmortem.present.views.rows import SLACK, Row, rows_of, span_of
from llmortem.text.words import count, timing

_MOST_DEPLOYMENTS = 5


def latency_items(lake: Lake, covered: pl.DataFrame) -> Iterator[Item]:
    """One line for each of the busiest deployments in these rows of `sources`."""
    if covered.is_empty():
        return
    first, last = span_of(covered)
    rows = _seen(lake, covered["deployment"], first, last)
    if not rows:
        yield Item("This data does not show how long requests took, so a slowdown would go unnoticed.", "Latency")
    is_earlier = (pl.col("first_at") < first - SLACK) & (pl.col("last_at") >= first - timedelta(seconds=HISTORY_S))
    with_past = set(lake.read(SOURCES).filter(is_earlier)["deployment"])
    is_then = (s for s in stored_slowdowns(lake) if s.start <= last.timestamp() and s.end >= first.timestamp())
    remarked = {s.deployment for s in is_then if s.is_remark and s.cause in TRAFFIC_CAUSES}
    for place, row in enumerate(rows[:_MOST_DEPLOYMENTS]):
        name = f"{row['deployment']}: " * (len(rows) > 1)
        obstacle = why_not_comparable(lake, row["deployment"], first - timedelta(seconds=STEP_S), last)
        deployment = row["deployment"]
        comparison = _comparison(obstacle, has_past=deployment in with_past, has_remark=deployment in remarked)
        yield Item(f"{name}{_figures(row)} {comparison}", "" if place else "Latency")
    if rest := rows[_MOST_DEPLOYMENTS:]:
        yield Item(f"The report has {count(len(rest), 'more deployment')}.", "")


def _seen(lake: Lake, deployments: pl.Series, first: datetime, last: datetime) -> list[Row]:
    def mean(top: pl.Expr, bottom: pl.Expr) -> pl.Expr:
        total, weight = known_sums(top, bottom)
        return pl.when(total > 0, weight > 0).then(total / weight)

    is_then = pl.col("started_at").is_between(first - timedelta(seconds=STEP_S), last, closed="right")
    measured, estimated = (mean(*fraction) for fraction in LATENCY.fractions)
    return (
        rows_of(lake, SIGNALS, is_then, pl.col("deployment").is_in(deployments.implode()), during=(first, last))
        .group_by("deployment")
        .agg(
            measured_s=measured,
            estimated_s=estimated,
            token_s=pl.coalesce(mean(*fraction) for fraction in TOKEN_TIME.fractions),
            ttft_s=mean(pl.col("ttft_sum_s"), pl.col("ttft_count")),
            requests=pl.max_horizontal(pl.col("requests").sum(), pl.col("latency_count").sum()).round().cast(pl.Int64),
        )
        .filter(pl.coalesce("measured_s", "estimated_s", "token_s").is_not_null())
        .sort("requests", "deployment", descending=[True, False])
        .collect()
        .to_dicts()
    )


def _figures(row: Row) -> str:
    requests = count(row["requests"], "request")
    if row["measured_s"] is None and row["estimated_s"] is None:
        return f"An output token took about {timing(row['token_s'])} on average, as estimated from the load."
    if row["measured_s"] is None:
        return f"{requests} took about {timing(row['estimated_s'])} on average, as estimated from the load."
    first_token = f", and {timing(row['ttft_s'])} to the first token" if row["ttft_s"] else ""
    return f"{requests} took {timing(row['measured_s'])} on average{first_token}."


def _comparison(obstacle: str | None, *, has_past: bool, has_remark: bool) -> str:
    if obstacle:
        return f"A slowdown could not have been found: {obstacle}."
    if has_remark:
        return "For a while it had more work and took longer, which the report describes."
    if has_past:
        return "That is not clearly slower than its earlier traffic."
    return "It did not clearly slow down. With no earlier data, a server that was slow from the start would not show."
