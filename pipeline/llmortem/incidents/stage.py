"""From the findings near what changed to `incidents`, `evidence`, `outcomes`, the analyses, and requests' causes."""

from collections.abc import Iterator
from concurrent.futures import Executor
from datetime import datetime

import polars as pl

from llmortem.compare.before_after import judge_rollouts
from llmortem.detect.bursts import first_hours
from llmortem.detect.errors import HARMLESS
from llmortem.detect.keys import wording_key
from llmortem.detect.slowdowns.found import Slowdown
from llmortem.detect.slowdowns.stage import find_slowdowns
from llmortem.detect.stage import diagnosed_from
from llmortem.incidents.analyses.changes import run_changes
from llmortem.incidents.analyses.stage import analyse
from llmortem.incidents.controls import Control, find_controls
from llmortem.incidents.episodes import summarise
from llmortem.incidents.findings import (
    UNDATED,
    day_number,
    diagnosed_days,
    micros,
    read_findings,
    read_runs,
    update_totals,
    with_totals,
)
from llmortem.incidents.harmless import harmless_errors
from llmortem.incidents.outcomes import account_for
from llmortem.incidents.replacements import replaced_incidents
from llmortem.incidents.request_causes import causes_of_requests, publish_causes
from llmortem.incidents.sealing import Reopened, digests
from llmortem.incidents.slowdown_accounts import accounts
from llmortem.incidents.slowed_requests import slow_windows
from llmortem.incidents.spans import DAY, SECOND, START
from llmortem.incidents.weighing import weigh
from llmortem.incidents.wording import describe
from llmortem.lake import tables as t
from llmortem.lake.days import day_bounds
from llmortem.lake.manifest import Manifest
from llmortem.lake.store import Lake
from llmortem.settings import Settings

_ID = pl.col("incident_id")


def resolve(lake: Lake, settings: Settings, executor: Executor) -> None:
    manifest, thresholds = lake.manifest(), settings.thresholds
    if manifest.is_resolved and manifest.worded in (None, wording_key(settings)):
        return
    days, runs, tokens = diagnosed_days(lake), read_runs(lake), lake.read(t.MODEL_TOKENS)
    unweighed = {number for number, day in days.items() if day in manifest.marked or day not in manifest.weighed}
    totals = update_totals(lake, days, unweighed, runs)
    runs = with_totals(runs, totals)
    controls = list(find_controls(runs))
    slowdowns = find_slowdowns(lake, manifest.days_at("publish"), settings, executor)
    # A finding without a time may belong to anything on its server, so nothing is sealed while there is one.
    undated = totals.filter(pl.col(UNDATED) > 0).height > 0
    key = repr((wording_key(settings), sorted(map(repr, tokens.drop("path").rows())), undated))
    now = digests(days, key, _influences(totals, controls, slowdowns, runs))
    changes = _changes(lake, manifest, now)
    published = lake.read(t.INCIDENTS).with_columns(start=micros("started_at"), end=micros("ended_at"))
    reopened = Reopened.by({*map(day_number, changes), *(days if undated else ())}, published)

    found, traffic = read_findings(lake, [day for number, day in days.items() if number in reopened.days_to_read], runs)
    slowdowns = [one for one in slowdowns if {at // DAY for at in _span_of(one)} & reopened.days_to_read]
    found, findings, stops = weigh(
        found, traffic, runs, days=reopened.days, controls=controls, slowdowns=slowdowns, thresholds=thresholds
    )
    incidents = summarise(findings, lake.scan(t.SOURCES))
    causes, sealed_ids = causes_of_requests(findings, incidents), reopened.sealed_ids(incidents)
    causes, findings = (rows.with_columns(_ID.replace(sealed_ids)) for rows in (causes, findings))
    weighed_days = [day for number, day in days.items() if number in reopened.days]
    republished = publish_causes(
        lake, manifest, causes, slow_windows(findings), {*weighed_days, *manifest.marked}, executor
    )

    incidents = incidents.filter(~_ID.is_in(list(sealed_ids)), (START // DAY).is_in(list(reopened.days)))
    fresh = findings.filter(_ID.is_in(incidents["incident_id"].implode()))
    incidents, tables = analyse(lake, incidents, runs, changes, thresholds)
    slow = accounts(incidents, fresh, slowdowns, runs)
    tables[t.INCIDENTS], tables[t.EVIDENCE] = describe(lake, incidents, fresh, runs, tokens, tables, slow)
    tables = {
        table: reopened.with_sealed(lake.read(table), rows).sort("incident_id", maintain_order=True)
        for table, rows in tables.items()
    }
    tables[t.INCIDENTS] = tables[t.INCIDENTS].sort("started_at", "cause", "server", maintain_order=True)
    by_time = {
        t.HARMLESS_ERRORS: harmless_errors(found.filter(pl.col("scope") == HARMLESS)),
        t.OUTCOMES: account_for(found, findings, stops),
    }
    for table, rows in by_time.items():
        tables[table] = reopened.with_other_days(lake.read(table), rows).sort("first_at", maintain_order=True)
    tables[t.RUN_CHANGES] = run_changes(tables[t.INCIDENTS], runs)
    tables[t.REPLACED_INCIDENTS] = replaced_incidents(lake, tables[t.INCIDENTS], findings)
    lake.publish_tables(tables)
    # Rollouts are judged on the published incidents.
    lake.publish_whole(t.ROLLOUTS, judge_rollouts(lake, republished))
    manifest.finish_resolve(now, wording_key(settings))
    lake.commit(manifest)


def _span_of(slowdown: Slowdown) -> tuple[int, int]:
    return slowdown.start * SECOND, slowdown.end * SECOND


def _influences(
    totals: pl.DataFrame, controls: list[Control], slowdowns: list[Slowdown], runs: pl.DataFrame
) -> Iterator[tuple[int, int, object]]:
    """What a day's incidents depend on that data of any other day can change, with the time in which it holds."""
    yield from ((*_span_of(slowdown), slowdown) for slowdown in slowdowns)
    last_seen = runs.select(pl.max("last_seen")).item()
    yield from ((first.start, first.limits_end or last_seen, first) for first in first_hours(runs))
    for control in controls:
        garbage = totals.filter(pl.col("garbage") > 0, server=control.server)
        yield from ((day * DAY, day * DAY, control) for day in garbage["day"])


def _changes(lake: Lake, manifest: Manifest, now: dict[str, str]) -> dict[str, datetime]:
    """Each day whose incidents may have changed, with the instant from which."""
    changes = {day: diagnosed_from(lake, manifest, day) for day in manifest.days_at("publish")}
    differing = {day for day in {*now, *manifest.weighed} if now.get(day) != manifest.weighed.get(day)}
    return changes | {day: day_bounds(day)[0] for day in differing}
