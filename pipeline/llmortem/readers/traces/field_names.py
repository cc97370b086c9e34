"""What a key or a column title of a client's trace stands for: by a known name, or else by its words."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

# The names that harnesses, LiteLLM and GuideLLM use, in lower case. The first that a record has is taken.
ALIASES = {
    "request_id": ("request_id", "response_id", "id"),
    "started_at": (
        "started_at", "start_time", "starttime", "request_start_time", "start", "sent_at", "start_ts", "timestamp",
        "ts", "time", "created_at",
    ),
    "ended_at": ("ended_at", "end_time", "endtime", "request_end_time", "end", "end_ts", "finished_at", "completed_at"),
    "first_chunk_at": ("first_chunk_at", "first_token_at", "first_token_time", "completionstarttime"),
    "latency_s": ("latency_s", "latency", "duration_s", "duration", "elapsed_s", "elapsed", "request_latency", "e2e_s"),
    "latency_ms": ("latency_ms", "duration_ms", "elapsed_ms"),
    "ttft_s": ("ttft_s", "ttft"),
    "ttft_ms": ("ttft_ms", "time_to_first_token_ms"),
    "queue_s": ("queue_s",),
    "model": ("model", "model_name"),
    "caller": ("caller", "user", "client", "end_user", "app"),
    "url": ("url", "endpoint", "api_base"),
    "http_status": ("status", "status_code", "http_status"),
    "error": ("error", "error_str", "exception", "error_message", "err", "error_msg", "error_type"),
    "is_ok": ("success", "ok", "succeeded"),
    "content": ("content", "output", "text", "completion", "generated_text", "output_text", "answer", "response"),
    "reasoning": ("reasoning", "reasoning_content"),
    "finish_reason": ("finish_reason",),
    "prompt_tokens": ("prompt_tokens", "input_tokens"),
    "completion_tokens": ("completion_tokens", "output_tokens"),
    "cached_tokens": ("cached_tokens",),
    "max_tokens": ("max_tokens",),
    "temperature": ("temperature",),
    "request": ("request", "payload", "request_body", "req", "model_parameters", "params", "kwargs", "body", "input"),
    "response": (),
}  # fmt: skip
MOMENTS = ("started_at", "ended_at", "first_chunk_at")
_OF_A_MODEL = {"ttft_s", "ttft_ms", "first_chunk_at", "completion_tokens"}
_KNOWN = {name: field for field, names in reversed(ALIASES.items()) for name in names}
_UNITS_S = {
    "ns": 1e-9, "nanos": 1e-9, "us": 1e-6, "micros": 1e-6, "ms": 1e-3, "millis": 1e-3, "msec": 1e-3,
    "milliseconds": 1e-3, "s": 1.0, "sec": 1.0, "secs": 1.0, "seconds": 1.0,
}  # fmt: skip
# Words of a clock that counts from the machine's or the benchmark's start.
_RUNNING_CLOCK = {"monotonic", "mono", "perf", "counter", "rel", "relative", "offset"}
# As a Unix time this is 1989, and as a machine's uptime it is 19 years.
_EARLIEST_DATE_S = 6e8
_FILLERS = {"request", "req", "client", "t", "at", "ts", "timestamp", "wall", "utc", "unix", "epoch", "iso", "num", "n"}
# Each pattern must match all the remaining words, so that `mean_ttft` or `decode_latency` is not a request's own time.
_BY_WORDS = {
    "started_at": r"(start(ed)?|sen[dt]|begin|submit(ted)?|dispatch(ed)?|arriv(al|ed)|issued?)( time)?",
    "ended_at": r"(end(ed)?|finish(ed)?|done|completed?|completion time)( time)?",
    "first_chunk_at": r"first (token|chunk|content)( time)?",
    "ttft_s": r"ttft|time to first token|first token latency|ttft latency",
    "latency_s": r"((e2e|end to end|total) )?(latency|duration|elapsed)( time)?|e2el?( time)?|(total|response) time",
    "queue_s": r"queue(d|ing|ueing)?( (time|wait|delay|latency))?",
    "prompt_tokens": r"(prompt|input|query|in) (tokens?|toks?|len|length)( count)?|tokens in|isl",
    "completion_tokens": r"(completion|output|out|gen|generated) (tokens?|toks?|len|length)( count)?|tokens out|osl",
}


class Meaning(NamedTuple):
    field: str
    """A key of `ALIASES`."""
    unit_s: float | None = None
    """The unit that the name gives."""
    is_running_clock: bool = False


def plain_name(name: object) -> str:
    return str(name).lower().replace(" ", "_")


@lru_cache(maxsize=4096)
def meaning_of(name: str) -> Meaning | None:
    if field := _KNOWN.get(plain_name(name)):
        return Meaning(field)
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", " ", name[:80]).lower().split()
    rest = " ".join(word for word in words if word not in _UNITS_S and word not in _RUNNING_CLOCK | _FILLERS)
    rest = rest.removeprefix("time ") if rest != "time to first token" else rest
    field = next((field for field, pattern in _BY_WORDS.items() if re.fullmatch(pattern, rest)), None)
    unit_s = next((_UNITS_S[word] for word in words if word in _UNITS_S), None)
    # With a unit of time, `output_tokens_s` is a rate. Without one, `queued` is a count, and `queued_at` a moment.
    if (
        field is None
        or (unit_s and field.endswith("_tokens"))
        or (field == "queue_s" and (not unit_s or "at" in words))
    ):
        return None
    return Meaning(field, unit_s, not _RUNNING_CLOCK.isdisjoint(words))


def clock_reading(name: str, number: float) -> float | None:
    """In seconds, if the number under this name is on a clock that has no date."""
    meaning = meaning_of(name) or Meaning("")
    seconds = number * (meaning.unit_s or 1)
    if meaning.is_running_clock and not meaning.unit_s and seconds >= _EARLIEST_DATE_S:
        seconds *= 1e-9
    return seconds if 0 <= seconds < _EARLIEST_DATE_S else None


def fields_among(names: Iterable[object]) -> set[str]:
    return {meaning.field for name in names if (meaning := meaning_of(str(name)))}


def is_flat_record(names: Iterable[object]) -> bool:
    """Whether these keys describe a request's outcome without its response body."""
    fields = fields_among(names)
    has_timing = bool({"latency_s", "latency_ms", "ttft_s", "ttft_ms"} & fields) or {*MOMENTS} <= fields
    if fields & {"http_status", "error", "content", "is_ok"} and (has_timing or "completion_tokens" in fields):
        return True
    is_one_request = {"prompt_tokens", "completion_tokens"} <= fields or {"request_id", "started_at"} <= fields
    is_one_request |= "started_at" in fields and "completion_tokens" in fields
    return "finish_reason" in fields or (has_timing and is_one_request and bool(fields & _OF_A_MODEL))
