"""Many notices as one message."""

from dataclasses import replace
from datetime import datetime

from llmortem.notify.notice import Notice
from llmortem.present.views.document import Block, Item
from llmortem.text.words import count

_TOLD_IN_FULL, _MOST_LISTED = 2, 12
_NOUNS = {"LlmortemIncident": "incident", "LlmortemRollout": "rollout", "LlmortemSourceQuiet": "quiet source"}


def digest(notices: list[Notice], now: datetime) -> Notice:
    """The worst incidents in full, and a line for each of the other notices."""
    kinds = list(_NOUNS)
    ranked = sorted(notices, key=lambda n: (kinds.index(n.labels["alertname"]), n.phase == "closes", n.harm_rank))
    numbers = {noun: sum(notice.labels["alertname"] == name for notice in notices) for name, noun in _NOUNS.items()}
    title = f"llmortem digest: {', '.join(count(number, noun) for noun, number in numbers.items() if number)}"
    lines = [Item(f"{n.title} {n.blocks[0].items[0].text}") for n in ranked[_TOLD_IN_FULL:]]
    rest = [Block(f"{len(lines)} more. `llmortem incidents` lists all.", lines[:_MOST_LISTED])] if lines else []
    return Notice(
        [replace(ranked[0].blocks[0], heading=title, items=[]), *(n.blocks[0] for n in ranked[:_TOLD_IN_FULL]), *rest],
        {"alertname": "LlmortemDigest", "sent_at": f"{now:%FT%TZ}", "severity": "warning"},
        report_link=ranked[0].report_link,
        incident_memos=[memo for notice in notices for memo in notice.incident_memos],
        ledger_values={key: value for notice in notices for key, value in notice.ledger_values.items()},
    )


def can_be_digested(notice: Notice) -> bool:
    return not notice.is_silent and notice.labels["alertname"] in _NOUNS
