"""Latency from traces, histograms or a log's gauges, and what the report makes of it."""

from dataclasses import replace
from zoneinfo import ZoneInfo

import pytest

from llmortem.present.render import charts
from llmortem.present.render.report import as_html, as_markdown
from llmortem.present.report import fleet, headline
from tests.report.lakes import at, incident, make_lake, report_on, request

SOURCES = [{"server": server, "deployment": "a"} for server in ("a", "a-1", "a-2", "a-3")]


def text_of(report):
    return as_markdown(report).replace("\xa0", " ")


def histogram(counts_by_minute):
    """Cumulative counts within 1 s, 5 s and 10 s, and of all."""
    return [
        {
            "server": "a", "sampled_at": at(minutes=minute), "meaning": "e2e_request_latency_seconds_bucket",
            "labels": f'{{"le": "{le}"}}', "value": value,
        }
        for minute, counts in counts_by_minute.items()
        for le, value in zip(("1.0", "5.0", "10.0", "+Inf"), counts, strict=True)
    ]  # fmt: skip


def steady(server, since_min, until_min, **signals):
    """Rows of `signals` and `timeline` for every 10 s."""
    moments = [at(seconds=second) for second in range(since_min * 60, until_min * 60, 10)]
    return [{"server": server, "deployment": "a", "started_at": moment, **signals} for moment in moments]


def timed(latency_s, requests=10, queue_s=0):
    return {
        "requests": requests, "latency_count": requests, "latency_sum_s": requests * latency_s, "phase_count": requests,
        "queue_sum_s": requests * queue_s, "prefill_sum_s": 0, "decode_sum_s": requests * (latency_s - queue_s),
    }  # fmt: skip


def lake_of(folder, signals, **tables):
    timeline = [{"server": row["server"], "started_at": row["started_at"], "waiting": 0} for row in signals]
    return make_lake(folder, signals=signals, timeline=timeline, sources=SOURCES, **tables)


@pytest.fixture(scope="module")
def scraped(tmp_path_factory):
    """On Monday, 1,000 answers within 1 s. On Tuesday, 900 within 5 s, 80 more within 10 s, and 20 slower."""
    counts = {0: (0, 0, 0, 0), 5: (1000,) * 4, 1440: (1000,) * 4, 1445: (1000, 1900, 1980, 2000)}
    signals = steady("a", 0, 6, latency_count=30) + steady("a", 1440, 1446, latency_count=30)
    sampled = [request(at(minutes=1441), latency_s=0.1)]
    return lake_of(tmp_path_factory.mktemp("lake"), signals, metric_samples=histogram(counts), requests=sampled)


@pytest.mark.parametrize(
    ("limit_s", "bounds", "tone", "words"),
    [
        (5, (0.9, 0.9), "bad", "Missed the 95% latency objective: 90.00% of answers came within 5 s."),
        (3, (0, 0.9), "bad", "0% to 90.0% of answers came within 3 s"),
        (7, (0.9, 0.98), "good", "Objective: 95%, which the histogram's buckets are too wide to judge"),
        (30, (0.98, 1), "good", "Whole answer within 30 s: 98.0% to 100%.** Objective: 95%. "),
    ],
)
def test_an_objective_is_judged_from_histograms_with_bounds(scraped, limit_s, bounds, tone, words):
    report = report_on(scraped, since=at(days=1), objectives={"latency_s": limit_s})
    objective = report.current.objectives[1]
    assert (objective.achieved_low, objective.achieved_high) == pytest.approx(bounds), "one trace is no sample"
    assert headline.headline(report)[0] == tone
    assert words in text_of(report)
    assert report.previous.latency.p50_s == 0.5


def test_a_log_alone_gives_a_mean_and_no_tile_that_cannot_be_measured(tmp_path):
    signals = steady("a", 0, 10, running=5, waiting=1, requests=20, output_tokens=2500)
    report = report_on(lake_of(tmp_path, signals))
    assert (report.current.mean_latency_s, report.current.time_per_token_s) == (3, 0.02)
    text = text_of(report)
    assert "**Found no incident. An answer took about 3.0 s on average.**" in text
    assert "not measurable" not in text
    assert text.count("llmortem record") == 1
    assert "Success rate" not in charts.overview_chart(report).svg


def test_a_rise_that_no_incident_explains_is_still_in_the_headline(tmp_path):
    signals = steady("a", 0, 50, **timed(2, requests=50)) + steady("a", 50, 60, **timed(6, requests=50))
    tone, words = headline.headline(report_on(lake_of(tmp_path, signals)))
    assert (tone, words) == ("plain", "Found no incident, but mean latency peaked at 6.0\xa0s, from a usual 2.0\xa0s.")


def test_a_period_that_is_slow_throughout_is_held_against_the_one_before(tmp_path):
    signals = [row for server in ("a-1", "a-2") for row in steady(server, -10, 0, **timed(2))]
    signals += [row for server in ("a-1", "a-2") for row in steady(server, 0, 10, **timed(6))]
    report = report_on(lake_of(tmp_path, signals))
    assert "Found no incident, but mean latency rose to 6.0 s, from 2.0 s the period before." in text_of(report)
    assert {cell.grade for row in fleet.overviews(report)[0].rows for cell in row.cells} == {3}


@pytest.fixture(scope="module")
def slowed(tmp_path_factory):
    """For 20 minutes a-2 gets three times the requests, and queues. Ten minutes later it is far slower still."""
    usual = timed(2) | {"prefix_queries": 100, "prefix_hits": 80}
    signals = [*steady("a-1", 0, 90, **usual), *steady("a-3", 0, 90, **usual), *steady("a-2", 0, 40, **usual)]
    signals += steady("a-2", 40, 60, **usual | timed(6, requests=30, queue_s=4)) + steady("a-2", 60, 67, **usual)
    signals += steady("a-2", 67, 70, **usual | timed(900))
    lake = lake_of(
        tmp_path_factory.mktemp("lake"),
        signals,
        requests=[request(at(minutes=minute), "a-1") for minute in range(90)],
        incidents=[
            incident("short", "kv_cache_exhaustion", at(minutes=5), at(minutes=6), "a-1"),
            incident("long", "kv_cache_exhaustion", at(minutes=40), at(minutes=59, seconds=50), "a-2"),
        ],
    )
    return report_on(lake)


def test_a_met_objective_does_not_head_a_slow_period(slowed):
    assert headline.headline(slowed) == (
        "bad",
        "Answers were slow for 21 min. Still, 100% of requests got a well-formed answer.",
    )


def test_the_card_shows_the_worst_incident_by_phase_with_the_signal_that_moved(slowed):
    (problem,) = slowed.problems
    assert problem.episodes[0].incident_id == "long"
    assert "clients reach their deadlines" not in problem.detail.chain, "no request failed"
    slowness = problem.detail.slowness
    assert [(moved.name, moved.before, moved.during) for moved in slowness.moved] == [("requests_per_s", 1, 3)]
    assert {phase.name: max(point.value for point in phase.points[:30]) for phase in slowness.phases} == {
        "queue_s": 4,
        "prefill_s": 0,
        "decode_s": 2,
    }
    chart = charts.incident_chart(problem.episodes[0], problem.detail, ZoneInfo("UTC"))
    assert "Requests per second: 1.0 before, 3.0 during" in chart.svg
    assert {"Replicas hit", "The others", "Queue"} <= {key.label for key in chart.keys}
    assert "Longest queue" not in chart.svg, "an empty panel"
    assert ">6<" in chart.svg and "00</text>" not in chart.svg.replace(":00<", "<"), "the later 900 s set no scale"


def test_the_slow_replica_stands_out_in_the_fleet(slowed):
    (overview,) = fleet.overviews(slowed)
    darker = {(row.server, cell.step) for row in overview.rows for cell in row.cells if cell.grade}
    assert (slowed.step_s, darker) == (60, {("a-2", minute) for minute in (*range(40, 60), 67, 68, 69)})
    assert as_html(slowed).count('<i class="grade-3"') == 20


def test_callers_have_their_share_failures_and_latency(tmp_path):
    requests = [request(at(hours=-1), caller="app")]
    requests += [request(at(), caller="app")] * 6 + [request(at())]
    requests += [request(at(), caller="<b>evals", completion_tokens=700, latency_s=30, cause="client_timeout")] * 3
    report = report_on(make_lake(tmp_path, requests=requests))
    assert r"| \<b\>evals | 3 | 30% | 0% | 75% | 3 | 30.0 s | 30.0 s |" in text_of(report)
    assert "| app | 6 | 60% | 100% | 21% | 0 | 2.0 s | 2.0 s |" in text_of(report)


def test_a_rollout_has_its_verdict_and_a_mark_on_the_chart(tmp_path):
    rollout = {
        "deployment": "a", "started_at": at(minutes=5), "new_replicas": 2, "changes": "version 0.11.2 to 0.12.0",
        "verdict": "no_change", "summary": "Latency is as before.",
    }  # fmt: skip
    rollouts = [rollout, rollout | {"started_at": at(days=2)}]
    report = report_on(lake_of(tmp_path, steady("a", 0, 10, **timed(2)), rollouts=rollouts))
    assert len(report.rollouts) == 1
    worse = replace(report, rollouts=[replace(report.rollouts[0], verdict="worse", summary="Latency doubled.")])
    assert "**A rollout made a worse.**\n\nMon 14 Dec 00:05:00. Latency doubled." in text_of(worse)
    assert "nothing to change" not in text_of(worse)
    assert "00:05:00 | a | version 0.11.2 to 0.12.0 | No change | Latency is as before. |" in text_of(report)
    assert charts.overview_chart(report).svg.count('class="mark-rule role-mark') == 2, "one in each panel"
