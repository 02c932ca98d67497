"""Makes the files that derive from others. `make manifests` runs it, and a test catches drift.

They are the plain manifests (from the chart), the chart's values schema and the dashboard.
"""

import asyncio
import json
import re
import subprocess
from pathlib import Path
from typing import Any

import yaml

from backstop_core.repair_labels import CLOUD_REBOOTS
from backstop_core.settings import Settings
from backstop_sandbox import tools

HERE = Path(__file__).parent
CHART = HERE / "helm"
FOLDERS = ("daemonset", "device-fence", "history", "reconciler", "volcano")
HEADER = "# Rendered from the chart in deploy/helm by `make manifests`.\n"

FREE_FORM = {"nodeSelector", "resources", "labels", "affinity", "podTemplate"}
SPECIAL: dict[str, dict[str, Any]] = {
    "pullPolicy": {"enum": ["Always", "IfNotPresent", "Never"]},
    "replicas": {"type": "integer", "minimum": 0},
    "dcgmLevel": {"enum": [2, 3, 4]},
    **{
        key: {"type": "object", "additionalProperties": {"type": "string"}}
        for key in ("commonLabels", "podLabels", "podAnnotations")
    },
}

PANELS = [
    ("stat", "Fenced nodes", "max(gpu_backstop_fenced_nodes)", ""),
    ("stat", "Lost GPUs", "sum(gpu_backstop_lost_gpus) or vector(0)", ""),
    ("stat", "Breaker open", "max(gpu_backstop_breaker_open)", ""),
    ("stat", "Agents missing", "max(gpu_backstop_agents_missing)", ""),
    ("timeseries", "Open incidents", "max(gpu_backstop_open_incidents)", "open"),
    ("timeseries", "Incidents a day", "sum by (kind) (increase(gpu_backstop_incidents_total[1d]))", "{{kind}}"),
    (
        "timeseries",
        "Seconds to recover by queue, 90th percentile",
        "histogram_quantile(0.9, sum by (le, queue) (rate(gpu_backstop_queue_recovery_seconds_bucket[1d])))",
        "{{queue}}",
    ),
    (
        "timeseries",
        "GPU-hours lost a day by queue",
        "sum by (queue, cause) (increase(gpu_backstop_queue_lost_gpu_seconds_total[1d])) / 3600",
        "{{queue}} {{cause}}",
    ),
    ("timeseries", "Nodes in repair", "sum by (phase) (gpu_backstop_node_repair)", "{{phase}}"),
    ("timeseries", "Repairs a day", "sum by (step) (increase(gpu_backstop_repairs_total[1d]))", "{{step}}"),
    ("timeseries", "Faults", "sum by (kind, severity) (gpu_backstop_faults)", "{{kind}} {{severity}}"),
    ("timeseries", "Held GPUs", "sum by (queue) (gpu_backstop_held_gpus)", "{{queue}}"),
    ("timeseries", "Waiting jobs", "max by (state) (gpu_backstop_waiting_jobs)", "{{state}}"),
    ("timeseries", "Evictions an hour", "sum by (cause) (increase(gpu_backstop_evictions_total[1h]))", "{{cause}}"),
    (
        "timeseries",
        "Recovery seconds, 90th percentile",
        "histogram_quantile(0.9, sum by (le, phase) (rate(gpu_backstop_recovery_seconds_bucket[1h])))",
        "{{phase}}",
    ),
    ("timeseries", "Faults by reason", "sum by (reason) (gpu_backstop_agent_faults)", "{{reason}}"),
    ("timeseries", "Agents that cannot see", "sum by (source) (gpu_backstop_agent_blind)", "{{source}}"),
    ("timeseries", "Writes a second", "sum by (result) (rate(gpu_backstop_writes_total[5m]))", "{{result}}"),
]


def dashboard() -> dict[str, Any]:
    source, panels = {"type": "prometheus", "uid": "${datasource}"}, []
    for at, (kind, title, query, legend) in enumerate(PANELS):
        place = (
            {"x": 6 * at, "y": 0, "w": 6, "h": 4}
            if kind == "stat"
            else {"x": at % 2 * 12, "y": at // 2 * 8 - 12, "w": 12, "h": 8}
        )
        target = {"refId": "A", "expr": query, "legendFormat": legend}
        panels.append(
            {"id": at + 1, "type": kind, "title": title, "gridPos": place, "datasource": source, "targets": [target]}
        )
    return {
        "uid": "gpu-backstop",
        "title": "gpu-backstop",
        "schemaVersion": 39,
        "time": {"from": "now-24h", "to": "now"},
        "templating": {"list": [{"name": "datasource", "type": "datasource", "query": "prometheus"}]},
        "panels": panels,
    }


def _of_value(key: str, value: object) -> dict[str, Any]:
    if key in SPECIAL:
        return SPECIAL[key]
    if isinstance(value, dict) and key not in FREE_FORM:
        properties = {name: _of_value(name, item) for name, item in value.items()}
        return {"type": "object", "additionalProperties": False, "properties": properties}
    return {"type": {dict: "object", list: "array", str: "string", bool: "boolean"}.get(type(value), "integer")}


def _inlined(schema: Any, definitions: dict[str, Any]) -> Any:
    if isinstance(schema, list):
        return [_inlined(item, definitions) for item in schema]
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema:
        return _inlined(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    dropped = ("$defs", "title", "description", "default", "propertyNames")
    return {key: _inlined(value, definitions) for key, value in schema.items() if key not in dropped}


def values_schema() -> dict[str, Any]:
    schema, settings = _of_value("", yaml.safe_load((CHART / "values.yaml").read_text())), Settings.model_json_schema()
    schema["properties"] |= {"settings": _inlined(settings, settings["$defs"]), "global": {"type": "object"}}
    schema["properties"]["settings"]["properties"]["mode"]["enum"].append("")
    schema["properties"]["reconciler"]["properties"]["rebootBy"]["enum"] = ["", *CLOUD_REBOOTS]
    return schema


def _rendered(command: list[str]) -> dict[Path, list[str]]:
    output = subprocess.run(command, capture_output=True, text=True, check=True, env={"HOME": "/nonexistent"}).stdout
    found: dict[Path, list[str]] = {}
    for source, text in re.findall(r"^# Source: gpu-backstop/templates/(\S+)\n(.*?)(?=^---$|\Z)", output, re.M | re.S):
        if source.partition("/")[0] in FOLDERS:
            found.setdefault(HERE / source, []).append(f"{text.strip()}\n")
    return found


def manifests(helm: Path) -> dict[Path, str]:
    command = [str(helm), "template", "gpu-backstop", str(CHART), "--namespace=gpu-backstop", "--kube-version=1.34.0"]
    command.append("--set=settings.mode=observe")
    # The folders for optional rights come from a second rendering, which turns their features on.
    optional = _rendered([*command, "--set=volcano.enabled=true,settings.fence=device"])
    found = optional | _rendered(command)
    return {path: HEADER + "---\n".join(parts) for path, parts in found.items()}


def derived() -> dict[Path, str]:
    values = {CHART / "values.schema.json": values_schema(), CHART / "files" / "dashboard.json": dashboard()}
    return {path: json.dumps(value, indent=2) + "\n" for path, value in values.items()}


def write(files: dict[Path, str]) -> None:
    for path, text in files.items():
        path.write_text(text)


if __name__ == "__main__":
    write(derived())
    write(manifests(asyncio.run(tools.helm())))
