"""Finding rollouts: starts that replace a deployment's replicas, under the same names or new ones."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import pairwise

import polars as pl

from llmortem.catalog.settings_diff import changed_settings
from llmortem.lake.serving import ServingRun, as_runs, has_failed, serving_runs
from llmortem.lake.tables import ROLLOUT_RUNS

# The longest pause between one new replica being ready and the next one starting.
_PAUSE = timedelta(minutes=15)
# An old replica may stop this long before its replacement's first record.
_HANDOVER = timedelta(minutes=2)
# Without a visible change, a start this long after the last stop is a new day's work and no rollout.
_LONGEST_STOP = timedelta(hours=1)
# The sources of replicas that are still running end within a scrape of each other.
_SCRAPE = timedelta(seconds=60)
_REPLICA_SET = re.compile(r".+-([a-z0-9]{5,10})-[a-z0-9]{5}")


@dataclass
class Rollout:
    old: list[ServingRun]
    new: list[ServingRun]
    """Runs, in the order of their starts."""
    is_first_of_its_kind: bool
    """Whether it brought in a version, settings or a pod template that no running replica had."""

    @property
    def deployment(self) -> str:
        return self.new[0]["deployment"]

    @property
    def id(self) -> str:
        return hashlib.sha256(f"{self.new[0]['server']} {self.started_at:%FT%T}".encode()).hexdigest()[:10]

    @property
    def started_at(self) -> datetime:
        return self.new[0]["started_at"]

    @property
    def disturbed_at(self) -> datetime:
        """When the old replicas last served undisturbed: the first new start, or an old one's stop before it."""
        return min(self.started_at, *(run["down_at"] for run in self.old))

    @property
    def ended_at(self) -> datetime:
        """When the last new replica was first ready. Later starts are the restarts of one that crashed."""
        ready = {run["server"]: run["up_at"] for run in reversed(self.new) if run["up_at"]}
        return max(ready.values(), default=self.started_at)

    @property
    def survivors(self) -> list[ServingRun]:
        """The old replicas that went on serving beside the new ones."""
        last_heard = max(run["down_at"] for run in self.new)
        restarted = {run["server"] for run in self.new}
        return [
            run
            for run in self.old
            if run["server"] not in restarted
            and run["down_at"] > self.ended_at
            and run["down_at"] >= min(self.ended_at + _PAUSE, last_heard - _SCRAPE)
        ]

    def takes_in(self, run: ServingRun) -> bool:
        if _differs(self.new[0], run):
            return False
        earlier = next((other for other in reversed(self.new) if other["server"] == run["server"]), None)
        if earlier:
            is_retry = has_failed(earlier) or earlier["down_at"] - (earlier["up_at"] or earlier["down_at"]) < _SCRAPE
            return bool(is_retry and run["started_at"] - earlier["started_at"] <= _PAUSE)
        is_unfinished = len({other["server"] for other in self.new}) < len(self.old) or any(
            other["down_at"] + _HANDOVER >= run["started_at"] for other in self.old
        )
        return bool(is_unfinished and run["started_at"] - (self.new[-1]["up_at"] or self.started_at) <= _PAUSE)

    def is_real(self) -> bool:
        """Autoscaling, and one replica's restart or recovery from a crash, are no rollouts."""
        if self.is_first_of_its_kind:
            return True
        if self.survivors or all(map(has_failed, self.old)) or self.started_at - self.disturbed_at > _LONGEST_STOP:
            return False
        if _differs(self.old[0], self.new[0]) or {run["server"] for run in self.old} <= {r["server"] for r in self.new}:
            return True
        # Kubernetes gives even a restart a new ReplicaSet. Elsewhere, short lives point to an autoscaler.
        is_long_lived = all(self.started_at - run["started_at"] >= _PAUSE for run in self.old)
        return is_long_lived and not _REPLICA_SET.fullmatch(self.new[0]["server"])

    def repeats(self, earlier: "Rollout | None") -> bool:
        """Whether it is one more turn of a loop of restarts that change nothing, as under a failing probe."""
        if earlier is None or self.started_at - earlier.started_at >= _PAUSE:
            return False
        return not any(_differs(each.old[0], each.new[0]) for each in (earlier, self))


def find_rollouts(runs: pl.DataFrame, sources: pl.DataFrame) -> pl.DataFrame:
    """The `rollout_runs` table, from `server_runs` and `sources`."""
    # A rollout takes two runs.
    if runs.height < 2 and sources["server"].drop_nulls().n_unique() < 2:
        return ROLLOUT_RUNS.frame()
    roles = sources.select("server", "role").drop_nulls().unique("server")
    # Prefill and decode servers are launched differently, and replace only their own kind.
    kinds = serving_runs(runs, sources).join(roles, on="server", how="left", maintain_order="left")
    found = [
        rollout
        for rows in kinds.partition_by("deployment", "role")
        for earlier, rollout in pairwise([None, *_candidates(as_runs(rows))])
        if rollout and rollout.is_real() and not rollout.repeats(earlier)
    ]
    found.sort(key=lambda rollout: (rollout.started_at, rollout.deployment, rollout.id))
    return ROLLOUT_RUNS.frame([row for rollout in found for row in _rows(rollout)])


def _rows(rollout: Rollout) -> list[dict[str, object]]:
    whole = {name: getattr(rollout, name) for name in ("deployment", "started_at", "disturbed_at", "ended_at")}
    whole["rollout_id"], survivors = rollout.id, {run["server"] for run in rollout.survivors}
    return [
        whole
        | {"server": run["server"], "run_started_at": run["started_at"]}
        | {"is_new": is_new, "serves_on": run["server"] in survivors}
        for is_new, runs in ((False, rollout.old), (True, rollout.new))
        for run in runs
    ]


def _candidates(runs: list[ServingRun]) -> Iterator[Rollout]:
    latest: dict[str, ServingRun] = {}
    recent: list[Rollout] = []
    for run in runs:
        if joined := next((rollout for rollout in reversed(recent) if rollout.takes_in(run)), None):
            joined.new.append(run)
        elif peers := _peers(run, latest):
            different = [peer for peer in peers if _differs(peer, run)]
            # Old and new pods can start in turn, as when the autoscaler acts during a rollout. So a few stay open.
            yield from recent[:-2]
            recent = [*recent[-2:], Rollout(different or peers, [run], len(different) == len(peers))]
        latest[run["server"]] = run
        _forget_long_gone(latest, run["started_at"])
    yield from recent


def _forget_long_gone(latest: dict[str, ServingRun], now: datetime) -> None:
    """Keeps the search for peers short in a fleet that has had thousands of pods."""
    last_stop = max((run["down_at"] for run in latest.values() if run["down_at"] < now), default=now)
    for server in [server for server, run in latest.items() if run["down_at"] < last_stop - _LONGEST_STOP]:
        del latest[server]


def _peers(run: ServingRun, latest: dict[str, ServingRun]) -> list[ServingRun]:
    """The replicas that were in place when a run started, or else the last that had been."""
    settled = [other for other in latest.values() if (other["up_at"] or other["down_at"]) < run["started_at"]]
    if not settled:
        return []
    edge = min(run["started_at"], max(other["down_at"] for other in settled)) - _HANDOVER
    peers = [other for other in settled if other["down_at"] >= edge]
    # A stopped run that a later one has already replaced is history.
    newest = max(peers, key=lambda peer: peer["started_at"])
    return [peer for peer in peers if peer["down_at"] > newest["started_at"] or peer is newest]


def _differs(one: ServingRun, other: ServingRun) -> bool:
    first, second = (_REPLICA_SET.fullmatch(run["server"]) for run in (one, other))
    if first and second and one["is_first"] and other["is_first"]:
        # Pods of one template are launched alike, whatever their arguments say of their own address or rank.
        return first[1] != second[1] or any(change.name == "version" for change in changed_settings(one, other))
    return bool(changed_settings(one, other))
