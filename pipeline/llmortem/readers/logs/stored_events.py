"""Kubernetes events as a shipper stores them in a log store, one to a line."""

import json
import re
from typing import Any

from llmortem.readers.logs.kubernetes import Cluster
from llmortem.text.origins import read_origin

_LOGFMT_PAIR = re.compile(r'(?:^| )(\w+)=("(?:[^"\\]|\\.)*"|[^\s"]*)')


def pod_event(text: str, labels: dict[str, str]) -> tuple[str, str] | None:
    """The pod that an event is about, and the event as a log line. None if it is not about a pod.

    It reads Alloy's logfmt and JSON, the Event objects of event exporters, and those that OpenTelemetry wraps.
    """
    try:
        event = _event(json.loads(text) if text.startswith("{") else _logfmt(text), labels)
        if not (event.get("involvedObject") or event.get("regarding")):
            return None
        cluster = Cluster()
        cluster.add(event, 0)
    except (ValueError, TypeError, AttributeError, RecursionError):
        return None
    return next(((read_origin(line.pod).name, line.text) for line in cluster.lines if line.pod), None)


def _logfmt(text: str) -> dict[str, str]:
    pairs = _LOGFMT_PAIR.findall(text)
    return {key: re.sub(r"\\(.)", _unescape, value[1:-1]) if value.startswith('"') else value for key, value in pairs}


def _unescape(found: re.Match[str]) -> str:
    return " " if found[1] in "nrt" else found[1]


def _event(fields: dict[str, Any], labels: dict[str, str]) -> dict[str, Any]:
    """An Event object. Alloy flattens it, and a pipeline may have moved some of its fields to labels."""
    if "msg" not in fields:
        return dict(fields.get("object") or fields)
    fields = labels | fields
    return {
        "involvedObject": {"kind": fields.get("kind"), "name": fields.get("name")},
        "type": fields.get("type"),
        "reason": fields.get("reason"),
        "count": int(fields.get("count") or 1),
        "message": fields["msg"],
    }
