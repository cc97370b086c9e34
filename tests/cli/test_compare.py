"""`llmortem compare` and `llmortem explain TIME`, mostly on a real capture of a restart without prefix caching."""

import json
import random
import re
from datetime import UTC, datetime
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest
from typer.testing import CliRunner

from llmortem.cli.app import app
from llmortem.errors import LlmortemError
from llmortem.times.typed import moment_in
from tests.compare.fleets import Fleet
from tests.lakes import analyse, command
from tests.telemetry import Log, exchange, failure, save_scrapes, save_trace

DOCS = Path(__file__).parents[2] / "docs"


def run(*arguments, status=0):
    result = CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stdout


def compared(*arguments):
    [result] = json.loads(run("compare", "--format", "json", *arguments))
    return result | {figure["name"]: figure for figure in result["figures"]}


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lake")
    analyse(folder, DOCS / "examples/restart")
    return f"--lake={folder}"


@pytest.mark.parametrize(
    "arguments", [(), ("--at", "2026-12-26T09:17:30Z"), ("--at", "9:18"), ("09:15..09:17:20", "09:18:20..09:21")]
)
def test_the_restart_made_it_worse(lake, arguments):
    result = compared(lake, *arguments)
    assert (result["verdict"], result["changed_settings"]) == ("worse", {"enable_prefix_caching": ["true", "false"]})
    # The client measured medians of 1.79 s and 4.69 s.
    median = result["latency_p50_s"]
    assert (median["before"], median["after"]) == pytest.approx((1.79, 4.69), rel=0.08)
    assert median["ratio_low"] < 4.69 / 1.79 < median["ratio_high"]


def test_the_page_shows_what_is_printed(lake):
    page, printed = (DOCS / "did-my-change-help.md").read_text(), run("compare", lake)
    for pattern in (r"(?m)^\S+: \w+$", r"Changed .*", r"Median latency +\d\."):
        assert re.search(pattern, printed)[0].split() == re.search(pattern, page)[0].split()


def test_a_gate_fails_only_on_what_it_names(lake):
    assert "worse" in run("compare", lake, "--fail-on", "worse", status=3)
    run("compare", lake, "09:18:20..09:21", "09:15..09:17:20", "--fail-on", "worse", "--fail-on", "inconclusive")
    run("compare", lake, "--tolerance", "900", "--fail-on", "worse")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--at", "2026-12-20T10:00"), "no traffic around 2026-12-20 10:00:00 UTC. The lake covers 2026-12-26 09:14"),
        (("--at", "noon"), "'noon' is not a date or time"),
        (("--at", "25:00"), "'25:00' is not a time of day"),
        (("--window", "5"), "--window '5' is not a length of time"),
        (("09:15..09:18",), "Give either --at TIME, or two things"),
        (("09:15..09:18", "09:17..09:21"), "The two periods overlap"),
        (("09:15..09:17", "09:18"), "'09:18' is not a period"),
        (("smollm2-135m", "smollm2-135"), "Did you mean smollm2-135m"),
        ((DOCS, "nowhere"), "There is no file or folder nowhere"),
    ],
)
def test_a_mistake_is_named(lake, arguments, message):
    with pytest.raises(LlmortemError, match=message):
        run("compare", lake, *arguments)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2026-12-21 14:30", "2026-12-21T13:30"),
        ("2026-12-21 14:30:00 UTC", "2026-12-21T14:30"),
        ("2026-12-21 9:30 +02:00", "2026-12-21T07:30"),
        ("9:30", "2026-12-22T08:30"),
        ("23:30", "2026-12-21T22:30"),
    ],
)
def test_times_as_people_type_them(text, expected):
    data = (datetime(2026, 12, 20, tzinfo=UTC), datetime(2026, 12, 22, 11, tzinfo=UTC))
    assert moment_in(text, ZoneInfo("Europe/Berlin"), [data]) == datetime.fromisoformat(f"{expected}Z")


def test_a_replica_is_compared_with_its_siblings_at_the_load_of_one(tmp_path):
    fleet = Fleet().serve("chat-0", 0, 30).serve("chat-1", 0, 30).serve("chat-2", 0, 30, slower=1.5)
    result = compared("chat", "chat-2", "--lake", fleet.save(tmp_path).lake.root)
    assert (result["verdict"], result["before"]["servers"]) == ("worse", ["chat-0", "chat-1"])
    assert result["requests_per_s"]["before"] == pytest.approx(2, rel=0.1)


def benchmark(path, token_s, date):
    """What `vllm bench serve --save-detailed` writes for 200 requests from 16 clients."""
    chance = random.Random(date)
    ttfts = [chance.uniform(0.05, 0.15) for _ in range(200)]
    gaps = [[token_s * chance.uniform(0.9, 1.1)] * 100 for _ in ttfts]
    starts = [1000 + n * (0.1 + 100 * token_s) / 16 for n in range(200)]
    path.write_text(json.dumps({
        "date": date, "model_id": "org/model", "num_prompts": 200, "completed": 200, "duration": starts[-1] - 999,
        "input_lens": [500] * 200, "output_lens": [101] * 200, "ttfts": ttfts, "itls": gaps, "start_times": starts,
    }))  # fmt: skip
    return path


def test_two_benchmark_runs_of_a_few_seconds_need_no_lake(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = benchmark(Path("a.json"), 0.010, "20261221-100000"), benchmark(Path("b.json"), 0.007, "20261222-150000")
    result = compared(*files)
    assert (result["verdict"], result["time_per_token_s"]["ratio"]) == ("better", pytest.approx(0.7, abs=0.02))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.json", "b.json"]


def test_a_gate_on_worse_stops_a_trade_off_and_says_why(tmp_path):
    files = [tmp_path / "a.json", tmp_path / "b.json"]
    for file, (ttft_ms, tpot_ms) in zip(files, ((100, 20), (400, 15)), strict=True):
        report = {"completed": 500, "num_prompts": 500, "mean_ttft_ms": ttft_ms, "mean_tpot_ms": tpot_ms}
        file.write_text(json.dumps(report | {"request_rate": 4}))
    stopped = command("compare", *files, "--fail-on", "worse")
    assert stopped.returncode == 3
    assert "Stopped: benchmark is mixed. Mean time to first token went from 100 ms to 400 ms" in stopped.stderr
    assert "Passed: benchmark is no_change." in command("compare", files[0], files[0], "--fail-on", "worse").stderr


def test_metrics_alone_give_quantiles_and_aborts(tmp_path):
    def rising(before, after):
        return lambda second: before * min(second, 600) + after * max(second - 600, 0)

    metrics = {
        'e2e_request_latency_seconds_bucket{le="1"}': rising(2, 0),
        'e2e_request_latency_seconds_bucket{le="5"}': rising(2, 2),
        'e2e_request_latency_seconds_bucket{le="+Inf"}': rising(2, 2),
        "e2e_request_latency_seconds_count{}": rising(2, 2),
        "e2e_request_latency_seconds_sum{}": rising(1, 6),
        'request_success_total{finished_reason="stop"}': rising(2, 1.8),
        'request_success_total{finished_reason="abort"}': rising(0, 0.2),
    }
    scrapes = save_scrapes(tmp_path / "metrics.txt", range(0, 1201, 15), **metrics)
    scrapes.write_text(scrapes.read_text().replace("}{}", "}"))
    analyse(tmp_path / "lake", scrapes)
    result = compared("10:00..10:09", "10:11..10:20", "--lake", tmp_path / "lake")
    assert [(result[name]["before"], result[name]["after"]) for name in ("latency_p50_s", "failure_ratio")] == [
        (0.5, 3),
        (0, pytest.approx(0.1, abs=0.002)),
    ]
    assert (result["verdict"], result["latency_p50_s"]["reading"]) == ("worse", None)


def test_a_moment_is_told_with_its_rollout_and_its_figures(lake):
    told = " ".join(run("explain", "2026-12-26 09:19:30", lake).split())
    assert "enable_prefix_caching true → false. Verdict: worse." in told
    assert re.search(r"Mean latency 4\.[5-8]\d s [12]\.\d\d s higher", told)
    assert "Rollout" in run("explain", "2026-12-26", "--format", "markdown", lake)
    with pytest.raises(LlmortemError, match=r"no data for 2026-12-25 09:18:00 to .* The lake covers 2026-12-26"):
        run("explain", "2026-12-25T09:19", lake)


def test_the_gate_stops_a_release_that_never_gets_ready(tmp_path):
    for side in ("old", "new"):
        Log().launch(model="org/embed").stats(10, 600).save(tmp_path / side / "embed.log")
    Log().launch(model="org/chat").stats(10, 600).save(tmp_path / "old/chat.log")
    Log().launch(700, model="org/chat", comes_up=False).save(tmp_path / "new/chat.log")
    printed = run("compare", tmp_path / "old", tmp_path / "new", "--fail-on", "worse", status=3)
    assert re.search(r"chat: worse\s+Why +No server of\s+\S+\s+got\s+ready", printed)


def test_failures_count_where_the_sides_have_different_sources(tmp_path):
    log = Log().launch().stats(10, 300)
    for at in range(10, 300):
        log.access(at)
    log.save(tmp_path / "old/server.log")
    save_trace(
        tmp_path / "new/t.jsonl", [failure(at, "Oops", status=500) if at % 2 else exchange(at) for at in range(200)]
    )
    result = compared(tmp_path / "old", tmp_path / "new")
    assert (result["verdict"], result["failure_ratio"]["after"]) == ("worse", pytest.approx(0.5, abs=0.01))
