"""Whether each incident is still open, and which incidents are one problem that keeps coming back."""

import hashlib
from collections.abc import Collection
from datetime import UTC, datetime, timedelta

import polars as pl

from llmortem.catalog import CAUSES
from llmortem.incidents.fixes import watch_fixes
from llmortem.lake import tables as t
from llmortem.lake.follow_up_tables import FIXES, INCIDENT_STATES
from llmortem.lake.store import Lake
from llmortem.settings import Thresholds

# These causes cover many unrelated errors, so the error's wording tells their problems apart.
_TOLD_APART_BY_ERROR = ("unknown", "engine_bug", "request_handler_bug")
_FORGOTTEN_AFTER = timedelta(days=30)


def follow_incidents(lake: Lake, thresholds: Thresholds, changed_days: Collection[str] = ()) -> None:
    """Publish `incident_states` and `fixes`."""
    groups = _groups(lake, thresholds)
    lake.publish_tables(
        {INCIDENT_STATES: _by_incident(groups), FIXES: watch_fixes(lake, groups, thresholds, changed_days)}
    )


def read_states(lake: Lake, thresholds: Thresholds) -> pl.DataFrame:
    """The published rows. They are worked out afresh if a batch was stopped before it published them."""
    states = lake.read(INCIDENT_STATES)
    is_whole = (
        lake.read(t.INCIDENTS, columns=["incident_id"])["incident_id"].is_in(states["incident_id"].implode()).all()
    )
    return states if is_whole else _by_incident(_groups(lake, thresholds))


def quiet_time(cause: str, thresholds: Thresholds) -> timedelta:
    """How long after an incident's last sign a new one would still belong to it."""
    is_crash = cause in CAUSES and CAUSES[cause].takes_server_down
    return timedelta(seconds=thresholds.crash_loop_gap_s if is_crash else thresholds.merge_gap_s)


def _by_incident(groups: pl.DataFrame) -> pl.DataFrame:
    return INCIDENT_STATES.conform(groups.explode("incident_id")).sort("incident_id")


def _groups(lake: Lake, thresholds: Thresholds) -> pl.DataFrame:
    """A row for each group of incidents, in order of time."""
    incidents = lake.read(t.INCIDENTS).with_columns(pl.col("deployment").fill_null(pl.col("server")))
    wordings = lake.scan(t.EVIDENCE, published=True).filter(rank=1).select("incident_id", "statement").collect()
    wording = pl.col("statement").str.replace_all(r"\S*\d\S*", "").str.head(120)
    groups = (
        incidents.join(wordings, "incident_id", "left", validate="1:1")
        .sort("started_at", "incident_id")
        .group_by("group_id", maintain_order=True)
        .agg(
            "incident_id",
            pl.col("deployment", "cause", "started_at", "is_dated").first(),
            pl.col("ended_at", "occurrences", "affected_requests").max(),
            error=pl.when(pl.col("cause").is_in(_TOLD_APART_BY_ERROR)).then(wording).first().fill_null(""),
        )
    )
    reach = _data_reach(lake, incidents)
    quiet = {cause: quiet_time(cause, thresholds) for cause in groups["cause"].unique()}
    fault, start = ("deployment", "cause", "error"), pl.col("started_at")
    is_first = (start - start.shift() > _FORGOTTEN_AFTER).fill_null(True)
    groups = groups.with_columns(
        data_until=pl.col("deployment").replace_strict(reach, default=None, return_dtype=groups["ended_at"].dtype),
        first_id=pl.when(is_first).then("group_id").forward_fill().over(fault),
    ).with_columns(
        is_open=(
            pl.col("data_until") - pl.col("ended_at") < pl.col("cause").replace_strict(quiet, return_dtype=pl.Duration)
        ).fill_null(True),
        nth=pl.col("occurrences").fill_null(1).cum_sum().over("first_id"),
        previous_at=start.shift().over("first_id"),
    )
    ids = [hashlib.blake2b(id_.encode(), digest_size=5).hexdigest() for id_ in groups["first_id"]]
    return _with_changes(groups.with_columns(problem_id=pl.Series(ids, dtype=pl.String)), lake.read(t.ROLLOUTS))


def _with_changes(groups: pl.DataFrame, rollouts: pl.DataFrame) -> pl.DataFrame:
    changes = rollouts.select("deployment", pl.col("changes").fill_null("a restart"), rolled_at="started_at")
    between = (
        groups.join(changes, "deployment")
        .filter(pl.col("rolled_at").is_between(pl.coalesce("previous_at", "started_at"), "ended_at", closed="none"))
        .sort("rolled_at")
        .group_by("group_id")
        .agg(changes_since=pl.col("changes").unique(maintain_order=True).str.join("; "))
    )
    return groups.join(between, "group_id", "left", maintain_order="left")


def _data_reach(lake: Lake, incidents: pl.DataFrame) -> dict[str, datetime]:
    """Each deployment's last step in `timeline`. Its other data, such as a node's metrics, goes on while it is down."""
    sources = lake.read(t.SOURCES, columns=["server", "deployment", "last_at"])
    last_days = dict(sources.group_by("deployment").agg(pl.col("last_at").max().dt.to_string("%F")).iter_rows())
    members = pl.concat(
        rows.select(pl.col(name).alias("server"), "deployment")
        for rows in (sources, incidents)
        for name in ("server", "deployment")
    ).unique()
    # A record with a wrong date, far in the future, must not end every incident.
    tomorrow = f"{datetime.now(UTC) + timedelta(days=1):%F}"
    reach: dict[str, datetime] = {}
    sought = set(incidents["deployment"])
    for day in reversed(lake.days(t.TIMELINE)):
        if day <= tomorrow and any(day <= (last_days.get(name) or day) for name in sought - reach.keys()):
            steps = lake.scan(t.TIMELINE, [day], published=True).group_by("server").agg(pl.max("started_at")).collect()
            reach = dict(steps.join(members, "server").group_by("deployment").agg(pl.max("started_at")).rows()) | reach
    return reach
