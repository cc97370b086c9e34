"""Which reader a file needs, told from its first bytes and never from its name."""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from llmortem.errors import RefusedError, SkippedError
from llmortem.readers.base import Chunk, Parsed, Reader
from llmortem.readers.json_lines import read_json_lines
from llmortem.readers.logs.reader import plain_lines, read_backward_log
from llmortem.readers.logs.sniff import first_engine_line, is_engine_line, is_error_line, is_log_line
from llmortem.readers.logs.wrappers import COLOUR, MANGLED_COLOUR
from llmortem.readers.metrics.answers import is_long_answer, last_series_start, read_long_answer
from llmortem.readers.metrics.exposition import read_exposition, time_line
from llmortem.readers.metrics.series import SERIES_TEXT
from llmortem.readers.pastes.reader import holds_paste, names_a_server, read_log_or_paste
from llmortem.readers.pastes.responses import is_json_log_line
from llmortem.readers.pastes.sentences import ISSUE_TITLE
from llmortem.readers.sheets import find_layout
from llmortem.readers.tabular import read_csv, read_parquet
from llmortem.readers.times import ISO_TIME
from llmortem.readers.traces.gateways import add_access_lines, is_access_log, read_access_log
from llmortem.readers.traces.records import mapping_for
from llmortem.readers.traces.reprs import NODE_OBJECT, PRINTED_ERROR, PRINTED_OBJECT
from llmortem.readers.transcripts import STATUS_LINE, read_transcript

SNIFF_BYTES = 256 * 1024
_SNIFF_LINES, _SNIFF_CHARS = 400, 2000
_PREAMBLE_LINES = 20_000


class InputFormat(NamedTuple):
    read: Reader
    is_whole: bool = False
    """Whether it can only be read in one piece."""
    last_cut: Callable[[bytes], int] | None = None
    """For a format that is not cut at line ends: the last place where these bytes can be cut."""


def _read_log(chunk: Chunk) -> Parsed:
    """`docker compose logs` and the like put a gateway's lines among the engine's."""
    parsed = read_log_or_paste(chunk)
    add_access_lines(chunk, parsed)
    return parsed


def _read_late_log(chunk: Chunk) -> Parsed:
    """A log that may follow any amount of a job's other output, which is passed over."""
    if chunk.state.get("has_begun"):
        parsed = _read_log(chunk)
    elif first := first_engine_line(plain_lines(chunk)):
        data = b"".join(text for line, text in chunk.byte_lines() if line >= first)
        parsed = _read_log(replace(chunk, data=data, lines_before=first - 1))
        parsed.notes.append(f"The log begins at line {first:,}. What comes before is other output, and was not read.")
    else:
        return Parsed(state=chunk.state)
    parsed.state = parsed.state | {"has_begun": True}
    return parsed


def _read_table_or_late_log(chunk: Chunk) -> Parsed:
    """A job's own output may have as many commas on each line as a table."""
    try:
        table = read_csv(chunk)
    except (SkippedError, RefusedError):
        if (parsed := _read_late_log(chunk)).frames:
            return parsed
        raise
    # `nvidia-smi` prints a real table.
    if table.rejects and (first := _log_among(table.rejects, chunk)):
        table.rejects = [(line, reason) for line, reason in table.rejects if line < first]
        log = _read_late_log(chunk)
        log.notes.pop()
        log.absorb(table)
        return log
    return table


def _or_late_log(read: Reader, has_records: Callable[[Parsed], bool]) -> Reader:
    """A job's own output may be lines of JSON, or look like samples, as `step 12` does."""

    def read_either(chunk: Chunk) -> Parsed:
        if chunk.state.get("has_begun"):
            return _read_late_log(chunk)
        parsed = read(chunk)
        if has_records(parsed):
            parsed.state = parsed.state | {"has_records": True}
        elif parsed.rejects and not chunk.state.get("has_records") and _log_among(parsed.rejects, chunk):
            return _read_late_log(replace(chunk, state={}))
        return parsed

    return read_either


def _has_known_series(parsed: Parsed) -> bool:
    return any(series["meaning"].count() for series in parsed.frames.get("series", []))


def _log_among(rejects: list[tuple[int, str]], chunk: Chunk) -> int | None:
    """The first line of an engine's log, if another format's reader could not read that line."""
    first = first_engine_line(plain_lines(chunk))
    return first if any(line == first for line, _ in rejects) else None


def _read_access_log(chunk: Chunk) -> Parsed:
    return read_json_lines(chunk) if mapping_for(chunk.path, chunk.settings) else read_access_log(chunk)


FORMATS = {
    "log": InputFormat(_read_log),
    "late_log": InputFormat(_read_late_log),
    "access_log": InputFormat(_read_access_log),
    "backward_log": InputFormat(read_backward_log, is_whole=True),
    "exposition": InputFormat(_or_late_log(read_exposition, _has_known_series)),
    "long_answer": InputFormat(read_long_answer, last_cut=last_series_start),
    "json_lines": InputFormat(_or_late_log(read_json_lines, lambda parsed: bool(parsed.frames))),
    "transcript": InputFormat(read_transcript),
    "csv": InputFormat(_read_table_or_late_log, is_whole=True),
    "parquet": InputFormat(read_parquet, is_whole=True),
}

_SAMPLE = re.compile(
    rf"# (?:HELP|TYPE|EOF|UNIT)\b|(?:{SERIES_TEXT})[ \t]+(?:[-+]?[\d.]+(?:[eE][-+]?\d+)?|NaN|[-+]?Inf)"
    r"(?:\s+[-\d.e+]+)?(?: # .*)?\s*$"
)
# A row of `pip list`.
_PACKAGE = re.compile(r"[\w.-]+ +\d+\.\d+\.\d")
_TITLE = r'(?:"[^"]{0,80}"|[\w.#%()/:-]{0,60}(?: [\w.#%()/-]{1,30}){0,2})'
_TITLES = re.compile(rf"{_TITLE}(?:[,;\t|] ?{_TITLE})+(?<![.,:])")
_CONSOLE_SPAN = re.compile(r'\n    "kind": "SpanKind\.')
_PROMPT = re.compile(r"(?m)^\S*[$#>%] curl ")
_SCRAPER_NOTE = re.compile(r"(?im)^#.{0,80}(?:prometheus|metrics|scrape)|https?://\S{1,200}/metrics\b")
_BINARY = re.compile(rb"[\x01-\x08\x0e-\x1a]")
_STAMP = re.compile(rf'(?:(?:\d{{13}}\t)?|\{{.*"timestamp": ?")({ISO_TIME})')


def recognise(head: bytes) -> str:
    """The name of the format that these opening bytes belong to."""
    if head.startswith(b"PAR1"):
        return "parquet"
    if head.startswith(b"# HELP "):
        return "exposition"
    if len(head) >= SNIFF_BYTES and is_long_answer(head):
        return "long_answer"
    if len(_BINARY.findall(head[:4096])) > len(head[:4096]) / 25:
        hint = "; save the sheet as CSV" if head.startswith(b"\xd0\xcf\x11\xe0") else ""
        raise SkippedError(f"a binary file{hint}")
    text = head.decode(errors="replace").replace("\0", "").replace("\xa0", " ")
    whole_lines = [line for line in text.split("\n", 2 * _SNIFF_LINES)[: 2 * _SNIFF_LINES] if line.strip()][
        :_SNIFF_LINES
    ]
    if not whole_lines:
        raise SkippedError("empty")
    lines = [line[:_SNIFF_CHARS] for line in whole_lines]
    if re.search(r"\[\d{1,2}[;m]|\x1b", text):
        lines = [re.sub(f"{COLOUR}|{MANGLED_COLOUR}", "", line) for line in lines]
    lines = [line.rstrip("\r").rsplit("\r", 1)[-1] for line in lines]
    if re.match(ISSUE_TITLE, lines[0]):
        return "log"
    engine_lines = sum(map(is_engine_line, lines))
    # No other format can win the vote below, which on a fleet's small logs would take longer than parsing them.
    if len(head) < SNIFF_BYTES and engine_lines > 0.8 * len(lines):
        return _log_format(lines)
    if is_access_log(lines):
        return _log_format(lines) if engine_lines else "access_log"
    # A console exporter prints its spans among whatever else the application prints.
    if _CONSOLE_SPAN.search(text) and not engine_lines:
        return "transcript"
    objects = [line for line in whole_lines if re.match(r'\s?\{\s*"', line)]
    if sum(map(is_json_log_line, objects[:20])) > len(objects[:20]) / 2:
        return _log_format(whole_lines)
    votes = {
        "exposition": sum(bool(_SAMPLE.match(line)) and not _PACKAGE.match(line) for line in lines),
        "transcript": sum(map(_is_transcript_line, lines)) + len(NODE_OBJECT.findall(text)),
    }
    if votes["exposition"] >= 0.6 * len(lines) or (
        # A loop that greps one metric prints as many times as samples.
        votes["exposition"] >= 0.25 * len(lines)
        and votes["exposition"] + sum(bool(time_line(line)) for line in lines) >= 0.6 * len(lines)
    ):
        return "exposition"
    if not votes["exposition"] and _is_about_scraping(text) and not engine_lines:
        raise SkippedError("a failed scrape, or a scraper's own log: it holds no samples")
    complete = sum(line.rstrip().endswith(("}", "},")) for line in objects) + (len(head) >= SNIFF_BYTES)
    if (
        objects
        and 2 * min(complete, len(objects)) >= len(lines)
        and not votes["transcript"]
        and not _is_run_together(objects[0])
    ):
        return "json_lines"
    # A bug report may quote more responses than log lines, and a log may begin with a line of JSON.
    if len(head) < SNIFF_BYTES and votes["transcript"] and names_a_server(lines):
        return "log"
    if engine_lines > votes["transcript"]:
        return _log_format(lines)
    if re.match(r'\s*(?:\{\s*"|\[\s*\{\s*")', text):
        return "transcript"
    logs = sum(map(is_log_line, lines))
    only_tracebacks = logs == sum(line.startswith("Traceback") for line in lines)
    if votes["transcript"] and (votes["transcript"] >= logs or only_tracebacks):
        return "transcript"
    if logs:
        return _log_format(lines)
    # The commas that end the lines of indented JSON would pass for a table's.
    if re.search(r'(?m)^(?:\[\s{0,99})?\{[ \r]*\n\s{1,99}"\w', text):
        return "log" if names_a_server(lines) else "transcript"
    # Any text with commas has a table's layout, and a table's cells may quote errors.
    is_paste = holds_paste(lines)
    has_titles = any(_TITLES.fullmatch(line) and not is_error_line(line) for line in lines[:3])
    if (has_titles or not is_paste) and find_layout(text) and not (objects and _PROMPT.search(text)):
        return "csv"
    later = [line[:_SNIFF_CHARS] for line in text.split("\n")[_SNIFF_LINES:][:_PREAMBLE_LINES]]
    if is_paste or any(map(is_log_line, later)):
        return "log"
    if objects:
        return "transcript"
    if len(head) >= SNIFF_BYTES or sum(map(bool, later)) > _PREAMBLE_LINES // 2:
        return "late_log"
    raise SkippedError("no log records, metrics or requests in its first lines; docs/inputs.md lists what is read")


def _is_about_scraping(text: str) -> bool:
    """The errors that a loop got from /metrics are not those of requests to the model."""
    has_errors = re.search(r'(?m)^(?:curl: \(\d|\{"(?:object": ?")?error")', text)
    return bool(has_errors and _SCRAPER_NOTE.search(text) and not re.search(r'/v1/|/generate|"choices"', text))


def _is_transcript_line(line: str) -> bool:
    printed = PRINTED_OBJECT.search(line, 0, 200)
    is_printed = printed is not None and not re.search(r"""['"]""", line[: printed.start()])
    return bool(
        is_printed
        or re.match(r"(?:b')?data: ?[{\[]|curl: \(\d", line)
        or STATUS_LINE.match(line)
        or PRINTED_ERROR.match(line)
    )


def _log_format(lines: list[str]) -> str:
    stamps = [found[1].replace(",", ".") for line in lines if (found := _STAMP.match(line))]
    is_backward = 2 * len(stamps) > len(lines) and stamps[0] > stamps[-1] and stamps == sorted(stamps, reverse=True)
    return "backward_log" if is_backward else "log"


def _is_run_together(line: str) -> bool:
    """curl prints no newline after a body, so several can share a line."""
    try:
        return line[json.JSONDecoder().raw_decode(line.strip())[1] :].lstrip().startswith("{")
    except (ValueError, RecursionError):
        return False
