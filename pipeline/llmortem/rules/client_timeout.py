"""How client_timeout shows in requests."""

from collections.abc import Iterator

import polars as pl

from llmortem.rules.terms import (
    ERROR,
    FINISH,
    HAS_CLIENT_LEFT,
    HOW_IT_FAILED,
    IS_CLIENT_ERROR,
    IS_REAL_PROMPT,
    STATUS,
    RequestRule,
    say,
)
from llmortem.settings import Thresholds

_TIMEOUT = r"(?i)time[-_ ]?out|timed out|deadline|curl: \(28\)"
# A timeout inside the server, or while connecting, is not a caller's deadline.
_OTHER_TIMEOUT = r"(?i)RPC call|iteration timed out|collective|connect\w* ?time|EngineCore"
_SHARED_ABORTS = 3
# People stop an answer within its first seconds all the time.
_SHORTEST_DEADLINE_S = 2


def request_rules(_: Thresholds) -> Iterator[RequestRule]:
    age = pl.col("latency_s")
    has_timed_out = (ERROR.str.contains(_TIMEOUT) & ~ERROR.str.contains(_OTHER_TIMEOUT) & ~IS_CLIENT_ERROR).fill_null(
        False
    )
    has_timed_out |= STATUS.is_in([408, 499, 504, 524])
    statement = say("gave up after {} s: {}", age.round(1), HOW_IT_FAILED)
    # Without gauges, an overloaded server would look the same.
    yield RequestRule("timeout", has_timed_out & pl.col("peak_waiting").is_not_null(), "likely", statement)
    yield RequestRule("timeout", has_timed_out, "suspected", statement)
    is_aborted = (FINISH == "abort") & (~pl.col("has_client_record") | HAS_CLIENT_LEFT) & IS_REAL_PROMPT
    # Log times are whole seconds, so one deadline shows as two neighbouring ages.
    alike = pl.max_horizontal(is_aborted.sum().over("server", (age + shift) // 2) for shift in (0, 1))
    is_deadline = (
        (alike >= _SHARED_ABORTS) & (alike * 2 >= is_aborted.sum().over("server")) & (age >= _SHORTEST_DEADLINE_S)
    )
    yield RequestRule(
        "timeout",
        is_aborted & is_deadline,
        "likely",
        say("was aborted {} s after it arrived, the same age as most other aborts", age.cast(pl.Int64)),
    )
