"""The version and launch settings that differ between two server runs."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

# These tell replicas apart, or follow from other settings.
_INCIDENTAL = {
    "host", "port", "random_seed", "nccl_port", "served_model_name", "dispatch_function", "data_parallel_rank",
    "model_tag", "model_family", "worked_on", "is_regression", "reported_stage", "uncommon_flags", "blamed", "works",
    "blamed_flag",
    "has_complaint",
}  # fmt: skip
# So do these parts of a value: a connector's id, an IP address, an object's address.
_PER_PROCESS = re.compile(
    r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?<![\w.])\d{1,3}(?:\.\d{1,3}){3}(?![\w.])| at 0x\w+"
)
# The engine logs these later than the launch arguments, so a run that died while starting may lack them.
_LOGGED_LATE = {
    "dtype", "checkpoint_dtype", "max_model_len", "max_num_seqs", "kv_cache_dtype", "tensor_parallel_size",
    "pipeline_parallel_size", "data_parallel_size", "enforce_eager", "enable_prefix_caching",
    "structured_outputs_backend",
}  # fmt: skip


class SettingChange(NamedTuple):
    name: str
    before: str | None
    """None is the default."""
    after: str | None


def changed_settings(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[SettingChange]:
    """Both are rows of `server_runs`. What a run did not log is unknown, and is not counted as a change."""
    if all(before.get(name) == after.get(name) for name in ("engine", "version", "model", "args")):
        return []
    old, new = _settings(before), _settings(after)
    engines = before.get("engine"), after.get("engine")
    if None not in engines and engines[0] != engines[1]:
        # Two engines name their settings differently, and their versions are unrelated.
        models = [SettingChange("model", before["model"], after["model"])] * (before["model"] != after["model"])
        return [SettingChange("engine", *engines), *models]
    # Metrics show a few settings with their defaults, and no model. A log shows only those that were given.
    are_alike = bool(before["model"] or before["version"]) == bool(after["model"] or after["version"])

    def is_known(name: str, run: Mapping[str, Any], settings: dict[str, Any]) -> bool:
        if name in settings:
            return True
        is_default = are_alike and run["args"] and name not in ("version", "model")
        return bool(is_default and (run["ready_at"] or name not in _LOGGED_LATE))

    return [
        SettingChange(name, _text(old.get(name)), _text(new.get(name)))
        for name in sorted((old.keys() | new.keys()) - _INCIDENTAL)
        if _differ(name, old.get(name), new.get(name)) and is_known(name, before, old) and is_known(name, after, new)
    ]


def _differ(name: str, old: Any, new: Any) -> bool:
    if old == new or None in (old, new) or name == "version":
        return bool(old != new)
    return _PER_PROCESS.sub("", repr(old)) != _PER_PROCESS.sub("", repr(new))


def _settings(run: Mapping[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = json.loads(run["args"] or "{}")
    return settings | {name: run[name] for name in ("version", "model") if run[name]}


def _text(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value)
