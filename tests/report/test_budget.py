"""What counts towards the success rate and the error budget, and what cannot be measured."""

import pytest

from llmortem.present.render.report import as_markdown
from llmortem.present.report import headline
from tests.report.lakes import REFUSED, REJECTED, at, incident, make_lake, report_on, request, run

UNSEEN = {"features_version": None}


def minutes(count, server="a", skip=(), **changes):
    """A request, and a timeline bucket, in each minute."""
    moments = [at(minutes=minute) for minute in range(count) if minute not in skip]
    return {
        "requests": [request(moment, server, **changes) for moment in moments],
        "timeline": [{"server": server, "started_at": moment, "log_records": 1} for moment in moments],
    }


def test_client_errors_spend_no_budget_and_refused_connections_do(tmp_path):
    tables = minutes(99)
    tables["requests"] += [request(at(hours=2), **REJECTED)] * 50 + [request(at(hours=3), **REFUSED, cause="unknown")]
    report = report_on(make_lake(tmp_path, **tables))
    assert (report.current.traffic.client_errors, report.current.traffic.success_rate) == (50, 0.99)
    assert report.current.objectives[0].budget_spent == 1
    assert headline.headline(report)[0] == "good"


@pytest.mark.parametrize(
    ("healthy", "failed", "http_rate"),
    [
        pytest.param(UNSEEN | {"has_client_record": False, "http_status": None}, {}, None, id="spans"),
        pytest.param(UNSEEN, {"http_status": 500}, 0.9, id="a trace of statuses"),
    ],
)
def test_without_answers_the_rate_is_not_measurable(tmp_path, healthy, failed, http_rate):
    tables = minutes(9, **healthy)
    tables["requests"].append(request(at(hours=1), **healthy | failed, cause="engine_bug"))
    report = report_on(make_lake(tmp_path, **tables))
    assert (report.current.traffic.success_rate, report.current.traffic.http_success_rate) == (None, http_rate)
    assert report.causes[0].failed_requests == 1
    assert "Error budget spent: at least 10×" in as_markdown(report)
    assert "Well-formed answers" not in as_markdown(report)


def test_access_lines_give_the_http_rate_and_a_floor_for_the_budget(tmp_path):
    statuses = [200] * 97 + [400, 400, 500, 503, 429]
    lines = [{"server": "a", "logged_at": at(), "is_inference": True, "http_status": status} for status in statuses]
    lines.append({"server": "a", "logged_at": at(), "is_inference": False, "http_status": 503})
    timeline = [{"server": "a", "started_at": at(), "log_records": 103, "http_requests": 102}]
    crash = incident("i", "gpu_oom", at(), at(), affected_requests=2)
    report = report_on(make_lake(tmp_path, log_events=lines, timeline=timeline, incidents=[crash]))
    traffic = report.current.traffic
    assert (traffic.requests, traffic.client_errors, traffic.success_rate, traffic.http_success_rate) == (
        102,
        2,
        None,
        0.97,
    )
    assert report.causes[0].failed_requests == 2
    assert "Error budget spent: at least 300%" in as_markdown(report)


def test_an_outage_that_no_trace_saw_spends_budget_at_the_usual_rate(tmp_path):
    runs = [run(at(minutes=-5), at(minutes=40), "crash"), run(at(minutes=59), at(minutes=100))]
    report = report_on(make_lake(tmp_path, **minutes(100, skip=range(40, 60)), server_runs=runs))
    assert (report.current.traffic.success_rate, report.current.outage_s, report.current.missed_requests) == (
        1,
        1200,
        20,
    )
    assert report.current.objectives[0].budget_spent == pytest.approx(20)
    assert "through downtime" in headline.headline(report)[1]


FIRST = {"since": at(), "until": at(hours=1)}
NEVER_READY = run(at(minutes=62), at(minutes=63), "startup_failure", ready_at=None)


@pytest.mark.parametrize(
    ("runs", "down_min", "outage_min"),
    [
        pytest.param([run(**FIRST, end_reason="shutdown"), run(at(minutes=64), at(hours=9))], 5, 5, id="restart"),
        pytest.param([run(**FIRST, end_reason="shutdown"), run(at(hours=8), at(hours=9))], 1, 1, id="switched off"),
        pytest.param([run(**FIRST, end_reason="unknown"), run(at(minutes=90), at(hours=9))], 1, 1, id="missing log"),
        pytest.param([run(**FIRST, end_reason="crash"), run(at(hours=8), at(hours=9))], 421, 421, id="crash"),
        pytest.param([run(**FIRST, end_reason="crash"), run(at(hours=30), at(hours=31))], 1380, 1380, id="runs over"),
        pytest.param([run(**FIRST, end_reason="shutdown")], 0, 0, id="retired"),
        pytest.param(
            [
                run(**FIRST, end_reason="shutdown", server="a-old"),
                run(at(minutes=58), at(hours=9), server="a-new"),
                run(at(minutes=61), at(hours=9), server="a-next"),
            ],
            0,
            0,
            id="rolling update",
        ),
        pytest.param(
            [run(**FIRST, end_reason="crash"), NEVER_READY, run(at(minutes=69), at(hours=9))],
            10, 10, id="crash loop",
        ),
        pytest.param(
            [run(**FIRST, end_reason="crash", server="a-1"), run(at(minutes=64), at(hours=9), server="a-2")],
            5, 5, id="new pod",
        ),
        pytest.param(
            [
                run(**FIRST, end_reason="crash", server="a-1"), run(at(minutes=69), at(hours=9), server="a-1"),
                run(at(), at(minutes=67), "crash", "a-2"), run(at(minutes=79), at(hours=9), server="a-2"),
            ],
            23, 3, id="both replicas down for a part",
        ),
    ],
)  # fmt: skip
def test_downtime(tmp_path, runs, down_min, outage_min):
    report = report_on(make_lake(tmp_path, server_runs=runs))
    assert (sum(stop.downtime_s for stop in report.stops), report.current.outage_s) == (down_min * 60, outage_min * 60)


def test_latency_falls_back_on_the_servers_histogram(tmp_path):
    counts = {0: (500, 500, 500), 1: (510, 560, 560), 30: (10, 40, 40)}  # The server restarts before minute 30.
    samples = [
        {
            "server": "a", "sampled_at": at(minutes=minute), "meaning": "e2e_request_latency_seconds_bucket",
            "labels": f'{{"le": "{le}"}}', "value": value,
        }
        for minute, values in counts.items()
        for le, value in zip(("1.0", "5.0", "+Inf"), values, strict=True)
    ]  # fmt: skip
    timeline = [{"server": "a", "started_at": at(), "waiting": 0}]
    lake = make_lake(tmp_path, metric_samples=samples, timeline=timeline, sources=[{"server": "a", "deployment": "a"}])
    latency = report_on(lake).services[-1].latency
    assert (latency.source, latency.p50_s, latency.p95_s) == ("histograms", 2.5, 4.75)


def test_the_few_requests_that_a_log_times_give_no_percentiles(tmp_path):
    logged = minutes(3, **UNSEEN, has_client_record=False, http_status=None, cause="engine_stall")
    assert [service.latency for service in report_on(make_lake(tmp_path, **logged)).services] == [None, None]


def test_a_crash_at_the_end_of_the_data_is_not_zero_downtime(tmp_path):
    lake = make_lake(tmp_path, **minutes(3), server_runs=[run(at(), at(minutes=3), "crash")])
    assert "**Downtime: unknown.** 1 server failure. Still down when the data ends." in as_markdown(report_on(lake))


def test_no_data_is_not_health(tmp_path):
    lake = make_lake(tmp_path, **minutes(5, cause="repetition_loop"))
    report = report_on(lake, since=at(days=1))
    assert report.causes == [], "last period's cause is unobserved, not gone"
    assert "There is no data for this period" in as_markdown(report)
    assert report_on(lake).previous is None
    assert report_on(lake).causes[0].trend is None
