"""The node-fit check's answers, and what counts as fitting."""

import dataclasses

import pytest

from backstop_core import names
from backstop_core import stored as core_stored
from backstop_reconciler.model import actions, stored
from backstop_reconciler.model.kubernetes import Taint
from backstop_reconciler.model.queueing import CheckState
from backstop_reconciler.schedulers.kueue import decode as kueue
from backstop_reconciler.schedulers.kueue import decode_queues
from backstop_sandbox.objects import group, kueue_object, pod_spec, queue
from tests.support.planner.build import GPU, Cluster, raw

CHECK = kueue_object("AdmissionCheck", "node-fit", {"controllerName": "gpu-backstop/node-fit"})
CHECKED = {"admissionChecksStrategy": {"admissionChecks": [{"name": "node-fit"}]}}


def checked(settings=None, **spec):
    cluster = Cluster(*queue("q", 32, **CHECKED, **spec), **settings or {})
    check = dataclasses.replace(decode_queues.admission_check(raw(CHECK)), active=True)
    cluster.edit_kueue(checks=[check])
    return cluster


def ask(cluster, pods, **changes):
    """A job that has quota, and awaits our answer."""
    cluster.job("job", "q", [""] * pods, admitted=False, checks=(CheckState("node-fit", "Pending"),), **changes)
    for name in list(cluster.pods):
        del cluster.pods[name]


def planned(cluster, kind):
    return [action for action in cluster.plan().actions if isinstance(action, kind)]


@pytest.mark.parametrize(
    ("taint", "nodes", "passes"),
    [
        (Taint(GPU, "present"), ["n0", "n1", "n2", "n3"], True),
        (Taint(GPU, "present"), ["n0", "n1", "n2"], False),
        (Taint(GPU, "present", "NoExecute"), ["n0", "n1", "n2", "n3"], False),
        (Taint("example.com/other", ""), ["n0", "n1", "n2", "n3"], False),
    ],
    ids=["on every GPU node", "on some", "NoExecute", "of a resource that it does not ask for"],
)
def test_a_resources_taint_counts_as_tolerated_only_where_no_pod_could_run_otherwise(taint, nodes, passes):
    cluster = checked()
    cluster.node("cpu-only", gpus=0)
    cluster.node("n3", cordoned=True)
    for name in nodes:
        cluster.node(name, taints=(taint,))
    ask(cluster, 1)
    assert [answer.state for answer in planned(cluster, actions.Answer)] == ["Ready"] * passes
    assert len(planned(cluster, actions.SetUnfit)) == (not passes)


def test_a_job_returns_although_kueue_leaves_its_cpu_out_of_the_quota():
    cluster = checked(resourceGroups=[group({GPU: 32})])
    for name in cluster.nodes:
        cluster.node(name, cordoned=True)
    ask(cluster, 1)
    [pod_set] = cluster.workloads["job"].pod_sets
    cluster.edit("job", pod_sets=(dataclasses.replace(pod_set, charge={GPU: 8}),))
    [turned_back] = planned(cluster, actions.SetUnfit)

    pod_sets = [{"name": "main", "count": 1, "template": {"spec": pod_spec()}}]
    item = kueue_object("Workload", "job", {"queueName": "q", "active": False, "podSets": pod_sets}, "default")
    inactive = kueue.workload(raw(item, annotations={names.UNFIT_ANNOTATION: core_stored.write(turned_back.unfit)}))
    cluster.workloads["job"] = dataclasses.replace(inactive, evicted_at=cluster.now)
    cluster.node("n0", cordoned=False)
    cluster.now += 5

    assert [action.active for action in planned(cluster, actions.SetUnfit)] == [True]


@pytest.mark.parametrize(("limit", "requeues"), [(0, 0), (3, 1)], ids=["open", "closed"])
def test_a_recovery_that_does_not_fit_is_not_requeued_past_the_breaker(limit, requeues):
    cluster = checked({"breaker": {"nodes": limit}})
    cluster.fail("n0")
    began = cluster.now - 60
    ask(cluster, 4, recovery=stored.Recovery(stored.VERSION, "queued", began, began, nodes=("n0",)))
    assert [action.active for action in planned(cluster, actions.Advance)] == [False] * requeues


@pytest.mark.parametrize(
    ("kind", "waited", "turned_back"), [("PyTorchJob", 0, 0), ("PyTorchJob", 121, 1), ("Job", 0, 1)]
)
def test_its_quota_does_not_go_back_to_a_kubeflow_job_whose_killed_pods_linger(kind, waited, turned_back):
    cluster = checked()
    ask(cluster, 5, reserved_at=cluster.now - waited)
    cluster.job("preempted", "q", ["n0"], kind=kind)
    pod = cluster.pods["preempted-0"]
    cluster.evict("preempted")
    cluster.pods[pod.name] = dataclasses.replace(pod, state="terminating")
    assert len(planned(cluster, actions.SetUnfit)) == turned_back
