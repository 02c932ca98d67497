"""The last release's own code, taken from git, beside this one's."""

import subprocess
import sys
from pathlib import Path

import pytest

from backstop_sandbox import sandbox
from backstop_sandbox.objects import job, queue
from tests.e2e.lending import new_world
from tests.e2e.world import prioritised

RELEASE = "deb8ea0"
FOLDERS = ("agent", "cli", "core", "proto", "reconciler")


@pytest.fixture
def released(tmp_path):
    """The command that runs that release."""
    archive = subprocess.run(["git", "archive", RELEASE, *FOLDERS], cwd=Path(__file__).parents[2], capture_output=True)
    assert archive.returncode == 0, f"this needs a clone with the commit {RELEASE}: {archive.stderr}"
    subprocess.run(["tar", "-x", "-C", tmp_path], input=archive.stdout, check=True)
    paths = [str(tmp_path / folder) for folder in FOLDERS]
    return sys.executable, "-c", f"import sys; sys.path[:0] = {paths}; import backstop_cli.__main__"


@pytest.mark.parametrize("direction", ["upgrade", "rollback"])
async def test_a_recovery_that_one_release_began_is_finished_by_the_other(
    installed, released, direction, monkeypatch, tmp_path
):
    async with new_world(installed, tmp_path / "logs") as world:

        async def start_reconciler(old):
            monkeypatch.setattr(sandbox, "PROGRAM", released if old else current)
            await world.box.start_reconciler()
            assert (await world.box.measure("settings_checksum") is None) == old, "only this release has that metric"

        current = sandbox.PROGRAM
        await world.start(*queue("standard", 32, cpu=0), *queue("besteffort", 0))
        await world.run(job("gang", "standard", pods=2))
        await world.run(*(prioritised(job(f"b{i}", "besteffort"), i) for i in (1, 2)))
        monkeypatch.setattr(sandbox, "PROGRAM", released)
        world.box.may_repair = False
        for name in world.box.machines:
            await world.box.start_agent(name)
        await start_reconciler(old=direction == "upgrade")
        await world.until("the old agents", lambda: world.measures("agents_connected", 4))
        assert await world.box.measure("settings_checksum", "agent-gpu-0") is None

        # With no controller to stop b1's pod, the recovery cannot get past its first step.
        await world.box.processes.stop("kube-controller-manager")
        node = await world.fail_under("gang")
        await world.until("the parking", lambda: world.evicted() == ["b1", "gang"])
        await start_reconciler(old=direction == "rollback")
        await world.box.plane.start_controllers()

        await world.told("gang", "Recovered")
        await world.until("the borrower's return to the queue", lambda: not world.inactive())
        assert (world.evicted(), len(world.seen.holds())) == (["b1", "gang"], 1)
        # A NIC is fenced only on a grant, which goes over the old agent's stream.
        await world.mend(node)
        world.box.machines[node].hardware.fail_nic(0)
        await world.until("the granted fence", lambda: world.seen.fenced() == {node})
