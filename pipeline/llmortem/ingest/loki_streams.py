"""Finds the engines' streams in Loki where no selector is set. One cluster may name its containers in several ways."""

from collections import defaultdict

from llmortem.catalog.metrics import SIDECAR
from llmortem.ingest.loki_pages import NS, Pager
from llmortem.ingest.selectors import any_of, quoted

_CONTAINER_LABELS = ("container", "k8s_container_name")
_POD_LABELS = ("pod", "k8s_pod_name")
_OTHER_LABELS = ("app", "service_name", "pod", "job", "unit")
# `main`, KServe's other name, is also that of every Argo workflow. Its lines give it away.
_ENGINE = quoted("(?i).*(vllm|sglang|trt-?llm).*|modelserver|kserve-container")
_OTHER_PROGRAM = quoted(f"(?i)(.*[-_/])?({SIDECAR}|operator|controller|gateway|epp)([-_].*)?")
# The brackets keep it from matching itself, in the log that Loki writes of its queries.
_ENGINE_LINE = quoted(
    "Avg generation throughpu[t]|vLLM (API )?server versio[n]|Initializing an? (V[01] )?LLM engin[e]|#running-re[q]"
    "|server_args=ServerArg[s]|EngineCore (encountered|failed) |-packages/(vllm|sglang)/"
)
# The search reads every other pod's lines, so a first fetch does not take it further back than this.
_LINE_SEARCH_S = 2 * 3600
# An idle engine prints none of those lines.
_MEMORY_S = 30 * 86400
_PODS_PER_SELECTOR = 50


def find_streams(pager: Pager, found: dict[str, int], start: int, end: int) -> list[str]:
    """Selectors that share no stream: by the labels that name an engine, and then for each pod that logs like one.

    `found` is kept between batches. It has the time at which each such pod's container was last seen.
    """
    selectors: list[str] = []
    excluded = [f"{label}!~{_OTHER_PROGRAM}" for label in _CONTAINER_LABELS]
    for label in (*_CONTAINER_LABELS, *_OTHER_LABELS):
        is_no_other = [] if label in _CONTAINER_LABELS else [f"{label}!~{_OTHER_PROGRAM}"]
        selectors.append(_selector(f"{label}=~{_ENGINE}", *is_no_other, *excluded))
        excluded.append(f"{label}!~{_ENGINE}")
    for label in _POD_LABELS:
        search = _selector(f'{label}=~".+"', *excluded) + f" |~ {_ENGINE_LINE}"
        for page in pager.pages(search, max(start, end - _LINE_SEARCH_S) * NS, end * NS):
            for labels in map(dict, {entry.labels for entry in page}):
                container = next((f"{name}={quoted(labels[name])}" for name in _CONTAINER_LABELS if name in labels), "")
                found[f"{label}\t{container}\t{labels[label]}"] = end
        selectors += _of_found_pods(found, label, excluded, end)
        excluded.append(f'{label}=""')
    return selectors


def _of_found_pods(found: dict[str, int], label: str, excluded: list[str], now: int) -> list[str]:
    pods = defaultdict(list)
    for key, seen_at in sorted(found.items()):
        pod_label, container, pod = key.split("\t", 2)
        if seen_at < now - _MEMORY_S:
            del found[key]
        elif pod_label == label:
            pods[container].append(pod)
    return [
        _selector(f"{label}=~{any_of(names[first : first + _PODS_PER_SELECTOR])}", container, *excluded)
        for container, names in pods.items()
        for first in range(0, len(names), _PODS_PER_SELECTOR)
    ]


def _selector(*matchers: str) -> str:
    return f"{{{','.join(filter(None, matchers))}}}"
