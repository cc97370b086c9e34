"""Which server a record came from, as its labels or its wrapper say.

Readers put this in a row's `origin` as one text. A bare pod or host name is such a text too.
"""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

SEPARATOR = "\t"
"""An origin's text is its name, and then `key value` for each other field and mark."""
PREFIX, ROUTER = "prefix", "router"
"""The marks of a replica that only its log prefix tells apart, and of a router's copies of its engines' gauges."""
SHARED = "shared-lines"
"""The prefix of a log's lines that any of the servers in it may have written."""
_FIELDS = ("namespace", "cluster", "replica")
# Prometheus renames an exporter's own `pod` and `namespace`, which name the workload, and puts the exporter's in
# their place.
POD_LABELS = ("exported_pod", "pod", "pod_name", "kubernetes_pod_name", "k8s_pod_name")
NAMESPACE_LABELS = (
    "exported_namespace", "namespace", "namespace_name", "kubernetes_namespace", "kubernetes_namespace_name",
    "k8s_namespace_name",
)  # fmt: skip
CLUSTER_LABELS = ("cluster", "cluster_name", "k8s_cluster_name", "kubernetes_cluster", "cluster_id")
CONTAINER_LABELS = (
    "exported_container", "container", "container_name", "kubernetes_container_name", "k8s_container_name",
)  # fmt: skip
HOST_LABELS = ("host", "host_name", "hostname", "node", "node_name")
LOG_NAME_LABELS = (*POD_LABELS, "container_name", "instance", "container", *HOST_LABELS[:3])
# These say who scraped a server, so series that differ in them are two exports of one figure.
_OF_THE_SCRAPER = ("prometheus", "prometheus_replica", "__replica__", "receive_replica", "endpoint", "metrics_path")
KNOWN_PLACE_LABELS = (
    *POD_LABELS, *NAMESPACE_LABELS, *CLUSTER_LABELS, *CONTAINER_LABELS, *_OF_THE_SCRAPER, "ReplicaId", "instance",
    "model_name",
)  # fmt: skip
# The parts of one server's figure, which are added up.
DIMENSIONS = (
    "engine", "dp_rank", "tp_rank", "pp_rank", "ep_rank", "moe_ep_rank", "priority", "le", "finished_reason",
    "is_streaming", "cache_source",
)  # fmt: skip
LOG_LABELS = {*LOG_NAME_LABELS, *NAMESPACE_LABELS, *CLUSTER_LABELS, *CONTAINER_LABELS, *HOST_LABELS}

# Kubernetes makes its random suffixes from these, so that they spell no words.
RANDOM_CHARACTER = "[bcdfghj-np-tv-xz24-9]"
_NAME = "[a-z0-9][a-z0-9.-]*"
# The kubelet's /var/log/pods, its links in /var/log/containers, and a file that is named after a Deployment's pod.
_POD_PATHS = [
    re.compile(rf"/(?P<namespace>{_NAME})_(?P<pod>{_NAME})_[0-9a-f-]{{32,36}}/(?P<container>{_NAME})/\d+\.log[^/]*$"),
    re.compile(rf"/(?P<pod>{_NAME})_(?P<namespace>{_NAME})_(?P<container>{_NAME})-[0-9a-f]{{64}}\.log[^/]*$"),
    re.compile(rf"[/_](?P<pod>{_NAME}-(?!\d+-){RANDOM_CHARACTER}{{6,10}}-{RANDOM_CHARACTER}{{5}})(?:[-_.][^/]*)?$"),
]


class Origin(NamedTuple):
    """An empty field is unknown, and agrees with any value."""

    name: str = ""
    """The pod, else the service, host or address."""
    namespace: str = ""
    cluster: str = ""
    replica: str = ""
    """One of several servers in a pod, such as a Ray Serve replica."""
    marks: tuple[tuple[str, str], ...] = ()
    """Labels that may tell servers of one name apart, or may only have changed: the container, the address, a log
    prefix, and any label of unknown meaning."""

    def text(self) -> str | None:
        pairs = (*zip(_FIELDS, self[1:4], strict=True), *sorted(self.marks))
        parts = (self.name, *(f"{key} {value}" for key, value in pairs if value))
        return SEPARATOR.join(part.replace(SEPARATOR, " ") for part in parts) or None

    def contradicts(self, other: "Origin") -> bool:
        """Whether the two cannot be one server."""
        return any(one and two and one != two for one, two in zip(self[:4], other[:4], strict=True))

    def differing_marks(self, other: "Origin") -> set[str]:
        theirs = dict(other.marks)
        return {key for key, value in self.marks if theirs.get(key, value) != value}


@lru_cache(maxsize=16_384)
def read_origin(text: str | None) -> Origin:
    name, *parts = (text or "").split(SEPARATOR)
    marks = {key: value for key, _, value in (part.partition(" ") for part in parts)}
    namespace, cluster, replica = (marks.pop(field, "") for field in _FIELDS)
    return Origin(name, namespace, cluster, replica, tuple(sorted(marks.items())))


@lru_cache(maxsize=4096)
def origin_in_path(path: str) -> Origin:
    """The pod that a file is named after, or filed under by the kubelet."""
    found = next((match.groupdict() for pattern in _POD_PATHS if (match := pattern.search(path))), {})
    marks = (("container", found["container"]),) if "container" in found else ()
    return Origin(found.get("pod", ""), found.get("namespace", ""), marks=marks)


def first_label(labels: Mapping[str, object], names: tuple[str, ...]) -> str:
    return next((str(labels[name]) for name in names if labels.get(name)), "")


def log_origin(labels: Mapping[str, object]) -> Origin:
    """From a Loki stream's labels, or an OpenTelemetry resource's attributes."""
    labels = {re.sub(r"\W", "_", key): value for key, value in labels.items()}
    name = first_label(labels, LOG_NAME_LABELS)
    # A pod has several containers, and Docker gives containers the same name on every host.
    key, names = ("container", CONTAINER_LABELS) if first_label(labels, POD_LABELS) else ("host", HOST_LABELS)
    marks = ((key, value),) if (value := first_label(labels, names)) not in ("", name) else ()
    return Origin(name, first_label(labels, NAMESPACE_LABELS), first_label(labels, CLUSTER_LABELS), marks=marks)
