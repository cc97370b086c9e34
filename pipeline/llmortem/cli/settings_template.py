"""The commented llmortem.toml, written from the settings' own descriptions and defaults."""

import json
import textwrap
from collections.abc import Iterator
from typing import Any, get_origin

from pydantic import BaseModel

from llmortem.settings import Settings, section_type

_EXAMPLES: dict[str, Any] = {
    "cause_folders": ["causes"],
    "timezone": "Europe/Berlin", "date_order": "dmy", "scheduler": "tcp://127.0.0.1:8786",
    "textfile": "/var/lib/node_exporter/llmortem.prom",
    "sources.path": "/var/log/vllm", "prometheus.url": "http://127.0.0.1:9090", "prometheus.tenant": "team-a",
    "loki.url": "http://127.0.0.1:3100", "loki.selector": '{namespace="llm", container="vllm"}',
    "loki.deployment_label": "app", "loki.tenant": "team-a",
    "servers.name": "chat-0", "servers.match": ["chat-0/*", "10.0.0.7:8000"],
    "servers.deployment": "chat", "servers.timezone": "Europe/Berlin", "servers.year": 2026,
    "trace_mappings.match": "gateway-*.jsonl", "trace_mappings.fields": {"started_at": "ts", "content": "reply.text"},
    "signatures.pattern": "MyPluginError: .* out of slots", "signatures.cause": "bad_configuration",
    "report_url": "https://reports.example.com/llm", "notify.report_url": "https://reports.example.com/llm",
    "notify.url_env": "SLACK_URL", "notify.name": "on-call", "notify.labels": {"team": "inference"},
    "objectives.ttft_s": 2, "objectives.latency_s": 30, "retention.days": 90,
    "objectives.by_deployment": {"batch": {"success_rate": 0.95, "latency_s": 120}},
    "prices.gpu_hour": 2.5, "prices.gpu_hour_by_deployment": {"chat": 4.0}, "prices.gpus_by_deployment": {"chat": 2},
}  # fmt: skip
_HEADER = (
    "# llmortem's settings. Every key is optional; a line that starts with `# ` shows its default, or an example.\n"
    "# A relative path starts at this file's folder.\n"
)


def as_toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {as_toml(own)}" for key, own in value.items()) + " }"
    if isinstance(value, str) and '"' in value and "'" not in value and value.isprintable():
        return f"'{value}'"
    return json.dumps(value, ensure_ascii=False)


def _keys(model: type[BaseModel], prefix: str, chosen: dict[str, str] | None = None) -> Iterator[str]:
    for key, field in model.model_fields.items():
        if section_type(model, key) is None:
            yield textwrap.fill(field.description or "", 118, initial_indent="## ", subsequent_indent="## ")
            if chosen and key in chosen:
                yield f"{key} = {as_toml(chosen[key])}"
            else:
                yield f"# {key} = {as_toml(_EXAMPLES.get(prefix + key, field.default))}"


def settings_template(sources: list[str], lake: str | None = None) -> str:
    blocks = [_HEADER, "\n".join(_keys(Settings, "", {"lake": lake} if lake else None)) + "\n"]
    blocks += [f"[[sources]]\npath = {as_toml(path)}\n" for path in sources]
    for key, field in Settings.model_fields.items():
        if section := section_type(Settings, key):
            title = f"# [[{key}]]" if get_origin(field.annotation) is list else f"[{key}]"
            blocks.append("\n".join([title, *_keys(section, f"{key}.")]) + "\n")
    return "\n".join(blocks)
