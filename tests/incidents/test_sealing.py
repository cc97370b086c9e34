"""A batch weighs only the days near its data, and the tables are still those of one run over everything."""

import random
from datetime import timedelta

import pytest

from llmortem import stages
from llmortem.detect import keys
from llmortem.incidents import stage
from llmortem.settings import Settings
from tests.incidents.test_outcomes import LOOP, OOM, TIMED_OUT, TOO_LONG
from tests.lakes import analyse, assert_same_contents, query
from tests.telemetry import START, Log, exchange, failure, save_trace

DAYS = 10
HOUR = 3600


def write_day(folder, number):
    """A start, some hours of traffic, and faults of which some go on for days."""
    chance, start = random.Random(number), START + timedelta(days=number)
    log = Log(start).launch(max_num_seqs=8 + number // 4).stats(10, 300)
    records = [exchange(at, start=start, id_=f"chatcmpl-{number}-{at}") for at in range(20, 13 * HOUR, 300)]
    if number in (1, 2, 3, 4):
        # Three crashes within a day of each other are one incident, so this one lasts for days.
        log.crash(2 * HOUR, OOM).launch(2 * HOUR + 60).crash(12 * HOUR, OOM).launch(12 * HOUR + 60)
    if number == 6:
        log.say(HOUR, "The plugin lost its key", "ERROR").bare(13 * HOUR, "INFO:     Shutting down")
    for at in chance.sample(range(400, 13 * HOUR), 2):
        records += [failure(at + n / 2, TOO_LONG, status=400, start=start) for n in range(chance.choice([1, 12]))]
    records.append(failure(2 * HOUR + 5, TIMED_OUT, start=start))
    records.append(exchange(chance.randrange(13 * HOUR), LOOP, "length", start=start, id_=f"chatcmpl-loop-{number}"))
    return log.save(folder / f"{number}.log"), save_trace(folder / f"{number}.jsonl", records)


@pytest.fixture(scope="module")
def days(tmp_path_factory):
    root = tmp_path_factory.mktemp("sealing")
    files = [write_day(root / "in", number) for number in range(DAYS)]
    analyse(root / "whole", root / "in")
    return root, files


def test_any_order_of_arrival_gives_the_same_tables(days, tmp_path, monkeypatch):
    root, files = days
    read, real = [], stage.read_findings
    monkeypatch.setattr(stage, "read_findings", lambda lake, days, runs: read.append(days) or real(lake, days, runs))
    (tmp_path / "in").mkdir()
    for numbers in ([0, 1, 2, 4, 5, 6], [3], [7], [8], [9]):
        for path in (path for number in numbers for path in files[number]):
            (tmp_path / "in" / path.name).hardlink_to(path)
        analyse(tmp_path / "lake", tmp_path / "in")
    assert_same_contents(tmp_path / "lake", root / "whole")
    assert query(tmp_path / "lake", "select occurrences from incidents where cause = 'gpu_oom'") == [(8,)]
    assert read[-1][0] >= f"{START + timedelta(days=5):%F}"


def test_a_sealed_incident_keeps_its_requests_on_a_day_that_is_weighed_again(tmp_path):
    """An outage ends just after midnight, on the first day of refusals that go on until near the new data."""
    midnight = 14 * HOUR
    Log().launch().crash(midnight - 60, OOM).launch(midnight + 300).save(tmp_path / "in/server.log")
    records = [failure(midnight + at, "Connection refused") for at in (30, 60)]
    records += [failure(midnight + hours * HOUR, TOO_LONG, status=400) for hours in (12, 32, 52)]
    save_trace(tmp_path / "in/1.jsonl", records)
    causes = "select cause, incident_id, started_at from requests where cause is not null order by started_at"
    before = analyse(tmp_path / "lake", tmp_path / "in")(causes)
    assert [cause for cause, _, _ in before[:2]] == ["gpu_oom"] * 2
    save_trace(tmp_path / "in/2.jsonl", [exchange(midnight + 100 * HOUR)])
    ask = analyse(tmp_path / "lake", tmp_path / "in")
    assert ask(causes) == before
    assert ask("select distinct outcome from outcomes") == [("incident",)]
    assert ask("select count(*) from incidents") == [(2,)]


def test_new_advice_is_worded_without_a_new_diagnosis(tmp_path, monkeypatch):
    (folder := tmp_path / "causes").mkdir()
    settings, log = Settings(cause_folders=[str(folder)]), Log().launch().crash(100, OOM).save(tmp_path / "server.log")
    diagnosed, real = [], stages.diagnose
    monkeypatch.setattr(stages, "diagnose", lambda *arguments: diagnosed.append(1) or real(*arguments))

    def advice_after(text):
        (folder / "gpu_oom.toml").write_text(text)
        return analyse(tmp_path / "lake", log, settings=settings)("select next_step from incidents")[0][0]

    signature = '[[signature]]\nid = "ours"\nmessage = "{}"\ntier = "root"\n[[signature.advice]]\ntext = "{}"\n'.format
    assert advice_after(signature("CUDA out of memory", "Call Ana.")) == "Call Ana."
    assert advice_after(signature("CUDA out of memory", "Call Anna.")) == "Call Anna."
    assert len(diagnosed) == 1
    assert advice_after(signature("Host out of memory", "Call Anna.")) != "Call Anna."
    assert len(diagnosed) == 2


@pytest.mark.parametrize("path", ["catalog/matcher.py", "detect/errors.py", "detect/rules/engine_stall.py"])
def test_the_code_that_detects_is_part_of_the_rules(path, tmp_path, monkeypatch):
    (tmp_path / path).parent.mkdir(parents=True)
    assert (keys._PACKAGE / path).exists()
    monkeypatch.setattr(keys, "_PACKAGE", tmp_path)
    monkeypatch.setattr(keys, "_files", keys._files.__wrapped__)
    before = keys.rules_key(Settings())
    (tmp_path / path).write_text("CHANGED = True")
    assert keys.rules_key(Settings()) != before
