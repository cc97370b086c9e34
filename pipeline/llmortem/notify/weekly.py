"""The summary of a week's report."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from functools import partial
from zoneinfo import ZoneInfo

from llmortem.lake.announcements import Ledger
from llmortem.notify.notice import Notice
from llmortem.notify.situation import Situation
from llmortem.present.render.report_files import write_weekly_report
from llmortem.present.report import headline, summary
from llmortem.present.report.build import measure
from llmortem.present.report.clock import Clock
from llmortem.present.report.period import iso_week, week_of
from llmortem.present.report.tiles import tiles
from llmortem.present.views.document import Block, Item
from llmortem.settings import Notify, Settings

_WANTED_WEEK = "wanted_week"
# A week's last records arrive after its end.
_SETTLING_TIME = timedelta(hours=6)


def last_settled_week(settings: Settings, now: datetime) -> str:
    return week_of(now - _SETTLING_TIME - timedelta(weeks=1), ZoneInfo(settings.report_timezone))


def note_due_week(week: str | None, ledger: Ledger, *, is_history: bool) -> None:
    """Noted before the delivery, so that any later batch can try again."""
    if week and not ledger.get(f"week:{week}"):
        ledger.put({f"week:{week}": True} if is_history else {_WANTED_WEEK: week})


def weekly_notices(situation: Situation, entry: Notify, ledger: Ledger) -> Iterator[Notice]:
    week = situation.batch.week or ledger.get(_WANTED_WEEK)
    if not week or ledger.get(f"week:{week}"):
        return
    report = measure(
        situation.lake,
        situation.settings,
        iso_week(week, ZoneInfo(situation.settings.report_timezone)),
        with_capacity=False,
    )
    tone, first_line = headline.headline(report)
    clock = Clock(ZoneInfo(report.timezone), has_seconds=False)
    items = [Item(line) for line in headline.lead_lines(report, clock)]
    items += [Item(". ".join([tile.value, *tile.notes]) + ".", tile.label) for tile in tiles(report)]
    items += [
        Item(f"{priority.total.cause}: {priority.harm}. {priority.total.fix}", f"Fix {number}")
        for number, priority in enumerate(summary.priorities(report), 1)
    ]
    yield Notice(
        [Block(f"Week {week}. {first_line}", items, "warning" if tone == "bad" else "plain")],
        {"alertname": "LlmortemWeeklySummary", "week": week, "severity": "info"},
        is_silent=not (report.coverage.servers or report.causes),
        report_link=partial(_link, situation, entry, week),
        ledger_values={f"week:{week}": True, _WANTED_WEEK: None},
    )


def _link(situation: Situation, entry: Notify, week: str) -> str | None:
    link = situation.link_to_file(entry, situation.lake.root / f"{week}.html")
    if link and not situation.is_dry_run:
        write_weekly_report(situation.lake, situation.settings, week)
    return link
