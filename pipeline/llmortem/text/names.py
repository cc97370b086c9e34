"""Names that several stages must spell alike: of inputs, of models, and of the tokens that end a turn."""

import os
import re
from functools import lru_cache
from pathlib import Path

from llmortem.errors import LlmortemError

TURN_END = (
    r"<\|(?:eot_id|eom_id|im_end|end|endoftext|end_of_text|end_of_turn|END_OF_TURN_TOKEN|return|user)\|>"
    r"|<end_of_turn>|<｜end▁of▁sentence｜>"
)
# A cluster's own programs and stores, by a word of their pods' names. None of them serves or routes a model.
CLUSTER_PROGRAMS = (
    "coredns|calico|cilium|flannel|etcd|redis|postgres(?:ql)?|mysql|mongo(?:db)?|kafka|istiod|prometheus|grafana|loki"
    "|promtail|fluent|operator|controller|webhook|csi|cert-manager|metrics-server"
)


def expanded(path: str | Path) -> Path:
    """The path with its `~` or `~user` spelled out. A file whose name only starts with `~` is left alone."""
    try:
        return Path(path).expanduser()
    except RuntimeError:
        if Path(path).exists():
            return Path(path)
        raise LlmortemError(f"{path}: {Path(path).parts[0]} is nobody's home folder. Write the path in full.") from None


def public_name(location: str) -> str:
    """A path or URL as the lake records it: absolute, and without credentials."""
    if "://" in location:
        # In an object store's address, a `?` that starts no query is a wildcard.
        query = r"\?.*" if location.startswith("http") else r"\?[^?/]*=.*"
        return re.sub(query, "", re.sub(r"://[^/@]*@", "://", location)).rstrip("/")
    return os.fsencode(os.path.abspath(expanded(location))).decode(errors="replace")  # noqa: PTH100


def short_model(model: str) -> str:
    """A model's name without its owner or folder."""
    cached = re.search(r"models--[^/]+?--([^/]+)", model)
    return cached[1] if cached else model.rstrip("/").rsplit("/", 1)[-1]


@lru_cache(maxsize=4096)
def is_same_model(one: str, other: str) -> bool:
    first, second = (re.sub(r"[\W_]", "", short_model(name)).lower() for name in (one, other))
    return first in second or second in first
