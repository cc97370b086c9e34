"""Episodes grouped for reading, with the chart data, evidence and excerpt of each group's worst."""

import re
from collections import defaultdict
from datetime import timedelta

from llmortem.catalog import CAUSES, Run
from llmortem.present.report.model import CauseTotal, Detail, Episode, Evidence, Problem, Reading
from llmortem.present.report.period import Span
from llmortem.present.report.scope import Scope
from llmortem.present.report.slowness import slowness
from llmortem.present.views.causes import chain_so_far
from llmortem.present.views.groups import known_sum

_MOST_DETAILED = 8
_MOST_READINGS = 150
# A mean needs more requests behind it than a peak does.
_MOST_MEANS = 60
_LEAST_MARGIN = timedelta(minutes=2)
_EXCERPT_CHARS = 280


def group_problems(scope: Scope, episodes: list[Episode], causes: list[CauseTotal]) -> list[Problem]:
    """In the order of the causes. Every cause gets its detail before any gets a second."""
    groups: dict[str, dict[str, list[Episode]]] = {total.cause: defaultdict(list) for total in causes}
    for episode in episodes:
        groups[episode.cause][episode.deployment].append(episode)
    ranked = [(place, members) for cause in groups.values() for place, members in enumerate(cause.values())]
    detailed = sorted(range(len(ranked)), key=lambda index: ranked[index][0])[:_MOST_DETAILED]
    return [
        Problem(
            cause=members[0].cause,
            title=CAUSES[members[0].cause].title,
            deployment=members[0].deployment,
            failed_requests=known_sum(member.failed_requests for member in members),
            episodes=members,
            detail=_detail(scope, members[0]) if index in detailed else None,
        )
        for index, (_, members) in enumerate(ranked)
    ]


def _detail(scope: Scope, episode: Episode) -> Detail:
    margin = max(_LEAST_MARGIN, (episode.ended_at - episode.started_at) / 2)
    window = Span(episode.started_at - margin, episode.ended_at + margin).in_whole_buckets()
    step_s, edges = window.step_s(_MOST_READINGS), window._asdict()
    readings = scope.rows("readings", server=episode.servers[0], step_s=step_s, **edges) if episode.is_dated else []
    excerpts = []
    cause = CAUSES[episode.cause]
    # The half of a sound answer that a timeout or a crash leaves would only mislead.
    if scope.settings.store_text != "none" and cause.may_spoil_answers:
        excerpts = scope.rows("excerpt", incident_id=episode.incident_id, **edges)
    is_slow = cause.slows_requests and not cause.takes_server_down and episode.is_dated
    runs = scope.rows("run", server=episode.servers[0], at=episode.started_at)
    return Detail(
        mechanism=cause.mechanism,
        chain=list(chain_so_far(cause, episode.failed_requests)),
        evidence=[Evidence(**row) for row in scope.rows("evidence", incident_id=episode.incident_id)],
        excerpt=_shortened(excerpts[0]["excerpt"]) if excerpts else None,
        will_not_help=cause.will_not_help_for(Run(*runs)),
        step_s=step_s,
        readings=[Reading(**row) for row in readings],
        slowness=slowness(scope, episode, window, window.step_s(_MOST_MEANS)) if is_slow else None,
    )


def _shortened(text: str) -> str:
    text = re.sub(r"\s{12,}", lambda run: f"[{len(run[0])} whitespace characters]", text)
    half = _EXCERPT_CHARS // 2
    return text if len(text) <= _EXCERPT_CHARS else f"{text[:half]} […] {text[-half:]}"
