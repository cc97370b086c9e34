"""Which server a series is about, from its labels."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Protocol

from llmortem.catalog.metrics import KV_USAGE, RUNNING, WAITING
from llmortem.text.origins import (
    CLUSTER_LABELS,
    CONTAINER_LABELS,
    DIMENSIONS,
    KNOWN_PLACE_LABELS,
    NAMESPACE_LABELS,
    POD_LABELS,
    ROUTER,
    Origin,
    first_label,
    read_origin,
)

# Behind Thanos, `replica` names the Prometheus that scraped a series, so it comes last.
REPLICA_LABELS = (*POD_LABELS, "ReplicaId", "instance", "replica")
_KNOWN = {*KNOWN_PLACE_LABELS, *DIMENSIONS}
_GAUGES = (RUNNING, WAITING, KV_USAGE)
_PLAIN_METRICS = (
    "prompt_tokens_total", "generation_tokens_total", "num_preemptions_total", "request_success_total", "prefix_cache_",
    "time_to_first_token_seconds", "e2e_request_latency_seconds", "inter_token_latency_seconds",
)  # fmt: skip


class _Series(Protocol):
    @property
    def labels(self) -> str: ...
    @property
    def meaning(self) -> str | None: ...
    @property
    def origin(self) -> str | None: ...


def series_origin(name: str, labels: Mapping[str, str]) -> Origin:
    """What the labels of known meaning say."""
    pod, replica, address = first_label(labels, POD_LABELS), labels.get("ReplicaId", ""), labels.get("instance", "")
    marks = {"container": first_label(labels, CONTAINER_LABELS), "instance": address if pod or replica else ""}
    # production-stack's router exports vLLM's gauges for each engine behind it, under a `server` label.
    is_copy = "server" in labels and not labels.keys() & {"model_name", "engine"}
    if name.startswith("vllm") and (("://" in labels["server"] or pod) if is_copy else "incoming_requests" in name):
        marks[ROUTER] = "yes"
    return Origin(
        first_label(labels, REPLICA_LABELS),
        first_label(labels, NAMESPACE_LABELS),
        first_label(labels, CLUSTER_LABELS),
        replica if pod else "",
        tuple(marks.items()),
    )


def with_unknown_labels(series: Sequence[_Series]) -> list[str | None]:
    """Each series' origin, marked with the labels of unknown meaning that its engine's gauges have.

    The gauges have no dimensions but the known ones, so any other label on them may tell two servers apart.
    """
    telling = [one for one in series if one.meaning in _GAUGES] or [
        one for one in series if (one.meaning or "").startswith(_PLAIN_METRICS)
    ]
    seen: dict[str | None, list[dict[str, str]]] = defaultdict(list)
    for one in telling:
        if ROUTER not in dict(read_origin(one.origin).marks):
            seen[one.origin].append(json.loads(one.labels))
    keys, marked = {}, {}
    for origin, label_sets in seen.items():
        keys[origin] = {key for labels in label_sets for key in labels} - _KNOWN
        if len({labels.get("model_name") for labels in label_sets} - {None}) > 1:
            keys[origin].add("model_name")
        marked[origin] = {_marked(origin, labels, keys[origin]) for labels in label_sets}

    def origin_of(one: _Series) -> str | None:
        variants = marked.get(one.origin, {one.origin})
        if len(variants) == 1:
            return next(iter(variants))
        return _marked(one.origin, json.loads(one.labels), keys[one.origin])

    return [origin_of(one) for one in series]


def _marked(text: str | None, labels: Mapping[str, str], keys: set[str]) -> str | None:
    origin, marks = read_origin(text), {key: labels[key] for key in keys if key in labels}
    name = origin.name or marks.pop("model_name", "")
    # `replica` is a field's name in an origin's text.
    marks = {"replica_label" if key == "replica" else key: value for key, value in marks.items() if value != name}
    return origin._replace(name=name, marks=(*origin.marks, *marks.items())).text()
