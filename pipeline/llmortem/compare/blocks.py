"""Cuts both sides of a comparison into blocks of time of one length, with the sums that each measure needs."""

import math
from dataclasses import dataclass
from datetime import timedelta

import numpy as np
import polars as pl

from llmortem.compare.sides import IS_BUSY, Extent, Side
from llmortem.lake.tables import SIGNALS
from llmortem.measures.change import Array
from llmortem.measures.definitions import MEASURES, STEP_S, Measure, known_sums
from llmortem.measures.load import IN_FLIGHT, LOADS

# A block should outlast a request, and hold enough of them for its load to mean something.
_LATENCIES, _REQUESTS = 3, 20
# Matching takes memory for every pair of blocks.
_FEWEST, _MOST, _MOST_IF_SPARSE = 8, 400, 1200
_ENOUGH_IN_FLIGHT_S = 600
# A side with a queue in more than this share of its steps was at its limit.
_QUEUED_SHARE = 0.8
# Traced times are counted in buckets that are each 2% wider than the one before.
_BUCKET_GROWTH = 1.02
_AT = pl.col("started_at")


@dataclass(frozen=True)
class Buckets:
    counts: Array
    """A row for each block."""
    lower: Array
    upper: Array


@dataclass(frozen=True)
class Blocks:
    side: Side
    steps: pl.DataFrame
    """The side's steps, or its requests in their shape."""
    step_s: int
    length: timedelta
    sums: pl.DataFrame
    """A row for each block with warm traffic."""

    @property
    def extent(self) -> Extent:
        warm = self.steps.filter("is_warm")
        times, waiting = warm["started_at"], warm.filter(IS_BUSY)["waiting"].drop_nulls()
        return Extent(
            servers=sorted(set(self.steps.filter(IS_BUSY)["server"].drop_nulls())),
            requests=round(warm["requests"].sum()),
            period=(times[0], times[-1] + timedelta(seconds=self.step_s))
            if len(times)
            else (self.side.since, self.side.until),
            lacks_warm_up=warm.height < self.steps.height,
            is_at_its_limit=(waiting >= 1).sum() > _QUEUED_SHARE * len(waiting),
        )

    @property
    def is_mostly_untimed(self) -> bool:
        """Whether most of the time in flight went to requests that were abandoned, which an engine does not time."""
        steps = self.steps.filter("is_warm", pl.col("latency_sum_s").is_not_null())
        in_flight_s, timed_s = steps.select(LOADS[IN_FLIGHT], pl.sum("latency_sum_s").alias("timed")).row(0)
        # A trace that holds only a sample of the requests leaves the others untimed too, though they finished.
        is_sample = steps["latency_count"].sum() < steps["requests"].sum() / 2
        return not is_sample and bool(in_flight_s and in_flight_s >= max(2 * timed_s, _ENOUGH_IN_FLIGHT_S))

    def fraction(self, measure: Measure, way: int) -> tuple[Array, Array]:
        return self.sums[f"{measure.name}.{way}.top"].to_numpy(), self.sums[f"{measure.name}.{way}.bottom"].to_numpy()

    def load(self, measure: Measure, *, per_replica: bool) -> tuple[Array, Array]:
        """The amount in each block, and its seconds. Those are 0 where the amount is unknown."""
        seconds = pl.col("seconds") * (pl.col("replicas") if per_replica else 1)
        amount = pl.col(measure.name)
        rows = self.sums.select(amount.fill_null(0), pl.when(amount.is_not_null()).then(seconds).otherwise(0))
        return rows.to_series(0).to_numpy(), rows.to_series(1).to_numpy()

    def traced_buckets(self, column: str) -> Buckets | None:
        if column not in self.side.requests.columns:
            return None
        number = pl.col(column).log(_BUCKET_GROWTH).floor()
        timed = self.side.timed_requests.filter(pl.col(column) > 0)
        if timed.is_empty():
            return None
        return self._buckets(
            timed.group_by(_AT.dt.truncate(self.length), lower=_BUCKET_GROWTH**number)
            .agg(count=pl.len())
            .with_columns(upper=pl.col("lower") * _BUCKET_GROWTH)
        )

    def scraped_buckets(self, measure: str) -> Buckets | None:
        rows = self.side.histograms.filter(measure=measure)
        bounds = "lower", pl.col("upper").fill_null(math.inf)
        return self._buckets(rows.group_by(_AT.dt.truncate(self.length), *bounds).agg(pl.sum("count")))

    def _buckets(self, rows: pl.DataFrame) -> Buckets | None:
        edges = rows.select("lower", "upper").unique().with_row_index("bucket")
        rows = rows.join(edges, on=["lower", "upper"]).join(
            self.sums.select("started_at").with_row_index(), "started_at"
        )
        if not rows["count"].sum():
            return None
        counts = np.zeros((self.sums.height, edges.height))
        counts[rows["index"].to_numpy(), rows["bucket"].to_numpy()] = rows["count"].to_numpy()
        return Buckets(counts, edges["lower"].to_numpy(), edges["upper"].to_numpy())


def cut_into_blocks(before: Side, after: Side) -> tuple[Blocks, Blocks]:
    sides = (before, after)
    steps = [side.steps for side in sides]
    busy_s = [rows.filter("is_warm", IS_BUSY)["started_at"].n_unique() * STEP_S for rows in steps]
    if min(busy_s) < _FEWEST * STEP_S and all(side.timed_requests.height >= _REQUESTS for side in sides):
        # A short benchmark has too few steps. Its requests can be cut more finely.
        steps = [_as_steps(side.timed_requests) for side in sides]
        spans_s = [max(_span_s(rows), 0.001) for rows in steps]
        length_s, step_s = max(min(spans_s) / _FEWEST, max(spans_s) / _MOST), 0
    else:
        wanted_s = min(max(map(_wanted_length_s, steps)), min(busy_s) / _FEWEST)
        resolution_s = max(rows.select(pl.col("resolution_s").median()).item() or 0 for rows in steps)
        length_s = max(wanted_s, resolution_s, max(busy_s) / _MOST, max(map(_span_s, steps)) / _MOST_IF_SPARSE)
        length_s, step_s = max(round(length_s / STEP_S), 1) * STEP_S, STEP_S
    length = timedelta(milliseconds=math.ceil(length_s * 1000))
    first, second = (
        Blocks(side, rows, step_s, length, _sums(rows, length, step_s)) for side, rows in zip(sides, steps, strict=True)
    )
    return first, second


def _span_s(rows: pl.DataFrame) -> float:
    return float(rows.select((_AT.max() - _AT.min()).dt.total_milliseconds()).item() or 0) / 1000


def _wanted_length_s(steps: pl.DataFrame) -> float:
    requests, in_flight_s = steps.select(pl.col("requests").sum(), LOADS[IN_FLIGHT].fill_null(0)).row(0)
    return float(max(_LATENCIES * in_flight_s, _REQUESTS * _span_s(steps)) / requests) if requests else 60


def _as_steps(requests: pl.DataFrame) -> pl.DataFrame:
    """Each request as a row of `signals` of its own."""
    latency, ttft, tokens = pl.col("latency_s"), pl.col("ttft_s"), pl.col("completion_tokens")
    rows = requests.select(
        "server", "started_at",
        requests=1, latency_count=1, latency_sum_s=latency, ttft_count=1, ttft_sum_s=ttft, size_count=1,
        prompt_sum_tokens="prompt_tokens", output_sum_tokens=tokens, output_tokens=tokens, decoding_s=latency - ttft,
    )  # fmt: skip
    return SIGNALS.conform(rows).with_columns(is_warm=True)


def _sums(steps: pl.DataFrame, length: timedelta, step_s: int) -> pl.DataFrame:
    is_warm, sums = pl.col("is_warm"), {}
    for measure in MEASURES:
        for way, (top, bottom) in enumerate(measure.fractions):
            name = f"{measure.name}.{way}"
            sums[f"{name}.top"], sums[f"{name}.bottom"] = known_sums(pl.when(is_warm).then(top), bottom)
    loads = {measure.name: total for measure, total in LOADS.items()}
    covered_s = (_AT.max() - _AT.min()).dt.total_seconds() + step_s if step_s else pl.lit(length.total_seconds())
    return (
        steps.lazy()
        .group_by(_AT.dt.truncate(length).alias("block"))
        .agg(
            has_traffic=(is_warm & IS_BUSY).any(),
            seconds=covered_s.cast(pl.Float64),
            replicas=pl.col("server").drop_nulls().n_unique().clip(1),
            **loads,
            **sums,
        )
        .filter("has_traffic")
        .rename({"block": "started_at"})
        .sort("started_at")
        .collect()
    )
