"""The settings of llmortem.toml. Each field's description is also its documentation."""

import difflib
import os
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args
from zoneinfo import ZoneInfo

import regex
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, model_validator

from llmortem.catalog import CAUSES
from llmortem.errors import LlmortemError
from llmortem.text.names import expanded, public_name

CONFIG_NAME = "llmortem.toml"
DEFAULT_LAKE = "llmortem-lake"
MIB = 1 << 20
ModelT = TypeVar("ModelT", bound=BaseModel)


def _known_zone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ValueError(f"{name!r} is not an IANA time zone; use a name such as 'Europe/Berlin'") from None
    return name


def _valid_pattern(pattern: str) -> str:
    try:
        regex.compile(pattern)
    except regex.error as error:
        raise ValueError(f"not a regular expression: {error}") from None
    return pattern


def _known_cause(cause: str) -> str:
    if cause not in CAUSES:
        raise ValueError(f"{cause!r} is not a cause id; `llmortem causes` lists them")
    return cause


def _load_causes(folders: list[str], info: ValidationInfo) -> list[str]:
    """The user's causes must be known before the keys that name a cause are checked."""
    start = (info.context or {}).get("folder", Path.cwd())
    folders = [os.path.normpath(start / os.path.expanduser(folder)) for folder in folders]  # noqa: PTH111
    CAUSES.use_folders(folders)
    return folders


def _variable_name(name: str) -> str:
    # The value is not repeated, since the likely mistake is to give the secret itself.
    if not (name.isascii() and name.isidentifier()):
        raise ValueError("give the name of an environment variable, such as SLACK_URL, and put the value there")
    return name


def _web_address(url: str) -> str:
    if not regex.fullmatch(r"https?://\S+", url):
        raise ValueError("give an address that starts with http:// or https://")
    return url


VariableName = Annotated[str, AfterValidator(_variable_name)]
WebAddress = Annotated[str, AfterValidator(_web_address)]
NotifyEvent = Literal["incident", "follow_up", "rollout", "quiet", "failure", "weekly"]
Zone = Annotated[str, AfterValidator(_known_zone)]
CauseId = Annotated[str, AfterValidator(_known_cause)]
Share = Annotated[float, Field(gt=0, le=1)]
Positive = Annotated[float, Field(gt=0)]
Tenant = Annotated[str, Field(pattern=r"^[A-Za-z0-9!_.*'()|-]+$")]
Count = Annotated[int, Field(ge=1)]
TraceField = Literal[
    "request_id", "started_at", "ended_at", "latency_s", "latency_ms", "ttft_s", "ttft_ms", "model", "caller", "url",
    "http_status", "error", "content", "reasoning", "finish_reason", "prompt_tokens", "completion_tokens",
    "max_tokens", "temperature", "request", "response", "cached_tokens",
]  # fmt: skip


class SettingsTable(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)


class InputPath(SettingsTable):
    path: str
    """A file, folder, glob or fsspec URL."""
    quiet_after_hours: Positive = 3
    """The source counts as quiet when its newest record is older than this."""


class Prometheus(SettingsTable):
    url: str
    """The server's base URL, without credentials."""
    selector: str = '{__name__=~"(ray_|kserve_)?vllm[:_].*|sglang[:_].*|trtllm[:_].*"}'
    """The engine's series."""
    related_series: bool = True
    """Whether to fetch the same pods' process, GPU and container series too."""
    tenant: Tenant | None = None
    """Sent as `X-Scope-OrgID`."""
    backfill_hours: Positive = 24
    """How far back the first fetch reaches."""
    window_minutes: Positive = 30
    """The span of one query. It is halved if the server refuses or times out."""
    token_env: str = "LLMORTEM_PROMETHEUS_TOKEN"
    """The environment variable that holds a bearer token."""
    basic_auth_env: str = "LLMORTEM_PROMETHEUS_BASIC_AUTH"
    """The environment variable that holds `user:password`."""
    quiet_after_hours: Positive = 3
    """The source counts as quiet when its newest record is older than this."""

    @property
    def source_name(self) -> str:
        return public_name(self.url) + (f"#{self.tenant}" if self.tenant else "")


class Loki(SettingsTable):
    url: str
    """The server's base URL, without credentials."""
    selector: str | None = None
    """The engine's streams. Unset, they are searched for."""
    events_selector: str = '{job=~".*(kubernetes[-_/.]events|eventhandler|event-exporter).*"}'
    """The streams that hold Kubernetes events. "" fetches none."""
    deployment_label: str | None = None
    """The label that names a pod's deployment, if it is not a usual one."""
    tenant: Tenant | None = None
    """Sent as `X-Scope-OrgID`."""
    lag_minutes: Annotated[float, Field(ge=0)] = 10
    """How much of the latest time is fetched again whole."""
    backfill_hours: Positive = 24
    """How far back the first fetch reaches."""
    window_minutes: Positive = 30
    """The span of one query. It is halved if the server refuses or times out."""
    token_env: str = "LLMORTEM_LOKI_TOKEN"
    """The environment variable that holds a bearer token."""
    basic_auth_env: str = "LLMORTEM_LOKI_BASIC_AUTH"
    """The environment variable that holds `user:password`."""
    quiet_after_hours: Positive = 3
    """The source counts as quiet when its newest record is older than this."""

    @property
    def source_name(self) -> str:
        """One gateway may serve both Prometheus and Loki."""
        return f"{public_name(self.url)}/loki" + (f"#{self.tenant}" if self.tenant else "")


class Server(SettingsTable):
    name: str
    """The name to show."""
    match: list[str]
    """Globs for its files' paths, or for its pod, instance or compose names."""
    deployment: str | None = None
    """The deployment that it is a replica of."""
    timezone: Zone | None = None
    """The zone of its times that carry none."""
    year: Annotated[int, Field(ge=2000, le=2200)] | None = None
    """The year in which its logs begin."""


class TraceMapping(SettingsTable):
    match: str
    """A glob for the JSON Lines, CSV or Parquet files that this mapping reads."""
    fields: dict[TraceField, str]
    """llmortem's field names, each with your column or dotted JSON path."""


class UserSignature(SettingsTable):
    pattern: Annotated[str, AfterValidator(_valid_pattern)]
    """A regular expression, searched for in log messages before the built-in signatures."""
    cause: CauseId
    """The cause that a match points to."""
    note: str = ""
    """Words to put before the matched line in the evidence."""


class Notify(SettingsTable):
    url_env: VariableName
    """The environment variable that holds an Apprise URL, or Alertmanager's address."""
    kind: Literal["apprise", "alertmanager"] = "apprise"
    """Which it holds: "apprise" or "alertmanager"."""
    name: Annotated[str, Field(max_length=60)] | None = None
    """The entry's name, by default its `url_env`. Under a new name, everything is sent again."""
    events: list[NotifyEvent] = list(get_args(NotifyEvent))
    """What to send."""
    causes: list[CauseId] = []
    """The only causes to send. Empty means all."""
    skip_causes: list[CauseId] = []
    """Causes not to send."""
    min_confidence: Literal["suspected", "likely", "confirmed"] = "suspected"
    """The lowest confidence to send."""
    deployments: list[str] = []
    """Globs for the only deployments to send. Empty means all."""
    min_requests: Annotated[int, Field(ge=0)] = 0
    """How many requests an incident must have failed or slowed. A server that went down always passes."""
    min_minutes: Annotated[float, Field(ge=0, le=1e6)] = 0
    """How long it must have lasted."""
    include_output: bool = False
    """Whether a message quotes a bad answer."""
    report_url: WebAddress | None = None
    """This entry's own `report_url`."""
    labels: dict[Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")], str] = {}
    """For Alertmanager: labels to put on every alert."""
    token_env: VariableName = "LLMORTEM_ALERTMANAGER_TOKEN"
    """For Alertmanager: the environment variable that holds a bearer token."""


def _named_apart(entries: list[Notify]) -> list[Notify]:
    names = [entry.name or entry.url_env for entry in entries]
    if len(set(names)) < len(names):
        raise ValueError("two entries share a name or a url_env; give each its own name")
    return entries


class Objectives(SettingsTable):
    success_rate: Annotated[float, Field(gt=0, lt=1)] = 0.99
    """The share of requests that should get a well-formed answer."""
    ttft_s: Positive | None = None
    """The time to first token that requests should stay within."""
    latency_s: Positive | None = None
    """The total time that requests should stay within."""
    latency_share: Annotated[float, Field(gt=0, lt=1)] = 0.95
    """The share of requests that should meet each of the two time objectives."""
    by_deployment: dict[str, dict[Literal["success_rate", "ttft_s", "latency_s", "latency_share"], float]] = {}
    """Other values of those keys for some deployments."""

    def of(self, deployment: str | None) -> "Objectives":
        own = self.by_deployment.get(deployment or "")
        return (
            Objectives.model_validate(self.model_dump(exclude={"by_deployment"}) | dict(own.items())) if own else self
        )

    @model_validator(mode="after")
    def _are_in_range(self) -> "Objectives":
        for name in self.by_deployment:
            self.of(name)
        return self


class Prices(SettingsTable):
    gpu_hour: Positive | None = None
    """What one GPU costs for an hour, in any currency."""
    gpu_hour_by_deployment: dict[str, Positive] = {}
    """Other prices, for deployments on other GPUs."""
    gpus_by_deployment: dict[str, Positive] = {}
    """The GPUs of one replica, where no log shows them. It may be a fraction."""


class Retention(SettingsTable):
    days: Count | None = None
    """How many days of detail `llmortem prune` keeps."""


class Schedule(SettingsTable):
    poll_seconds: Count = 30
    """How often Dagster's sensor looks at the sources and at the lake."""
    intake_minutes: Annotated[float, Field(ge=0)] = 5
    """The least time between two readings by the sensor."""
    batch_cron: str = "15 0 * * *"
    """When Dagster runs the whole batch, with or without the sensor."""
    report_cron: str = "0 6 * * 1"
    """When Dagster writes last week's report, in `report_timezone`."""


class Limits(SettingsTable):
    # A prompt of a million tokens takes about 6 MiB.
    line_mib: Count = 64
    """The longest line. A longer one is rejected."""
    document_mib: Count = 256
    """The largest JSON document, CSV, Parquet file or newest-first log. These are held in memory whole."""
    # Large tool schemas reach about 30.
    json_depth: Annotated[int, Field(ge=8, le=500)] = 200
    """The deepest JSON nesting."""
    archive_depth: Count = 5
    """How many layers of archive and compression may wrap a file."""
    # Telemetry grows 10 to 300 times.
    expansion_ratio: Count = 1000
    """How many times a file may grow when unpacked, once past 64 MiB."""


class Thresholds(SettingsTable):
    # A full cache hovers below 100% as requests finish.
    kv_full_ratio: Share = 0.9
    """The KV usage that counts as full while requests wait."""
    # A shorter queue is a burst of arrivals being absorbed.
    queue_min_s: Positive = 20
    """How long a queue must last."""
    # A slow step takes seconds, not tens of them.
    stall_min_s: Positive = 30
    """How long a busy engine must produce nothing to count as hung."""
    decode_collapse_ratio: Share = 0.25
    """The share of its usual speed below which decoding is starved."""
    prompt_spike_ratio: Positive = 3
    """How many times the usual prompt work it takes to explain that."""
    slowdown_ratio: Positive = 1.2
    """How many times as long the same work must take."""
    # Latency rises and falls with the load in any healthy service.
    slowdown_load_ratio: Positive = 1.5
    """How many times the usual latency counts as slow when traffic is the cause."""
    # The time to first token is short, and varies more.
    slowdown_ttft_ratio: Positive = 2
    """The same for the time to first token."""
    slowdown_min_added_s: Positive = 0.1
    """The least rise in latency under load that counts."""
    slowdown_min_z: Positive = 4
    """How far beyond chance a slowdown must be, in standard errors."""
    # A shorter slowdown is a burst being absorbed.
    slowdown_min_s: Positive = 40
    """How long a slowdown must last."""
    warm_up_s: Positive = 300
    """How long a server may be slow after a start, if it then recovers."""
    draft_acceptance_min_ratio: Share = 0.05
    """The share of accepted draft tokens below which speculation is broken."""
    # Emphasis uses a handful.
    run_min_chars: Count = 20
    """The shortest run of one character, at an answer's end, that is a fault."""
    loop_min_chars: Count = 120
    """The shortest repetition, at an answer's end, that is a loop."""
    # Refrains come two or three times in a row.
    loop_min_repeats: Positive = 4
    """How often a loop's text must repeat."""
    # Prose gives 0.35 to 0.6, and code 0.2 or more.
    loop_compression_ratio: Share = 0.14
    """A cut-off answer that compresses below this share is a loop."""
    # A few tokens decode to nothing inside one multi-byte character.
    empty_min_tokens: Count = 16
    """How many tokens without any text are a fault."""
    # Classifiers and health probes ask for so few.
    deliberate_max_tokens: Count = 2
    """Reaching a `max_tokens` this low is no fault."""
    background_max_rate: Share = 0.03
    """The highest steady failure rate that may count as background."""
    background_min_requests: Count = 100
    """Below this many requests in a day, every failure is an incident."""
    merge_gap_s: Positive = 600
    """Failures of one cause closer than this are one incident."""
    # NCCL gives up after 600 s.
    crash_chain_s: Positive = 900
    """How long after a fatal error other errors count as its consequences."""
    # Kubernetes backs off for 5 minutes, and a large model loads slowly.
    crash_loop_gap_s: Positive = 1800
    """Crashes of one cause closer than this are one crash loop."""
    signature_timeout_s: Positive = 0.25
    """How long one of your `[[signatures]]` may run on one message."""


class Settings(SettingsTable):
    lake: str = DEFAULT_LAKE
    """The lake's folder."""
    timezone: Zone | None = None
    """The zone of times that carry none. Unset, it is worked out from the sources."""
    report_timezone: Zone = "UTC"
    """The zone in which reports show times and cut weeks."""
    date_order: Literal["dmy", "mdy"] | None = None
    """How to read a date such as 03/02/2026: "dmy" or "mdy"."""
    store_text: Literal["none", "excerpt", "all"] = "excerpt"
    """What is kept of users' text: "none", an "excerpt" of each answer, or "all"."""
    scheduler: str | None = None
    """The address of a Dask scheduler. Unset, work runs on this machine's cores."""
    cause_folders: Annotated[list[str], AfterValidator(_load_causes)] = []
    """Folders of your own cause files."""
    report_url: WebAddress | None = None
    """Where the lake's reports/ folder is served. Notifications then link to a report."""
    textfile: str | None = None
    """A `.prom` file for node_exporter, with each batch's health and the incident counts."""
    sources: list[InputPath] = []
    prometheus: list[Prometheus] = []
    loki: list[Loki] = []
    servers: list[Server] = []
    trace_mappings: list[TraceMapping] = []
    signatures: list[UserSignature] = []
    notify: Annotated[list[Notify], AfterValidator(_named_apart)] = []
    objectives: Objectives = Objectives()
    prices: Prices = Prices()
    retention: Retention = Retention()
    schedule: Schedule = Schedule()
    limits: Limits = Limits()
    thresholds: Thresholds = Thresholds()

    @property
    def queried_servers(self) -> list[Prometheus | Loki]:
        return [*self.prometheus, *self.loki]


def section_type(model: type[BaseModel], key: str) -> type[SettingsTable] | None:
    """The section that a key holds, alone or as a list; None for a plain value."""
    annotation = model.model_fields[key].annotation
    kinds = (annotation, *get_args(annotation))
    return next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, SettingsTable)), None)


def load_settings(path: Path | None = None) -> Settings:
    """Read `path`, else $LLMORTEM_CONFIG, else ./llmortem.toml; with none of them, the defaults."""
    if path is None and os.environ.get("LLMORTEM_CONFIG"):
        path = Path(os.environ["LLMORTEM_CONFIG"])
    if path is None:
        path = Path(CONFIG_NAME)
        if not path.exists():
            return Settings()
    settings = load_toml(path, Settings)

    def anchored(location: str) -> str:
        return location if "://" in location else os.path.normpath(path.absolute().parent / expanded(location))

    sources = [source.model_copy(update={"path": anchored(source.path)}) for source in settings.sources]
    textfile = settings.textfile and anchored(settings.textfile)
    return settings.model_copy(update={"lake": anchored(settings.lake), "sources": sources, "textfile": textfile})


def load_toml(path: Path, model: type[ModelT]) -> ModelT:
    """Read a TOML file into a model. Any fault becomes one line that names the file and the key."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        return model.model_validate(tomllib.loads(text), context={"folder": path.absolute().parent})
    except OSError as error:
        raise LlmortemError(f"Cannot read {path}: {error.strerror}.") from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise LlmortemError(f"{path} is not valid TOML in UTF-8: {error}.") from None
    except ValidationError as error:
        raise LlmortemError(_describe(path, text, model, error.errors()[0])) from None


def _describe(path: Path, text: str, model: type[BaseModel], error: Any) -> str:
    keys = [part for part in error["loc"] if isinstance(part, str) and part != "[key]"]
    found = regex.search(rf"(?m)^[ \t\[]*(?:\w+\.)?{regex.escape(keys[-1])}\b", text) if keys else None
    where = f"{path}:{text.count(chr(10), 0, found.start()) + 1}" if found else str(path)
    if error["type"] != "extra_forbidden":
        return f"{where}: {'.'.join(keys)}: {error['msg'].removeprefix('Value error, ')}."
    for key in keys[:-1]:
        model = section_type(model, key) or model
    close = difflib.get_close_matches(keys[-1], model.model_fields, n=1)
    hint = f"Did you mean {close[0]}?" if close else f"Known keys: {', '.join(model.model_fields)}."
    return f"{where}: unknown key {'.'.join(keys)}. {hint}"
