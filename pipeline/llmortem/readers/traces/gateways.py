"""Access logs of Envoy (also Istio, Envoy Gateway) and nginx (also ingress-nginx), as text or JSON.

Each POST to an inference route is a request, with its outcome and without its text.
"""

import json
import re

import polars as pl

from llmortem.readers.base import Chunk, Parsed
from llmortem.readers.json_columns import transform
from llmortem.readers.times import epoch_instant, iso_instant
from llmortem.readers.traces.apis import INFERENCE_ROUTE
from llmortem.text.redact import without_secrets

_REQUEST_LINE = r'"(?P<method>[A-Z]+) (?P<path>\S+) [^"]*" (?P<status>\d{1,3}) '
# Istio adds three fields after the flags.
_ENVOY = (
    rf"\[(?P<start_time>\d{{4}}-\d\d-\d\dT[^\]]+)\] {_REQUEST_LINE}(?P<flags>[A-Za-z,-]+) "
    r'(?:(?P<details>\S+) (?:\S+ "[^"]*" )?)??\d+ \d+ (?P<duration_ms>\d+) \S+'
    r'(?: "[^"]*" "(?P<agent>[^"]*)" "(?P<id>[^"]*)" "[^"]*" "(?P<upstream>[^"]*)")?'
)
_NGINX = (
    r"(?:\S+ \S+ (?P<user>\S+) )?\[(?P<end_time>\d\d/\w{3}/\d{4}:[\d:]{8} [+-]\d{4}|\d{4}-\d\d-\d\dT[^\]]+)\] "
    rf'{_REQUEST_LINE}(?:\d+|-)(?: "[^"]*" "(?P<agent>[^"]*)")?(?P<rest>.*)'
)
# What follows the combined format is each site's own: ingress-nginx's fields, `name=value` pairs or bare figures.
_NGINX_REST = {
    "duration_s": r'\b(?:rt|request_time|req_time)[=:] ?"?(\d+\.\d+)|(?:^|[ "])(\d+\.\d{3})(?:[ "]|$)',
    "upstream": r'.*(?:^|[ "=,])((?:\d+\.\d+\.\d+\.\d+|\[[\da-f:]+\]):\d+)',
    "id": r"\b([\da-f]{32})\b",
}
_JSON_KEYS = {
    "method": ("method", "request_method", "http_method", "verb"),
    "path": ("path", "x-envoy-origin-path", "request_uri", "uri", "request_path", "url", "request"),
    "request": ("request",),
    "status": ("response_code", "status", "status_code"),
    "flags": ("response_flags",),
    "details": ("response_code_details",),
    "start_time": ("start_time",),
    "end_time": ("msec", "time_iso8601", "time_local", "time", "timestamp", "@timestamp", "ts"),
    "duration": ("duration", "duration_ms"),
    "duration_s": ("request_time",),
    "upstream": ("upstream_host", "upstream_addr", "upstream"),
    "id": ("x-request-id", "x_request_id", "request_id", "req_id", "http_x_request_id"),
    "agent": ("user_agent", "user-agent", "http_user_agent"),
    "user": ("remote_user",),
    "model": ("gen_ai.request.model", "genai_model_name"),
    "prompt_tokens": ("gen_ai.usage.input_tokens", "genai_tokens_input"),
    "completion_tokens": ("gen_ai.usage.output_tokens", "genai_tokens_output"),
}
_JSON_SHAPE = json.dumps({key: "VARCHAR" for keys in _JSON_KEYS.values() for key in keys})
# Keys that a proxy's log has, and a client's trace has not.
_JSON_HINT = (
    r'"(?:response_flags|upstream_host|upstream_cluster|upstream_addr|upstream_response_time|body_bytes_sent'
    r'|time_local|time_iso8601|remote_addr)" ?:'
)
_HAS_BODY = r'"(?:choices|finish_reason|response|output|content|completion|answer)\\?" ?:'
_FIELDS = [*(name for name in _JSON_KEYS if name not in ("request", "duration")), "duration_ms"]
_ENVOY_TIMEOUTS = {"UT": "envoy_route_timeout", "SI": "envoy_stream_idle_timeout", "UMSDR": "envoy_max_stream_duration"}
_ENVOY_ERRORS = {
    "UT": "upstream request timeout",
    "SI": "stream idle timeout",
    "UMSDR": "upstream max stream duration timeout",
    "UH": "no healthy upstream",
    "UF": "failed to connect to the upstream",
    "UC": "upstream connection closed",
    "UR": "upstream connection reset",
    "UPE": "upstream protocol error",
    "UO": "upstream overflow: too many requests for the circuit breaker",
    "RL": "rate limit exceeded",
    "NR": "no route configured",
}
_SIGN = re.compile(rf'\] \\?"[A-Z]+ /|{_JSON_HINT}')
_TEXT, _STATUS = pl.col("text"), pl.col("http_status")


def is_access_log(lines: list[str]) -> bool:
    """Whether a file's first lines hold a call to an inference route, or are mostly access records."""
    if not any(_SIGN.search(line) for line in lines):
        return False
    found = _access_lines(pl.DataFrame({"text": lines}).with_row_index("line"))
    # A bug report may quote a line or two.
    calls = found["path"].str.contains(INFERENCE_ROUTE).sum()
    return 2 * found.height >= len(lines) or calls >= 3


def _access_lines(lines: pl.DataFrame) -> pl.DataFrame:
    """The lines that are a gateway's access records, with their fields as text. Any prefix of a runtime is ignored."""
    in_envelope = pl.when(_TEXT.str.starts_with('{"log":')).then(_TEXT).str.json_path_match("$.log")
    lines = lines.select("line", text=pl.coalesce(in_envelope, _TEXT))
    plain = lines.filter(_TEXT.str.contains('] "', literal=True))
    envoy = plain.select("line", _TEXT.str.extract_groups(_ENVOY)).unnest("text").drop_nulls("status")
    nginx = (
        plain.join(envoy, on="line", how="anti").select("line", _TEXT.str.extract_groups(_NGINX)).unnest("text")
    ).drop_nulls("status")
    rest = pl.col("rest")
    nginx = nginx.with_columns(
        pl.coalesce(rest.str.extract(pattern, 1), rest.str.extract(pattern, 2)).alias(name)
        for name, pattern in _NGINX_REST.items()
    )
    objects = lines.filter(_TEXT.str.contains(_JSON_HINT) & ~_TEXT.str.contains(_HAS_BODY))
    schema = {"line": pl.Int64} | dict.fromkeys(_FIELDS, pl.String)
    parts = [pl.DataFrame(schema=schema), envoy, nginx, *([_json_fields(objects)] if objects.height else [])]
    return pl.concat(parts, how="diagonal_relaxed").select(*schema).drop_nulls(["status", "path"]).sort("line")


def _json_fields(lines: pl.DataFrame) -> pl.DataFrame:
    keys = transform(lines["text"].str.extract(r"\{.*\}", 0), _JSON_SHAPE).struct.unnest()
    keys = keys.select(pl.all().replace("", None))
    rows = keys.select(**{name: pl.coalesce(names) for name, names in _JSON_KEYS.items()})
    is_envoy = pl.col("flags").is_not_null() | pl.col("start_time").is_not_null()
    return rows.with_columns(
        line=lines["line"],
        method=pl.coalesce("method", pl.col("request").str.extract(r"^([A-Z]+) ")),
        path=pl.col("path").str.replace(r"^[A-Z]+ (\S+).*", "${1}"),
        flags=pl.when(is_envoy).then(pl.col("flags").fill_null("-")),
        # Envoy's time is the start and its duration is in milliseconds. nginx's are the end, and seconds.
        start_time=pl.when(is_envoy).then(pl.coalesce("start_time", "end_time")),
        duration_ms=pl.when(is_envoy).then(pl.coalesce("duration", "duration_s")),
        duration_s=pl.when(~is_envoy).then(pl.coalesce("duration_s", "duration")),
    )


def read_access_log(chunk: Chunk) -> Parsed:
    parsed = Parsed(format="gateway access log", state=chunk.state)
    lines = chunk.lines()
    found = _access_lines(lines)
    unread = lines.join(found, on="line", how="anti").filter(_TEXT.str.contains(r'\] \\?"POST |^\{.*"POST'))
    parsed.reject_all(unread["line"], "not in the access log's format; is the line cut short?")
    _stage(found, parsed)
    if requests := parsed.frames.get("requests"):
        # With a time in its state, a source is recognised again after rotation.
        parsed.state = {"at": requests[-1]["written_at"].cast(pl.Int64)[-1]}
    return parsed


def add_access_lines(chunk: Chunk, parsed: Parsed) -> None:
    """Add the requests of any gateway's lines among those that a log's reader took."""
    if chunk.lines()["text"].str.contains(r'\] "POST /|"response_flags"|"upstream_addr"').any():
        found = _access_lines(chunk.lines())
        _stage(found.filter(pl.col("line") < parsed.unread_from) if parsed.unread_from else found, parsed)


def _stage(found: pl.DataFrame, parsed: Parsed) -> None:
    is_envoy = pl.col("flags").is_not_null()
    rows = (
        found.filter(pl.col("method").fill_null("POST") == "POST", pl.col("path").str.contains(INFERENCE_ROUTE))
        .with_columns(pl.col(_FIELDS).replace("-", None), is_envoy=is_envoy)
        .with_columns(
            pl.col("prompt_tokens", "completion_tokens").cast(pl.Int64, strict=False),
            http_status=pl.col("status").cast(pl.Int64, strict=False),
            latency_s=pl.coalesce(_number("duration_ms") / 1000, _number("duration_s")),
            flag=pl.col("flags").str.extract(rf"(?:^|,)({'|'.join(_ENVOY_ERRORS)})(?:,|$)"),
            api=pl.col("path").str.extract(r"/(chat|completions|responses|messages)\b"),
        )
    )
    rows = rows.select(
        "line", "api", "latency_s", "model", "prompt_tokens", "completion_tokens",
        *_outcome(),
        written_at=_started(),
        clock=pl.lit("utc"),
        is_from_log=False,
        recorded_by=pl.when("is_envoy").then(pl.lit("envoy")).otherwise(pl.lit("nginx")),
        # vLLM makes its id from the X-Request-Id header.
        request_id=pl.col("api").replace_strict({"chat": "chatcmpl-", "completions": "cmpl-"}, default=None)
        + pl.col("id"),
        # After a retry, nginx lists every upstream that it tried.
        address=pl.col("upstream").str.extract(r"([\w.\[\]:-]+:\d+)$"),
        caller=pl.coalesce("user", pl.col("agent").str.extract(r"^[^ ]{1,60}", 0)),
    )  # fmt: skip
    is_timeless = pl.col("written_at").is_null()
    parsed.reject_all(rows.filter(is_timeless)["line"], "an access record without a time that has a zone")
    parsed.add("requests", rows.with_columns(without_secrets(rows["caller"])).filter(~is_timeless))


def _number(name: str) -> pl.Expr:
    number = pl.col(name).cast(pl.Float64, strict=False)
    return pl.when(number.is_between(0, 1e9)).then(number)


def _started() -> pl.Expr:
    def instant(name: str) -> pl.Expr:
        text = pl.col(name)
        common = text.str.to_datetime("%d/%b/%Y:%H:%M:%S %z", time_unit="us", strict=False).dt.replace_time_zone(None)
        return pl.coalesce(iso_instant(text), common, epoch_instant(text.cast(pl.Float64, strict=False)))

    # nginx cuts its time down to the second, so the middle of that second is the best estimate.
    rounding = pl.when(pl.col("end_time").str.contains(".", literal=True)).then(0).otherwise(0.5)
    before_end = pl.duration(microseconds=((pl.col("latency_s").fill_null(0) - rounding) * 1e6).cast(pl.Int64))
    return pl.coalesce(instant("start_time"), instant("end_time") - before_end)


def _outcome() -> list[pl.Expr]:
    flag, is_nginx = pl.col("flag"), ~pl.col("is_envoy")
    # Envoy logs the status 0 when the client left before any answer.
    has_left = (_STATUS == 499) | ((_STATUS == 0) & pl.col("flags").str.contains("DC")).fill_null(False)
    has_left_stream = (_STATUS == 200) & pl.col("flags").str.contains("DC") & flag.is_null()
    # No engine answers 504 itself.
    nginx_timeout = pl.when(is_nginx & (_STATUS == 504)).then(pl.lit("nginx_proxy_read_timeout"))
    timeout = nginx_timeout.otherwise(flag.replace_strict(_ENVOY_TIMEOUTS, default=None))
    error = (
        pl.when(has_left).then(pl.lit("the client closed the request"))
        .when(flag.is_not_null()).then("Envoy " + flag + ": " + flag.replace_strict(_ENVOY_ERRORS, default=None))
        .when(_STATUS == 0).then(pl.lit("no response was sent"))
    )  # fmt: skip
    return [
        pl.when(has_left).then(499).when(_STATUS > 0).then(_STATUS).alias("http_status"),
        error.alias("error"),
        pl.when(has_left | has_left_stream).then(True).alias("has_client_left"),
        pl.when(has_left_stream).then(pl.lit("abort")).alias("finish_reason"),
        timeout.alias("gateway_timeout"),
        pl.when(timeout.is_not_null()).then("latency_s").alias("gateway_timeout_s"),
    ]
