"""`llmortem compare`."""

import json
import sys
from contextlib import ExitStack
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from llmortem.cli.alerts import FOUND_EXIT
from llmortem.cli.options import ConfigOption, LakeOption, open_project
from llmortem.errors import LlmortemError
from llmortem.text.escaping import one_line

if TYPE_CHECKING:
    from llmortem.compare.result import Comparison


class CompareFormat(StrEnum):
    text = "text"
    json = "json"


class Gate(StrEnum):
    worse = "worse"
    mixed = "mixed"
    no_change = "no_change"
    inconclusive = "inconclusive"


def compare(
    sides: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[BEFORE AFTER]",
            help="Two periods (START..END, or a date), two servers or deployments, or two folders or files. "
            "Without these and --at: each deployment's last rollout.",
            show_default=False,
        ),
    ] = None,
    at: Annotated[str | None, typer.Option("--at", metavar="TIME", help="When the change was made.")] = None,
    window: Annotated[
        str | None,
        typer.Option(
            "--window",
            metavar="LENGTH",
            help="How far to look on each side of a change, such as 30m. Default: 1h, or 24h if that is too little. "
            "Two servers are compared over this much of their latest data, by default 24h.",
        ),
    ] = None,
    server: Annotated[
        str | None, typer.Option("--server", metavar="NAME", help="Only this server or deployment.")
    ] = None,
    tolerance: Annotated[
        float, typer.Option("--tolerance", metavar="PERCENT", min=1, max=1000, help="The least change that counts.")
    ] = 10,
    fail_on: Annotated[
        list[Gate] | None,
        typer.Option(
            "--fail-on",
            metavar="VERDICT",
            help=f"Exit with {FOUND_EXIT} on `worse` (which includes `mixed`), `mixed`, `no_change` or `inconclusive`. "
            "May be repeated.",
        ),
    ] = None,
    format: Annotated[
        CompareFormat, typer.Option("--format", help="How to print it. json has one object per deployment.")
    ] = (CompareFormat.text),
    lake: LakeOption = None,
    config: ConfigOption = None,
) -> None:
    """Say whether a change helped. Both sides are compared at like load, and without warm-up."""
    if sides and (len(sides) != 2 or at):
        raise LlmortemError("Give either --at TIME, or two things to compare: periods, servers or folders.")
    from llmortem.cli.compare_sides import SidesAsked
    from llmortem.present.render.terminal import print_blocks
    from llmortem.present.views.comparison import comparison_blocks, comparison_json
    from llmortem.times.typed import length_of

    store, settings = open_project(lake, config)
    request = SidesAsked(store, settings, tolerance / 100, server, length_of(window, "--window") if window else None)
    with ExitStack() as scratch:
        if sides:
            results = request.two(sides[0], sides[1], scratch, prefers_lake=lake is not None)
        else:
            results = request.at(at) if at is not None else request.last_rollouts()
        if format == CompareFormat.json:
            print(json.dumps([comparison_json(result) for result in results], indent=1))
        else:
            print_blocks([block for result in results for block in comparison_blocks(result, settings.report_timezone)])
    if fail_on:
        _apply_gate(results, {*fail_on, *([Gate.mixed] if Gate.worse in fail_on else [])})


def _apply_gate(results: list["Comparison"], stopping: set[Gate]) -> None:
    # A release that never gets ready is not worse than one that did not either, but must not pass.
    stopped = [r for r in results if r.verdict in stopping or (Gate.worse in stopping and r.after.is_never_ready)]
    for result in stopped or results:
        words = f"{'Stopped' if stopped else 'Passed'}: {result.after.deployment} is {result.verdict}. {result.summary}"
        if not stopped and result.verdict == "inconclusive":
            words += " Add --fail-on inconclusive to stop on this too."
        print(f"llmortem: {one_line(words)}", file=sys.stderr)
    if stopped:
        raise typer.Exit(FOUND_EXIT)
