"""GPUs that are offered through DRA."""

import dataclasses

import pytest
from msgspec.structs import replace

from backstop_core.faults import Gpu, Inventory
from backstop_core.names import DRA_DRIVER, DRA_GPU
from backstop_reconciler.model import actions, dra
from backstop_reconciler.model.kubernetes import UNKNOWN_CLAIM, ClaimRef, Taint
from backstop_reconciler.placement import matching
from backstop_sandbox import dra as sandbox
from backstop_sandbox.objects import dra_queue, queue
from tests.support.planner.build import DEVICE, GPU, Cluster, raw

RULES = "resource.k8s.io/v1alpha3"


def claim(name, *requests, results=(), users=(), kind="ResourceClaim", **more):
    spec = {"devices": {"requests": [{"name": "r", "exactly": request} for request in requests], **more}}
    status = {"reservedFor": [{"uid": uid} for uid in users]}
    if results:
        status["allocation"] = {"devices": {"results": [{"driver": DRA_DRIVER, "device": d} for d in results]}}
    item = {"metadata": {"name": name, "namespace": "default"}, "status": status}
    return dra.device_claim(kind, raw(item | {"spec": spec if kind == "ResourceClaim" else {"spec": spec}}))


def whole(count=8, **more):
    return {"deviceClassName": DRA_DRIVER, "count": count, **more}


class Claimed(Cluster):
    """The standard scene under DRA. The template comes last, as it may from a watch."""

    def __init__(self, template=None, **settings):
        super().__init__(*dra_queue("own", 32), *dra_queue("lend", 0), **settings)
        self.rules, self.slices = {}, {}
        for name in self.nodes:
            self.node(name, capacity={"cpu": 64_000, "pods": 110}, allocatable={"cpu": 64_000, "pods": 110})
            self.publish(name, range(8))
        for name, nodes, age in (("gang", ["n0", "n1"], 99), ("old", ["n2"], 90), ("young", ["n3"], 50)):
            self.job(name, "own" if name == "gang" else "lend", len(nodes), 0, pod=sandbox.claiming(8))
            [pod_set] = self.workloads[name].pod_sets
            self.edit(name, pod_sets=(dataclasses.replace(pod_set, charge={"cpu": 1000, sandbox.QUOTA: 8}),))
            self.admit(name, nodes, at=self.now - age)
        for name in list(self.pods):
            self.edit_pod(name, device_claims=(ClaimRef("", "gpus-8"),))
        self.index.put_device_claim(None, claim("gpus-8", template or whole(), kind="ResourceClaimTemplate"))

    def publish(self, node, numbers, *more, generation=1, name=""):
        devices = [{"name": f"gpu-{n}", "attributes": {"uuid": {"string": f"{node}/{n}"}}} for n in numbers]
        spec = {"driver": DRA_DRIVER, "nodeName": node, "pool": {"name": node, "generation": generation}}
        new = dra.resource_slice(
            raw({"metadata": {"name": name or node}, "spec": spec | {"devices": [*devices, *more]}})
        )
        self.index.devices.put_slice(self.slices.get(name or node), new)
        self.slices[name or node] = new

    def fail_gpu(self):
        self.fail("n0", "gang-0")
        gpus = tuple(Gpu(DEVICE if n == 3 else str(n), f"n0/{n}") for n in range(8))
        self.node("n0", record=replace(self.nodes["n0"].record, inventory=Inventory(gpus)))
        return self

    def take(self):
        found = super().take()
        self.index.devices.use_rules(self.index.devices.rule_api, tuple(self.rules.values()))
        return dataclasses.replace(found, nodes=self.index.devices.nodes(found.nodes))

    def apply(self, action):
        if isinstance(action, actions.TaintDevice):
            ref = action.target
            self.rules[ref.name] = dra.TaintRule(
                ref, action.pool, action.device, True, self.now, action.node, action.gpu
            )
        elif isinstance(action, actions.Delete) and action.target.kind == dra.RULE:
            del self.rules[action.target.name]
        else:
            super().apply(action)

    def offers(self, name):
        node = next(node for node in self.take().nodes if node.name == name)
        return node.capacity.get(DRA_GPU), node.allocatable.get(DRA_GPU, 0)


@pytest.mark.parametrize("left", [range(8), [0, 1, 2, 4, 5, 6, 7], []], ids=["all", "less the bad one", "none"])
def test_the_whole_node_is_held_whatever_the_driver_still_publishes(left):
    cluster = Claimed().fail_gpu()
    cluster.publish("n0", left)
    plan = cluster.step()
    assert (cluster.held, cluster.stopped) == ({"own": 8}, ["gang"])
    assert [victim.uid for victim in plan.routes["gang"].forecast.victims] == ["young"]


@pytest.mark.parametrize("asked", [whole(selectors=[{}]), {"deviceClassName": "mig.nvidia.com"}])
def test_no_one_is_evicted_for_a_claim_that_cannot_be_judged(asked):
    cluster = Claimed(asked).fail_gpu()
    cluster.step()
    assert (cluster.stopped, UNKNOWN_CLAIM in str(cluster.told("gang"))) == (["gang"], True)


def test_a_shared_claim_counts_once_and_an_allocation_overrides_the_template():
    cluster = Claimed()
    for pod in ("gang-0", "gang-1"):
        cluster.edit_pod(pod, device_claims=(ClaimRef("shared", "gpus-8"),))
    users = [cluster.pods[pod].uid for pod in ("gang-0", "gang-1")]
    cluster.index.put_device_claim(None, claim("shared", whole(), results=["gpu-0", "gpu-1"], users=users))
    assert [cluster.index.pods[uid].requests.get(DRA_GPU) for uid in users] == [2, None]


def test_only_untainted_whole_gpus_of_the_newest_generation_are_offered():
    cluster = Claimed()
    tainted = {"name": "gpu-9", "taints": [{"key": "k", "effect": "NoSchedule"}]}
    part = {"name": "gpu-8-mig-1g", "attributes": {"type": {"string": "mig"}}}
    cluster.publish("n1", range(2), tainted, part, generation=2, name="newer")
    assert cluster.offers("n1") == (3, 2)


class TestDeviceFence:
    @staticmethod
    def scene(api=RULES, **settings):
        cluster = Claimed(**{"fence": "device", **settings}).fail_gpu()
        cluster.index.devices.rule_api = api
        return cluster

    def test_the_agent_is_told_once_the_scheduler_has_had_time_to_see_the_rules(self):
        cluster = self.scene()
        part = {"name": "gpu-3-mig-0", "attributes": {"type": {"string": "mig"}, "parentUUID": {"string": "n0/3"}}}
        cluster.publish("n0", range(8), part)
        [fault] = cluster.nodes["n0"].record.faults
        assert [cluster.step(after).grants for after in (0, 1, 1)] == [{}, {}, {"n0": {fault.taint_id}}]
        assert sorted(rule.device for rule in cluster.rules.values()) == ["gpu-3", "gpu-3-mig-0"]
        assert cluster.offers("n0") == (8, 7)
        cluster.node("n0", record=replace(cluster.nodes["n0"].record, faults=()), taints=())
        cluster.step()
        assert cluster.rules == {}

    @pytest.mark.parametrize("changes", [{"api": ""}, {"fence": "node"}, {"mode": "observe"}], ids=str)
    def test_otherwise_the_nodes_fence_stays(self, changes):
        cluster = self.scene(**changes)
        assert ([cluster.step(5).grants for _ in range(2)], cluster.rules) == ([{}, {}], {})

    def test_a_rule_outlasts_a_driver_that_stops_publishing_the_gpu(self):
        cluster = self.scene()
        cluster.step()
        cluster.publish("n0", range(3))
        assert cluster.step(5).grants
        assert len(cluster.rules) == 1

    def test_a_rule_goes_only_once_the_nodes_taint_is_back(self):
        cluster = self.scene()
        cluster.step()
        taints, cluster.settings = cluster.nodes["n0"].taints, cluster.settings.model_copy(update={"fence": "node"})
        cluster.node("n0", taints=())
        assert not cluster.step(5).grants
        assert len(cluster.rules) == 1
        cluster.node("n0", taints=taints)
        cluster.step()
        assert cluster.rules == {}

    def test_a_rule_outlasts_a_record_that_cannot_be_read(self):
        cluster = self.scene()
        cluster.step()
        cluster.node("n0", record=None, taints=())
        cluster.step(5)
        assert len(cluster.rules) == 1


class Extended(Claimed):
    """DRA serves pods that ask for nvidia.com/gpu. The gang is on n0 and n1, and n2 and n3 are idle."""

    def __init__(self, knows_class=True):
        Cluster.__init__(self, *queue("own", 32), *queue("lend", 0))
        self.rules, self.slices = {}, {}
        for name in self.nodes:
            self.node(name, capacity={"cpu": 64_000, "pods": 110}, allocatable={"cpu": 64_000, "pods": 110})
            self.publish(name, range(8))
        self.job("gang", "own", ["n0", "n1"])
        if knows_class:
            item = {"metadata": {"name": DRA_DRIVER}, "spec": {"extendedResourceName": GPU}}
            self.index.put_device_class(None, dra.device_class(raw(item)))


@pytest.mark.parametrize(("knows_class", "held"), [(True, {"own": 8}), (False, {})])
def test_a_gang_whose_gpus_dra_serves_is_requeued_onto_idle_nodes(knows_class, held):
    cluster = Extended(knows_class).fail_gpu()
    plan = cluster.step()
    assert (plan.routes["gang"].has_room, cluster.stopped, cluster.inactive, cluster.held) == (True, ["gang"], [], held)


def test_no_one_is_evicted_for_a_resource_that_we_find_on_no_node():
    cluster = Extended(knows_class=False)
    cluster.job("borrower", "lend", ["n2", "n3"])
    cluster.job("other", "own", ["n2"], gpus=1, age=9)
    cluster.fail_gpu().step()
    assert "a request for nvidia.com/gpu, which we find on no node" in str(cluster.told("gang"))
    assert "borrower" not in cluster.stopped


def test_the_claim_says_who_held_the_gpu_where_the_kubelet_does_not():
    cluster = Extended()
    for name, gpu in (("hit", "gpu-3"), ("spared", "gpu-4")):
        cluster.job(name, "own", ["n2"], gpus=1)
        cluster.edit_pod(f"{name}-0", extended_claim=name)
        cluster.index.put_device_claim(None, claim(name, whole(1), results=[gpu]))
    cluster.fail("n2")
    cluster.node("n2", record=replace(cluster.nodes["n2"].record, inventory=Inventory((Gpu(DEVICE, "n2/3"),))))
    cluster.step()
    assert cluster.stopped == ["hit"]


def test_claims_and_requests_take_the_same_gpus_but_a_claim_needs_a_node_with_dra():
    cluster = Claimed()
    cluster.node("plugin")
    item = {"metadata": {"name": DRA_DRIVER}, "spec": {"extendedResourceName": GPU}}
    for _ in range(2):
        cluster.index.put_device_class(None, found := dra.device_class(raw(item)))
    [pod_set] = cluster.index.workloads["gang"].pod_sets
    suited = [node.name for node in cluster.take().nodes if matching.suits_node(pod_set.placement, node)]
    assert (pod_set.requests[GPU], DRA_GPU in pod_set.requests, suited) == (8, False, ["n0", "n1", "n2", "n3"])
    cluster.index.put_device_class(found, None)
    assert (cluster.offers("n0"), GPU in cluster.index.workloads["gang"].pod_sets[0].requests) == ((8, 8), False)


@pytest.mark.parametrize(
    ("pod", "words"),
    [
        ({"schedulingGroup": {"podGroupName": "gang"}}, "a scheduling group"),
        ({"tolerations": [{"key": "sla", "operator": "Gt", "value": "9"}]}, "a toleration with the operator Gt"),
    ],
)
@pytest.mark.parametrize("is_idle", [True, False])
def test_a_rule_of_a_newer_kubernetes_evicts_no_one_and_keeps_no_job_from_free_room(pod, words, is_idle):
    cluster = Cluster(*queue("own", 32), *queue("lend", 0))
    cluster.job("gang", "own", ["n0", "n1"], pod=pod)
    if not is_idle:
        cluster.job("borrower", "lend", ["n2", "n3"])
    for name in cluster.nodes if "tolerations" in pod else ():
        cluster.node(name, taints=(Taint("sla", "10"),))
    cluster.fail("n0", "gang-0")
    route = cluster.step().routes["gang"]
    assert (route.has_room, words in route.why, "borrower" in cluster.stopped) == (is_idle, True, False)
