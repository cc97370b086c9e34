import pytest

from llmortem.catalog import CAUSES
from llmortem.errors import LlmortemError
from llmortem.lake.notes import load_notes
from llmortem.present.render.report import as_html, as_markdown
from tests.report.lakes import at, incident, make_lake, report_on, request


@pytest.fixture
def lake(tmp_path):
    """90 healthy requests at 01:00, and a load test at 12:00 in which 10 of 20 failed."""
    test = {"caller": "o'brien", "latency_s": 50.0}
    requests = [
        *[request(at(hours=1), caller="app")] * 90,
        *[request(at(hours=12), **test)] * 10,
        *[request(at(hours=12), **test, cause="kv_cache_exhaustion", incident_id="i1")] * 10,
    ]
    timeline = [{"server": "a", "started_at": at(hours=h), "kv_usage_ratio": kv} for h, kv in ((1, 0.3), (12, 1))]
    incidents = [incident("i1", "kv_cache_exhaustion", at(hours=12), at(hours=13))]
    return make_lake(tmp_path, requests=requests, timeline=timeline, incidents=incidents)


def noted(lake, text):
    (lake.root / "notes.toml").write_text(text)
    return report_on(lake)


@pytest.mark.parametrize(
    ("rule", "kv_peak"),
    [("since = 2026-12-14T13:00:00+01:00\nuntil = 2026-12-14T14:00:00+01:00", 0.3), ('caller = "o\'brien"', 1)],
)
def test_a_load_test_is_left_out_and_the_report_says_so(lake, rule, kv_peak):
    report = noted(lake, f'[[exclude]]\nreason = "Load test"\n{rule}')
    assert (report.current.traffic.requests, report.current.traffic.success_rate) == (90, 1)
    assert (report.causes, report.problems) == ([], [])
    assert (report.services[0].latency.p99_s, report.services[0].capacity.kv_peak_ratio) == (2, kv_peak)
    assert "notes leave out 20 requests and 1 incident" in as_markdown(report)


def test_an_exclusion_for_another_server_changes_nothing(lake):
    report = noted(lake, '[[exclude]]\nreason = "Load test"\nsince = 2026-12-14\nserver = "b"')
    assert (report.current.traffic.failed_requests, report.excluded) == (10, [])


def test_an_excluded_incident_takes_only_its_own_requests(lake):
    report = noted(lake, '[[incident]]\nid = "i1"\nexclude = true')
    assert (report.current.traffic.requests, report.problems) == (100, [])


def test_a_corrected_cause_moves_the_requests_the_budget_and_the_fix(lake):
    report = noted(lake, '[[incident]]\nid = "group-i1"\ncause = "client_timeout"\nticket = "https://t.example/1"')
    assert [(total.cause, total.failed_requests) for total in report.causes] == [("client_timeout", 10)]
    assert (report.current.objectives[0].budget_spent, report.causes[0].fix) == (0, CAUSES["client_timeout"].fix)
    html = as_html(report)
    assert "Diagnosed as kv_cache_exhaustion" in html
    assert '<a href="https://t.example/1"' in html


def test_only_a_web_address_becomes_a_link(lake):
    html = as_html(noted(lake, '[[incident]]\nid = "i1"\nticket = "javascript:alert(1)"'))
    assert "</b> javascript:alert(1)</p>" in html


def test_a_note_on_no_incident_is_reported(lake):
    report = noted(lake, '[[incident]]\nid = "i2"\nnote = "x"\n[[incident]]\nid = "group-i1"\nnote = "y"')
    assert [fault.detail for fault in report.coverage.faults] == ["No incident has the id i2, so its note is unused."]


def test_a_note_on_an_incident_beats_one_on_its_group(lake):
    (lake.root / "notes.toml").write_text(
        '[[incident]]\nid = "i"\nnote = "own"\n[[incident]]\nid = "g"\nnote = "group"'
    )
    notes = load_notes(lake)
    assert [notes.for_incident(id_, "g").note for id_ in ("i", "j")] == ["own", "group"]
    assert notes.for_incident("j", "h") is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[[incident]]\nid = "i"\ntiket = "x"', r"notes.toml:3: unknown key incident.tiket. Did you mean ticket\?"),
        ('[[incident]]\nid = "i"\ncause = "gremlins"', "'gremlins' is not a cause id"),
        ('[[exclude]]\nreason = "x"', "would exclude everything"),
        ('[[exclude]]\nreason = "x"\nsince = 2026-12-15\nuntil = 2026-12-14', "until must be later than since"),
    ],
)
def test_a_faulty_note_is_refused(lake, text, message):
    with pytest.raises(LlmortemError, match=message):
        noted(lake, text)
