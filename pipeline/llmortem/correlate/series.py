"""Gives staged series their meaning. That happens here, so that a rebuild can use metrics that ingest did not know."""

import json
import re

import polars as pl

from llmortem.catalog.metrics import METRICS
from llmortem.lake.staged import SERIES
from llmortem.lake.store import Lake
from llmortem.text.redact import MASK

_PROMETHEUS_NAME = re.compile(r"[A-Za-z_:][\w:.]*")


def described_series(lake: Lake, files: list[str]) -> pl.DataFrame:
    """Each staged series once, with the meaning that today's catalogue gives it."""
    series = lake.read_staged(SERIES, *files).sort("meaning", nulls_last=True).unique("series_id", keep="first")
    # The first release masked a secret label's quotes along with its value, which left invalid JSON.
    series = series.with_columns(pl.col("labels").str.replace_all(f'":{MASK}', f'":"{MASK}"', literal=True))
    # Only an engine's rank decides a meaning, so the labels of other series need not be parsed.
    ranked = pl.when(pl.col("labels").str.contains('p_rank"', literal=True)).then("labels").otherwise(pl.lit("{}"))
    series = series.with_columns(ranked=ranked, had_meaning=pl.col("meaning").is_not_null())
    spellings = series.select("name", "ranked", "had_meaning").unique()
    meanings = [
        # A bare name that ingest understood, or that Prometheus would not accept, was a column's title.
        METRICS.meaning_of(name, json.loads(labels), is_title=had_meaning or not _PROMETHEUS_NAME.fullmatch(name))
        for name, labels, had_meaning in spellings.iter_rows()
    ]
    found = pl.DataFrame(meanings, schema={"meaning": pl.String, "is_old_name": pl.Boolean}, orient="row")
    described = series.drop(found.columns).join(spellings.hstack(found), on=spellings.columns, validate="m:1")
    return SERIES.conform(described).sort("series_id")
