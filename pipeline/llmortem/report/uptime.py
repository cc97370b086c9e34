"""Stops, downtime and configuration changes, from the list of server runs."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any

from llmortem.report.model import Change, Stop
from llmortem.report.period import Span
from llmortem.report.scope import Row, Scope

# A server that was shut down in good order and stayed off for longer than this was not meant to be serving.
_LONGEST_RESTART = timedelta(hours=1)
_ROLLOUT = timedelta(hours=6)


@dataclass(frozen=True)
class _Break:
    stop: Stop
    down: list[Span]


class Uptime:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._runs: dict[str, list[Row]] = defaultdict(list)
        for run in scope.rows("runs"):
            self._runs[run["deployment"]].append(run)
        self._breaks = [found for runs in self._runs.values() for found in self._find_breaks(runs)]

    def stops(self, span: Span) -> list[Stop]:
        """The stops that began in the span or kept a server down during it, with their downtime inside it."""
        stops = (replace(b.stop, downtime_s=sum(piece.within(span).seconds for piece in b.down)) for b in self._breaks)
        kept = (stop for stop in stops if stop.downtime_s or span.since <= stop.stopped_at < span.until)
        return sorted(kept, key=lambda stop: (stop.stopped_at, stop.server))

    def outages(self, span: Span) -> dict[str, list[Span]]:
        """For each deployment, when a server was down and no other replica was up."""
        outages: dict[str, list[Span]] = defaultdict(list)
        for found in self._breaks:
            if pieces := [piece.within(span) for piece in found.down if piece.within(span).seconds]:
                deployment = found.stop.deployment
                up = [Span(run["up_at"], run["down_at"]) for run in self._runs[deployment] if run["up_at"]]
                for piece in pieces:
                    outages[deployment] += piece.without(up + outages[deployment])
        return outages

    def changes(self, span: Span) -> list[Change]:
        """Settings that differ from the run before. One change that rolls over several replicas is listed once."""
        changes: list[Change] = []
        for deployment, runs in self._runs.items():
            latest: dict[tuple[str, str | None, str | None], Change] = {}
            for run, key in _differences(runs):
                if not span.since <= run["started_at"] < span.until:
                    continue
                if key not in latest or run["started_at"] - latest[key].changed_at > _ROLLOUT:
                    latest[key] = Change(deployment, [], run["started_at"], *key)
                    changes.append(latest[key])
                if run["server"] not in latest[key].servers:
                    latest[key].servers.append(run["server"])
        return sorted(changes, key=lambda change: (change.changed_at, change.setting))

    def _find_breaks(self, runs: list[Row]) -> Iterator[_Break]:
        for index, run in enumerate(runs):
            if run["end_reason"] is None:
                continue
            server, stopped_at = run["server"], run["down_at"]
            restarts = [later for later in runs[index + 1 :] if later["server"] == server]
            # A replaced pod comes back under a new name.
            successors = restarts or [r for r in runs[index + 1 :] if r["is_first"] and r["started_at"] >= stopped_at]
            back_at = next((later["up_at"] for later in successors if later["up_at"]), None)
            down = _downtime(run, successors[0] if successors else None)
            excluded = [span for span, _ in self._scope.excluded_spans(server, run["deployment"])]
            pieces = down.without(excluded)
            if pieces or not any(span.since <= stopped_at < span.until for span in excluded):
                yield _Break(Stop(server, run["deployment"], run["end_reason"], stopped_at, back_at, 0), pieces)


def _downtime(run: Row, successor: Row | None) -> Span:
    """From a run's end until the next one serves or, if that never does, until its own downtime takes over."""
    has_failed = run["end_reason"] in ("crash", "startup_failure")
    since: datetime = run["started_at"] if run["is_first"] and not run["up_at"] else run["down_at"]
    if successor is None:
        return Span(since, max(run["down_at"], run["last_heard_at"]) if has_failed else since)
    is_off = run["end_reason"] == "unknown" or successor["started_at"] - since > _LONGEST_RESTART
    if is_off and not has_failed:
        since = successor["started_at"]
    if successor["up_at"]:
        return Span(since, successor["up_at"])
    return Span(since, successor["started_at"] if successor["is_first"] else successor["down_at"])


def _differences(runs: list[Row]) -> Iterator[tuple[Row, tuple[str, str | None, str | None]]]:
    """A run is compared with its server's run before, and a new server with the deployment's."""
    last: dict[str | None, Row] = {}
    for run in runs:
        if not (run["args"] or run["version"]):
            continue
        if before := last.get(run["server"]) or last.get(None):
            is_replacement = (
                before["down_at"] <= run["started_at"] or before["started_at"] < run["started_at"] - _ROLLOUT
            )
            if before["server"] == run["server"] or is_replacement:
                yield from ((run, difference) for difference in _compare(before, run))
        last[run["server"]] = last[None] = run


def _compare(before: Row, after: Row) -> Iterator[tuple[str, str | None, str | None]]:
    for name in ("version", "model"):
        if before[name] and after[name] and before[name] != after[name]:
            yield name, before[name], after[name]
    old, new = json.loads(before["args"] or "{}"), json.loads(after["args"] or "{}")
    # A run that died while starting has logged only some of its settings.
    names = old.keys() | new.keys() if old and new and before["up_at"] and after["up_at"] else old.keys() & new.keys()
    for name in sorted(names - {"version", "model", "model_tag"}):
        if old.get(name) != new.get(name):
            yield name, _shown(old.get(name)), _shown(new.get(name))


def _shown(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value)
