"""The same log gives the same records in every wrapper, plus whatever the wrapper knows."""

import json
from datetime import datetime

import pytest

from tests.ingest.staging import staged
from tests.readers.samples import ACCESS, CRASH, CREATED, DEATH, LOG, LOG_KINDS, lines, stats

UTC_TIME, STAND_IN_TIME = datetime(2026, 3, 14, 8, 0, 1), datetime(2000, 3, 14, 9, 26, 53)
NANOS = 1773475200 * 10**9


def stamp(n):
    return f"2026-03-14T08:00:{n:02}.000000000Z"


def each(wrap, step=1):
    return lines(*[wrap(n, text) for n, text in enumerate(LOG)][::step])


def each_json(wrap, step=1):
    return each(lambda n, text: json.dumps(wrap(n, text)), step)


def nanos(n):
    return str(NANOS + n * 10**9)


def journal(n, message):
    return {"__REALTIME_TIMESTAMP": nanos(n)[:-3], "_HOSTNAME": "gpu1", "SYSLOG_IDENTIFIER": "vllm", "MESSAGE": message}


def fluent_bit(n, text):
    return {"date": int(nanos(n)) / 1e9, "log": text, "_p": "F", "kubernetes": {"pod_name": "llm-0"}}


LOKI = {"stream": {"pod": "llm-0"}, "values": [[nanos(n), text] for n, text in enumerate(LOG)][::-1]}
OTLP = [{"timeUnixNano": nanos(n), "body": {"stringValue": text}} for n, text in enumerate(LOG)]
CLOUDWATCH = [{"timestamp": int(nanos(n)[:-6]), "message": text} for n, text in enumerate(LOG)]
IN_POD = "llm-0\tcontainer vllm"
WRAPPED = {
    "plain": (lines(*LOG), None, STAND_IN_TIME),
    "crlf": (each(lambda _, text: text + "\r"), None, STAND_IN_TIME),
    "colours": (each(lambda _, text: "\x1b[1;36m" + text.replace(") ", ")\x1b[0;0m ", 1)), None, STAND_IN_TIME),
    "colours without escapes": (each(lambda _, text: "[0;36m" + text.replace(") ", ")[0;0m ", 1)), None, STAND_IN_TIME),
    "copied from a page": (each(lambda _, text: text.replace(" ", "\xa0") + " "), None, STAND_IN_TIME),
    "nul padding": ("\0" * 5000 + lines(*LOG) + "\0" * 100, None, STAND_IN_TIME),
    "custom prefix": (each(lambda _, text: text if text == ACCESS else f"[blue] {text}"), None, STAND_IN_TIME),
    "slurm": (each(lambda _, text: f" 0: {text}"), None, STAND_IN_TIME),
    "torchrun": (each(lambda _, text: f"[default0]:{text}"), None, STAND_IN_TIME),
    "mpirun": (each(lambda _, text: f"[1,0]<stdout>:{text}"), None, STAND_IN_TIME),
    "grep": (each(lambda n, text: f"logs/server.log:{n}:{text}"), None, STAND_IN_TIME),
    "ts": (each(lambda _, text: f"Mar 14 09:26:53 {text}"), None, STAND_IN_TIME),
    "local time": (each(lambda n, text: f"[2026-03-14 08:00:{n:02}] {text}"), None, UTC_TIME),
    "aws logs tail": (each(lambda n, text: f"{stamp(n)} ecs/vllm/{'8c' * 16} {text}"), "8c" * 16, UTC_TIME),
    "stern": (each(lambda _, text: f"llm-0 vllm {text}"), IN_POD, STAND_IN_TIME),
    "grafana csv": (
        "Time,Line,pod\n" + each(lambda n, text: '{},"{}",llm-0'.format(stamp(n), text.replace('"', '""')), -1),
        "llm-0", UTC_TIME,
    ),
    "fluent bit file": (each(lambda n, text: f"k: [{nanos(n)[:10]}.0, {json.dumps({'log': text})}]"), None, UTC_TIME),
    "compose": (each(lambda _, text: f"\x1b[36mllm-1  | \x1b[0m{text}"), "llm-1", STAND_IN_TIME),
    "compose with times": (each(lambda n, text: f"llm-1  | {stamp(n)} {text}"), "llm-1", UTC_TIME),
    "kubectl timestamps": (each(lambda n, text: f"2026-03-14T09:00:{n:02}.0+01:00 {text}"), None, UTC_TIME),
    "kubectl prefix": (each(lambda n, text: f"[pod/llm-0/vllm] {stamp(n)} {text}"), IN_POD, UTC_TIME),
    "cri": (each(lambda n, text: f"{stamp(n)} stdout F {text}"), None, UTC_TIME),
    "cri in parts": (
        each(lambda n, text: f"{stamp(n)} stdout P {text[:30]}\n{stamp(n)} stdout F {text[30:]}"), None, UTC_TIME,
    ),
    "docker": (each_json(lambda n, text: {"log": text + "\n", "stream": "stdout", "time": stamp(n)}), None, UTC_TIME),
    "journald": (each(lambda _, text: f"Mar 14 09:26:53 gpu1 vllm[41]: {text}"), "gpu1/vllm", STAND_IN_TIME),
    "journald iso": (each(lambda n, text: f"2026-03-14T08:00:{n:02}+0000 gpu1 vllm[4]: {text}"), "gpu1/vllm", UTC_TIME),
    "journald json": (each_json(journal), "gpu1/vllm", UTC_TIME),
    "journald bytes": (each_json(lambda n, text: journal(n, [*f"\x1b[0m{text}".encode()])), "gpu1/vllm", UTC_TIME),
    "logcli": (each(lambda n, text: f'{stamp(n)} {{pod="llm-0"}} {text}'), "llm-0", UTC_TIME),
    "logcli newest first": (each(lambda n, text: f'{stamp(n)} {{pod="llm-0"}}   {text}', -1), "llm-0", UTC_TIME),
    "logcli jsonl": (
        each_json(lambda n, text: {"labels": {"pod": "llm-0"}, "line": text, "timestamp": stamp(n)}, -1),
        "llm-0", UTC_TIME,
    ),
    "grafana text": (each(lambda n, text: f"{nanos(n)[:-6]}\t{stamp(n)}\t{text}", -1), None, UTC_TIME),
    "grafana local text": (each(lambda n, text: f"2026-03-14 08:00:{n:02}.000\t{text}"), None, UTC_TIME),
    "loki api": (json.dumps({"data": {"resultType": "streams", "result": [LOKI]}}), "llm-0", UTC_TIME),
    "fluent bit": (each_json(fluent_bit), "llm-0", UTC_TIME),
    "fluent bit array": (json.dumps([fluent_bit(*pair) for pair in enumerate(LOG)], indent=1), "llm-0", UTC_TIME),
    "fluent bit multiline": (
        lines(*(json.dumps(fluent_bit(*pair)) for pair in enumerate([*LOG[:4], "\r\n".join(CRASH)]))),
        "llm-0", UTC_TIME,
    ),
    "cloudwatch": (json.dumps({"events": CLOUDWATCH}, indent=4), None, UTC_TIME),
    "otlp": (json.dumps({"resourceLogs": [{"scopeLogs": [{"logRecords": OTLP}]}]}), None, UTC_TIME),
}  # fmt: skip


@pytest.mark.parametrize("wrapper", WRAPPED)
def test_a_wrapper_adds_its_origin_and_time_and_changes_nothing_else(tmp_path, wrapper):
    content, origin, stats_time = WRAPPED[wrapper]
    lake = staged(tmp_path, content)
    records = {row["kind"]: row for row in lake.table("logs").iter_rows(named=True)}
    assert sorted(lake.rows("logs", "kind")) == sorted(LOG_KINDS)
    assert [records["stats"][name] for name in ("waiting", "origin", "written_at")] == [147, origin, stats_time]
    assert records["engine_death"]["message"] == "\n".join(DEATH)
    assert records["engine_death"]["process"] == "EngineCore pid=97"
    assert records["fsm_failure"]["request_id"] == "chatcmpl-ab12"
    assert lake.rows("rejects", "reason") == []


def test_a_newest_first_log_cites_the_lines_of_the_file(tmp_path):
    lake = staged(tmp_path, WRAPPED["logcli newest first"][0])
    assert lake.rows("logs", "line", "kind")[-2:] == [(8, "stats"), (9, "start")]


def test_stderr_between_the_parts_of_a_cri_line_stays_apart(tmp_path):
    parts = [f"stdout P {stats()[:90]}", "stderr F a warning", f"stdout F {stats()[90:]}"]
    lake = staged(tmp_path, lines(*(f"{stamp(0)} {part}" for part in parts)))
    assert lake.rows("logs", "line", "kind", "waiting") == [(1, "stats", 147), (2, "other", None)]


def test_docker_splits_a_long_line_and_it_is_whole_again(tmp_path):
    text = (
        f"INFO 03-14 09:26:53 [logger.py:39] Received request a: prompt: '{'x' * 20_000}', params: P(n=1, max_tokens=5)"
    )
    entries = ({"log": part, "stream": "stdout", "time": stamp(0)} for part in (text[:16384], text[16384:] + "\n"))
    lake = staged(tmp_path, lines(*map(json.dumps, entries)))
    assert lake.rows("logs", "kind", "max_tokens") == [("request_received", 5)]


def test_json_logging_gives_level_process_year_and_traceback(tmp_path):
    shared = {"asctime": "2026-03-14 09:26:53,120", "name": "vllm.core", "processName": "EngineCore", "process": 97}
    entries = [
        shared | {"levelname": "INFO", "message": stats().split("] ", 1)[1]},
        shared | {"levelname": "ERROR", "message": DEATH[0], "exc_info": "\n".join(DEATH[1:])},
    ]
    lake = staged(tmp_path, lines(*map(json.dumps, entries)))
    assert lake.rows("logs", "kind", "level") == [("stats", "INFO"), ("engine_death", "ERROR")]
    assert lake.rows("logs", "message", "process", "written_at", "clock")[1] == (
        "\n".join(DEATH), "EngineCore pid=97", datetime(2026, 3, 14, 9, 26, 53, 120000), "local",
    )  # fmt: skip


def test_json_logging_may_give_no_more_than_vllms_time_and_a_message(tmp_path):
    lake = staged(tmp_path, lines(json.dumps({"asctime": "03-14 09:26:53", "message": "\n".join(DEATH)})))
    assert lake.rows("logs", "message", "written_at", "clock") == [("\n".join(DEATH), STAND_IN_TIME, "yearless")]


def test_ray_repeat_counts_are_kept_as_a_number(tmp_path):
    line = "(RayWorkerWrapper pid=5, ip=10.0.0.8) WARNING 03-14 09:26:53 [x.py:1] Slow [repeated 15x across cluster]"
    lake = staged(tmp_path, lines(f"(EngineCore_DP0 pid=97) {line} (Ray deduplicates logs by default.)"))
    assert lake.rows("logs", "process", "message", "repeats") == [("RayWorkerWrapper pid=5", "Slow", 15)]


def test_two_pods_in_one_file_keep_their_own_records(tmp_path):
    lake = staged(tmp_path, lines(*(f"[pod/{pod}/vllm] {text}" for text in CRASH for pod in "ab")))
    assert lake.rows("logs", "origin", "message") == [(f"{pod}\tcontainer vllm", "\n".join(DEATH)) for pod in "ab"]


def test_pod_objects_give_a_timed_oom_kill(tmp_path):
    death = {"reason": "OOMKilled", "exitCode": 137, "finishedAt": CREATED}
    status = {"containerStatuses": [{"name": "vllm", "lastState": {"terminated": death}}]}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "llm-0"}, "status": status}
    lake = staged(tmp_path, json.dumps({"apiVersion": "v1", "kind": "List", "items": [pod]}, indent=4))
    ((kind, origin, at, message),) = lake.rows("logs", "kind", "origin", "written_at", "message")
    assert (kind, origin, at) == ("host", "llm-0", datetime(2026, 3, 14, 9, 26, 53))
    assert "OOMKilled" in message


@pytest.mark.parametrize("prefix", ["  | ", "0|vllm  | ", "app[web.1]: ", "build test step-3 ", "12:00:01 web.1 | "])
def test_an_unknown_prefix_is_dropped_with_a_warning(tmp_path, prefix):
    lake = staged(tmp_path, lines(*(prefix + text for text in [stats(), *CRASH])))
    assert lake.rows("logs", "kind", "waiting") == [("stats", 147), ("engine_death", None)]
    assert "prefix of no known wrapper" in lake.sources()[0].notes[0]


@pytest.mark.parametrize("prefix", ["the user then wrote ", "line 7 said: '"])
def test_prose_before_a_log_line_is_no_prefix(tmp_path, prefix):
    lake = staged(tmp_path, lines(stats(), prefix + stats()))
    assert lake.rows("logs", "kind") == ["stats", "other"]
