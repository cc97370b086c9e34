"""A slow period's figures, beside those of the traffic before it."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from llmortem.catalog import Run
from llmortem.catalog.settings_diff import SettingChange, changed_settings
from llmortem.detect.slowdowns.blocks import BLOCK_S
from llmortem.detect.slowdowns.found import Change, Hit
from llmortem.measures.change import ratio_change
from llmortem.measures.definitions import BY_NAME, IN_FLIGHT_S, MEASURES, STEP_S, expression, known_sums
from llmortem.model.speed import SpeedModel
from llmortem.model.work import blocks_of, computed_tokens, tokens_per_step

AT, SERVER = pl.col("at"), pl.col("server")
UNKNOWN = Change(math.nan, math.nan)
"""Every test on it is false."""
# NVIDIA's bits for the power cap, for heat, and for a hardware slowdown or the power brake.
THROTTLE_REASONS = {"power_capped": 0x4, "overheated": 0x20 | 0x40, "braked": 0x8 | 0x80}
_PER_SECOND = {
    "requests_per_s": pl.max_horizontal(pl.coalesce("ttft_count", "requests"), "client_count"),
    "output_tokens_per_s": pl.col("output_tokens"),
    "computed_tokens_per_s": computed_tokens(),
    "requests_in_flight": expression(IN_FLIGHT_S),
}
FIGURES = {
    **{measure.name: measure.value for measure in MEASURES if measure.terms},
    **{name: amount.mean() / STEP_S for name, amount in _PER_SECOND.items()},
    **{name: pl.col(name).mean() for name in ("running", "gpu_temperature_c")},
    **{name: (pl.col("gpu_throttle_reasons") & bits > 0).mean() for name, bits in THROTTLE_REASONS.items()},
    "tokens_per_step": tokens_per_step(),
    "median_token_s": (pl.coalesce("decoding_s", pl.col("running") * STEP_S) / pl.col("output_tokens"))
    .fill_nan(None)
    .median(),
    "peak_waiting": pl.col("waiting").max(),
}
"""Aggregates over rows of `signals`. Rates are for one server. `Period` adds "slowness" and "sibling_load"."""
_SIGNS = ("prefix_hit_ratio", "draft_acceptance_ratio", "tokens_per_step", "gpu_clock_mhz")
_HIT_RATE_REQUESTS = 1000
# A process counts as slow from its start if it served for no longer than this before.
_FIRST_WORK_S = 120


def rounded(value: float) -> float:
    """The last digits of a sum depend on how its rows were cut into files, and what is stored must not."""
    return float(f"{value:.6g}")


@dataclass(frozen=True)
class Period:
    hits: list[Hit]
    before: pl.DataFrame
    during: pl.DataFrame
    siblings: pl.DataFrame
    """Rows of `signals`, with `at`: the baseline's, those of the hits, and the other servers' at that time."""
    runs: pl.DataFrame
    model: SpeedModel | None
    is_established: bool

    def __getitem__(self, figure: str) -> Change:
        return self.figures.get(figure, UNKNOWN)

    @cached_property
    def figures(self) -> dict[str, Change]:
        sides = (self.before, self.during)
        before, during = (rows.select(**FIGURES).row(0, named=True) for rows in sides)
        # A period's first and last steps are part healthy. They count towards the harm, but would blur its cause.
        edge_s = pl.when(AT.max() - AT.min() >= 4 * BLOCK_S).then(STEP_S).otherwise(0)
        inside = self.during.filter(AT.is_between(AT.min() + edge_s, AT.max() - edge_s))
        during |= inside.select(**{name: FIGURES[name] for name in _SIGNS}).row(0, named=True)
        before["slowness"], during["slowness"] = map(self._slowness, sides)
        load = "requests_per_s" if during["requests_per_s"] else "output_tokens_per_s"
        before["sibling_load"], during["sibling_load"] = self.siblings.select(FIGURES[load]).item(), during[load]
        if self._has_only_logged_hits():
            before["prefix_hit_ratio"], during["prefix_hit_ratio"] = self._logged_hits()
            for side in (before, during):
                computed = side["computed_tokens"]
                side["prompt_tokens"] = (
                    computed / max(1 - side["prefix_hit_ratio"], 0.01) if computed else side["prompt_tokens"]
                )
        found = {
            name: Change(*(math.nan if x is None else rounded(x) for x in (before[name], during[name])))
            for name in during
        }
        return {name: change for name, change in found.items() if math.isfinite(sum(change))}

    def _slowness(self, rows: pl.DataFrame) -> float | None:
        """How many times as long as the model says its steps took."""
        blocks = blocks_of(rows, self.runs, BLOCK_S)
        if self.model is None or blocks.is_empty():
            return None
        steps = blocks["steps"].to_numpy()
        return float(blocks["step_s"].to_numpy() @ steps / (self.model.expected_s(blocks) @ steps))

    def _has_only_logged_hits(self) -> bool:
        is_counted = self.during["prefix_hits"].count() > 0
        return not is_counted and all(rows["reported_hit_ratio"].count() for rows in (self.before, self.during))

    def _logged_hits(self) -> tuple[float, float]:
        """vLLM logs the hit rate of its last 1,000 requests, of which the slow period may hold only a few."""
        latest = pl.col("reported_hit_ratio").drop_nulls().last()
        first, last = (
            rows.group_by(SERVER).agg(latest).select(pl.mean("reported_hit_ratio")).item()
            for rows in (self.before, self.during)
        )
        per_server = pl.sum("requests") / SERVER.n_unique()
        earlier, requests = (rows.select(per_server).item() for rows in (self.before, self.during))
        is_mixed = requests and not self.is_after_restart
        dilution = max(min(earlier + requests, _HIT_RATE_REQUESTS) / requests, 1) if is_mixed else 1
        return first, min(max(first + (last - first) * dilution, 0), 1)

    def has_risen(self, figure: str, by: float) -> bool:
        """Whether it rose by that share, and by more than it varies from step to step."""
        if not self[figure].ratio >= 1 + by:
            return False
        ways = [(_PER_SECOND[figure], pl.lit(1.0))] if figure in _PER_SECOND else BY_NAME[figure].fractions
        for top, bottom in ways:
            sums = [
                rows.with_columns(top=top, bottom=bottom).group_by(AT)
                .agg(**dict(zip(("top", "bottom"), known_sums(pl.col("top"), pl.col("bottom")), strict=True)))
                .sort(AT).select("top", "bottom").to_numpy().T
                for rows in (self.before, self.during)
            ]  # fmt: skip
            if all(side[1].any() for side in sums):
                with np.errstate(all="ignore"):
                    return ratio_change(*((side[0], side[1]) for side in sums)).low > 1
        return False

    @cached_property
    def is_after_restart(self) -> bool:
        """Whether most of the slow servers were slow from the start of a process, which the baseline came before."""
        return 2 * sum(map(self._is_new_process, self.hits)) > len(self.hits)

    def _is_new_process(self, hit: Hit) -> bool:
        rows = pl.concat([self.before, self.during]).filter(hit.server == SERVER, hit.start + _FIRST_WORK_S >= AT)
        if rows.is_empty() or self.before.is_empty() or not hit.server:
            return False
        run = self.run_at(hit.server, hit.start)
        logged = run["started_at"].timestamp() if run and run["is_start_seen"] else 0
        started = max(logged, *rows.filter("is_counter_reset")["at"], rows["at"][0])
        served_s = rows.filter(AT.is_between(started, hit.start)).height * STEP_S
        return bool(served_s <= _FIRST_WORK_S and started > self.before["at"][0] + 6 * STEP_S)

    def run_at(self, server: str, at: int) -> dict[str, Any] | None:
        runs = self.runs.filter(server == SERVER, pl.col("started_at").dt.epoch("s") <= at + BLOCK_S)
        return runs.sort("started_at").row(-1, named=True) if runs.height else None

    @cached_property
    def run(self) -> Run:
        return Run(self.run_at(self.hits[0].server, self.hits[0].start) or {})

    @cached_property
    def settings(self) -> list[SettingChange] | None:
        """What differs between the slow process and the baseline's. None if either did not log its settings."""
        if self.before.is_empty() or not self.run.row:
            return None
        old = self.run_at(*self.before.select(SERVER, AT).row(self.before.height // 2))
        if old is None:
            return None
        is_logged = all(run["version"] and run["args"] for run in (old, self.run.row))
        return changed_settings(old, self.run.row) or ([] if is_logged else None)
