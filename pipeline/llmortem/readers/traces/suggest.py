"""The `[[trace_mappings]]` entry that would read a file of requests in an unknown format."""

import json
import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

from llmortem.readers.times import parse_time
from llmortem.readers.traces.apis import Json

SUGGESTION = "It looks like requests in a format that is not known. To read it, check this and add it to llmortem.toml:"
_DEPTH, _MOST_VALUES = 5, 400
_KEY = re.compile(r"[\w@ ()/-]{1,40}")
_STATISTIC = re.compile(r"(?i)(?:^|[\W_])(?:avg|mean|median|std|p\d\d)(?:$|[\W_])(?!.*(?:itl|tpot|logprob))")
_QUESTION = r"prompt|question|input|query|request|instruction|user|system"
# Each field's name as a pattern, on the words of a path, and the kind of value that it needs.
_FIELDS = {
    "finish_reason": (r"finish|(?:stop|done|end) (?:reason|cause)", "text"),
    "ended_at": (r"\b(?:end|finish|complet|done|stop|receiv)", "time"),
    "started_at": (r"", "time"),
    "ttft": (r"ttf[tb]|first (?:token|byte|chunk)", "number"),
    "latency": (
        r"latenc|duration|elapsed|took|e2e|\brtt|(?:total|response|wall) time|\b(?:ms|millis|secs?)$",
        "number",
    ),
    "max_tokens": (r"max.*tok", "number"),
    "prompt_tokens": (r"(?:prompt|\bin|input|context).*(?:tok|len)|(?:tok|usage).*(?:prompt|\bin|input)", "number"),
    "completion_tokens": (r"(?:compl|out|gen|answer).*(?:tok|len)|(?:tok|usage).*(?:compl|out|gen)", "number"),
    "http_status": (r"status|code|http", "status"),
    "temperature": (r"\btemp", "number"),
    "error": (r"\berr|exception|failure", "optional"),
    "model": (r"model|engine|\bllm$", "text"),
    "caller": (r"team|tenant|caller|client|customer|\bapp\b|\buser(?: id| name)?$", "text"),
    "request_id": (r"^(?:req\w* |call |response )?(?:id|key|uuid)$|^rid$", "text"),
    "content": (r"answer|repl[yi]|output|completion|response|generat|result|said|content|text", "answer"),
}


def suggest_mapping(record: Json, path: str) -> str | None:
    """None unless the record has an answer or token counts, and two more fields of a request, and is no summary."""
    values = dict(pair for _, pair in zip(range(_MOST_VALUES), _values(record, "", _DEPTH), strict=False))
    if sum(bool(_STATISTIC.search(name)) for name in values) > 1:
        return None
    fields = {}
    for field, (pattern, kind) in _FIELDS.items():
        for name, value in values.items():
            words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", " ", name).lower().strip()
            if re.search(pattern, words) and _is_of_kind(value, kind, words):
                unit = ("_ms" if re.search(r"ms\b|milli", words) else "_s") if field in ("ttft", "latency") else ""
                fields[field + unit] = name
                del values[name]
                break
    if len(fields) < 3 or not fields.keys() & {"content", "completion_tokens", "finish_reason"}:
        return None
    pairs = "\n".join(f"{field} = {json.dumps(name, ensure_ascii=False)}" for field, name in fields.items())
    match = json.dumps(re.sub(r"[\[*?]", "?", PurePosixPath(path).name), ensure_ascii=False)
    return f"{SUGGESTION}\n[[trace_mappings]]\nmatch = {match}\n[trace_mappings.fields]\n{pairs}"


def _values(value: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, dict | list):
        yield path, value
    elif depth:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value[:1]):
            if _KEY.fullmatch(str(key)):
                yield from _values(item, f"{path}.{key}".removeprefix("."), depth - 1)


def _is_of_kind(value: Any, kind: str, words: str) -> bool:
    is_number = re.fullmatch(r"\d+(?:\.\d+)?", str(value)) is not None
    if kind == "time":
        return parse_time(str(value)) is not None
    if kind == "status":
        return is_number and 200 <= float(value) < 600
    if kind == "number":
        return is_number
    if kind == "answer":
        return isinstance(value, str) and not is_number and not re.search(_QUESTION, words)
    return isinstance(value, str) or (kind == "optional" and value is None)
