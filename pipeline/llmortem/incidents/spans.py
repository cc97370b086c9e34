"""Stretches of time in which a cause holds, and the findings that fall in them.

This package's frames have a `place` (the server, or the deployment where the replica is unknown) and integer times,
`start` and `end`, in microseconds.
"""

import polars as pl

SECOND = 1_000_000
HOUR, DAY = 3600 * SECOND, 86_400 * SECOND
START, END = pl.col("start"), pl.col("end")
SPAN_SCHEMA = pl.Schema(
    {"place": pl.String, "deployment": pl.String, "cause": pl.String, "start": pl.Int64, "end": pl.Int64}
)


def opens_cluster(gap: pl.Expr | float, *keys: str) -> pl.Expr:
    """In rows sorted by `keys` and `start`: whether a row begins more than `gap` after all before it have ended."""
    return (START - END.cum_max().shift().over(keys) > gap).fill_null(True)


def clustered(rows: pl.DataFrame, gap_s: float, keys: tuple[str, ...] = ("place", "cause")) -> pl.DataFrame:
    """The stretches that the rows cover, joined across gaps, each with its number of `findings`."""
    rows = rows.sort(*keys, "start")
    cluster = opens_cluster(gap_s * SECOND, *keys).cum_sum().alias("cluster")
    others = [name for name in ("place", "deployment", "cause") if name not in keys]
    return rows.group_by(*keys, cluster).agg(pl.col(others).first(), START.min(), END.max(), findings=pl.len())


def touching(rows: pl.DataFrame, spans: pl.DataFrame, slack_s: float, *, same_cause: bool = False) -> pl.Series:
    """For each row, the place of a span that it overlaps, or null. A row of unknown replica may touch any replica's."""
    if rows.is_empty() or spans.is_empty():
        return pl.repeat(None, rows.height, dtype=pl.String, eager=True)
    spans = spans.select(SPAN_SCHEMA.names())
    both = pl.concat([spans.with_columns(key="place"), spans.with_columns(key="deployment")])
    by = ["key", "cause"] if same_cause else ["key"]
    # Of the spans that began before a row ended, the one that ends last decides.
    both = both.sort("start").with_columns(reach=END.cum_max().over(by))
    both = both.with_columns(owner=pl.when(pl.col("reach") == END).then("place").forward_fill().over(by))
    slack = int(slack_s * SECOND)
    probes = rows.select("cause", "start", key="place", until=END + slack).with_row_index().sort("until")
    found = probes.join_asof(
        both.select(*by, "reach", "owner", since="start"),
        left_on="until",
        right_on="since",
        by=by,
        check_sortedness=False,
    )
    return found.sort("index").select(pl.when(pl.col("reach") + slack >= START).then("owner")).to_series()
