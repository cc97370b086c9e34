"""CSV and Parquet files: request traces if their columns say so, else metrics."""

import io
import math
from dataclasses import replace

import polars as pl
import pyarrow.parquet as pq

from llmortem.errors import RefusedError, SkippedError
from llmortem.readers.base import Chunk, Parsed
from llmortem.readers.documents import Collector
from llmortem.readers.json_formats import format_of
from llmortem.readers.logs.exports import origins_in, read_log_table
from llmortem.readers.logs.headers import ANY_HEADER
from llmortem.readers.logs.wrappers import TEXT_KEYS
from llmortem.readers.metrics.columns import read_metric_columns
from llmortem.readers.sheets import Sheet, read_sheet
from llmortem.readers.traces.apis import Json
from llmortem.readers.traces.exchanges import stage_exchanges
from llmortem.readers.traces.field_names import clock_reading, fields_among, is_flat_record
from llmortem.readers.traces.records import as_number, from_record, mapping_for
from llmortem.readers.traces.suggest import suggest_mapping
from llmortem.settings import MIB

_TIME_FIELDS = ("started_at", "ended_at")
_NUMBER_FIELDS = (
    "latency_s", "latency_ms", "ttft_s", "ttft_ms", "prompt_tokens", "completion_tokens", "max_tokens", "temperature",
    "cached_tokens", "queue_s",
)  # fmt: skip


def read_csv(chunk: Chunk) -> Parsed:
    parsed = Parsed()
    sheet = read_sheet(chunk.data.decode(), chunk.settings.date_order, parsed)
    mapping = mapping_for(chunk.path, chunk.settings)
    first_row = next(sheet.rows.drop("line").iter_rows(named=True), {})
    if not mapping and _is_export(first_row):
        parsed.absorb(_read_export(sheet.rows, chunk))
    elif mapping or is_flat_record(sheet.titles):
        parsed.absorb(_read_trace_rows(_typed(sheet, mapping, parsed), chunk, "request csv"))
    elif (lines := _log_lines(sheet, parsed)) is not None:
        parsed.absorb(read_log_table(lines, chunk))
    else:
        try:
            parsed.absorb(read_metric_columns(sheet, chunk))
        except SkippedError as error:
            raise SkippedError(suggest_mapping(first_row, chunk.path) or str(error)) from None
    return parsed


def read_parquet(chunk: Chunk) -> Parsed:
    try:
        about = pq.read_metadata(io.BytesIO(chunk.data))
        limit = chunk.settings.limits.document_mib
        size = sum(about.row_group(group).total_byte_size for group in range(about.num_row_groups))
        if max(size, 8 * about.num_rows * about.num_columns) > limit * MIB:
            raise RefusedError(
                f"more than {limit} MiB when unpacked (limits.document_mib). Split it, or raise the limit."
            )
        rows = pl.read_parquet(io.BytesIO(chunk.data))
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError, ValueError) as error:
        raise RefusedError(f"a damaged Parquet file ({error}). Export it again.") from None
    rows = rows.with_columns(pl.col(pl.Datetime).cast(pl.String), line=pl.int_range(1, pl.len() + 1))
    if not mapping_for(chunk.path, chunk.settings):
        first_row = next(rows.drop("line").iter_rows(named=True), {})
        if _is_export(first_row):
            return _read_export(rows, chunk)
        if not is_flat_record(rows.columns) and "response" not in rows.columns:
            unknown = "a Parquet file with unknown columns; map them under [[trace_mappings]] in llmortem.toml"
            raise SkippedError(suggest_mapping(first_row, chunk.path) or unknown)
    return _read_trace_rows(rows, chunk, "request parquet")


def _is_export(row: Json) -> bool:
    """Whether a table's row is in one of the JSON trace formats, as in Langfuse's or Phoenix's CSV."""
    known = format_of(row, is_mapped=False)
    return known is not None and known.is_trace


def _read_export(rows: pl.DataFrame, chunk: Chunk) -> Parsed:
    parsed, collector = Parsed(), Collector(replace(chunk, is_last=True))
    for row in rows.iter_rows(named=True):
        collector.take(row, row.pop("line"))
    stage_exchanges(parsed, collector.finish(parsed, rows["line"][-1] + 1), chunk)
    return parsed


def _log_lines(sheet: Sheet, parsed: Parsed) -> pl.DataFrame | None:
    """The lines of a log, if one of the sheet's columns holds them."""
    titles = {title.lower().strip(" @"): title for title in sheet.titles}
    text = next((titles[key] for key in TEXT_KEYS if key in titles), None)
    time_title = sheet.time_title()
    if not text or not time_title or not sheet.rows[text].str.contains(ANY_HEADER).any():
        return None
    return sheet.rows.select("line", origin=origins_in(sheet.rows)).with_columns(
        sheet.times(time_title, parsed).select(stamp="written_at", stamp_clock="clock"), text=sheet.as_written[text]
    )


def _typed(sheet: Sheet, mapping: dict[str, str], parsed: Parsed) -> pl.DataFrame:
    """Times and numbers are settled a column at a time, since one cell alone can be ambiguous."""
    rows, time_titles = sheet.rows, []
    for title in sheet.titles:
        fields = fields_among([title]) | {field for field, name in mapping.items() if name == title}
        if fields & set(_TIME_FIELDS) and not _is_running_clock(title, sheet.rows[title]):
            time_titles.append(title)
            zone = pl.when(pl.col("clock") == "utc").then(pl.lit("Z")).otherwise(pl.lit(""))
            rows = rows.with_columns(
                sheet.times(title, parsed).select((pl.col("written_at").cast(pl.String) + zone).alias(title))
            )
        elif fields & set(_NUMBER_FIELDS):
            rows = rows.with_columns(sheet.numbers(title, parsed).alias(title))
        elif "content" in fields:
            rows = rows.with_columns(sheet.as_written[title])
    is_timed = rows.select(
        pl.any_horizontal(False, *(pl.col(title).is_not_null() for title in time_titles))
    ).to_series()
    if not is_timed.any():
        return rows
    parsed.reject_all(rows["line"].filter(~is_timed), f"{time_titles[0]!r} is not a time")
    return rows.filter(is_timed)


def _is_running_clock(title: str, cells: pl.Series) -> bool:
    first = as_number(cells.drop_nulls().first(), limit=math.inf)
    return first is not None and clock_reading(title, first) is not None


def _read_trace_rows(rows: pl.DataFrame, chunk: Chunk, format_: str) -> Parsed:
    parsed, mapping = Parsed(format=format_), mapping_for(chunk.path, chunk.settings)
    if absent := [name for name in mapping.values() if not {name, name.split(".")[0]} & set(rows.columns)]:
        raise RefusedError(f"[[trace_mappings]] names the column {absent[0]!r}, which it lacks. Correct the mapping.")
    for part in rows.iter_slices(20_000):
        exchanges = [
            found for row in part.iter_rows(named=True) if (found := from_record(row, row.pop("line"), mapping))
        ]
        stage_exchanges(parsed, exchanges, chunk)
    return parsed
