"""The tables that stages hand to each other. They are part of the lake's format, but not of its SQL interface.

Staged rows hold times as written. Each names its *segment*: the rows of one read of one source that share an
origin (pod, instance, compose service), a kind of clock and an hour. Alignment gives each segment a server and a
shift to UTC, so placing a source anew never rewrites staged data, and dropping a segment retires its rows.
"""

import pyarrow as pa

from llmortem.lake.request_columns import ANSWERED, ASKED, FEATURES
from llmortem.lake.schema import FLAG, FLOAT, INSTANT, INT, TEXT, WALL_TIME, Column, Table

PROOF_BYTES = 4096
"""How many bytes at each end of a source are hashed, to recognise it when it has grown or moved."""


def _columns(**types: pa.DataType) -> tuple[Column, ...]:
    return tuple(Column(name, type_) for name, type_ in types.items())


_ROW = _columns(segment=INT, line=INT, written_at=WALL_TIME)

LOGS = Table("logs", "Log records.", _ROW + _columns(
    is_time_borrowed=FLAG, level=TEXT, kind=TEXT, process=TEXT, logger=TEXT, request_id=TEXT, message=TEXT,
    repeats=INT, http_status=INT, is_inference=FLAG, token_id=INT,
    engine_index=INT, running=INT, waiting=INT, kv_usage_ratio=FLOAT, prompt_tokens_per_s=FLOAT,
    generation_tokens_per_s=FLOAT, preemptions=INT, corrupted_requests=INT,
    max_tokens=INT, temperature=FLOAT, is_structured=FLAG, ignores_eos=FLAG, finish_reason=TEXT, is_bang_delta=FLAG,
))  # fmt: skip

LIFECYCLE = Table(
    "lifecycle",
    "The few records that describe a server: starts, launch settings, deaths, model files.",
    _ROW + _columns(kind=TEXT, process=TEXT, message=TEXT),
)

SAMPLES = Table("samples", "Metric samples.", _ROW + _columns(series_id=INT, value=FLOAT))

SERIES = Table(
    "series",
    "The name and labels of each series id; a series may be listed more than once.",
    _columns(series_id=INT, name=TEXT, labels=TEXT, meaning=TEXT, is_old_name=FLAG, engine_index=INT),
)

RECORDS = Table("requests", "Client records, and the outputs that a server logged.", _ROW + _columns(
    is_from_log=FLAG, request_id=TEXT, model=TEXT, address=TEXT, latency_s=FLOAT, ttft_s=FLOAT,
    queue_s=FLOAT, prefill_s=FLOAT, decode_s=FLOAT,
    http_status=INT, prompt_tokens=INT, completion_tokens=INT, max_tokens=INT, temperature=FLOAT,
    is_structured=FLAG, ignores_eos=FLAG, finish_reason=TEXT, link_id=TEXT, parent_link_id=TEXT, custom_id=TEXT,
) + ASKED + ANSWERED + FEATURES)  # fmt: skip

# These have no time and no server, so they are never placed. They are joined by `custom_id` or by their file's name.
REQUEST_BODIES = Table("request_bodies", "The settings of requests whose file holds no response.", _ROW + _columns(
    custom_id=TEXT, model=TEXT, caller=TEXT, max_tokens=INT, temperature=FLOAT, top_p=FLOAT, repetition_penalty=FLOAT,
    presence_penalty=FLOAT, frequency_penalty=FLOAT, is_structured=FLAG, ignores_eos=FLAG, expects_json=FLAG,
    has_tools=FLAG,
))  # fmt: skip

SPANS = Table("spans", "`llm_request` spans.", _ROW + _columns(
    request_id=TEXT, model=TEXT, latency_s=FLOAT, ttft_s=FLOAT, queue_s=FLOAT, prefill_s=FLOAT,
    decode_s=FLOAT, prompt_tokens=INT, completion_tokens=INT, max_tokens=INT, temperature=FLOAT, top_p=FLOAT,
))  # fmt: skip

REJECTED = Table("rejects", "Unreadable records.", _ROW + _columns(reason=TEXT))

STAGED = {table.name: table for table in (LOGS, LIFECYCLE, SAMPLES, SERIES, RECORDS, REQUEST_BODIES, SPANS, REJECTED)}

# `clock` is "utc", "local" (no zone), "yearless" (no zone, and a stand-in year) or "undated" (seconds from 1970).
# `fold` counts the times that the source's clock was set back for winter. `file` is null once pruned.
# `load` and `traffic` hold one value for each minute of the hour, and `sample_ids` a few requests with their times:
# with these, alignment matches clocks without reading the rows.
SEGMENTS = Table("segments", "The index of staged rows.", _columns(
    segment=INT, source=TEXT, is_provisional=FLAG, kind=TEXT, file=TEXT, origin=TEXT, clock=TEXT, fold=INT,
    hour=WALL_TIME, first_at=WALL_TIME, last_at=WALL_TIME, rows=INT, is_engine=FLAG, model=TEXT, pid=INT, address=TEXT,
    load=pa.list_(FLOAT), traffic=pa.list_(FLOAT), deployment_label=TEXT,
    sample_ids=pa.list_(pa.struct([("request_id", TEXT), ("written_at", WALL_TIME)])),
))  # fmt: skip

# A segment that shares a request id with a better-dated one keeps that match, so that it is looked up only once.
PLACEMENTS = Table("placements", "The server and the shift to UTC of each segment.", _columns(
    segment=INT, source=TEXT, kind=TEXT, path=TEXT, server=TEXT, deployment=TEXT, shift_us=INT, is_dated=FLAG,
    first_at=INSTANT, last_at=INSTANT, match_segment=INT, match_written_at=WALL_TIME, match_other_at=WALL_TIME,
))  # fmt: skip

# `scope` is "request" (one row of `requests`), "window" (a stretch of gauges), "event" (log records) or "traffic"
# (a count of requests, answers or access lines). `position` counts the requests or access lines before a finding, on
# its server and day, so that a trickle can be told from a burst without reading them. `rule` is `cause.id` of the
# signature or rule that fired, and `parameters` a JSON object of what it found. `failures` counts the failed requests,
# failed access lines or logged errors that it stands for; detect/failed_records.py has a finding for all the others.
# `made_from` is "requests" or "log" for a finding that later hours cannot change, since it rests on those of its own.
FINDINGS = Table("findings", "What the rules saw on one day, before any is weighed against another.", _columns(
    scope=TEXT, server=TEXT, deployment=TEXT, cause=TEXT, symptom=TEXT, confidence=TEXT, started_at=INSTANT,
    ended_at=INSTANT, is_dated=FLAG, request_key=INT, request_id=TEXT, needs_support=FLAG, weight=FLOAT,
    position=INT, statement=TEXT, template=TEXT, path=TEXT, line=INT, rule=TEXT, parameters=TEXT,
    failures=INT, is_served=FLAG, has_text=FLAG, made_from=TEXT,
), is_daily=True)  # fmt: skip
