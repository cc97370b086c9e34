"""Charts, grouping and wording."""

from datetime import timedelta
from zoneinfo import ZoneInfo

import pytest

from llmortem.catalog import CAUSES
from llmortem.present.render import charts
from llmortem.present.render.report import as_markdown
from llmortem.present.render.report_files import write_run_report
from llmortem.settings import Settings
from llmortem.text import words
from tests.report.lakes import at, incident, make_lake, report_on, request, run


def test_downsampling_keeps_a_ten_second_peak_and_a_gap(tmp_path):
    seconds = [s for s in range(0, 12 * 3600, 10) if not 5 * 3600 <= s < 6 * 3600]
    timeline = [{"server": "a", "started_at": at(seconds=s), "waiting": 77 if s == 15_010 else 1} for s in seconds]
    incidents = [incident("i", "concurrency_cap", at(hours=3), at(hours=9))]
    (problem,) = report_on(make_lake(tmp_path, timeline=timeline, incidents=incidents)).problems
    assert len(problem.detail.readings) <= 150
    assert max(reading.waiting for reading in problem.detail.readings) == 77

    svg, _ = charts.incident_chart(problem.episodes[0], problem.detail, ZoneInfo("Asia/Kolkata"))
    (line,) = [path for path in svg.split("<path") if 'stroke="#0072b2"' in path]
    assert line.count("M") == 2, "the line is lifted once, for the missing hour"
    assert ">12:00<" in svg and ">03:00<" not in svg, "the axis runs from 05:30 to 17:30 in this zone"
    assert "KV cache in use" not in svg


def test_many_incidents_are_grouped(tmp_path):
    causes = list(CAUSES)[:10]
    incidents = [
        incident(f"i{n}", causes[n % 10], at(minutes=n), at(minutes=n), affected_requests=n) for n in range(500)
    ]
    report = report_on(make_lake(tmp_path, incidents=incidents))
    assert [len(problem.episodes) for problem in report.problems] == [50] * 10
    text = as_markdown(report)
    assert text.count("The worst of 50 incidents") == 8
    assert "`llmortem explain i499`" in text
    assert "Other incidents" in text
    assert len(text.splitlines()) < 400


def test_a_crash_without_counted_requests_outranks_a_few_bad_answers(tmp_path):
    incidents = [
        incident("i", "grammar_desync", at(), at(), affected_requests=3),
        incident("j", "host_oom", at(hours=1), at(hours=1)),
    ]
    report = report_on(make_lake(tmp_path, incidents=incidents))
    assert [(total.cause, total.failed_requests) for total in report.causes] == [
        ("host_oom", None),
        ("grammar_desync", 3),
    ]


def test_an_incident_across_midnight_is_split_between_the_periods(tmp_path):
    failed = [request(at(hours=hours), cause="repetition_loop", incident_id="i") for hours in (23, 23, 25)]
    incidents = [incident("i", "repetition_loop", at(hours=23), at(hours=25), affected_requests=3)]
    (total,) = report_on(make_lake(tmp_path, requests=failed, incidents=incidents), since=at(days=1)).causes
    assert (total.failed_requests, total.previous_failed_requests, total.trend) == (1, 2, "recurring")


def test_one_undated_answer_gets_a_report(tmp_path):
    moment = at(seconds=20)
    failed = request(moment, cause="repetition_loop", incident_id="i", excerpt="again and again")
    lake = make_lake(
        tmp_path, requests=[failed], incidents=[incident("i", "repetition_loop", moment, moment, is_dated=False)]
    )
    html = write_run_report(lake, Settings(), moment, moment).read_text(encoding="utf-8")
    assert "Time unknown" in html and "1 request failed" in html and "again and again" in html
    assert "<svg" not in html
    private = write_run_report(lake, Settings(store_text="none"), moment, moment + timedelta(seconds=1))
    assert "again and again" not in private.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("ratio", "text"), [(1, "100%"), (0.9999996, "99.99996%"), (0.98766, "98.77%"), (0.00001, "0.001%"), (None, "–")]
)
def test_a_rate_is_never_rounded_to_all_or_nothing(ratio, text):
    assert words.percent(ratio) == text


@pytest.mark.parametrize(
    ("seconds", "text"), [(59.7, "1 min"), (3599, "59 min 59 s"), (7195, "2 h"), (90_000, "1 d 1 h")]
)
def test_durations(seconds, text):
    assert words.duration(seconds) == text


def test_a_card_names_the_flags_of_its_own_engine(tmp_path):
    runs = [run(at(), at(hours=1), engine="sglang", version="0.5.5")]
    lake = make_lake(tmp_path, server_runs=runs, incidents=[incident("i", "gpu_oom", at(minutes=5), at(minutes=5))])
    assert "--mem-fraction-static" in report_on(lake).problems[0].detail.will_not_help
