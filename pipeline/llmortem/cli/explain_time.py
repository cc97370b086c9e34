"""`llmortem explain TIME`."""

from datetime import timedelta
from zoneinfo import ZoneInfo

from llmortem.cli.compare_lakes import open_history
from llmortem.cli.compare_sides import covered_time
from llmortem.errors import LlmortemError
from llmortem.lake.store import Lake
from llmortem.present.views.document import Block, stretch
from llmortem.present.views.moment import explain_moment
from llmortem.times.typed import moment_in, period_in

_AROUND = timedelta(minutes=1)


def explain_time(lake: Lake, text: str, zone: str, *, is_public: bool) -> list[Block]:
    history = open_history(lake)
    spans = list(history.spans.values())
    if (period := period_in(text, ZoneInfo(zone), spans)) is None:
        moment = moment_in(text, ZoneInfo(zone), spans)
        period = moment - _AROUND, moment + _AROUND
    sides = (history.side(name, *period) for name in history.spans)
    blocks = [block for side in sides for block in explain_moment(history, side, zone, is_public=is_public)]
    if not blocks:
        raise LlmortemError(f"There is no data for {stretch(*period, zone)}. {covered_time(history, zone)}")
    return blocks
