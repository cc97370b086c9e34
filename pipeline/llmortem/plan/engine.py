"""A deployment's queue settings as they are, and the changes that a plan can model."""

import re
from dataclasses import dataclass, field, fields, replace

import polars as pl

from llmortem.errors import LlmortemError
from llmortem.model.queue import Engine
from llmortem.plan.history import History

SETTINGS = tuple(setting.name for setting in fields(Engine))
# vLLM's defaults depend on the GPU. These are the ones for GPUs below 70 GB.
_USUAL_CAP, _USUAL_BUDGET = 256, 2048
UNLIMITED_CACHE = 10**10
_FULL = 0.8
# A queue in front of a cache with room shows a cap, if it stands for this many steps with the batch at its largest.
_FEWEST_CAPPED_STEPS = 6
_SWITCH = {"true": True, "on": True, "yes": True, "1": True, "false": False, "off": False, "no": False, "0": False}
_COUNT = re.compile(r"(\d{1,3}(?:[,_]\d{3})+|\d{1,10})")
_SMALLEST = {"max_num_seqs": 1, "max_num_batched_tokens": 64, "kv_cache_tokens": 256}


@dataclass(frozen=True)
class Change:
    traffic: float = 1
    replicas: int | None = None
    settings: dict[str, int | bool] = field(default_factory=dict)

    def applied_to(self, engine: Engine) -> Engine:
        return replace(engine, **self.settings)  # type: ignore[arg-type]


AS_IT_IS = Change()


def settings_in(pairs: list[str]) -> dict[str, int | bool]:
    """From `NAME=VALUE`. A name may be written as its flag."""
    settings: dict[str, int | bool] = {}
    for pair in pairs:
        typed, _, value = (part.strip().lower() for part in pair.partition("="))
        name = typed.lstrip("-").replace("-", "_")
        if name not in SETTINGS:
            raise LlmortemError(f"--set cannot model {typed!r}. It takes {', '.join(SETTINGS)}.")
        if name not in _SMALLEST:
            if value not in _SWITCH:
                raise LlmortemError(f"--set {name} takes true or false, not {value!r}.")
            settings[name] = _SWITCH[value]
        elif _COUNT.fullmatch(value) and (number := int(value.replace(",", ""))) >= _SMALLEST[name]:
            settings[name] = min(number, UNLIMITED_CACHE)
        else:
            raise LlmortemError(f"--set {name} takes a whole number from {_SMALLEST[name]} up, not {value!r}.")
    return settings


def engines_per_replica(history: History) -> int:
    size = history.run.value("data_parallel_size")
    return size if isinstance(size, int) and size > 0 else 1


def engine_of(history: History) -> tuple[Engine, list[str]]:
    """The settings, and the names of those that the launch does not give. They are inferred or assumed."""
    run, steps = history.run, history.steps
    inferred = {
        "max_num_seqs": _cap(history),
        "max_num_batched_tokens": _USUAL_BUDGET,
        "kv_cache_tokens": _cache_tokens(history),
    }
    logged = {name: value for name in inferred if isinstance(value := run.value(name), int) and value > 0}
    if isinstance(active := run.value("max_num_active_seqs"), int) and active > 0:
        logged["max_num_seqs"] = active
    is_off = run.get("enable_prefix_caching") is False or run.value("no_prefix_caching")
    has_hits = steps.select((pl.col("prompt_tokens") > pl.col("computed_tokens")).any()).item()
    engine = Engine(**inferred | logged, enable_prefix_caching=has_hits or not is_off)
    return engine, [name for name in inferred if name not in logged]


def _cap(history: History) -> int:
    running = pl.col("most_running") / engines_per_replica(history)
    has_room = (pl.col("kv_usage_ratio") / pl.col("replicas") < _FULL).fill_null(True)
    is_capped = (running >= running.max() - 0.5) & (pl.col("waiting") >= 1) & has_room
    most, capped = history.steps.select(running.max(), is_capped.sum().alias("capped")).row(0)
    return max(round(most or 0), 1 if capped >= _FEWEST_CAPPED_STEPS else _USUAL_CAP)


def _cache_tokens(history: History) -> int:
    """What the running requests hold, over the share of the cache that they use."""
    running, usage = history.steps.drop_nulls("kv_usage_ratio").select(pl.sum("running", "kv_usage_ratio")).row(0)
    held = context_tokens(history) * running / engines_per_replica(history)
    return (
        min(max(round(held / usage), _SMALLEST["kv_cache_tokens"]), UNLIMITED_CACHE)
        if usage and held
        else UNLIMITED_CACHE
    )


def context_tokens(history: History) -> float:
    """What a running request holds of the cache, on average."""
    steps = pl.col("steps")
    return float(history.blocks.select((pl.col("cached_tokens") / pl.col("batch") * steps).sum() / steps.sum()).item())
