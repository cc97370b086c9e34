"""Reads stored findings and runs into the frames that weighing works on.

A run may last for months, and some steps need to know all that it served. So each day's totals are kept in one small
file, and only the findings of the days that are weighed are read.
"""

from collections.abc import Collection
from contextlib import suppress
from datetime import date

import polars as pl

from llmortem.catalog.symptoms import GARBAGE
from llmortem.detect.errors import HARMLESS
from llmortem.detect.run import with_runs
from llmortem.incidents.spans import DAY, START
from llmortem.lake.staged import FINDINGS
from llmortem.lake.store import Lake
from llmortem.lake.tables import SERVER_RUNS, SOURCES

UNDATED = "undated"
"""Among the totals, the findings that have no time of their own."""
IS_GARBAGE = pl.col("symptom").is_in([*GARBAGE, "fsm_rejection"])

_EPOCH_DAY = date(1970, 1, 1).toordinal()
_SCOPE, _SYMPTOM = pl.col("scope"), pl.col("symptom")
_COUNTED = {
    **{name: (_SCOPE == "traffic") & (name == _SYMPTOM) for name in ("requests", "access", "answers")},
    "garbage": (_SCOPE == "request") & IS_GARBAGE,
    "token_zero": (_SCOPE == "request") & _SYMPTOM.is_in(["character_run", "token_zero", "empty_output"]),
    UNDATED: _SCOPE.is_in(["request", "event", "sign"]) & ~pl.col("is_dated"),
}


def day_number(day: str) -> int:
    return date.fromisoformat(day).toordinal() - _EPOCH_DAY


def diagnosed_days(lake: Lake) -> dict[int, str]:
    """The days that have findings, by their number since 1970. Pruned days keep theirs."""
    return {day_number(path.stem): path.stem for path in sorted((lake.root / "findings").glob("*.parquet"))}


def micros(name: str) -> pl.Expr:
    return pl.col(name).cast(pl.Int64)


def read_runs(lake: Lake) -> pl.DataFrame:
    times = {"start": "started_at", "end": "ended_at", "ready": "ready_at", "last_seen": "last_seen_at"}
    runs = lake.read(SERVER_RUNS).with_columns(micros(column).alias(name) for name, column in times.items())
    return runs.sort("start", "server")


def read_findings(lake: Lake, days: Collection[str], runs: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """These days' findings, with the columns of `rows.Finding`; and apart from them the counts of traffic."""
    stored = [FINDINGS.scan([lake.findings(day)]).collect().with_columns(day=day_number(day)) for day in sorted(days)]
    rows = pl.concat([FINDINGS.frame().with_columns(day=0), *stored]).with_row_index("id")
    rows = with_runs(rows.lazy(), runs, "started_at", "start", "end", "end_reason").collect()
    # A server that only metrics show may have no run.
    placed = lake.scan(SOURCES).drop_nulls(["server", "deployment"]).group_by("server").agg(pl.min("deployment"))
    deployments = dict(placed.collect().iter_rows()) | dict(runs.select("server", "deployment").iter_rows())
    # Findings of earlier releases do not count their failures.
    failures = pl.coalesce("failures", pl.when(_SCOPE.is_in(["request", "event", HARMLESS])).then("weight"), 0)
    rows = (
        rows.with_columns(
            micros("id"),
            deployment=pl.coalesce("deployment", pl.col("server").replace(deployments)),
            start=micros("started_at"),
            end=micros("ended_at"),
            is_claimed=False,
            is_root=False,
            failures=failures.cast(pl.Int64),
        )
        .with_columns(
            place=pl.coalesce("server", "deployment", pl.lit("host")),
            # How a run ended says nothing about an error that it outlived by a day.
            run_end_reason=pl.when((pl.col("run_end") - START <= DAY).fill_null(True)).then("run_end_reason"),
        )
        .rename({"run_start": "run"})
        .drop("started_at", "ended_at", "run_end")
    )
    return rows.filter(_SCOPE != "traffic"), rows.filter(_SCOPE == "traffic")


def update_totals(lake: Lake, days: dict[int, str], changed: Collection[int], runs: pl.DataFrame) -> pl.DataFrame:
    """Count the changed days again, and return the totals of all `days`: one row per day and run."""
    path, kept = lake.root / "incidents" / "totals.parquet", None
    # Without a readable file, every day is counted again.
    with suppress(FileNotFoundError, pl.exceptions.PolarsError):
        kept = pl.read_parquet(path, glob=False).filter(pl.col("day").is_in(list(days.keys() - set(changed))))
    stale = {number: day for number, day in days.items() if kept is None or number in changed}
    stored = [FINDINGS.scan([lake.findings(day)]).with_columns(day=number) for number, day in stale.items()]
    rows = pl.concat([FINDINGS.frame().lazy().with_columns(day=0), *stored])
    amount = pl.when(_SCOPE == "traffic").then("weight").otherwise(1).cast(pl.Int64)
    counted = (
        with_runs(rows.filter(pl.any_horizontal(_COUNTED.values())), runs, "started_at", "start")
        .group_by("day", "server", "run_start")
        .agg(pl.col("started_at").min(), *(amount.filter(is_so).sum().alias(name) for name, is_so in _COUNTED.items()))
        .drop("run_start")
        .collect()
    )
    totals = (counted if kept is None else pl.concat([kept, counted])).sort("started_at", "server")
    totals.write_parquet(scratch := lake.scratch())
    path.parent.mkdir(exist_ok=True)
    lake.install(scratch, path)
    return totals


def with_totals(runs: pl.DataFrame, totals: pl.DataFrame) -> pl.DataFrame:
    """The runs with the columns of `rows.RunRow`."""
    names = [name for name in _COUNTED if name != UNDATED]
    of_runs = with_runs(totals.lazy(), runs, "started_at", "start").group_by("server", start="run_start")
    joined = runs.join(
        of_runs.agg(pl.col(names).sum()).collect(), on=["server", "start"], how="left", maintain_order="left"
    )
    return joined.with_columns(pl.col(names).fill_null(0))
