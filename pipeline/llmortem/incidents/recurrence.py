"""Joins the episodes of one fault: one that keeps coming back, or one error in many wordings.

Each test looks only at episodes within a day of each other, so old incidents do not depend on new data.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from llmortem.catalog import CAUSES
from llmortem.incidents.spans import DAY, HOUR

# A fault that comes with certain requests is still there between them, as long as the server runs on.
LONGEST_PAUSE = DAY
# Two crashes or outages may be two faults. A third within hours is a pattern.
_OUTAGE_PAUSE, _FEWEST_OUTAGES = 6 * HOUR, 3
# With more wordings than this in a day, only those that make up a third of the errors stay apart.
_MOST_WORDINGS = 3
_FEWEST_WORDS = 5


class Episode(NamedTuple):
    number: int
    place: str
    cause: str
    template: str
    start: int
    end: int
    run: int | None
    records: float
    is_outage: bool
    """Whether the server was down or out of reach."""
    is_window: bool
    """Whether gauges or latency show it. Their detectors decide what is one episode."""
    error: str | None
    """For a crash, the rule that named it and the function that raised."""


def first_episodes(episodes: list[Episode]) -> dict[int, Episode]:
    """For each episode's number, the earliest episode of its incident. They must come in order of time."""
    rank = {episode.number: place for place, episode in enumerate(episodes)}
    parents = list(range(len(episodes)))

    def root(place: int) -> int:
        while parents[place] != place:
            parents[place] = parents[parents[place]]
            place = parents[place]
        return place

    of_cause: dict[tuple[str, str], list[Episode]] = defaultdict(list)
    for episode in episodes:
        if not episode.is_window and not CAUSES[episode.cause].slows_requests:
            of_cause[episode.place, episode.cause].append(episode)
    for alike in of_cause.values():
        for pair in (*_recurring(alike), *_one_word_apart(alike), *_rarely_worded(alike)):
            earlier, later = sorted(root(rank[episode.number]) for episode in pair)
            parents[later] = earlier
    return {episode.number: episodes[root(place)] for place, episode in enumerate(episodes)}


def _recurring(episodes: list[Episode]) -> Iterator[tuple[Episode, Episode]]:
    series: dict[tuple[str, str | None, bool], list[Episode]] = defaultdict(list)
    for episode in episodes:
        series[episode.template, episode.error, episode.is_outage].append(episode)
    for (_, _, is_outage), same in series.items():
        if not is_outage:
            yield from ((a, b) for a, b in pairwise(same) if a.run == b.run and b.start - a.end <= LONGEST_PAUSE)
            continue
        for first in range(len(same) - _FEWEST_OUTAGES + 1):
            pairs = list(pairwise(same[first : first + _FEWEST_OUTAGES]))
            if all(b.start - a.end <= _OUTAGE_PAUSE for a, b in pairs):
                yield from pairs


def _one_word_apart(episodes: list[Episode]) -> Iterator[tuple[Episode, Episode]]:
    """Messages that differ in one word, such as a name. The first word is the type of the exception."""
    latest: dict[tuple[str, ...], Episode] = {}
    for episode in episodes:
        words = episode.template.split()
        for n in range(1, len(words) if len(words) >= _FEWEST_WORDS and not episode.is_outage else 0):
            form = (*words[:n], "", *words[n + 1 :])
            other = latest.get(form)
            if other and other.template != episode.template and episode.start - other.end <= LONGEST_PAUSE:
                yield other, episode
            latest[form] = episode


def _rarely_worded(episodes: list[Episode]) -> Iterator[tuple[Episode, Episode]]:
    days: dict[int, list[Episode]] = defaultdict(list)
    for episode in episodes:
        if episode.template and not episode.is_outage:
            days[episode.start // DAY].append(episode)
    for of_day in days.values():
        records: dict[str, float] = defaultdict(float)
        for episode in of_day:
            records[episode.template] += episode.records
        if len(records) > _MOST_WORDINGS:
            common = sum(records.values()) / _MOST_WORDINGS
            yield from pairwise(episode for episode in of_day if records[episode.template] < common)
