"""A deployment's traffic, rebuilt request by request for a sample of its period."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from llmortem.measures.definitions import LATENCY, STEP_S
from llmortem.model.speed import Floats
from llmortem.plan.engine import engines_per_replica
from llmortem.plan.history import SIZES_PER_HOUR, History

Indexes = NDArray[np.intp]

# The period is sampled in windows. Where most must be left out and answers are quick, they are shorter.
_WINDOW_S, _SHORT_WINDOW_S, _MANY = 300, 60, 2
_FEWEST_WINDOWS = 6
# Before a window, the engine gets this many mean latencies of its traffic to fill up. After it, one.
_WARM_UP_LATENCIES, _SHORTEST_WARM_UP_S, _LONGEST_WARM_UP_S = 3, 20, 900
# Mean sizes follow the data in groups of at least this length and this many requests. Smaller ones would be noise.
_GROUP_S, _GROUP_REQUESTS = 30, 40
# Without a count of requests, only their tokens are known. The time per token hardly depends on this length.
_ASSUMED_ANSWER_TOKENS = 250
# Without histograms, sizes are log-normal with a standard deviation as large as their mean.
_ASSUMED_SIGMA = 0.83
# Requests are dealt in turn to at most this many engines. More would hardly be smoother, and cost time.
_MOST_DEALT = 4
_SMOOTHED_STEPS, _BURST_STEPS = 13, 3
_USUAL_PROMPTS = 3000
_NOTICEABLE_MISSES = 0.95
_HELD_RATIOS, _READINGS_FOR_SIZES = (0.05, 2), 20


class Requests(NamedTuple):
    """What one engine gets, in the order of arrival."""

    at_s: Floats
    prompt_tokens: Floats
    computed_tokens: Floats
    held_tokens: Floats
    """What the prompt takes of the cache."""
    output_tokens: Floats
    window: Indexes
    weight: Floats
    """How many of the deployment's requests each stands for. 0 for those that only warm the engine up."""


class Traffic:
    def __init__(
        self, history: History, prompt_weight: float, context: float, most_requests: int, scale: float = 1
    ) -> None:
        """`prompt_weight` is what a computed prompt token adds to the load, in generated tokens. `context` is what a
        running request holds of the cache.

        The sample is sized so that an engine gets about `most_requests` at `scale` times the traffic.
        """
        self.history, self.most_requests = history, most_requests
        steps = history.steps.with_columns(pl.col("output_tokens", "computed_tokens").fill_null(0))
        arrivals = pl.col("arrivals") if history.has_requests else pl.col("output_tokens") / _ASSUMED_ANSWER_TOKENS
        steps = steps.with_columns(
            arrivals=arrivals.fill_null(0),
            counted=pl.when(history.has_requests).then("counted"),
            at_s=pl.col("started_at").dt.epoch("s"),
            engines=pl.col("replicas") * engines_per_replica(history),
            load=pl.col("output_tokens") + prompt_weight * pl.col("computed_tokens"),
        )
        self._latency_s = steps.select(LATENCY.value).item() or 0
        is_many = steps.select((pl.col("arrivals") / pl.col("engines")).sum()).item() * scale > _MANY * most_requests
        self.window_s = _SHORT_WINDOW_S if is_many and self._latency_s < _SHORT_WINDOW_S / 4 else _WINDOW_S
        self.steps = steps.with_columns(window=(pl.col("at_s") // self.window_s).rle_id(), **_mean_sizes())
        self.steps = self.steps.with_columns(mean_output=_whole_answers()).with_columns(context=_context(context))
        self.windows = self.steps.group_by("window", maintain_order=True).agg(
            pl.first("at_s", "started_at", "replicas", "engines"), pl.sum("arrivals", "load"), seconds=pl.len() * STEP_S
        )
        self.window_weights = self._sample(scale)

    @property
    def is_whole(self) -> bool:
        return bool((self.window_weights[self.windows["arrivals"].to_numpy() > 0] > 0).all())

    @property
    def has_prefix_hits(self) -> bool:
        return bool(self.steps.select(pl.sum("mean_computed") < _NOTICEABLE_MISSES * pl.sum("mean_prompt")).item())

    @cached_property
    def sampled_steps(self) -> pl.DataFrame:
        """With counts and sums scaled to the whole period."""
        weight = pl.Series(self.window_weights[self.steps["window"].to_numpy()])
        return self.steps.with_columns(pl.col(pl.Float64).exclude("reported_hit_ratio") * weight).filter(weight > 0)

    @cached_property
    def prompt_length(self) -> float:
        """The mean prompt length around a computed token."""
        computed = pl.col("computed_tokens") * pl.col("weight") + 1e-9
        return float(self._played.select((computed * pl.col("mean_prompt")).sum() / computed.sum()).item())

    @cached_property
    def usual_prompts(self) -> tuple[Floats, Floats]:
        """The computed tokens and the whole lengths of some typical prompts."""
        random, requests = np.random.default_rng(0), self._played.select(pl.col("arrivals") * pl.col("weight") + 1e-9)
        shares = requests.to_series().to_numpy()
        prompt, computed, _ = self._sizes(random.choice(len(shares), _USUAL_PROMPTS, p=shares / shares.sum()), random)
        return computed, prompt

    def _sample(self, scale: float) -> Floats:
        """Each window's weight, or 0. Busy windows decide the outcome, so they are taken more often."""
        arrivals, load, engines = self.windows.select("arrivals", "load", "engines").to_numpy().T
        requests, size = scale * arrivals / engines, arrivals * np.sqrt(load / engines + 1)
        if requests.sum() <= self.most_requests:
            return np.ones(len(requests))
        rate = max(self.most_requests / (size * requests).sum(), _FEWEST_WINDOWS / size.sum())
        chance, order = np.minimum(size * rate, 1), np.argsort(-load / engines, kind="stable")
        weights = np.zeros(len(requests))
        taken = order[np.diff(np.floor(chance[order].cumsum() + 0.5), prepend=0) > 0]
        weights[taken] = 1 / chance[taken]
        return weights

    @cached_property
    def _played(self) -> pl.DataFrame:
        """The steps of the sampled windows and around them, with the slow rise and fall of their arrivals."""
        reach = round(min(max(_WARM_UP_LATENCIES * self._latency_s, _SHORTEST_WARM_UP_S), _LONGEST_WARM_UP_S) / STEP_S)
        weight = pl.col("weight")
        is_near = weight.reverse().rolling_max(reach + 1, min_samples=1).reverse() > 0
        is_near |= weight.rolling_max(reach // _WARM_UP_LATENCIES + 2, min_samples=1) > 0
        return self.steps.with_columns(
            weight=self.window_weights[self.steps["window"].to_numpy()],
            usual=pl.col("arrivals").rolling_mean(_SMOOTHED_STEPS, center=True, min_samples=1),
        ).filter(is_near)

    @cached_property
    def burst_share(self) -> float:
        """The part of the arrivals' variance that is not chance, and so grows with the square of the traffic."""
        # Over several steps, so that it matters little how scrapes were shared out between them.
        surplus = (pl.col("arrivals") - pl.col("usual")).rolling_sum(_BURST_STEPS)
        scrapes = (_BURST_STEPS * STEP_S / pl.col("resolution_s")).clip(0, 1)
        by_chance = pl.col("usual") * _BURST_STEPS * scrapes * (1 - (_BURST_STEPS + 0.5) / _SMOOTHED_STEPS)
        chance, variance = self._played.select(by_chance.sum(), (surplus**2).sum()).row(0)
        return float(max(1 - chance / variance, 0)) if variance else 0

    @property
    def arrivals_per_s(self) -> float:
        """As the mean request finds it."""
        return float(self.steps.select((pl.col("arrivals") ** 2).sum() / pl.sum("arrivals")).item()) / STEP_S

    def per_engine(self, traffic: float, replicas: int | None) -> float:
        """About how many requests `requests` gives."""
        return float(self._played.select((pl.col("arrivals") * self.factor(traffic, replicas)).sum()).item())

    def factor(self, traffic: float, replicas: int | None) -> pl.Expr:
        """One engine's part of the recorded traffic, for rows of `steps` or `windows`."""
        return traffic / (pl.col("engines") * (replicas / pl.col("replicas") if replicas else 1))

    def requests(self, traffic: float, replicas: int | None, burst_gap_s: float, seed: int) -> Requests:
        """Requests that arrive less than about `burst_gap_s` apart come as one burst, which no scrape can show."""
        played, random = self._played, np.random.default_rng(seed)
        part = played.select(self.factor(traffic, replicas)).to_series().to_numpy()
        dealt = int(np.clip(round(traffic / np.median(part)), 1, _MOST_DEALT))
        step = np.repeat(np.arange(played.height), self._counts(part * dealt, random))
        start_s, resolution_s = played.select("at_s", pl.col("resolution_s").fill_null(STEP_S)).to_numpy()[step].T
        # The counts of a rare scrape are spread evenly over its steps, which real arrivals are not.
        spread_s = np.where(resolution_s > 2 * STEP_S, np.minimum(resolution_s, self.window_s), STEP_S)
        at_s = start_s - start_s % spread_s + spread_s * random.random(len(step)) - played["at_s"][0] + self.window_s
        order = np.argsort(at_s)
        at_s, step = at_s[order], step[order]
        prompt, computed, output = self._sizes(step, random)
        held = self._held(step, prompt, output)
        if burst_gap_s:
            starts_burst = random.exponential(burst_gap_s, len(step)) < np.diff(at_s, prepend=-np.inf)
            at_s = np.maximum.accumulate(np.where(starts_burst, at_s, 0))
        window, weight = played["window"].to_numpy().astype(np.intp), played["weight"].to_numpy() * traffic / part
        mine = slice(seed % dealt, None, dealt)
        weight = weight[step]

        def dealt_out(tokens: Floats) -> Floats:
            """This engine's, with the mean of all. Chance would make one engine's requests a few percent larger."""
            own = (tokens[mine] * weight[mine]).sum() * weight.sum()
            return np.asarray(tokens[mine] * ((tokens * weight).sum() * weight[mine].sum() / own if own else 1))

        prompt, computed, held, output = map(dealt_out, (prompt, computed, held, output))
        return Requests(at_s[mine], prompt, computed, held, output, window[step[mine]], weight[mine])

    def _counts(self, factor: Floats, random: np.random.Generator) -> Indexes:
        """More traffic multiplies the bursts, while chance grows only with its root. Less is drawn from what came."""
        arrivals, usual = self._played.select("arrivals", "usual").to_numpy().T
        more, bursts = np.maximum(factor, 1), self.burst_share
        counts = np.maximum(more * usual + (arrivals - usual) * np.sqrt(more**2 * bursts + more * (1 - bursts)), 0)
        counts *= (more * arrivals).sum() / max(counts.sum(), 1e-9)
        whole = np.diff(np.floor(counts.cumsum() + random.random()), prepend=0).astype(np.intp)
        return np.asarray(random.binomial(whole, np.minimum(factor, 1)))

    def _sizes(self, step: Indexes, random: np.random.Generator) -> tuple[Floats, Floats, Floats]:
        """Drawn from their hour's sizes, then scaled so that each group has its recorded means."""
        hours, sizes = self._hourly_sizes
        hour = np.searchsorted(hours, self._played["at_s"].to_numpy()[step] // 3600)
        prompt, computed, output = sizes[hour, random.integers(SIZES_PER_HOUR, size=len(step))].T
        group = np.unique(self._played["group"].to_numpy()[step], return_inverse=True)[1]

        def scaled(drawn: Floats, name: str) -> Floats:
            wanted = np.bincount(group, self._played[name].to_numpy()[step])
            return np.asarray(np.maximum(drawn * (wanted / np.bincount(group, drawn))[group], 1))

        prompt, computed = scaled(prompt, "mean_prompt"), scaled(computed, "mean_computed")
        return np.maximum(prompt, computed), computed, scaled(output, "mean_output")

    def _held(self, step: Indexes, prompt: Floats, output: Floats) -> Floats:
        """Scaled to each window's KV usage. That shows shared prefixes, and whether long prompts had long answers."""
        window = np.unique(self._played["window"].to_numpy()[step], return_inverse=True)[1]
        # A request is in the batch for as many steps as its answer has tokens, and holds half of them on average.
        of_prompts = np.bincount(window, output * (self._played["context"].to_numpy()[step] - output / 2))
        return np.asarray(prompt * np.clip(of_prompts / np.bincount(window, output * prompt), *_HELD_RATIOS)[window])

    @cached_property
    def _hourly_sizes(self) -> tuple[Indexes, Floats]:
        """The played hours, and for each some requests' prompt, computed and output tokens, in proportion."""
        hours, random = np.unique(self._played["at_s"].to_numpy() // 3600), np.random.default_rng(0)
        history, measures = self.history, ("prompt_tokens", "output_tokens")
        recorded = history.recorded(hours.tolist()).partition_by("hour", as_dict=True) if history.is_recorded else {}
        buckets = {}
        if others := [at for at in hours.tolist() if (at,) not in recorded]:
            buckets = history.histograms(*measures, hours=others).partition_by("hour", "measure", as_dict=True)
        computed = (pl.col("prompt_tokens") - pl.col("cached_tokens").fill_null(0)).alias("computed")
        sizes = []
        for at in hours.tolist():
            if (at,) in recorded:
                known = recorded[at,].select("prompt_tokens", computed, "output_tokens").to_numpy()
                sizes.append(known[np.arange(SIZES_PER_HOUR) % len(known)])
            else:
                prompt, output = (_drawn(buckets.get((at, name)), random) for name in measures)
                sizes.append(np.column_stack([prompt, prompt, output]))
        return hours, np.maximum(np.array(sizes, dtype=float), 1)


def _mean_sizes() -> dict[str, pl.Expr]:
    """Each step's group, and the mean sizes in it."""
    arrivals = pl.col("arrivals")
    requests_before = (arrivals.cum_sum() - arrivals).first().over(pl.col("at_s") // _GROUP_S)
    group = (requests_before // _GROUP_REQUESTS).cast(pl.Int64)

    def mean(figure: pl.Expr) -> pl.Expr:
        return pl.coalesce(figure.fill_nan(None).over(group), figure.fill_nan(None), 1.0)

    def per_request(tokens: pl.Expr) -> pl.Expr:
        counted = pl.coalesce("counted", arrivals).sum()
        return pl.when(counted >= 1).then(tokens.sum() / counted)

    misses = 1 - pl.col("reported_hit_ratio").fill_null(0).clip(0, 0.99)
    finished = pl.when(pl.sum("size_count") >= 1).then(pl.sum("output_sum_tokens") / pl.sum("size_count"))
    return {
        "group": group,
        "mean_prompt": mean(per_request(pl.coalesce("prompt_tokens", pl.col("computed_tokens") / misses))),
        "mean_computed": mean(per_request(pl.col("computed_tokens"))),
        "mean_output": mean(pl.coalesce(finished, per_request(pl.col("output_tokens")))),
    }


def _whole_answers() -> pl.Expr:
    """In a burst the short answers end first, so the means come out low. Each hour is scaled back to its own."""
    mean, arrivals = pl.col("mean_output"), pl.col("arrivals")
    hourly = pl.sum("output_sum_tokens") / pl.sum("size_count") * arrivals.sum() / (mean * arrivals).sum()
    return mean * hourly.over(pl.col("at_s") // 3600).fill_nan(1).clip(0.5, 2)


def _context(usual: float) -> pl.Expr:
    """The tokens in the cache for each running request, in a step's window. With few readings, by the sizes."""
    usage = pl.col("kv_usage_ratio") * (pl.col("running") > 0)
    running, size = pl.when(usage.is_not_null()).then("running"), pl.col("mean_prompt") + pl.col("mean_output") / 2
    by_sizes = size.mean().over("window") * pl.col("output_tokens").sum() / (size * pl.col("output_tokens")).sum()
    by_usage = (usage.sum().over("window") * running.sum() / usage.sum()).fill_nan(None)
    blended = (by_usage + _READINGS_FOR_SIZES * by_sizes) / (running.sum().over("window") + _READINGS_FOR_SIZES)
    return usual * pl.coalesce(blended, by_sizes).fill_nan(1)


def _drawn(buckets: pl.DataFrame | None, random: np.random.Generator) -> Floats:
    """Evenly spaced quantiles of a histogram, shuffled. Sizes thin out within a bucket, as on a log scale."""
    if buckets is None:
        return random.lognormal(5, _ASSUMED_SIGMA, SIZES_PER_HOUR)
    lower, upper, count = buckets.select("lower", pl.col("upper").fill_null(2 * pl.col("lower")), "count").to_numpy().T
    ranks, reached = (np.arange(SIZES_PER_HOUR) + 0.5) / SIZES_PER_HOUR * count.sum(), count.cumsum()
    bucket = np.searchsorted(reached, ranks)
    low, high = np.maximum(lower[bucket], 1), np.maximum(upper[bucket], 1)
    return random.permutation(high * (low / high) ** ((reached[bucket] - ranks) / count[bucket]))
