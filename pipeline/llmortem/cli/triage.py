"""`llmortem triage`."""

import sys
import tempfile
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from llmortem.cli.interrupts import stopping_cleanly
from llmortem.cli.options import ConfigOption


class TriageFormat(StrEnum):
    text = "text"
    json = "json"


def triage(
    paths: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[FILE]...",
            help="Logs, pastes, scrapes, traces or folders of them. With none, or -, it reads standard input.",
            show_default=False,
        ),
    ] = None,
    format: Annotated[TriageFormat, typer.Option("--format", help="How to print it.")] = TriageFormat.text,
    config: ConfigOption = None,
) -> None:
    """Say what went wrong and what to do, in full, and keep nothing."""
    if not paths and sys.stdin.isatty():
        print("Paste the error or the log, then press Ctrl-D on a line of its own.", file=sys.stderr)
    from llmortem.batch import open_batch, require_inputs
    from llmortem.cli.batch_outcome import BatchOutcome
    from llmortem.cli.progress import shown_progress
    from llmortem.lake.store import Lake
    from llmortem.present.render.json_document import as_json
    from llmortem.present.render.terminal import print_blocks
    from llmortem.settings import load_settings

    paths = paths or ["-"]
    # A cluster's workers could not see the temporary lake.
    settings = load_settings(config).model_copy(update={"scheduler": None})
    with stopping_cleanly("stopped."), tempfile.TemporaryDirectory(prefix="llmortem-") as folder:
        lake = Lake(Path(folder), is_temporary=True)
        require_inputs(lake, paths)
        with open_batch(lake, settings, paths, may_spawn=True) as batch:
            with shown_progress(batch, names_stages=False):
                batch.ingest()
                batch.find_incidents()
            outcome = BatchOutcome(batch, is_kept=False)
            blocks = [*outcome.summary, *outcome.coverage()]
            print(as_json(blocks)) if format == TriageFormat.json else print_blocks(blocks)
