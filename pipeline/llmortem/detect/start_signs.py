"""What a day's log says about probes, container exits and starts that never finished.

None of it is a finding alone. These rows have the scope `sign`, and incidents/starts.py weighs them against the runs.
"""

from datetime import timedelta

import polars as pl

from llmortem.catalog.reading import milestones
from llmortem.detect.rules.terms import as_parameters
from llmortem.detect.run import with_runs

_MESSAGE, _KIND, _AT = pl.col("message"), pl.col("kind"), pl.col("logged_at")
_COLUMNS = ("server", "logged_at", "is_dated", "path", "line", "kind", "message")
_QUOTE_CHARS = 300
_HOST_SIGNS = {
    "probe_killed": r"failed (?:liveness|startup) probe",
    "probe_failed": r"(?:Liveness|Startup|Readiness) probe (?:failed|errored)",
    "container_exit": r"^Warning \w+: container \S+ exited with code [1-9]",
    "clean_exit": r"^Normal \w+: container \S+ exited with code 0",
    "crash_loop": r"^Warning (?:CrashLoopBackOff|Error): |Back-off restarting failed container",
    "cannot_start": r"^Warning (?:Failed(?:Scheduling|Mount|AttachVolume|CreatePodSandBox)?|ErrImagePull"
    r"|ImagePullBackOff|InvalidImageName|CreateContainer\w*Error|RunContainerError|UnexpectedAdmissionError)"
    r"\b[^:]*: ",
    "start_timed_out": r"\.service: [Ss]tart operation timed out",
    "running": r"^Normal (?:Running|Started)\b",
}
_HEALTH_CHECK = "Health check failed. Server couldn't get a response"
_HEALTH_WINDOW = timedelta(seconds=20)
# A start that hangs goes on printing these.
_WAITING = (
    r"^(?:No available shared memory broadcast block|Waiting for |Still waiting|Tensor parallel size \(\d+\) exceeds"
    r"|The number of required \w+ exceeds|\[?[EW]\d+ .*(?:TCPStore|socket\.cpp|c10d))"
)
# What a start prints when it is stopped is no progress.
_STOPPING = r"^Shutting down |(?:SystemExit(?:: \d+)?|CancelledError|KeyboardInterrupt)\s*$"
# Offline scripts and the other nodes of a server get this far, and never open a port.
_ENGINE_IS_UP = (
    r"^(?:init engine \(profile|Graph capturing finished|Processed prompts|Adding requests|max_total_num_tokens="
    r"|Dummy health check server|Supported[_ ]tasks)"
)


def start_signs(events: pl.LazyFrame, runs: pl.DataFrame) -> pl.DataFrame:
    events = events.select(_COLUMNS)
    signs = pl.concat([_host_signs(events), _health_checks(events), *_progress(events, runs)], how="diagonal_relaxed")
    return signs.select(
        "server", "is_dated", "path", "line", "symptom", "parameters",
        scope=pl.lit("sign"), started_at=_AT, ended_at=_AT, statement=_MESSAGE.str.head(_QUOTE_CHARS),
    )  # fmt: skip


def _number(pattern: str) -> pl.Expr:
    return _MESSAGE.str.extract(pattern).cast(pl.Int64, strict=False)


def _host_signs(events: pl.LazyFrame) -> pl.DataFrame:
    symptom = pl.coalesce(pl.when(_MESSAGE.str.contains(p)).then(pl.lit(name)) for name, p in _HOST_SIGNS.items())
    answer = pl.coalesce(
        _MESSAGE.str.extract(r"statuscode: (\d{3})"),
        pl.when(_MESSAGE.str.contains(r"(?i)refused|failed to connect")).then(pl.lit("refused")),
        pl.when(_MESSAGE.str.contains(r"(?i)deadline exceeded|timeout|timed out")).then(pl.lit("timeout")),
    )
    parameters = {
        "probe": _MESSAGE.str.extract(r"(?i)(liveness|startup|readiness) probe").str.to_lowercase(),
        "answer": answer,
        "times": _number(r"\(x(\d+)"),
        "over_s": _number(r"\(x\d+ over (\d+) s\)"),
        "code": _number(r"exited with code (\d+)"),
        "lived_s": _number(r"exited with code \d+ after (\d+) s"),
        "restarts": _number(r"restart count (\d+)"),
    }
    return (
        events.filter(_KIND == "host")
        .with_columns(symptom=symptom)
        .drop_nulls("symptom")
        .with_columns(parameters=as_parameters(parameters))
        .collect()
    )


def _health_checks(events: pl.LazyFrame) -> pl.DataFrame:
    """SGLang's failed health checks. It is only busy if it did nothing but prefill, which gives no output to check."""
    failed = events.filter(_KIND == "error", _MESSAGE.str.starts_with(_HEALTH_CHECK)).sort("logged_at").collect()
    for step in ("Prefill", "Decode"):
        stats = (events.clear() if failed.is_empty() else events).filter(_KIND == "stats")
        batches = stats.filter(_MESSAGE.str.starts_with(step)).select("server", **{step: _AT}).sort(step).collect()
        failed = failed.join_asof(batches, left_on="logged_at", right_on=step, by="server", check_sortedness=False)
    is_busy = (_AT - pl.col("Prefill") <= _HEALTH_WINDOW / 2) & (
        _AT - pl.col("Decode") >= _HEALTH_WINDOW * 0.9
    ).fill_null(True)
    return failed.with_columns(
        symptom=pl.when(is_busy).then(pl.lit("busy_health_check")).otherwise(pl.lit("silent_health_check")),
        parameters=as_parameters({"limit_s": _number(r"for last (\d+) seconds")}),
    )


def _progress(events: pl.LazyFrame, runs: pl.DataFrame) -> list[pl.DataFrame]:
    """The last line of each sort in each run that never got ready."""
    runs = runs.with_columns(is_unfinished=pl.col("is_start_seen") & pl.col("ready_at").is_null())
    servers = runs.filter("is_unfinished")["server"]
    if servers.is_empty():
        return []
    lines = events.filter(pl.col("server").is_in(servers.implode()), ~_KIND.is_in(["host", "access", "stats"]))
    lines = with_runs(
        lines.sort("path", "line"), runs, "logged_at", "started_at", "ended_at", "end_reason", "is_unfinished"
    )
    phase = pl.coalesce(pl.when(_MESSAGE.str.contains(p)).then(pl.lit(name)) for name, p in milestones().items())
    symptom = (
        pl.when((_KIND == "shutdown") & ~_MESSAGE.str.contains(r"KeyboardInterrupt\s*$|SIGINT"))
        .then(pl.lit("terminated"))
        .when(_KIND == "shutdown")
        .then(pl.lit("interrupted"))
        .when(_MESSAGE.str.contains(_ENGINE_IS_UP))
        .then(pl.lit("engine_up"))
        .when(_MESSAGE.str.contains(_WAITING))
        .then(pl.lit("waiting"))
        .when(_MESSAGE.str.contains(_STOPPING))
        .then(None)
        .when(pl.col("run_end_reason").ne_missing("shutdown") | (pl.col("run_ended_at") >= _AT))
        .then(pl.lit("progress"))
    )
    found = lines.filter("run_is_unfinished").with_columns(symptom=symptom, phase=phase).collect()
    found = pl.concat([found, found.drop_nulls("phase").with_columns(symptom=pl.lit("milestone"))])
    last = found.drop_nulls("symptom").unique(["server", "run_started_at", "symptom"], keep="last", maintain_order=True)
    last_line = _MESSAGE.str.extract(r"[^\n]*$", 0)
    return [last.with_columns(parameters=as_parameters({"phase": pl.col("phase")}), message=last_line)]
