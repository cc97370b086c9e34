"""The name of each server and of its deployment, and its role there."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping

from llmortem.align.fleet import Fleet, FleetServer
from llmortem.align.names import deployment_of, is_distinctive, is_pod_name, names_a_server
from llmortem.align.streams import Stream
from llmortem.text.names import short_model
from llmortem.text.origins import PREFIX, SHARED, Origin

_ROLE_WORD = re.compile(r"(?i)(prefill|decode)r?")
# llm-d's `llm_d_ai_role`, SGLang's `engine_type` and Dynamo's `dynamo_component`.
_ROLE_LABEL = re.compile(r"role$|^engine_type$|component$")


def name_servers(fleet: Fleet, earlier: Mapping[str, set[str]]) -> None:
    """`earlier` has the names that each source's servers had until now.

    Incident ids are made from the name, so a server keeps it when others arrive. Only its own data or a setting
    can rename it.
    """
    per_home = Counter(server.streams[0].home for server in fleet.servers)
    natural = {
        server: _names_from(server, _naming_streams(server)[0], has_neighbours=per_home[server.streams[0].home] > 1)
        for server in fleet.servers
    }
    qualified = _tell_namesakes_apart({server: name for server, (name, _) in natural.items()})
    taken: set[str] = set()
    numbers: Counter[str] = Counter()

    def assign(server: FleetServer, name: str, deployment: str) -> None:
        server.name = name
        while server.name in taken:
            numbers[name] += 1
            server.name = f"{name}#{numbers[name] + 1}"
        server.deployment = deployment or server.name
        taken.add(server.name)

    for server in fleet.servers:
        if server.setting:
            assign(server, server.setting.name, server.setting.deployment or natural[server][1])
    # A trace may have moved to another server, so a name goes with the log if there is one.
    for roles in (("log",), ("metrics",), ("requests", "spans")):
        for is_sure in (True, False):
            for server in (server for server in fleet.servers if not server.name):
                names = [name for s in server.of_role(*roles) for name in _earlier_names(s, earlier, is_sure=is_sure)]
                fitting = _fitting_names(server) if names else {}
                # A name may have been lengthened to tell namesakes apart.
                fits = ((n, base) for n in names for base in fitting if f"/{base}/" in f"/{_unnumbered(n)}/")
                if kept := next(((name, fitting[base]) for name, base in fits if name not in taken), None):
                    assign(server, *kept)
    for server in fleet.servers:
        if not server.name:
            assign(server, qualified[server], natural[server][1])
    _assign_roles(fleet.servers)
    _split_deployments([server for server in fleet.servers if not (server.setting and server.setting.deployment)])


def _earlier_names(stream: Stream, earlier: Mapping[str, set[str]], *, is_sure: bool) -> list[str]:
    """A file's end is read again when it grows, and then only its source remembers the name."""
    if is_sure or stream.was_server:
        return [stream.was_server] if stream.was_server else []
    known = [earlier.get(source, set()) for source in stream.sources]
    return [name for names in known for name in (names if len(names) == 1 else names & {stream.who.name})]


def _unnumbered(name: str) -> str:
    return re.sub(r"#\d+$", "", name)


def _naming_streams(server: FleetServer) -> list[Stream]:
    return server.of_role("log") or server.of_role("metrics") or server.streams


def _fitting_names(server: FleetServer) -> dict[str, str]:
    """Each name that the server's data could give it, whoever its neighbours are, with the deployment."""
    return dict(
        _names_from(server, stream, has_neighbours=has_neighbours)
        for stream in reversed(_naming_streams(server))
        for has_neighbours in (False, True)
    )


def _names_from(server: FleetServer, stream: Stream, *, has_neighbours: bool) -> tuple[str, str]:
    """The server's name and its deployment's: from its pod, its file, its folder or its model, in that order."""
    who = Origin() if stream.role == "spans" else stream.who
    folder, stem = stream.home.rpartition("/")[2], stream.stem if stream.role == "log" else ""
    is_given = len(stream.home) == len(stream.root) and names_a_server(folder)
    folder = folder if len(stream.home) > len(stream.root) or is_given else ""
    model = short_model(server.models[0]) if server.models else ""
    prefix = dict(who.marks).get(PREFIX, "")
    # `server2` tells a server from its neighbours, where a plain `server` says less than the folder does.
    is_telling = has_neighbours and (is_distinctive(stem) or bool(re.search(r"\d", stem)) or not folder)
    pod = who.name or (stem if is_telling or deployment_of(stem) else "") or folder
    name = pod or model or (stem if is_distinctive(stem) else "server")
    deployment = stream.deployment or deployment_of(pod) or model
    if prefix == SHARED:
        return f"{name}/{SHARED}", ""
    if prefix and has_neighbours and not who.name:
        ray_deployment = prefix.partition(" pid=")[0] if " pid=" in prefix and "APIServer" not in prefix else ""
        return prefix, ray_deployment or deployment or name
    return (f"{name}/{who.replica}", deployment or name) if who.replica else (name, deployment)


def _tell_namesakes_apart(names: dict[FleetServer, str]) -> dict[FleetServer, str]:
    """Add what differs between servers of one name: `prod/chat-0`, or `chat-0/tenant=a`."""
    namesakes: dict[str, list[FleetServer]] = defaultdict(list)
    for server, name in names.items():
        namesakes[name].append(server)
    qualified = dict(names)
    for name, servers in ((name, servers) for name, servers in namesakes.items() if len(servers) > 1):
        scopes = _scopes(servers)
        for scope in set(scopes.values()):
            marks = {s: dict(_naming_streams(s)[0].who.marks) for s in servers if scopes[s] == scope}
            counts = {key: len({m[key] for m in marks.values() if key in m}) for one in marks.values() for key in one}
            key = max(sorted(counts), key=lambda key: (counts[key], key in ("container", PREFIX)), default="")
            folders = {server: server.streams[0].home.rpartition("/")[2] for server in marks}
            has_own_folders = len(set(folders.values()) - {name}) == len(marks) > 1
            is_by_folder = has_own_folders and is_pod_name(name) and counts.get(key, 0) < 2
            for server, own in marks.items():
                mark = f"/{key}={own[key]}" if counts.get(key, 0) > 1 and key in own else ""
                qualified[server] = f"{folders[server]}/{name}" if is_by_folder else f"{scope}{name}{mark}"
    return qualified


def _scopes(servers: list[FleetServer]) -> dict[FleetServer, str]:
    """Each one's cluster and namespace as the start of a name, as far as they differ among these."""
    scopes = dict.fromkeys(servers, "")
    for field in ("cluster", "namespace"):
        values = {server: getattr(server.who, field) for server in servers}
        if len(set(values.values()) - {""}) > 1:
            scopes = {
                server: f"{scopes[server]}{value}/" if value else scopes[server] for server, value in values.items()
            }
    return scopes


def _by_deployment(servers: list[FleetServer], *, ignoring_role: bool = False) -> dict[str, list[FleetServer]]:
    groups: dict[str, list[FleetServer]] = defaultdict(list)
    for server in servers:
        name = server.deployment
        groups[re.sub(r"[-_.](?=[-_.]|$)|^[-_.]", "", _ROLE_WORD.sub("", name)) if ignoring_role else name].append(
            server
        )
    return groups


def _split_deployments(servers: list[FleetServer]) -> None:
    """Staging's replicas are not production's. Those that had the name first keep it."""
    for name, members in _by_deployment(servers).items():
        scopes = _scopes(members)
        holders = {scopes[s] for s in members if any(stream.was_deployment == name for stream in s.streams)} - {""}
        for server in (server for server in members if {scopes[server]} != holders):
            server.deployment = scopes[server] + name


def _assign_roles(servers: list[FleetServer]) -> None:
    """Prefill and decode servers are one deployment. A name gives a role only if both kinds serve at once."""
    for name, members in _by_deployment(servers, ignoring_role=True).items():
        stated = {server: _stated_role(server) for server in members}
        roles = {server: stated[server] or _suggested_role(server) for server in members}
        prefills = [server for server in members if roles[server] == "prefill"]
        for server in members:
            # KServe marks only its prefill pods.
            if prefills and not roles[server] and server.deployment == name != prefills[0].deployment:
                roles[server] = "decode"
        decodes = [server for server in members if roles[server] == "decode"]
        is_split = any(a.overlaps(b) for p in prefills for d in decodes for a in p.streams for b in d.streams)
        shared = name or next((short_model(s.models[0]) for s in members if s.models), "server")
        for server in members:
            server.role = roles[server] if is_split else stated[server]
            if is_split and server.role and not (server.setting and server.setting.deployment):
                server.deployment = shared


def _stated_role(server: FleetServer) -> str | None:
    labels = (value for stream in server.streams for key, value in stream.who.marks if _ROLE_LABEL.search(key))
    stated = (*(stream.launch.role for stream in server.streams), *labels)
    return next((role for role in stated if role in ("prefill", "decode")), None)


def _suggested_role(server: FleetServer) -> str | None:
    stream = _naming_streams(server)[0]
    for name in (server.name, stream.stem, stream.home.rpartition("/")[2]):
        if len(words := {word.lower() for word in _ROLE_WORD.findall(name)}) == 1:
            return str(words.pop())
    return {"kv_producer": "prefill", "kv_consumer": "decode"}.get(stream.launch.role or "")
