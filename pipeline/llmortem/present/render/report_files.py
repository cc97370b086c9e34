"""Reports on a lake, and the files that they are kept in."""

import uuid
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import quote
from zoneinfo import ZoneInfo

from llmortem.errors import LlmortemError
from llmortem.lake.store import Lake
from llmortem.present.render.report import as_html, as_json, as_markdown
from llmortem.present.report.build import lake_extent, measure
from llmortem.present.report.period import Period, Span, between, iso_week, week_of
from llmortem.settings import Settings

RENDERERS = {".html": as_html, ".md": as_markdown, ".json": as_json}


def write_run_report(lake: Lake, settings: Settings, since: datetime, until: datetime) -> Path:
    """Write the HTML report on what a run just read, from its first record to its last, and return its path."""
    period = between(*Span(since, until).in_whole_buckets(), ZoneInfo(settings.report_timezone))
    return save(report_path(lake, period, ".html"), as_html(measure(lake, settings, period, with_capacity=False)))


def write_weekly_report(lake: Lake, settings: Settings, week: str | None) -> list[Path]:
    """Write a week's report in every format. Without `week`, it is the latest with data."""
    zone = ZoneInfo(settings.report_timezone)
    if week is None:
        extent = lake_extent(lake)
        week = week_of(extent.latest_at if extent else datetime.now(UTC), zone)
    period = iso_week(week, zone)
    report = measure(lake, settings, period)
    return [save(report_path(lake, period, suffix), render(report)) for suffix, render in RENDERERS.items()]


def report_path(lake: Lake, period: Period, suffix: str, deployment: str | None = None) -> Path:
    own = f"-{quote(deployment, safe='')}" if deployment else ""
    return lake.root / "reports" / f"{period.name}{own}{suffix}"


def save(path: Path, text: str) -> Path:
    """Replace a file whole. It needs no lock, and so stays out of scratch/, which a batch run empties."""
    temporary = path.parent / f".{uuid.uuid4().hex}.tmp"
    try:
        if path.is_symlink() or (path.exists() and not path.is_file()):
            path.write_text(text, encoding="utf-8")
            return path
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            temporary.write_text(text, encoding="utf-8")
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise LlmortemError(f"Cannot write the report to {path}: {error.strerror}.") from None
    return path
