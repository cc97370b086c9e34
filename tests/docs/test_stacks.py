"""Holds each row of docs/stacks.md against the names, labels and log prefixes that its stack makes."""

import json
import random
import re
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import pytest

from llmortem.lake.tables import SOURCES
from tests.align.placing import placed, write
from tests.telemetry import START

PAGE = Path(__file__).parents[2] / "docs/stacks.md"
SELECTORS = {
    stack: selector.replace(r"\|", "|")
    for stack, selector in re.findall(r"(?m)^\| (.+?) \| `(\{.+?\})` \|", PAGE.read_text())
}
VLLM = "(APIServer pid=1) INFO {at:%m-%d %T} [loggers.py:271] "
TIMES = range(0, 600, 10)


class Engine(NamedTuple):
    pod: str
    container: str
    role: str | None = None
    labels: tuple[tuple[str, str], ...] = ()
    header: str = VLLM
    metric: str = "vllm:num_requests_running"


def ray_replica(pid, id_):
    labels = (("ReplicaId", id_), ("WorkerId", id_ * 4), ("Component", "core_worker"), ("SessionName", "session_1"))
    header = f"(ServeReplica:llm:LLMServer:heron pid={pid}, ip=10.0.0.1) INFO {{at:%m-%d %T}} [loggers.py:271] "
    return Engine("heron-gpu-worker-x7k2p", "ray-worker", None, labels, header, "ray_vllm_num_requests_running")


def dynamo_worker(role, component, suffix):
    labels = (("dynamo_namespace", "llm"), ("dynamo_component", component), ("worker_id", suffix[-5:]))
    header = "\x1b[2m{at:%FT%T.%fZ}\x1b[0m \x1b[32m INFO\x1b[0m \x1b[2mloggers.log\x1b[0m\x1b[2m:\x1b[0m "
    return Engine(f"heron-vllm{role}worker-510a1741-{suffix}", "main", role, labels, header)


ROUTER = "stack-deployment-router-5d8f7b9c6-w4n7z"
# Each stack's engines, their deployment, and the pods and containers beside them that are no engines.
STACKS = {
    "Kubernetes": ([Engine("heron-0", "vllm"), Engine("heron-1", "vllm")], "heron", [("heron-0", "istio-proxy")]),
    # helm/templates/deployment-vllm-multi.yaml and deployment-router.yaml
    "production-stack": (
        [Engine(f"stack-heron-deployment-vllm-6b7c8d9f5-{pod}", "vllm") for pod in ("w2x8q", "r2x8q")],
        "stack-heron-deployment-vllm",
        [(ROUTER, "router-container")],
    ),
    # llm-d-modelservice's examples/output-pd.yaml
    "llm-d": (
        [
            Engine("pd-llm-d-modelservice-prefill-6b7c8d9f5-w2x8q", "vllm", "prefill"),
            Engine("pd-llm-d-modelservice-decode-7c9d5b6f4-k2x8q", "modelserver", "decode"),
        ],
        "pd-llm-d-modelservice",
        [("pd-llm-d-modelservice-decode-7c9d5b6f4-k2x8q", "routing-proxy")],
    ),
    # pkg/controller/v1alpha2/llmisvc/workload_single_node.go and config/llmisvcconfig
    "KServe": (
        [
            Engine("heron-kserve-prefill-6b7c8d9f5-w2x8q", "main", "prefill"),
            Engine("heron-kserve-7c9d5b6f4-k2x8q", "main", "decode"),
        ],
        "heron-kserve",
        [("heron-kserve-7c9d5b6f4-k2x8q", "llm-d-routing-sidecar"), ("web-7c9d5b6f4-k2x8q", "main")],
    ),
    # ray/serve/_private/common.py, ray/_private/worker.py and vLLM's v1/metrics/ray_wrappers.py
    "Ray Serve": ([ray_replica(611, "a1b2c3d4"), ray_replica(612, "e5f6g7h8")], "heron-gpu-worker", []),
    # dynamo/common/utils/prometheus.py, dynamo/runtime/logging.py and dynamo/vllm/args.py
    "Dynamo": (
        [dynamo_worker("prefill", "prefill", "54f76d7954-tjgn8"), dynamo_worker("decode", "backend", "7666987b-tp58w")],
        "heron-vllmworker",
        [("heron-frontend-79f459c95-57fm6", "main")],
    ),
}


def selects(selector, **labels):
    matchers = re.findall(r'(\w+)(=~?)"([^"]*)"', selector)
    return all(re.fullmatch(value if kind == "=~" else re.escape(value), labels[key]) for key, kind, value in matchers)


def load(engine, at):
    return random.Random(f"{engine} {at // 60}").randrange(1, 30)


def loki_stream(engine):
    def line(at):
        return engine.header.format(at=START + timedelta(seconds=at)) + (
            "Engine 000: Avg prompt throughput: 50.0 tokens/s, Avg generation throughput: 90.0 tokens/s, Running: "
            f"{load(engine, at)} reqs, Waiting: 0 reqs, GPU KV cache usage: 10.0%, Prefix cache hit rate: 0.0%"
        )

    labels = {"namespace": "llm", "pod": engine.pod, "container": engine.container}
    return {"stream": labels, "values": [[f"{START.timestamp() + at:.0f}000000000", line(at)] for at in TIMES]}


def series(engine, /, **labels):
    labels = {"__name__": engine.metric, "namespace": "llm", "pod": engine.pod, **dict(engine.labels), **labels}
    return {"metric": labels, "values": [[START.timestamp() + at, str(load(engine, at))] for at in TIMES]}


def answer(kind, result):
    return json.dumps({"status": "success", "data": {"resultType": kind, "result": result}})


def test_every_stack_has_a_row():
    assert list(SELECTORS) == list(STACKS)


@pytest.mark.parametrize("stack", STACKS)
def test_a_rows_settings_give_one_server_for_each_engine(tmp_path, stack):
    engines, deployment, others = STACKS[stack]
    assert all(selects(SELECTORS[stack], pod=engine.pod, container=engine.container) for engine in engines)
    assert not any(selects(SELECTORS[stack], pod=pod, container=container) for pod, container in others)
    metrics = [series(engine, model_name="acme/heron", engine="0") for engine in engines]
    if stack == "production-stack":
        metrics += [series(Engine(ROUTER, ""), server=f"http://10.0.0.{n}:8000") for n in (1, 2)]
    write(tmp_path / "in/loki.json", answer("streams", [loki_stream(engine) for engine in engines]))
    write(tmp_path / "in/prometheus.json", answer("matrix", metrics))
    found = placed(tmp_path).read(SOURCES).drop_nulls("server").group_by("server", "deployment", "role").agg("kind")
    assert sorted(((name, role, sorted(kinds)) for _, name, role, kinds in found.rows()), key=str) == sorted(
        ((deployment, engine.role, ["logs", "samples"]) for engine in engines), key=str
    )
