"""A seeded fleet, written straight into `signals`, `server_runs` and `sources`. Times are minutes from Monday."""

import json
from dataclasses import dataclass, field

import numpy as np

from llmortem.align.rollouts import find_rollouts
from llmortem.compare.before_after import RolloutHistory
from llmortem.lake.tables import SERVER_RUNS, SOURCES
from tests.report.lakes import at, make_lake

STEP_S, PER_REQUEST_S = 0.010, 0.0005


@dataclass
class Fleet:
    seed: int = 0
    signals: list = field(default_factory=list)
    runs: list = field(default_factory=list)

    def __post_init__(self):
        self.random = np.random.default_rng(self.seed)

    def start(self, server, since, until, end=None, version="0.32.0", *, comes_up=True, **args):
        self.runs.append({
            "server": server, "deployment": server.partition("-")[0], "started_at": at(minutes=since),
            "ready_at": at(minutes=since + 1) if comes_up else None, "ended_at": at(minutes=until) if end else None,
            "last_seen_at": at(minutes=until), "end_reason": end, "is_start_seen": True, "version": version,
            "args": json.dumps({"model": "m"} | args),
        })  # fmt: skip
        return self

    def serve(self, server, since, until, rate=2.0, *, clients=None, slower=1.0, prefill=1.0, prompt=1000, answer=200):
        """A step takes longer in a larger batch. `clients` each wait for their answer, in place of a `rate`.

        `rate` and `slower` may be functions of the minute.
        """
        drift = 0.0
        for second in range(round(since * 60), round(until * 60), 10):
            arrivals, factor = (value(second / 60) if callable(value) else value for value in (rate, slower))
            drift = 0.8 * drift + self.random.normal(0, 0.02)
            step_s, per_request_s = (cost * factor * np.exp(drift) for cost in (STEP_S, PER_REQUEST_S))
            ttft_s = prefill * factor * prompt / 10_000
            if clients:
                token_s = step_s + per_request_s * clients
                requests = round(10 * clients / (ttft_s + answer * token_s))
            else:
                requests = self.random.poisson(10 * arrivals)
            tokens = self.random.gamma(2 * requests, answer / 2)
            if not clients:
                token_s = step_s / max(1 - per_request_s * tokens / 10, 0.1)
            ttft_sum_s = ttft_s * self.random.gamma(4 * requests, 1 / 4)
            self.signals.append({
                "server": server, "deployment": server.partition("-")[0], "started_at": at(seconds=second),
                "requests": requests, "output_tokens": tokens, "decoding_s": tokens * token_s,
                "latency_count": requests, "latency_sum_s": ttft_sum_s + tokens * token_s, "ttft_count": requests,
                "ttft_sum_s": ttft_sum_s, "size_count": requests, "prompt_sum_tokens": requests * prompt,
                "output_sum_tokens": tokens, "running": clients or (ttft_sum_s + tokens * token_s) / 10, "waiting": 0,
                "resolution_s": 10,
            })  # fmt: skip
        return self

    def save(self, folder, **tables):
        times = {}
        for row in self.signals:
            times.setdefault(row["server"], []).append(row["started_at"])
        for run in self.runs:
            times.setdefault(run["server"], []).extend([run["started_at"], run["last_seen_at"]])
        sources = [
            {"server": server, "deployment": server.partition("-")[0], "kind": "samples", "first_at": min(seen),
             "last_at": max(seen)}
            for server, seen in times.items()
        ]  # fmt: skip
        tables["rollout_runs"] = find_rollouts(SERVER_RUNS.frame(self.runs), SOURCES.frame(sources)).to_dicts()
        return RolloutHistory(make_lake(folder, signals=self.signals, server_runs=self.runs, sources=sources, **tables))
