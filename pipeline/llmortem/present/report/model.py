"""A report's figures. The JSON format is these classes, field for field; None means not measurable, never zero."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from llmortem.plan.outlook import Outlook
from llmortem.present.views.worth_changing import WorthChanging

SCHEMA_VERSION = 2
"""Raised when a field is removed or changes its meaning. Fields may be added without that."""
Trend = Literal["new", "recurring", "gone"]


@dataclass(frozen=True)
class Objective:
    name: Literal["success_rate", "ttft_s", "latency_s"]
    target: float
    limit_s: float | None
    achieved: float | None
    budget_spent: float | None
    is_lower_bound: bool = False
    """Whether the budget counts only downtime and the failures that show without seeing an answer.

    For a time objective: whether it counts only the requests that histograms prove too slow."""
    achieved_low: float | None = None
    achieved_high: float | None = None
    """The bounds of `achieved`, where it is estimated within a histogram's bucket."""


@dataclass(frozen=True)
class Traffic:
    requests: int
    client_errors: int
    judged_requests: int
    failed_requests: int
    """Of the judged requests, which leave out client errors."""
    hidden_failures: int
    """Those of the failed requests that had HTTP 200."""
    success_rate: float | None
    http_requests: int
    http_failures: int
    http_success_rate: float | None


@dataclass(frozen=True)
class Percentiles:
    p50_s: float
    p95_s: float
    p99_s: float
    source: Literal["requests", "histograms"]


@dataclass(frozen=True)
class Reliability:
    traffic: Traffic
    outage_s: float
    missed_requests: int
    """An estimate of the requests that outages turned away without a trace."""
    objectives: list[Objective]
    ttft: Percentiles | None
    latency: Percentiles | None
    mean_latency_s: float | None
    """From a log alone, an estimate: the requests present over the rate at which they are served."""
    time_per_token_s: float | None


@dataclass(frozen=True)
class BudgetShare:
    cause: str
    title: str
    failed_requests: int
    downtime_s: float


@dataclass(frozen=True)
class DeploymentPeriod:
    """One deployment, judged against its own objectives."""

    deployment: str
    requests: int
    """The most that any source counts."""
    replicas: int | None
    """How many it usually had."""
    current: Reliability
    previous: Reliability | None
    spent_by: list[BudgetShare]
    silent_since: datetime | None
    """Its last record, if the other deployments' data goes on for hours after it."""


@dataclass(frozen=True)
class Step:
    started_at: datetime
    requests: int
    success_rate: float | None
    http_success_rate: float | None


@dataclass(frozen=True)
class LatencyStep:
    started_at: datetime
    requests: int
    ttft: Percentiles | None
    latency: Percentiles | None
    mean_latency_s: float | None


@dataclass(frozen=True)
class Point:
    started_at: datetime
    value: float


@dataclass(frozen=True)
class ChartSeries:
    name: str
    points: list[Point]


@dataclass(frozen=True)
class FleetOverview:
    """A deployment's replicas, each with its mean latency in every step in which it served requests."""

    deployment: str
    usual_latency_s: float
    """Their median outside slow incidents, or the previous period's mean if that is lower."""
    replicas: list[ChartSeries]


@dataclass(frozen=True)
class CauseTotal:
    cause: str
    title: str
    spends_budget: bool
    incidents: int
    failed_requests: int | None
    background_requests: int
    slowed_requests: int | None
    tokens_lost: int | None
    downtime_s: float
    previous_failed_requests: int | None
    trend: Trend | None
    fix: str


@dataclass(frozen=True)
class Background:
    deployment: str
    cause: str
    title: str
    failed_requests: int
    rate: float
    previous_rate: float | None


@dataclass(frozen=True)
class Episode:
    """The incidents of one group. Its words are those of the one that hurt most."""

    incident_id: str
    incident_ids: list[str]
    cause: str
    diagnosed_cause: str
    confidence: str
    deployment: str
    servers: list[str]
    replicas: int | None
    """How many servers the deployment had at the time."""
    occurrences: int | None
    started_at: datetime
    ended_at: datetime
    is_dated: bool
    failed_requests: int | None
    slowed_requests: int | None
    downtime_s: float
    summary: str
    added_latency_s: float | None
    """For a slowdown, how much longer than usual its requests waited, in all."""
    fix: str
    ticket: str | None
    note: str | None
    is_open: bool
    status: str | None
    owner: str | None
    fix_outcome: str | None
    """`held`, `too_early` or `came_back`, if a rollout followed it."""
    fix_result: str | None
    """The same, in words."""


@dataclass(frozen=True)
class Evidence:
    role: str
    statement: str
    path: str | None
    line: int | None


@dataclass(frozen=True)
class Reading:
    """Gauges are the step's peak, and counts its sum."""

    started_at: datetime
    kv_usage_ratio: float | None
    waiting: int | None
    fsm_failures: int | None
    degenerate_outputs: int | None
    failed_requests: int | None


@dataclass(frozen=True)
class MovedSignal:
    name: str
    before: float
    during: float
    points: list[Point]


@dataclass(frozen=True)
class Remark:
    """A kind of change in a deployment's work that was no incident."""

    deployment: str
    title: str
    times: int
    statement: str
    started_at: datetime
    ended_at: datetime
    """The last three are of the longest time."""


@dataclass(frozen=True)
class Slowness:
    step_s: int
    phases: list[ChartSeries]
    """Mean `queue_s`, `prefill_s` and `decode_s` on the servers that were hit, or only their `latency_s`."""
    moved: list[MovedSignal]
    replicas: list[ChartSeries]
    """The mean latency of each server of the deployment, if it has several."""


@dataclass(frozen=True)
class Detail:
    mechanism: str
    chain: list[str]
    evidence: list[Evidence]
    excerpt: str | None
    will_not_help: str
    step_s: int
    readings: list[Reading]
    slowness: Slowness | None


@dataclass(frozen=True)
class Problem:
    """The episodes of one cause in one deployment, worst first. The detail is that of the worst."""

    cause: str
    title: str
    deployment: str
    failed_requests: int | None
    episodes: list[Episode]
    detail: Detail | None


@dataclass(frozen=True)
class Capacity:
    kv_p95_ratio: float | None
    kv_peak_ratio: float | None
    kv_headroom_ratio: float | None
    queued_time_ratio: float | None
    peak_waiting: int | None
    preemptions: int | None


@dataclass(frozen=True)
class Service:
    """A server, or with `server` None a whole deployment."""

    deployment: str
    server: str | None
    traffic: Traffic
    previous_success_rate: float | None
    ttft: Percentiles | None
    latency: Percentiles | None
    capacity: Capacity | None


@dataclass(frozen=True)
class Stop:
    server: str
    deployment: str
    reason: str
    stopped_at: datetime
    back_at: datetime | None
    downtime_s: float


@dataclass(frozen=True)
class RolloutSummary:
    deployment: str
    started_at: datetime
    ended_at: datetime | None
    replicas: int
    changes: str | None
    verdict: str
    latency_ratio: float | None
    summary: str


@dataclass(frozen=True)
class Caller:
    """Shares are of all traced requests, those without a caller included."""

    caller: str
    requests: int
    request_share: float
    previous_request_share: float | None
    token_share: float | None
    failed_requests: int
    latency_p50_s: float | None
    latency_p95_s: float | None


@dataclass(frozen=True)
class WeeklyPeak:
    week: str
    tokens_per_s: float


@dataclass(frozen=True)
class Load:
    """A deployment's busiest hour of the period. Tokens are those generated."""

    deployment: str
    busiest_at: datetime
    replicas: float
    requests_per_s: float | None
    tokens_per_s: float
    weeks: list[WeeklyPeak]
    outlook: Outlook | None
    """Null where its speed could not be modelled."""
    used_up_in: str | None
    """The week in which the trend of `weeks` uses up the headroom. Null without a steady rise, or after a year."""


@dataclass(frozen=True)
class ServerCoverage:
    server: str
    kinds: list[str]
    first_at: datetime
    last_at: datetime
    covered_ratio: float
    gaps: int
    longest_gap_s: float | None
    longest_gap_at: datetime | None


@dataclass(frozen=True)
class DataFault:
    kind: Literal["check", "file", "source", "note", "unexplained"]
    subject: str
    detail: str


@dataclass(frozen=True)
class Excluded:
    reason: str
    requests: int
    incidents: int


@dataclass(frozen=True)
class Coverage:
    first_at: datetime | None
    last_at: datetime | None
    logged_requests: int | None
    servers: list[ServerCoverage]
    checks_passed: int
    faults: list[DataFault]


@dataclass(frozen=True)
class Report:
    schema_version: int
    week: str | None
    since: datetime
    until: datetime
    previous_since: datetime
    timezone: str
    current: Reliability
    previous: Reliability | None
    """These two are of all deployments together."""
    previous_covered_s: float | None
    deployments: list[DeploymentPeriod]
    step_s: int
    steps: list[Step]
    causes: list[CauseTotal]
    background: list[Background]
    problems: list[Problem]
    services: list[Service]
    stops: list[Stop]
    coverage: Coverage
    excluded: list[Excluded]
    latency_steps: list[LatencyStep]
    fleets: list[FleetOverview]
    rollouts: list[RolloutSummary]
    callers: list[Caller]
    loads: list[Load]
    worth_changing: list[WorthChanging]
    remarks: list[Remark]
