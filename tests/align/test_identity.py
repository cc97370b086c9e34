"""Which files are one server, and which records are one record."""

import gzip

import pytest

from llmortem.align.launch import merge_settings
from llmortem.settings import Settings
from tests.lakes import analyse, assert_same_contents
from tests.telemetry import Log, exchange, save_scrapes, save_trace

SERVERS = "select server, max(running) from engine_stats group by all order by all"


def busy(running, since=10, until=600, pid=7):
    log = Log(pid=pid).stats(since, until, running=lambda at: running + at // 60 % 3, prompt=lambda at: at)
    for at in range(since, until, 10):
        log.bare(at, 'INFO:     10.0.0.1:4000 - "POST /v1/completions HTTP/1.1" 200 OK\n' * 2 + "same line")
    return log


@pytest.mark.parametrize(
    ("first", "second", "names"),
    [
        ("east/server.log", "west/server.log", ["east", "west"]),
        ("east/logs/2026-05-12/vllm.log", "west/logs/2026-05-12/vllm.log", ["east", "west"]),
        ("replica-0.log", "replica-1.log", ["replica-0", "replica-1"]),
        ("a/chat.log", "a/embed.log", ["chat", "embed"]),
    ],
)
def test_logs_that_run_at_once_are_separate_servers(tmp_path, first, second, names):
    busy(10).launch().save(tmp_path / "in" / first)
    busy(20).launch().save(tmp_path / "in" / second)
    assert analyse(tmp_path / "lake", tmp_path / "in")(SERVERS) == list(zip(names, (12, 22), strict=True))


def test_files_sorted_by_kind_and_rotated_are_one_server(tmp_path):
    busy(10, until=300).launch().save(tmp_path / "in/logs/vllm.log.1")
    busy(10, since=300).save(tmp_path / "in/logs/vllm.log")
    save_scrapes(tmp_path / "in/metrics/scrapes.txt", range(10, 600, 15), num_requests_running=11)
    save_trace(tmp_path / "in/traces/client.jsonl", [exchange(50)])
    sql = analyse(tmp_path / "lake", tmp_path / "in")
    assert sql("select distinct server from sources") == [("model",)]
    assert sql("select count(*) from server_runs") == [(1,)]


@pytest.mark.parametrize("label", ['pod="chat-{n}"', 'instance="10.0.0.5:810{n}"'])
def test_metrics_go_to_the_replica_that_their_labels_name(tmp_path, label):
    for n in (0, 1):
        busy(10 + 10 * n).launch(port=8100 + n).save(tmp_path / f"in/chat-{n}.log")
        save_scrapes(
            tmp_path / f"in/export{'ba'[n]}.txt",
            range(10, 600, 15),
            labels=label.format(n=n),
            num_requests_running=100 + n,
        )
    assert analyse(tmp_path / "lake", tmp_path / "in")(SERVERS) == [("chat-0", 100), ("chat-1", 101)]


def test_two_unlabelled_scrape_loops_are_never_blended(tmp_path):
    for name, running in (("left", 3), ("right", 50)):
        save_scrapes(tmp_path / f"in/{name}.txt", range(0, 600, 15), num_requests_running=running)
    assert sorted(peak for _, peak in analyse(tmp_path / "lake", tmp_path / "in")(SERVERS)) == [3, 50]


def test_a_setting_names_a_server_outright(tmp_path):
    busy(10).save(tmp_path / "in/one/s.log")
    save_scrapes(tmp_path / "in/two/m.txt", range(10, 600, 15), num_requests_running=40)
    settings = Settings(servers=[{"name": "main", "deployment": "prod", "match": ["one/*", "two/*"]}])
    sql = analyse(tmp_path / "lake", tmp_path / "in", settings=settings)
    assert sql("select distinct server, deployment from sources") == [("main", "prod")]


def test_copies_and_overlapping_exports_count_once(tmp_path):
    records = [exchange(at) for at in range(20, 500, 20)]
    scrapes = {"num_requests_running": 11, "generation_tokens_total": lambda at: 7 * at}
    busy(10).save(tmp_path / "once/box/server.log")
    save_trace(tmp_path / "once/box/t.jsonl", records)
    save_scrapes(tmp_path / "once/box/m.txt", range(0, 600, 15), **scrapes)
    box = tmp_path / "twice/box"
    early = busy(10, until=400).save(box / "morning.log")
    busy(10, since=200).save(box / "noon.log")
    (box / "morning.log.gz").write_bytes(gzip.compress(early.read_bytes()))
    for name, part, times in (("a", records[:15], range(0, 405, 15)), ("b", records[8:], range(210, 600, 15))):
        save_trace(box / f"t{name}.jsonl", part)
        save_scrapes(box / f"m{name}.txt", times, **scrapes)
    for name in ("once", "twice"):
        analyse(tmp_path / f"{name}-lake", tmp_path / name)
    assert_same_contents(tmp_path / "twice-lake", tmp_path / "once-lake")


def test_a_reused_id_is_two_requests(tmp_path):
    log = Log().launch()
    for at, limit in ((20, 11), (90, 22)):
        log.say(
            at, f"Received request chatcmpl-retry: params: SamplingParams(n=1, max_tokens={limit}), lora_request: None."
        )
    log.save(tmp_path / "in/s.log")
    save_trace(tmp_path / "in/t.jsonl", [exchange(at, id_="chatcmpl-retry", max_tokens=None) for at in (20, 90)])
    assert analyse(tmp_path / "lake", tmp_path / "in")("select max_tokens from requests order by started_at") == [
        (11,),
        (22,),
    ]


def test_counter_resets_and_old_names_do_not_distort_the_gauges(tmp_path):
    save_scrapes(
        tmp_path / "m.txt",
        range(0, 60, 10),
        generation_tokens_total=lambda at: 50 * (at if at < 30 else at - 20),
        gpu_cache_usage_perc=0.9,
        kv_cache_usage_perc=0.5,
        process_start_time_seconds=lambda at: 1778579000 if at < 30 else 1778580022,
    )
    sql = analyse(tmp_path / "lake", tmp_path / "m.txt")
    assert (
        sql("select generation_tokens_per_s, kv_usage_ratio from engine_stats order by sampled_at")
        == [(None, 0.5)] + [(50, 0.5)] * 5
    )
    assert sql("select end_reason from server_runs order by started_at") == [("unknown",), (None,)]


def test_launch_arguments_are_read_without_being_evaluated():
    args = (
        "non-default args: {'model': 'a/b', 'api_key': ['hush'], 'c': Config(x=<Mode.A: 3>, y='),'), 'max_num_seqs': 4}"
    )
    config = "Initializing a V1 LLM engine (v0.11.2) with config: model='a/b', dtype=torch.float16, max_seq_len=2048"
    assert merge_settings([("args", args), ("config", config)]) == {
        "model": "a/b", "api_key": "[redacted]", "c": "Config(x=<Mode.A: 3>, y='),')", "max_num_seqs": 4,
        "engine": "vllm", "dtype": "float16", "max_model_len": 2048, "version": "0.11.2",
    }  # fmt: skip
