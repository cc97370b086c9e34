"""Tells apart the servers whose lines share one log, where nothing in it names a pod or host."""

import re
from datetime import datetime, timedelta

import polars as pl

from llmortem.readers.logs.clock import WINTER_TIME_MONTHS
from llmortem.readers.logs.forms import with_forms
from llmortem.readers.logs.wrappers import FILE_LINES
from llmortem.text.origins import PREFIX, SEPARATOR

_TEXT, _LABEL = pl.col("text"), pl.col("label")
_RAY_REPLICA = r"^\(ServeReplica:(?:[^()]*:)?([^():]*? pid=\d+)(?:,( ip=[^)]+))?\)"
_PROCESS, _PART_OF_A_SERVER = r"^\(([^()]*? pid=\d+)", r"^(?:ApiServer_|APIServer|EngineCore)"
# What changes from line to line in one server's prefix: times, ids, line numbers, streams and levels.
_VARYING = (
    r"(?i)\d{1,4}[-/.]\d\d?[-/.]\d{1,4}T?|\d\d?:\d\d(?::\d\d)?(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d| ?[AP]M)?"
    r"|\b[\da-f-]{16,}\b"
    r"|\b(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec) +\d+\b|\b\d+\.\d+s?(?: |\]|$)|(?:^| )\d+(?:[ \t]|$)"
    r"|\b(?:std)?(?:out|err)\b|\b(?:debug|info|warn(?:ing)?|error|utc|mon|tue|wed|thu|fri|sat|sun)\b"
)
# Each server writes these itself, where its workers write none.
_SERVER_LINE = r"Avg prompt throughput: |vLLM (?:API )?server version|EngineCore encountered a fatal error|#running-req"
# A prefix that few lines share is no server's name.
_LEAST_LINES = 3
_SAMPLE_LINES = 2000
_START = r"server version \d|[█▄▀] +version \d"
_HEADER_TIME = re.compile(r"\b[A-Z]+ (\d\d)-(\d\d) (\d\d):(\d\d):(\d\d)")
# A start prints a few lines before its version, and an earlier log may end in many that have no time.
_LINES_BEFORE_START = 500
# Less may be a slow writer, and more is a New Year.
_STEP_BACK = timedelta(minutes=1), timedelta(days=180)
SIGNS = r"\(ServeReplica:|Avg prompt throughput: |version \d"
"""Each line that tells servers apart holds one of these."""


def rows_with(lines: pl.DataFrame, pattern: str) -> pl.Series:
    """The rows that match, of those that `has_sign`. One search for all signs spares each step a pass over the log."""
    rows = lines["has_sign"].arg_true()
    return rows.filter(lines["text"].gather(rows).str.contains(pattern))


def mark_replicas(lines: pl.DataFrame, known: list[str]) -> tuple[pl.DataFrame, list[str]]:
    """Add the replica to each line's `origin`. `known`, and the list returned, are a log's prefixes so far."""
    if len(rows_with(lines, r"^\(ServeReplica:")):
        actor = _TEXT.str.extract(_RAY_REPLICA, 1) + _TEXT.str.extract(_RAY_REPLICA, 2).fill_null("")
        return _marked(lines, actor), known
    if not lines["prefix"].count():
        return _by_process(lines, known)
    words = pl.col("prefix").str.replace_all(_VARYING, " ").str.extract_all(r"[\w][\w.-]*").list.join("-")
    labelled = lines.with_columns(label=pl.when(words != "").then(words), file=pl.col("line") // FILE_LINES)
    of_label = ("file", "label")
    is_server = _TEXT.str.contains(_SERVER_LINE).any().over(of_label) & (pl.len().over(of_label) >= _LEAST_LINES)
    labelled = labelled.with_columns(server=pl.when(is_server | _LABEL.is_in(known)).then(_LABEL))
    server = pl.col("server")
    found = sorted({*known, *labelled["server"].drop_nulls().unique()})
    is_mixed = (server.drop_nulls().n_unique().over("file") > 1) | (bool(known) and len(found) > 1)
    if not labelled.select(is_mixed.any()).item():
        return lines, found
    # An unknown prefix is recognised only before vLLM's header. A bare line has it too, or follows one that does.
    prefixes = dict(labelled.drop_nulls("server").select("prefix", "server").unique().iter_rows())
    if len(prefixes) <= _LEAST_LINES * len(found):
        for prefix, label in prefixes.items():
            has_it = _LABEL.is_null() & _TEXT.str.starts_with(prefix)
            labelled = labelled.with_columns(
                text=pl.when(has_it).then(_TEXT.str.strip_prefix(prefix)).otherwise(_TEXT),
                server=pl.when(has_it).then(pl.lit(label)).otherwise(server),
            )
    nearest = pl.when(_LABEL.is_null()).then(server.forward_fill().over("file")).otherwise(server)
    return with_forms(_marked(labelled, pl.when(is_mixed).then(nearest)).select(lines.columns)), found


def mark_parts(lines: pl.DataFrame, known: list[int]) -> tuple[pl.DataFrame, list[int]]:
    """Whole logs that were put one after another, as `kubectl logs -l` does: a start steps back in time.

    Alignment joins the parts again if they are one server's. `known`, and the list returned, are their first lines.
    """
    starts = rows_with(lines, _START)
    starts = starts.filter(lines["origin"].gather(starts).is_null())
    firsts = sorted({*known, *filter(None, (_first_line_of_part(lines, row) for row in starts if row))})
    if not firsts:
        return lines, known
    edges = pl.lit(pl.Series(firsts))
    line = pl.col("line").cast(pl.Int64)
    passed = edges.search_sorted(line, "right") - edges.search_sorted(line - line % FILE_LINES, "right")
    return _marked(
        lines, pl.when(passed > 0, pl.col("origin").is_null()).then(pl.format("part-{}", passed + 1))
    ), firsts


def _first_line_of_part(lines: pl.DataFrame, start_row: int) -> int | None:
    before = lines[max(start_row - _LINES_BEFORE_START, 0) : start_row + 1].select("line", "stamp", "text").reverse()
    rows = before.iter_rows()
    first, stamp, text = next(rows)
    started_at = stamp or _header_time(text)
    if started_at is None:
        return None
    for line, other_stamp, text in rows:
        at = other_stamp if stamp else _header_time(text)
        if line // FILE_LINES != first // FILE_LINES or (at and at < started_at - _STEP_BACK[0]):
            break
        if at and at - started_at > _STEP_BACK[0]:
            is_night = started_at.hour < 4 or started_at.hour == 23
            is_winter_time = (
                is_night and started_at.month in WINTER_TIME_MONTHS and at - started_at <= timedelta(hours=1)
            )
            return int(first) if at - started_at < _STEP_BACK[1] and (stamp or not is_winter_time) else None
        first = line if at else first
    return None


def _header_time(text: str) -> datetime | None:
    found = _HEADER_TIME.search(text, 0, 200)
    try:
        return datetime.fromisoformat("2000-{}-{}T{}:{}:{}".format(*found.groups())) if found else None
    except ValueError:
        return None


def _by_process(lines: pl.DataFrame, known: list[str]) -> tuple[pl.DataFrame, list[str]]:
    """For the actors of one Ray driver: their stats lines take turns, under different pids."""
    lane = (pl.col("line") // FILE_LINES).alias("file"), "origin"
    rows = rows_with(lines, "Avg prompt throughput: ")
    # Capture groups are slow, so a sample first rules out the usual log of one server.
    sample = lines["text"].gather(rows.sample(min(len(rows), _SAMPLE_LINES), seed=0))
    if not known and sample.str.extract(_PROCESS, 1).drop_nulls().n_unique() < 2:
        return lines, known
    stats = lines.select(*lane, "text")[rows].with_columns(label=_TEXT.str.extract(_PROCESS, 1))
    stats = stats.filter(~_LABEL.str.contains(_PART_OF_A_SERVER))
    takes_turns = _LABEL.rle_id().max() >= 2 * _LABEL.n_unique()
    mixed = stats.filter((takes_turns | _LABEL.is_in(known).any()).over("file", "origin"))
    if mixed.is_empty():
        return lines, known
    names = mixed["label"].str.extract(r"^(.*) pid=").unique().implode()
    label = _TEXT.str.extract(_PROCESS, 1)
    labelled = lines.with_columns(lane[0], label=pl.when(label.str.extract(r"^(.*) pid=").is_in(names)).then(label))
    server = pl.coalesce(_LABEL.forward_fill(), _LABEL.backward_fill()).over("file", "origin")
    is_mixed = pl.struct("file", "origin").is_in(
        mixed.select(pl.struct("file", "origin").unique()).to_series().implode()
    )
    marked = _marked(labelled, pl.when(is_mixed).then(server))
    return marked.select(lines.columns), sorted({*known, *mixed["label"].unique()})


def _marked(lines: pl.DataFrame, replica: pl.Expr) -> pl.DataFrame:
    marked = pl.col("origin").fill_null("") + f"{SEPARATOR}{PREFIX} " + replica
    return lines.with_columns(origin=pl.coalesce(marked, "origin"))
