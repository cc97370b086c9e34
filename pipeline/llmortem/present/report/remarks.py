"""Changes in the work that hurt nobody, or no more than a deployment's traffic often does."""

from collections import defaultdict
from datetime import UTC, datetime

from llmortem.detect.slowdowns.found import Slowdown
from llmortem.incidents.slowdown_words import cause_sentence
from llmortem.present.report.model import Remark
from llmortem.present.report.scope import Scope

_TITLES = {"traffic_surge": "More traffic", "longer_prompts": "Longer prompts", "longer_answers": "Longer answers"}


def remarks(scope: Scope) -> list[Remark]:
    """One for each deployment and kind of change."""
    since, until = (edge.timestamp() for edge in scope.period.span)
    slowdowns = [one for one in scope.slowdowns if one.end > since and one.start < until]
    incidents = [one for one in slowdowns if not one.is_remark]
    alike: dict[tuple[str, str], list[Slowdown]] = defaultdict(list)
    for one in slowdowns:
        overlaps = (o.deployment == one.deployment and o.start < one.end and o.end > one.start for o in incidents)
        if one.cause in _TITLES and not any(overlaps):
            alike[one.deployment, _TITLES[one.cause]].append(one)
    found = []
    for (deployment, title), changes in sorted(alike.items()):
        longest = max(changes, key=lambda one: one.end - one.start)
        times = (datetime.fromtimestamp(at, UTC) for at in (longest.start, longest.end))
        found.append(Remark(deployment, title, len(changes), cause_sentence(longest), *times))
    return found
