"""A fleet's logs and metrics go in, and one message comes out.

Prometheus, Alertmanager and the mail server are real, on 127.0.0.1. Loki is the stand-in of `tests.operation.loki`.
"""

import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from datetime import UTC, datetime

import requests
from typer.testing import CliRunner

from llmortem.batch import Batch
from llmortem.cli.app import app
from llmortem.lake.store import Lake
from tests.lakes import query
from tests.notify.listeners import START, StatedLake, incident, serving_mail
from tests.operation.loki import serving_loki
from tests.operation.servers import answers, eventually, free_ports, program, serving
from tests.operation.telemetry import MINUTE, server

PODS = ("chat-6f7d9c5b8-x2k4p", "chat-6f7d9c5b8-q7w3n")
SETTINGS = """
lake = "lake"
[[prometheus]]
url = "{prometheus}"
backfill_hours = 1
[[loki]]
url = "{loki}"
backfill_hours = 1
[[notify]]
url_env = "MAIL_URL"
[[notify]]
url_env = "ALERTMANAGER_URL"
kind = "alertmanager"
labels = {{ team = "inference" }}
[thresholds]
# The traffic follows the time of day, and is thin enough for a chance slowdown of a minute.
slowdown_min_s = 1800
"""
ROUTES = """
global: {{smtp_smarthost: "127.0.0.1:{port}", smtp_from: alerts@example.com, smtp_require_tls: false}}
route:
  receiver: nobody
  routes: [{{matchers: [team=inference], receiver: team, group_by: [...], group_wait: 0s, group_interval: 1s}}]
receivers:
  - name: nobody
  - name: team
    email_configs:
      - {{to: routed@example.com, html: "", text: "{{{{ .CommonAnnotations.description }}}}",
          headers: {{Subject: "{{{{ .CommonAnnotations.summary }}}}"}}}}
"""


def log_lines(folder, year):
    at = None
    for path in sorted(folder.glob("server-*")):
        for line in path.read_text().splitlines():
            if stamp := re.search(r"\b\d\d-\d\d \d\d:\d\d:\d\d", line):
                at = datetime.fromisoformat(f"{year}-{stamp[0]}Z").timestamp()
            if at:
                yield at, line


def samples(folder):
    for path in sorted(folder.glob("metrics-*")):
        for line in path.read_text().splitlines():
            if " UTC " in line[:30]:
                at = datetime.strptime(line, "%a %b %d %H:%M:%S UTC %Y").replace(tzinfo=UTC).timestamp()
            elif line.startswith("vllm:") and "_bucket" not in line and "_created" not in line:
                yield line.replace("{", f'{{pod="{folder.name}",', 1) + f" {at}\n"


@contextmanager
def prometheus(folder, lines):
    (port,) = free_ports(1)
    (folder / "samples.txt").write_text("".join([*lines, "# EOF\n"]))
    (folder / "prometheus.yml").write_text("")
    load = [program("promtool"), "tsdb", "create-blocks-from", "openmetrics", "samples.txt", "data"]
    subprocess.run(load, cwd=folder, check=True, capture_output=True)
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address=127.0.0.1:{port}"]
    with serving([program("prometheus"), *flags], folder / "prometheus.out", cwd=folder) as process:
        eventually(lambda: answers(f"http://127.0.0.1:{port}/-/ready"), "Prometheus", process)
        yield f"http://127.0.0.1:{port}"


@contextmanager
def alertmanager(folder, mail_port):
    (port,) = free_ports(1)
    (folder / "routes.yml").write_text(ROUTES.format(port=mail_port))
    flags = ["--config.file=routes.yml", "--storage.path=alerts", f"--web.listen-address=127.0.0.1:{port}"]
    command = [program("prometheus-alertmanager"), *flags, "--cluster.listen-address="]
    with serving(command, folder / "alertmanager.out", cwd=folder) as process:
        eventually(lambda: answers(f"http://127.0.0.1:{port}/-/ready"), "Alertmanager", process)
        yield f"http://127.0.0.1:{port}", process


def killed_batch(folder):
    """Killed while it holds the lake's lock."""
    with serving([sys.executable, "-m", "llmortem", "run"], folder / "killed.out") as process:
        eventually(Lake(folder / "lake").is_being_written, "the batch to begin", process)
    assert process.returncode == -signal.SIGKILL


def test_one_message_comes_out_and_a_second_and_a_killed_batch_send_no_other(tmp_path, monkeypatch):
    # The log's lines carry no year, so they must not run across the new one.
    start = datetime.now(UTC).replace(second=0, microsecond=0) - 40 * MINUTE
    start -= 20 * MINUTE * ((start + 20 * MINUTE).year != start.year)
    for pod in PODS:
        server(start, ("kv_cache_exhaustion", 2, 2), name=pod, is_seeded_by_start=False).write(
            tmp_path, 17 * MINUTE, sources=("server", "metrics")
        )
    monkeypatch.setattr(Batch, "prepare_checks", lambda _: None)
    monkeypatch.setattr(Batch, "check", lambda _: None)

    with (
        serving_mail() as (mail_port, mails),
        serving_loki() as loki,
        prometheus(tmp_path, [line for pod in PODS for line in samples(tmp_path / pod)]) as prometheus_url,
        alertmanager(tmp_path, mail_port) as (alertmanager_url, alertmanager_process),
    ):
        for pod in PODS:
            loki.push({"namespace": "llm", "pod": pod, "container": "vllm"}, log_lines(tmp_path / pod, start.year))
        (tmp_path / "llmortem.toml").write_text(SETTINGS.format(prometheus=prometheus_url, loki=loki.url))
        monkeypatch.setenv("LLMORTEM_CONFIG", str(tmp_path / "llmortem.toml"))
        monkeypatch.setenv("ALERTMANAGER_URL", alertmanager_url)
        monkeypatch.setenv(
            "MAIL_URL", f"mailto://127.0.0.1:{mail_port}?from=llmortem@example.com&to=direct@example.com"
        )

        def batch():
            result = CliRunner().invoke(app, ["run"])
            assert (result.exit_code, "Could not notify" in result.stderr) == (0, False), result.output
            return requests.get(f"{alertmanager_url}/api/v2/alerts", timeout=60).json()

        (alert,) = batch()
        eventually(lambda: "routed@example.com" in mails, "Alertmanager's mail", alertmanager_process)
        assert batch() == [alert]
        killed_batch(tmp_path)
        assert batch() == [alert]

    lake = tmp_path / "lake"
    assert query(lake, "select server, cause from incidents order by 1") == [
        (pod, "kv_cache_exhaustion") for pod in sorted(PODS)
    ]
    assert all(
        query(lake, f"select count(distinct server) from {t}") == [(2,)] for t in ("log_events", "metric_samples")
    )
    assert (alert["labels"]["cause"], alert["labels"]["deployment"]) == ("kv_cache_exhaustion", "chat")
    assert {to: len(received) for to, received in mails.items()} == {"direct@example.com": 1, "routed@example.com": 1}
    for (mail,) in mails.values():
        assert re.match(r"kv_cache_exhaustion .* 2 of 2 replicas", mail["Subject"])
        text = mail.get_body(("plain",)).get_content()
        assert all(part in text for part in (*PODS, "No sign of it in the", "Why: ", "Fix: "))


def test_alertmanager_keeps_one_alert_open_until_the_incident_ends(tmp_path, monkeypatch):
    lake = StatedLake(tmp_path / "lake", kind="alertmanager")
    with serving_mail() as (mail_port, _), alertmanager(tmp_path, mail_port) as (url, _):
        monkeypatch.setenv("HOOK", url)

        def now():
            return (datetime.now(UTC) - START) / MINUTE

        def open_alerts():
            lake.titles(now())
            return requests.get(f"{url}/api/v2/alerts", timeout=60).json()

        going_on = incident("a", now() - 30, now() - 15)
        lake.state(going_on, data_until=now() - 15)
        (first,), (renewed,) = open_alerts(), open_alerts()
        assert (renewed["fingerprint"], renewed["startsAt"]) == (first["fingerprint"], first["startsAt"])
        assert renewed["endsAt"] > first["endsAt"]
        lake.state(going_on, data_until=now())
        assert open_alerts() == []
