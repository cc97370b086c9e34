"""AIPerf's profile_export.jsonl, with a line for each request."""

from typing import Any

from llmortem.readers.base import Parsed
from llmortem.readers.benchmark_reports import aiperf_unit
from llmortem.readers.traces.apis import Json
from llmortem.readers.traces.exchanges import Exchange
from llmortem.readers.traces.records import as_number, from_record

NAME = "aiperf"


def matches(value: Json) -> bool:
    about = value.get("metadata")
    return isinstance(about, dict) and "request_start_ns" in about and "metrics" in value


def read(value: Json, line: int, parsed: Parsed) -> list[Exchange]:
    def metric(name: str) -> Any:
        found = value["metrics"].get(name) or {}
        return None if (number := as_number(found.get("value"))) is None else number * aiperf_unit(found)

    about, error = value["metadata"], value.get("error") or {}
    flat = {
        "started_at": about["request_start_ns"], "ended_at": about.get("request_end_ns"),
        "ttft_s": metric("time_to_first_token"), "prompt_tokens": metric("input_sequence_length"),
        "completion_tokens": metric("output_sequence_length"), "status": error.get("code"),
        "error": error.get("message") or error.get("type"),
        "finish_reason": "abort" if about.get("was_cancelled") else None,
    }  # fmt: skip
    exchange = from_record(flat, line, {})
    return [exchange] if exchange else []
