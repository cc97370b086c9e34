"""The Kubernetes manifests, as far as they can be checked without a cluster."""

import re
import shlex
from pathlib import Path

import kubernetes_validate
import pytest
import typer
import yaml

from llmortem.cli.app import app
from llmortem.settings import load_settings

ROOT = Path(__file__).parents[2]
OBJECTS = {
    f"{item['kind']}/{item['metadata']['name']}": item
    for path in sorted((ROOT / "deploy").glob("*.yaml"))
    for item in yaml.safe_load_all(path.read_text())
}
BATCH = OBJECTS["CronJob/llmortem"]["spec"]["jobTemplate"]["spec"]["template"]["spec"]
SERVER = OBJECTS["Deployment/chat"]["spec"]["template"]["spec"]


def parsed(name, *arguments):
    """The values of a subcommand's parameters."""
    return typer.main.get_command(app).commands[name].make_context(name, list(arguments)).params


def writable_mounts(container):
    return [mount["mountPath"] for mount in container["volumeMounts"] if not mount.get("readOnly")]


@pytest.mark.parametrize("version", ["1.29", "1.37"])
def test_the_manifests_fit_the_schema_of_kubernetes(version):
    for item in OBJECTS.values():
        kubernetes_validate.validate(item, version, strict=True)


@pytest.mark.parametrize("pod", [BATCH, SERVER], ids=["batch", "server"])
def test_nothing_runs_as_root_and_every_volume_exists(pod):
    (user,) = re.findall(r"(?m)^USER (\d+):\1$", (ROOT / "Dockerfile").read_text())
    assert (pod["securityContext"]["runAsNonRoot"], pod["securityContext"]["runAsUser"]) == (True, int(user))
    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    for container in [*pod.get("initContainers", []), *pod["containers"]]:
        assert container["securityContext"]["allowPrivilegeEscalation"] is False
        assert {mount["name"] for mount in container["volumeMounts"]} <= set(volumes)
    claims = [volume["persistentVolumeClaim"] for volume in volumes.values() if "persistentVolumeClaim" in volume]
    assert [f"PersistentVolumeClaim/{claim['claimName']}" in OBJECTS for claim in claims] == [True]


def test_the_batch_has_valid_settings_and_commands(tmp_path):
    (container,) = BATCH["containers"]
    (tmp_path / "llmortem.toml").write_text(OBJECTS["ConfigMap/llmortem"]["data"]["llmortem.toml"])
    settings = load_settings(tmp_path / "llmortem.toml")
    assert str(Path(settings.lake).parent) in writable_mounts(container)
    assert settings.prometheus and settings.loki and settings.retention.days
    assert all(parsed(*shlex.split(part)[1:]) for part in container["command"][-1].split("&&"))


def test_the_service_leads_through_the_recorder_to_vllm():
    (recorder,), (vllm,) = SERVER["initContainers"], SERVER["containers"]
    given = parsed(*recorder["args"])
    (port,) = OBJECTS["Service/chat"]["spec"]["ports"]
    assert recorder["ports"] == [{"name": port["targetPort"], "containerPort": given["port"]}]
    assert (given["host"], given["upstream"]) == ("0.0.0.0", f"http://127.0.0.1:{vllm['ports'][0]['containerPort']}")
    assert [str(Path(given["output"]).parent)] == writable_mounts(recorder)
