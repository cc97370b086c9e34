"""`llmortem incidents` and `llmortem causes`."""

import difflib
import sys
from enum import StrEnum
from typing import Annotated
from zoneinfo import ZoneInfo

import typer

from llmortem.cli.options import ConfigOption, LakeOption, open_project
from llmortem.errors import LlmortemError
from llmortem.present.render.table import Format, print_tuples


class TextFormat(StrEnum):
    text = "text"
    markdown = "markdown"


def known_cause(cause: str) -> str:
    from llmortem.catalog import CAUSES

    if cause not in CAUSES:
        close = difflib.get_close_matches(cause, CAUSES, n=1)
        raise LlmortemError(
            f"There is no cause {cause!r}. "
            + (f"Did you mean {close[0]}?" if close else "`llmortem causes` lists them.")
        )
    return cause


def incidents(
    since: Annotated[
        str | None, typer.Option("--since", metavar="TIME", help="Those that lasted until this date or time, or later.")
    ] = None,
    until: Annotated[
        str | None, typer.Option("--until", metavar="TIME", help="Those that began before this date or time.")
    ] = None,
    server: Annotated[
        str | None, typer.Option("--server", metavar="NAME", help="Those on this server or deployment.")
    ] = None,
    cause: Annotated[str | None, typer.Option("--cause", metavar="ID", help="Those with this cause.")] = None,
    only_open: Annotated[bool, typer.Option("--open", help="Those that have not ended, the worst first.")] = False,
    format: Annotated[
        Format,
        typer.Option(
            "--format",
            help="table has one row for replicas that were hit together; json and csv have every row and column.",
        ),
    ] = Format.table,
    lake: LakeOption = None,
    config: ConfigOption = None,
) -> None:
    """List incidents, oldest first."""
    from llmortem.lake.noted_views import NOTE_NAMES
    from llmortem.lake.tables import INCIDENTS
    from llmortem.present.views.life import Lives
    from llmortem.present.views.listing import HEADINGS, LIFE_COLUMNS, find_groups, full_rows, list_row
    from llmortem.times.typed import moment_in

    store, settings = open_project(lake, config)
    store.require()
    zone, lives = ZoneInfo(settings.report_timezone), Lives(store, settings)
    first, last = (moment_in(text, zone) if text else None for text in (since, until))
    groups = find_groups(lives, first, last, server, cause and known_cause(cause), only_open=only_open)
    if format != Format.table:
        names = [*INCIDENTS.names, *NOTE_NAMES, *LIFE_COLUMNS]
        print_tuples(names, (tuple(row[name] for name in names) for row in full_rows(groups, lives)), format)
    elif groups:
        print_tuples(HEADINGS, (list_row(group, zone, is_open=lives.is_open(group)) for group in groups), format)
    elif since or until or server or cause:
        print("No incidents match.", file=sys.stderr)
    else:
        print("No incident is open." if only_open else "The lake has no incidents.", file=sys.stderr)


def causes(
    cause: Annotated[str | None, typer.Argument(metavar="[ID]", help="One cause, in full.", show_default=False)] = None,
    format: Annotated[
        TextFormat, typer.Option("--format", help="markdown gives every cause in full.")
    ] = TextFormat.text,
    lake: LakeOption = None,
    config: ConfigOption = None,
) -> None:
    """List the causes that llmortem knows. Each comes with how it is recognised, confirmed and fixed."""
    from llmortem.catalog import CAUSES
    from llmortem.present.render.causes_page import as_page
    from llmortem.present.render.terminal import print_blocks
    from llmortem.present.views.causes import describe

    # Reading the settings adds the user's own causes.
    open_project(lake, config)
    chosen = [CAUSES[known_cause(cause)]] if cause else list(CAUSES.values())
    if format == TextFormat.markdown:
        print(as_page(chosen), end="")
    elif cause:
        print_blocks([describe(chosen[0])])
    else:
        print_tuples(
            ["family", "cause", "means"], ((entry.family, entry.id, entry.title) for entry in chosen), Format.table
        )
