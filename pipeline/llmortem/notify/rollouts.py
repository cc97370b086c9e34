"""The notice with a rollout's verdict."""

from collections.abc import Iterator
from datetime import UTC, timedelta
from functools import partial

from llmortem.lake.announcements import Ledger
from llmortem.lake.tables import ROLLOUTS
from llmortem.notify.incidents import is_wanted_deployment
from llmortem.notify.notice import Notice
from llmortem.notify.situation import Situation
from llmortem.present.views.document import Block, Item, stretch
from llmortem.present.views.rows import Row
from llmortem.settings import Notify

_HARMFUL = ("worse", "mixed")
_VERDICTS = {
    "better": "made things better",
    "worse": "made things worse",
    "mixed": "made some things better and some worse",
    "no_change": "changed nothing measurable",
    "inconclusive": "cannot be judged",
}
# A verdict is taken from a day of data at most. If it has not settled by then, the data has stopped.
_LONGEST_WAIT = timedelta(hours=26)
_REPORTED_ON_EACH_SIDE = timedelta(hours=1)


def rollout_notices(situation: Situation, entry: Notify, ledger: Ledger) -> Iterator[Notice]:
    """Harm is told at once, while it can still be rolled back. Any other verdict waits until it has settled."""
    for rollout in situation.lake.read(ROLLOUTS).sort("started_at", descending=True).iter_rows(named=True):
        key, verdict = f"rollout:{rollout['rollout_id']}", rollout["verdict"]
        told = ledger.get(key)
        is_final = rollout["is_settled"] or situation.now - rollout["ended_at"] > _LONGEST_WAIT
        is_due = told != verdict and (is_final or (verdict in _HARMFUL and told is None))
        if is_due and is_wanted_deployment(rollout["deployment"], entry):
            since, until = rollout["started_at"] - _REPORTED_ON_EACH_SIDE, rollout["ended_at"] + _REPORTED_ON_EACH_SIDE
            yield Notice(
                [_describe(rollout, situation.settings.report_timezone, is_correction=told is not None)],
                {
                    "alertname": "LlmortemRollout",
                    "rollout": rollout["rollout_id"],
                    "deployment": rollout["deployment"],
                    "verdict": verdict,
                    "severity": "warning" if verdict in _HARMFUL else "info",
                },
                report_link=partial(situation.link_to_period, entry, since, until),
                harm_rank=verdict not in _HARMFUL,
                ledger_values={key: verdict},
            )


def _describe(rollout: Row, zone: str, *, is_correction: bool) -> Block:
    opening = "With more data: the" if is_correction else "The"
    so_far = "" if rollout["is_settled"] else ", on the data so far"
    return Block(
        f"{opening} rollout of {rollout['deployment']} {_VERDICTS[rollout['verdict']]}{so_far}.",
        [
            Item(stretch(rollout["started_at"], rollout["ended_at"], zone), "When"),
            Item(rollout["changes"] or "No difference in version or settings is visible.", "Change"),
            Item(rollout["summary"], "Why"),
            Item(f"llmortem compare --at {rollout['started_at'].astimezone(UTC):%FT%TZ}", "More"),
        ],
        "bad" if rollout["verdict"] in _HARMFUL else "plain",
    )
