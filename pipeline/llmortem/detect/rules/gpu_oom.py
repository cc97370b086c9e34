"""The values in gpu_oom's advice."""

import math
import re
from typing import Any

# Below this, the weights of few models would fit.
_LOWEST_USEFUL_SHARE = 0.2
# Past this share, what is left cannot hold the runtime, one step's activations and any cache.
_WEIGHTS_FILL_SHARE = 0.85
# The driver and a display take a little, so another program is blamed only above this share.
_OTHERS_SHARE = 0.15
_TORCH_FIGURES = re.compile(
    r"total capac\w+ of (?P<total>\d+\.?\d*) GiB of which (?P<free>\d+\.?\d*) (?P<unit>\w+) is free"
    r"(?:.*this process has (?P<own>\d+\.?\d*) GiB)?"
)
_PER_GIB = {"GiB": 1, "MiB": 2**10, "KiB": 2**20}


def more_parameters(found: dict[str, Any]) -> dict[str, Any]:
    if figures := _TORCH_FIGURES.search(found.get("error", "")):
        return _who_fills_it(figures, float(found.get("weights_gib", 0)))
    total = float(found.get("total", 0))
    share = math.floor(100 * float(found["free"]) / total - 1) / 100 if total else 0
    return {"free_share": share} if share >= _LOWEST_USEFUL_SHARE else {}


def _who_fills_it(figures: re.Match[str], weights_gib: float) -> dict[str, Any]:
    total, free = float(figures["total"]), float(figures["free"]) / _PER_GIB.get(figures["unit"], 2**30)
    if weights_gib >= _WEIGHTS_FILL_SHARE * total:
        return {"filling_gib": round(weights_gib, 1), "total_gib": round(total, 1)}
    others = total - free - float(figures["own"]) if figures["own"] else 0
    return {"others_gib": round(others, 1), "total_gib": round(total, 1)} if others >= _OTHERS_SHARE * total else {}
