"""Result files of `vllm bench serve`. Their requests run to a set length, so that is no fault."""

from datetime import datetime, timedelta
from typing import Any

from llmortem.readers.base import Parsed
from llmortem.readers.benchmark_reports import SUMMARY_ONLY
from llmortem.readers.traces.apis import Json
from llmortem.readers.traces.exchanges import Exchange

NAME = "vllm bench serve"
_REASON_PHRASES = {
    "Bad Request": 400, "Unauthorized": 401, "Not Found": 404, "Too Many Requests": 429, "Internal Server Error": 500,
    "Bad Gateway": 502, "Service Unavailable": 503, "Gateway Timeout": 504,
}  # fmt: skip


def matches(result: Json) -> bool:
    return "num_prompts" in result and ("completed" in result or "request_throughput" in result)


def read(result: Json, line: int, parsed: Parsed) -> list[Exchange]:
    count = len(result.get("input_lens") or [])
    if not count:
        parsed.notes.append(f"{SUMMARY_ONLY} To keep the requests, run it with --save-detailed.")
        return []

    def column(name: str) -> list[Any]:
        values = result.get(name)
        return values if isinstance(values, list) and len(values) == count else [None] * count

    # `date` is the local time at which the run ended, and `start_times` is on a monotonic clock.
    began = datetime.strptime(result["date"], "%Y%m%d-%H%M%S") - timedelta(seconds=result.get("duration") or 0)
    first_start = min((start for start in column("start_times") if start), default=0)
    exchanges = []
    names = ("input_lens", "output_lens", "ttfts", "itls", "latencies", "start_times", "generated_texts", "errors")
    for prompt, output, ttft, gaps, latency, start, text, error in zip(*map(column, names), strict=True):
        body = {
            "model": result.get("model_id"),
            "usage": {"prompt_tokens": prompt, "completion_tokens": None if error else output},
            "choices": [{"message": {"content": text}}] if text else [],
        }
        record = {
            "request": {"ignore_eos": True, "stream": True}, "response": body, "error": error or None,
            "status": _REASON_PHRASES.get(error), "ttft_s": ttft or None,
            "latency_s": latency or (ttft + sum(gaps or []) if ttft and not error else None),
        }  # fmt: skip
        started = began + timedelta(seconds=start - first_start if start else 0)
        exchanges.append(Exchange(line, started=(started, "local"), record=record))
    return exchanges
