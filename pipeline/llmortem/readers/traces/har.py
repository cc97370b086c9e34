"""HTTP archives, from a browser, mitmproxy or a test recorder. Only calls to an inference route are requests."""

import base64
import json
import re
import zlib
from typing import Any

from llmortem.readers.base import Parsed
from llmortem.readers.traces.answers import as_object
from llmortem.readers.traces.apis import INFERENCE_ROUTE, Json
from llmortem.readers.traces.exchanges import Exchange
from llmortem.readers.traces.records import as_number, from_record
from llmortem.settings import MIB

NAME = "har"
_LARGEST_BODY = 64 * MIB


def matches(value: Json) -> bool:
    log = value.get("log")
    return (isinstance(log, dict) and isinstance(log.get("entries"), list)) or (
        "startedDateTime" in value and "request" in value
    )


def read(value: Json, line: int, parsed: Parsed) -> list[Exchange]:
    entries = [value] if "startedDateTime" in value else value["log"]["entries"]
    exchanges = [exchange for entry in entries if _is_inference(entry) and (exchange := _exchange(entry, line))]
    if not exchanges:
        parsed.notes.append("An HTTP archive without a POST to an inference route, such as /v1/chat/completions.")
    return exchanges


def _is_inference(entry: Json) -> bool:
    request = entry.get("request") or {}
    return request.get("method") == "POST" and re.search(INFERENCE_ROUTE, str(request.get("url"))) is not None


def _exchange(entry: Json, line: int) -> Exchange | None:
    request, response = entry["request"], entry.get("response") or {}
    status, body = as_number(response.get("status")), _body(response.get("content") or {})
    # A request that got no response has the status 0, and browsers add their own error.
    error = response.get("_error") or response.get("_failureText") or entry.get("_error")
    if not status or status < 0:
        status, error = None, error or "no response was received"
    elif status >= 400 and not as_object(body):
        is_plain = body and not body.lstrip().startswith("<")
        error = body[:200] if body and is_plain else f"HTTP {status:.0f} {response.get('statusText') or ''}".strip()
    elif "data: [DONE]" in (body or "")[-40:]:
        # Chrome reports a stream as aborted when the page stops reading at its last event.
        error = None
    record = {
        "started_at": entry.get("startedDateTime"), "latency_ms": entry.get("time") or 0, "url": request["url"],
        "request": (request.get("postData") or {}).get("text"), "status": status, "error": error, "raw": body,
    }  # fmt: skip
    exchange = from_record(record, line, {})
    if exchange:
        exchange.record["recorded_by"] = NAME
    return exchange


def _body(content: Json) -> str | None:
    """Bodies may be in base64. Polly.JS also leaves them compressed, as a JSON array of encoded pieces."""
    text: Any = content.get("text")
    is_in_pieces = isinstance(text, str) and text.startswith('["')
    if not isinstance(text, str) or not (is_in_pieces or content.get("encoding") == "base64"):
        return text if isinstance(text, str) else None
    try:
        decode = base64.b64decode if content.get("encoding") == "base64" else bytes.fromhex
        data = b"".join(map(decode, json.loads(text) if is_in_pieces else [text]))
        if data.startswith((b"\x1f\x8b", b"\x78\x9c")):
            data = zlib.decompressobj(wbits=zlib.MAX_WBITS | 32).decompress(data, _LARGEST_BODY)
        return data.decode()
    except (ValueError, TypeError, zlib.error):
        return None
