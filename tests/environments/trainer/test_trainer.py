"""The example trainer under real torchrun, on real Kueue with no GPU free."""

import itertools

import pytest

from backstop_sandbox import tools
from backstop_sandbox.objects import job
from backstop_sandbox.observer import job_name
from tests.support.sandbox.jobs import IGNORE_DISRUPTION, QUEUES, prioritised, restarting
from tests.support.sandbox.lending import Lender, new_world
from tests.support.sandbox.trainer import Trainer

NAMES = (f"trainer{letter}" for letter in "abcdefgh")


@pytest.fixture(scope="module")
async def _lender(installed, tmp_path_factory):
    programs = await tools.pytorch()
    async with Lender(lambda: new_world(installed, tmp_path_factory.mktemp("trainer"), programs=programs)) as lender:
        yield lender


@pytest.fixture
async def world(world):
    await world.start(*QUEUES)
    return world


async def fill(world, trainer, backlog=False):
    await world.run(trainer.job)
    count = 4 - trainer.job["spec"]["parallelism"]
    await world.run(*(prioritised(job(f"b{i}", "besteffort", pod={"grace": 5}), i) for i in range(1, count + 1)))
    if backlog:
        await world.apply(*(job(f"w{gpus}", "besteffort", gpus=gpus) for gpus in (8, 4, 1)))
        await world.waits("w8", "w4", "w1")
    await trainer.reaches(7)


def last_pod_node(world, trainer):
    """The first pod hosts the store at which the ranks meet."""
    return max(world.seen.pods(trainer.name), key=lambda pod: pod["metadata"]["name"])["spec"]["nodeName"]


@pytest.mark.parametrize(
    ("nodes", "save_seconds", "backlog"),
    [(2, 0, False), (2, 0, True), (1, 10, True)],
    ids=["a gang", "a gang and a backlog", "one node and a save of 10 s"],
)
async def test_maintenance_loses_no_step_and_spends_no_retry(world, nodes, save_seconds, backlog):
    trainer = Trainer(
        world, next(NAMES), "standard", f"--save-seconds={save_seconds}", "--save-every=9999", nodes=nodes
    )
    await fill(world, trainer, backlog)
    node, old = last_pod_node(world, trainer), world.uids(trainer.name)

    await world.cli("maintain", node, "--reason=fan swap")
    await world.until("the parking", lambda: not world.seen.pods("b1"))
    at_parking = trainer.steps()[-1]

    def borrower_has_gone():
        is_there = any(job_name(p) == "b1" and p["status"]["phase"] == "Running" for p in world.box.pods.items.values())
        assert world.uids(trainer.name) == old or not is_there
        return not is_there

    await world.until("the borrower to go", borrower_has_gone)
    await world.until("it to train again", trainer.has_caught_up)

    before, after = trainer.runs()
    assert before[-1].step >= at_parking + 10
    assert (before[-1].what, after[0].step) == ("saved", before[-1].step)
    assert all(later == earlier + 1 for earlier, later in itertools.pairwise(trainer.steps()))
    assert node not in world.seen.nodes_of(trainer.name)
    assert (await trainer.retries(), world.evicted()) == (0, ["b1", trainer.name])


async def test_a_rank_freezes_when_its_gpu_fails_and_the_gang_goes_back_to_its_checkpoint(world):
    trainer = Trainer(world, next(NAMES), "standard", "--save-every=5", grace=5)
    await fill(world, trainer)

    await world.box.fail(last_pod_node(world, trainer))

    await world.until("it to train again", trainer.has_caught_up)
    before, after = trainer.runs()
    assert after[0].step == max(line.step for line in before if line.what == "saved")
    assert after[0].step % 5 == 0
    assert await trainer.retries() == 0


async def test_an_elastic_job_carries_on_after_its_pod_is_replaced(world):
    launch = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:29400", "--rdzv-id=job"]
    # On loopback every pod would have the same address, and take itself for the host.
    launch += ["--local-addr=127.0.0.$((JOB_COMPLETION_INDEX + 1))"]
    launch += ["--max-restarts=9", "--rdzv-conf=is_host=$((JOB_COMPLETION_INDEX == 0)),keep_alive_interval=1"]
    trainer = Trainer(world, next(NAMES), "standard", "--save-every=5", grace=5, launch=launch)
    container = trainer.job["spec"]["template"]["spec"]["containers"][0]
    container["command"] = ["sh", "-c", f"exec {' '.join(container['command'])}"]
    restarting(trainer.job, "pod")["spec"]["podFailurePolicy"] = {"rules": [IGNORE_DISRUPTION]}
    await fill(world, trainer)
    failed, old = last_pod_node(world, trainer), world.uids(trainer.name)

    await world.box.fail(failed)

    await world.until("it to train again", trainer.has_caught_up, 120)
    assert len(world.uids(trainer.name) & old) == 1
    assert failed not in world.seen.nodes_of(trainer.name)
    assert (await trainer.retries(), world.evicted()) == (0, ["b1"])
