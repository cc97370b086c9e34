"""Many notices as one message."""

from dataclasses import replace
from datetime import datetime

from llmortem.notify.notice import Notice
from llmortem.present.views.document import Block, Item
from llmortem.text.words import count

_FEWEST_IN_FULL, _MOST_IN_FULL, _MOST_LISTED = 2, 4, 12
_NOUNS = {
    "LlmortemIncident": "incident",
    "LlmortemOutage": "outage",
    "LlmortemRollout": "rollout",
    "LlmortemSourceQuiet": "quiet source",
}


def digest(notices: list[Notice], now: datetime) -> Notice:
    """What is open and worst in full, and a line for each of the other notices."""
    kinds = list(_NOUNS)
    ranked = sorted(
        notices,
        key=lambda n: (
            not n.is_open,
            kinds.index(n.labels["alertname"]),
            n.phase == "closes",
            n.labels["severity"] != "critical",
            n.harm_rank,
        ),
    )
    still_open = sum(notice.is_open for notice in notices)
    in_full = min(max(still_open, _FEWEST_IN_FULL), _MOST_IN_FULL)
    numbers = {noun: sum(notice.labels["alertname"] == name for notice in notices) for name, noun in _NOUNS.items()}
    title = f"llmortem digest: {', '.join(count(number, noun) for noun, number in numbers.items() if number)}"
    title += f"; {still_open} still open" if still_open else ""
    lines = [Item(f"{'Open: ' * n.is_open}{n.title} {n.blocks[0].items[0].text}") for n in ranked[in_full:]]
    rest = [Block(f"{len(lines)} more. `llmortem incidents` lists all.", lines[:_MOST_LISTED])] if lines else []
    severity = "critical" if any(n.is_open and n.labels["severity"] == "critical" for n in notices) else "warning"
    return Notice(
        [replace(ranked[0].blocks[0], heading=title, items=[]), *(n.blocks[0] for n in ranked[:in_full]), *rest],
        {"alertname": "LlmortemDigest", "sent_at": f"{now:%FT%TZ}", "severity": severity},
        report_link=ranked[0].report_link,
        incident_memos=[memo for notice in notices for memo in notice.incident_memos],
        ledger_values={key: value for notice in notices for key, value in notice.ledger_values.items()},
    )


def can_be_digested(notice: Notice) -> bool:
    return not notice.is_silent and notice.labels["alertname"] in _NOUNS
