"""Which streams are one server. Logs say most about a server, so each later kind looks for its place among them."""

import re
from collections import defaultdict, deque
from collections.abc import Iterable
from functools import cache

from llmortem.align.curves import DAY_US
from llmortem.align.evidence import Link, LogEvidence, are_scraped_apart, ran_at_once
from llmortem.align.fleet import Fleet, FleetServer, in_order
from llmortem.align.names import deployment_of, is_address, is_distinctive, is_pod_name
from llmortem.align.streams import Stream
from llmortem.align.years import setting_for
from llmortem.settings import Settings
from llmortem.text.origins import PREFIX, ROUTER, SHARED

_SAME_CURVE, _CURVE_LEAD = 0.9, 0.02
_QUARTER_HOURS = range(-14 * 60, 14 * 60 + 1, 15)
# A copy under another name is compared with this many logs that began before it, so that cost follows their number.
_MOST_ORIGINALS = 16
_EXPORTER_POD = re.compile(r"exporter|dcgm|cadvisor")


def find_servers(
    streams: list[Stream], id_links: dict[int, set[int]], evidence: LogEvidence, settings: Settings
) -> Fleet:
    """`id_links` gives, for each stream, those that it shares a request with."""
    fleet, rest, unclaimed = Fleet(), [], []
    configured: dict[str, FleetServer] = {}
    for stream in sorted(streams, key=lambda s: (s.span is None, s.span, s.home, s.stem, s.who)):
        if ROUTER in dict(stream.who.marks):
            fleet.shared[stream] = []
        elif (PREFIX, SHARED) in stream.who.marks:
            unclaimed.append(stream)
        elif setting := setting_for(settings, stream.path, stream.who, stream.address):
            configured[setting.name] = fleet.add(stream, configured.get(setting.name))
            configured[setting.name].setting = setting
        else:
            rest.append(stream)
    _add_logs(fleet, sorted((s for s in rest if s.is_server_log), key=lambda s: s.is_fragment), evidence)
    _add_metrics(fleet, [stream for stream in rest if stream.is_engine and stream.role == "metrics"])
    for trace in (stream for stream in rest if stream.is_engine and stream.role in ("spans", "requests")):
        _share(fleet, trace, _servers_of_trace(fleet, trace, id_links.get(trace.id, set())))
    pods = {deployment_of(member.who.name) for server in fleet.servers for member in server.streams} - {None}
    has_engines = bool(fleet.servers)
    for stream in rest:
        if stream.is_server_log or (stream.is_engine and stream.role in ("metrics", "spans", "requests")):
            continue
        if named := _named_servers(fleet, stream):
            _share(fleet, stream, named)
        elif stream.role == "log" and stream.is_active:
            # A router's access lines must not be counted as those of the engine behind it.
            fleet.add(stream)
        elif deployment_of(stream.who.name) in pods:
            # A replica that never came up may show only in its events, or in kube-state-metrics.
            fleet.add(stream)
        elif has_engines and _is_about_another_program(fleet, stream):
            fleet.shared[stream] = []
        else:
            _share(fleet, stream, _servers_of_side_data(fleet, stream))
    # These come last, so that nothing joins them.
    for stream in unclaimed:
        fleet.add(stream)
    return fleet


def _only(servers: Iterable[FleetServer]) -> FleetServer | None:
    found = list(servers)
    return found[0] if len(found) == 1 else None


def _share(fleet: Fleet, stream: Stream, servers: list[FleetServer]) -> None:
    if len(servers) > 1:
        fleet.shared[stream] = servers
    else:
        fleet.add(stream, _only(servers))


def _add_logs(fleet: Fleet, logs: list[Stream], evidence: LogEvidence) -> None:
    """Whole logs come in the order of their starts, and then fragments. Each meets only servers that it could join."""
    unnamed: dict[str, set[FleetServer]] = defaultdict(set)
    latest: deque[FleetServer] = deque(maxlen=_MOST_ORIGINALS)
    configured = list(fleet.servers)
    for log in logs:
        pod = log.who.name or (log.stem if deployment_of(log.stem) else "")
        beside = unnamed[log.home] if pod and not log.is_fragment else fleet.around(log)
        candidates = in_order([configured, latest, beside, fleet.named(pod)])
        links = {server: _link(server, log, evidence) for server in candidates}
        best = max(links.values(), default=Link.NONE)
        server = fleet.add(log, _only(server for server, link in links.items() if link == best) if best else None)
        if not pod:
            unnamed[log.home].add(server)
        if not log.who.name:
            latest.append(server)


def _link(server: FleetServer, log: Stream, evidence: LogEvidence) -> Link:
    logs = [member for member in server.streams if member.is_server_log]
    if not server.serves(log.models) or server.contradicts(log.who):
        return Link.NONE
    link = max((evidence.link(log, member) for member in logs), default=Link.NONE)
    return link if link and not any(evidence.contradicts(log, member) for member in logs) else Link.NONE


def _named_servers(fleet: Fleet, stream: Stream) -> list[FleetServer]:
    """The servers that a stream names: by its pod or host, or by the words of its file's name."""
    who = stream.who
    if not who.name:
        near = fleet.around(stream)
        return [
            s for s in near if any(is_distinctive(log.stem) and log.stem in stream.stem for log in s.of_role("log"))
        ]
    named = [server for server in fleet.named(who.name) if not server.contradicts(who._replace(name=""))]
    if not named and stream.role == "log" and re.fullmatch(r".+-\d+-\d+", who.name):
        # A LeaderWorkerSet's workers are named after their leader.
        return _named_servers(fleet, stream.renamed(who.name.rpartition("-")[0]))
    if is_address(who.name) and (near := fleet.around(stream)):
        # Every machine has a localhost:8000, so an address names a server elsewhere only if there is none here.
        named = [server for server in named if server in near]
    if len(named) > 1:
        named = [s for s in named if fleet.is_near(s, stream)] or named
        named = [s for s in named if any(who.namespace in member.home.split("/") for member in s.streams)] or named
        named = [s for s in named if not all(who.differing_marks(member.who) for member in s.streams)] or named
    return named


def _add_metrics(fleet: Fleet, streams: list[Stream]) -> None:
    """Metrics join a log by a name or a port, as the only two in a folder, or by their curves."""
    # A pod's name is the surest, and an export without gauges can only follow one that has them.
    streams.sort(key=lambda s: (not s.who.name, is_address(s.who.name), not s.has_load))
    options = {metrics: _logged_servers(fleet, metrics) for metrics in streams}
    claims: dict[FleetServer, list[Stream]] = defaultdict(list)
    for metrics, (servers, _) in options.items():
        for option in servers:
            claims[option].append(metrics)
    likeness = cache(_likeness)

    def rivals(metrics: Stream, server: FleetServer) -> Iterable[Stream]:
        others = (other for other in claims[server] if other is not metrics)
        return (other for other in others if ran_at_once(metrics, other) and are_scraped_apart(metrics, other))

    def by_curve(metrics: Stream, servers: list[FleetServer]) -> FleetServer | None:
        best = max((likeness(metrics, server) for server in servers), default=0)
        server = _only(server for server in servers if likeness(metrics, server) >= best - _CURVE_LEAD)
        if server is None or best < _SAME_CURVE:
            return None
        return (
            None if any(likeness(other, server) >= best - _CURVE_LEAD for other in rivals(metrics, server)) else server
        )

    for metrics, (servers, is_pointed_at) in options.items():
        servers = [server for server in servers if _has_room(server, metrics)]
        server = _only(servers) if is_pointed_at else None
        # Metrics in a folder of their own, with no log, are no rival to those beside one.
        if server is None or any(options[other][1] for other in rivals(metrics, server)):
            server = by_curve(metrics, servers)
        fleet.add(metrics, server or _scraped_server(fleet, metrics))


def _has_room(server: FleetServer, metrics: Stream) -> bool:
    return not any(are_scraped_apart(metrics, member) for member in server.of_role("metrics"))


def _logged_servers(fleet: Fleet, metrics: Stream) -> tuple[list[FleetServer], bool]:
    """The servers that these metrics may be from, and whether a name, a port or a folder points to them."""
    if named := _named_servers(fleet, metrics):
        return named, True
    near = fleet.around(metrics)
    pod = metrics.who.name if is_pod_name(metrics.who.name) else ""
    free = [
        server
        for server in near or fleet.under(metrics.root)
        if not (pod and server.is_another_pod_than(pod))
        and not server.contradicts(metrics.who._replace(name=""))
        and server.serves(metrics.models)
    ]
    port = (metrics.address or "").rpartition(":")[2]
    on_port = [server for server in free if any(member.launch.port == port for member in server.streams)]
    return on_port or free, bool(near)


def _likeness(metrics: Stream, server: FleetServer) -> float:
    scores = [0.0]
    for log in server.of_role("log"):
        if metrics.is_settled and log.is_settled:
            scores.append(float(metrics.was_server == log.was_server))
        elif metrics.has_load and log.has_load and log.overlaps(metrics, by_us=-DAY_US):
            lags = (0,) if log.clocks == metrics.clocks == {"utc"} else _QUARTER_HOURS
            scores += [log.load.correlation(metrics.load, lag) for lag in lags]
    return max(scores)


def _scraped_server(fleet: Fleet, metrics: Stream) -> FleetServer | None:
    """The server that other exports of these metrics went to."""
    name = metrics.who.name
    is_local = not name or is_address(name)
    servers = [
        server
        for server in (fleet.named(name) if name else fleet.around(metrics))
        if server.of_role("metrics")
        and (not is_local or fleet.is_near(server, metrics) or not server.of_role("log"))
        and (name or not server.of_role("log"))
        and server.serves(metrics.models)
        and _has_room(server, metrics)
    ]
    twins = [s for s in servers if any(m.who == metrics.who and m.home == metrics.home for m in s.streams)]
    # After a restart a pod has a new address, but stays in its container.
    same_container = [s for s in servers if "container" not in metrics.who.differing_marks(s.streams[-1].who)]
    return _only(twins) or _only(servers) or _only(same_container)


def _servers_of_trace(fleet: Fleet, trace: Stream, links: set[int]) -> list[FleetServer]:
    near = fleet.around(trace)
    linked = in_order([(fleet.server_of[id_] for id_ in links if id_ in fleet.server_of)])
    linked = [server for server in linked if any(log.id in links for log in server.of_role("log"))]
    linked_set = set(linked)
    if trace.role == "spans":
        by_pid = _only(s for s in near or linked if any(log.pids & trace.pids for log in s.of_role("log")))
        if server := _only(_named_servers(fleet, trace)) or by_pid:
            return [server]
    serving = [server for server in near if server in linked_set or server.serves(trace.models)]
    if not serving and (alone := _only(near)) and alone.of_role("log"):
        # Responses that come with one server's log are about that server, whatever a gateway calls the model.
        is_then = trace.span is None or any(trace.overlaps(log, by_us=-DAY_US) for log in alone.of_role("log"))
        serving = near if is_then and (trace.span is None or not alone.of_role("requests", "spans")) else []
    candidates = serving or linked
    named = _only(s for s in _named_servers(fleet, trace) if s in candidates) if len(candidates) > 1 else None
    return [named] if named else candidates


def _is_about_another_program(fleet: Fleet, stream: Stream) -> bool:
    """A cluster's exporters describe all of its pods. Only a server whose pod is unknown may be one of them."""
    pod = stream.who.name
    if stream.role != "metrics" or not is_pod_name(pod) or _EXPORTER_POD.search(pod):
        return False
    return all(s.is_another_pod_than(pod) or s.contradicts(stream.who._replace(name="")) for s in fleet.around(stream))


def _servers_of_side_data(fleet: Fleet, stream: Stream) -> list[FleetServer]:
    """A worker's or a host's log, another exporter's metrics, or a model's files."""
    near = fleet.around(stream)
    if stream.role == "log":
        near = [server for server in near if not server.contradicts(stream.who._replace(name=""))]
    host = f"{stream.who.name}/"
    same_host = [s for s in near if any(member.who.name.startswith(host) for member in s.streams)]
    same_file = [s for s in near if any(member.path == stream.path for member in s.streams)]
    if server := _only(same_host) or _only(same_file) or _only(near):
        return [server]
    # An engine's errors must have a server to count on, even if it is not known which.
    return [] if stream.role == "log" and stream.is_engine else same_host or near
