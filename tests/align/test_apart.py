"""Two servers are apart until something shows that they are one."""

import json
import random
from datetime import timedelta

import pytest

from llmortem.lake.tables import FILES, SOURCES
from tests.align.placing import ends, interleaved, placed, prefixed, sources, write
from tests.lakes import analyse
from tests.telemetry import START, Log

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
PODS = ["chat-6f7d9c8b5-bcdfg", "chat-6f7d9c8b5-x2k4p"]
UID = "0d8e1f5c-1111-4222-8333-a1b2c3d4e5f6"


def varied(seed):
    return lambda at: random.Random(f"{seed} {at // 60}").randrange(1, 30)


def stepped(until=600, pid=1, **options):
    return Log(pid=pid, **options).stats(10, until, running=lambda at: 4 + 4 * (at // 120))


def scrapes(*servers):
    """Each server is its labels, its load, and perhaps the seconds in which it is scraped."""
    lines = []
    for labels, load, *times in servers:
        text = ",".join(f'{key}="{value}"' for key, value in labels.items())
        for at in times[0] if times else range(10, 600, 15):
            moment = int((START + timedelta(seconds=at)).timestamp() * 1000)
            lines += [f"vllm:num_requests_running{{{text}}} {load(at)} {moment}\n"]
    return "".join(lines)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("a/server.log", "b/server.log"),
        ("server1.log", "server2.log"),
        ("chat.log", "embed.log"),
        (f"{PODS[0]}.streaming.pod.log.txt", f"{PODS[1]}.streaming.pod.log.txt"),
    ],
)
def test_a_crash_stays_with_its_server_under_the_same_stepped_load(tmp_path, first, second):
    stepped().launch().save(tmp_path / "in" / first)
    stepped(300).launch().crash(305, OOM).save(tmp_path / "in" / second)
    assert sorted(ends(placed(tmp_path)).values(), key=str) == [["crash"], [None]]


def test_equal_curves_in_two_folders_prove_nothing(tmp_path):
    stepped().launch(model="org/llama").crash(605, OOM).save(tmp_path / "in/llama/server.log")
    stepped(900).launch(model="org/qwen").crash(905, ECC).save(tmp_path / "in/qwen/server.log")
    assert ends(placed(tmp_path)) == {"llama": ["crash"], "qwen": ["crash"]}


@pytest.mark.parametrize("path", ["export-{}/s.log", "export-{}.log"])
def test_overlapping_exports_are_one_server_by_their_records(tmp_path, path):
    for n, since, until in ((1, 10, 900), (2, 300, 1200)):
        Log(pid=1).stats(since, until, running=varied(0), generated=lambda at: at).save(
            tmp_path / "in" / path.format(n)
        )
    assert ends(placed(tmp_path)) == {"export-1": [None]}


def test_two_logs_that_begin_alike_both_keep_their_ends(tmp_path):
    preamble = "".join(f"Requirement already satisfied: package{n} in /usr/lib/python3.12\n" for n in range(80))
    write(tmp_path / f"in/{PODS[0]}.log", preamble + Log(pid=1).launch().stats(10, 3000).text())
    write(tmp_path / f"in/{PODS[1]}.log", preamble + Log(pid=1).launch().stats(10, 900).crash(905, OOM).text())
    assert ends(placed(tmp_path)) == {PODS[0]: [None], PODS[1]: ["crash"]}


@pytest.mark.parametrize("names", [("chat.log", "embed.log"), ("server.log", "vllm.log"), ("s.log.1", "s.log")])
def test_an_earlier_crash_is_not_the_effect_of_a_later_one(tmp_path, names):
    for name, at, error in zip(names, (0, 180), (OOM, ECC), strict=True):
        Log(pid=70).crash(at, error).save(tmp_path / "in" / name)
    sql = analyse(tmp_path / "lake", tmp_path / "in")
    assert sql("select cause from incidents order by started_at") == [("gpu_oom",), ("gpu_hardware_fault",)]


@pytest.mark.parametrize(
    ("name", "log", "expected"),
    [
        ("chat-crash.log", Log().crash(700, OOM), [["crash"]]),
        ("worker.log", Log().traceback(700, "WorkerProc hit an exception.", OOM, "Worker_TP1"), [["crash"]]),
        ("second-try.log", Log().launch(700), [["unknown", None]]),
        ("embed.log", Log().crash(700, OOM), [[None], ["crash"]]),
        ("server.log", Log().crash(200, OOM), [[None], ["crash"]]),
        ("second-try.log", Log().launch(700, port=8001), [[None], [None]]),
    ],
    ids=["its own tail", "its worker", "its restart", "another name", "while it served", "another port"],
)
def test_what_joins_the_log_beside_it(tmp_path, name, log, expected):
    stepped().launch().save(tmp_path / "in/chat.log")
    log.save(tmp_path / "in" / name)
    assert [runs for _, runs in sorted(ends(placed(tmp_path)).items())] == expected


@pytest.mark.parametrize(
    "path",
    ["pods/{space}_{pod}_" + UID + "/{container}/0.log", "containers/{pod}_{space}_{container}-" + "ab" * 32 + ".log"],
)
def test_the_kubelets_layout_names_pods_and_keeps_namespaces_apart(tmp_path, path):
    logs = {
        ("prod", "vllm"): stepped().launch(),
        ("prod", "proxy"): Log().access(20).access(40),
        ("staging", "vllm"): Log().launch(700).crash(800, OOM),
    }
    for (space, container), log in logs.items():
        log.save(tmp_path / "in" / path.format(space=space, pod="chat-0", container=container))
    lake = placed(tmp_path)
    assert ends(lake) == {"prod/chat-0": [None], "staging/chat-0": ["crash"]}
    assert set(sources(lake, "deployment")) == {("prod/chat-0", "prod/chat"), ("staging/chat-0", "staging/chat")}


def as_loki(logs):
    streams = [
        {
            "stream": {"pod": "chat-0", "namespace": space},
            "values": [
                [f"{int(START.timestamp()) + at}000000000", line] for at, line in sorted(log.lines, key=lambda p: p[0])
            ],
        }
        for space, log in logs.items()
    ]
    return json.dumps({"data": {"resultType": "streams", "result": streams}})


def as_fluent_bit(logs):
    def entry(space, line):
        return json.dumps({"log": line, "kubernetes": {"pod_name": "chat-0", "namespace_name": space}}) + "\n"

    return "".join(entry(space, line) for space, log in logs.items() for line in log.text().splitlines())


def as_logcli(logs):
    return "".join(
        prefixed(f'{START:%FT%TZ} {{namespace="{space}", pod="chat-0"}} ', log) for space, log in logs.items()
    )


def as_table(logs):
    lines = ((space, at, line) for space, log in logs.items() for at, line in sorted(log.lines, key=lambda p: p[0]))
    rows = (
        f'{START + timedelta(seconds=at):%FT%TZ},{space},chat-0,"{line.replace(chr(34), chr(34) * 2)}"\n'
        for space, at, line in lines
    )
    return "Time,Namespace,Pod,Line\n" + "".join(rows)


def as_stern(logs):
    return interleaved({f"{space} chat-0 vllm ": log for space, log in logs.items()})


@pytest.mark.parametrize("export", [as_loki, as_fluent_bit, as_logcli, as_stern, as_table])
def test_a_pod_of_one_name_in_two_namespaces_is_two_servers_in_logs(tmp_path, export):
    logs = {"prod": stepped(is_stamped=False), "staging": stepped(300, is_stamped=False).crash(305, OOM)}
    write(tmp_path / "in/export", export(logs))
    assert ends(placed(tmp_path)) == {"prod/chat-0": [None], "staging/chat-0": ["crash"]}


@pytest.mark.parametrize(
    ("prefix", "names"),
    [
        ("12:00:01 web.{} | ", ["web.1", "web.2"]),
        ("app[gpu-{}]: ", ["app-gpu-1", "app-gpu-2"]),
        ("{}: ", ["task-1", "task-2"]),
        ("(ServeReplica:llm:LLMServer:heron pid=61{}) ", ["heron pid=611", "heron pid=612"]),
    ],
)
def test_any_prefix_tells_the_replicas_in_one_log_apart(tmp_path, prefix, names):
    logs = [stepped(is_stamped=False), stepped(300, is_stamped=False).crash(305, OOM)]
    write(tmp_path / "in/all.log", interleaved({prefix.format(n + 1): log for n, log in enumerate(logs)}))
    lake = placed(tmp_path)
    assert ends(lake) == {names[0]: [None], names[1]: ["crash"]}
    assert lake.read(SOURCES)["deployment"].n_unique() == 1


def test_servers_that_share_a_scripts_output_are_told_apart_by_their_pids(tmp_path):
    logs = [stepped(pid=11).launch(model="org/chat"), stepped(300, pid=12).launch(1, model="org/embed").crash(305, OOM)]
    write(
        tmp_path / "in/all.log",
        "".join(f"{line}\n" for _, line in sorted(logs[0].lines + logs[1].lines, key=lambda p: p[0])),
    )
    sql = analyse(tmp_path / "lake", tmp_path / "in")
    assert sql("select server, deployment, end_reason from server_runs order by 1") == [
        ("APIServer pid=11", "chat", None),
        ("APIServer pid=12", "embed", "crash"),
    ]
    assert ("APIServer pid=12",) in sql("select server from incidents where cause = 'gpu_oom'")


def test_pods_with_one_pid_and_no_prefix_each_keep_their_crash(tmp_path):
    def pod(offset, until):
        return (
            Log(pid=1, is_stamped=False)
            .launch(offset)
            .stats(10 + offset, until, running=4 + offset, generated=100 + 25 * offset)
        )

    fault = "RuntimeError: CUDA error: an illegal memory access was encountered"
    write(tmp_path / "in/joined/all.log", pod(0, 600).crash(600, fault).text() + pod(3, 600).crash(602, OOM).text())
    stopped = pod(0, 600).say(600, "Shutting down FastAPI HTTP server.")
    for name, first in (("crashed", pod(0, 600).crash(600, fault)), ("stopped", stopped)):
        first.lines += pod(3, 620).crash(620, OOM).lines
        first.save(tmp_path / "in" / name / "all.log")
    sql = analyse(tmp_path / "lake", tmp_path / "in")
    assert sql("select count(distinct server) from sources where path like '%joined/all.log'") == [(2,)]
    assert sql("select cause, count(*) from incidents group by 1 order by 1") == [("gpu_oom", 3), ("kernel_fault", 2)]


def test_a_restart_under_a_new_pid_is_the_same_server(tmp_path):
    write(tmp_path / "in/s.log", stepped(300).launch().text() + Log(pid=2).launch(400).stats(410, 600).text())
    assert ends(placed(tmp_path)) == {"model": ["unknown", None]}


def test_namesakes_in_two_folders_are_named_after_those(tmp_path):
    for n, folder in enumerate(("eu", "us")):
        stepped(pid=n + 1).save(tmp_path / f"in/{folder}/chat-0.log")
    assert sorted(ends(placed(tmp_path))) == ["eu/chat-0", "us/chat-0"]


def test_a_routers_access_lines_are_not_its_engines(tmp_path):
    logs = {"[pod/chat-0/vllm] ": stepped().access(20), "[pod/stack-router-0/router] ": Log().access(20).access(30)}
    write(tmp_path / "in/all.log", interleaved(logs))
    assert sorted(sources(placed(tmp_path))) == ["chat-0", "stack-router-0"]


POD = {"pod": "chat-0", "instance": "10.0.0.1:8000"}


@pytest.mark.parametrize(
    ("one", "other", "names"),
    [
        ({"namespace": "prod"}, {"namespace": "staging"}, ["prod/chat-0", "staging/chat-0"]),
        ({"cluster": "eu"}, {"cluster": "us"}, ["eu/chat-0", "us/chat-0"]),
        ({"ReplicaId": "a1"}, {"ReplicaId": "b2"}, ["chat-0/a1", "chat-0/b2"]),
        ({"WorkerId": "0f" * 28}, {"WorkerId": "1e" * 28}, [f"chat-0/WorkerId={id_ * 28}" for id_ in ("0f", "1e")]),
        ({"cell": "red"}, {"cell": "blue"}, ["chat-0/cell=blue", "chat-0/cell=red"]),
        ({"model_name": "llama"}, {"model_name": "qwen"}, ["chat-0/model_name=llama", "chat-0/model_name=qwen"]),
        ({}, {"instance": "10.0.0.2:8000"}, ["chat-0/instance=10.0.0.1:8000", "chat-0/instance=10.0.0.2:8000"]),
        ({"engine": "0"}, {"engine": "1"}, ["chat-0"]),
        ({"prometheus_replica": "a"}, {"prometheus_replica": "b"}, ["chat-0"]),
        ({"job": "by-pod"}, {"job": "by-service"}, ["chat-0"]),
    ],
)
def test_series_that_differ_in_a_label_are_two_servers_unless_its_meaning_is_known(tmp_path, one, other, names):
    write(tmp_path / "in/m.txt", scrapes((POD | one, varied(0)), (POD | other, varied(0))))
    assert sorted(sources(placed(tmp_path))) == names


def test_a_pod_whose_labels_change_at_a_restart_is_one_server(tmp_path):
    before, after = POD | {"node": "a"}, POD | {"node": "b", "instance": "10.0.0.9:8000"}
    write(
        tmp_path / "in/m.txt", scrapes((before, varied(0), range(0, 900, 15)), (after, varied(0), range(840, 1800, 15)))
    )
    assert list(sources(placed(tmp_path))) == ["chat-0"]


def test_a_log_takes_the_metrics_that_match_it_and_not_the_first(tmp_path):
    Log().launch().stats(10, 600, running=varied(1)).save(tmp_path / "in/server.log")
    write(tmp_path / "in/m.txt", scrapes(*(({"pod": pod}, varied(n)) for n, pod in enumerate(PODS))))
    found = sources(placed(tmp_path))
    assert found.pop(PODS[0]) == ["samples"]
    assert list(found.values()) == [["logs", "samples"]]


def test_a_server_keeps_its_names_when_another_namespace_arrives(tmp_path):
    write(tmp_path / "in/a.txt", scrapes((POD | {"namespace": "prod"}, varied(0))))
    placed(tmp_path)
    write(tmp_path / "in/b.txt", scrapes((POD | {"namespace": "dev"}, varied(1))))
    assert set(sources(placed(tmp_path), "deployment")) == {("chat-0", "chat"), ("dev/chat-0", "dev/chat")}
    named = placed(tmp_path, servers=[{"name": "trial", "match": ["dev/*"]}])
    assert set(sources(named)) == {"chat-0", "trial"}


def test_another_pods_exporter_series_are_not_the_servers(tmp_path):
    at = int(START.timestamp() * 1000)
    restarts = [f'kube_pod_container_status_restarts_total{{pod="{pod}"}} 3 {at}\n' for pod in ("redis-0", *PODS)]
    write(tmp_path / "in/m.txt", scrapes(({"pod": PODS[0]}, varied(0))) + "".join(restarts))
    records = dict(placed(tmp_path).read(SOURCES).select("server", "records").iter_rows())
    assert records == {PODS[0]: 41, PODS[1]: 1, None: 1}


def test_data_parallel_replicas_are_told_apart_without_stats_lines(tmp_path):
    for name in ("a", "b"):
        log = Log(pid=1).launch(data_parallel_size=2)
        log.say(1, "vLLM API server version 0.11.2", process="ApiServer_1")
        for at in range(20, 600, 20):
            log.access(at + (name == "b"))
        (log.crash(605, OOM) if name == "b" else log).save(tmp_path / f"in/{name}.log")
    lake = placed(tmp_path)
    assert ends(lake) == {"a": [None], "b": ["crash"]}
    assert lake.read(SOURCES)["warning"].str.contains("prints no stats lines").to_list() == [True, True]


def test_a_new_pod_does_not_continue_the_deleted_log_that_it_begins_like(tmp_path):
    first = stepped(300).save(tmp_path / f"in/{PODS[0]}.log")
    placed(tmp_path)
    stepped().crash(605, OOM).save(tmp_path / f"in/{PODS[1]}.log")
    first.unlink()
    assert ends(placed(tmp_path)) == {PODS[0]: [None], PODS[1]: ["crash"]}


def test_two_pods_that_log_the_same_bytes_both_crashed(tmp_path):
    for pod in PODS:
        stepped().launch().crash(605, OOM).save(tmp_path / f"in/{pod}.log")
    assert ends(placed(tmp_path)) == {pod: ["crash"] for pod in PODS}


def test_a_controllers_errors_are_not_the_servers(tmp_path):
    stepped().launch().save(tmp_path / f"in/{PODS[0]}.log")
    Log().bare(20, "RuntimeError: reconcile failed").save(tmp_path / "in/llm-controller-manager-7f7c875464-mbdgx.log")
    lake = placed(tmp_path)
    assert lake.read(FILES).select("status", "reason").rows() == [
        ("read", None),
        ("skipped", "the log of another program's pod"),
    ]
    assert lake.read(SOURCES).height == 1


def test_a_later_fault_of_the_host_does_not_explain_an_earlier_crash(tmp_path):
    log = Log().launch().stats(10, 300).crash(305, OOM)
    log.bare(480, "[1234.567890] NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus.").save(
        tmp_path / "in/s.log"
    )
    sql = analyse(tmp_path / "lake", tmp_path / "in")
    assert sql("select cause from incidents order by started_at")[0] == ("gpu_oom",)
