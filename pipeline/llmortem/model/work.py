"""Rows of `signals` as blocks of work: what an engine's steps had to do, and how long they took."""

import polars as pl

from llmortem.measures.definitions import STEP_S

BLOCK_S = 60
BLOCK_COLUMNS = {
    "server": "Null for a trace that cannot name the replica.",
    "started_at": "The block's start.",
    "steps": "Engine steps, counted once for each request in them. The weight of the block in a mean.",
    "step_s": "The mean time of a step, as the generated tokens saw it.",
    "batch": "Requests in such a step, on one engine. At least 1.",
    "cached_tokens": "Tokens of KV cache that it read.",
    "prompt_tokens": "Tokens of other requests' prompts that it computed.",
    "prompt_length": "The mean length of those prompts. A token costs more in a long one.",
    "tokens_per_step": "What a step gave each request. Above 1 with speculative decoding.",
    "computed_length": "Prompt tokens computed for each request.",
    "prefill_s": "The mean time that this took. Null where no source times it.",
    "is_timed": "False where `step_s` comes from a gauge of running requests, as in a log. It can then be 0.",
    "noise": "The relative standard error of `step_s` that comes from having few requests or gauge readings.",
}
# Used where neither the cache's size nor the requests' sizes are known. It only sets the unit of `cached_tokens`.
_ASSUMED_CACHE_TOKENS = 100_000
# The requests' sizes count as this many gauge readings, so they decide only on a server that is nearly idle.
_READINGS_FOR_SIZES = 2
_MOST_DRAFTED_SHARE = 0.95
# For engines that give the share of accepted drafts, and not how many they draft in a step.
_ASSUMED_DRAFTS = 3
# How much the time per token differs between two requests under the same mean load.
_REQUEST_NOISE = 0.05

_OUTPUT, _RUNNING = pl.col("output_tokens"), pl.col("running")
_BLOCK = ("server", "block")


def engines_in(args: pl.Expr) -> pl.Expr:
    """A server's data-parallel engines, from `server_runs.args`. `signals` adds up their counts and gauges."""
    sizes = (args.str.json_path_match(f"$.{name}") for name in ("data_parallel_size", "dp_size"))
    return pl.coalesce(sizes).cast(pl.Int64, strict=False).fill_null(1).clip(1)


def computed_tokens() -> pl.Expr:
    """Prompt tokens computed in a row of `signals`. Logs before vLLM 0.16 give only all tokens and a hit rate."""
    return pl.coalesce("computed_tokens", pl.col("prompt_tokens") * (1 - pl.col("reported_hit_ratio").fill_null(0)))


def tokens_per_step() -> pl.Expr:
    """What a step gives each request, as an aggregate over rows of `signals`."""
    drafted = _ratio(pl.col("accepted_tokens"), _OUTPUT).clip(0, _MOST_DRAFTED_SHARE)
    by_acceptance = 1 + _ASSUMED_DRAFTS * pl.col("reported_acceptance_ratio").mean()
    return pl.coalesce(1 / (1 - drafted), pl.col("reported_tokens_per_step").mean(), by_acceptance, 1.0)


def blocks_of(signals: pl.DataFrame, runs: pl.DataFrame, block_s: int = BLOCK_S) -> pl.DataFrame:
    """One row of `BLOCK_COLUMNS` for each server and `block_s` in which it generated tokens.

    `runs` are rows of `server_runs`, perhaps none. They give the cache's size and the number of engines.
    """
    sizes = runs.lazy().select("server", "started_at", "kv_cache_tokens", engines=engines_in(pl.col("args")))
    sizes = sizes.drop_nulls("started_at").sort("started_at")
    is_timed = (pl.col("decoding_s") > 0).any().over(_BLOCK)
    return (
        signals.lazy()
        .filter(_OUTPUT.is_not_null(), pl.coalesce("decoding_s", "running").is_not_null())
        .sort("started_at")
        .join_asof(sizes, on="started_at", by="server", check_sortedness=False)
        .with_columns(
            pl.col("engines").fill_null(1),
            block=pl.col("started_at").dt.truncate(f"{block_s}s"),
            computed=computed_tokens().fill_null(0),
            arrivals=pl.coalesce("ttft_count", "requests"),
        )
        .with_columns(is_timed=is_timed, busy_s=pl.when(is_timed).then("decoding_s").otherwise(_RUNNING * STEP_S))
        .drop_nulls("busy_s")
        .with_columns(decoding=_decoding_requests())
        .group_by(_BLOCK)
        .agg(**_figures())
        .filter(pl.col("steps") > 0)
        .with_columns(noise=pl.when("is_timed").then("noise").otherwise(_gauge_noise()))
        .with_columns(cached_tokens=_cached_tokens())
        .rename({"block": "started_at"})
        .select(*BLOCK_COLUMNS)
        .sort("server", "started_at")
        .collect()
    )  # fmt: skip


def _decoding_requests() -> pl.Expr:
    """The mean number on one engine. A gauge is a snapshot, so its block's total is shared out by the tokens."""
    shared_out = (pl.col("busy_s").sum() * _OUTPUT / _OUTPUT.sum()).over(_BLOCK)
    return pl.when("is_timed").then("busy_s").otherwise(shared_out) / STEP_S / pl.col("engines")


def _gauge_noise() -> pl.Expr:
    """Follows the count that the readings should add up to. The count that they gave would favour high readings."""
    hour = pl.col("block").dt.truncate("1h")
    usual_s = _ratio(pl.col("step_s") * pl.col("steps"), pl.col("steps")).over("server", hour)
    return (pl.col("resolution_s") / (pl.col("steps") * pl.max_horizontal(usual_s, 1e-4))).sqrt()


def _ratio(top: pl.Expr, bottom: pl.Expr) -> pl.Expr:
    is_known = top.is_not_null() & bottom.is_not_null()
    total = pl.when(is_known).then(bottom).sum()
    return pl.when(total > 0).then(pl.when(is_known).then(top).sum() / total)


def _figures() -> dict[str, pl.Expr]:
    decoding, arrivals, computed = pl.col("decoding"), pl.col("arrivals"), pl.col("computed")
    steps = _OUTPUT.sum() / tokens_per_step()
    batch = ((decoding * decoding.clip(1)).sum() / decoding.sum()).fill_nan(1)
    # A request is not held up by its own prompt. In thin traffic that is the only one computed while it runs.
    together = (arrivals * pl.col("resolution_s") / STEP_S / pl.col("engines")).clip(1)
    others = decoding - (decoding / together).clip(0, 0.5).fill_null(0)
    computed_length = _ratio(computed, arrivals)
    prompt_length = pl.coalesce(_ratio(pl.col("prompt_tokens"), arrivals), computed_length, 0.0)
    return {
        "steps": steps,
        "step_s": pl.col("busy_s").sum() / steps,
        "batch": batch,
        **_contexts(prompt_length),
        "prompt_tokens": (computed * others).sum() / steps,
        "prompt_length": prompt_length,
        "tokens_per_step": tokens_per_step(),
        "computed_length": computed_length,
        "prefill_s": pl.coalesce(
            _ratio(pl.col("prefill_sum_s"), pl.col("phase_count")),
            _ratio(pl.when(pl.col("waiting").fill_null(0) == 0).then("ttft_sum_s"), pl.col("ttft_count")),
        ),
        "is_timed": pl.col("is_timed").first(),
        "noise": _REQUEST_NOISE / pl.max_horizontal(arrivals.sum(), batch).sqrt(),
        "resolution_s": pl.col("resolution_s").mean().clip(STEP_S),
    }


def _contexts(prompt_length: pl.Expr) -> dict[str, pl.Expr]:
    """Tokens in the cache for each running request. KV usage and the running count are read at the same instant."""
    usage = pl.when(_RUNNING > 0).then("kv_usage_ratio") * pl.col("engines")
    running = pl.when(usage.is_not_null()).then(_RUNNING).sum()
    by_sizes = pl.when(prompt_length > 0).then(prompt_length + _ratio(_OUTPUT, pl.col("arrivals")) / 2)
    held = usage.sum() * pl.col("kv_cache_tokens").max()
    blended = (held + _READINGS_FOR_SIZES * by_sizes) / (running + _READINGS_FOR_SIZES)
    return {
        "context": pl.coalesce(blended, by_sizes, pl.when(running > 0).then(held / running)),
        "assumed_context": pl.when(running > 0).then(usage.sum() * _ASSUMED_CACHE_TOKENS / running),
    }


def _cached_tokens() -> pl.Expr:
    """A block in which no request arrived takes its hour's context, so that all are in one unit."""
    of_hour = pl.col("context").mean().over("server", pl.col("block").dt.truncate("1h"))
    return pl.col("batch") * pl.coalesce("context", of_hour, "assumed_context", 0.0)
