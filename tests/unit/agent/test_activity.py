"""Generated jobs, from their GPUs' readings to the planner's verdict. The oracle is the job's own script."""

import random

import pytest

from backstop_agent.nvidia import activity
from backstop_agent.pods import holders
from backstop_agent.readings import Allocation, GpuReading, Load
from backstop_core.faults import VERSION, Gpu, HealthRecord
from backstop_core.settings import Settings
from backstop_sandbox.objects import queue
from tests.support.planner.build import GPU, Cluster

POLL, MINUTE = 5, 60
SETTINGS = Settings()
MODELS = [(700, 125, 70), (400, 85, 55), (1200, 240, 150)]
"""The limit of a model's power, and its watts when it spins and when it idles."""


class Job:
    """Two pods of one GPU each. A phase gives each rank's kernels, memory, watts and traffic for one poll."""

    def __init__(self, seed):
        self.random = rng = random.Random(seed)
        self.limit, self.spin, self.idle = rng.choice(MODELS)
        self.has_pcie, self.has_nvlink, self.shared = rng.random() < 0.5, rng.random() < 0.7, False
        self.cluster = Cluster(*queue("own", 16), nodes=2)
        self.cluster.job("gang", "own", ["n0", "n1"], gpus=1, age=1)
        self.moved, self.watches, self.told, self.writes = [[0, 0, 0], [0, 0, 0]], [{}, {}], [{}, {}], 0
        self.stalled_at = None

    def trains(self, rank):
        return self.random.randint(85, 100), self.random.randint(20, 60), self.limit * 0.85, (1e9, 1e9, 1e9)

    def waits(self, rank):
        return 100, 0, self.spin + self.random.uniform(-5, 5), (0, 2e7, 300)

    def sleeps(self, rank):
        return 0, 0, self.idle, (0, 1e5, 300)

    def loads_weights(self, rank):
        return self.random.randint(0, 60), self.random.randint(0, 4), self.spin, (0, 4e8, 0)

    def at_a_barrier(self, rank):
        return self.waits(rank) if rank else self.sleeps(rank)

    def saves(self, rank):
        return self.waits(rank) if rank else (0, 0, self.idle, (0, 1e5, 2e9))

    def evaluates(self, rank):
        return (
            self.waits(rank) if rank else (self.random.randint(5, 70), self.random.randint(0, 9), self.spin, (0, 0, 0))
        )

    def starves(self, rank):
        """A step now and then, which falls between two polls and shows only in the counters."""
        *load, traffic = self.at_a_barrier(rank)
        return *load, (3e5, 3e5, 3e7) if self.cluster.now % 120 < POLL else traffic

    def small_model(self, rank):
        return self.random.randint(96, 100), self.random.choice((1, 1, 1, 2, 3)), self.spin, (0, 0, 0)

    def serves(self, rank):
        return self.trains(rank) if self.random.random() < 0.002 else self.sleeps(rank)

    def play(self, phase, seconds):
        for poll in range(int(seconds // POLL)):
            self.cluster.now += POLL
            changed = [self._poll(rank, *phase(rank)) for rank in (0, 1)]
            if (any(changed) or poll % 12 == 0) and self.cluster.plan().stalls:
                self.stalled_at = self.stalled_at or self.cluster.now

    def _poll(self, rank, kernels, memory, watts, traffic):
        now, gpus = self.cluster.now, (Gpu("0000:1a:00", "GPU-a"),)
        self.moved[rank] = [had + int(more * POLL) for had, more in zip(self.moved[rank], traffic, strict=True)]
        nvlink, pcie, rdma = self.moved[rank]
        load = Load(
            kernels,
            memory,
            watts,
            self.limit,
            nvlink if self.has_nvlink else None,
            (pcie % 2**32, 0) if self.has_pcie else None,
        )
        pods = [f"default/gang-{rank}", *["other/pod"] * self.shared]
        held = Allocation({pod: frozenset({(GPU, f"GPU-a::{at}")}) for at, pod in enumerate(pods)}, None)
        alone = holders.sole(holders.remember(holders.History(), held, now, SETTINGS), gpus, SETTINGS)
        samples = activity.samples_of((GpuReading(gpus[0].device, load=load),), now, rdma)
        self.watches[rank] = activity.watched(self.watches[rank], samples, alone, self.told[rank])
        told = activity.to_tell(self.watches[rank], self.told[rank], SETTINGS.recovery.stalled_after)
        is_new, self.told[rank] = told != self.told[rank], told
        if is_new:
            self.writes += 1
            self.cluster.node(f"n{rank}", record=HealthRecord(VERSION, activity=told))
        return is_new

    def live_well(self):
        rng = self.random
        self.play(self.loads_weights, rng.uniform(0, 3 * MINUTE))
        # Rank 0 downloads or compiles, for however long, before the first step.
        self.play(self.at_a_barrier, rng.uniform(0, 25 * MINUTE))
        longest = {self.saves: 20, self.evaluates: 20, self.starves: 20, self.small_model: 20, self.serves: 25}
        # A later barrier in which nothing at all moves cannot be told from a hang, once it outlasts `stalledAfter`.
        longest |= {self.sleeps: 20, self.at_a_barrier: 9}
        for phase in rng.sample(list(longest), 3):
            self.play(self.trains, rng.uniform(1.5 * MINUTE, 3 * MINUTE))
            self.play(phase, rng.uniform(0.5, 1) * longest[phase] * MINUTE)
        self.play(self.trains, MINUTE)


@pytest.mark.parametrize("seed", range(40))
def test_no_healthy_job_is_called_stalled_and_a_hung_one_is(seed):
    job = Job(seed)
    job.live_well()
    assert job.stalled_at is None
    assert job.writes <= 2 * 14, "a node is written only for a change that has lasted"

    hung_at, hang = job.cluster.now, job.random.choice((job.waits, job.at_a_barrier))
    job.play(hang, 12 * MINUTE)
    assert 10 * MINUTE <= job.stalled_at - hung_at <= 11 * MINUTE + 2 * POLL
    [stall] = job.cluster.plan().stalls
    assert (stall.odd and stall.odd.name) == ("gang-0" if hang == job.at_a_barrier else None)


def test_a_shared_gpu_stalls_no_gang():
    job = Job(0)
    job.shared = True
    job.play(job.trains, 5 * MINUTE)
    job.play(job.waits, 20 * MINUTE)
    assert (job.stalled_at, job.writes) == (None, 0)


def test_a_new_agent_knows_that_the_gang_has_worked_but_times_its_rest_anew():
    job = Job(0)
    job.play(job.trains, 5 * MINUTE)
    job.play(job.waits, 8 * MINUTE)
    job.watches, restarted_at = [{}, {}], job.cluster.now
    job.play(job.waits, 12 * MINUTE)
    assert job.stalled_at - restarted_at >= 10 * MINUTE


@pytest.mark.parametrize("reading", [{"load": None}, {"load": Load(100, 0)}, {"mig_enabled": True}, {"error": 15}])
def test_a_gpu_that_cannot_be_measured_gives_no_sample(reading):
    measured = {"device": "0000:1a:00", "load": Load(100, 0, 90)}
    assert [len(activity.samples_of((GpuReading(**measured | more),), 0, None)) for more in ({}, reading)] == [1, 0]
