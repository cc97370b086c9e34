"""CSV and Parquet files: request traces if their columns say so, else metrics."""

import io

import polars as pl
import pyarrow.parquet as pq

from llmortem.errors import RefusedError, SkippedError
from llmortem.readers.base import Chunk, Parsed
from llmortem.readers.logs.exports import POD_LABELS, read_log_table
from llmortem.readers.logs.headers import ANY_HEADER
from llmortem.readers.logs.wrappers import TEXT_KEYS
from llmortem.readers.metrics.columns import read_metric_columns
from llmortem.readers.sheets import Sheet, read_sheet
from llmortem.readers.traces.exchanges import stage_exchanges
from llmortem.readers.traces.records import ALIASES, from_record, is_flat_record, mapping_for
from llmortem.settings import MIB

_TIME_FIELDS = ("started_at", "ended_at")
_NUMBER_FIELDS = (
    "latency_s", "latency_ms", "ttft_s", "ttft_ms", "prompt_tokens", "completion_tokens", "max_tokens", "temperature",
)  # fmt: skip


def read_csv(chunk: Chunk) -> Parsed:
    parsed = Parsed()
    sheet = read_sheet(chunk.data.decode(), chunk.settings.date_order, parsed)
    mapping = mapping_for(chunk)
    if mapping or is_flat_record({title.lower().replace(" ", "_"): None for title in sheet.titles}):
        parsed.absorb(_read_trace_rows(_typed(sheet, mapping, parsed), chunk, "request csv"))
    elif (lines := _log_lines(sheet, parsed)) is not None:
        parsed.absorb(read_log_table(lines, chunk))
    else:
        parsed.absorb(read_metric_columns(sheet, chunk))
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
    if not mapping_for(chunk) and not is_flat_record(dict.fromkeys(rows.columns)) and "response" not in rows.columns:
        raise SkippedError("a Parquet file with unknown columns; map them under [[trace_mappings]] in llmortem.toml")
    rows = rows.with_columns(pl.col(pl.Datetime).cast(pl.String), line=pl.int_range(1, pl.len() + 1))
    return _read_trace_rows(rows, chunk, "request parquet")


def _log_lines(sheet: Sheet, parsed: Parsed) -> pl.DataFrame | None:
    """The lines of a log, if one of the sheet's columns holds them."""
    titles = {title.lower().strip(" @"): title for title in sheet.titles}
    text, pod = (next((titles[key] for key in keys if key in titles), None) for keys in (TEXT_KEYS, POD_LABELS))
    time_title = sheet.time_title()
    if not text or not time_title or not sheet.rows[text].str.contains(ANY_HEADER).any():
        return None
    return sheet.rows.select("line", origin=pod or pl.lit(None, pl.String)).with_columns(
        sheet.times(time_title, parsed).select(stamp="written_at", stamp_clock="clock"), text=sheet.as_written[text]
    )


def _typed(sheet: Sheet, mapping: dict[str, str], parsed: Parsed) -> pl.DataFrame:
    """Times and numbers are settled a column at a time, since one cell alone can be ambiguous."""
    rows, time_titles = sheet.rows, []
    for title in sheet.titles:
        plain = title.lower().replace(" ", "_")
        fields = {field for field, names in ALIASES.items() if plain in names or mapping.get(field) == title}
        if fields & set(_TIME_FIELDS):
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


def _read_trace_rows(rows: pl.DataFrame, chunk: Chunk, format_: str) -> Parsed:
    parsed, mapping = Parsed(format=format_), mapping_for(chunk)
    if absent := [name for name in mapping.values() if not {name, name.split(".")[0]} & set(rows.columns)]:
        raise RefusedError(f"[[trace_mappings]] names the column {absent[0]!r}, which it lacks. Correct the mapping.")
    for part in rows.iter_slices(20_000):
        exchanges = [
            found for row in part.iter_rows(named=True) if (found := from_record(row, row.pop("line"), mapping))
        ]
        stage_exchanges(parsed, exchanges, chunk)
    return parsed
