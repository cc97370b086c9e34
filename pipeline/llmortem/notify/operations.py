"""The notices on llmortem's own work: a source that has gone quiet, and a batch that failed."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime, timedelta

import polars as pl

from llmortem.lake.announcements import Ledger
from llmortem.notify.notice import Notice
from llmortem.notify.situation import Situation
from llmortem.present.views.document import Block, Item
from llmortem.quality.freshness import quiet_by_source
from llmortem.settings import Notify
from llmortem.text.redact import without_secrets

_REMIND_AFTER = timedelta(days=1)


def quiet_notices(situation: Situation, _: Notify, ledger: Ledger) -> Iterator[Notice]:
    """One notice each time that a source falls quiet, however long it stays so."""
    if not situation.batch.checks_sources:
        return
    for name, sentence in quiet_by_source(situation.lake, situation.settings, situation.now).items():
        key, labels = f"quiet:{name}", {"alertname": "LlmortemSourceQuiet", "source": name, "severity": "warning"}
        if sentence:
            items = [Item(sentence, "What"), Item("Check that its server and its collector are running.", "Next")]
            block = Block("A source has gone quiet, so incidents there would be missed.", items, "warning")
            notice = Notice([block], labels, "opens", ledger_values={key: True})
            yield _continued(notice) if ledger.get(key) else notice
        elif ledger.get(key):
            yield _all_clear(f"{name} gives records again.", labels, key)


def failure_notices(situation: Situation, _: Notify, ledger: Ledger) -> Iterator[Notice]:
    """One notice when a job begins to fail, and one a day while it does."""
    job, failure = situation.batch.job, situation.batch.failure
    if job is None:
        return
    key, labels = f"failure:{job}", {"alertname": "LlmortemBatchFailed", "batch": job, "severity": "warning"}
    told_at = ledger.get(key)
    if failure:
        items = [
            Item(without_secrets(pl.Series([failure]))[0], "Why"),
            Item(str(situation.lake.root), "Lake"),
            Item("Read the batch's own log. Once this is put right, the next batch catches up.", "Next"),
        ]
        block = Block(f"llmortem's batch failed ({job}), so incidents may be missed.", items, "bad")
        notice = Notice([block], labels, "opens", ledger_values={key: situation.now.isoformat()})
        is_known = told_at and situation.now - datetime.fromisoformat(told_at) < _REMIND_AFTER
        yield _continued(notice) if is_known else notice
    elif told_at:
        yield _all_clear(f"llmortem's batch works again ({job}).", labels, key)


def _continued(notice: Notice) -> Notice:
    return replace(notice, phase="continues", is_silent=True, ledger_values={})


def _all_clear(title: str, labels: dict[str, str], key: str) -> Notice:
    return Notice([Block(title, tone="good")], labels, "closes", is_silent=True, ledger_values={key: None})
