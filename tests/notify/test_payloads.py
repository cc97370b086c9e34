"""What each service would get. Requests are caught before they reach a socket."""

import json
import re
from datetime import datetime, timedelta

import pytest
import requests

from llmortem.notify.wording import inert
from tests.notify.listeners import StatedLake, incident, minute

SLACK = "slack://T0000AAAA/B0000BBBB/ccccDDDDeeeeFFFF"
TEAMS = "workflows://teams.invalid:443/workflow0000/signature0000"
PAGERDUTY = "pagerduty://integration0000@key0000"
QUOTED = "<!channel> <@U1> @here <at>all</at> <https://a.invalid|click> [click](https://a.invalid) *bold* ```\nBcc: x"


@pytest.fixture
def caught(monkeypatch):
    bodies = []

    def catch(_, request, **__):
        bodies.append(json.loads(request.body))
        answer = requests.Response()
        answer.status_code, answer._content, answer.request = 200, b"ok", request
        return answer

    monkeypatch.setattr(requests.Session, "send", catch)
    return bodies


def texts(value):
    if isinstance(value, dict | list):
        return [text for each in (value.values() if isinstance(value, dict) else value) for text in texts(each)]
    return [value] if isinstance(value, str) else []


@pytest.mark.parametrize(
    ("url", "kind"),
    [
        (SLACK, "apprise"),
        (f"{SLACK}?format=markdown&blocks=yes", "apprise"),
        (TEAMS, "apprise"),
        (PAGERDUTY, "apprise"),
        ("http://alertmanager.invalid", "alertmanager"),
    ],
)
def test_quoted_text_cannot_ping_or_add_markup(tmp_path, monkeypatch, caught, url, kind):
    monkeypatch.setenv("HOOK", url)
    lake = StatedLake(tmp_path / "lake", kind=kind)
    lake.state(incident("a", summary=QUOTED, server="@here", deployment="<!here>"), evidence=QUOTED).titles()
    (payload,) = caught
    text = "\n".join(texts(payload))
    assert text.count("channel") == 2
    assert re.findall(r"<[!@/a-z]|@\w|\]\(|://a\.invalid|\*bold|```|\nBcc", text) == []


def test_slack_gets_plain_escaped_text_and_a_link_that_works(tmp_path, monkeypatch, caught):
    monkeypatch.setenv("HOOK", SLACK)
    lake = StatedLake(tmp_path / "lake", report_url="https://reports.invalid/latest.html")
    lake.state(incident("a"), evidence="1 < 2 && 3 > 2").titles()
    ((attachment,),) = [payload["attachments"] for payload in caught]
    assert caught[0]["mrkdwn"] is False
    assert attachment["title"] == "kv_cache_exhaustion (likely). Summary of a."
    assert "Why: 1 &lt; 2 &amp;&amp; 3 &gt; 2\n" in attachment["text"]
    assert attachment["text"].endswith("\nReport: https://reports.invalid/latest.html")


@pytest.mark.parametrize(
    "text",
    ["Raise --max-num-seqs in kv_cache_exhaustion", "--allowed-origins '*'", "vllm/__init__.py", "2 * 3 * 4 < 5"],
)
def test_ordinary_text_is_left_as_it_is(text):
    assert inert(text) == text


def test_pagerduty_gets_the_fix_within_its_limit_and_is_resolved_under_the_same_key(tmp_path, monkeypatch, caught):
    monkeypatch.setenv("HOOK", PAGERDUTY)
    lake = StatedLake(tmp_path / "lake", events=["incident"])
    for until in (10, 11, 30):
        lake.state(incident("a"), data_until=until, evidence="A long line. " * 500).titles()
    assert [payload["event_action"] for payload in caught] == ["trigger", "resolve"]
    assert caught[0]["dedup_key"] == caught[1]["dedup_key"]
    assert len(caught[0]["payload"]["summary"]) <= 1024
    assert "Enlarge the cache." in caught[0]["payload"]["summary"]


def test_pagerduty_is_not_paged_for_the_week_and_a_past_incident_s_page_is_resolved(tmp_path, monkeypatch, caught):
    monkeypatch.setenv("HOOK", PAGERDUTY)
    lake = StatedLake(tmp_path / "lake").state(incident("a"), data_until=60)
    for at in (60, 61, 120, 180):
        lake.titles(at, job="report", week="2026-W20")
    assert [payload["event_action"] for payload in caught] == ["trigger", "resolve"]
    assert caught[0]["dedup_key"] == caught[1]["dedup_key"]


@pytest.mark.parametrize("url", [TEAMS, PAGERDUTY])
def test_a_short_digest_keeps_its_fixes(tmp_path, monkeypatch, caught, url):
    monkeypatch.setenv("HOOK", url)
    past = [
        incident(f"i{n}", -60 * n, -60 * n + 5, affected_requests=n, next_step=f"Fix number {n}.") for n in range(1, 9)
    ]
    StatedLake(tmp_path / "lake").state(*past, evidence="A long line. " * 50).titles()
    text = "\n".join(texts(caught[0])).replace("\\", "")
    assert ("Fix number 8." in text, "Fix number 7." in text) == (True, True)
    assert url == PAGERDUTY or "Fix number 8.\n\nMore" in text


def test_corrupt_answers_that_go_on_are_critical(tmp_path, monkeypatch, caught):
    monkeypatch.setenv("HOOK", "http://alertmanager.invalid/")
    lake = StatedLake(tmp_path / "lake", kind="alertmanager")
    for failed in (2, 9):
        lake.state(incident("a", cause="numerical_corruption", affected_requests=failed)).titles()
    assert [[alert["labels"]["severity"] for alert in alerts] for alerts in caught] == [
        ["warning"],
        ["critical", "warning"],
    ]


def test_alertmanager_s_alert_is_renewed_relabelled_and_resolved(tmp_path, monkeypatch, caught):
    monkeypatch.setenv("HOOK", "http://alertmanager.invalid/")
    lake = StatedLake(tmp_path / "lake", kind="alertmanager", labels={"team": "llm"})

    def alerts(at):
        caught.clear()
        lake.titles(at)
        posted = [alert for payload in caught for alert in payload]
        assert {(alert["labels"]["incident"], alert["labels"]["team"]) for alert in posted} <= {("a", "llm")}
        return [(alert["labels"]["cause"], datetime.fromisoformat(alert["endsAt"]) - minute(at)) for alert in posted]

    lake.state(incident("a"))
    assert alerts(15) == alerts(75) == [("kv_cache_exhaustion", timedelta(hours=3))]
    changed = incident("b", cause="concurrency_cap")
    lake.state(changed, replaced={"a": "b"})
    assert alerts(80) == [("concurrency_cap", timedelta(hours=3)), ("kv_cache_exhaustion", timedelta(0))]
    lake.state(changed, replaced={"a": "b"}, data_until=85)
    assert (alerts(85), alerts(90)) == ([("concurrency_cap", timedelta(0))], [])


def pages(caught):
    keys = list(dict.fromkeys(payload["dedup_key"] for payload in caught))
    return [(payload["event_action"], keys.index(payload["dedup_key"])) for payload in caught]


def test_a_worsening_pages_again_and_a_correction_afterwards_does_not(tmp_path, monkeypatch, caught):
    monkeypatch.setenv("HOOK", PAGERDUTY)
    lake, worse = StatedLake(tmp_path / "lake"), incident("a", until=20, affected_requests=900)
    lake.state(incident("a")).titles()
    lake.state(worse, data_until=20).titles()
    lake.state(worse, data_until=60).titles(60)
    lake.state(worse | {"cause": "concurrency_cap"}, data_until=60).titles(61)
    assert pages(caught) == [("trigger", 0), ("trigger", 1), ("resolve", 0), ("resolve", 1)]


def test_a_past_incident_s_page_stays_open_if_it_comes_back(tmp_path, monkeypatch, caught):
    monkeypatch.setenv("HOOK", PAGERDUTY)
    lake = StatedLake(tmp_path / "lake")
    lake.state(incident("a"), data_until=25).titles(30)
    for at in (35, 50):
        lake.state(incident("a", until=34), data_until=34).titles(at)
    assert pages(caught) == [("trigger", 0), ("trigger", 0)]
