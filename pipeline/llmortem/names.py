"""Names that several stages must spell alike: of inputs, of models, and of the tokens that end a turn."""

import os
import re
from pathlib import Path

TURN_END = (
    r"<\|(?:eot_id|eom_id|im_end|end|endoftext|end_of_text|end_of_turn|END_OF_TURN_TOKEN|return|user)\|>"
    r"|<end_of_turn>|<｜end▁of▁sentence｜>"
)


def public_name(location: str) -> str:
    """A path or URL as the lake records it."""
    if "://" in location:
        return re.sub(r"://[^/@]*@", "://", location).split("?")[0].rstrip("/")
    return os.fsencode(os.path.abspath(Path(location).expanduser())).decode(errors="replace")  # noqa: PTH100


def short_model(model: str) -> str:
    """A model's name without its owner or folder."""
    cached = re.search(r"models--[^/]+?--([^/]+)", model)
    return cached[1] if cached else model.rstrip("/").rsplit("/", 1)[-1]


def is_same_model(one: str, other: str) -> bool:
    first, second = (re.sub(r"[\W_]", "", short_model(name)).lower() for name in (one, other))
    return first in second or second in first
