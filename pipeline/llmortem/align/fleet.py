"""The servers that alignment has found so far, and their names."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from llmortem.align.names import deployment_of, is_distinctive, names_a_server
from llmortem.align.streams import Stream
from llmortem.settings import Server as ServerSetting
from llmortem.text.names import is_same_model, short_model


@dataclass(eq=False)
class FleetServer:
    number: int
    """Its place in the order in which servers were found."""
    streams: list[Stream] = field(default_factory=list)
    setting: ServerSetting | None = None
    name: str = ""
    deployment: str = ""
    labels: set[str] = field(default_factory=set)
    """Names by which another source may know it."""

    def of_role(self, *roles: str) -> list[Stream]:
        return [stream for stream in self.streams if stream.role in roles and stream.is_engine]

    @property
    def models(self) -> list[str]:
        return [model for stream in self.streams for model in stream.models]

    @property
    def origins(self) -> set[str | None]:
        return {stream.origin for stream in self.streams}

    def serves(self, models: list[str]) -> bool:
        """False only if both name their models, and none agree. An adapter goes by a name of its own."""
        if not models or not self.models or any(stream.launch.has_adapters for stream in self.streams):
            return True
        return any(is_same_model(one, other) for one in models for other in dict.fromkeys(self.models))


def in_order(groups: Iterable[Iterable[FleetServer]]) -> list[FleetServer]:
    return sorted({server for group in groups for server in group}, key=lambda server: server.number)


@dataclass
class Fleet:
    servers: list[FleetServer] = field(default_factory=list)
    shared: dict[Stream, list[FleetServer]] = field(default_factory=dict)
    """Streams that cover several servers, such as a client's trace behind a load balancer."""

    _in_home: dict[str, set[FleetServer]] = field(default_factory=lambda: defaultdict(set))
    _labelled: dict[str, set[FleetServer]] = field(default_factory=lambda: defaultdict(set))

    def add(self, stream: Stream, server: FleetServer | None = None) -> FleetServer:
        if server is None:
            server = FleetServer(len(self.servers))
            self.servers.append(server)
        server.streams.append(stream)
        self._in_home[stream.home].add(server)
        for label in filter(None, (stream.origin, stream.stem, *stream.home.split("/")[-2:])):
            server.labels.add(label)
            # The kubelet names a pod's folder NAMESPACE_POD_UID.
            for name in (label, *(f"_{part}_" for part in label.split("_")[1:-1])):
                self._labelled[name].add(server)
        return server

    def named(self, origin: str) -> list[FleetServer]:
        """The servers that have this pod's or host's name among their labels."""
        return in_order(self._labelled.get(name, ()) for name in (origin, origin.split(":")[0], f"_{origin}_"))

    def around(self, stream: Stream) -> list[FleetServer]:
        """The servers in its folder; else the pod that the folder is named after; else those below; else above."""
        if stream.home in self._in_home:
            return in_order([self._in_home[stream.home]])
        folder = stream.home.rpartition("/")[2]
        if deployment_of(folder) and (pods := [s for s in self.named(folder) if folder in s.origins]):
            return pods
        below = [home for home in self._in_home if home.startswith(stream.home + "/")]
        above = sorted((home for home in self._in_home if stream.home.startswith(home + "/")), key=len)
        return in_order(self._in_home[home] for home in below or above[-1:])

    def name_servers(self, earlier: Mapping[str, list[str]]) -> None:
        """`earlier` has the names that each source's servers had until now.

        Incident ids are made from the name, so a server keeps it when others arrive. Only its own data or a setting
        can rename it.
        """
        per_home = Counter(server.streams[0].home for server in self.servers)
        taken: set[str] = set()
        numbers: Counter[str] = Counter()

        def assign(server: FleetServer, name: str, deployment: str) -> None:
            server.name = name
            while server.name in taken:
                numbers[name] += 1
                server.name = f"{name}#{numbers[name] + 1}"
            server.deployment = deployment or server.name
            taken.add(server.name)

        def natural_names(server: FleetServer) -> tuple[str, str]:
            has_neighbours = per_home[server.streams[0].home] > 1
            return _names_from(server, _naming_streams(server)[0], has_neighbours=has_neighbours)

        for server in self.servers:
            if server.setting:
                assign(server, server.setting.name, server.setting.deployment or natural_names(server)[1])
        # A trace may have moved to another server, so a name goes with the log if there is one.
        for roles in (("log",), ("metrics",), ("requests", "spans")):
            for server in (server for server in self.servers if not server.name):
                names = [n for s in server.of_role(*roles) for source in s.sources for n in earlier.get(source, [])]
                fitting = _fitting_names(server) if names else {}
                if kept := next((n for n in names if n not in taken and _unnumbered(n) in fitting), None):
                    assign(server, kept, fitting[_unnumbered(kept)])
        for server in self.servers:
            if not server.name:
                assign(server, *natural_names(server))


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
    origin = "" if stream.role == "spans" else stream.origin or ""
    folder, stem = stream.home.rpartition("/")[2], stream.stem if stream.role == "log" else ""
    is_given = len(stream.home) == len(stream.root) and names_a_server(folder)
    folder = folder if len(stream.home) > len(stream.root) or is_given else ""
    model = short_model(server.models[0]) if server.models else ""
    pod = origin or (stem if has_neighbours or deployment_of(stem) else "") or folder
    name = pod or model or (stem if is_distinctive(stem) else "server")
    return name, stream.deployment or deployment_of(pod) or model
