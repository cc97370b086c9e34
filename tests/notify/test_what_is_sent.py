"""Which messages a listener gets as a lake changes."""

import errno
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from llmortem.catalog import CAUSES
from llmortem.detect.lost_targets import MAY_BE_STOPPED
from llmortem.errors import LlmortemError
from llmortem.lake.note_writing import write_note
from llmortem.lake.store import Lake
from llmortem.lake.tables import OUTCOMES, ROLLOUTS
from llmortem.lake.writing import writing
from llmortem.settings import Settings, load_settings
from tests.notify.listeners import TOKEN, StatedLake, incident, minute

FULL = "kv_cache_exhaustion (likely). Summary of a."


@pytest.fixture
def lake(tmp_path, hook):
    """Past its first run."""
    lake = StatedLake(tmp_path / "lake").state()
    assert lake.titles() == []
    return lake


def test_an_incident_is_sent_once_and_followed_up_once_when_it_ends(lake, hook):
    assert lake.state(incident("a")).titles() == [FULL]
    (message,) = hook.take()
    assert (message["title"], message["type"]) == (FULL, "failure")
    for part in ("2026-05-12 10:00:00 to 10:10:00 UTC", "chat-0", "Not known to have ended", "The cache was full."):
        assert part in message["message"]
    assert "Fix: Enlarge the cache.\nMore: llmortem explain a" in message["message"]
    grown = incident("a", until=20, affected_requests=12)
    assert lake.state(grown, data_until=29).titles() == []
    assert lake.state(grown, data_until=30).titles() == [f"Ended: {FULL}"]
    assert lake.state(grown | {"affected_requests": 13}, data_until=90).titles(at=90) == []
    assert [message["type"] for message in hook.take()] == ["success"]


def test_data_that_stops_does_not_end_an_incident(lake):
    lake.state(incident("a")).titles()
    assert lake.titles(at=10_000) == []
    assert lake.state(incident("a"), data_until=60).titles(at=10_000) == [f"Ended: {FULL}"]


def test_an_incident_that_had_ended_when_it_was_found_is_one_message(lake, hook):
    assert lake.state(incident("a"), data_until=40).titles(at=40) == [FULL]
    assert "No sign of it in the 30 min of data since." in hook.take()[0]["message"]
    assert lake.state(incident("a"), data_until=90).titles(at=90) == []


def test_an_incident_that_comes_back_after_its_end_is_not_lost(lake):
    lake.state(incident("a"), data_until=40).titles(at=40)
    assert lake.state(incident("a", until=50, occurrences=2), data_until=50).titles(at=50) == [f"Again: {FULL}"]


def test_a_fleet_is_one_message_also_when_a_replica_joins_later(lake, hook):
    replicas = [incident(f"a{n}", server=f"chat-{n}", group_id="g") for n in range(3)]
    (title,) = lake.state(*replicas[:2]).titles()
    assert "10 requests failed" in title
    assert "2 of 3 replicas" in title
    assert lake.state(*replicas).titles() == []
    assert lake.state(replicas[2]).titles() == []


def test_an_incident_that_spreads_or_speeds_up_is_sent_again_and_steady_growth_is_not(lake, hook):
    replicas = [incident(f"a{n}", server=f"chat-{n}", group_id="g", cause="gpu_oom") for n in range(3)]
    lake.state(replicas[0]).titles()
    assert lake.state(*replicas).titles()[0].startswith("Worse: gpu_oom")
    assert "Change: It has spread from 1 replica to 3." in hook.take()[-1]["message"]

    def grown(until, failed):
        return lake.state(*replicas, incident("b", until=until, affected_requests=failed), data_until=until).titles(
            until
        )

    assert (len(grown(10, 5)), grown(20, 10)) == (1, [])
    assert not any("Worse" in title for title in grown(100, 50))
    assert grown(120, 565) == ["Worse: kv_cache_exhaustion (likely). Summary of b."]
    assert grown(130, 600) == []


def test_a_message_that_is_refused_for_its_text_goes_out_without_it_and_blocks_no_other(lake, hook):
    hook.forbidden = "../../"
    assert len(lake.state(*history(3), evidence="cannot open ../../model").titles()) == 3
    assert [message["title"] for message in hook.take()] == ["kv_cache_exhaustion on chat"] * 3
    hook.forbidden = "llmortem explain i"
    assert "HTTP 403" in lake.state(*history(6), incident("late", affected_requests=1)).deliver().problem
    assert [message["title"] for message in hook.take()] == ["kv_cache_exhaustion (likely). Summary of late."]


def test_a_receiver_that_takes_five_seconds_gets_a_message_once(lake, hook):
    hook.on_request = lambda: time.sleep(5)
    assert (lake.state(incident("a")).titles(), lake.titles()) == ([FULL], [])


def test_a_failure_is_sent_although_the_lake_cannot_be_written(lake, hook, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    lake.state(incident("a"))
    monkeypatch.setattr(Lake, "install", refuse)
    assert "Read-only file system" in lake.deliver(job="run", failure="Read-only file system").problem
    assert [message["title"][:23] for message in hook.take()] == ["llmortem's batch failed"]


def test_a_digest_leads_with_what_is_open(lake, hook):
    live = incident("live", affected_requests=2, next_step="Act now.")
    assert lake.state(*history(9), live).titles() == ["llmortem digest: 10 incidents; 1 still open"]
    text = hook.take()[0]["message"]
    assert text.index("Act now.") < text.index("Summary of i9")


def test_an_incident_that_later_data_disproves_is_withdrawn(lake):
    lake.state(incident("a")).titles()
    assert lake.state().titles() == ["Withdrawn: with more data, kv_cache_exhaustion on chat (a) is no incident."]
    assert lake.titles() == []


def test_a_note_on_one_replica_corrects_or_silences_them_all(lake, hook):
    replicas = [incident(f"a{n}", server=f"chat-{n}", group_id="a0") for n in range(3)]
    lake.state(*replicas).titles()
    write_note(lake.lake, ["a2"], {"cause": "gpu_hardware_fault"})
    assert lake.titles()[0].startswith("Cause changed from kv_cache_exhaustion to gpu_hardware_fault (confirmed)")
    assert CAUSES["gpu_hardware_fault"].fix[:40] in hook.take()[-1]["message"]
    write_note(lake.lake, ["a2"], {"status": "expected"})
    assert lake.titles()[0].startswith("Marked expected: ")
    assert lake.state(*(row | {"affected_requests": 900} for row in replicas)).titles() == []


def test_a_changed_cause_is_followed_up_once_and_a_changed_id_is_not(lake):
    lake.state(incident("a")).titles()
    assert lake.state(incident("b"), replaced={"a": "b"}).titles() == []
    lake.state(incident("c", cause="concurrency_cap"), replaced={"a": "c", "b": "c"})
    assert lake.titles() == ["Cause changed from kv_cache_exhaustion to concurrency_cap (likely). Summary of c."]
    assert lake.titles() == []


def history(size):
    return [incident(f"i{n}", -60 * n, -60 * n + 5, affected_requests=n) for n in range(1, size + 1)]


def test_a_first_run_over_history_is_one_digest(tmp_path, hook):
    lake = StatedLake(tmp_path / "lake").state(*history(3))
    lake.settings = lake.settings.model_copy(update={"sources": Settings(sources=[{"path": "/gone"}]).sources})
    assert lake.titles(job="run", week="2026-W19") == ["llmortem digest: 3 incidents, 1 quiet source"]
    text = hook.take()[0]["message"]
    assert text.index("Summary of i3") < text.index("Enlarge") < text.index("Summary of i1") < text.index("gone quiet")
    assert lake.titles(job="run", week="2026-W19") == []
    assert len(lake.state(*history(6)).titles()) == 3


def test_a_later_flood_is_a_digest_too(lake, hook):
    assert lake.state(*history(40)).titles() == ["llmortem digest: 40 incidents"]
    assert len(hook.take()[0]["message"]) <= 3000
    assert lake.titles() == []


@pytest.mark.parametrize(
    ("entry", "change", "is_sent"),
    [
        ({"causes": ["gpu_oom"]}, {}, False),
        ({"causes": ["gpu_oom"]}, {"cause": "gpu_oom"}, True),
        ({"skip_causes": ["kv_cache_exhaustion"]}, {}, False),
        ({"min_confidence": "likely"}, {}, True),
        ({"min_confidence": "confirmed"}, {}, False),
        ({"deployments": ["ch*"]}, {}, True),
        ({"deployments": ["search"]}, {}, False),
        ({"min_requests": 6}, {}, False),
        ({"min_requests": 6}, {"slowed_requests": 1}, True),
        ({"min_requests": 6}, {"affected_requests": None}, True),
        ({"min_minutes": 11}, {}, False),
        ({"min_requests": 6, "min_minutes": 11}, {"cause": "gpu_oom"}, True),
        ({"events": ["weekly"]}, {}, False),
    ],
)
def test_filters(tmp_path, hook, entry, change, is_sent):
    assert len(StatedLake(tmp_path / "lake", **entry).state(incident("a", **change)).titles()) == is_sent


def test_an_incident_is_sent_when_it_grows_past_a_filter_and_follow_ups_can_be_turned_off(tmp_path, hook):
    lake = StatedLake(tmp_path / "lake", min_requests=6, events=["incident"])
    assert lake.state(incident("a")).titles() == []
    assert lake.state(incident("a", affected_requests=6)).titles() == [FULL]
    assert lake.state(incident("a", affected_requests=6), data_until=30).titles() == []
    assert len(hook.take()) == 1


@pytest.mark.parametrize(
    ("steps", "told"),
    [
        ([("better", False), ("better", True), ("better", True)], [None, "made things better.", None]),
        ([("worse", False), ("mixed", False), ("worse", True)], ["worse, on the data so far.", None, None]),
        ([("worse", False), ("no_change", True)], ["worse, on the data so far.", "With more data: the rollout"]),
    ],
)
def test_a_rollout_s_harm_is_told_at_once_and_any_other_verdict_when_it_settles(lake, hook, steps, told):
    rollout = {"rollout_id": "r", "deployment": "chat", "started_at": minute(0), "ended_at": minute(5)}
    rollout |= {"changes": "version 0.31.0 → 0.32.0", "summary": "Latency moved."}
    for (verdict, is_settled), words in zip(steps, told, strict=True):
        with writing(lake.lake):
            rows = ROLLOUTS.frame([rollout | {"verdict": verdict, "is_settled": is_settled}])
            lake.lake.publish_whole(ROLLOUTS, rows)
        assert [words in title for title in lake.titles()] == [True] * (words is not None)
    assert hook.take()[0]["message"].endswith(
        "Change: version 0.31.0 → 0.32.0\nWhy: Latency moved.\nMore: llmortem compare --at 2026-05-12T10:00:00Z"
    )


def test_a_failed_delivery_is_retried_and_shows_no_address(lake, hook, caplog, capsys):
    caplog.set_level("INFO")
    hook.status = 503
    warning = lake.state(*history(4)).deliver().warning
    assert warning == "Could not notify through $HOOK: JSON answered HTTP 503. The next batch will try again."
    assert hook.attempts == 4
    hook.status = 200
    assert (len(lake.titles()), lake.titles()) == (4, [])
    stored = b"".join(path.read_bytes() for path in lake.lake.root.rglob("*") if path.is_file())
    for text in (caplog.text, *capsys.readouterr(), stored.decode(errors="replace")):
        assert TOKEN not in text
        assert hook.address not in text


@pytest.mark.parametrize(("url", "problem"), [("", "is not set"), (f"nonsense://{TOKEN}", "no URL that Apprise knows")])
def test_a_bad_address_is_named_by_its_variable(lake, monkeypatch, url, problem):
    monkeypatch.setenv("HOOK", url)
    warning = lake.state(incident("a")).deliver().warning
    assert ("$HOOK" in warning, problem in warning, TOKEN in warning) == (True, True, False)


def test_two_runs_at_once_send_one_message(lake, hook):
    lake.state(incident("a"))
    with ThreadPoolExecutor() as pool:
        assert sorted(pool.map(lambda _: lake.titles(), range(3))) == [[], [], [FULL]]


def test_a_failing_batch_is_told_once_a_day_and_again_after_it_had_recovered(lake, hook):
    failed, key = ["llmortem's batch failed (run), so incidents may be missed."], "sk-" + "a" * 30
    assert lake.titles(job="run", failure=f"Refused {key}") == failed
    assert key not in hook.take()[0]["message"]
    assert lake.titles(job="intake") == lake.titles(at=90, job="run", failure="Again") == []
    assert lake.titles(at=30 + 24 * 60, job="run", failure="Again") == failed
    assert lake.titles(at=1500, job="run") == []
    assert lake.titles(at=1560, job="run", failure="Again") == failed


@pytest.mark.parametrize(
    ("toml", "problem"),
    [
        (f'[[notify]]\nurl_env = "slack://{TOKEN}"', "the name of an environment variable"),
        ('[[notify]]\nurl_env = "A"\n[[notify]]\nurl_env = "A"', "each its own name"),
        ('[[notify]]\nurl_env = "A"\ncauses = ["oom"]', "not a cause id"),
        ('report_url = "reports.example"', "http"),
    ],
)
def test_bad_settings_are_refused(tmp_path, toml, problem):
    (tmp_path / "llmortem.toml").write_text(toml)
    with pytest.raises(LlmortemError, match=problem) as refusal:
        load_settings(tmp_path / "llmortem.toml")
    assert TOKEN not in str(refusal.value)


def test_a_refused_follow_up_still_says_what_is_new(lake, hook):
    lake.state(incident("a")).titles()
    hook.take()
    hook.forbidden = "The cache was full"
    lake.state(incident("a", until=20, affected_requests=900), data_until=20).titles()
    assert [body["title"] for body in hook.take()] == ["Worse: kv_cache_exhaustion on chat"]


def test_a_server_that_goes_down_without_an_error_is_told_of_once(lake):
    down = {"server": "chat-0", "deployment": "chat", "kind": "outage", "outcome": "unexplained", "message": "Gone."}
    drained = down | {"message": "Gone." + MAY_BE_STOPPED}
    rows = [row | {"first_at": minute(n)} for row in (down, drained) for n in (5, 20)]
    lake.state()
    with writing(lake.lake):
        lake.lake.publish_whole(OUTCOMES, OUTCOMES.frame(rows))
    titles = ["chat-0 went down, and nothing says why.", "chat-0 went down, or was stopped."]
    assert (sorted(lake.titles()), lake.titles()) == (titles, [])
