"""A slow period beside its baseline: how much worse it was, and what moved with it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from llmortem.detect.slowdowns.speed import fit_speed, tokens_per_step
from llmortem.detect.slowdowns.steps import STEP_S, FigureChange, Mask, Steps, change

Basis = Literal["earlier", "days", "siblings", "none"]
"""What a period is compared with: the traffic before it, the same hours of earlier days, other replicas, or nothing."""
Runs = dict[tuple[str, int], dict[str, Any]]
"""Rows of `server_runs`, by server and start in Unix seconds."""
ChangedSettings = Sequence[tuple[str, str | None, str | None]]
"""Each setting's name, old value and new value."""

_HIT_RATE_REQUESTS = 1000
# In a rolling update, the first new replicas may serve for this long before the whole fleet is slow.
_ROLLOUT_S = 1800
_MOST = 0.8


def is_from_new_process(steps: Steps, onset: int) -> Mask:
    return np.asarray(steps.at - steps.uptime_s >= onset - _ROLLOUT_S)


class Prompts(NamedTuple):
    """Mean tokens per request in one period. NaN where unknown."""

    length: float
    hit_ratio: float

    @property
    def cached(self) -> float:
        return self.length * self.hit_ratio

    @property
    def computed(self) -> float:
        return self.length * (1 if math.isnan(self.hit_ratio) else 1 - self.hit_ratio)


@dataclass(frozen=True)
class SlowPeriod:
    basis: Basis
    before: Steps
    during: Steps
    """The busy steps of the servers that were slow."""
    siblings: Steps
    """All steps of the deployment's other servers at that time."""
    siblings_before: Steps
    history: Steps
    """Healthy hours of the last days, which widen the range of load that the speed model has seen."""
    runs: Runs
    changed_settings: Callable[[dict[str, Any], dict[str, Any]], ChangedSettings]

    def change(self, *figures: str) -> FigureChange:
        return change(self.before, self.during, *figures)

    @cached_property
    def latency(self) -> FigureChange:
        """The engine's own, unless clients gave up on a busy engine: vLLM does not time those requests."""
        has_timeouts = self.during.counts("client_latency").sum() > 1.1 * self.during.counts("latency").sum()
        if has_timeouts and self.before.has("client_latency") and self.change("in_flight").ratio > 1.2:
            return self.change("client_latency")
        return self.change("latency", "client_latency", "estimated_latency")

    @cached_property
    def token_time(self) -> FigureChange:
        return self.change("token_time", "estimated_token_time")

    @cached_property
    def rate(self) -> FigureChange:
        """Requests per second and replica."""
        return self.change("request_rate")

    @cached_property
    def output_rate(self) -> FigureChange:
        return self.change("output_rate")

    @cached_property
    def answers(self) -> FigureChange:
        return self.change("answer_length", "estimated_answer_length")

    @cached_property
    def acceptance(self) -> FigureChange:
        return self.change("acceptance", "reported_acceptance")

    @cached_property
    def prompts(self) -> tuple[Prompts, Prompts]:
        """Before and during."""
        hits, length = self.change("hit_ratio"), self.change("prompt_length", "estimated_prompt_length")
        ratios = (hits.before, hits.after) if hits.is_known else self._reported_hit_ratios()
        if length.is_known:
            return Prompts(length.before, ratios[0]), Prompts(length.after, ratios[1])
        computed = self.change("computed_length")
        before, during = (
            Prompts(tokens / max(1 - np.nan_to_num(ratio), 0.01), ratio)
            for tokens, ratio in zip((computed.before, computed.after), ratios, strict=True)
        )
        return before, during

    @property
    def are_hits_estimated(self) -> bool:
        return not self.change("hit_ratio").is_known

    def _reported_hit_ratios(self) -> tuple[float, float]:
        """vLLM logs the hit rate of its last 1,000 requests, of which the slow period may hold only a few."""
        reported = self.change("reported_hit_ratio")
        if not reported.is_known:
            return math.nan, math.nan
        earlier, later = (steps[steps.counts("reported_hit_ratio") > 0] for steps in (self.before, self.during))
        servers = len(later.servers)
        if self.basis != "earlier" or self.is_after_restart:
            return reported.before, later[len(later) // 2 :].mean("reported_hit_ratio")
        first, last = (steps[-servers:].mean("reported_hit_ratio") for steps in (earlier, later))
        requests = self.during.requests() / servers
        has_seen_start = bool((earlier.uptime_s <= STEP_S * 3).any())
        averaged = requests + self.before.requests() / servers if has_seen_start else _HIT_RATE_REQUESTS
        dilution = max(min(averaged, _HIT_RATE_REQUESTS) / requests, 1) if requests else 1
        # The last reading before a slowdown may already have begun to fall.
        usual = first if has_seen_start and averaged < _HIT_RATE_REQUESTS else max(first, reported.before)
        return usual, min(max(first + (last - first) * dilution, 0), 1)

    @cached_property
    def prompt_growth(self) -> float:
        """How many times as many prompt tokens each request had computed. 1 unless that is clear."""
        before, during = self.prompts
        if math.isnan(before.length + during.length):
            per_output = self.change("prompt_per_output")
            return per_output.ratio if per_output.rose(1.2) else 1
        sizes = (self.change(name) for name in ("computed_length", "prompt_length", "estimated_prompt_length"))
        is_clear = any(size.rose(1.1) for size in sizes) or before.hit_ratio - during.hit_ratio >= 0.15
        return max(during.computed / max(before.computed, 1), 1) if is_clear else 1

    @cached_property
    def speculation_loss(self) -> float:
        """How many times as many steps each token took, because fewer drafts were accepted."""
        drafted = self.change("drafted_share")
        if drafted.is_known and drafted.before > 0:
            loss = float(tokens_per_step(drafted.before) / tokens_per_step(drafted.after))
            return loss if drafted.fell(1.1) or self.acceptance.fell(1.2) else 1
        if (per_step := self.change("tokens_per_step")).is_known:
            return 1 / per_step.ratio if per_step.fell(1.1) else 1
        if self.acceptance.fell(1.2):
            # These engines do not say how many tokens they draft per step. Three is usual.
            return (1 + 3 * self.acceptance.before) / (1 + 3 * self.acceptance.after)
        # A log has no line on speculation while nothing is drafted.
        has_stopped = self.before.has("drafted_share") and not self.during.has("drafted_share")
        return float(tokens_per_step(self.before.mean("drafted_share"))) if has_stopped else 1

    @cached_property
    def modelled_slowness(self) -> float:
        """How many times as long the same work took, by the speed model. NaN outside the load that it has seen."""
        figure = self.token_time.figure
        model = fit_speed(figure, self.before, self.history) if self.token_time.is_known else None
        if model is None or not model.covers(self.during):
            return math.nan
        return model.slowness(self.during, figure) / model.slowness(self.before, figure)

    @cached_property
    def phases(self) -> dict[str, float]:
        """The seconds that each part of a request added to its mean latency, as far as the data tells them apart."""

        def added(*figures: str) -> float:
            found = self.change(*figures)
            return found.after - found.before

        if self.latency.figure == "client_latency" and self.before.has("latency"):
            # The engine's phases leave out the requests that timed out.
            return {}
        total, queue = added(self.latency.figure), added("queue", "estimated_queue")
        first_token, prefill, decode = added("ttft"), added("prefill"), added("decode")
        if not math.isnan(prefill + decode + queue):
            parts = {
                "queue": queue,
                "prefill": prefill,
                "decode": decode,
                "front_end": total - queue - prefill - decode,
            }
        elif not math.isnan(first_token + queue):
            parts = {"queue": queue, "prefill": first_token - queue, "decode": total - first_token}
        elif not math.isnan(first_token):
            parts = {"first_token": first_token, "decode": total - first_token}
        else:
            parts = {"queue": queue, "running": total - queue}
        if self.latency.figure == "latency":
            parts["outside"] = added("client_latency") - total
        return {name: seconds for name, seconds in parts.items() if not math.isnan(seconds)}

    def phase_share(self, *names: str) -> float:
        total = sum(max(seconds, 0) for seconds in self.phases.values())
        return sum(max(self.phases.get(name, 0), 0) for name in names) / total if total else 0

    @cached_property
    def is_after_restart(self) -> bool:
        """Whether the slow steps are those of processes that had just started, and the baseline is that of others."""
        is_new = is_from_new_process(self.during, int(self.during.at[0]))
        for server, run in set(zip(self.during.server[is_new], self.during.run[is_new], strict=True)):
            if self._was_fast(server, run):
                is_new &= self.during.server != server
        has_older_baseline = np.isin(self.before.run, self.during.run[is_new]).mean() < 0.5
        return bool(self.basis != "siblings" and has_older_baseline and is_new.mean() >= _MOST)

    def _was_fast(self, server: str, run: int) -> bool:
        """Whether this process had already served as fast as the baseline."""
        earlier = self.before[(self.before.server == server) & (self.before.run == run)]
        harm = max(self.latency, self.token_time, key=lambda found: np.nan_to_num(found.ratio))
        return len(earlier) >= 6 and earlier.mean(harm.figure) < math.sqrt(harm.before * harm.after)

    def run_of(self, steps: Steps) -> dict[str, Any] | None:
        """The row of `server_runs` behind most of these steps."""
        if not len(steps):
            return None
        runs, counts = np.unique(steps.run, return_counts=True)
        run = int(runs[np.argmax(counts)])
        return self.runs.get((str(steps.server[steps.run == run][0]), run))

    @cached_property
    def settings(self) -> ChangedSettings | None:
        """What differs between the slow processes and the baseline's. None if either did not log its settings."""
        old, new = self.run_of(self.before[~np.isin(self.before.run, self.during.run)]), self.run_of(self.during)
        if self.basis == "siblings":
            old = self.run_of(self.before)
        if old is None or new is None:
            return None
        return self.changed_settings(old, new) or (
            [] if all(run["version"] and run["args"] for run in (old, new)) else None
        )
