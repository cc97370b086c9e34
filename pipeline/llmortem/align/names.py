"""What paths, pod names and model names say about which data belongs together."""

import re
from functools import lru_cache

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
_POD = re.compile(r"(.+)-[a-z0-9]{5,10}-[a-z0-9]{5}|([^:]+)[-_]\d+")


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
    return _ROTATION.sub("", name).strip("-_. ")


@lru_cache(maxsize=4096)
def is_distinctive(stem: str) -> bool:
    """Whether a name could identify a server, which `server` or `0` could not."""
    return not _GENERIC_STEM.fullmatch(stem)


def names_a_server(folder: str) -> bool:
    return is_distinctive(folder) and not _SCRATCH_FOLDER.fullmatch(folder)


@lru_cache(maxsize=4096)
def deployment_of(pod: str) -> str | None:
    """`llm` for the pods `llm-6f7d9c-x2k4p` and `llm-0`."""
    found = _POD.fullmatch(pod)
    name = found and (found[1] or found[2])
    return name if name and is_distinctive(name) else None
