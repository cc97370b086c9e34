"""What paths, pod names and model names say about which data belongs together."""

import re
from functools import lru_cache

from llmortem.text.origins import RANDOM_CHARACTER

_PACKING = r"(?:\.(?:gz|zst|zstd|bz2|xz|tgz|tar|zip))*"
_DATE = r"\d{4}[-_.]?\d\d[-_.]?\d\d(?:[T_ -]?\d\d(?:[-_:.h]?\d\d){0,2}Z?)?"
# Folders that sort a server's files by kind or by time, and so do not tell servers apart.
_SORTING_FOLDER = re.compile(
    r"(?i)(?:(?:server|vllm|client|pod)[-_])?(?:logs?|metrics?|scrapes?|traces?|spans?|requests?|responses?|results?"
    r"|prom(?:etheus)?|grafana|otel|otlp|pods?|clients?|exports?|outputs?|inputs?|raw|rotated|archived?|old|data|host"
    r"|kernel|k8s|tokenizer|model|configs?|telemetry)"
    rf"|(?:date=|dt=|day=)?{_DATE}|20\d\d(?:-\d\d)?|[12]\d{{9}}|(?:year|month|day|hour)[-_=]?\d+"
)
_ROTATION = re.compile(
    rf"(?i)[-_.]?(?:{_DATE}|[12]\d{{9}}(?:\d{{3}})?)|[-_.](?:previous|old|bak|copy|stdout|stderr)\b| \(\d+\)| copy"
)
_GENERIC_STEM = re.compile(
    r"(?i)(?:(?:vllm|server|serve|api|docker|container|compose|console|journal|nohup|pods?|logs?|out(?:put)?|stdin"
    r"|\d+)[-_.]?)*"
)
_SCRATCH_FOLDER = re.compile(r"(?i)downloads?|desktop|documents|te?mp.*|in|root|home|work|src|app|var|opt|srv|mnt")
# The pods of a Deployment, of a StatefulSet, and of a DaemonSet, a Job or a Ray cluster.
_POD = re.compile(rf"(.+)-[a-z0-9]{{5,10}}-[a-z0-9]{{5}}|([^:]+)[-_]\d+|(.+)-{RANDOM_CHARACTER}{{5}}")
# KubeRay names a pod after its group. Dynamo adds a hash that changes with each rollout.
_WORKER_POD = re.compile(rf"(.+(?:worker|head))(?:-[0-9a-f]{{8}}-[a-z0-9]{{5,10}})?-{RANDOM_CHARACTER}{{5}}")
# Words in a file's name that say what it holds, and not whose it is.
_CONTENT_WORD = re.compile(
    r"vllm|sglang|serve[rd]?|serving|api|apiserver|docker|container|compose|console|journal|nohup|pods?|logs?|full"
    r"|(?:std)?(?:in|out|err)|output|engine|enginecore|core|crash(?:ed)?|errors?|trace(?:back)?|stack|start(?:up)?|tail"
    r"|debug|paste|issue|report|previous|current|latest|kubectl|describe|events?|terminal|excerpt|fail(?:ed|ure)"
)


@lru_cache(maxsize=4096)
def home_of(folder: str) -> str:
    """The folder without the parts that only sort files. Files with one home sit together."""
    kept: list[str] = []
    is_in_date = False
    for part in folder.split("/"):
        name = re.sub(rf"{_PACKING}!$", "", part)
        # Two digits are a month, a day or an hour only below a date. Elsewhere they number replicas.
        is_in_date = bool(re.search(r"20\d\d", name) and _SORTING_FOLDER.fullmatch(name)) or (
            is_in_date and len(name) == 2 and name.isdigit()
        )
        if not is_in_date and not _SORTING_FOLDER.fullmatch(name):
            kept.append(name)
    return "/".join(kept)


def stem_of(file_name: str) -> str:
    """What a file's name has in common with its rotated, dated and compressed siblings."""
    name = re.sub(rf"{_PACKING}$", "", file_name)
    name = re.sub(r"(?i)\.(?:log|out|err|txt|jsonl?|ndjson|prom|csv|sse)(?:[-_.].*)?$", "", name)
    name = _ROTATION.sub("", name).strip("-_. ")
    return "stdout" if name == "stderr" else name


@lru_cache(maxsize=4096)
def is_distinctive(stem: str) -> bool:
    """Whether a name could identify a server, which `server` or `0` could not."""
    return not _GENERIC_STEM.fullmatch(stem)


def names_a_server(folder: str) -> bool:
    return is_distinctive(folder) and not _SCRATCH_FOLDER.fullmatch(folder)


@lru_cache(maxsize=4096)
def name_words(stem: str) -> frozenset[str]:
    """The words of a file's name that could be a server's."""
    return frozenset(word for word in re.findall(r"[^\W\d_]+", stem.lower()) if not _CONTENT_WORD.fullmatch(word))


def are_named_apart(one: str, other: str) -> bool:
    """True for `chat` and `embed`, or `server1` and `server2`. False for `chat` and `chat-crash`, or `server`."""
    words, numbers = ([find(stem) for stem in (one, other)] for find in (name_words, re.compile(r"\d+").findall))
    return any(first and second and first != second for first, second in (words, numbers))


def is_address(name: str) -> bool:
    return ":" in name


def is_pod_name(name: str) -> bool:
    return not is_address(name) and bool(_POD.fullmatch(name))


@lru_cache(maxsize=4096)
def deployment_of(pod: str) -> str | None:
    """`llm` for the pods `llm-6f7d9c-x2k4p` and `llm-0`."""
    found = _WORKER_POD.fullmatch(pod) or _POD.fullmatch(pod)
    name = found and next(filter(None, found.groups()))
    return name if name and is_distinctive(name) else None
