"""What the arguments of `llmortem compare` stand for: a moment, periods, servers or folders."""

import glob
import signal
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from zoneinfo import ZoneInfo

import polars as pl

from llmortem.cli.sql_library import suggestion
from llmortem.compare.before_after import WINDOWS, Compare, RolloutHistory
from llmortem.compare.comparison import Comparison
from llmortem.compare.sides import Side
from llmortem.errors import LlmortemError
from llmortem.lake.store import Lake
from llmortem.lake.tables import FILES, SIGNALS
from llmortem.present.views.document import stretch
from llmortem.settings import Settings
from llmortem.text.escaping import one_line
from llmortem.text.words import some
from llmortem.times.typed import Span, is_time, moment_in, period_in

# A source's last record may be the start of a request, which ends later.
_AFTER_LAST = timedelta(minutes=30)


def open_history(lake: Lake) -> RolloutHistory:
    lake.require()
    history = RolloutHistory(lake)
    if not history.spans:
        raise LlmortemError(f"The lake at {lake.root} has no data yet. Add some with `llmortem run PATH`.")
    if not lake.days(SIGNALS):
        raise LlmortemError("This lake was written by an earlier release. Run `llmortem rebuild` once.")
    return history


def covered_time(history: RolloutHistory, zone: str) -> str:
    firsts, lasts = zip(*history.spans.values(), strict=True)
    return f"The lake covers {stretch(min(firsts), max(lasts), zone)}."


@dataclass
class SidesAsked:
    lake: Lake
    settings: Settings
    judge: Compare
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
        return [_whole(self.history, self.only).deployment] if self.only else list(self.history.spans)

    def _judged(self, before: Side, after: Side, **options: bool) -> Comparison:
        if self.only and (servers := _whole(self.history, self.only).servers):
            before, after = (replace(side, servers=servers, own_runs=None) for side in (before, after))
        return self.judge(before, after, **options)

    def _with_data(self, results: list[Comparison], when: str) -> list[Comparison]:
        found = [r for r in results if any(side.steps.height or side.crashes for side in (r.before, r.after))]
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
            return self._folders(first, second, scratch)
        if any(are_paths) and not self._has_servers(first, second):
            raise LlmortemError(f"There is no file or folder {second if are_paths[0] else first}.")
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
        before, after = (_whole(self.history, name) for name in (first, second))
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
        if until - since - _AFTER_LAST >= (min(s.until - s.since for s in (before, after)) - _AFTER_LAST) / 2:
            before, after = (replace(side, since=since, until=until) for side in (before, after))
        reach = (self.window or WINDOWS[-1]) + _AFTER_LAST
        before, after = (replace(side, since=max(side.since, side.until - reach)) for side in (before, after))
        return self.judge(before, after, per_replica=True)

    def _folders(self, first: str, second: str, scratch: ExitStack) -> list[Comparison]:
        """Deployments are paired by name. Where each folder has only one, whatever it is called."""
        # By default this signal would end the process without removing the temporary lakes.
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        old, new = (self._read(path, scratch) for path in (first, second))
        if self.only:
            pairs = [(self.only, self.only)]
        elif len(old.spans) == len(new.spans) == 1:
            pairs = list(zip(old.spans, new.spans, strict=True))
        else:
            pairs = [(name, name) for name in old.spans if name in new.spans]
        if not pairs:
            raise LlmortemError(
                f"{first} has {some(list(old.spans))}, and {second} has {some(list(new.spans))}. "
                "Give two folders that each hold one deployment, or deployments of the same names."
            )
        return [
            self.judge(
                replace(_whole(old, before), name=first, starts_cold=True),
                replace(_whole(new, after), name=second, starts_cold=True),
            )
            for before, after in pairs
        ]

    def _read(self, path: str, scratch: ExitStack) -> RolloutHistory:
        from llmortem.batch import open_batch, require_inputs
        from llmortem.cli.progress import shown_progress

        if "://" not in path and (Path(path) / "tables").is_dir() and Lake(Path(path)).manifest_path.exists():
            return open_history(Lake(Path(path)))
        lake = Lake(Path(scratch.enter_context(tempfile.TemporaryDirectory(prefix="llmortem-"))))
        require_inputs(lake, [path])
        # A cluster's workers could not see the temporary lake.
        with (
            open_batch(lake, self.settings.model_copy(update={"scheduler": None}), [path]) as batch,
            shown_progress(batch, names_stages=False),
        ):
            batch.ingest()
            batch.find_incidents()
        history, troubled = RolloutHistory(lake), lake.read(FILES).filter(pl.col("reason").is_not_null())
        if not history.spans:
            reason = f" {troubled['path'][0]}: {troubled['reason'][0]}" if troubled.height else ""
            raise LlmortemError(f"{path} holds nothing to compare.{reason}")
        for file in troubled.filter(status="refused").iter_rows(named=True):
            print(one_line(f"Refused {file['path']}: {file['reason']}"), file=sys.stderr)
        return history


def _is_path(text: str) -> bool:
    return "://" in text or Path(text).expanduser().exists() or any(glob.iglob(text))  # noqa: PTH207


def _whole(history: RolloutHistory, name: str) -> Side:
    """A server or deployment, over all of its time."""
    is_deployment = name in history.spans
    rows = history.sources.filter(pl.col("deployment" if is_deployment else "server") == name)
    if rows.is_empty():
        names = [*history.spans, *sorted(set(history.sources["server"].drop_nulls()) - set(history.spans))]
        hint = suggestion(name, names) or f" It has {some(names, 8)}."
        raise LlmortemError(f"{name!r} is no server or deployment in the lake, and no file or folder.{hint}")
    deployment, first, last = rows.select(pl.min("deployment"), pl.min("first_at"), pl.max("last_at")).row(0)
    side = history.side(deployment, first.replace(second=0, microsecond=0), last + _AFTER_LAST)
    return replace(side, name=name, servers=None if is_deployment else (name,))
