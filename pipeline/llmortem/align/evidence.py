"""Whether two streams are from one server. They are apart until something shows that they are the same.

One server shown as two is a blemish, but two shown as one lose a crash. So any contradiction outweighs all evidence.
"""

import re
from collections.abc import Iterable
from enum import IntEnum
from functools import lru_cache

import numpy as np
import polars as pl

from llmortem.align.curves import HOUR_US, MINUTE_US
from llmortem.align.names import are_named_apart, deployment_of, is_address, name_words
from llmortem.align.streams import Stream
from llmortem.lake.staged import LOGS
from llmortem.lake.store import Lake
from llmortem.text.names import is_same_model
from llmortem.text.origins import PREFIX

# The share of minutes, and of records, on which two exports of one source agree. Each loses some at its edges.
_SAME_SHARE = 0.8
# Replicas under one steady or stepped load log the same few messages. This many different ones are no coincidence.
_CONCLUSIVE_MESSAGES = 16
# The processes of one server die within this time of each other.
_SAME_DEATH_US = 2 * MINUTE_US
# Prometheus repeats a series' last sample for this long after its labels change.
_STALE_US = 5 * MINUTE_US
# One server is often scraped twice: by a pair of Prometheus servers, through two Services, or through its sidecar.
_SCRAPE_MARKS = {"job", "service", "replica_label", "container", "instance"}
# Two scrapes of one server, at different instants, differ by less than this share of its load.
_SCRAPE_NOISE = 0.25
_NAMES_A_METRIC = re.compile(r"(?i)run|wait|pend|queue|req")


class Link(IntEnum):
    """How strongly a log is tied to another."""

    NONE = 0
    NEIGHBOUR = 1
    """It has the other's pod name, or lies beside it under a name that says nothing else."""
    NAMESAKE = 2
    """It has both the other's name and its folder."""
    SAME_RECORDS = 3


def have_a_model_in_common(one: Iterable[str], other: Iterable[str]) -> bool:
    others = set(other)
    return any(is_same_model(model, theirs) for model in set(one) for theirs in others)


class LogEvidence:
    """Compares logs. Their records are read only once their curves agree."""

    def __init__(self, lake: Lake) -> None:
        self._lake = lake
        self._shared_messages = lru_cache(maxsize=1024)(self._count_shared_messages)

    def contradicts(self, log: Stream, other: Stream) -> bool:
        if log.who.contradicts(other.who) or _misses_events(log, other) or _misses_events(other, log):
            return True
        if _dies_twice(log, other) or _dies_twice(other, log):
            return True
        both_serve = (log.has_load and other.has_load) or (log.launch.starts and other.launch.starts)
        are_at_once = log.overlaps(other, by_us=1) if log.shares_log_with(other) else both_serve and log.overlaps(other)
        return bool(are_at_once and not self._shared_messages(log, other))

    def link(self, log: Stream, other: Stream) -> Link:
        """`log` begins no earlier than `other`, unless it is only a fragment."""
        is_beside = log.home == other.home or log.is_fragment
        has_same_name = bool(log.who.name) and log.who.name == other.who.name
        has_other_prefix = PREFIX in log.who.differing_marks(other.who)
        if log.root == other.root and not has_other_prefix:
            shared = self._shared_messages(log, other)
            is_plausible = has_same_name or (log.home == other.home and not are_named_apart(log.stem, other.stem))
            if shared >= (1 if is_plausible else _CONCLUSIVE_MESSAGES):
                return Link.SAME_RECORDS
        if not has_same_name and log.stem != other.stem and deployment_of(log.stem) and deployment_of(other.stem):
            # Pods of one deployment follow each other under new names, and each is a server of its own.
            return Link.NONE
        if has_other_prefix:
            follows = log.path == other.path and (_restarts(log, other) or _carries_on(log, other))
            return Link.NEIGHBOUR if follows else Link.NONE
        if has_same_name:
            return Link.NAMESAKE if log.home == other.home else Link.NEIGHBOUR
        if not is_beside:
            return Link.NONE
        if log.who.name == other.stem or other.who.name == log.stem or (log.is_fragment and log.path == other.path):
            return Link.NAMESAKE
        if any(stream.is_named_inside for stream in (log, other)) and not (log.is_fragment or other.is_fragment):
            return Link.NONE
        if not are_named_apart(log.stem, other.stem):
            return Link.NAMESAKE if name_words(log.stem) & name_words(other.stem) else Link.NEIGHBOUR
        is_continued = _restarts(log, other) or _carries_on(log, other)
        return Link.NEIGHBOUR if is_continued or set(log.launch.deaths) & set(other.launch.deaths) else Link.NONE

    def _count_shared_messages(self, one: Stream, other: Stream) -> int:
        """How many different messages two overlapping exports of one log share; 0 if they are no such thing."""
        if not (one.span and other.span and one.overlaps(other)) or _have_other_pids(one, other):
            return 0
        if one.is_settled and other.is_settled:
            return _CONCLUSIVE_MESSAGES * (one.was_server == other.was_server)
        if not _have_same_curves(one, other):
            return 0
        first, last = max(one.span[0], other.span[0]), min(one.span[1], other.span[1])
        mine, theirs = (self._records(stream, first, last) for stream in (one, other))
        if mine.is_empty() or theirs.is_empty():
            # The records were pruned, so the answer that they once gave stands.
            return _CONCLUSIVE_MESSAGES * (one.was_server is not None and one.was_server == other.was_server)
        shared = mine.join(theirs, on=mine.columns, how="semi", nulls_equal=True)
        return shared["message"].n_unique() if shared.height >= _SAME_SHARE * min(mine.height, theirs.height) else 0

    def _records(self, stream: Stream, first: int, last: int) -> pl.DataFrame:
        """Those of the first and the last hour of this time."""
        hour, at = pl.col("hour") + pl.col("year_shift"), pl.col("written_at").cast(pl.Int64) + pl.col("year_shift")
        is_edge = (hour <= first + HOUR_US) | (hour >= last - 2 * HOUR_US)
        segments = stream.segments.filter(pl.col("kind") == "logs", hour.is_between(first - HOUR_US, last), is_edge)
        return (
            self._lake.scan_staged(LOGS, *segments["file"].unique())
            .join(segments.select("segment", "year_shift").lazy(), on="segment")
            .filter(at.is_between(first, last))
            .select("process", "message", second=at // 1_000_000)
            .collect()
        )


def _have_other_pids(one: Stream, other: Stream) -> bool:
    return bool(one.pids and other.pids and not one.pids & other.pids)


def _have_same_curves(one: Stream, other: Stream) -> bool:
    """Overlapping exports agree minute by minute, except where one of them begins or ends."""
    pairs = [one.load.shared_values(other.load), one.traffic.shared_values(other.traffic)]
    inner = [(a[1:-1], b[1:-1]) if len(a) > 2 else (a, b) for a, b in pairs if len(a)]
    # Idle servers agree too.
    is_telling = any(a.any() for a, _ in inner) or one.span == other.span or one.who.name == other.who.name != ""
    return is_telling and all(np.isclose(a, b).mean() >= _SAME_SHARE for a, b in inner)


def _misses_events(log: Stream, other: Stream) -> bool:
    """Whether `log` goes on through a start or a death that only the other shows."""
    if not log.span:
        return False
    first, last = log.span[0] + MINUTE_US, log.span[1] - MINUTE_US
    own = [*log.launch.starts, *log.launch.deaths]
    events = other.launch.starts[:1] * bool(log.launch.starts) + other.launch.deaths[:1] * log.has_load
    return any(first < at < last and all(abs(at - seen) > _SAME_DEATH_US for seen in own) for at in events)


def _dies_twice(log: Stream, other: Stream) -> bool:
    """Whether `log` shows a death after the other's last, with no start or work in between."""
    if not (log.launch.deaths and other.launch.deaths):
        return False
    earlier, later = other.launch.deaths[-1], log.launch.deaths[0]
    came_back = not log.is_fragment or any(start >= earlier for start in other.launch.starts)
    is_other_death = later - earlier > _SAME_DEATH_US or (later >= earlier and _have_other_engines(log, other))
    return is_other_death and not came_back


def _have_other_engines(one: Stream, other: Stream) -> bool:
    mine, theirs = one.launch.dead_engines, other.launch.dead_engines
    return bool(mine and theirs and not mine & theirs)


def _restarts(log: Stream, other: Stream) -> bool:
    """Whether `log` starts the other's model again, on its port, after the other has ended."""
    if not (log.launch.starts and other.span) or log.overlaps(other):
        return False
    ports = {log.launch.port, other.launch.port} - {None}
    is_numbered = name_words(log.stem) == name_words(other.stem)
    return len(ports) < 2 and (is_numbered or have_a_model_in_common(log.models, other.models))


def _carries_on(log: Stream, other: Stream) -> bool:
    """Whether `log` goes on serving just where the other stops, as the parts of a split file do."""
    if not (log.span and other.span) or log.launch.starts or other.launch.deaths or _have_other_pids(log, other):
        return False
    return not log.is_fragment and 0 <= log.span[0] - other.span[1] <= MINUTE_US


def ran_at_once(one: Stream, other: Stream) -> bool:
    """For metrics, whose exports overlap a little when a label changes."""
    if one.span is None or other.span is None:
        return one.path == other.path
    shared = min(one.span[1], other.span[1]) - max(one.span[0], other.span[0])
    return shared >= min(_STALE_US + MINUTE_US, *((span[1] - span[0]) / 2 for span in (one.span, other.span)))


def are_scraped_apart(one: Stream, other: Stream) -> bool:
    """Whether two streams of an engine's metrics cannot be from one server."""
    if one.models and other.models and not have_a_model_in_common(one.models, other.models):
        return ran_at_once(one, other) or one.who.name != other.who.name
    mine, theirs = one.who, other.who
    if is_address(mine.name) or is_address(theirs.name):
        # A pod's address changes, and one export may give the pod's name where another gives only the address.
        if mine.name and theirs.name and (one.address or mine.name) != (other.address or theirs.name):
            return ran_at_once(one, other)
        mine, theirs = mine._replace(name=""), theirs._replace(name="")
    if mine.contradicts(theirs):
        return True
    if not ran_at_once(one, other) or (one.is_settled and other.is_settled and one.was_server == other.was_server):
        return False
    marks = mine.differing_marks(theirs)
    hosts = {address.rpartition(":")[0] for address in (one.address, other.address) if address}
    if marks - _SCRAPE_MARKS or (marks and (len(hosts) > 1 or not one.who.name or hosts & {"localhost", "127.0.0.1"})):
        return True
    if not (one.has_load and other.has_load):
        return False
    if marks:
        a, b = one.load.shared_values(other.load)
        return bool(np.abs(a - b).sum() > _SCRAPE_NOISE * (np.maximum(a, b) + 1).sum())
    if one.home == other.home:
        # An export for each metric has only a part of the load, so its curve is not that of the next.
        are_parts = any(not s.is_scraped and _NAMES_A_METRIC.search(s.stem) for s in (one, other))
        are_alike = one.is_scraped == other.is_scraped and not (one.who.name or other.who.name)
        return are_alike and not are_parts and not _have_same_curves(one, other)
    return not (mine.namespace and theirs.namespace) and not _have_same_curves(one, other)
