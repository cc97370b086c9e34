"""From a lake to a report's figures."""

import tempfile
from datetime import datetime
from typing import NamedTuple

import polars as pl

from llmortem.detect.slowdowns.stage import stored_slowdowns
from llmortem.errors import LlmortemError
from llmortem.lake.catalog import keep_to_deployment, open_views
from llmortem.lake.days import MARGIN, days_between
from llmortem.lake.engine import literal, sql_text
from llmortem.lake.noted_views import NOTES_NAME
from llmortem.lake.notes import load_notes
from llmortem.lake.store import Lake
from llmortem.lake.tables import INCIDENTS, SOURCES
from llmortem.present.report.causes import Failures, background_rates, rank_causes
from llmortem.present.report.deployments import deployment_periods
from llmortem.present.report.latency import Latency
from llmortem.present.report.load import deployment_loads
from llmortem.present.report.model import (
    SCHEMA_VERSION,
    Caller,
    Coverage,
    DataFault,
    Report,
    RolloutSummary,
    ServerCoverage,
)
from llmortem.present.report.period import Period, Span
from llmortem.present.report.problems import group_problems
from llmortem.present.report.remarks import remarks
from llmortem.present.report.scope import Scope, fetch
from llmortem.present.report.services import describe_services
from llmortem.present.report.traffic import Tally
from llmortem.present.report.uptime import Uptime
from llmortem.present.views.groups import known_sum
from llmortem.present.views.worth_changing import merged
from llmortem.settings import Settings
from llmortem.text.words import some

_MOST_CALLERS = 100


class Extent(NamedTuple):
    span: Span
    """From the lake's first record to its last."""
    latest_at: datetime
    """The last record that has a time of its own, if any has."""


def lake_extent(lake: Lake) -> Extent | None:
    with open_views(lake, only_for=sql_text("report/data_span")) as connection:
        (row,) = fetch(connection, "data_span")
    if row["first_at"] is None:
        return None
    return Extent(Span(row["first_at"], row["last_at"]).in_whole_buckets(), row["last_dated_at"] or row["last_at"])


def measure(
    lake: Lake, settings: Settings, period: Period, deployment: str | None = None, *, with_capacity: bool = True
) -> Report:
    """The capacity section reads eight weeks and simulates each deployment, which is too much for every batch."""
    days = None if with_capacity else _days_shown(lake, period)
    with (
        tempfile.TemporaryDirectory(prefix="llmortem-") as spill,
        open_views(lake, zone=period.zone, days=days) as connection,
    ):
        connection.execute(f"set temp_directory = {literal(spill)}")
        if deployment is not None:
            names = sorted(lake.read(SOURCES, columns=["deployment"])["deployment"].drop_nulls().unique())
            if deployment not in names:
                raise LlmortemError(f"The lake has no deployment {deployment!r}. It has {some(names, 10) or 'none'}.")
            keep_to_deployment(connection, deployment)
        slowdowns = [one for one in stored_slowdowns(lake) if deployment in (None, one.deployment)]
        return build_report(
            Scope(connection, period, settings, load_notes(lake), slowdowns), with_capacity=with_capacity
        )


def _days_shown(lake: Lake, period: Period) -> list[str]:
    """Those of both periods, and of the charts around their incidents, which may begin earlier and end later."""
    since, until = period.previous.since, period.span.until
    shown = lake.scan(INCIDENTS).filter(pl.col("ended_at") >= since, pl.col("started_at") < until)
    first, last = shown.select(pl.min("started_at"), pl.max("ended_at")).collect().row(0)
    since, until = min(since, first or since), max(until, last or until)
    margin = (until - since) / 2 + MARGIN
    return days_between(since - margin, until + margin)


def build_report(scope: Scope, *, with_capacity: bool = True) -> Report:
    """The scope's connection gains temporary tables, so it serves for one report."""
    period = scope.period
    latency, uptime = Latency(scope), Uptime(scope)
    tally = Tally(scope, latency)
    stops = uptime.stops(period.span)
    failures = Failures(scope, period.span, stops)
    earlier: Failures | None = Failures(scope, period.previous, [])
    if not (tally.previous or (earlier and earlier.causes) or scope.rows("has_data", **period.previous._asdict())):
        earlier = None
    coverage, extents = _coverage(scope), scope.rows("deployments")
    # Without data, last period's causes are not gone: they are unobserved.
    causes = rank_causes(failures, earlier) if coverage.servers or failures.causes else []
    return Report(
        schema_version=SCHEMA_VERSION,
        week=period.week,
        since=period.span.since,
        until=period.span.until,
        previous_since=period.previous.since,
        timezone=period.zone.key,
        current=tally.reliability(),
        previous=tally.reliability(is_current=False) if earlier else None,
        previous_covered_s=max((row["covered_s"] for row in extents if not row["is_current"]), default=None),
        deployments=deployment_periods(scope, tally, failures, extents, coverage.logged_requests or 0),
        step_s=scope.step_s,
        steps=tally.steps(),
        causes=causes,
        background=background_rates(failures, earlier, tally),
        problems=group_problems(scope, failures.episodes, causes),
        services=describe_services(scope, tally, latency),
        stops=stops,
        coverage=coverage,
        excluded=failures.excluded(),
        latency_steps=latency.steps(),
        fleets=latency.fleets(),
        rollouts=[RolloutSummary(**row) for row in scope.rows("rollouts")],
        callers=[Caller(**row) for row in scope.rows("callers", most=_MOST_CALLERS)],
        loads=deployment_loads(scope) if with_capacity else [],
        worth_changing=merged(scope.rows("worth_changing")),
        remarks=remarks(scope),
    )


def _coverage(scope: Scope) -> Coverage:
    rows = scope.rows("coverage")
    logged_requests = known_sum([row.pop("logged_requests") for row in rows])
    servers = [ServerCoverage(**row) for row in rows]
    faults = scope.rows("data_faults")
    orphans = scope.rows("unknown_incidents", ids=[note.id for note in scope.notes.incident])
    return Coverage(
        first_at=min((server.first_at for server in servers), default=None),
        last_at=max((server.last_at for server in servers), default=None),
        logged_requests=logged_requests,
        servers=servers,
        checks_passed=scope.rows("checks_passed")[0]["checks"],
        faults=[
            *(DataFault(**row) for row in faults),
            *(
                DataFault("note", NOTES_NAME, f"No incident has the id {row['id']}, so its note is unused.")
                for row in orphans
            ),
        ],
    )
