"""Searches each changed day for slowdowns, and keeps what the days after it need.

A day's search needs the results of the days before it, so that a lasting slowdown never becomes the baseline. For each
day, the lake's slowdowns/ holds its slowdowns (DAY.json) and the sums of its healthy hours (DAY.parquet). A new hour
therefore costs one day's signals and a few small files.
"""

from datetime import UTC, date, datetime, timedelta
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
import polars as pl

from llmortem.detect.slowdowns.callers import top_caller
from llmortem.detect.slowdowns.comparison import Runs
from llmortem.detect.slowdowns.judge import Judge
from llmortem.detect.slowdowns.model import Slowdown
from llmortem.detect.slowdowns.scan import LONGEST_BASELINE
from llmortem.detect.slowdowns.search import Search, is_in
from llmortem.detect.slowdowns.steps import HOUR_S, STEP_S, SUM_COLUMNS, Steps, with_figures
from llmortem.lake.damage import decodes
from llmortem.lake.days import day_bounds
from llmortem.lake.store import Lake
from llmortem.lake.tables import SERVER_RUNS, SIGNALS
from llmortem.settings import Thresholds

HISTORY_DAYS = 28
_HOURS = pl.Schema({"deployment": pl.String, "server": pl.String, "at": pl.Int64, "run": pl.Int64}
                   | dict.fromkeys(SUM_COLUMNS, pl.Float64))  # fmt: skip
_AT, _SERVER = pl.col("at"), pl.col("server")
# The baseline of the day's first step, and the hour in which a slowdown may have begun unseen.
_CONTEXT_S = LONGEST_BASELINE * STEP_S + HOUR_S
# A counter's reset is seen at the next scrape, which may be this long after a start that the log has shown.
_SAME_START_S = 900


def find_slowdowns(lake: Lake, changed_days: list[str], thresholds: Thresholds) -> list[Slowdown]:
    """All of the lake's slowdowns. The first changed day and those after it are searched again."""
    folder = lake.root / "slowdowns"
    folder.mkdir(exist_ok=True)
    days, manifest = lake.days(SIGNALS), lake.manifest()
    stored, first = {}, min(changed_days, default="9999-01-01")
    for day in reversed(days):
        stored[day] = _stored(folder / f"{day}.json", is_baseline=day >= _history_start(first))
        first = min(first, day) if stored[day] is None else first
    runs = lake.read(SERVER_RUNS)
    found: list[Slowdown] = []
    latest: list[Slowdown] = []
    for number, day in enumerate(days):
        path = folder / f"{day}.json"
        # A pruned day has lost the requests that named a caller, so it keeps what was found with them.
        kept = stored[day]
        if kept is None or (day >= first and not manifest.is_pruned(day)):
            earlier = [other for other in days[:number] if other >= _history_start(day)]
            history = _read_hours([folder / f"{other}.parquet" for other in earlier])
            signals = lake.read(SIGNALS, [*earlier[-1:], day])
            latest, hours = search_day(signals, day, history, latest if earlier else [], runs, thresholds, lake)
            hours.write_parquet(scratch := lake.scratch())
            lake.install(scratch, path.with_suffix(".parquet"))
            (scratch := lake.scratch(".json")).write_bytes(msgspec.json.encode(latest))
            lake.install(scratch, path)
        else:
            latest = kept
        found += latest
    return [slowdown for slowdown in found if slowdown.hits]


def _history_start(day: str) -> str:
    return str(date.fromisoformat(day) - timedelta(days=HISTORY_DAYS))


def _stored(path: Path, *, is_baseline: bool) -> list[Slowdown] | None:
    """None if either of the day's files is missing or damaged. Both are made again from `signals`."""
    try:
        slowdowns = msgspec.json.decode(path.read_bytes(), type=list[Slowdown])
    except (FileNotFoundError, msgspec.DecodeError):
        return None
    is_sound = decodes if is_baseline else Lake.is_readable
    return slowdowns if is_sound(path.with_suffix(".parquet")) else None


def _read_hours(paths: list[Path]) -> pl.DataFrame:
    if not paths:
        return _HOURS.to_frame()
    return (
        pl.scan_parquet(paths, glob=False, schema=_HOURS, missing_columns="insert", extra_columns="ignore")
        .fill_null(0.0)
        .collect()
    )


def search_day(
    signals: pl.DataFrame,
    day: str,
    history: pl.DataFrame | None,
    yesterday: list[Slowdown],
    runs: pl.DataFrame,
    thresholds: Thresholds,
    lake: Lake | None = None,
) -> tuple[list[Slowdown], pl.DataFrame]:
    """A day's slowdowns and its healthy hours. `signals` also holds the last day before it that has any."""
    day_start = int(day_bounds(day)[0].timestamp())
    rows = _with_runs(signals.with_columns(_SERVER.fill_null(""), at=pl.col("started_at").dt.epoch("s")), runs)
    context_end = _AT.filter(day_start > _AT, "is_busy").max().over("deployment")
    rows = with_figures(rows.filter((context_end - _CONTEXT_S <= _AT).fill_null(day_start <= _AT)))
    history = (_HOURS.to_frame() if history is None else history).with_columns(
        uptime_s=np.inf, resolution_s=float(STEP_S), is_busy=True
    )
    known_runs: Runs = {(run["server"], int(run["started_at"].timestamp())): run for run in runs.iter_rows(named=True)}
    found, hours = [], [_HOURS.to_frame()]
    for (deployment,), part in rows.sort("deployment", "at", "server").partition_by("deployment", as_dict=True).items():
        name = str(deployment)
        steps = Steps.of(part)
        hours_before = Steps.of(history.filter(deployment=name))
        judge = Judge(name, steps, day_start, hours_before, known_runs, thresholds, partial(_caller, lake, name))
        search = Search(judge, [slowdown for slowdown in yesterday if slowdown.deployment == name])
        slowdowns = search.run()
        # More work that comes and goes within the day is part of the daily pattern, so it stays in the baseline.
        lasting = [hit for one in slowdowns if one.is_open or not one.comes_with_load for hit in one.hits]
        healthy = part.filter(pl.Series(~is_in(steps, lasting + search.bursts)), "is_busy", day_start <= _AT)
        by_hour = healthy.group_by("deployment", "server", _AT // HOUR_S * HOUR_S, maintain_order=True)
        hours.append(by_hour.agg(pl.col("run").last(), pl.col(SUM_COLUMNS).cast(pl.Float64).sum()))
        found += slowdowns
    return found, pl.concat(hours)


def _caller(
    lake: Lake | None, deployment: str, servers: list[str], before: tuple[int, int], during: tuple[int, int]
) -> tuple[str, str] | None:
    start, end, slow_start, slow_end = (datetime.fromtimestamp(at, UTC) for at in (*before, *during))
    return top_caller(lake, deployment, servers, (start, end), (slow_start, slow_end)) if lake else None


def _with_runs(rows: pl.DataFrame, runs: pl.DataFrame) -> pl.DataFrame:
    """Add `is_busy`, `run` and `uptime_s`. Without a log, a start shows as a counter's reset or as a new replica."""
    starts = runs.select("server", "is_start_seen", run=pl.col("started_at").dt.epoch("s")).sort("run")
    rows = rows.sort("at").with_columns(step_end=_AT + STEP_S)
    rows = rows.join_asof(starts, left_on="step_end", right_on="run", by="server", check_sortedness=False)
    is_logged_start = pl.col("is_start_seen").fill_null(False)
    is_unlogged_reset = pl.col("is_counter_reset") & ~(is_logged_start & (_AT - pl.col("run") <= _SAME_START_S))
    reset_at = pl.when(is_unlogged_reset).then(_AT - pl.col("resolution_s").cast(pl.Int64) + STEP_S).forward_fill()
    rows = rows.with_columns(
        is_busy=pl.max_horizontal("requests", "output_tokens", "running", "latency_count", "client_count").fill_null(0)
        > 0,
        reset_at=reset_at.over("deployment", "server"),
        first_at=_AT.min().over("deployment", "server"),
    ).with_columns(run=pl.max_horizontal(pl.col("run").fill_null(pl.col("first_at")), "reset_at"))
    data_start = _AT.min().over("deployment")
    is_new_replica = (pl.col("first_at") > data_start + 6 * STEP_S) & (
        pl.col("run") >= pl.col("first_at") - _SAME_START_S
    )
    is_start_seen = (
        (is_logged_start & (pl.col("run") >= data_start - HOUR_S))
        | (pl.col("run") == pl.col("reset_at"))
        | is_new_replica
    ) & (_SERVER != "")
    first_work = _AT.filter("is_busy").min().over("deployment", "server", "run")
    return rows.with_columns(uptime_s=pl.when(is_start_seen).then(_AT - first_work).otherwise(np.inf).fill_null(0.0))
