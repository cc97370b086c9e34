"""A table with a time column and one column per metric, as Grafana and polling scripts write it, in CSV or JSON."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import polars as pl

from llmortem.catalog.metrics import KV_USAGE, RUNNING, WAITING, is_counter, meaning_of
from llmortem.errors import RefusedError, SkippedError
from llmortem.readers.base import Chunk, Parsed
from llmortem.readers.metrics.origins import REPLICA_LABELS
from llmortem.readers.metrics.series import MetricSeries, add_samples, make_series, split_series
from llmortem.readers.sheets import TIME_TITLE, Sheet, sheet_of

_LABELS = {"__name__", "metric", "name", "engine", "le", "gpu", "model_name", *map(str.lower, REPLICA_LABELS)}
_GPU_TITLES = ("index", "gpu", "uuid", "gpu_uuid", "pci.bus_id", "gpu_bus_id")
_PLACE = re.compile(
    rf"(?i)(?:{'|'.join(REPLICA_LABELS)}|engine|gpu|model|server|host|node|worker|backend|endpoint|target|url|role)"
    r"(?:_?(?:name|id|url))?"
)
_UNIT = re.compile(r"\s*[(\[][^)\]]*[)\]]$")

# A restart sets a counter back. A count for each interval falls at about every second step that it takes.
_MOST_FALLS = 0.2


def as_reading(record: dict[str, Any]) -> dict[str, Any] | None:
    """One poll as a flat row that begins with its time, or None if the object is something else.

    Any key or value may be a user's text, so only the time, known metrics and the names of places are kept.
    """
    inner = (value for value in record.values() if isinstance(value, dict))
    row: dict[str, Any] = {}
    for key, value in (pair for part in (record, *inner) for pair in part.items()):
        if not isinstance(value, dict | list | bool) and f"{key}{value}".isprintable():
            row.setdefault(key, value)
    times = [key for key in row if TIME_TITLE.match(key)]
    if not times:
        return None
    figures = {key: value for key, value in row.items() if _meaning(key) and _is_figure(value)}
    if len({_meaning(key) for key in figures} & {RUNNING, WAITING, KV_USAGE}) < 2:
        return None
    places = {key: value for key, value in row.items() if _PLACE.fullmatch(key) and " " not in str(value)}
    return _time_of({key: row[key] for key in times}) | places | figures


def _time_of(times: dict[str, Any]) -> dict[str, Any]:
    """A poll may also say how long it took, or give its day apart."""
    by_name = {key.lower(): key for key in times}
    if "date" in by_name and re.match(r"\d\d?:", str(times.get(by_name.get("time", "")))):
        return {key: times[key] for key in (by_name["date"], by_name["time"])}

    def rank(key: str) -> tuple[bool, bool]:
        is_instant = re.match(r"\d{10}|.*\d:\d\d", str(times[key]))
        return not is_instant, key.lower() == "date"

    return {(best := min(times, key=rank)): times[best]}


def _is_figure(value: Any) -> bool:
    return not isinstance(value, str) or re.fullmatch(r"[\d.]+%?", value) is not None


@lru_cache(maxsize=1024)
def _meaning(key: str) -> str | None:
    return series_of(key, "", {}).meaning


def read_polls(polls: list[tuple[int, dict[str, Any]]], chunk: Chunk, other_records: int) -> Iterator[Parsed]:
    """Rows of `as_reading` with their lines. A few that cannot be read do not cost the file its other records."""
    tables = defaultdict(list)
    for line, row in polls:
        tables[next(iter(row))].append((line, row))
    for rows in tables.values():
        try:
            yield replace(read_metric_columns(sheet_of(rows, chunk.settings.date_order), chunk), format="metrics json")
        except (RefusedError, SkippedError) as error:
            if not chunk.lines_before and 2 * len(rows) > len(polls) + other_records:
                raise
            yield Parsed(rejects=[(line, str(error)) for line, _ in rows])


def series_of(title: str, path: str, labels: dict[str, str]) -> MetricSeries:
    """A column's series. Where its title is only a legend, such as a pod's name, the file's name gives the metric."""
    name, title_labels = split_series(title) or (_UNIT.sub("", title), {})
    panel = re.split(r"-data-|\.", PurePosixPath(path).name)[0]
    if meaning_of(name, is_title=True).name is None and meaning_of(panel, is_title=True).name:
        name, title_labels = panel, title_labels or ({} if name.lower() == "value" else {"instance": title})
    elif (legend := re.fullmatch(r"(\S+) (?:- )?(\S+)", name)) and meaning_of(legend[1]).name:
        name, title_labels = legend[1], {"instance": legend[2]}
    return make_series(name or title, labels | title_labels, is_title=True)


def _is_from_nvidia_smi(title: str) -> bool:
    return str(meaning_of(_UNIT.sub("", title)).name).startswith("gpu_")


def _nvidia_smi_sheet(sheet: Sheet, time_title: str) -> Sheet:
    """`nvidia-smi --query-gpu=... --format=csv` writes units into its cells, and bit masks in hexadecimal."""
    numbers = [
        pl.coalesce(
            cell.str.extract(r"^0x([0-9A-Fa-f]+)$").str.to_integer(base=16, strict=False).cast(pl.String),
            cell.str.extract(r"^([\d.]+)(?: ?(?:MHz|MiB|W|%))?$"),
        )
        for cell in (pl.col(title) for title in sheet.titles if title != time_title)
    ]
    gpu = next((title for title in _GPU_TITLES if title in sheet.titles), None)
    labels = {title: sheet.rows[title] for title in sheet.titles if title.lower() in _LABELS - {"name", "gpu"}}
    labels |= {"gpu": sheet.rows[gpu]} if gpu else {}
    rows = sheet.rows.with_columns(numbers).drop(_GPU_TITLES, strict=False).with_columns(**labels)
    titles = [title for title in rows.columns if title != "line" and rows[title].count()]
    return replace(sheet, titles=titles, rows=rows)


def read_metric_columns(sheet: Sheet, chunk: Chunk) -> Parsed:
    parsed = Parsed(format="metrics csv")
    time_title = sheet.time_title()
    if time_title is None:
        raise SkippedError(
            "a table without a time column; name one `time`, or map its columns under [[trace_mappings]]"
        )
    if any(_is_from_nvidia_smi(title) for title in sheet.titles):
        sheet = _nvidia_smi_sheet(sheet, time_title)
    rows = sheet.rows.with_columns(sheet.times(time_title, parsed))
    parsed.reject_all(rows.filter(pl.col("written_at").is_null())["line"], f"{time_title!r} is not a time")
    sheet = sheet.with_rows(rows.drop_nulls("written_at"))
    titles = [title for title in sheet.titles if title != time_title]
    numeric = sheet.numeric_titles()
    text_titles = [title for title in titles if title not in numeric or title.lower() in ("engine", "le", "gpu")]
    # Other text is a label only where it tells the rows of one instant apart. A remark would cut a series in two.
    has_shared_times = sheet.rows["written_at"].is_duplicated().any()
    label_titles = [
        title for title in text_titles
        if title.lower() in _LABELS or (has_shared_times and title.lower() not in ("date", "time"))
    ]  # fmt: skip
    value_titles = [title for title in titles if title not in text_titles]
    values = sheet.stacked_numbers(value_titles, parsed)
    keys = list(sheet.rows.select(label_titles).iter_rows()) if label_titles else [()] * sheet.rows.height
    groups = {key: number for number, key in enumerate(dict.fromkeys(keys))}
    series = [one for key in groups for one in _series_of_row(value_titles, label_titles, key, chunk.path)]
    if groups and not any(one.meaning for one in series):
        titles_seen = ", ".join(repr(title) for title in (value_titles or titles)[:3])
        raise SkippedError(f"no column is named after an engine's metric (found {titles_seen}); rename the columns")
    column, row = np.divmod(np.arange(values.len()), max(len(keys), 1))
    index = np.array([groups[key] for key in keys], np.int64)[row] * len(value_titles) + column
    samples = sheet.rows.select("line", "written_at", "clock")[row].with_columns(
        value=values, series=pl.Series(index, dtype=pl.UInt32)
    )
    samples = _without_falling_counters(samples.drop_nulls(), series, value_titles, parsed)
    add_samples(parsed, _with_usage_as_ratio(samples, series, value_titles, parsed), series)
    return parsed


def _without_falling_counters(
    samples: pl.DataFrame, series: list[MetricSeries], titles: list[str], parsed: Parsed
) -> pl.DataFrame:
    """A title such as `preemptions` may stand over a rate, or over a count for each interval."""
    step, index = pl.col("value").sort_by("written_at").diff(), pl.col("series")
    counters = samples.filter(index.is_in([number for number, one in enumerate(series) if is_counter(one.meaning)]))
    steps = counters.group_by("series").agg(falls=(step < 0).sum(), changes=(step != 0).sum())
    falling = steps.filter(pl.col("falls") > 1 + _MOST_FALLS * pl.col("changes"))["series"].sort()
    for number in falling:
        parsed.notes.append(
            f"{titles[number % len(titles)]!r} keeps falling, so it is no running total, and was left out."
        )
    return samples.filter(~index.is_in(falling.implode()))


def _series_of_row(titles: list[str], label_titles: list[str], key: tuple[str, ...], path: str) -> list[MetricSeries]:
    labels = {title.lower(): str(value) for title, value in zip(label_titles, key, strict=True) if value}
    # In the long layout, one column names the metric and another holds its value.
    named = next((labels.pop(name) for name in ("__name__", "metric", "name") if name in labels), None)
    return [series_of(named if named and title.lower() == "value" else title, path, labels) for title in titles]


def _with_usage_as_ratio(
    samples: pl.DataFrame, series: list[MetricSeries], titles: list[str], parsed: Parsed
) -> pl.DataFrame:
    value, index = pl.col("value"), pl.col("series")
    usages = [number for number, one in enumerate(series) if one.meaning == KV_USAGE]
    percentages = samples.filter(index.is_in(usages), value.is_between(1.001, 101))["series"].unique().sort()
    for number in percentages:
        parsed.notes.append(f"{titles[number % len(titles)]!r} goes above 1, so it was read as a percentage.")
    return samples.with_columns(value=pl.when(index.is_in(percentages.implode())).then(value / 100).otherwise(value))
