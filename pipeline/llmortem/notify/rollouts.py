"""The notice with a rollout's verdict."""

from collections.abc import Iterator
from datetime import UTC, timedelta
from functools import partial

from llmortem.incidents.fixes import Fix
from llmortem.lake.announcements import Ledger
from llmortem.lake.tables import ROLLOUTS
from llmortem.notify.incidents import is_wanted_deployment
from llmortem.notify.notice import Notice
from llmortem.notify.situation import Situation
from llmortem.present.views.document import Block, Item, stretch
from llmortem.present.views.life import fix_in_words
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
_FIXES = {
    "held": "has stopped {}",
    "too_early": "may have stopped {} (too early to tell)",
    "came_back": "did not stop {}",
}
_MOST_FIXES = 3
# A verdict is taken from a day of data at most. If it has not settled by then, the data has stopped.
_LONGEST_WAIT = timedelta(hours=26)
_REPORTED_ON_EACH_SIDE = timedelta(hours=1)


def rollout_notices(situation: Situation, entry: Notify, ledger: Ledger) -> Iterator[Notice]:
    """Harm is told at once, while it can still be rolled back. Any other verdict waits until it has settled."""
    for rollout in situation.lake.read(ROLLOUTS).sort("started_at", descending=True).iter_rows(named=True):
        key, verdict = f"rollout:{rollout['rollout_id']}", rollout["verdict"]
        fixes = [fix for fix in situation.lives.fixes if fix.rollout_id == rollout["rollout_id"]]
        # That a fault came back is told with its new incident.
        held = {
            f"fix:{fix.incident_id}": fix
            for fix in fixes
            if fix.outcome == "held" and not ledger.get(f"fix:{fix.incident_id}")
        }
        told = ledger.get(key)
        is_final = rollout["is_settled"] or situation.now - rollout["ended_at"] > _LONGEST_WAIT
        is_due = told != verdict and (is_final or (verdict in _HARMFUL and told is None))
        if (is_due or held) and is_wanted_deployment(rollout["deployment"], entry):
            since, until = rollout["started_at"] - _REPORTED_ON_EACH_SIDE, rollout["ended_at"] + _REPORTED_ON_EACH_SIDE
            yield Notice(
                [_describe(rollout, fixes, situation.settings.report_timezone, is_correction=told is not None)],
                {
                    "alertname": "LlmortemRollout",
                    "rollout": rollout["rollout_id"],
                    "deployment": rollout["deployment"],
                    "verdict": verdict,
                    "severity": "warning" if verdict in _HARMFUL else "info",
                },
                report_link=partial(situation.link_to_period, entry, since, until),
                harm_rank=verdict not in _HARMFUL,
                ledger_values={key: verdict} | dict.fromkeys(held, True),
            )


def _describe(rollout: Row, fixes: list[Fix], zone: str, *, is_correction: bool) -> Block:
    opening = "With more data: the" if is_correction else "The"
    so_far = "" if rollout["is_settled"] else ", on the data so far"
    effects = [_FIXES[fix.outcome].format(fix.cause) for fix in fixes[:_MOST_FIXES]]
    if not effects or rollout["verdict"] in ("better", *_HARMFUL):
        effects.append(_VERDICTS[rollout["verdict"]] + so_far)
    return Block(
        f"{opening} rollout of {rollout['deployment']} {', and '.join(effects)}.",
        [
            Item(stretch(rollout["started_at"], rollout["ended_at"], zone), "When"),
            Item(rollout["changes"] or "No difference in version or settings is visible.", "Change"),
            *(Item(fix_in_words(fix, zone), "Fixed?") for fix in fixes[:_MOST_FIXES]),
            Item(rollout["summary"], "Why"),
            Item(f"llmortem compare --at {rollout['started_at'].astimezone(UTC):%FT%TZ}", "More"),
        ],
        "bad" if rollout["verdict"] in _HARMFUL else "plain",
    )
