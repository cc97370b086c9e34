"""What a terminal showed: JSON over many lines, SSE streams, `curl -i` output, printed SDK objects and exceptions."""

import json
import re
from typing import Any

from llmortem.readers.base import Chunk, Parsed
from llmortem.readers.documents import Collector, is_log_array, too_deep
from llmortem.readers.times import parse_time
from llmortem.readers.traces.exchanges import stage_exchanges
from llmortem.readers.traces.reprs import NODE_OBJECT, PRINTED_ERROR, PRINTED_OBJECT, from_printed_error, parse_printed

STATUS_LINE = re.compile(r"(?:< )?HTTP/[\d.]+ (\d{3})\b(.{0,60})")
_DATE_HEADER = re.compile(r"(?i)(?:< )?date: (.+)")
_BLANK = re.compile(r"[\s,\0\ufeff]*")
_JSON_START = re.compile(r'(?:\{\s*"|\[\s*\{\s*")')
_CUT_START = re.compile(r"[{\[][\s{]*\Z")
_SPREAD = re.compile(r"(?:[ \t].*\n?)+(?:[)}]\s*?\n?)?")
_NO_BODY = re.compile(r"[<*>{]? ?[\w-]+: |[<*>]")
_CURL_ERROR = re.compile(r"curl: \(\d+\) .*")
_CHAINED = ("During handling of the above", "The above exception was")
_FIRST_SLICE_CHARS, _LONGEST_LITERAL = 16_384, 16
_DECODER = json.JSONDecoder(strict=False)


def read_transcript(chunk: Chunk) -> Parsed:
    parsed, collector = Parsed(state=chunk.state), Collector(chunk)
    text = chunk.data.decode()
    position, line = 0, chunk.lines_before + 1
    while position < len(text):
        if (start := _skip_blank(text, position)) > position:
            end = start
        elif _JSON_START.match(text, position):
            found = _read_json(text, position, line, collector)
            if found is None:
                break
            end = found
        elif not chunk.is_last and _CUT_START.match(text, position):
            break
        else:
            end = _end_of_entry(text, position)
            if end == len(text) and not chunk.is_last and PRINTED_OBJECT.search(text, position, position + 200):
                break
            _read_line(text[position:end].rstrip(), line, text[end : end + 80].lstrip(), collector)
        line += text.count("\n", position, end)
        position = end
    if chunk.is_last:
        _close_bare_failure(collector)
    is_unterminated = position == len(text) and not text.endswith("\n")
    exchanges = collector.finish(parsed, line + is_unterminated)
    if exchanges and parsed.format in (None, "request body"):
        parsed.format = "response transcript"
    stage_exchanges(parsed, exchanges, chunk)
    return parsed


def _skip_blank(text: str, position: int) -> int:
    found = _BLANK.match(text, position)
    return found.end() if found else position


def _end_of_entry(text: str, start: int) -> int:
    """The end of the line, or of the lines over which pprint or rich has spread an object."""
    end = text.find("\n", start) + 1 or len(text)
    is_open = text[max(start, end - 80) : end].rstrip().endswith((",", "(", "[", "{", "'"))
    is_printed = is_open and (
        PRINTED_OBJECT.search(text, start, min(start + 200, end)) or NODE_OBJECT.match(text, start)
    )
    if is_printed and (more := _SPREAD.match(text, end)):
        return more.end()
    return end


def _close_bare_failure(collector: Collector) -> None:
    """A failed response may have no body, or only a proxy's HTML page."""
    if collector.context.get("status", 0) >= 400 and collector.context_line:
        collector.take({"error": collector.context["status_text"]}, collector.context_line)


def _read_json(text: str, start: int, line: int, collector: Collector) -> int | None:
    """Read the JSON value that starts here, and return where reading goes on. None means that more lines must come."""
    try:
        value, end = _decode_at(text, start)
    except RecursionError:
        collector.reject(line, too_deep(collector.chunk.settings.limits.json_depth))
        return _next_document(text, start)
    except ValueError as error:
        at = start + getattr(error, "pos", 0)
        if not collector.chunk.is_last and (_skip_blank(text, at) == len(text) or "Unterminated" in str(error)):
            return None
        if text[start] == "[":
            # An array that is cut short still holds its whole items.
            return start + 1
        reason = f"not valid JSON ({getattr(error, 'msg', 'a number is too long')}); is it cut short?"
        collector.reject(line + text.count("\n", start, min(at, len(text) - 1)), reason)
        return _next_document(text, start)
    last_line = line + text.count("\n", start, end)
    if isinstance(value, list) and last_line > line and not is_log_array(value):
        at = start + 1
        for item in value:
            item_start = _skip_blank(text, at)
            line += text.count("\n", at, item_start)
            collector.take(item, line, last_line)
            at = _DECODER.raw_decode(text, item_start)[1]
            line += text.count("\n", item_start, at)
    else:
        collector.take(value, line, last_line)
    return end


def _decode_at(text: str, start: int) -> tuple[Any, int]:
    """The value that starts here, and its end. An error's position counts from `start`.

    Python counts the lines before each error, so it is given a growing slice and not the whole text.
    """
    size = _FIRST_SLICE_CHARS if start else len(text)
    while True:
        try:
            value, length = _DECODER.raw_decode(text[start : start + size])
        except json.JSONDecodeError as error:
            is_cut = error.pos >= size - _LONGEST_LITERAL or error.msg.startswith("Unterminated")
            if not is_cut or start + size >= len(text):
                raise
            size *= 16
        else:
            return value, start + length


def _next_document(text: str, start: int) -> int:
    found = re.compile(r"\n(?=[^\s}\]])").search(text, start)
    return found.end() if found else len(text)


def _read_line(text: str, line: int, following: str, collector: Collector) -> None:
    if text.startswith("data:"):
        _read_event(text[5:].strip(), line, collector)
    elif text.startswith("b'data:"):
        try:
            for event in parse_printed(text).split("\n"):
                _read_event(event.removeprefix("data:").strip(), line, collector)
        except (ValueError, AttributeError):
            collector.reject(line, "printed bytes that are cut short")
    elif text.startswith("event:"):
        if text[6:].strip() in ("message_start", "response.created"):
            collector.remember(line)
    elif status := STATUS_LINE.match(text):
        collector.end_stream(line - 1)
        _close_bare_failure(collector)
        collector.remember(line, status=int(status[1]), status_text=f"HTTP {status[1]}{status[2]}")
    elif date := _DATE_HEADER.match(text):
        collector.remember(line, date=parse_time(date[1]))
    elif error := PRINTED_ERROR.match(text):
        # Of a chain of exceptions, only the last is the request's outcome.
        if not following.startswith(_CHAINED):
            collector.take(from_printed_error(error[1]), line, is_event=collector.is_streaming)
    elif printed := PRINTED_OBJECT.search(text, 0, 200):
        try:
            collector.take(parse_printed(text[printed.start() :]), line)
        except ValueError as problem:
            collector.reject(line, str(problem))
    elif _CURL_ERROR.match(text):
        collector.take({"error": text}, line, is_event=collector.is_streaming)
    elif collector.context.get("status", 0) >= 400 and text and not _NO_BODY.match(text):
        collector.take({"error": text[:200]}, line)


def _read_event(data: str, line: int, collector: Collector) -> None:
    if data == "[DONE]":
        collector.end_stream(line)
    elif data:
        try:
            collector.take(json.loads(data, strict=False), line, is_event=True)
        except (ValueError, RecursionError):
            collector.reject(line, "a stream event that is not valid JSON; is the line cut short?")
