"""The log reader: its steps, in order.

polars keeps only 32 compiled patterns. A chunk of ordinary lines uses fewer, so none is compiled a second time.
"""

import re
from typing import Any

import numpy as np
import polars as pl

from llmortem.readers.base import Chunk, Parsed, safe_cut
from llmortem.readers.logs.clock import assign_times
from llmortem.readers.logs.context import failure_context, line_context
from llmortem.readers.logs.fields import MESSAGE, extract_fields
from llmortem.readers.logs.forms import matching, with_forms
from llmortem.readers.logs.headers import HEADERS, split_headers
from llmortem.readers.logs.kinds import HOST_UNITS, LIFECYCLE_KINDS, name_kinds
from llmortem.readers.logs.outputs import logged_answers
from llmortem.readers.logs.privacy import safe_messages, without_fragments, without_repeated_keys
from llmortem.readers.logs.records import REACH_LINES, group_records
from llmortem.readers.logs.replicas import SIGNS, mark_parts, mark_replicas, rows_with
from llmortem.readers.logs.turns import mark_turns
from llmortem.readers.logs.wrappers import COLOUR, FILE_LINES, PROCESS_PREFIX, unwrap
from llmortem.settings import Settings
from llmortem.text.redact import without_secrets

_TEXT = pl.col("text")
_RAY_REPEATS = r" ?\[repeated (\d+)x across cluster\](?: \(Ray deduplicates.*)?$"
_RECORD_START = f"{PROCESS_PREFIX}*" + HEADERS["vllm"].pattern.split("??", 1)[1].replace("{time}", HEADERS["vllm"].time)
_RECORD_START += r"|\[\d{4}-\d\d-\d\d \d\d:"
# Merged lines, progress bars and Ray's repeat counts.
_NEEDS_SPLITTING = r"[\r\n]|/s\]|/it\]|x across"
_WORKER = r"\((?:Vllm)?Worker[^()]* pid=[0-9]+\) "
_SIGNS = rf"{SIGNS}|{_NEEDS_SPLITTING}|\) \((?:Vllm)?Worker"
_UNKNOWN_PREFIX = "Some lines start with a prefix of no known wrapper. Any time in it was not read."
_VERSION = r"(?:version |engine \(v)(\d{1,9})\.(\d{1,9})\.\d"
_FIRST_VERSION_WITH_ID_TAILS = (0, 13)
_COLUMNS = [
    "line",
    "written_at",
    "clock",
    "fold",
    "origin",
    "is_time_borrowed",
    "level",
    "process",
    "logger",
    "message",
]


def read_backward_log(chunk: Chunk) -> Parsed:
    """A whole log with its newest line first, as logcli and Grafana export it."""
    lines = plain_lines(chunk)
    mirrored = lines.height + 1 - pl.col("line")
    parsed = read_lines(lines.reverse().with_columns(line=mirrored), chunk)
    for frames in parsed.frames.values():
        frames[:] = [frame.with_columns(line=mirrored) for frame in frames]
    return parsed


def plain_lines(chunk: Chunk) -> pl.DataFrame:
    lines = chunk.lines()
    if b"\x1b" in chunk.data or b"\0" in chunk.data:
        lines = lines.with_columns(_TEXT.str.replace_all(COLOUR + r"|\x00+", ""))
    # A log that was copied from a web page has no-break spaces.
    if b"\xa0" in chunk.data:
        lines = lines.with_columns(_TEXT.str.replace_all("\xa0", " ", literal=True))
    return lines


def read_lines(lines: pl.DataFrame, chunk: Chunk) -> Parsed:
    """Read a frame of `line` and `text`, which may already have `stamp`, `stamp_clock` and `origin`."""
    parsed = Parsed(format="log", state=chunk.state)
    end = lines["line"][-1] + 1
    lines, prefixes = mark_replicas(_unstack_prefixes(_unwrapped(lines)), chunk.state.get("prefixes", []))
    lines, parts = mark_parts(lines, chunk.state.get("parts", []))
    if lines["unknown"].count():
        parsed.notes.append(_UNKNOWN_PREFIX)
    records, is_plain = _as_records(lines)
    taken = records.height
    if not chunk.is_last:
        cut = safe_cut(records["line"].to_numpy(), records["last_line"].to_numpy(), end - REACH_LINES - 1)
        taken = int(records["line"].search_sorted(cut))
        # A log's first lines wait for the first time in it.
        if (
            not chunk.state.get("clocks")
            and not records[:taken].select(pl.coalesce("stamp", "header_at").count()).item()
        ):
            taken, cut = 0, 0
        parsed.unread_from = max(cut, chunk.lines_before + 1)
    if not taken:
        return parsed
    records, parsed.state = _with_times(_with_kinds(records, chunk.settings), chunk, taken)
    parsed.state |= {"prefixes": prefixes} if prefixes else {}
    parsed.state |= {"parts": parts} if parts else {}
    _add_rows(parsed, records if is_plain else _count_repeats(records), chunk)
    return parsed


def read_many_logs(logs: list[tuple[pl.DataFrame, Chunk]]) -> list[Parsed]:
    """The same as `read_lines` on each of many small whole logs. Most of a step's cost is fixed, so they share it."""
    file = (pl.col("line") // FILE_LINES).alias("file")
    lines = pl.concat(lines.with_columns(pl.col("line") + n * FILE_LINES) for n, (lines, _) in enumerate(logs))
    lines, results = mark_parts(mark_replicas(_unwrapped(lines), [])[0], [])[0], [Parsed(format="log") for _ in logs]
    for n in lines.drop_nulls("unknown").select(file.unique()).to_series():
        results[n].notes.append(_UNKNOWN_PREFIX)
    records, is_plain = _as_records(lines)
    records, timed = _with_kinds(records, logs[0][1].settings), []
    for (n,), of_file in records.with_columns(file).partition_by("file", as_dict=True).items():
        of_file, results[n].state = _with_times(of_file, logs[n][1], of_file.height)
        timed.append(of_file)
    # Some rows are kept once for each origin, and two files' origins are not the same one.
    records = pl.concat(timed).with_columns(origin=pl.concat_str(file, "origin", separator=" ", ignore_nulls=True))
    together = Parsed()
    _add_rows(together, records if is_plain else _count_repeats(records), logs[0][1])
    for table, frames in together.frames.items():
        rows = pl.concat(frames, how="diagonal_relaxed").with_columns(
            file, pl.col("line") % FILE_LINES, pl.col("origin").str.extract(r"(?s)^\d+ (.*)")
        )
        for (n,), of_file in rows.partition_by("file", as_dict=True, include_key=False).items():
            results[n].frames[table].append(of_file)
    return results


def _unwrapped(lines: pl.DataFrame) -> pl.DataFrame:
    lines = unwrap(lines)
    return lines.with_columns(has_sign=matching(lines, "text", _SIGNS))


def _as_records(lines: pl.DataFrame) -> tuple[pl.DataFrame, bool]:
    """The records, and whether all lines were plain ones."""
    is_plain = rows_with(lines, _NEEDS_SPLITTING).is_empty()
    return group_records(
        split_headers(lines if is_plain else with_forms(_split_redraws(_split_merged(lines))))
    ), is_plain


def _with_kinds(records: pl.DataFrame, settings: Settings) -> pl.DataFrame:
    records = _with_id_tails(name_kinds(records))
    return records if settings.store_text == "all" else without_fragments(records)


def _with_times(records: pl.DataFrame, chunk: Chunk, taken: int) -> tuple[pl.DataFrame, dict[str, Any]]:
    """The steps that follow one file from record to record, and the state that they leave after `taken` records."""
    # Two services on one host are two origins. The host's own lines are shared by both.
    unit = pl.when(~pl.col("unit").is_in(HOST_UNITS)).then("unit")
    origin = pl.concat_str("origin", unit, separator="/", ignore_nulls=True)
    if records["unit"].count():
        records = records.with_columns(origin=origin, process=pl.coalesce("process", "unit"))
    else:
        records = records.with_columns(pl.col("origin").fill_null(""))
    ahead = records[taken:].with_columns(written_at=pl.coalesce("stamp", "header_at"))
    records, clocks = assign_times(records[:taken], chunk.state.get("clocks", {}))
    records, turns = mark_turns(records, ahead, chunk.state.get("turns", {}))
    records = records.with_columns(
        origin=pl.when(pl.col("origin") != "").then("origin"),
        has_id_tails=pl.col("has_id_tails").forward_fill().fill_null(chunk.state.get("has_id_tails", True)),
    )
    state = {"clocks": clocks, "has_id_tails": records["has_id_tails"][-1]} | ({"turns": turns} if turns else {})
    return records.select(*_COLUMNS, "kind", "has_id_tails", "^form$"), state


def _add_rows(parsed: Parsed, records: pl.DataFrame, chunk: Chunk) -> None:
    parts, settings, records = [], chunk.settings, without_repeated_keys(records, chunk.keys)
    for (kind,), of_kind in records.with_row_index("row").partition_by("kind", as_dict=True).items():
        of_kind = extract_fields(of_kind, str(kind))
        if kind == "response":
            parsed.add("requests", logged_answers(of_kind, settings))
        parts.append(_redact(of_kind, str(kind), settings))
        if kind in ("error", "engine_death", "shutdown"):
            parsed.add("lifecycle", failure_context(parts[-1]))
        elif kind == "other":
            parsed.add("lifecycle", line_context(parts[-1]))
        if kind in LIFECYCLE_KINDS:
            parsed.add("lifecycle", parts[-1])
        elif kind == "error":
            # Only its place matters: a run that never became ready and then logged an error failed to start.
            parsed.add("lifecycle", parts[-1].with_columns(message=None).unique(["origin", "written_at"], keep="first"))
    parsed.add("logs", _in_order(records.drop("message"), parts))


def _in_order(shared: pl.DataFrame, parts: list[pl.DataFrame]) -> pl.DataFrame:
    """The records of all kinds as one frame again. Only their fields are sorted, and not the `shared` columns."""
    fields = pl.concat([part.drop(shared.columns) for part in parts], how="diagonal_relaxed").rechunk()
    fields = fields[np.argsort(fields["row"].to_numpy(), kind="stable")]
    return (shared if shared.height == fields.height else shared[fields["row"]]).hstack(fields.drop("row"))


def _unstack_prefixes(lines: pl.DataFrame) -> pl.DataFrame:
    """Two workers that write at once may put both prefixes on one line, and leave the next line without any."""
    stacked = f"^{_WORKER}{_WORKER}"
    if rows_with(lines, stacked).is_empty():
        return lines
    first = pl.when(_TEXT.str.contains(stacked)).then(_TEXT.str.extract(f"^{_WORKER}", 0)).shift(1)
    is_orphan = first.is_not_null() & ~_TEXT.str.contains(f"^{PROCESS_PREFIX}")
    return with_forms(lines.with_columns(text=pl.when(is_orphan).then(first + _TEXT).otherwise(_TEXT)))


def _split_merged(lines: pl.DataFrame) -> pl.DataFrame:
    """A shipper may merge lines into one entry, each with its own header."""
    is_merged = _TEXT.str.contains(rf"\n(?:{PROCESS_PREFIX}|{_RECORD_START})") & pl.col("json_logger").is_null()
    if not lines.select(is_merged.any()).item():
        return lines
    return lines.with_columns(
        text=pl.when(is_merged).then(_TEXT.str.split("\n")).otherwise(pl.concat_list(_TEXT))
    ).explode("text")


def _split_redraws(lines: pl.DataFrame) -> pl.DataFrame:
    """A progress bar redraws with a bare carriage return, and a record or an error may follow it on the same line."""
    if not lines["text"].str.contains(r"\r|(?:it/s|s/it|toks/s)\] ?\S").any():
        return lines
    marked = _TEXT.str.strip_chars_end("\r").str.replace(
        rf"^([^'\x22]*(?:it/s|s/it|toks/s)\]) ?({_RECORD_START}|[A-Za-z!*])", "${1}\r${2}"
    )
    is_redraw = _TEXT.str.contains(r"\d+%\|| Completed \||^\s*$") & (pl.col("line") == pl.col("line").shift(-1))
    return lines.with_columns(marked.str.split("\r")).explode("text").filter(~is_redraw.fill_null(False))


def _count_repeats(records: pl.DataFrame) -> pl.DataFrame:
    if not (records["message"].str.ends_with("cluster]") | records["message"].str.ends_with(".)")).any():
        return records
    return records.with_columns(
        MESSAGE.str.replace(_RAY_REPEATS, ""), repeats=MESSAGE.str.extract(_RAY_REPEATS).cast(pl.Int64, strict=False)
    )


def _with_id_tails(records: pl.DataFrame) -> pl.DataFrame:
    """Add `has_id_tails` to the records that name a version. It is null on the others."""
    rows = records["kind"].is_in(["start", "config"]).arg_true()
    found = [re.search(_VERSION, message) for message in records["message"].gather(rows)]
    has_tails = [version and (int(version[1]), int(version[2])) >= _FIRST_VERSION_WITH_ID_TAILS for version in found]
    flags = pl.Series(dtype=pl.Boolean).clear(records.height).scatter(rows, pl.Series(has_tails, dtype=pl.Boolean))
    return records.with_columns(has_id_tails=flags)


def _redact(records: pl.DataFrame, kind: str, settings: Settings) -> pl.DataFrame:
    keeps_text = settings.store_text == "all"
    if "public" not in records.columns:
        return records.with_columns(safe_messages(records, kind, keeps_text=keeps_text))
    return records.with_columns(message=without_secrets(records["message" if keeps_text else "public"])).drop("public")
