"""How unknown shows in requests and gauges."""

from collections.abc import Iterator
from typing import Any

import polars as pl

from llmortem.catalog.nearest import nearest_causes, search_words
from llmortem.detect.rules.readings import IS_DEFERRED, IS_QUEUED, WAITS_FOR_ADAPTER, stretches
from llmortem.detect.rules.terms import (
    ERROR,
    FINISH,
    HAS_CLIENT_LEFT,
    HAS_FAILED,
    HOW_IT_FAILED,
    IS_REAL_PROMPT,
    STATUS,
    STOPS_AT_ONCE,
    TOKENS,
    RequestRule,
    percent,
    say,
    whole,
)
from llmortem.settings import Thresholds

_REFUSED = (
    r"(?i)connection refused|cannot connect|connect call failed|failed to connect|connect\w* ?(?:error|time)"
    r"|ECONNREFUSED|curl: \(7\)"
)
_LOST = (
    r"(?i)connection (?:reset|aborted|closed|broken)|disconnected|incomplete ?(?:chunked )?read"
    r"|payload is not completed"
    r"|RemoteProtocolError|ClientPayloadError|ChunkedEncodingError|broken pipe|curl: \((?:18|52|56)\)"
)
# A queue with no known reason must outlast those that have one by this much.
_UNEXPLAINED_QUEUE_FACTOR = 6
_DEFERRED_QUEUE_FACTOR, _FEWEST_DEFERRED = 3, 4
_FEWEST_CUT_STREAMS = 10


def more_parameters(found: dict[str, Any]) -> dict[str, Any]:
    error = found.get("raised") or found.get("error", "")
    return {"nearest": ", ".join(nearest_causes(error)), "search": search_words(error)}


def request_rules(_: Thresholds) -> Iterator[RequestRule]:
    statement = say("failed: {}", HOW_IT_FAILED)
    yield RequestRule("connection_refused", ERROR.str.contains(_REFUSED) & STATUS.is_null(), "suspected", statement)
    yield RequestRule("connection_lost", ERROR.str.contains(_LOST), "suspected", statement)
    yield RequestRule("server_error", HAS_FAILED, "suspected", statement)
    is_aborted = (FINISH == "abort") & IS_REAL_PROMPT
    is_servers_abort = is_aborted & pl.col("has_client_record") & ~HAS_CLIENT_LEFT
    yield RequestRule("aborted", is_servers_abort, "suspected", say("ended with finish_reason=abort"))
    yield RequestRule("aborted", is_aborted, "suspected", say("was aborted"), needs_support=True)
    yield RequestRule(
        "early_stop",
        STOPS_AT_ONCE,
        "suspected",
        say("answered a prompt of {} tokens with no text (completion_tokens={})", "prompt_tokens", TOKENS),
    )
    is_stream = (pl.col("chunks") > 0).fill_null(False)
    is_incomplete, statement = FINISH.is_null() & is_stream, say("streamed {} deltas and no finish reason", "chunks")
    # Some recorders drop every finish reason, and a caller who stops reading leaves none.
    was_cut = is_incomplete & ~HAS_CLIENT_LEFT & ~HAS_FAILED & IS_REAL_PROMPT & ~pl.col("ends_sentence").fill_null(True)
    then = ("server", pl.col("started_at").dt.truncate("10m"))
    is_common = (was_cut.sum() >= _FEWEST_CUT_STREAMS) & (is_stream & FINISH.is_not_null()).any()
    yield RequestRule("incomplete", was_cut & is_common.over(then), "suspected", statement)
    yield RequestRule("incomplete", is_incomplete, "suspected", statement, needs_support=True)


def window_rule(readings: pl.DataFrame, t: Thresholds) -> pl.DataFrame:
    return pl.concat([_backlogs(readings, t), _deferred_queues(readings, t)], how="diagonal")


def _deferred_queues(readings: pl.DataFrame, t: Thresholds) -> pl.DataFrame:
    # A decode server always has a few requests whose KV blocks are on their way.
    is_backlog = pl.col("deferred") >= pl.max_horizontal("running", _FEWEST_DEFERRED)
    found = stretches(readings, IS_DEFERRED & is_backlog & ~WAITS_FOR_ADAPTER, deferred=pl.col("deferred").max())
    is_lasting = (pl.col("seconds") >= _DEFERRED_QUEUE_FACTOR * t.queue_min_s) & (
        pl.col("readings") >= _DEFERRED_QUEUE_FACTOR
    )
    return found.filter(is_lasting).with_columns(
        symptom=pl.lit("deferred"),
        confidence=pl.lit("suspected"),
        statement=say(
            "For about {} s up to {} requests were deferred, which means that they waited for something other than "
            "capacity, with {} running and the KV cache at no more than {}%.",
            whole("seconds"),
            "deferred",
            "peak_running",
            percent("peak_kv"),
        ),
    )


def _backlogs(readings: pl.DataFrame, t: Thresholds) -> pl.DataFrame:
    # Every busy server has a request or two between steps. A backlog is as long as the batch.
    found = stretches(readings, IS_QUEUED & (pl.col("waiting") >= pl.col("running").fill_null(1)))
    is_lasting = (pl.col("seconds") >= _UNEXPLAINED_QUEUE_FACTOR * t.queue_min_s) & (
        pl.col("readings") >= _UNEXPLAINED_QUEUE_FACTOR
    )
    return found.filter(is_lasting).with_columns(
        symptom=pl.lit("backlog"),
        confidence=pl.lit("suspected"),
        statement=say(
            "For about {} s up to {} requests waited, with {} running and the KV cache at no more than {}%. Neither "
            "the cache nor the concurrency cap explains it; the token budget per step or a LoRA limit might.",
            whole("seconds"),
            "peak_waiting",
            "peak_running",
            percent("peak_kv"),
        ),
    )
