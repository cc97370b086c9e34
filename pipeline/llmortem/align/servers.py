"""Which streams are one server. Files that sit together belong together, unless their content says otherwise."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from llmortem.align.fleet import Fleet, FleetServer, in_order
from llmortem.align.names import deployment_of, is_distinctive
from llmortem.align.streams import DAY_US, MINUTE_US, Stream
from llmortem.align.years import setting_for
from llmortem.settings import Settings

_SAME_CURVE, _CURVE_LEAD, _SAME_MINUTES = 0.9, 0.02, 0.8
_QUARTER_HOURS = range(-14 * 60, 14 * 60 + 1, 15)


def find_servers(streams: list[Stream], id_links: dict[int, set[int]], settings: Settings) -> Fleet:
    """`id_links` gives, for each stream, those that it shares a request with."""
    fleet, rest = Fleet(), []
    for stream in sorted(streams, key=lambda s: (s.span is None, s.span, s.home, s.stem, s.origin or "")):
        if setting := setting_for(settings, stream.path, stream.origin, stream.address):
            named = _only(server for server in fleet.servers if server.setting and server.setting.name == setting.name)
            fleet.add(stream, named).setting = setting
        else:
            rest.append(stream)
    # Logs say most about a server, so they go first, and each later kind looks for its place among them.
    _add_logs(fleet, list(filter(_is_server_log, rest)))
    rest = [stream for stream in rest if not _is_server_log(stream)]
    for stream in sorted(rest, key=lambda s: (not s.is_engine or s.role in ("log", "other"), s.role != "metrics")):
        if stream.is_engine and stream.role == "metrics":
            fleet.add(stream, _server_of_metrics(fleet, stream))
        elif stream.is_engine and stream.role in ("spans", "requests"):
            _share(fleet, stream, _servers_of_trace(fleet, stream, id_links.get(stream.id, set())))
        else:
            _share(fleet, stream, _servers_of_side_data(fleet, stream))
    return fleet


def _add_logs(fleet: Fleet, logs: list[Stream]) -> None:
    """`logs` are in the order of their starts. Each is compared only with the servers that it could continue."""
    # A copy ran at the same time as its original. Any other log must be named alike, and a pod's by its own name.
    running: dict[FleetServer, int] = {}
    alike: dict[object, set[FleetServer]] = defaultdict(set)
    configured = list(fleet.servers)
    for log in logs:
        place, is_pod = log.origin or (log.home,), bool(deployment_of(log.stem))
        running = {server: end for server, end in running.items() if log.span and end > log.span[0]}
        named_alike = [alike[log.stem], alike["no pod"]] if is_pod else [alike[place, "any"]]
        candidates = in_order([configured, running, *named_alike])
        server = fleet.add(log, next((server for server in reversed(candidates) if _continues(server, log)), None))
        alike[place, "any"].add(server)
        alike[log.stem if is_pod else "no pod"].add(server)
        if log.span:
            running[server] = max(running.get(server, 0), log.span[1])


def _only(servers: Iterable[FleetServer]) -> FleetServer | None:
    found = list(servers)
    return found[0] if len(found) == 1 else None


def _share(fleet: Fleet, stream: Stream, servers: list[FleetServer]) -> None:
    if len(servers) > 1:
        fleet.shared[stream] = servers
    else:
        fleet.add(stream, _only(servers))


def _is_server_log(stream: Stream) -> bool:
    shows_serving = len(stream.load.minutes) or stream.traffic.values.any()
    return stream.role == "log" and bool(stream.launch.starts or shows_serving)


def _misses_start(log: Stream, other: Stream) -> bool:
    """Whether `log` records starts, but not the one that the other log shows in the middle of it."""
    if not (log.span and log.launch.starts and other.launch.starts):
        return False
    start = other.launch.starts[0]
    is_inside = log.span[0] + MINUTE_US < start < log.span[1] - MINUTE_US
    return is_inside and all(abs(start - logged) > MINUTE_US for logged in log.launch.starts)


def _is_copy(one: Stream, other: Stream) -> bool:
    """Overlapping exports agree minute by minute, except where one of them begins or ends."""
    names_differ = one.origin and other.origin and one.origin != other.origin
    if names_differ or (one.pids and other.pids and not one.pids & other.pids) or not one.overlaps(other):
        return False
    if _misses_start(one, other) or _misses_start(other, one):
        return False
    pairs = [one.load.shared_values(other.load), one.traffic.shared_values(other.traffic)]
    inner = [(a[1:-1], b[1:-1]) if len(a) > 2 else (a, b) for a, b in pairs if len(a)]
    if not all(np.isclose(a, b).mean() >= _SAME_MINUTES for a, b in inner):
        return False
    # Two replicas under one steady load agree too, so logs that could be theirs must agree on a curve that moves.
    if one.role == "log" and (one.home != other.home or (one.launch.starts and other.launch.starts)):
        return any(a.std() > 0 for a, _ in inner)
    return any(a.any() for a, _ in inner) or one.span == other.span


def _clashes(server: FleetServer, stream: Stream) -> bool:
    """Whether the server already has such gauges, or a start, for that time from another process."""

    def is_rival(member: Stream) -> bool:
        both_have_gauges = len(member.load.minutes) and len(stream.load.minutes)
        return bool(both_have_gauges or (member.launch.starts and stream.launch.starts))

    return any(
        stream.overlaps(member) and is_rival(member) and not _is_copy(stream, member)
        for member in server.of_role(stream.role)
    )


def _continues(server: FleetServer, log: Stream) -> bool:
    logs = server.of_role("log")
    if any(_is_copy(log, member) for member in logs if member.home == log.home or member.root == log.root):
        return True
    is_named_alike = any(member.origin == log.origin and (member.home == log.home or log.origin) for member in logs)
    # Pods of one deployment follow each other under new names, and each is a server of its own.
    is_next_pod = all(
        member.stem != log.stem and deployment_of(member.stem) and deployment_of(log.stem) for member in logs
    )
    return is_named_alike and not is_next_pod and not _clashes(server, log) and server.serves(log.models)


def _by_label(fleet: Fleet, stream: Stream, near: list[FleetServer]) -> FleetServer | None:
    """The server that a stream names: by its pod or host, or by the words of its file's name."""
    if stream.origin is None:
        return _only(
            s for s in near if any(is_distinctive(log.stem) and log.stem in stream.stem for log in s.of_role("log"))
        )
    named = fleet.named(stream.origin)
    # Every machine has a localhost:8000, so an address names a server elsewhere only if there is none here.
    may_be_elsewhere = not near or ":" not in stream.origin
    return _only(server for server in named if server in near) or (_only(named) if may_be_elsewhere else None)


def _by_curve(stream: Stream, servers: list[FleetServer]) -> FleetServer | None:
    def correlation(server: FleetServer) -> float:
        logs = [log for log in server.of_role("log") if log.overlaps(stream, by_us=-DAY_US)]
        return max((log.load.correlation(stream.load, lag) for log in logs for lag in _QUARTER_HOURS), default=0)

    scores = {server: correlation(server) for server in servers}
    best = max(scores.values(), default=0)
    return (
        _only(server for server, score in scores.items() if score >= best - _CURVE_LEAD)
        if best >= _SAME_CURVE
        else None
    )


def _could_be_scraped(server: FleetServer, metrics: Stream) -> bool:
    def is_from_another_replica(member: Stream) -> bool:
        if member.origin and metrics.origin:
            is_same = member.origin == metrics.origin or (member.address and member.address == metrics.address)
            return not is_same and metrics.overlaps(member, by_us=0)
        # Unlabelled scrapes of two replicas run at once, and disagree. An export per metric is no scrape.
        are_scrapes = all(stream.origin is None and stream.is_scraped for stream in (member, metrics))
        return are_scrapes and metrics.overlaps(member) and not _is_copy(metrics, member)

    return server.serves(metrics.models) and not any(map(is_from_another_replica, server.of_role("metrics")))


def _server_of_metrics(fleet: Fleet, metrics: Stream) -> FleetServer | None:
    near = fleet.around(metrics)
    if named := _by_label(fleet, metrics, near):
        return named if named in near or not _clashes(named, metrics) else None
    in_reach = near or [
        server for server in fleet.servers if any(member.root == metrics.root for member in server.streams)
    ]
    free = [server for server in in_reach if _could_be_scraped(server, metrics)]
    port = (metrics.address or "").rpartition(":")[2]
    on_port = [server for server in free if any(member.launch.port == port for member in server.streams)]
    # A pod that names itself is not the pod of another name.
    is_pod = deployment_of(metrics.origin or "")
    unnamed = [
        server
        for server in free
        if not (is_pod and any(deployment_of(member.origin or "") for member in server.streams))
    ]
    return (near and (_only(on_port) or _only(unnamed))) or _by_curve(metrics, free)


def _servers_of_trace(fleet: Fleet, trace: Stream, links: set[int]) -> list[FleetServer]:
    near = fleet.around(trace)
    linked = [server for server in fleet.servers if any(log.id in links for log in server.of_role("log"))]
    linked_set = set(linked)
    if trace.role == "spans":
        by_pid = _only(s for s in near or linked if any(log.pids & trace.pids for log in s.of_role("log")))
        if server := _by_label(fleet, trace, near) or by_pid:
            return [server]
    serving = [server for server in near if server in linked_set or server.serves(trace.models)]
    if not serving and (alone := _only(near)) and alone.of_role("log"):
        # Responses that come with one server's log are about that server, whatever a gateway calls the model.
        is_then = trace.span is None or any(trace.overlaps(log, by_us=-DAY_US) for log in alone.of_role("log"))
        serving = near if is_then and (trace.span is None or not alone.of_role("requests", "spans")) else []
    candidates = serving or linked
    named = _by_label(fleet, trace, candidates) if len(candidates) > 1 else None
    return [named] if named else candidates


def _servers_of_side_data(fleet: Fleet, stream: Stream) -> list[FleetServer]:
    """A worker's or a host's log, another exporter's metrics, or a model's files."""
    near = fleet.around(stream)
    same_host = [s for s in near if stream.origin and any(label.startswith(f"{stream.origin}/") for label in s.labels)]
    same_file = [s for s in near if any(member.path == stream.path for member in s.streams)]
    if server := _by_label(fleet, stream, near) or _only(same_host) or _only(same_file) or _only(near):
        return [server]
    # An engine's errors must have a server to count on, even if it is not known which.
    return [] if stream.role == "log" and stream.is_engine else same_host or near
