"""The weekly figures, against counts made here in plain Python from the same rows."""

import json
import math
from collections import Counter
from datetime import datetime

import pytest

from llmortem.present.render.report_files import write_weekly_report
from llmortem.settings import Settings
from tests.report.fleet import BACK, CRASH, END, SERVERS, SILENCE, WEEK_52, fleet_tables
from tests.report.lakes import MONDAY

CLIENT_ERROR = "context_length_exceeded"
WEEKS = {"current": (WEEK_52, END), "previous": (MONDAY, WEEK_52)}


def rows(week="current", table="requests", servers=SERVERS):
    since, until = WEEKS[week]
    return [row for row in fleet_tables()[table] if since <= row["started_at"] < until and row["server"] in servers]


def success_rate(requests):
    ours = [row for row in requests if row.get("cause") != CLIENT_ERROR]
    return sum("cause" not in row for row in ours) / len(ours)


def percentile(values, share):
    return sorted(values)[math.ceil(share * len(values)) - 1]


@pytest.fixture(scope="module")
def written(fleet_lake):
    paths = write_weekly_report(fleet_lake, Settings(objectives={"ttft_s": 1, "latency_s": 10}), None)
    assert [path.name for path in paths] == ["2026-W52.html", "2026-W52.md", "2026-W52.json"]
    return {path.suffix: path.read_text(encoding="utf-8") for path in paths}


@pytest.fixture(scope="module")
def report(written):
    return json.loads(written[".json"])


@pytest.mark.parametrize("week", WEEKS)
def test_both_success_rates_and_the_budget(report, week):
    ours = [row for row in rows(week) if row.get("cause") != CLIENT_ERROR]
    failed = [row for row in ours if "cause" in row]
    unanswered = [row for row in ours if row["http_status"] != 200]
    assert 0 < len(unanswered) < len(failed) < len(ours) < len(rows(week))

    assert report[week]["traffic"] == {
        "requests": len(rows(week)),
        "client_errors": len(rows(week)) - len(ours),
        "judged_requests": len(ours),
        "failed_requests": len(failed),
        "hidden_failures": len(failed) - len(unanswered),
        "success_rate": pytest.approx(1 - len(failed) / len(ours)),
        "http_requests": len(ours),
        "http_failures": len(unanswered),
        "http_success_rate": pytest.approx(1 - len(unanswered) / len(ours)),
    }
    assert report[week]["objectives"][0]["budget_spent"] == pytest.approx(len(failed) / (0.01 * len(ours)))


@pytest.mark.parametrize("week", WEEKS)
def test_a_timeout_misses_both_time_objectives(report, week):
    served = [row for row in rows(week) if row.get("symptom") not in ("refused", "connection_refused")]
    late = sum(row["ttft_s"] is None or row["ttft_s"] > 1 for row in served)
    slow = sum(row["latency_s"] > 10 for row in served)
    _, ttft, latency = report[week]["objectives"]
    assert ttft["achieved"] == pytest.approx(1 - late / len(served))
    assert latency["budget_spent"] == pytest.approx(slow / (0.05 * len(served)))


def test_causes_are_ranked_counted_and_compared(report):
    now, before = (Counter(row.get("cause") for row in rows(week)) for week in WEEKS)
    assert [(c["cause"], c["trend"], c["incidents"]) for c in report["causes"]] == [
        ("numerical_corruption", "new", 1),
        ("kv_cache_exhaustion", "recurring", 2),
        ("gpu_oom", "new", 1),
        ("max_tokens_truncation", "recurring", 0),
        (CLIENT_ERROR, "recurring", 0),
        ("repetition_loop", "gone", 0),
    ]
    for total in report["causes"]:
        cause = total["cause"]
        tokens = sum(row["completion_tokens"] or 0 for row in rows() if row.get("cause") == cause)
        assert (total["failed_requests"], total["previous_failed_requests"]) == (now[cause], before[cause])
        assert total["tokens_lost"] == (tokens or None)


def test_background_rates(report):
    assert len(report["background"]) == 4
    for row in report["background"]:
        for week, field in (("current", "rate"), ("previous", "previous_rate")):
            causes = [request.get("cause") for request in rows(week) if request["deployment"] == row["deployment"]]
            assert row[field] == pytest.approx(causes.count(row["cause"]) / len(causes))


def test_servers_and_deployments(report):
    services = {(service["deployment"], service["server"]): service for service in report["services"]}
    members = {("chat", None): SERVERS[:2], ("coder", None): ["coder"]} | {(s.split("-")[0], s): [s] for s in SERVERS}
    assert services.keys() == members.keys()
    for key, servers in members.items():
        service, own = services[key], rows(servers=servers)
        assert service["traffic"]["success_rate"] == pytest.approx(success_rate(own))
        assert service["previous_success_rate"] == pytest.approx(success_rate(rows("previous", servers=servers)))
        served = [row for row in own if row.get("symptom") not in ("refused", "connection_refused")]
        for measure in ("ttft", "latency"):
            times = [row[f"{measure}_s"] for row in served if row[f"{measure}_s"] is not None]
            for share in (50, 95, 99):
                assert service[measure][f"p{share}_s"] == pytest.approx(percentile(times, share / 100), rel=0.005)
        gauges = [[b for b in rows(table="timeline", servers=[server]) if "waiting" in b] for server in servers]
        busiest = max(percentile([b["kv_usage_ratio"] for b in buckets], 0.95) for buckets in gauges)
        assert service["capacity"]["kv_headroom_ratio"] == pytest.approx(1 - busiest)
        assert service["capacity"]["preemptions"] == sum(b["preemptions"] for buckets in gauges for b in buckets)


def test_replicas_and_repeats_are_grouped(report):
    assert [[episode["incident_ids"] for episode in problem["episodes"]] for problem in report["problems"]] == [
        [["nan-0", "nan-1"]],
        [["kv-long"], ["kv-short"]],
        [["oom"]],
    ]


def test_the_crash_and_its_downtime(report):
    (stop,) = report["stops"]
    assert (stop["server"], stop["stopped_at"], stop["back_at"]) == ("coder", CRASH.isoformat(), BACK.isoformat())
    assert (report["current"]["outage_s"], report["previous"]["outage_s"]) == (1200, 0)
    assert report["current"]["missed_requests"] == 0, "the trace holds the refused connections"


def test_coverage_names_the_gap_and_this_weeks_failed_check(report):
    (gappy,) = [server for server in report["coverage"]["servers"] if server["gaps"]]
    assert gappy["server"] == "chat-1"
    assert gappy["longest_gap_s"] == pytest.approx(6 * 3600, abs=480)
    assert abs(datetime.fromisoformat(gappy["longest_gap_at"]) - SILENCE[0]).total_seconds() <= 240
    assert report["coverage"]["faults"] == [
        {"kind": "check", "subject": "timeline.range", "detail": "New. (2026-12-23)"}
    ]


@pytest.mark.parametrize("suffix", [".html", ".md"])
def test_html_and_markdown_carry_the_same_figures(written, suffix):
    now, before = (
        success_rate([row for row in own if row["deployment"] == "chat"]) for own in (rows(), rows("previous"))
    )
    tokens = sum(row["completion_tokens"] for row in rows() if row.get("cause") == "numerical_corruption")
    assert f"chat: Missed the 99% objective: {now:.2%} of requests got a well-formed answer." in written[suffix]
    assert f"−{round(before * 100, 2) - round(now * 100, 2):.2f}" in written[suffix]
    assert f"{tokens:,}" in written[suffix]
    assert "Next step for kv-long." in written[suffix]


def test_markup_stays_text_in_markdown(written):
    markdown_it = pytest.importorskip("markdown_it")
    html = markdown_it.MarkdownIt("commonmark").enable("table").render(written[".md"])
    assert html.count("&lt;script&gt;alert(1)&lt;/script&gt;") == 2, "in the evidence and the excerpt"
    assert not any(markup in html for markup in ("<script", "<img", "<a ", "\x1b"))
    assert html.count("<table>") == written[".html"].count("<table>")
