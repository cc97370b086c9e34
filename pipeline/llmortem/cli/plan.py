"""`llmortem plan`."""

import json
import tempfile
from datetime import timedelta
from enum import StrEnum
from typing import Annotated
from zoneinfo import ZoneInfo

import typer

from llmortem.cli.options import ConfigOption, LakeOption, open_project
from llmortem.errors import LlmortemError

_LEAST_TRAFFIC, _MOST_TRAFFIC, _MOST_REPLICAS = 0.01, 100, 10_000


class PlanFormat(StrEnum):
    text = "text"
    json = "json"


def plan(
    traffic: Annotated[
        float,
        typer.Option(
            "--traffic", metavar="FACTOR", help="Multiply the traffic: 2 is twice as many requests of the same kinds."
        ),
    ] = 1,
    replicas: Annotated[
        int | None,
        typer.Option("--replicas", metavar="N", min=1, max=_MOST_REPLICAS, help="Predict for this many replicas."),
    ] = None,
    set_: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="NAME=VALUE",
            help="Predict for another max_num_seqs, max_num_batched_tokens, kv_cache_tokens or enable_prefix_caching. "
            "May be repeated.",
        ),
    ] = None,
    deployment: Annotated[
        str | None, typer.Option("--deployment", metavar="NAME", help="Only this deployment.")
    ] = None,
    since: Annotated[
        str | None,
        typer.Option(
            "--since", metavar="TIME", help="The start of the traffic to replay. Default: a week before its end."
        ),
    ] = None,
    until: Annotated[
        str | None, typer.Option("--until", metavar="TIME", help="Its end. Default: the end of the data.")
    ] = None,
    format: Annotated[
        PlanFormat, typer.Option("--format", help="How to print it. json has one object per deployment.")
    ] = PlanFormat.text,
    lake: LakeOption = None,
    config: ConfigOption = None,
) -> None:
    """Predict capacity, or the effect of a change. With no option, it says how much each deployment can take."""
    if not _LEAST_TRAFFIC <= traffic <= _MOST_TRAFFIC:
        raise LlmortemError(f"--traffic takes a factor from {_LEAST_TRAFFIC} to {_MOST_TRAFFIC}, not {traffic:g}.")
    from llmortem.lake.catalog import open_views
    from llmortem.lake.engine import literal
    from llmortem.lake.notes import load_notes
    from llmortem.plan.engine import Change, settings_in
    from llmortem.plan.planner import Planner
    from llmortem.plan.selection import rows
    from llmortem.present.render.terminal import print_blocks
    from llmortem.present.views.plan import plan_blocks, plan_json
    from llmortem.text.words import some
    from llmortem.times.typed import moment_in

    change = Change(traffic, replicas, settings_in(set_ or []))
    store, settings = open_project(lake, config)
    zone = ZoneInfo(settings.report_timezone)
    with tempfile.TemporaryDirectory(prefix="llmortem-") as spill, open_views(store, snapshot=True) as connection:
        connection.execute(f"set temp_directory = {literal(spill)}")
        first, last = rows(connection, "extent").row(0)
        if first is None:
            raise LlmortemError(
                f"The lake at {store.root} has no generated tokens to plan from. "
                "Add metrics, a log with stats lines, or a trace with `llmortem run PATH`."
            )
        end = moment_in(until, zone, [(first, last)]) if until else last
        start = moment_in(since, zone, [(first, last)]) if since else end - timedelta(weeks=1)
        planner = Planner(connection, settings, load_notes(store), zone)
        if not (found := planner.deployments((start, end))):
            extent = " to ".join(f"{edge.astimezone(zone):%Y-%m-%d %H:%M}" for edge in (first, last))
            raise LlmortemError(f"This period has no traffic. The lake's runs from {extent} ({zone.key}).")
        if deployment is not None and deployment not in found:
            raise LlmortemError(
                f"No deployment {deployment!r} has traffic in this period. These do: {some(list(found), 20)}."
            )
        plans = [
            planner.plan(name, span, change, is_split=is_split)
            for name, (span, is_split) in found.items()
            if deployment in (None, name)
        ]
    if format == PlanFormat.json:
        print(json.dumps([plan_json(plan) for plan in plans], indent=1, allow_nan=False))
    else:
        print_blocks([block for plan in plans for block in plan_blocks(plan, zone)])
