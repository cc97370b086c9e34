"""Resolves the pages that have no end of their own to wait for, such as one on an incident that was already over."""

import json
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime

from llmortem.lake.announcements import Ledger
from llmortem.notify.alertmanager import ANNOUNCED_FOR
from llmortem.notify.notice import Notice
from llmortem.present.views.document import Block

_KEY = "page:"


def with_resolutions(notices: Iterator[Notice], ledger: Ledger, now: datetime) -> Iterator[Notice]:
    """A page that was resolved at once might reach nobody, so a later batch resolves it."""
    waiting = ledger.starting_with(_KEY)
    for key, sent_at in waiting.items():
        if now - datetime.fromisoformat(sent_at) >= ANNOUNCED_FOR:
            labels = json.loads(key.removeprefix(_KEY))
            yield Notice([Block("Resolved.", tone="good")], labels, "closes", is_silent=True, ledger_values={key: None})
    for notice in notices:
        if notice.phase == "once" and not notice.is_silent and not notice.is_open:
            sent = {_KEY + json.dumps(notice.labels, sort_keys=True): now.isoformat()}
            yield replace(notice, ledger_values=notice.ledger_values | sent)
        elif notice.is_open and (incident := notice.labels.get("incident")):
            # It has come back under the same key, so that page must now stay open.
            same = (key for key in waiting if json.loads(key.removeprefix(_KEY)).get("incident") == incident)
            yield replace(notice, ledger_values=notice.ledger_values | dict.fromkeys(same))
        else:
            yield notice
