"""Reads a log that may be a paste: each step takes the lines that it understands, and the log reader gets the rest."""

import re
from dataclasses import replace
from itertools import groupby
from typing import Any

import polars as pl

from llmortem.readers.base import WALL_TIME, Chunk, Parsed
from llmortem.readers.logs.commands import Launch, launch_rows
from llmortem.readers.logs.errors import EXCEPTION_LINE, FRAME
from llmortem.readers.logs.headers import HEAD
from llmortem.readers.logs.kubernetes import PodLine
from llmortem.readers.logs.reader import plain_lines, read_lines, read_many_logs
from llmortem.readers.logs.sniff import is_engine_line, is_log_line, is_output_line
from llmortem.readers.pastes import damage, kubectl, launches, notebooks, prose, responses
from llmortem.readers.pastes.lines import Line
from llmortem.readers.pastes.wrapping import join_wrapped
from llmortem.readers.transcripts import read_transcript
from llmortem.settings import MIB

# A paste is read whole, line by line. Past this size a file is a plain log with, at most, a paste at its head.
PASTE_BYTES = 2 * MIB
_HEAD_LINES = 2000
_SIGNS = "|".join(step.SIGNS for step in (damage, kubectl, notebooks, responses, prose, launches))
_STARTS_ERROR = rf"{EXCEPTION_LINE}|{FRAME}|Traceback \(most|EngineCore "
_SCHEMA: dict[str, Any] = {
    "line": pl.Int64, "last_line": pl.Int64, "text": pl.String, "json_level": pl.String, "origin": pl.String,
    "stamp": WALL_TIME, "stamp_clock": pl.String,
}  # fmt: skip


def read_log_or_paste(chunk: Chunk) -> Parsed:
    lines = plain_lines(chunk)
    if chunk.lines_before or not _is_paste(lines["text"].head(_HEAD_LINES)):
        return read_lines(lines, chunk)
    if len(chunk.data) <= PASTE_BYTES:
        return _read_paste(lines, lines.clear(), chunk) if chunk.is_last else Parsed(state=chunk.state, unread_from=1)
    head = max(min(_HEAD_LINES, (lines["text"].str.len_bytes().cum_sum() <= PASTE_BYTES).arg_true().len()), 1)
    return _read_paste(lines.head(head), lines.slice(head), chunk)


def read_plain_logs(chunks: list[Chunk]) -> dict[str, Parsed]:
    """Read together those of these whole files that are no pastes, and return them by path."""
    logs = [(plain_lines(chunk), chunk) for chunk in chunks]
    logs = [(lines, chunk) for lines, chunk in logs if not _is_paste(lines["text"].head(_HEAD_LINES))]
    return {chunk.path: parsed for (_, chunk), parsed in zip(logs, read_many_logs(logs), strict=True)} if logs else {}


def names_a_server(texts: list[str]) -> bool:
    """Whether lines hold an engine's output or its launch."""
    signs = re.compile(launches.SIGNS)
    return any(is_engine_line(text.lstrip("> ")) or signs.search(text.partition('"')[0]) for text in texts)


def holds_paste(texts: list[str]) -> bool:
    """Whether lines of no other format show an error, a launch, or kubectl's output."""
    signs = re.compile(f"{kubectl.SIGNS}|{notebooks.SIGNS}|{damage.SIGNS}|{launches.SIGNS}")
    lines = [Line(0, text) for text in texts]
    prose.mark_blocks(lines)
    is_short_or_markdown = len(texts) <= 40 or any(re.match(prose.MARKDOWN, text) for text in texts)
    return (
        any(signs.search(line.text) or is_log_line(line.text) for line in lines)
        or any(is_output_line(line.text) for line in (lines if is_short_or_markdown else lines[:1] + lines[-3:]))
        or (is_short_or_markdown and bool(prose.quoted_errors(lines)))
    )


def _is_paste(texts: pl.Series) -> bool:
    first = next((text for text in texts.head(5) if text.strip()), "")
    if responses.is_json_log_line(first):
        return False
    signed = texts.filter(texts.str.contains(_SIGNS))
    if not all(map(is_log_line, signed)) or signed.str.contains(f"{kubectl.SIGNS}|{damage.SIGNS}").any():
        return True
    if not is_log_line(first) or first.startswith("Traceback"):
        return texts.len() < _HEAD_LINES
    return _has_wrapped_lines(texts)


def _has_wrapped_lines(texts: pl.Series) -> bool:
    """Whether the longest lines are followed by text that begins no line."""
    lengths = texts.str.len_chars()
    is_long = lengths >= 0.8 * (lengths.max() or 0)  # type: ignore[operator]
    following = texts.filter(is_long.shift(1, fill_value=False) & ~texts.str.starts_with("  ") & (lengths > 0)).head(40)
    return 3 * sum(not is_output_line(text) for text in following) > following.len()


def _read_paste(head: pl.DataFrame, rest: pl.DataFrame, chunk: Chunk) -> Parsed:
    lines = [Line(number, text.rstrip("\r")) for number, text in head.iter_rows()]
    is_markdown = any(re.match(prose.MARKDOWN, line.text) for line in lines)
    prose.mark_blocks(lines)
    cluster = kubectl.take_kubectl_output(lines)
    exchanged = responses.take_responses(lines)
    lines = damage.undo_damage(notebooks.rewrite_drawn_tracebacks(lines))
    lines = [line for _, block in groupby(lines, lambda line: line.block) for line in _repaired(list(block))]
    started: list[tuple[int, str | None, Launch]] = [(n, None, launch) for n, launch in launches.take_launches(lines)]
    printed = prose.without_prose(lines, is_markdown=is_markdown)
    parsed = _read_output(printed, cluster.about_servers(), rest, chunk)
    if started := [*cluster.launches, *started]:
        records = parsed.frames.get("logs")
        parsed.add("lifecycle", launch_rows(started, records[0] if records else None))
    if exchanged:
        transcript = read_transcript(replace(chunk, data=_in_place(exchanged), is_last=True, state={}))
        # Other JSON in a paste is no damaged record.
        parsed.absorb(replace(transcript, rejects=[]))
    parsed.format = "log" if any(parsed.frames.values()) else None
    return parsed


def _repaired(block: list[Line]) -> list[Line]:
    written = [at for at, line in enumerate(block) if line.text.strip()]
    if not written:
        return block
    lines = join_wrapped(block[written[0] : written[-1] + 1])
    # A selection often begins after its first line's prefix and header.
    if len(lines) > 1 and not _header(lines[0]) and is_engine_line(lines[1].text):
        header, text = _header(lines[1]), lines[0].text.strip()
        if not re.search("INFO|DEBUG|WARNING", header) and re.match(_STARTS_ERROR, text):
            lines[0].text = header + text
    return [*block[: written[0]], *lines, *block[written[-1] + 1 :]]


def _header(line: Line) -> str:
    found = re.match(HEAD, line.text[:600])
    return found[0] if found else ""


def _read_output(printed: list[Line], pods: list[PodLine], rest: pl.DataFrame, chunk: Chunk) -> Parsed:
    if not pods and rest.is_empty() and not any(line.level or is_output_line(line.text) for line in printed):
        return Parsed(state=chunk.state)
    rows = [
        *(
            (line.number, max(line.number, line.last_number), line.text, line.level, None, None, None)
            for line in printed
        ),
        *((row.line, row.line, row.text, None, row.pod, row.at, row.at and "utc") for row in pods),
    ]
    lines = pl.DataFrame(rows, schema=_SCHEMA, orient="row").sort("line", maintain_order=True)
    return read_lines(pl.concat([lines, rest.with_columns(last_line="line")], how="diagonal"), chunk)


def _in_place(lines: list[Line]) -> bytes:
    """The lines at their own line numbers."""
    texts = {line.number: line.text for line in lines}
    return "".join(f"{texts.get(number, '')}\n" for number in range(1, max(texts) + 1)).encode()
