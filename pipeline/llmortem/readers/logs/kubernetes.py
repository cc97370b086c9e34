"""Kubernetes pods and events, as log lines of one form: `Warning Unhealthy (x21 over 2160 s): Liveness probe ...`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from llmortem.readers.logs.commands import SETTING_VARIABLE, Launch, read_command
from llmortem.readers.times import parse_time
from llmortem.text.names import CLUSTER_PROGRAMS
from llmortem.text.origins import Origin, read_origin

Json = dict[str, Any]
_PROBE_DEFAULTS = {"initialDelaySeconds": 0, "timeoutSeconds": 1, "periodSeconds": 10, "failureThreshold": 3}
_ENGINE_NAME = re.compile(r"vllm|sglang|trt-?llm")
# A listing of a namespace or a cluster shows other programs' troubles too.
_OTHER_PROGRAM = re.compile(
    rf"(?:^|-)(?:{CLUSTER_PROGRAMS}|kube|nginx|envoy|istio|exporter|router|gateway|epp|proxy|device-plugin|webui"
    r"|frontend)(?:-|$)"
)


class PodLine(NamedTuple):
    line: int
    at: datetime | None
    pod: str | None
    """As the text of an `Origin`."""
    text: str


@dataclass
class Cluster:
    """What a file says about pods. Objects are as `kubectl -o json` prints them."""

    lines: list[PodLine] = field(default_factory=list)
    launches: list[tuple[int, str | None, Launch]] = field(default_factory=list)

    def add(self, item: Json, line: int) -> None:
        if isinstance(item.get("items"), list):
            for inner in item["items"]:
                self.add(inner, line)
        elif about := item.get("involvedObject") or item.get("regarding"):
            pod = about.get("name") if about.get("kind", "Pod") == "Pod" else None
            self.lines.append(_event(item, line, _pod(pod, about)))
        else:
            self._add_workload(item, line)

    def about_servers(self) -> list[PodLine]:
        """The lines, without those of pods that are plainly some other program."""
        servers = {read_origin(pod).name for _, pod, _ in self.launches}
        pods = {read_origin(row.pod).name for row in self.lines if row.pod}
        pods = {pod for pod in pods if not _OTHER_PROGRAM.search(pod)}
        named = {pod for pod in pods if _ENGINE_NAME.search(pod)}
        kept = servers | (named or pods) | {""}
        return [row for row in self.lines if read_origin(row.pod).name in kept]

    def _add_workload(self, item: Json, line: int) -> None:
        spec, status = item.get("spec") or {}, item.get("status") or {}
        is_pod = item.get("kind", "Pod") == "Pod"
        metadata = item.get("metadata") or {}
        pod = _pod(metadata.get("name") if is_pod else None, metadata)
        containers = ((spec.get("template") or {}).get("spec") or spec).get("containers") or []
        launches = {container.get("name"): _launch(container) for container in containers}
        servers = {name: launch for name, launch in launches.items() if "engine" in launch}
        if not servers and not _OTHER_PROGRAM.search(read_origin(pod).name):
            servers = {name: launch for name, launch in launches.items() if not _OTHER_PROGRAM.search(str(name))}
        self.launches += [(line, pod, launch) for launch in list(servers.values())[:1] if launch]
        states = [s for s in status.get("containerStatuses") or [] if not servers or s.get("name") in servers]
        lines = [pair for state in states for pair in _container_lines(state)]
        if status.get("reason") and status.get("message"):
            changes = (_time(condition.get("lastTransitionTime")) for condition in status.get("conditions") or [])
            times = [at for at, _ in lines if at] or [at for at in (*changes, _time(status.get("startTime"))) if at]
            lines.insert(0, (max(times, default=None), f"Warning {status['reason']}: {status['message']}"))
        self.lines += [PodLine(line, at, pod, text) for at, text in lines]


def _pod(name: Any, reference: Json) -> str | None:
    return Origin(str(name), str(reference.get("namespace") or "")).text() if name else None


def _time(value: Any) -> datetime | None:
    written = parse_time(str(value)) if value else None
    return written[0] if written else None


def _event(event: Json, line: int, pod: str | None) -> PodLine:
    series = event.get("series") or {}
    count = series.get("count") or event.get("count") or event.get("deprecatedCount") or 1
    first = _time(event.get("firstTimestamp") or event.get("deprecatedFirstTimestamp") or event.get("eventTime"))
    last = _time(series.get("lastObservedTime") or event.get("lastTimestamp") or event.get("deprecatedLastTimestamp"))
    seconds = round((last - first).total_seconds()) if first and last else None
    text = event_text(event.get("type"), event.get("reason"), count, seconds, event.get("message") or event.get("note"))
    return PodLine(line, last or first or _time((event.get("metadata") or {}).get("creationTimestamp")), pod, text)


def event_text(type_: str | None, reason: str | None, count: int, seconds: int | None, message: str | None) -> str:
    repeats = "" if count == 1 else f" (x{count} over {seconds} s)" if seconds else f" (x{count})"
    return f"{type_ or 'Normal'} {reason or 'Event'}{repeats}: {' '.join(str(message or '').split())}"


def _container_lines(status: Json) -> Iterator[tuple[datetime | None, str]]:
    container, restarts = f"container {status.get('name')}", f"(restart count {status.get('restartCount') or 0})"
    states = [status.get(key) or {} for key in ("lastState", "state")]
    ended = None
    for end in filter(None, (state.get("terminated") for state in states)):
        started, ended = _time(end.get("startedAt")), _time(end.get("finishedAt"))
        lived = f" after {round((ended - started).total_seconds())} s" if started and ended else ""
        # With `terminationMessagePolicy: FallbackToLogsOnError`, this is the end of the container's log.
        yield from ((ended, text) for text in str(end.get("message") or "").splitlines())
        type_, reason = "Warning" if end.get("exitCode") else "Normal", end.get("reason") or "Error"
        yield ended, f"{type_} {reason}: {container} exited with code {end.get('exitCode')}{lived} {restarts}"
    waiting = states[1].get("waiting") or {}
    if waiting.get("reason") not in (None, "ContainerCreating", "PodInitializing"):
        yield ended, f"Warning {waiting['reason']}: {container} is waiting {restarts}"
    elif running := states[1].get("running"):
        readiness = "ready" if status.get("ready") else "not ready"
        yield _time(running.get("startedAt")), f"Normal Running: {container} is {readiness} {restarts}"


def _launch(container: Json) -> Launch:
    words = (str(word) for key in ("command", "args") for word in container.get(key) or [])
    launch = read_command(" ".join(words), str(container.get("image") or ""))
    for variable in container.get("env") or []:
        if re.fullmatch(SETTING_VARIABLE, str(variable.get("name"))) and variable.get("value") is not None:
            launch[variable["name"]] = str(variable["value"])
    for name in ("liveness", "startup", "readiness"):
        if probe := container.get(f"{name}Probe"):
            launch[f"{name}_probe"] = {key: int(probe.get(key) or value) for key, value in _PROBE_DEFAULTS.items()}
    if memory := ((container.get("resources") or {}).get("limits") or {}).get("memory"):
        launch["memory_limit"] = str(memory)
    return launch
