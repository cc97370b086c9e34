"""`llmortem explain`."""

from enum import StrEnum
from typing import Annotated

import typer

from llmortem.cli.options import ConfigOption, LakeOption, open_project
from llmortem.errors import LlmortemError

_MOST_ATTEMPTS = 3


class ExplainFormat(StrEnum):
    text = "text"
    markdown = "markdown"
    json = "json"


def explain(
    id_: Annotated[
        str,
        typer.Argument(
            metavar="ID|TIME",
            help="An incident's id or its first characters, a request's id or key, or a time, date or START..END.",
        ),
    ],
    format: Annotated[
        ExplainFormat, typer.Option("--format", help="markdown is a postmortem or a bug report, without users' text.")
    ] = ExplainFormat.text,
    lake: LakeOption = None,
    config: ConfigOption = None,
) -> None:
    """Describe one incident, request or moment. Says what happened and why, with the evidence and the fix."""
    import polars as pl

    from llmortem.lake.tables import REQUESTS
    from llmortem.present.render.json_document import as_json
    from llmortem.present.render.markdown import as_markdown
    from llmortem.present.render.terminal import print_blocks
    from llmortem.present.views.incident import explain_incident
    from llmortem.present.views.lookup import find_incident
    from llmortem.present.views.request import explain_request
    from llmortem.present.views.rows import rows_of
    from llmortem.readers.request_ids import client_id
    from llmortem.times.typed import is_period, is_time

    store, settings = open_project(lake, config)
    store.require()
    zone, is_public = settings.report_timezone, format == ExplainFormat.markdown
    incident, blocks = find_incident(store, id_)
    if incident:
        blocks += explain_incident(store, incident, settings, is_public=is_public)
    elif is_time(id_) or is_period(id_):
        from llmortem.cli.explain_time import explain_time

        blocks = explain_time(store, id_, zone, is_public=is_public)
    else:
        # The id may have been copied from the engine's log, which adds to it.
        spellings = [id_, *(pl.select(client_id(pl.lit(id_), pl.lit(has_tail))).item() for has_tail in (False, True))]
        is_it = (
            pl.col("request_key") == int(id_)
            if id_.isdecimal() and len(id_) > 9 and int(id_[:20]) < 2**63
            else pl.col("request_id").is_in(spellings)
        )
        requests = rows_of(store, REQUESTS, is_it).collect().sort("started_at").tail(_MOST_ATTEMPTS).to_dicts()
        if not requests:
            raise LlmortemError(
                f"The lake has no incident or request {id_!r}. `llmortem incidents` lists the incidents."
            )
        blocks = [block for request in requests for block in explain_request(store, request, zone, is_public=is_public)]
    if format == ExplainFormat.text:
        print_blocks(blocks)
    else:
        print(as_markdown(blocks).rstrip("\n") if is_public else as_json(blocks))
