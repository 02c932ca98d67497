"""The chart, what is rendered from it, and the alerts and dashboard."""

import json
import re
import tomllib

import pytest
import yaml

from backstop_agent.metrics import AgentMetrics
from backstop_core.errors import BackstopError
from backstop_reconciler.cluster import discovery
from backstop_reconciler.metrics import ReconcilerMetrics
from backstop_sandbox import tools
from deploy import render
from tests.support.chart import ALERTS, RULES, run, template

PANELS = json.loads((render.CHART / "files" / "dashboard.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel["targets"]]


async def test_there_is_no_default_mode():
    result = await template(mode="")
    assert (result.returncode, "--set settings.mode=observe" in result.stderr) == (1, True), result.stderr


def test_each_release_has_its_own_version():
    root = render.HERE.parent
    version = tomllib.loads((root / "pyproject.toml").read_text())["project"]["version"]
    chart = yaml.safe_load((render.CHART / "Chart.yaml").read_text())
    newest, *earlier = re.findall(r"^## (\S+)", (root / "CHANGELOG.md").read_text(), re.M)
    assert (chart["version"], chart["appVersion"], newest) == (version,) * 3
    assert earlier
    assert version not in earlier


async def test_nothing_has_drifted():
    made = render.derived() | render.manifests(await tools.helm())
    assert [path.name for path, text in made.items() if path.read_text() != text] == [], "run 'make manifests'"
    for folder in render.FOLDERS:
        named = set(yaml.safe_load((render.HERE / folder / "kustomization.yaml").read_text())["resources"])
        assert named - {"namespace.yaml"} == {path.name for path in made if path.parent.name == folder}


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--set=settings.detection.polInterval=5s", "polInterval"),
        ("--set=settings.detection.clearAfter=5", "clearAfter"),
        ("--set=settings.mode=watch", "mode"),
        ("--set=reconciler.replica=1", "replica"),
        ("--namespace=default", "--namespace gpu-backstop"),
        ("--kube-version=1.29.0", ">=1.30"),
    ],
)
async def test_bad_values_are_refused(flag, message):
    result = await template(flag)
    assert result.returncode == 1
    assert message in result.stderr


async def test_settings_and_rules_come_through_the_chart_whole(cli, tmp_path):
    result = await template("--set=settings.detection.xids.109=failed,monitoring.prometheusOperator=true")
    (tmp_path / "all.yaml").write_text(result.stdout)
    settings = json.loads(cli("config", "check", tmp_path / "all.yaml", "-o", "json").stdout)
    assert settings["detection"]["xids"] == {"109": "failed"}
    [rule] = [item for item in yaml.safe_load_all(result.stdout) if item["kind"] == "PrometheusRule"]
    assert rule["spec"]["groups"][0]["rules"] == RULES


async def test_prometheus_accepts_the_rules_and_the_panels(tmp_path):
    records = [{"record": f"panel{at}", "expr": query} for at, query in enumerate(QUERIES)]
    (tmp_path / "panels.yaml").write_text(yaml.safe_dump({"groups": [{"name": "panels", "rules": records}]}))
    result = await run(tools.promtool, "check", "rules", ALERTS, tmp_path / "panels.yaml")
    assert (result.returncode, f"{len(QUERIES)} rules found" in result.stdout) == (0, True), result.stderr


def test_every_metric_and_label_in_use_is_exported():
    exported = {name: labels for m in (AgentMetrics(), ReconcilerMetrics()) for name, _, labels, _ in m.described}
    for query in [*(rule["expr"] for rule in RULES), *QUERIES]:
        used = {name.removesuffix("_bucket") for name in re.findall(r"gpu_backstop_\w+", query)}
        assert used, query
        assert used <= exported.keys(), query
        labels = re.findall(r'(\w+)=~?"', query) + re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query)))
        assert set(labels) <= {"le", *(label for name in used for label in exported[name])}, query


def test_every_alert_has_a_runbook():
    headings = re.findall(r"^## (Gpu\w+)", (render.HERE.parent / "docs" / "runbook.md").read_text(), re.M)
    assert headings == [rule["alert"] for rule in RULES]


def test_versions_that_are_too_old_are_refused_by_name():
    discovery.check_version("v1.30.2-eks-1a2b")
    with pytest.raises(BackstopError, match=r"v1\.29\.9 is too old: 1\.30 or later"):
        discovery.check_version("v1.29.9")
    assert "Kueue 0.15 or later" in discovery.schedulers({"kueue.x-k8s.io": ["v1beta1"]})["kueue"]
    assert discovery.schedulers({"kueue.x-k8s.io": ["v1beta1", "v1beta2"], "apps": ["v1"]}) == {"kueue": ""}
