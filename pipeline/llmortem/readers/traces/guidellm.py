"""GuideLLM's result files. Their requests run to a set length, so that is no fault."""

from llmortem.readers.base import Parsed
from llmortem.readers.traces.apis import Json
from llmortem.readers.traces.exchanges import Exchange
from llmortem.readers.traces.records import from_record

NAME = "guidellm"


def matches(result: Json) -> bool:
    benchmarks = result.get("benchmarks")
    return isinstance(benchmarks, list) and all(isinstance(b, dict) and "requests" in b for b in benchmarks)


def read(result: Json, line: int, parsed: Parsed) -> list[Exchange]:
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
