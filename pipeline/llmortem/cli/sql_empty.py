"""Why a query gave no rows."""

import re
from collections.abc import Mapping

import duckdb

from llmortem.cli.sql_library import suggestion
from llmortem.lake.tables import TABLES
from llmortem.text.words import some

_NOTE = re.compile(r"^-- If empty: (.+)", re.MULTILINE)
_METRIC = re.compile(
    r"(?i)\b(?:(?P<macro>counter_rate|counter_increases|metric_quantile)\s*\(|(?:name|meaning)\s*=)\s*"
    r"(?:'(?P<written>[^']+)'|\$(?P<parameter>\w+))"
)
_NEEDS = {
    "requests": "a client's trace, a gateway's log or spans",
    "log_events": "the server's log",
    "metric_samples": "Prometheus metrics",
    "engine_stats": "Prometheus metrics, or a log with stats lines",
    "server_runs": "the server's log, or metrics with process_start_time_seconds",
}


def why_empty(connection: duckdb.DuckDBPyConnection, text: str, parameters: Mapping[str, str | None]) -> str | None:
    """The first reason that the lake bears out, else the query's own note."""
    note = _NOTE.search(text)
    code = re.sub(r"--.*", "", text)
    reason = _wrong_filter(connection, parameters) or _missing_metric(connection, code, parameters)
    return reason or (note[1] if note else _empty_table(connection, code))


def _column(connection: duckdb.DuckDBPyConnection, query: str) -> list[str]:
    return sorted(value for (value,) in connection.execute(query).fetchall() if value is not None)


def _wrong_filter(connection: duckdb.DuckDBPyConnection, parameters: Mapping[str, str | None]) -> str | None:
    names = _column(connection, "select server from sources union select deployment from sources")
    if (server := parameters.get("server")) and names and server not in names:
        return f"The lake has no server {server!r}.{suggestion(server, names) or f' It has {some(names, 8)}.'}"
    [(first, last, is_outside)] = connection.execute(
        """
        select
            min(first_at),
            max(last_at),
            try_cast($1 as timestamptz) > max(last_at) or try_cast($2 as timestamptz) <= min(first_at)
        from sources
        """,
        [parameters.get("since"), parameters.get("until")],
    ).fetchall()
    return f"The lake covers {first:%F %T} to {last:%F %T %Z}, which is outside that time." if is_outside else None


def _missing_metric(
    connection: duckdb.DuckDBPyConnection, code: str, parameters: Mapping[str, str | None]
) -> str | None:
    asked = [
        (found["written"] or parameters.get(found["parameter"]) or "", (found["macro"] or "").lower())
        for found in _METRIC.finditer(code)
        if found["macro"] or "metric_samples" in code
    ]
    if not asked:
        return None
    known = _column(
        connection, "select unnest([name, meaning]) from (select distinct name, meaning from metric_samples)"
    )
    if not known:
        return f"The lake has no metrics. Add {_NEEDS['metric_samples']} with `llmortem run PATH`."
    for metric, macro in asked:
        # This macro takes a histogram's name without the suffix.
        names = (
            {name[: -len("_bucket")] for name in known if name.endswith("_bucket")} if "quantile" in macro else known
        )
        if metric not in names:
            kind = "histogram" if "quantile" in macro else "metric"
            listing = ' "select distinct name from metric_samples" lists them.'
            return f"The lake has no {kind} {metric!r}.{suggestion(metric, sorted(names)) or listing}"
    if any(macro in ("counter_rate", "metric_quantile") for _, macro in asked):
        return "The metric is there, but a window needs two of its samples. Try a longer step, or a wider filter."
    return None


def _empty_table(connection: duckdb.DuckDBPyConnection, code: str) -> str | None:
    for name in re.findall(r"(?i)\b(?:from|join)\s+(\w+)", code):
        if name in TABLES and not connection.execute(f"select 1 from {name} limit 1").fetchall():
            return f"The table {name} is empty." + (f" It takes {_NEEDS[name]}." if name in _NEEDS else "")
    return None
