"""What a server's traffic, and the replicas beside it, show to be worth changing."""

import math
from collections.abc import Iterator
from datetime import timedelta

import polars as pl

from llmortem.catalog import Run
from llmortem.catalog.review import Suggestion, suggest
from llmortem.catalog.settings_diff import changed_settings
from llmortem.measures.definitions import PREFIX_HITS
from llmortem.text.words import count, duration, some

# A shorter record may be a test, or a quiet night.
_LEAST_RECORD = timedelta(hours=8)
# With half the GPUs the cache shrinks by more than half, since the weights take a larger share.
_MOST_RUNNING, _MOST_KV_USAGE = 2, 0.1
# Below this, the cache saves too little to be worth a restart.
_LEAST_HIT_RATIO = 0.2
# Replicas differ for a while in every rollout.
_LEAST_TOGETHER, _STILL_UP = timedelta(hours=1), timedelta(minutes=10)
# Each replica has its own.
_OWN_SETTINGS = ("kv_transfer_config", "kv_events_config", "otlp_traces_endpoint", "node_rank", "download_dir", "seed")


def idle_gpus(run: Run, signals: pl.DataFrame) -> Suggestion | None:
    gpus = run.value("tensor_parallel_size")
    if not isinstance(gpus, int) or gpus < 2 or signals.is_empty():
        return None
    length, running, usage = signals.select(
        length=pl.col("started_at").max() - pl.col("started_at").min(),
        running=(pl.col("running") + pl.col("waiting").fill_null(0)).max(),
        usage=pl.col("kv_usage_ratio").max(),
    ).row(0)
    if length < _LEAST_RECORD or not running or running > _MOST_RUNNING or usage is None or usage > _MOST_KV_USAGE:
        return None
    return suggest("few_requests_on_many_gpus", run, {
        "length": duration(length.total_seconds()), "gpus": gpus, "most": count(math.ceil(running), "request"),
        "usage": f"{usage:.1%}", "saved": gpus // 2 * 24,
    })  # fmt: skip


def lost_prefix_hits(run: Run, signals: pl.DataFrame) -> Suggestion | None:
    """`signals` are the whole deployment's. Only a server with the cache on can show that prompts repeat."""
    if not run.value("no_prefix_caching"):
        return None
    is_on = (pl.col("prefix_queries") > 0) | (pl.col("reported_hit_ratio") > 0)
    ratio = signals.filter(is_on).select(PREFIX_HITS.value).item()
    is_worth_it = isinstance(ratio, float) and ratio >= _LEAST_HIT_RATIO
    return suggest("prefix_caching_off", run, {"hit_share": f"{ratio:.0%}"}) if is_worth_it else None


def odd_replicas(runs: pl.DataFrame) -> Iterator[tuple[str, Suggestion]]:
    """Of each deployment's replicas that are up at its last record, those that are set up unlike most."""
    peers = ("deployment", "role", "model")
    is_up = pl.col("last_at") >= pl.col("last_at").max().over(peers) - _STILL_UP
    is_settled = pl.col("last_at") - pl.col("ready_at") >= _LEAST_TOGETHER
    up = runs.filter(is_up, is_settled, "is_launch_logged").sort("server")
    for group in up.sort(pl.len().over(*peers, "args", "version"), descending=True, maintain_order=True).partition_by(
        *peers
    ):
        usual, *others = group.to_dicts()
        for row in others:
            differences = [
                f"{change.name} {change.after or 'unset'} (there {change.before or 'unset'})"
                for change in changed_settings(usual, row)
                if change.name not in _OWN_SETTINGS and not change.name.startswith("data_parallel_")
            ]
            parameters = {"other": usual["server"], "differences": some(differences) if differences else None}
            if suggestion := suggest("replicas_differ", Run(row), parameters):
                yield row["server"], suggestion
