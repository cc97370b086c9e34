"""How client_timeout shows in requests."""

from collections.abc import Iterator

import polars as pl

from llmortem.detect.rules.terms import (
    ERROR,
    FINISH,
    HAS_CLIENT_LEFT,
    HOW_IT_FAILED,
    IS_CLIENT_ERROR,
    IS_REAL_PROMPT,
    STATUS,
    RequestRule,
    say,
    whole,
)
from llmortem.settings import Thresholds

_TIMEOUT = r"(?i)time[-_ ]?out|timed out|deadline|curl: \(28\)"
# A timeout inside the server, or while connecting, is not a caller's deadline.
_OTHER_TIMEOUT = r"(?i)RPC call|iteration timed out|collective|connect\w* ?time|EngineCore"
_GATEWAY_TIMEOUTS = {
    "envoy_route_timeout": "Envoy's route timeout",
    "envoy_stream_idle_timeout": "Envoy's stream idle timeout",
    "envoy_max_stream_duration": "Envoy's limit on a stream's duration",
    "nginx_proxy_read_timeout": "nginx's proxy timeout",
    "litellm_timeout": "LiteLLM's timeout",
}
_SHARED_ABORTS = 3
# People stop an answer within its first seconds all the time.
_SHORTEST_DEADLINE_S = 2
# A proxy's times are exact, so there a shorter deadline shows too: many clients leave within one tenth of a second.
_SHARED_EXACT_AGES, _SHORTEST_EXACT_DEADLINE_S = 5, 0.3


def request_rules(_: Thresholds) -> Iterator[RequestRule]:
    age = pl.col("latency_s")
    has_timed_out = (ERROR.str.contains(_TIMEOUT) & ~ERROR.str.contains(_OTHER_TIMEOUT) & ~IS_CLIENT_ERROR).fill_null(
        False
    )
    has_timed_out |= STATUS.is_in([408, 499, 504, 524])
    statement = say("gave up after {} s: {}", age.round(1), HOW_IT_FAILED)
    limit, length = pl.col("gateway_timeout"), pl.col("gateway_timeout_s")
    seconds = pl.when(length >= 10).then(whole("gateway_timeout_s").cast(pl.String)).otherwise(length.round(1))
    cut_off = pl.concat_str(
        pl.lit("was cut off by the gateway: "),
        limit.replace(_GATEWAY_TIMEOUTS),
        pl.format(" ended it after {} s", seconds).fill_null(" ended it"),
    )
    parameters = {"limit": limit, "limit_s": seconds}
    yield RequestRule("timeout", limit.is_not_null(), "likely", cut_off, id="gateway", parameters=parameters)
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
        id="shared_age",
        parameters={"limit_s": age.cast(pl.Int64)},
    )
    has_left = is_aborted & HAS_CLIENT_LEFT
    exactly_alike = pl.max_horizontal(has_left.sum().over("server", (age * 10 + shift) // 1) for shift in (0, 0.5))
    is_shared = (exactly_alike >= _SHARED_EXACT_AGES) & (exactly_alike * 2 >= has_left.sum().over("server"))
    yield RequestRule(
        "timeout",
        has_left & is_shared & (age >= _SHORTEST_EXACT_DEADLINE_S),
        "likely",
        say("lost its client {} s after it arrived, the same age as most others that did", age.round(1)),
        id="shared_age",
        parameters={"limit_s": age.round(1)},
    )
