"""The notice on a server that went away and left no error, so that there is no cause to name."""

from collections.abc import Iterator
from datetime import datetime, timedelta

import polars as pl

from llmortem.detect.lost_targets import MAY_BE_STOPPED
from llmortem.lake.announcements import Ledger
from llmortem.lake.tables import OUTCOMES
from llmortem.notify.incidents import is_wanted_deployment
from llmortem.notify.notice import Notice
from llmortem.notify.situation import Situation
from llmortem.present.views.document import Block, Item, cited, stretch
from llmortem.present.views.rows import rows_of
from llmortem.settings import Notify

_DAY = timedelta(days=1)


def outage_notices(situation: Situation, entry: Notify, ledger: Ledger) -> Iterator[Notice]:
    """At most one a day for each deployment. To the filters it is a suspected `unknown`."""
    if (
        entry.min_confidence != "suspected"
        or "unknown" in entry.skip_causes
        or "unknown" not in (entry.causes or ["unknown"])
    ):
        return
    is_open = (pl.col("kind") == "outage") & (pl.col("outcome") == "unexplained")
    rows = rows_of(situation.lake, OUTCOMES, is_open, pl.col("first_at") > situation.now - _DAY).sort("first_at")
    latest = {
        (row["deployment"] or row["server"] or "a server", row["message"].endswith(MAY_BE_STOPPED)): row
        for row in rows.collect().to_dicts()
    }
    for (deployment, may_be_stopped), row in latest.items():
        # What may be a scale-down is told, but wakes nobody, and does not use up the day's alert.
        key, severity = (f"stop:{deployment}", "info") if may_be_stopped else (f"outage:{deployment}", "warning")
        told_at = ledger.get(key)
        is_new = not told_at or row["first_at"] - datetime.fromisoformat(told_at) > _DAY
        if is_new and is_wanted_deployment(deployment, entry):
            news = "went down, or was stopped" if may_be_stopped else "went down, and nothing says why"
            items = [
                Item(stretch(row["first_at"], None, situation.settings.report_timezone), "When"),
                Item(row["message"], "What", cited(row)),
                Item("Check that it runs. `llmortem triage` can read its last log and `kubectl describe pod`.", "Next"),
            ]
            yield Notice(
                [Block(f"{row['server'] or deployment} {news}.", items, "warning")],
                {"alertname": "LlmortemOutage", "deployment": deployment, "severity": severity},
                ledger_values={key: row["first_at"].isoformat()},
            )
