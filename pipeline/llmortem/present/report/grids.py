"""The report's tables as text, so that HTML and Markdown show the same cells."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field
from pathlib import PurePosixPath

from llmortem.present.report.clock import Clock
from llmortem.present.report.headline import episodes, is_met, is_missed
from llmortem.present.report.model import DeploymentPeriod, Episode, Load, Percentiles, Problem, Report, Service
from llmortem.present.report.tiles import spent_in_words
from llmortem.present.views.plan import LIMITS, objectives_in_words, times
from llmortem.text.words import MISSING, count, duration, number, percent, points, seconds, share, some, timing

_MOST_ROWS = 12
_MOST_SERVERS = 40
_MOST_EPISODES = 5
_STOPS = {"crash": "Crash", "shutdown": "Shutdown", "startup_failure": "Failed to start", "unknown": "End not logged"}


@dataclass(frozen=True)
class Grid:
    """A heading that starts with `>` is that of a column of numbers."""

    headings: list[str]
    rows: list[list[str]]
    note: str = ""
    bold_rows: set[int] = field(default_factory=set)

    def __bool__(self) -> bool:
        return bool(self.rows)


def _grid(headings: str, rows: list[list[str]], note: str = "", most: int | None = _MOST_ROWS) -> Grid:
    """Without the columns that hold nothing, and without the rows past `most`."""
    if most and len(rows) > most:
        note = f"{note} Showing {most} of {len(rows):,}; the JSON report has all.".strip()
    names, shown = headings.split("|"), rows[:most]
    kept = [index for index in range(len(names)) if any(row[index] != MISSING for row in shown)]
    return Grid([names[index] for index in kept], [[row[index] for index in kept] for row in shown], note)


def deployments(report: Report, clock: Clock) -> Grid:
    """Empty for a single deployment, which has tiles."""
    found, rows = episodes(report), []
    for period in report.deployments if len(report.deployments) > 1 else []:
        now, own = period.current, [one for one in found if one.deployment == period.deployment]
        still_open = sum(one.is_open for one in own)
        rows.append([
            period.deployment,
            _standing(period, clock),
            number(period.requests or None),
            percent(now.traffic.success_rate),
            points(now.traffic.success_rate, period.previous.traffic.success_rate if period.previous else None),
            spent_in_words(now.objectives[0]) or MISSING,
            "≈ " * (now.latency.source == "histograms") + timing(now.latency.p95_s) if now.latency else MISSING,
            duration(now.outage_s) if now.outage_s else MISSING,
            f"{len(own):,}" + f" ({still_open} open)" * bool(still_open),
        ])  # fmt: skip
    headings = (
        "Deployment|Objectives|>Requests|>Well-formed|>Change, points|>Budget spent|>p95 latency|>Downtime|>Incidents"
    )
    return _grid(headings, rows)


def _standing(period: DeploymentPeriod, clock: Clock) -> str:
    objectives = period.current.objectives
    standing = "Missed" if any(map(is_missed, objectives)) else "Met" if all(map(is_met, objectives)) else "Not known"
    return f"{standing}; silent since {clock.moment(period.silent_since)}" if period.silent_since else standing


def causes(report: Report) -> Grid:
    rows = [
        [
            total.title + ("" if total.spends_budget else " (client error)"),
            (total.trend or MISSING).capitalize(),
            number(total.failed_requests),
            number(total.previous_failed_requests),
            number(total.tokens_lost),
            number(total.slowed_requests or None),
            duration(total.downtime_s) if total.downtime_s else MISSING,
            number(total.incidents),
        ]
        for total in report.causes
    ]
    before = "Week before" if report.week else "Period before"
    note = "Tokens lost are those generated for failed requests. " * any(total.tokens_lost for total in report.causes)
    note += "Client errors spend no error budget." * any(not total.spends_budget for total in report.causes)
    return _grid(
        f"Cause|Trend|>Failed requests|>{before}|>Tokens lost|>Slowed|>Server down|>Incidents", rows, note.strip(), None
    )


def background(report: Report) -> Grid:
    rows = [
        [row.title, row.deployment, number(row.failed_requests), percent(row.rate, 3), percent(row.previous_rate, 3)]
        for row in report.background
    ]
    return _grid(f"Cause|Deployment|>Failed requests|>Rate|>{'Week' if report.week else 'Period'} before", rows)


def remarks(report: Report, clock: Clock) -> Grid:
    rows = [
        [row.title, row.deployment, number(row.times), clock.stretch(row.started_at, row.ended_at), row.statement]
        for row in report.remarks
    ]
    note = "These are no incidents: nobody waited, or no longer than this deployment's traffic often makes them."
    return _grid("Change|Deployment|>Times|The longest|What moved", rows, note)


def when(episode: Episode, clock: Clock) -> str:
    if episode.is_open and episode.is_dated:
        return f"Since {clock.moment(episode.started_at)}"
    return clock.stretch(episode.started_at, episode.ended_at) if episode.is_dated else "Time unknown"


def remark(episode: Episode) -> str:
    corrected = f"Diagnosed as {episode.diagnosed_cause}; corrected by the operator."
    return " ".join(filter(None, [corrected if episode.cause != episode.diagnosed_cause else "", episode.note]))


def _episode_cells(episode: Episode, clock: Clock) -> list[str]:
    notes = " ".join(filter(None, [remark(episode), episode.ticket])) or MISSING
    return [
        when(episode, clock),
        some(episode.servers),
        number(episode.failed_requests),
        number(episode.slowed_requests or None),
        episode.incident_id,
        notes,
    ]


def repeats(problem: Problem, clock: Clock) -> Grid:
    rows = [_episode_cells(episode, clock) for episode in problem.episodes[1:]]
    return _grid("When|Servers|>Failed|>Slowed|Incident|Notes", rows, most=_MOST_EPISODES)


def other_problems(report: Report, clock: Clock) -> Grid:
    rows = [
        [problem.title, number(len(problem.episodes)), *_episode_cells(problem.episodes[0], clock)]
        for problem in report.problems
        if not problem.detail
    ]
    return _grid("Cause|>Incidents|The worst|Servers|>Failed|>Slowed|Incident|Notes", rows)


def _times(times: Percentiles | None) -> str:
    if times is None:
        return MISSING
    return "≈ " * (times.source == "histograms") + " / ".join(map(seconds, (times.p50_s, times.p95_s, times.p99_s)))


def _service_grid(headings: str, rows: Sequence[tuple[Service, list[str]]], note: str) -> Grid:
    """A deployment of one server takes one row. A large fleet shows only its deployments."""
    replicas = Counter(service.deployment for service, _ in rows if service.server)
    has_servers = replicas.total() <= _MOST_SERVERS
    shown: list[list[str]] = []
    totals = set()
    for service, cells in rows:
        size, name = replicas[service.deployment], service.server or service.deployment
        if set(cells) == {MISSING} or (service.server and size > 1 and not has_servers):
            continue
        if service.server is None and size > 1:
            totals.add(len(shown))
            shown.append([f"{name}, all servers", *cells])
        elif service.server:
            shown.append([f"{name}, replica unknown" if size > 1 and name == service.deployment else name, *cells])
    grid = _grid(headings, shown, note if has_servers else f"{note} The JSON report has each server.", None)
    return Grid(grid.headings, grid.rows, grid.note, totals)


def service_levels(report: Report) -> Grid:
    def cells(service: Service) -> list[str]:
        traffic = service.traffic
        return [
            number(traffic.requests or None),
            percent(traffic.success_rate),
            points(traffic.success_rate, service.previous_success_rate),
            percent(traffic.http_success_rate),
            number(traffic.client_errors if traffic.requests else None),
            _times(service.ttft),
            _times(service.latency),
        ]

    rows = [(service, cells(service)) for service in report.services]
    note = "Times are seconds: median / 95th / 99th percentile." * any(s.ttft or s.latency for s in report.services)
    if any("≈" in cell for _, row in rows for cell in row):
        note += " Those marked ≈ are estimated from the server's histograms."
    headings = "Server|>Requests|>Well-formed|>Change, points|>HTTP success|>Client errors|>First token|>Whole answer"
    return _service_grid(headings, rows, note)


def capacity(report: Report) -> Grid:
    rows = [
        (
            service,
            [
                *map(share, (load.kv_headroom_ratio, load.kv_peak_ratio, load.queued_time_ratio)),
                *map(number, (load.peak_waiting, load.preemptions)),
            ],
        )
        for service in report.services
        if (load := service.capacity)
    ]
    note = "Headroom is the share of the KV cache that stayed free 95% of the time."
    if len(rows) > 2 * len({service.deployment for service, _ in rows}):
        note += " A deployment shows its busiest replica."
    return _service_grid("Server|>KV headroom|>KV peak|>Time with a queue|>Longest queue|>Preemptions", rows, note)


def stops(report: Report, clock: Clock) -> Grid:
    """One row per stop or, when there are many, per server and reason."""
    if len(report.stops) <= _MOST_ROWS:
        rows = [
            [
                clock.moment(stop.stopped_at),
                stop.server,
                _STOPS.get(stop.reason, stop.reason),
                clock.moment(stop.back_at) if stop.back_at else "Not seen",
                duration(stop.downtime_s) if stop.downtime_s else MISSING,
            ]
            for stop in report.stops
        ]
        return _grid("Stopped|Server|Reason|Serving again|>Down for", rows)
    groups = {(stop.server, stop.reason): list[float]() for stop in report.stops}
    for stop in report.stops:
        groups[stop.server, stop.reason].append(stop.downtime_s)
    rows = [
        [server, _STOPS.get(reason, reason), number(len(down)), duration(sum(down))]
        for (server, reason), down in sorted(groups.items(), key=lambda group: -sum(group[1]))
    ]
    return _grid("Server|Reason|>Stops|>Down for", rows)


def rollouts(report: Report, clock: Clock) -> Grid:
    rows = [
        [
            clock.moment(rollout.started_at),
            rollout.deployment,
            rollout.changes or "None visible",
            rollout.verdict.replace("_", " ").capitalize(),
            rollout.summary,
        ]
        for rollout in reversed(report.rollouts)
    ]
    return _grid("Began|Deployment|What changed|Verdict|Why", rows)


def callers(report: Report) -> Grid:
    rows = [
        [
            caller.caller,
            number(caller.requests),
            share(caller.request_share),
            share(caller.previous_request_share),
            share(caller.token_share),
            number(caller.failed_requests),
            *(MISSING if value is None else timing(value) for value in (caller.latency_p50_s, caller.latency_p95_s)),
        ]
        for caller in report.callers
    ]
    before = "Week before" if report.week else "Period before"
    headings = f"Caller|>Requests|>Share of requests|>{before}|>Share of tokens|>Failed|>Median answer|>p95"
    return _grid(headings, rows, "Those that used the most tokens, prompt and answer together, come first.")


def loads(report: Report, clock: Clock) -> Grid:
    def outlook(load: Load) -> list[str]:
        if load.outlook is None:
            return [MISSING] * 3
        headroom = load.outlook.headroom
        most, low, high = astuple(headroom.traffic)
        if not (most and high):
            return ["None", "Missed even when idle", MISSING]
        used_up = "Already" if most <= 1 else load.used_up_in or MISSING
        return [f"{times(most)}× ({times(low or 0)} to {times(high)})", LIMITS[headroom.limit], used_up]

    rows = [
        [
            load.deployment,
            clock.moment(load.busiest_at),
            f"{load.replicas:.0f}",
            MISSING if load.requests_per_s is None else f"{load.requests_per_s:,.1f}",
            number(round(load.tokens_per_s)),
            *outlook(load),
        ]
        for load in report.loads
    ]
    objectives = {objectives_in_words(load.outlook.objectives) for load in report.loads if load.outlook}
    note = (
        "Tokens are those generated. Can take is the multiple of that hour's traffic which would still meet the "
        "objectives. Used up is when the weekly peaks would reach it, if they rise steadily. "
    )
    note += objectives.pop() if len(objectives) == 1 else "llmortem plan gives each deployment's objectives."
    return _grid("Deployment|Busiest hour|>Replicas|>Requests/s|>Tokens/s|>Can take|First limit|Used up", rows, note)


def weekly_peaks(report: Report) -> Grid:
    weeks = sorted({peak.week for load in report.loads for peak in load.weeks})
    rows = []
    for load in report.loads:
        peaks = {peak.week: round(peak.tokens_per_s) for peak in load.weeks}
        first, last = load.weeks[0].tokens_per_s, load.weeks[-1].tokens_per_s
        if len(peaks) > 1 and first:
            change = f"{last / first - 1:+.0%}".replace("-", "−")
            rows.append([load.deployment, *(number(peaks.get(week)) for week in weeks), change])
    return _grid("|".join(["Deployment", *(f">{week[5:]}" for week in weeks), ">Change"]), rows)


def coverage(report: Report, clock: Clock) -> Grid:
    """Servers that are covered alike share a row."""
    groups: dict[tuple[str, ...], list[str]] = {}
    for server in sorted(report.coverage.servers, key=lambda server: server.covered_ratio):
        gaps = "None"
        if server.longest_gap_s and server.longest_gap_at:
            gaps = f"{duration(server.longest_gap_s)} from {clock.moment(server.longest_gap_at)}"
            gaps += f", and {count(server.gaps - 1, 'shorter one')}" * (server.gaps > 1)
        groups.setdefault((", ".join(server.kinds), share(server.covered_ratio), gaps), []).append(server.server)
    rows = [[some(servers), *cells] for cells, servers in groups.items()]
    note = "A gap is over five minutes without any data. An idle server and a hung one can both leave one."
    return _grid("Servers|Data|>Covered|Gaps", rows, note)


def faults(report: Report) -> Grid:
    return _grid("Where|Warning", [[fault.subject, fault.detail] for fault in report.coverage.faults])


def excluded(report: Report) -> Grid:
    rows = [[item.reason, number(item.requests), number(item.incidents)] for item in report.excluded]
    return _grid("Reason|>Requests|>Incidents", rows, most=None)


def citation(path: str | None, line: int | None) -> str:
    return ":".join(str(part) for part in (PurePosixPath(path).name, line) if part) if path else ""
