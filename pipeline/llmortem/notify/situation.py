"""What every listener's notices are made from."""

from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cached_property
from pathlib import Path
from zoneinfo import ZoneInfo

from llmortem.errors import LlmortemError
from llmortem.lake.store import Lake
from llmortem.present.render.report_files import report_path, write_run_report
from llmortem.present.report.period import Span, between
from llmortem.present.views.life import Lives
from llmortem.settings import Notify, Settings

_REPORT_MARGIN = timedelta(minutes=15)


@dataclass(frozen=True)
class BatchEnd:
    """How the batch that has just ended went."""

    job: str | None = None
    """`run`, or the name of a Dagster job. None if there was no batch."""
    failure: str | None = None
    checks_sources: bool = True
    """False for a run on named paths, which did not read the configured sources."""
    week: str | None = None
    """A week whose summary is now due."""


@dataclass
class Situation:
    lake: Lake
    settings: Settings
    now: datetime
    batch: BatchEnd
    is_dry_run: bool = False
    _written: set[Path] = field(default_factory=set)

    @cached_property
    def lives(self) -> Lives:
        return Lives(self.lake, self.settings)

    def link_to_period(self, entry: Notify, since: datetime, until: datetime) -> str | None:
        """Writes a report on just that time, so that the link works whichever run found the incident."""
        base = entry.report_url or self.settings.report_url
        if not base or base.endswith(".html"):
            return base
        span = Span(since - _REPORT_MARGIN, until + _REPORT_MARGIN)
        period = between(*span.in_whole_buckets(), ZoneInfo(self.settings.report_timezone))
        path = report_path(self.lake, period, ".html")
        if not self.is_dry_run and path not in self._written:
            # A message without its link is better than none.
            with suppress(LlmortemError):
                self._written.add(write_run_report(self.lake, self.settings, *span))
        return self.link_to_file(entry, path) if self.is_dry_run or path in self._written else None

    def link_to_file(self, entry: Notify, path: Path) -> str | None:
        base = entry.report_url or self.settings.report_url
        return base if not base or base.endswith(".html") else f"{base.rstrip('/')}/{path.name}"
