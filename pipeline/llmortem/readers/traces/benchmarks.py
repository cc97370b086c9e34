"""Result files of `vllm bench serve` and GuideLLM. Their requests run to a set length, so that is no fault."""

from datetime import datetime, timedelta
from typing import Any

from llmortem.readers.base import Parsed
from llmortem.readers.traces.apis import Json
from llmortem.readers.traces.exchanges import Exchange
from llmortem.readers.traces.records import from_record

_REASON_PHRASES = {
    "Bad Request": 400, "Unauthorized": 401, "Not Found": 404, "Too Many Requests": 429, "Internal Server Error": 500,
    "Bad Gateway": 502, "Service Unavailable": 503, "Gateway Timeout": 504,
}  # fmt: skip


def is_bench_serve(result: Json) -> bool:
    return "num_prompts" in result and ("completed" in result or "request_throughput" in result)


def from_bench_serve(result: Json, line: int, parsed: Parsed) -> list[Exchange]:
    parsed.format = "vllm bench serve"
    count = len(result.get("input_lens") or [])
    if not count:
        parsed.notes.append("A benchmark summary, which holds no requests. Run it again with --save-detailed.")
        return []

    def column(name: str) -> list[Any]:
        values = result.get(name)
        return values if isinstance(values, list) and len(values) == count else [None] * count

    # `date` is the local time at which the run ended, and `start_times` is on a clock of its own.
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


def is_guidellm(result: Json) -> bool:
    benchmarks = result.get("benchmarks")
    return isinstance(benchmarks, list) and all(isinstance(b, dict) and "requests" in b for b in benchmarks)


def from_guidellm(result: Json, line: int, parsed: Parsed) -> list[Exchange]:
    parsed.format = "guidellm"
    exchanges = []
    for benchmark in result["benchmarks"]:
        for outcome in ("successful", "errored", "incomplete"):
            for request in (benchmark["requests"] or {}).get(outcome) or []:
                info = request.get("info") or request.get("scheduler_info") or {}
                error = (request.get("error") or info.get("error") or "failed") if outcome == "errored" else None
                # GuideLLM's ids are its own, and it cancels whatever is still open when its time is up.
                flat = request | {
                    "request_id": request.get("response_id"), "error": error,
                    "finish_reason": "abort" if outcome == "incomplete" else None,
                }  # fmt: skip
                flat = {key: value for key, value in flat.items() if not isinstance(value, dict | list)}
                if exchange := from_record(flat, line, {}):
                    exchange.record["request"] = {"ignore_eos": True}
                    exchanges.append(exchange)
    if not exchanges:
        parsed.notes.append("A benchmark summary, which holds no requests. Run it again with request sampling on.")
    return exchanges
