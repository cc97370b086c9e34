"""What the arguments of `llmortem compare` stand for: a moment, periods, servers or folders."""

import glob
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from zoneinfo import ZoneInfo

from llmortem.cli.compare_folders import compare_folders
from llmortem.cli.compare_lakes import AFTER_LAST, open_history, whole_side
from llmortem.compare.before_after import WINDOWS, RolloutHistory
from llmortem.compare.comparison import compare
from llmortem.compare.result import Comparison
from llmortem.compare.sides import Side
from llmortem.errors import LlmortemError
from llmortem.lake.store import Lake
from llmortem.present.views.document import stretch
from llmortem.settings import Settings
from llmortem.times.typed import Span, is_time, moment_in, period_in


def covered_time(history: RolloutHistory, zone: str) -> str:
    firsts, lasts = zip(*history.spans.values(), strict=True)
    return f"The lake covers {stretch(min(firsts), max(lasts), zone)}."


@dataclass
class SidesAsked:
    lake: Lake
    settings: Settings
    tolerance: float
    only: str | None
    """A server or deployment."""
    window: timedelta | None

    @cached_property
    def history(self) -> RolloutHistory:
        return open_history(self.lake)

    @property
    def _windows(self) -> tuple[timedelta, ...]:
        return (self.window,) if self.window else WINDOWS

    @property
    def _zone(self) -> ZoneInfo:
        return ZoneInfo(self.settings.report_timezone)

    def _deployments(self) -> list[str]:
        return [whole_side(self.history, self.only).deployment] if self.only else list(self.history.spans)

    def _judged(self, before: Side, after: Side, **options: bool) -> Comparison:
        if self.only and (servers := whole_side(self.history, self.only).servers):
            before, after = (replace(side, servers=servers, own_runs=None) for side in (before, after))
        return compare(before, after, tolerance=self.tolerance, **options)

    def _with_data(self, results: list[Comparison], when: str) -> list[Comparison]:
        found = [
            r for r in results if any(s.steps.height or s.crashes or s.is_never_ready for s in (r.before, r.after))
        ]
        if not found:
            raise LlmortemError(f"There is no traffic {when}. {covered_time(self.history, self._zone.key)}")
        return found

    def last_rollouts(self) -> list[Comparison]:
        last = {rollout.deployment: rollout for rollout in self.history.rollouts}
        rollouts = [last[name] for name in self._deployments() if name in last]
        if not rollouts:
            raise LlmortemError(
                "The lake shows no rollout. Give the time of the change with --at, or two things to compare."
            )
        return [self.history.compare_rollout(rollout, self._windows, self._judged) for rollout in rollouts]

    def at(self, text: str) -> list[Comparison]:
        history, results = self.history, []
        moment = moment_in(text, self._zone, history.spans.values())
        for name in self._deployments():
            first, last = history.spans[name]
            if rollout := history.rollout_near(name, moment):
                results.append(history.compare_rollout(rollout, self._windows, self._judged))
            elif first <= moment <= last:
                results.append(history.compare_at(name, moment, self._windows, self._judged))
        return self._with_data(results, f"around {stretch(moment, None, self._zone.key)}")

    def two(self, first: str, second: str, scratch: ExitStack, *, prefers_lake: bool) -> list[Comparison]:
        """A folder and the server that was read from it often have one name. `prefers_lake` decides between them."""
        are_paths = [_is_path(text) for text in (first, second)]
        if all(are_paths) and not (prefers_lake and self._has_servers(first, second)):
            return compare_folders(first, second, self.settings, self.only, self.tolerance, scratch)
        if any(are_paths) and not self._has_servers(first, second):
            raise LlmortemError(f"There is no file or folder {second if are_paths[0] else first}.")
        return self.in_lake(first, second)

    def in_lake(self, first: str, second: str) -> list[Comparison]:
        """Two periods, servers or deployments."""
        spans = list(self.history.spans.values())
        before, after = (period_in(text, self._zone, spans) for text in (first, second))
        if before and after:
            return self._periods(before, after)
        if before or after or is_time(first) or is_time(second):
            raise LlmortemError(
                f"{second if before else first!r} is not a period. Write it like 2026-12-21T09:00..10:00, or as a date."
            )
        return [self._servers(first, second)]

    def _has_servers(self, *names: str) -> bool:
        if not self.lake.manifest_path.exists():
            return False
        sources = RolloutHistory(self.lake).sources
        return set(names) <= {*sources["server"], *sources["deployment"]}

    def _periods(self, before: Span, after: Span) -> list[Comparison]:
        if max(before[0], after[0]) < min(before[1], after[1]):
            raise LlmortemError("The two periods overlap. Let one end where the other starts, or earlier.")
        sides = [(self.history.side(name, *before), self.history.side(name, *after)) for name in self._deployments()]
        return self._with_data([self._judged(*pair) for pair in sides], "in either period")

    def _servers(self, first: str, second: str) -> Comparison:
        """Those that served side by side are compared over that time. Others each over their own."""
        before, after = (whole_side(self.history, name) for name in (first, second))
        if first == second:
            raise LlmortemError(f"Both sides are {first}. To compare it with its own past, use --at TIME.")
        if before.deployment == after.deployment:
            # A replica against its deployment is that replica against its siblings.
            members = set(self.history.sources.filter(deployment=before.deployment)["server"].drop_nulls())
            before, after = (
                replace(side, servers=side.servers or tuple(members - set(other.servers or ())))
                for side, other in ((before, after), (after, before))
            )
        since, until = max(before.since, after.since), min(before.until, after.until)
        if until - since - AFTER_LAST >= (min(s.until - s.since for s in (before, after)) - AFTER_LAST) / 2:
            before, after = (replace(side, since=since, until=until) for side in (before, after))
        reach = (self.window or WINDOWS[-1]) + AFTER_LAST
        before, after = (replace(side, since=max(side.since, side.until - reach)) for side in (before, after))
        return compare(before, after, per_replica=True, tolerance=self.tolerance)


def _is_path(text: str) -> bool:
    return "://" in text or Path(text).expanduser().exists() or any(glob.iglob(text))  # noqa: PTH207
