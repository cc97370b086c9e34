"""A table with a time column and one column per metric, as Grafana and polling scripts write it."""

import re
from dataclasses import replace
from pathlib import PurePosixPath

import polars as pl

from llmortem.catalog.metrics import KV_USAGE, METRICS, meaning_of
from llmortem.errors import SkippedError
from llmortem.readers.base import Chunk, Parsed
from llmortem.readers.metrics.origins import REPLICA_LABELS
from llmortem.readers.metrics.series import MetricSeries, add_samples, make_series, split_series
from llmortem.readers.sheets import Sheet

_LABELS = {"__name__", "metric", "name", "engine", "le", "gpu", "model_name", *map(str.lower, REPLICA_LABELS)}
_GPU_TITLES = ("index", "gpu", "uuid", "gpu_uuid", "pci.bus_id", "gpu_bus_id")
_UNIT = re.compile(r"\s*[(\[][^)\]]*[)\]]$")


def series_of(title: str, path: str, labels: dict[str, str]) -> MetricSeries:
    """A column's series. Where its title is only a legend, such as a pod's name, the file's name gives the metric."""
    name, title_labels = split_series(title) or (_UNIT.sub("", title), {})
    panel = re.split(r"-data-|\.", PurePosixPath(path).name)[0]
    if meaning_of(name, is_title=True).name is None and meaning_of(panel, is_title=True).name:
        name, title_labels = panel, title_labels or ({} if name.lower() == "value" else {"instance": title})
    elif (legend := re.fullmatch(r"(\S+) (?:- )?(\S+)", name)) and meaning_of(legend[1]).name:
        name, title_labels = legend[1], {"instance": legend[2]}
    return make_series(name or title, labels | title_labels, is_title=True)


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
    if any(meaning_of(_UNIT.sub("", title)).name in METRICS.of_machine for title in sheet.titles):
        sheet = _nvidia_smi_sheet(sheet, time_title)
    rows = sheet.rows.with_columns(sheet.times(time_title, parsed))
    parsed.reject_all(rows.filter(pl.col("written_at").is_null())["line"], f"{time_title!r} is not a time")
    sheet = sheet.with_rows(rows.drop_nulls("written_at"))
    titles = [title for title in sheet.titles if title != time_title]
    text_titles = [title for title in titles if not sheet.is_numeric(title) or title.lower() in ("engine", "le", "gpu")]
    # Other text is a label only where it tells the rows of one instant apart. A remark would cut a series in two.
    has_shared_times = sheet.rows["written_at"].is_duplicated().any()
    label_titles = [
        title for title in text_titles
        if title.lower() in _LABELS or (has_shared_times and title.lower() not in ("date", "time"))
    ]  # fmt: skip
    series: list[MetricSeries] = []
    samples = []
    values = {title: sheet.numbers(title, parsed) for title in titles if title not in text_titles}
    rows = sheet.rows.with_columns(**values)
    for key, group in rows.partition_by(label_titles, as_dict=True).items() if label_titles else [((), rows)]:
        labels = {title.lower(): str(value) for title, value in zip(label_titles, key, strict=True) if value}
        # In the long layout, one column names the metric and another holds its value.
        named = next((labels.pop(name) for name in ("__name__", "metric", "name") if name in labels), None)
        for title in values:
            series.append(series_of(named if named and title.lower() == "value" else title, chunk.path, labels))
            value = pl.col(title)
            if series[-1].meaning == KV_USAGE and group[title].is_between(1.001, 101).any():
                parsed.notes.append(f"{title!r} goes above 1, so it was read as a percentage.")
                value = value / 100
            columns = ("line", "written_at", "clock")
            samples.append(group.select(*columns, value=value, series=pl.lit(len(series) - 1, pl.UInt32)).drop_nulls())
    if not rows.is_empty() and not any(one.meaning for one in series):
        titles_seen = ", ".join(repr(title) for title in [*(values or titles)][:3])
        raise SkippedError(f"no column is named after an engine's metric (found {titles_seen}); rename the columns")
    if samples:
        add_samples(parsed, pl.concat(samples), series)
    return parsed
