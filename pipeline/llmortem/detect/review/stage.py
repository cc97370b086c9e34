"""Publishes `worth_changing`, for the latest run of each server."""

import re
from collections.abc import Iterator
from datetime import datetime, timedelta
from functools import lru_cache
from typing import Any, get_args

import polars as pl

from llmortem.catalog import Run
from llmortem.catalog.review import Stake, Suggestion, from_line, logged_pattern
from llmortem.detect.review.launch import launch_suggestions, refused_variables, small_cache
from llmortem.detect.review.usage import idle_gpus, lost_prefix_hits, odd_replicas
from llmortem.lake.days import day_bounds, days_between
from llmortem.lake.review_tables import WORTH_CHANGING
from llmortem.lake.store import Lake
from llmortem.lake.tables import LOG_EVENTS, SERVER_RUNS, SIGNALS, SOURCES
from llmortem.measures.definitions import PREFIX_HITS
from llmortem.text.patterns import widened

Row = dict[str, Any]
_TRAFFIC_JUDGED = timedelta(days=7)
_UNKNOWN_VARIABLE = r"Unknown vLLM environment variable detected: (\w+)"
_CACHE_RATIO = r"Maximum concurrency for [\d,]+ tokens per request: 0\.\d+x"
_SETUP = ("engine", "version", "model", "architecture", "args", "quantization", "reasoning_parser", "kv_cache_dtype",
          "is_launch_logged", "has_served", "end_reason")  # fmt: skip
_LONGEST_QUOTE = 220
_MOST_LINES = 200
"""Distinct lines of one server that are read. Some warnings are printed for every layer."""


def review_settings(lake: Lake, changed_days: dict[str, datetime]) -> None:
    """What logs and traffic showed is kept from the last review, but for these days, each from the instant given."""
    runs = _latest_runs(lake)
    by_server = {row["server"]: row for row in runs.iter_rows(named=True)}
    in_force = runs.select("server", run_started_at="started_at")
    earlier = lake.read(WORTH_CHANGING).join(in_force, on=["server", "run_started_at"], how="semi")
    due = [row for row in by_server.values() if not set(_days_judged(row)).isdisjoint(changed_days)]
    is_kept = ((pl.col("source") == "log") & ~_is_changed("seen_at", changed_days)) | (
        (pl.col("source") == "traffic") & ~pl.col("server").is_in([row["server"] for row in due])
    )
    found = [
        *_from_logs(lake, changed_days, runs, by_server),
        *_from_traffic(lake, due),
        *(_row(row, found, "launch") for row in by_server.values() for found in _from_launch(row)),
        *(_row(by_server[server], found, "launch") for server, found in odd_replicas(runs)),
    ]
    rows = pl.concat([earlier.filter(is_kept), WORTH_CHANGING.frame(found)])
    # After a failure, the settings may be the user's way round it, and speed is not what they ask about.
    failed = runs.filter(pl.col("end_reason").is_in(["crash", "startup_failure"]))["server"]
    rows = rows.filter((pl.col("stake") == "start") | ~pl.col("server").is_in(failed.implode()))
    stake = pl.col("stake").cast(pl.Enum(get_args(Stake)))
    rows = rows.sort("server", stake, "rule", pl.col("source") == "launch", "seen_at", "line")
    lake.publish_whole(WORTH_CHANGING, rows.unique(["server", "rule"], keep="first", maintain_order=True))


def _is_changed(column: str, changed_days: dict[str, datetime]) -> pl.Expr:
    spans = (pl.col(column).is_between(since, day_bounds(day)[1], closed="left") for day, since in changed_days.items())
    return pl.any_horizontal(pl.lit(False), *spans)


def _latest_runs(lake: Lake) -> pl.DataFrame:
    """`last_at` is the server's last record of any kind, since its metrics may outlast its log."""
    seen = lake.read(SOURCES).group_by("server").agg(pl.col("last_at").max())
    runs = lake.read(SERVER_RUNS).sort("started_at").unique("server", keep="last").join(seen, on="server", how="left")
    return runs.with_columns(
        last_at=pl.coalesce("ended_at", pl.max_horizontal("last_at", "last_seen_at")),
        has_served=pl.col("ready_at").is_not_null(),
    )


def _days_judged(run: Row) -> list[str]:
    return days_between(run["last_at"] - _TRAFFIC_JUDGED, run["last_at"])


def _row(run: Row, suggestion: Suggestion, source: str, **where: Any) -> Row:
    place = {name: run[name] for name in ("server", "deployment", "path", "line")}
    return place | suggestion._asdict() | {"run_started_at": run["started_at"], "source": source} | where


def _from_launch(run: Row) -> tuple[Suggestion, ...]:
    return _of_setup(tuple((name, run[name]) for name in _SETUP))


@lru_cache(maxsize=256)
def _of_setup(setup: tuple[tuple[str, Any], ...]) -> tuple[Suggestion, ...]:
    """Replicas share their setup."""
    return tuple(launch_suggestions(Run(dict(setup))))


def _from_logs(lake: Lake, days: dict[str, datetime], runs: pl.DataFrame, by_server: dict[str, Row]) -> Iterator[Row]:
    is_reviewed = pl.col("kind").is_in(["warning", "other", "feature", "setup"])
    telling = widened(f"{logged_pattern()}|{_UNKNOWN_VARIABLE}|{_CACHE_RATIO}")
    lines = (
        lake.scan(LOG_EVENTS, list(days))
        .filter(is_reviewed, _is_changed("logged_at", days))
        # Filters may run side by side on all rows, so the costly one is only given the messages that it is for.
        .filter(pl.when(is_reviewed).then("message").str.contains(telling))
        .join(runs.lazy().select("server", "started_at"), on="server")
        .filter(pl.col("logged_at") >= pl.col("started_at"))
        .sort("logged_at", "line")
        .unique(["server", "message"], keep="first", maintain_order=True)
        .group_by("server")
        .head(_MOST_LINES)
        .select("server", "message", "path", "line", seen_at="logged_at")
        .collect()
    )
    for server, records in lines.rows_by_key("server", named=True).items():
        run = Run(by_server[server])
        variables = [name for record in records for name in re.findall(_UNKNOWN_VARIABLE, record["message"])]
        for record in records:
            if suggestion := _from_message(record.pop("message"), run, variables):
                yield _row(run.row, suggestion, "log", **record)


def _from_message(message: str, run: Run, variables: list[str]) -> Suggestion | None:
    if re.search(_UNKNOWN_VARIABLE, message):
        # Kubernetes sets such variables for any service that is named vllm, so the warning alone says little.
        return refused_variables(variables, run)
    if re.search(_CACHE_RATIO, message):
        return small_cache(run)
    quote = re.sub(r" (?:To silence this|Config file not found at).*", "", message.partition("\n")[0])
    return from_line(message, run, quote if len(quote) <= _LONGEST_QUOTE else f"{quote[:_LONGEST_QUOTE]}…")


def _from_traffic(lake: Lake, due: list[Row]) -> Iterator[Row]:
    runs = [run for run in map(Run, due) if run.value("no_prefix_caching") or run.value("tensor_parallel_size") != 1]
    runs = [run for run in runs if run.get("has_served") and run.args]
    if not runs:
        return
    days = sorted({day for run in runs for day in _days_judged(run.row)})
    signals = (
        lake.scan(SIGNALS, days)
        .filter(pl.col("deployment").is_in(list({run.get("deployment") for run in runs})))
        .select("server", "deployment", "started_at", "running", "waiting", "kv_usage_ratio",
                *set(PREFIX_HITS.value.meta.root_names()))
        .collect()
    )  # fmt: skip
    of_server, of_deployment = (signals.partition_by(key, as_dict=True) for key in ("server", "deployment"))
    for run in runs:
        last_at = run.get("last_at")
        is_judged = pl.col("started_at").is_between(last_at - _TRAFFIC_JUDGED, last_at)
        own = of_server.get((run.get("server"),), signals.clear())
        found = (
            idle_gpus(run, own.filter(is_judged, pl.col("started_at") >= run.get("started_at"))),
            lost_prefix_hits(run, of_deployment.get((run.get("deployment"),), signals.clear()).filter(is_judged)),
        )
        yield from (_row(run.row, suggestion, "traffic") for suggestion in found if suggestion)
