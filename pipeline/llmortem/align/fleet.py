"""The servers that alignment has found so far, indexed by folder and by name."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from llmortem.align.evidence import have_a_model_in_common
from llmortem.align.names import deployment_of, is_pod_name
from llmortem.align.streams import Stream
from llmortem.settings import Server as ServerSetting
from llmortem.text.origins import Origin


@dataclass(eq=False)
class FleetServer:
    number: int
    """Its place in the order in which servers were found."""
    streams: list[Stream] = field(default_factory=list)
    setting: ServerSetting | None = None
    who: Origin = field(default_factory=Origin)
    """Each field as the first of its streams to have it gave it."""
    name: str = ""
    deployment: str = ""
    role: str | None = None

    def of_role(self, *roles: str) -> list[Stream]:
        return [stream for stream in self.streams if stream.role in roles and stream.is_engine]

    @property
    def models(self) -> list[str]:
        return [model for stream in self.streams for model in stream.models]

    def serves(self, models: list[str]) -> bool:
        """False only if both name their models, and none agree. An adapter goes by a name of its own."""
        if not models or not self.models or any(stream.launch.has_adapters for stream in self.streams):
            return True
        return have_a_model_in_common(models, self.models)

    def contradicts(self, who: Origin) -> bool:
        return self.who.contradicts(who)

    def is_another_pod_than(self, pod: str) -> bool:
        """By its own pod's name, or by its log's file being named after a sibling of that pod."""
        if is_pod_name(self.who.name):
            return self.who.name != pod
        deployment = deployment_of(pod)
        return bool(deployment) and any(s.stem != pod and deployment_of(s.stem) == deployment for s in self.streams)


def in_order(groups: Iterable[Iterable[FleetServer]]) -> list[FleetServer]:
    return sorted({server for group in groups for server in group}, key=lambda server: server.number)


def _index() -> dict[str, dict[FleetServer, None]]:
    return defaultdict(dict)


@dataclass
class Fleet:
    servers: list[FleetServer] = field(default_factory=list)
    shared: dict[Stream, list[FleetServer]] = field(default_factory=dict)
    """Streams that cover several servers, such as a client's trace behind a load balancer, or none."""
    server_of: dict[int, FleetServer] = field(default_factory=dict)
    """By the id of a stream."""

    _in_home: dict[str, dict[FleetServer, None]] = field(default_factory=_index)
    _in_root: dict[str, dict[FleetServer, None]] = field(default_factory=_index)
    _labelled: dict[str, dict[FleetServer, None]] = field(default_factory=_index)

    def add(self, stream: Stream, server: FleetServer | None = None) -> FleetServer:
        if server is None:
            server = FleetServer(len(self.servers))
            self.servers.append(server)
        if not server.streams or stream.is_server_log or (stream.is_engine and stream.role == "metrics"):
            name, namespace, cluster, replica = (a or b for a, b in zip(server.who[:4], stream.who[:4], strict=True))
            server.who = Origin(name, namespace, cluster, replica)
        server.streams.append(stream)
        self.server_of[stream.id] = server
        self._in_home[stream.home][server] = self._in_root[stream.root][server] = None
        address = stream.address if stream.is_engine else None
        for label in filter(None, (stream.who.name, address, stream.stem, *stream.home.split("/")[-2:])):
            self._labelled[label][server] = None
        return server

    def named(self, name: str) -> list[FleetServer]:
        """The servers that have this pod, host or address in their labels, or as the name of a file or folder."""
        return in_order(self._labelled.get(label, ()) for label in (name, name.split(":")[0]))

    def under(self, root: str) -> list[FleetServer]:
        return list(self._in_root.get(root, ()))

    def is_near(self, server: FleetServer, stream: Stream) -> bool:
        return server in (self._in_home.get(stream.home) or self.around(stream))

    def around(self, stream: Stream) -> list[FleetServer]:
        """The servers in its folder; else the pod that the folder is named after; else those below; else above."""
        if stream.home in self._in_home:
            return list(self._in_home[stream.home])
        folder = stream.home.rpartition("/")[2]
        if deployment_of(folder) and (pods := [s for s in self.named(folder) if s.who.name == folder]):
            return pods
        below = [home for home in self._in_home if home.startswith(stream.home + "/")]
        above = sorted((home for home in self._in_home if stream.home.startswith(home + "/")), key=len)
        return in_order(self._in_home[home] for home in below or above[-1:])
