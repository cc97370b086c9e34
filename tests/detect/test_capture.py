"""The real capture in data/, as it is and disguised. A rule that fits only its figures would fail here."""

import gzip
import json
import os
import random
import re
from datetime import UTC, datetime, timedelta

import pytest

from tests.lakes import CAPTURE, analyse
from tests.telemetry import PROSE, exchange, failure

CAUSES = ["numerical_corruption", "kv_cache_exhaustion"]
BEGAN = datetime(2026, 12, 25, 3, 24, tzinfo=UTC)


@pytest.fixture(scope="module")
def original():
    opened = {
        path.name: (gzip.open if path.suffix == ".gz" else open)(path, "rt", newline="")
        for path in CAPTURE.glob("*.*")
        if path.suffix != ".md"
    }
    texts = {name.partition(".")[0]: file.read() for name, file in opened.items()}
    for file in opened.values():
        file.close()
    return texts


def diagnosed(tmp_path, texts):
    (tmp_path / "in").mkdir()
    for name, text in texts.items():
        (tmp_path / "in" / name).write_bytes(text.encode())
        os.utime(tmp_path / "in" / name, (BEGAN.timestamp() + 40 * 86400,) * 2)
    return analyse(tmp_path / "lake", tmp_path / "in")


def causes(sql):
    return [cause for (cause,) in sql("select cause from incidents order by started_at")]


def hits(sql):
    return dict(sql("select cause, count(*) from requests where incident_id is not null group by all"))


def shifted_log(text, by):
    def moved(found):
        return f"{found[1]} {datetime.strptime('2026-' + found[2], '%Y-%m-%d %H:%M:%S') + by:%m-%d %H:%M:%S}"

    return re.sub(r"([A-Z]{4,}) (12-25 \d\d:\d\d:\d\d)", moved, text)


def shifted(texts, by):
    def iso(found):
        return f"{datetime.fromisoformat(found[0]) + by:%Y-%m-%dT%H:%M:%S}"

    def epoch(found):
        return str(int(found[0]) + int(by.total_seconds()))

    moved = {
        name: re.sub(r"\b17981\d{5}", epoch, re.sub(r"2026-12-25T\d\d:\d\d:\d\d", iso, text))
        for name, text in texts.items()
    }
    return moved | {"server": shifted_log(texts["server"], by)}


@pytest.fixture(scope="module")
def sql(tmp_path_factory, original):
    return diagnosed(tmp_path_factory.mktemp("capture"), original)


def test_both_causes_are_found_and_the_fsm_error_is_neither(sql):
    assert causes(sql) == CAUSES
    assert hits(sql) == {"numerical_corruption": 65, "kv_cache_exhaustion": 104}
    assert sql("select count(*), count(request_id), count(*) filter (has_span), max(peak_waiting) from requests") == [
        (296, 195, 174, 55)
    ]


def test_timeouts_follow_load_and_the_loops_do_not_need_it(sql):
    assert set(sql("select symptom, verdict from load_effects")) == {
        ("timeout", "follows_load"),
        ("character_run", "also_without_load"),
    }
    lead = dict(sql("select symptom, load_lead_s from load_effects where signal = 'kv_usage'"))
    assert lead["timeout"] > 0 > lead["character_run"]
    [(held,)] = sql("select distinct cache_time_ratio from load_effects where symptom = 'character_run'")
    assert 0.2 < held < 0.9


def test_the_cache_limit_is_near_what_the_full_server_sustained(sql):
    [(sustained,)] = sql("select avg(running) from engine_stats where kv_usage_ratio >= 0.9 and waiting > 0")
    limits = dict(sql("select kind, value from capacity_limits"))
    assert limits["deadline"] > limits["cache_fit"] == pytest.approx(sustained, rel=0.25)


@pytest.mark.parametrize(
    "by", [timedelta(days=6, hours=20, minutes=33, seconds=20), timedelta(days=-200, hours=9)], ids=str
)
def test_another_time_gives_the_same_verdict(tmp_path, original, sql, by):
    """The first shift puts New Year's midnight inside both incidents."""
    moved = diagnosed(tmp_path, shifted(original, by))
    times = "select cause, started_at, ended_at, affected_requests from incidents order by started_at"
    assert moved(times) == [(cause, start + by, end + by, hit) for cause, start, end, hit in sql(times)]


@pytest.mark.parametrize("hours", [-8, 5.75, 13])
def test_a_log_in_another_zone_is_put_right(tmp_path, original, sql, hours):
    moved = diagnosed(tmp_path, original | {"server": shifted_log(original["server"], timedelta(hours=hours))})
    assert moved("select utc_offset_s, clock_basis from sources where kind = 'logs'") == [(hours * 3600, "request_ids")]
    assert moved("from incidents") == sql("from incidents")


def test_a_log_and_metrics_alone_find_the_zone(tmp_path, original):
    moved = diagnosed(
        tmp_path, {"metrics": original["metrics"], "server": shifted_log(original["server"], timedelta(hours=9))}
    )
    assert moved("select utc_offset_s from sources where kind = 'logs'") == [(9 * 3600,)]
    assert causes(moved) == CAUSES


def test_another_model_and_version_change_nothing(tmp_path, original, sql):
    renamed = {
        name: text.replace("smollm2-135m", "Big-Coder-70B").replace("0.11.2", "0.10.2")
        for name, text in original.items()
    }
    assert hits(diagnosed(tmp_path, renamed)) == hits(sql)


def test_a_server_ten_times_the_size_gives_the_same_verdict(tmp_path, original):
    log = re.sub(
        r"(Running: |Waiting: |throughput: )(\d+)", lambda found: f"{found[1]}{int(found[2]) * 10}", original["server"]
    )
    trace = "".join(original["requests"].replace("chatcmpl-", f"chatcmpl-{n or ''}") for n in range(10))
    scaled = diagnosed(tmp_path, {"server": log, "requests": trace})
    assert causes(scaled) == CAUSES
    assert hits(scaled) == {"numerical_corruption": 650, "kv_cache_exhaustion": 1040}


@pytest.mark.parametrize("dropped", ["server", "metrics", "requests", "spans"])
def test_any_one_source_may_be_missing(tmp_path, original, dropped):
    assert causes(diagnosed(tmp_path, {name: text for name, text in original.items() if name != dropped})) == CAUSES


def test_a_trace_alone_does_not_blame_the_cache_and_asks_for_gauges(tmp_path, original):
    alone = diagnosed(tmp_path, {"requests": original["requests"]})
    blamed = dict(alone("select cause, count(*) from requests where cause is not null group by all"))
    assert blamed == {"numerical_corruption": 65, "client_timeout": 104}
    assert alone("select confidence from incidents where cause = 'client_timeout'") == [("suspected",)]
    assert alone("select count(*) > 0 from evidence where role = 'missing' and statement like '%server log%'") == [
        (True,)
    ]


def test_background_noise_is_labelled_and_is_no_incident(tmp_path, original, sql):
    chance, noise = random.Random(4), []
    for n in range(6000):
        at, luck, common = n - 3000, chance.random(), {"start": BEGAN, "model": "smollm2-135m"}
        if luck < 0.01:
            noise.append(failure(at, "This model's maximum context length is 2048 tokens.", status=400, **common))
        else:
            noise.append(exchange(at, PROSE[:-5], "length" if luck < 0.025 else "stop", **common))
    buried = diagnosed(tmp_path, original | {"noise": "".join(json.dumps(record) + "\n" for record in noise)})
    assert hits(buried) == hits(sql)
    background = dict(
        buried("select cause, count(*) from requests where incident_id is null and cause is not null group by all")
    )
    assert background == {
        "context_length_exceeded": sum("error" in record for record in noise),
        "max_tokens_truncation": json.dumps(noise).count('"length"'),
    }
