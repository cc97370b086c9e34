"""`llmortem run` and `llmortem rebuild`."""

import sys
from contextlib import suppress
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated

import typer

from llmortem.cli.alerts import CONDITIONS, FOUND_EXIT, Alerts, conditions_met, say, unless_closed
from llmortem.cli.interrupts import stopping_cleanly
from llmortem.cli.options import ConfigOption, LakeOption, SchedulerOption, WaitOption, open_project
from llmortem.errors import LlmortemError
from llmortem.text import one_line

if TYPE_CHECKING:
    import polars as pl

    from llmortem.batch import Batch
    from llmortem.views.document import Block


_STOPPED = "stopped. The files that were read are kept: run the same command again to finish."


def _progress(message: str) -> None:
    say(f"{one_line(message)}…")


def run(
    paths: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[PATH]...",
            help="Files, folders, globs or URLs; - is standard input. Default: the configured sources.",
            show_default=False,
        ),
    ] = None,
    fail_on: Annotated[
        list[str] | None,
        typer.Option(
            "--fail-on",
            metavar="WHAT",
            help=f"Exit with {FOUND_EXIT} on: any `incident`, one that is at least `likely` or `confirmed`, a "
            "cause's id, "
            "`unread` input, a failed `check`, or a `quiet` source. Without a PATH, an incident counts only when it "
            "is new or has grown. May be repeated.",
        ),
    ] = None,
    scheduler: SchedulerOption = None,
    wait: WaitOption = 0,
    lake: LakeOption = None,
    config: ConfigOption = None,
) -> None:
    """Read logs, scrapes and traces, and say what went wrong and why."""
    store, settings = open_project(lake, config)
    paths = paths or []
    if not paths and not settings.sources and not settings.prometheus:
        raise LlmortemError(
            "Give a file or folder to read, or list sources in llmortem.toml (`llmortem init` writes one)."
        )
    from llmortem.batch import open_batch, require_inputs
    from llmortem.catalog import CAUSES
    from llmortem.notes import load_notes

    if unknown := set(fail_on or []) - {*CONDITIONS, *CAUSES}:
        raise LlmortemError(f"--fail-on does not know {min(unknown)!r}. Use {', '.join(CONDITIONS)} or a cause's id.")
    require_inputs(store, paths)
    load_notes(store)
    with stopping_cleanly(_STOPPED), open_batch(store, settings, paths, wait_s=wait, scheduler=scheduler) as batch:
        batch.progress = _progress
        if batch.has_work():
            batch.prepare_checks()
            from llmortem.orchestration.jobs import materialize

            materialize(batch)
        else:
            say("Nothing is new since the last run.")
        # Named paths are judged whole, however often they are given.
        alerts = None if paths else Alerts(store, fail_on or [])
        failures = _tell(batch, alerts) & set(fail_on or [])
    problems = " ".join(batch.ingested.problems)
    if not failures:
        if problems:
            raise LlmortemError(problems)
        return
    if problems:
        say(f"llmortem: {one_line(problems)}")
    say(f"llmortem: failing on {', '.join(sorted(failures))}, as asked.")
    if alerts:
        # If this cannot be written, the next run fails on the same incidents again.
        with suppress(OSError):
            alerts.record_failing()
    raise typer.Exit(FOUND_EXIT)


def _news(batch: "Batch", sources: "pl.DataFrame", alerts: Alerts) -> "list[Block]":
    """A scheduled batch tells of the time that it added, and of all incidents that are due, whoever found them."""
    import polars as pl

    from llmortem.lake.tables import INCIDENTS, SOURCES
    from llmortem.notes import load_notes
    from llmortem.views.document import Block
    from llmortem.views.verdict import covered_incidents, verdict

    lake, span = batch.lake, batch.new_span()
    due = lake.read(INCIDENTS).filter(pl.col("incident_id").is_in(alerts.incident_ids)).sort("started_at", "cause")
    edges = [*(span or ()), *due["started_at"], *due["ended_at"]]
    if not edges:
        return []
    sources = lake.read(SOURCES) if due.height else sources
    covered = sources.filter(pl.col("last_at") >= min(edges), pl.col("first_at") <= max(edges))
    covered = covered.with_columns(pl.col("first_at", "last_at").clip(min(edges), max(edges)))
    if due.is_empty() and covered_incidents(lake, covered).height:
        return [Block("No incident is new, or has grown. `llmortem incidents` lists the earlier ones.", [])]
    return verdict(lake, due, covered, load_notes(lake), batch.settings.report_timezone)


def _tell(batch: "Batch", alerts: Alerts | None) -> set[str]:
    """Print the verdict, and return the conditions of --fail-on that hold."""
    import polars as pl

    from llmortem.lake.tables import CHECKS, FILES
    from llmortem.notes import load_notes
    from llmortem.quality.freshness import quiet_sources
    from llmortem.render.terminal import print_blocks
    from llmortem.views.coverage import closing, coverage
    from llmortem.views.document import Block, Item
    from llmortem.views.verdict import covered_incidents, verdict

    lake, settings, entries, sources = batch.lake, batch.settings, batch.entries(), batch.sources()
    if batch.paths and not any(entry.status == "read" for entry in entries):
        more = f" ({len(entries) - 1} more in the `files` table)" if len(entries) > 1 else ""
        raise LlmortemError(f"Nothing could be read. {entries[0].path}: {entries[0].reason}{more}")
    paths = [entry.path for entry in entries]
    if alerts:
        blocks, met = _news(batch, sources, alerts), alerts.conditions
    else:
        incidents = covered_incidents(lake, sources)
        blocks = verdict(lake, incidents, sources, load_notes(lake), settings.report_timezone)
        met = {condition for incident in incidents.iter_rows(named=True) for condition in conditions_met(incident)}
    quiet = [] if batch.paths else quiet_sources(lake, settings, datetime.now(UTC))
    blocks += coverage(lake, paths, sources) if blocks or batch.ingested.changed else []
    blocks += [Block("Quiet sources", [Item(line) for line in quiet], "warning")] if quiet else []
    with unless_closed(sys.stdout):
        print_blocks([*blocks, closing(lake, batch.report_path)] if blocks else [])
        if alerts:
            alerts.record_printed()
    is_of_batch, is_unread = pl.col("path").is_in(paths), (pl.col("status") == "refused") | (pl.col("rejected") > 0)
    holds = {
        "unread": lake.read(FILES).filter(is_of_batch, is_unread).height > 0,
        "check": lake.read(CHECKS).filter(is_of_batch, ~pl.col("passed")).height > 0,
        "quiet": bool(quiet),
    }
    return met | {name for name, is_so in holds.items() if is_so}


def rebuild(
    scheduler: SchedulerOption = None, wait: WaitOption = 0, lake: LakeOption = None, config: ConfigOption = None
) -> None:
    """Diagnose everything again from the lake alone, as after an upgrade. No raw file is read."""
    from llmortem.batch import open_batch
    from llmortem.lake.tables import INCIDENTS
    from llmortem.orchestration.jobs import materialize
    from llmortem.upkeep import mark_everything
    from llmortem.words import count

    store, settings = open_project(lake, config)
    store.require()
    with stopping_cleanly(_STOPPED), open_batch(store, settings, [], wait_s=wait, scheduler=scheduler) as batch:
        batch.progress = _progress
        batch.validator.start()
        before = set(store.read(INCIDENTS)["incident_id"])
        mark_everything(store)
        materialize(batch, reads_sources=False)
        after = set(store.read(INCIDENTS)["incident_id"])
    print(f"The lake has {count(len(after), 'incident')}: {len(after - before)} new, and {len(before - after)} gone.")
