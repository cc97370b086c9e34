"""A `re` loop that turns a vLLM log into the rows of the staged `logs` table.

It knows one release and no container wrappers, masks no secrets and tracks no offsets, all of which saves it time.
"""

import re
from collections.abc import Iterable, Iterator
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any

from llmortem.lake.staged import LOGS
from llmortem.times.instants import STAND_IN_YEAR
from tests.benchmarks.baselines.parquet import write_rows

Row = dict[str, Any]

HEADER = re.compile(
    r"(?:\(([^()]+ pid=\d+)\) )?(DEBUG|INFO|WARNING|ERROR|CRITICAL)"
    r"(?: (\d\d-\d\d \d\d:\d\d:\d\d) \[([^\]:]+):\d+\] ?|: +)"
)
ACCESS = re.compile(r'\S+:\d+ - "([A-Z]+) (\S+) HTTP/[\d.]+" (\d{3})')
TEMPERATURE = re.compile(r" temperature=([\d.]+)")
MAX_TOKENS = re.compile(r" max_tokens=(\d+)")
STATS = re.compile(
    r"Engine (\d+): Avg prompt throughput: ([\d.]+) tokens/s, Avg generation throughput: ([\d.]+) tokens/s, "
    r"Running: (\d+) reqs, Waiting: (\d+) reqs, \w+ KV cache usage: ([\d.]+)%"
)
FSM = re.compile(
    r"Failed to advance FSM for request (?P<id>\S+) for tokens (?P<token>\d+)"
    r"|Unexpected: grammar rejected tokens \[(?P<listed>\d+)\] for request (?P<listed_id>[\w-]+)"
)
ENDED = re.compile(r"Aborted request\(s\) ([\w-]+)|Request (\S+) (aborted|failed)")
ID_TAIL = re.compile(r"-[89ab][0-9a-f]{7}$")
RARE = re.compile(
    r"(?P<start>[\s█▄▀]+version \S)|(?P<args>non-default args: )|(?P<config>Initializing a V1 LLM engine)"
    r"|(?P<setup>\w+ KV cache size: |Resolved architecture: |Using max model len )"
    r"|(?P<ready>Application startup complete|Starting vLLM server)|(?P<shutdown>Shutting down$)"
    r"|(?P<engine_death>EngineCore encountered a fatal error|AsyncLLM output_handler failed)"
)
KIND_OF_LEVEL = {"CRITICAL": "error", "ERROR": "error", "WARNING": "warning"}
INFERENCE_ROUTES = ("/completions", "/responses", "/messages", "/embeddings")


def convert(source: Path, target: Path) -> None:
    with source.open(encoding="utf-8", errors="replace", newline="\n") as lines:
        write_rows(map(describe, records(lines)), LOGS.schema, target)


@lru_cache(maxsize=64)
def parse_time(stamp: str) -> datetime:
    return datetime.fromisoformat(f"{STAND_IN_YEAR}-{stamp}")


def records(lines: Iterable[str]) -> Iterator[Row]:
    """A record goes on while its header repeats before indented text, a traceback, or the exception that ends one."""
    row, last_header, written_at, in_traceback = None, None, None, False
    for number, line in enumerate(lines, 1):
        match = HEADER.match(line)
        header = match[0] if match else ""
        message = line[len(header) :].rstrip("\r\n")
        if header == last_header:
            is_indented = not message or message[0] == " "
            if is_indented or in_traceback or message.startswith("Traceback"):
                in_traceback = message.startswith("Traceback") or (in_traceback and is_indented)
                row["message"] = f"{row['message']}\n{message}".strip("\n")
                continue
        if row:
            yield row
        process, level, stamp, logger = match.groups() if match else (None,) * 4
        if stamp:
            written_at = parse_time(stamp)
        last_header, in_traceback = header, False
        row = {
            "line": number,
            "written_at": written_at,
            "is_time_borrowed": stamp is None,
            "level": level,
            "process": process,
            "logger": logger,
            "message": message,
        }
    if row:
        yield row


def describe(row: Row) -> Row:
    message = row["message"]
    if message.startswith("Received request "):
        row["kind"], row["message"] = "request_received", message[: message.index(": ")]
        row["request_id"] = row["message"].removeprefix("Received request ")
        row["temperature"] = float(found[1]) if (found := TEMPERATURE.search(message)) else None
        row["max_tokens"] = int(found[1]) if (found := MAX_TOKENS.search(message)) else None
        row["is_structured"] = "structured_outputs=Structured" in message
        row["ignores_eos"] = "ignore_eos=True" in message
    elif message.startswith("Added request "):
        row["kind"], row["request_id"] = "request_added", ID_TAIL.sub("", message[len("Added request ") : -1])
    elif found := ACCESS.match(message):
        row["kind"], row["http_status"] = "access", int(found[3])
        row["is_inference"] = found[1] == "POST" and found[2].endswith(INFERENCE_ROUTES)
    elif found := STATS.match(message):
        row["kind"], row["engine_index"] = "stats", int(found[1])
        row["prompt_tokens_per_s"], row["generation_tokens_per_s"] = float(found[2]), float(found[3])
        row["running"], row["waiting"] = int(found[4]), int(found[5])
        row["kv_usage_ratio"] = round(float(found[6]) / 100, 6)
    elif found := FSM.match(message):
        row["kind"], row["token_id"] = "fsm_failure", int(found["token"] or found["listed"])
        row["request_id"] = ID_TAIL.sub("", found["id"] or found["listed_id"])
    elif found := ENDED.match(message):
        row["request_id"] = found[2] or ID_TAIL.sub("", found[1])
        row["kind"], row["finish_reason"] = (
            ("request_failed", "error") if found[3] == "failed" else ("request_aborted", "abort")
        )
    else:
        found = RARE.match(message)
        row["kind"] = found.lastgroup if found else KIND_OF_LEVEL.get(row["level"], "other")
    return row
