"""The `harmless_errors` table: what was seen and judged to need no action."""

import polars as pl

from llmortem.incidents.spans import END, START
from llmortem.lake.tables import HARMLESS_ERRORS


def harmless_errors(findings: pl.DataFrame) -> pl.DataFrame:
    """From the findings whose scope is `harmless`."""
    rows = findings.sort("start", "path", "line").group_by(
        "server", "deployment", "day", "template", maintain_order=True
    )
    return HARMLESS_ERRORS.conform(
        rows.agg(
            pl.col("path", "line").first(),
            first_at=START.min(),
            last_at=END.max(),
            records=pl.col("weight").sum(),
            message=pl.col("statement").first(),
            reason=pl.col("parameters").first().str.json_path_match("$.reason"),
        )
    )
