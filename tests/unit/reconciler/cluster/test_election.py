import asyncio
import itertools
import time

from backstop_core.kube import ApiError
from backstop_reconciler.cluster.election import LEASE, Elector
from tests.support.stub_kube import StubKube, in_background, until

FOR_GOOD = 3600


class Replica:
    def __init__(self, kube, name, duration=FOR_GOOD):
        self.duration, self.working = duration, False
        self.elector = Elector(kube, name, lambda: self.duration)

    async def _work(self):
        self.working = True
        try:
            await asyncio.Future()
        finally:
            self.working = False

    def run(self):
        return self.elector.run(self._work)


def held_by(name, seconds):
    metadata = {"name": LEASE.rpartition("/")[2], "namespace": "gpu-backstop"}
    spec = {"holderIdentity": name, "leaseDurationSeconds": seconds}
    return {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata, "spec": spec}


async def test_one_leads_and_hands_over_when_it_stops():
    kube, asked = StubKube(), []
    first, second = Replica(kube, "first"), Replica(kube, "second")
    second.elector = Elector(kube, "second", lambda: asked.append(1) or 0.3)
    leading = asyncio.create_task(first.run())
    await until("the first to lead", lambda: first.working)
    async with in_background(second.run()):
        await until("the second to try a few times", lambda: len(asked) > 6)
        assert (second.working, kube.find(LEASE)["spec"]["holderIdentity"]) == (False, "first")
        leading.cancel()
        await until("the second to lead", lambda: second.working)
        assert (first.working, kube.find(LEASE)["spec"]["leaseTransitions"]) == (False, 2)


async def test_a_lease_that_is_not_renewed_is_taken_over():
    kube = StubKube(held_by("dead", 1))
    replica = Replica(kube, "new", 0.3)
    async with in_background(replica.run()):
        await until("it to lead", lambda: replica.working)
        assert kube.find(LEASE)["spec"]["holderIdentity"] == "new"


async def test_a_restarted_replica_takes_back_its_own_lease_without_waiting():
    replica = Replica(StubKube(held_by("same", FOR_GOOD)), "same")
    async with in_background(replica.run()):
        await until("it to lead", lambda: replica.working)
        assert replica.elector.leads


async def test_a_leader_that_cannot_renew_stops_working():
    async def refuse(method, path):
        raise ApiError(0, "no answer")

    kube = StubKube()
    replica = Replica(kube, "only", 0.3)
    async with in_background(replica.run()):
        await until("it to lead", lambda: replica.working)
        kube.before_write = refuse
        await until("it to stop", lambda: not replica.working)
        assert not replica.elector.leads


async def test_it_waits_as_long_as_a_busy_server_asks():
    async def busy(method, path):
        tries.append(time.monotonic())
        raise ApiError(429, "busy", 0.1)

    kube, tries = StubKube(), []
    kube.before_write = busy
    async with in_background(Replica(kube, "only", 0.07).run()):
        await until("three tries", lambda: len(tries) >= 3)
    assert min(later - earlier for earlier, later in itertools.pairwise(tries)) >= 0.1
