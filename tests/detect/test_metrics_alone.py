"""Failures that only Prometheus shows. Each folder is one server, which ends two requests a second for an hour."""

import pytest

from llmortem.detect.lost_targets import MAY_BE_STOPPED
from tests.correlate.test_signals import EPOCH_S, metric, save_range
from tests.lakes import analyse
from tests.telemetry import Log

ILLEGAL_ACCESS = "RuntimeError: CUDA error: unspecified launch failure"


def during(rate, since=1200, until=1800):
    """A counter that rises at this rate for a while."""
    return lambda at: int(rate * (min(max(at, since), until) - since))


def after(since, value, before=None):
    return lambda at: value if at >= since else before


def finished(reason, value):
    return metric("vllm:request_success_total", value, finished_reason=reason)


def gauge(value):
    return metric("vllm:num_requests_running", value, instance="a:80")


def exited(reason, code, at=1500, **labels):
    labels = {"container": "vllm"} | labels
    name = "kube_pod_container_status_"
    return [
        metric(name + "restarts_total", after(at, 4, 3), **labels),
        metric(name + "last_terminated_reason", after(at, 1), reason=reason, **labels),
        metric(name + "last_terminated_exitcode", after(at, code), **labels),
    ]


def parses(outcome, value):
    return metric("vllm:tool_call_parser_invocations_total", value, outcome=outcome, mode="non_streaming")


def status(code, value, endpoint="/v1/chat/completions"):
    return metric("sglang:http_responses_total", value, status_code=code, endpoint=endpoint)


def xid(value, **labels):
    return metric("DCGM_FI_DEV_XID_ERRORS", value, gpu="0", **labels)


def lost(since, running, listed_until=3600):
    up = metric("up", lambda at: int(at < since) if at <= listed_until else None, instance="a:80")
    return [up, gauge(lambda at: None if at >= since else running(at) if callable(running) else running)]


NOT_READY = metric("kube_pod_status_ready", after(3030, 0, 1), condition="true")
PODS = {"down-replaced-0": "chat-6f7d9c8b5-bcdfg", "down-replaced-1": "chat-7c8d9f6b4-x2k4p"}
CASES = {
    "rejected": ("load_shedding", [
        metric("vllm:admission_rejections_total", during(6), reason="max_num_queued_tokens"),
    ]),
    "queue-full": ("load_shedding", [status("503", lambda at: during(3)(at) or None)]),
    "health-checks": (None, [status("503", during(3), "/health")]),
    "errors": ("unknown", [finished("error", during(0.5))]),
    "first-errors": ("unknown", [finished("error", after(1500, 200))]),
    "tiers": ("load_shedding", [
        metric("vllm:admission_rejections_total", during(rate), reason="max_num_queued_reqs", tier=tier, **export)
        for tier, rate in (("a", 0), ("b", 3), ("c", 1))
        for export in ({"prometheus_replica": "0"}, {"prometheus_replica": "1"})
    ]),
    "down": (None, lost(3000, 5)),
    "down-idle": (None, lost(3000, 0)),
    "down-not-ready": (None, [*lost(3000, 0), NOT_READY]),
    "down-deleted": (None, [*lost(3000, 5), NOT_READY, metric("kube_pod_deletion_timestamp", after(3030, EPOCH_S))]),
    "down-then-deleted": (None, [*lost(3000, 0), NOT_READY, metric("kube_pod_deletion_timestamp", after(3400, 1))]),
    "down-for-long": (None, lost(1500, 5)),
    "down-and-log": (None, lost(3000, 5)),
    "down-stop-in-log": (None, lost(1500, 5)),
    "down-drained": (None, lost(3000, after(2900, 0, 5))),
    "down-thin": (None, lost(1500, lambda at: at // 90 % 2)),
    "down-unlisted": (None, lost(1500, 5, listed_until=2000)),
    "down-replaced-0": (None, lost(1500, 5, listed_until=2000)),
    "down-replaced-1": (None, [metric("vllm:num_requests_running", after(1400, 5), instance="b:80")]),
    "down-briefly": (None, lost(3480, 5)),
    "few-errors": (None, [finished("error", during(0.01, 0, 3600))]),
    "transfers": (
        "kv_transfer_failure",
        [metric("vllm:nixl_num_failed_transfers_total", during(1)), finished("error", during(1))],
    ),
    "sglang-transfers": ("kv_transfer_failure", [metric("sglang:num_transfer_failed_reqs_total", during(1))]),
    "aborts": ("client_timeout", [finished("abort", during(2))]),
    "few-aborts": (None, [finished("abort", during(0.2))]),
    # The short answers end sooner, and the return to normal is no slowdown.
    "truncation": ("max_tokens_truncation", [finished("length", during(6))]),
    "benchmark": (None, [finished("length", during(20, 0, 3600))]),
    "parser": ("tool_parser_failure", [
        parses("tool_call", during(1, 0, 2400)), parses("no_tool_call", lambda at: 2 * at - during(1, 0, 2400)(at)),
    ]),
    "tools-unused": (None, [parses("tool_call", during(1, 0, 2400)), parses("no_tool_call", during(1, 0, 2400))]),
    "oom": ("host_oom", exited("OOMKilled", 137)),
    "exit": ("unknown", exited("Error", 1)),
    "sidecar-oom": (None, exited("OOMKilled", 137, container="istio-proxy")),
    "old-oom": (None, [
        *exited("OOMKilled", 137, at=0),
        metric("kube_pod_container_status_last_terminated_timestamp", after(0, EPOCH_S - 7200), container="vllm"),
    ]),
    "worker-oom": ("host_oom", [metric("container_oom_events_total", after(1500, 1, 0), container="vllm")]),
    "no-restart": ("host_oom", [
        metric("kube_pod_container_status_terminated_reason", after(1500, 1), container="vllm", reason="OOMKilled"),
    ]),
    "crash-loop": ("unknown", [
        metric("kube_pod_container_status_waiting_reason", after(900, 1), container="vllm", reason="CrashLoopBackOff"),
    ]),
    "evicted": ("engine_killed", [
        metric("kube_pod_status_reason", after(1500, 1, 0), reason="Evicted", container="kube-state-metrics"),
    ]),
    "evicted-long-ago": (None, [metric("kube_pod_status_reason", after(0, 1), reason="Evicted")]),
    "evicted-and-log": ("engine_killed", [metric("kube_pod_status_reason", after(1530, 1, 0), reason="Evicted")]),
    "xid": ("gpu_hardware_fault", [xid(after(1500, 79, 0))]),
    "neighbour": (None, [xid(after(1500, 79, 0), exported_pod="trainer-0")]),
    "old-xid": (None, [xid(after(0, 79))]),
    "xid-and-log": ("gpu_hardware_fault", [xid(after(1560, 79), err_code="79")]),
}  # fmt: skip


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    root = tmp_path_factory.mktemp("metrics") / "in"
    for name, (_, series) in CASES.items():
        serving = [metric("vllm:num_requests_running", lambda at: 3 + at % 7), finished("stop", lambda at: 2 * at)]
        serving *= not name.startswith("down")
        labelled = [(labels | {"pod": PODS.get(name, name)}, value) for labels, value in (*serving, *series)]
        save_range(root / name / "metrics.json", 30, 3600, *labelled)
    Log().launch().stats(20, 1500).crash(1500, ILLEGAL_ACCESS).save(root / "xid-and-log/server.log")
    Log().launch().stats(20, 1500).say(1500, "Shutting down FastAPI HTTP server.").save(root / "evicted-and-log/a.log")
    Log().launch().stats(20, 2990).save(root / "down-and-log/server.log")
    Log().launch().stats(20, 1490).say(1490, "Shutting down").save(root / "down-stop-in-log/server.log")
    for name, errors in (("one-bad-scrape", 900), ("one-good-scrape", 3)):
        totals = [finished("stop", lambda _: 600), finished("error", after(0, errors)), gauge(lambda _: 1)]
        save_range(root / name / "metrics.json", 30, 0, *((labels | {"pod": name}, value) for labels, value in totals))
    return analyse(root.parent / "lake", root)


@pytest.mark.parametrize("name", CASES)
def test_a_failure_is_told_from_what_is_normal(ask, name):
    causes = [cause for (cause,) in ask(f"select cause from incidents where server = '{name}'")]
    assert causes == [CASES[name][0]] if CASES[name][0] else causes == []


def test_rejections_are_counted_and_name_their_limit(ask):
    ((failed, seconds, advice, fact),) = ask(
        "select affected_requests, epoch(ended_at - started_at), next_step, statement "
        "from incidents join evidence using (incident_id) where server = 'rejected' and rank = 1"
    )
    assert (failed, seconds) == (3600, 600)
    assert "--max-num-queued-tokens" in advice
    assert fact == "The server's metrics count 3,600 requests that were turned away at a limit on the queue."


def test_a_low_rate_is_accounted_for(ask):
    assert ask("select outcome, sum(records) from outcomes where server = 'few-errors' group by 1") == [
        ("harmless", 36)
    ]


def test_parts_under_an_unknown_label_add_up_and_two_exports_do_not(ask):
    assert ask("select affected_requests from incidents where server = 'tiers'") == [(2400,)]


def test_a_lost_target_pages_only_if_it_cannot_have_been_stopped(ask):
    outages = f"select server, outcome, message like '%{MAY_BE_STOPPED}' from outcomes where kind = 'outage'"
    told = {server: "may be stopped" if is_unsure else outcome for server, outcome, is_unsure in ask(outages)}
    assert told == {
        **dict.fromkeys(("down-not-ready", "down-then-deleted", "down-for-long", "down-and-log"), "unexplained"),
        **dict.fromkeys(("down", "down-idle", "down-thin", "down-unlisted"), "may be stopped"),
        **dict.fromkeys(("down-deleted", "down-drained", PODS["down-replaced-0"]), "harmless"),
    }
    assert ask(f"select distinct outcome from outcomes where message like '%{MAY_BE_STOPPED}'") == [("unexplained",)]


def test_a_lone_scrapes_failures_withhold_the_all_clear(ask):
    unexplained = "select server, kind, records from outcomes where outcome = 'unexplained' and kind != 'outage'"
    assert ask(unexplained) == [("one-bad-scrape", "counted_request", 900)]


def test_another_workloads_gpu_is_nobodys_incident(ask):
    assert ask("select server from incidents where cause = 'gpu_hardware_fault' order by 1") == [
        ("xid",),
        ("xid-and-log",),
    ]


def test_another_hosts_gpu_is_no_incident_while_the_server_works(tmp_path):
    gpus = [xid(after(300, code, 0), instance=f"{host}:9400", UUID=host) for host, code in (("a", 0), ("b", 79))]
    save_range(tmp_path / "metrics.json", 30, 600, gauge(lambda _: 0), *gpus)
    assert analyse(tmp_path / "lake", tmp_path / "metrics.json")("from incidents") == []
