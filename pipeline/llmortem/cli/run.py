"""`llmortem run` and `llmortem rebuild`."""

import sys
from contextlib import suppress
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated

import typer

from llmortem.cli import live
from llmortem.cli.alerts import CONDITIONS, FOUND_EXIT, Alerts, say, unless_closed
from llmortem.cli.interrupts import stopping_cleanly
from llmortem.cli.options import ConfigOption, LakeOption, SchedulerOption, WaitOption, open_project
from llmortem.errors import LlmortemError
from llmortem.text.escaping import one_line

if TYPE_CHECKING:
    from llmortem.batch import Batch
    from llmortem.cli.batch_outcome import BatchOutcome


_STOPPED = "stopped. The files that were read are kept: run the same command again to finish."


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
            "cause's id, an `unexplained` failure or start, "
            "`unread` input, a failed `check`, or a `quiet` source. Without a PATH, an incident counts only when it "
            "is new or has grown. May be repeated.",
        ),
    ] = None,
    prometheus: live.PrometheusOption = None,
    loki: live.LokiOption = None,
    since: live.SinceOption = None,
    tenant: live.TenantOption = None,
    loki_selector: live.LokiSelectorOption = None,
    scheduler: SchedulerOption = None,
    wait: WaitOption = 0,
    lake: LakeOption = None,
    config: ConfigOption = None,
) -> None:
    """Read logs, metrics and traces into a lake, and diagnose them."""
    store, settings = open_project(lake, config)
    settings, start = live.apply_live_flags(settings, prometheus, loki, since, tenant, loki_selector)
    paths = paths or []
    if not paths and not settings.sources and not settings.queried_servers:
        raise LlmortemError(
            "Give a file or folder to read, or list sources in llmortem.toml (`llmortem init` writes one)."
        )
    from llmortem.batch import open_batch, require_inputs
    from llmortem.catalog import CAUSES
    from llmortem.lake.notes import load_notes
    from llmortem.notify.after_batch import notifying

    if unknown := set(fail_on or []) - {*CONDITIONS, *CAUSES}:
        raise LlmortemError(f"--fail-on does not know {min(unknown)!r}. Use {', '.join(CONDITIONS)} or a cause's id.")
    with stopping_cleanly(_STOPPED), notifying(store, settings, checks_sources=not paths, log=say) as to_report:
        require_inputs(store, paths)
        load_notes(store)
        with open_batch(store, settings, paths, wait_s=wait, scheduler=scheduler, may_spawn=True) as batch:
            batch.since = start
            outcome = _analyse(batch, fail_on or [])
            failures = _finish(batch, outcome) & set(fail_on or [])
        to_report += batch.ingested.problems
    problems = " ".join(to_report)
    if not failures:
        if problems:
            raise LlmortemError(problems)
        return
    if problems:
        say(f"llmortem: {one_line(problems)}")
    say(f"llmortem: failing on {', '.join(sorted(failures))}, as asked.")
    if outcome.alerts:
        # If this cannot be written, the next run fails on the same incidents again.
        with suppress(OSError):
            outcome.alerts.record_failing()
    raise typer.Exit(FOUND_EXIT)


def _analyse(batch: "Batch", fail_on: list[str]) -> "BatchOutcome":
    """Do the batch's work. The summary is printed as soon as it is known, before the checks and the report."""
    from llmortem.cli.batch_outcome import BatchOutcome
    from llmortem.cli.progress import shown_progress
    from llmortem.present.render.terminal import print_blocks

    with shown_progress(batch) as hide_bar:
        if has_work := batch.has_work():
            batch.prepare_checks()
            batch.ingest()
            batch.find_incidents()
        else:
            say("Nothing is new since the last run.")
        hide_bar()
        # Named paths and periods are judged whole, however often they are given.
        outcome = BatchOutcome(batch, None if batch.paths or batch.since else Alerts(batch.lake, fail_on))
        with unless_closed(sys.stdout):
            print_blocks(outcome.summary)
            if outcome.alerts:
                outcome.alerts.record_printed()
        if has_work:
            batch.report()
    return outcome


def _finish(batch: "Batch", outcome: "BatchOutcome") -> set[str]:
    """Print what was read and written, and return the conditions of --fail-on that hold."""
    from llmortem.present.render.terminal import print_blocks
    from llmortem.present.views.coverage import closing
    from llmortem.present.views.document import Block, Item
    from llmortem.quality.freshness import quiet_sources

    quiet = [] if batch.paths else quiet_sources(batch.lake, batch.settings, datetime.now(UTC))
    blocks = outcome.coverage()
    blocks += [Block("Quiet sources", [Item(line) for line in quiet], "warning")] if quiet else []
    if outcome.summary or blocks:
        with unless_closed(sys.stdout):
            print(end="\n" if outcome.summary else "")
            print_blocks([*blocks, closing(batch.lake, batch.report_path)])
    return outcome.conditions() | ({"quiet"} if quiet else set())


def rebuild(
    scheduler: SchedulerOption = None, wait: WaitOption = 0, lake: LakeOption = None, config: ConfigOption = None
) -> None:
    """Diagnose everything again, as after an upgrade. It works from the lake alone, and reads no raw file."""
    from llmortem.batch import open_batch
    from llmortem.cli.progress import shown_progress
    from llmortem.lake.tables import INCIDENTS
    from llmortem.text.words import count
    from llmortem.upkeep.prune import mark_everything
    from llmortem.upkeep.scrub import scrub

    store, settings = open_project(lake, config)
    store.require()
    with (
        stopping_cleanly(_STOPPED),
        open_batch(store, settings, [], wait_s=wait, scheduler=scheduler) as batch,
        shown_progress(batch),
    ):
        batch.validator.start()
        mark_everything(store)
        before = set(store.read(INCIDENTS)["incident_id"])
        scrubbed = scrub(store, settings)
        batch.find_incidents()
        batch.check()
        after = set(store.read(INCIDENTS)["incident_id"])
    if scrubbed:
        print(f"Removed secrets or users' text from {count(scrubbed, 'file')} in the lake.")
    print(f"The lake has {count(len(after), 'incident')}: {len(after - before)} new, and {len(before - after)} gone.")
