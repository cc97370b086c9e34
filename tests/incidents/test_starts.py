"""Probes, restarts, evictions and starts that never finish. Each case is a server of its own in one lake."""

import json
from datetime import timedelta

import pytest
import yaml

from tests.lakes import analyse
from tests.telemetry import START, Log

REFUSED = 'Get "http://10.0.0.7:8000/health": dial tcp 10.0.0.7:8000: connect: connection refused'
LATE = 'Get "http://10.0.0.7:8000/health": context deadline exceeded (Client.Timeout exceeded while awaiting headers)'
UNCAUGHT = """Traceback (most recent call last):
  File "/x/multiprocessing/process.py", line 1, in _bootstrap
    self.run()
  File "/x/vllm/v1/engine/core.py", line 1, in run_engine_core
    engine_core.run_busy_loop()
torch.OutOfMemoryError: CUDA out of memory."""
NO_ENGINE = "Waiting for 1 local, 0 remote core engine proc(s) to start."
WAITING = "No available shared memory broadcast block found in 60 seconds."
STOPPED = "KeyboardInterrupt: terminated"


def iso(seconds):
    return f"{START + timedelta(seconds=seconds):%FT%TZ}"


def describe(answer=REFUSED, probe="Liveness", lived=300, code=137, reason="Error"):
    started, ended = (f"{START + timedelta(seconds=at):%a, %d %b %Y %T} +0000" for at in (0, lived))
    events = f"""\
  Warning  Unhealthy  2m (x21 over 36m)  kubelet  {probe} probe failed: {answer}
  Normal   Killing    2m (x7 over 35m)   kubelet  Container vllm failed {probe.lower()} probe, will be restarted
"""
    return f"""\
Name:             NAME
Namespace:        llm
Containers:
  istio-proxy:
    Image:          istio/proxyv2:1.22
    Last State:     Terminated
      Reason:       OOMKilled
      Exit Code:    137
  vllm:
    Image:          vllm/vllm-openai:v0.11.2
    Args:
      --api-key
      sesame
    State:          Waiting
      Reason:       CrashLoopBackOff
    Last State:     Terminated
      Reason:       {reason}
      Exit Code:    {code}
      Started:      {started}
      Finished:     {ended}
    Restart Count:  7
    {probe}:  http-get http://:8000/health delay=240s timeout=1s period=10s #success=1 #failure=3
Events:
  Type     Reason     Age                From     Message
{events if answer else ""}"""


def evicted(message):
    death = {"exitCode": 137, "reason": "Error", "finishedAt": iso(300)}
    status = {
        "reason": "Evicted",
        "message": message,
        "containerStatuses": [{"name": "a", "state": {"terminated": death}}],
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "NAME"}, "status": status}


def event(pod, reason, message, type_="Warning"):
    times = {"firstTimestamp": iso(0), "lastTimestamp": iso(300), "count": 3}
    about = {"involvedObject": {"kind": "Pod", "name": pod}}
    return {"apiVersion": "v1", "kind": "Event", "type": type_, "reason": reason, "message": message} | times | about


def killing_events(pod):
    items = [
        event(pod, "Unhealthy", f"Startup probe failed: {REFUSED}"),
        event(pod, "Killing", "Container main failed startup probe, will be restarted", "Normal"),
    ]
    return {"apiVersion": "v1", "kind": "List", "items": items}


def loading(log=None, at=0):
    return (log or Log()).launch(at, comes_up=False).say(at + 20, "Starting to load model org/model...")


def starts(count, stop=STOPPED):
    log = Log()
    for at in range(0, 300 * count, 300):
        loading(log, at).bare(at + 280, stop)
    return log


def connecting(minutes):
    log = Log().launch(comes_up=False).say(20, "vLLM is using nccl==2.27.5")
    for minute in range(1, minutes + 1):
        log.say(20 + 60 * minute, WAITING)
    return log


def waiting_for_ray(seconds):
    log = Log().launch(comes_up=False).say(15, "Started a local Ray instance.")
    for at in (10, seconds):
        log.say(15 + at, f"Waiting for creating a placement group of specs for {at} seconds.")
    return log


def prefilling(step):
    stamp = "[{:%F %T} TP0] ".format
    log = Log(is_stamped=False)
    for at in range(0, 60, 2):
        batch = f"{step} batch, #new-token: 8192, token usage: 0.35, #running-req: 3, #queue-req: 0"
        log.bare(at, stamp(START + timedelta(seconds=at)) + batch)
    failed = "Health check failed. Server couldn't get a response from detokenizer for last 20 seconds."
    log.bare(60, stamp(START + timedelta(seconds=60)) + failed)
    return log.bare(65, stamp(START + timedelta(seconds=65)) + "SIGTERM received. Draining requests...")


PROBED = "probe_kill"
# The files, and the cause, its confidence and words of the advice.
CASES = {
    "loading": ([describe(), loading()], (PROBED, "confirmed", "initialDelaySeconds: 240", "failureThreshold: 180")),
    "described-only": ([describe(probe="Startup")], (PROBED, "confirmed", "The startupProbe", "allows 270 s")),
    "busy": ([describe(LATE, lived=900), Log().launch().stats(10, 900)], (PROBED, "likely", "timeoutSeconds to 30")),
    "wrong-path": ([describe("HTTP probe failed with statuscode: 404")], (PROBED, "likely", "HTTP 404")),
    "dead-engine": ([describe("failed with statuscode: 503", lived=900)], (PROBED, "suspected", "--previous")),
    "crashed-first": (
        [describe(lived=900), Log().launch().stats(10, 800).crash(800, "torch.OutOfMemoryError: CUDA out of memory.")],
        ("gpu_oom", "confirmed"),
    ),
    "oom-killed": ([describe(reason="OOMKilled"), loading()], ("host_oom", "confirmed")),
    "exit-without-log": ([describe(None, code=1)], ("unknown", "suspected", "--previous")),
    "events-yaml": ([yaml.safe_dump(killing_events("NAME"))], (PROBED, "likely", "startupProbe")),
    "another-program": ([json.dumps(killing_events("redis-0")), Log().launch().stats(10, 400)], None),
    "events-text": (
        [f"LAST SEEN   TYPE      REASON      OBJECT     MESSAGE\n2m   Warning   Unhealthy   pod/NAME   Liveness probe "
         f"failed: {REFUSED}\n2m   Normal   Killing   pod/NAME   Container a failed liveness probe\n",
         loading()],
        (PROBED, "confirmed", "startupProbe"),
    ),
    "unschedulable": (
        [json.dumps(event("NAME", "FailedScheduling", "0/3 nodes are available: 3 Insufficient nvidia.com/gpu."))],
        ("unknown", "suspected"),
    ),
    "evicted-memory": ([json.dumps(evicted("The node was low on resource: memory."))], ("host_oom", "confirmed")),
    "evicted-disk": (
        [yaml.safe_dump(evicted("The node was low on resource: ephemeral-storage."))], ("storage_failure", "confirmed"),
    ),
    "evicted-volume": (
        [json.dumps(evicted('Usage of EmptyDir volume "cache" exceeds the limit "10Gi".'))],
        ("storage_failure", "confirmed", "sizeLimit"),
    ),
    "kill-expired": ([describe(code=1, lived=275).replace("Killing", "Pulled").replace("failed liveness", "")],
                     (PROBED, "likely", "startupProbe")),
    "exits-early": ([describe(code=1, lived=40).replace("Killing", "Pulled").replace("failed liveness", "")],
                    ("unknown", "suspected")),
    "uncaught-then-stop": (
        [Log().launch().stats(10, 90).bare(95, UNCAUGHT).bare(95, "INFO:     Shutting down")], ("gpu_oom", "confirmed"),
    ),
    "one-failure": ([f"Liveness probe failed: {REFUSED}"], (PROBED, "suspected", "startupProbe")),
    "slow-healthy-start": (
        [json.dumps(event("NAME", "Unhealthy", f"Startup probe failed: {REFUSED}")), Log().launch().stats(10, 400)],
        None,
    ),
    "systemd": (
        [loading().bare(90, "vllm.service: start operation timed out. Terminating.")],
        (PROBED, "likely", "TimeoutStartSec"),
    ),
    "only-waiting": (
        [Log().say(0, NO_ENGINE, "DEBUG").say(900, NO_ENGINE, "DEBUG")], ("startup_timeout", "likely", "py-spy"),
    ),
    "stopped-starts": ([starts(3)], (PROBED, "likely", "startupProbe")),
    "one-sigterm": ([starts(1)], None),
    "two-sigterms": ([starts(2)], (PROBED, "suspected")),
    "twice-by-hand": ([loading(loading().bare(25, STOPPED), 300).bare(550, STOPPED)], None),
    "no-gpus-in-ray": ([waiting_for_ray(150)], ("startup_timeout", "likely", "ray status")),
    "ray-is-placing": ([waiting_for_ray(30)], None),
    "then-came-up": ([starts(2).launch(600).stats(610, 700)], None),
    "ctrl-c": ([starts(3, "KeyboardInterrupt")], None),
    "vanishing": ([starts(3, "Loading safetensors checkpoint shards:  40% Completed | 12/30")], (PROBED, "suspected")),
    "offline-jobs": ([starts(4, "Processed prompts: 100%|##| 4/4")], None),
    "hung": ([connecting(15)], ("startup_timeout", "likely")),
    "still-compiling": ([connecting(4)], None),
    "log-just-ends": ([loading()], None),
    "long-prefill": ([prefilling("Prefill")], (PROBED, "likely", "SGLANG_HEALTH_CHECK_TIMEOUT (now 20 s)")),
    "stuck-detokenizer": ([prefilling("Decode")], ("engine_stall",)),
}  # fmt: skip


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    root = tmp_path_factory.mktemp("starts")
    for case, (files, _) in CASES.items():
        (root / "in" / case).mkdir(parents=True)
        for n, file in enumerate(files):
            text = file if isinstance(file, str) else "".join(f"{line}\n" for _, line in file.lines)
            (root / "in" / case / f"{n}.txt").write_text(text.replace("NAME", case).replace("org/model", case))
    return analyse(root / "lake", *sorted((root / "in").iterdir()))


def incidents_of(ask, case):
    return ask(
        "select cause, confidence, next_step, incident_id from incidents "
        f"where incident_id in (select incident_id from evidence where path like '%/{case}/%')"
    )


@pytest.mark.parametrize("case", CASES)
def test_each_case_gets_its_one_cause(ask, case):
    expected, found = CASES[case][1], incidents_of(ask, case)
    verdict = expected[:2] if expected else ()
    assert [row[: len(verdict) or 2] for row in found] == ([verdict] if expected else [])
    for words in expected[2:] if expected else ():
        assert words in found[0][2]


@pytest.mark.parametrize(
    ("case", "statement"),
    [
        ("loading", "The liveness probe stopped the container 7 times, while loading the model. It allows 270 s"),
        ("stopped-starts", "3 starts in a row got SIGTERM while loading the model, after about 280 s each."),
        ("hung", "The start made no progress for at least 15 minutes, while connecting its ranks."),
    ],
)
def test_the_evidence_names_the_phase(ask, case, statement):
    ((*_, id_),) = incidents_of(ask, case)
    assert ask(f"select statement from evidence where incident_id = '{id_}' and rank = 1")[0][0].startswith(statement)
