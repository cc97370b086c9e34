"""Joins the episodes of one fault: one that keeps coming back, or one error in many wordings.

Each test looks only at episodes within a day of each other, so old incidents do not depend on new data.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from llmortem.catalog import CAUSES
from llmortem.detect.slowdowns.causes import LOAD_CAUSES
from llmortem.incidents.spans import DAY, HOUR

LONGEST_PAUSE = DAY
# Two episodes may be two faults, and a third within a day is a pattern. A caller's mistake is there until it is fixed.
_FEWEST_EPISODES, _FEWEST_BY_CALLERS = 3, 2
# With more wordings than this in a day, only those that make up a third of the errors stay apart.
_MOST_WORDINGS = 3
_FEWEST_WORDS = 5
# A series of bursts ends after a pause, and within a working day, so that the next day's is news again.
_BURST_PAUSE, _LONGEST_SERIES = 3 * HOUR, 10 * HOUR


class Episode(NamedTuple):
    number: int
    place: str
    deployment: str | None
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
    pairs = list(_slow_again(episodes))
    for alike in of_cause.values():
        pairs += [*_recurring(alike), *_one_word_apart(alike), *_rarely_worded(alike)]
    for pair in pairs:
        earlier, later = sorted(root(rank[episode.number]) for episode in pair)
        parents[later] = earlier
    return {episode.number: episodes[root(place)] for place, episode in enumerate(episodes)}


def _slow_again(episodes: list[Episode]) -> Iterator[tuple[Episode, Episode]]:
    """Bursts that keep coming are one problem with a count, and so are answers that keep running away."""
    series: dict[tuple[str | None, str], list[Episode]] = {}
    for episode in episodes:
        is_load = episode.cause in LOAD_CAUSES
        if not episode.is_window or not (is_load or CAUSES[episode.cause].shows_in_answers):
            continue
        earlier = series.setdefault((episode.deployment, episode.cause), [])
        has_paused = earlier and episode.start - max(other.end for other in earlier) > _BURST_PAUSE
        if has_paused or (earlier and is_load and episode.end - earlier[0].start > _LONGEST_SERIES):
            earlier.clear()
        yield from [(other, episode) for other in earlier if other.place == episode.place][-1:]
        earlier.append(episode)


def _recurring(episodes: list[Episode]) -> Iterator[tuple[Episode, Episode]]:
    """A restart may have changed things, so it ends a series, unless the fault is what keeps restarting the server."""
    fewest = _FEWEST_BY_CALLERS if CAUSES[episodes[0].cause].is_callers_fault else _FEWEST_EPISODES
    series: dict[tuple[str, str | None, int | None], list[Episode]] = defaultdict(list)
    for episode in episodes:
        series[episode.template, episode.error, None if episode.is_outage else episode.run].append(episode)
    for same in series.values():
        for first in range(len(same) - fewest + 1):
            if same[first + fewest - 1].start - same[first].end <= LONGEST_PAUSE:
                yield from pairwise(same[first : first + fewest])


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
