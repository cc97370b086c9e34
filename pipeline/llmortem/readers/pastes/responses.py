"""Sets a paste's requests and responses apart from its log lines."""

import json
import re

from llmortem.readers.logs.errors import CHAINED, EXCEPTION_LINE
from llmortem.readers.logs.exports import is_log_entry
from llmortem.readers.logs.sniff import is_engine_line, is_log_line
from llmortem.readers.pastes.lines import Line, clear
from llmortem.readers.traces.reprs import PRINTED_OBJECT

# The errors of requests, httpx and asyncio are left out: the server raises those too.
_CLIENT_ERROR = r"(?:(?:openai|anthropic|litellm)\.[\w.]*(?:Error|Timeout)\b|(?:\w+: )?Error code: \d{3}\b)"
_SINGLE_LINE = r"(?:b')?data: ?[{\[]|event: \w|curl: \(\d|(?:< )?HTTP/[\d.]+ \d{3}\b"
SIGNS = rf"""^(?:{_CLIENT_ERROR}|{_SINGLE_LINE}|(?:\S*[$#%] )?curl |\{{\s*"(?:id|error|object)"|ChatCompletion\()"""
_PRINTED = re.compile(rf"(?:[\w ]{{1,30}}[:=] ?)?(?:{PRINTED_OBJECT.pattern})")
_CURL = re.compile(r"(?:\S*[$#%] )? *curl ")
_CURL_BODY = re.compile(r"(?s)(?:-d|--data[\w-]*)[ =]+'(\{.*\})\s*'")
_JSON_START = re.compile(r'\s*(?:\{\s*(?:"|$)|\[\s*(?:\{|$))')
_API_KEY = re.compile(
    r"""["'](?:choices|error|object|messages?|role|usage|detail|prompt|model|meta_info|finish_reason|request)["']"""
)
_TRACEBACK_LINE = re.compile(rf"\s|$|Traceback \(most|{CHAINED}|{EXCEPTION_LINE}|(?:httpx|httpcore)\.")


def take_responses(lines: list[Line]) -> list[Line]:
    """The lines for the transcript reader."""
    taken: list[Line] = []
    at = settled = 0
    # Fenced JSON without any of these keys is not of the API. It may be what the model wrote.
    of_api = {line.block for line in lines if _API_KEY.search(line.text)}
    while at < len(lines):
        line, end = lines[at], at + 1
        if _CURL.match(line.text):
            end = _end_of_curl(lines, at)
            if body := _CURL_BODY.search(" ".join(part.text for part in lines[at:end])):
                taken.append(Line(line.number, body[1], line.block))
            clear(lines[at:end])
        elif re.match(_CLIENT_ERROR, line.text):
            start = at
            while start > settled and _TRACEBACK_LINE.match(lines[start - 1].text):
                start -= 1
            start = next((n for n in range(start, at) if lines[n].text.startswith("Traceback")), at)
            taken.append(Line(line.number, line.text))
            is_server_too = any(is_engine_line(part.text) for part in lines[start:at])
            clear(lines[at if is_server_too else start : end])
            settled = end
        elif _is_response(line.text) and (
            line.block % 2 == 0 or line.block in of_api or not _JSON_START.match(line.text[:200])
        ):
            end = _end_of_value(lines, at)
            taken += [Line(part.number, part.text, part.block) for part in lines[at:end]]
            clear(lines[at:end])
        at = end
    return taken


def _is_response(text: str) -> bool:
    if re.match(_SINGLE_LINE, text) or _PRINTED.match(text[:200]):
        return True
    if not _JSON_START.match(text[:200]) or is_log_line(text) or text.startswith(" " * 5):
        return False
    return not is_json_log_line(text)


def is_json_log_line(text: str) -> bool:
    try:
        return is_log_entry(json.loads(text))
    except (ValueError, RecursionError):
        return bool(re.match(r'\{"log": ?"', text))


def _end_of_value(lines: list[Line], start: int) -> int:
    first, end = lines[start], start + 1
    if not first.text.rstrip().endswith((",", "{", "[", "(")):
        return end
    while end < len(lines) and lines[end].block == first.block and re.match(r'\s|["{}\[\])]', lines[end].text):
        if is_log_line(lines[end].text):
            break
        end += 1
    return end


def _end_of_curl(lines: list[Line], start: int) -> int:
    end, quotes = start + 1, lines[start].text.count("'")
    while end < len(lines) and lines[end].block == lines[start].block and not is_log_line(lines[end].text):
        if not (quotes % 2 or lines[end - 1].text.rstrip().endswith("\\") or re.match(r"\s*-", lines[end].text)):
            break
        quotes += lines[end].text.count("'")
        end += 1
    return end
