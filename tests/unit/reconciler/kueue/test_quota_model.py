"""The models of Kueue's quota and of node fit."""

import json
from pathlib import Path

import pytest

from backstop_reconciler.model import decode
from backstop_reconciler.model.index import Index
from backstop_reconciler.model.kubernetes import Node, Taint
from backstop_reconciler.placement import fit
from backstop_sandbox.objects import cohort, flavor, group, pod_spec, queue
from tests.support.planner.build import GPU, Cluster, raw, snapshot_of, verdict

# Random cohorts, each with what Kueue v0.17.0 did with its one pending Workload.
RECORDED = [json.loads(line) for line in Path(__file__).with_name("kueue_verdicts.jsonl").read_text().splitlines()]


def standing(workload):
    """All that Kueue orders victims by, but for the UID."""
    return workload.priority, workload.reserved_at


@pytest.mark.parametrize("case", RECORDED, ids=lambda case: case["workload"])
def test_recorded_verdicts(case):
    snapshot = snapshot_of(case["objects"])
    found = verdict(snapshot, case["workload"].partition("/")[2])
    assert found.outcome == case["outcome"]
    theirs = [w for w in snapshot.index.workloads.values() if str(w.ref) in case["victims"]]
    assert len(theirs) == len(case["victims"])
    assert sorted(map(standing, found.victims)) == sorted(map(standing, theirs))


def test_all_but_one_of_the_recorded_reclaims_name_the_very_same_victims():
    """In that one, Kueue chose by UID between two Workloads of equal standing, and the record has no UIDs."""
    reclaims = [case for case in RECORDED if case["outcome"] == "reclaims"]
    found = [verdict(snapshot_of(case["objects"]), case["workload"].partition("/")[2]) for case in reclaims]
    same = [{str(w.ref) for w in v.victims} == set(case["victims"]) for v, case in zip(found, reclaims, strict=True)]
    assert (len(same), sum(same)) == (14, 13)


def test_all_60_are_there():
    assert len(RECORDED) == 60
    assert {case["outcome"] for case in RECORDED} == {"fits", "reclaims", "blocked"}


def test_a_block_names_the_resource_that_causes_it():
    cluster = Cluster(*queue("owner", 8, cpu=0), *queue("pool", 8, cpu=1))
    cluster.job("borrower", "pool", ["n0"])
    cluster.job("claim", "owner", 1)
    found = verdict(cluster.take(), "claim")
    assert found.outcome == "blocked"
    assert found.reasons == ("it needs 1 cpu in flavor gpu, where 0 are free and its queue owns 0",)


def test_a_cohort_cycle_blocks_and_does_not_loop():
    cluster = Cluster(cohort("a", parentName="b"), cohort("b", parentName="a"), *queue("owner", 8, cohort="a"))
    cluster.job("claim", "owner", 1)
    assert "cycle" in verdict(cluster.take(), "claim").reasons[0]


@pytest.mark.parametrize(
    ("pod", "chosen"),
    [
        ({}, "h100"),
        ({"nodeSelector": {"model": "h100", "zone": "a"}}, "h100"),
        ({"tolerations": [{"operator": "Exists"}]}, "spot"),
    ],
)
def test_flavors_must_suit_the_pods(pod, chosen):
    both = group({"cpu": 9, GPU: 8}, "spot")
    both["flavors"] += group({"cpu": 9, GPU: 8}, "h100")["flavors"]
    cluster = Cluster(
        flavor("spot", nodeLabels={"model": "a100"}, nodeTaints=[{"key": "spot", "effect": "NoSchedule"}]),
        flavor("h100", nodeLabels={"model": "h100"}),
        *queue("owner", 0, resourceGroups=[both]),
    )
    cluster.job("claim", "owner", 1, pod=pod)
    assert verdict(cluster.take(), "claim").flavors == ({"cpu": chosen, GPU: chosen},)


def affinity(*terms):
    return {
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}
    }


def term(key, operator, *values, part="matchExpressions"):
    return {part: [{"key": key, "operator": operator, "values": values}]}


def container(cpu, **extra):
    return {"name": "c", "resources": {"requests": {"cpu": cpu}}, **extra}


TOLERATED = {"tolerations": [{"key": "dedicated", "value": "ml"}]}
FITS = {
    "an untolerated taint": ({"tolerations": [{"key": "dedicated", "value": "web"}]}, 0),
    "a toleration for another effect": ({"tolerations": [{"operator": "Exists", "effect": "NoExecute"}]}, 0),
    "GPUs decide": ({}, 4),
    "CPU decides": ({"cpu": 3}, 2),
    "a resource that the node lacks": ({"extra": {"rdma/ib": 1}}, 0),
    "the largest init container": ({"initContainers": [container(5), container(2)]}, 1),
    "a sidecar adds": ({"initContainers": [container(2, restartPolicy="Always")]}, 2),
    "overhead adds": ({"overhead": {"cpu": 2}}, 2),
    "pod-level requests win": ({"resources": {"requests": {"cpu": 8}}}, 1),
    "a host port": ({"containers": [container(1, ports=[{"containerPort": 80, "hostPort": 80}])]}, 1),
    "a selector that holds": ({"nodeSelector": {"zone": "a"}}, 4),
    "a selector that does not": ({"nodeSelector": {"zone": "b"}}, 0),
    "any term will do": (affinity(term("zone", "In", "b"), term("rack", "Gt", "6")), 4),
    "NotIn of an absent label": (affinity(term("model", "NotIn", "a100")), 4),
    "Lt": (affinity(term("rack", "Lt", "7")), 0),
    "DoesNotExist": (affinity(term("zone", "DoesNotExist")), 0),
    "an empty term": (affinity({}), 0),
    "by name": (affinity(term("metadata.name", "In", "other", part="matchFields")), 0),
}


def decoded(**spec):
    return decode.pod(raw({"metadata": {"name": "p"}, "spec": pod_spec(2, **spec)}))


@pytest.mark.parametrize(("spec", "count"), FITS.values(), ids=FITS)
def test_how_many_pods_fit(spec, count):
    size, taints = {GPU: 8, "cpu": 8000, "pods": 110}, (Taint("dedicated", "ml"), Taint("soft", "", "PreferNoSchedule"))
    room = fit.Room([Node("n", "n", {"zone": "a", "rack": "7"}, size, size, taints)], Index())
    pod = decoded(**TOLERATED | spec)
    assert 100 - room.seat("job", fit.Shape(100, pod.requests, pod.placement)) == count


def test_more_allocated_than_allocatable_is_no_debt_on_other_nodes():
    cluster = Cluster(nodes=2)
    cluster.node("n0", allocatable={GPU: 2, "cpu": 64_000, "pods": 110})
    cluster.job("old", "q", ["n0"], gpus=6)
    room = fit.Room(cluster.nodes.values(), cluster.take().index)
    assert room.seat("new", fit.Shape(1, {GPU: 8}, decoded().placement)) == 0


def test_a_rule_that_cannot_be_judged_says_so():
    assert decoded(resourceClaims=[{"name": "imex"}]).placement.unknown
    assert not decoded().placement.unknown
