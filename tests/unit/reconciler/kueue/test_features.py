"""Features of Kueue that change what a Workload or a quota means."""

import dataclasses

import pytest

from backstop_sandbox.objects import cohort, group, kueue_object, queue
from tests.support.planner.build import GPU, Cluster
from tests.support.planner.scenes import CPU_BORROWER, QUEUES, failed, mendable

BY_USAGE = {"admissionScope": {"admissionMode": "UsageBasedAdmissionFairSharing"}}


@pytest.mark.parametrize("growing", [False, True])
@pytest.mark.parametrize("kept", [True, False], ids=["the first slice is finished", "it is deleted"])
def test_an_elastic_jobs_pods_lead_to_the_slice_that_has_quota(kept, growing):
    cluster = failed()
    first = cluster.workloads["gang"]

    def successor(name, **changes):
        cluster.workloads[name] = dataclasses.replace(
            first, ref=dataclasses.replace(first.ref, name=name, uid=name), **changes
        )

    successor("second")
    cluster.edit("gang", finished="succeeded", queue="", usage={})
    if growing:
        successor("third", queue="", usage={}, admitted=False)
    if not kept:
        del cluster.workloads["gang"]
    cluster.step()
    assert cluster.stopped == ["second"]


class TestMultiKueue:
    @pytest.mark.parametrize("queues", [QUEUES, CPU_BORROWER])
    def test_it_is_handed_back_by_one_eviction_and_no_one_is_parked(self, queues):
        cluster = failed(*queues)
        cluster.edit("gang", from_multikueue=True)
        cluster.step()
        assert (cluster.stopped, cluster.inactive, cluster.earmarks) == (["gang"], [], [])
        assert "manager is expected to dispatch it anew" in cluster.told("gang")["HandedBack"]
        cluster.evict("gang")
        cluster.step(1)
        assert cluster.inactive == []

    def test_its_pod_is_replaced_where_that_is_safe(self):
        cluster = mendable()
        cluster.edit("gang", from_multikueue=True)
        cluster.step()
        assert (cluster.terminating, cluster.stopped) == (["gang-0"], ["young"])

    def test_it_is_never_parked(self):
        cluster = failed(*CPU_BORROWER)
        cluster.edit("young", from_multikueue=True)
        cluster.step()
        assert cluster.stopped == ["gang", "old"]


@pytest.mark.parametrize(("cpu", "stopped"), [(256, ["gang"]), (0, ["gang", "young"])])
def test_quota_under_a_transformed_name_is_held_at_its_rate(cpu, stopped):
    own, lend = ([group({"cpu": cpus, "example.com/credits": n})] for cpus, n in ((cpu, 320), (256, 0)))
    cluster = Cluster(*queue("own", 0, resourceGroups=own), *queue("lend", 0, resourceGroups=lend))
    for name, nodes, age in (("gang", ["n0", "n1"], 99), ("old", ["n2"], 90), ("young", ["n3"], 50)):
        cluster.job(name, "own" if name == "gang" else "lend", len(nodes))
        [pod_set] = cluster.workloads[name].pod_sets
        cluster.edit(name, pod_sets=(dataclasses.replace(pod_set, charge={"cpu": 1000, "example.com/credits": 80}),))
        cluster.admit(name, nodes, at=cluster.now - age)
    cluster.fail("n0", "gang-0")
    plan = cluster.step()
    assert (cluster.held, cluster.stopped) == ({"own": 80}, stopped)
    assert [victim.uid for victim in plan.routes["gang"].forecast.victims] == ["young"]


@pytest.mark.parametrize(("effective", "held"), [(32, 8), (24, 0)], ids=["before it falls", "after"])
@pytest.mark.parametrize("kind", ["ClusterQueue", "Cohort"])
def test_effective_quotas_replace_the_spec_so_that_a_loss_counts_once(kind, effective, held):
    status = {"status": {"effectiveQuotas": {"resourceGroups": [group({"cpu": 256, GPU: effective})]}}}
    owner, local = queue("own", 0, 0, cohort="team")
    team = cohort("team", 0, parentName="all")
    items = (owner | status, team) if kind == "ClusterQueue" else (owner, team | status)
    cluster = failed(*items, local, *queue("lend", 0))
    plan = cluster.step()
    assert sum(cluster.held.values()) == held
    assert [victim.uid for victim in plan.routes["gang"].forecast.victims] == ["young"]


class TestAdmissionFairSharing:
    @pytest.mark.parametrize(("local_queue", "stopped"), [("lend", ["gang"]), ("other", ["gang", "young"])])
    def test_victims_that_cannot_be_foreseen_are_parked_instead(self, local_queue, stopped):
        cluster = failed(*queue("own", 32), *queue("lend", 0, **BY_USAGE))
        cluster.edit("old", local_queue=local_queue)
        cluster.step()
        assert cluster.stopped == stopped

    @pytest.mark.parametrize(
        ("cpu", "when_unsure", "stopped"),
        [(256, "wait", ["gang"]), (0, "wait", ["gang"]), (0, "requeue", ["gang", "young"])],
    )
    def test_no_one_is_parked_while_another_local_queue_may_go_first(self, cpu, when_unsure, stopped):
        other = kueue_object("LocalQueue", "other", {"clusterQueue": "own"}, "default")
        queues = *queue("own", 32, cpu, **BY_USAGE), other, *queue("lend", 0)
        cluster = failed(*queues, recovery={"whenUnsure": when_unsure})
        cluster.job("rival", "other", 3, age=1)
        cluster.step()
        assert cluster.stopped == stopped
        assert "young" in stopped or "default/rival may go first" in cluster.told("gang")["Requeued"]
