"""Gives staged series their meaning. That happens here, so that a rebuild can use metrics that ingest did not know."""

import json
import re

import polars as pl

from llmortem.catalog.metrics import ENGINE_CONTAINER, METRICS, RUNNING, SIDECAR
from llmortem.lake.staged import SERIES
from llmortem.lake.store import Lake
from llmortem.text.origins import DIMENSIONS, KNOWN_PLACE_LABELS
from llmortem.text.redact import MASK

_LABELS, _MEANING = pl.col("labels"), pl.col("meaning")
_PROMETHEUS_NAME = re.compile(r"[A-Za-z_:][\w:.]*")


def described_series(lake: Lake, files: list[str]) -> pl.DataFrame:
    """Each staged series once, with the meaning that today's catalogue gives it.

    It also gets `is_used`, `is_engine`, as `detail` the values of the labels that its metric is split by, and its
    `container` with a `container_rank`: 0 for a sidecar, 2 for a name that engines have, and else 1.
    """
    series = lake.read_staged(SERIES, *files).sort("meaning", nulls_last=True).unique("series_id", keep="first")
    # The first release masked a secret label's quotes along with its value, which left invalid JSON.
    series = series.with_columns(pl.col("labels").str.replace_all(f'":{MASK}', f'":"{MASK}"', literal=True))
    # Only ranks and priorities decide a meaning, so other labels need not be parsed.
    deciding = _LABELS.str.extract_all(r'"(?:[tpd]p_rank|priority)":"[\w-]*"').list.join(",")
    ranked = pl.concat_str(pl.lit("{"), deciding, pl.lit("}"))
    series = series.with_columns(ranked=ranked, had_meaning=pl.col("meaning").is_not_null())
    spellings = series.select("name", "ranked", "had_meaning").unique()
    meanings = [
        # A bare name that ingest understood, or that Prometheus would not accept, was a column's title.
        METRICS.meaning_of(name, json.loads(labels), is_title=had_meaning or not _PROMETHEUS_NAME.fullmatch(name))
        for name, labels, had_meaning in spellings.iter_rows()
    ]
    found = pl.DataFrame(meanings, schema={"meaning": pl.String, "is_old_name": pl.Boolean}, orient="row")
    described = series.drop(found.columns).join(spellings.hstack(found), on=spellings.columns, validate="m:1")
    described = _without_repeated_ranks(SERIES.conform(described).sort("series_id"))
    details = (
        pl.when(metric.name == _MEANING).then(pl.concat_str(map(_label, metric.split_by), separator="|"))
        for metric in METRICS.entries
        if metric.split_by
    )
    container = _LABELS.str.extract(r'"container":"([^"]+)"')
    container = pl.coalesce(_LABELS.str.extract(r'"exported_container":"([^"]+)"'), container)
    return described.with_columns(
        container=container,
        container_rank=(~container.str.contains(SIDECAR)).cast(pl.Int8)
        * (1 + container.str.contains(ENGINE_CONTAINER)),
        is_used=_MEANING.is_in(list(METRICS.by_meaning)).fill_null(False),
        is_engine=~_MEANING.is_in(METRICS.of_machine),
        detail=pl.coalesce(details),
        custom_labels=_custom_labels(described),
    )


def _custom_labels(series: pl.DataFrame) -> pl.Expr:
    """The labels of unknown meaning that split one target's counter into parts, such as a tenant's name.

    A scraper's labels are on the gauges too, and tell two exports of one figure apart.
    """
    on_gauges = series.filter(_MEANING == RUNNING)["labels"].str.extract_all(r'"\w+":').explode().drop_nulls().unique()
    dimensions = (*DIMENSIONS, *(name for metric in METRICS.entries for name in metric.split_by))
    known = [*on_gauges, *(f'"{name}":' for name in (*dimensions, *KNOWN_PLACE_LABELS, "job", "service"))]
    # cAdvisor's and DCGM's other labels describe a container or a GPU, and change while it stays the same.
    is_split = ~_MEANING.is_in(METRICS.of_machine - {"web_requests_total"}) & _MEANING.is_in(list(METRICS.by_meaning))
    pairs = pl.when(is_split).then(_LABELS).str.extract_all(r'"\w+":"[^"]*"')
    custom = pairs.list.filter(~pl.element().str.extract(r'^"\w+":', 0).is_in(known)).list.join(",")
    return pl.when(custom.n_unique().over("name", _label("instance").alias("instance")) > 1).then(custom)


def _label(name: str) -> pl.Expr:
    return _LABELS.str.extract(f'"{name}":"([^"]*)"').fill_null("")


def _without_repeated_ranks(series: pl.DataFrame) -> pl.DataFrame:
    """Of the tensor-parallel ranks within one data-parallel rank, only the first keeps its meaning."""
    rank = _label("tp_rank").cast(pl.Int64, strict=False)
    alike = _LABELS.str.replace_all(r'"(?:tp|moe_ep)_rank":"\d+"', "")
    return series.with_columns(meaning=pl.when((rank == rank.min().over("name", alike)).fill_null(True)).then(_MEANING))
