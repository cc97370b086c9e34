"""The values in gpu_oom's advice."""

import math
from typing import Any

# Below this, the weights of few models would fit.
_LOWEST_USEFUL_SHARE = 0.2


def more_parameters(found: dict[str, Any]) -> dict[str, Any]:
    total = float(found.get("total", 0))
    share = math.floor(100 * float(found["free"]) / total - 1) / 100 if total else 0
    return {"free_share": share} if share >= _LOWEST_USEFUL_SHARE else {}
