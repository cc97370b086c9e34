"""One request's life, across the client's record, the span, the log and the gauges."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import polars as pl

from llmortem.catalog import CAUSES
from llmortem.catalog.symptoms import SYMPTOMS
from llmortem.lake import tables as t
from llmortem.lake.days import MARGIN
from llmortem.lake.store import Lake
from llmortem.present.views.document import Block, Item, cited, stretch
from llmortem.present.views.rows import Row, rows_of

_ASKED = (
    "model",
    "api",
    "caller",
    "prompt_tokens",
    "max_tokens",
    "temperature",
    "top_p",
    "repetition_penalty",
    "is_stream",
    "is_structured",
)
_GOT = (
    "http_status",
    "finish_reason",
    "completion_tokens",
    "reasoning_tokens",
    "content_chars",
    "reasoning_chars",
    "tool_calls",
    "stop_token_id",
)


def explain_request(lake: Lake, request: Row, zone: str, *, is_public: bool) -> list[Block]:
    def listed(names: tuple[str, ...]) -> str:
        return ", ".join(
            f"{name}={request[name]}"
            for name in names
            if request[name] is not None and not (is_public and name == "caller")
        )

    head = [
        Item(stretch(request["started_at"], request["ended_at"], zone, is_dated=request["is_dated"]), "When"),
        Item(request["server"] or f"a replica of {request['deployment']}", "Server"),
        Item(listed(_ASKED), "Asked"),
        Item(listed(_GOT), "Got"),
        Item(request["error"] or "", "Error"),
        Item("" if is_public else request["excerpt"] or "", "Output"),
    ]
    if request["peak_waiting"] is not None and request["peak_kv_usage_ratio"] is not None:
        head.append(
            Item(
                f"up to {request['peak_kv_usage_ratio']:.1%} of the KV cache in use, and {request['peak_waiting']} "
                "waiting",
                "Load",
            )
        )
    life = sorted(_life(lake, request), key=lambda step: step[0])
    steps = (
        [item._replace(label=f"{at.astimezone(ZoneInfo(zone)):%T.%f}"[:-3]) for at, item in life]
        if request["is_dated"]
        else []
    )
    unharmed = "was slowed by an incident" if request["slowed_by"] else "shows no fault"
    outcome = SYMPTOMS[request["symptom"]] if request["symptom"] else unharmed
    blocks = [
        Block(
            f"Request {request['request_id'] or request['request_key']} {outcome}.",
            [item for item in head if item.text],
        ),
        Block("Its life", steps),
        Block("Why", list(_why(lake, request))),
    ]
    return [block for block in blocks if block.items]


def _life(lake: Lake, request: Row) -> Iterator[tuple[datetime, Item]]:
    start, record, span = request["started_at"], cited(request), cited(request, "span_path", "span_line")
    end = request["ended_at"] or start
    if request["has_client_record"]:
        yield start, Item("The client sent it.", source=record)
    if request["queue_s"] is not None:
        yield (
            start + timedelta(seconds=request["queue_s"]),
            Item(f"It was scheduled, after {request['queue_s']:.3f} s in the queue.", source=span or record),
        )
    if request["ttft_s"] is not None:
        prefill = f" Prefill took {request['prefill_s']:.3f} s." if request["prefill_s"] is not None else ""
        yield start + timedelta(seconds=request["ttft_s"]), Item(f"Its first token came.{prefill}", source=record)
    is_about_it = (pl.col("request_id") == pl.lit(request["request_id"], pl.String)) & pl.col("logged_at").is_between(
        start - timedelta(seconds=5), end + MARGIN
    )
    lines = rows_of(lake, t.LOG_EVENTS, is_about_it, during=(start, end)).sort("logged_at", "line").collect()
    for of_kind in lines.partition_by("kind"):
        first, times = of_kind.row(0, named=True), f" ({of_kind.height} such lines)" if of_kind.height > 1 else ""
        # The log's times are whole seconds, which may be just before the client's.
        yield (
            max(first["logged_at"], start),
            Item(f"Log: {first['message'].partition(chr(10))[0][:200]}{times}", source=cited(first)),
        )
    if request["ended_at"]:
        decode = f" Decoding took {request['decode_s']:.3f} s." if request["decode_s"] is not None else ""
        yield end, Item(f"It ended.{decode}", source=record)


def _why(lake: Lake, request: Row) -> Iterator[Item]:
    if request["cause"] is None:
        is_behind = pl.col("incident_id") == pl.lit(request["slowed_by"], pl.String)
        for incident in rows_of(lake, t.INCIDENTS, is_behind).collect().to_dicts():
            yield Item(f"{incident['summary']} See `llmortem explain {incident['incident_id']}`.", "Slowed by")
        if request["features_version"] is None:
            yield Item(
                "No source holds its answer, so a malformed one cannot be ruled out. A client trace would show it."
            )
        return
    cause = CAUSES[request["cause"]]
    yield Item(f"{cause.id}. {cause.title}.", "Cause")
    incidents = (
        rows_of(lake, t.INCIDENTS, pl.col("incident_id") == pl.lit(request["incident_id"], pl.String))
        .collect()
        .to_dicts()
    )
    if not incidents:
        yield Item("Such failures occur at a low, steady rate here, so it belongs to no incident.", "Scope")
    for incident in incidents:
        yield Item(f"{incident['summary']} See `llmortem explain {incident['incident_id']}`.", "Incident")
    yield Item(incidents[0]["next_step"] if incidents else cause.fix, "Fix")
