"""A series' name and labels, parsed once however many samples it has."""

import hashlib
import json
import re
from functools import lru_cache
from typing import NamedTuple

import polars as pl

from llmortem.catalog.metrics import METRICS, RUNNING, WAITING, meaning_of
from llmortem.lake.staged import SERIES
from llmortem.readers.base import Parsed
from llmortem.readers.metrics.origins import series_origin, with_unknown_labels
from llmortem.text.redact import MASK, SECRET_NAME, without_secrets

QUOTED = r'"(?:[^"\\]|\\.)*"'
_NAME = r"[A-Za-z_:][\w:.]*"
SERIES_TEXT = rf'(?:{_NAME})?[ \t]*\{{(?:[^"}}]|{QUOTED})*\}}|{_NAME}'
_SERIES = re.compile(rf"({_NAME})?\s*(?:\{{(.*)\}})?", re.DOTALL)
_LABEL = re.compile(rf"\s*([A-Za-z_][\w.]*|{QUOTED})\s*(?:=\s*({QUOTED})\s*)?(?:,\s*|$)")
_ESCAPES = {"n": "\n", '"': '"', "\\": "\\"}


class MetricSeries(NamedTuple):
    series_id: int
    name: str
    labels: str
    meaning: str | None
    """As known at ingest, for alignment. Correlation looks it up again."""
    is_old_name: bool
    engine_index: int
    origin: str | None
    address: str | None
    model: str | None


_SCHEMA = pl.Schema({**SERIES.dtypes, **dict.fromkeys(("origin", "address", "model"), pl.String())})


def _unquote(text: str) -> str:
    return re.sub(r"\\(.)", lambda found: _ESCAPES.get(found[1], found[0]), text[1:-1])


def split_series(text: str) -> tuple[str, dict[str, str]] | None:
    """`name{a="b"}` as a name, which may be empty, and labels. None if it is malformed."""
    whole = _SERIES.fullmatch(text.strip())
    if whole is None:
        return None
    name, body, labels, position = whole[1] or "", (whole[2] or "").strip(), {}, 0
    while position < len(body):
        label = _LABEL.match(body, position)
        if label is None or (label[2] is None and (name or label[1][0] != '"')):
            return None
        key, position = _unquote(label[1]) if label[1][0] == '"' else label[1], label.end()
        if label[2] is None:
            name = key
        else:
            labels[key] = _unquote(label[2])
    return labels.pop("__name__", name), labels


@lru_cache(maxsize=20_000)
def parse_series(text: str) -> MetricSeries | None:
    parts = split_series(text)
    return make_series(*parts) if parts and parts[0] else None


def make_series(name: str, labels: dict[str, str], *, is_title: bool = False) -> MetricSeries:
    labels = {key: MASK if SECRET_NAME.search(key) else value for key, value in sorted(labels.items())}
    text = json.dumps(labels, ensure_ascii=False, separators=(",", ":")).encode(errors="replace").decode()
    digest = hashlib.blake2b(f"{name}{text}".encode(errors="replace"), digest_size=8).digest()
    meaning, is_old_name = meaning_of(name, labels, is_title=is_title)
    engine = labels.get("engine") or labels.get("dp_rank") or ""
    return MetricSeries(
        int.from_bytes(digest, signed=True), name, text, meaning, is_old_name,
        engine_index=int(engine) if re.fullmatch("[0-9]{1,6}", engine) else 0,
        origin=series_origin(name, labels).text(),
        address=labels.get("instance"),
        model=labels.get("model_name"),
    )  # fmt: skip


@lru_cache(maxsize=4)
def _described(series: tuple[MetricSeries, ...]) -> pl.DataFrame:
    known = pl.DataFrame(list(series), schema=_SCHEMA, orient="row")
    is_engine = (~pl.col("meaning").is_in(METRICS.of_machine)).fill_null(False)
    known = known.with_columns(
        origin=pl.Series(with_unknown_labels(series), dtype=pl.String),
        is_engine=is_engine,
        is_load=pl.col("meaning").is_in([RUNNING, WAITING]).fill_null(False),
        kind=pl.when(pl.col("meaning") == "cache_config_info")
        .then(pl.lit("cache_config"))
        .when(pl.col("name") == "process_start_time_seconds")
        .then(pl.lit("process_start")),
    )
    return known.with_columns(without_secrets(known[name]) for name in ("labels", "origin", "address"))


def add_samples(parsed: Parsed, samples: pl.DataFrame, series: list[MetricSeries]) -> None:
    """Stage samples, given as `line`, `written_at`, `clock`, `value` and `series`, an index into the list."""
    if samples.is_empty():
        return
    known = _described(tuple(series))
    parsed.add("series", known)
    index = samples["series"]

    def spread(name: str) -> pl.Expr:
        column = known[name]
        return pl.lit(column[0], column.dtype).alias(name) if column.n_unique() == 1 else pl.lit(column.gather(index))

    samples = samples.with_columns(map(spread, ("series_id", "origin", "is_engine", "is_load")))
    parsed.add("samples", samples)
    # The last sample of a start time tells how long that process was seen.
    fact = pl.struct("series", "value")
    facts = samples.filter(known["kind"].is_not_null().gather(index))
    facts = facts.filter(fact.is_first_distinct() | fact.is_last_distinct())
    if not facts.is_empty():
        facts = facts.with_columns(known.select("kind", "labels")[facts["series"]])
        message = pl.when(pl.col("kind") == "cache_config").then("labels").otherwise(pl.col("value").cast(pl.String))
        parsed.add("lifecycle", facts.with_columns(message=message))
