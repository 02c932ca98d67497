"""The recipes for other programs, against what their source says that they need."""

import json
import re
import shlex

import yaml

from backstop_core import names
from tests.support.project import ROOT
from tests.support.sandbox.documented import commands

BLOCKS = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs" / "operate" / "repair.md").read_text(), re.S)
RECIPES = {item["kind"]: item for block in BLOCKS for item in yaml.safe_load_all(block)}


def test_the_agent_of_medik8s_tolerates_our_taint():
    assert [rule["key"] for rule in RECIPES["SelfNodeRemediationConfig"]["spec"]["customDsTolerations"]] == [
        names.TAINT
    ]


def test_cluster_api_replaces_only_what_we_ask_it_to():
    checks = RECIPES["MachineHealthCheck"]["spec"]["checks"]
    assert (checks["nodeStartupTimeoutSeconds"], checks["unhealthyNodeConditions"][0]["type"]) == (
        0,
        names.REPAIR_CONDITION,
    )


def test_the_operators_tolerations_keep_the_stock_one():
    [command] = commands("With NVIDIA's GPU Operator")
    key, _, value = shlex.split(command)[-1].partition("=")
    assert (key, [rule["key"] for rule in json.loads(value)]) == (
        "daemonsets.tolerations",
        ["nvidia.com/gpu", names.TAINT],
    )
