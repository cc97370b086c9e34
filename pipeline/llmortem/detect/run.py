"""Joins rows by server and time: to the run that they fall in, and to other rows near them."""

from datetime import timedelta

import polars as pl


def with_runs(rows: pl.LazyFrame, runs: pl.DataFrame, at: str, *columns: str) -> pl.LazyFrame:
    """Add `run_<column>` from the run that each row falls in. A row before a server's first run takes that run."""
    first = pl.col("started_at") == pl.col("started_at").min().over("server")
    known = runs.select(
        "server",
        *(pl.col(name).alias(f"run_{name}") for name in columns),
        run_from=pl.when(first).then(pl.lit(0).cast(runs.schema["started_at"])).otherwise("started_at"),
    ).sort("run_from")
    return (
        rows.sort(at, maintain_order=True)
        .join_asof(known.lazy(), left_on=at, right_on="run_from", by="server", check_sortedness=False)
        .drop("run_from")
    )


def is_near(rows: pl.DataFrame, others: pl.DataFrame, at: str, within: timedelta, *keys: str) -> pl.Series:
    """For each log record, in order of time: whether another row of its server, with equal `keys`, is that close."""
    by = ["server", *keys]
    joined = rows.join_asof(
        others.select(*by, other_at=at).sort("other_at"),
        left_on="logged_at",
        right_on="other_at",
        by=by,
        strategy="nearest",
        tolerance=within,
        check_sortedness=False,
    )
    return joined["other_at"].is_not_null()
