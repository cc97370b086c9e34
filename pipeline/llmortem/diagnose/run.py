"""Joins rows to the run of their server that they fall in."""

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
