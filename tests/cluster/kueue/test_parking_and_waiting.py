"""Where Kueue's own reclaim falls short, and where nothing may be evicted at all."""

import pytest

from backstop_sandbox import manifests
from backstop_sandbox.manifests import KUEUE
from backstop_sandbox.objects import cohort, flavor, group, job, queue
from backstop_sandbox.observer import condition
from tests.support.sandbox.jobs import on, prioritised

GPU = "nvidia.com/gpu"
GRACE = 1
BORROWING = queue("besteffort", 0, reclaim="Never")
TWO_QUEUES = [*queue("standard", 32), *BORROWING]


def slow(name, queue_name, pods=1, gpus=8, node=None, **pod):
    """A job whose pods take a grace period to stop."""
    return job(name, queue_name, pods, gpus, pod=on(node, grace=GRACE, **pod) if node else {"grace": GRACE, **pod})


class Scenario:
    """Each scenario runs twice: alone, and with borrowers waiting for any quota that comes free."""

    def __init__(self, world, backlog):
        self.world, self.backlog = world, backlog

    async def line_up(self, queue_name="besteffort", sizes=(2, 4, 8), strict=False, **pod):
        names = [f"waiting-{index}" for index in range(len(sizes))] if self.backlog else []
        if names:
            # Should one of them win the race for freed quota, it must be Kueue's first victim.
            await self.world.next_second()
        await self.world.apply(*(slow(n, queue_name, gpus=size, **pod) for n, size in zip(names, sizes, strict=False)))
        # Kueue judges only the head of a StrictFIFO queue, and which that is can be a tie.
        if strict and names:
            await self.world.until("a verdict", lambda: any(map(self.world.refused, names)))
        else:
            await self.world.waits(*names)

    def evicted(self, reason=None):
        """Of the jobs that ran before the failure."""
        return [name for name in self.world.evicted(reason) if not name.startswith("waiting")]

    def evicted_once(self):
        return [name for name in self.world.evicted_once() if not name.startswith("waiting")]

    async def standard(self, *items, gang="standard", strict=False, **start):
        """A gang of 2 x 8, and two borrowers of 8."""
        await self.world.start(*items, **start)
        await self.world.run(slow("gang", gang, pods=2))
        await self.world.run(slow("b1", "besteffort"), slow("b2", "besteffort"))
        await self.line_up(strict=strict)

    async def kueue_reclaims(self, held):
        await self.world.fail_under("gang")
        await self.world.runs("gang", 2)
        await self.world.until(f"holds of {held}", lambda: self.world.seen.held() == held)
        assert len(self.evicted("Preempted")) == 1
        assert self.evicted("NodeFailures") == ["gang"]
        await self.world.finish()


@pytest.fixture(params=[pytest.param(False, marks=pytest.mark.long), True], ids=["alone", "backlog"])
def scene(world, request):
    return Scenario(world, request.param)


async def scatter(world):
    """Eight borrowers of 2 GPUs, whose four cheapest to Kueue lie two on each node."""
    await world.run(slow("gang", "standard", pods=2))
    free = sorted(world.box.machines.keys() - set(world.seen.nodes_of("gang")))
    priorities = {free[0]: (1, 1, 2, 2), free[1]: (1, 1, 3, 3)}
    await world.run(
        *(
            prioritised(slow(f"b-{node}-{index}", "besteffort", gpus=2, node=node), priority)
            for node in free
            for index, priority in enumerate(priorities[node])
        )
    )
    return [f"b-{free[0]}-{index}" for index in range(4)]


async def test_scattered_borrowers_lose_only_one_node(scene, world):
    await world.start(*TWO_QUEUES)
    cheapest = await scatter(world)
    await scene.line_up()
    await world.fail_under("gang")
    await world.runs("gang", 2)
    assert scene.evicted() == [*cheapest, "gang"]
    assert scene.evicted("Preempted") == []
    assert "borrowed quota that the guaranteed job default/job-gang" in await world.told(cheapest[0], "Parked")
    await world.until("the borrowers to be given back", lambda: not world.inactive())
    await world.finish()


async def test_owner_borrows_cpu(scene, world):
    await world.start(*queue("standard", 32, cpu=0), *queue("pool", 0, cpu=32), *queue("besteffort", 0, cpu=0))
    await world.run(slow("gang", "standard", pods=2, cpu=8))
    await world.run(*(prioritised(slow(f"b{i}", "besteffort", cpu=8), i) for i in (1, 2)))
    await scene.line_up(cpu=4)
    await world.fail_under("gang")
    await world.runs("gang", 2)
    assert scene.evicted() == ["b1", "gang"]
    assert "Kueue would not reclaim" in await world.told("gang", "Requeued")
    await world.finish()


@pytest.mark.long
async def test_vcuda_reclaim(scene, world):
    """The public report's quotas: the owner is over its CPU and memory, so Kueue reclaims no vcuda for it."""
    core, ratio, memory = (f"example.com/vcuda-{part}" for part in ("core", "ratio", "memory"))

    def asks(cpu, ram, *vcuda):
        return {"gpus": 0, "cpu": cpu, "extra": {"memory": ram, **dict(zip((core, ratio, memory), vcuda, strict=True))}}

    def quota(nominal, borrowing):
        return {"nominalQuota": nominal, "borrowingLimit": borrowing}

    owner = [
        group({"cpu": quota(660, 40), "memory": quota("3450Gi", "250Gi")}, "host"),
        group({core: quota(560, 0), ratio: quota(3500, 0), memory: quota(6265, 0)}),
    ]
    sibling = [group({"cpu": 200, "memory": "1000Gi"}, "host"), group({core: 100, ratio: 0, memory: 0})]
    await world.start(
        flavor("host"),
        *queue("standard", 0, resourceGroups=owner),
        *queue("besteffort", 0, resourceGroups=sibling),
        nodes=3,
        settings={"accelerators": ["example.com/vcuda-*"]},
    )
    world.tampered |= world.box.machines.keys()
    shares = {"gpu-0": (560, 2800, 5007), "gpu-1": (94, 600, 1079), "gpu-2": (6, 100, 179)}
    for name, machine in world.box.machines.items():
        machine.kubelet.extra_resources = {"cpu": "700", "memory": "4000Gi"}
        machine.kubelet.extra_resources |= {ratio: str(shares[name][1]), memory: str(shares[name][2])}
        machine.kubelet.devices[core] = [f"{machine.hardware.uuids[0]}::{n}" for n in range(shares[name][0])]
        await machine.kubelet.publish()
    await world.run(slow("rest", "standard", **asks("668900m", "3612500Mi", 33, 2800, 5007)))
    await world.run(slow("b1", "besteffort", node="gpu-1", **asks(4, "8Gi", 6, 600, 1079)))
    await world.run(slow("gang", "standard", **asks(8, "16Gi", 1, 100, 179)))
    waiting = asks(1, "1Gi", 1, 100, 179)
    await scene.line_up(sizes=(waiting.pop("gpus"),) * 2, **waiting)
    assert world.seen.nodes_of("gang") == ["gpu-2"]

    await world.box.fail("gpu-2", 0, 79)
    await world.until("the gang to move", lambda: world.seen.nodes_of("gang") == ["gpu-1"], 40)
    assert scene.evicted() == ["b1", "gang"]
    await world.finish()


async def test_no_node_can_fit_so_no_one_is_evicted(scene, world):
    await world.start(*TWO_QUEUES)
    await world.run(*(slow(f"neighbour-{i}", "standard", gpus=2, node=f"gpu-{i}") for i in (1, 2, 3)))
    await world.run(*(slow(f"b{i}", "besteffort", gpus=6, node=f"gpu-{i}") for i in (1, 2, 3)))
    await world.run(slow("gang", "standard"))
    await scene.line_up()
    await world.fail_under("gang")
    assert "stays inactive, so that no one is preempted in vain" in await world.told("gang", "WaitingForCapacity")
    await world.until("the eviction", world.evicted)
    assert world.inactive() == ["gang"]
    assert world.evicted() == ["gang"]
    await world.finish()
    await world.runs("gang", 1)
    assert scene.evicted() == ["gang"]


async def test_reclaim_never_evicts_no_one(scene, world):
    await scene.standard(*queue("standard", 32, reclaim="Never"), *BORROWING)
    await world.fail_under("gang")
    assert "waits in the queue" in await world.told("gang", "WaitingForCapacity")
    await world.waits("gang")
    await world.finish()
    assert world.evicted() == ["gang"]


@pytest.mark.long
async def test_two_full_guaranteed_queues(scene, world):
    await world.start(*queue("standard", 16), *queue("other", 16), *BORROWING)
    await world.run(slow("gang", "standard", pods=2), slow("healthy", "other", pods=2))
    await scene.line_up()
    await world.fail_under("gang")
    await world.told("gang", "WaitingForCapacity")
    await world.waits("gang")
    assert world.seen.held() == {"standard": 8}
    await world.finish()
    await world.runs("gang", 2)
    assert scene.evicted() == ["gang"]


@pytest.mark.long
async def test_lending_limit_keeps_reserved_quota_out_of_the_hold(scene, world):
    await world.start(*queue("standard", 24), *queue("reserved", {"nominalQuota": 8, "lendingLimit": 0}), *BORROWING)
    await world.run(slow("gang", "standard", pods=2), slow("b1", "besteffort"))
    await scene.line_up()
    await world.fail_under("gang")
    await world.runs("gang", 2)
    assert world.seen.held() == {"standard": 8}
    await world.run(slow("owner", "reserved"))
    assert scene.evicted() == ["b1", "gang"]
    await world.finish()


async def test_quota_on_a_cohort(scene, world):
    await scene.standard(cohort("team", 32, 256, parentName="all"), *queue("standard", 0, 0, cohort="team"), *BORROWING)
    await world.fail_under("gang")
    await world.runs("gang", 2)
    [(ours, amount)] = world.seen.held().items()
    assert amount == 8
    assert (await world.kube.get(manifests.path(KUEUE, "ClusterQueue", name=ours)))["spec"]["cohortName"] == "team"
    assert len(scene.evicted("Preempted")) == 1
    assert scene.evicted("NodeFailures") == ["gang"]
    await world.finish()


@pytest.mark.long
async def test_oversubscribed_quota(scene, world):
    await world.start(*queue("standard", 40), *BORROWING)
    await world.run(slow("gang", "standard", pods=2))
    await world.run(*(prioritised(slow(f"b{i}", "besteffort"), i) for i in (1, 2)))
    if scene.backlog:
        # The quota that no hardware backs admits this one, and its pod is first in line for any node.
        await world.apply(slow("waiting-admitted", "besteffort"))
        await world.until("its pod", lambda: world.seen.pods("waiting-admitted", "Pending"))
    await scene.line_up()
    await world.fail_under("gang")
    await world.runs("gang", 2)
    await world.until("the excess to be given back", lambda: world.seen.held() == {"standard": 8})
    assert scene.evicted() in (["b1", "gang"], ["b2", "gang"])
    await world.finish()


async def test_two_cohorts_on_one_flavor(scene, world):
    elsewhere = [*queue("far-owner", 8, cohort="far"), *queue("far-borrowing", 0, cohort="far")]
    await world.start(*queue("standard", 24), *BORROWING, *elsewhere)
    await world.run(slow("gang", "standard", pods=2))
    await world.run(slow("b1", "besteffort"), slow("far", "far-borrowing"))
    await scene.line_up()
    await scene.kueue_reclaims({"standard": 8})
    assert "far" not in world.evicted()


@pytest.mark.long
async def test_healthy_neighbours_on_the_fenced_node_keep_running(scene, world):
    await world.start(*queue("standard", 16), *BORROWING, nodes=2)
    await world.run(slow("b1", "besteffort", node="gpu-1"))
    await world.run(slow("gang", "standard", gpus=4), slow("neighbour", "standard", gpus=4))
    await scene.line_up(sizes=(8, 8))
    await world.fail_under("gang")
    await world.runs("gang", 1)
    assert world.seen.nodes_of("neighbour") == ["gpu-0"]
    assert world.seen.held() == {"standard": 4}
    assert scene.evicted() == ["b1", "gang"]

    await world.delete("neighbour")
    await world.until("its GPUs to count as lost", lambda: world.seen.held() == {"standard": 8})
    await world.finish()


async def test_two_failures_at_once(scene, world):
    await world.start(*TWO_QUEUES)
    await world.run(slow("one", "standard"), slow("two", "standard"))
    await world.run(slow("b1", "besteffort"), slow("b2", "besteffort"))
    await scene.line_up()
    await world.fail_under("one")
    await world.fail_under("two")
    await world.runs("one", 1)
    await world.runs("two", 1)
    # Kueue admits one job of a queue in each cycle, so a victim can get back in first. It is preempted or parked again.
    assert scene.evicted_once() == ["b1", "b2", "one", "two"]
    assert world.seen.held() == {"standard": 16}
    await world.finish()


@pytest.mark.long
async def test_a_second_failure_during_recovery(scene, world):
    await world.start(*TWO_QUEUES)
    # A new pod may be bound just as the second GPU fails. Only the kubelet's refusal may spend this retry.
    await world.run(job("gang", "standard", pods=2, pod={"grace": GRACE}, backoffLimit=1))
    await world.run(slow("b1", "besteffort"), slow("b2", "besteffort"))
    await scene.line_up()
    second = world.seen.nodes_of("gang")[1]
    await world.fail_under("gang")
    await world.until("Kueue's first preemption", lambda: world.evicted("Preempted"))
    await world.box.fail(second, 0, 79)
    await world.until("both fences", lambda: len(world.seen.fenced()) == 2)
    await world.until("the gang to leave both", lambda: not world.seen.fenced() & set(world.seen.nodes_of("gang")), 40)
    await world.runs("gang", 2)
    assert [name for name in scene.evicted_once() if name != "gang"] == ["b1", "b2"]
    # Twice if it was admitted again before the second failure reached the reconciler.
    assert scene.evicted().count("gang") in (1, 2)
    assert world.seen.held() == {"standard": 16}
    await world.finish()


async def test_a_hold_that_gets_evicted_is_made_again(scene, world):
    await scene.standard(*TWO_QUEUES)
    await world.fail_under("gang")
    await world.until("the hold", world.seen.held)
    [first] = world.seen.holds()
    await world.kube.patch(manifests.path_of(first), {"spec": {"active": False}})
    await world.until("it to be deleted", lambda: first["metadata"]["uid"] not in world.seen.workloads.items)
    await world.until("another", lambda: world.seen.held() == {"standard": 8})
    await world.runs("gang", 2)
    assert [name for name in scene.evicted_once() if name not in (first["metadata"]["name"], "gang")] in (
        ["b1"],
        ["b2"],
    )
    # Twice if Kueue admitted it again in the moment without a hold.
    assert scene.evicted().count("gang") in (1, 2)
    await world.finish()


@pytest.mark.parametrize("policy", ["Hold", "HoldAndDrain"])
@pytest.mark.long
async def test_a_stopped_lender(scene, world, policy):
    await scene.standard(*queue("standard", 16), *queue("lender", 16, stopPolicy=policy), *BORROWING)
    await world.fail_under("gang")
    await world.runs("gang", 2)
    assert sum(world.seen.held().values()) == 8
    assert ("lender" in world.seen.held()) == (policy == "Hold")
    assert scene.evicted() in (["b1", "gang"], ["b2", "gang"])
    await world.finish()


@pytest.mark.long
async def test_a_job_in_a_stopped_queue_waits_and_evicts_no_one(scene, world):
    await scene.standard(*TWO_QUEUES)
    await world.apply(*queue("standard", 32, stopPolicy="Hold"))
    path = manifests.path(KUEUE, "ClusterQueue", name="standard")

    async def stopped():
        return not condition(await world.kube.get(path), "Active")

    await world.until("the queue to stop", stopped)
    await world.fail_under("gang")
    assert "stopPolicy Hold" in await world.told("gang", "WaitingForCapacity")
    await world.until("its quota to go", lambda: "admission" not in world.seen.workload("gang")["status"])
    assert (world.evicted(), world.inactive()) == (["gang"], ["gang"])
    await world.apply(*queue("standard", 32))
    await world.runs("gang", 2)
    await world.finish()


async def test_strict_fifo(scene, world):
    strict = {"queueingStrategy": "StrictFIFO"}
    await scene.standard(*queue("standard", 32, **strict), *queue("besteffort", 0, **strict), strict=True)
    await scene.kueue_reclaims({"standard": 8})


@pytest.mark.long
async def test_strict_fifo_backlog_does_not_get_parked_quota(scene, world):
    strict = {"queueingStrategy": "StrictFIFO"}
    await world.start(*queue("standard", 32, cpu=0, **strict), *queue("besteffort", 0, **strict))
    await world.run(slow("gang", "standard", pods=2))
    await world.run(*(prioritised(slow(f"b{i}", "besteffort"), i) for i in (1, 2)))
    await scene.line_up(sizes=(8,))
    await world.fail_under("gang")
    await world.runs("gang", 2)
    assert scene.evicted() == ["b1", "gang"]
    await world.finish()


@pytest.mark.long
async def test_fair_sharing(scene, world):
    fair = {"fairSharing": {"preemptionStrategies": ["LessThanOrEqualToFinalShare", "LessThanInitialShare"]}}
    await scene.standard(*TWO_QUEUES, kueue=fair)
    await scene.kueue_reclaims({"standard": 8})


@pytest.mark.long
async def test_wait_for_pods_ready_with_block_admission(scene, world):
    await scene.standard(*TWO_QUEUES, kueue={"waitForPodsReady": {"timeout": "5m", "blockAdmission": True}})
    await scene.kueue_reclaims({"standard": 8})
