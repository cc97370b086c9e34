"""What kubectl prints for people: `describe pod`, `get pods`, `get events` and YAML."""

import re
from datetime import datetime, timedelta
from typing import Any

from llmortem.readers.logs.kubernetes import Cluster, Json, PodLine, event_text
from llmortem.readers.pastes.lines import Line, clear
from llmortem.readers.times import parse_time

SIGNS = (
    r"^(?:Containers|Events):\s*$|^Namespace: +\S|^ *Last State: +\w|^ *apiVersion: |LAST SEEN +TYPE +REASON "
    r"|^ *Type +Reason +Age +From |NAME +READY +STATUS +RESTARTS|^Reason: +Evicted"
)
_AGE = r"(?:\d{1,6}[smhdy])+"
_REPEATS = rf"(?: \(x(?P<count>\d{{1,9}}) over (?P<since>{_AGE})\))?"
_KIND = r"(?P<type>Normal|Warning) +(?P<reason>[A-Z]\w+)"
_DESCRIBED_EVENT = re.compile(rf" *{_KIND} +(?P<age>{_AGE}|<\w+>){_REPEATS} +[\w./-]+(?:, \S+)? +(?P<message>.*)")
_LISTED_EVENT = re.compile(
    rf"(?:\S+ +)??(?P<age>{_AGE}|<\w+>){_REPEATS} +{_KIND} +(?P<object>\w+)/(?P<name>\S+) +(?P<message>.*)"
)
_LISTED_POD = re.compile(
    rf"(?:\S+ +)??(?:pod/)?(?P<name>[a-z][\w.-]*) +(?P<ready>\d+)/(?P<all>\d+) +(?P<status>[A-Z][\w:/]+) +"
    rf"(?P<restarts>\d+)(?: \({_AGE} ago\))? +{_AGE}\b"
)
_OPENS_DESCRIPTION = re.compile(r"Name: +\S+$|Containers:$|Status: +Failed$| *(?:Last )?State: +[A-Z]\w+$")
_DESCRIPTION_LINE = re.compile(r"\s|$|[A-Z][A-Za-z -]{1,24}:(?:  |$)|Service Account: |\.\.\.$")
_YAML_LINE = re.compile(
    r"\s|$|- |#|(?:apiVersion|kind|metadata|spec|status|items|involvedObject|regarding|message|note|reason|count|type"
    r"|source|series|action|\w+(?:Time|Timestamp|Count)|reporting\w+):"
)
_PROBE_FIELDS = {
    "delay": "initialDelaySeconds", "timeout": "timeoutSeconds", "period": "periodSeconds",
    "failure": "failureThreshold",
}  # fmt: skip
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "y": 365 * 86400}


def take_kubectl_output(lines: list[Line]) -> Cluster:
    cluster, at = Cluster(), 0
    while at < len(lines):
        line, end = lines[at], at + 1
        if line.text.lstrip().startswith("apiVersion: "):
            end = _end_of(lines, at, _YAML_LINE, line.indent)
            _take_yaml(lines[at:end], cluster)
        elif _OPENS_DESCRIPTION.match(line.text.rstrip()):
            end = _end_of(lines, at, _DESCRIPTION_LINE, 0)
            _take_description(lines[at:end], cluster)
        elif row := _listed(line):
            cluster.lines.append(row)
            line.text = ""
        at = end
    return cluster


def _end_of(lines: list[Line], start: int, belongs: re.Pattern[str], indent: int) -> int:
    for at in range(start + 1, len(lines)):
        text = lines[at].text[min(indent, lines[at].indent) :]
        if (
            lines[at].block != lines[start].block
            or not belongs.match(text)
            or text.startswith(("Name: ", "apiVersion"))
        ):
            return at
    return len(lines)


def _take_yaml(lines: list[Line], cluster: Cluster) -> None:
    """A manifest that is cut short or is a template stays, since its command may still be read as text."""
    import yaml

    before = len(cluster.launches), len(cluster.lines)
    try:
        cluster.add(yaml.safe_load("\n".join(line.text for line in lines)), lines[0].number)
    except (yaml.YAMLError, RecursionError, AttributeError, TypeError, ValueError):
        return
    if (len(cluster.launches), len(cluster.lines)) != before:
        clear(lines)


def _seconds(age: str | None) -> int:
    return sum(int(count) * _UNIT_SECONDS[unit] for count, unit in re.findall(r"(\d+)([smhdy])", age or ""))


def _event_line(event: re.Match[str]) -> str:
    seconds = max(_seconds(event["since"]) - _seconds(event["age"]), 0)
    return event_text(event["type"], event["reason"], int(event["count"] or 1), seconds, event["message"])


def _listed(line: Line) -> PodLine | None:
    if event := _LISTED_EVENT.match(line.text):
        return PodLine(
            line.number, None, event["name"] if event["object"].lower() == "pod" else None, _event_line(event)
        )
    if event := _DESCRIBED_EVENT.match(line.text):
        return PodLine(line.number, None, None, _event_line(event))
    if pod := _LISTED_POD.match(line.text):
        status = re.sub(r"\W", "", pod["status"])
        type_ = "Normal" if status in ("Running", "Completed", "Pending", "ContainerCreating") else "Warning"
        readiness = "ready" if pod["ready"] == pod["all"] else "not ready"
        text = f"{type_} {status}: pod is {readiness} (restart count {pod['restarts']})"
        return PodLine(line.number, None, pod["name"], text)
    return None


def _sections(lines: list[Line]) -> dict[str, tuple[str, list[Line]]]:
    """The least indented `Key: value` lines, each with the lines under it."""
    lines = [line for line in lines if line.text.strip()]
    sections: dict[str, tuple[str, list[Line]]] = {}
    inner: list[Line] = []
    indent = lines[0].indent if lines else 0
    for line in lines:
        if line.indent <= indent and ":" in line.text:
            key, _, value = line.text.strip().partition(":")
            sections[key] = value.strip(), (inner := [])
        else:
            inner.append(line)
    return sections


def _values(lines: list[Line]) -> dict[str, str]:
    return {key: value for key, (value, _) in _sections(lines).items()}


def _take_description(lines: list[Line], cluster: Cluster) -> None:
    top = _sections(lines)
    values = _values(lines)
    if not {"Containers", "State", "Last State", "Reason", "Events"} & set(top):
        return
    containers = _sections(top["Containers"][1]) if "Containers" in top else {"main": ("", lines)}
    described = [_container(name, inner) for name, (_, inner) in containers.items()]
    status = {"reason": values.get("Reason"), "message": values.get("Message"), "startTime": values.get("Start Time")}
    pod = {
        "metadata": {"name": values.get("Name")},
        "spec": {"containers": described},
        "status": status | {"containerStatuses": described},
    }
    first = len(cluster.lines)
    cluster.add(pod, next((line.number for line in lines if "State:" in line.text), lines[0].number))
    ended = max((row.at for row in cluster.lines[first:] if row.at and " exited with " in row.text), default=None)
    events = [(line.number, event) for line in lines if (event := _DESCRIBED_EVENT.match(line.text))]
    oldest = max((_seconds(event["since"] or event["age"]) for _, event in events), default=0)
    for number, event in events:
        at = ended or _after(values.get("Start Time"), oldest - _seconds(event["age"]))
        cluster.lines.append(PodLine(number, at, values.get("Name"), _event_line(event)))
    clear(lines)


def _after(start: str | None, seconds: int) -> datetime | None:
    """Events give only their age. The oldest is no older than the pod, so this is the earliest that one can be."""
    written = parse_time(start or "")
    return written[0] + timedelta(seconds=min(seconds, _UNIT_SECONDS["y"])) if written else None


def _container(name: str, lines: list[Line]) -> Json:
    """A container's description, as its spec and its status in one object."""
    sections, values = _sections(lines), _values(lines)

    def under(key: str) -> list[Line]:
        return sections.get(key, ("", []))[1]

    container: Json = {
        "name": name,
        "image": values.get("Image"),
        "args": [line.text.strip() for key in ("Command", "Args") for line in under(key)],
        "env": [{"name": k, "value": v} for k, v in _values(under("Environment")).items() if not v.startswith("<")],
        "resources": {"limits": _values(under("Limits"))},
        "ready": values.get("Ready") == "True",
        "restartCount": values.get("Restart Count"),
    }
    for probe in ("Liveness", "Startup", "Readiness"):
        figures = re.findall(r"\b(delay|timeout|period|failure)=(\d{1,9})", values.get(probe, ""))
        container[f"{probe.lower()}Probe"] = {_PROBE_FIELDS[key]: value for key, value in figures}
    for key, title in (("state", "State"), ("lastState", "Last State")):
        container[key] = {values.get(title, "").lower(): _state(under(title))}
    return container


def _state(lines: list[Line]) -> dict[str, Any]:
    # A termination message is printed as it is, at any indentation.
    fields = dict(re.findall(r"(?m)^ *(Reason|Exit Code|Started|Finished): +(.*\S)", "\n".join(x.text for x in lines)))
    code = fields.get("Exit Code", "")
    return {
        "reason": fields.get("Reason"), "exitCode": int(code) if re.fullmatch(r"[0-9]{1,4}", code) else None,
        "startedAt": fields.get("Started"), "finishedAt": fields.get("Finished"),
        "message": _values(lines).get("Message"),
    }  # fmt: skip
