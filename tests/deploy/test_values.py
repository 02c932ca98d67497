"""Each value of the chart reaches the place that it is for."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from backstop_sandbox import tools
from deploy import render
from tests.support.chart import run, template

AGENT, RECONCILER, CLEANUP = (
    "DaemonSet/gpu-backstop-agent",
    "Deployment/gpu-backstop-reconciler",
    "Job/gpu-backstop-cleanup",
)
PODS, VERIFY, ROLE = (
    (AGENT, RECONCILER, CLEANUP),
    "PodTemplate/gpu-backstop-verify",
    "ClusterRole/gpu-backstop-reconciler",
)
DIGEST = "sha256:" + "0123456789abcdef" * 4
TERMS = {"nodeSelectorTerms": [{"matchExpressions": [{"key": "mark", "operator": "Exists"}]}]}
AFFINITY = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": TERMS}}
DCGM, OPERATOR = {"verification.dcgmImage": "dcgm:4"}, {"monitoring.prometheusOperator": True}
CASES = {
    "image.registry": ("r.example.com:5000/a/", PODS, '"image": "r.example.com:5000/a/gpu-backstop-'),
    "image.tag": ("v9", PODS, ':v9"'),
    "image.digests.agent": (DIGEST, [AGENT], f'@{DIGEST}"'),
    "image.digests.reconciler": (DIGEST, [RECONCILER, CLEANUP], f'@{DIGEST}"'),
    "image.pullPolicy": ("Never", PODS, '"imagePullPolicy": "Never"'),
    "image.pullSecrets": ([{"name": "mark"}], PODS, '"imagePullSecrets": [{"name": "mark"}]'),
    "podLabels": ({"mark": "1"}, PODS, '"mark": "1"'),
    "podAnnotations": ({"mark": "a: b\n"}, PODS, '"annotations": {"mark": "a: b\\n"}'),
    "extraEnv": ([{"name": "MARK", "value": "1"}], [AGENT, RECONCILER], '{"name": "MARK", "value": "1"}'),
    "settings": ({"mode": "observe", "repair": {"drainAfter": "2d"}}, ["ConfigMap/gpu-backstop"], "drainAfter: 2d"),
    **{
        f"{service}.{key}": (
            value,
            [where] + [CLEANUP] * (where == RECONCILER and key in ("nodeSelector", "tolerations")),
            text,
        )
        for service, where in (("agent", AGENT), ("reconciler", RECONCILER))
        for key, value, text in (
            ("nodeSelector", {"mark": "1"}, '"nodeSelector": {"mark": "1"}'),
            ("affinity", AFFINITY, f'"affinity": {json.dumps(AFFINITY)}'),
            ("tolerations", [{"key": "mark"}], '{"key": "mark"}'),
            ("priorityClassName", "mark", '"priorityClassName": "mark"'),
            ("resources", {"limits": {"memory": "9Gi"}}, '"memory": "9Gi"'),
            ("podLabels", {"mark": "1"}, '"mark": "1"'),
            ("podAnnotations", {"mark": "1"}, '"annotations": {"mark": "1"}'),
            ("extraEnv", [{"name": "MARK"}], '{"name": "MARK"}'),
        )
    },
    "agent.nodeLabels": ([{"key": "mark", "operator": "Exists"}], [AGENT], json.dumps(TERMS)),
    "agent.driverRoot": ("/mark", [AGENT], '"hostPath": {"path": "/mark"}'),
    "agent.kubeletRoot": ("/mark", [AGENT], '"path": "/mark/pod-resources"'),
    "agent.allowRepair": (True, [AGENT], "--repair-root=/host"),
    "reconciler.replicas": (7, [RECONCILER], '"replicas": 7'),
    "reconciler.tlsSecret": ("mark", [RECONCILER], '"secretName": "mark"'),
    "reconciler.ownerKinds": ([{"apiGroups": ["mark"], "resources": ["marks"]}], [ROLE], '"resources": ["marks"]'),
    "reconciler.rebootBy": ("gke", [RECONCILER], "--reboot-by=gke"),
    "verification.dcgmImage": ("mark:4", [VERIFY], '"image": "mark:4"'),
    "verification.dcgmLevel": (3, [VERIFY], '"/results", "3"', DCGM),
    "verification.runtimeClassName": ("mark", [VERIFY], '"runtimeClassName": "mark"', DCGM),
    "verification.podTemplate": (
        {"spec": {"containers": [{"name": "mark"}]}},
        [VERIFY],
        '[{"name": "mark"}], "restartPolicy": "Never"',
    ),
    "renderUninstallHook": (True, [CLEANUP], '"cleanup", "--wait', {"renderUninstallHook": False}),
    "kueue.enabled": (True, [ROLE], '["pods/eviction"], "verbs"', {"kueue.enabled": False}),
    "kueue.nodeFit": (True, [ROLE], '"admissionchecks/status"], "verbs"', {"kueue.nodeFit": False}),
    "volcano.enabled": (True, ["ClusterRole/gpu-backstop-volcano"], '"resources": ["podgroups"'),
    "volcano.configMap": ("mark", [RECONCILER], "--volcano-configmap=mark"),
    "volcano.namespace": ("mark", [RECONCILER], "--volcano-namespace=mark"),
    "networkPolicy.enabled": (True, ["NetworkPolicy/gpu-backstop"], "policyTypes", {"networkPolicy.enabled": False}),
    "networkPolicy.metricsFrom": (
        [{"ipBlock": {"cidr": "10.9.0.0/16"}}],
        ["NetworkPolicy/gpu-backstop"],
        "10.9.0.0/16",
    ),
    "monitoring.prometheusOperator": (True, ["PodMonitor/gpu-backstop"], '"honorLabels": true'),
    "monitoring.dashboard": (True, ["ConfigMap/gpu-backstop-dashboard"], "grafana_dashboard"),
    "monitoring.runbookUrl": (
        "https://example.com/r",
        ["PrometheusRule/gpu-backstop"],
        "https://example.com/r#gpubackstopnoleader",
        OPERATOR,
    ),
    "monitoring.labels": (
        {"mark": "1"},
        ["PodMonitor/gpu-backstop", "PrometheusRule/gpu-backstop"],
        '"mark": "1"',
        OPERATOR,
    ),
}
"""A value, the objects that must then have a text, that text, and the other values that are set with and without it."""


async def rendered(values):
    values = {"renderUninstallHook": True} | values
    result = await template(*(f"--set-json={key}={json.dumps(value)}" for key, value in values.items()))
    assert result.returncode == 0, result.stderr
    found = filter(None, yaml.load_all(result.stdout, yaml.CSafeLoader))
    return {f"{item['kind']}/{item['metadata']['name']}": item for item in found}


def keys(schema, path=""):
    if path == "settings." or "properties" not in schema:
        yield path[:-1]
    else:
        yield from (key for name, inner in schema["properties"].items() for key in keys(inner, f"{path}{name}."))


def test_no_value_lacks_a_case():
    assert set(keys(render.values_schema())) == {*CASES, "commonLabels", "global"}


@pytest.fixture(scope="module")
async def defaults():
    return await rendered({})


@pytest.mark.parametrize("key", CASES)
async def test_a_value(key, defaults):
    value, objects, text, *others = CASES[key]
    before, after = await rendered(*others) if others else defaults, await rendered(dict(*others) | {key: value})
    having = [{name for name, item in found.items() if text in json.dumps(item)} for found in (before, after)]
    assert having == [set(), set(objects)]


async def test_common_labels_are_everywhere_and_never_replace_ours():
    labels = {"commonLabels": {"team": "ml"}, "podLabels": {"app.kubernetes.io/name": "other"}}
    found = await rendered(labels | DCGM | OPERATOR | {"monitoring.dashboard": True, "volcano.enabled": True})
    assert [name for name, item in found.items() if item["metadata"].get("labels", {}).get("team") != "ml"] == []
    for name in PODS:
        labels = found[name]["spec"]["template"]["metadata"]["labels"]
        assert (labels["team"], labels["app.kubernetes.io/name"]) == ("ml", "gpu-backstop")


async def test_the_first_releases_values_are_enough(tmp_path):
    """With --reuse-values, Helm gives the new chart none of its own defaults."""
    chart = shutil.copytree(render.CHART, tmp_path / "chart")
    shutil.copy(Path(__file__).with_name("values-deb8ea0.yaml"), chart / "values.yaml")
    flags = "--kube-version=1.34.0", "--namespace=gpu-backstop", "--set=monitoring.prometheusOperator=true"
    result = await run(tools.helm, "template", "x", chart, *flags, "--set=verification.dcgmImage=dcgm:4")
    assert (result.returncode, '"/results","2"' in result.stdout) == (0, True), result.stderr


async def test_only_the_charts_values_give_a_right_to_repair(defaults):
    found = await rendered({"settings.repair.mode": "auto"})
    assert [name for name in found if found[name] != defaults[name]] == ["ConfigMap/gpu-backstop"]
    assert not any(word in json.dumps(found[AGENT]) for word in ("repair", "dbus"))


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("image.pullPolicy=Always", "image.registry is empty"),
        ("image.registry=https://r.example.com", "no scheme"),
        ("image.registry=r.example.com/Infra", "lower-case"),
        ("image.registry=r.example.com/agent:1.0", "no scheme or tag"),
        (f"image.tag={DIGEST}", "image.digests"),
        ("image.digests.agent=abc", "64 hex digits"),
        ("image.tag=0.0.9-0123456789ab", "the old code would go on running"),
    ],
)
async def test_an_image_name_that_cannot_be_pulled_is_refused(flag, message):
    result = await template(f"--set={flag}")
    assert (result.returncode, message in result.stderr) == (1, True), result.stderr


@pytest.mark.parametrize(
    ("builder", "called"), [("docker", True), ("podman", True), ("buildah", True), ("other", False)]
)
def test_make_images_uses_whichever_builder_answers(builder, called, tmp_path):
    for name in ("docker", "podman", "buildah"):
        (tmp_path / name).write_text(
            f'#!/bin/sh\necho "$@" >> {tmp_path}/calls\n' if name == builder else "#!/bin/sh\nexit 1\n"
        )
        (tmp_path / name).chmod(0o755)
    command = ["make", "-C", render.HERE.parent, "images", "REGISTRY=r.example.com"]
    result = subprocess.run(
        command, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"}, capture_output=True, text=True, check=False
    )
    assert (result.returncode == 0, "Podman or Buildah" in result.stderr) == (called, not called)
    assert not called or (tmp_path / "calls").read_text().count(" --tag r.example.com/gpu-backstop-") == 4


async def test_the_tag_changes_with_the_code_and_the_chart_takes_it(tmp_path):
    root = render.HERE.parent
    for name in ("agent", "cli", "core", "proto", "reconciler", "requirements"):
        shutil.copytree(root / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    for path in (root / "Makefile", root / "pyproject.toml", *root.glob("Dockerfile.*")):
        shutil.copy(path, tmp_path)

    def tag(folder):
        return subprocess.check_output(["make", "-s", "tag"], cwd=folder, env={"PATH": os.environ["PATH"]}, text=True)

    tags = [tag(tmp_path)]
    for name in ("reconciler/backstop_reconciler/service.py", "requirements/agent.txt", "Dockerfile.agent"):
        with (tmp_path / name).open("a") as file:
            file.write("# changed\n")
        tags.append(tag(tmp_path))
    assert (tags[0], len(set(tags))) == (tag(root), 4)
    assert f":{tags[0].strip()}" in json.dumps((await rendered({"image.tag": tags[0].strip()}))[AGENT])


async def test_only_fence_device_gives_the_right_to_taint_devices(defaults):
    def may_create(found):
        rules = (rule for item in found.values() if item["kind"] == "ClusterRole" for rule in item["rules"])
        return any("devicetaintrules" in rule.get("resources", ()) and "create" in rule["verbs"] for rule in rules)

    assert (may_create(defaults), may_create(await rendered({"settings.fence": "device"}))) == (False, True)


async def test_the_pod_monitor_shows_its_token_to_the_reconciler_alone():
    found = await rendered(OPERATOR)
    tokens = {
        endpoint["relabelings"][0]["regex"]: endpoint.get("authorization", {}).get("credentials", {}).get("name")
        for endpoint in found["PodMonitor/gpu-backstop"]["spec"]["podMetricsEndpoints"]
    }
    assert tokens == {"reconciler": "gpu-backstop-scraper", "agent": None}
    account = found["Secret/gpu-backstop-scraper"]["metadata"]["annotations"]["kubernetes.io/service-account.name"]
    assert f"ServiceAccount/{account}" in found
