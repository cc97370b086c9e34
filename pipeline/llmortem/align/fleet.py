"""The servers that alignment has found so far, and their names."""

from collections import Counter
from dataclasses import dataclass, field

from llmortem.align.names import deployment_of, is_distinctive, names_a_server
from llmortem.align.streams import Stream
from llmortem.names import is_same_model, short_model
from llmortem.settings import Server as ServerSetting


@dataclass(eq=False)
class Server:
    streams: list[Stream] = field(default_factory=list)
    setting: ServerSetting | None = None
    name: str = ""
    deployment: str = ""

    def of_role(self, *roles: str) -> list[Stream]:
        return [stream for stream in self.streams if stream.role in roles and stream.is_engine]

    @property
    def models(self) -> list[str]:
        return [model for stream in self.streams for model in stream.models]

    @property
    def labels(self) -> set[str]:
        """Names by which another source may know it."""
        return {label for s in self.streams for label in (s.origin, s.stem, *s.home.split("/")[-2:]) if label}

    def serves(self, models: list[str]) -> bool:
        """False only if both name their models, and none agree. An adapter goes by a name of its own."""
        if not models or not self.models or any(stream.launch.has_adapters for stream in self.streams):
            return True
        return any(is_same_model(one, other) for one in models for other in self.models)


@dataclass
class Fleet:
    servers: list[Server] = field(default_factory=list)
    shared: dict[Stream, list[Server]] = field(default_factory=dict)
    """Streams that cover several servers, such as a client's trace behind a load balancer."""

    def add(self, stream: Stream, server: Server | None = None) -> Server:
        if server is None:
            server = Server()
            self.servers.append(server)
        server.streams.append(stream)
        return server

    def around(self, stream: Stream) -> list[Server]:
        """The servers in its folder; else those below it; else those in the nearest folder above."""
        homes = {server: {member.home for member in server.streams} for server in self.servers}
        here = [server for server, folders in homes.items() if stream.home in folders]
        below = [
            server for server, folders in homes.items() if any(home.startswith(stream.home + "/") for home in folders)
        ]
        above = {s: len(home) for s, folders in homes.items() for home in folders if stream.home.startswith(home + "/")}
        return here or below or [server for server, depth in above.items() if depth == max(above.values())]

    def name_servers(self) -> None:
        """Data from another folder never renames a server, since incident ids are made from the name."""
        per_home = Counter(server.streams[0].home for server in self.servers)
        taken: Counter[str] = Counter()
        for server in sorted(self.servers, key=lambda server: server.setting is None):
            name, deployment = _natural_names(server, has_neighbours=per_home[server.streams[0].home] > 1)
            if server.setting:
                name, deployment = server.setting.name, server.setting.deployment or deployment
            taken[name] += 1
            server.name = name if taken[name] == 1 else f"{name}#{taken[name]}"
            server.deployment = deployment or server.name


def _natural_names(server: Server, *, has_neighbours: bool) -> tuple[str, str]:
    first = (server.of_role("log") or server.of_role("metrics") or server.streams)[0]
    origin = "" if first.role == "spans" else first.origin or ""
    folder, stem = first.home.rpartition("/")[2], first.stem if first.role == "log" else ""
    is_given = len(first.home) == len(first.root) and names_a_server(folder)
    folder = folder if len(first.home) > len(first.root) or is_given else ""
    model = short_model(server.models[0]) if server.models else ""
    pod = origin or (stem if has_neighbours or deployment_of(stem) else "") or folder
    name = pod or model or (stem if is_distinctive(stem) else "server")
    return name, deployment_of(pod) or model
