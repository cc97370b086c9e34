"""The values in bad_configuration's advice."""

from typing import Any

_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
_MOST_GPUS = 16


def more_parameters(found: dict[str, Any]) -> dict[str, Any]:
    if "heads" in found:
        sizes = [size for size in range(1, _MOST_GPUS + 1) if int(found["heads"]) % size == 0]
        return {"divisors": ", ".join(map(str, sizes))}
    if "rank" in found:
        return {"allowed_rank": next((rank for rank in _LORA_RANKS if rank >= int(found["rank"])), found["rank"])}
    return {}
