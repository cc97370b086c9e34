"""Finds the records that describe one request: a client's, a tracing tool's and a gateway's, or a corrected file's."""

from bisect import bisect_left
from itertools import product

import polars as pl

# From the caller inwards. A client's own trace has no name, and any other name is taken for a proxy.
_HOPS = ("", "har", "otel", "langfuse", "litellm")
_PROXIES = ("envoy", "nginx")
_SAME_START_S = 2
# Times are compared on ever coarser grids, so that the closest records pair first. nginx logs whole seconds.
_GRID_S = (0.05, 0.4, 2.5)
_LATENCY_GRID_S = 0.6
_WHOLE_SECOND_SLACK_S = 1.1
_GROUP, _START, _ID = pl.col("group"), pl.col("start_s"), pl.col("request_id")


def same_requests(records: pl.DataFrame) -> pl.DataFrame:
    """The records that share a request with another: their `group`, and their `rank` as a witness, best first.

    A record that a later version of its file replaces has no rank.
    """
    hop = pl.col("recorded_by").fill_null("")
    records = records.with_columns(
        hop=hop,
        depth=hop.replace_strict(_HOPS, range(len(_HOPS)), default=len(_HOPS)),
        end_s=_START + pl.col("latency_s"),
        # A proxy logs the X-Request-Id header, which not every server makes its id from.
        is_id_assumed=hop.is_in(_PROXIES),
        is_refused=((pl.col("http_status") >= 400) & (pl.col("http_status") != 499)).fill_null(False),
    ).sort(~pl.col("has_text"), pl.col("latency_s").is_null(), "depth", "hop", "start_s", "path", "line", "row_in_file")
    records = _with_replaced(records.with_row_index("rank").with_columns(group=pl.col("rank")))
    current = records.filter(pl.col("replaced_by").is_null())
    current = _by_time(_by_id(_by_parent(_by_link(current))))
    replaced = records.drop("group").join(current.select(replaced_by="rank", group="group"), on="replaced_by")
    both = pl.concat([current, replaced.with_columns(rank=None)], how="diagonal_relaxed")
    return both.filter(pl.len().over("group") > 1).select("source", "file_row", "group", "rank")


def _with_replaced(records: pl.DataFrame) -> pl.DataFrame:
    """A file that is saved again replaces its earlier rows: those with the same start, or else on the same line."""
    versions = records.filter(pl.col("is_dated") & (pl.col("source").n_unique().over("path") > 1))
    versions = versions.sort("line", "row_in_file").with_columns(nth=pl.int_range(pl.len()).over("source", "start_s"))
    newest = pl.col("rank").sort_by("version").last()
    versions = versions.with_columns(
        replaced_by=newest.over("path", "start_s", "nth"), is_paired=pl.len().over("path", "start_s", "nth") > 1
    )
    # A rotated log starts again at line 1 with other requests, so lines count only where most starts agree.
    edited = versions.filter((pl.col("is_paired").mean().over("source") > 0.5) & ~pl.col("is_paired"))
    edited = edited.with_columns(nth=pl.int_range(pl.len()).over("source", "line"))
    edited = edited.with_columns(replaced_by=newest.over("path", "line", "nth", "request_id"))
    replaced = pl.concat([versions, edited]).filter(pl.col("replaced_by") != pl.col("rank"))
    return records.join(replaced.select("rank", "replaced_by"), on="rank", how="left", maintain_order="left")


def _merged(records: pl.DataFrame, pairs: pl.DataFrame) -> pl.DataFrame:
    """Move each `group` of the pairs `into` another."""
    pairs = pairs.group_by("group").agg(pl.col("into").min())
    return records.with_columns(_GROUP.replace(pairs["group"], pairs["into"]))


def _by_link(records: pl.DataFrame) -> pl.DataFrame:
    """A span and its log events share the span's id. An id that starts with # holds only within its file."""
    link = pl.col("link_id")
    first = _GROUP.min().over(link, pl.when(link.str.starts_with("#")).then("source"))
    return records.with_columns(group=pl.when(link.is_not_null()).then(first).otherwise(_GROUP))


def _by_parent(records: pl.DataFrame) -> pl.DataFrame:
    """A framework and the SDK beneath it may each make a span of one call."""
    timed = records.drop_nulls(["link_id", "end_s"]).unique("link_id", keep="first")
    parents = timed.select(parent_link_id="link_id", into="group", outer_start_s="start_s", outer_end_s="end_s")
    children = timed.join(parents, on="parent_link_id").filter(
        pl.len().over("parent_link_id") == 1,
        (_START - pl.col("outer_start_s")).abs() < _SAME_START_S,
        (pl.col("end_s") - pl.col("outer_end_s")).abs() < _SAME_START_S,
    )
    return _merged(records, children)


def _by_id(records: pl.DataFrame) -> pl.DataFrame:
    """An id may be sent again, so its records must also start together. Copies of a client's trace are left to SQL."""
    named = records.filter(_ID.is_not_null() & pl.col("is_dated")).sort("request_id", "start_s")
    named = named.with_columns(use=((_ID.ne_missing(_ID.shift())) | (_START.diff() > _SAME_START_S)).cum_sum())
    # Two lines of one log with one id are two attempts. Nested spans with one response id are one call.
    attempt = pl.when(pl.col("link_id").is_null()).then(pl.int_range(pl.len()).over("use", "source")).otherwise(0)
    named = named.with_columns(attempt=attempt).filter((pl.col("hop") != "").any().over("use"))
    return _merged(records, named.with_columns(into=_GROUP.min().over("use", "attempt")))


def _by_time(records: pl.DataFrame) -> pl.DataFrame:
    """Failures have no id, and some formats never have one. Each hop's remaining records are paired by their times."""
    hops = records.sort("depth", "hop")["hop"].unique(maintain_order=True).to_list()
    for number, hop in enumerate(hops[1:], 1):
        is_inner, is_outer = pl.col("hop") == hop, pl.col("hop").is_in(hops[:number])
        alone = records.filter(pl.col("is_dated") & ~(is_inner.any().over("group") & is_outer.any().over("group")))
        outer, inner = (
            alone.filter(side).sort(pl.col("latency_s").is_null(), "rank").unique("group", keep="first")
            for side in (is_outer, is_inner)
        )
        records = _merged(records, _pairs(outer, inner))
    return records


def _pairs(outer: pl.DataFrame, inner: pl.DataFrame) -> pl.DataFrame:
    """Each pair as the inner record's `group`, and the outer one's as `into`."""
    found = [pl.DataFrame(schema={"group": pl.UInt32, "into": pl.UInt32})]

    def keep(pairs: pl.DataFrame) -> None:
        nonlocal outer, inner
        found.append(pairs.filter(_may_be_one()).select(group="group_right", into="group"))
        outer = outer.join(found[-1], left_on="group", right_on="into", how="anti")
        inner = inner.join(found[-1], on="group", how="anti")

    # Records in one cell of a grid pair in order. A range join would grow with the square of the request rate.
    for width, shift, latency_shift in product(_GRID_S, (0, 0.5), (0, 0.5)):
        end, latency = pl.col("end_s") / width + shift, pl.col("latency_s") / min(width, _LATENCY_GRID_S)
        sides = [_in_cells(rows, end, latency + latency_shift) for rows in (outer, inner)]
        keep(sides[0].join(sides[1], on=["cell", "latency_cell", "is_refused", "nth"]))
    # Without a duration, a proxy's time is the end, and a response's `created` is the start.
    is_untimed = pl.col("latency_s").is_null()
    for is_alike in (pl.col("is_refused"), ~pl.col("is_refused")):
        keep(_in_order(outer.filter(is_alike & ~is_untimed), "end_s", inner.filter(is_alike & is_untimed)))
        keep(_in_order(outer.filter(is_alike & is_untimed), "start_s", inner.filter(is_alike)))
    return pl.concat(found)


def _in_cells(rows: pl.DataFrame, end: pl.Expr, latency: pl.Expr) -> pl.DataFrame:
    rows = rows.with_columns(cell=end.floor(), latency_cell=latency.floor()).drop_nulls("cell")
    order = pl.int_range(pl.len()).over("cell", "latency_cell", "is_refused")
    return rows.sort("start_s", "rank").with_columns(nth=order)


def _in_order(outer: pl.DataFrame, outer_time: str, inner: pl.DataFrame) -> pl.DataFrame:
    """Walk both in order of time. With whole seconds, pairing the nearest first would leave records over."""
    outer, inner = outer.sort(outer_time, "rank"), inner.sort("start_s", "rank")
    inner_times, at = inner["start_s"].to_list(), 0
    partners = {}
    for row, time in enumerate(outer[outer_time] if inner_times else ()):
        at = bisect_left(inner_times, time - _WHOLE_SECOND_SLACK_S, at)
        if at < len(inner_times) and inner_times[at] <= time + _WHOLE_SECOND_SLACK_S:
            partners[row], at = at, at + 1
    rows = [pl.Series(list(side), dtype=pl.UInt32) for side in (partners, partners.values())]
    return outer[rows[0]].hstack(inner[rows[1]].select(pl.all().name.suffix("_right")))


def _may_be_one() -> pl.Expr:
    """A gateway may replace the response's id, so different ids are one request only if the token counts agree."""
    tokens = [pl.col(name) == pl.col(f"{name}_right") for name in ("prompt_tokens", "completion_tokens")]
    ids_differ = (pl.col("request_id_right") != _ID) & ~pl.col("is_id_assumed") & ~pl.col("is_id_assumed_right")
    return pl.all_horizontal(tokens).fill_null(~ids_differ.fill_null(False))
