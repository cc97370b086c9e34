"""inference-perf's per_request_lifecycle_metrics.json. Its times are on a monotonic clock."""

from llmortem.readers.base import Parsed
from llmortem.readers.traces.apis import Json
from llmortem.readers.traces.exchanges import Exchange
from llmortem.readers.traces.records import from_record

NAME = "inference-perf"


def matches(value: Json) -> bool:
    info = value.get("info")
    is_timed = {"start_time", "end_time", "error"} <= value.keys()
    return is_timed and isinstance(info, dict) and bool({"request_metrics", "output_token_times"} & info.keys())


def read(value: Json, line: int, parsed: Parsed) -> list[Exchange]:
    # Older releases keep in `info` itself what newer ones nest.
    info, error = value["info"], value["error"] or {}
    asked, answered = (info.get("request_metrics") or {}).get("text") or info, info.get("response_metrics") or info
    token_times = answered.get("output_token_times") or answered.get("chunk_times") or [None]
    flat = {
        "start_monotonic_s": value["start_time"], "end_monotonic_s": value["end_time"],
        "first_token_monotonic_s": token_times[0], "prompt_tokens": asked.get("input_tokens"),
        "completion_tokens": None if error else answered.get("output_tokens"),
        "error": ": ".join(filter(None, map(error.get, ("error_type", "error_msg")))) or None,
    }  # fmt: skip
    exchange = from_record(flat, line, {})
    return [exchange] if exchange else []
