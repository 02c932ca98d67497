"""The cordon that stands in for our taint, played on a Node's JSON with the real patches of both services."""

import dataclasses
import json
import shlex

import pytest

from backstop_agent.node import patch as agent
from backstop_core import faults, names
from backstop_reconciler.cluster import node_writes
from backstop_reconciler.model import actions, decode
from backstop_reconciler.model.findings import Subject
from backstop_reconciler.model.kubernetes import Pod
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.status import doctor, overview
from backstop_sandbox import gpu_operator
from tests.support.planner.build import DEVICE, GPU, Cluster, raw
from tests.support.planner.scenes import QUEUES

TAINT = {"key": names.TAINT, "value": "gpu", "effect": "NoSchedule"}
LOST = faults.Fault(DEVICE, "gpu", "failed", "GpuLost", "lost")


class Rebooted(Cluster):
    """Node n0 is fenced, offers no GPU, and has none of the Operator's pods."""

    def __init__(self, tolerations=(), owner=None, **settings):
        super().__init__(*QUEUES, **settings)
        status = {
            "capacity": {GPU: "8"},
            "allocatable": {GPU: "0"},
            "conditions": [{"type": "Ready", "status": "True"}],
        }
        meta = {
            "name": "n0",
            "resourceVersion": "1",
            "labels": {"pool": "gpu", **gpu_operator.LABELS},
            "annotations": {},
        }
        self.json = {"metadata": meta, "spec": {"taints": [TAINT]}, "status": status}
        self.records(LOST)
        for item in gpu_operator.objects()[1:]:
            item["spec"]["template"]["spec"]["tolerations"] += tolerations
            self.index.surroundings.put_daemon_set(None, decode.daemon_set(raw(item, ownerReferences=owner or [])))

    def records(self, *found):
        self.record = faults.HealthRecord(1, faults=found)
        self.json["metadata"]["annotations"][names.HEALTH_ANNOTATION] = self.record.encode()

    def patch(self, patch, manager=names.FIELD_MANAGER):
        spec, meta = patch.get("spec", {}), self.json["metadata"]
        if "unschedulable" in spec and spec["unschedulable"] != self.json["spec"].get("unschedulable"):
            meta["managedFields"] = [{"manager": manager, "fieldsV1": {"f:spec": {"f:unschedulable": {}}}}]
        for part, changes in (
            (self.json["spec"], spec),
            (meta["annotations"], patch.get("metadata", {}).get("annotations", {})),
        ):
            part.update(changes)
            for key in [key for key, value in changes.items() if value is None]:
                del part[key]

    def take(self):
        self.nodes["n0"] = decode.node(raw(self.json))
        return super().take()

    def apply(self, action):
        if isinstance(action, actions.UseCordon | actions.EndCordon):
            self.patch(node_writes.BY_ACTION[type(action)].patch(action, self.json))
        else:
            super().apply(action)

    def agent_writes(self):
        self.patch(agent.main_patch(agent.decode(raw(self.json)), self.record, self.settings, self.now) or {})

    def binds(self, *parts):
        for found in self.index.surroundings.daemon_sets.values():
            if found.ref.name in (gpu_operator.APPS[part] for part in parts):
                self.pods[found.ref.name] = Pod(
                    "gpu-operator", found.ref.name, found.ref.name, {}, "n0", owner=found.ref
                )

    def after(self, seconds=0):
        """What keeps pods off the node once both services have acted."""
        self.step(seconds)
        self.agent_writes()
        spec = self.json["spec"]
        return {
            name
            for name, is_on in {"taint": TAINT in spec["taints"], "cordon": spec.get("unschedulable")}.items()
            if is_on
        }

    @property
    def is_noted(self):
        return names.CORDON_ANNOTATION in self.json["metadata"]["annotations"]


def test_the_taint_is_back_once_every_pod_is_bound_and_the_loss_stays_held():
    cluster = Rebooted()
    assert cluster.after() == {"cordon"}
    held = cluster.held
    cluster.binds("driver", "device-plugin")
    assert (cluster.after(), cluster.held, sum(held.values())) == ({"cordon"}, held, 8)
    cluster.binds(*gpu_operator.APPS)
    assert (cluster.after(), cluster.is_noted) == ({"taint"}, False)


CHANGES = {
    "it offers a GPU": lambda c: c.json["status"]["allocatable"].update({GPU: "1"}),
    "it is not ready": lambda c: c.json["status"].update(conditions=[]),
    "it is in observe mode": lambda c: c.json["metadata"]["labels"].update({names.MODE_LABEL: "observe"}),
    "another taint keeps the pods off": lambda c: c.json["spec"].update(
        taints=[*c.json["spec"]["taints"], {"key": "other", "effect": "NoSchedule"}]
    ),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("has_begun", [False, True])
def test_when_the_taint_must_stand(change, has_begun):
    cluster = Rebooted()
    if has_begun:
        cluster.after()
    change(cluster)
    assert (cluster.after(), cluster.is_noted) == ({"taint"}, False)


def test_daemon_sets_that_tolerate_our_taint_need_no_cordon():
    assert Rebooted([{"key": names.TAINT, "operator": "Exists"}]).after() == {"taint"}


@pytest.mark.parametrize("first", ["agent_writes", "step"])
def test_either_service_puts_the_taint_back_when_the_cordon_is_lifted(first):
    cluster = Rebooted()
    cluster.after()
    cluster.patch({"spec": {"unschedulable": None}}, "driver-manager")
    getattr(cluster, first)()
    assert cluster.json["spec"] == {"taints": [TAINT]}
    assert (cluster.after(), cluster.after(1), cluster.after(2)) == ({"taint"}, {"taint"}, {"cordon"})


def test_the_agent_does_so_in_observe_mode_too():
    cluster = Rebooted()
    cluster.after()
    CHANGES["it is in observe mode"](cluster)
    cluster.patch({"spec": {"unschedulable": None}}, "kubectl")
    cluster.agent_writes()
    assert cluster.json["spec"] == {"taints": [TAINT]}


def test_we_do_not_fight_a_program_that_lifts_every_cordon():
    cluster, cordons = Rebooted(), 0
    for _ in range(300):
        if "cordon" in cluster.after(1):
            cordons += 1
            cluster.patch({"spec": {"unschedulable": None}}, "other")
    assert cordons == 8


@pytest.mark.parametrize("came", ["before", "in place of ours"])
def test_someone_elses_cordon_stays(came):
    cluster = Rebooted()
    if came != "before":
        cluster.after()
        cluster.patch({"spec": {"unschedulable": None}}, "kubectl")
    cluster.patch({"spec": {"unschedulable": True}}, "kubectl")
    assert cluster.after() == {"cordon"}
    cluster.binds(*gpu_operator.APPS)
    assert cluster.after() == {"cordon", "taint"}


def test_a_cordon_does_not_stand_for_long_if_a_pod_is_never_bound():
    cluster = Rebooted()
    assert [cluster.after(wait) for wait in (0, 121, 470, 11)] == [{"cordon"}, {"taint"}, {"taint"}, {"cordon"}]


def test_once_the_plugin_is_bound_a_cordon_stands_only_for_moments():
    cluster = Rebooted()
    assert (cluster.after(), cluster.after(9)) == ({"cordon"}, {"cordon"})
    cluster.binds("device-plugin")
    assert [cluster.after(wait) for wait in (0, 29, 1, 2)] == [{"taint"}, {"taint"}, {"cordon"}, {"taint"}]


def test_a_fault_that_ends_under_the_cordon_leaves_nothing():
    cluster = Rebooted()
    cluster.after()
    cluster.records()
    assert (cluster.after(), cluster.is_noted) == (set(), False)


@pytest.mark.parametrize(
    ("kind", "target", "path"),
    [
        ("ClusterPolicy", "clusterpolicy", ["daemonsets", "tolerations"]),
        ("NVIDIADriver", "nvidiadriver", ["tolerations"]),
    ],
)
def test_doctor_and_status_give_the_command_that_lets_driver_upgrades_go_on(kind, target, path):
    cluster = Rebooted(owner=[{"kind": kind, "name": "gpus", "controller": True}])

    def said():
        snapshot = dataclasses.replace(cluster.take(), memo={})
        report = doctor.examine(Subject(snapshot, live=True), cluster.settings, cluster.now)
        shown = overview.status(ClusterView(snapshot, cluster.settings, cluster.now))["stalledUpgrades"]
        return [f.fix for f in report.findings if f.code == "driver-upgrades-stall"], [entry["fix"] for entry in shown]

    [command], of_status = said()
    *words, patch = shlex.split(command)
    tolerations = json.loads(patch)["spec"]
    for key in path:
        tolerations = tolerations[key]
    assert (words[:4], of_status) == (["kubectl", "patch", target, "gpus"], [command])
    assert [rule["key"] for rule in tolerations] == [GPU, names.TAINT]
    cluster.json["spec"]["taints"] = []
    cluster.records()
    assert said() == ([command], [])
    cluster = Rebooted(tolerations)
    assert said() == ([], [])
