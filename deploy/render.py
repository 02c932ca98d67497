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
from deploy import dashboard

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
    values = {CHART / "values.schema.json": values_schema(), CHART / "files" / "dashboard.json": dashboard.model()}
    return {path: json.dumps(value, indent=2) + "\n" for path, value in values.items()}


def write(files: dict[Path, str]) -> None:
    for path, text in files.items():
        path.write_text(text)


if __name__ == "__main__":
    write(derived())
    write(manifests(asyncio.run(tools.helm())))
