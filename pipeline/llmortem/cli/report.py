"""`llmortem report`."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated
from zoneinfo import ZoneInfo

import typer

from llmortem.cli.options import ConfigOption, LakeOption, open_project
from llmortem.errors import LlmortemError


class ReportFormat(StrEnum):
    html = "html"
    markdown = "markdown"
    json = "json"


_SUFFIXES = {ReportFormat.html: ".html", ReportFormat.markdown: ".md", ReportFormat.json: ".json"}


def report(
    week: Annotated[
        str | None, typer.Option("--week", metavar="2026-W52", help="An ISO week. Default: the latest with data.")
    ] = None,
    since: Annotated[
        str | None, typer.Option("--since", metavar="TIME", help="Start at this date or time, instead of a week.")
    ] = None,
    until: Annotated[
        str | None, typer.Option("--until", metavar="TIME", help="End just before this date or time.")
    ] = None,
    deployment: Annotated[
        str | None, typer.Option("--deployment", metavar="NAME", help="Only this deployment.")
    ] = None,
    timezone: Annotated[
        str | None,
        typer.Option("--timezone", metavar="ZONE", help="The zone of weeks and times. Default: `report_timezone`."),
    ] = None,
    format: Annotated[
        ReportFormat | None, typer.Option("--format", help="Default: by the suffix of --output, else html.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="Where to write; - is stdout. Default: the lake's reports/ for HTML, else stdout.",
        ),
    ] = None,
    lake: LakeOption = None,
    config: ConfigOption = None,
) -> None:
    """Write the reliability report for a week or another period."""
    from llmortem.present.render import report_files as files
    from llmortem.present.report.build import lake_extent, measure
    from llmortem.present.report.period import between, iso_week, week_of
    from llmortem.times.typed import moment_in

    if week and (since or until):
        raise LlmortemError("Give either --week, or --since and --until.")
    store, settings = open_project(lake, config)
    zone = _zone(timezone or settings.report_timezone)
    extent = lake_extent(store)
    if extent is None:
        raise LlmortemError(f"The lake at {store.root} has no data to report on. Add some with `llmortem run PATH`.")
    span = extent.span
    if since or until:
        start = moment_in(since, zone, [span]) if since else span.since
        period = between(start, moment_in(until, zone, [span]) if until else span.until, zone)
    else:
        period = iso_week(week or week_of(extent.latest_at, zone), zone)
    if not period.span.within(span).seconds:
        first, last = (f"{edge.astimezone(zone):%Y-%m-%d %H:%M}" for edge in span)
        print(f"This period has no data. The lake's data runs from {first} to {last} ({zone.key}).", file=sys.stderr)

    named = output.suffix.lower() if output else None
    suffix = _SUFFIXES[format] if format else named if named in files.RENDERERS else ".html"
    text = files.RENDERERS[suffix](measure(store, settings, period, deployment))
    if output == Path("-") or (output is None and suffix != ".html"):
        sys.stdout.write(text)
    else:
        print(files.save(output or files.report_path(store, period, suffix, deployment), text))


def _zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise LlmortemError(f"{name!r} is not an IANA time zone. Use a name such as Europe/Berlin.") from None
