"""`llmortem run` and `llmortem rebuild`."""

import sys
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated

import typer

from llmortem.cli.options import ConfigOption, LakeOption, SchedulerOption, WaitOption, open_project
from llmortem.errors import LlmortemError
from llmortem.text import one_line

if TYPE_CHECKING:
    import polars as pl

    from llmortem.batch import Batch

FOUND_EXIT = 3
_CONDITIONS = ("incident", "likely", "confirmed", "unread", "check", "quiet")


def _progress(message: str) -> None:
    print(f"{one_line(message)}…", file=sys.stderr, flush=True)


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
            "`unread` input, a failed `check`, or a `quiet` source. May be repeated.",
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

    if unknown := set(fail_on or []) - {*_CONDITIONS, *CAUSES}:
        raise LlmortemError(f"--fail-on does not know {min(unknown)!r}. Use {', '.join(_CONDITIONS)} or a cause's id.")
    require_inputs(store, paths)
    load_notes(store)
    with open_batch(store, settings, paths, wait_s=wait, scheduler=scheduler) as batch:
        batch.progress = _progress
        if batch.has_work():
            batch.prepare_checks()
            from llmortem.orchestration.jobs import materialize

            materialize(batch)
        else:
            print("Nothing is new since the last run.", file=sys.stderr)
        found = _tell(batch)
    if batch.ingested.problems:
        raise LlmortemError(" ".join(batch.ingested.problems))
    if failures := found & set(fail_on or []):
        print(f"llmortem: failing on {', '.join(sorted(failures))}, as asked.", file=sys.stderr)
        raise typer.Exit(FOUND_EXIT)


def _covered(batch: "Batch", sources: "pl.DataFrame") -> "pl.DataFrame":
    """Named paths are judged whole. A scheduled batch tells only of the time that it added."""
    import polars as pl

    if batch.paths:
        return sources
    span = batch.new_span()
    if span is None:
        return sources.clear()
    return sources.filter(pl.col("last_at") >= span[0]).with_columns(pl.col("first_at", "last_at").clip(*span))


def _tell(batch: "Batch") -> set[str]:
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
    covered, paths = _covered(batch, sources), [entry.path for entry in entries]
    incidents = covered_incidents(lake, covered)
    quiet = [] if batch.paths else quiet_sources(lake, settings, datetime.now(UTC))
    blocks = (
        verdict(lake, incidents, covered, load_notes(lake), settings.report_timezone)
        if batch.paths or covered.height
        else []
    )
    blocks += coverage(lake, paths, sources) if blocks or batch.ingested.changed else []
    blocks += [Block("Quiet sources", [Item(line) for line in quiet], "warning")] if quiet else []
    print_blocks([*blocks, closing(lake, batch.report_path)] if blocks else [])
    is_of_batch = pl.col("path").is_in(paths)
    confidences = set(incidents["confidence"])
    holds = {
        "incident": bool(confidences),
        "likely": bool(confidences & {"likely", "confirmed"}),
        "confirmed": "confirmed" in confidences,
        "unread": lake.read(FILES)
        .filter(is_of_batch, (pl.col("status") == "refused") | (pl.col("rejected") > 0))
        .height
        > 0,
        "check": lake.read(CHECKS).filter(is_of_batch, ~pl.col("passed")).height > 0,
        "quiet": bool(quiet),
    }
    return {name for name, is_so in holds.items() if is_so} | set(incidents["cause"])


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
    with open_batch(store, settings, [], wait_s=wait, scheduler=scheduler) as batch:
        batch.progress = _progress
        batch.validator.start()
        before = set(store.read(INCIDENTS)["incident_id"])
        mark_everything(store)
        materialize(batch, reads_sources=False)
        after = set(store.read(INCIDENTS)["incident_id"])
    print(f"The lake has {count(len(after), 'incident')}: {len(after - before)} new, and {len(before - after)} gone.")
