"""From all days' findings to `incidents`, `evidence`, the analyses, and each request's verdict."""

from concurrent.futures import Executor
from datetime import date
from typing import Any

import polars as pl

from llmortem.catalog import CAUSES, Run
from llmortem.catalog.model import Sign
from llmortem.compare.before_after import judge_rollouts
from llmortem.detect.errors import HARMLESS
from llmortem.detect.failed_records import UNMATCHED
from llmortem.detect.run import with_runs
from llmortem.detect.slowdowns.model import Slowdown
from llmortem.detect.slowdowns.stage import find_slowdowns
from llmortem.incidents.analyses.remedies import advice_from
from llmortem.incidents.analyses.stage import analyse
from llmortem.incidents.background import mark_background, with_positions
from llmortem.incidents.claims import (
    claim_for_outages,
    claim_for_windows,
    claim_undated,
    corroborate,
    drop_unsupported,
    name_refusals,
)
from llmortem.incidents.controls import apply_controls
from llmortem.incidents.crashes import explain_crashes, shutdowns
from llmortem.incidents.episodes import number_episodes, summarise
from llmortem.incidents.evidence import gather, signs_of, stop_token_facts, tally
from llmortem.incidents.harmless import harmless_errors
from llmortem.incidents.outcomes import UNFINISHED_START, account_for
from llmortem.incidents.replacements import publish_replacements
from llmortem.incidents.request_causes import publish_verdicts
from llmortem.incidents.slowdowns import add_slowdowns, describe_slowdowns
from llmortem.incidents.starts import explain_starts
from llmortem.lake.schema import Table
from llmortem.lake.staged import FINDINGS
from llmortem.lake.store import Lake
from llmortem.lake.tables import (
    CAPACITY_LIMITS,
    EVIDENCE,
    HARMLESS_ERRORS,
    INCIDENTS,
    MODEL_TOKENS,
    OUTCOMES,
    REMEDIES,
    REQUESTS,
    ROLLOUTS,
    SERVER_RUNS,
    SOURCES,
)
from llmortem.settings import Settings, Thresholds
from llmortem.text.words import count

_EPOCH_DAY = date(1970, 1, 1).toordinal()


def _micros(name: str) -> pl.Expr:
    return pl.col(name).cast(pl.Int64)


def resolve(lake: Lake, settings: Settings, executor: Executor) -> dict[str, int]:
    """Returns the rows of each whole-lake table that it published."""
    manifest = lake.manifest()
    if manifest.is_resolved:
        return {}
    runs = lake.read(SERVER_RUNS).with_columns(
        start=_micros("started_at"), end=_micros("ended_at"), ready=_micros("ready_at")
    )
    findings, traffic = _load(lake, runs)
    harmless = harmless_errors(findings.filter(pl.col("scope") == HARMLESS))
    served = traffic.group_by("server", start="run").agg(
        pl.col("weight").filter(pl.col("symptom") == name).sum().cast(pl.Int64).alias(name)
        for name in ("answers", "requests", "access")
    )
    runs = runs.join(served, on=["server", "start"], how="left").sort("start")
    slowdowns = find_slowdowns(lake, manifest.days_at("publish"), settings.thresholds)
    findings, outcomes = weigh(findings, traffic, runs, slowdowns, settings.thresholds)
    sources = (
        lake.read(SOURCES)
        .group_by("server", "deployment", "kind", pl.col("first_at").dt.truncate("1h").alias("hour"))
        .agg(first=_micros("first_at").min(), last=_micros("last_at").max())
    )
    incidents = summarise(findings, sources)
    changed = publish_verdicts(lake, manifest, _verdicts(findings, incidents), executor)
    incidents, tables = analyse(lake, incidents, runs, changed, settings.thresholds)
    tables[INCIDENTS], tables[EVIDENCE] = _describe(incidents, findings, runs, lake.read(MODEL_TOKENS), tables)
    tables[HARMLESS_ERRORS], tables[OUTCOMES] = harmless, outcomes
    tables[INCIDENTS], tables[EVIDENCE] = describe_slowdowns(tables[INCIDENTS], tables[EVIDENCE], findings, slowdowns)
    publish_replacements(lake, tables[INCIDENTS], findings)
    for table, rows in tables.items():
        lake.publish_whole(table, rows)
    # Rollouts are judged on the published incidents.
    tables[ROLLOUTS] = judge_rollouts(lake, changed)
    lake.publish_whole(ROLLOUTS, tables[ROLLOUTS])
    manifest.finish_resolve()
    lake.commit(manifest)
    for day in set(lake.days(REQUESTS)) - set(manifest.marked):
        lake.pending(REQUESTS, day).unlink(missing_ok=True)
    return {table.name: rows.height for table, rows in tables.items()}


def _load(lake: Lake, runs: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """All findings in the resolver's shape, and apart from them the counts of traffic."""
    files = sorted((lake.root / "findings").glob("*.parquet"))
    days = [
        FINDINGS.scan([path]).collect().with_columns(day=date.fromisoformat(path.stem).toordinal() - _EPOCH_DAY)
        for path in files
    ]
    rows = pl.concat([FINDINGS.frame().with_columns(day=0), *days]).with_row_index("id")
    deployments = dict(runs.select("server", "deployment").iter_rows())
    rows = with_runs(rows.lazy(), runs, "started_at", "start", "end_reason").collect().rename({"run_start": "run"})
    rows = (
        rows.with_columns(
            _micros("id"),
            deployment=pl.coalesce("deployment", pl.col("server").replace(deployments)),
            start=_micros("started_at"),
            end=_micros("ended_at"),
            is_claimed=False,
            is_root=False,
            # Findings of earlier releases do not count their failures.
            failures=pl.coalesce(
                "failures", pl.when(pl.col("scope").is_in(["request", "event", HARMLESS])).then("weight"), 0
            ).cast(pl.Int64),
        )
        .with_columns(place=pl.coalesce("server", "deployment", pl.lit("host")))
        .drop("started_at", "ended_at")
    )
    is_traffic = pl.col("scope") == "traffic"
    return rows.filter(~is_traffic), rows.filter(is_traffic)


def weigh(
    found: pl.DataFrame, traffic: pl.DataFrame, runs: pl.DataFrame, slowdowns: list[Slowdown], thresholds: Thresholds
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The findings that stand, each under its final cause and with its incident; and the rows of `outcomes`."""
    findings, days = with_positions(found.filter(~pl.col("scope").is_in([HARMLESS, UNMATCHED])), traffic)
    findings, restarts, restart_spans = explain_starts(findings, runs)
    is_unfinished = pl.col("scope") == UNFINISHED_START
    found, restarts = (
        pl.concat([found, restarts.filter(is_unfinished).select(found.columns)]),
        restarts.filter(~is_unfinished),
    )
    findings, outages = explain_crashes(findings, runs, thresholds)
    stops, stop_spans = shutdowns(findings, runs, thresholds)
    findings = claim_for_outages(pl.concat([findings, stops]), pl.concat([outages, restart_spans, stop_spans]))
    findings = pl.concat([findings, restarts])
    findings = drop_unsupported(claim_for_windows(apply_controls(corroborate(findings), runs)))
    findings = name_refusals(claim_undated(findings))
    findings = add_slowdowns(findings, slowdowns, runs)
    findings = number_episodes(mark_background(findings, days, thresholds), thresholds)
    return findings, account_for(found, findings, stop_spans)


def _verdicts(findings: pl.DataFrame, incidents: pl.DataFrame) -> pl.DataFrame:
    rows = findings.filter(pl.col("scope") == "request").join(
        incidents.select("incident_id", "replicas_hit"), on="incident_id", how="left"
    )
    is_known = pl.col("server").is_null() & (pl.col("place") != pl.col("deployment")) & (pl.col("replicas_hit") == 1)
    return rows.select(
        "request_key",
        "symptom",
        "cause",
        "incident_id",
        inferred_server=pl.when(is_known).then("place"),
        date=pl.col("day").cast(pl.Date),
    )


def _describe(
    incidents: pl.DataFrame,
    findings: pl.DataFrame,
    runs: pl.DataFrame,
    tokens: pl.DataFrame,
    analyses: dict[Table, pl.DataFrame],
) -> tuple[pl.DataFrame, pl.DataFrame]:
    tallies = tally(findings).rows_by_key("incident_id", named=True)
    by_start = {(run["server"], run["start"]): run for run in runs.iter_rows(named=True)}
    advised = {row["incident_id"]: row for row in analyses[CAPACITY_LIMITS].filter("is_advice").iter_rows(named=True)}
    remedies = analyses[REMEDIES].sort("rank").rows_by_key("incident_id", named=True)
    rows, facts = [], []
    for incident in incidents.iter_rows(named=True):
        id_, cause = incident["incident_id"], CAUSES[incident["cause"]]
        run = Run(by_start.get((incident["place"], incident["run"]), {}))
        server_tokens = tokens.filter((pl.col("server") == incident["place"]).fill_null(True))
        evidence = gather(incident, tallies[id_], run, server_tokens)
        facts += [{"incident_id": id_, "rank": rank, **fact._asdict()} for rank, fact in enumerate(evidence, 1)]
        if cause.is_settled_by_stop_tokens and any(fact.role == "for" for fact in stop_token_facts(server_tokens)):
            incident["confidence"] = "confirmed"
        predicted = advice_from(remedies.get(id_, []))
        next_step = cause.next_step(run, [*signs_of(tallies[id_]), Sign("", {"remedies": predicted})])
        next_step = " ".join(filter(None, [next_step, None if predicted else _limit(advised.get(id_))]))
        rows.append(incident | {"server": incident["place"], "summary": _summary(incident), "next_step": next_step})
    told = INCIDENTS.frame([{**row, "started_at": row["start"], "ended_at": row["end"]} for row in rows])
    return told, EVIDENCE.frame(facts)


def _limit(limit: dict[str, Any] | None) -> str | None:
    if limit is None:
        return None
    if limit["kind"] == "max_tokens":
        return f"Try max_tokens={limit['value']}."
    return f"As it is, this server can take about {count(limit['value'], 'request')} at once."


def _summary(incident: dict[str, Any]) -> str:
    parts = []
    if incident["affected_requests"]:
        parts.append(f"{count(incident['affected_requests'], 'request')} failed")
    if incident["slowed_requests"]:
        parts.append(f"{count(incident['slowed_requests'], 'request')} came through slowly")
    if incident["wordings"] > 1 and CAUSES[incident["cause"]].is_unexplained:
        parts.append(f"the errors have {incident['wordings']:,} different wordings")
    if incident["occurrences"] > 1:
        parts.append(f"it happened {incident['occurrences']} times")
    if incident["replicas"] > 1 and incident["place"] == incident["deployment"] and incident["run"] is None:
        parts.append("nothing shows on which replica")
    elif incident["replicas"] > 1:
        hit, replicas = incident["replicas_hit"], incident["replicas"]
        parts.append(
            f"{'both' if replicas == 2 else f'all {replicas}'} replicas were hit"
            if hit == replicas
            else f"{hit} of {replicas} replicas {'was' if hit == 1 else 'were'} hit"
        )
    return f"{CAUSES[incident['cause']].title}{': ' if parts else ''}{'; '.join(parts)}."
