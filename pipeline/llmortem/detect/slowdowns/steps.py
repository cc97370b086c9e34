"""Rows of `signals` as figures that can be compared between two periods.

Every figure is a ratio of two sums, such as seconds over requests, so any set of rows gives it a value.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from llmortem.lake.signal_columns import GAUGES, SUMS

STEP_S, HOUR_S, DAY_S = 10, 3600, 86_400
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

_ONE, _SECONDS = pl.lit(1.0), pl.lit(float(STEP_S))
_IN_FLIGHT = pl.col("running") + pl.col("waiting").fill_null(0)
# With prefix caching switched off nothing is looked up, which is a hit rate of 0.
_LOOKED_UP = pl.when(pl.col("prefix_queries") == 0).then("prompt_tokens").otherwise("prefix_queries")
# Power cap, hardware slowdown, the two thermal reasons, and the power brake.
_THROTTLE_BITS = {"power_capped": 0x4, "overheated": 0x20 | 0x40, "braked": 0x8 | 0x80}

FIGURES: dict[str, tuple[pl.Expr, pl.Expr]] = {
    "latency": (pl.col("latency_sum_s"), pl.col("latency_count")),
    "client_latency": (pl.col("client_sum_s"), pl.col("client_count")),
    "ttft": (pl.col("ttft_sum_s"), pl.col("ttft_count")),
    "token_time": (pl.col("decoding_s"), pl.col("output_tokens")),
    # A log has no timings. By Little's law, the time in the system is the requests in it over their rate.
    "estimated_latency": (_IN_FLIGHT * STEP_S, pl.col("requests")),
    "estimated_queue": (pl.col("waiting") * STEP_S, pl.col("requests")),
    "estimated_token_time": (pl.col("running") * STEP_S, pl.col("output_tokens")),
    "queue": (pl.col("queue_sum_s"), pl.col("phase_count")),
    "prefill": (pl.col("prefill_sum_s"), pl.col("phase_count")),
    "decode": (pl.col("decode_sum_s"), pl.col("phase_count")),
    # vLLM does not count the requests that clients gave up on.
    "request_rate": (pl.when(pl.col("requests") >= 0).then(pl.max_horizontal("requests", "client_count")), _SECONDS),
    "output_rate": (pl.col("output_tokens"), _SECONDS),
    "prompt_rate": (pl.coalesce("computed_tokens", "prompt_tokens"), _SECONDS),
    "prompt_length": (pl.col("prompt_sum_tokens"), pl.col("size_count")),
    "answer_length": (pl.col("output_sum_tokens"), pl.col("size_count")),
    "estimated_prompt_length": (pl.col("prompt_tokens"), pl.col("requests")),
    "estimated_answer_length": (pl.col("output_tokens"), pl.col("requests")),
    "computed_length": (pl.col("computed_tokens"), pl.col("requests")),
    "prompt_per_output": (pl.coalesce("computed_tokens", "prompt_tokens"), pl.col("output_tokens")),
    "hit_ratio": (pl.col("prefix_hits"), _LOOKED_UP),
    "reported_hit_ratio": (pl.col("reported_hit_ratio"), _ONE),
    "acceptance": (pl.col("accepted_tokens"), pl.col("draft_tokens")),
    "reported_acceptance": (pl.col("reported_acceptance_ratio"), _ONE),
    "tokens_per_step": (pl.col("reported_tokens_per_step"), _ONE),
    "drafted_share": (pl.col("accepted_tokens"), pl.col("output_tokens")),
    "running": (pl.col("running"), _ONE),
    "waiting": (pl.col("waiting"), _ONE),
    "in_flight": (_IN_FLIGHT, _ONE),
    "deferred_share": (pl.col("deferred").fill_null(0), pl.col("waiting")),
    "kv_usage": (pl.col("kv_usage_ratio"), _ONE),
    "kv_per_request": (pl.col("kv_usage_ratio"), pl.col("running")),
    "preemption_rate": (pl.col("preemptions"), _SECONDS),
    "adapters": (pl.col("adapters"), _ONE),
    "adapter_slots": (pl.col("adapter_slots"), _ONE),
    "kv_transfer": (pl.col("kv_transfer_sum_s"), pl.col("kv_transfer_count")),
    "cpu_throttled": (pl.col("cpu_throttled_periods"), pl.col("cpu_periods")),
    "gpu_clock": (pl.col("gpu_clock_mhz"), _ONE),
    "gpu_temperature": (pl.col("gpu_temperature_c"), _ONE),
    **{name: ((pl.col("gpu_throttle_reasons") & bits) > 0, _ONE) for name, bits in _THROTTLE_BITS.items()},
}  # fmt: skip
_INDEX = {name: index for index, name in enumerate(FIGURES)}
SUM_COLUMNS = [f"{name}_{part}" for part in ("sum", "count") for name in FIGURES]
_BLOCKS = 24
FROM_SNAPSHOTS = ("estimated_latency", "estimated_token_time")
SNAPSHOT_VARIANCE = STEP_S / 2
"""On a server that is often idle, a few gauge readings can all miss its requests and so look steady. Their sum varies
by at least this much for each request-second in it."""


def with_figures(signals: pl.DataFrame) -> pl.DataFrame:
    """Replace the signals by `<figure>_sum` and `<figure>_count`, which are both 0 in a row that lacks either."""
    columns = {}
    for name, (total, count) in FIGURES.items():
        is_known = (total.cast(pl.Float64) >= 0) & (count >= 0)
        columns[f"{name}_sum"] = pl.when(is_known).then(total.cast(pl.Float64)).otherwise(0.0).cast(pl.Float32)
        columns[f"{name}_count"] = pl.when(is_known).then(count).otherwise(0.0).cast(pl.Float32)
    return signals.with_columns(**columns).drop(
        column.name for column in (*SUMS, *GAUGES) if column.name not in columns
    )


@dataclass(frozen=True)
class Steps:
    """Rows of one deployment, in order of time. A row is a server's step, or the sum of an hour of them."""

    at: NDArray[np.int64]
    """The row's start, in Unix seconds."""
    server: NDArray[np.str_]
    """Empty for requests whose replica is unknown."""
    run: NDArray[np.int64]
    """When the server's process started, or first appears in the data."""
    uptime_s: Floats
    """The time since that process first had work. Infinite where its start was not seen."""
    resolution_s: Floats
    is_busy: Mask
    values: NDArray[np.float32]
    """One column for each of `SUM_COLUMNS`."""

    @classmethod
    def of(cls, rows: pl.DataFrame) -> "Steps":
        rows = rows.sort("at", "server")
        return cls(
            server=rows["server"].to_numpy().astype(str),
            **{name: rows[name].to_numpy() for name in ("at", "run", "uptime_s", "resolution_s", "is_busy")},
            values=rows.select(pl.col(SUM_COLUMNS).cast(pl.Float32)).to_numpy(order="c"),
        )

    def __len__(self) -> int:
        return len(self.at)

    def __getitem__(self, rows: Mask | slice | NDArray[np.intp]) -> "Steps":
        return Steps(*(column[rows] for column in vars(self).values()))

    def __add__(self, later: "Steps") -> "Steps":
        return Steps(*map(np.concatenate, zip(vars(self).values(), vars(later).values(), strict=True)))

    def between(self, start: float, end: float) -> "Steps":
        return self[slice(*np.searchsorted(self.at, [start, end]))]

    def on(self, servers: list[str]) -> "Steps":
        return self[np.isin(self.server, servers)]

    @property
    def servers(self) -> list[str]:
        return [str(server) for server in np.unique(self.server)]

    def by_server(self) -> dict[str, "Steps"]:
        order = np.argsort(self.server, kind="stable")
        servers, firsts = np.unique(self.server[order], return_index=True)
        return {str(server): self[rows] for server, rows in zip(servers, np.split(order, firsts)[1:], strict=True)}

    def sums(self, figure: str) -> Floats:
        return self.values[:, _INDEX[figure]].astype(np.float64)

    def counts(self, figure: str) -> Floats:
        return self.values[:, _INDEX[figure] + len(FIGURES)].astype(np.float64)

    def has(self, figure: str) -> bool:
        return bool(self.counts(figure).any())

    def mean(self, figure: str) -> float:
        """NaN where no row has the figure."""
        count = self.counts(figure).sum()
        return float(self.sums(figure).sum() / count) if count else math.nan

    def requests(self) -> float:
        return float(
            max(self.sums("request_rate").sum(), self.counts("latency").sum(), self.counts("client_latency").sum())
        )

    def blocks(self, most: int = _BLOCKS, least_s: float = STEP_S) -> NDArray[np.intp]:
        """Each row's number among stretches of equal length. Neighbouring steps are not independent; stretches are."""
        times, place = np.unique(self.at, return_inverse=True)
        least = max(least_s, float(np.median(self.resolution_s))) / STEP_S
        return place // max(math.ceil(len(times) / most), round(least))

    def by_block(self, figure: str, blocks: NDArray[np.intp]) -> tuple[Floats, Floats]:
        return np.bincount(blocks, self.sums(figure)), np.bincount(blocks, self.counts(figure))  # type: ignore[return-value]

    def relative_error(self, figure: str, blocks_wanted: int = _BLOCKS) -> float:
        """The standard error of the figure's mean, as a share of it."""
        sums, counts = self.by_block(figure, self.blocks(blocks_wanted))
        blocks = np.count_nonzero(counts)
        if blocks < 2 or not sums.any():
            return 0.0 if blocks > 1 else math.inf
        residuals = sums - counts * sums.sum() / counts.sum()
        variance = (residuals**2).sum() * blocks / (blocks - 1)
        if figure in FROM_SNAPSHOTS and self.mean("in_flight") < 1:
            variance = max(variance, SNAPSHOT_VARIANCE * sums.sum())
        return float(np.sqrt(variance) / sums.sum())


class FigureChange(NamedTuple):
    """A figure in two periods. Where either lacks it, the values are NaN and every test on them is false."""

    figure: str
    before: float
    after: float
    error: float
    """The standard error of the ratio's logarithm."""

    @property
    def is_known(self) -> bool:
        return not math.isnan(self.before + self.after)

    @property
    def ratio(self) -> float:
        return (self.after + 1e-9) / (self.before + 1e-9)

    @property
    def z(self) -> float:
        return math.log(self.ratio) / max(self.error, 1e-3)

    def rose(self, by: float, z: float = 2.5) -> bool:
        return self.ratio >= by and self.z >= z

    def fell(self, by: float, z: float = 2.5) -> bool:
        return self.ratio <= 1 / by and self.z <= -z


def change(before: Steps, after: Steps, *figures: str) -> FigureChange:
    """The first of these figures that both periods have."""
    for figure in figures:
        if before.has(figure) and after.has(figure):
            # A short period says little about its own noise, so it has at least that of as long a part of the other.
            parts = max(len(before) / len(after), 1)
            usual = before.relative_error(figure, max(round(parts), _BLOCKS))
            error = math.hypot(usual, max(after.relative_error(figure), usual * math.sqrt(parts)))
            return FigureChange(figure, before.mean(figure), after.mean(figure), error)
    return FigureChange(figures[0], math.nan, math.nan, math.nan)
